//! Whether the source still has what a consumer saw before the source last started.
//!
//! The nodes and the checkpoint prove a new feed, but a consumer may have seen more than they have:
//! the node that fed it may be down. So a consumer that meets another run of the source asks. What
//! it saw is still there if a node that saw as much has agreed with a later feed, or if the replay
//! has the very commit that it saw last.

use std::collections::BTreeMap;

use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, pb};

use super::buffer::{Feed, FeedError};

/// A consumer that has been away for more restarts than this gets a resync.
const EARLIER_RUNS_MAX: usize = 256;

impl Feed {
    /// Records that the feed continues what `run` wrote, through `through`.
    pub fn note_proved(&self, run: u64, through: Lsn) {
        let runs = &mut self.state().earlier_runs;
        if run != 0 && run != self.run {
            let proved = runs.entry(run).or_default();
            *proved = through.0.max(*proved);
        }
        while runs.len() > EARLIER_RUNS_MAX {
            runs.pop_first();
        }
    }

    pub fn earlier_runs(&self) -> BTreeMap<u64, u64> {
        self.state().earlier_runs.clone()
    }

    /// Whether the slot has moved, since `run` ended, over a part of the log that a restore may have
    /// replaced. That matters only to whoever has no last commit in the replay to compare.
    pub fn floor_may_hide_restore(&self, run: u64, seen: pb::Commit) -> bool {
        let state = self.state();
        let is_compared = seen.is_known() && Lsn(seen.lsn) > self.first_floor;
        if is_compared || run == self.run || run == state.floor_run {
            return false;
        }
        match state.earlier_runs.get(&run) {
            Some(proved) => state.floor_run != 0 && Lsn(*proved) < self.first_floor,
            // Too short for a checkpoint. Only its name, a time of day, says whether it came before.
            None => (1..state.floor_run).contains(&run),
        }
    }

    /// `Some` if the source may lack some of it. Fails with [`FeedError::Forked`] if it surely does.
    pub async fn check_sighting(
        &self,
        sighting: pb::Sighting,
    ) -> Result<Option<pb::Cause>, FeedError> {
        let pb::Sighting { run, through, last_commit } = sighting;
        let is_proved =
            || self.state().earlier_runs.get(&run).is_some_and(|proved| through <= *proved);
        let seen = last_commit.unwrap_or_default();
        if run == self.run
            || is_proved()
            || self.await_replay(Lsn(through), seen).await?
                && !self.floor_may_hide_restore(run, seen)
        {
            return Ok(None);
        }
        Ok(Some(Reason::HistoryForked.because(format!(
            "the source has restarted, and nothing shows that it kept its commits through {}",
            Lsn(through)
        ))))
    }
}
