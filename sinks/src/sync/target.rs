//! Which sink owns a target table, and which of its columns.
//!
//! `watchd_tables` has a row for each table that a sink fills. The row is written in the transaction
//! that first fills the table or rebuilds it, so the mapping's fingerprint commits with the cursor.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use watchd_sdk::sink::SinkError;

use super::mapping::{Column, Plan, Value};
use super::patch::AlterId;
use super::target_schema::from_clause;
use super::{Settings, postgres, row_counts, sqlite};
use crate::database::{Database, clear_cursors, comma_list, literal};
use crate::stop;

pub const REGISTRY: &str = "name text PRIMARY KEY, sink text NOT NULL, source text NOT NULL, \
    fingerprint text NOT NULL, identity text NOT NULL, layout text NOT NULL";

/// What watchd made of a table, and so may change again. The rest is the user's.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ManagedLayout {
    /// Empty if the user made the table.
    pub key: Vec<String>,
    /// The columns that watchd made, each with its type.
    pub columns: BTreeMap<String, String>,
    /// The columns that watchd writes, whoever made them, each with the number of the source column
    /// that it copies, where that is known.
    #[serde(default)]
    pub filled: BTreeMap<String, Option<i32>>,
    /// The columns that a sharded sync no longer writes. They keep old values until each range has
    /// cleared its own.
    #[serde(default)]
    pub retired: BTreeSet<String>,
    /// The alter that one range of a sharded sync has applied for all. Others may not have reached it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_alter: Option<AlterId>,
}

impl ManagedLayout {
    /// The names of the columns that are not the user's.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.columns.keys().chain(self.filled.keys()).chain(&self.retired)
    }

    /// Whether the table has since been altered for other columns than the plan's.
    pub fn contradicts(&self, plan: &Plan) -> bool {
        plan.columns.iter().any(|column| {
            let Some(number) = plan.source_number(column) else { return false };
            let differs = |(name, filled): (&String, &Option<i32>)| {
                filled.is_some_and(|filled| (*name == column.name) != (filled == number))
            };
            self.retired.contains(&column.name) || self.filled.iter().any(differs)
        })
    }

    /// The plan with the names that later alters have given its columns, and without those that they
    /// have dropped. `None` if the columns' numbers do not tell.
    pub fn translate(&self, plan: &Plan) -> Option<Plan> {
        let mut translated = Plan { columns: Vec::new(), ..plan.clone() };
        for column in &plan.columns {
            if matches!(column.value, Value::Computed { .. }) {
                translated.columns.push(column.clone());
                continue;
            }
            let number = plan.source_number(column)?;
            let found = self.filled.iter().find(|(_, filled)| **filled == Some(number));
            let renamed = |(name, _): (&String, _)| Column { name: name.clone(), ..column.clone() };
            translated.columns.extend(found.map(renamed));
        }
        let key = plan.key.iter().map(|(_, at)| Some((translated.copy_of(*at)?.to_owned(), *at)));
        translated.key = key.collect::<Option<_>>()?;
        Some(translated)
    }

    pub fn rename(&mut self, old: &str, new: &str) {
        self.key.iter_mut().filter(|name| *name == old).for_each(|name| *name = new.to_owned());
        if let Some(type_name) = self.columns.remove(old) {
            self.columns.insert(new.to_owned(), type_name);
        }
        if let Some(number) = self.filled.remove(old) {
            self.filled.insert(new.to_owned(), number);
        }
    }
}

pub struct Target<'a> {
    pub plan: &'a Plan,
    sink: &'a str,
    pub exists: bool,
    /// Some sink filled the table.
    is_known: bool,
    /// This sink filled the table, with this mapping.
    pub is_current: bool,
    pub layout: ManagedLayout,
    /// Another sink whose cursor counts on the table.
    other_sink: Option<String>,
}

/// `None` if there is no such table. It changes when the table is dropped and made again.
async fn identity(database: &mut Database, plan: &Plan) -> Result<Option<String>, SinkError> {
    let sql =
        if database.is_postgres() { postgres::identity(plan) } else { sqlite::identity(plan) };
    Ok(database.value(&sql).await?)
}

