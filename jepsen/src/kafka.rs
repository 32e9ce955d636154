//! A throwaway Apache Kafka: one JVM that is broker and controller.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use krafka::ConsumerRecord;
use krafka::admin::{NewTopic, OffsetSpec, TopicPartition};
use krafka::consumer::{Consumer, IsolationLevel};
use tempfile::TempDir;

use crate::{DEADLINE, Process, eventually, free_address};

/// What one broker cannot have by default, and a small state log, which loads sooner.
const SINGLE_BROKER: &str = "process.roles=broker,controller
node.id=1
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1";
/// A JVM that lives for a minute gains nothing from its optimizing compiler.
const QUICK_START: [&str; 3] = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g"];
const POLL_TIMEOUT: Duration = Duration::from_millis(20);

pub(crate) fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts").join(name)
}

#[derive(Default)]
pub struct KafkaSetup<'a> {
    /// More listeners: each one's name, its protocol, where it listens, and what it advertises.
    pub listeners: &'a [[&'a str; 4]],
    /// More lines of its configuration.
    pub settings: &'a str,
    /// More arguments of the tool that formats its disk.
    pub format: &'a [&'a str],
    /// The JVM keeps its defaults.
    pub is_timed: bool,
}

/// It is killed, and its files removed, when it is dropped.
pub struct Kafka {
    pub process: Process,
    pub client: krafka::Kafka,
    _root: TempDir,
}

impl Kafka {
    pub async fn start(setup: KafkaSetup<'_>) -> anyhow::Result<Self> {
        let root = TempDir::with_prefix("watchd-kafka-")?;
        let address = free_address();
        let controller = free_address();
        let own = [
            ["PLAINTEXT", "PLAINTEXT", &address, &address],
            ["CONTROLLER", "PLAINTEXT", &controller, &controller],
        ];
        let list = |separator: &str, at: usize| {
            let all = own.iter().chain(setup.listeners);
            Vec::from_iter(all.map(|listener| [listener[0], separator, listener[at]].concat()))
                .join(",")
        };
        let file = root.path().join("kafka.properties").display().to_string();
        let config = format!(
            "{SINGLE_BROKER}\nlistener.security.protocol.map={}\nlisteners={}\nadvertised.listeners={}\n\
             controller.quorum.voters=1@{controller}\nlog.dirs={}/data\n{}\n",
            list(":", 1),
            list("://", 2),
            list("://", 3),
            root.path().display(),
            setup.settings
        );
        std::fs::write(&file, config)?;
        let format =
            ["kafka.tools.StorageTool", "format", "-t", "watchdwatchdwatchdwatg", "-c", &file];
        let mut tool = tokio::process::Command::new(script("with-kafka"));
        let formatted =
            tool.arg("java").args(QUICK_START).args(format).args(setup.format).output().await?;
        ensure!(formatted.status.success(), "{}", String::from_utf8_lossy(&formatted.stderr));

        let flags = if setup.is_timed { &[][..] } else { &QUICK_START };
        let arguments = [&["java"], flags, &["kafka.Kafka", &file]].concat();
        let arguments = arguments.into_iter().map(String::from).collect();
        let mut process =
            Process::new(&script("with-kafka"), root.path(), "kafka", address, arguments).plain();
        process.start()?;
        let connect = async || {
            let client = krafka::Kafka::builder(&process.address).connect().await.ok()?;
            let cluster = client.admin().describe_cluster(Default::default()).await.ok()?;
            (!cluster.brokers.is_empty()).then_some(client)
        };
        let client = eventually("Kafka is up", connect).await.with_context(|| process.log())?;
        Ok(Self { process, client, _root: root })
    }

    pub fn url(&self) -> String {
        format!("kafka://{}", self.process.address)
    }

