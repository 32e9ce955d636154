//! Noticing a data directory that was put back from an older copy.
//!
//! Such a directory is intact, so only others can tell that it has forgotten something:
//!
//! - The leader knows how far each follower acknowledged its log: see [`Acknowledged`].
//! - Nodes remember a recent value of the counter, and the group's state must have had it: see [`has_had`].
//!
//! A member that is found out stops, and leaves a mark so that it cannot start again.
//! Where nobody is left who can tell, epochs still do not repeat: see [`skip_to_clock`].

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, io};

use parking_lot::Mutex;
use watchd_proto::faults::wall_clock;
use watchd_proto::{micros_of, pb};

use super::types::{MemberId, Vote};
use crate::state::{Command, State};

const MARK: &str = "damaged";
/// What an operator does about a directory that lacks writes which it acknowledged.
pub(super) const START_EMPTY: &str = "This coordinator may have forgotten votes and changes that it \
    acknowledged. Empty the directory and start it again: it rejoins its group, or if it was the only \
    coordinator it founds a new cluster, and every consumer gets a resync";

/// Who showed that this member has gone back.
#[derive(Clone, Copy)]
pub(super) enum Witness {
    Leader,
    Node,
}

/// Marks the data directory once it has turned out to be from an older copy.
pub(super) struct RollbackMarker {
    directory: PathBuf,
    refusal: OnceLock<String>,
}

impl RollbackMarker {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, refusal: OnceLock::new() }
    }

    pub fn mark(&self, witness: Witness) {
        self.refusal.get_or_init(|| write_mark(&self.directory, witness));
    }

    /// What has happened and what to do, once the directory is marked.
    pub fn refusal(&self) -> Option<&String> {
        self.refusal.get()
    }
}

fn write_mark(directory: &Path, witness: Witness) -> String {
    let evidence = match witness {
        Witness::Leader => format!("it lacks entries that the leader knows it had. {START_EMPTY}"),
        Witness::Node => {
            "a node has seen changes that the coordinators have forgotten. Stop every \
            coordinator, empty all their directories, and start them again: they found a new \
            cluster, and every consumer gets a resync"
                .to_owned()
        }
    };
    if let Err(error) = fs::write(directory.join(MARK), &evidence) {
        tracing::warn!("cannot mark {} as damaged: {error}", directory.display());
    }
    refusal(directory, &evidence)
}

pub(super) fn check_unmarked(directory: &Path) -> anyhow::Result<()> {
    match fs::read(directory.join(MARK)) {
        Ok(evidence) => anyhow::bail!(refusal(directory, &String::from_utf8_lossy(&evidence))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn refusal(directory: &Path, evidence: &str) -> String {
    format!(
        "the data directory {} is damaged, or from an older copy: {evidence}",
        directory.display()
    )
}

/// For each follower, the highest index at which it agreed with this member's log, and under which vote.
#[derive(Default)]
pub(super) struct Acknowledged(Mutex<HashMap<MemberId, (Vote, u64)>>);

impl Acknowledged {
    pub fn note(&self, follower: MemberId, vote: Vote, index: u64) {
        let mut all = self.0.lock();
        all.retain(|_, (earlier, _)| earlier.leader_id.term >= vote.leader_id.term);
        let (known_vote, highest) = all.entry(follower).or_insert((vote, index));
        if *known_vote == vote {
            *highest = index.max(*highest);
        }
    }

    /// Whether the follower must have the entry at `index`, for as long as it accepts `vote`.
    pub fn covers(&self, follower: MemberId, vote: Vote, index: u64) -> bool {
        self.0.lock().get(&follower).is_some_and(|known| known.0 == vote && index <= known.1)
    }
}

/// Whether the counter of `state` has had the value `seen`, as far as that is of its cluster.
pub(super) fn has_had(state: &State, seen: pb::CounterValue) -> bool {
    let is_skipped = |(from, to): &(u64, u64)| *from < seen.counter && seen.counter <= *to;
    seen.cluster == 0
        || seen.cluster != state.topology.cluster
        || (seen.counter <= state.counter.0 && !state.skipped.iter().any(is_skipped))
}

/// A leader's first command. It lifts the counter above whatever a forgotten part of the log drew,
/// since the counter rises far more slowly than the clock's microseconds.
pub(super) fn skip_to_clock() -> Command {
    // With no role this opens no session, and only moves the counter.
    let highest_seen = micros_of(wall_clock()) as u64;
    let request = pb::OpenSessionRequest { highest_seen, ..Default::default() };
    Command::OpenSession { request, lease_millis: 0 }
}
