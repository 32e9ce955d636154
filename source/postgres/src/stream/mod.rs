//! The replication stream, gathered into whole transactions.

mod columns;
mod decode;
mod routes;
mod share;
mod tables;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};
use watchd_proto::pb::Reason;
use watchd_proto::{BatchBuilder, Lsn, pb};
use watchd_source::{
    Barrier, ChangeStream, Disputes, SourceError, StreamEvent, TrackedTable, Transactions,
    async_trait,
};

pub use self::decode::BARRIER_PREFIX;
use self::decode::{Decoded, Decoder};
pub use self::share::StreamShare;
use self::tables::Tables;
use crate::wire::{PostgresError, Wal, WalReceiver, pgoutput};

/// A source that says nothing for this long, though asked, counts as dead.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// The server sends a keepalive whenever it has caught up. This many messages without one
/// mean a backlog, which it sends twice as fast to a socket that is read seldom and in bulk.
const BACKLOG_MESSAGES: u32 = 2000;
const BULK_READ_BYTES: usize = 32 << 10;
const BULK_READ_PAUSE: Duration = Duration::from_millis(10);
/// pgoutput's answer to WAL from a time when the publication did not exist.
const UNDEFINED_OBJECT: &str = "42704";

pub struct PostgresStream {
    receiver: WalReceiver,
    decoder: Decoder,
    share: Arc<StreamShare>,
    budget_bytes: u64,
    /// The frames of the whole transactions that the reader has not been given yet.
    frames: BatchBuilder,
    /// All else about those.
    gathered: Transactions,
    /// Inclusive: how far the reader has been given transactions.
    given: Lsn,
    /// The reader has been given the start of the open transaction.
    is_partial: bool,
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
        receiver: WalReceiver,
        floor: Lsn,
        budget_bytes: u64,
        share: Arc<StreamShare>,
    ) -> Self {
        Self {
            receiver,
            decoder: Decoder::default(),
            share,
            budget_bytes,
            frames: BatchBuilder::default(),
            gathered: Transactions { through: floor, ..Transactions::default() },
            given: floor,
            is_partial: false,
            misfit: None,
            since_keepalive: 0,
            undecoded: Some(0),
            heard_at: Instant::now(),
            read_not_before: None,
        }
    }

    async fn next_event(&mut self) -> Result<StreamEvent, PostgresError> {
        if self.undecoded.is_none() {
            if let Some(at) = self.read_not_before {
                sleep_until(at).await;
            }
            let silent = |_| {
                PostgresError::transient(format!("PostgreSQL has been silent for {SILENCE_MAX:?}"))
            };
            let read = timeout_at(self.heard_at + SILENCE_MAX, self.receiver.fill()).await;
            self.undecoded = Some(read.map_err(silent)??);
            self.heard_at = Instant::now();
        }
        if let Some(event) = self.decode()? {
            return Ok(event);
        }
        let was_small = self.undecoded.take().is_some_and(|bytes| bytes < BULK_READ_BYTES);
        let is_backlog = self.since_keepalive > BACKLOG_MESSAGES;
        self.read_not_before = (is_backlog && was_small).then(|| Instant::now() + BULK_READ_PAUSE);
        Ok(self.take_transactions().unwrap_or(StreamEvent::Heartbeat))
    }

    /// Decodes what has been read, up to the first thing that the reader must hear of at once.
    fn decode(&mut self) -> Result<Option<StreamEvent>, PostgresError> {
        self.misfit.take_if(|(oid, _)| self.decoder.fits(*oid));
        if let Some((_, repeats)) = &mut self.misfit {
            *repeats += 1;
            return Ok(Some(StreamEvent::Misfit { repeats: *repeats }));
        }
        loop {
            if self.decoder.frames.is_full() {
                return Ok(self.take_transactions().or_else(|| {
                    self.is_partial = true;
                    Some(StreamEvent::Partial(self.decoder.frames.finish()))
                }));
            }
            let data = match self.receiver.next()? {
                None => return Ok(None),
                Some(Wal::Data(data)) => data,
                Some(Wal::Keepalive { wal_end, reply_requested }) => {
                    self.note_keepalive(wal_end, reply_requested);
                    continue;
                }
            };
            self.since_keepalive = self.since_keepalive.saturating_add(1);
            match self.decoder.decode(pgoutput::parse(&data)?)? {
                Decoded::Nothing => {}
                Decoded::Relation { oid } if self.decoder.fits(oid) => {}
                Decoded::Relation { oid } => {
                    self.misfit = Some((oid, 0));
                    return Ok(Some(StreamEvent::Misfit { repeats: 0 }));
                }
                Decoded::Commit { end, commit, barrier } => {
                    self.note_commit(end, commit, barrier);
                    if std::mem::take(&mut self.is_partial) || self.frames.is_full() {
                        return Ok(self.take_transactions().or(Some(StreamEvent::Heartbeat)));
                    }
                }
            }
        }
    }

    fn note_keepalive(&mut self, wal_end: Lsn, reply_requested: bool) {
        self.since_keepalive = 0;
        if reply_requested {
            self.share.reply_asked.notify_one();
        }
        if !self.decoder.in_transaction() {
            self.gathered.through = self.gathered.through.max(wal_end);
        }
    }

    fn note_commit(&mut self, end: Lsn, commit: Option<pb::Commit>, nonce: Option<Vec<u8>>) {
        self.decoder.frames.stamp(end);
        self.frames.drain_from(&mut self.decoder.frames);
        self.gathered.through = self.gathered.through.max(end);
        let Some(commit) = commit else { return };
        self.gathered.last_commit = Some(commit);
        self.share.invisible.note(commit.xid);
        if let Some(id) = nonce.and_then(|nonce| self.share.meet_barrier(&nonce)) {
            let mut invisible = self.share.invisible.xids();
            // Always, so that a query which passes the list is known to have begun after the barrier.
            invisible.extend(Some(commit.xid).filter(|own| invisible.last() != Some(own)));
            self.gathered.barrier = Some(Barrier { id, position: end, invisible });
        }
    }

    fn take_transactions(&mut self) -> Option<StreamEvent> {
        let through = self.gathered.through;
        if std::mem::replace(&mut self.given, through) == through {
            return None;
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

#[async_trait]
impl ChangeStream for PostgresStream {
    async fn next(&mut self) -> Result<StreamEvent, SourceError> {
        self.next_event().await.map_err(|error| match error.code() {
            Some(UNDEFINED_OBJECT) => SourceError::HistoryLost(
                Reason::SlotLost
                    .because("the slot holds WAL from a time when the publication did not exist"),
            ),
            _ => error.into(),
        })
    }

    fn track(&mut self, tables: &[TrackedTable]) -> Result<Disputes, SourceError> {
        Ok(self.decoder.use_tables(Tables::new(tables)?))
    }

    fn skip_misfit(&mut self) {
        self.misfit = None;
    }
}
