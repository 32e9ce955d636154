//! Sinks of two processes each, and what their targets show.

mod archive;
mod copy;
mod database;
mod jetstream;
pub mod nemesis;
mod target;
mod webhook;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use watchd_postgres::scratch::ScratchPostgres;

use self::database::{Database, StoredCursor};
use self::jetstream::JetStream;
use self::target::{Contents, Target};
use self::webhook::Webhook;
use super::network::Party;
use super::outbox::OUTBOX;
use super::session::Session;
use super::testbed::Testbed;
use super::workload::TABLES;
use crate::history::{History, Span, Version};
use crate::{Nats, eventually};

const LOOK_PACE: Duration = Duration::from_millis(80);
const FENCED_OFF: &str = "has fenced this instance off";

#[derive(Clone, Copy, PartialEq)]
enum Engine {
    Postgres,
    Sqlite,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Sync(Engine),
    /// Its instances share its ranges.
    ShardedSync,
    Archive(Engine),
    NatsRelay,
    WebhookRelay,
}

#[derive(Clone, Copy)]
pub struct Sink {
    /// Also that of its database.
    pub name: &'static str,
    pub instances: [&'static str; 2],
    kind: Kind,
}

impl Sink {
    pub const WHOLE: Self =
        Self::new("whole", ["whole-0", "whole-1"], Kind::Sync(Engine::Postgres));
    pub const SHARDED: Self = Self::new("sharded", ["sharded-0", "sharded-1"], Kind::ShardedSync);
    pub const SQLITE: Self =
        Self::new("sqlite", ["sqlite-0", "sqlite-1"], Kind::Sync(Engine::Sqlite));
    pub const ARCHIVES: [Self; 2] = [
        Self::new("events", ["events-0", "events-1"], Kind::Archive(Engine::Postgres)),
        Self::new("file", ["file-0", "file-1"], Kind::Archive(Engine::Sqlite)),
    ];
    pub const RELAYS: [Self; 2] = [
        Self::new("nats", ["nats-0", "nats-1"], Kind::NatsRelay),
        Self::new("webhook", ["webhook-0", "webhook-1"], Kind::WebhookRelay),
    ];

    const fn new(name: &'static str, instances: [&'static str; 2], kind: Kind) -> Self {
        Self { name, instances, kind }
    }

    pub fn is_relay(&self) -> bool {
        matches!(self.kind, Kind::NatsRelay | Kind::WebhookRelay)
    }
}

/// A sink advertises its host and its process id.
pub fn is_process(address: &str, pid: u32) -> bool {
    address.ends_with(&format!("/{pid}"))
}

struct Followed {
    name: &'static str,
    /// As of the last look.
    cursors: watch::Receiver<Vec<StoredCursor>>,
    task: AbortOnDropHandle<anyhow::Result<Target>>,
}

#[derive(Default)]
pub struct Sinks {
    targets: Vec<Followed>,
    stop: CancellationToken,
    /// A server of its own, so that what befalls the source leaves the targets alone.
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
            let filled = async || target.cursors().await.ok().filter(is_filled);
            let cursors = eventually(&format!("sink {} has a cursor", sink.name), filled).await?;
            if let Some(database @ Database::Postgres(_)) = target.database() {
                database.start_audit().await?;
            }
            if let (Kind::ShardedSync, Contents::Copy(_, logs)) = (sink.kind, &mut target.contents)
            {
                *logs = copy::windows(sink.name, &cursors);
            }
            all.follow(bed, target);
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

    fn follow(&mut self, bed: &Testbed, mut target: Target) {
        let name = target.name;
        let (latest, cursors) = watch::channel(Vec::new());
        let stop = self.stop.clone();
        let stopwatch = bed.stopwatch;
        let task = tokio::spawn(async move {
            while !stop.is_cancelled() {
                latest.send_replace(target.look(stopwatch).await?);
                tokio::time::sleep(LOOK_PACE).await;
            }
            Ok(target)
        });
        self.targets.push(Followed { name, cursors, task: AbortOnDropHandle::new(task) });
    }

    pub fn check_all_have(&self, goal: Version) -> anyhow::Result<()> {
        for Followed { name, cursors, .. } in &self.targets {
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

    /// The highest that any target held at the last look.
    pub fn stored_epoch(&self) -> u64 {
        let cursors = self.targets.iter().flat_map(|target| target.cursors.borrow().clone());
        cursors.map(|cursor| cursor.epoch).max().unwrap_or(0)
    }

    pub async fn stop(self, bed: &mut Testbed, history: &mut History) -> anyhow::Result<()> {
        self.stop.cancel();
        history.sinks_fenced_off = bed.stop_sinks().matches(FENCED_OFF).count();
        for Followed { name, task, .. } in self.targets {
            let recorded = async { task.await??.record(history, bed.stopwatch.now()).await };
            recorded.await.with_context(|| format!("the target of {name} could not be read"))?;
        }
        Ok(())
    }
}
