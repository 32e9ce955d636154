//! A sync's topics: claiming them, writing records to them, and reading them back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use krafka::consumer::IsolationLevel;
use krafka::{Compression, Record};
use tokio::task::block_in_place;
use tokio::time::Instant;
use watchd_sdk::sink::{Claim, Ledger, SinkError};
use watchd_sdk::{Cursor, Version};

use super::state::{Layout, State, TopicState};
use crate::ingest::{Extent, Offsets};
use crate::keyed::{Settings, Spill, rejected, whole_ledger};
use crate::stop;
use crate::targets::kafka::brokers::{Brokers, on_topic};
use crate::targets::kafka::debezium::{after_of, shown_key};
use crate::targets::kafka::reader::RangeReader;
use crate::targets::kafka::session::{Failure, Sending, Session, read_all_stored};
use crate::targets::kafka::topics::{Admin, BROKER_DEFAULT, RECORD_BYTES_MAX, record_bytes_max};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// A partition takes one batch at a time, and a slow broker must take all of these within the
/// delivery timeout.
const UNSETTLED_BYTES_MAX: usize = 4 << 20;
/// A first copy has no cursor to keep atomic, so it commits after this many records.
const FIRST_COPY_RECORDS: usize = 65_536;

pub struct Topic {
    name: String,
    pub state: TopicState,
    /// Where each partition ended at the last commit. Only this sync's open transaction follows.
    committed: Offsets,
    record_bytes_max: usize,
}

/// Whose record is on its way.
struct Sent {
    table: usize,
    key: Bytes,
    version: Option<Version>,
    bytes: usize,
}

/// Tables are known by their index in the watch.
pub struct Output {
    settings: Arc<Settings>,
    layout: Layout,
    session: Session,
    state: State,
    pub topics: Vec<Topic>,
    /// As last committed.
    cursor: Option<Cursor>,
    /// The tables that the open transaction has changed.
    changed: BTreeSet<usize>,
    uncommitted: usize,
    unsettled: Vec<(Sending, Sent)>,
    unsettled_bytes: usize,
    next_check: Instant,
    /// The other syncs' names by their topics' ids, once a claim has needed them.
    owners: Option<BTreeMap<String, String>>,
}

impl Output {
    pub fn new(brokers: Arc<Brokers>, layout: Layout, settings: Arc<Settings>) -> Self {
        Self {
            session: Session::new(brokers, &settings.name, "sync", Compression::Lz4),
            settings,
            layout,
            state: State::default(),
            topics: Vec::new(),
            cursor: None,
            changed: BTreeSet::new(),
            uncommitted: 0,
            unsettled: Vec::new(),
            unsettled_bytes: 0,
            next_check: Instant::now(),
            owners: None,
        }
    }

    fn check_layout(&self, state: &State) -> Result<(), SinkError> {
        match state.layout.as_ref().is_none_or(|it| *it == self.layout)
            || self.settings.is_rebuilding()
        {
            true => Ok(()),
            false => Err(self.settings.other_flags("--topic-prefix or --no-schema")),
        }
    }

    async fn extents(&mut self) -> Result<BTreeMap<String, Extent>, SinkError> {
        let names = Vec::from_iter(self.settings.names().iter().map(|it| self.layout.topic(it)));
        let names = Vec::from_iter(names.iter().map(String::as_str));
        Admin::new(&self.session.kafka().await?).extents(&names).await
    }

