//! The report as one HTML file, with no script and nothing to fetch.

use std::time::Duration;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::charts::Timeline;
use super::figures::{self, Series};
use super::{Report, Verdict, time_of};
use crate::history::Operation;
use crate::history::caches::STALENESS;

impl Report<'_> {
    pub fn page(&self) -> String {
        let history = self.history;
        let verdict = &self.verdict;
        let violations = self
            .guarantees
            .iter()
            .filter_map(|(name, judged)| Some((name, judged.as_ref().err()?)));
        let shown_at = violations.clone().filter_map(|(_, violation)| {
            violation.operations.iter().filter_map(|step| step.at).max()
        });
        let timeline = Timeline::new(history, shown_at.collect());
        let lags = figures::lags(history);
        let latencies = figures::latencies(history);
        let mood = match verdict {
            Verdict::Pass => "good",
            Verdict::Violated(_) => "bad",
            Verdict::Inconclusive(_) => "unsure",
        };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "watchd-jepsen: " (verdict) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 class=(mood) { (verdict) }
                    p { "To repeat the run: " code { (history.command) } }
                    @for (name, violation) in violations {
                        section.violation {
                            h2 { (name) " is violated" }
                            p { (violation.summary) }
                            (story(&violation.operations))
                        }
                    }
                    (self.guarantees())
                    (self.contrast())
                    h2 { "Faults" }
                    p.note { "Point at a bar for its details. A hollow bar did not land. A dashed red line is a violation." }
                    (timeline.faults(history))
                    h2 { "Ownership" }
                    p.note { "Each block is one range under one epoch. In a gap it had no owner, or the leader did not answer." }
                    (timeline.owners(history))
                    h2 { "Lag" }
                    p.note { "How long the source had been past a watch's progress or a cache's answer, to within 50 ms." }
                    (timeline.worst("Lag over time", &lags))
                    (percentiles(&lags))
                    h2 { "Latency" }
                    p.note { "Of the reads that were proved fresh. All processes share one machine, so this is no benchmark." }
                    (timeline.worst("Latency over time", &latencies))
                    (percentiles(&latencies))
                    (self.details())
                }
            }
        };
        page.into_string()
    }

    fn guarantees(&self) -> Markup {
        html! {
            h2 { "Guarantees" }
            table {
                tr { th { "Guarantee" } th { "The scenario is for it" } th { "Verdict" } th.number { "Observations" } }
                @for (name, judged) in &self.guarantees {
                    tr {
                        @let is_aim = self.history.aims_at(name);
                        td { (name) }
                        td { @if is_aim { "yes" } }
                        @match judged {
                            Ok(0) if is_aim => { td.unsure { "not exercised" } td {} }
                            Ok(0) => { td.note { "not exercised" } td {} }
                            Ok(count) => { td.good { "holds" } td.number { (count) } }
                            Err(_) => { td.bad { "violated" } td {} }
                        }
                    }
                }
            }
        }
    }

    fn contrast(&self) -> Markup {
        let caches = figures::contrast(self.history);
        let refusals: usize = self
            .history
            .groups
            .iter()
            .filter(|group| !group.notified.is_empty())
            .map(|group| group.refusals)
            .sum();
        html! {
            @if !caches.is_empty() {
                h2 { "Contrast" }
                p {
                    "Two caches in the same processes, under the same faults. An answer is stale if a commit had replaced its rows more than "
                    (STALENESS.as_millis()) " ms before the read. watchd refused " (refusals) " reads that it could not prove. At any version, it promises only the version that an answer names."
                }
                table {
                    tr { th { "Cache" } th.number { "Answers" } th.number { "Stale" } th.number { "Oldest" } }
                    @for cache in &caches {
                        tr {
                            td { (cache.cache) }
                            td.number { (cache.answers) }
                            td.number.bad[cache.stale > 0] { (cache.stale) }
                            td.number { @if let Some((age, _)) = cache.oldest { (format!("{age:.1?}")) } }
                        }
                    }
                }
                @for (_, operations) in caches.iter().flat_map(|cache| &cache.oldest) {
                    p { "The oldest:" }
                    (story(operations))
                }
            }
        }
    }

    fn details(&self) -> Markup {
        html! {
            details {
                summary { "Every fault" }
                table {
                    @for fault in self.history.faults() {
                        tr {
                            td.number { (format!("{:.1?}", fault.during.start)) }
                            td.number { (format!("{:.1?}", fault.during.end)) }
                            td { (fault.what) }
                            td.bad { @if !fault.landed { "did not land" } }
                        }
                    }
                }
            }
            details {
                summary { "What a pass needs" }
                table {
                    tr { th {} th.number { "Seen" } th.number { "Needed" } }
                    @for item in &self.evidence {
                        tr { td { (item.what) } td.number.bad[item.had < item.needed] { (item.had) } td.number { (item.needed) } }
                    }
                }
            }
        }
    }
}

fn story(operations: &[Operation]) -> Markup {
    html! {
        table.story {
            @for operation in operations {
                tr { td.number { (time_of(operation)) } td { (operation.who) } td { (operation.what) } }
            }
        }
    }
}

fn percentiles(all: &[Series]) -> Markup {
    let of = |series: &Series| {
        let mut values: Vec<Duration> = series.points.iter().map(|(_, value)| *value).collect();
        values.sort_unstable();
        [50, 99, 100].map(|percent| {
            values.get(values.len().saturating_sub(1) * percent / 100).copied().unwrap_or_default()
        })
    };
    html! {
        table {
            tr { th {} th.number { "Median" } th.number { "p99" } th.number { "Worst" } }
            @for series in all {
                tr { td { (series.name) } @for value in of(series) { td.number { (format!("{value:.1?}")) } } }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::{History, Injected, OwnershipPeriod, Round};

    #[test]
    fn what_a_history_holds_is_only_ever_text() {
        let text = || "\"><script>".to_owned();
        let fault = Injected { what: text(), victim: text(), ..Injected::default() };
        let during = Duration::ZERO..Duration::from_secs(1);
        let history = History {
            command: text(),
            stalls: vec![text()],
            rounds: vec![Round { faults: vec![fault], ..Round::default() }],
            ownerships: vec![OwnershipPeriod {
                of: text(),
                keys: 0..1,
                owner: text(),
                epoch: 1,
                during,
            }],
            ..History::default()
        };
        let page = Report::of(&history).page();
        assert!(page.contains("violated: Live") && page.contains("&quot;&gt;&lt;script&gt;"));
        assert!(!page.contains("<script"));
    }
}
