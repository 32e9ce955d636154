//! Moves the stream from the socket into the feed, never far ahead of the last schema check.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{Instant, sleep, sleep_until};
use watchd_proto::{BatchBuilder, Lsn, pb};

use super::Reader;
use super::barriers::Awaited;
use super::decode::{Decoded, Decoder};
use super::doubts::Outcome;
use super::tracker::Tracker;
use crate::feed::{Feed, Spilled};
use crate::source::wire::{SourceError, Wal, WalReceiver, pgoutput};

/// A source that says nothing for this long, though asked, counts as dead.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// How soon a held table is looked at again.
const HOLD_RECHECK: Duration = Duration::from_millis(50);
/// However slow the catalog is to read, the stream gets this many times as long.
const REST_PER_CHECK: u32 = 3;
/// How often to look again for DDL that the stream shows and the catalog does not show yet.
const MISFIT_RECHECKS: u32 = 10;
/// The server sends a keepalive whenever it has caught up. This many messages without one
/// mean a backlog, which it sends twice as fast to a socket that is read in gulps.
const BACKLOG_MESSAGES: u32 = 2000;
const GULP_BYTES: usize = 32 << 10;
const GULP_PAUSE: Duration = Duration::from_millis(10);

pub struct Pump<'a> {
    reader: &'a Reader,
    feed: &'a Feed,
    tracker: &'a Mutex<Tracker>,
    reply_asked: &'a Notify,
    awaited: &'a watch::Sender<Awaited>,
    decoder: Decoder,
    /// The start of an open transaction that is too large for memory.
    spilled: Vec<Spilled>,
    /// Whole transactions that are not in the feed yet, up to and including `through`.
    ready: BatchBuilder,
    through: Lsn,
    last_commit: Option<pb::Commit>,
    /// Of the commits since the feed last advanced.
    xids: Vec<u32>,
    barrier: Option<Lsn>,
    /// A relation was described since the last check.
    described: bool,
    /// The feed has advanced since the last check.
    advanced: bool,
    since_keepalive: u32,
    /// No check is begun by the timer before this.
    rest_until: Instant,
}

impl<'a> Pump<'a> {
    pub fn new(
        reader: &'a Reader,
        feed: &'a Feed,
        tracker: &'a Mutex<Tracker>,
        reply_asked: &'a Notify,
        awaited: &'a watch::Sender<Awaited>,
    ) -> Self {
        let (decoder, spilled, ready, last_commit, barrier, described, advanced, since_keepalive) =
            Default::default();
        let through = feed.head();
        Self {
            reader,
            feed,
            tracker,
            reply_asked,
            awaited,
            decoder,
            spilled,
            ready,
            through,
            last_commit,
            xids: Vec::new(),
            barrier,
            described,
            advanced,
            since_keepalive,
            rest_until: Instant::now(),
        }
    }

    pub async fn run(mut self, mut receiver: WalReceiver) -> Result<Infallible, SourceError> {
        let mut topologies = self.reader.link.topologies();
        topologies.mark_changed();
        let (mut heard_at, mut read) = (Instant::now(), 0);
        loop {
            self.drain(&mut receiver).await?;
            if self.since_keepalive > BACKLOG_MESSAGES && read < GULP_BYTES {
                sleep(GULP_PAUSE).await;
            }
            let (checked_at, holding) = {
                let tracker = self.tracker.lock().await;
                (tracker.checked_at, tracker.holding)
            };
            // DDL always moves the stream, so an idle source needs no checks.
            let interval =
                if holding { HOLD_RECHECK } else { self.reader.source.schema_check_interval };
            let check_at = (checked_at + interval).max(self.rest_until);
            tokio::select! {
                biased;
                _ = topologies.changed() => self.check().await?,
                () = sleep_until(check_at), if holding || self.advanced => self.check().await?,
                filled = receiver.fill() => {
                    read = filled?;
                    heard_at = Instant::now();
                    *self.reader.streamed_at.lock() = heard_at.into_std();
                }
                () = sleep_until(heard_at + SILENCE_MAX) => {
                    return Err(SourceError::transient(format!("PostgreSQL has been silent for {SILENCE_MAX:?}")));
                }
            }
        }
    }

