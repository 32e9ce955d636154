//! Kafka as a relay's broker. A message's subject is its topic.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use krafka::{Compression, Record};
use tokio::time::Instant;
use watchd_sdk::sink::{Claim, Ledger, SinkError};
use watchd_sdk::{Cursor, Version};

use super::brokers::{Brokers, failed_on, on_topic};
use super::session::{CURSOR_TOPIC_PREFIX, Failure, Session};
use super::topics::{Admin, RECORD_BYTES_MAX, check_name, record_bytes_max};
use crate::relay::message::{Message, SendError, Sent};
use crate::relay::{Broker, CursorStore, Publisher};

/// Older rules are read again before they reject a message.
const RULES_AGE_MAX: Duration = Duration::from_secs(2);

struct Producer {
    session: Session,
    /// Each send is then a transaction of its own, with no cursor.
    is_replay: bool,
    /// By topic, since the last claim.
    rules: HashMap<String, Rules>,
    /// Why the broker has refused messages, by their default ids. A refusal rolls the transaction back,
    /// so it takes effect when the message comes again.
    refused: HashMap<String, String>,
    /// The last commit's version and state. A retry commits them again, which is no headway.
    committed: Option<(Version, String)>,
}

/// What a topic takes. A refusal that is foreseen costs no transaction.
struct Rules {
    exists: bool,
    needs_key: bool,
    bytes_max: usize,
    read_at: Instant,
}

impl Rules {
    fn check(&self, record: &Record) -> Result<(), String> {
        let topic = &record.topic;
        let bytes: usize =
            [&record.key, &record.value].into_iter().flatten().map(|it| it.len()).sum();
        if !self.exists {
            return Err(format!("Kafka has no topic {topic}: create it"));
        }
        if self.needs_key && record.key.is_none() {
            return Err(format!("it has no key, and topic {topic} is compacted"));
        }
        if bytes > self.bytes_max {
            return Err(format!(
                "it has {bytes} bytes, which is over the max.message.bytes of topic {topic}, or \
                 watchd's limit of {RECORD_BYTES_MAX}"
            ));
        }
        Ok(())
    }
}

#[async_trait]
impl Broker for Arc<Brokers> {
    async fn connect(&self, name: &str, is_replay: bool) -> Result<Box<dyn Publisher>, SinkError> {
        // Replays must not fence one another.
        let name =
            if is_replay { format!("{name}-{:x}", rand::random::<u64>()) } else { name.into() };
        Ok(Box::new(Producer {
            session: Session::new(self.clone(), &name, "relay", Compression::None),
            is_replay,
            rules: HashMap::new(),
            refused: HashMap::new(),
            committed: None,
        }))
    }

    fn batch_size(&self) -> usize {
        8192
    }

    fn is_transactional(&self) -> bool {
        true
    }
}

fn send_error(error: SinkError) -> SendError {
    match error {
        SinkError::Retry(why) => SendError::Transient(why),
        other => SendError::Fatal(other.to_string()),
    }
}

/// A row must not reach Kafka's own topics, or a cursor.
fn topic_of<'a>(message: &Message<'a>) -> Result<&'a str, String> {
    let topic = message.contents.subject.ok_or("its subject is NULL")?;
    check_name(topic)?;
    // Kafka takes a dot and an underscore for the same, so either would block a cursor's topic.
    let is_ours = topic.replace('.', "_").starts_with(&CURSOR_TOPIC_PREFIX.replace('.', "_"));
    match topic.starts_with("__") || is_ours {
        true => Err(format!("topic {topic} is of the kind that Kafka or watchd keeps for itself")),
        false => Ok(topic),
    }
}

impl Producer {
    async fn read_rules(&mut self, topic: &str) -> Result<Rules, SinkError> {
        let admin = Admin::new(&self.session.kafka().await?);
        let mut settings = BTreeMap::new();
        // A broker may make the topic when it is asked for it.
        let exists = match self.session.producer()?.partitions_for(topic).await {
            Ok(_) => {
                // A user that may not read them learns of a refusal from the broker.
                settings = admin.settings(topic).await.unwrap_or_default();
                true
            }
            Err(error) if admin.extent(topic).await?.is_some() => {
                return Err(failed_on(topic, error));
            }
            Err(_) => false,
        };
        Ok(Rules {
            exists,
            needs_key: settings.get("cleanup.policy").is_some_and(|it| it.contains("compact")),
            bytes_max: record_bytes_max(&settings),
            read_at: Instant::now(),
        })
    }

    async fn record(&mut self, message: &Message<'_>) -> Result<Record, SendError> {
        if let Some(why) = self.refused.get(&message.default_id) {
            return Err(SendError::Rejected(why.clone()));
        }
        let topic = topic_of(message).map_err(SendError::Rejected)?;
        let id = message.contents.row_id.unwrap_or(&message.id);
        let mut record = Record::new(topic, "").header("id", id.to_owned());
        record.value = message.payload();
        let record = match message.contents.key {
            Some(key) => record.key(key.to_owned()),
            // Only one partition can keep them in order.
            None => record.partition(0),
        };
        let is_decisive =
            |rules: &Rules| rules.check(&record).is_ok() || rules.read_at.elapsed() < RULES_AGE_MAX;
        if !self.rules.get(topic).is_some_and(is_decisive) {
            let rules = self.read_rules(topic).await.map_err(send_error)?;
            self.rules.insert(topic.to_owned(), rules);
        }
        self.rules[topic].check(&record).map_err(SendError::Rejected)?;
        Ok(record)
    }
}

#[async_trait]
impl Publisher for Producer {
    async fn send(&mut self, messages: &[Message<'_>]) -> Sent {
        if self.is_replay {
            self.session.start().await.map_err(send_error)?;
        }
        let mut sending = Vec::new();
        for message in messages {
            match self.record(message).await {
                Ok(record) => sending.push(self.session.send(record).await.map_err(send_error)?),
                Err(error) if sending.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        let count = sending.len();
        match self.session.settle(sending).await {
            Ok(_) if self.is_replay => self.session.commit_records().await.map_err(send_error)?,
            Ok(_) => {}
            Err((index, Failure::Other(error))) => {
                let topic = messages[index].contents.subject.unwrap_or_default();
                return Err(send_error(on_topic(topic, error)));
            }
            Err((index, Failure::Refused(why))) => {
                let message = &messages[index];
                let retry = format!("Kafka has refused message {}: {why}", message.id);
                self.refused.insert(message.default_id.clone(), why);
                return Err(SendError::Transient(retry));
            }
        }
        Ok(count)
    }

    fn is_overdue(&self) -> bool {
        self.session.is_overdue()
    }

    fn cursor_store(&mut self) -> Option<&mut dyn CursorStore> {
        Some(self)
    }
}

#[async_trait]
impl CursorStore for Producer {
    async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        self.session.read().await
    }

    async fn claim(&mut self, claim: &Claim) -> Result<(Ledger, Option<String>), SinkError> {
        self.rules.clear();
        let (ledger, state) = self.session.claim(claim).await?;
        self.session.commit(ledger.entries()[0].cursor.as_ref(), true, state.clone()).await?;
        Ok((ledger, state))
    }

    async fn commit(&mut self, _: &Claim, cursor: &Cursor, state: String) -> Result<(), SinkError> {
        self.session.commit(Some(cursor), true, Some(state.clone())).await?;
        let committed = Some((cursor.version(), state));
        if committed != self.committed {
            self.committed = committed;
            self.refused.clear();
        }
        Ok(())
    }
}
