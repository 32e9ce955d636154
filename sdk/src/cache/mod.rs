//! The kinds of cache. Each is a [`CacheWriter`] that a watch feeds, and the [`Contents`] that it
//! publishes at each progress. Freshness, ownership and handoff are the same for all of them.

pub mod derived;
pub mod fill;
pub mod look_aside;
pub mod rows;
pub mod tables;

use std::ops::Deref;
use std::sync::Arc;

use watchd_proto::{Key, Version};

use self::look_aside::Fill;
use crate::{Error, Signal};

/// Makes an empty writer.
pub type NewWriter<V> = Arc<dyn Fn() -> Box<dyn CacheWriter<V>> + Send + Sync>;

pub enum Flow {
    Continue,
    /// Start over with a new writer and a new watch. What was published stays until then.
    Rebuild,
}

/// The working state of one copy, which gives a `V` for each shard key.
pub trait CacheWriter<V>: Send {
    /// Takes every signal but progress.
    fn apply(&mut self, signal: &Signal) -> Flow;

    /// Does a little of the work that must precede [`Self::publish`]. False once there is none.
    fn prepare(&mut self) -> bool {
        false
    }

    /// The versions between the last progress and the coming one were not observed: DDL may have
    /// changed rows among them and changed them back, with no signal.
    fn pass_unobserved(&mut self) {}

    /// Its contents now, which are the source's state at `version`.
    fn publish(&mut self, version: Version) -> Arc<dyn Contents<V>>;

    /// What the copy takes of the member's capacity.
    fn bytes(&self) -> u64;

    /// The part of that in shared tables.
    fn shared_bytes(&self) -> u64 {
        0
    }

    /// Whether a rebuild might repair a key whose reads fail.
    fn rebuild_may_help(&self) -> bool {
        false
    }
}

pub trait Contents<V>: Send + Sync {
    /// `None` is a miss.
    fn lookup(&self, key: &Key) -> Result<Option<Found<V>>, Error>;

    /// Fills a miss. `None` if only later contents can.
    fn fill(self: Arc<Self>, _key: &Key) -> Result<Option<Fill<V>>, Error> {
        Ok(None)
    }
}

/// What a read is given. Rows are narrowed for each read, which should not cost an allocation.
pub enum Value<V> {
    Owned(V),
    Shared(Arc<V>),
}

impl<V> Deref for Value<V> {
    type Target = V;

    fn deref(&self) -> &V {
        match self {
            Self::Owned(value) => value,
            Self::Shared(value) => value,
        }
    }
}

impl<V: Clone> Value<V> {
    pub fn into_owned(self) -> V {
        match self {
            Self::Owned(value) => value,
            Self::Shared(value) => Arc::unwrap_or_clone(value),
        }
    }
}

pub struct Found<V> {
    pub value: Value<V>,
    /// It is right at this version, or at that of the contents if that is later.
    pub since: Option<Version>,
}

impl<V> Found<V> {
    /// The version at which it is right, if the contents are at `published`. A value can outlast a
    /// repair that leads into a new history, so `since` may be of another one.
    pub fn version(&self, published: Version) -> Version {
        let is_later = |since: &Version| *since > published || since.history > published.history;
        self.since.filter(is_later).unwrap_or(published)
    }
}
