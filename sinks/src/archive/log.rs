//! Reading an archive's entries, and the schemas beside them.

use watchd_proto::KeyRange;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Signal, Table, TableName};

use super::copy::TableCopy;
use super::entry::Entry;
use crate::database::{LedgerStore, literal};
use crate::{parse_stored, stop};

const PAGE_ENTRIES: u64 = 1024;

pub struct Log {
    pub store: LedgerStore,
    /// Entries above this one are not read.
    pub last_seq: u64,
}

impl Log {
    pub fn damaged(&self, seq: u64) -> SinkError {
        stop(format!("entry {seq} of archive {} is damaged or has been deleted", self.store.name))
    }

    /// `rest` continues a WHERE clause that selects this archive.
    pub async fn entries(&mut self, rest: &str) -> Result<Vec<(u64, Entry)>, SinkError> {
        let name = self.store.name.clone();
        let last_seq = self.last_seq;
        let database = self.store.database().await?;
        let columns = Entry::columns(database);
        let archive = literal(&name);
        let sql = format!(
            "SELECT {columns} FROM watchd_events WHERE archive = {archive} AND seq <= {last_seq} {rest}"
        );
        let entries =
            database.query(&sql).await?.into_iter().map(Entry::parse).collect::<Option<_>>();
        entries.ok_or_else(|| stop(format!("an entry of archive {name} is damaged")))
    }

    /// Some entries from the one after `after` to at most `last`, with an error from any hole on.
    pub async fn page(
        &mut self,
        after: u64,
        last: u64,
    ) -> Result<Vec<Result<(u64, Entry), SinkError>>, SinkError> {
        let first = after + 1;
        let last = last.min(after + PAGE_ENTRIES);
        let found =
            self.entries(&format!("AND seq BETWEEN {first} AND {last} ORDER BY seq")).await?;
        let mut found = found.into_iter();
        let entry =
            |seq| found.next().filter(|(own, _)| *own == seq).ok_or_else(|| self.damaged(seq));
        Ok((first..=last).map(entry).collect())
    }

    /// The table with the columns that it had at an entry. It has none before its first.
    pub async fn table_at(
        &mut self,
        name: &TableName,
        index: usize,
        seq: u64,
    ) -> Result<Table, SinkError> {
        let sql = format!(
            "SELECT schema FROM watchd_event_schemas WHERE archive = {} AND table_name = {} AND seq <= {seq} \
             ORDER BY seq DESC LIMIT 1",
            literal(&self.store.name),
            literal(&name.to_string())
        );
        let schema = self.store.database().await?.value(&sql).await?;
        let damage = format!("the columns of {name} in watchd_event_schemas are damaged");
        Ok(Table::new(name.clone(), index, KeyRange::default(), parse_stored(schema, &damage)?))
    }

    /// What an entry of `table` stands for. `old` is the entry before it, if that has its old row.
    pub async fn signal(
        &mut self,
        table: &Table,
        (seq, entry): &(u64, Entry),
        old: Option<&Entry>,
    ) -> Result<Signal, SinkError> {
        let signal = match entry.kind.as_str() {
            "schema" => {
                Some(Signal::Schema(self.table_at(table.name(), table.index(), *seq).await?))
            }
            // Its schema is the next entry.
            "alter" => {
                entry.alter(table, self.table_at(table.name(), table.index(), seq + 1).await?)
            }
            _ => entry.signal(table, old),
        };
        signal.ok_or_else(|| self.damaged(*seq))
    }

    /// The table's rows after entry `seq`. `known` may have them at an earlier entry.
    pub async fn copy_at(
        &mut self,
        table: &Table,
        seq: u64,
        known: Option<TableCopy>,
    ) -> Result<TableCopy, SinkError> {
        let name = table.name();
        let last_snapshot = format!(
            "AND seq BETWEEN {} AND {seq} AND table_name = {} AND type IN ('resync', 'gap') \
             ORDER BY seq DESC LIMIT 1",
            known.as_ref().map_or(0, |copy| copy.seq + 1),
            literal(&name.to_string())
        );
        let mut copy = match (self.entries(&last_snapshot).await?.pop(), known) {
            (Some((start, _)), _) => TableCopy::new(table.clone(), start - 1)?,
            (None, Some(known)) => known,
            (None, None) => {
                return Err(stop(format!(
                    "{name} was altered or repaired at entry {seq} of archive {}. A resync there needs \
                     the table's last snapshot, which has been deleted: print the entries with --patch",
                    self.store.name
                )));
            }
        };
        while copy.seq < seq {
            for numbered in self.page(copy.seq, seq).await? {
                let numbered = numbered?;
                if numbered.1.table.as_ref() == Some(name) && !numbered.1.is_old_row() {
                    copy.apply(self.signal(&copy.table.clone(), &numbered, None).await?)?;
                }
                copy.seq = numbered.0;
            }
        }
        Ok(copy)
    }
}
