//! One sink's ledger and state in a database, and the transactions that move them.
//!
//! A commit updates the sink's rows of `watchd_cursors` only where they still have its epoch, and a
//! claim locks those rows before it reads them. So a deposed instance's transaction either ends before
//! its successor reads the cursor, or is rolled back. The deposed instance may be paused for good
//! with other locks, so in PostgreSQL the successor also ends its session.

use watchd_proto::{crash_point, planted};
use watchd_sdk::sink::{Claim, Ledger, LedgerEntry, SinkError};
use watchd_sdk::{Cursor, Epoch, TableName};

use super::sqlite_files::SqliteFiles;
use super::{Access, Database, DatabaseUrl, TextRow, comma_list, literal};
use crate::{FORMAT, check_format, digest, stop};

const SINKS: &str =
    "name text PRIMARY KEY, kind text NOT NULL, format integer NOT NULL, state text";
const CURSORS: &str = "sink text, start_key text, end_key text, epoch bigint NOT NULL, \
    version text, cursor text, PRIMARY KEY (sink, start_key)";
/// The lock's number is "watchd" in ASCII. A paused instance loses its session, and so the lock.
const EXCLUSIVE: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '3s'; \
    SELECT pg_advisory_xact_lock(131260431558756)";

pub struct LedgerStore {
    url: DatabaseUrl,
    pub name: String,
    kind: &'static str,
    /// How sessions are opened, other than by a claim.
    access: Access,
    /// The PostgreSQL schema to read, in place of the one that the role would use.
    schema: Option<String>,
    database: Option<Database>,
    /// The SQLite files that the claim's session has open.
    files: Option<SqliteFiles>,
    in_transaction: bool,
    /// The claim's entries, as this session last left them.
    claimed: Vec<LedgerEntry>,
}

/// Makes a sink start again from a snapshot. An instance that is running fails its next commit.
pub async fn clear_cursors(database: &mut Database, sink: &str) -> Result<(), SinkError> {
    let sink = literal(sink);
    let sql =
        format!("UPDATE watchd_cursors SET version = NULL, cursor = NULL WHERE sink = {sink}");
    Ok(database.run(&sql).await?)
}

/// Like [`clear_cursors`], but the `kept` tables go on from where they are. Call it in a transaction.
pub async fn narrow_cursors(
    database: &mut Database,
    sink: &str,
    kept: &[TableName],
) -> Result<(), SinkError> {
    let rows = format!("sink = {}", literal(sink));
    let lock = if database.is_postgres() { "FOR UPDATE" } else { "" };
    let select = format!("SELECT cursor FROM watchd_cursors WHERE {rows} {lock}");
    for text in database.query(&select).await?.into_iter().flatten().flatten() {
        let narrowed = text.parse().ok().and_then(|cursor: Cursor| {
            let covered = kept.iter().filter(|table| cursor.span_of(table).is_some());
            let covered = Vec::from_iter(covered.cloned());
            cursor.of_whole(&covered).filter(|_| !covered.is_empty())
        });
        let change = match narrowed {
            Some(cursor) => format!("cursor = '{cursor}'"),
            None => "cursor = NULL, version = NULL".into(),
        };
        let old = literal(&text);
        database
            .run(&format!("UPDATE watchd_cursors SET {change} WHERE {rows} AND cursor = {old}"))
            .await?;
    }
    Ok(())
}

fn start_keys<'a>(entries: impl IntoIterator<Item = &'a LedgerEntry>) -> String {
    comma_list(entries.into_iter().map(|entry| literal(&hex::encode(&entry.start))))
}

fn nullable(text: Option<String>) -> String {
    text.map_or("NULL".into(), |text| literal(&text))
}

fn entry(row: &[Option<String>]) -> Option<LedgerEntry> {
    let [start, end, epoch, cursor] = row else { return None };
    Some(LedgerEntry {
        start: hex::decode(start.as_ref()?).ok()?,
        end: end.as_ref().map(hex::decode).transpose().ok()?,
        epoch: Epoch(epoch.as_ref()?.parse().ok()?),
        cursor: cursor.as_deref().map(str::parse).transpose().ok()?,
    })
}

impl LedgerStore {
    pub fn new(url: &DatabaseUrl, name: &str, kind: &'static str) -> Self {
        Self {
            url: url.clone(),
            name: name.to_owned(),
            kind,
            access: Access::Read,
            schema: None,
            database: None,
            files: None,
            in_transaction: false,
            claimed: Vec::new(),
        }
    }

