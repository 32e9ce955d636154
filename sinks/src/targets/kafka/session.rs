//! A sink's transactions, each of which holds records and the cursor that covers them.
//!
//! The cursor is the last record of a compacted topic that only this sink writes. All instances have
//! one transactional id. Starting a producer under it rolls back the open transaction of the one
//! before, and makes the broker refuse all that this one still sends. So a claim starts the producer,
//! and only then reads the cursor.
//!
//! The broker fences by the order of those starts, so a deposed instance that wakes late can fence its
//! successor. It then finds the higher epoch in the cursor and stops, and the successor starts again.
//! That is why a claim commits its epoch before any record.

use std::sync::Arc;
use std::time::Duration;

use krafka::consumer::IsolationLevel;
use krafka::error::ErrorCode;
use krafka::producer::{DeliveryHandle, RecordMetadata, TransactionalProducer};
use krafka::{Compression, Kafka, KrafkaError, Record};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};
use watchd_proto::crash_point;
use watchd_sdk::sink::{Claim, Ledger, SinkError};
use watchd_sdk::{Cursor, Epoch};

use super::brokers::{Brokers, REQUEST_TIMEOUT, failed, has_code};
use super::reader::RangeReader;
use super::topics::{Admin, sanitized};
use crate::keyed::whole_ledger;
use crate::targets::CLEANUPS;
use crate::{FORMAT, check_format, digest, stop};

pub const CURSOR_TOPIC_PREFIX: &str = "_watchd.";
/// The broker then rolls back. Until it does, a dead instance with no standby holds up consumers.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);
const TRANSACTION_AGE_MAX: Duration = Duration::from_secs(30);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(20);
/// Short, since each commit waits for it twice. Batches fill while the one before is on its way.
const LINGER: Duration = Duration::from_millis(1);
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);
const BATCH_BYTES_MAX: usize = 512 << 10;
const BUFFER_BYTES: usize = 64 << 20;
const CURSOR_REPLICAS: usize = 3;
/// How many offsets from the end the cursor is first looked for.
const TAIL_OFFSETS: i64 = 16;
const NAME_BYTES_MAX: usize = 200;

/// The cursor topic's value.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Stored {
    format: u64,
    /// The command.
    pub kind: String,
    pub name: String,
    epoch: Epoch,
    /// The cursor's, for other readers. Absent unless it covers every table.
    version: Option<String>,
    cursor: Option<String>,
    pub state: Option<String>,
}

/// Why a record was not written. Its transaction has been rolled back.
pub enum Failure {
    /// The broker refuses this very record.
    Refused(String),
    Other(SinkError),
}

/// A record that is on its way.
pub struct Sending {
    handle: Result<DeliveryHandle, KrafkaError>,
    bytes: usize,
}

pub struct Session {
    brokers: Arc<Brokers>,
    name: String,
    kind: &'static str,
    compression: Compression,
    kafka: Option<Kafka>,
    /// `None` from an error until the next claim.
    producer: Option<TransactionalProducer>,
    epoch: Epoch,
    /// When the open transaction began.
    began: Option<Instant>,
    /// Lowered until a batch that the broker refuses is a single record.
    batch_bytes: usize,
}

/// The part of the topic's name and of the transactional id that stands for a sink.
fn encoded(name: &str) -> String {
    // Kafka takes names that differ only in dots and underscores for the same.
    let plain = sanitized(name).replace('.', "_");
    match plain == name && name.len() <= NAME_BYTES_MAX {
        true => plain,
        false => format!("{}-{}", &plain[..plain.len().min(NAME_BYTES_MAX)], digest(name)),
    }
}

fn rolled_back() -> SinkError {
    SinkError::Retry("Kafka's transaction has been rolled back".into())
}

/// The last committed value. Unless `is_settled`, it does not wait for an open transaction.
async fn read_stored(kafka: &Kafka, topic: &str, is_settled: bool) -> Result<Stored, SinkError> {
    let admin = Admin::new(kafka);
    let extent = admin.extent(topic).await?;
    let Some(mut unread) = extent.and_then(|mut it| it.partitions.remove(&0)) else {
        return Ok(Stored::default());
    };
    if !is_settled {
        unread.end = admin.stable_end(topic, 0).await?;
    }
    let mut width = TAIL_OFFSETS;
    let mut last = None;
    while last.is_none() && !unread.is_empty() {
        let tail = unread.start.max(unread.end - width)..unread.end;
        unread.end = tail.start;
        width = width.saturating_mul(TAIL_OFFSETS);
        let mut reader =
            RangeReader::open(kafka, topic, [(0, tail)].into(), IsolationLevel::ReadCommitted)
                .await?;
        while let Some(mut records) = reader.next().await? {
            last = records.pop().or(last);
        }
    }
    let Some(value) = last.and_then(|record| record.value) else { return Ok(Stored::default()) };
    let json: serde_json::Value = serde_json::from_slice(&value).map_err(|_| damaged(topic))?;
    check_format(
        json["format"].as_u64().ok_or_else(|| damaged(topic))?,
        format_args!("topic {topic}"),
    )?;
    serde_json::from_value(json).map_err(|_| damaged(topic))
}

