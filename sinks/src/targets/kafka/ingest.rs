//! A topic as a log to ingest. Only committed records are read.

use async_trait::async_trait;
use krafka::consumer::IsolationLevel;
use krafka::{ConsumerRecord, Kafka};
use watchd_sdk::sink::SinkError;

use super::brokers::Brokers;
use super::reader::Reader;
use super::topics::{Admin, check_name};
use crate::ingest::{Event, Extent, Log, Logs, Offsets, PAGE_WAIT, Page};
use crate::stop;

struct Topic {
    kafka: Kafka,
    name: String,
    reader: Option<Reader>,
}

#[async_trait]
impl Logs for Brokers {
    async fn open(&self, name: &str) -> Result<Box<dyn Log>, SinkError> {
        check_name(name).map_err(stop)?;
        Ok(Box::new(Topic {
            kafka: self.client(false).await?,
            name: name.to_owned(),
            reader: None,
        }))
    }
}

fn event(record: ConsumerRecord) -> Event {
    Event {
        partition: record.partition,
        offset: record.offset,
        micros: record.timestamp.saturating_mul(1000),
        subject: record.topic.to_string(),
        key: record.key,
        payload: record.value,
        headers: record.headers,
    }
}

#[async_trait]
impl Log for Topic {
    async fn extent(&mut self) -> Result<Extent, SinkError> {
        let name = &self.name;
        let extent = Admin::new(&self.kafka).extent(name).await?;
        extent
            .ok_or_else(|| stop(format!("Kafka has no topic {name}: check the name, or create it")))
    }

    async fn seek(&mut self, next: &Offsets) -> Result<(), SinkError> {
        let reader =
            Reader::open(&self.kafka, &self.name, next.clone(), IsolationLevel::ReadCommitted);
        self.reader = Some(reader.await?);
        Ok(())
    }

    /// Offsets also skip aborted and compacted records, so a skip says nothing. A fetch below the
    /// topic's start fails.
    async fn read(&mut self) -> Result<Page, SinkError> {
        let reader = self.reader.as_mut().expect("a seek comes before a read");
        let events = reader.poll(PAGE_WAIT).await?.into_iter().map(event).collect();
        Ok(Page { events, next: reader.next.clone(), missing: Vec::new() })
    }
}