    /// A store that only reads, and finds the sink whichever role it runs as.
    pub fn inspector(url: &DatabaseUrl, name: &str, kind: &'static str) -> Self {
        Self { access: Access::Inspect, ..Self::new(url, name, kind) }
    }

    /// An inspector for each set of sinks' tables that the role can read. PostgreSQL has one for each
    /// schema in which sinks keep theirs.
    pub async fn inspectors(url: &DatabaseUrl, kind: &'static str) -> Result<Vec<Self>, SinkError> {
        let mut first = Self::inspector(url, "", kind);
        let database = first.database().await?;
        if !database.is_postgres() {
            return Ok(vec![first]);
        }
        let sql = "SELECT relnamespace::regnamespace FROM pg_class \
            WHERE relname = 'watchd_sinks' AND relkind = 'r' \
              AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT') \
            ORDER BY oid";
        let schemas = database.query(sql).await?.into_iter().flatten();
        Ok(schemas.map(|schema| Self { schema, ..Self::inspector(url, "", kind) }).collect())
    }

    /// A store for another sink in the same tables, with a session of its own.
    pub fn for_sink(&self, name: &str) -> Self {
        Self {
            access: self.access,
            schema: self.schema.clone(),
            ..Self::new(&self.url, name, self.kind)
        }
    }

    /// Closing the session releases its locks.
    pub fn close_on_error<T>(&mut self, outcome: Result<T, SinkError>) -> Result<T, SinkError> {
        if outcome.is_err() {
            self.close();
        }
        outcome
    }

    /// Ends the session, which rolls its transaction back.
    pub fn close(&mut self) {
        self.database = None;
        self.in_transaction = false;
    }

    /// Returns the open session, or opens one for reading.
    pub async fn database(&mut self) -> Result<&mut Database, SinkError> {
        match &mut self.database {
            Some(database) => Ok(database),
            absent => {
                let mut database = Database::open(&self.url, self.access).await?;
                if let Some(schema) = &self.schema {
                    database.run(&format!("SET search_path = {schema}, public")).await?;
                }
                Ok(absent.insert(database))
            }
        }
    }

