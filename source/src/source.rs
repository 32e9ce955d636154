//! A database that a cluster reads.

use std::sync::Arc;

use async_trait::async_trait;
use watchd_proto::{Key, Lsn, TableName, pb};

use crate::catalog::{DecodeFingerprint, TableDescription};
use crate::claim::Claim;
use crate::error::Result;
use crate::snapshot::{Notice, Snapshot};
use crate::spill::Spill;
use crate::stream::Attached;

#[async_trait]
pub trait Source: Send + Sync {
    /// Ends an earlier reader's connection, and finds out whether the log continues what the cluster has read.
    async fn connect(&self, claim: Claim) -> Result<(Continuity, Box<dyn Connection>)>;

    /// Gives up the slot for good, at an operator's word.
    async fn detach(&self, claim: Claim) -> Result<()>;

    /// What the slot keeps, for a reader that cannot stream. `None` if this is not the known source.
    async fn backlog(&self, claim: Claim) -> Result<Option<Backlog>>;

    /// Drops the slot unless a reader has it, and so ends the history.
    async fn discard_backlog(&self, claim: Claim) -> Result<()>;

    /// It has every commit from before the call. Fails unless the database is `expected`.
    async fn snapshot(
        &self,
        expected: &pb::SourceIdentity,
        waiting: Notice<'_>,
    ) -> Result<Box<dyn Snapshot>>;

    /// For each table, the keys that cut it into ranges of about equal size. Any cuts are correct.
    /// Without `spreads_small`, a small table gets none.
    async fn cuts(
        &self,
        tables: &[(TableName, Arc<dyn TableDescription>)],
        spreads_small: bool,
    ) -> Result<Vec<Vec<Key>>>;

    /// What an operator should hear of when a node starts.
    async fn warnings(&self) -> Vec<String>;

    fn fingerprint_decoder(&self) -> DecodeFingerprint;

    /// How much log the slot may keep for nodes that lag.
    fn budget_bytes(&self) -> u64;

    /// How far `position` is behind `end`, in the source's own unit.
    fn lag(&self, position: Lsn, end: Lsn) -> u64;
}

#[derive(Clone, Debug, Default)]
pub struct Continuity {
    pub identity: pb::SourceIdentity,
    /// The name of the database.
    pub database: String,
    /// The name of the slot.
    pub slot: String,
    /// Why the slot does not continue the known source's history. `None` also if no source is known.
    /// A restore that leaves the identity as it was shows only later, in the replay.
    pub loss: Option<pb::Cause>,
    /// With a loss, if that is because a standby has taken the known source's place.
    pub promotion: Option<Promotion>,
    /// The cluster has gone on from this server to another, so it lacks what was committed since.
    pub is_old_primary: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Promotion {
    /// Inclusive: its log is the known source's through here.
    pub switch_point: Lsn,
    /// It has a copy of the slot, at or below that point.
    pub has_slot: bool,
    /// It was still following the known source during every run up to this one. Zero: unknown.
    /// Otherwise that source may have been restored under it, and the two logs part earlier.
    pub followed_run: u64,
}

#[async_trait]
pub trait Connection: Send {
    /// Makes the slot anew, at the end of the log.
    async fn reset_slot(&mut self) -> Result<()>;
    /// `spill` is for transactions that are too large for memory.
    async fn attach(self: Box<Self>, spill: Arc<Spill>) -> Result<Attached>;
}

#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    /// Where the log ends.
    pub end: Lsn,
    pub retained_bytes: u64,
    /// The slot's position, if no reader has the slot and it keeps more than the budget.
    pub over_budget_at: Option<Lsn>,
}