    pub async fn create_topic(
        &self,
        name: &str,
        partitions: i32,
        settings: &[(&str, &str)],
    ) -> anyhow::Result<()> {
        let topic = NewTopic::new(name, partitions, 1)?;
        let topic =
            settings.iter().fold(topic, |topic, (key, value)| topic.with_config(*key, *value));
        // One that has just been deleted may be there still.
        let create = async || {
            let mut created = self
                .client
                .admin()
                .create_topics([topic.clone()], Default::default())
                .await
                .ok()?;
            created.remove(name)?.ok()
        };
        eventually("the topic is made", create).await?;
        eventually("the topic has leaders", async || self.extent(name).await.ok()).await.map(drop)
    }

    pub async fn delete_topic(&self, name: &str) -> anyhow::Result<()> {
        self.client
            .admin()
            .delete_topics([name], Default::default())
            .await?
            .into_values()
            .try_for_each(|it| it)?;
        eventually("the topic is gone", async || self.extent(name).await.err().map(drop)).await
    }

    /// Deletes a partition's records below `offset`.
    pub async fn trim(&self, name: &str, partition: i32, offset: i64) -> anyhow::Result<()> {
        let before = [(TopicPartition::new(name, partition), offset)];
        let trimmed = self.client.admin().delete_records(before, Default::default()).await?;
        Ok(trimmed.into_values().try_for_each(|it| it.map(drop))?)
    }

    /// Each partition's offsets, up to its high watermark.
    pub async fn extent(&self, name: &str) -> anyhow::Result<BTreeMap<i32, Range<i64>>> {
        let admin = self.client.admin();
        let topic = admin.describe_topics([name], Default::default()).await?.remove(name);
        let mut extent = BTreeMap::new();
        for partition in topic.context("Kafka has not described the topic")??.partitions {
            let at = TopicPartition::new(name, partition.partition);
            let offset = async |which| {
                let listed = admin
                    .list_offsets([(at.clone(), which)], Default::default())
                    .await?
                    .remove(&at);
                anyhow::Ok(listed.context("Kafka has listed no offset")??.offset)
            };
            extent.insert(
                at.partition,
                offset(OffsetSpec::Earliest).await?..offset(OffsetSpec::Latest).await?,
            );
        }
        Ok(extent)
    }

    /// Of committed records, from the start of each range.
    pub async fn consumer(
        &self,
        name: &str,
        ranges: &BTreeMap<i32, Range<i64>>,
    ) -> anyhow::Result<Consumer> {
        // Of its own, since a client goes on asking for a topic by the id that it had when it was deleted.
        let client = krafka::Kafka::builder(&self.process.address).connect().await?;
        let consumer = (client.consumer_without_group())
            .isolation_level(IsolationLevel::ReadCommitted)
            .fetch_max_wait(POLL_TIMEOUT)
            .max_poll_records(8192)
            .max_buffered_records(8192);
        let consumer = consumer.build().await?;
        consumer.assign(name, ranges.keys().copied().collect()).await?;
        for (partition, range) in ranges {
            consumer.seek(name, *partition, range.start).await?;
        }
        Ok(consumer)
    }

    /// Passes on the committed records of the ranges, and maybe later ones. It waits for open transactions.
    pub async fn read(
        &self,
        name: &str,
        ranges: BTreeMap<i32, Range<i64>>,
        mut each: impl FnMut(ConsumerRecord) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let consumer = self.consumer(name, &ranges).await?;
        let mut headway_at = std::time::Instant::now();
        for (partition, range) in ranges {
            while consumer.position(name, partition).await < Some(range.end) {
                for record in consumer.poll(POLL_TIMEOUT).await? {
                    each(record)?;
                    headway_at = std::time::Instant::now();
                }
                ensure!(
                    headway_at.elapsed() < DEADLINE,
                    "{name} has a transaction that stays open"
                );
            }
        }
        Ok(())
    }

    /// All that are committed, by partition and offset.
    pub async fn records(&self, name: &str) -> anyhow::Result<Vec<ConsumerRecord>> {
        let mut records = Vec::new();
        let keep = |record| {
            records.push(record);
            Ok(())
        };
        self.read(name, self.extent(name).await?, keep).await?;
        records.sort_by_key(|record| (record.partition, record.offset));
        Ok(records)
    }
}
