//! Two sinks of two `watchd sync` processes each, and what their targets show.

pub mod nemesis;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_postgres::Client;
use watchd_node::source::scratch::ScratchPostgres;
use watchd_proto::{KeyCodec, pb};

use super::session::Session;
use super::testbed::Testbed;
use super::workload::{KEYS, TABLES};
use crate::history::{
    Digest, Habit, History, Log, Read, SinkWrite, Span, Stopwatch, Value, Version,
};

/// Each has a database of its name. The second shares its ranges.
pub const SINKS: [(&str, [&str; 2]); 2] =
    [("whole", ["whole-0", "whole-1"]), ("sharded", ["sharded-0", "sharded-1"])];
/// A sharded sink is judged in windows of this many keys, each within one of its ranges.
pub const WINDOW: i64 = 25;
const LOOK_PACE: Duration = Duration::from_millis(80);
const FENCED_OFF: &str = "has fenced this instance off";

/// A claim is entered with its own epoch. A commit is with that of the session, whatever the row says.
const AUDIT: &str = "
    CREATE TABLE audit (turn bigserial, start_key text, end_key text, epoch bigint, is_commit boolean);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO audit VALUES (DEFAULT, NEW.start_key, NEW.end_key, CASE TG_OP
            WHEN 'UPDATE' THEN split_part(current_setting('application_name'), ' ', 4)::bigint
            ELSE NEW.epoch END, TG_OP = 'UPDATE');
        RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER INSERT OR UPDATE ON watchd_cursors FOR EACH ROW EXECUTE FUNCTION audit()";

/// By window.
type Logs = Arc<Mutex<BTreeMap<i64, Log<Read>>>>;

