//! Giving a target table the columns and the key that a plan needs, and sparing what the user added.

use std::collections::BTreeMap;

use watchd_sdk::sink::SinkError;

use super::mapping::{Column, Plan, Value};
use super::postgres;
use super::shape::{self, Shape, TargetColumn};
use super::steps::{Step, run};
use super::target::{Layout, Target};
use crate::database::{Database, identifier, listed, literal};
use crate::stop;

#[derive(Clone, Copy, PartialEq)]
pub enum Latitude {
    /// The table has rows that stay.
    Add,
    /// It has rows of other ranges, which will be replaced in their own time.
    AddOrRefuse,
    /// It is emptied in this transaction.
    Any { rekey: bool },
}

/// What must be done to a table before it takes a plan's rows.
pub struct Reshaping<'a> {
    target: &'a Target<'a>,
    /// As SQL spells it.
    table: String,
    /// With the renames made.
    shape: Shape,
    layout: Layout,
    renames: Vec<Step>,
    steps: Vec<Step>,
    pub needs_no_rows: bool,
    /// The user's columns, whose values can be kept through a resync.
    pub own_columns: Vec<TargetColumn>,
}

fn source_number(plan: &Plan, column: &Column) -> Option<i32> {
    match column.value {
        Value::Copied(at) => plan.schema.column_numbers.get(at).copied(),
        Value::Computed { .. } => None,
    }
}

fn definition(name: &str, type_name: &str) -> String {
    format!("{} {type_name}", identifier(name))
}

fn quoted(names: &[String]) -> String {
    listed(names.iter().map(|name| identifier(name)))
}

impl<'a> Reshaping<'a> {
    /// Changes nothing.
    pub async fn of(
        database: &mut Database,
        target: &'a Target<'a>,
        latitude: Latitude,
    ) -> Result<Self, SinkError> {
        let types = shape::types(database, target.plan).await?;
        let mut reshaping = Self {
            target,
            table: shape::table(database, target.plan),
            shape: Shape::of(database, target.plan).await?,
            layout: target.layout.clone(),
            renames: Vec::new(),
            steps: Vec::new(),
            needs_no_rows: false,
            own_columns: Vec::new(),
        };
        match target.exists {
            true => reshaping.alter(database, &types, latitude).await?,
            false => reshaping.create(database, &types).await?,
        }
        let Layout { filled, retired, .. } = &mut reshaping.layout;
        if latitude != Latitude::Add {
            retired.extend(std::mem::take(filled).into_keys());
        }
        if matches!(latitude, Latitude::Any { .. }) {
            retired.clear();
        }
        for column in &target.plan.columns {
            reshaping.layout.retired.remove(&column.name);
            reshaping.layout.filled.insert(column.name.clone(), source_number(target.plan, column));
        }
        Ok(reshaping)
    }

    pub fn is_needed(&self) -> bool {
        !self.target.is_current || self.layout != self.target.layout || !self.steps.is_empty()
    }

    /// Makes only the renames, after which the key's columns have the plan's names.
    pub async fn rename(&mut self, database: &mut Database) -> Result<(), SinkError> {
        run(database, self.target.plan, std::mem::take(&mut self.renames)).await
    }

    /// Also enters the table as this sink's.
    pub async fn apply(&mut self, database: &mut Database) -> Result<(), SinkError> {
        if self.is_needed() {
            self.rename(database).await?;
            run(database, self.target.plan, std::mem::take(&mut self.steps)).await?;
            self.target.register(database, &self.layout).await?;
        }
        Ok(())
    }

    fn require(&mut self, alteration: String) {
        self.steps.push(Step::Required(format!("ALTER TABLE {} {alteration}", self.table)));
    }

    fn attempt(&mut self, alteration: String, warning: String) {
        let sql = format!("ALTER TABLE {} {alteration}", self.table);
        self.steps.push(Step::Optional { sql, warning });
    }

    fn needs_rebuild(&self, what: &str) -> SinkError {
        stop(format!(
            "{what} of {} has changed: run once with --rebuild, and without --sharded",
            self.target.plan.source
        ))
    }

