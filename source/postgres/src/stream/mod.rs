//! The replication stream, gathered into whole transactions.
//!
//! PostgreSQL sends a small transaction at its commit, and a large one in blocks while it is open.
//! Those wait in a spool, so that a commit of any size holds up the stream for about as long.

mod catch_up;
mod columns;
mod decode;
mod framer;
mod input;
mod read_ahead;
mod replay;
mod routes;
mod share;
mod spool;
mod subtransactions;
mod tables;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_postgres::Client;
use watchd_proto::pb::Reason;
use watchd_proto::{BATCH_BYTES_TARGET, BatchBuilder, Lsn, Malformed, TableId, pb};
use watchd_source::{
    Barrier, ChangeStream, Disputes, LargeTransaction, Overflow, Part, SourceError, Spill,
    StreamEvent, TrackedTable, Transactions, async_trait,
};

pub use self::catch_up::SlotReader;
pub use self::decode::BARRIER_PREFIX;
use self::decode::{Decoder, Ended};
use self::input::Input;
use self::replay::Replay;
pub use self::share::{Sample, StreamShare};
use self::spool::Spool;
use self::tables::Tables;
use crate::fallback::StreamingFallback;
use crate::settings::PostgresSource;
use crate::wire::pgoutput::{self, Message, StreamCommit};
use crate::wire::{PostgresError, Wal, WalReceiver};

/// A source that says nothing for this long, though asked, counts as dead.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// The server sends a keepalive whenever it has caught up. This many messages without one
/// mean a backlog, which it sends twice as fast to a socket that is read seldom and in bulk.
const BACKLOG_MESSAGES: u32 = 2000;
const BULK_READ_BYTES: usize = 32 << 10;
const BULK_READ_PAUSE: Duration = Duration::from_millis(10);
/// pgoutput's answer to WAL from a time when the publication did not exist.
const UNDEFINED_OBJECT: &str = "42704";

/// A streamed transaction between its commit and its frames.
enum Committing {
    /// It waits to hear which of its subtransactions were rolled back.
    Asking(Box<Spool>, StreamCommit, BoxFuture<'static, Result<HashSet<u32>, PostgresError>>),
    Replaying(Box<Replay>),
}

pub struct PostgresStream {
    input: Input,
    sql: Arc<Client>,
    spill: Arc<Spill>,
    row_bytes_max: usize,
    fallback: Arc<StreamingFallback>,
    /// How many messages have come.
    number: u64,
    /// The open transactions that are being streamed, by xid.
    spools: HashMap<u32, Spool>,
    /// The one whose block is arriving.
    block: Option<(u32, Spool)>,
    committing: Option<Committing>,
    overflow: Overflow,
    decoder: Decoder,
    share: Arc<StreamShare>,
    budget_bytes: u64,
    /// The frames of the whole transactions that the reader has not been given yet.
    frames: BatchBuilder,
    /// All else about those.
    gathered: Transactions,
    /// Whether one of those is not ours.
    has_others_commit: bool,
    /// Inclusive: how far the reader has been given transactions.
    given: Lsn,
    /// The relation that decoding has stopped at, and how often that has been reported.
    misfit: Option<(u32, u32)>,
    since_keepalive: u32,
    /// How many bytes the last read brought, until all of them are decoded.
    undecoded: Option<usize>,
    heard_at: Instant,
    read_not_before: Option<Instant>,
}

impl PostgresStream {
    pub fn new(
        source: &PostgresSource,
        (receiver, reader): (WalReceiver, SlotReader),
        floor: Lsn,
        spill: Arc<Spill>,
    ) -> Self {
        Self {
            sql: reader.sql.clone(),
            share: reader.share.clone(),
            input: Input::new(receiver, reader, source.fallback.clone()),
            spill,
            row_bytes_max: source.row_bytes_max,
            fallback: source.fallback.clone(),
            number: 0,
            spools: HashMap::new(),
            block: None,
            committing: None,
            overflow: Overflow::default(),
            decoder: Decoder::default(),
            budget_bytes: source.wal_budget_bytes,
            frames: BatchBuilder::default(),
            gathered: Transactions { through: floor, ..Transactions::default() },
            has_others_commit: false,
            given: floor,
            misfit: None,
            since_keepalive: 0,
            undecoded: Some(0),
            heard_at: Instant::now(),
            read_not_before: None,
        }
    }

