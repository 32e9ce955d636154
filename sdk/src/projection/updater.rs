//! The task behind a copy. Changes go to a working state that is published whole at each progress,
//! so readers never meet half a transaction or half a snapshot.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use watchd_net::Backoff;
use watchd_net::cluster::WaitReason;

use super::Meter;
use crate::cache::{Contents, Flow, NewWriter};
use crate::{Answer, Client, Cursor, Error, LogPosition, Selection, Signal, Watch};

/// After an error or a rebuild, and while waiting for room.
const PAUSE: Duration = Duration::from_millis(100);
/// A rebuild that retries failed keys delays all other keys. So the copy serves for a while first:
/// for a pause that grows with each such rebuild in a row, and many times as long as it took to load.
const RETRY_PAUSE_MIN: Duration = Duration::from_secs(5);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(640);
const RETRY_PAUSE_PER_LOAD: u32 = 20;
/// Freeing contents that are larger could hold up the lease's renewal.
const FREE_INLINE_BYTES_MAX: u64 = 4 << 20;

pub type VersionedContents<V> = Answer<Arc<dyn Contents<V>>>;

pub struct Published<V> {
    pub contents: Option<VersionedContents<V>>,
    /// The source's run that is known to have all of those. Zero: unknown.
    pub run: u64,
    /// The watch's last error, until it makes progress again.
    pub error: Option<Error>,
    pub wait_reason: WaitReason,
}

impl<V> Published<V> {
    pub fn has(&self, position: LogPosition) -> bool {
        self.run == position.run
            && self.contents.as_ref().is_some_and(|contents| contents.version.lsn >= position.lsn)
    }
}

pub struct Updater<V> {
    pub client: Client,
    pub selections: Vec<Selection>,
    pub new_writer: NewWriter<V>,
    pub meter: Arc<Meter>,
    pub publisher: watch::Sender<Published<V>>,
}

enum Ending {
    Rebuild,
    RetryFailedKeys,
    OutOfRoom,
}

impl<V: 'static> Updater<V> {
    pub async fn run(self, mut watch: Watch) {
        let mut backoff = Backoff::new(RETRY_PAUSE_MIN, RETRY_PAUSE_MAX);
        let mut last = None;
        loop {
            self.publisher
                .send_modify(|published| published.wait_reason = watch.wait_reason.clone());
            let began = Instant::now();
            let retry_pause = backoff.next_pause();
            let ending = self.follow(watch, retry_pause, &mut last).await;
            let is_in_a_row =
                matches!(ending, Ending::RetryFailedKeys) && began.elapsed() < retry_pause * 4;
            if !is_in_a_row {
                backoff.reset();
            }
            if let Ending::OutOfRoom = ending {
                self.meter.note_overflow();
                *self.publisher.borrow().wait_reason.lock() =
                    Some("the member's capacity is used up".into());
                while !self.meter.has_room(self.meter.bytes()) {
                    sleep(PAUSE).await;
                }
            }
            sleep(PAUSE).await;
            // These selections have started a watch before.
            let Ok(again) = self.client.watch(self.selections.clone()) else { return };
            watch = again;
        }
    }

    /// `last` is the cursor of what is published.
    async fn follow(
        &self,
        mut watch: Watch,
        retry_pause: Duration,
        last: &mut Option<Cursor>,
    ) -> Ending {
        let mut writer = (self.new_writer)();
        let began = Instant::now();
        let mut retry_at = None;
        // Until the next progress, what was published stays in memory.
        let mut published_bytes = last.as_ref().map_or(0, |_| self.meter.bytes());
        // Whether the next contents may share few rows with those.
        let mut is_replaced = false;
        loop {
            let signal = match retry_at.filter(|_| writer.rebuild_may_help()) {
                None => watch.next().await,
                Some(retry_at) => match timeout_at(retry_at, watch.next()).await {
                    Ok(signal) if Instant::now() < retry_at => signal,
                    _ => return Ending::RetryFailedKeys,
                },
            };
            match signal {
                // A rebuild may begin on a node that is behind what has been published.
                Ok(Signal::Progress(cursor))
                    if last.as_ref().is_some_and(|it| precedes(&cursor, it)) => {}
                Ok(Signal::Progress(cursor)) => {
                    if last.as_ref().is_some_and(|last| last.evidence().precedes_unobserved) {
                        writer.pass_unobserved();
                    }
                    while writer.prepare() {
                        tokio::task::yield_now().await;
                    }
                    let is_slow_to_free =
                        std::mem::take(&mut is_replaced) && published_bytes > FREE_INLINE_BYTES_MAX;
                    published_bytes = writer.bytes();
                    retry_at.get_or_insert_with(|| {
                        Instant::now() + retry_pause.max(began.elapsed() * RETRY_PAUSE_PER_LOAD)
                    });
                    let contents = Answer::new(writer.publish(cursor.version()), cursor.version());
                    self.meter.note_whole(published_bytes, writer.shared_bytes());
                    let replaced = self.publish(contents, &cursor);
                    if is_slow_to_free {
                        tokio::task::spawn_blocking(|| drop(replaced));
                    }
                    *last = Some(cursor);
                }
                Ok(signal) => {
                    if let Flow::Rebuild = writer.apply(&signal) {
                        return Ending::Rebuild;
                    }
                    is_replaced |= !matches!(signal, Signal::Event(_));
                    self.note(&signal, writer.bytes().max(published_bytes));
                    // A copy that may be served is never dropped: the coordinator moves a range instead.
                    if last.is_none() && writer.bytes() > 0 && !self.meter.has_room(0) {
                        return Ending::OutOfRoom;
                    }
                    // Loading a large table must not keep the lease's renewal from running.
                    tokio::task::coop::consume_budget().await;
                }
                Err(error) => {
                    tracing::warn!("a copy is not being kept up: {error}");
                    self.publisher.send_modify(|published| published.error = Some(error));
                    sleep(PAUSE).await;
                }
            }
        }
    }

    /// Returns the contents that it replaces, so that readers do not wait while those are freed.
    fn publish(
        &self,
        contents: VersionedContents<V>,
        cursor: &Cursor,
    ) -> Option<VersionedContents<V>> {
        let mut replaced = None;
        self.publisher.send_modify(|published| {
            replaced = published.contents.replace(contents);
            published.run = cursor.evidence().sighting.unwrap_or_default().run;
            published.error = None;
        });
        replaced
    }

    fn note(&self, signal: &Signal, bytes: u64) {
        self.meter.set_bytes(bytes);
        signal.record().into_iter().for_each(|record| self.meter.note_row(record));
        match signal {
            Signal::Event(_) => self.meter.note_work(),
            Signal::Resync(..) | Signal::Repair(_) => {
                _ = self.publisher.send_if_modified(|published| published.error.take().is_some())
            }
            _ => {}
        }
    }
}

/// A node that has yet to be repaired is still in an earlier history.
fn precedes(cursor: &Cursor, other: &Cursor) -> bool {
    let order = |cursor: &Cursor| (cursor.version().history, cursor.version().lsn);
    cursor.cluster() == other.cluster() && order(cursor) < order(other)
}