    async fn create(&mut self, database: &mut Database, types: &[String]) -> Result<(), SinkError> {
        let plan = self.target.plan;
        let schema = identifier(plan.target.schema());
        let find_schema = format!("SELECT to_regnamespace({})", literal(&schema));
        if database.is_postgres() && database.value(&find_schema).await?.is_none() {
            self.steps.push(Step::Required(format!("CREATE SCHEMA {schema}")));
        }
        let columns = || plan.columns.iter().map(|column| &column.name).zip(types);
        self.layout.key = plan.key_names();
        self.layout.columns = columns().map(|(name, of)| (name.clone(), of.clone())).collect();
        self.steps.push(Step::Required(format!(
            "CREATE TABLE {} ({}, PRIMARY KEY ({}))",
            self.table,
            listed(columns().map(|(name, of)| definition(name, of))),
            quoted(&self.layout.key)
        )));
        Ok(())
    }

    async fn alter(
        &mut self,
        database: &mut Database,
        types: &[String],
        latitude: Latitude,
    ) -> Result<(), SinkError> {
        let plan = self.target.plan;
        if latitude != Latitude::Add {
            self.follow_renames();
        }
        let own_columns = self.columns_of_the_user();
        let has_key = plan.key.iter().all(|(name, _)| self.shape.column(name).is_some());
        if latitude != Latitude::Add
            && has_key
            && !own_columns.is_empty()
            && self.has_row(database, "1 = 1").await?
        {
            self.own_columns.extend(own_columns.iter().filter(|own| !own.is_generated).cloned());
        }
        let retyped = self.retyped(database, types).await?;
        // SQLite cannot alter a key column.
        let is_stuck = !database.is_postgres()
            && self.layout.key.iter().any(|name| retyped.contains_key(name));
        let is_rekeyed =
            !self.layout.key.is_empty() && (self.layout.key != plan.key_names() || is_stuck);
        if is_rekeyed && latitude != (Latitude::Any { rekey: true }) {
            return Err(self.needs_rebuild("the key"));
        }
        let has_returned = retyped.keys().any(|name| self.layout.retired.contains(name));
        if (latitude == Latitude::AddOrRefuse && !retyped.is_empty())
            || (latitude == Latitude::Add && has_returned)
        {
            return Err(self.needs_rebuild("the type of a column"));
        }
        self.needs_no_rows = is_rekeyed || (!retyped.is_empty() && latitude != Latitude::Add);
        if is_rekeyed && !database.is_postgres() {
            return self.recreate(database, types, &own_columns).await;
        }
        if is_rekeyed {
            self.drop_key(database).await?;
        }
        if matches!(latitude, Latitude::Any { .. }) {
            self.drop_columns();
            self.retype(database, retyped);
        }
        if latitude != Latitude::Add && database.is_postgres() {
            self.allow_nulls_where_unfilled();
        }
        for (column, type_name) in plan.columns.iter().zip(types) {
            self.add_column(database, &column.name, type_name, latitude).await?;
        }
        if is_rekeyed {
            self.layout.key = plan.key_names();
            self.require(format!("ADD PRIMARY KEY ({})", quoted(&self.layout.key)));
        }
        Ok(())
    }

    /// A renamed column keeps its indexes, constraints, views and grants.
    fn follow_renames(&mut self) {
        let plan = self.target.plan;
        for column in &plan.columns {
            let Some(number) = source_number(plan, column) else { continue };
            let is_its_past = |(name, filled): &(&String, &Option<i32>)| {
                **filled == Some(number) && plan.columns.iter().all(|kept| kept.name != **name)
            };
            let Some((old, _)) = self.layout.filled.iter().find(is_its_past) else { continue };
            let old = old.clone();
            let new = &column.name;
            let is_taken = self.shape.column(new).is_some_and(|other| other.name != old);
            let renamed = self.shape.columns.iter_mut().find(|column| column.name == old);
            if let Some(renamed) = renamed.filter(|_| !is_taken) {
                self.renames.push(Step::Required(format!(
                    "ALTER TABLE {} RENAME COLUMN {} TO {}",
                    renamed.inherited_from.as_ref().unwrap_or(&self.table),
                    identifier(&old),
                    identifier(new)
                )));
                renamed.name = new.clone();
                self.layout.rename(&old, new);
            }
        }
    }

