//! Which tenant each row had, in a run whose tables have a column for that.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Change, Commit, Op};

/// One of the oracle's changes, with the tenant that its row has afterwards.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TenantChange {
    pub lsn: u64,
    pub change: Change,
    /// `None` if that is NULL, or the row is deleted.
    pub tenant: Option<i64>,
}

/// A commit took a row from one tenant and gave it to another.
pub struct Move {
    pub from: i64,
    pub to: i64,
    /// The LSNs at which the row was as the move found it, and as the move left it.
    pub before: Range<u64>,
    pub after: Range<u64>,
}

/// The commits as they are to one tenant: a row that joins it is an insert, and one that leaves a delete.
pub fn commits_of(changes: &[TenantChange], wanted: i64) -> Vec<Commit> {
    let mut held = HashSet::new();
    let mut seen_by_tenant = |&TenantChange { change, tenant, .. }: &TenantChange| {
        let row = (change.table, change.key);
        let op =
            match change.op {
                Op::Insert(value) | Op::Update(value) if tenant == Some(wanted) => {
                    if held.insert(row) { Op::Insert(value) } else { Op::Update(value) }
                }
                _ => held.remove(&row).then_some(Op::Delete)?,
            };
        Some(Change { op, ..change })
    };
    let commits = changes.chunk_by(|a, b| a.lsn == b.lsn).map(|commit| Commit {
        lsn: commit[0].lsn,
        changes: commit.iter().filter_map(&mut seen_by_tenant).collect(),
    });
    commits.filter(|commit| !commit.changes.is_empty()).collect()
}

pub fn moves(changes: &[TenantChange]) -> Vec<Move> {
    let mut by_row = HashMap::<_, Vec<_>>::new();
    for it in changes {
        by_row.entry((it.change.table, it.change.key)).or_default().push(it);
    }
    let mut moves = Vec::new();
    for of_row in by_row.values() {
        for (index, [old, new]) in of_row.array_windows().enumerate() {
            if let (Some(from), Some(to)) = (old.tenant, new.tenant)
                && from != to
            {
                let next = of_row.get(index + 2).map_or(u64::MAX, |next| next.lsn);
                moves.push(Move { from, to, before: old.lsn..new.lsn, after: new.lsn..next });
            }
        }
    }
    moves
}