    async fn check(&mut self) -> Result<(), SourceError> {
        let began = Instant::now();
        let mut tracker = self.tracker.lock().await;
        for table in std::mem::take(&mut self.decoder.disputed) {
            tracker.settle(table, Outcome::Disputed);
        }
        tracker.check(&self.reader.link.topology()).await?;
        self.decoder.use_tables(tracker.tables.clone());
        (self.described, self.advanced) = (false, false);
        self.rest_until = Instant::now() + began.elapsed() * REST_PER_CHECK;
        Ok(())
    }

    async fn drain(&mut self, receiver: &mut WalReceiver) -> Result<(), SourceError> {
        self.decoder.use_tables(self.tracker.lock().await.tables.clone());
        while let Some(wal) = receiver.next()? {
            match wal {
                Wal::Keepalive { wal_end, reply_requested } => {
                    self.since_keepalive = 0;
                    if reply_requested {
                        self.reply_asked.notify_one();
                    }
                    if !self.decoder.in_transaction() {
                        self.through = self.through.max(wal_end);
                    }
                }
                Wal::Data(data) => {
                    self.since_keepalive = self.since_keepalive.saturating_add(1);
                    match self.decoder.decode(pgoutput::parse(&data)?)? {
                        Decoded::Nothing if self.decoder.frames.is_full() => {
                            let spilled = self.feed.spill(&self.decoder.frames.finish());
                            self.spilled.push(spilled.map_err(of_our_disk)?);
                        }
                        Decoded::Nothing => {}
                        Decoded::Relation { oid } => self.learn_relation(oid).await?,
                        Decoded::Commit { end, commit, barrier } => {
                            self.commit(end, commit, barrier).await?
                        }
                    }
                }
            }
        }
        self.publish().await
    }

    async fn learn_relation(&mut self, oid: u32) -> Result<(), SourceError> {
        for _ in 0..MISFIT_RECHECKS {
            if self.decoder.fits(oid) {
                self.described = true;
                break;
            }
            self.check().await?;
            if self.decoder.fits(oid) || !self.tracker.lock().await.holding {
                break;
            }
            sleep(HOLD_RECHECK).await;
        }
        Ok(())
    }

    async fn commit(
        &mut self,
        end: Lsn,
        commit: Option<pb::Commit>,
        barrier: Option<Vec<u8>>,
    ) -> Result<(), SourceError> {
        if let Some(commit) = commit.filter(|_| !self.spilled.is_empty()) {
            self.publish().await?;
            self.feed.append_spilled(std::mem::take(&mut self.spilled), commit);
        }
        self.decoder.frames.stamp(end);
        self.ready.drain_from(&mut self.decoder.frames);
        self.through = self.through.max(end);
        self.last_commit = commit.or(self.last_commit);
        self.xids.extend(commit.map(|commit| commit.xid));
        if barrier.is_some_and(|nonce| nonce == self.awaited.borrow().nonce.as_bytes()) {
            self.feed.note_barrier(end, self.awaited.borrow().callers.clone());
            self.barrier = Some(end);
        }
        if self.ready.is_full() { self.publish().await } else { Ok(()) }
    }

    async fn publish(&mut self) -> Result<(), SourceError> {
        if self.through <= self.feed.head() {
            return Ok(());
        }
        let overdue = {
            let mut tracker = self.tracker.lock().await;
            tracker.unseen.note(self.xids.drain(..));
            tracker.checked_at.elapsed() >= self.reader.source.schema_check_interval
        };
        if overdue || self.described || !self.decoder.disputed.is_empty() {
            self.check().await?;
        }
        let appended = self.feed.append(self.ready.finish(), self.through, self.last_commit.take());
        appended.map_err(of_our_disk)?;
        self.advanced = true;
        if let Some(barrier) = self.barrier.take() {
            self.awaited.send_modify(|awaited| awaited.seen = Some(barrier));
        }
        Ok(())
    }
}

fn of_our_disk(error: std::io::Error) -> SourceError {
    SourceError::transient(error.to_string())
}
