//! The slot's messages in one sequence, whether they are streamed or come in chunks of a backlog.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::{Instant, timeout_at};
use watchd_proto::Lsn;

use super::catch_up::{Reading, SlotReader};
use super::read_ahead::ReadAhead;
use crate::fallback::StreamingFallback;
use crate::wire::{PostgresError, Wal, WalReceiver};

/// How often a stream that does not pause asks how far behind it is.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// After a transaction that was too large for a chunk, since more may follow.
const GIVE_UP_PAUSE: Duration = Duration::from_secs(60);
/// How long decoding waits at a time for more of a chunk that is arriving.
const RECEIVE_TIME_MAX: Duration = Duration::from_millis(20);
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
    /// Empty while it streams.
    ahead: ReadAhead,
    /// Of this chunk's messages. Zero while the server gathers it.
    received_bytes: u64,
    /// It is kept here, so that a wait which is cancelled does not begin anew.
    receive_until: Option<Instant>,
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
            ahead: ReadAhead::default(),
            received_bytes: 0,
            receive_until: None,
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
        let received_bytes = std::mem::take(&mut self.received_bytes);
        let reader = self.reader.clone();
        let has_given_up = std::mem::take(&mut self.has_given_up);
        let switched = async move {
            match reading {
                Reading::Stream(stream) => Ok((reader.begin(stream, position).await?, None)),
                Reading::Chunk(rows, chunk) if has_given_up => {
                    Ok((reader.give_up((rows, chunk), position).await?, None))
                }
                Reading::Chunk(rows, chunk) => reader.go_on((rows, chunk), received_bytes).await,
                Reading::Nothing(replication) => {
                    Ok((reader.resume(replication, position).await?, None))
                }
            }
        };
        self.state = State::Switching(switched.boxed());
    }

    /// Waits until there is more, and returns how many bytes it has waited for. `position` is that of
    /// the last whole transaction that was taken, or above. Cancel-safe.
    pub async fn fill(&mut self, position: Lsn) -> Result<usize, PostgresError> {
        self.ahead.begin_turn();
        if self.ahead.is_empty() {
            return self.advance(position).await;
        }
        let deadline = *self.receive_until.get_or_insert_with(|| Instant::now() + RECEIVE_TIME_MAX);
        // The stream must begin after all that is here, so it waits until that has been taken.
        while self.ahead.has_room() && !self.is_stream_next() {
            let advanced = match self.received_bytes > 0 {
                true => timeout_at(deadline, self.advance(position)).await.ok(),
                false => self.advance(position).now_or_never(),
            };
            let Some(advanced) = advanced else { break };
            advanced?;
        }
        self.receive_until = None;
        Ok(0)
    }

    fn is_stream_next(&self) -> bool {
        self.has_given_up || matches!(self.state, State::Reading(Reading::Nothing(_)))
    }

    /// Reads the socket once, or goes on to what follows a chunk. Cancel-safe.
    async fn advance(&mut self, position: Lsn) -> Result<usize, PostgresError> {
        if self.is_stream_next()
            || matches!(&self.state, State::Reading(Reading::Chunk(rows, _)) if rows.has_ended())
        {
            self.switch(position);
        }
        match &mut self.state {
            State::Reading(Reading::Stream(stream)) => stream.fill().await,
            State::Reading(Reading::Chunk(rows, _)) => {
                let bytes = rows.fill().await?;
                while let Some(message) = rows.next()? {
                    if let Wal::Data(data) = &message {
                        // The next call would send this transaction again from its start.
                        if data.first() == Some(&STREAM_START) {
                            self.has_given_up = true;
                            self.look_at = Instant::now() + GIVE_UP_PAUSE;
                            break;
                        }
                        self.received_bytes += data.len() as u64;
                    }
                    self.ahead.push(message);
                }
                Ok(bytes)
            }
            State::Switching(switched) => {
                let switched = switched.await;
                self.state = State::Failed;
                let (reading, reached) = switched?;
                if let Reading::Stream(_) = reading {
                    assert!(self.ahead.is_empty(), "the stream must not pass a chunk's messages");
                    // Frees its memory.
                    self.ahead = ReadAhead::default();
                }
                self.state = State::Reading(reading);
                if let Some(wal_end) = reached {
                    self.ahead.push(Wal::Keepalive { wal_end, reply_requested: false });
                }
                Ok(0)
            }
            State::Reading(Reading::Nothing(_)) | State::Failed => {
                Err(PostgresError::transient("the replication connection has ended"))
            }
        }
    }

    pub fn next(&mut self) -> Result<Option<Wal>, PostgresError> {
        match &mut self.state {
            State::Reading(Reading::Stream(stream)) => stream.next(),
            _ => Ok(self.ahead.pop()),
        }
    }
}
