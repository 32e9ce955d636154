//! Complete: progress at V comes after every event at or below V, and no such event follows it.

use super::segment::segments;
use super::{CheckResult, violated};
use crate::history::{History, Log, Seen};

pub fn check(history: &History) -> CheckResult {
    history.watches.iter().map(|log| check_watch(history, log)).sum()
}

/// Counts the progress that came after events.
pub fn check_watch(history: &History, log: &Log<Seen>) -> CheckResult {
    let client = &log.client;
    let segments = segments(log);
    for segment in &segments {
        let missed = segment.missed(history);
        if !missed.is_empty() {
            let summary = format!(
                "{client} got progress without {} of the changes that it covers",
                missed.len()
            );
            return violated(summary, segment.shown_without(&missed));
        }
    }
    let mut passed = None;
    for (index, (_, seen)) in log.entries.iter().enumerate() {
        match (seen, passed) {
            (Seen::Opened { after }, _) => passed = after.map(|version| (index, version)),
            (Seen::Progress(version), _) => passed = Some((index, *version)),
            (Seen::Event { version, .. }, Some((at, through))) if *version <= through => {
                let summary = format!("{client} got an event after the progress that covers it");
                return violated(summary, [log.shown(at), log.shown(index)]);
            }
            _ => {}
        }
    }
    let is_event = |seen: &Seen| matches!(seen, Seen::Event { .. });
    Ok(segments.iter().filter(|segment| segment.seen().any(is_event)).count())
}
