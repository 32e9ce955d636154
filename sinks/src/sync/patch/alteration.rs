//! The DDL for a patch: drop, rename all at once, change types, add.

use std::cmp::Ordering;

use watchd_proto::pb::Kind;

use super::changes::{AddedColumn, ColumnChanges, RetypedColumn};
use super::{AlterId, PatchError, fill, inexact};
use crate::database::{Database, identifier};
use crate::sync::mapping::Plan;
use crate::sync::postgres;
use crate::sync::steps::{self, Step};
use crate::sync::target::{ManagedLayout, Target};
use crate::sync::target_schema::{self, TargetSchema, check_unused};

pub struct Alteration<'a> {
    target: &'a Target<'a>,
    /// With the names that the target's columns have afterwards.
    plan: &'a Plan,
    changes: &'a ColumnChanges,
    /// Other ranges write the table, each at a version of its own.
    is_shared: bool,
    /// As SQL spells it.
    table: String,
    /// The type for each of the plan's columns.
    types: Vec<(&'a str, String)>,
    layout: ManagedLayout,
    /// No other range has dropped, renamed and added the columns already.
    changes_names: bool,
}

impl<'a> Alteration<'a> {
    /// It changes only types, until it is told to change names too.
    pub async fn of(
        database: &mut Database,
        target: &'a Target<'a>,
        plan: &'a Plan,
        changes: &'a ColumnChanges,
        is_shared: bool,
    ) -> Result<Self, PatchError> {
        let has_numbers = plan.schema.column_numbers.len() == plan.schema.columns.len();
        if is_shared && (changes.is_renumbered || !has_numbers) {
            return Err(inexact("the ranges cannot match its columns by their numbers"));
        }
        let names = plan.columns.iter().map(|column| column.name.as_str());
        Ok(Self {
            types: names.zip(target_schema::types(database, plan).await?).collect(),
            table: target_schema::table(database, plan),
            layout: target.layout.clone(),
            changes_names: false,
            target,
            plan,
            changes,
            is_shared,
        })
    }

    /// `id` tells the other ranges that this has been done.
    pub fn change_names(&mut self, id: Option<AlterId>) {
        self.changes_names = !self.is_shared || self.changes.changes_names();
        if self.changes_names {
            self.layout.last_alter = id;
        }
    }

    pub fn is_needed(&self) -> bool {
        self.changes_names || self.changes.retyped.iter().any(|it| self.new_type(it).is_some())
    }

    /// Gives the source's indexes of the new columns that every row now has its value in.
    pub async fn apply(mut self, database: &mut Database) -> Result<Vec<usize>, PatchError> {
        let mut filled = Vec::new();
        if self.changes_names {
            for name in &self.changes.dropped {
                self.drop_column(database, name).await?;
            }
            self.rename(database).await?;
        }
        for column in &self.changes.retyped {
            self.retype(database, column).await?;
        }
        if self.changes_names {
            for column in &self.changes.added {
                filled.extend(self.add(database, column).await?.then_some(column.index));
            }
            for column in &self.plan.columns {
                self.layout.filled.insert(column.name.clone(), self.plan.source_number(column));
            }
        }
        if !self.is_shared {
            self.layout.retired.retain(|name| !self.changes.dropped.contains(name));
        }
        if self.layout != self.target.layout {
            self.target.register(database, &self.layout).await?;
        }
        Ok(filled)
    }

    fn statement(&self, alteration: &str) -> String {
        format!("ALTER TABLE {} {alteration}", self.table)
    }

    /// The name and the type of the column that copies one of the source's.
    fn column(&self, source_index: usize) -> Option<(&'a str, String)> {
        let name = self.plan.copy_of(source_index)?;
        self.types.iter().find(|(other, _)| *other == name).cloned()
    }

    /// One that is the user's, or that something of the user's needs, stays.
    async fn drop_column(&mut self, database: &mut Database, name: &str) -> Result<(), PatchError> {
        self.layout.filled.remove(name);
        let made_as = self.layout.columns.remove(name);
        let target_schema = TargetSchema::of(database, self.plan).await?;
        let Some(column) = target_schema.column(name) else { return Ok(()) };
        if let Some(made_as) = made_as {
            let drop = self.statement(&format!("DROP COLUMN {}", identifier(name)));
            if !column.has_dependents && database.attempt(&drop).await?.is_none() {
                return Ok(());
            }
            tracing::warn!(
                "column {name:?} of {} is no longer copied. It stays, without its values, since an \
                 index, a constraint or a view uses it",
                self.plan.target
            );
            if self.is_shared || self.types.iter().any(|(added, _)| *added == name) {
                self.layout.columns.insert(name.to_owned(), made_as);
            }
        }
        if column.is_required && database.is_postgres() {
            database
                .run(&self.statement(&format!("ALTER COLUMN {} DROP NOT NULL", identifier(name))))
                .await?;
        }
        self.layout.retired.insert(name.to_owned());
        Ok(())
    }

