//! The source, and what is done to it: restarts, lost slots, forks and DDL.

use std::fmt;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{bail, ensure};
use tokio::sync::RwLock;
use watchd_postgres::scratch::ScratchPostgres;

use super::promotion::pair::Pair;
use super::session::Session;
use super::settings::Participants;
use super::sinks::sink::Sink;
use super::workload::{self, TABLES};
use super::{oracle, outbox};
use crate::eventually;
use crate::history::Commit;
use crate::history::sinks::OutboxInsert;

/// watchd's default for the database `postgres`.
const SLOT: &str = "watchd_postgres";
/// For how long writers commit what a fork or a slot then loses.
pub const LOST_WRITES_DURATION: Duration = Duration::from_millis(700);
/// The reader's longest pause between two tries.
const RECONNECT_MAX: Duration = Duration::from_secs(1);
pub const END_OF_WAL: &str = "SELECT (pg_current_wal_lsn() - '0/0')::bigint";

const SETTINGS: &[(&str, &str)] = &[
    // Only its processes are crashed, and the kernel keeps what they wrote.
    ("fsync", "off"),
    // The writers lock rows in any order.
    ("deadlock_timeout", "20ms"),
];

/// Writers take it shared for each transaction, so that they can be made to wait.
pub type Gate = Arc<RwLock<()>>;

enum Servers {
    One(Box<ScratchPostgres>),
    Pair(Box<Pair>),
}

pub struct Source {
    servers: Servers,
    pub has_outbox: bool,
    pub has_tenants: bool,
    pub gate: Gate,
    /// The commits before the last fork, until the run has noted them.
    pub abandoned: Option<Vec<Commit>>,
    names_drawn: u32,
}

/// Each is over when [`Source::inject`] returns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceFault {
    Restart,
    Crash,
    DropSlot,
    /// No reader may be running.
    AdvanceSlot,
    /// It comes back from an earlier copy of its disk, slots included.
    Restore,
    /// The same copy starts as a standby that has lagged, and is promoted.
    Promote,
    /// Large transactions, enough to fill every buffer on the way to a consumer.
    Flood,
    /// Transactions that PostgreSQL streams while they are open, and that roll back in whole or in part.
    Import,
    Alter(usize, Ddl),
    MigrateOutbox,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ddl {
    /// An index and a column that is NULL.
    Routine,
    VacuumFull,
    Truncate,
    /// It changes every row, and sends no event.
    Rewrite,
    AddDefault,
    DropColumn,
}

impl SourceFault {
    /// The reason for which a plain watch is owed a resync, and the table if it is only one.
    pub fn loss(self) -> Option<(&'static str, Option<usize>)> {
        match self {
            SourceFault::DropSlot => Some(("slot_lost", None)),
            SourceFault::AdvanceSlot => Some(("slot_advanced", None)),
            SourceFault::Restore | SourceFault::Promote => Some(("history_forked", None)),
            SourceFault::Alter(table, Ddl::Rewrite | Ddl::AddDefault | Ddl::DropColumn) => {
                Some(("schema_changed", Some(table)))
            }
            SourceFault::Restart
            | SourceFault::Crash
            | SourceFault::Flood
            | SourceFault::Import
            | SourceFault::MigrateOutbox
            | SourceFault::Alter(..) => None,
        }
    }
}

impl fmt::Display for SourceFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            SourceFault::Restart => write!(f, "restart postgres"),
            SourceFault::Crash => write!(f, "crash postgres"),
            SourceFault::DropSlot => write!(f, "drop the slot"),
            SourceFault::AdvanceSlot => write!(f, "advance the slot"),
            SourceFault::Restore => write!(f, "restore an earlier disk"),
            SourceFault::Promote => write!(f, "promote a lagging standby"),
            SourceFault::Flood => write!(f, "flood the tables"),
            SourceFault::Import => write!(f, "import, and roll some back"),
            SourceFault::MigrateOutbox => write!(f, "migrate the outbox"),
            SourceFault::Alter(table, Ddl::Routine) => {
                write!(f, "add an index and a column to t{table}")
            }
            SourceFault::Alter(table, Ddl::VacuumFull) => write!(f, "vacuum full t{table}"),
            SourceFault::Alter(table, Ddl::Truncate) => write!(f, "truncate t{table}"),
            SourceFault::Alter(table, Ddl::Rewrite) => write!(f, "rewrite every row of t{table}"),
            SourceFault::Alter(table, Ddl::AddDefault) => write!(f, "add a default to t{table}"),
            SourceFault::Alter(table, Ddl::DropColumn) => write!(f, "drop a column of t{table}"),
        }
    }
}

