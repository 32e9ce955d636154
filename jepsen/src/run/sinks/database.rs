//! A sink's PostgreSQL or SQLite database, read with none of the sinks' code.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags};
use tokio::task::block_in_place;
use tokio_postgres::SimpleQueryMessage;
use watchd_proto::{KeyCodec, pb};

use crate::history::Version;
use crate::history::sinks::SinkWrite;
use crate::run::session::Session;

const SQLITE_BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// The rows that are there already count as claims of backend 0. The trigger is enabled always,
/// since a sink's session fires no ordinary one. Clearing the cursors is no commit: any session may
/// do that, under no claim, and it only leads to a snapshot.
const AUDIT: &str = "
    CREATE TABLE audit (
        turn bigserial, backend int, start_key text, end_key text, epoch bigint, is_commit boolean);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.epoch = OLD.epoch AND NEW.cursor IS NULL THEN RETURN NULL; END IF;
        INSERT INTO public.audit VALUES (DEFAULT, pg_backend_pid(), NEW.start_key, NEW.end_key, NEW.epoch,
            NEW.epoch IS NOT DISTINCT FROM OLD.epoch);
        RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER INSERT OR UPDATE ON watchd_cursors FOR EACH ROW EXECUTE FUNCTION audit();
    ALTER TABLE watchd_cursors ENABLE ALWAYS TRIGGER audit;
    INSERT INTO audit (backend, start_key, end_key, epoch, is_commit)
        SELECT 0, start_key, end_key, epoch, false FROM watchd_cursors";

/// The fence and the cursor that a target stores for some keys.
#[derive(Clone, PartialEq)]
pub struct StoredCursor {
    pub keys: Range<i64>,
    pub epoch: u64,
    pub version: Option<Version>,
}

pub enum Database {
    Postgres(Session),
    /// It is opened at the first query, since the sink makes the file.
    Sqlite(PathBuf, Mutex<Option<Connection>>),
}

pub fn version_of(text: &str) -> anyhow::Result<Version> {
    Ok(text.parse::<watchd_sdk::Version>()?.into())
}

fn keys_of(start: Option<String>, end: Option<String>) -> anyhow::Result<Range<i64>> {
    let number = |key: String| -> anyhow::Result<i64> {
        let values = KeyCodec::of_kinds(&[pb::Kind::Integer]).describe(&hex::decode(key)?)?;
        Ok(values.first().map_or(Ok(i64::MIN), |value| value.parse())?)
    };
    Ok(start.map_or(Ok(i64::MIN), number)?..end.map_or(Ok(i64::MAX), number)?)
}

pub fn integer<T: std::str::FromStr>(text: Option<String>) -> anyhow::Result<T> {
    let parsed = text.as_deref().and_then(|text| text.parse().ok());
    parsed.with_context(|| format!("the target has {text:?} in place of a number"))
}

impl Database {
    /// Each of the `columns` comes as text.
    pub async fn select<const N: usize>(
        &self,
        columns: [&str; N],
        from: &str,
    ) -> anyhow::Result<Vec<[Option<String>; N]>> {
        let columns = columns.map(|column| format!("CAST(t.{column} AS text) AS _{column}"));
        self.query(&format!("SELECT {} FROM {from}", columns.join(", "))).await
    }

    async fn query<const N: usize>(&self, sql: &str) -> anyhow::Result<Vec<[Option<String>; N]>> {
        match self {
            Self::Postgres(session) => {
                let texts = |message| match message {
                    SimpleQueryMessage::Row(row) => {
                        Some(std::array::from_fn(|at| row.get(at).map(str::to_owned)))
                    }
                    _ => None,
                };
                let messages = session.client().await?.simple_query(sql).await?;
                Ok(messages.into_iter().filter_map(texts).collect())
            }
            Self::Sqlite(path, connection) => block_in_place(|| {
                let mut slot = connection.lock();
                let connection = match &mut *slot {
                    Some(connection) => connection,
                    None => {
                        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE;
                        let opened = Connection::open_with_flags(path, flags)?;
                        opened.busy_timeout(SQLITE_BUSY_TIMEOUT)?;
                        slot.insert(opened)
                    }
                };
                let mut statement = connection.prepare(sql)?;
                let rows = statement.query_map([], |row| {
                    let mut texts = [const { None }; N];
                    for (at, text) in texts.iter_mut().enumerate() {
                        *text = row.get(at)?;
                    }
                    Ok(texts)
                })?;
                Ok(rows.collect::<Result<_, _>>()?)
            }),
        }
    }

    /// Until [`Self::commit`], every query sees the same moment.
    pub async fn begin(&self) -> anyhow::Result<()> {
        let begin = match self {
            Self::Postgres(_) => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            Self::Sqlite(..) => "BEGIN",
        };
        self.query::<0>(begin).await.map(drop)
    }

    pub async fn commit(&self) -> anyhow::Result<()> {
        self.query::<0>("COMMIT").await.map(drop)
    }

    pub async fn cursors(&self) -> anyhow::Result<Vec<StoredCursor>> {
        let cursor = |[start, end, epoch, version]: [Option<String>; 4]| {
            let version = version.as_deref().map(version_of).transpose()?;
            Ok(StoredCursor { keys: keys_of(start, end)?, epoch: integer(epoch)?, version })
        };
        let rows = self.select(["start_key", "end_key", "epoch", "version"], "watchd_cursors t");
        rows.await?.into_iter().map(cursor).collect()
    }

    /// Makes PostgreSQL record each later claim and commit.
    pub async fn start_audit(&self) -> anyhow::Result<()> {
        self.query::<0>(AUDIT).await.map(drop)
    }

    /// A commit leaves its row's epoch as it is, whoever makes it. So it is given the epoch that
    /// its own session's claim had stored.
    pub async fn audited(&self, sink: &str) -> anyhow::Result<Vec<SinkWrite>> {
        let columns = ["backend", "start_key", "end_key", "epoch", "is_commit"];
        let mut claims = HashMap::<(u32, i64), u64>::new();
        let mut writes = Vec::new();
        for row in self.select(columns, "audit t ORDER BY turn").await? {
            let [backend, start, end, epoch, is_commit] = row;
            let backend = integer(backend)?;
            let keys = keys_of(start, end)?;
            let is_commit = is_commit.as_deref() == Some("true");
            let mut epoch = integer(epoch)?;
            if is_commit {
                let claim = [backend, 0].into_iter().find_map(|by| claims.get(&(by, keys.start)));
                epoch = *claim.context("a sink committed keys that it had not claimed")?;
            } else {
                claims.insert((backend, keys.start), epoch);
            }
            writes.push(SinkWrite { sink: sink.into(), keys, epoch, is_commit });
        }
        Ok(writes)
    }
}
