//! PostgreSQL and SQLite behind one small interface, in which every value is text.

mod error;
pub mod nul;
mod sqlite_files;
mod store;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags, params_from_iter};
use tokio::task::block_in_place;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::types::ToSql;
use watchd_postgres::wire::ConnectionConfig;
use watchd_sdk::TableName;
use watchd_sdk::sink::SinkError;

pub use self::error::DatabaseError;
pub use self::store::{LedgerStore, clear_cursors, narrow_cursors};
use crate::{inline_or_file, stop};

const SQLITE_BUSY_TIMEOUT: Duration = Duration::from_secs(2);
/// Plans are made afresh, since a table can grow from nothing within one transaction. The last four
/// fix how text is read and written, beside the settings that the connection pins.
const POSTGRES_SETTINGS: &str = "SET lock_timeout = '20s'; \
    SET idle_in_transaction_session_timeout = '5min'; SET plan_cache_mode = force_custom_plan; \
    SET client_min_messages = warning; SET array_nulls = on; SET xmloption = content; \
    SET transform_null_equals = off; SET quote_all_identifiers = off";

pub type TextRow = Vec<Option<String>>;

/// `Display` shows no password.
#[derive(Clone)]
pub enum DatabaseUrl {
    Postgres(Box<ConnectionConfig>),
    Sqlite(PathBuf),
}

impl DatabaseUrl {
    pub fn parse(given: &str) -> Result<Self, SinkError> {
        let text = inline_or_file(given)?;
        if let Some(path) = text.strip_prefix("sqlite:") {
            if path == ":memory:" {
                return Err(stop(
                    "a database in memory would be lost: put a file's path after `sqlite:`",
                ));
            }
            let path = std::path::absolute(path.strip_prefix("//").unwrap_or(path));
            return path.map(Self::Sqlite).map_err(|_| stop("put a file's path after `sqlite:`"));
        }
        match text.split_once("://") {
            Some(("postgres" | "postgresql", _)) => {}
            None if text.contains('=') => {}
            _ => return Err(stop("a database's URL starts with postgres:// or sqlite:")),
        }
        Ok(Self::Postgres(Box::new(ConnectionConfig::parse(given).map_err(stop)?)))
    }
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Postgres(config) => config.fmt(f),
            Self::Sqlite(path) => write!(f, "sqlite:{}", path.display()),
        }
    }
}

/// Both databases read this quoting alike, since PostgreSQL's sessions pin
/// `standard_conforming_strings`.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A table that `flag` names as SQL spells it, quoted. With no schema, it is beside `watchd_cursors`.
pub fn own_table(given: &str, flag: &str) -> Result<String, SinkError> {
    let parsed: TableName = given.parse().map_err(|error| stop(format!("{flag}: {error}")))?;
    let has_schema = format!("schema.{given}").parse::<TableName>().is_err();
    Ok(if has_schema { parsed.quoted() } else { identifier(parsed.name()) })
}

pub fn comma_list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

/// One session. Dropping it rolls its transaction back.
pub enum Database {
    Postgres(tokio_postgres::Client),
    Sqlite(Connection),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// A SQLite file that does not exist reads as empty, and is not made.
    Read,
    /// Like `Read`, but also finds the tables of sinks that run as another role.
    Inspect,
    Write,
}

/// Pins the settings, and makes unqualified names mean the sinks' own tables.
async fn prepare_session(
    client: &tokio_postgres::Client,
    access: Access,
) -> Result<(), DatabaseError> {
    let schema =
        client.query_opt(include_str!("sink_schema.sql"), &[&(access == Access::Inspect)]).await?;
    let schema = identifier(schema.as_ref().map_or("public", |row| row.get(0)));
    client.batch_execute(POSTGRES_SETTINGS).await?;
    client.execute(include_str!("search_path.sql"), &[&format!("{schema}, public")]).await?;
    Ok(())
}

