//! Starts the sinks, and polls their targets all through a run.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use watchd_postgres::scratch::ScratchPostgres;

use super::database::{Database, StoredCursor};
use super::jetstream::JetStream;
use super::kafka::Topics;
use super::redis::Keys;
use super::sink::{Engine, Kind, Sink};
use super::target::{Contents, Target};
use super::webhook::Webhook;
use super::{archive, copy};
use crate::history::{History, Span, Stopwatch, Version};
use crate::run::network::Party;
use crate::run::outbox::OUTBOX;
use crate::run::session::Session;
use crate::run::testbed::Testbed;
use crate::run::workload::TABLES;
use crate::{Nats, eventually};

const POLL_INTERVAL: Duration = Duration::from_millis(80);
pub const FENCED_OFF: &str = "has fenced this instance off";

struct PolledTarget {
    name: &'static str,
    /// As of the last poll.
    cursors: watch::Receiver<Vec<StoredCursor>>,
    task: AbortOnDropHandle<anyhow::Result<Target>>,
}

#[derive(Default)]
pub struct Sinks {
    targets: Vec<PolledTarget>,
    stop: CancellationToken,
    /// A server of its own, so that what happens to the source leaves the targets alone.
    server: Option<ScratchPostgres>,
}

impl Sinks {
    /// Returns once every target has a cursor for all of its keys.
    pub async fn start(bed: &mut Testbed, sinks: &[Sink], root: &Path) -> anyhow::Result<Self> {
        let mut all = Self::default();
        let mut targets = Vec::new();
        for sink in sinks {
            let (contents, mut arguments) = all.prepare(bed, sink, root).await?;
            arguments
                .extend(["--name", sink.name, "--endpoint", &bed.endpoints()].map(String::from));
            bed.start_sink(*sink, &arguments, root).await?;
            targets.push(Target::new(sink.name, contents));
        }
        for (sink, mut target) in sinks.iter().zip(targets) {
            let is_filled = |all: &Vec<StoredCursor>| {
                !all.is_empty() && all.iter().all(|cursor| cursor.version.is_some())
            };
            let filled = async || target.cursors(bed.stopwatch).await.ok().filter(is_filled);
            let cursors = eventually(&format!("sink {} has a cursor", sink.name), filled).await?;
            if let Some(database @ Database::Postgres(_)) = target.database() {
                database.start_audit().await?;
            }
            if let (Kind::ShardedSync, Contents::Copy(_, logs)) = (sink.kind, &mut target.contents)
            {
                *logs = copy::windows(sink.name, &cursors);
            }
            all.follow(target, bed.stopwatch);
        }
        Ok(all)
    }

