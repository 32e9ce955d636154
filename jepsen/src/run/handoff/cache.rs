//! One cache process on the real SDK. It reads by itself, and appends what it gets to a file.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::http::StatusCode;
use rand::seq::IteratorRandom;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use watchd_sdk::{
    BoxError, Client, Error, Fresh, Group, GroupBuilder, GroupRange, Loaded, Options,
};

use super::notified::NotifiedCache;
use super::store::Store;
use crate::history::caches::{CacheRead, JournalEntry, NotifiedRead, STALENESS};
use crate::history::{Digest, Stopwatch, Value};
use crate::run::rows::{AllRows, Hashed, digest};
use crate::run::session::Session;
use crate::run::workload::{TABLES, TENANT_COLUMN, hot_keys};

pub const ROWS: &str = "rows";
pub const ASIDE: &str = "aside";
/// It is sharded by a column. Its members are the processes of [`ROWS`], so the same faults hit them.
pub const TENANTS: &str = "tenants";
const READ_TIMEOUT: Duration = Duration::from_secs(2);
const PLAIN_PACE: Duration = Duration::from_millis(25);
const PROVED_PACE: Duration = Duration::from_millis(80);
const STORE_PACE: Duration = Duration::from_millis(600);
/// A clock may run this slow, and staleness is counted on it.
const CLOCK_RATE_MIN: f64 = 0.95;
/// A slow loader sits on its result, and a slow owner on its write, while the world moves on.
const SLOW_FILL_MILLIS: Range<u64> = 50..600;
const SLOW_WRITE_MILLIS: Range<u64> = 1000..3000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Rows,
    AsideByNodes,
    AsideBySql,
}

impl Kind {
    pub fn group(self) -> &'static str {
        if self == Kind::Rows { ROWS } else { ASIDE }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Config {
    pub name: String,
    pub kind: Kind,
    pub endpoints: String,
    pub postgres: String,
    /// Where the contrast listens, if this process runs one.
    pub notifications: Option<String>,
    pub store: String,
    pub listen: String,
    pub journal: PathBuf,
    /// Set if it also joins [`TENANTS`].
    pub tenants_journal: Option<PathBuf>,
    pub stopwatch: Stopwatch,
}

#[derive(Clone)]
struct Journal(Arc<File>);

impl Journal {
    fn open(path: &Path) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(File::options().create(true).append(true).open(path)?)))
    }

    /// In one write, so that lines never mix and a kill cuts none short.
    fn note(&self, entry: &JournalEntry) -> anyhow::Result<()> {
        Ok((&*self.0).write_all((serde_json::to_string(entry)? + "\n").as_bytes())?)
    }
}

pub async fn run(config: Config) -> anyhow::Result<()> {
    let journal = Journal::open(&config.journal)?;
    let watchd = Options::default().read_timeout(READ_TIMEOUT).connect(&config.endpoints).await?;
    let group = watchd.group(config.kind.group());
    let sql = Arc::new(Session::new(&config.postgres));
    let store = Arc::new(Store::new(&config.store));
    let cache = Cache { watchd, journal: journal.clone(), sql: sql.clone(), store, config };
    match cache.config.kind {
        Kind::Rows => cache.serve(group.tables::<(Hashed, Hashed, Hashed)>(TABLES), digest).await,
        Kind::AsideByNodes => {
            let group = group.tables::<(Hashed, Hashed, Hashed)>(TABLES).look_aside(digest);
            cache.serve(group, |digest| *digest).await
        }
        Kind::AsideBySql => {
            let loader = move |key: Vec<String>| query(sql.clone(), journal.clone(), key);
            cache.serve(group.look_aside_sql(TABLES, loader), |digest| *digest).await
        }
    }
}

async fn query(
    sql: Arc<Session>,
    journal: Journal,
    key: Vec<String>,
) -> Result<Loaded<Digest>, BoxError> {
    const SELECT: &str = "SELECT pg_current_snapshot()::text, t0.stamp, t0.pad, t1.stamp, t1.pad, t2.stamp, t2.pad \
        FROM (SELECT $1::bigint AS id) wanted LEFT JOIN t0 USING (id) LEFT JOIN t1 USING (id) LEFT JOIN t2 USING (id)";
    let key: i64 = key[0].parse()?;
    let mut value = Digest::default();
    let row = sql.client().await?.query_one(SELECT, &[&key]).await?;
    for table in 0..TABLES.len() {
        if let Some(stamp) = row.try_get(1 + 2 * table)? {
            value.add(table, key, Value::of(stamp, row.try_get(2 + 2 * table)?));
        }
    }
    if rand::random_bool(0.15) {
        journal.note(&JournalEntry::SlowFill)?;
        sleep(Duration::from_millis(rand::random_range(SLOW_FILL_MILLIS))).await;
    }
    Ok(Loaded { value, bytes: size_of::<Digest>(), snapshot: row.try_get(0)? })
}

