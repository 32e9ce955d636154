//! The log of the source in memory, and what a test can do to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use watchd_proto::{Lsn, TableName};

use super::table::Definition;
use crate::catalog::{Catalog, TableDescription};

/// Values by id.
pub type TableRows = BTreeMap<u64, u64>;

#[derive(Clone, Debug)]
pub(super) enum Entry {
    /// Inserts or updates a row.
    Put {
        table: TableName,
        id: u64,
        value: u64,
    },
    /// It may set one row, and the stream shows nothing of that.
    Ddl {
        table: TableName,
        kind: DdlKind,
        sets: Option<(u64, u64)>,
    },
    Barrier {
        connection: u64,
        id: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DdlKind {
    Alter,
    Rewrite,
    /// The row that it sets lasts for one position.
    Undone,
}

#[derive(Clone, Debug)]
pub(super) struct Record {
    /// Never used twice, even after a restore.
    pub number: u64,
    pub entry: Entry,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub created: Lsn,
    pub acknowledged: Lsn,
    /// The connection that streams from it.
    pub holder: Option<u64>,
    /// The id and position of a barrier that has written nothing, until the stream has shown it.
    pub barrier: Option<(u64, Lsn)>,
}

/// The record at index `n` of the log has position `n + 1`.
#[derive(Clone, Debug, Default)]
pub struct Database {
    /// As with MySQL, the source attaches by a resume token, and its barriers write nothing.
    pub is_slotless: bool,
    pub(super) log: Vec<Record>,
    pub(super) slot: Option<Slot>,
    /// Numbers records and connections.
    counter: u64,
    /// Connections below this number have ended.
    pub(super) first_open: u64,
    /// The index of DDL that is in the log, and that queries do not see yet.
    pub(super) invisible_ddl: Option<usize>,
}

impl Database {
    pub fn end(&self) -> Lsn {
        Lsn(self.log.len() as u64)
    }

    pub(super) fn run(&self) -> u64 {
        self.first_open + 1
    }

    /// `None` if there is no slot.
    pub fn acknowledged(&self) -> Option<Lsn> {
        self.slot.map(|slot| slot.acknowledged)
    }

    pub fn put(&mut self, table: &TableName, id: u64, value: u64) {
        self.append(Entry::Put { table: table.clone(), id, value });
    }

    /// Creates the table, or changes its key. `sets` is a row's id and new value.
    pub fn alter(&mut self, table: &TableName, sets: Option<(u64, u64)>) {
        self.append(Entry::Ddl { table: table.clone(), kind: DdlKind::Alter, sets });
    }

    /// DDL of which the catalog cannot tell whether it has changed rows.
    pub fn rewrite(&mut self, table: &TableName, sets: Option<(u64, u64)>) {
        self.append(Entry::Ddl { table: table.clone(), kind: DdlKind::Rewrite, sets });
    }

    /// DDL that sets a row, and more that takes it away again. The catalog shows only that there was some.
    pub fn do_and_undo(&mut self, table: &TableName, id: u64) {
        for sets in [Some((id, 0)), None] {
            self.append(Entry::Ddl { table: table.clone(), kind: DdlKind::Undone, sets });
        }
    }

    /// Hides the DDL that was just run from queries, as a wait for a synchronous standby does.
    pub fn hide_ddl(&mut self) {
        let is_undone =
            |record: &Record| matches!(record.entry, Entry::Ddl { kind: DdlKind::Undone, .. });
        let records = if self.log.last().is_some_and(is_undone) { 2 } else { 1 };
        self.invisible_ddl.get_or_insert(self.log.len() - records);
    }

    pub fn show_ddl(&mut self) {
        self.invisible_ddl = None;
    }

    pub fn restart(&mut self) {
        self.first_open = self.draw();
        self.invisible_ddl = None;
        self.slot.iter_mut().for_each(|slot| slot.holder = None);
    }

    pub fn drop_slot(&mut self) {
        self.restart();
        self.slot = None;
    }

    /// Goes back to a copy of the disk from when the log ended at `end`.
    pub fn restore(&mut self, end: Lsn) {
        self.restart();
        self.log.truncate(end.0 as usize);
        self.log.pop_if(|last| {
            matches!(last.entry, Entry::Ddl { kind: DdlKind::Undone, sets: Some(_), .. })
        });
        let end = self.end();
        self.slot.take_if(|slot| slot.created > end);
        self.slot.iter_mut().for_each(|slot| slot.acknowledged = slot.acknowledged.min(end));
    }

    /// The table as it was at a position. `None` if the log does not reach that far.
    pub fn rows(&self, name: &TableName, at: Lsn) -> Option<TableRows> {
        let written =
            self.log.get(..at.0 as usize)?.iter().zip(1..).filter_map(
                |(record, lsn)| match &record.entry {
                    Entry::Ddl { kind: DdlKind::Undone, .. } if lsn < at.0 => None,
                    Entry::Put { table, id, value } if table == name => Some((*id, *value)),
                    Entry::Ddl { table, sets, .. } if table == name => *sets,
                    _ => None,
                },
            );
        Some(written.collect())
    }

    /// Names the log through a position, which a restore would change.
    pub(super) fn token_at(&self, position: Lsn) -> Bytes {
        let last = self.log.iter().take(position.0 as usize).next_back();
        [position.0, last.map_or(0, |record| record.number)].map(u64::to_be_bytes).concat().into()
    }

    pub(super) fn position_of(&self, token: &[u8]) -> Option<Lsn> {
        let position = Lsn(u64::from_be_bytes(*token.first_chunk()?));
        (position <= self.end() && self.token_at(position) == token).then_some(position)
    }

    pub(super) fn draw(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub(super) fn append(&mut self, entry: Entry) {
        let number = self.draw();
        self.log.push(Record { number, entry });
    }

    pub(super) fn definitions(&self, at: Lsn) -> BTreeMap<TableName, Definition> {
        let mut tables = BTreeMap::<TableName, Definition>::new();
        for Record { number, entry } in self.log.iter().take(at.0 as usize) {
            if let Entry::Ddl { table, kind, .. } = entry {
                let table = tables.entry(table.clone()).or_default();
                match kind {
                    DdlKind::Alter => table.columns = *number,
                    DdlKind::Rewrite => table.storage = *number,
                    DdlKind::Undone => table.touched = *number,
                }
            }
        }
        tables
    }

    pub fn catalog(&self) -> Catalog {
        let (visible, invisible) = self.log.split_at(self.invisible_ddl.unwrap_or(self.log.len()));
        let describe = |(name, table)| (name, Ok(Arc::new(table) as Arc<dyn TableDescription>));
        let tables = self.definitions(Lsn(visible.len() as u64)).into_iter().map(describe);
        let changing = invisible.iter().filter_map(|record| match &record.entry {
            Entry::Ddl { table, .. } => Some(table.clone()),
            _ => None,
        });
        Catalog {
            tables: Arc::new(tables.collect()),
            changing: BTreeSet::from_iter(changing),
            covers: self.end(),
            ddl_through: self.end(),
        }
    }
}
