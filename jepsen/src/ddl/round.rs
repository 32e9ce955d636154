//! One seed: a new database and cluster, and episodes while watchd runs, lags or is stopped.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::try_join_all;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_sdk::Client;

use super::catalog::Connection;
use super::changes::Scope;
use super::check::Violation;
use super::dice::Dice;
use super::episode::Episode;
use super::link::Link;
use super::schema::{self, WATCHED};
use super::sessions::Sessions;
use super::slot::SlotFault;
use super::watches::{Mode, Request, WatchLog, Watcher};
use crate::{Cluster, DEADLINE, Layout, POLL, Process, eventually};

const EPISODES: u32 = 6;
const MERGED: [&[&str]; 2] = [&["a", "b", "p"], &["p", "q"]];
const MENDS_MAX: usize = 100;
/// How long watches get to catch up while a table may be one that cannot be watched.
const UNMENDED_WAIT: Duration = Duration::from_millis(1500);
const BARRIER_INTERVAL: Duration = Duration::from_millis(40);

/// What watchd goes through during an episode.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Condition {
    Running,
    /// Running, with a client that keeps asking for barriers.
    Barriers,
    StreamHeld,
    QueriesHeld,
    Paused,
    Stopped,
    Killed,
}

pub struct Round<'a> {
    seed: u64,
    pub scope: Scope,
    owner: Connection,
    pub cluster: Cluster<&'a ScratchPostgres>,
    link: Link,
    client: Client,
    pub sessions: Sessions,
    watchers: Vec<Watcher>,
    replays: Vec<WatchLog>,
}

impl<'a> Round<'a> {
    /// `database` must be empty.
    pub async fn start(
        watchd: &Path,
        postgres: &'a ScratchPostgres,
        database: &str,
        seed: u64,
    ) -> anyhow::Result<Self> {
        let mut dice = Dice::new(seed, 0);
        let address = format!("127.0.0.1:{}", postgres.port());
        let url =
            |address: &str| format!("postgres://postgres@{address}/{database}?sslmode=disable");
        let owner = Connection::open(&url(&address)).await?;
        let mut setup = schema::tables(&mut dice);
        owner.sql.batch_execute(&setup.join(";")).await?;
        let publication = schema::publication(&mut dice, &owner.catalog().await?);
        owner.sql.batch_execute(&publication).await?;
        setup.push(publication);

        let mut sessions = Sessions::open(&url(&address)).await?;
        let link = Link::to(&address).await?;
        let layout = Layout { nodes: dice.one_of([1, 1, 1, 2, 2, 3]), ..Layout::default() };
        sessions.note(&format!("{} nodes start on:\n{};", layout.nodes, setup.join(";\n")));
        let cluster = Cluster::start_on(watchd, postgres, &url(&link.address), layout)?;
        for node in &cluster.nodes {
            eventually("every node has joined", async || node.is_ready().await.then_some(()))
                .await?;
        }
        let client = cluster.client().await?;
        let mut watchers = Vec::new();
        for tables in WATCHED.chunks(1).chain(MERGED) {
            for (mode, old_chance) in
                [(Mode::Plain, 0.2), (Mode::Patched, 0.6), (Mode::EventsOnly, 0.0)]
            {
                let request =
                    Request { tables: tables.to_vec(), mode, has_old: dice.chance(old_chance) };
                watchers.push(Watcher::start(&client, request)?);
            }
        }
        // Any three successive seeds have both.
        let scope = if seed.is_multiple_of(3) { Scope::Migrations } else { Scope::Everything };
        Ok(Self {
            seed,
            scope,
            owner,
            cluster,
            link,
            client,
            sessions,
            watchers,
            replays: Vec::new(),
        })
    }

    /// Ends early if watchd does not come back. All else is judged afterwards.
    pub async fn play(&mut self) -> anyhow::Result<Option<Violation>> {
        let mut stall = self.catch_up(&[], true).await;
        for number in 1..=EPISODES {
            if stall.is_some() {
                break;
            }
            let mut dice = Dice::new(self.seed, number);
            let is_last = number == EPISODES;
            let is_mended = dice.chance(0.8) || is_last;
            let mut marks = Vec::from_iter(self.watchers.iter().map(Watcher::entry_count));
            self.play_episode(&mut dice, number, is_mended).await?;

            // Each replay covers this episode, and the last ones reach further back.
            let mut replays = Vec::new();
            for (watcher, mark) in self.watchers.iter().zip(&mut marks) {
                if is_last {
                    *mark = dice.number(0..=*mark as u32) as usize;
                }
                if dice.chance(0.3) {
                    replays.extend(watcher.replay(&self.client, *mark)?);
                }
            }
            stall = self.catch_up(&replays, is_mended).await;
            self.replays.extend(replays.into_iter().map(Watcher::stop));
        }
        Ok(stall.map(|evidence| Violation { guarantee: "Live", evidence }))
    }

