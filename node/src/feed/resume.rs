//! Whether a new feed continues what the nodes have seen, or the source has forked.

use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, Op, pb, planted};

use super::buffer::{Data, Feed, FeedError};

/// Where a node stands against a feed, unless the source has forked.
#[derive(Debug, PartialEq)]
pub enum ResumeCheck {
    Continues,
    BelowFloor,
    /// The replay has not reached its frontier yet.
    Unproved,
}

fn forked(evidence: String) -> FeedError {
    FeedError::Forked(Reason::HistoryForked.because(format!(
        "the source was restored from an earlier copy of its disk, or lost some of its log: {evidence}"
    )))
}

impl Feed {
    pub fn fork(&self) -> Option<pb::Cause> {
        self.fork.get().cloned()
    }

    /// Fails on a fork. The nodes that saw the most may be down, while their consumers are not.
    pub async fn compare_checkpoint(&self, checkpoint: &pb::Checkpoint) -> Result<(), FeedError> {
        let seen = checkpoint.last_commit.unwrap_or_default();
        self.await_resume(Lsn(checkpoint.through), seen).await?;
        // What was acknowledged is on every node, and on the disk that has the slot.
        let through = Lsn(checkpoint.through).max(self.first_floor);
        for (run, through) in checkpoint.earlier_runs.iter().chain([(&checkpoint.run, &through.0)])
        {
            self.note_proved(*run, Lsn(*through));
        }
        self.state().floor_run = checkpoint.run;
        Ok(())
    }

    /// Whether it has every change above `position`.
    pub fn reaches_back_to(&self, position: Lsn) -> bool {
        position >= self.state().floor
    }

    /// Whether the feed can go on from where a node is. A fork ends the history.
    pub async fn await_resume(&self, frontier: Lsn, seen: pb::Commit) -> Result<bool, FeedError> {
        self.await_replay(frontier, seen).await.map_err(|error| match error {
            FeedError::Forked(cause) => FeedError::Forked(self.fork.get_or_init(|| cause).clone()),
            other => other,
        })
    }

    /// Waits until the replay can tell whether it continues what somebody has seen.
    pub(super) async fn await_replay(
        &self,
        frontier: Lsn,
        seen: pb::Commit,
    ) -> Result<bool, FeedError> {
        let mut changes = self.changes();
        loop {
            match self.check_resume(frontier, seen)? {
                ResumeCheck::Continues => return Ok(true),
                ResumeCheck::BelowFloor => return Ok(false),
                ResumeCheck::Unproved if self.state().is_closed => return Err(FeedError::Ended),
                ResumeCheck::Unproved => _ = changes.changed().await,
            }
        }
    }

    /// Compares a node that is complete through `frontier`, and last saw `seen`, with the replay.
    ///
    /// A restored source writes other commits at the same LSNs. So up to the node's position, the
    /// replay's newest commit must be the very one that the node saw last.
    pub fn check_resume(&self, frontier: Lsn, seen: pb::Commit) -> Result<ResumeCheck, FeedError> {
        if frontier == Lsn(0) {
            return Ok(ResumeCheck::BelowFloor);
        }
        let reach = frontier.max(Lsn(seen.lsn));
        let (floor, overlapping) = {
            let state = self.state();
            if reach > self.source_end.max(state.head) && !planted!(PastSwitchPoint) {
                return Err(forked(format!(
                    "its log ends at {}, and it has been read to {reach}",
                    self.source_end
                )));
            } else if frontier < state.floor {
                return Ok(ResumeCheck::BelowFloor);
            } else if state.trimmed_commit.is_known() && state.trimmed_commit.lsn > seen.lsn
                || seen.is_known()
                    && (self.first_floor.0 + 1..=state.floor.0).contains(&seen.lsn)
                    && seen != state.trimmed_commit
            {
                // The feed was trimmed without this node's word, and may have other commits than it saw.
                return Ok(ResumeCheck::BelowFloor);
            } else if reach > state.head {
                return Ok(ResumeCheck::Unproved);
            }
            let from = state.chunks.partition_point(|chunk| chunk.through.0 < seen.lsn);
            let until = state.chunks.partition_point(|chunk| chunk.through < reach);
            let with_commits = state.chunks.range(from..).take(until + 1 - from);
            (state.floor, with_commits.cloned().collect::<Vec<_>>())
        };
        let mut newest = None;
        for chunk in overlapping.iter().filter(|chunk| !matches!(chunk.data, Data::Part(..))) {
            let batch = chunk.load()?;
            let commits = batch
                .frames()
                .filter(|frame| frame.op() == Op::Commit && frame.position().lsn <= reach);
            newest = commits.last().map(|frame| frame.header()).or(newest);
        }
        let newest = newest.map(|last| pb::Commit {
            lsn: last.position.lsn.0,
            xid: last.xid,
            time_micros: last.time_micros,
        });
        let must_recur = seen.is_known() && Lsn(seen.lsn) > floor;
        match newest {
            _ if planted!(PastSwitchPoint) => Ok(ResumeCheck::Continues),
            Some(commit) if commit.lsn > seen.lsn => Err(forked(format!(
                "it has a commit at {} that was never streamed",
                Lsn(commit.lsn)
            ))),
            newest if must_recur && newest != Some(seen) => {
                Err(forked(format!("it lacks the commit that was streamed at {}", Lsn(seen.lsn))))
            }
            _ => Ok(ResumeCheck::Continues),
        }
    }
}
