//! Reading a sync's topics for `watchd verify --into`.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use krafka::Compression;
use krafka::consumer::IsolationLevel;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Cursor, Row, Table, TableName};

use super::state::{Layout, State};
use crate::keyed::verify::{Entry, Found, StoredCopy};
use crate::keyed::{key_of, rejected};
use crate::targets::kafka::brokers::Brokers;
use crate::targets::kafka::debezium::{Encoder, after_of, hash_of, shown_key};
use crate::targets::kafka::reader::RangeReader;
use crate::targets::kafka::session::{Session, read_all_stored};
use crate::targets::kafka::topics::Admin;

struct SyncedTopics {
    name: String,
    session: Session,
    layout: Layout,
    state: State,
    tables: Vec<TableName>,
    /// By the table's index, with the table that each was made for.
    encoders: BTreeMap<usize, (Table, Encoder)>,
}

pub async fn copies(brokers: &Arc<Brokers>) -> Result<Vec<Box<dyn StoredCopy>>, SinkError> {
    let mut copies = Vec::<Box<dyn StoredCopy>>::new();
    for stored in read_all_stored(&brokers.client(false).await?).await? {
        let stored = stored?;
        if stored.kind != "sync" {
            continue;
        }
        let mut session = Session::new(brokers.clone(), &stored.name, "sync", Compression::None);
        let (ledger, state) = session.read().await?;
        let state = State::parse(state)?;
        let cursor = ledger.entries()[0].cursor.as_ref();
        let tables = state.topics.keys().filter_map(|table| table.parse().ok());
        // The sync may have been given fewer tables since.
        let tables =
            tables.filter(|table| cursor.is_none_or(|cursor| cursor.span_of(table).is_some()));
        copies.push(Box::new(SyncedTopics {
            name: stored.name,
            session,
            layout: state.layout.clone().unwrap_or_default(),
            tables: tables.collect(),
            state,
            encoders: BTreeMap::new(),
        }));
    }
    Ok(copies)
}

#[async_trait]
impl StoredCopy for SyncedTopics {
    fn name(&self) -> &str {
        &self.name
    }

    fn tables(&self) -> Vec<TableName> {
        self.tables.clone()
    }

    fn place(&self, table: &TableName) -> String {
        self.layout.topic(table)
    }

    fn show(&self, key: &[u8]) -> String {
        shown_key(key).into_owned()
    }

    async fn cursor(&mut self) -> Result<Option<Cursor>, SinkError> {
        let (ledger, state) = self.session.read().await?;
        self.state = State::parse(state)?;
        Ok(ledger.entries()[0].cursor.clone())
    }

    fn entries(&mut self, table: &Table, row: &Row) -> Result<Vec<Entry>, SinkError> {
        let new = || (table.clone(), self.layout.encoder(table, ""));
        let known = self.encoders.entry(table.index()).or_insert_with(new);
        if !Arc::ptr_eq(known.0.schema(), table.schema()) {
            *known = new();
        }
        let encoded = known.1.encode(row);
        let (key, after) =
            encoded.map_err(|why| rejected(table.name(), &key_of(row), None, &why))?;
        Ok(vec![(known.1.key(&key).into(), hash_of(&after))])
    }

    async fn scan(&mut self, table: &TableName, found: &mut Found<'_>) -> Result<(), SinkError> {
        let kafka = self.session.kafka().await?;
        let admin = Admin::new(&kafka);
        let topic = self.layout.topic(table);
        let Some(mut extent) = admin.extent(&topic).await? else { return Ok(()) };
        let ends = self.state.topics.get(&table.to_string()).map(|state| &state.ends);
        for (partition, range) in &mut extent.partitions {
            // Short of the sync's open transaction, but past all that its cursor covers.
            let covered = ends.and_then(|ends| ends.get(partition)).copied().unwrap_or(0);
            range.end = range.end.min(covered.max(admin.stable_end(&topic, *partition).await?));
        }
        let mut reader =
            RangeReader::open(&kafka, &topic, extent.partitions, IsolationLevel::ReadCommitted)
                .await?;
        while let Some(records) = reader.next().await? {
            for record in records {
                let row = record
                    .value
                    .as_ref()
                    .map(|it| after_of(it, self.layout.has_schema).unwrap_or_default());
                found(&record.key.clone().unwrap_or_default(), row.map(hash_of))?;
            }
        }
        Ok(())
    }
}
