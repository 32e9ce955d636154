//! A replica's watches that want only the rows with some values in a column.

use std::collections::HashMap;
use std::sync::Arc;

use watchd_proto::{ColumnReader, Frame, Op, Position};

use super::watched::Watched;

#[derive(Default)]
pub struct ValueWatches {
    /// By the hash of the value.
    columns: Vec<(ColumnReader, HashMap<u64, Arc<Watched>>)>,
    /// Additions and events since the entries of ended watches were last dropped.
    work: usize,
}

impl ValueWatches {
    pub fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Watched>> {
        self.columns.iter().flat_map(|(_, values)| values.values())
    }

    /// Call it between watches and between batches, with what they added or held.
    pub fn tidy(&mut self, work: usize) {
        const WORK_PER_ENTRY: usize = 4;
        self.work += work;
        let entries: usize = self.columns.iter().map(|(_, values)| values.len()).sum();
        if self.work > entries * WORK_PER_ENTRY {
            self.work = 0;
            self.columns.retain_mut(|(_, values)| {
                values.retain(|_, watched| watched.is_watched());
                !values.is_empty()
            });
        }
    }

    /// `last` is the log's newest event.
    pub fn entry(&mut self, column: &ColumnReader, hash: u64, last: Position) -> Arc<Watched> {
        let at = self.columns.iter().position(|(known, _)| known == column).unwrap_or_else(|| {
            self.columns.push((column.clone(), HashMap::new()));
            self.columns.len() - 1
        });
        self.columns[at].1.entry(hash).or_insert_with(|| Watched::new(last)).clone()
    }

    /// Visits the entries for the values that the event's row had, and has.
    pub fn concerned(
        &self,
        event: Frame<'_>,
        [old, value]: &mut [Vec<u8>; 2],
        mut visit: impl FnMut(&Arc<Watched>),
    ) {
        let new = Some(event.cells()).filter(|_| event.op() != Op::Delete);
        for row in new.into_iter().chain(event.whole_old(old)) {
            for (column, values) in &self.columns {
                values.get(&column.read(row, value).hash()).into_iter().for_each(&mut visit);
            }
        }
    }
}
