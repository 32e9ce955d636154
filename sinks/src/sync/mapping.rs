//! The mapping file, and what it makes of a source table.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;
use watchd_net::TextFile;
use watchd_proto::pb;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Table, TableName};

use crate::{digest, stop};

/// PostgreSQL cuts a longer name short.
const NAME_BYTES_MAX: usize = 63;

type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    tables: BTreeMap<Text, Rules>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rules {
    into: Option<Text>,
    rename: BTreeMap<Text, Text>,
    drop: Vec<Text>,
    compute: BTreeMap<Text, Text>,
}

/// The default copies every table as it is.
#[derive(Default)]
pub struct Mapping {
    file: Option<TextFile>,
    tables: BTreeMap<TableName, Rules>,
}

/// How the rows of one source table, with the columns that it has now, become the target's.
pub struct Plan {
    pub source: TableName,
    pub schema: Arc<pb::Schema>,
    pub target: TableName,
    pub fingerprint: String,
    pub columns: Vec<Column>,
    /// The target's key columns, each with the source column that it copies.
    pub key: Vec<(String, usize)>,
    /// The source columns that the target needs to see, in the source's order.
    pub inputs: Vec<usize>,
}

pub struct Column {
    pub name: String,
    pub value: Value,
}

pub enum Value {
    Copied(usize),
    /// An expression in the target's SQL, and the start of any complaint about it.
    Computed {
        sql: String,
        place: String,
    },
}

impl Mapping {
    /// Each of the file's tables must be one of `synced`, or a misspelling would copy what it drops.
    pub fn read(path: &Path, synced: &[TableName]) -> Result<Self, SinkError> {
        let file = TextFile::read(path).map_err(stop)?;
        let document: Document = file.toml().map_err(stop)?;
        let mut mapping = Self { file: Some(file), tables: BTreeMap::new() };
        for (name, rules) in document.tables {
            let table = mapping.table_name(&name)?;
            if !synced.contains(&table) {
                return Err(
                    mapping.problem(&name, format!("{table} is not among the tables to sync"))
                );
            }
            if mapping.tables.insert(table.clone(), rules).is_some() {
                return Err(mapping.problem(&name, format!("{table} is mapped twice")));
            }
        }
        Ok(mapping)
    }

    fn place(&self, text: &Text, what: String) -> String {
        self.file.as_ref().map_or(what.clone(), |file| file.problem_at(text.span().start, what).0)
    }

    fn problem(&self, text: &Text, what: String) -> SinkError {
        stop(self.place(text, what))
    }

    fn table_name(&self, text: &Text) -> Result<TableName, SinkError> {
        text.get_ref().parse::<TableName>().map_err(|bad| self.problem(text, bad.to_string()))
    }

    pub(super) fn plan(&self, table: &Table) -> Result<Plan, SinkError> {
        let (source, schema) = (table.name().clone(), table.schema().clone());
        let rules = self.tables.get(&source).cloned().unwrap_or_default();
        let target =
            rules.into.as_ref().map_or(Ok(source.clone()), |into| self.table_name(into))?;
        if let Some(into) = rules.into.as_ref().filter(|_| target.name().len() > NAME_BYTES_MAX) {
            return Err(self.problem(into, format!("a name has at most {NAME_BYTES_MAX} bytes")));
        }
        self.check_inputs(table, &rules)?;

        let is_kept = |name: &str| !rules.drop.iter().any(|dropped| dropped.get_ref() == name);
        let renamed = |name: &str| rules.rename.iter().find(|(from, _)| from.get_ref() == name);
        let name_of = |at: usize| {
            let name = &schema.columns[at].name;
            renamed(name).map_or(name, |(_, to)| to.get_ref()).clone()
        };
        let kept = (0..schema.columns.len()).filter(|at| is_kept(&schema.columns[*at].name));
        let mut columns: Vec<_> =
            kept.map(|at| Column { name: name_of(at), value: Value::Copied(at) }).collect();
        columns.extend(rules.compute.iter().map(|(name, sql)| {
            let place = self.place(sql, format!("cannot compute {:?}", name.get_ref()));
            // The line break ends any comment.
            let value = Value::Computed { sql: format!("({}\n)", sql.get_ref()), place };
            Column { name: name.get_ref().clone(), value }
        }));
        for named in rules.compute.keys().chain(rules.rename.values()) {
            let name = named.get_ref();
            let problem = if !(1..=NAME_BYTES_MAX).contains(&name.len()) || name.contains('\0') {
                format!("a column's name has 1 to {NAME_BYTES_MAX} bytes")
            } else if columns.iter().filter(|column| column.name == *name).count() > 1 {
                format!("{target} would have two columns {name:?}: rename or drop the other")
            } else {
                continue;
            };
            return Err(self.problem(named, problem));
        }

        // A dropped column leaves this process only if an expression may name it.
        let is_needed = |at: &usize| {
            let name = &schema.columns[*at].name;
            let spelling = name.replace('"', "\"\"").to_lowercase();
            let mentions = |sql: &Text| sql.get_ref().to_lowercase().contains(&spelling);
            is_kept(name) || rules.compute.values().any(mentions)
        };
        let dropped = BTreeSet::from_iter(&rules.drop);
        let logic = serde_json::json!([source, target, rules.rename, dropped, rules.compute]);
        Ok(Plan {
            fingerprint: digest(&logic.to_string()),
            key: schema.key.iter().map(|at| (name_of(*at as usize), *at as usize)).collect(),
            inputs: (0..schema.columns.len()).filter(is_needed).collect(),
            columns,
            source,
            target,
            schema,
        })
    }

    fn check_inputs(&self, table: &Table, rules: &Rules) -> Result<(), SinkError> {
        let names = Vec::from_iter(table.columns().map(|(name, _)| name));
        for named in rules.rename.keys().chain(&rules.drop) {
            let (name, is_dropped) = (named.get_ref().as_str(), rules.drop.contains(named));
            let problem = if !names.contains(&name) {
                format!("{} has no column {name:?}: it has {}", table.name(), names.join(", "))
            } else if is_dropped && table.key_columns().any(|key| key == name) {
                format!(
                    "{name:?} is in the key of {}, so it can be renamed but not dropped",
                    table.name()
                )
            } else if is_dropped && rules.rename.contains_key(named) {
                format!("{name:?} is both renamed and dropped")
            } else {
                continue;
            };
            return Err(self.problem(named, problem));
        }
        Ok(())
    }
}