    fn columns_of_the_user(&self) -> Vec<TargetColumn> {
        let plan = self.target.plan;
        let ours = plan.columns.iter().map(|column| &column.name);
        let mut ours = Vec::from_iter(ours.chain(self.layout.names()));
        // With no record of what was copied, this may have been, and the mapping now leaves it out.
        if self.layout.filled.is_empty() {
            ours.extend(plan.schema.columns.iter().map(|column| &column.name));
        }
        let is_own = |column: &&TargetColumn| {
            !ours.iter().any(|name| self.shape.is_same_name(name, &column.name))
        };
        self.shape.columns.iter().filter(is_own).cloned().collect()
    }

    /// The columns that watchd made and that need another type now, with that type. One that only
    /// has a length or a precision loses it here, with its values unchanged.
    async fn retyped(
        &mut self,
        database: &mut Database,
        types: &[String],
    ) -> Result<BTreeMap<String, String>, SinkError> {
        let plan = self.target.plan;
        let mut retyped = BTreeMap::new();
        for (Column { name, .. }, wanted) in plan.columns.iter().zip(types) {
            let Some(made_as) = self.layout.columns.get(name).filter(|it| *it != wanted).cloned()
            else {
                continue;
            };
            let Some(declared) = self.shape.column(name).map(|it| it.declared_type.clone()) else {
                continue;
            };
            let unlimited = format!("SELECT {}", postgres::unlimited(&literal(&made_as)));
            if !database.is_postgres() || database.value(&unlimited).await?.as_ref() != Some(wanted)
            {
                retyped.insert(name.clone(), wanted.clone());
                continue;
            }
            self.layout.columns.insert(name.clone(), wanted.clone());
            if declared == made_as {
                self.attempt(
                    format!("ALTER COLUMN {} TYPE {wanted}", identifier(name)),
                    format!("column {name:?} of {} stays {made_as}, so a wider value will stop this sync", plan.target),
                );
            }
        }
        Ok(retyped)
    }

    fn retype(&mut self, database: &Database, retyped: BTreeMap<String, String>) {
        // SQLite can only drop the column and add it again, which an index would prevent.
        if !database.is_postgres() && !retyped.is_empty() {
            self.steps.push(Step::SetObjectsAside);
        }
        for (name, type_name) in retyped {
            if database.is_postgres() {
                self.require(format!(
                    "ALTER COLUMN {} TYPE {type_name} USING NULL",
                    identifier(&name)
                ));
            } else {
                self.require(format!("DROP COLUMN {}", identifier(&name)));
                self.require(format!("ADD COLUMN {}", definition(&name, &type_name)));
            }
            self.layout.columns.insert(name, type_name);
        }
    }

    /// Those that watchd made and the plan no longer has. One that something uses becomes the user's.
    fn drop_columns(&mut self) {
        let plan = self.target.plan;
        let is_gone = |name: &String, _: &mut String| {
            plan.columns.iter().all(|column| !self.shape.is_same_name(&column.name, name))
        };
        for (name, _) in Vec::from_iter(self.layout.columns.extract_if(.., is_gone)) {
            let warning = format!(
                "column {name:?} of {} is no longer copied. It stays, without its values, since an \
                 index, a constraint or a view uses it",
                plan.target
            );
            match self.shape.column(&name).map(|column| column.has_dependents) {
                Some(true) => self.steps.push(Step::Warn(warning)),
                Some(false) => self.attempt(format!("DROP COLUMN {}", identifier(&name)), warning),
                None => {}
            }
        }
    }

    /// A column that stays in the user's table, after the source has dropped it, must not reject rows.
    fn allow_nulls_where_unfilled(&mut self) {
        let plan = self.target.plan;
        let is_unfilled = |column: &&TargetColumn| {
            column.is_required
                && self.layout.filled.contains_key(&column.name)
                && plan.columns.iter().all(|kept| kept.name != column.name)
        };
        for TargetColumn { name, .. } in
            Vec::from_iter(self.shape.columns.iter().filter(is_unfilled).cloned())
        {
            // First, since a later step may drop the column.
            let sql = format!(
                "ALTER TABLE {} ALTER COLUMN {} DROP NOT NULL",
                self.table,
                identifier(&name)
            );
            let warning =
                format!("column {name:?} of {} is no longer copied, and is NOT NULL", plan.target);
            self.steps.insert(0, Step::Optional { sql, warning });
        }
    }

