//! A map in a temporary SQLite database, so that it can be larger than memory.

use rusqlite::{Connection, OptionalExtension, params};
use watchd_sdk::sink::SinkError;

use crate::stop;

/// Values by part and key.
pub struct Spill(Connection);

pub struct Entry {
    pub part: i32,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

pub(super) fn failed(error: rusqlite::Error) -> SinkError {
    stop(format!("cannot keep rows in a temporary file ({error}): set TMPDIR to a disk with room"))
}

/// With no name, the file is private and goes with the connection.
pub(super) fn open(tables: &str) -> Result<Connection, SinkError> {
    let connection = Connection::open("").map_err(failed)?;
    let setup = format!("PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768; BEGIN; {tables}");
    connection.execute_batch(&setup).map_err(failed)?;
    Ok(connection)
}

impl Spill {
    pub fn new() -> Result<Self, SinkError> {
        open("CREATE TABLE entries (part, key, value, PRIMARY KEY (part, key))").map(Self)
    }

    /// `None` removes the key.
    pub fn set(&self, part: i32, key: &[u8], value: Option<&[u8]>) -> Result<(), SinkError> {
        let Some(value) = value else { return self.take(part, key).map(drop) };
        let mut replace =
            self.0.prepare_cached("REPLACE INTO entries VALUES (?, ?, ?)").map_err(failed)?;
        replace.execute(params![part, key, value]).map(drop).map_err(failed)
    }

    pub fn take(&self, part: i32, key: &[u8]) -> Result<Option<Vec<u8>>, SinkError> {
        let sql = "DELETE FROM entries WHERE part = ? AND key = ? RETURNING value";
        let mut delete = self.0.prepare_cached(sql).map_err(failed)?;
        delete.query_row(params![part, key], |row| row.get(0)).optional().map_err(failed)
    }

    pub fn each_key(
        &self,
        mut each: impl FnMut(i32, &[u8]) -> Result<(), SinkError>,
    ) -> Result<(), SinkError> {
        let mut select = self.0.prepare("SELECT part, key FROM entries").map_err(failed)?;
        let keys = select.query_map([], |row| Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?)));
        keys.map_err(failed)?
            .try_for_each(|found| found.map_err(failed).and_then(|(part, key)| each(part, &key)))
    }

    /// Takes any one entry.
    pub fn pop(&self) -> Result<Option<Entry>, SinkError> {
        let sql = "DELETE FROM entries WHERE rowid = (SELECT min(rowid) FROM entries) \
            RETURNING part, key, value";
        let mut delete = self.0.prepare_cached(sql).map_err(failed)?;
        let entry = delete.query_row([], |row| {
            Ok(Entry { part: row.get(0)?, key: row.get(1)?, value: row.get(2)? })
        });
        entry.optional().map_err(failed)
    }
}
