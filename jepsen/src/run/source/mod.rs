//! The source, and what is done to it: restarts, lost slots, forks and DDL.

mod fault;
pub mod server;
mod session;

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use tokio::sync::RwLock;
use watchd_postgres::scratch::ScratchPostgres;

pub use self::fault::{Ddl, SourceFault};
pub use self::server::Server;
use self::server::{MYSQL_FLAGS, POSTGRES_SETTINGS, SLOT};
pub use self::session::SourceSession;
use super::oracle::{self, Committed};
use super::outbox;
use super::promotion::mysql::MysqlReplicas;
use super::promotion::pair::Pair;
use super::promotion::postgres::{PostgresReplicas, SWITCH_POINT};
use super::session::Session;
use super::settings::Participants;
use super::workload::{self, SCHEMA, TABLES};
use crate::history::Commit;
use crate::mysql::ScratchMysql;
use crate::{SourceKind, eventually};

/// For how long writers commit what a fork or a slot then loses.
pub const LOST_WRITES_DURATION: Duration = Duration::from_millis(700);
/// The reader's longest pause between two tries.
const RECONNECT_MAX: Duration = Duration::from_secs(1);

/// Writers take it shared for each transaction, so that they can be made to wait.
pub type Gate = Arc<RwLock<()>>;

enum Servers {
    One(Box<dyn Server>),
    Pair(Box<Pair>),
}

pub struct Source {
    pub kind: SourceKind,
    servers: Servers,
    pub has_outbox: bool,
    pub has_tenants: bool,
    pub gate: Gate,
    /// The commits before the last fork, until the run has noted them.
    pub abandoned: Option<Vec<Commit>>,
    names_drawn: u32,
}

async fn start_postgres(participants: Participants, pair_major: u32) -> anyhow::Result<Servers> {
    if participants.standby {
        let replicas = PostgresReplicas::start(pair_major, POSTGRES_SETTINGS).await?;
        fill_postgres(&replicas.servers.primary, participants).await?;
        return Ok(Servers::Pair(Pair::of(replicas).await?.into()));
    }
    let server = ScratchPostgres::start(POSTGRES_SETTINGS).await?;
    fill_postgres(&server, participants).await?;
    Ok(Servers::One(Box::new(server)))
}

async fn fill_postgres(server: &ScratchPostgres, participants: Participants) -> anyhow::Result<()> {
    let sql = server.client().await?;
    sql.batch_execute(&workload::create(SourceKind::Postgres, participants.tenants)).await?;
    oracle::postgres::begin(&sql).await?;
    for transaction in first_writes(SourceKind::Postgres, participants) {
        sql.batch_execute(&transaction).await?;
    }
    Ok(sql.batch_execute(&format!("ANALYZE {}", TABLES.join(", "))).await?)
}

async fn start_mysql(participants: Participants) -> anyhow::Result<Servers> {
    let server = ScratchMysql::start(MYSQL_FLAGS).await?;
    let mut script = vec![
        format!("CREATE DATABASE {SCHEMA}; USE {SCHEMA}"),
        workload::create(SourceKind::Mysql, participants.tenants),
    ];
    script.extend(first_writes(SourceKind::Mysql, participants));
    server.sql(&script.join("; ")).await?;
    if participants.standby {
        return Ok(Servers::Pair(Pair::of(MysqlReplicas::of(server).await?).await?.into()));
    }
    Ok(Servers::One(Box::new(server)))
}

fn first_writes(kind: SourceKind, participants: Participants) -> Vec<String> {
    let mut writes = Vec::from(TABLES.map(|table| workload::fill(kind, table)));
    if participants.has_outbox() {
        writes.extend(outbox::create(kind));
    }
    writes
}

impl Source {
    /// With its tables filled. If it is PostgreSQL with a standby, it is of version `pair_major`.
    pub async fn start(participants: Participants, pair_major: u32) -> anyhow::Result<Self> {
        let servers = match participants.source {
            SourceKind::Postgres => start_postgres(participants, pair_major).await?,
            SourceKind::Mysql => start_mysql(participants).await?,
        };
        Ok(Self {
            kind: participants.source,
            servers,
            has_outbox: participants.has_outbox(),
            has_tenants: participants.tenants,
            gate: Gate::default(),
            abandoned: None,
            names_drawn: 0,
        })
    }

