//! The flags that choose the source, and say how it is read.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use watchd_mysql::{MysqlSource, TablePatterns};
use watchd_postgres::PostgresSource;
use watchd_postgres::wire::ConnectionConfig;
use watchd_proto::TableName;
use watchd_source::Source;

/// How nodes read the source.
#[derive(Args)]
pub struct SourceSettings {
    /// A PostgreSQL source: a URL, key=value pairs, or file:PATH, which is read at each connection. PG* variables fill in what it leaves out
    #[arg(long, env = "WATCHD_POSTGRES", hide_env_values = true, value_name = "URL")]
    postgres: Option<String>,
    /// A MySQL source: mysql://USER:PASSWORD@HOST:PORT/DATABASE, or file:PATH, which is read at each connection
    #[arg(long, env = "WATCHD_MYSQL", hide_env_values = true, value_name = "URL")]
    mysql: Option<String>,
    /// The MySQL tables to serve, such as 'shop.*,billing.plans' [default: all in the URL's database]
    #[arg(long, env = "WATCHD_TABLES", value_name = "DATABASE.TABLE,...", value_delimiter = ',')]
    tables: Vec<String>,
    /// The PostgreSQL publication whose tables are served
    #[arg(long, env = "WATCHD_PUBLICATION", value_name = "NAME", default_value = "watchd")]
    pub publication: String,
    /// The replication slot [default: watchd_DATABASE, or for `dev` with no --data-dir watchd_devPORT_DATABASE]
    #[arg(long, env = "WATCHD_SLOT", value_name = "NAME")]
    slot: Option<String>,
    /// Let a node drop a slot that this cluster did not make, with its unread changes
    #[arg(long, env = "WATCHD_TAKE_OVER_SLOT", value_parser = clap::builder::BoolishValueParser::new())]
    take_over_slot: bool,
    /// Key a table by this unique index, as REPLICA IDENTITY FULL allows. May be repeated
    #[arg(long = "key-index", env = "WATCHD_KEY_INDEX", value_name = "TABLE=INDEX", value_delimiter = ',', value_parser = parse_key_index)]
    keys: Vec<(TableName, String)>,
    /// The most of the source's log that is held back for a node that lags
    #[arg(long, env = "WATCHD_WAL_BUDGET", value_name = "SIZE", default_value = "4GiB")]
    wal_budget: ByteSize,
    /// The largest row, as text. A table that has a larger one is refused until it has none
    #[arg(long, env = "WATCHD_MAX_ROW_SIZE", value_name = "SIZE", default_value = "64MiB")]
    max_row_size: ByteSize,
    /// What to do when the slot is lost, or the source restored or replaced
    #[arg(long, env = "WATCHD_ON_HISTORY_LOSS", value_name = "ACTION", default_value = "resync")]
    pub on_history_loss: OnHistoryLoss,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OnHistoryLoss {
    /// Read every table again, and give every consumer a repair or a resync
    Resync,
    /// Stop all progress until `watchd source attach`
    Halt,
}

fn parse_key_index(text: &str) -> anyhow::Result<(TableName, String)> {
    let (table, index) = text
        .rsplit_once('=')
        .context("expected TABLE=INDEX, such as orders=orders_tenant_id_id")?;
    Ok((table.parse()?, index.parse::<TableName>()?.name().to_owned()))
}

pub enum Database {
    Postgres(Box<PostgresSource>),
    Mysql(MysqlSource),
}

impl Database {
    pub fn source(&self) -> Arc<dyn Source> {
        match self {
            Self::Postgres(source) => Arc::new(PostgresSource::clone(source)),
            Self::Mysql(source) => Arc::new(source.clone()),
        }
    }

    /// Fails on a fault that only an operator can mend. The source's being away is none.
    pub async fn check(&self) -> anyhow::Result<()> {
        let away = match self {
            Self::Postgres(source) => match source.check().await {
                Err(error) if error.is_misconfiguration() => return Err(error.into()),
                checked => checked.err().map(|error| error.to_string()),
            },
            Self::Mysql(source) => source.check().await?,
        };
        away.inspect(|why| tracing::warn!("starting without the source: {why}"));
        Ok(())
    }
}

impl SourceSettings {
    pub fn required(&self) -> anyhow::Result<Database> {
        self.database()?.context("there is no source: give --postgres URL or --mysql URL, or set one under [node] in the configuration file")
    }

    pub fn database(&self) -> anyhow::Result<Option<Database>> {
        ensure!(
            self.mysql.is_some() || self.tables.is_empty(),
            "--tables is for --mysql. In PostgreSQL, the publication says which tables are served"
        );
        Ok(match (&self.postgres, &self.mysql) {
            (Some(_), Some(_)) => {
                bail!(
                    "a cluster has one source: give --postgres or --mysql, not both. One may be set by WATCHD_POSTGRES, WATCHD_MYSQL or the configuration file"
                )
            }
            (Some(url), None) => Some(Database::Postgres(Box::new(self.postgres(url)?))),
            (None, Some(url)) => Some(Database::Mysql(self.mysql(url)?)),
            (None, None) => None,
        })
    }

    fn mysql(&self, url: &str) -> anyhow::Result<MysqlSource> {
        ensure!(
            self.keys.is_empty(),
            "--key-index is for --postgres. In MySQL, a table's key is its primary key"
        );
        let connection = watchd_mysql::ConnectionConfig::parse(url).context("--mysql")?;
        let tables = match (&*self.tables, connection.database()?) {
            ([], database) if database.is_empty() => {
                bail!(
                    "say which tables to serve: give --tables 'DATABASE.*', or end the URL with /DATABASE"
                )
            }
            ([], database) => TablePatterns::all_of(&database),
            (patterns, _) => patterns.join(",").parse().context("--tables")?,
        };
        let budget_bytes = self.wal_budget.as_u64();
        Ok(MysqlSource { connection, tables, budget_bytes, row_bytes_max: self.row_bytes_max() })
    }

    fn row_bytes_max(&self) -> usize {
        self.max_row_size.as_u64().try_into().unwrap_or(usize::MAX)
    }

    pub fn postgres(&self, url: &str) -> anyhow::Result<PostgresSource> {
        ensure!(
            !url.starts_with("mysql://"),
            "--postgres takes a postgres:// URL. This one is for MySQL: give it as --mysql"
        );
        Ok(PostgresSource {
            connection: ConnectionConfig::parse(url).context("--postgres")?,
            publication: self.publication.clone(),
            slot: self.slot.clone(),
            slot_tag: String::new(),
            take_over_slot: self.take_over_slot,
            keys: self.keys.iter().cloned().collect(),
            wal_budget_bytes: self.wal_budget.as_u64(),
            fallback: Default::default(),
            row_bytes_max: self.row_bytes_max(),
        })
    }
}