struct Cache {
    config: Config,
    watchd: Client,
    journal: Journal,
    sql: Arc<Session>,
    store: Arc<Store>,
}

impl Cache {
    async fn join_tenants(&self) -> anyhow::Result<Option<Reader<'_, AllRows>>> {
        let Some(journal) = &self.config.tenants_journal else { return Ok(None) };
        let group = self.watchd.group(TENANTS).tables::<(Hashed, Hashed, Hashed)>(TABLES);
        Ok(Some(Reader {
            cache: self,
            name: TENANTS,
            group: group.shard_by(TENANT_COLUMN).advertise(&self.config.name).join().await?,
            journal: Journal::open(journal)?,
            digest,
            unwritten: RefCell::default(),
        }))
    }

    async fn serve<V: Send + Sync + 'static>(
        &self,
        builder: GroupBuilder<V>,
        digest: fn(&V) -> Digest,
    ) -> anyhow::Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let group = builder.advertise(&self.config.name).join().await?;
        let tenants = self.join_tenants().await?;
        let probed = group.clone();
        let probed_tenants = tenants.as_ref().map(|reader| reader.group.clone());
        let ready = async move || {
            let is_ready = probed.is_ready() && probed_tenants.is_none_or(|group| group.is_ready());
            if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
        };
        let listener = tokio::net::TcpListener::bind(&self.config.listen).await?;
        let probes =
            axum::serve(listener, axum::Router::new().route("/readyz", axum::routing::get(ready)));

        let reader = Reader {
            cache: self,
            name: self.config.kind.group(),
            group,
            journal: self.journal.clone(),
            digest,
            unwritten: RefCell::default(),
        };
        let read_tenants = async {
            let Some(tenants) = &tenants else { return std::future::pending().await };
            tenants.run().await
        };
        let leave_tenants = async {
            let Some(tenants) = &tenants else { return Ok(()) };
            tenants.group.leave().await
        };
        let leave = async {
            terminate.recv().await;
            tokio::try_join!(reader.group.leave(), leave_tenants).map(drop)
        };
        tokio::select! {
            failed = probes => Ok(failed?),
            failed = reader.run() => failed,
            failed = read_tenants => failed,
            failed = reader.run_contrast() => failed,
            left = leave => {
                // The map can show each release before its answer has come, and so skip that point.
                watchd_proto::crash_point!(After, Release);
                Ok(left?)
            }
        }
    }
}

struct Reader<'a, V> {
    cache: &'a Cache,
    name: &'static str,
    group: Group<V>,
    journal: Journal,
    digest: fn(&V) -> Digest,
    /// The latest answer for each key, until it has gone to the store.
    unwritten: RefCell<BTreeMap<i64, CacheRead>>,
}

impl<V: Send + Sync + 'static> Reader<'_, V> {
    async fn run(&self) -> anyhow::Result<()> {
        tokio::select! {
            failed = self.read_plainly() => failed,
            failed = self.read_plainly() => failed,
            failed = self.read_plainly() => failed,
            failed = self.read_with_proof() => failed,
            failed = self.write_to_store() => failed,
        }
    }

    fn now(&self) -> Duration {
        self.cache.config.stopwatch.now()
    }

    /// Each hot key, with its range in the member's map.
    fn placed_keys(&self) -> Vec<(i64, GroupRange)> {
        let start = |range: &GroupRange| {
            range.start.first().and_then(|key| key.parse().ok()).unwrap_or(i64::MIN)
        };
        let ranges: Vec<_> =
            self.group.ranges().into_iter().map(|range| (start(&range), range)).collect();
        let place = |key| Some((key, ranges.iter().rfind(|(start, _)| *start <= key)?.1.clone()));
        hot_keys().filter_map(place).collect()
    }