    /// The ledger and the sink's own state, as of one moment.
    pub async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        let outcome = self.load().await;
        self.end_read();
        self.close_on_error(outcome)
    }

    /// Closes a SQLite session: it may be an empty stand-in for a file that is created later.
    pub fn end_read(&mut self) {
        if matches!(self.url, DatabaseUrl::Sqlite(_)) {
            self.database = None;
        }
    }

    /// The names of the sinks of this kind.
    pub async fn names(&mut self) -> Result<Vec<String>, SinkError> {
        if !self.has_ledger_tables().await? {
            return Ok(Vec::new());
        }
        let sql = format!("SELECT name FROM watchd_sinks WHERE kind = '{}' ORDER BY 1", self.kind);
        Ok(self.database().await?.query(&sql).await?.into_iter().flatten().flatten().collect())
    }

    async fn has_ledger_tables(&mut self) -> Result<bool, SinkError> {
        let database = self.database().await?;
        if !database.has_table("watchd_sinks").await? {
            return Ok(false);
        }
        if let Some(format) = database.value("SELECT max(format) FROM watchd_sinks").await? {
            check_format(format.parse().unwrap_or(0), &self.url)?;
        }
        Ok(true)
    }

    pub async fn load(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        if !self.has_ledger_tables().await? {
            return Ok(Default::default());
        }
        let sql = format!(
            "SELECT kind, state, start_key, end_key, epoch, cursor \
             FROM watchd_sinks LEFT JOIN watchd_cursors ON sink = name WHERE name = {}",
            literal(&self.name)
        );
        let rows: Vec<TextRow> = self.database().await?.query(&sql).await?;
        let Self { name, url, .. } = &*self;
        if let Some(kind) = rows.first().and_then(|row| row[0].as_ref()).filter(|k| *k != self.kind)
        {
            return Err(stop(format!(
                "{name} is a `watchd {kind}` in {url}: choose another --name"
            )));
        }
        let entries = rows.iter().filter(|row| row[2].is_some()).map(|row| entry(&row[2..]));
        let damaged = || stop(format!("the rows of {name} in watchd_cursors of {url} are damaged"));
        let ledger = Ledger::new(entries.collect::<Option<_>>().ok_or_else(damaged)?)?;
        Ok((ledger, rows.first().and_then(|row| row[1].clone())))
    }

    fn session_name(&self, epoch: Epoch) -> String {
        literal(&format!("watchd sink {} {epoch}", digest(&self.name)))
    }

    /// Ends the sessions that wrote these keys before, unless the claim is itself too old.
    async fn end_deposed_sessions(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        let (ledger, _) = self.load().await?;
        ledger.clone().claim(claim)?;
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE application_name IN ({}) AND pid <> pg_backend_pid() \
               AND datname = current_database() AND usename = session_user",
            comma_list(ledger.entries_of(claim).map(|entry| self.session_name(entry.epoch)))
        );
        let database = self.database().await?;
        if database.is_postgres() {
            database.run(&sql).await?;
        }
        Ok(ledger)
    }

    /// Rolls back, and begins a short transaction that no other claim or change of shape overlaps.
    pub async fn begin_exclusive(&mut self) -> Result<&mut Database, SinkError> {
        let was_open = std::mem::take(&mut self.in_transaction);
        let database = self.database().await?;
        if was_open {
            database.run("ROLLBACK").await?;
        }
        database.run(if database.is_postgres() { EXCLUSIVE } else { "BEGIN IMMEDIATE" }).await?;
        Ok(database)
    }

    /// Locks the claim's cursors in a new session. [`Self::finish_claim`] must follow.
    pub async fn begin_claim(&mut self, claim: &Claim) -> Result<&mut Database, SinkError> {
        self.close();
        self.database = Some(Database::open(&self.url, Access::Write).await?);
        self.end_deposed_sessions(claim).await?;
        let name = literal(&self.name);
        let kind = self.kind;
        let session = self.session_name(claim.epoch());
        let database = self.database().await?;
        match database.is_postgres() {
            true => database.run(&format!("SET application_name = {session}")).await?,
            // So that readers go on during a long transaction.
            false => drop(database.value("PRAGMA journal_mode = WAL").await?),
        }
        let database = self.begin_exclusive().await?;
        database.ensure_table("watchd_sinks", SINKS).await?;
        database.ensure_table("watchd_cursors", CURSORS).await?;
        let claimed_starts = start_keys(self.end_deposed_sessions(claim).await?.entries_of(claim));
        let database = self.database().await?;
        let lock = if database.is_postgres() { "FOR UPDATE" } else { "" };
        let sql = format!(
            "SELECT 1 FROM watchd_cursors WHERE sink = {name} AND start_key IN ({claimed_starts}) {lock}"
        );
        database.query(&sql).await?;
        let insert = format!(
            "INSERT INTO watchd_sinks VALUES ({name}, '{kind}', {FORMAT}, NULL) ON CONFLICT DO NOTHING"
        );
        database.run(&insert).await?;
        Ok(database)
    }

    pub async fn finish_claim(
        &mut self,
        claim: &Claim,
    ) -> Result<(Ledger, Option<String>), SinkError> {
        let (before, state) = self.load().await?;
        let mut ledger = before.clone();
        let name = literal(&self.name);
        ledger.claim(claim)?;
        let row = |entry: &LedgerEntry| {
            format!(
                "({name}, {}, {}, {}, {}, {})",
                start_keys([entry]),
                nullable(entry.end.as_ref().map(hex::encode)),
                entry.epoch,
                nullable(entry.cursor.as_ref().map(|cursor| cursor.version().to_string())),
                nullable(entry.cursor.as_ref().map(Cursor::to_string)),
            )
        };
        let is_changed =
            |entry: &&LedgerEntry| claim.overlaps(entry) || !before.entries().contains(entry);
        let sql = format!(
            "DELETE FROM watchd_cursors WHERE sink = {name} AND start_key IN ({}); \
             INSERT INTO watchd_cursors VALUES {}; COMMIT",
            start_keys(before.entries_of(claim)),
            comma_list(ledger.entries().iter().filter(is_changed).map(row)),
        );
        self.database().await?.run(&sql).await?;
        self.claimed = ledger.entries_of(claim).cloned().collect();
        if let (DatabaseUrl::Sqlite(path), Some(Database::Sqlite(connection))) =
            (&self.url, &self.database)
        {
            self.files = Some(SqliteFiles::of(path, connection));
        }
        Ok((ledger, state))
    }

    /// Whether the claim's fence and cursors are as this instance last left them.
    pub async fn is_claim_intact(&mut self) -> Result<bool, SinkError> {
        let (ledger, _) = self.read().await?;
        Ok(self.claimed.iter().all(|entry| ledger.entries().contains(entry)))
    }

    /// Fails if the last commit went to a file that nobody will find.
    async fn check_files(&mut self) -> Result<(), SinkError> {
        if self.files.as_ref().is_none_or(SqliteFiles::are_in_place) {
            return Ok(());
        }
        // Empties the log, which SQLite would apply to whatever file is now in that place.
        self.database().await?.query("PRAGMA wal_checkpoint(TRUNCATE)").await?;
        Err(SinkError::Retry(format!("{} has been deleted or replaced", self.url)))
    }

    /// The transaction that the next commit ends.
    pub async fn transaction(&mut self) -> Result<&mut Database, SinkError> {
        let lost = || SinkError::Retry("the session with the target has ended".into());
        let database = self.database.as_mut().ok_or_else(lost)?;
        if !std::mem::replace(&mut self.in_transaction, true) {
            let is_postgres = database.is_postgres();
            database
                .run(if is_postgres {
                    "BEGIN; SET CONSTRAINTS ALL DEFERRED"
                } else {
                    "BEGIN IMMEDIATE"
                })
                .await?;
        }
        Ok(database)
    }

    /// Advances the cursor and commits. `state`, if given, replaces the sink's stored state.
    pub async fn commit(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
        state: Option<&str>,
    ) -> Result<(), SinkError> {
        let name = literal(&self.name);
        let update = |state: &str| {
            format!("UPDATE watchd_sinks SET state = {} WHERE name = {name}", literal(state))
        };
        self.commit_after(claim, cursor, Vec::from_iter(state.map(update))).await
    }

    /// Commits with a new state, for a sink that has no cursor.
    pub async fn commit_state(&mut self, claim: &Claim, state: &str) -> Result<(), SinkError> {
        crash_point!(Before, Commit);
        let name = literal(&self.name);
        // An update, so that the row stays locked against a claim.
        let fence = format!(
            "UPDATE watchd_cursors SET epoch = epoch WHERE sink = {name} AND epoch = {} RETURNING 1",
            claim.epoch()
        );
        if self.transaction().await?.query(&fence).await?.is_empty() {
            self.load().await?.0.claim(claim)?;
            return Err(SinkError::Retry("the fence in the target has been changed".into()));
        }
        let state = literal(state);
        let update = format!("UPDATE watchd_sinks SET state = {state} WHERE name = {name}; COMMIT");
        self.transaction().await?.run(&update).await?;
        crash_point!(After, Commit);
        self.in_transaction = false;
        self.check_files().await
    }

    /// `statements` go in one message with the COMMIT, so a paused instance keeps none of their locks.
    pub async fn commit_after(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
        mut statements: Vec<String>,
    ) -> Result<(), SinkError> {
        if planted!(SplitCommit) {
            // Only the cursor is left out. Without its row counts, a sync would stop before any fault.
            statements.push("COMMIT".into());
            self.transaction().await?.run(&std::mem::take(&mut statements).join("; ")).await?;
            self.in_transaction = false;
        }
        crash_point!(Before, Commit);
        let name = literal(&self.name);
        let is_unchanged = |entry: &LedgerEntry| {
            format!(
                "(start_key = {} AND end_key IS NOT DISTINCT FROM {} AND cursor IS NOT DISTINCT FROM {})",
                start_keys([entry]),
                nullable(entry.end.as_ref().map(hex::encode)),
                nullable(entry.cursor.as_ref().map(Cursor::to_string)),
            )
        };
        let advance = format!(
            "UPDATE watchd_cursors SET version = '{}', cursor = '{cursor}' \
             WHERE sink = {name} AND epoch = {} AND ({}) RETURNING 1",
            cursor.version(),
            claim.epoch(),
            Vec::from_iter(self.claimed.iter().map(is_unchanged)).join(" OR "),
        );
        if self.transaction().await?.query(&advance).await?.len() != self.claimed.len() {
            self.load().await?.0.claim(claim)?;
            return Err(SinkError::Retry("the cursor in the target has been changed".into()));
        }
        statements.push("COMMIT".into());
        self.transaction().await?.run(&statements.join("; ")).await?;
        crash_point!(After, Commit);
        self.in_transaction = false;
        self.claimed.iter_mut().for_each(|entry| entry.cursor = Some(cursor.clone()));
        self.check_files().await
    }
}
