//! A copy that a watch keeps, and the proof that a read of it is fresh.

mod keep;
mod meter;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use watchd_net::clock;
use watchd_proto::{Key, Moment, Version, planted};

use self::keep::{Held, Keeping, Published};
pub use self::meter::{Budget, Meter};
use crate::cache::{Found, Keepers};
use crate::cluster::patience::{Obstacle, Patience};
use crate::{Answer, Client, Degraded, Error, Fresh, Selection};

pub struct Projection<V> {
    pub client: Client,
    pub published: watch::Receiver<Published<V>>,
    pub meter: Arc<Meter>,
    /// When the newest barrier that we have reached was asked for.
    proved: AtomicU64,
    names: String,
    _task: AbortOnDropHandle<()>,
}

impl<V: Send + Sync + 'static> Projection<V> {
    pub fn start(
        client: &Client,
        mut selections: Vec<Selection>,
        keepers: Keepers<V>,
        meter: Meter,
    ) -> Result<Self, Error> {
        selections.iter_mut().for_each(|selection| selection.proves_reads = true);
        let names = selections.iter().map(|selection| Ok(selection.name()?.to_string()));
        let names = names.collect::<Result<Vec<_>, Error>>()?.join(", ");
        let (watch, meter) = (client.watch(selections.clone())?, Arc::new(meter));
        let (publisher, published) =
            watch::channel(Published { held: None, error: None, obstacle: Obstacle::default() });
        let keeping = Keeping {
            client: client.clone(),
            selections,
            keepers,
            meter: meter.clone(),
            publisher,
        };
        let task = AbortOnDropHandle::new(tokio::spawn(keeping.run(watch)));
        Ok(Self {
            client: client.clone(),
            published,
            meter,
            proved: AtomicU64::new(0),
            names,
            _task: task,
        })
    }

    /// For a read that begins now.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.client.read_timeout()
    }

    fn proved(&self) -> Moment {
        Moment(self.proved.load(Ordering::Acquire))
    }

    fn is_proved_after(&self, since: Moment) -> bool {
        self.proved() > if planted!(StaleBarrier) { Moment(0) } else { since }
    }

    fn current(&self) -> Option<Held<V>> {
        self.published.borrow().held.clone()
    }

    /// At or above every version that a read has given.
    pub fn version(&self) -> Option<Version> {
        self.published.borrow().held.as_ref().map(|held| held.version)
    }

    /// What keeps it from being up to date, as far as is known.
    pub fn problem(&self) -> Option<String> {
        let published = self.published.borrow();
        published.obstacle.lock().clone().or_else(|| published.error.as_ref().map(Error::to_string))
    }

    /// Waits for contents that `wanted` accepts, or for an error that `ends` the wait.
    async fn wait(
        &self,
        wanted: impl Fn(&Held<V>) -> bool,
        ends: fn(&Error) -> bool,
    ) -> Result<Held<V>, Error> {
        let mut published = self.published.clone();
        loop {
            {
                let now = published.borrow_and_update();
                if let Some(held) = now.held.as_ref().filter(|held| wanted(held)) {
                    return Ok(held.clone());
                }
                if let Some(error) = now.error.as_ref().filter(|error| ends(error)) {
                    return Err(error.clone());
                }
            }
            published
                .changed()
                .await
                .map_err(|_| Error::Unavailable("the watch has stopped".into()))?;
        }
    }

    /// Fails when the watch does, which includes making no headway.
    pub async fn wait_for(&self, wanted: impl Fn(Version) -> bool) -> Result<(), Error> {
        self.wait(|held| wanted(held.version), |_| true).await.map(drop)
    }

    /// For a read, which has a deadline: an outage that the watch has reported may be over.
    async fn wait_until(&self, wanted: impl Fn(&Held<V>) -> bool) -> Result<Held<V>, Error> {
        self.wait(wanted, |error| !matches!(error, Error::Unavailable(_))).await
    }

    /// Takes a newer proof if there is one, or else has one fetched, so that no read need wait for it.
    fn renew_proof(&self, now: Moment, wanted_after: Moment) {
        let barriers = self.client.barriers();
        let latest = barriers.latest();
        if let Some(barrier) = &latest
            && self.version().is_some_and(|held| held >= barrier.version)
        {
            self.proved.fetch_max(barrier.asked.0, Ordering::AcqRel);
        }
        if latest.is_none_or(|barrier| barrier.asked <= wanted_after) {
            barriers.refresh(now);
        }
    }

    /// What it holds under `key`, if a read that began at `began` can have that with no wait.
    pub fn read_at_once(
        &self,
        key: &Key,
        fresh: Fresh,
        began: Moment,
    ) -> Result<Option<Answer<Arc<V>>>, Error> {
        self.meter.note_work();
        if let Fresh::Within(age) = fresh
            && self.proved() <= began.minus(age / 2)
        {
            self.renew_proof(began, began.minus(age / 2));
        }
        // The proof is read first: the contents that it vouches for were published before it.
        if fresh.since(began).is_none_or(|since| self.is_proved_after(since))
            && let Some(held) = &self.published.borrow().held
            && !matches!(fresh, Fresh::AtLeast(version) if version.partial_cmp(&held.version).is_none_or(|order| order.is_gt()))
            && let Some(found) = held.value.under(key)?
            && found.since.is_none_or(|since| since <= held.version)
        {
            return Ok(Some(Answer::new(found.value, held.version)));
        }
        Ok(None)
    }

    /// What it holds under `key`, as fresh as asked.
    pub async fn read(
        &self,
        key: &Key,
        fresh: Fresh,
        deadline: Instant,
    ) -> Result<Answer<Arc<V>>, Error> {
        let began = clock::now();
        match self.read_at_once(key, fresh, began)? {
            Some(answer) => Ok(answer),
            None => self.read_once_proved(key, fresh, began, deadline).await,
        }
    }

    /// For a read that [`Self::read_at_once`] could not answer.
    pub async fn read_once_proved(
        &self,
        key: &Key,
        fresh: Fresh,
        began: Moment,
        deadline: Instant,
    ) -> Result<Answer<Arc<V>>, Error> {
        let since = fresh.since(began);
        let mut patience = Patience::new(Duration::MAX);
        let proof = async {
            loop {
                let held = self.prove(fresh, since, &mut patience).await?;
                if let Some(answer) = self.find(&held, key, &mut patience).await? {
                    return Ok(answer);
                }
            }
        };
        // Boxed, so that the reads that need no proof do not carry its state.
        match timeout_at(deadline, Box::pin(proof)).await {
            Ok(Err(Error::Unavailable(why))) => Err(Error::Stale(why)),
            Ok(answer) => answer,
            Err(_) => {
                let held =
                    self.version().map_or("not loaded".into(), |version| format!("at {version}"));
                let why = self.problem().or_else(|| patience.obstacle.lock().clone());
                let why = why.as_deref().unwrap_or("newer changes have not arrived");
                let (limit, names) = (self.client.read_timeout(), &self.names);
                Err(Error::Stale(format!("after {limit:?}, the copy of {names} is {held}: {why}")))
            }
        }
    }

    /// Waits for `version`. `None` if its history has ended, so that it will never come.
    async fn reach(&self, version: Version) -> Result<Option<Held<V>>, Error> {
        let held = self
            .wait_until(|held| held.version >= version || held.version.history > version.history)
            .await?;
        Ok((held.version >= version).then_some(held))
    }

    async fn prove(
        &self,
        fresh: Fresh,
        since: Option<Moment>,
        patience: &mut Patience,
    ) -> Result<Held<V>, Error> {
        if let Fresh::AtLeast(version) = fresh {
            let ended = || {
                Error::Stale(format!(
                    "version {version} is from an earlier history: read with a new barrier"
                ))
            };
            return self.reach(version).await?.ok_or_else(ended);
        }
        while let Some(since) = since.filter(|since| !self.is_proved_after(*since)) {
            patience
                .obstacle
                .lock()
                .get_or_insert_with(|| "no barrier has come back from PostgreSQL".into());
            match self.client.barrier_since(since).await {
                Ok(barrier) => {
                    patience.note_headway();
                    if self.reach(barrier.version).await?.is_some() {
                        self.proved.fetch_max(barrier.asked.0, Ordering::AcqRel);
                    }
                }
                Err(setback) => patience.endure(self.client.link(), setback).await?,
            }
        }
        self.wait_until(|_| true).await
    }

    /// The value at the version of `held` or later, filling a miss. `None` once newer contents are due.
    async fn find(
        &self,
        held: &Held<V>,
        key: &Key,
        patience: &mut Patience,
    ) -> Result<Option<Answer<Arc<V>>>, Error> {
        let answer = loop {
            if let Some(Found { value, since }) = held.value.under(key)? {
                break Answer::new(
                    value,
                    since.filter(|since| *since > held.version).unwrap_or(held.version),
                );
            }
            self.meter.note_miss(key);
            let Some(fill) = held.value.clone().fill(key)? else {
                return self
                    .wait_until(|newer| !Arc::ptr_eq(&newer.value, &held.value))
                    .await
                    .map(|_| None);
            };
            patience.obstacle = fill.obstacle;
            // A fill that began before this read may be too old for it. The next one is not.
            let filled = fill.result.await?;
            patience.obstacle = Obstacle::default();
            if let Some(filled) = filled.filter(|filled| filled.version >= held.version) {
                break filled;
            }
        };
        // No answer may be ahead of what is published, which is what a release reports.
        Ok(self.reach(answer.version).await?.map(|_| answer))
    }

    /// The last consistent answer in place of `why`, if there is one and only its proof is lacking.
    pub fn degrade<T>(
        &self,
        key: &Key,
        why: Error,
        read: impl FnOnce(&V) -> T,
    ) -> Result<Degraded<T>, Error> {
        let lacks_proof =
            matches!(why, Error::Stale(_) | Error::Unavailable(_) | Error::LeaseLapsed);
        let proved = self.proved();
        let Some(held) = self.current().filter(|_| lacks_proof) else { return Err(why) };
        let Some(Found { value, since }) = held.value.under(key)? else { return Err(why) };
        let reached =
            self.client.barriers().latest().filter(|barrier| barrier.version <= held.version);
        let proved = proved.max(reached.map_or(Moment(0), |barrier| barrier.asked));
        let age = (proved > Moment(0)).then(|| clock::now().since(proved));
        let version = since.filter(|since| *since > held.version).unwrap_or(held.version);
        Ok(Degraded::Unproved { last: Answer::new(read(&value), version), age, why })
    }
}