impl<'a> Target<'a> {
    /// Fails if the sink may not write the table. Changes nothing.
    pub async fn inspect(
        database: &mut Database,
        plan: &'a Plan,
        settings: &'a Settings,
    ) -> Result<Self, SinkError> {
        let target = Self::look_up(database, plan, settings).await?;
        if !target.exists || target.is_known || settings.overwrite {
            return Ok(target);
        }
        let any_row = format!("SELECT 1 FROM {} LIMIT 1", from_clause(database, plan).await?);
        if database.value(&any_row).await?.is_none() {
            return Ok(target);
        }
        // Another instance may just have filled it.
        let target = Self::look_up(database, plan, settings).await?;
        target.is_known.then_some(target).ok_or_else(|| {
            stop(format!(
                "{} in the target has rows that watchd did not put there: \
                 pass --overwrite to replace them, or map {} `into` another table",
                plan.target, plan.source
            ))
        })
    }

    /// The same, and no other range alters the table before the transaction ends. Only for PostgreSQL.
    pub async fn inspect_locked(
        database: &mut Database,
        plan: &'a Plan,
        settings: &'a Settings,
    ) -> Result<Self, SinkError> {
        if identity(database, plan).await?.is_some() {
            let table = plan.target.quoted();
            // If the role may not, opening the table's writer says what to grant.
            database.attempt(&format!("LOCK ONLY {table} IN ROW EXCLUSIVE MODE")).await?;
        }
        Self::inspect(database, plan, settings).await
    }

    /// Reads only the registry, so it waits for no lock on the table.
    pub async fn look_up(
        database: &mut Database,
        plan: &'a Plan,
        settings: &'a Settings,
    ) -> Result<Self, SinkError> {
        let Plan { source, target: name, .. } = plan;
        let sink = &*settings.name;
        let rebuilds = settings.is_rebuilding();
        let identity = identity(database, plan).await?;
        let mut target = Self {
            plan,
            sink,
            exists: identity.is_some(),
            is_known: false,
            is_current: false,
            layout: ManagedLayout::default(),
            other_sink: None,
        };
        let changed = || {
            stop(format!(
                "the mapping of {source} is not the one that filled the target: \
                 pass --rebuild to compute it again from a snapshot"
            ))
        };
        let sql = format!(
            "SELECT name, sink, source, fingerprint, identity, layout FROM watchd_tables WHERE {}",
            target.registry_condition()
        );
        let has_registry = database.has_table("watchd_tables").await?;
        for row in if has_registry { database.query(&sql).await? } else { Vec::new() } {
            let [filled, by, from, fingerprint, stored_identity, layout] =
                std::array::from_fn(|at| row[at].as_deref().unwrap_or_default());
            if filled != name.to_string() {
                if rebuilds { continue } else { return Err(changed()) }
            }
            target.other_sink = (by != sink).then(|| by.to_owned());
            if identity.as_deref() != Some(stored_identity) {
                continue;
            }
            let damaged = |_| stop(format!("the row of {name} in watchd_tables is damaged"));
            target.layout = serde_json::from_str(layout).map_err(damaged)?;
            if from != source.to_string() {
                // The stored numbers are those of another source table's columns.
                target.layout.filled.values_mut().for_each(|number| *number = None);
            }
            target.is_known = true;
            target.is_current = by == sink && fingerprint == plan.fingerprint;
            if by != sink && !settings.overwrite {
                return Err(stop(format!(
                    "{name} in the target is filled by sink {by}, from {from}: \
                     pass --name {by} to go on as that sink, or --overwrite to take the table from it"
                )));
            } else if by == sink && !target.is_current && !rebuilds {
                return Err(changed());
            }
        }
        Ok(target)
    }

    fn registry_condition(&self) -> String {
        let [name, source] =
            [&self.plan.target, &self.plan.source].map(|name| literal(&name.to_string()));
        format!("name = {name} OR (sink = {} AND source = {source})", literal(self.sink))
    }

    /// Records in `watchd_tables` that this sink fills the table.
    pub async fn register(
        &self,
        database: &mut Database,
        layout: &ManagedLayout,
    ) -> Result<(), SinkError> {
        if !database.is_postgres() {
            database.run(&sqlite::create_marker(self.plan)).await?;
        }
        if let Some(other) = &self.other_sink {
            clear_cursors(database, other).await?;
        }
        if !self.is_current {
            row_counts::reset(database, self.plan).await?;
        }
        let Plan { source, target, fingerprint, .. } = self.plan;
        let identity = identity(database, self.plan).await?.unwrap_or_default();
        let layout = serde_json::to_string(layout).map_err(stop)?;
        let row =
            [&target.to_string(), self.sink, &source.to_string(), fingerprint, &identity, &layout];
        let replace = format!(
            "DELETE FROM watchd_tables WHERE {}; INSERT INTO watchd_tables VALUES ({})",
            self.registry_condition(),
            comma_list(row.map(literal))
        );
        Ok(database.run(&replace).await?)
    }
}