    /// By way of spare names if there are several, since two columns may have swapped theirs.
    async fn rename(&mut self, database: &mut Database) -> Result<(), PatchError> {
        let renamed = &self.changes.renamed;
        let is_chained = renamed.iter().any(|(_, new)| renamed.iter().any(|(old, _)| old == new));
        let spare = |at: usize| format!("watchd_renamed_{at}");
        let mut steps = renamed.clone();
        if is_chained {
            let away = renamed.iter().enumerate().map(|(at, (old, _))| (old.clone(), spare(at)));
            let back = renamed.iter().enumerate().map(|(at, (_, new))| (spare(at), new.clone()));
            steps = away.chain(back).collect();
        }
        for (old, new) in steps {
            let target_schema = TargetSchema::of(database, self.plan).await?;
            match target_schema.column(&old) {
                Some(column) if !(is_chained && column.inherited_from.is_some()) => {
                    let table = column.inherited_from.as_ref().unwrap_or(&self.table);
                    let [old, new] = [&old, &new].map(|name| identifier(name));
                    database
                        .run(&format!("ALTER TABLE {table} RENAME COLUMN {old} TO {new}"))
                        .await?;
                }
                // It was renamed with that of a table which this one inherits from.
                None if !is_chained
                    && target_schema.column(&new).is_some_and(|it| it.inherited_from.is_some()) => {
                }
                _ => return Err(inexact(format!("the target's column {old:?} cannot be renamed"))),
            }
            self.layout.retired.remove(&new);
            self.layout.rename(&old, &new);
        }
        Ok(())
    }

    /// `None` if the column is the user's, or will do as it is. Every write to it is checked then.
    fn new_type(&self, column: &RetypedColumn) -> Option<(&'a str, String)> {
        let (name, wanted) = self.column(column.index)?;
        let made_as = self.layout.columns.get(name).filter(|made_as| **made_as != wanted)?;
        let is_wider = postgres::compare_widths(made_as, &wanted) == Some(Ordering::Greater);
        (!(self.is_shared && is_wider)).then_some((name, wanted))
    }

    async fn retype(
        &mut self,
        database: &mut Database,
        retyped: &RetypedColumn,
    ) -> Result<(), PatchError> {
        let is_key = self.plan.key.iter().any(|(_, at)| *at == retyped.index);
        if is_key
            && !database.is_postgres()
            && self.plan.schema.columns[retyped.index].kind() == Kind::Numeric
        {
            return Err(inexact("its keys may be spelled differently"));
        }
        let Some((name, wanted)) = self.new_type(retyped) else { return Ok(()) };
        let column = identifier(name);
        let change_type = self.statement(&format!("ALTER COLUMN {column} TYPE {wanted}"));
        let is_widened =
            postgres::compare_widths(&self.layout.columns[name], &wanted) == Some(Ordering::Less);
        match database.is_postgres() {
            true if is_widened => database.run(&change_type).await?,
            // A row that the repair does not put has the same text under the new type.
            true if !self.is_shared => {
                database
                    .run(&format!("{change_type} USING ({})::{wanted}", postgres::text_of(&column)))
                    .await?
            }
            // SQLite can only drop the column and add it again, which an index would prevent.
            false if retyped.is_sent_again && !is_key => {
                let steps = vec![
                    Step::RecreateUserObjects,
                    Step::Required(self.statement(&format!("DROP COLUMN {column}"))),
                    Step::Required(self.statement(&format!("ADD COLUMN {column} {wanted}"))),
                ];
                steps::run(database, self.plan, steps).await?;
            }
            _ => {
                return Err(inexact(format!(
                    "column {name:?} cannot become {wanted} with its values"
                )));
            }
        }
        self.layout.columns.insert(name.to_owned(), wanted);
        Ok(())
    }

    /// Whether the column is new in the target too. Then its default has filled it, with no row written.
    async fn add(
        &mut self,
        database: &mut Database,
        added: &AddedColumn,
    ) -> Result<bool, PatchError> {
        let Some((name, wanted)) = self.column(added.index) else { return Ok(false) };
        let is_ours = self.layout.names().any(|ours| ours == name);
        self.layout.retired.remove(name);
        if let Some(column) = TargetSchema::of(database, self.plan).await?.column(name) {
            if self.layout.columns.get(name).is_some_and(|made_as| *made_as != wanted) {
                return Err(inexact(format!("column {name:?} is back with another type")));
            }
            if !is_ours && !column.is_generated {
                let is_made_by_user = self.layout.key.is_empty();
                let allows_one_value =
                    added.fill.is_some() && (is_made_by_user || column.inherited_from.is_some());
                check_unused(database, self.plan, name, allows_one_value).await?;
            }
            return Ok(false);
        }
        let column = identifier(name);
        let default =
            fill::value(database, self.plan, added).map(|value| format!(" DEFAULT {value}"));
        let definition = format!("{column} {wanted}{}", default.as_deref().unwrap_or_default());
        database.run(&self.statement(&format!("ADD COLUMN {definition}"))).await?;
        if default.is_some() && database.is_postgres() {
            database.run(&self.statement(&format!("ALTER COLUMN {column} DROP DEFAULT"))).await?;
        }
        fill::check(database, self.plan, added, "1 = 1").await?;
        self.layout.columns.insert(name.to_owned(), wanted);
        Ok(true)
    }
}
