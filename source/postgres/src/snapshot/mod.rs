//! Copying a table as it was at an exact version.
//!
//! A new slot exports a snapshot that holds exactly the commits up to its consistent point S, and
//! the feed carries exactly those after any point. So rows from this snapshot, followed by the
//! feed's events after S, miss nothing and repeat nothing, provided that the feed was joined first.
//!
//! DDL is not MVCC-safe, though. After TRUNCATE or a rewrite the snapshot would see an empty table,
//! and after ATTACH a partition that it did not have. We lock the table, and then check that its files
//! and its definition are still those of the snapshot.

mod commits;
mod definitions;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::{Client, CopyOutStream};
use watchd_proto::{
    Batch, BatchBuilder, Cell, Cells, Header, KeyCodec, KeyRange, Lsn, Malformed, TableName, pb,
};
use watchd_source::{Rows, Snapshot, SourceError, TableChange, TableDescription, async_trait};

use self::definitions::Definitions;
use crate::catalog::{CatalogReader, Description, Fingerprint, fingerprint_of};
use crate::failover::{Kinship, identify};
use crate::settings::PostgresSource;
use crate::slot::{self, Purpose};
use crate::wire::{ConnectionConfig, PostgresError, copy_text, quote_ident, quote_literal};

/// A table that stays locked is tried again later, so that it does not keep others from their turn.
const LOCK_TIMEOUT: &str = "2s";

/// How long a read that gives way may keep another session waiting.
const BLOCKING_MAX: Duration = Duration::from_secs(1);

const BLOCKED: &str =
    "SELECT pid FROM pg_locks WHERE NOT granted AND $1 = ANY (pg_blocking_pids(pid)) LIMIT 1";
const FILES_UNCHANGED: &str = "
    SELECT to_regclass($1)::oid = $2 AND bool_and(pg_relation_filenode(oid) IS NOT DISTINCT FROM nullif(relfilenode, 0))
    FROM pg_class WHERE oid = ANY ($3)";
pub(super) const FILTER: &str = "
    SELECT pg_get_expr(prqual, prrelid) FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
    WHERE pubname = $1 AND prrelid = $2";
const ROWS_ESTIMATE: &str = "SELECT coalesce(sum(reltuples), 0)::int8 FROM pg_class WHERE oid = ANY ($1) AND relkind = 'r' AND reltuples > 0";

/// A session in which the source stands still.
pub struct ExportedSnapshot {
    lsn: Lsn,
    run: u64,
    sql: Client,
    source: PostgresSource,
}

impl ExportedSnapshot {
    /// `waiting` is told what keeps the snapshot from being taken.
    pub async fn open(
        source: &PostgresSource,
        expected: &pb::SourceIdentity,
        waiting: impl Fn(String) + Sync,
    ) -> Result<Self, PostgresError> {
        let source = &source.on_primary(Some(expected), &[]).await?;
        let (sql, mut replication) =
            tokio::try_join!(source.connection.sql(), source.connection.replication())?;
        source.examine(&sql).await?;
        let found = identify(&mut replication, &source.publication).await?;
        if Kinship::of(&found, expected, &[]) != Kinship::Same {
            return Err(PostgresError::transient(
                "this node reaches another server, database or publication than the reader does: \
                 give every node the same --postgres and --publication",
            ));
        }
        let name = format!("{}{:016x}", slot::SEED_PREFIX, rand::random::<u64>());
        let (lsn, snapshot) =
            slot::create(&mut replication, &sql, (&name, Purpose::Snapshot), &waiting).await?;
        let snapshot = quote_literal(&snapshot);
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        sql.batch_execute(&format!(
            "{begin}; SET TRANSACTION SNAPSHOT {snapshot}; SET lock_timeout = '{LOCK_TIMEOUT}'"
        ))
        .await?;
        // From here on the copy holds back no WAL, however long it takes.
        replication.query(&format!("DROP_REPLICATION_SLOT {}", quote_ident(&name))).await?;
        commits::wait(&sql, waiting).await?;
        Ok(Self { lsn, run: slot::run(&sql).await?, sql, source: source.clone() })
    }

    async fn pid(&self) -> Result<i32, PostgresError> {
        Ok(self.sql.query_one("SELECT pg_backend_pid()", &[]).await?.get(0))
    }

