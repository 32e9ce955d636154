//! What a read asks for, and what it gets.

use std::time::Duration;

use watchd_proto::{Epoch, LogPosition, Moment, Version};

use crate::Error;

/// How fresh a read must be. What cannot be proved in time is an error.
///
/// ```no_run
/// # use std::time::Duration;
/// # use watchd_sdk::{Error, Fresh, Rows, View};
/// # #[derive(serde::Deserialize)] struct Plan { name: String, seats: u32 }
/// # async fn example(plans: View<Rows<Plan>>) -> Result<(), Error> {
/// let for_a_page = plans.read(Fresh::Within(Duration::from_secs(5))).await?;
/// let for_an_invoice = plans.read(Fresh::Linearizable).await?;
/// let no_older = plans.read(Fresh::AtLeast(for_an_invoice.version)).await?;
/// # Ok(()) }
/// ```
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
    /// Your own commit, after which you took this position. It costs the source nothing if the copy gets
    /// there within a few milliseconds. Otherwise, or after the source has restarted, it is linearizable.
    Written(LogPosition),
}

/// How long a read waits for a [`Fresh::Written`] position, before it takes a barrier.
pub(crate) const POSITION_WAIT: Duration = Duration::from_millis(5);

impl Fresh {
    /// A read that began at `began` is proved by a barrier that was asked for after this, if it needs proof.
    pub(crate) fn since(self, began: Moment) -> Option<Moment> {
        match self {
            Fresh::Any | Fresh::AtLeast(_) => None,
            Fresh::Within(age) => Some(began.minus(age)),
            Fresh::Linearizable | Fresh::Written(_) => Some(began),
        }
    }
}

/// A value, and the version of the source that it reflects.
///
/// ```no_run
/// # use watchd_sdk::{Answer, Error, Fresh, Group, Rows};
/// # #[derive(serde::Deserialize)] struct Grant { resource: String }
/// # async fn example(authz: Group<Rows<Grant>>) -> Result<(), Error> {
/// let Answer { value, version, epoch, .. } =
///     authz.read(42, Fresh::Linearizable, |grants| grants.iter().count()).await?;
/// println!("{value} grants at {version}, under epoch {epoch:?}");
/// # Ok(()) }
/// ```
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
    ///
    /// ```no_run
    /// # use watchd_sdk::{Answer, Error, Fresh, Group, Rows};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # async fn example(authz: Group<Rows<Grant>>) -> Result<(), Error> {
    /// let may_open = |grants: &Rows<Grant>| grants.get((42, "report")).map(|grant| grant.is_some());
    /// let allowed: Answer<bool> = authz.read(42, Fresh::Any, may_open).await?.transpose()?;
    /// # Ok(()) }
    /// ```
    pub fn transpose(self) -> Result<Answer<T>, E> {
        Ok(Answer { value: self.value?, version: self.version, epoch: self.epoch })
    }
}

/// The result of a read that prefers an old answer to none.
///
/// ```no_run
/// # use std::time::Duration;
/// # use watchd_sdk::{Degraded, Error, Fresh, Rows, View};
/// # #[derive(serde::Deserialize)] struct Plan { name: String, seats: u32 }
/// # async fn example(plans: View<Rows<Plan>>) -> Result<(), Error> {
/// match plans.read_degraded(Fresh::Within(Duration::from_secs(1))).await? {
///     Degraded::Proved(now) => println!("{} plans", now.value.iter().count()),
///     Degraded::Unproved { last, age: Some(age), .. } if age.as_secs() < 60 => {
///         println!("{} plans, {age:?} ago", last.value.iter().count())
///     }
///     _ => println!("too old to show"),
/// }
/// # Ok(()) }
/// ```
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
