//! Between two progresses, an unfiltered table's every write is due as an event, unless a resync or
//! a repair has said otherwise. A watch of events alone is told of no repair, and is owed only inserts.

use watchd_proto::Lsn;
use watchd_sdk::Missed;

use super::copy::TableCopy;
use super::{Violation, violated};
use crate::ddl::oracle::{Commit, Op, Published, TableState, Write};
use crate::ddl::watches::{Event, Mode};

/// `covered` is every commit through the progress. Counts the events that were due.
pub fn check(
    copy: &TableCopy,
    mode: Mode,
    source: &Published,
    covered: &[Commit],
) -> Result<usize, Violation> {
    let name = copy.name;
    let since = copy.commits_covered.and_then(|count| covered.get(count - 1..)?.split_first());
    let Some((before, since)) = since else { return Ok(0) };
    let TableState::Published(before) = &before.tables[name] else { return Ok(0) };
    if copy.missed == Some(Missed::Anything) {
        return Ok(0);
    }
    if before.oid != source.oid {
        return violated("Honest", format!("another table became {name}, with no gap"));
    }
    if before.is_filtered || source.is_filtered {
        return Ok(0);
    }
    let has_only_inserts = mode == Mode::EventsOnly || copy.missed == Some(Missed::Updates);
    let is_due = |write: &&Write| {
        write.tables.contains(&source.oid) && (write.op == Op::Insert || !has_only_inserts)
    };
    let mut unmatched = copy.events.clone();
    let mut count = 0;
    for commit in since {
        for write in commit.effects.writes.iter().filter(is_due) {
            let is_match =
                |event: &&Event| event.version.lsn.0 == commit.lsn && is_of(event, write);
            let Some(index) = unmatched.iter().position(is_match) else {
                let Write { op, row, .. } = write;
                let lsn = Lsn(commit.lsn);
                return violated("Complete", format!("{name} lacks {op:?} {row:?} of {lsn}"));
            };
            unmatched.remove(index);
            count += 1;
        }
    }
    Ok(count)
}

/// An update of the key comes as a delete and an insert. An insert may lack unpublished columns.
fn is_of(event: &Event, write: &Write) -> bool {
    let Some((op, _, row)) = &event.change else { return false };
    row.get("id") == write.row.get("id")
        && match write.op {
            Op::Insert => {
                *op == Op::Insert
                    && row.iter().all(|(name, text)| write.row.get(name) == Some(text))
            }
            Op::Update => *op != Op::Delete,
            Op::Delete => *op == Op::Delete,
        }
}
