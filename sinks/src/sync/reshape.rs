//! Giving a target table the columns and the key that a plan needs, and sparing what the user added.

use std::collections::{BTreeMap, VecDeque};

use watchd_sdk::sink::SinkError;

use super::mapping::{Column, Plan, Value};
use super::shape::{self, Shape, TargetColumn};
use super::target::{Layout, Target};
use super::{postgres, sqlite};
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

enum Step {
    Required(String),
    /// An object of the user's may be in its way. Then the warning is logged instead.
    Optional {
        sql: String,
        warning: String,
    },
    Warn(String),
    /// Drops the user's indexes and triggers in SQLite. They are made again after the last step.
    SetObjectsAside,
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
        if matches!(latitude, Latitude::Any { .. }) {
            reshaping.layout.filled.clear();
        }
        for column in &target.plan.columns {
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
        stop(format!("{what} of {} has changed: run once with --rebuild", self.target.plan.source))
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
        if self.target.is_known && has_key {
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
        if !retyped.is_empty() && latitude == Latitude::AddOrRefuse {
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
        let ours = ours.chain(self.layout.columns.keys()).chain(self.layout.filled.keys());
        // Whatever is known of the past, values that a mapping now leaves out must not be kept.
        let ours =
            Vec::from_iter(ours.chain(plan.schema.columns.iter().map(|column| &column.name)));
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
                "column {name:?} of {} is no longer copied. It stays, with no values, since an \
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

    async fn add_column(
        &mut self,
        database: &mut Database,
        name: &str,
        type_name: &str,
        latitude: Latitude,
    ) -> Result<(), SinkError> {
        let plan = self.target.plan;
        let mut ours = self.layout.columns.keys().chain(self.layout.filled.keys());
        let is_ours = ours.any(|ours| self.shape.is_same_name(ours, name));
        let has_rows = !matches!(latitude, Latitude::Any { .. });
        match self.shape.column(name) {
            // Rows that were there before would be NULL in a column that somebody dropped.
            None if is_ours && has_rows => return Err(self.needs_rebuild("the target's copy")),
            None => self.require(format!("ADD COLUMN {}", definition(name, type_name))),
            Some(_) if is_ours => return Ok(()),
            Some(column) => {
                // In the source, a column that comes with no resync is NULL in every row.
                let is_new = !self.layout.key.is_empty()
                    || (latitude == Latitude::Add && !self.layout.filled.is_empty());
                if is_new && has_rows && !column.is_generated {
                    let rows = shape::own_rows(database, plan).await?;
                    let used = format!(
                        "SELECT 1 FROM {rows} WHERE {} IS NOT NULL LIMIT 1",
                        identifier(name)
                    );
                    if database.value(&used).await?.is_some() {
                        return Err(stop(format!(
                            "{} has a new column {name:?}, and the target has one of its own by that name: \
                             rename that, or pass --rebuild to replace its values",
                            plan.source
                        )));
                    }
                }
                return Ok(());
            }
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

impl Layout {
    fn rename(&mut self, old: &str, new: &str) {
        self.key.iter_mut().filter(|name| *name == old).for_each(|name| *name = new.to_owned());
        if let Some(type_name) = self.columns.remove(old) {
            self.columns.insert(new.to_owned(), type_name);
        }
        if let Some(number) = self.filled.remove(old) {
            self.filled.insert(new.to_owned(), number);
        }
    }
}

async fn run(database: &mut Database, plan: &Plan, steps: Vec<Step>) -> Result<(), SinkError> {
    let mut steps = VecDeque::from(steps);
    while let Some(step) = steps.pop_front() {
        match step {
            Step::Required(sql) => database.run(&sql).await.map_err(|mut failure| {
                failure.why = format!("{}, to: {sql}", failure.why);
                failure
            })?,
            Step::Optional { sql, warning } => {
                match database.run(&format!("SAVEPOINT step; {sql}; RELEASE step")).await {
                    Err(failure) if !failure.may_pass => {
                        database.run("ROLLBACK TO step; RELEASE step").await?;
                        tracing::warn!("{warning} ({})", failure.why);
                    }
                    outcome => outcome?,
                }
            }
            Step::Warn(warning) => tracing::warn!("{warning}"),
            Step::SetObjectsAside => {
                for mut object in database.query(&sqlite::objects_of_the_user(plan)).await? {
                    let [kind, name, sql] =
                        std::array::from_fn(|at| object[at].take().unwrap_or_default());
                    steps.push_front(Step::Required(format!("DROP {kind} {}", identifier(&name))));
                    steps.push_back(Step::Required(sql));
                }
            }
        }
    }
    Ok(())
}
