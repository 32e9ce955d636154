//! One server: sessions with it, and where its binlog ends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::TryFutureExt;
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, DriverError, Error, Opts, OptsBuilder, Params, Row};
use uuid::Uuid;
use watchd_proto::TableName;
use watchd_source::SourceError;

use crate::binlog::Coordinates;
use crate::config::{ConnectionConfig, Url};
use crate::gtid::GtidSet;

/// A server that says nothing for this long counts as lost.
pub const SILENCE_MAX: Duration = Duration::from_secs(30);
const LOGIN_REFUSED: u16 = 1045;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Nothing is left to the server's defaults. A stream or a snapshot may go unread for long.
const SESSION: &str = "SET NAMES utf8mb4, autocommit = 1, time_zone = '+00:00', sql_mode = '',
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, max_execution_time = 0,
    wait_timeout = 86400, net_write_timeout = 3600, lock_wait_timeout = 1";
const VARIABLES: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name RLIKE
    '^(binlog_.*|gtid_mode|innodb_native_foreign_keys|log_bin|log_replica_updates|lower_case_table_names|\
    read_only|replica_preserve_commit_order|server_uuid|sync_binlog|version)$'";

#[derive(Clone)]
pub struct Server {
    options: Opts,
    pub address: String,
    /// As they were when it was first reached.
    pub variables: Arc<Variables>,
}

pub struct Variables(BTreeMap<String, String>);

/// A session, in which no statement waits for ever.
pub struct Sql(pub Conn);

/// How far the binlog is written, and a set of transactions that is at or below that.
pub struct LogEnd {
    pub at: Coordinates,
    pub executed: GtidSet,
    /// The databases that the server's options name, as the only ones to log or as left out.
    pub filters: String,
}

/// No server of the URL will do until an operator acts.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Misconfigured(String);

/// For the contract.
pub fn failure(error: anyhow::Error) -> SourceError {
    error.downcast().unwrap_or_else(|error| SourceError::unavailable(format!("{error:#}")))
}

/// The driver's errors repeat themselves along their chain.
pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Server(error) => error.into(),
        other => anyhow!("{}", anyhow::Error::from(other).root_cause()),
    }
}

pub fn error_code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<mysql_async::ServerError>().map(|error| error.code)
}

pub fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn quote_table(name: &TableName) -> String {
    format!("{}.{}", quote(name.schema()), quote(name.name()))
}

pub async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T> {
    let answer = tokio::time::timeout(SILENCE_MAX, call).await;
    answer.map_err(|_| anyhow!("MySQL has not answered for {SILENCE_MAX:?}"))?.map_err(explain)
}

impl Variables {
    /// Empty if the server has no such variable.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }
}

impl Server {
    /// Those of the URL's servers that take writes, in its order. Fails if there is none.
    /// It calls `found` for each at once, since a server that is down can take seconds to give up on.
    pub async fn primaries(
        config: &ConnectionConfig,
        found: impl Fn(),
    ) -> Result<Vec<(Self, Sql)>> {
        let url = config.url()?;
        let mut primaries = Vec::new();
        let mut problems = Vec::new();
        let mut lasting = 0;
        let reach = url.hosts.iter().map(|host| {
            Self::reach(&url, host).inspect_ok(|(server, _)| {
                if !server.is_read_only() {
                    found();
                }
            })
        });
        for ((host, port), reached) in url.hosts.iter().zip(futures::future::join_all(reach).await)
        {
            match reached {
                Ok((server, _)) if server.is_read_only() => {
                    problems.push(server.read_only());
                }
                Ok(primary) => primaries.push(primary),
                Err(error) => {
                    lasting += usize::from(
                        error.is::<Misconfigured>() || error_code(&error) == Some(LOGIN_REFUSED),
                    );
                    problems.push(format!("cannot connect to {host}:{port}: {error:#}"));
                }
            }
        }
        ensure!(lasting < url.hosts.len(), Misconfigured(problems.join("; ")));
        ensure!(!primaries.is_empty(), "{}", problems.join("; "));
        Ok(primaries)
    }

    fn is_read_only(&self) -> bool {
        self.variables.get("read_only") == "ON"
    }

    async fn reach(url: &Url, host: &(String, u16)) -> Result<(Self, Sql)> {
        let mut options = Opts::from(url.options(host));
        let mut sql = match connect(&options).await? {
            Err(Error::Driver(DriverError::NoClientSslFlagFromServer)) if url.may_be_plain => {
                options = OptsBuilder::from_opts(options).ssl_opts(None).into();
                connect(&options).await?
            }
            connected => connected,
        }
        .map(Sql)
        .map_err(explain)?;
        let variables = Arc::new(sql.variables().await?);
        let version = variables.get("version");
        ensure!(
            !version.contains("MariaDB"),
            Misconfigured(format!(
                "it is {version}. MariaDB is not supported: use MySQL 8.4 or later"
            ))
        );
        ensure!(
            sql.0.server_version() >= (8, 4, 0),
            Misconfigured(format!("it is MySQL {version}: upgrade it to 8.4 or later"))
        );
        sql.run(SESSION).await?;
        Ok((Self { options, address: format!("{}:{}", host.0, host.1), variables }, sql))
    }

