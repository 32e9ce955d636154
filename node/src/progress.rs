//! Waking the watches that a change does not concern, so that they send progress.
//!
//! They all wake together at a capped rate, so their cost does not grow with the changes, and
//! their messages share writes. Only those whose client has asked for a barrier wake sooner.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::store::Frontier;

const QUIET_INTERVAL: Duration = Duration::from_millis(40);

#[derive(Default)]
pub struct ProgressNotifier {
    ticks: watch::Sender<()>,
    /// By caller, and by address.
    watches: Mutex<BTreeMap<(u64, usize), Arc<Notify>>>,
}

impl ProgressNotifier {
    pub async fn run(
        self: Arc<Self>,
        mut frontiers: watch::Receiver<Frontier>,
    ) -> anyhow::Result<Infallible> {
        loop {
            frontiers.changed().await?;
            self.ticks.send_replace(());
            tokio::time::sleep(QUIET_INTERVAL).await;
        }
    }

    /// One comes soon after every word from the reader.
    pub fn ticks(&self) -> watch::Receiver<()> {
        self.ticks.subscribe()
    }

    pub fn add(&self, caller: u64, watch: &Arc<Notify>) {
        if caller != 0 {
            self.watches.lock().insert((caller, Arc::as_ptr(watch).addr()), watch.clone());
        }
    }

    pub fn remove(&self, caller: u64, watch: &Arc<Notify>) {
        self.watches.lock().remove(&(caller, Arc::as_ptr(watch).addr()));
    }

    pub fn wake(&self, callers: &[u64]) {
        for &caller in callers {
            let watches = self.watches.lock();
            watches
                .range((caller, 0)..=(caller, usize::MAX))
                .for_each(|(_, watch)| watch.notify_one());
        }
    }
}
