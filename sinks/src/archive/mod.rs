//! `watchd archive`: a watch's signals as rows of an event log, appended with their cursor.

mod copy;
mod entry;
mod log;
mod replay;

use watchd_proto::faults::wall_clock;
use watchd_proto::{pb, planted};
use watchd_sdk::sink::{Claim, Ledger, Sink, SinkError};
use watchd_sdk::{Change, Cursor, Event, Missed, Signal, TableName};

use self::entry::{Entry, State, TYPES, ensure_tables};
pub use self::replay::{Archive, Delivery, Request, Start};
use crate::database::{LedgerStore, comma_list, literal};
use crate::{DatabaseUrl, stop};

pub struct ArchiveSink {
    store: LedgerStore,
    /// The user chose the name.
    is_named: bool,
    tables: Vec<TableName>,
    /// `state` and `cursor` are those of the last commit.
    state: State,
    cursor: Option<Cursor>,
    /// The number of the last entry written, committed or not.
    seq: u64,
}

impl ArchiveSink {
    pub fn new(url: &DatabaseUrl, name: &str, is_named: bool, tables: Vec<TableName>) -> Self {
        let store = LedgerStore::new(url, name, "archive");
        Self { store, is_named, tables, state: State::default(), cursor: None, seq: 0 }
    }

    /// A default name comes from the first table. So with the tables in another order, an archive
    /// would begin beside the old one, and neither would have the changes in between.
    async fn check_is_first(&mut self) -> Result<(), SinkError> {
        let name = self.store.name.clone();
        let database = self.store.database().await?;
        if !database.has_table("watchd_event_schemas").await? {
            return Ok(());
        }
        let tables = comma_list(self.tables.iter().map(|table| literal(&table.to_string())));
        let others = format!(
            "SELECT min(archive) FROM watchd_event_schemas WHERE table_name IN ({tables}) AND archive <> {}",
            literal(&name)
        );
        match database.value(&others).await? {
            None => Ok(()),
            Some(other) => Err(stop(format!(
                "the target has the archive {other} of some of these tables: pass --name {other} to \
                 go on with it, or --name {name} to begin a second one"
            ))),
        }
    }

    async fn take_over(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        let name = literal(&self.store.name);
        let database = self.store.begin_claim(claim).await?;
        let has_events = database.has_table("watchd_events").await?;
        ensure_tables(database).await?;
        let (ledger, state) = self.store.load().await?;
        self.state = State::parse(state)?;
        if !has_events && self.state.seq > 0 {
            return Err(stop(format!(
                "watchd_events has been dropped under archive {name}: start another --name"
            )));
        }
        self.cursor = ledger.entries()[0].cursor.clone();
        self.seq = self.state.seq;
        Ok(self.store.finish_claim(claim).await?.0)
    }

    async fn append(
        &mut self,
        signals: &[Signal],
        cursor: Option<&Cursor>,
    ) -> Result<(), SinkError> {
        let now = wall_clock();
        let mut entries = Vec::new();
        let mut schemas = Vec::new();
        let name = self.store.name.clone();
        let version = self.cursor.as_ref().map(Cursor::version);
        let is_edge = |cursor: &Cursor| cursor.evidence().precedes_unobserved;
        if self.seq == self.state.seq {
            let left = watchd_sdk::Cause::new(
                pb::Reason::Unspecified.because("the table was left out of the archive"),
            );
            let dropped = self.state.tables.iter().filter(|table| !self.tables.contains(table));
            entries.extend(dropped.map(|table| Entry::gap(table, version, &left, now)));
        }
        for signal in signals {
            if let Signal::Event(event) = signal {
                entries.extend(Entry::of_old_row(event));
            }
            entries.push(match signal {
                Signal::Resync(table, cause) => match self.state.known.contains(table.name()) {
                    true => {
                        tracing::warn!("recording a gap in {}: {}", table.name(), cause.detail);
                        Entry::gap(table.name(), version, cause, now)
                    }
                    false => Entry::new("resync", Some(table.name()), now),
                },
                Signal::Schema(table) => {
                    let seq = self.seq + 1 + entries.len() as u64;
                    let schema = table.schema();
                    let json = serde_json::to_string(schema).map_err(stop)?;
                    let [archive, table_name, json] =
                        [&name, &table.name().to_string(), &json].map(|text| literal(text));
                    schemas.push(format!("({archive}, {seq}, {table_name}, {json})"));
                    Entry::new("schema", Some(table.name()), now)
                }
                Signal::Row(record) => Entry::of_record("row", record, now),
                Signal::Remove(record) => Entry::of_record("remove", record, now),
                Signal::Alter(alter) => Entry::of_alter(alter, now),
                Signal::Repair(repair) => {
                    if repair.missed != Missed::Nothing {
                        let table = repair.table.name();
                        tracing::warn!("recording a gap in {table}: {}", repair.cause.detail);
                    }
                    Entry::of_repair(repair, version, now)
                }
                Signal::SnapshotEnd(table) => Entry::new("snapshot_end", Some(table.name()), now),
                Signal::Event(Event { change: Change::Truncate(_), .. }) if planted!(LostEntry) => {
                    continue;
                }
                Signal::Event(event) => Entry::of_event(event),
                other => return Err(stop(format!("this release cannot archive {other:?}"))),
            });
        }
        // A replay must find both edges of versions that were not observed.
        let is_due =
            self.seq > self.state.seq || !entries.is_empty() || self.cursor.iter().any(is_edge);
        if let Some(cursor) = cursor.filter(|it| is_due || is_edge(it)) {
            entries.push(Entry::progress(cursor, now));
        }
        let numbered = entries.into_iter().zip(self.seq + 1..);
        let rows = Vec::from_iter(numbered.map(|(entry, seq)| entry.into_row(&name, seq)));
        self.seq += rows.len() as u64;
        let database = self.store.transaction().await?;
        if !schemas.is_empty() {
            database
                .run(&format!("INSERT INTO watchd_event_schemas VALUES {}", comma_list(schemas)))
                .await?;
        }
        if !rows.is_empty() {
            database.append("watchd_events", TYPES, &rows).await?;
        }
        Ok(())
    }

    async fn finish(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        self.append(&[], Some(cursor)).await?;
        assert!(self.seq >= self.state.seq, "the archive's sequence number went back");
        let known = self.state.known.iter().chain(&self.tables).cloned().collect();
        let state = State { seq: self.seq, tables: self.tables.clone(), known };
        let text = serde_json::to_string(&state).map_err(stop)?;
        self.store.commit(claim, cursor, (state.seq > self.state.seq).then_some(&text)).await?;
        self.state = state;
        self.cursor = Some(cursor.clone());
        Ok(())
    }
}

impl Sink for ArchiveSink {
    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        let ledger = self.store.read().await?.0;
        if !self.is_named && ledger.entries().iter().all(|entry| entry.cursor.is_none()) {
            let checked = self.check_is_first().await;
            self.store.end_read();
            self.store.close_on_error(checked)?;
        }
        Ok(ledger)
    }

    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        let outcome = self.take_over(claim).await;
        self.store.close_on_error(outcome)
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        let outcome = self.append(signals, None).await;
        self.store.close_on_error(outcome)
    }

    async fn commit(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        let outcome = self.finish(claim, cursor).await;
        self.store.close_on_error(outcome)
    }
}
