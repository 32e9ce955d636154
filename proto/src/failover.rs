//! What `doctor`, `status` and the dashboard say about standbys, in the same words.

use crate::pb::{AwaitedStandby, FailoverOutcome, FailoverOutlook};

impl FailoverOutcome {
    /// As JSON and metrics spell them.
    pub const WORDS: [&str; 4] =
        ["keeps_history", "keeps_history_if_caught_up", "unknown", "loses_history"];

    pub fn word(self) -> &'static str {
        let [keeps, keeps_if_caught_up, unknown, loses] = Self::WORDS;
        match self {
            Self::Keeps => keeps,
            Self::KeepsIfCaughtUp => keeps_if_caught_up,
            Self::Unknown | Self::Unspecified => unknown,
            Self::Loses => loses,
        }
    }
}

impl FailoverOutlook {
    /// If there is SQL, this ends with the words that lead to it.
    pub fn sentence(&self) -> String {
        let outcome = match self.outcome() {
            FailoverOutcome::Keeps => "a failover would keep the history",
            FailoverOutcome::KeepsIfCaughtUp => {
                "a switchover would keep the history, and a failover might undo the last commits"
            }
            FailoverOutcome::Unknown | FailoverOutcome::Unspecified => {
                "a failover might lose the history"
            }
            FailoverOutcome::Loses => "a failover would lose the history",
        };
        format!("{outcome}: {}", self.why)
    }
}

impl AwaitedStandby {
    pub fn stall(&self) -> String {
        let state =
            if self.lsn.is_some() { "whose standby lags" } else { "which no standby is using" };
        format!("synchronized_standby_slots has the stream wait for slot {}, {state}", self.slot)
    }

    pub fn advice(&self) -> String {
        format!(
            "Bring that standby back, or take {} out of the setting on the primary and reload it.",
            self.slot
        )
    }
}
