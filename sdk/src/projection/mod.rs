//! A copy that a watch keeps, and the proof that a read of it is fresh.

mod meter;
mod updater;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use watchd_net::clock;
use watchd_net::cluster::{Retry, WaitReason};
use watchd_proto::{Key, Moment, Version, planted};

pub use self::meter::{Budget, Meter};
use self::updater::{Published, Updater, VersionedContents};
use crate::answer::POSITION_WAIT;
use crate::barrier::Barriers;
use crate::cache::{NewWriter, Value};
use crate::{Answer, Client, Degraded, Error, Fresh, Selection};

pub struct Projection<V> {
    pub client: Client,
    pub published: watch::Receiver<Published<V>>,
    pub meter: Arc<Meter>,
    /// When the newest barrier that we have reached was asked for.
    proved: AtomicU64,
    names: String,
    selections: Vec<Selection>,
    _task: AbortOnDropHandle<()>,
}

impl<V: Send + Sync + 'static> Projection<V> {
    pub fn start(
        client: &Client,
        selections: Vec<Selection>,
        new_writer: NewWriter<V>,
        meter: Meter,
    ) -> Result<Self, Error> {
        let mut selections = Vec::from_iter(selections.into_iter().map(Selection::patch));
        for selection in &mut selections {
            selection.proves_reads = true;
            selection.wants_previews = false;
        }
        let names = selections.iter().map(|selection| Ok(selection.name()?.to_string()));
        let names = names.collect::<Result<Vec<_>, Error>>()?.join(", ");
        let watch = client.watch(selections.clone())?;
        let meter = Arc::new(meter);
        let (publisher, published) = watch::channel(Published {
            contents: None,
            run: 0,
            error: None,
            wait_reason: WaitReason::default(),
        });
        let updater = Updater {
            client: client.clone(),
            selections: selections.clone(),
            new_writer,
            meter: meter.clone(),
            publisher,
        };
        let task = AbortOnDropHandle::new(tokio::spawn(updater.run(watch)));
        Ok(Self {
            client: client.clone(),
            published,
            meter,
            proved: AtomicU64::new(0),
            names,
            selections,
            _task: task,
        })
    }

    fn proved(&self) -> Moment {
        Moment(self.proved.load(Ordering::Acquire))
    }

    fn is_proved_after(&self, since: Moment) -> bool {
        self.proved() > if planted!(StaleBarrier) { Moment(0) } else { since }
    }

    fn current(&self) -> Option<VersionedContents<V>> {
        self.published.borrow().contents.clone()
    }

    /// At or above every version that a read has given.
    pub fn version(&self) -> Option<Version> {
        self.published.borrow().contents.as_ref().map(|contents| contents.version)
    }

    /// What keeps the copy from being up to date, as far as is known.
    pub fn problem(&self) -> Option<String> {
        let published = self.published.borrow();
        published
            .wait_reason
            .lock()
            .clone()
            .or_else(|| published.error.as_ref().map(Error::to_string))
    }

    /// Whether `error` is about a table that has come back since, or that the reader may be adding.
    fn may_be_mended(&self, error: &Error) -> bool {
        let Error::Table { table, .. } = error else { return false };
        let both = [self.client.barriers(), self.client.committed_barriers()];
        let latest = both.into_iter().flat_map(Barriers::latest).max_by_key(|it| it.asked);
        latest.is_some_and(|barrier| barrier.listing)
            || self.client.link().topology().tables.contains_key(table)
    }

    /// Waits for contents that `wanted` accepts, or for an error that `ends` the wait.
    async fn wait(
        &self,
        wanted: impl Fn(&VersionedContents<V>) -> bool,
        ends: fn(&Error) -> bool,
    ) -> Result<VersionedContents<V>, Error> {
        let mut published = self.published.clone();
        loop {
            {
                let now = published.borrow_and_update();
                if let Some(contents) = now.contents.as_ref().filter(|contents| wanted(contents)) {
                    return Ok(contents.clone());
                }
                if let Some(error) =
                    now.error.as_ref().filter(|it| ends(it) && !self.may_be_mended(it))
                {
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
        self.wait(|contents| wanted(contents.version), |_| true).await.map(drop)
    }

    /// For a read, which has a deadline: an outage that the watch has reported may be over.
    async fn wait_until(
        &self,
        wanted: impl Fn(&VersionedContents<V>) -> bool,
    ) -> Result<VersionedContents<V>, Error> {
        let waited = self.wait(wanted, |error| !matches!(error, Error::Unavailable(_))).await;
        waited.map_err(|error| self.blame_table(&error).unwrap_or(error))
    }

    /// A column that a migration took away is not the fault of a read. A server would answer
    /// [`Error::Invalid`] with 400, and show the table's columns to its client.
    fn blame_table(&self, error: &Error) -> Option<Error> {
        let Error::Invalid(problem) = error else { return None };
        let topology = self.client.link().topology();
        let misfit = self.selections.iter().find(|it| it.check_columns(&topology).is_err())?;
        Some(Error::Table { table: misfit.name().ok()?, problem: problem.clone() })
    }

    /// Takes a newer proof if there is one, or else has one fetched, so that no read need wait for it.
    fn renew_proof(&self, now: Moment, wanted_after: Moment) {
        let barriers = self.client.barriers();
        let latest = barriers.latest();
        if let Some(barrier) = &latest
            && self.version().is_some_and(|version| version >= barrier.version)
        {
            self.proved.fetch_max(barrier.asked.0, Ordering::AcqRel);
        }
        if latest.is_none_or(|barrier| barrier.asked <= wanted_after) {
            barriers.refresh(now);
        }
    }

    /// The value under `key`, if a read that began at `began` can have that with no wait.
    pub fn try_read(
        &self,
        key: &Key,
        fresh: Fresh,
        began: Moment,
    ) -> Result<Option<Answer<Value<V>>>, Error> {
        self.meter.note_work();
        if let Fresh::Within(age) = fresh
            && self.proved() <= began.minus(age / 2)
        {
            self.renew_proof(began, began.minus(age / 2));
        }
        // The proof is read first: the contents that it vouches for were published before it.
        let is_proved = fresh.since(began).is_none_or(|since| self.is_proved_after(since));
        let published = self.published.borrow();
        if (is_proved || matches!(fresh, Fresh::Written(position) if published.has(position)))
            && let Some(contents) = &published.contents
            && !matches!(fresh, Fresh::AtLeast(version) if version.partial_cmp(&contents.version).is_none_or(|order| order.is_gt()))
            && let Some(found) = contents.value.lookup(key)?
            && found.version(contents.version) == contents.version
        {
            return Ok(Some(Answer::new(found.value, contents.version)));
        }
        Ok(None)
    }

    /// The value under `key`, as fresh as asked. The deadline is only needed for a wait.
    pub async fn read(
        &self,
        key: &Key,
        fresh: Fresh,
        deadline: impl FnOnce() -> Instant,
    ) -> Result<Answer<Value<V>>, Error> {
        let began = clock::now();
        match self.try_read(key, fresh, began)? {
            Some(answer) => Ok(answer),
            None => self.read_once_proved(key, fresh, began, deadline()).await,
        }
    }

    /// For a read that [`Self::try_read`] could not answer.
    pub async fn read_once_proved(
        &self,
        key: &Key,
        fresh: Fresh,
        began: Moment,
        deadline: Instant,
    ) -> Result<Answer<Value<V>>, Error> {
        let since = fresh.since(began);
        let mut retry = Retry::new(Duration::MAX);
        let proof = async {
            loop {
                let contents = self.prove(fresh, since, &mut retry).await?;
                if let Some(answer) = self.find(&contents, key, &mut retry).await? {
                    return Ok(answer);
                }
            }
        };
        // Boxed, so that the reads that need no proof do not carry its state.
        match timeout_at(deadline, Box::pin(proof)).await {
            Ok(Err(Error::Unavailable(why))) => Err(Error::Stale(why)),
            Ok(answer) => answer,
            Err(_) => {
                let state =
                    self.version().map_or("not loaded".into(), |version| format!("at {version}"));
                let why = self.problem().or_else(|| retry.wait_reason.lock().clone());
                let why = why.as_deref().unwrap_or("newer changes have not arrived");
                let limit = self.client.read_timeout();
                let names = &self.names;
                Err(Error::Stale(format!("after {limit:?}, the copy of {names} is {state}: {why}")))
            }
        }
    }

    /// Waits for `version`. `None` if its history has ended, so that it will never come.
    async fn reach(&self, version: Version) -> Result<Option<VersionedContents<V>>, Error> {
        // A failover may keep the version, in the history that follows.
        let carry = |version| self.client.link().topology().carry(version);
        let order = |held: Version| {
            held.partial_cmp(&version).or_else(|| carry(held).partial_cmp(&carry(version)))
        };
        let is_settled =
            |held: Version| order(held).map_or(held.history > version.history, |it| it.is_ge());
        let contents = self.wait_until(|contents| is_settled(contents.version)).await?;
        Ok(order(contents.version).is_some().then_some(contents))
    }

    async fn prove(
        &self,
        fresh: Fresh,
        since: Option<Moment>,
        retry: &mut Retry,
    ) -> Result<VersionedContents<V>, Error> {
        if let Fresh::AtLeast(version) = fresh {
            let ended = || {
                Error::Stale(format!(
                    "version {version} is from an earlier history: read with a new barrier"
                ))
            };
            return self.reach(version).await?.ok_or_else(ended);
        }
        if let Fresh::Written(position) = fresh {
            self.client.check_takes_log_positions()?;
            let mut published = self.published.clone();
            let reached = timeout(POSITION_WAIT, published.wait_for(|it| it.has(position))).await;
            if let Some(contents) = reached.ok().and_then(|it| it.ok()?.contents.clone()) {
                return Ok(contents);
            }
        }
        while let Some(since) = since.filter(|since| !self.is_proved_after(*since)) {
            retry
                .wait_reason
                .lock()
                .get_or_insert_with(|| "no barrier has come back from the source".into());
            // Only the committed kind looks for a table that is missing, and may have come back.
            let barriers = match self.published.borrow().error {
                Some(Error::Table { .. }) => self.client.committed_barriers(),
                _ => self.client.barriers(),
            };
            match barriers.since(since, None).await {
                Ok(barrier) => {
                    retry.note_headway();
                    if self.reach(barrier.version).await?.is_some() {
                        self.proved.fetch_max(barrier.asked.0, Ordering::AcqRel);
                    }
                }
                Err(failure) => retry.pause_after(self.client.link(), failure).await?,
            }
        }
        self.wait_until(|_| true).await
    }

    /// The value at the version of `contents` or later, filling a miss. `None` once newer contents are due.
    async fn find(
        &self,
        contents: &VersionedContents<V>,
        key: &Key,
        retry: &mut Retry,
    ) -> Result<Option<Answer<Value<V>>>, Error> {
        let answer = loop {
            if let Some(found) = contents.value.lookup(key)? {
                let version = found.version(contents.version);
                break Answer::new(found.value, version);
            }
            self.meter.note_miss(key);
            let Some(fill) = contents.value.clone().fill(key)? else {
                return self
                    .wait_until(|newer| !Arc::ptr_eq(&newer.value, &contents.value))
                    .await
                    .map(|_| None);
            };
            retry.wait_reason = fill.wait_reason;
            // A fill that began before this read may be too old for it. The next one is not.
            let filled = fill.result.await?;
            retry.wait_reason = WaitReason::default();
            if let Some(filled) = filled.filter(|filled| filled.version >= contents.version) {
                break filled.map(Value::Shared);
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
        let Some(contents) = self.current().filter(|_| lacks_proof) else { return Err(why) };
        let Some(found) = contents.value.lookup(key)? else { return Err(why) };
        let reached =
            self.client.barriers().latest().filter(|barrier| barrier.version <= contents.version);
        let proved = proved.max(reached.map_or(Moment(0), |barrier| barrier.asked));
        let age = (proved > Moment(0)).then(|| clock::now().since(proved));
        let version = found.version(contents.version);
        Ok(Degraded::Unproved { last: Answer::new(read(&found.value), version), age, why })
    }
}
