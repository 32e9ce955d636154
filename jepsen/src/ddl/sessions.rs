//! The application's sessions. They run one statement at a time, and tell the oracle of each commit.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use tokio_postgres::SimpleQueryMessage;

use super::catalog::{Catalog, Connection};
use super::oracle::{Commit, Effects, Op, Oracle, Write};
use super::row::row_of;

pub const SESSIONS: usize = 3;
/// For a lock whose holder cannot move until the statement ends: another session, or a halted node.
const LOCK_TIMEOUT_BRIEF: &str = "30ms";
const LOCK_TIMEOUT_LONG: &str = "10s";
const DETACH_POLL: Duration = Duration::from_millis(2);

/// A line of a round's transcript.
pub struct Line {
    pub at: Duration,
    /// `None` for what is not SQL.
    pub session: Option<usize>,
    pub text: String,
    pub error: Option<String>,
    /// The transaction that it committed.
    pub xid: Option<u64>,
}

#[derive(Default)]
struct Transaction {
    effects: Effects,
    /// For each savepoint, how many writes came before it.
    savepoints: Vec<usize>,
}

pub struct Sessions {
    connections: Vec<Connection>,
    open: [Option<Transaction>; SESSIONS],
    /// Keeps a concurrent detach between its two transactions.
    blocker: Connection,
    oracle: Oracle,
    began: Instant,
    lines: Vec<Line>,
    pub is_watchd_hindered: bool,
}

impl Sessions {
    pub async fn open(url: &str) -> anyhow::Result<Self> {
        Ok(Self {
            connections: try_join_all((0..SESSIONS).map(|_| Connection::open(url))).await?,
            open: Default::default(),
            blocker: Connection::open(url).await?,
            oracle: Oracle::begin(url).await?,
            began: Instant::now(),
            lines: Vec::new(),
            is_watchd_hindered: false,
        })
    }

    pub fn note(&mut self, text: &str) {
        self.log(None, text, None);
    }

    fn log(&mut self, session: Option<usize>, text: &str, error: Option<String>) {
        let at = self.began.elapsed();
        self.lines.push(Line { at, session, text: text.to_owned(), error, xid: None });
    }

    pub async fn catalog(&self, session: usize) -> anyhow::Result<Catalog> {
        self.connections[session].catalog().await
    }

    pub fn is_open(&self, session: usize) -> bool {
        self.open[session].is_some()
    }

    fn transaction(&mut self, session: usize) -> anyhow::Result<&mut Transaction> {
        self.open[session].as_mut().context("the session has no transaction")
    }

    async fn set_lock_timeout(&self, session: usize) -> anyhow::Result<()> {
        let has_rival = (0..SESSIONS).any(|other| other != session && self.is_open(other));
        let is_brief = has_rival || self.is_watchd_hindered;
        let timeout = if is_brief { LOCK_TIMEOUT_BRIEF } else { LOCK_TIMEOUT_LONG };
        let set = format!("SET lock_timeout = '{timeout}'");
        Ok(self.connections[session].sql.batch_execute(&set).await?)
    }

    /// `None` if PostgreSQL rejects it.
    async fn attempt(
        &mut self,
        session: usize,
        sql: &str,
    ) -> anyhow::Result<Option<Vec<SimpleQueryMessage>>> {
        let outcome = self.connections[session].sql.simple_query(sql).await;
        self.log(Some(session), sql, rejection(&outcome)?);
        Ok(outcome.ok())
    }

    async fn control(&mut self, session: usize, sql: &str) -> anyhow::Result<()> {
        ensure!(self.attempt(session, sql).await?.is_some(), "{sql} failed");
        Ok(())
    }

    /// Does nothing in an open transaction.
    pub async fn begin(&mut self, session: usize) -> anyhow::Result<()> {
        if !self.is_open(session) {
            self.control(session, "BEGIN").await?;
            self.open[session] = Some(Transaction::default());
        }
        Ok(())
    }

