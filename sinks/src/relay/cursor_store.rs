//! Where a relay keeps its cursor. No transaction covers both cursor and messages, so the cursor
//! commits after them.

use serde::{Deserialize, Serialize};
use watchd_proto::{Key, crash_point};
use watchd_sdk::Cursor;
use watchd_sdk::sink::{Claim, Ledger, SinkError};

use super::nats::Bucket;
use super::renames::Renames;
use crate::database::LedgerStore;
use crate::{parse_stored, stop};

/// The relay's own state, which commits with its cursor.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The rows that were in the table at the cursor have yet to be sent.
    pub backlog: bool,
    /// The key of the last of those rows that has been sent.
    pub sent: Option<Key>,
    /// A digest of the URL that the messages went to.
    pub destination: String,
    /// A digest of the user in that URL, and of the messages' columns. The first release stored none.
    pub sender: Option<String>,
    /// As of the cursor.
    #[serde(default, skip_serializing_if = "Renames::is_empty")]
    pub renames: Renames,
}

pub enum CursorStore {
    Database(LedgerStore),
    Bucket(Bucket),
    /// For a replay, which stores no cursor.
    Memory(Ledger),
}

fn parsed((ledger, state): (Ledger, Option<String>)) -> Result<(Ledger, State), SinkError> {
    Ok((ledger, parse_stored(state, "the state beside the relay's cursor is damaged")?))
}

impl CursorStore {
    pub async fn read(&mut self) -> Result<(Ledger, State), SinkError> {
        parsed(match self {
            Self::Database(store) => store.read().await?,
            Self::Bucket(bucket) => bucket.read().await?,
            Self::Memory(ledger) => (ledger.clone(), None),
        })
    }

    pub async fn claim(&mut self, claim: &Claim) -> Result<(Ledger, State), SinkError> {
        match self {
            Self::Database(store) => {
                let claimed = async {
                    store.begin_claim(claim).await?;
                    store.finish_claim(claim).await
                };
                let claimed = claimed.await;
                parsed(store.close_on_error(claimed)?)
            }
            Self::Bucket(bucket) => {
                let (mut ledger, state) = bucket.read().await?;
                ledger.claim(claim)?;
                bucket
                    .write(claim.epoch(), ledger.entries()[0].cursor.as_ref(), state.clone())
                    .await?;
                parsed((ledger, state))
            }
            Self::Memory(ledger) => {
                ledger.claim(claim).map(|()| (ledger.clone(), State::default()))
            }
        }
    }

    pub async fn replicate(&mut self, replicas: u64) {
        if let Self::Bucket(bucket) = self {
            bucket.replicate(replicas).await;
        }
    }

    pub async fn commit(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
        state: &State,
    ) -> Result<(), SinkError> {
        let state = serde_json::to_string(state).map_err(stop)?;
        match self {
            Self::Database(store) => {
                let outcome = store.commit(claim, cursor, Some(&state)).await;
                store.close_on_error(outcome)
            }
            Self::Bucket(bucket) => {
                crash_point!(Before, Commit);
                bucket.write(claim.epoch(), Some(cursor), Some(state)).await?;
                crash_point!(After, Commit);
                Ok(())
            }
            Self::Memory(ledger) => ledger.advance(claim, cursor),
        }
    }
}
