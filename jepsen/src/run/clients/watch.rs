//! A client that watches, and leaves and comes back as its mode says.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::StdRng;
use watchd_sdk::{Client, Cursor, Signal};

use super::probe::Cursors;
use super::recorder::Recorder;
use crate::history::{ClientMode, Seen};
use crate::run::stall::StallSwitch;

const WATCH_MILLIS: Range<u64> = 100..2000;
const ABSENCE_MILLIS: Range<u64> = 0..700;

pub(super) struct Watcher {
    pub client: Client,
    pub random: StdRng,
    pub stall: Arc<StallSwitch>,
    /// Where it leaves each of its cursors.
    pub cursors: Option<Cursors>,
}

impl Watcher {
    pub async fn run(mut self, recorder: &mut Recorder<Seen>) -> anyhow::Result<()> {
        let mode = recorder.log.mode;
        let mut cursor = None::<Cursor>;
        loop {
            cursor.take_if(|_| mode == ClientMode::Restarts);
            let mut watch = recorder.open(&self.client, cursor.as_ref())?;
            let until =
                Instant::now() + Duration::from_millis(self.random.random_range(WATCH_MILLIS));
            let absence = Duration::from_millis(self.random.random_range(ABSENCE_MILLIS));
            // It leaves only a watch that has got somewhere, or it could starve itself.
            let mut progressed = false;
            while matches!(mode, ClientMode::Stays | ClientMode::Stalls)
                || !progressed
                || Instant::now() < until
            {
                let next = tokio::select! {
                    biased;
                    () = self.stall.until_on(), if mode == ClientMode::Stalls => {
                        self.stall.pass().await;
                        continue;
                    }
                    next = recorder.next(&mut watch) => next?,
                };
                if let Some(Signal::Progress(at)) = next {
                    self.cursors.iter().for_each(|cursors| cursors.lock().push(at.clone()));
                    cursor = Some(at);
                    progressed = true;
                }
            }
            drop(watch);
            tokio::time::sleep(absence).await;
        }
    }
}
