//! One client's metrics.

use std::sync::{Arc, Weak};
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use watchd_net::metrics::{Histogram, IntCounter, IntCounterVec, Scrape, counter, counters, timer};
use watchd_proto::faults::wall_clock;
use watchd_proto::{Batch, pb};

use crate::Error;

pub struct Metrics {
    pub resyncs: IntCounterVec,
    pub retries: IntCounter,
    pub barriers: Histogram,
    pub takeovers: Histogram,
    pub sessions_lost: IntCounterVec,
    event_delays: Histogram,
    read_failures: IntCounterVec,
    groups: Mutex<Vec<(String, Weak<dyn GaugeSource>)>>,
}

/// A member of a cache group, at one moment.
#[derive(Default)]
pub struct MemberGauges {
    pub served_ranges: usize,
    pub bytes: u64,
    pub lease: Duration,
}

pub trait GaugeSource: Send + Sync {
    fn gauges(&self) -> MemberGauges;
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            resyncs: counters("watchd_sdk_resyncs_total", "Resyncs", "reason", pb::Reason::words()),
            retries: counter("watchd_sdk_retries_total", "Times that a watch had to start again"),
            barriers: timer(
                "watchd_sdk_barrier_duration_seconds",
                "From asking for a barrier to its answer",
            ),
            takeovers: timer(
                "watchd_sdk_takeover_duration_seconds",
                "From hearing of a grant to serving",
            ),
            sessions_lost: counters(
                "watchd_sdk_sessions_lost_total",
                "Times that a member lost all of its ranges without leaving",
                "group",
                [],
            ),
            event_delays: timer(
                "watchd_sdk_event_delay_seconds",
                "From commit to arrival, for the oldest event of each batch, by two clocks",
            ),
            read_failures: counters(
                "watchd_sdk_read_failures_total",
                "Reads of views and groups that gave no proved answer",
                "cause",
                ["stale", "lease_lapsed", "not_owner", "other"],
            ),
            groups: Mutex::default(),
        }
    }
}

impl Metrics {
    pub fn note_events(&self, events: &Batch) {
        let Some(oldest) = events.first() else { return };
        let committed = Duration::from_micros(oldest.header().time_micros.try_into().unwrap_or(0));
        let delay = wall_clock().duration_since(UNIX_EPOCH + committed).unwrap_or_default();
        self.event_delays.observe(delay.as_secs_f64());
    }

    /// Reads that succeed are not counted: a shared counter would cost more than they do.
    pub fn note_failed_read(&self, error: &Error) {
        let cause = match error {
            Error::Stale(_) | Error::Unavailable(_) => "stale",
            Error::LeaseLapsed => "lease_lapsed",
            Error::NotOwner { .. } => "not_owner",
            _ => "other",
        };
        self.read_failures.with_label_values(&[cause]).inc();
    }

    pub fn register(&self, group: &str, member: Weak<dyn GaugeSource>) {
        drop(self.sessions_lost.with_label_values(&[group]));
        let mut groups = self.groups.lock();
        groups.retain(|(_, member)| member.strong_count() > 0);
        groups.push((group.to_owned(), member));
    }

    pub fn text(&self) -> String {
        let scrape = Scrape::default();
        for counters in [&self.resyncs, &self.sessions_lost, &self.read_failures] {
            scrape.add(counters);
        }
        for timer in [&self.barriers, &self.takeovers, &self.event_delays] {
            scrape.add(timer);
        }
        scrape.add(&self.retries);
        let measure = |(name, member): (String, Weak<dyn GaugeSource>)| {
            member.upgrade().map(|member: Arc<dyn GaugeSource>| (name, member.gauges()))
        };
        let groups: Vec<_> = self.groups.lock().clone().into_iter().filter_map(measure).collect();
        let by_group = |name, help, value: fn(&MemberGauges) -> f64| {
            let values = groups.iter().map(|(group, gauges)| ([group.as_str()], value(gauges)));
            scrape.gauges(name, help, ["group"], values);
        };
        by_group("watchd_sdk_served_ranges", "Ranges that it serves", |now| {
            now.served_ranges as f64
        });
        by_group("watchd_sdk_cache_bytes", "Estimated size of its copies", |now| now.bytes as f64);
        by_group("watchd_sdk_lease_remaining_seconds", "Until its lease lapses", |now| {
            now.lease.as_secs_f64()
        });
        scrape.text()
    }
}
