//! Reading a topic's partitions from given offsets, with no consumer group.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use krafka::consumer::{AutoOffsetReset, Consumer, IsolationLevel};
use krafka::{ConsumerRecord, Kafka};
use tokio::time::Instant;
use watchd_sdk::sink::SinkError;

use super::brokers::{failed, failed_on};
use crate::ingest::{Offsets, PAGE_EVENTS_MAX};

/// A fetch holds up the requests that follow it on its connection.
const FETCH_WAIT: Duration = Duration::from_millis(50);
/// A poll that finds only the markers of transactions waits all this time.
const POLL_TIMEOUT: Duration = Duration::from_millis(10);
const STALL_MAX: Duration = Duration::from_secs(20);

pub struct Reader {
    consumer: Consumer,
    topic: String,
    /// The offset at which each partition goes on.
    pub next: Offsets,
}

impl Reader {
    pub async fn open(
        kafka: &Kafka,
        topic: &str,
        next: Offsets,
        isolation: IsolationLevel,
    ) -> Result<Self, SinkError> {
        let consumer = kafka
            .consumer_without_group()
            .isolation_level(isolation)
            // Any other choice would pass over what has been trimmed.
            .auto_offset_reset(AutoOffsetReset::None)
            .enable_auto_commit(false)
            .fetch_max_wait(FETCH_WAIT)
            .max_poll_records(PAGE_EVENTS_MAX as i32)
            .max_buffered_records(PAGE_EVENTS_MAX as i32)
            .metrics_push(false);
        let consumer = consumer.build().await.map_err(failed)?;
        consumer.assign(topic, next.keys().copied().collect()).await.map_err(failed)?;
        for (partition, offset) in &next {
            consumer.seek(topic, *partition, *offset).await.map_err(failed)?;
        }
        Ok(Self { consumer, topic: topic.to_owned(), next })
    }

    pub async fn poll(&mut self, timeout: Duration) -> Result<Vec<ConsumerRecord>, SinkError> {
        let records =
            self.consumer.poll(timeout).await.map_err(|error| failed_on(&self.topic, error))?;
        for (partition, next) in &mut self.next {
            *next = self.consumer.position(&self.topic, *partition).await.unwrap_or(*next);
        }
        Ok(records)
    }
}

/// Reads the records within a range of each partition.
pub struct RangeReader {
    /// `None` if every range is empty.
    reader: Option<Reader>,
    ends: Offsets,
}

impl RangeReader {
    pub async fn open(
        kafka: &Kafka,
        topic: &str,
        mut ranges: BTreeMap<i32, Range<i64>>,
        isolation: IsolationLevel,
    ) -> Result<Self, SinkError> {
        ranges.retain(|_, range| !range.is_empty());
        let starts = Offsets::from_iter(ranges.iter().map(|(at, range)| (*at, range.start)));
        let reader = match starts.is_empty() {
            true => None,
            false => Some(Reader::open(kafka, topic, starts, isolation).await?),
        };
        Ok(Self { reader, ends: ranges.iter().map(|(at, range)| (*at, range.end)).collect() })
    }

    /// `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Vec<ConsumerRecord>>, SinkError> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        let before = reader.next.clone();
        if before.iter().all(|(partition, next)| *next >= self.ends[partition]) {
            return Ok(None);
        }
        let began = Instant::now();
        while began.elapsed() < STALL_MAX {
            let mut records = reader.poll(POLL_TIMEOUT).await?;
            if reader.next != before {
                records.retain(|record| record.offset < self.ends[&record.partition]);
                return Ok(Some(records));
            }
        }
        Err(SinkError::Retry(format!(
            "cannot read topic {} to its end: a broker is away, or another producer has an open \
             transaction there",
            reader.topic
        )))
    }
}