pub struct Sinks {
    targets: Vec<(&'static str, Session, Logs)>,
    lookers: JoinSet<anyhow::Result<()>>,
    _server: ScratchPostgres,
}

/// A sink advertises its host and its process id.
pub fn is_process(address: &str, pid: u32) -> bool {
    address.ends_with(&format!("/{pid}"))
}

fn keys_of(start: &str, end: Option<&str>) -> anyhow::Result<Range<i64>> {
    let number = |key: &str| -> anyhow::Result<i64> {
        let values = KeyCodec::of_kinds(&[pb::Kind::Integer]).describe(&hex::decode(key)?)?;
        Ok(values.first().map_or(Ok(i64::MIN), |value| value.parse())?)
    };
    Ok(number(start)?..end.map_or(Ok(i64::MAX), number)?)
}

/// Each range's keys, and its version if it has one.
async fn cursors(target: &Client) -> anyhow::Result<Vec<(Range<i64>, Option<Version>)>> {
    let rows = target.query("SELECT start_key, end_key, version FROM watchd_cursors", &[]).await?;
    let cursor = |row: &tokio_postgres::Row| {
        let version = row.get::<_, Option<&str>>(2).map(str::parse::<watchd_sdk::Version>);
        Ok((keys_of(row.get(0), row.get(1))?, version.transpose()?.map(Version::from)))
    };
    rows.iter().map(cursor).collect()
}

fn covers(keys: &Range<i64>, window: &Range<i64>) -> bool {
    keys.start <= window.start && window.end <= keys.end
}

/// Reads cursors and rows in one transaction, again and again.
async fn look(session: Session, logs: Logs, stopwatch: Stopwatch) -> anyhow::Result<()> {
    let target = session.client().await?;
    loop {
        target.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
        let (cursors, mut rows) = (cursors(&target).await?, Vec::new());
        for (table, name) in TABLES.iter().enumerate() {
            for row in target.query(&format!("SELECT id, stamp, pad FROM {name}"), &[]).await? {
                rows.push((table, row.try_get(0)?, Value::of(row.try_get(1)?, row.try_get(2)?)));
            }
        }
        target.batch_execute("COMMIT").await?;
        for log in logs.lock().values_mut() {
            let (window, mut digest) = (&log.spans[0].keys, Digest::default());
            let holder = cursors.iter().find(|(keys, _)| covers(keys, window));
            let Some(version) = holder.and_then(|(_, version)| *version) else { continue };
            let inside = rows.iter().filter(|(_, key, _)| window.contains(key));
            inside.for_each(|(table, key, value)| digest.add(*table, *key, *value));
            log.entries.push((stopwatch.now(), Read { version, digest, as_of: None }));
        }
        tokio::time::sleep(LOOK_PACE).await;
    }
}

impl Sinks {
    /// Returns once both targets are filled.
    pub async fn start(bed: &mut Testbed, root: &Path) -> anyhow::Result<Self> {
        let server = ScratchPostgres::start(&[("fsync", "off")]).await?;
        let (mut targets, mut lookers) = (Vec::new(), JoinSet::new());
        let url = |sink| format!("{}?dbname={sink}", server.url().trim_end_matches("/postgres"));
        for (sink, instances) in SINKS {
            server.client().await?.batch_execute(&format!("CREATE DATABASE {sink}")).await?;
            let (url, endpoints) = (url(sink), bed.endpoints());
            let mut arguments =
                vec!["sync", "--into", &url, "--name", sink, "--endpoint", &endpoints];
            arguments.extend(TABLES.into_iter().chain((sink == "sharded").then_some("--sharded")));
            for instance in instances {
                bed.start_sink(instance, &arguments, root).await?;
            }
        }
        for (sink, _) in SINKS {
            let session = Session::new(&url(sink));
            let target = session.client().await?;
            let is_filled = |all: &Vec<(_, Option<_>)>| {
                !all.is_empty() && all.iter().all(|(_, at)| at.is_some())
            };
            let filled = async || cursors(&target).await.ok().filter(is_filled);
            let ranges = crate::eventually("the sinks have filled their targets", filled).await?;
            target.batch_execute(AUDIT).await?;
            let windows = match sink {
                "sharded" => {
                    Vec::from_iter(KEYS.step_by(WINDOW as usize).map(|key| key..key + WINDOW))
                }
                _ => vec![Span::ALL_KEYS],
            };
            let log = |keys: Range<i64>| {
                let spans =
                    (0..TABLES.len()).map(|table| Span { table, keys: keys.clone() }).collect();
                let client =
                    if keys == Span::ALL_KEYS { sink.into() } else { format!("{sink} {keys:?}") };
                (keys.start, Log { client, habit: Habit::Stays, spans, entries: Vec::new() })
            };
            let whole = windows
                .into_iter()
                .filter(|window| ranges.iter().any(|(keys, _)| covers(keys, window)));
            let logs = Logs::new(Mutex::new(whole.map(log).collect()));
            lookers.spawn(look(Session::new(&url(sink)), logs.clone(), bed.stopwatch));
            targets.push((sink, session, logs));
        }
        Ok(Self { targets, lookers, _server: server })
    }

    pub fn check_all_have(&self, goal: Version) -> anyhow::Result<()> {
        for (.., logs) in &self.targets {
            for log in logs.lock().values() {
                let has = log.entries.last().is_some_and(|(_, read)| read.version.has(goal));
                ensure!(has, "the target of {} has not reached {:x}", log.client, goal.lsn);
            }
        }
        Ok(())
    }

    pub async fn stop(mut self, bed: &mut Testbed, history: &mut History) -> anyhow::Result<()> {
        if let Some(ended) = self.lookers.try_join_next() {
            ended?.context("a target could not be read")?;
        }
        history.sinks_fenced_off = bed.stop_sinks().matches(FENCED_OFF).count();
        for (sink, session, logs) in &self.targets {
            history.sinks.extend(std::mem::take(&mut *logs.lock()).into_values());
            let audit = "SELECT start_key, end_key, epoch, is_commit FROM audit ORDER BY turn";
            for row in session.client().await?.query(audit, &[]).await? {
                let (keys, epoch) = (keys_of(row.get(0), row.get(1))?, row.get::<_, i64>(2) as u64);
                history.sink_writes.push(SinkWrite {
                    sink: (*sink).into(),
                    keys,
                    epoch,
                    is_commit: row.get(3),
                });
            }
        }
        Ok(())
    }
}