/// The last committed value of each cursor topic that this user can see.
pub async fn read_all_stored(kafka: &Kafka) -> Result<Vec<Result<Stored, SinkError>>, SinkError> {
    let mut topics = Admin::new(kafka).names().await?;
    topics.sort();
    let mut all = Vec::new();
    for topic in topics.iter().filter(|topic| topic.starts_with(CURSOR_TOPIC_PREFIX)) {
        all.push(read_stored(kafka, topic, false).await);
    }
    Ok(all)
}

fn damaged(topic: &str) -> SinkError {
    stop(format!("the last record of topic {topic} is no cursor: delete that topic"))
}

impl Session {
    pub fn new(
        brokers: Arc<Brokers>,
        name: &str,
        kind: &'static str,
        compression: Compression,
    ) -> Self {
        Self {
            brokers,
            name: name.to_owned(),
            kind,
            compression,
            kafka: None,
            producer: None,
            epoch: Epoch::default(),
            began: None,
            batch_bytes: BATCH_BYTES_MAX,
        }
    }

    fn cursor_topic(&self) -> String {
        format!("{CURSOR_TOPIC_PREFIX}{}", encoded(&self.name))
    }

    pub async fn kafka(&mut self) -> Result<Kafka, SinkError> {
        match &mut self.kafka {
            Some(kafka) => Ok(kafka.clone()),
            // A sync makes its own topics, since they must be compacted.
            absent => Ok(absent.insert(self.brokers.client(self.kind == "relay").await?).clone()),
        }
    }

