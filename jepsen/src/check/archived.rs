//! Archived: an archive has what a watch is owed, through its cursor and no further, in entries
//! that are numbered with no hole. A replay gives all of it back.

use super::segment::reached;
use super::{CheckResult, complete, consistent, honest, ordered, violated};
use crate::history::sinks::ArchiveLog;
use crate::history::{History, Log, Seen};

pub fn check(history: &History) -> CheckResult {
    history.archives.iter().map(|archive| check_archive(history, archive)).sum()
}

fn check_archive(history: &History, archive: &ArchiveLog) -> CheckResult {
    let ArchiveLog { stored, numbers, replayed } = archive;
    if let Some((due, found)) = (1..).zip(numbers).find(|(due, found)| due != *found) {
        return violated(format!("{} has entry {found} where {due} is due", stored.client), []);
    }
    let events = check_as_watch(history, stored)? + check_as_watch(history, replayed)?;
    if reached(replayed) < reached(stored) {
        let last = replayed.entries.len().checked_sub(1).map(|index| replayed.shown(index));
        return violated(format!("{} ended before the archive's cursor", replayed.client), last);
    }
    Ok(events)
}

/// Counts its events.
fn check_as_watch(history: &History, log: &Log<Seen>) -> CheckResult {
    honest::check_watch(history, log)?;
    let events = ordered::check_watch(history, log)?;
    complete::check_watch(history, log)?;
    consistent::check_watch(history, log)?;
    Ok(events)
}