    pub fn primary(&self) -> &dyn Server {
        self.servers()[0]
    }

    fn primary_mut(&mut self) -> &mut dyn Server {
        match &mut self.servers {
            Servers::One(server) => server.as_mut(),
            Servers::Pair(pair) => pair.servers.primary_mut(),
        }
    }

    /// The primary first.
    pub fn servers(&self) -> Vec<&dyn Server> {
        match &self.servers {
            Servers::One(server) => vec![server.as_ref()],
            Servers::Pair(pair) => pair.servers.both().into(),
        }
    }

    /// `addresses` are parted by commas.
    pub fn url_of(&self, addresses: &str) -> String {
        match self.kind {
            SourceKind::Postgres => format!("postgres://postgres@{addresses}/postgres"),
            SourceKind::Mysql => format!("mysql://root@{addresses}/{SCHEMA}"),
        }
    }

    pub fn pair(&mut self) -> anyhow::Result<&mut Pair> {
        match &mut self.servers {
            Servers::One(_) => bail!("the source has no standby"),
            Servers::Pair(pair) => Ok(pair),
        }
    }

    /// It follows the primary through promotions.
    pub fn session(&self) -> SourceSession {
        let address = match &self.servers {
            Servers::One(server) => server.address(),
            Servers::Pair(pair) => pair.writes.address.clone(),
        };
        SourceSession::new(self.kind, &self.url_of(&address))
    }

    pub fn address_for_reads(&self) -> String {
        match &self.servers {
            Servers::One(server) => server.address(),
            Servers::Pair(pair) => pair.reads.address.clone(),
        }
    }

    fn primary_url(&self) -> String {
        self.url_of(&self.primary().address())
    }

    /// What the primary has committed. No writer may be running.
    pub async fn read_oracle(&self) -> anyhow::Result<Committed> {
        match &self.servers {
            Servers::One(server) => server.read_oracle().await,
            Servers::Pair(pair) => pair.servers.read_primary().await,
        }
    }

    async fn ask_postgres<T: for<'a> tokio_postgres::types::FromSql<'a>>(
        &self,
        query: &str,
    ) -> anyhow::Result<T> {
        let client = Session::new(&self.primary_url()).client().await?;
        Ok(client.query_one(query, &[]).await?.try_get(0)?)
    }

    /// Where its log ends now.
    pub async fn lsn(&self) -> anyhow::Result<u64> {
        SourceSession::new(self.kind, &self.primary_url()).lsn().await
    }

    /// After [`SourceFault::Promote`].
    pub async fn switch_point(&self) -> anyhow::Result<u64> {
        Ok(self.ask_postgres::<i64>(SWITCH_POINT).await?.try_into()?)
    }

    /// Repeats statements that lose a race, such as for a lock or for the slot.
    async fn retry(&self, statements: &str) -> anyhow::Result<()> {
        let session = SourceSession::new(self.kind, &self.primary_url());
        eventually(statements, async || {
            session.write(statements).await.map(|done| done.then_some(())).transpose()
        })
        .await?
    }

    /// Says whether it landed.
    pub async fn inject(&mut self, source_fault: SourceFault) -> anyhow::Result<bool> {
        match source_fault {
            SourceFault::Restart | SourceFault::Crash => return self.restart(source_fault).await,
            SourceFault::Restore | SourceFault::Promote => return self.fork(source_fault).await,
            SourceFault::DropSlot => {
                let evict = format!(
                    "SELECT pg_terminate_backend(active_pid, 1000) FROM pg_replication_slots WHERE slot_name = '{SLOT}'"
                );
                self.retry(&format!("{evict}; SELECT pg_drop_replication_slot('{SLOT}')")).await?;
            }
            SourceFault::AdvanceSlot | SourceFault::PurgeBinlogs => {
                tokio::time::sleep(LOST_WRITES_DURATION).await;
                self.primary().discard_log().await?;
            }
            SourceFault::Flood => {
                for transaction in workload::flood(self.kind) {
                    self.retry(&transaction).await?;
                }
            }
            SourceFault::Import => {
                self.names_drawn += 1;
                for transaction in workload::imports(self.names_drawn) {
                    self.retry(&transaction).await?;
                }
            }
            SourceFault::Alter(table, ddl) => self.alter(TABLES[table], ddl).await?,
            SourceFault::LogAsStatement(table) => {
                self.retry(&oracle::mysql::rewrite(TABLES[table])).await?
            }
            SourceFault::MigrateOutbox => {
                self.names_drawn += 1;
                let column = format!("extra_{}", self.names_drawn);
                for statement in outbox::migration(self.kind, &column) {
                    self.retry(&statement).await?;
                    tokio::time::sleep(LOST_WRITES_DURATION).await;
                }
            }
        }
        Ok(true)
    }

