//! When to read without streaming open transactions.
//!
//! PostgreSQL can fail to decode a transaction only because it streams it, as when DDL was rolled back
//! to a savepoint and later DDL changes the same table. That would recur on every connection. So after
//! an error of the server's, the next connections take transactions at their commits, for a while.
//! In the same way, after a failure to catch up through SQL, a backlog is streamed for a while.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use watchd_proto::Lsn;

use crate::wire::PostgresError;

/// Long enough for the slot to have passed the transaction, and for a retry to be rare if it is still open.
const FALLBACK_TIME: Duration = Duration::from_secs(60);
/// Its cause, such as `temp_file_limit`, is likely to last.
const CATCH_UP_PAUSE: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct StreamingFallback {
    state: Mutex<State>,
    catch_up_failed_at: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Streaming,
    Failed,
    /// With where the log ended after the failure, and when the stream got there.
    Passing(Lsn, Option<Instant>),
}

impl StreamingFallback {
    /// For a new connection, while the log ends at `end`.
    pub fn may_stream(&self, end: Lsn) -> bool {
        let state = &mut *self.state.lock();
        if let State::Failed = state {
            *state = State::Passing(end, None);
        }
        matches!(state, State::Streaming)
    }

    pub fn note_failure(&self, error: &PostgresError) {
        // The others are the end of the connection or of the server.
        let is_of_decoding =
            error.code().is_some_and(|code| !code.starts_with("08") && !code.starts_with("57"));
        let state = &mut *self.state.lock();
        if is_of_decoding && matches!(state, State::Streaming) {
            tracing::warn!(
                "transactions are read only at their commits for a while, after: {error}"
            );
            *state = State::Failed;
        }
    }

    pub fn note_catch_up_failure(&self) {
        *self.catch_up_failed_at.lock() = Some(Instant::now());
    }

    pub fn may_catch_up(&self, now: Instant) -> bool {
        self.catch_up_failed_at.lock().is_none_or(|at| now >= at + CATCH_UP_PAUSE)
    }

    /// True once, when the stream should connect anew in order to stream again.
    pub fn has_ended(&self, through: Lsn) -> bool {
        let state = &mut *self.state.lock();
        let State::Passing(end, passed_at) = state else { return false };
        let has_ended = through >= *end
            && passed_at.get_or_insert_with(Instant::now).elapsed() >= FALLBACK_TIME;
        if has_ended {
            *state = State::Streaming;
        }
        has_ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn streaming_resumes_a_while_after_the_stream_has_passed_the_failure() {
        let fallback = StreamingFallback { state: Mutex::new(State::Failed), ..Default::default() };
        assert!(!fallback.may_stream(Lsn(100)) && !fallback.has_ended(Lsn(99)));
        tokio::time::sleep(FALLBACK_TIME).await;
        assert!(!fallback.has_ended(Lsn(100)) && !fallback.may_stream(Lsn(200)));
        tokio::time::sleep(FALLBACK_TIME).await;
        assert!(fallback.has_ended(Lsn(100)) && fallback.may_stream(Lsn(200)));
        assert!(!fallback.has_ended(Lsn(300)));
    }
}