    /// Runs `sql` in the session's transaction. If PostgreSQL rejects it, that is rolled back to its
    /// last savepoint, or else as a whole. It returns `tableoid, *` of the rows that it writes, or nothing.
    pub async fn execute(&mut self, session: usize, sql: &str, is_ddl: bool) -> anyhow::Result<()> {
        self.begin(session).await?;
        self.set_lock_timeout(session).await?;
        let Some(messages) = self.attempt(session, sql).await? else {
            return self.roll_back(session).await;
        };
        self.transaction(session)?.effects.has_ddl |= is_ddl;
        let op = match sql.split(' ').next() {
            _ if is_ddl => return Ok(()),
            Some("INSERT") => Op::Insert,
            Some("UPDATE") => Op::Update,
            _ => Op::Delete,
        };
        let catalog = self.catalog(session).await?;
        for message in messages {
            let SimpleQueryMessage::Row(row) = message else { continue };
            let oid = row.get(0).context("a write returns its table")?;
            let leaf = catalog.with_oid(oid.parse()?).context("a write has a table")?;
            if !leaf.is_unlogged {
                let tables = catalog.lineage(leaf).map(|table| table.oid).collect();
                let columns = row.columns().iter().enumerate().skip(1);
                let row = row_of(columns.map(|(index, column)| (column.name(), row.get(index))));
                self.transaction(session)?.effects.writes.push(Write { op, row, tables });
            }
        }
        Ok(())
    }

    /// Begins a transaction that has an id, as after a write, and no lock.
    pub async fn begin_early(&mut self, session: usize) -> anyhow::Result<()> {
        self.begin(session).await?;
        self.control(session, "SELECT pg_current_xact_id()").await
    }

    pub async fn savepoint(&mut self, session: usize) -> anyhow::Result<()> {
        self.begin(session).await?;
        let transaction = self.transaction(session)?;
        transaction.savepoints.push(transaction.effects.writes.len());
        self.control(session, "SAVEPOINT s").await
    }

    /// To the last savepoint, or else the whole transaction.
    pub async fn roll_back(&mut self, session: usize) -> anyhow::Result<()> {
        let Some(transaction) = &mut self.open[session] else { return Ok(()) };
        if let Some(writes) = transaction.savepoints.pop() {
            transaction.effects.writes.truncate(writes);
            self.control(session, "ROLLBACK TO s; RELEASE s").await?;
        } else {
            self.open[session] = None;
            self.control(session, "ROLLBACK").await?;
        }
        self.oracle.read_unknown().await
    }

    /// Does nothing if no transaction is open.
    pub async fn commit(&mut self, session: usize) -> anyhow::Result<()> {
        let Some(Transaction { effects, .. }) = self.open[session].take() else { return Ok(()) };
        let query = "SELECT pg_current_xact_id_if_assigned()::text::int8, ARRAY(\
                     SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND relation > 0)";
        let row = self.connections[session].sql.query_one(query, &[]).await?;
        self.control(session, "COMMIT").await?;
        match row.get::<_, Option<i64>>(0) {
            Some(xid) => {
                self.record(Effects { xid: xid as u64, locked: row.get(1), ..effects }).await
            }
            None => self.oracle.read_unknown().await,
        }
    }

    async fn record(&mut self, effects: Effects) -> anyhow::Result<()> {
        self.lines.last_mut().context("a commit has a line")?.xid = Some(effects.xid);
        self.oracle.record(effects).await
    }

    /// Runs, outside a transaction, a statement that changes no row.
    pub async fn maintain(&mut self, session: usize, sql: &str) -> anyhow::Result<()> {
        self.commit(session).await?;
        self.set_lock_timeout(session).await?;
        self.attempt(session, sql).await.map(drop)
    }

