//! Reading from a group.

use tokio::time::{Instant, timeout_at};
use watchd_net::clock;
use watchd_proto::{Epoch, Key, planted};

use super::Group;
use super::member_view::KeyRoute;
use crate::cache::Value;
use crate::{Answer, Degraded, Error, Fresh, KeyValues};

impl<V: Send + Sync + 'static> Group<V> {
    /// Calls `read` on what is under `shard_key`, if this member owns it and is as fresh as asked.
    ///
    /// Ownership is checked again afterwards. If it was lost meanwhile the value is dropped, and
    /// `read` may be called again. So it should only compute its result, and leave effects to the
    /// caller, under the answer's `epoch`.
    ///
    /// A key that no member has loaded is read through the nodes, after a barrier, with no epoch.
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
    /// # let authz = watchd.group("authz").table::<Grant>("grants").advertise("authz").join().await?;
    /// # authz.ready().await?;
    /// let tenant = 42;
    /// let answer = authz.read(tenant, Fresh::Linearizable, |grants| grants.iter().count()).await?;
    /// assert_eq!(answer.value, 1);
    /// assert!(answer.epoch.is_some());
    /// # Ok(()) }
    /// ```
    pub async fn read<T>(
        &self,
        shard_key: impl Into<KeyValues>,
        fresh: Fresh,
        read: impl Fn(&V) -> T,
    ) -> Result<Answer<T>, Error> {
        self.read_key(&self.key(shard_key)?, fresh, &read).await
    }

    /// Like [`read`](Self::read), but where only the proof of freshness or the lease is lacking,
    /// gives this member's last consistent answer, marked as unproved.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Degraded, Error, Fresh, Group, Rows};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # async fn example(authz: Group<Rows<Grant>>) -> Result<(), Error> {
    /// match authz.read_degraded(42, Fresh::Linearizable, |grants| grants.iter().count()).await? {
    ///     Degraded::Proved(now) => println!("{} grants", now.value),
    ///     Degraded::Unproved { last, why, .. } => println!("perhaps {} grants: {why}", last.value),
    ///     _ => println!("unknown"),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn read_degraded<T>(
        &self,
        shard_key: impl Into<KeyValues>,
        fresh: Fresh,
        read: impl Fn(&V) -> T,
    ) -> Result<Degraded<T>, Error> {
        let key = self.key(shard_key)?;
        let why = match self.read_key(&key, fresh, &read).await {
            Ok(answer) => return Ok(Degraded::Proved(answer)),
            Err(why) => why,
        };
        let shard = self
            .0
            .phase
            .borrow()
            .view()
            .and_then(|view| view.shards.get(&view.map.ranges.get(&key.0).id).cloned());
        match shard {
            Some(shard) => shard.copy.degrade(&key, why, read),
            None => Err(why),
        }
    }

    /// Reads any key through the nodes, whoever owns it. It needs no lease, and has no epoch.
    ///
    /// It fetches the key's rows each time, and with [`Fresh::Any`] it may be older than an
    /// answer that came before it.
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
    /// # let authz = watchd.group("authz").table::<Grant>("grants").advertise("authz").join().await?;
    /// # authz.ready().await?;
    /// let answer = authz.read_through(42, Fresh::Linearizable, |grants| grants.iter().count()).await?;
    /// assert_eq!((answer.value, answer.epoch), (1, None));
    /// # Ok(()) }
    /// ```
    pub async fn read_through<T>(
        &self,
        shard_key: impl Into<KeyValues>,
        fresh: Fresh,
        read: impl FnOnce(&V) -> T,
    ) -> Result<Answer<T>, Error> {
        let key = self.key(shard_key)?;
        let (answer, _) = self.0.factory.read_through(&key, fresh, self.deadline()).await?;
        Ok(answer.map(|value| read(&value)))
    }

    /// The check that [`read`](Self::read) makes last, for a caller that goes on computing after it.
    #[doc(hidden)]
    pub fn serves(&self, shard_key: KeyValues, epoch: Epoch) -> bool {
        self.key(shard_key).is_ok_and(|key| self.0.phase.borrow().serves(&key, epoch))
    }

    pub(super) fn key(&self, shard_key: impl Into<KeyValues>) -> Result<Key, Error> {
        Ok(self.0.factory.tables.shard_key.whole(&shard_key.into().0)?)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.0.factory.tables.client.read_timeout()
    }

    async fn read_key<T>(
        &self,
        key: &Key,
        fresh: Fresh,
        read: &impl Fn(&V) -> T,
    ) -> Result<Answer<T>, Error> {
        let metrics = self.0.factory.tables.client.instruments();
        self.route_and_read(key, fresh, read)
            .await
            .inspect_err(|error| metrics.note_failed_read(error))
    }

    async fn route_and_read<T>(
        &self,
        key: &Key,
        fresh: Fresh,
        read: &impl Fn(&V) -> T,
    ) -> Result<Answer<T>, Error> {
        // The clock is much of a quick read's time, so the deadline is set by the first wait.
        let mut first_deadline = None;
        let mut deadline = || *first_deadline.get_or_insert_with(|| self.deadline());
        loop {
            let now = clock::now();
            let route = self.0.phase.borrow().route(key, now);
            match route {
                KeyRoute::Local(shard, epoch) => {
                    let lost = async {
                        _ = self.0.phase.clone().wait_for(|phase| !phase.serves(key, epoch)).await
                    };
                    let answer = match shard.copy.try_read(key, fresh, now).transpose() {
                        Some(answer) => answer,
                        None => tokio::select! {
                            biased;
                            answer = shard.copy.read_once_proved(key, fresh, now, deadline()) => answer,
                            () = lost => continue,
                        },
                    };
                    let answer = answer.map(|answer| answer.map(|value| read(&value)));
                    if self.0.phase.borrow().serves(key, epoch) || planted!(NoFencing) {
                        return answer.map(|answer| Answer { epoch: Some(epoch), ..answer });
                    }
                }
                KeyRoute::Incoming => {
                    let mut phases = self.0.phase.clone();
                    let arrived = phases.wait_for(|phase| {
                        !matches!(phase.route(key, clock::now()), KeyRoute::Incoming)
                    });
                    if !timeout_at(deadline(), arrived).await.is_ok_and(|arrived| arrived.is_ok()) {
                        return Err(Error::Stale(self.why_still_incoming(key)));
                    }
                }
                KeyRoute::Unowned => {
                    return Box::pin(self.read_unowned(key, fresh, deadline()))
                        .await
                        .map(|answer| answer.map(|value| read(&value)));
                }
                KeyRoute::Remote => {
                    return Err(Error::NotOwner { owner: self.0.router.owner_of(key) });
                }
                KeyRoute::Unknown => return Err(Error::LeaseLapsed),
            }
        }
    }

    /// After a barrier, so that it is no older than anything that an owner has served.
    async fn read_unowned(
        &self,
        key: &Key,
        fresh: Fresh,
        deadline: Instant,
    ) -> Result<Answer<Value<V>>, Error> {
        let (answer, _) = self.0.factory.read_through(key, Fresh::Linearizable, deadline).await?;
        match fresh {
            Fresh::AtLeast(version)
                if version.partial_cmp(&answer.version).is_none_or(|order| order.is_gt()) =>
            {
                Err(Error::Stale(format!(
                    "the source is at {}, and has no version {version}",
                    answer.version
                )))
            }
            _ => Ok(answer),
        }
    }

    fn why_still_incoming(&self, key: &Key) -> String {
        let phase = self.0.phase.borrow();
        let problem = phase
            .view()
            .and_then(|view| view.shards.get(&view.map.ranges.get(&key.0).id)?.copy.problem());
        let problem = problem
            .as_deref()
            .unwrap_or("it waits for the last owner's release and version, or for a barrier");
        format!("the key's range is still being handed to this member: {problem}")
    }
}
