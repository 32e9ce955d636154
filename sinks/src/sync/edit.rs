//! One row's change, and what can go wrong with it.

use std::collections::{BTreeMap, HashSet};

use foldhash::{HashMap, HashMapExt};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Change, Event, Record, Signal, TableName, Version};

use crate::database::DatabaseError;
use crate::stop;

/// The variants are in an order in which a batch's edits of one table can be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Op {
    /// The insert of a snapshot's row.
    Load,
    Delete,
    Update,
    Insert,
}

#[derive(Clone, Copy)]
pub struct Edit<'a> {
    pub op: Op,
    pub record: &'a Record,
    /// `None` for a row of a snapshot or of a repair.
    version: Option<Version>,
}

/// Why the target did not store what a statement sent.
pub enum Rejection {
    Refused(DatabaseError),
    /// The statement did not touch one row for each edit.
    WrongRowCount,
    /// This column stored another value.
    ValueChanged(String),
}

impl<E: Into<DatabaseError>> From<E> for Rejection {
    fn from(error: E) -> Self {
        Self::Refused(error.into())
    }
}

pub enum WriteError {
    /// Somebody has deleted a row from the target, so it must be copied again.
    RowMissing(String),
    /// A patch of this source table cannot be applied exactly, for this reason.
    NeedsSnapshot(TableName, String),
    Other(SinkError),
}

impl<E: Into<SinkError>> From<E> for WriteError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

impl<'a> Edit<'a> {
    pub fn of(signal: &'a Signal) -> Option<Self> {
        let (op, record, version) = match signal {
            Signal::Row(record) => (Op::Load, record, None),
            Signal::Remove(record) => (Op::Delete, record, None),
            Signal::Event(Event { change, version, .. }) => match change {
                Change::Insert(record) => (Op::Insert, record, Some(*version)),
                Change::Update(record) => (Op::Update, record, Some(*version)),
                Change::Delete(record) => (Op::Delete, record, Some(*version)),
                Change::Truncate(_) => return None,
            },
            _ => return None,
        };
        Some(Self { op, record, version })
    }

    /// The table's index, and the row's key.
    pub fn key(&self) -> (usize, &'a [u8]) {
        (self.record.table.index(), self.record.encoded_key())
    }

    /// Within a repair, an edit says only whether its row is to be there. This gives the edit that
    /// makes it so, and keeps up `present`, which has the keys that the target has.
    pub fn reconcile(self, present: &mut HashSet<(usize, &'a [u8])>) -> Option<Self> {
        let op = match self.op {
            Op::Delete => present.remove(&self.key()).then_some(Op::Delete)?,
            _ if present.insert(self.key()) => Op::Insert,
            _ => Op::Update,
        };
        Some(Self { op, ..self })
    }

    /// `triggers` are those that fire on its table.
    pub fn error(&self, rejection: Rejection, triggers: &[String]) -> WriteError {
        let row =
            format!("row of {} with key {:?}", self.record.table.name(), self.record.row.key());
        let triggers = triggers.join(", ");
        let why = match rejection {
            Rejection::Refused(error) if error.is_transient => return error.into(),
            Rejection::Refused(error) => error.why,
            Rejection::WrongRowCount
                if triggers.is_empty() && matches!(self.op, Op::Delete | Op::Update) =>
            {
                return WriteError::RowMissing(format!("the target has lost the {row}"));
            }
            Rejection::WrongRowCount => {
                format!(
                    "the target did not write it. One of its triggers may have skipped it: {triggers}"
                )
            }
            Rejection::ValueChanged(column) if triggers.is_empty() => format!(
                "the target's column {column:?} stored another value than the source's. Give it a \
                 type that holds every value, or convert the value with a mapping's `compute`"
            ),
            Rejection::ValueChanged(column) => format!(
                "the target's column {column:?} stored another value than the source's, because \
                 of its type or of one of these triggers: {triggers}"
            ),
        };
        let why = format!("the {row} was rejected: {why}");
        WriteError::Other(match self.version {
            Some(version) => SinkError::Rejected {
                version,
                why: format!(
                    "{why}. The cursor stays before version {version}: mend the target, or mend the row and pass --rebuild"
                ),
            },
            None => stop(format!(
                "{why}. Nothing of this snapshot is committed: mend the target or the row"
            )),
        })
    }
}

/// What the edits of one key come to, from the first and the last of them.
fn net(first: Op, last: Op) -> Option<Op> {
    match (first, last) {
        (Op::Insert, Op::Delete) => None,
        (Op::Insert, _) => Some(Op::Insert),
        (_, Op::Delete) => Some(Op::Delete),
        _ => Some(Op::Update),
    }
}

/// The rows to write so that each key changes once, by the table's index and the statement.
pub fn coalesce<'a>(edits: &[Edit<'a>]) -> BTreeMap<(usize, Op), Vec<&'a Record>> {
    let mut first_op_and_last_position = HashMap::with_capacity(edits.len());
    for (position, edit) in edits.iter().enumerate().filter(|(_, edit)| edit.op != Op::Load) {
        first_op_and_last_position.entry(edit.key()).or_insert((edit.op, position)).1 = position;
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (position, edit) in edits.iter().enumerate() {
        let op = match edit.op {
            Op::Load => Some(Op::Load),
            last => match first_op_and_last_position[&edit.key()] {
                (first, last_position) if last_position == position => net(first, last),
                _ => None,
            },
        };
        if let Some(op) = op {
            groups.entry((edit.record.table.index(), op)).or_default().push(edit.record);
        }
    }
    groups
}
