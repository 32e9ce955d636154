//! Whose a target table is, and giving it the shape that a plan needs.
//!
//! `watchd_tables` has a row for each table that a sink fills. The row is written in the transaction
//! that first fills the table or rebuilds it, so the mapping's fingerprint commits with the cursor.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use watchd_sdk::sink::SinkError;

use super::mapping::Plan;
use super::{Settings, postgres, sqlite};
use crate::database::{Database, forget, identifier, listed, literal};
use crate::stop;

pub const REGISTRY: &str = "name text PRIMARY KEY, sink text NOT NULL, source text NOT NULL, \
    fingerprint text NOT NULL, identity text NOT NULL, layout text NOT NULL";
/// Both databases limit the columns of a result.
const STAMPS_PER_QUERY: usize = 1000;

/// What watchd made of a table, and so may change again. The rest is the user's.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Empty if the user made the table.
    key: Vec<String>,
    /// Each with its type.
    columns: BTreeMap<String, String>,
}

pub struct Target<'a> {
    plan: &'a Plan,
    sink: &'a str,
    /// As SQL spells it.
    pub table: String,
    pub exists: bool,
    /// Some sink filled it.
    is_known: bool,
    /// This sink filled it, with this mapping.
    pub is_current: bool,
    layout: Layout,
    /// Another sink whose cursor counts on the table.
    other_sink: Option<String>,
}

/// What must be done to a table before it takes a plan's rows.
pub struct Reshaping {
    statements: Vec<String>,
    layout: Layout,
    pub needs_no_rows: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Latitude {
    /// The table has rows that stay.
    Add,
    /// It has rows of other ranges, which will be replaced in their own time.
    AddOrRefuse,
    /// It has been emptied in this transaction.
    Any { rekey: bool },
}

/// Which table has a plan's name. Statements go by name, so they would also write to another.
pub struct Stamp {
    query: String,
    /// `None` if there is no such table. It changes when the table is dropped and made again.
    identity: Option<String>,
}

impl Stamp {
    pub async fn of(database: &mut Database, plan: &Plan) -> Result<Self, SinkError> {
        let query =
            if database.is_postgres() { postgres::identity(plan) } else { sqlite::identity(plan) };
        Ok(Self { identity: database.value(&query).await?, query })
    }

