//! What a sync is asked to do, and whether its target allows that.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use watchd_proto::pb;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Table, TableName};

use super::mapping::{Mapping, Plan};
use super::target::Target;
use super::{postgres, sqlite, target_schema};
use crate::database::{Database, LedgerStore, literal, narrow_cursors};
use crate::{DatabaseUrl, stop};

pub struct Settings {
    pub url: DatabaseUrl,
    pub name: String,
    /// With their columns as they were at the start.
    pub tables: Vec<Table>,
    pub mapping: Mapping,
    pub sharded: bool,
    pub overwrite: bool,
    /// The sync ends at a version that the cursor may have passed already, and so may never claim.
    pub has_fixed_goal: bool,
    /// Cleared once the rebuild has committed.
    pub rebuild: AtomicBool,
}

impl Settings {
    pub(super) fn is_rebuilding(&self) -> bool {
        self.rebuild.load(Ordering::SeqCst)
    }

    pub(super) async fn plan(
        &self,
        database: &mut Database,
        table: &Table,
    ) -> Result<Plan, SinkError> {
        self.mapping.plan(table, default_target(database, table.name()).await?)
    }

    pub(super) async fn plans(&self, database: &mut Database) -> Result<Vec<Plan>, SinkError> {
        let mut plans = Vec::new();
        for table in &self.tables {
            plans.push(self.plan(database, table).await?);
        }
        Ok(plans)
    }

    /// Makes every range take a snapshot of this table, and of no other. Call it in a transaction.
    pub(super) async fn forget_table(
        &self,
        database: &mut Database,
        source: &TableName,
    ) -> Result<(), SinkError> {
        let others = self.tables.iter().map(Table::name).filter(|name| *name != source);
        narrow_cursors(database, &self.name, &Vec::from_iter(others.cloned())).await
    }

    /// Finds what would stop the sink, before anything is written.
    pub async fn check(&self, source: Option<&pb::SourceIdentity>) -> Result<(), SinkError> {
        if self.sharded && matches!(self.url, DatabaseUrl::Sqlite(_)) {
            return Err(stop("SQLite has one writer at a time: leave out --sharded"));
        }
        let mut store = LedgerStore::new(&self.url, &self.name, "sync");
        let mut names = BTreeMap::new();
        store.load().await?;
        let database = store.database().await?;
        if let Database::Postgres(client) = database {
            postgres::act_as_replica(client).await?;
        }
        for plan in &self.plans(database).await? {
            let name = match database.is_postgres() {
                true => plan.target.to_string(),
                false => sqlite::name(plan).to_ascii_lowercase(),
            };
            if let Some(other) = names.insert(name, &plan.source) {
                let Plan { source, target, .. } = plan;
                return Err(stop(format!(
                    "{other} and {source} would both fill {target}: map one `into` another table"
                )));
            }
            if plan.target != plan.source {
                tracing::info!("{} goes into {}", plan.source, plan.target);
            }
            if let Some(source) = source.filter(|_| database.is_postgres()) {
                check_is_not_source(database, plan, source).await?;
            }
            if let Database::Postgres(client) = database {
                let idle = postgres::SideEffects::of(client, plan).await?.idle_triggers.join(", ");
                if !idle.is_empty() {
                    let table = &plan.target;
                    tracing::info!(
                        "as under a subscription, these triggers of {table} do not fire: {idle}"
                    );
                }
            }
            target_schema::types(database, plan).await?;
            Target::inspect(database, plan, self).await?;
        }
        Ok(())
    }
}

/// The source's own name. But a role that keeps its tables outside `public` keeps the copies of
/// that schema's tables there too, unless `public` has one to fill.
async fn default_target(
    database: &mut Database,
    source: &TableName,
) -> Result<TableName, SinkError> {
    if !database.is_postgres() || source.schema() != "public" {
        return Ok(source.clone());
    }
    let sql = format!(
        "SELECT coalesce((SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
           WHERE relname = {} AND nspname IN ('public', current_schema()) \
           ORDER BY has_table_privilege(c.oid, 'INSERT') DESC, nspname <> 'public' LIMIT 1), current_schema())",
        literal(source.name())
    );
    Ok(database
        .value(&sql)
        .await?
        .map_or(source.clone(), |schema| TableName::new(schema, source.name())))
}

/// A copy of the source's disk has its identifier too, but no slot that is being read.
async fn check_is_not_source(
    database: &mut Database,
    plan: &Plan,
    source: &pb::SourceIdentity,
) -> Result<(), SinkError> {
    let sql = format!(
        "SELECT 1 FROM pg_control_system(), pg_replication_slots WHERE system_identifier::text = {} \
           AND database = current_database() AND datoid = {} AND active",
        literal(&source.system_id),
        source.database_oid
    );
    if plan.source == plan.target && database.value(&sql).await?.is_some() {
        let table = &plan.source;
        return Err(stop(format!(
            "the target is the source itself: map {table} `into` another table"
        )));
    }
    Ok(())
}
