//! Keeping the values of the user's own columns through a resync. They are set aside in a temporary
//! table before the rows are deleted, and each row of the snapshot is inserted with those of its key.

use watchd_proto::pb::Kind;
use watchd_sdk::sink::SinkError;

use super::mapping::Plan;
use super::target_schema::{TargetColumn, from_clause};
use crate::database::{Database, comma_list, identifier};

pub struct SavedColumns {
    /// It has the key in `k0`, `k1` and so on, and the values in `v0`, `v1` and so on.
    table: String,
    columns: Vec<TargetColumn>,
}

/// The value of key column `at`, spelled alike before and after its scale has changed.
fn canonical_key(plan: &Plan, at: usize, value: &str) -> String {
    let column = &plan.schema.columns[plan.key[at].1];
    match column.kind() == Kind::Numeric && !column.array {
        true => format!(
            "CASE WHEN {value} LIKE '%.%' THEN rtrim(rtrim({value}, '0'), '.') ELSE CAST({value} AS text) END"
        ),
        false => value.to_owned(),
    }
}

impl SavedColumns {
    /// Sets aside `columns` of the rows that meet `condition`, for the rest of the transaction.
    pub async fn save(
        database: &mut Database,
        plan: &Plan,
        table_index: usize,
        columns: Vec<TargetColumn>,
        condition: &str,
    ) -> Result<Self, SinkError> {
        let table = format!("watchd_kept_{table_index}");
        // PostgreSQL compares keys as text, since the resync may give them another type.
        let (cast, lifetime, lock) = match database {
            Database::Postgres(_) => ("::text", "ON COMMIT DROP", "FOR UPDATE"),
            Database::Sqlite(_) => ("", "", ""),
        };
        let keys = plan.key.iter().enumerate();
        let keys = keys.map(|(at, (name, _))| {
            format!("{} AS k{at}", canonical_key(plan, at, &format!("{}{cast}", identifier(name))))
        });
        let values = columns.iter().enumerate();
        let values = values.map(|(at, column)| format!("{} AS v{at}", identifier(&column.name)));
        let sql = format!(
            "DROP TABLE IF EXISTS {table}; \
             CREATE TEMP TABLE {table} {lifetime} AS SELECT {} FROM {} WHERE {condition} {lock}; \
             CREATE INDEX {table}_key ON {table} ({}); ANALYZE {table}",
            comma_list(keys.chain(values)),
            from_clause(database, plan).await?,
            comma_list((0..plan.key.len()).map(|at| format!("k{at}"))),
        );
        database.run(&sql).await?;
        Ok(Self { table, columns })
    }

    /// Each column that the plan leaves alone, with an expression for its value in the row whose
    /// key columns `key` gives. A row that is new gets the column's default.
    pub fn values(&self, plan: &Plan, key: &[String]) -> Vec<(String, String)> {
        let matches = key
            .iter()
            .enumerate()
            .map(|(at, value)| format!("kept.k{at} = {}", canonical_key(plan, at, value)));
        let row =
            format!("FROM {} kept WHERE {}", self.table, Vec::from_iter(matches).join(" AND "));
        let value = |(at, column): (usize, &TargetColumn)| {
            let saved = format!("(SELECT kept.v{at} {row} LIMIT 1)");
            let value = match &column.default {
                Some(default) => {
                    format!("CASE WHEN EXISTS (SELECT 1 {row}) THEN {saved} ELSE ({default}) END")
                }
                None => saved,
            };
            (identifier(&column.name), value)
        };
        let is_free = |(_, own): &(usize, &TargetColumn)| {
            plan.columns.iter().all(|column| column.name != own.name)
        };
        self.columns.iter().enumerate().filter(is_free).map(value).collect()
    }
}
