//! How much a node serves at once.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use crate::comparison::COMPARISONS_MAX;

const WATCHES_MAX: usize = 100_000;
/// Each pins the store's files for as long as its client takes.
const SNAPSHOTS_MAX: usize = 1024;
/// Those that wait for the node to reach a version.
const GETS_MAX: usize = 16_384;

pub struct ConcurrencyLimits {
    pub gets: Limit,
    pub watches: Limit,
    pub snapshots: Limit,
    pub comparisons: Limit,
}

impl Default for ConcurrencyLimits {
    fn default() -> Self {
        let limit = |what, most| Limit { free: Arc::new(Semaphore::new(most)), what, most };
        Self {
            gets: limit("gets", GETS_MAX),
            watches: limit("watches", WATCHES_MAX),
            snapshots: limit("snapshots", SNAPSHOTS_MAX),
            comparisons: limit("verifications", COMPARISONS_MAX),
        }
    }
}

pub struct Limit {
    free: Arc<Semaphore>,
    what: &'static str,
    most: usize,
}

impl Limit {
    pub fn take(&self) -> Result<OwnedSemaphorePermit, Status> {
        let Self { free, what, most } = self;
        let full =
            |_| Status::resource_exhausted(format!("it is serving its limit of {most} {what}"));
        free.clone().try_acquire_owned().map_err(full)
    }

    pub fn taken(&self) -> usize {
        self.most - self.free.available_permits()
    }
}
