//! Where a relay keeps its cursor. Unless the broker has transactions, the cursor commits after the
//! messages.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use watchd_proto::Key;
use watchd_sdk::sink::{Claim, Ledger, SinkError};
use watchd_sdk::{Cursor, Version};

use super::broker::{CursorStore, Publisher};
use super::renames::Renames;
use super::settings::{Origin, Settings};
use crate::database::LedgerStore;
use crate::{parse_stored, stop};

/// The relay's own state, which commits with its cursor.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The rows that were in the table at the cursor have yet to be sent.
    pub backlog: bool,
    /// The key of the last of those rows that has been sent.
    pub sent: Option<Key>,
    /// The version and ordinal of the last event that a transactional broker has. It may be past the cursor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_event: Option<(String, u64)>,
    /// A digest of the URL that the messages went to.
    pub destination: String,
    /// A digest of the user in that URL, and of the messages' columns. The first release stored none.
    pub sender: Option<String>,
    /// As of the cursor.
    #[serde(default, skip_serializing_if = "Renames::is_empty")]
    pub renames: Renames,
}

impl State {
    pub fn sent_event(&self) -> Option<(Version, u64)> {
        let (version, ordinal) = self.sent_event.as_ref()?;
        Some((version.parse().ok()?, *ordinal))
    }
}

pub struct Connections {
    pub publisher: Box<dyn Publisher>,
    /// `None`: the publisher's own.
    store: Option<Box<dyn CursorStore>>,
}

fn parsed((ledger, state): (Ledger, Option<String>)) -> Result<(Ledger, State), SinkError> {
    Ok((ledger, parse_stored(state, "the state beside the relay's cursor is damaged")?))
}

impl Connections {
    pub async fn open(settings: &Settings) -> Result<Self, SinkError> {
        let Settings { name, origin, destination, .. } = settings;
        let store: Option<Box<dyn CursorStore>> = match origin {
            Origin::Archive { .. } => Some(Box::new(Ledger::default())),
            Origin::Cluster { cursor: Some(url), .. } => {
                Some(Box::new(LedgerStore::new(url, name, "relay")))
            }
            Origin::Cluster { cursor: None, .. } => None,
        };
        Ok(Self { publisher: destination.broker.connect(name, settings.is_replay()).await?, store })
    }

    fn store(&mut self) -> Result<&mut dyn CursorStore, SinkError> {
        match &mut self.store {
            Some(store) => Ok(&mut **store),
            None => self.publisher.cursor_store().ok_or_else(|| stop("pass --cursor-store")),
        }
    }

    pub async fn read(&mut self) -> Result<(Ledger, State), SinkError> {
        parsed(self.store()?.read().await?)
    }

    pub async fn claim(&mut self, claim: &Claim) -> Result<(Ledger, State), SinkError> {
        parsed(self.store()?.claim(claim).await?)
    }

    pub async fn commit(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
        state: &State,
    ) -> Result<(), SinkError> {
        let state = serde_json::to_string(state).map_err(stop)?;
        self.store()?.commit(claim, cursor, state).await
    }
}

#[async_trait]
impl CursorStore for LedgerStore {
    async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        LedgerStore::read(self).await
    }

    async fn claim(&mut self, claim: &Claim) -> Result<(Ledger, Option<String>), SinkError> {
        let claimed = async {
            self.begin_claim(claim).await?;
            self.finish_claim(claim).await
        };
        let claimed = claimed.await;
        self.close_on_error(claimed)
    }

    async fn commit(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
        state: String,
    ) -> Result<(), SinkError> {
        let outcome = LedgerStore::commit(self, claim, cursor, Some(&state)).await;
        self.close_on_error(outcome)
    }
}

/// In memory, for a replay.
#[async_trait]
impl CursorStore for Ledger {
    async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        Ok((self.clone(), None))
    }

    async fn claim(&mut self, claim: &Claim) -> Result<(Ledger, Option<String>), SinkError> {
        Ledger::claim(self, claim)?;
        Ok((self.clone(), None))
    }

    async fn commit(&mut self, claim: &Claim, cursor: &Cursor, _: String) -> Result<(), SinkError> {
        self.advance(claim, cursor)
    }
}