/// `addresses` are parted by commas.
pub fn url_of(addresses: &str) -> String {
    format!("postgres://postgres@{addresses}/postgres")
}

impl Source {
    /// With its tables filled, and the oracle's slot made before that.
    ///
    /// With `pair_major`, it is a primary and a standby of that version of PostgreSQL.
    pub async fn start(
        participants: Participants,
        pair_major: Option<u32>,
    ) -> anyhow::Result<Self> {
        let has_outbox = participants.sinks.iter().any(Sink::is_relay);
        let has_tenants = participants.tenants;
        let servers = match pair_major {
            Some(major) => Servers::Pair(Pair::start(major, SETTINGS).await?.into()),
            None => Servers::One(ScratchPostgres::start(SETTINGS).await?.into()),
        };
        let source = Self {
            servers,
            has_outbox,
            has_tenants,
            gate: Gate::default(),
            abandoned: None,
            names_drawn: 0,
        };
        let sql = source.postgres().client().await?;
        workload::create_tables(&sql).await?;
        if has_tenants {
            workload::add_tenants(&sql).await?;
        }
        oracle::begin(&sql).await?;
        workload::fill_tables(&sql).await?;
        if has_outbox {
            outbox::create(&sql).await?;
        }
        Ok(source)
    }

    /// The primary.
    pub fn postgres(&self) -> &ScratchPostgres {
        match &self.servers {
            Servers::One(server) => server,
            Servers::Pair(pair) => &pair.servers.primary,
        }
    }

    fn postgres_mut(&mut self) -> &mut ScratchPostgres {
        match &mut self.servers {
            Servers::One(server) => server,
            Servers::Pair(pair) => &mut pair.servers.primary,
        }
    }

    /// The primary first.
    pub fn servers(&self) -> Vec<&ScratchPostgres> {
        match &self.servers {
            Servers::One(server) => vec![server],
            Servers::Pair(pair) => vec![&pair.servers.primary, &pair.servers.standby],
        }
    }

    pub fn pair(&mut self) -> anyhow::Result<&mut Pair> {
        match &mut self.servers {
            Servers::One(_) => bail!("the source has no standby"),
            Servers::Pair(pair) => Ok(pair),
        }
    }

    /// It follows the primary through promotions.
    pub fn url_for_writes(&self) -> String {
        match &self.servers {
            Servers::One(server) => server.url(),
            Servers::Pair(pair) => url_of(&pair.writes.address),
        }
    }

    pub fn url_for_reads(&self) -> String {
        match &self.servers {
            Servers::One(server) => server.url(),
            Servers::Pair(pair) => url_of(&pair.reads.address),
        }
    }

    /// What the primary has committed. No writer may be running.
    pub async fn read_oracle(&self) -> anyhow::Result<(Vec<Commit>, Vec<OutboxInsert>)> {
        let earlier = match &self.servers {
            Servers::One(_) => &[][..],
            Servers::Pair(pair) => &pair.earlier,
        };
        oracle::read(&self.postgres().client().await?, earlier).await
    }

    async fn ask<T: for<'a> tokio_postgres::types::FromSql<'a>>(
        &self,
        query: &str,
    ) -> anyhow::Result<T> {
        Ok(self.postgres().client().await?.query_one(query, &[]).await?.try_get(0)?)
    }

    /// Where its WAL ends now.
    pub async fn lsn(&self) -> anyhow::Result<u64> {
        Ok(self.ask::<i64>(END_OF_WAL).await?.try_into()?)
    }

