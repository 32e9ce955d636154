//! Giving a target table the columns and the key that a plan needs, and sparing what the user added.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use watchd_sdk::sink::SinkError;

use super::mapping::Column;
use super::postgres;
use super::steps::{Step, run};
use super::target::{ManagedLayout, Target};
use super::target_schema::{self, TargetColumn, TargetSchema};
use crate::database::{Database, comma_list, identifier, literal};
use crate::stop;

/// How freely a table may be altered, which depends on the rows that stay in it.
#[derive(Clone, Copy, PartialEq)]
pub enum AlterMode {
    /// All rows stay, so columns may only be added.
    KeepRows,
    /// Rows of other ranges stay until their own resync, so the key may only get wider types.
    PartialResync,
    /// This transaction empties the table. Its key may change only with `rekey`.
    FullResync { rekey: bool },
}

/// What must be done to a table before it takes a plan's rows.
pub struct Migration<'a> {
    target: &'a Target<'a>,
    /// As SQL spells it.
    table: String,
    /// The columns as they will be after `renames`.
    target_schema: TargetSchema,
    layout: ManagedLayout,
    renames: Vec<Step>,
    steps: Vec<Step>,
    pub needs_no_rows: bool,
    /// The user's columns, whose values can be kept through a resync.
    pub user_columns: Vec<TargetColumn>,
}

fn definition(name: &str, type_name: &str) -> String {
    format!("{} {type_name}", identifier(name))
}

fn quoted(names: &[String]) -> String {
    comma_list(names.iter().map(|name| identifier(name)))
}

impl<'a> Migration<'a> {
    /// Plans the steps, and changes nothing.
    pub async fn of(
        database: &mut Database,
        target: &'a Target<'a>,
        mode: AlterMode,
    ) -> Result<Self, SinkError> {
        let types = target_schema::types(database, target.plan).await?;
        let mut migration = Self {
            target,
            table: target_schema::table(database, target.plan),
            target_schema: TargetSchema::of(database, target.plan).await?,
            layout: target.layout.clone(),
            renames: Vec::new(),
            steps: Vec::new(),
            needs_no_rows: false,
            user_columns: Vec::new(),
        };
        match target.exists {
            true => migration.alter(database, &types, mode).await?,
            false => migration.create(database, &types).await?,
        }
        let ManagedLayout { filled, retired, .. } = &mut migration.layout;
        if mode != AlterMode::KeepRows {
            retired.extend(std::mem::take(filled).into_keys());
        }
        if matches!(mode, AlterMode::FullResync { .. }) {
            retired.clear();
        }
        for column in &target.plan.columns {
            migration.layout.retired.remove(&column.name);
            migration.layout.filled.insert(column.name.clone(), target.plan.source_number(column));
        }
        if matches!(mode, AlterMode::FullResync { .. })
            || (mode == AlterMode::PartialResync && migration.is_needed())
        {
            migration.layout.last_alter = None;
        }
        Ok(migration)
    }

    pub fn is_needed(&self) -> bool {
        !self.target.is_current || self.layout != self.target.layout || !self.steps.is_empty()
    }

    /// Makes only the renames, after which the key's columns have the plan's names.
    pub async fn rename(&mut self, database: &mut Database) -> Result<(), SinkError> {
        Ok(run(database, self.target.plan, std::mem::take(&mut self.renames)).await?)
    }