    pub async fn check(
        database: &mut Database,
        stamps: impl Iterator<Item = &Self>,
    ) -> Result<(), SinkError> {
        for stamps in Vec::from_iter(stamps).chunks(STAMPS_PER_QUERY) {
            let all = listed(stamps.iter().map(|stamp| format!("({})", stamp.query)));
            let now = database.query(&format!("SELECT {all}")).await?.concat();
            if !now.iter().eq(stamps.iter().map(|stamp| &stamp.identity)) {
                return Err(SinkError::Retry("a table has been replaced in the target".into()));
            }
        }
        Ok(())
    }
}

impl<'a> Target<'a> {
    /// Fails if the sink may not write the table. Changes nothing.
    pub async fn inspect(
        database: &mut Database,
        plan: &'a Plan,
        settings: &'a Settings,
    ) -> Result<Self, SinkError> {
        let target = Self::look_up(database, plan, settings).await?;
        let any_row = format!("SELECT 1 FROM {} LIMIT 1", target.table);
        if !target.exists
            || target.is_known
            || settings.overwrite
            || database.value(&any_row).await?.is_none()
        {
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

    /// By the registry alone, so it waits for no lock on the table.
    pub async fn look_up(
        database: &mut Database,
        plan: &'a Plan,
        settings: &'a Settings,
    ) -> Result<Self, SinkError> {
        let Plan { source, target: name, .. } = plan;
        let (sink, rebuilds) = (&*settings.name, settings.is_rebuilding());
        let table = if database.is_postgres() { name.quoted() } else { sqlite::table(plan) };
        let identity = Stamp::of(database, plan).await?.identity;
        let mut target = Self {
            plan,
            sink,
            table,
            exists: identity.is_some(),
            is_known: false,
            is_current: false,
            layout: Layout::default(),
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
            target.its_rows()
        );
        let has_registry = database.has_table("watchd_tables").await?;
        for row in if has_registry { database.query(&sql).await? } else { Vec::new() } {
            let [filled, by, from, fingerprint, stamp, layout] =
                std::array::from_fn(|at| row[at].as_deref().unwrap_or_default());
            if filled != name.to_string() {
                if rebuilds { continue } else { return Err(changed()) }
            }
            target.other_sink = (by != sink).then(|| by.to_owned());
            if identity.as_deref() != Some(stamp) {
                continue;
            }
            let damaged = |_| stop(format!("the row of {name} in watchd_tables is damaged"));
            (target.is_known, target.layout) =
                (true, serde_json::from_str(layout).map_err(damaged)?);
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

    fn its_rows(&self) -> String {
        let [name, source] =
            [&self.plan.target, &self.plan.source].map(|name| literal(&name.to_string()));
        format!("name = {name} OR (sink = {} AND source = {source})", literal(self.sink))
    }

    /// `None` if there is nothing to do. `types` are those of the plan's columns.
    pub async fn reshaping(
        &self,
        database: &mut Database,
        types: &[String],
        latitude: Latitude,
    ) -> Result<Option<Reshaping>, SinkError> {
        let Self { plan, table, .. } = self;
        let wanted = || plan.columns.iter().map(|column| &column.name).zip(types);
        let definition = |(name, of): (&String, &String)| format!("{} {of}", identifier(name));
        let key = Vec::from_iter(plan.key.iter().map(|(name, _)| name.clone()));
        let needs_rebuild = |what: &str| {
            let source = &plan.source;
            Err(stop(format!("{what} of {source} has changed: run once with --rebuild")))
        };
        let is_retyped = |(name, of): (&String, &String)| {
            self.layout.columns.get(name).is_some_and(|made_as| made_as != of)
        };
        // SQLite cannot alter a key column.
        let is_stuck =
            !database.is_postgres() && wanted().any(|it| key.contains(it.0) && is_retyped(it));
        let is_rekeyed = !self.layout.key.is_empty() && (self.layout.key != key || is_stuck);
        if is_rekeyed && latitude != (Latitude::Any { rekey: true }) {
            return needs_rebuild("the key");
        }
        if !self.exists || is_rekeyed {
            let mut statements = Vec::from_iter(self.exists.then(|| format!("DROP TABLE {table}")));
            let schema = plan.target.schema();
            let find_schema = format!("SELECT to_regnamespace({})", literal(&identifier(schema)));
            if database.is_postgres() && database.value(&find_schema).await?.is_none() {
                statements.push(format!("CREATE SCHEMA {}", identifier(schema)));
            }
            let (columns, primary) =
                (listed(wanted().map(definition)), listed(key.iter().map(|name| identifier(name))));
            statements.push(format!("CREATE TABLE {table} ({columns}, PRIMARY KEY ({primary}))"));
            let columns = wanted().map(|(name, of)| (name.clone(), of.clone())).collect();
            return Ok(Some(Reshaping {
                statements,
                layout: Layout { key, columns },
                needs_no_rows: false,
            }));
        }

        let sql =
            if database.is_postgres() { postgres::columns(plan) } else { sqlite::columns(plan) };
        let present = Vec::from_iter(
            database.query(&sql).await?.into_iter().filter_map(|mut row| row.swap_remove(0)),
        );
        let (mut statements, mut layout) = (Vec::new(), self.layout.clone());
        let mut alter = |how: String| statements.push(format!("ALTER TABLE {table} {how}"));
        layout.columns.retain(|name, _| {
            let is_gone =
                wanted().all(|(kept, _)| kept != name) && matches!(latitude, Latitude::Any { .. });
            if is_gone && present.contains(name) {
                alter(format!("DROP COLUMN {}", identifier(name)));
            }
            !is_gone
        });
        for column @ (name, of) in wanted() {
            match latitude {
                _ if !present.contains(name) => {
                    // Rows that were there before would be NULL in a column that somebody dropped.
                    if layout.columns.contains_key(name)
                        && !matches!(latitude, Latitude::Any { .. })
                    {
                        return needs_rebuild("the target's copy");
                    }
                    alter(format!("ADD COLUMN {}", definition(column)))
                }
                // In a table that watchd made, a column of the user's has the name of a new one.
                _ if !layout.key.is_empty() && !layout.columns.contains_key(name) => {
                    let used = format!(
                        "SELECT 1 FROM {table} WHERE {} IS NOT NULL LIMIT 1",
                        identifier(name)
                    );
                    if !matches!(latitude, Latitude::Any { .. })
                        && database.value(&used).await?.is_some()
                    {
                        return Err(stop(format!(
                            "{} has a new column {name:?}, and the target has one of its own by that name: \
                             rename that, or pass --rebuild to replace its values",
                            plan.source
                        )));
                    }
                }
                _ if !is_retyped(column) => continue,
                Latitude::Add => continue,
                Latitude::AddOrRefuse => return needs_rebuild("the type of a column"),
                Latitude::Any { .. } if database.is_postgres() => {
                    alter(format!("ALTER COLUMN {} TYPE {of} USING NULL", identifier(name)))
                }
                Latitude::Any { .. } => {
                    alter(format!("DROP COLUMN {}", identifier(name)));
                    alter(format!("ADD COLUMN {}", definition(column)));
                }
            }
            layout.columns.insert(name.clone(), of.clone());
        }
        let needs_no_rows = wanted().any(is_retyped);
        let is_needed = !self.is_current || layout != self.layout || !statements.is_empty();
        Ok(is_needed.then_some(Reshaping { statements, layout, needs_no_rows }))
    }

    /// Also enters the table as this sink's.
    pub async fn reshape(
        &self,
        database: &mut Database,
        reshaping: Reshaping,
    ) -> Result<(), SinkError> {
        let Reshaping { mut statements, layout, .. } = reshaping;
        statements.extend((!database.is_postgres()).then(|| sqlite::stamp(self.plan)));
        for statement in statements {
            database.run(&statement).await.map_err(|mut failure| {
                failure.why = format!("{}, to: {statement}", failure.why);
                failure
            })?;
        }
        if let Some(other) = &self.other_sink {
            forget(database, other).await?;
        }
        let Plan { source, target, fingerprint, .. } = self.plan;
        let identity = Stamp::of(database, self.plan).await?.identity.unwrap_or_default();
        let layout = serde_json::to_string(&layout).map_err(stop)?;
        let row =
            [&target.to_string(), self.sink, &source.to_string(), fingerprint, &identity, &layout];
        let enter = format!(
            "DELETE FROM watchd_tables WHERE {}; INSERT INTO watchd_tables VALUES ({})",
            self.its_rows(),
            listed(row.map(literal))
        );
        Ok(database.run(&enter).await?)
    }
}
