//! The timing of the group, and openraft's settings.

use std::time::Duration;

use openraft::{Config, SnapshotPolicy};

/// openraft's own heartbeats are off, since every renewal causes one: see [`super::heartbeats`].
/// It still derives its suggested deadlines from this, which must outlast a busy follower's fsync.
const HEARTBEAT_DEADLINE_MS: u64 = 400;
/// A follower waits for the maximum, which is its leader's lease, and then for a random time
/// between these. The follower with the longest log does not wait twice: see [`super::reconciler`].
const ELECTION_TIMEOUT_MIN_MS: u64 = 500;
const ELECTION_TIMEOUT_MAX_MS: u64 = 750;
pub(super) const REQUEST_DEADLINE: Duration = Duration::from_secs(2);
pub(super) const SNAPSHOT_DEADLINE: Duration = Duration::from_secs(30);
/// Also how many entries are kept behind a snapshot, for followers that lag a little.
pub(super) const ENTRIES_PER_SNAPSHOT: u64 = 1000;

pub(super) fn raft_config() -> Config {
    Config {
        cluster_name: "watchd".to_owned(),
        heartbeat_interval: HEARTBEAT_DEADLINE_MS,
        election_timeout_min: ELECTION_TIMEOUT_MIN_MS,
        election_timeout_max: ELECTION_TIMEOUT_MAX_MS,
        enable_heartbeat: false,
        enable_pre_vote: Some(true),
        // A term stands for one unbroken run of the leader's lease timers, which a restart ends.
        enable_leader_restore: Some(false),
        install_snapshot_timeout: SNAPSHOT_DEADLINE.as_millis() as u64,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_PER_SNAPSHOT),
        max_in_snapshot_log_to_keep: ENTRIES_PER_SNAPSHOT,
        backoff: Some("50ms 100ms ...500ms".to_owned()),
        ..Config::default()
    }
}