    /// Mostly one that it thinks it owns.
    fn pick_key(&self) -> i64 {
        let mut mine = self.placed_keys();
        mine.retain(|(_, range)| range.owner.as_deref() == Some(self.group.address()));
        let mine = mine.into_iter().map(|(key, _)| key).choose(&mut rand::rng());
        let mine = mine.filter(|_| rand::random_bool(0.8));
        mine.or_else(|| hot_keys().choose(&mut rand::rng())).unwrap_or_default()
    }

    fn known_epoch(&self, of: i64) -> u64 {
        let placed = self.placed_keys().into_iter().find(|(key, _)| *key == of);
        placed.map_or(0, |(_, range)| range.epoch.0)
    }

    /// `as_of` is the time through which the read was promised every commit.
    async fn read(&self, fresh: Fresh, as_of: Option<Duration>) -> anyhow::Result<()> {
        let key = self.pick_key();
        let began = self.now();
        let look = |value: &V| ((self.digest)(value), self.now(), self.known_epoch(key));
        match self.group.read(key, fresh, look).await {
            Ok(answer) => {
                let read = CacheRead {
                    process: std::process::id(),
                    key,
                    began,
                    served: answer.value.1,
                    ended: self.now(),
                    as_of,
                    known_epoch: answer.value.2,
                    epoch: answer.epoch.map(|epoch| epoch.0),
                    version: answer.version.into(),
                    digest: answer.value.0,
                };
                self.journal.note(&JournalEntry::Read(read))?;
                self.unwritten.borrow_mut().insert(key, read);
                Ok(())
            }
            Err(Error::NotOwner { .. }) => Ok(()),
            Err(
                Error::LeaseLapsed
                | Error::Stale(_)
                | Error::Unavailable(_)
                // The loader fails while PostgreSQL is down.
                | Error::Application(_),
            ) => self.journal.note(&JournalEntry::Refused),
            Err(error) => Err(error).context("no fault explains this"),
        }
    }

    async fn read_plainly(&self) -> anyhow::Result<()> {
        loop {
            self.read(Fresh::Any, None).await?;
            sleep(PLAIN_PACE).await;
        }
    }

    async fn read_with_proof(&self) -> anyhow::Result<()> {
        loop {
            let now = self.now();
            match rand::random_range(0..3) {
                0 => self.read(Fresh::Linearizable, Some(now)).await?,
                1 => {
                    let allowed = STALENESS.mul_f64(CLOCK_RATE_MIN);
                    self.read(Fresh::Within(allowed), Some(now.saturating_sub(STALENESS))).await?
                }
                _ => {
                    let token = tokio::time::timeout(READ_TIMEOUT, self.cache.watchd.barrier());
                    if let Ok(Ok(token)) = token.await {
                        self.read(Fresh::AtLeast(token), Some(now)).await?
                    }
                }
            }
            sleep(PROVED_PACE).await;
        }
    }

    /// It reads the same keys, and fills them by the same query.
    async fn run_contrast(&self) -> anyhow::Result<()> {
        let Cache { config, journal, sql, .. } = self.cache;
        let Some(url) = &config.notifications else { return std::future::pending().await };
        let cache = NotifiedCache::default();
        let read = async || loop {
            let key = self.pick_key();
            let began = self.now();
            let load = async {
                Some(query(sql.clone(), journal.clone(), vec![key.to_string()]).await.ok()?.value)
            };
            if let Some(digest) = cache.get(key, load).await {
                journal.note(&JournalEntry::Notified(NotifiedRead {
                    process: std::process::id(),
                    key,
                    began,
                    digest,
                }))?;
            }
            sleep(PLAIN_PACE).await;
        };
        tokio::select! {
            never = cache.keep_listening(url) => never,
            failed = read() => failed,
            failed = read() => failed,
        }
    }

    async fn write_to_store(&self) -> anyhow::Result<()> {
        let mut writes = tokio::task::JoinSet::new();
        loop {
            for read in self.unwritten.take().into_values() {
                let late = Duration::from_millis(rand::random_range(SLOW_WRITE_MILLIS));
                for delay in [Duration::ZERO, late] {
                    let store = self.cache.store.clone();
                    let group = self.name;
                    let stopwatch = self.cache.config.stopwatch;
                    writes.spawn(async move {
                        sleep(delay).await;
                        store.write(group, read, stopwatch.now()).await
                    });
                }
            }
            while let Some(written) = writes.try_join_next() {
                written??;
            }
            sleep(STORE_PACE).await;
        }
    }
}
