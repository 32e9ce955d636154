//! What a sync is asked to do, and whether its target allows that.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use watchd_proto::pb;
use watchd_sdk::Table;
use watchd_sdk::sink::SinkError;

use super::mapping::{Mapping, Plan};
use super::target::Target;
use super::{sqlite, types};
use crate::database::{Database, Store, literal};
use crate::{DatabaseUrl, stop};

pub struct Settings {
    pub url: DatabaseUrl,
    pub name: String,
    /// With their columns as they were at the start.
    pub tables: Vec<Table>,
    pub mapping: Mapping,
    pub sharded: bool,
    pub overwrite: bool,
    /// Cleared once the rebuild has committed.
    pub rebuild: AtomicBool,
}

impl Settings {
    pub(super) fn is_rebuilding(&self) -> bool {
        self.rebuild.load(Ordering::SeqCst)
    }

    /// Finds what would stop the sink, before anything is written.
    pub async fn check(&self, source: Option<&pb::SourceIdentity>) -> Result<(), SinkError> {
        if self.sharded && matches!(self.url, DatabaseUrl::Sqlite(_)) {
            return Err(stop("SQLite has one writer at a time: leave out --sharded"));
        }
        let plans: Vec<Plan> =
            self.tables.iter().map(|table| self.mapping.plan(table)).collect::<Result<_, _>>()?;
        let (mut store, mut names) = (Store::new(&self.url, &self.name, "sync"), BTreeMap::new());
        store.load().await?;
        let database = store.database().await?;
        for plan in &plans {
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
            if let Some(source) = source.filter(|_| database.is_postgres()) {
                check_is_not_source(database, plan, source).await?;
            }
            types(database, plan).await?;
            Target::inspect(database, plan, self).await?;
        }
        Ok(())
    }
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
