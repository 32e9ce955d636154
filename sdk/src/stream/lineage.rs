//! Making sure that all which a consumer has seen is of one source, across that source's restarts.
//!
//! Only a start of the source can lose commits. So while every node names the same run there is
//! nothing to do. At the first sign of two runs, the reader says whether the earlier one's commits
//! are still there.

use std::time::Duration;

use parking_lot::Mutex;
use watchd_net::cluster::{Link, within};
use watchd_proto::{History, Lsn, Version, pb};

use crate::Client;
use crate::error::AttemptError;

/// The reader may have a backlog to replay first.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// What all the watches and barriers of one client have heard from the nodes.
#[derive(Default)]
pub struct Runs(Mutex<Heard>);

#[derive(Default)]
struct Heard {
    /// The source's run at the last barrier. Zero: unknown.
    of_barrier: u64,
    /// The furthest that any watch has seen, and in which run.
    furthest: Option<(Version, u64)>,
}

impl Runs {
    /// Returns the version that a read must wait for. After a restore a barrier can lie below what a
    /// watch has seen, and must not make that look fresh.
    pub fn note_barrier(&self, version: Version, run: u64) -> Version {
        let heard = &mut *self.0.lock();
        heard.of_barrier = run;
        match heard.furthest {
            Some((seen, other)) if run != 0 && other != run && seen >= version => {
                Version { lsn: Lsn(seen.lsn.0 + 1), ..version }
            }
            _ => version,
        }
    }

    /// Returns the run of the last barrier.
    fn note(&self, history: History, sighting: &pb::Sighting) -> u64 {
        let heard = &mut *self.0.lock();
        let version = Version { history, lsn: Lsn(sighting.through) };
        if !heard.furthest.is_some_and(|(seen, _)| seen >= version || seen.history > history) {
            heard.furthest = Some((version, sighting.run));
        }
        heard.of_barrier
    }
}

/// The sighting that covers one consumer's copy.
#[derive(Default)]
pub struct Lineage {
    pub seen: Option<pb::Sighting>,
    /// Why the copy is void, once it has turned out to be.
    pub loss: Option<pb::Cause>,
    /// The last barrier's run that has been taken into account.
    barrier_run: u64,
}

impl Lineage {
    pub fn new(seen: Option<pb::Sighting>) -> Self {
        Self { seen, ..Self::default() }
    }

    /// The source's run that is known to have all of the copy. Zero: unknown.
    pub fn run(&self) -> u64 {
        self.seen.unwrap_or_default().run
    }

    /// Call it before using anything that came with `sighting`, which a node has sent in `history`.
    pub async fn admit(
        &mut self,
        client: &Client,
        history: History,
        sighting: Option<pb::Sighting>,
    ) -> Result<(), AttemptError> {
        let Some(new) = sighting else { return Ok(()) };
        let link = client.link();
        let barrier_run = client.barriers().runs.note(history, &new);
        let has_newer_barrier = ![0, new.run, self.barrier_run].contains(&barrier_run);
        if self.seen.is_some_and(|seen| seen.run != new.run) || has_newer_barrier {
            self.check(link, history).await?;
            let answer = ask(link, history, new).await?;
            if answer.loss.is_some() {
                return Err(AttemptError::Wait(
                    "a node has commits that the source has lost".into(),
                ));
            }
            if answer.run != new.run {
                return Ok(());
            }
            self.barrier_run = barrier_run;
        }
        if self.seen.is_none_or(|seen| seen.run != new.run || seen.through <= new.through) {
            self.seen = Some(new);
        }
        Ok(())
    }

    /// Fails, and sets `loss`, unless the source has all that the consumer has seen.
    pub async fn check(&mut self, link: &Link, history: History) -> Result<(), AttemptError> {
        let Some(seen) = self.seen else { return Ok(()) };
        self.loss = ask(link, history, seen).await?.loss;
        match &self.loss {
            Some(loss) => Err(AttemptError::Wait(loss.detail.clone())),
            None => Ok(()),
        }
    }
}

/// `history` is the sighting's own. In a later one, its lost commits would look like a second fork.
async fn ask(
    link: &Link,
    history: History,
    sighting: pb::Sighting,
) -> Result<pb::CheckSightingResponse, AttemptError> {
    // The reader may have moved since the attempt began.
    let topology = link.topology();
    let reader =
        topology.reader.as_ref().ok_or_else(|| AttemptError::Wait("no node is running".into()))?;
    let request = pb::CheckSightingRequest { history: history.0, sighting: Some(sighting) };
    let call = async { link.data(&topology, &reader.node)?.check_sighting(request).await };
    let mut topologies = link.topologies();
    tokio::select! {
        answer = within(CHECK_TIMEOUT, call) => {
            answer.map(tonic::Response::into_inner).map_err(|status| AttemptError::Wait(status.message().into()))
        }
        _ = topologies.wait_for(|newer| newer.reader != topology.reader) => {
            Err(AttemptError::Wait("the reader is moving to another node".into()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_is_in_an_ended_history_does_not_hide_what_was_seen_in_the_present_one() {
        let runs = Runs::default();
        runs.note(History(2), &pb::Sighting { run: 20, through: 50, last_commit: None });
        runs.note(History(1), &pb::Sighting { run: 10, through: 98, last_commit: None });
        let at = |lsn| Version { history: History(2), lsn: Lsn(lsn) };
        assert_eq!(runs.note_barrier(at(40), 30), at(51));
    }
}