    /// The statement commits twice, and the oracle must read the tables between the two. So a lock
    /// on the parent keeps it waiting there, until it is cancelled or let through.
    pub async fn detach_concurrently(
        &mut self,
        session: usize,
        parent: &str,
        partition: &str,
        is_left_pending: bool,
    ) -> anyhow::Result<()> {
        self.commit(session).await?;
        self.set_lock_timeout(session).await?;
        let sql = format!("ALTER TABLE {parent} DETACH PARTITION {partition} CONCURRENTLY");
        let block = format!("BEGIN; LOCK ONLY {parent} IN ACCESS SHARE MODE NOWAIT");
        let was_pending = self.pending_xid(partition).await?.is_some();
        // There, pgoutput crashes the server at a change to a partition that is being detached.
        let crashes = "SELECT FROM pg_publication WHERE puballtables AND pubviaroot";
        let would_crash = self.blocker.sql.query_opt(crashes, &[]).await?.is_some();
        if was_pending || would_crash || self.blocker.sql.batch_execute(&block).await.is_err() {
            return Ok(self.blocker.sql.batch_execute("ROLLBACK").await?);
        }
        // The task takes the connection, so that the statement goes on while the oracle reads.
        let connection = self.connections.remove(session);
        let cancel = connection.sql.cancel_token();
        let statement = sql.clone();
        let task = tokio::spawn(async move {
            let outcome = connection.sql.batch_execute(&statement).await;
            (connection, outcome)
        });
        while !task.is_finished() && self.pending_xid(partition).await?.is_none() {
            tokio::time::sleep(DETACH_POLL).await;
        }
        if let Some(xid) = self.pending_xid(partition).await? {
            self.log(Some(session), &format!("{sql} -- its first transaction"), None);
            // What is not committed by now was never in the parent.
            self.open.iter_mut().flatten().for_each(|open| open.effects.writes.clear());
            self.record(Effects { xid, has_ddl: true, ..Effects::default() }).await?;
        }
        // Otherwise it ends at its own brief timeout, which a late cancel could outlive.
        let is_waiting = self.open.iter().all(Option::is_none) && !self.is_watchd_hindered;
        if !is_left_pending {
            self.blocker.sql.batch_execute("ROLLBACK").await?;
        } else if is_waiting && !task.is_finished() {
            cancel.cancel_query(tokio_postgres::NoTls).await?;
        }
        let (connection, outcome) = task.await?;
        self.connections.insert(session, connection);
        if is_left_pending {
            self.blocker.sql.batch_execute("ROLLBACK").await?;
        }
        self.log(Some(session), &sql, rejection(&outcome)?);
        if outcome.is_err() {
            return Ok(());
        }
        let query = "SELECT xmin::text::int8 FROM pg_class WHERE oid = to_regclass($1)";
        let xid = self.blocker.sql.query_one(query, &[&partition]).await?.get::<_, i64>(0) as u64;
        self.record(Effects { xid, has_ddl: true, ..Effects::default() }).await
    }

    /// The transaction that began to detach `partition`, if none has finished that.
    async fn pending_xid(&self, partition: &str) -> anyhow::Result<Option<u64>> {
        let query = "SELECT xmin::text::int8 FROM pg_inherits \
                     WHERE inhrelid = to_regclass($1) AND inhdetachpending";
        let row = self.blocker.sql.query_opt(query, &[&partition]).await?;
        Ok(row.map(|row| row.get::<_, i64>(0) as u64))
    }

    /// Rolls back what is open, and gives the transcript and the commits.
    pub async fn finish(self) -> anyhow::Result<(Vec<Line>, Vec<Commit>)> {
        drop(self.connections);
        Ok((self.lines, self.oracle.finish().await?))
    }
}

/// PostgreSQL's reason for rejecting a statement. Any other failure is an error.
fn rejection<T>(outcome: &Result<T, tokio_postgres::Error>) -> anyhow::Result<Option<String>> {
    let Err(error) = outcome else { return Ok(None) };
    let rejection = error.as_db_error().with_context(|| format!("a session failed: {error}"))?;
    Ok(Some(rejection.message().to_owned()))
}
