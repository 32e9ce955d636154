//! Charts in SVG that share one time axis.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use maud::{Markup, html};

use super::figures::Series;
use crate::history::{History, Injected, OwnershipPeriod};
use crate::run::KEYS;

const LEFT: f64 = 120.0;
const WIDTH: f64 = 960.0;
const ROW: f64 = 20.0;
const KEY_SPACE: f64 = 110.0;
const PLOT: f64 = 150.0;
/// About the width of a letter.
const LETTER: f64 = 6.2;
/// The vertical axis is logarithmic, from 1 ms over this many powers of ten.
const DECADES: f64 = 4.3;
const BUCKETS: f64 = 320.0;
const COLOURS: [&str; 6] = ["#4477aa", "#ee7733", "#228833", "#aa3377", "#0099bb", "#997700"];

pub struct Timeline {
    seconds: f64,
    /// When the violations showed.
    marks: Vec<Duration>,
}

fn rounded(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}

fn legend<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Markup {
    html! {
        p.legend {
            @for (name, colour) in entries {
                span { i style={ "background:" (colour) } {} (name) }
            }
        }
    }
}

impl Timeline {
    pub fn new(history: &History, marks: Vec<Duration>) -> Self {
        let ends = history
            .samples
            .iter()
            .map(|(at, _)| *at)
            .chain(history.faults().map(|fault| fault.during.end));
        Self {
            seconds: ends.chain(marks.clone()).max().unwrap_or_default().as_secs_f64().max(1.0),
            marks,
        }
    }

    fn x(&self, at: Duration) -> f64 {
        rounded(LEFT + WIDTH * at.as_secs_f64() / self.seconds)
    }

    fn width(&self, during: &Range<Duration>) -> f64 {
        rounded(self.x(during.end) - self.x(during.start)).max(2.0)
    }

    fn frame(&self, label: &str, height: f64, contents: Markup) -> Markup {
        let step = ((self.seconds / 60.0).ceil() as usize * 5).max(1);
        html! {
            svg viewBox={ "0 -8 " (LEFT + WIDTH + 20.0) " " (height + 28.0) } role="img" aria-label=(label) {
                @for second in (0..=self.seconds as u64).step_by(step) {
                    @let x = self.x(Duration::from_secs(second));
                    line.grid x1=(x) x2=(x) y1="0" y2=(height) {}
                    text.tick x=(x) y=(height + 14.0) { (second) " s" }
                }
                (contents)
                @for at in &self.marks {
                    line.mark x1=(self.x(*at)) x2=(self.x(*at)) y1="-8" y2=(height) {}
                }
            }
        }
    }

    pub fn faults(&self, history: &History) -> Markup {
        let mut victims = BTreeMap::<&str, Vec<&Injected>>::new();
        history.faults().for_each(|fault| victims.entry(&fault.victim).or_default().push(fault));
        let rows = html! {
            @for (row, (victim, faults)) in victims.iter().enumerate() {
                @let y = row as f64 * ROW;
                text.label x=(LEFT - 8.0) y=(y + 13.0) { (victim) }
                @for fault in faults {
                    rect.fault.missed[!fault.landed] x=(self.x(fault.during.start)) y=(y + 2.0) width=(self.width(&fault.during)) height=(ROW - 4.0) {
                        title { (fault.what) }
                    }
                }
                @for (x, verbs) in self.captions(faults) {
                    text.caption x=(x + 4.0) y=(y + 14.0) { (verbs) }
                }
            }
        };
        self.frame("Faults by victim over time", victims.len() as f64 * ROW, rows)
    }

    /// Each fault's first word. Those that would overlap are joined.
    fn captions(&self, faults: &[&Injected]) -> Vec<(f64, String)> {
        let mut captions = Vec::<(f64, String)>::new();
        for fault in faults {
            let x = self.x(fault.during.start);
            let verb = fault.what.split(' ').next().unwrap_or_default();
            match captions.last_mut() {
                Some((start, words)) if x < *start + LETTER * (words.len() + 1) as f64 => {
                    *words += &format!(", {verb}")
                }
                _ => captions.push((x, verb.to_owned())),
            }
        }
        captions
    }

