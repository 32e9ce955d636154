//! Tells a new row from one that an update gave another key. Both arrive as a delete and an insert.
//!
//! The reader knows a change of key within one table or partition for certain. A move between
//! partitions it can only suspect, so that counts only if the row's message is the same as before.

use watchd_sdk::{Change, Event, Record, Version};

use super::message::ColumnIndexes;

#[derive(Default)]
pub struct MoveDetector {
    /// The last event, if it was a delete, with the position at which its other half would be.
    delete: Option<((Version, u64), Record)>,
}

impl MoveDetector {
    /// Takes each event in turn. For the insert of a row that is not new, gives that row's delete.
    pub fn observe(&mut self, event: &Event, indexes: Option<&ColumnIndexes>) -> Option<Record> {
        let previous = self.delete.take();
        match &event.change {
            Change::Delete(old) => {
                self.delete = Some(((event.version, event.ordinal + 1), old.clone()));
                None
            }
            Change::Insert(new) => {
                let (_, old) = previous.filter(|(at, _)| *at == (event.version, event.ordinal))?;
                let is_same =
                    |whole| indexes.is_some_and(|it| it.contents(&whole) == it.contents(&new.row));
                (old.is_rekeyed() || old.maybe_moved_row().is_some_and(is_same)).then_some(old)
            }
            Change::Update(_) | Change::Truncate(_) => None,
        }
    }
}
