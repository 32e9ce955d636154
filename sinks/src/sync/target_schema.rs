//! A target table as its database describes it.

use tokio::task::block_in_place;
use watchd_sdk::sink::SinkError;

use super::mapping::Plan;
use super::{postgres, sqlite};
use crate::database::{Database, TextRow, identifier};
use crate::stop;

#[derive(Clone)]
pub struct TargetColumn {
    pub name: String,
    pub declared_type: String,
    /// With no domain and no length. A cast to either would cut a value short, where an assignment
    /// mostly refuses it.
    pub base_type: String,
    /// An expression in the target's SQL.
    pub default: Option<String>,
    pub is_generated: bool,
    /// `GENERATED ALWAYS AS IDENTITY`, which no UPDATE may set.
    pub is_always_identity: bool,
    /// An index, a constraint or a view uses it. SQLite does not say, but refuses to drop it.
    pub has_dependents: bool,
    /// The ancestor that defines it, as SQL spells that.
    pub inherited_from: Option<String>,
    /// NOT NULL, with no default.
    pub is_required: bool,
}

pub struct TargetSchema {
    pub columns: Vec<TargetColumn>,
    ignores_case: bool,
}

impl TargetSchema {
    /// It has no columns if there is no such table.
    pub async fn of(database: &mut Database, plan: &Plan) -> Result<Self, SinkError> {
        let is_postgres = database.is_postgres();
        let sql = if is_postgres { postgres::columns(plan) } else { sqlite::columns(plan) };
        let column = |row: TextRow| {
            let text = |at: usize| row[at].clone().unwrap_or_default();
            let flag = |at: usize| matches!(row[at].as_deref(), Some("t" | "1"));
            TargetColumn {
                name: text(0),
                declared_type: text(1),
                base_type: text(2),
                default: row[3].clone(),
                is_generated: flag(4),
                is_always_identity: flag(5),
                has_dependents: flag(6),
                inherited_from: row[7].clone(),
                is_required: flag(8) && row[3].is_none(),
            }
        };
        let columns = database.query(&sql).await?.into_iter().map(column).collect();
        Ok(Self { columns, ignores_case: !is_postgres })
    }

    /// Whether two names mean one column.
    pub fn is_same_name(&self, one: &str, other: &str) -> bool {
        one == other || (self.ignores_case && one.eq_ignore_ascii_case(other))
    }

    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|column| self.is_same_name(&column.name, name))
    }
}

/// The table's name as SQL spells it.
pub fn table(database: &Database, plan: &Plan) -> String {
    if database.is_postgres() { plan.target.quoted() } else { sqlite::table(plan) }
}

/// The table for a FROM clause: with its partitions, but without tables that inherit from it.
pub async fn from_clause(database: &mut Database, plan: &Plan) -> Result<String, SinkError> {
    match database {
        Database::Postgres(client) => Ok(postgres::from_clause(client, plan).await?),
        Database::Sqlite(_) => Ok(sqlite::table(plan)),
    }
}

pub async fn has_row(
    database: &mut Database,
    plan: &Plan,
    condition: &str,
) -> Result<bool, SinkError> {
    let rows = from_clause(database, plan).await?;
    Ok(database.value(&format!("SELECT 1 FROM {rows} WHERE {condition} LIMIT 1")).await?.is_some())
}

/// Fails if a column that sync is about to start filling has values that are in the way.
/// One value in every row is what the source's migration leaves, when it is run here first.
pub async fn check_unused(
    database: &mut Database,
    plan: &Plan,
    name: &str,
    allows_one_value: bool,
) -> Result<(), SinkError> {
    let column = identifier(name);
    let rows = from_clause(database, plan).await?;
    let used = match allows_one_value {
        true => format!(
            "CAST({column} AS text) IS DISTINCT FROM (SELECT CAST({column} AS text) FROM {rows} LIMIT 1)"
        ),
        false => format!("{column} IS NOT NULL"),
    };
    match has_row(database, plan, &used).await? {
        false => Ok(()),
        true => Err(stop(format!(
            "{} has a new column {name:?}, and the target has values in one by that name: \
             rename that, or run once with --rebuild to replace them",
            plan.source
        ))),
    }
}

/// The types that sync gives the plan's columns. It also checks the mapping's expressions.
pub async fn types(database: &mut Database, plan: &Plan) -> Result<Vec<String>, SinkError> {
    match database {
        Database::Postgres(client) => postgres::types(client, plan).await,
        Database::Sqlite(connection) => block_in_place(|| sqlite::types(connection, plan)),
    }
}
