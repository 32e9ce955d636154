//! Whether a new feed continues what the nodes have seen, or the source has forked.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use tonic::Status;
use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, Op, Topology, pb};

use super::{Chunk, Data, Feed, closed, replica_holders};

/// A live node that has not agreed with the feed after this long counts as one that is down.
const CONFIRMATION_GRACE: Duration = Duration::from_secs(3);

/// Where a node stands against this feed.
#[derive(Debug, PartialEq)]
pub(super) enum Standing {
    Continues,
    BelowFloor,
    /// The replay has not reached its frontier yet.
    Unproved,
    Forked(String),
}

impl Feed {
    /// Fails on a fork. The nodes that saw the most may be down, while their consumers are not.
    pub async fn compare_checkpoint(&self, checkpoint: pb::Checkpoint) -> Result<(), Status> {
        let seen = checkpoint.last_commit.unwrap_or_default();
        self.continues(Lsn(checkpoint.through), seen).await.map(drop)
    }

    /// Whether the feed can go on from where the node is. Waits until the replay can tell.
    pub(super) async fn continues(&self, frontier: Lsn, seen: pb::Commit) -> Result<bool, Status> {
        let mut changed = self.changed.subscribe();
        while frontier != Lsn(0) {
            match self.standing(frontier, seen)? {
                Standing::Continues => return Ok(true),
                Standing::BelowFloor => break,
                Standing::Forked(evidence) => {
                    self.declare_fork(&evidence);
                    return Err(Status::unavailable("the source has forked"));
                }
                Standing::Unproved if self.state.lock().closed => return Err(closed()),
                Standing::Unproved => _ = changed.changed().await,
            }
        }
        Ok(false)
    }

    /// Waits until every live node that has replicas has found this feed to continue them, or has
    /// had its time. The checkpoint speaks for those, so it must have been compared first.
    pub async fn confirmed_by_live_nodes(&self, mut topologies: watch::Receiver<Arc<Topology>>) {
        let mut holds = self.holds.subscribe();
        loop {
            let topology = topologies.borrow_and_update().clone();
            let mut awaited = replica_holders(&topology);
            awaited.retain(|node| topology.is_live(node) && !holds.borrow().contains_key(*node));
            let grace = |node: &&str| {
                let end = Instant::now() + CONFIRMATION_GRACE;
                *self.graces.lock().entry((*node).to_owned()).or_insert(end)
            };
            let Some(deadline) =
                awaited.iter().map(grace).max().filter(|end| *end > Instant::now())
            else {
                return;
            };
            tokio::select! {
                _ = holds.changed() => {}
                () = tokio::time::sleep_until(deadline) => {}
                _ = topologies.changed() => {}
            }
        }
    }

    pub fn fork(&self) -> Option<pb::Cause> {
        self.fork.borrow().clone()
    }

    /// Resolves when a node has shown that the source no longer continues this history.
    pub async fn forked(&self) -> pb::Cause {
        _ = self.fork.subscribe().wait_for(Option::is_some).await;
        self.fork().unwrap_or_default()
    }

    fn declare_fork(&self, evidence: &str) {
        let detail = format!(
            "the source was restored from an earlier copy of its disk, or lost WAL: {evidence}"
        );
        self.fork.send_replace(Some(Reason::HistoryForked.because(detail)));
    }

    /// Compares a node that is complete through `frontier`, and last saw `seen`, with the replay.
    ///
    /// A restored source writes other commits at the same LSNs. So up to the node's position, the
    /// replay's newest commit must be the very one that the node saw last.
    pub(super) fn standing(&self, frontier: Lsn, seen: pb::Commit) -> io::Result<Standing> {
        let reach = frontier.max(Lsn(seen.lsn));
        let (floor, overlapping) = {
            let state = self.state.lock();
            if reach
                > self
                    .source_lsn
                    .max(state.head)
                    .max(state.chunks.back().map_or(Lsn(0), Chunk::end))
            {
                return Ok(Standing::Forked(format!(
                    "its WAL ends at {}, and a node has read to {reach}",
                    self.source_lsn
                )));
            } else if frontier < state.floor {
                return Ok(Standing::BelowFloor);
            } else if reach > state.head {
                return Ok(Standing::Unproved);
            }
            let from = state.chunks.partition_point(|chunk| chunk.through.0 < seen.lsn);
            let until = state.chunks.partition_point(|chunk| chunk.through < reach);
            let with_commits = state.chunks.range(from..).take(until + 1 - from);
            (state.floor, with_commits.cloned().collect::<Vec<_>>())
        };
        let mut newest = None;
        for chunk in overlapping.iter().filter(|chunk| !matches!(chunk.data, Data::Unstamped(_))) {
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
        let must_recur = seen.xid != 0 && Lsn(seen.lsn) > floor;
        Ok(match newest {
            Some(commit) if commit.lsn > seen.lsn => Standing::Forked(format!(
                "it has a commit at {} that a node never saw",
                Lsn(commit.lsn)
            )),
            newest if must_recur && newest != Some(seen) => Standing::Forked(format!(
                "it lacks the commit that a node saw at {}",
                Lsn(seen.lsn)
            )),
            _ => Standing::Continues,
        })
    }
}