    /// The ledger, and the sink's own state.
    pub async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        self.load(false).await
    }

    async fn load(&mut self, is_settled: bool) -> Result<(Ledger, Option<String>), SinkError> {
        let topic = self.cursor_topic();
        let stored = read_stored(&self.kafka().await?, &topic, is_settled).await;
        let Stored { kind, epoch, cursor, state, .. } =
            stored.inspect_err(|_| self.kafka = None)?;
        if !kind.is_empty() && kind != self.kind {
            let Self { name, brokers, .. } = self;
            return Err(stop(format!(
                "{name} is a `watchd {kind}` in {brokers}: choose another --name"
            )));
        }
        let cursor = cursor.as_deref().map(str::parse).transpose().map_err(|_| damaged(&topic))?;
        Ok((whole_ledger(epoch, cursor)?, state))
    }

    /// Fences every other instance, and reads what they committed. A commit must follow at once.
    pub async fn claim(&mut self, claim: &Claim) -> Result<(Ledger, Option<String>), SinkError> {
        self.abort().await;
        // So that an instance which can know that it is deposed leaves its successor alone.
        self.load(false).await?.0.claim(claim)?;
        let admin = Admin::new(&self.kafka().await?);
        let topic = self.cursor_topic();
        if admin.extent(&topic).await?.is_none() {
            let replicas = admin.broker_count().await?.clamp(1, CURSOR_REPLICAS) as i16;
            // Only closed segments are compacted.
            admin.create_compacted(&topic, 1, replicas, &[("segment.ms", "14400000")]).await?;
        }
        self.start().await?;
        let (mut ledger, state) = self.load(true).await?;
        ledger.claim(claim)?;
        self.epoch = claim.epoch();
        Ok((ledger, state))
    }

    /// Starts the producer, unless it runs.
    pub async fn start(&mut self) -> Result<(), SinkError> {
        if self.producer.is_some() {
            return Ok(());
        }
        let producer = (self.kafka().await?.producer())
            .compression(self.compression)
            .batch_size(self.batch_bytes)
            .linger(LINGER)
            .buffer_memory(BUFFER_BYTES)
            .delivery_timeout(DELIVERY_TIMEOUT)
            .max_block(REQUEST_TIMEOUT)
            .transaction_timeout(TRANSACTION_TIMEOUT)
            .metrics_push(false)
            .build_transactional(format!("watchd.{}", encoded(&self.name)));
        self.producer = Some(producer.await.map_err(failed)?);
        Ok(())
    }

    /// Rolls back now, since consumers wait for an open transaction. Only a claim can follow.
    pub async fn abort(&mut self) {
        if let Some(producer) = self.producer.take() {
            if self.began.take().is_some() {
                _ = timeout(ABORT_TIMEOUT, producer.abort()).await;
            }
            // What it knows of topics may be what went wrong.
            self.kafka = None;
        }
    }

    pub fn is_overdue(&self) -> bool {
        self.began.is_some_and(|began| began.elapsed() > TRANSACTION_AGE_MAX)
    }

    pub fn producer(&self) -> Result<&TransactionalProducer, SinkError> {
        self.producer.as_ref().ok_or_else(rolled_back)
    }

    /// Adds a record to the open transaction. [`Self::settle`] gives the outcome.
    pub async fn send(&mut self, record: Record) -> Result<Sending, SinkError> {
        if self.began.is_none() {
            self.producer()?.begin().map_err(failed)?;
            self.began = Some(Instant::now());
        }
        let bytes = record.estimated_size();
        Ok(Sending { handle: self.producer()?.enqueue(record).await, bytes })
    }

    /// Waits for the broker to take the records. Otherwise it gives the index of the one at fault.
    pub async fn settle(
        &mut self,
        records: Vec<Sending>,
    ) -> Result<Vec<RecordMetadata>, (usize, Failure)> {
        use ErrorCode::{CorruptMessage, InvalidRecord, MessageTooLarge, RecordListTooLarge};
        let is_refusal = |error: &KrafkaError| {
            has_code(error, &[MessageTooLarge, RecordListTooLarge, InvalidRecord, CorruptMessage])
        };
        let mut written = Vec::with_capacity(records.len());
        let mut failure: Option<(usize, usize, KrafkaError)> = None;
        for (index, Sending { handle, bytes }) in records.into_iter().enumerate() {
            match async { handle?.await }.await {
                Ok(metadata) => written.push(metadata),
                // The other records may fail only because this one has.
                Err(error) if is_refusal(&error) => {
                    failure = Some((index, bytes, error));
                    break;
                }
                Err(error) => _ = failure.get_or_insert((index, bytes, error)),
            }
        }
        let Some((index, bytes, error)) = failure else { return Ok(written) };
        self.abort().await;
        if !is_refusal(&error) {
            return Err((index, Failure::Other(failed(error))));
        }
        if bytes < self.batch_bytes {
            self.batch_bytes = (self.batch_bytes / 8).max(1);
            let why = format!("Kafka has refused a batch, so the next are smaller: {error}");
            return Err((index, Failure::Other(SinkError::Retry(why))));
        }
        self.batch_bytes = BATCH_BYTES_MAX;
        let advice = match has_code(&error, &[MessageTooLarge, RecordListTooLarge]) {
            true => format!("it has {bytes} bytes, which is over the topic's max.message.bytes"),
            false => "a compacted topic takes no record without a key".to_owned(),
        };
        Err((index, Failure::Refused(format!("{advice} (Kafka: {error})"))))
    }

    /// Commits the open transaction, with the claim's epoch and this cursor.
    pub async fn commit(
        &mut self,
        cursor: Option<&Cursor>,
        is_whole: bool,
        state: Option<String>,
    ) -> Result<(), SinkError> {
        let stored = Stored {
            format: FORMAT,
            kind: self.kind.to_owned(),
            name: self.name.clone(),
            epoch: self.epoch,
            version: cursor.filter(|_| is_whole).map(|cursor| cursor.version().to_string()),
            cursor: cursor.map(Cursor::to_string),
            state,
        };
        let value = serde_json::to_vec(&stored).map_err(stop)?;
        let sending =
            self.send(Record::new(self.cursor_topic(), value).key("cursor").partition(0)).await?;
        match self.settle(vec![sending]).await {
            Ok(_) => self.commit_records().await,
            Err((_, Failure::Refused(why))) => Err(stop(format!("cannot store the cursor: {why}"))),
            Err((_, Failure::Other(error))) => Err(error),
        }
    }

    /// Commits the open transaction as it is.
    pub async fn commit_records(&mut self) -> Result<(), SinkError> {
        crash_point!(Before, Commit);
        let committed = self.producer()?.commit().await;
        if let Err(error) = committed {
            self.abort().await;
            return Err(failed(error));
        }
        self.began = None;
        crash_point!(After, Commit);
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let open = self.producer.take().filter(|_| self.began.is_some());
        if let (Some(producer), Ok(runtime)) = (open, tokio::runtime::Handle::try_current()) {
            let abort = async move { timeout(ABORT_TIMEOUT, producer.abort()).await };
            CLEANUPS.spawn_on(abort, &runtime);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_is_read_whole() {
        crate::assert_reads_sample::<Stored>("kafka-cursor");
    }

    #[test]
    fn no_two_sinks_share_a_topic() {
        let long = "x".repeat(300);
        let names = ["a_b", "a.b", "a b", "aéb", &long, &long[1..]].map(encoded);
        assert_eq!(names[0], "a_b");
        assert_eq!(std::collections::BTreeSet::from_iter(&names).len(), names.len());
        assert!(names.iter().all(|name| super::super::topics::check_name(name).is_ok()));
    }
}
