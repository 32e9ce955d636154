//! The WAL budget while the stream cannot get further, and so acknowledges nothing.
//!
//! The slot is dropped, not advanced. That always ends the history, whereas an advance could
//! discard the evidence of a fork.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use watchd_proto::Lsn;

use super::Reader;
use crate::source::slot;
use crate::source::wire::SourceError;

/// So that a backlog is not given up for one lost connection.
const STALL_MIN: Duration = Duration::from_secs(10);
const LOOK_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the slot stood when a failure first found it over budget, and when that was. It is the
/// node's, since a role that fails everywhere is passed on every few seconds.
#[derive(Default)]
pub struct Stall(Mutex<Option<(Lsn, Instant)>>);

impl Stall {
    fn length_at(&self, confirmed: Lsn) -> Duration {
        let mut stall = self.0.lock();
        stall.take_if(|(at, _)| *at != confirmed);
        stall.get_or_insert((confirmed, Instant::now())).1.elapsed()
    }
}

impl Reader {
    /// For after a failure.
    pub(super) async fn keep_budget(&self, stall: &Stall) {
        if let Ok(Err(error)) =
            tokio::time::timeout(LOOK_TIMEOUT, self.drop_if_stalled(stall)).await
        {
            tracing::debug!("the WAL budget cannot be kept: {error}");
        }
    }

    async fn drop_if_stalled(&self, stall: &Stall) -> Result<(), SourceError> {
        let sql = self.source.connection.sql().await?;
        let Some(name) = self.our_slot(&sql).await? else { return Ok(()) };
        let retention @ (_, bytes) = slot::retention(&sql, &name).await?;
        self.note_retention(retention);
        let free = slot::find(&sql, &name).await?.filter(|slot| slot.holder.is_none());
        let Some(slot) = free else { return Ok(()) };
        if bytes > self.source.wal_budget_bytes && stall.length_at(slot.confirmed) >= STALL_MIN {
            self.require_lease("drop the slot")?;
            tracing::error!(
                "the WAL budget is spent and the reader cannot go on: dropping replication slot {name}, \
                 which holds {bytes} bytes. The history is lost"
            );
            slot::remove(&sql, &name).await?;
        }
        Ok(())
    }
}