    async fn next_event(&mut self) -> Result<StreamEvent, PostgresError> {
        if let Some(event) = self.reach_sample(self.gathered.through) {
            return Ok(event);
        }
        if self.may_catch_up() {
            self.input.try_catching_up(self.gathered.through);
            self.undecoded = None;
        }
        if self.undecoded.is_none() {
            if !self.decoder.in_transaction() && self.fallback.has_ended(self.given) {
                return Err(PostgresError::transient(
                    "connecting anew, to stream open transactions again",
                ));
            }
            if let Some(at) = self.read_not_before {
                sleep_until(at).await;
            }
            let silent = |_| {
                PostgresError::transient(format!("PostgreSQL has been silent for {SILENCE_MAX:?}"))
            };
            let read =
                timeout_at(self.heard_at + SILENCE_MAX, self.input.fill(self.gathered.through))
                    .await;
            self.undecoded = Some(read.map_err(silent)??);
            self.heard_at = Instant::now();
        }
        if let Some(Committing::Asking(spool, commit, aborted)) = &mut self.committing {
            let aborted = aborted.await?;
            let spool = std::mem::take(&mut **spool);
            let has_pages = !spool.pages.is_empty();
            let filter = || spool.without_aborted(&aborted, &self.spill);
            let spool = if has_pages { block_in_place(filter) } else { filter() };
            let replay = Replay::begin(spool.map_err(of_disk)?, *commit, &mut self.decoder);
            self.committing = Some(Committing::Replaying(Box::new(replay)));
        }
        if let Some(event) = self.decode()? {
            return Ok(event);
        }
        let was_small = self.undecoded.take().is_some_and(|bytes| bytes < BULK_READ_BYTES);
        let is_backlog = self.since_keepalive > BACKLOG_MESSAGES && self.input.is_streaming();
        self.read_not_before = (is_backlog && was_small).then(|| Instant::now() + BULK_READ_PAUSE);
        Ok(self.take_transactions().unwrap_or(StreamEvent::Heartbeat))
    }

    /// Whether it may be far behind, and holds nothing of an open transaction.
    fn may_catch_up(&self) -> bool {
        self.since_keepalive > BACKLOG_MESSAGES
            && self.input.may_catch_up(self.heard_at)
            && !self.decoder.in_transaction()
            && self.spools.is_empty()
            && self.block.is_none()
            && self.committing.is_none()
    }