    /// Runs `read`, and releases the locks that it took. If someone waits for those, it ends the session instead.
    async fn giving_way<T>(
        &self,
        read: impl Future<Output = Result<T, PostgresError>>,
    ) -> Result<T, PostgresError> {
        let pid = self.pid().await?;
        self.sql.batch_execute("SAVEPOINT unlocked").await?;
        let result = tokio::select! {
            biased;
            Err(why) = end_when_blocking(self.source.connection.clone(), pid) => return Err(why),
            result = read => result?,
        };
        self.sql.batch_execute("ROLLBACK TO unlocked").await?;
        Ok(result)
    }

    /// Starts to copy at least the rows in `ranges` of a table that is known as `known`.
    async fn start_copy(
        &self,
        name: &TableName,
        known: &Fingerprint,
        ranges: &[KeyRange],
    ) -> Result<TableCopy, PostgresError> {
        let sql = &self.sql;
        let changed = || changed(name);
        sql.batch_execute(&format!("SELECT FROM {} LIMIT 0", known.relation(name))).await?;
        let listing =
            CatalogReader::prepare(sql, &self.source).await?.read(sql, Some(known.oid)).await?;
        let table = (listing.tables)
            .get(name)
            .and_then(|table| table.fingerprint.clone().ok())
            .ok_or_else(changed)?;
        let relations: Vec<u32> = table.storage.keys().copied().collect();
        let unchanged =
            sql.query_one(FILES_UNCHANGED, &[&name.quoted(), &table.oid, &relations]).await?;
        // The reader finds whatever else has happened, and then has the rows loaded again.
        let is_known = match known.classify(&table, true) {
            TableChange::None | TableChange::Harmless | TableChange::Unknown(_) => true,
            TableChange::Repair(it) => !it.is_certain && it.missed() == pb::Missed::Unspecified,
            TableChange::Replaced(_) | TableChange::Breaking(_) => false,
        };
        if !is_known
            || known.schema() != table.schema()
            || unchanged.get::<_, Option<bool>>(0) != Some(true)
        {
            return Err(changed());
        }

        let schema = table.schema();
        let codec = KeyCodec::new(&schema)?;
        let mut conditions = Vec::from_iter(key_condition(&codec, ranges));
        if table.filtered {
            conditions.push(
                sql.query_one(FILTER, &[&self.source.publication, &table.oid]).await?.try_get(0)?,
            );
        }
        let narrowed: String =
            conditions.iter().map(|condition| format!(" AND ({condition})")).collect();
        let rows_estimate =
            sql.query_one(ROWS_ESTIMATE, &[&relations]).await?.get::<_, i64>(0) as u64;
        let columns = table.column_list(0..table.columns.len());
        let query = format!(
            "COPY (SELECT {columns} FROM {} WHERE true{narrowed}) TO STDOUT",
            table.relation(name)
        );
        let relations = Definitions::of_relations(sql, &table).await?;
        let types = Definitions::of_types(sql, &table).await?;
        let lines = Some(Box::pin(sql.copy_out(&query).await?));
        let source = &self.source.connection;
        if !relations.are_current(source).await? {
            return Err(changed());
        }
        let types = types.map(|types| (types, source.clone()));
        Ok(TableCopy {
            name: name.clone(),
            schema,
            fingerprint: table,
            yielding: JoinSet::new(),
            rows_estimate,
            codec,
            lines,
            types,
        })
    }
}

#[async_trait]
impl Snapshot for ExportedSnapshot {
    fn position(&self) -> Lsn {
        self.lsn
    }

    fn run(&self) -> u64 {
        self.run
    }

    async fn copy(
        &self,
        name: &TableName,
        known: &dyn TableDescription,
        ranges: &[KeyRange],
        gives_way: bool,
    ) -> Result<Box<dyn Rows>, SourceError> {
        let mut yielding = JoinSet::new();
        if gives_way {
            yielding.spawn(end_when_blocking(self.source.connection.clone(), self.pid().await?));
        }
        let copy = self.start_copy(name, fingerprint_of(known), ranges).await;
        Ok(Box::new(TableCopy { yielding, ..copy.map_err(of_read)? }))
    }

    async fn scan(
        &self,
        name: &TableName,
        known: &dyn TableDescription,
        visit: &mut (dyn FnMut(Batch) + Send),
    ) -> Result<Arc<dyn TableDescription>, SourceError> {
        let read = async {
            let mut copy =
                self.start_copy(name, fingerprint_of(known), &[KeyRange::default()]).await?;
            while let Some(rows) = copy.read().await? {
                visit(rows);
            }
            let table =
                Description::of_snapshot(&copy.fingerprint, fingerprint_of(known), self.lsn);
            Ok(Arc::new(table) as Arc<dyn TableDescription>)
        };
        self.giving_way(read).await.map_err(of_read)
    }
}