    /// Another session. An address may lead elsewhere after a failover, and then this fails.
    pub async fn session(&self) -> Result<Sql> {
        let mut sql = Sql(connect(&self.options).await?.map_err(explain)?);
        sql.run(SESSION).await?;
        let uuid: String = sql.one("SELECT @@server_uuid").await?;
        ensure!(
            uuid == self.variables.get("server_uuid"),
            "{} now leads to another server",
            self.address
        );
        Ok(sql)
    }

    pub fn read_only(&self) -> String {
        format!(
            "{} is read-only, so it may be a replica, which cannot prove that a read is fresh. \
             Give --mysql the primary's address, or those of all its servers",
            self.address
        )
    }

    pub fn uuid(&self) -> [u8; 16] {
        Uuid::try_parse(self.variables.get("server_uuid")).unwrap_or_default().into_bytes()
    }

    /// Tells it from the servers that it may replace.
    pub fn timeline(&self) -> u32 {
        self.uuid().as_chunks().0.iter().fold(0, |all, it| all ^ u32::from_be_bytes(*it))
    }

    /// Whether it stores, and logs, table names in lower case however they were typed.
    pub fn folds_names(&self) -> bool {
        self.variables.get("lower_case_table_names") != "0"
    }

    /// Before 9.6, and there by choice, InnoDB changes child rows itself, and the binlog lacks them.
    pub fn logs_cascades(&self) -> bool {
        self.variables.get("innodb_native_foreign_keys") == "OFF"
    }

    /// Names this start of the server.
    pub async fn run(&self, sql: &mut Sql) -> Result<u64> {
        // Uptime counts to the statement's own time, so with that fixed it gives the exact start.
        const LATE: u64 = i32::MAX as u64;
        sql.run(&format!("SET timestamp = {LATE}")).await?;
        let (_, uptime): (String, u64) = sql.one("SHOW GLOBAL STATUS LIKE 'Uptime'").await?;
        sql.run("SET timestamp = DEFAULT").await?;
        Ok(LATE.wrapping_sub(uptime) * 1_000_000 + u64::from(self.timeline()) % 1_000_000)
    }
}

async fn connect(options: &Opts) -> Result<Result<Conn, Error>> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, Conn::new(options.clone())).await;
    connected.map_err(|_| anyhow!("it has not answered for {CONNECT_TIMEOUT:?}"))
}

fn typed<T: FromRow>(rows: Vec<Row>) -> Result<Vec<T>> {
    Ok(rows.into_iter().map(T::from_row_opt).collect::<Result<_, _>>()?)
}

impl Sql {
    pub async fn run(&mut self, statement: &str) -> Result<()> {
        in_time(self.0.query_drop(statement)).await
    }

    pub async fn all<T: FromRow>(&mut self, query: &str) -> Result<Vec<T>> {
        typed(in_time(self.0.query(query)).await?)
    }

    pub async fn all_with<T: FromRow>(&mut self, query: &str, values: Params) -> Result<Vec<T>> {
        typed(in_time(self.0.exec(query, values)).await?)
    }

    pub async fn one<T: FromRow>(&mut self, query: &str) -> Result<T> {
        self.all(query).await?.pop().with_context(|| format!("{query} gave no row"))
    }

    pub async fn variables(&mut self) -> Result<Variables> {
        let rows: Vec<(String, Option<String>)> = self.all(VARIABLES).await?;
        Ok(Variables(rows.into_iter().map(|(name, it)| (name, it.unwrap_or_default())).collect()))
    }

    pub async fn gtids(&mut self, variable: &str) -> Result<GtidSet> {
        self.one::<String>(&format!("SELECT @@global.{variable}")).await?.parse()
    }

    /// Every commit that is visible is at or below it.
    pub async fn log_end(&mut self) -> Result<LogEnd> {
        let (file, offset, only, ignored, executed): (String, u64, String, String, String) =
            self.one("SHOW BINARY LOG STATUS").await?;
        let at = Coordinates::new(&file, offset)?;
        Ok(LogEnd { at, executed: executed.parse()?, filters: only + &ignored })
    }

    /// A recent end of the binlog, once every commit through it is visible.
    ///
    /// A commit is first in the binlog, then visible, and then in `gtid_executed`. From before the
    /// first of those until the last, its session owns its GTID.
    pub async fn visible_end(&mut self) -> Result<Coordinates> {
        for _ in 0..SILENCE_MAX.as_secs() {
            let end = self.log_end().await?.at;
            let owned = self.gtids("gtid_owned").await?;
            let wait = format!("SELECT WAIT_FOR_EXECUTED_GTID_SET('{owned}', 1)");
            if owned.is_empty() || self.one::<u8>(&wait).await? == 0 {
                return Ok(end);
            }
        }
        bail!("a commit does not end. It may be waiting for a semisynchronous replica")
    }
}
