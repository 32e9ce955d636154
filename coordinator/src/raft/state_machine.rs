//! Applies the log to the state, which lives in memory. A restart rebuilds it from the stored
//! snapshot and the committed entries after it.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use tokio::sync::{Mutex, watch};

use super::disk::{Disk, Record};
use super::membership;
use super::types::{
    Entry, LogId, Proposal, Snapshot, SnapshotMeta, StoredMembership, StoredSnapshot, Types,
};
use crate::state::{Outcome, State};

pub(super) type Raft = openraft::Raft<Types, StateMachine>;

pub(super) struct StateMachine {
    applied: StoredSnapshot,
    published: watch::Sender<Arc<State>>,
    snapshots: Arc<SnapshotStore>,
}

impl StateMachine {
    pub async fn load(disk: Disk) -> io::Result<Self> {
        let stored: Option<StoredSnapshot> = disk.get(Record::Snapshot).await?;
        let applied = stored.clone().unwrap_or_default();
        Ok(Self {
            published: watch::Sender::new(applied.state.clone()),
            applied,
            snapshots: Arc::new(SnapshotStore { disk, latest: Mutex::new(stored) }),
        })
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<State>> {
        self.published.subscribe()
    }

    fn apply_entry(&mut self, entry: Entry) -> Option<Outcome> {
        self.applied.meta.last_log_id = Some(entry.log_id);
        match entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(Proposal(command)) => {
                let term = entry.log_id.committed_leader_id().term;
                Some(Arc::make_mut(&mut self.applied.state).apply(command, term))
            }
            EntryPayload::Membership(members) => {
                let addresses = membership::addresses(&members).into_iter().collect();
                Arc::make_mut(&mut self.applied.state).set_coordinators(addresses);
                self.applied.meta.last_membership =
                    StoredMembership::new(Some(entry.log_id), members);
                None
            }
        }
    }

    fn publish(&self) {
        self.published.send_replace(self.applied.state.clone());
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Arc<State>;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied.meta.last_log_id, self.applied.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut answers = Vec::new();
        while let Some((entry, responder)) = entries.try_next().await? {
            // A panic must stop Raft, or this member would go on leading with a frozen state.
            let outcome = catch_unwind(AssertUnwindSafe(|| self.apply_entry(entry)))
                .map_err(|_| io::Error::other("applying a command panicked"))?;
            answers.extend(responder.map(|responder| (responder, outcome)));
        }
        self.publish();
        for (responder, outcome) in answers {
            responder.send(outcome);
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        SnapshotBuilder { image: self.applied.clone(), snapshots: self.snapshots.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, state: Arc<State>) -> io::Result<()> {
        let image = StoredSnapshot { meta: meta.clone(), state };
        self.snapshots.save(&image).await?;
        self.applied = image;
        self.publish();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshots.latest.lock().await.clone().map(Snapshot::from))
    }
}

pub(super) struct SnapshotBuilder {
    image: StoredSnapshot,
    snapshots: Arc<SnapshotStore>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Arc<State>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.snapshots.save(&self.image).await?;
        Ok(self.image.clone().into())
    }
}

struct SnapshotStore {
    disk: Disk,
    latest: Mutex<Option<StoredSnapshot>>,
}

impl SnapshotStore {
    async fn save(&self, image: &StoredSnapshot) -> io::Result<()> {
        let mut latest = self.latest.lock().await;
        // A build runs in a task of its own, and may finish after a newer snapshot was installed.
        if latest.as_ref().is_none_or(|latest| latest.meta.last_log_id <= image.meta.last_log_id) {
            self.disk.put(Record::Snapshot, image.clone()).await?;
            self.disk.sync().await?;
            *latest = Some(image.clone());
        }
        Ok(())
    }
}