    /// Without the cursor if a topic lacks what that covers.
    pub async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        let (mut ledger, state) = self.session.read().await?;
        let state = State::parse(state)?;
        self.check_layout(&state)?;
        let extents = self.extents().await?;
        let has_loss = self.settings.names().iter().any(|table| {
            let stored = state.topics.get(&table.to_string());
            stored.is_some_and(|it| it.loss(extents.get(&self.layout.topic(table))).is_some())
        });
        if has_loss {
            ledger.forget();
        }
        Ok(ledger)
    }

    /// The `forgotten` tables start from a snapshot, as do those whose topics have lost records.
    pub async fn claim(
        &mut self,
        claim: &Claim,
        mut forgotten: BTreeSet<usize>,
    ) -> Result<Ledger, SinkError> {
        self.unsettled.clear();
        self.unsettled_bytes = 0;
        self.owners = None;
        let (ledger, state) = self.session.claim(claim).await?;
        self.state = State::parse(state)?;
        self.check_layout(&self.state)?;
        let mut extents = self.extents().await?;
        self.topics.clear();
        for (index, table) in self.settings.names().iter().enumerate() {
            let name = self.layout.topic(table);
            let extent = extents.remove(&name);
            let stored = self.state.topics.get(&table.to_string()).cloned();
            let loss = stored.as_ref().and_then(|stored| stored.loss(extent.as_ref()));
            let is_same_layout = self.state.layout.as_ref() == Some(&self.layout);
            if let Some(loss) = loss.filter(|_| is_same_layout) {
                tracing::warn!("topic {name} {loss}: copying {table} again");
            }
            if stored.is_none() || loss.is_some() || self.settings.is_rebuilding() {
                forgotten.insert(index);
            }
            let mut topic = self.open_topic(name, extent, stored).await?;
            topic.state.shape = topic.state.shape.filter(|_| is_same_layout);
            self.topics.push(topic);
        }
        self.state.layout = Some(self.layout.clone());
        let cursor = self.settings.narrow(ledger.entries()[0].cursor.as_ref(), &forgotten);
        self.store(cursor.clone()).await?;
        whole_ledger(claim.epoch(), cursor)
    }

    async fn open_topic(
        &mut self,
        name: String,
        extent: Option<Extent>,
        stored: Option<TopicState>,
    ) -> Result<Topic, SinkError> {
        let admin = Admin::new(&self.session.kafka().await?);
        let extent = match extent {
            Some(extent) => extent,
            None => admin.create_compacted(&name, BROKER_DEFAULT, BROKER_DEFAULT, &[]).await?,
        };
        let settings = admin.settings(&name).await?;
        if let Some(policy) = settings.get("cleanup.policy").filter(|policy| *policy != "compact") {
            return Err(stop(format!(
                "topic {name} has cleanup.policy={policy}, so it would lose the rows that do not \
                 change: set cleanup.policy=compact"
            )));
        }
        let state = match stored.filter(|stored| stored.id == extent.id) {
            Some(stored) if stored.loss(Some(&extent)).is_none() => stored,
            Some(stored) => {
                let mut state = TopicState {
                    shape: stored.shape,
                    key_opening: stored.key_opening,
                    ..TopicState::new(&extent)
                };
                state.ends.retain(|partition, _| stored.ends.contains_key(partition));
                state
            }
            None if self.settings.overwrite => TopicState::new(&extent),
            None if extent.partitions.values().all(|it| it.is_empty()) => {
                self.check_unowned(&name, &extent).await?;
                TopicState::new(&extent)
            }
            None => {
                return Err(stop(format!(
                    "topic {name} has records that sync {} did not write: pass --overwrite to make it \
                     fold to the table, or another --topic-prefix",
                    self.settings.name
                )));
            }
        };
        Ok(Topic {
            name,
            state,
            committed: extent.partitions.iter().map(|(at, range)| (*at, range.end)).collect(),
            record_bytes_max: record_bytes_max(&settings),
        })
    }

    /// An empty topic may be that of another sync, whose table is empty.
    async fn check_unowned(&mut self, topic: &str, extent: &Extent) -> Result<(), SinkError> {
        if self.owners.is_none() {
            let others = read_all_stored(&self.session.kafka().await?).await?.into_iter().flatten();
            let others = others.filter(|it| it.kind == "sync" && it.name != self.settings.name);
            let owned = others.flat_map(|other| {
                let topics = State::parse(other.state).unwrap_or_default().topics.into_values();
                topics.map(move |topic| (topic.id, other.name.clone()))
            });
            self.owners = Some(owned.collect());
        }
        match self.owners.as_ref().and_then(|owners| owners.get(&extent.id)) {
            Some(owner) => Err(stop(format!(
                "topic {topic} is that of sync {owner}: pass another --topic-prefix, or --overwrite if \
                 that one is gone for good"
            ))),
            None => Ok(()),
        }
    }

    /// The cursor's LSN, or 0.
    pub fn committed_lsn(&self) -> u64 {
        self.cursor.as_ref().map_or(0, |cursor| cursor.version().lsn.0)
    }

    /// With no value, it is a tombstone. `version` is that of its event.
    pub async fn send(
        &mut self,
        table: usize,
        (partition, key): (i32, Bytes),
        value: Option<Bytes>,
        header: Option<(&str, Bytes)>,
        version: Option<Version>,
    ) -> Result<(), SinkError> {
        let topic = &self.topics[table];
        let mut record = Record::tombstone(&topic.name, key.clone()).partition(partition);
        record.value = value;
        record.headers.extend(header.map(|(name, value)| (name.to_owned(), Some(value))));
        let bytes = record.estimated_size();
        let sent = Sent { table, key, version, bytes };
        if bytes > topic.record_bytes_max {
            let why = format!(
                "it has {bytes} bytes, which is over the max.message.bytes of topic {}, or watchd's \
                 limit of {RECORD_BYTES_MAX}. An update has the row twice. Raise that setting, or change the \
                 row and pass --rebuild",
                topic.name
            );
            return Err(self.rejection(&sent, &why));
        }
        self.unsettled.push((self.session.send(record).await?, sent));
        self.unsettled_bytes += bytes;
        self.changed.insert(table);
        self.uncommitted += 1;
        if self.unsettled_bytes >= UNSETTLED_BYTES_MAX {
            // The other half keeps the broker busy meanwhile.
            self.settle_first(self.unsettled.len().div_ceil(2)).await?;
            self.commit_part_if_due().await?;
        }
        Ok(())
    }

    fn rejection(&self, sent: &Sent, why: &str) -> SinkError {
        rejected(self.settings.tables[sent.table].name(), &shown_key(&sent.key), sent.version, why)
    }

    async fn settle(&mut self) -> Result<(), SinkError> {
        self.settle_first(self.unsettled.len()).await
    }

    async fn settle_first(&mut self, count: usize) -> Result<(), SinkError> {
        let (sending, sent): (Vec<_>, Vec<_>) = self.unsettled.drain(..count).unzip();
        self.unsettled_bytes -= sent.iter().map(|sent| sent.bytes).sum::<usize>();
        let written =
            self.session.settle(sending).await.map_err(|(index, failure)| match failure {
                Failure::Refused(why) => self.rejection(&sent[index], &why),
                Failure::Other(error) => on_topic(&self.topics[sent[index].table].name, error),
            })?;
        for (record, Sent { table, .. }) in written.iter().zip(sent) {
            let ends = &mut self.topics[table].state.ends;
            ends.entry(record.partition).and_modify(|end| *end = (*end).max(record.offset + 1));
        }
        Ok(())
    }

    /// The row under each live key, by partition, with what the open transaction has written.
    /// A value in another format counts as an empty row. `None` if the topic has never had a record.
    pub async fn fold(&mut self, table: usize) -> Result<Option<Spill>, SinkError> {
        self.settle().await?;
        let Topic { name, state, committed, .. } = &self.topics[table];
        let name = name.clone();
        let bound = |offsets: &Offsets, at: &i32| offsets.get(at).copied().unwrap_or(0);
        let before = BTreeMap::from_iter(
            committed.iter().map(|(at, end)| (*at, bound(&state.starts, at)..*end)),
        );
        let since = BTreeMap::from_iter(
            committed.iter().map(|(at, start)| (*at, *start..bound(&state.ends, at))),
        );
        if before.values().chain(since.values()).all(|range| range.is_empty()) {
            return Ok(None);
        }
        let kafka = self.session.kafka().await?;
        let has_schema = self.layout.has_schema;
        let mut live = Spill::new()?;
        for (ranges, isolation) in
            [(before, IsolationLevel::ReadCommitted), (since, IsolationLevel::ReadUncommitted)]
        {
            let mut reader = RangeReader::open(&kafka, &name, ranges, isolation).await?;
            while let Some(records) = reader.next().await? {
                let live = &mut live;
                block_in_place(move || {
                    records.iter().try_for_each(|record| {
                        let row = record
                            .value
                            .as_ref()
                            .map(|it| after_of(it, has_schema).unwrap_or_default());
                        record
                            .key
                            .as_ref()
                            .map_or(Ok(()), |key| live.set(record.partition, key, row))
                    })
                })?;
                self.commit_part_if_due().await?;
            }
        }
        Ok(Some(live))
    }

    /// Commits what cannot wait for its cursor. If this instance then dies, the tables that it has
    /// changed start from a snapshot.
    pub async fn commit_part_if_due(&mut self) -> Result<(), SinkError> {
        let is_large = self.cursor.is_none() && self.uncommitted >= FIRST_COPY_RECORDS;
        if is_large || self.session.is_overdue() {
            self.store(self.settings.narrow(self.cursor.as_ref(), &self.changed)).await?;
        }
        Ok(())
    }

    /// Marks a table whose state has changed, though it may have no new record.
    pub fn mark_changed(&mut self, table: usize) {
        self.changed.insert(table);
    }

    /// Now and then, fails if a topic has lost records.
    pub async fn check_topics(&mut self) -> Result<(), SinkError> {
        if Instant::now() >= self.next_check {
            self.settle().await?;
            let extents = self.extents().await?;
            for Topic { name, state, .. } in &self.topics {
                if let Some(loss) = state.loss(extents.get(name)) {
                    return Err(SinkError::Retry(format!("topic {name} {loss}")));
                }
            }
            self.next_check = Instant::now() + CHECK_INTERVAL;
        }
        Ok(())
    }

    pub async fn commit(&mut self, cursor: &Cursor) -> Result<(), SinkError> {
        self.check_topics().await?;
        self.store(Some(cursor.clone())).await
    }

    async fn store(&mut self, cursor: Option<Cursor>) -> Result<(), SinkError> {
        self.settle().await?;
        for (table, topic) in self.settings.tables.iter().zip(&self.topics) {
            self.state.topics.insert(table.name().to_string(), topic.state.clone());
        }
        let state = serde_json::to_string(&self.state).map_err(stop)?;
        self.session
            .commit(cursor.as_ref(), self.settings.is_whole(cursor.as_ref()), Some(state))
            .await?;
        for Topic { state, committed, .. } in &mut self.topics {
            for (partition, end) in &state.ends {
                committed.entry(*partition).and_modify(|it| *it = (*it).max(*end));
            }
        }
        self.cursor = cursor;
        self.changed.clear();
        self.uncommitted = 0;
        Ok(())
    }

    pub async fn abort(&mut self) {
        self.session.abort().await;
    }
}
