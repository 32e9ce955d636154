//! A table's rows at some entry, worked out from its last snapshot and all that followed. They lie in
//! a temporary SQLite database, so a table can be larger than memory.

use rusqlite::{Connection, params};
use watchd_proto::{BatchBuilder, Header};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Alter, Change, Record, Row, Signal, Table};

use crate::stop;

const PAGE_ROWS: u32 = 1024;

pub struct TableCopy {
    rows: Connection,
    /// The number of the last entry applied.
    pub seq: u64,
    /// With the columns that it has there.
    pub table: Table,
    /// Each with the table before it. A row is stored with how many of them preceded it.
    alters: Vec<(Table, Alter)>,
}

fn failed(error: rusqlite::Error) -> SinkError {
    stop(format!(
        "cannot keep a table's rows in a temporary file ({error}): set TMPDIR to a disk with room"
    ))
}

impl TableCopy {
    /// An empty one. A resync must follow entry `seq`.
    pub fn new(table: Table, seq: u64) -> Result<Self, SinkError> {
        // With no name, the file is private and goes with the connection.
        let rows = Connection::open("").map_err(failed)?;
        let create = "PRAGMA journal_mode = OFF; BEGIN;
            CREATE TABLE copy (key PRIMARY KEY, alters, cells) WITHOUT ROWID";
        rows.execute_batch(create).map_err(failed)?;
        Ok(Self { rows, seq, table, alters: Vec::new() })
    }

    pub fn apply(&mut self, signal: Signal) -> Result<(), SinkError> {
        let applied = match signal {
            Signal::Resync(..) => self.clear(),
            Signal::Row(record) => self.put(&record),
            Signal::Remove(record) => self.delete(&record),
            Signal::Event(event) => match event.change {
                Change::Insert(record) | Change::Update(record) => self.put(&record),
                Change::Delete(record) => self.delete(&record),
                Change::Truncate(_) => self.clear(),
            },
            Signal::Schema(table) => {
                self.table = table;
                Ok(())
            }
            Signal::Alter(alter) => {
                let before = std::mem::replace(&mut self.table, alter.table.clone());
                self.alters.push((before, alter));
                Ok(())
            }
            _ => Ok(()),
        };
        applied.map_err(failed)
    }

    fn clear(&mut self) -> rusqlite::Result<()> {
        self.alters.clear();
        self.rows.execute_batch("DELETE FROM copy")
    }

    fn put(&self, record: &Record) -> rusqlite::Result<()> {
        let row = params![record.encoded_key(), self.alters.len() as i64, &record.row.cells()[..]];
        self.rows.prepare_cached("REPLACE INTO copy VALUES (?, ?, ?)")?.execute(row).map(drop)
    }

    fn delete(&self, record: &Record) -> rusqlite::Result<()> {
        let mut delete = self.rows.prepare_cached("DELETE FROM copy WHERE key = ?")?;
        delete.execute([record.encoded_key()]).map(drop)
    }

    /// The next rows in key order, from the encoded key `start` on. Empty after the last.
    pub fn page(&self, start: &[u8]) -> Result<Vec<Record>, SinkError> {
        let select = "SELECT key, alters, cells FROM copy WHERE key >= ? ORDER BY key LIMIT ?";
        let mut select = self.rows.prepare_cached(select).map_err(failed)?;
        let stored =
            select.query_map(params![start, PAGE_ROWS], |row| row.try_into()).map_err(failed)?;
        let record = |stored: rusqlite::Result<(Vec<u8>, u32, Vec<u8>)>| {
            let (key, applied, cells) = stored.map_err(failed)?;
            let later = &self.alters[applied as usize..];
            let written = later.first().map_or(&self.table, |(before, _)| before);
            let row = Row::new(written.schema().clone(), cells.into()).map_err(stop)?;
            let row = later.iter().fold(row, |row, (_, alter)| alter.apply(&row));
            let mut frame = BatchBuilder::default();
            frame.push(Header::default(), &key, row.cells());
            Record::new(&self.table, frame.finish()).map_err(stop)
        };
        stored.map(record).collect()
    }
}
