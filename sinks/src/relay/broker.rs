//! What a relay needs of the place that its messages go to.

use async_trait::async_trait;
use watchd_sdk::Cursor;
use watchd_sdk::sink::{Claim, Ledger, SinkError};

use super::message::{Message, Sent};

#[async_trait]
pub trait Broker: Send + Sync {
    /// `name` is the relay's. A replay stores no cursor.
    async fn connect(&self, name: &str, is_replay: bool) -> Result<Box<dyn Publisher>, SinkError>;

    /// About how many messages to send between two commits.
    fn batch_size(&self) -> usize;

    fn needs_subject(&self) -> bool {
        true
    }

    /// Whether its publishers have a [`CursorStore`].
    fn keeps_cursor(&self) -> bool {
        true
    }

    /// Whether messages appear only with the commit of its own [`CursorStore`].
    fn is_transactional(&self) -> bool {
        false
    }
}

#[async_trait]
pub trait Publisher: Send {
    /// Sends the first message, and any number of those after it.
    async fn send(&mut self, messages: &[Message<'_>]) -> Sent;

    /// Logs what it has noticed in the sends since the last call.
    fn report(&mut self) {}

    /// Whether its open transaction must commit now, before the broker gives up on it.
    fn is_overdue(&self) -> bool {
        false
    }

    fn cursor_store(&mut self) -> Option<&mut dyn CursorStore> {
        None
    }
}

/// Keeps a relay's ledger, and its state as JSON.
#[async_trait]
pub trait CursorStore: Send {
    async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError>;

    async fn claim(&mut self, claim: &Claim) -> Result<(Ledger, Option<String>), SinkError>;

    async fn commit(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
        state: String,
    ) -> Result<(), SinkError>;
}