    /// A new target, and the command that fills it.
    async fn prepare(
        &mut self,
        bed: &mut Testbed,
        sink: &Sink,
        root: &Path,
    ) -> anyhow::Result<(Contents, Vec<String>)> {
        let name = sink.name;
        let command = |words: &[&[&str]]| words.concat().into_iter().map(String::from).collect();
        Ok(match sink.kind {
            Kind::Sync(engine) => {
                let (database, url) = self.database(engine, name, root).await?;
                let logs = vec![copy::log_of(name.into(), Span::ALL_KEYS)];
                (Contents::Copy(database, logs), command(&[&["sync", "--into", &url], &TABLES]))
            }
            Kind::ShardedSync => {
                let (database, url) = self.database(Engine::Postgres, name, root).await?;
                let arguments = command(&[&["sync", "--sharded", "--into", &url], &TABLES]);
                (Contents::Copy(database, Vec::new()), arguments)
            }
            Kind::Archive(engine) => {
                let (database, url) = self.database(engine, name, root).await?;
                let arguments = command(&[&["archive", "--into", &url], &TABLES]);
                (Contents::Archive(database, url, archive::empty_log(name).into()), arguments)
            }
            Kind::KafkaSync => {
                let (topics, url) = Topics::start(&mut bed.network, name).await?;
                let contents =
                    Contents::KafkaCopy(topics.into(), copy::log_of(name.into(), Span::ALL_KEYS));
                (contents, command(&[&["sync", "--no-schema", "--into", &url], &TABLES]))
            }
            Kind::RedisSync => {
                let keys = Keys::start(name).await?;
                let link = bed.network.join(
                    Party::Client(name),
                    Party::Broker,
                    &keys.server.process.address,
                );
                let url = format!("redis://{}", link.await?);
                let contents =
                    Contents::RedisCopy(keys.into(), copy::log_of(name.into(), Span::ALL_KEYS));
                (contents, command(&[&["sync", "--into", &url], &TABLES]))
            }
            Kind::KafkaRelay => {
                let (topics, url) = Topics::start(&mut bed.network, name).await?;
                (
                    Contents::KafkaMessages(topics.into()),
                    command(&[&["relay", OUTBOX, "--into", &url]]),
                )
            }
            Kind::NatsRelay => {
                let nats = bed.nats.insert(Nats::start().await?);
                let jetstream = JetStream::create(nats, name).await?;
                let link =
                    bed.network.join(Party::Client(name), Party::Broker, &nats.process.address);
                let url = format!("nats://{}", link.await?);
                (Contents::JetStream(jetstream), command(&[&["relay", OUTBOX, "--into", &url]]))
            }
            Kind::WebhookRelay => {
                let (database, store) = self.database(Engine::Sqlite, name, root).await?;
                let webhook = Webhook::start().await?;
                let link = bed.network.join(Party::Client(name), Party::Broker, &webhook.address);
                let url = format!("http://{}/", link.await?);
                let words = ["relay", OUTBOX, "--into", &url, "--cursor-store", &store];
                (Contents::Webhook(database, webhook), command(&[&words]))
            }
        })
    }

    /// With its URL.
    async fn database(
        &mut self,
        engine: Engine,
        name: &str,
        root: &Path,
    ) -> anyhow::Result<(Database, String)> {
        if engine == Engine::Sqlite {
            let path = root.join(name).with_extension("db");
            let url = format!("sqlite:{}", path.display());
            return Ok((Database::Sqlite(path, Default::default()), url));
        }
        let server = match &mut self.server {
            Some(server) => server,
            absent => absent.insert(ScratchPostgres::start(&[("fsync", "off")]).await?),
        };
        server.client().await?.batch_execute(&format!("CREATE DATABASE {name}")).await?;
        let url = format!("{}?dbname={name}", server.url().trim_end_matches("/postgres"));
        Ok((Database::Postgres(Session::new(&url)), url))
    }

    fn follow(&mut self, mut target: Target, stopwatch: Stopwatch) {
        let name = target.name;
        let (latest, cursors) = watch::channel(Vec::new());
        let stop = self.stop.clone();
        let task = tokio::spawn(async move {
            while !stop.is_cancelled() {
                latest.send_replace(target.poll(stopwatch).await?);
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            Ok(target)
        });
        self.targets.push(PolledTarget { name, cursors, task: AbortOnDropHandle::new(task) });
    }

    pub fn check_all_have(&self, goal: Version) -> anyhow::Result<()> {
        for PolledTarget { name, cursors, .. } in &self.targets {
            let cursors = cursors.borrow();
            let has_goal = |cursor: &StoredCursor| cursor.version.is_some_and(|at| at.has(goal));
            ensure!(
                !cursors.is_empty() && cursors.iter().all(has_goal),
                "the target of {name} has not reached {:x}",
                goal.lsn
            );
        }
        Ok(())
    }

    /// The highest that any target had at the last poll.
    pub fn stored_epoch(&self) -> u64 {
        let cursors = self.targets.iter().flat_map(|target| target.cursors.borrow().clone());
        cursors.map(|cursor| cursor.epoch).max().unwrap_or(0)
    }

    pub async fn stop(self, bed: &mut Testbed, history: &mut History) -> anyhow::Result<()> {
        self.stop.cancel();
        history.sinks_fenced_off = bed.stop_sinks().matches(FENCED_OFF).count();
        for PolledTarget { name, task, .. } in self.targets {
            let recorded = async { task.await??.record(history, bed.stopwatch.now()).await };
            recorded.await.with_context(|| format!("the target of {name} could not be read"))?;
        }
        Ok(())
    }
}