    /// Decodes what has been read, up to the first thing that the reader must hear of at once.
    fn decode(&mut self) -> Result<Option<StreamEvent>, PostgresError> {
        self.misfit.take_if(|(oid, _)| self.decoder.fits(*oid));
        if let Some((_, repeats)) = &mut self.misfit {
            *repeats += 1;
            return Ok(Some(StreamEvent::Misfit { repeats: *repeats }));
        }
        if let Some(Committing::Replaying(mut replay)) = self.committing.take() {
            if let Some(oid) = replay.advance(&mut self.decoder)? {
                self.committing = Some(Committing::Replaying(replay));
                return Ok(Some(self.note_misfit(oid)));
            }
            let end = replay.end();
            let pages = replay.finish(&mut self.decoder)?;
            if let Some(event) = self.commit(end, pages)? {
                return Ok(Some(event));
            }
        }
        loop {
            if self.decoder.framer.frames.is_full() {
                // A large transaction is given to the reader alone.
                if let Some(earlier) = self.take_transactions() {
                    return Ok(Some(earlier));
                }
                let frames = self.decoder.framer.frames.finish();
                block_in_place(|| self.overflow.push(&frames, &self.spill)).map_err(of_disk)?;
            }
            let event = match self.input.next()? {
                None => return Ok(None),
                Some(Wal::Data(data)) if data.len() > BATCH_BYTES_TARGET => {
                    block_in_place(|| self.read_message(&data))?
                }
                Some(Wal::Data(data)) => self.read_message(&data)?,
                Some(Wal::Keepalive { wal_end, reply_requested }) => {
                    self.note_keepalive(wal_end, reply_requested)
                }
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn read_message(&mut self, data: &[u8]) -> Result<Option<StreamEvent>, PostgresError> {
        self.since_keepalive = self.since_keepalive.saturating_add(1);
        self.number += 1;
        // With no cells it fits no table, so its table is loaded again, and the seed refuses the row.
        let emptied = pgoutput::without_large_rows(data, self.block.is_some(), self.row_bytes_max);
        let data = emptied.as_deref().unwrap_or(data);
        if let Some((_, spool)) = self.block.as_mut().filter(|_| data != b"E") {
            spool.push(data, self.number, &self.spill).map_err(of_disk)?;
            return Ok(None);
        }
        match pgoutput::parse(data)? {
            Message::Begin { commit_lsn, xid, time_micros } => {
                let barrier = self.reach_sample(commit_lsn);
                self.decoder.begin(commit_lsn, xid, time_micros);
                return Ok(barrier);
            }
            Message::Relation(relation) => {
                let oid = relation.oid;
                self.decoder.describe(relation, self.number);
                return Ok((!self.decoder.fits(oid)).then(|| self.note_misfit(oid)));
            }
            Message::Change(change) => self.decoder.change(&change)?,
            Message::Truncate { relations } => {
                for header in self.decoder.truncate(&relations)? {
                    self.decoder.framer.push_bare(header);
                }
            }
            Message::Logical { transactional: true, prefix, content }
                if prefix == BARRIER_PREFIX.as_bytes() =>
            {
                self.decoder.note_barrier(content.to_vec())?;
            }
            Message::Commit { end_lsn } => {
                let start = self.overflow.take(end_lsn);
                return self.commit(end_lsn, start);
            }
            Message::StreamStart { xid } => {
                self.block = Some((xid, self.spools.remove(&xid).unwrap_or_default()));
            }
            Message::StreamStop => self.spools.extend(self.block.take()),
            Message::StreamAbort { xid, subtransaction } if xid == subtransaction => {
                self.spools.remove(&xid);
            }
            Message::StreamAbort { xid, subtransaction } => {
                self.spools.entry(xid).and_modify(|spool| _ = spool.aborted.insert(subtransaction));
            }
            Message::StreamCommit(commit) => {
                let spool = self.spools.remove(&commit.xid).ok_or(Malformed("stream"))?;
                let is_open = |xid: &u32| *xid != commit.xid && !spool.aborted.contains(xid);
                let unsure = spool.writers.iter().copied().filter(is_open).collect();
                let aborted = subtransactions::aborted(self.sql.clone(), unsure).boxed();
                self.committing = Some(Committing::Asking(Box::new(spool), commit, aborted));
                return Ok(self.take_transactions().or(Some(StreamEvent::Heartbeat)));
            }
            Message::Logical { .. } | Message::Ignored => {}
        }
        Ok(None)
    }

    fn note_misfit(&mut self, oid: u32) -> StreamEvent {
        self.misfit = Some((oid, 0));
        StreamEvent::Misfit { repeats: 0 }
    }

    fn note_keepalive(&mut self, wal_end: Lsn, reply_requested: bool) -> Option<StreamEvent> {
        self.since_keepalive = 0;
        if reply_requested {
            self.share.reply_asked.notify_one();
        }
        if self.decoder.in_transaction() || self.block.is_some() {
            return None;
        }
        let barrier = self.reach_sample(wal_end);
        self.gathered.through = self.gathered.through.max(wal_end);
        barrier
    }

    /// Every commit that ends at or before `reached` has been gathered. The event ends exactly at the
    /// sample where it can, since the check that took the sample covers no more.
    fn reach_sample(&mut self, reached: Lsn) -> Option<StreamEvent> {
        let (id, end) = self.share.meet_sample(reached)?;
        let position = self.gathered.through.max(end);
        self.gathered.through = position;
        self.gathered.barrier =
            Some(Barrier { id, position, invisible: self.share.invisible.xids() });
        self.take_transactions()
    }

    /// `parts` are the start of the transaction. Returns what the reader must have at once.
    fn commit(
        &mut self,
        end: Lsn,
        (parts, tables): (Vec<Arc<dyn Part>>, BTreeSet<TableId>),
    ) -> Result<Option<StreamEvent>, PostgresError> {
        let Ended { commit, barrier } = self.decoder.commit(end)?;
        self.decoder.framer.frames.stamp(end);
        self.frames.drain_from(&mut self.decoder.framer.frames);
        self.gathered.through = self.gathered.through.max(end);
        commit.into_iter().for_each(|commit| self.note_commit(commit, barrier.as_deref()));
        let is_large = !parts.is_empty();
        self.gathered.large =
            is_large.then(|| Box::new(LargeTransaction { tables: tables.into(), parts }));
        let is_due = is_large || self.frames.is_full() || self.may_catch_up();
        Ok(self.reach_sample(end).or_else(|| is_due.then(|| self.take_transactions()).flatten()))
    }

    fn note_commit(&mut self, commit: pb::Commit, nonce: Option<&[u8]>) {
        self.gathered.last_commit = Some(commit);
        self.share.invisible.note(commit.xid);
        self.has_others_commit |= nonce.is_none();
        if let Some(id) = nonce.and_then(|nonce| self.share.meet_commit(nonce)) {
            let mut invisible = self.share.invisible.xids();
            // Always, so that a query which passes the list is known to have begun after the barrier.
            invisible.extend(Some(commit.xid).filter(|own| invisible.last() != Some(own)));
            self.gathered.barrier = Some(Barrier { id, position: Lsn(commit.lsn), invisible });
        }
    }

    fn take_transactions(&mut self) -> Option<StreamEvent> {
        let through = self.gathered.through;
        if std::mem::replace(&mut self.given, through) == through && self.gathered.barrier.is_none()
        {
            return None;
        }
        if std::mem::take(&mut self.has_others_commit) {
            *self.share.last_commit_at.lock() = Some(self.heard_at);
        }
        let next = Transactions { through, ..Transactions::default() };
        Some(StreamEvent::Transactions(Transactions {
            follow_no_ddl: !self.decoder.take_may_follow_ddl(),
            changes: self.frames.finish(),
            budget_floor: Lsn(through.0.saturating_sub(self.budget_bytes)),
            disputed: self.decoder.take_disputed(),
            reshapes: self.decoder.take_reshapes(),
            ..std::mem::replace(&mut self.gathered, next)
        }))
    }
}

fn of_disk(error: std::io::Error) -> PostgresError {
    PostgresError::transient(error.to_string())
}

#[async_trait]
impl ChangeStream for PostgresStream {
    async fn next(&mut self) -> Result<StreamEvent, SourceError> {
        self.next_event().await.map_err(|error| {
            // The next connection streams, and so finds out what has happened to the slot.
            if !self.input.is_streaming() {
                self.fallback.note_catch_up_failure();
                return SourceError::unavailable(format!("catching up has failed: {error}"));
            }
            self.fallback.note_failure(&error);
            match error.code() {
                Some(UNDEFINED_OBJECT) => {
                    SourceError::HistoryLost(Reason::SlotLost.because(
                        "the slot holds WAL from a time when the publication did not exist",
                    ))
                }
                _ => error.into(),
            }
        })
    }

    fn track(&mut self, tables: &[TrackedTable]) -> Result<Disputes, SourceError> {
        Ok(self.decoder.use_tables(Tables::new(tables)?))
    }

    fn skip_misfit(&mut self) {
        self.misfit = None;
    }
}
