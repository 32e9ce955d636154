//! The identity of a commit, by which a restored source is recognised.

use crate::Lsn;
use crate::pb::Commit;

impl Commit {
    /// Stands in where the last commit is not known: there is none after `lsn`.
    pub fn unknown(lsn: Lsn) -> Self {
        Self { lsn: lsn.0, ..Self::default() }
    }

    /// A source gives each commit a time, and an id if it has those.
    pub fn is_known(self) -> bool {
        self != Self::unknown(Lsn(self.lsn))
    }
}
