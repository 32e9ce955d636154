//! From a watch's signals to Debezium's records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::task::block_in_place;
use watchd_sdk::sink::{Claim, Ledger, SinkError};
use watchd_sdk::{Alter, Change, Cursor, Event, Record, Repair, Row, Signal, Table};

use super::comparison::{Comparison, Needed};
use super::output::Output;
use super::state::{Layout, Shape};
use crate::keyed::{Settings, Spill, Writer, key_of, rejected};
use crate::stop;
use crate::targets::kafka::brokers::Brokers;
use crate::targets::kafka::debezium::{Encoder, Fields, Op, Origin};

/// A table whose snapshot is arriving.
enum Resync {
    AwaitingSchema,
    Comparing(Comparison),
}

/// A row as JSON, and its key.
struct Encoded {
    key_payload: Vec<u8>,
    /// The record's partition and key.
    place: (i32, Bytes),
    row: Vec<u8>,
}

/// Tables are known by their index in the watch.
pub struct TopicWriter {
    settings: Arc<Settings>,
    layout: Layout,
    output: Output,
    encoders: BTreeMap<usize, Encoder>,
    resyncs: BTreeMap<usize, Resync>,
    /// A delete whose row has got another key. Its records name that key, which the next event has.
    rekeyed: Option<Event>,
    /// Of the last event or cursor.
    lsn: u64,
    /// The tables that the next claim starts from a snapshot.
    forgotten: BTreeSet<usize>,
}

fn version_of(origin: Origin<'_>) -> Option<watchd_sdk::Version> {
    match origin {
        Origin::Event(event) => Some(event.version),
        Origin::After(_) => None,
    }
}

impl TopicWriter {
    pub fn new(brokers: Arc<Brokers>, layout: Layout, settings: Arc<Settings>) -> Self {
        Self {
            output: Output::new(brokers, layout.clone(), settings.clone()),
            settings,
            layout,
            encoders: BTreeMap::new(),
            resyncs: BTreeMap::new(),
            rekeyed: None,
            lsn: 0,
            forgotten: BTreeSet::new(),
        }
    }

    fn encoder(&mut self, table: &Table) -> &Encoder {
        let new = || self.layout.encoder(table, &self.settings.database);
        self.encoders.entry(table.index()).or_insert_with(new)
    }

    fn encode(
        &mut self,
        table: &Table,
        row: &Row,
        origin: Origin<'_>,
    ) -> Result<Encoded, SinkError> {
        let encoder = self.encoder(table);
        let refuse = |why: String| rejected(table.name(), &key_of(row), version_of(origin), &why);
        let (key_payload, row) = encoder.encode(row).map_err(refuse)?;
        let key = encoder.key(&key_payload);
        Ok(Encoded {
            place: (self.output.topics[table.index()].state.partition(&key_payload), key),
            key_payload,
            row,
        })
    }

    fn needs_snapshot(&mut self, table: &Table, why: &str) -> SinkError {
        self.forgotten.insert(table.index());
        SinkError::Retry(format!("{} needs a snapshot: {why}", table.name()))
    }

    async fn apply(&mut self, signal: &Signal) -> Result<(), SinkError> {
        let moved = self.finish_rekey(Some(signal)).await?;
        match signal {
            Signal::Event(event) => {
                self.lsn = event.version.lsn.0;
                self.apply_event(event, moved).await
            }
            Signal::Resync(table, cause) => {
                tracing::info!("copying {}: {}", table.name(), cause.detail);
                self.resyncs.insert(table.index(), Resync::AwaitingSchema);
                Ok(())
            }
            Signal::Schema(table) => self.apply_schema(table).await,
            Signal::Row(record) => self.apply_row(record).await,
            Signal::SnapshotEnd(table) => self.end_snapshot(table).await,
            Signal::Alter(alter) => self.apply_alter(alter).await,
            Signal::Repair(Repair { table, cause, .. }) => {
                tracing::info!("repairing {}: {}", table.name(), cause.detail);
                Ok(())
            }
            Signal::Remove(Record { table, row, .. }) => {
                let origin = Origin::After(self.lsn);
                let old = self.encode(table, row, origin)?;
                self.delete(table, old.place, Some(&old.row), None, origin).await
            }
            _ => Ok(()),
        }
    }

