//! One sink's target: it is polled all through the run, and read whole at the end.

use std::time::Duration;

use super::database::{Database, StoredCursor};
use super::jetstream::JetStream;
use super::kafka::Topics;
use super::redis::Keys;
use super::webhook::Webhook;
use super::{archive, copy};
use crate::history::sinks::{ArchiveLog, RelayLog, SinkWrite};
use crate::history::{History, Log, Read, Stopwatch};

pub enum Contents {
    /// By window of keys.
    Copy(Database, Vec<Log<Read>>),
    /// With the database's URL.
    Archive(Database, String, Box<ArchiveLog>),
    KafkaCopy(Box<Topics>, Log<Read>),
    RedisCopy(Box<Keys>, Log<Read>),
    KafkaMessages(Box<Topics>),
    JetStream(JetStream),
    /// The database has the cursor.
    Webhook(Database, Webhook),
}

pub struct Target {
    pub name: &'static str,
    pub contents: Contents,
    /// What the polls have found, each time that it had changed.
    changes: Vec<StoredCursor>,
}

/// For a sink with one range, whose target keeps no record of sessions.
fn writes_of(sink: &str, values: &[StoredCursor]) -> Vec<SinkWrite> {
    let mut epoch_before = None;
    let write = |StoredCursor { keys, epoch, .. }: &StoredCursor| {
        let is_commit = epoch_before.replace(*epoch) == Some(*epoch);
        SinkWrite { sink: sink.into(), keys: keys.clone(), epoch: *epoch, is_commit }
    };
    values.iter().map(write).collect()
}

impl Target {
    pub fn new(name: &'static str, contents: Contents) -> Self {
        Self { name, contents, changes: Vec::new() }
    }

    pub fn database(&self) -> Option<&Database> {
        match &self.contents {
            Contents::Copy(database, _)
            | Contents::Archive(database, ..)
            | Contents::Webhook(database, _) => Some(database),
            _ => None,
        }
    }

    /// None while NATS is down.
    pub async fn cursors(&mut self, stopwatch: Stopwatch) -> anyhow::Result<Vec<StoredCursor>> {
        match &mut self.contents {
            Contents::Copy(database, _)
            | Contents::Archive(database, ..)
            | Contents::Webhook(database, _) => database.cursors().await,
            Contents::KafkaCopy(topics, _) | Contents::KafkaMessages(topics) => {
                Ok(Vec::from_iter(topics.cursor().await?))
            }
            Contents::RedisCopy(keys, log) => {
                Ok(Vec::from_iter(keys.poll(log, stopwatch.now()).await?))
            }
            Contents::JetStream(jetstream) => Ok(Vec::from_iter(jetstream.cursor().await?)),
        }
    }

    /// Reads the cursors, and in the same transaction what they cover.
    pub async fn poll(&mut self, stopwatch: Stopwatch) -> anyhow::Result<Vec<StoredCursor>> {
        if let Some(database) = self.database() {
            database.begin().await?;
        }
        let cursors = self.cursors(stopwatch).await?;
        let now = stopwatch.now();
        match &mut self.contents {
            Contents::Copy(database, logs) => copy::poll(database, &cursors, logs, now).await?,
            Contents::Archive(database, _, log) => {
                archive::poll(database, &cursors, log, now).await?;
            }
            _ => {}
        }
        if let Some(database) = self.database() {
            database.commit().await?;
        }
        if let [cursor] = &cursors[..]
            && self.changes.last() != Some(cursor)
        {
            self.changes.push(cursor.clone());
        }
        Ok(cursors)
    }

    /// To be called once the sink has been stopped.
    pub async fn record(mut self, history: &mut History, now: Duration) -> anyhow::Result<()> {
        let writes = match &mut self.contents {
            Contents::JetStream(jetstream) => writes_of(self.name, &jetstream.all_cursors().await?),
            Contents::KafkaCopy(topics, _) | Contents::KafkaMessages(topics) => {
                writes_of(self.name, &topics.all_cursors().await?)
            }
            _ => match self.database() {
                Some(database @ Database::Postgres(_)) => database.audited(self.name).await?,
                _ => writes_of(self.name, &self.changes),
            },
        };
        history.sink_writes.extend(writes);
        let cursor = self.changes.last().and_then(|last| last.version).unwrap_or_default();
        let relayed = |messages| RelayLog {
            name: self.name.into(),
            cursor,
            messages,
            is_exactly_once: false,
        };
        match self.contents {
            Contents::Copy(_, logs) => history.sinks.extend(logs),
            Contents::KafkaCopy(topics, mut log) => {
                topics.fold(&mut log, now).await?;
                history.sinks.push(log);
            }
            Contents::RedisCopy(_, log) => history.sinks.push(log),
            Contents::KafkaMessages(topics) => {
                history
                    .relays
                    .push(RelayLog { is_exactly_once: true, ..relayed(topics.messages().await?) });
            }
            Contents::Archive(_, url, mut log) => {
                archive::replay(&url, &mut log, now).await?;
                history.archives.push(*log);
            }
            Contents::JetStream(jetstream) => {
                history.relays.push(relayed(jetstream.messages().await?));
            }
            Contents::Webhook(_, webhook) => history.relays.push(relayed(webhook.messages())),
        }
        Ok(())
    }
}
