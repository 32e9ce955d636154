//! The words for why a copy cannot be continued.

use std::fmt;

use crate::pb::{Cause, Reason};

impl Reason {
    /// As the command line prints it.
    pub fn word(self) -> &'static str {
        match self {
            Reason::Unspecified => "unknown",
            Reason::Initial => "initial",
            Reason::SelectionWidened => "selection_widened",
            Reason::BehindRetention => "behind_retention",
            Reason::SlotLost => "slot_lost",
            Reason::SlotAdvanced => "slot_advanced",
            Reason::HistoryForked => "history_forked",
            Reason::SourceReplaced => "source_replaced",
            Reason::OtherCluster => "other_cluster",
            Reason::SchemaChanged => "schema_changed",
            Reason::RowUnavailable => "row_unavailable",
            Reason::Reseeded => "reseeded",
            Reason::Repaired => "repaired",
        }
    }

    /// Of every reason that a resync can have.
    pub fn words() -> impl Iterator<Item = &'static str> {
        (1..).map_while(|number| Self::try_from(number).ok()).map(Self::word)
    }

    pub fn because(self, detail: impl Into<String>) -> Cause {
        Cause { reason: self.into(), detail: detail.into(), lost_after: None }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason().word(), self.detail)
    }
}