    async fn restart(&mut self, source_fault: SourceFault) -> anyhow::Result<bool> {
        let before = self.primary().incarnation().await?;
        match source_fault {
            SourceFault::Crash => self.primary_mut().crash().await?,
            _ => self.primary_mut().stop().await?,
        }
        self.primary_mut().resume().await?;
        Ok(self.primary().incarnation().await? != before)
    }

    /// It has landed if commits were lost.
    async fn fork(&mut self, source_fault: SourceFault) -> anyhow::Result<bool> {
        let data = self.primary().data_dir().to_owned();
        let copy = data.with_extension("copy");
        let gate = self.gate.clone();
        let quiet = gate.write().await;
        self.primary_mut().crash().await?;
        let mut cp = tokio::process::Command::new("cp");
        ensure!(
            cp.arg("-Rp").args([&data, &copy]).status().await?.success(),
            "cannot copy the source's disk"
        );
        self.primary_mut().resume().await?;
        let copied_at = self.lsn().await?;
        drop(quiet);
        tokio::time::sleep(RECONNECT_MAX + LOST_WRITES_DURATION).await;

        let _quiet = gate.write().await;
        let (commits, _) = self.read_oracle().await?;
        let has_lost_some = commits.last().is_some_and(|commit| commit.lsn > copied_at);
        self.abandoned = Some(commits);
        self.primary_mut().crash().await?;
        std::fs::remove_dir_all(&data)?;
        std::fs::rename(&copy, &data)?;
        if source_fault == SourceFault::Promote {
            File::create(data.join("standby.signal"))?;
        }
        self.primary_mut().resume().await?;
        Ok(has_lost_some && (source_fault != SourceFault::Promote || self.promote().await?))
    }

    async fn promote(&self) -> anyhow::Result<bool> {
        // A query that waited would block the replay that it waits for.
        let was_asked = self.ask_postgres("SELECT pg_promote(wait => false)").await?;
        let is_primary = async || {
            self.ask_postgres::<bool>("SELECT pg_is_in_recovery()").await.ok().filter(|is| !is)
        };
        eventually("the standby is promoted", is_primary).await?;
        Ok(was_asked)
    }

    async fn alter(&mut self, table: &str, ddl: Ddl) -> anyhow::Result<()> {
        self.names_drawn += 1;
        let add = format!("ALTER TABLE {table} ADD extra_{} int", self.names_drawn);
        let is_mysql = self.kind == SourceKind::Mysql;
        let statements = match ddl {
            Ddl::Routine if is_mysql => format!("{add}, ADD INDEX (extra_{})", self.names_drawn),
            Ddl::Routine => format!("{add}; CREATE INDEX ON {table} (extra_{})", self.names_drawn),
            Ddl::VacuumFull if is_mysql => format!("ALTER TABLE {table} FORCE"),
            Ddl::VacuumFull => format!("VACUUM FULL {table}"),
            Ddl::Truncate => format!("TRUNCATE {table}; {}", workload::fill(self.kind, table)),
            Ddl::Rewrite => oracle::postgres::rewrite(table),
            Ddl::AddDefault => format!("{add} DEFAULT 1"),
            Ddl::DropColumn => {
                self.retry(&format!("{add} DEFAULT 1")).await?;
                tokio::time::sleep(LOST_WRITES_DURATION).await;
                // Another stays, since nothing is owed for a column that came and went while no reader ran.
                format!(
                    "ALTER TABLE {table} DROP extra_{0}, ADD kept_{0} int DEFAULT 1",
                    self.names_drawn
                )
            }
        };
        self.retry(&statements).await
    }
}
