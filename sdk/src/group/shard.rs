//! One range that this member has: its copy, and the epoch under which it is served.

use std::sync::atomic::{AtomicU64, Ordering};

use watchd_proto::{Epoch, pb};

use crate::projection::Projection;

/// A shard lasts for as long as its range stays with this member. Then the copy is dropped with
/// its watch, so whatever was still on its way there reaches nothing.
pub struct Shard<V> {
    pub copy: Projection<V>,
    /// `HandoffState::serving`, where reads can load it with no lock. Zero stands for `None`.
    serving: AtomicU64,
}

impl<V: Send + Sync + 'static> Shard<V> {
    pub fn new(copy: Projection<V>) -> Self {
        Self { copy, serving: AtomicU64::new(0) }
    }

    pub fn serving(&self) -> Option<Epoch> {
        let epoch = self.serving.load(Ordering::SeqCst);
        (epoch != 0).then_some(Epoch(epoch))
    }

    /// Returns whether that is a change.
    pub fn set_serving(&self, serving: Option<Epoch>) -> bool {
        let epoch = serving.unwrap_or_default().0;
        self.serving.swap(epoch, Ordering::SeqCst) != epoch
    }

    pub fn report(&self) -> pb::CopyReport {
        let meter = &self.copy.meter;
        let serving = self.serving().is_some();
        pb::CopyReport {
            version: self.copy.version().map(Into::into),
            bytes: meter.bytes(),
            load: serving.then(|| meter.load()).flatten(),
            middle: meter.middle().unwrap_or_default().0,
            problem: self.copy.problem().unwrap_or_default(),
            serving,
            shared_bytes: meter.shared_bytes(),
            ..Default::default()
        }
    }
}