impl Database {
    pub async fn open(url: &DatabaseUrl, access: Access) -> Result<Self, SinkError> {
        match url {
            DatabaseUrl::Postgres(config) => {
                let client = config.sql().await.map_err(|error| {
                    let why = format!("{url}: {error}");
                    if error.is_misconfiguration() { stop(why) } else { SinkError::Retry(why) }
                })?;
                prepare_session(&client, access).await?;
                Ok(Self::Postgres(client))
            }
            DatabaseUrl::Sqlite(path) => {
                let open = || {
                    let connection = match access {
                        Access::Read | Access::Inspect if !path.exists() => {
                            Connection::open_in_memory()?
                        }
                        _ => Connection::open_with_flags(
                            path,
                            OpenFlags::default() - OpenFlags::SQLITE_OPEN_URI,
                        )?,
                    };
                    connection.busy_timeout(SQLITE_BUSY_TIMEOUT)?;
                    // Otherwise a misspelt column in quotes is read as a string.
                    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
                    // Otherwise a resync's deletes would cascade.
                    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, false)?;
                    Ok(Self::Sqlite(connection))
                };
                block_in_place(open).map_err(|error: rusqlite::Error| {
                    stop(format!("{url}: {error}; its directory must exist and be writable"))
                })
            }
        }
    }

    pub fn is_postgres(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// Runs any number of statements.
    pub async fn run(&mut self, sql: &str) -> Result<(), DatabaseError> {
        match self {
            Self::Postgres(client) => Ok(client.batch_execute(sql).await?),
            Self::Sqlite(connection) => Ok(block_in_place(|| connection.execute_batch(sql))?),
        }
    }

    /// Runs one statement, and returns its rows.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<TextRow>, DatabaseError> {
        match self {
            Self::Postgres(client) => {
                let texts = |message| match message {
                    SimpleQueryMessage::Row(row) => {
                        Some((0..row.len()).map(|at| row.get(at).map(str::to_owned)).collect())
                    }
                    _ => None,
                };
                Ok(client.simple_query(sql).await?.into_iter().filter_map(texts).collect())
            }
            Self::Sqlite(connection) => block_in_place(|| {
                let mut statement = connection.prepare(sql)?;
                let width = statement.column_count();
                let text = |value: ValueRef<'_>| match value {
                    ValueRef::Null => None,
                    ValueRef::Integer(number) => Some(number.to_string()),
                    ValueRef::Real(number) => Some(number.to_string()),
                    ValueRef::Text(bytes) | ValueRef::Blob(bytes) => {
                        Some(String::from_utf8_lossy(bytes).into_owned())
                    }
                };
                let rows = statement.query_map([], |row| {
                    (0..width).map(|at| row.get_ref(at).map(text)).collect()
                })?;
                Ok(rows.collect::<Result<_, _>>()?)
            }),
        }
    }

    /// The first column of the first row, unless there is none or it is NULL.
    pub async fn value(&mut self, sql: &str) -> Result<Option<String>, DatabaseError> {
        Ok(self.query(sql).await?.into_iter().flatten().next().flatten())
    }

    /// Runs a statement that may be refused with no harm to the transaction, and gives the refusal.
    pub async fn attempt(&mut self, sql: &str) -> Result<Option<String>, DatabaseError> {
        match self.run(&format!("SAVEPOINT step; {sql}; RELEASE step")).await {
            Err(error) if !error.is_transient => {
                self.run("ROLLBACK TO step; RELEASE step").await?;
                Ok(Some(error.why))
            }
            outcome => outcome.map(|()| None),
        }
    }

    /// Looks only where the sinks keep their own tables.
    pub async fn has_table(&mut self, name: &str) -> Result<bool, DatabaseError> {
        let name = literal(name);
        let sql = match self {
            Self::Postgres(_) => format!(
                "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = {name}"
            ),
            Self::Sqlite(_) => format!("SELECT 1 FROM sqlite_schema WHERE name = {name}"),
        };
        Ok(self.value(&sql).await?.is_some())
    }

    /// Creates the table unless it exists, in which case the role needs no CREATE privilege.
    pub async fn ensure_table(&mut self, name: &str, columns: &str) -> Result<(), DatabaseError> {
        if self.has_table(name).await? {
            return Ok(());
        }
        let mut created = self.run(&format!("CREATE TABLE {name} ({columns})")).await;
        if let Err(DatabaseError { why, is_transient: false }) = &mut created
            && self.is_postgres()
        {
            *why =
                format!("cannot create {name}: {why}. Let the role own a schema, or create in one");
        }
        created
    }

    /// Appends rows with every column. `types` are the columns' types in PostgreSQL.
    pub async fn append<const N: usize>(
        &mut self,
        table: &str,
        types: [&str; N],
        rows: &[[Option<String>; N]],
    ) -> Result<(), DatabaseError> {
        match self {
            Self::Postgres(client) => {
                let sql = format!(
                    "INSERT INTO {table} SELECT {} FROM unnest({}) sent({})",
                    comma_list((0..N).map(|at| format!("c{at}::{}", types[at]))),
                    comma_list((1..=N).map(|number| format!("${number}::text[]"))),
                    comma_list((0..N).map(|at| format!("c{at}"))),
                );
                let columns: [Vec<_>; N] =
                    std::array::from_fn(|at| rows.iter().map(|row| row[at].as_deref()).collect());
                let arrays = columns.each_ref().map(|column| column as &(dyn ToSql + Sync));
                client.execute(&sql, &arrays).await?;
                Ok(())
            }
            Self::Sqlite(connection) => block_in_place(|| {
                let sql = format!("INSERT INTO {table} VALUES ({})", ["?"; N].join(", "));
                let mut insert = connection.prepare_cached(&sql)?;
                Ok(rows
                    .iter()
                    .try_for_each(|row| insert.execute(params_from_iter(row)).map(drop))?)
            }),
        }
    }
}
