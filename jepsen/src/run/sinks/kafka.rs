//! What a sink has committed in Kafka, as a `read_committed` consumer finds it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, ensure};
use krafka::ConsumerRecord;
use krafka::consumer::Consumer;
use serde::Deserialize;
use serde_json::Value as Json;

use super::database::{StoredCursor, version_of};
use crate::history::sinks::Message;
use crate::history::{Digest, Log, Read, Span, Value};
use crate::run::network::{Network, Party};
use crate::run::outbox::SUBJECT;
use crate::run::workload::TABLES;
use crate::{Kafka, KafkaSetup, free_address};

const POLL_TIMEOUT: Duration = Duration::from_millis(10);

pub struct Topics {
    kafka: Kafka,
    sink: &'static str,
    consumer: Consumer,
    /// Every value that the cursor has had.
    commits: Vec<Commit>,
}

#[derive(Deserialize)]
struct Commit {
    epoch: u64,
    version: Option<String>,
    state: Option<String>,
}

impl Commit {
    fn cursor(&self) -> anyhow::Result<StoredCursor> {
        let version = self.version.as_deref().map(version_of).transpose()?;
        Ok(StoredCursor { keys: Span::ALL_KEYS, epoch: self.epoch, version })
    }

    /// Where the table's topic ended, by the sink's own account.
    fn end_of(&self, table: &str) -> anyhow::Result<i64> {
        let state: Json = serde_json::from_str(self.state.as_deref().unwrap_or_default())?;
        state["topics"][format!("public.{table}")]["ends"]["0"]
            .as_i64()
            .context("a cursor has no offsets")
    }
}

fn json(bytes: Option<&[u8]>) -> anyhow::Result<Json> {
    Ok(bytes.map(serde_json::from_slice).transpose()?.unwrap_or_default())
}

/// The record's key, and its row unless it deletes that.
fn change(record: &ConsumerRecord) -> anyhow::Result<(i64, Option<Value>)> {
    let key = json(record.key.as_deref())?["id"].as_i64().context("a record has no key")?;
    let after = &json(record.value.as_deref())?["after"];
    let value = after["stamp"]
        .as_i64()
        .map(|stamp| Value::of(stamp, after["pad"].as_str().unwrap_or_default()));
    Ok((key, value))
}

impl Topics {
    /// With the URL at which the sink reaches it, through a link that can be cut.
    pub async fn start(
        network: &mut Network,
        sink: &'static str,
    ) -> anyhow::Result<(Self, String)> {
        let behind = free_address();
        let link = network.join(Party::Client(sink), Party::Broker, &behind).await?;
        let listeners = &[["LINKED", "PLAINTEXT", &behind, &link]];
        let kafka = Kafka::start(KafkaSetup { listeners, ..Default::default() }).await?;
        let topic = format!("_watchd.{sink}");
        kafka.create_topic(&topic, 1, &[("cleanup.policy", "compact")]).await?;
        let consumer = kafka.consumer(&topic, &[(0, 0..0)].into()).await?;
        Ok((Self { kafka, sink, consumer, commits: Vec::new() }, format!("kafka://{link}")))
    }

    pub async fn cursor(&mut self) -> anyhow::Result<Option<StoredCursor>> {
        for record in self.consumer.poll(POLL_TIMEOUT).await? {
            self.commits.push(serde_json::from_value(json(record.value.as_deref())?)?);
        }
        self.commits.last().map(Commit::cursor).transpose()
    }

    /// To be called once the sink has been stopped. Rolls back what it has left open.
    pub async fn all_cursors(&mut self) -> anyhow::Result<Vec<StoredCursor>> {
        self.kafka.client.producer().build_transactional(format!("watchd.{}", self.sink)).await?;
        let records = self.kafka.records(&format!("_watchd.{}", self.sink)).await?;
        let commit =
            |record: &ConsumerRecord| Ok(serde_json::from_value(json(record.value.as_deref())?)?);
        self.commits = records.iter().map(commit).collect::<anyhow::Result<_>>()?;
        self.commits.iter().map(Commit::cursor).collect()
    }

    /// Adds what the topics folded to at each cursor. Call it after [`Self::all_cursors`].
    pub async fn fold(&self, log: &mut Log<Read>, now: Duration) -> anyhow::Result<()> {
        let mut topics = Vec::new();
        for table in TABLES {
            topics.push(
                self.kafka.records(&format!("watchd.public.{table}")).await?.into_iter().peekable(),
            );
        }
        let mut rows = BTreeMap::new();
        for commit in &self.commits {
            for (table, records) in topics.iter_mut().enumerate() {
                let end = commit.end_of(TABLES[table])?;
                while let Some(record) = records.next_if(|record| record.offset < end) {
                    match change(&record)? {
                        (key, Some(value)) => rows.insert((table, key), value),
                        (key, None) => rows.remove(&(table, key)),
                    };
                }
            }
            let Some(version) = commit.cursor()?.version else { continue };
            let mut digest = Digest::default();
            rows.iter().for_each(|((table, key), value)| digest.add(*table, *key, *value));
            log.entries.push((now, Read { version, digest, as_of: None }));
        }
        ensure!(
            topics.into_iter().flatten().next().is_none(),
            "a record was committed with no cursor"
        );
        Ok(())
    }

    pub async fn messages(&self) -> anyhow::Result<Vec<Message>> {
        let message = |record: &ConsumerRecord| {
            let id = record.header_str("id").context("a message has no id")?.to_owned();
            Ok(Message { id, payload: record.value_str().unwrap_or_default().to_owned() })
        };
        self.kafka.records(SUBJECT).await?.iter().map(message).collect()
    }
}