    /// One strip for each table and group, with keys from top to bottom.
    pub fn owners(&self, history: &History) -> Markup {
        let mut strips = BTreeMap::<&str, Vec<&OwnershipPeriod>>::new();
        history
            .ownerships
            .iter()
            .for_each(|ownership| strips.entry(&ownership.of).or_default().push(ownership));
        let y = |key: i64| {
            rounded(KEY_SPACE * key.clamp(KEYS.start, KEYS.end) as f64 / KEYS.end as f64)
        };
        let owners =
            BTreeSet::from_iter(history.ownerships.iter().map(|ownership| &*ownership.owner));
        let colours = BTreeMap::from_iter(owners.into_iter().zip(COLOURS.into_iter().cycle()));
        html! {
            @for (name, ownerships) in strips {
                (legend(BTreeSet::from_iter(ownerships.iter().map(|ownership| (&*ownership.owner, colours[&*ownership.owner])))))
                (self.frame(&format!("Owners of {name} over time"), KEY_SPACE, html! {
                    text.label.name x=(LEFT - 8.0) y=(KEY_SPACE / 2.0 + 4.0) { (name) }
                    text.label x=(LEFT - 8.0) y="9" { "key " (KEYS.start) }
                    text.label x=(LEFT - 8.0) y=(KEY_SPACE) { (KEYS.end) }
                    @for OwnershipPeriod { keys, owner, epoch, during, .. } in ownerships {
                        rect.ownership x=(self.x(during.start)) width=(self.width(during)) y=(y(keys.start)) height=(rounded(y(keys.end) - y(keys.start)).max(1.0)) fill=(colours[owner.as_str()]) {
                            title { (owner) " owns keys " (keys.start) " to " (keys.end) " under epoch " (epoch) }
                        }
                    }
                }))
            }
        }
    }

    /// The worst of each short while, so that no spike is averaged away.
    pub fn worst(&self, label: &str, all: &[Series]) -> Markup {
        let y = |value: Duration| {
            rounded(
                PLOT * (1.0 - ((value.as_secs_f64() * 1e3).max(1.0).log10() / DECADES).min(1.0)),
            )
        };
        let path = |series: &Series| {
            let mut worst = BTreeMap::<u64, Duration>::new();
            for (at, value) in &series.points {
                let bucket =
                    worst.entry((BUCKETS * at.as_secs_f64() / self.seconds) as u64).or_default();
                *bucket = (*bucket).max(*value);
            }
            let point = |(bucket, value): (&u64, &Duration)| {
                // A while with no observation is a break in the line.
                let follows = worst.range(bucket.saturating_sub(3)..*bucket).next().is_some();
                format!(
                    "{}{} {}h0",
                    if follows { 'L' } else { 'M' },
                    rounded(LEFT + WIDTH * *bucket as f64 / BUCKETS),
                    y(*value)
                )
            };
            worst.iter().map(point).collect::<String>()
        };
        html! {
            (legend(all.iter().map(|series| series.name.as_str()).zip(COLOURS.into_iter().cycle())))
            (self.frame(label, PLOT, html! {
                @for value in [1, 10, 100, 1000, 10_000].map(Duration::from_millis) {
                    line.grid x1=(LEFT) x2=(LEFT + WIDTH) y1=(y(value)) y2=(y(value)) {}
                    text.label x=(LEFT - 8.0) y=(y(value) + 4.0) { (format!("{value:?}")) }
                }
                @for (series, colour) in all.iter().zip(COLOURS.iter().cycle()) {
                    path.series d=(path(series)) stroke=(colour) { title { (series.name) } }
                }
            }))
        }
    }
}
