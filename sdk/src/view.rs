//! Tables in memory that equal the source at one version.

use std::sync::Arc;

use tokio::time::Instant;
use watchd_net::clock;
use watchd_proto::{Key, Version};

use crate::cache::Value;
use crate::cache::rows::{RowWriter, TablePlan, Tables};
use crate::projection::{Meter, Projection};
use crate::{Answer, Client, Degraded, Error, Fresh, Selection};

/// One or more tables in memory, from [`Client::view`] or [`Client::view_of`]. Clones share them.
///
/// Every answer equals the source at its version, and within a history that version never falls.
/// It follows migrations and repairs by itself, and answers [`Fresh::Any`] throughout.
///
/// ```no_run
/// # use watchd_sdk::Fresh;
/// # #[derive(serde::Deserialize)] struct Account { balance: i64 }
/// # #[derive(serde::Deserialize)] struct Branch { total: i64 }
/// # async fn example(watchd: watchd_sdk::Client) -> Result<(), watchd_sdk::Error> {
/// let bank = watchd.view_of::<(Account, Branch)>(["accounts", "branches"]).await?;
/// let (accounts, branches) = bank.read(Fresh::Any).await?.value;
/// let held: i64 = accounts.iter().map(|account| account.balance).sum();
/// assert_eq!(held, branches.iter().map(|branch| branch.total).sum::<i64>());
/// # Ok(()) }
/// ```
pub struct View<S>(Arc<Projection<S>>);

impl<S> Clone for View<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Tables> View<S> {
    pub(crate) async fn open(client: &Client, selections: Vec<Selection>) -> Result<Self, Error> {
        let plans = Vec::from_iter(selections.iter().map(TablePlan::of));
        let new_writer =
            RowWriter::<S>::new(&plans, vec![false; selections.len()].into())?.into_template();
        let view =
            Self(Arc::new(Projection::start(client, selections, new_writer, Meter::default())?));
        view.0.wait_for(|_| true).await?;
        view.read(Fresh::Any).await?;
        Ok(view)
    }

    /// The tables, as fresh as asked.
    ///
    /// ```
    /// # use serde_json::json;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::{Error, Fresh};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
    /// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
    /// # let watchd = source.connect().await;
    /// let grants = watchd.view::<Grant>("grants").await?;
    /// let now = grants.read(Fresh::Linearizable).await?;
    /// assert!(now.value.get((42, "report"))?.is_some());
    /// # Ok(()) }
    /// ```
    pub async fn read(&self, fresh: Fresh) -> Result<Answer<S>, Error> {
        let deadline = || Instant::now() + self.0.client.read_timeout();
        let answer = self.0.read(&Key::default(), fresh, deadline).await;
        let answer =
            answer.inspect_err(|error| self.0.client.instruments().note_failed_read(error))?;
        Ok(answer.map(Value::into_owned))
    }

    /// The version that a read would give now, if it would not have to wait.
    #[doc(hidden)]
    pub fn ready_version(&self, fresh: Fresh) -> Option<Version> {
        Some(self.0.try_read(&Key::default(), fresh, clock::now()).ok()??.version)
    }

    /// Like [`read`](Self::read), but what cannot be proved is given anyway, marked as such.
    /// [`Degraded`] has an example.
    pub async fn read_degraded(&self, fresh: Fresh) -> Result<Degraded<S>, Error> {
        match self.read(fresh).await {
            Ok(answer) => Ok(Degraded::Proved(answer)),
            Err(why) => self.0.degrade(&Key::default(), why, S::clone),
        }
    }

    /// Waits until the view has moved on from `version`. Versions in between may be passed over.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Error, Fresh, Rows, View};
    /// # #[derive(serde::Deserialize)] struct Plan { name: String, seats: u32 }
    /// # async fn example(plans: View<Rows<Plan>>) -> Result<(), Error> {
    /// let mut now = plans.read(Fresh::Any).await?;
    /// while now.value.get(7)?.is_none() {
    ///     now = plans.changed(now.version).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn changed(&self, version: Version) -> Result<Answer<S>, Error> {
        self.0.wait_for(|current| current > version || current.history != version.history).await?;
        self.read(Fresh::Any).await
    }
}
