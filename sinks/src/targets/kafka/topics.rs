//! Naming, creating and describing topics.

use std::collections::BTreeMap;
use std::time::Duration;

use krafka::Kafka;
use krafka::admin::{
    AdminClient, ConfigResource, ListOffsetsOptions, NewTopic, OffsetSpec, TopicPartition,
};
use krafka::error::ErrorCode;
use tokio::time::{Instant, sleep};
use watchd_sdk::sink::SinkError;

use super::brokers::{REQUEST_TIMEOUT, failed, failed_on, has_code};
use crate::ingest::Extent;

pub const RECORD_BYTES_MAX: usize = 50 << 20;
const NAME_BYTES_MAX: usize = 249;
const CREATION_POLL: Duration = Duration::from_millis(50);
/// In place of a number of partitions or replicas.
pub const BROKER_DEFAULT: i16 = -1;

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

pub fn check_name(name: &str) -> Result<(), String> {
    let is_name = (1..=NAME_BYTES_MAX).contains(&name.len()) && name.chars().all(is_allowed);
    (is_name && ![".", ".."].contains(&name)).then_some(()).ok_or_else(|| {
        format!(
            "{:?} is no name of a topic: that has at most {NAME_BYTES_MAX} ASCII letters, digits, dots, \
             underscores and hyphens",
            &name[..name.floor_char_boundary(80)]
        )
    })
}

/// With an underscore for each character that a topic's name cannot have, as Debezium has it.
pub fn sanitized(name: &str) -> String {
    name.replace(|c| !is_allowed(c), "_")
}

/// For a topic with these settings.
pub fn record_bytes_max(settings: &BTreeMap<String, String>) -> usize {
    let limit = settings.get("max.message.bytes").and_then(|bytes| bytes.parse().ok());
    limit.unwrap_or(usize::MAX).min(RECORD_BYTES_MAX)
}

pub struct Admin(AdminClient);

fn unanswered(name: &str) -> SinkError {
    SinkError::Retry(format!("Kafka has said nothing of topic {name}"))
}

impl Admin {
    pub fn new(kafka: &Kafka) -> Self {
        Self(kafka.admin().metrics_push(false).default_api_timeout(REQUEST_TIMEOUT))
    }

    pub async fn names(&self) -> Result<Vec<String>, SinkError> {
        self.0.list_topics(Default::default()).await.map_err(failed)
    }

    pub async fn broker_count(&self) -> Result<usize, SinkError> {
        Ok(self.0.describe_cluster(Default::default()).await.map_err(failed)?.brokers.len())
    }

    /// `None` if there is no such topic. Each partition ends at its high watermark.
    pub async fn extent(&self, name: &str) -> Result<Option<Extent>, SinkError> {
        Ok(self.extents(&[name]).await?.remove(name))
    }

    /// Of those that exist.
    pub async fn extents(&self, names: &[&str]) -> Result<BTreeMap<String, Extent>, SinkError> {
        let described = self.0.describe_topics(names.to_vec(), Default::default());
        let mut extents = BTreeMap::new();
        let mut partitions = Vec::new();
        for (name, topic) in described.await.map_err(failed)? {
            let topic = match topic {
                Err(error) if has_code(&error, &[ErrorCode::UnknownTopicOrPartition]) => continue,
                topic => topic.map_err(|error| failed_on(&name, error))?,
            };
            partitions
                .extend(topic.partitions.iter().map(|it| TopicPartition::new(&name, it.partition)));
            extents.insert(
                name,
                Extent { id: hex::encode(topic.topic_id), partitions: BTreeMap::new() },
            );
        }
        let starts = self.offsets(&partitions, OffsetSpec::Earliest, false).await?;
        let ends = self.offsets(&partitions, OffsetSpec::Latest, false).await?;
        for ((at, start), end) in partitions.iter().zip(starts).zip(ends) {
            extents
                .entry(at.topic.clone())
                .and_modify(|it| _ = it.partitions.insert(at.partition, start..end));
        }
        Ok(extents)
    }

    /// Where a partition's first open transaction starts, or else its high watermark.
    pub async fn stable_end(&self, name: &str, partition: i32) -> Result<i64, SinkError> {
        Ok(self.offsets(&[TopicPartition::new(name, partition)], OffsetSpec::Latest, true).await?
            [0])
    }

    async fn offsets(
        &self,
        partitions: &[TopicPartition],
        which: OffsetSpec,
        is_committed: bool,
    ) -> Result<Vec<i64>, SinkError> {
        let asked = Vec::from_iter(partitions.iter().map(|it| (it.clone(), which)));
        let options = ListOffsetsOptions::default().read_committed(is_committed);
        let mut listed = self.0.list_offsets(asked, options).await.map_err(failed)?;
        let offset = |at: &TopicPartition| {
            Ok(listed.remove(at).ok_or_else(|| unanswered(&at.topic))?.map_err(failed)?.offset)
        };
        partitions.iter().map(offset).collect()
    }

    /// Makes a compacted topic, unless it exists, and waits until the brokers know of it.
    pub async fn create_compacted(
        &self,
        name: &str,
        partitions: i16,
        replicas: i16,
        settings: &[(&str, &str)],
    ) -> Result<Extent, SinkError> {
        let mut topic = NewTopic::new(name, partitions.into(), replicas).map_err(failed)?;
        for (setting, value) in [("cleanup.policy", "compact")].iter().chain(settings) {
            topic = topic.with_config(*setting, *value);
        }
        let mut created =
            self.0.create_topics([topic], Default::default()).await.map_err(failed)?;
        match created.remove(name).ok_or_else(|| unanswered(name))? {
            Err(error) if has_code(&error, &[ErrorCode::TopicAlreadyExists]) => {}
            created => created.map_err(|error| failed_on(name, error))?,
        }
        let began = Instant::now();
        while began.elapsed() < REQUEST_TIMEOUT {
            if let Some(extent) = self.extent(name).await? {
                return Ok(extent);
            }
            sleep(CREATION_POLL).await;
        }
        Err(unanswered(name))
    }

    pub async fn settings(&self, name: &str) -> Result<BTreeMap<String, String>, SinkError> {
        let topic = ConfigResource::topic(name);
        let described = self.0.describe_configs([topic.clone()], Default::default());
        let entries = described.await.map_err(failed)?.remove(&topic);
        let entries =
            entries.ok_or_else(|| unanswered(name))?.map_err(|error| failed_on(name, error))?;
        Ok(entries.into_iter().filter_map(|entry| Some((entry.name, entry.value?))).collect())
    }
}
