//! Starts the clients, and collects their logs.

use std::sync::Arc;

use anyhow::ensure;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio_util::sync::CancellationToken;
use watchd_sdk::Fresh;

use super::recorder::{Recorder, Task};
use super::watch::Watcher;
use super::{probe, view};
use crate::history::{ClientMode, History, Log, Read, Seen, Span, Stopwatch, Version};
use crate::run::testbed::Testbed;
use crate::run::workload::{KEYS, TABLES};

/// Name, mode, and whether it watches whole tables. The first gives the prober its cursors.
pub const WATCHERS: [(&str, ClientMode, bool); 7] = [
    ("watch-all", ClientMode::Stays, true),
    ("watch-keys", ClientMode::Stays, false),
    ("resume-all", ClientMode::Resumes, true),
    ("resume-keys", ClientMode::Resumes, false),
    ("restart-keys", ClientMode::Restarts, false),
    (PATCHED[0], ClientMode::Stays, true),
    (PATCHED[1], ClientMode::Resumes, false),
];
/// The watchers that ask for alters and repairs.
const PATCHED: [&str; 2] = ["patch-all", "patch-keys"];
pub const VIEWERS: [(&str, Fresh); 2] = [("view", Fresh::Any), ("view-fresh", Fresh::Linearizable)];
pub const SLOW_WATCHER: &str = "watch-slowly";
const PROBERS: [&str; TABLES.len()] = ["probe-t0", "probe-t1", "probe-t2"];

#[derive(Default)]
pub struct Clients {
    stop: CancellationToken,
    reached: Vec<(&'static str, ClientMode, Arc<Mutex<Version>>)>,
    watchers: Vec<Task<Seen>>,
    viewers: Vec<Task<Read>>,
}

impl Clients {
    /// With `short_logs`, there is also a slow watcher, and a prober of each table's oldest cursor.
    pub async fn start(
        bed: &mut Testbed,
        seeds: &mut StdRng,
        short_logs: bool,
    ) -> anyhow::Result<Self> {
        let mut clients = Self::default();
        let cursors = probe::Cursors::default();
        let slow_watcher = short_logs.then_some((SLOW_WATCHER, ClientMode::Stalls, true));
        for (index, (name, mode, whole)) in WATCHERS.into_iter().chain(slow_watcher).enumerate() {
            let recorder = clients.recorder(
                bed.stopwatch,
                name,
                mode,
                if whole { whole_tables() } else { parts(seeds) },
            );
            let watcher = Watcher {
                client: bed.client(name).await?,
                random: StdRng::from_rng(seeds),
                stall: bed.stall.clone(),
                cursors: (short_logs && index == 0).then(|| cursors.clone()),
            };
            clients.watchers.push(recorder.spawn(|recorder| Box::pin(watcher.run(recorder))));
        }
        for (table, name) in PROBERS.into_iter().enumerate().filter(|_| short_logs) {
            let recorder = clients.recorder(
                bed.stopwatch,
                name,
                ClientMode::Probes,
                vec![Span { table, keys: Span::ALL_KEYS }],
            );
            let client = bed.client(name).await?;
            let cursors = cursors.clone();
            clients
                .watchers
                .push(recorder.spawn(|recorder| Box::pin(probe::run(recorder, client, cursors))));
        }
        for (name, fresh) in VIEWERS {
            let recorder = clients.recorder(bed.stopwatch, name, ClientMode::Stays, whole_tables());
            let client = bed.client(name).await?;
            clients
                .viewers
                .push(recorder.spawn(move |recorder| Box::pin(view::run(recorder, client, fresh))));
        }
        Ok(clients)
    }

    fn recorder<T>(
        &mut self,
        stopwatch: Stopwatch,
        name: &'static str,
        mode: ClientMode,
        spans: Vec<Span>,
    ) -> Recorder<T> {
        let log = Log { client: name.into(), mode, spans, entries: Vec::new() };
        let reached = Arc::default();
        self.reached.push((name, mode, Arc::clone(&reached)));
        let is_patched = PATCHED.contains(&name);
        Recorder { log, is_patched, reached, stopwatch, stop: self.stop.clone() }
    }

    fn check_have(&self, goal: Version, counts: impl Fn(ClientMode) -> bool) -> anyhow::Result<()> {
        let late =
            self.reached.iter().filter(|(_, mode, at)| counts(*mode) && !at.lock().has(goal));
        let late = Vec::from_iter(late.map(|(name, ..)| name));
        ensure!(late.is_empty(), "{late:?} have not reached {:x}", goal.lsn);
        Ok(())
    }

    pub fn check_standing_have(&self, goal: Version) -> anyhow::Result<()> {
        self.check_have(goal, |mode| mode == ClientMode::Stays)
    }

    pub fn check_all_have(&self, goal: Version) -> anyhow::Result<()> {
        self.check_have(goal, |mode| mode != ClientMode::Probes)
    }

    pub async fn stop(self, history: &mut History) -> anyhow::Result<()> {
        self.stop.cancel();
        for watcher in self.watchers {
            history.watches.push(watcher.await??);
        }
        for viewer in self.viewers {
            history.views.push(viewer.await??);
        }
        Ok(())
    }
}

fn whole_tables() -> Vec<Span> {
    (0..TABLES.len()).map(|table| Span { table, keys: Span::ALL_KEYS }).collect()
}

fn parts(random: &mut StdRng) -> Vec<Span> {
    let left_out = random.random_range(0..TABLES.len());
    let part = |table| {
        let start = random.random_range(KEYS.start..KEYS.end / 2);
        Span { table, keys: start..start + random.random_range(KEYS.end / 6..KEYS.end / 2) }
    };
    (0..TABLES.len()).filter(|table| *table != left_out).map(part).collect()
}
