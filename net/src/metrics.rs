//! Prometheus metrics. Counts are kept as things happen, and gauges are read when they are asked for.

use prometheus::core::Collector;
use prometheus::{GaugeVec, HistogramOpts, Opts, Registry, TextEncoder};
pub use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec};

const WELL_FORMED: &str = "a metric's name and labels are ours, and are used once";
const SECONDS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

pub fn counter(name: &str, help: &str) -> IntCounter {
    IntCounter::new(name, help).expect(WELL_FORMED)
}

/// Each of `values` shows from the start, so that its first count is a rise.
pub fn counters<'a>(
    name: &str,
    help: &str,
    label: &str,
    values: impl IntoIterator<Item = &'a str>,
) -> IntCounterVec {
    let counters = IntCounterVec::new(Opts::new(name, help), &[label]).expect(WELL_FORMED);
    values.into_iter().for_each(|value| drop(counters.with_label_values(&[value])));
    counters
}

pub fn timer(name: &str, help: &str) -> Histogram {
    Histogram::with_opts(HistogramOpts::new(name, help).buckets(SECONDS.into())).expect(WELL_FORMED)
}

pub fn timers(name: &str, help: &str, label: &str, values: &[&str]) -> HistogramVec {
    let options = HistogramOpts::new(name, help).buckets(SECONDS.into());
    let timers = HistogramVec::new(options, &[label]).expect(WELL_FORMED);
    values.iter().for_each(|value| drop(timers.with_label_values(&[value])));
    timers
}

/// One answer to a request for the metrics.
#[derive(Default)]
pub struct Scrape(Registry);

impl Scrape {
    pub fn add(&self, kept: &(impl Collector + Clone + 'static)) {
        self.0.register(Box::new(kept.clone())).expect(WELL_FORMED);
    }

    pub fn gauge(&self, name: &str, help: &str, value: f64) {
        self.gauges(name, help, [], [([], value)]);
    }

    pub fn flag(&self, name: &str, help: &str, is_set: bool) {
        self.gauge(name, help, is_set.into());
    }

    /// Values with the same labels are added up.
    pub fn gauges<'a, const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        values: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) {
        let gauges = GaugeVec::new(Opts::new(name, help), &labels).expect(WELL_FORMED);
        for (labels, value) in values {
            gauges.with_label_values(&labels).add(value);
        }
        self.add(&gauges);
    }

    /// How many of `items` are in each of `states`, zeroes included.
    pub fn census<'a>(
        &self,
        name: &str,
        help: &str,
        (label, states): (&str, &[&'a str]),
        items: impl IntoIterator<Item = &'a str>,
    ) {
        let zeroes = states.iter().map(|state| ([*state], 0.0));
        self.gauges(
            name,
            help,
            [label],
            zeroes.chain(items.into_iter().map(|state| ([state], 1.0))),
        );
    }

    /// In Prometheus's text format.
    pub fn text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.0.gather()).expect(WELL_FORMED)
    }
}