    async fn play_episode(
        &mut self,
        dice: &mut Dice,
        number: u32,
        is_mended: bool,
    ) -> anyhow::Result<()> {
        let condition = match dice.number(1..=12) {
            1..=3 => Condition::Running,
            4 | 5 => Condition::Barriers,
            6 | 7 => Condition::StreamHeld,
            8 => Condition::QueriesHeld,
            9 | 10 => Condition::Paused,
            11 => Condition::Stopped,
            _ => Condition::Killed,
        };
        // A signal goes to this many nodes, which is mostly all of them.
        let all = self.cluster.nodes.len();
        let nodes = dice.one_of([1, all, all, all]);
        self.sessions.note(&format!("episode {number}: {condition:?}, nodes: {nodes}"));
        self.impose(condition, nodes, true).await?;
        let barriers = (condition == Condition::Barriers).then(|| self.ask_for_barriers());
        self.disturb_slot(dice, 0.04).await?;
        Episode::new(dice, &mut self.sessions, self.scope).play().await?;
        self.disturb_slot(dice, 0.1).await?;
        drop(barriers);
        // Mending before watchd is back is one more way to undo DDL unseen.
        if is_mended && dice.chance(0.5) {
            self.try_to_mend(dice, 10).await?;
        }
        self.impose(condition, nodes, false).await?;
        self.sessions.note("watchd is unhindered");
        if is_mended && !self.try_to_mend(dice, MENDS_MAX).await? {
            bail!("{MENDS_MAX} statements did not make every table watchable");
        }
        Ok(())
    }

    async fn disturb_slot(&mut self, dice: &mut Dice, chance: f64) -> anyhow::Result<()> {
        if self.scope == Scope::Everything && dice.chance(chance) {
            let fault = dice.one_of([SlotFault::Drop, SlotFault::Advance]);
            fault.inject(&self.owner.sql).await?;
            self.sessions.note(&format!("the slot: {fault:?}"));
        }
        Ok(())
    }

    async fn impose(
        &mut self,
        condition: Condition,
        nodes: usize,
        is_on: bool,
    ) -> anyhow::Result<()> {
        let nodes = &mut self.cluster.nodes[..nodes];
        match condition {
            Condition::Running | Condition::Barriers => return Ok(()),
            Condition::StreamHeld => self.link.replication.block(is_on),
            Condition::QueriesHeld => self.link.queries.block(is_on),
            Condition::Paused => {
                let signal = if is_on { Signal::STOP } else { Signal::CONT };
                nodes.iter().try_for_each(|node| node.signal(signal))?;
            }
            Condition::Killed if is_on => nodes.iter_mut().for_each(Process::kill),
            Condition::Stopped if is_on => {
                try_join_all(nodes.iter_mut().map(Process::terminate)).await?;
            }
            Condition::Stopped | Condition::Killed => {
                nodes.iter_mut().try_for_each(Process::start)?
            }
        }
        self.sessions.is_watchd_hindered = is_on;
        Ok(())
    }

    fn ask_for_barriers(&self) -> AbortOnDropHandle<()> {
        let client = self.client.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                _ = client.barrier().await;
                sleep(BARRIER_INTERVAL).await;
            }
        }))
    }

    /// Whether every table can be watched after at most `most` statements.
    async fn try_to_mend(&mut self, dice: &mut Dice, most: usize) -> anyhow::Result<bool> {
        for _ in 0..most {
            let catalog = self.sessions.catalog(0).await?;
            let Some(statement) = schema::next_mend(dice, &catalog) else { return Ok(true) };
            self.sessions.execute(0, &statement, true).await?;
            self.sessions.commit(0).await?;
        }
        Ok(false)
    }

    /// Waits for every watch to reach a barrier. If all is mended they must, or it says which did not.
    async fn catch_up(&mut self, replays: &[Watcher], is_mended: bool) -> Option<String> {
        let mut behind = "no barrier was answered".to_owned();
        let wait = async {
            let lsn = loop {
                match self.client.barrier().await {
                    Ok(version) => break version.lsn,
                    Err(error) => behind = format!("a barrier failed: {error}"),
                }
                sleep(POLL).await;
            };
            let is_behind = |watcher: &&Watcher| {
                !watcher.has_reached(lsn.0) && (is_mended || !watcher.is_refused())
            };
            while let Some(watcher) = self.watchers.iter().chain(replays).find(is_behind) {
                behind = format!("the barrier at {lsn} was not reached: {}", watcher.describe());
                sleep(POLL).await;
            }
        };
        let is_late =
            timeout(if is_mended { DEADLINE } else { UNMENDED_WAIT }, wait).await.is_err();
        for node in self.cluster.nodes.iter_mut().chain(&mut self.cluster.coordinators) {
            if let Some(status) = node.exit_status() {
                return Some(format!("{} ended by itself: {status}", node.name));
            }
        }
        (is_late && is_mended).then(|| format!("{DEADLINE:?} after all was mended, {behind}"))
    }

    /// Stops the watches, and gives what each was told.
    pub fn take_logs(&mut self) -> Vec<WatchLog> {
        let watchers = self.watchers.drain(..).map(Watcher::stop);
        watchers.chain(self.replays.drain(..)).collect()
    }
}

/// Removes a round's database, whose cluster must have been dropped.
pub async fn drop_database(postgres: &ScratchPostgres, database: &str) -> anyhow::Result<()> {
    let sql = postgres.client().await?;
    let drop = format!("DROP DATABASE {database} WITH (FORCE)");
    // It fails while a walsender that has lost its client still has its slot.
    let release = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots";
    let is_dropped = async || {
        sql.batch_execute(release).await.ok()?;
        sql.batch_execute(&drop).await.ok()
    };
    eventually("its slots are free", is_dropped).await.context(drop)
}
