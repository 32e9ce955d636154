//! Histories that a failover has ended, and whose beginnings the present one shares.

use crate::{History, Lsn, Position, Topology, Version, pb};

impl pb::Branch {
    /// Inclusive: all that the next history shares.
    pub fn end(&self) -> Position {
        Position::end_of(Lsn(self.lsn))
    }

    /// What remains of `sighting` once the lost commits have been undone.
    pub fn clip(&self, sighting: pb::Sighting) -> pb::Sighting {
        let last_commit = sighting.last_commit.map(|commit| self.clip_commit(commit));
        let clipped =
            pb::Sighting { through: sighting.through.min(self.lsn), last_commit, ..sighting };
        // Another run may have had other commits below the switch point, which only its sighting shows.
        if sighting.run == self.run { clipped } else { sighting }
    }

    pub fn clip_commit(&self, last: pb::Commit) -> pb::Commit {
        if last.lsn > self.lsn { pb::Commit::unknown(Lsn(self.lsn)) } else { last }
    }
}

impl Topology {
    /// Where a failover has ended `history`, and the history that goes on from there.
    pub fn branch_of(&self, history: History) -> Option<(&pb::Branch, History)> {
        let branches = &self.source.as_ref()?.branches;
        let index = branches.iter().position(|branch| branch.history == history.0)?;
        let next = branches.get(index + 1).map_or(self.history(), |next| History(next.history));
        Some((&branches[index], next))
    }

    /// The same state of the source under its name in the present history, if it has one there.
    pub fn carry(&self, version: Version) -> Version {
        match self.branch_of(version.history) {
            Some((branch, _)) if version.lsn.0 <= branch.lsn => {
                Version { history: self.history(), ..version }
            }
            _ => version,
        }
    }
}
