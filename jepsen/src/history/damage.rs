//! Damaged files, and what the cluster was like after them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A member's start on a directory that was damaged while it was down.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DamagedStart {
    pub member: String,
    /// What was done to which file.
    pub damage: String,
    pub at: Duration,
    pub outcome: Outcome,
}

/// As its process and its directory show it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Refused,
    StartedEmpty,
    KeptStore,
}

/// What the coordinators had handed out before their files were damaged, and what became of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recovery {
    /// When they had a leader again.
    pub at: Duration,
    /// Otherwise they founded a new one, which owes nothing but higher epochs.
    pub is_same_cluster: bool,
    /// The keys at which `watchd range split` had succeeded.
    pub splits: Vec<i64>,
    /// Those of them at which a range still started.
    pub splits_kept: Vec<i64>,
    /// What a sink's target had stored when all of the sink's instances were stopped.
    pub epoch_before: u64,
    /// What it had stored once new instances had committed. `None` if they never did.
    pub epoch_after: Option<u64>,
}