    /// Where the WAL ends that it had replayed when it was promoted.
    pub async fn switch_point(&self) -> anyhow::Result<u64> {
        Ok(self
            .ask::<i64>("SELECT (pg_last_wal_replay_lsn() - '0/0')::bigint")
            .await?
            .try_into()?)
    }

    /// Repeats statements that lose a race, such as for a lock or for the slot.
    async fn retry(&self, statements: &str) -> anyhow::Result<()> {
        let session = Session::new(&self.postgres().url());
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
            SourceFault::AdvanceSlot => {
                tokio::time::sleep(LOST_WRITES_DURATION).await;
                self.retry(&format!(
                    "SELECT pg_replication_slot_advance('{SLOT}', pg_current_wal_lsn())"
                ))
                .await?;
            }
            SourceFault::Flood => {
                for transaction in workload::flood() {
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
            SourceFault::MigrateOutbox => {
                self.names_drawn += 1;
                for statement in outbox::migration(&format!("extra_{}", self.names_drawn)) {
                    self.retry(&statement).await?;
                    tokio::time::sleep(LOST_WRITES_DURATION).await;
                }
            }
        }
        Ok(true)
    }

    async fn restart(&mut self, source_fault: SourceFault) -> anyhow::Result<bool> {
        const STARTED: &str = "SELECT pg_postmaster_start_time()";
        let before: SystemTime = self.ask(STARTED).await?;
        match source_fault {
            SourceFault::Crash => self.postgres_mut().crash().await?,
            _ => self.postgres_mut().stop().await?,
        }
        self.postgres_mut().resume().await?;
        Ok(self.ask::<SystemTime>(STARTED).await? > before)
    }

    /// It has landed if commits were lost.
    async fn fork(&mut self, source_fault: SourceFault) -> anyhow::Result<bool> {
        let data = self.postgres().data_dir().to_owned();
        let copy = data.with_extension("copy");
        let gate = self.gate.clone();
        let quiet = gate.write().await;
        self.postgres_mut().crash().await?;
        let mut cp = tokio::process::Command::from(self.postgres().command("/bin/cp"));
        ensure!(
            cp.arg("-Rp").args([&data, &copy]).status().await?.success(),
            "cannot copy PostgreSQL's disk"
        );
        self.postgres_mut().resume().await?;
        let copied_at = self.lsn().await?;
        drop(quiet);
        tokio::time::sleep(RECONNECT_MAX + LOST_WRITES_DURATION).await;

        let _quiet = gate.write().await;
        let (commits, _) = self.read_oracle().await?;
        let has_lost_some = commits.last().is_some_and(|commit| commit.lsn > copied_at);
        self.abandoned = Some(commits);
        self.postgres_mut().crash().await?;
        std::fs::remove_dir_all(&data)?;
        std::fs::rename(&copy, &data)?;
        if source_fault == SourceFault::Promote {
            File::create(data.join("standby.signal"))?;
        }
        self.postgres_mut().resume().await?;
        Ok(has_lost_some && (source_fault != SourceFault::Promote || self.promote().await?))
    }

    async fn promote(&self) -> anyhow::Result<bool> {
        // A query that waited would block the replay that it waits for.
        let was_asked = self.ask("SELECT pg_promote(wait => false)").await?;
        let is_primary =
            async || self.ask::<bool>("SELECT pg_is_in_recovery()").await.ok().filter(|is| !is);
        eventually("the standby is promoted", is_primary).await?;
        Ok(was_asked)
    }

    async fn alter(&mut self, table: &str, ddl: Ddl) -> anyhow::Result<()> {
        self.names_drawn += 1;
        let add = format!("ALTER TABLE {table} ADD extra_{} int", self.names_drawn);
        let statements = match ddl {
            Ddl::Routine => format!("{add}; CREATE INDEX ON {table} (extra_{})", self.names_drawn),
            Ddl::VacuumFull => format!("VACUUM FULL {table}"),
            Ddl::Truncate => format!("TRUNCATE {table}; {}", workload::fill(table)),
            Ddl::Rewrite => oracle::rewrite(table),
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
