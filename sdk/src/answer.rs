//! What a read asks for, and what it gets.

use std::time::Duration;

use watchd_proto::{Epoch, Version};

use crate::Error;
use crate::cluster::clock::Moment;

/// How fresh a read must be. What cannot be proved in time is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fresh {
    /// Whatever version is held. It is consistent, and may be old.
    Any,
    /// This version or a later one, as for reading your own writes.
    AtLeast(Version),
    /// Every commit that was visible this long before the read began. While such reads come, the
    /// proof is renewed in the background at half this age, and at most ten times a second.
    Within(Duration),
    /// Every commit that was visible when the read began.
    Linearizable,
}

impl Fresh {
    /// A read that began at `began` needs a barrier that was asked for after this, if it needs one.
    pub(crate) fn since(self, began: Moment) -> Option<Moment> {
        match self {
            Fresh::Any | Fresh::AtLeast(_) => None,
            Fresh::Within(age) => Some(began.minus(age)),
            Fresh::Linearizable => Some(began),
        }
    }
}

/// A value, and the version of the source that it reflects.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer<T> {
    /// What was read.
    pub value: T,
    /// The source held exactly this at that version.
    pub version: Version,
    /// The fencing token, if a member of a group answered as the key's owner. For one key it rises
    /// with every change of owner, so another system can refuse the writes of an earlier one.
    pub epoch: Option<Epoch>,
}

impl<T> Answer<T> {
    pub(crate) fn new(value: T, version: Version) -> Self {
        Self { value, version, epoch: None }
    }

    pub(crate) fn map<U>(self, change: impl FnOnce(T) -> U) -> Answer<U> {
        Answer { value: change(self.value), version: self.version, epoch: self.epoch }
    }
}

impl<T, E> Answer<Result<T, E>> {
    /// Lifts out the error of a read's own closure.
    pub fn transpose(self) -> Result<Answer<T>, E> {
        Ok(Answer { value: self.value?, version: self.version, epoch: self.epoch })
    }
}

/// The result of a read that prefers an old answer to none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Degraded<T> {
    /// As fresh as was asked.
    Proved(Answer<T>),
    /// Neither its freshness nor the key's ownership is known.
    #[non_exhaustive]
    Unproved {
        /// The last consistent answer. It has no epoch.
        last: Answer<T>,
        /// It reflects every commit that was visible this long ago.
        /// `None` if no barrier has ever vouched for it.
        age: Option<Duration>,
        /// What the read would have failed with.
        why: Error,
    },
}