    async fn has_row(&self, database: &mut Database, condition: &str) -> Result<bool, SinkError> {
        let rows = shape::own_rows(database, self.target.plan).await?;
        Ok(database
            .value(&format!("SELECT 1 FROM {rows} WHERE {condition} LIMIT 1"))
            .await?
            .is_some())
    }

    /// Fails if a column that sync is about to start filling has values that are in the way.
    async fn check_unused(
        &self,
        database: &mut Database,
        name: &str,
        latitude: Latitude,
    ) -> Result<(), SinkError> {
        let plan = self.target.plan;
        let column = identifier(name);
        let is_made_by_user = self.layout.key.is_empty();
        let used = match latitude {
            Latitude::Any { rekey: true } => return Ok(()),
            _ if is_made_by_user && self.layout.filled.is_empty() => return Ok(()),
            // One value in every row is what the source's migration leaves, when it is run here first.
            Latitude::Any { .. } | Latitude::AddOrRefuse if is_made_by_user => {
                let rows = shape::own_rows(database, plan).await?;
                format!(
                    "CAST({column} AS text) IS DISTINCT FROM (SELECT CAST({column} AS text) FROM {rows} LIMIT 1)"
                )
            }
            _ => format!("{column} IS NOT NULL"),
        };
        match self.has_row(database, &used).await? {
            false => Ok(()),
            true => Err(stop(format!(
                "{} has a new column {name:?}, and the target has values in one by that name: \
                 rename that, or run once with --rebuild to replace them",
                plan.source
            ))),
        }
    }

    async fn add_column(
        &mut self,
        database: &mut Database,
        name: &str,
        type_name: &str,
        latitude: Latitude,
    ) -> Result<(), SinkError> {
        let is_ours = self.layout.names().any(|ours| self.shape.is_same_name(ours, name));
        let is_retired = self.layout.retired.contains(name);
        let has_rows = !matches!(latitude, Latitude::Any { .. });
        match self.shape.column(name) {
            // Rows that were there before would be NULL in a column that somebody dropped.
            None if is_ours && has_rows && !is_retired => {
                return Err(self.needs_rebuild("the target's copy"));
            }
            None => self.require(format!("ADD COLUMN {}", definition(name, type_name))),
            // In the source, a column that comes with no resync is NULL in every row.
            Some(_) if is_retired && latitude == Latitude::Add => {
                return self.check_unused(database, name, latitude).await;
            }
            Some(column) if is_ours || column.is_generated => return Ok(()),
            Some(_) => return self.check_unused(database, name, latitude).await,
        }
        self.layout.columns.insert(name.to_owned(), type_name.to_owned());
        Ok(())
    }

    /// In PostgreSQL.
    async fn drop_key(&mut self, database: &mut Database) -> Result<(), SinkError> {
        let plan = self.target.plan;
        if let Some(constraint) = database.value(&postgres::primary_key(plan)).await? {
            self.require(format!("DROP CONSTRAINT {}", identifier(&constraint)));
        }
        for name in std::mem::take(&mut self.layout.key) {
            self.require(format!("ALTER COLUMN {} DROP NOT NULL", identifier(&name)));
        }
        Ok(())
    }

    /// In SQLite, where only a new table can have another key.
    async fn recreate(
        &mut self,
        database: &mut Database,
        types: &[String],
        own_columns: &[TargetColumn],
    ) -> Result<(), SinkError> {
        let plan = self.target.plan;
        if let Some(TargetColumn { name, .. }) = own_columns.first() {
            return Err(stop(format!(
                "the key of {} has changed, so {} must be made again, which would lose its column \
                 {name:?}: save that and drop it, or drop the table",
                plan.source, plan.target
            )));
        }
        self.steps.push(Step::SetObjectsAside);
        self.steps.push(Step::Required(format!("DROP TABLE {}", self.table)));
        self.create(database, types).await
    }
}