    /// Writes the delete that was held back, and gives its key's payload if `next` is the same row.
    async fn finish_rekey(&mut self, next: Option<&Signal>) -> Result<Option<Bytes>, SinkError> {
        let Some(event @ Event { change: Change::Delete(record), .. }) = &self.rekeyed.take()
        else {
            return Ok(None);
        };
        let origin = Origin::Event(event);
        let new_key = match next {
            Some(Signal::Event(next @ Event { change: Change::Insert(new), .. }))
                if (next.version, next.ordinal) == (event.version, event.ordinal + 1) =>
            {
                Some(self.encode(&new.table, &new.row, origin)?.key_payload)
            }
            _ => None,
        };
        let old = self.encode(&record.table, event.old.as_ref().unwrap_or(&record.row), origin)?;
        let old_key = new_key.is_some().then(|| old.key_payload.into());
        let header = new_key.map(|key| ("__debezium.newkey", key.into()));
        self.delete(&record.table, old.place, Some(&old.row), header, origin).await?;
        Ok(old_key)
    }

    /// `old_key` is the payload of the key that an inserted row had before.
    async fn apply_event(
        &mut self,
        event: &Event,
        old_key: Option<Bytes>,
    ) -> Result<(), SinkError> {
        let origin = Origin::Event(event);
        let (Record { table, row, .. }, op) = match &event.change {
            Change::Insert(record) => (record, Op::Create),
            Change::Update(record) => (record, Op::Update),
            Change::Delete(record) if record.is_rekeyed() => {
                self.rekeyed = Some(event.clone());
                return Ok(());
            }
            Change::Delete(Record { table, row, .. }) => {
                let old = self.encode(table, event.old.as_ref().unwrap_or(row), origin)?;
                return self.delete(table, old.place, Some(&old.row), None, origin).await;
            }
            Change::Truncate(table) => {
                let live = self.output.fold(table.index()).await?;
                return self.delete_all(table, live, true, origin).await;
            }
        };
        let new = self.encode(table, row, origin)?;
        let old = event.old.as_ref().map(|old| self.encode(table, old, origin)).transpose()?;
        // Keys that SQL takes for equal, such as 0 and -0, may have other bytes.
        if let Some(old) = old.as_ref().filter(|old| old.place != new.place) {
            self.delete(table, old.place.clone(), Some(&old.row), None, origin).await?;
        }
        let before = old.as_ref().map(|old| &old.row[..]);
        let value = self.encoder(table).value(op, before, Some(&new.row), origin);
        let header = old_key.map(|key| ("__debezium.oldkey", key));
        self.output.send(table.index(), new.place, Some(value), header, Some(event.version)).await
    }

    /// With no row to show, it writes only the tombstone.
    async fn delete(
        &mut self,
        table: &Table,
        place: (i32, Bytes),
        before: Option<&[u8]>,
        header: Option<(&str, Bytes)>,
        origin: Origin<'_>,
    ) -> Result<(), SinkError> {
        let version = version_of(origin);
        if before.is_some() {
            let value = self.encoder(table).value(Op::Delete, before, None, origin);
            self.output
                .send(table.index(), place.clone(), Some(value), header.clone(), version)
                .await?;
        }
        self.output.send(table.index(), place, None, header, version).await
    }

    async fn delete_all(
        &mut self,
        table: &Table,
        mut live: Option<Spill>,
        is_same_shape: bool,
        origin: Origin<'_>,
    ) -> Result<(), SinkError> {
        while let Some(entry) = live.as_mut().map(|live| live.pop()).transpose()?.flatten() {
            let before = Some(&entry.value[..]).filter(|row| is_same_shape && !row.is_empty());
            self.delete(table, (entry.part, entry.key.into()), before, None, origin).await?;
        }
        Ok(())
    }

    /// Takes the table's new columns, and gives their shape.
    fn set_columns(&mut self, table: &Table) -> Shape {
        self.encoders.remove(&table.index());
        Shape::of(self.encoder(table))
    }

    async fn apply_schema(&mut self, table: &Table) -> Result<(), SinkError> {
        let index = table.index();
        let shape = self.set_columns(table);
        let mut is_same_shape =
            self.output.topics[index].state.shape.as_ref().is_some_and(|it| it.fits(&shape));
        match self.resyncs.get(&index) {
            Some(Resync::AwaitingSchema) => {
                let live = self.output.fold(index).await?;
                let opening = self.encoder(table).key_opening.clone();
                let topic = &mut self.output.topics[index].state;
                let (comparison, misplaced) =
                    block_in_place(|| Comparison::new(live, is_same_shape, &opening, topic))?;
                is_same_shape = comparison.is_same_shape;
                self.resyncs.insert(index, Resync::Comparing(comparison));
                self.output.mark_changed(index);
                self.delete_all(table, misplaced, false, Origin::After(self.lsn)).await?;
            }
            Some(Resync::Comparing(_)) if self.output.topics[index].state.shape.is_none() => {}
            _ if !is_same_shape => {
                return Err(self.needs_snapshot(table, "a column has another type"));
            }
            _ => {}
        }
        self.output.topics[index].state.shape = is_same_shape.then_some(shape);
        Ok(())
    }