/// Every query on a table would queue behind a session that waits for our locks on it.
async fn end_when_blocking(
    source: ConnectionConfig,
    pid: i32,
) -> Result<Infallible, PostgresError> {
    tokio::time::sleep(BLOCKING_MAX).await;
    let monitor = source.sql().await?;
    loop {
        if let Some(blocked) = monitor.query_opt(BLOCKED, &[&pid]).await? {
            // Dropping the client would not do: its connection reads a COPY to the end first.
            monitor.execute("SELECT pg_terminate_backend($1)", &[&pid]).await?;
            let blocked: i32 = blocked.get(0);
            return Err(PostgresError::transient(format!(
                "it gave way to PostgreSQL pid {blocked}, which needs a lock on the table"
            )));
        }
        tokio::time::sleep(BLOCKING_MAX).await;
    }
}

fn changed(name: &TableName) -> PostgresError {
    PostgresError::transient(format!("{name} changed while its snapshot was being taken"))
}

/// SQLSTATE class 22 is bad data, such as bytes that cannot be converted to UTF-8.
fn of_read(error: PostgresError) -> SourceError {
    match error.code().is_some_and(|code| code.starts_with("22")) {
        true => SourceError::BadRow(format!(
            "PostgreSQL cannot send one of its rows: {error}. Correct or delete that row"
        )),
        false => error.into(),
    }
}

/// A condition that every key in `ranges` meets, if SQL orders the first key column as we do.
fn key_condition(codec: &KeyCodec, ranges: &[KeyRange]) -> Option<String> {
    let column =
        codec.columns().first().filter(|column| !column.array && column.type_name != "oid")?;
    let cast = match column.kind() {
        pb::Kind::Integer => "int8",
        pb::Kind::Uuid => "uuid",
        _ => return None,
    };
    let bound = |operator: &str, key: Option<&watchd_proto::Key>| {
        let value = key.and_then(|key| codec.describe(&key.0).ok()?.into_iter().next());
        value.map_or("true".into(), |value| {
            format!("{} {operator} {}::{cast}", quote_ident(&column.name), quote_literal(&value))
        })
    };
    let each = ranges.iter().map(|range| {
        format!("{} AND {}", bound(">=", Some(&range.start)), bound("<=", range.end.as_ref()))
    });
    Some(each.collect::<Vec<_>>().join(" OR "))
}

struct TableCopy {
    name: TableName,
    schema: pb::Schema,
    /// The table as the snapshot shows it.
    fingerprint: Arc<Fingerprint>,
    /// Has the task that ends the session if it is in somebody's way.
    yielding: JoinSet<Result<Infallible, PostgresError>>,
    rows_estimate: u64,
    codec: KeyCodec,
    /// `None` once all are read.
    lines: Option<Pin<Box<CopyOutStream>>>,
    /// To be checked after the last line.
    types: Option<(Definitions, ConnectionConfig)>,
}

impl TableCopy {
    async fn read(&mut self) -> Result<Option<Batch>, PostgresError> {
        let mut rows = BatchBuilder::default();
        let mut key = Vec::new();
        let mut cells = Vec::new();
        while let Some(lines) = self.lines.as_mut().filter(|_| !rows.is_full()) {
            // The server sends each row as a message of its own.
            let Some(line) = lines.next().await.transpose()? else {
                self.lines = None;
                if let Some((types, source)) = self.types.take()
                    && !types.are_current(&source).await?
                {
                    return Err(changed(&self.name));
                }
                break;
            };
            key.clear();
            cells.clear();
            copy_text::to_row(&line, &mut cells)?;
            for (position, column) in self.schema.key.iter().enumerate() {
                let Some(Ok(Cell::Text(text))) = Cells(&cells).nth(*column as usize) else {
                    return Err(Malformed("row with no key").into());
                };
                self.codec
                    .push(position, text, &mut key)
                    .map_err(|error| PostgresError::misconfigured(error.to_string()))?;
            }
            rows.push(Header::default(), &key, &cells);
        }
        Ok(Some(rows.finish()).filter(|rows| !rows.is_empty()))
    }
}

#[async_trait]
impl Rows for TableCopy {
    fn estimate(&self) -> u64 {
        self.rows_estimate
    }

    async fn next(&mut self) -> Result<Option<Batch>, SourceError> {
        let read = self.read().await;
        // That task returns just after it has ended the session.
        if read.is_err()
            && let Ok(Some(Ok(Err(why)))) =
                timeout(BLOCKING_MAX / 10, self.yielding.join_next()).await
        {
            return Err(why.into());
        }
        read.map_err(of_read)
    }
}

#[cfg(test)]
mod tests;
