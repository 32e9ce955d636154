//! Whether this member has been removed from its group.
//!
//! A leader stops sending to a member before it logs the removal, so the member's log cannot say.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use super::disk::{Disk, Record};
use super::state_machine::Raft;

pub(super) struct Removal {
    raft: Raft,
    disk: Disk,
    removed: AtomicBool,
}

impl Removal {
    pub async fn load(raft: Raft, disk: Disk) -> io::Result<Self> {
        let removed = disk.get(Record::Removed).await?.unwrap_or(false);
        raft.runtime_config().elect(!removed);
        Ok(Self { raft, disk, removed: removed.into() })
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(Ordering::Relaxed)
    }

    /// A removed member stands in no election.
    pub async fn set(&self, removed: bool) -> io::Result<()> {
        if self.is_removed() != removed {
            self.disk.put(Record::Removed, removed).await?;
            self.raft.runtime_config().elect(!removed);
            self.removed.store(removed, Ordering::Relaxed);
        }
        Ok(())
    }
}
