//! The slot's messages in one sequence, whether they are streamed or come in chunks of a backlog.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::Instant;
use watchd_proto::Lsn;

use super::catch_up::{Reading, SlotReader};
use crate::fallback::StreamingFallback;
use crate::wire::{PostgresError, Wal, WalReceiver};

/// How often a stream that does not pause asks how far behind it is.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// After a transaction that was too large for a chunk, since more may follow.
const GIVE_UP_PAUSE: Duration = Duration::from_secs(60);
const STREAM_START: u8 = b'S';

enum State {
    Reading(Reading),
    /// With how far the log has been read, if that is news.
    Switching(BoxFuture<'static, Result<(Reading, Option<Lsn>), PostgresError>>),
    Failed,
}

/// Call [`Self::next`] until it returns `None`, then [`Self::fill`].
pub struct Input {
    state: State,
    reader: Arc<SlotReader>,
    fallback: Arc<StreamingFallback>,
    look_at: Instant,
    /// It comes next, as a keepalive.
    reached: Option<Lsn>,
    /// The rest of this chunk is passed over.
    has_given_up: bool,
}

impl Input {
    pub fn new(stream: WalReceiver, reader: SlotReader, fallback: Arc<StreamingFallback>) -> Self {
        Self {
            state: State::Reading(Reading::Stream(stream)),
            reader: Arc::new(reader),
            fallback,
            look_at: Instant::now(),
            reached: None,
            has_given_up: false,
        }
    }

    pub fn is_streaming(&self) -> bool {
        matches!(self.state, State::Reading(Reading::Stream(_)))
    }

    pub fn may_catch_up(&self, now: Instant) -> bool {
        self.is_streaming()
            && now >= self.look_at
            && self.reader.may_stream
            && self.fallback.may_catch_up(now)
    }

    /// Every message through `position` has been taken, and none of an open transaction.
    pub fn try_catching_up(&mut self, position: Lsn) {
        self.look_at = Instant::now() + LOOK_INTERVAL;
        self.switch(position);
    }

    fn switch(&mut self, position: Lsn) {
        let State::Reading(reading) = std::mem::replace(&mut self.state, State::Failed) else {
            unreachable!("a switch ends before the next begins")
        };
        let reader = self.reader.clone();
        let has_given_up = std::mem::take(&mut self.has_given_up);
        let switched = async move {
            match reading {
                Reading::Stream(stream) => Ok((reader.begin(stream, position).await?, None)),
                Reading::Chunk(rows, chunk) if has_given_up => {
                    Ok((reader.give_up((rows, chunk), position).await?, None))
                }
                Reading::Chunk(rows, chunk) => {
                    let (reading, reached) = reader.go_on((rows, chunk), position).await?;
                    Ok((reading, Some(reached)))
                }
            }
        };
        self.state = State::Switching(switched.boxed());
    }

    /// Waits for more, and returns how many bytes it has read. `position` is that of the last whole
    /// transaction that was taken, or above. Cancel-safe.
    pub async fn fill(&mut self, position: Lsn) -> Result<usize, PostgresError> {
        if let State::Reading(Reading::Chunk(rows, _)) = &self.state
            && (rows.has_ended() || self.has_given_up)
        {
            self.switch(position);
        }
        match &mut self.state {
            State::Reading(Reading::Stream(receiver) | Reading::Chunk(receiver, _)) => {
                receiver.fill().await
            }
            State::Switching(switched) => {
                let switched = switched.await;
                self.state = State::Failed;
                let (reading, reached) = switched?;
                self.state = State::Reading(reading);
                self.reached = reached;
                Ok(0)
            }
            State::Failed => Err(PostgresError::transient("the replication connection has ended")),
        }
    }

    pub fn next(&mut self) -> Result<Option<Wal>, PostgresError> {
        if let Some(wal_end) = self.reached.take() {
            return Ok(Some(Wal::Keepalive { wal_end, reply_requested: false }));
        }
        match &mut self.state {
            State::Reading(Reading::Stream(stream)) => stream.next(),
            State::Reading(Reading::Chunk(rows, _)) if !self.has_given_up => match rows.next()? {
                // The next call would send this transaction again from its start.
                Some(Wal::Data(data)) if data.first() == Some(&STREAM_START) => {
                    self.has_given_up = true;
                    self.look_at = Instant::now() + GIVE_UP_PAUSE;
                    Ok(None)
                }
                wal => Ok(wal),
            },
            _ => Ok(None),
        }
    }
}
