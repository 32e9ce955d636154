//! A round's cluster and its watches, and what the cluster is put through.

use std::path::Path;
use std::time::Duration;

use futures::future::try_join_all;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use watchd_net::cluster::operate;
use watchd_proto::pb::operate_request::Operation;
use watchd_sdk::Client;

use super::check::Violation;
use super::dice::Dice;
use super::watches::{Mode, Request, WatchLog, Watcher};
use crate::{Cluster, DEADLINE, Database, Layout, POLL, Process, Proxy, eventually};

pub const EPISODES: u32 = 6;
/// How long watches get to catch up while a table may be one that cannot be watched.
const UNMENDED_WAIT: Duration = Duration::from_millis(1500);
const BARRIER_INTERVAL: Duration = Duration::from_millis(40);
const CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// What watchd goes through during an episode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Running,
    /// Running, with a client that keeps asking for barriers.
    Barriers,
    StreamHeld,
    /// The stream is held, and the catalog is checked all the while.
    Backlog,
    QueriesHeld,
    Paused,
    Stopped,
    Killed,
}

#[derive(Clone, Copy)]
pub struct Hindrance {
    pub condition: Condition,
    /// A signal goes to this many nodes, which is mostly all of them.
    pub nodes: usize,
}

pub struct Watchd<P: Database> {
    pub cluster: Cluster<P>,
    client: Client,
    watchers: Vec<Watcher>,
    replays: Vec<WatchLog>,
}

impl<P: Database> Watchd<P> {
    /// Each of `watched` gets a watch in each mode.
    pub async fn start<'a>(
        program: &Path,
        source: P,
        url: &str,
        watched: impl IntoIterator<Item = &'a [&'static str]>,
        dice: &mut Dice,
    ) -> anyhow::Result<Self> {
        let layout = Layout { nodes: dice.one_of([1, 1, 1, 2, 2, 3]), ..Layout::default() };
        let cluster = Cluster::start_on(program, source, url, layout)?;
        for node in &cluster.nodes {
            eventually("every node has joined", async || node.is_ready().await.then_some(()))
                .await?;
        }
        let client = cluster.client().await?;
        let mut watchers = Vec::new();
        for tables in watched {
            for (mode, old_chance) in
                [(Mode::Plain, 0.2), (Mode::Patched, 0.6), (Mode::EventsOnly, 0.0)]
            {
                let request =
                    Request { tables: tables.to_vec(), mode, has_old: dice.chance(old_chance) };
                watchers.push(Watcher::start(&client, request)?);
            }
        }
        Ok(Self { cluster, client, watchers, replays: Vec::new() })
    }

    pub fn draw_hindrance(&self, dice: &mut Dice) -> Hindrance {
        let condition = match dice.number(1..=14) {
            1..=3 => Condition::Running,
            4 | 5 => Condition::Barriers,
            6 | 7 => Condition::StreamHeld,
            8 => Condition::QueriesHeld,
            9 | 10 => Condition::Paused,
            11 => Condition::Stopped,
            12 => Condition::Killed,
            _ => Condition::Backlog,
        };
        let all = self.cluster.nodes.len();
        Hindrance { condition, nodes: dice.one_of([1, all, all, all]) }
    }

    /// Begins or ends it, and says whether watchd is now kept from looking at the source.
    pub async fn impose(
        &mut self,
        Hindrance { condition, nodes }: Hindrance,
        [stream, queries]: [&Proxy; 2],
        is_on: bool,
    ) -> anyhow::Result<bool> {
        let nodes = &mut self.cluster.nodes[..nodes];
        match condition {
            Condition::Running | Condition::Barriers => return Ok(false),
            Condition::StreamHeld | Condition::Backlog => stream.block(is_on),
            Condition::QueriesHeld => queries.block(is_on),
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
        Ok(is_on)
    }

    /// Makes the calls that the condition has, until the result is dropped.
    pub fn keep_calling(&self, condition: Condition) -> AbortOnDropHandle<()> {
        let client = self.client.clone();
        let node = self.cluster.nodes[0].name.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                match condition {
                    Condition::Barriers => {
                        _ = client.barrier().await;
                        sleep(BARRIER_INTERVAL).await;
                    }
                    Condition::Backlog => {
                        // It changes nothing but the topology's revision, which brings a check.
                        _ = operate(client.link(), Operation::Undrain(node.clone())).await;
                        sleep(CHECK_INTERVAL).await;
                    }
                    _ => return,
                }
            }
        }))
    }

    /// How much each watch has been told by now.
    pub fn marks(&self) -> Vec<usize> {
        self.watchers.iter().map(Watcher::entry_count).collect()
    }

    /// Resumes some watches from `marks`, so that each replay covers the episode. After the last
    /// one they reach further back.
    pub fn replay(
        &self,
        dice: &mut Dice,
        marks: Vec<usize>,
        is_last: bool,
    ) -> anyhow::Result<Vec<Watcher>> {
        let mut replays = Vec::new();
        for (watcher, mut mark) in self.watchers.iter().zip(marks) {
            if is_last {
                mark = dice.number(0..=mark as u32) as usize;
            }
            if dice.chance(0.3) {
                replays.extend(watcher.replay(&self.client, mark)?);
            }
        }
        Ok(replays)
    }

    /// Waits for every watch to reach a barrier. If all is mended they must, or it says which did not.
    pub async fn catch_up(&mut self, replays: Vec<Watcher>, is_mended: bool) -> Option<Violation> {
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
            while let Some(watcher) = self.watchers.iter().chain(&replays).find(is_behind) {
                behind = format!("the barrier at {lsn} was not reached: {}", watcher.describe());
                sleep(POLL).await;
            }
        };
        let is_late =
            timeout(if is_mended { DEADLINE } else { UNMENDED_WAIT }, wait).await.is_err();
        self.replays.extend(replays.into_iter().map(Watcher::stop));
        let stall = |evidence| Violation { guarantee: "Live", evidence };
        for node in self.cluster.nodes.iter_mut().chain(&mut self.cluster.coordinators) {
            if let Some(status) = node.exit_status() {
                return Some(stall(format!("{} ended by itself: {status}", node.name)));
            }
        }
        (is_late && is_mended)
            .then(|| stall(format!("{DEADLINE:?} after all was mended, {behind}")))
    }

    /// Stops the watches, and gives what each was told.
    pub fn take_logs(&mut self) -> Vec<WatchLog> {
        let watchers = self.watchers.drain(..).map(Watcher::stop);
        watchers.chain(self.replays.drain(..)).collect()
    }

    /// The name and the log of each member.
    pub fn member_logs(&self) -> Vec<(String, String)> {
        let members = self.cluster.nodes.iter().chain(&self.cluster.coordinators);
        members.map(|member| (member.name.clone(), member.log())).collect()
    }
}