    /// Runs the steps, and registers the table as this sink's.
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
            comma_list(columns().map(|(name, of)| definition(name, of))),
            quoted(&self.layout.key)
        )));
        Ok(())
    }

    async fn alter(
        &mut self,
        database: &mut Database,
        types: &[String],
        mode: AlterMode,
    ) -> Result<(), SinkError> {
        let plan = self.target.plan;
        if mode != AlterMode::KeepRows {
            self.follow_renames();
        }
        let user_columns = self.user_columns();
        let has_key = plan.key.iter().all(|(name, _)| self.target_schema.column(name).is_some());
        if mode != AlterMode::KeepRows
            && has_key
            && !user_columns.is_empty()
            && target_schema::has_row(database, plan, "1 = 1").await?
        {
            self.user_columns.extend(user_columns.iter().filter(|own| !own.is_generated).cloned());
        }
        let mut retyped = self.retyped(database, types).await?;
        if mode == AlterMode::PartialResync {
            self.widen(&mut retyped);
        }
        // SQLite cannot alter a key column, and other ranges' rows cannot do without theirs.
        let is_key_retyped = (!database.is_postgres() || mode == AlterMode::PartialResync)
            && self.layout.key.iter().any(|name| retyped.contains_key(name));
        let is_rekeyed =
            !self.layout.key.is_empty() && (self.layout.key != plan.key_names() || is_key_retyped);
        if is_rekeyed && mode != (AlterMode::FullResync { rekey: true }) {
            return Err(self.needs_rebuild("the key"));
        }
        let is_retired_retyped = retyped.keys().any(|name| self.layout.retired.contains(name));
        if mode == AlterMode::KeepRows && is_retired_retyped {
            return Err(self.needs_rebuild("the type of a column"));
        }
        self.needs_no_rows = is_rekeyed || (!retyped.is_empty() && mode != AlterMode::KeepRows);
        if is_rekeyed && !database.is_postgres() {
            return self.recreate(database, types, &user_columns).await;
        }
        if is_rekeyed {
            self.drop_key(database).await?;
        }
        if matches!(mode, AlterMode::FullResync { .. }) {
            self.drop_columns();
        }
        if mode != AlterMode::KeepRows {
            self.retype(database, retyped);
        }
        if mode != AlterMode::KeepRows && database.is_postgres() {
            self.allow_nulls_where_unfilled();
        }
        for (column, type_name) in plan.columns.iter().zip(types) {
            self.add_column(database, &column.name, type_name, mode).await?;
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
            let Some(number) = plan.source_number(column) else { continue };
            let is_old_name = |(name, filled): &(&String, &Option<i32>)| {
                **filled == Some(number) && plan.columns.iter().all(|kept| kept.name != **name)
            };
            let Some((old, _)) = self.layout.filled.iter().find(is_old_name) else { continue };
            let old = old.clone();
            let new = &column.name;
            let is_taken = self.target_schema.column(new).is_some_and(|other| other.name != old);
            let renamed = self.target_schema.columns.iter_mut().find(|column| column.name == old);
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

    fn user_columns(&self) -> Vec<TargetColumn> {
        let plan = self.target.plan;
        let ours = plan.columns.iter().map(|column| &column.name);
        let mut ours = Vec::from_iter(ours.chain(self.layout.names()));
        // With no record of what was copied, this may have been, and the mapping now leaves it out.
        if self.layout.filled.is_empty() {
            ours.extend(plan.schema.columns.iter().map(|column| &column.name));
        }
        let is_own = |column: &&TargetColumn| {
            !ours.iter().any(|name| self.target_schema.is_same_name(name, &column.name))
        };
        self.target_schema.columns.iter().filter(is_own).cloned().collect()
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
            let Some(declared) = self.target_schema.column(name).map(|it| it.declared_type.clone())
            else {
                continue;
            };
            let without_modifiers =
                format!("SELECT {}", postgres::without_modifiers(&literal(&made_as)));
            if !database.is_postgres()
                || database.value(&without_modifiers).await?.as_ref() != Some(wanted)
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

    /// Takes out of `retyped` the columns that can keep their values.
    fn widen(&mut self, retyped: &mut BTreeMap<String, String>) {
        for (name, wanted) in std::mem::take(retyped) {
            match postgres::compare_widths(&self.layout.columns[&name], &wanted) {
                Some(Ordering::Less) => {
                    self.require(format!("ALTER COLUMN {} TYPE {wanted}", identifier(&name)));
                    self.layout.columns.insert(name, wanted);
                }
                Some(_) => {}
                None => _ = retyped.insert(name, wanted),
            }
        }
    }

    fn retype(&mut self, database: &Database, retyped: BTreeMap<String, String>) {
        // SQLite can only drop the column and add it again, which an index would prevent.
        if !database.is_postgres() && !retyped.is_empty() {
            self.steps.push(Step::RecreateUserObjects);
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

    /// Drops the columns that watchd made and the plan no longer has. One in use becomes the user's.
    fn drop_columns(&mut self) {
        let plan = self.target.plan;
        let is_gone = |name: &String, _: &mut String| {
            plan.columns.iter().all(|column| !self.target_schema.is_same_name(&column.name, name))
        };
        for (name, _) in Vec::from_iter(self.layout.columns.extract_if(.., is_gone)) {
            let warning = format!(
                "column {name:?} of {} is no longer copied. It stays, without its values, since an \
                 index, a constraint or a view uses it",
                plan.target
            );
            match self.target_schema.column(&name).map(|column| column.has_dependents) {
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
            Vec::from_iter(self.target_schema.columns.iter().filter(is_unfilled).cloned())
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

    /// Fails if a column that sync is about to start filling has values that are in the way.
    async fn check_unused(
        &self,
        database: &mut Database,
        name: &str,
        mode: AlterMode,
    ) -> Result<(), SinkError> {
        let is_made_by_user = self.layout.key.is_empty();
        if mode == (AlterMode::FullResync { rekey: true })
            || (is_made_by_user && self.layout.filled.is_empty())
        {
            return Ok(());
        }
        let allows_one_value = is_made_by_user && mode != AlterMode::KeepRows;
        target_schema::check_unused(database, self.target.plan, name, allows_one_value).await
    }

    async fn add_column(
        &mut self,
        database: &mut Database,
        name: &str,
        type_name: &str,
        mode: AlterMode,
    ) -> Result<(), SinkError> {
        let is_ours = self.layout.names().any(|ours| self.target_schema.is_same_name(ours, name));
        let is_retired = self.layout.retired.contains(name);
        match self.target_schema.column(name) {
            None => self.require(format!("ADD COLUMN {}", definition(name, type_name))),
            // In the source, a column that comes with no resync is NULL in every row.
            Some(_) if is_retired && mode == AlterMode::KeepRows => {
                return self.check_unused(database, name, mode).await;
            }
            Some(column) if is_ours || column.is_generated => return Ok(()),
            Some(_) => return self.check_unused(database, name, mode).await,
        }
        self.layout.columns.insert(name.to_owned(), type_name.to_owned());
        Ok(())
    }

    /// Only for PostgreSQL.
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

    /// Only for SQLite, where a table cannot change its key.
    async fn recreate(
        &mut self,
        database: &mut Database,
        types: &[String],
        user_columns: &[TargetColumn],
    ) -> Result<(), SinkError> {
        let plan = self.target.plan;
        if let Some(TargetColumn { name, .. }) = user_columns.first() {
            return Err(stop(format!(
                "the key of {} has changed, so {} must be made again, which would lose its column \
                 {name:?}: save that and drop it, or drop the table",
                plan.source, plan.target
            )));
        }
        self.steps.push(Step::RecreateUserObjects);
        self.steps.push(Step::Required(format!("DROP TABLE {}", self.table)));
        self.create(database, types).await
    }
}