    async fn apply_row(&mut self, Record { table, row, .. }: &Record) -> Result<(), SinkError> {
        let origin = Origin::After(self.lsn);
        let new = self.encode(table, row, origin)?;
        if let Some(Resync::Comparing(comparison)) = self.resyncs.get(&table.index()) {
            let Needed { tombstone, row } =
                comparison.take(&new.place, &new.key_payload, &new.row)?;
            if let Some(old_key) = tombstone {
                self.delete(table, (new.place.0, old_key), None, None, origin).await?;
            }
            if !row {
                return Ok(());
            }
        }
        let value = self.encoder(table).value(Op::Read, None, Some(&new.row), origin);
        self.output.send(table.index(), new.place, Some(value), None, None).await
    }

    async fn end_snapshot(&mut self, table: &Table) -> Result<(), SinkError> {
        if let Some(Resync::AwaitingSchema) = self.resyncs.get(&table.index()) {
            self.apply_schema(table).await?;
        }
        if let Some(Resync::Comparing(Comparison { live, is_same_shape, .. })) =
            self.resyncs.remove(&table.index())
        {
            self.delete_all(table, live, is_same_shape, Origin::After(self.lsn)).await?;
        }
        self.output.topics[table.index()].state.shape = Some(Shape::of(self.encoder(table)));
        Ok(())
    }

    /// Writes each row again that the alter changes, so that no event around it is lost to a snapshot.
    async fn apply_alter(&mut self, alter: &Alter) -> Result<(), SinkError> {
        let Alter { table, dropped, renamed, added, .. } = alter;
        let index = table.index();
        let shape = self.set_columns(table);
        let keeps_types = self.output.topics[index].state.shape.as_ref().is_some_and(|before| {
            let type_before = |at: Option<u32>| before.columns.get(at? as usize);
            let mut columns = alter.origins().iter().zip(&shape.columns);
            before.key == shape.key
                && columns.all(|(origin, now)| type_before(origin.index).is_none_or(|it| it == now))
        });
        let added = Encoder::encode_fields(added)
            .filter(|_| keeps_types && !self.resyncs.contains_key(&index));
        let Some(mut added) = added else {
            return Err(self.needs_snapshot(table, "its key or the type of a column has changed"));
        };
        added.retain(|_, value| value.get() != "null");
        self.output.topics[index].state.shape = Some(shape);
        self.output.mark_changed(index);
        if dropped.is_empty() && renamed.is_empty() && added.is_empty() {
            return Ok(());
        }
        tracing::info!("writing the rows of {} again, with their new columns", table.name());
        let mut live = self.output.fold(index).await?;
        while let Some(entry) = live.as_mut().map(|live| live.pop()).transpose()?.flatten() {
            let Ok(mut fields) = serde_json::from_slice::<Fields<'_>>(&entry.value) else {
                return Err(self.needs_snapshot(table, "its topic has another writer's records"));
            };
            fields.retain(|name, _| !dropped.contains(name));
            let moved = Vec::from_iter(
                renamed.iter().filter_map(|(old, new)| Some((new.clone(), fields.remove(old)?))),
            );
            fields.extend(moved);
            fields.extend(added.iter().map(|(name, value)| (name.clone(), &**value)));
            let row =
                BTreeMap::from_iter(table.columns().map(|(name, _)| (name, fields.get(name))));
            let row = serde_json::to_vec(&row).map_err(stop)?;
            let origin = Origin::After(self.lsn);
            let value = self.encoder(table).value(Op::Read, None, Some(&row), origin);
            self.output
                .send(index, (entry.part, entry.key.into()), Some(value), None, None)
                .await?;
        }
        Ok(())
    }

    async fn abort_on_error(&mut self, outcome: Result<(), SinkError>) -> Result<(), SinkError> {
        if outcome.is_err() {
            self.output.abort().await;
        }
        outcome
    }
}

#[async_trait]
impl Writer for TopicWriter {
    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        self.output.ledger().await
    }

    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        self.encoders.clear();
        self.resyncs.clear();
        self.rekeyed = None;
        let ledger = self.output.claim(claim, self.forgotten.clone()).await?;
        self.forgotten.clear();
        self.lsn = self.lsn.max(self.output.committed_lsn());
        Ok(ledger)
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        let outcome = async {
            for signal in signals {
                self.apply(signal).await?;
            }
            self.output.commit_part_if_due().await
        };
        let outcome = outcome.await;
        self.abort_on_error(outcome).await
    }

    async fn commit(&mut self, cursor: &Cursor) -> Result<(), SinkError> {
        self.lsn = cursor.version().lsn.0;
        let outcome = async {
            self.finish_rekey(None).await?;
            self.output.commit(cursor).await
        };
        let outcome = outcome.await;
        self.abort_on_error(outcome).await
    }

    async fn check(&mut self) -> Result<(), SinkError> {
        self.output.check_topics().await
    }
}
