//! From a row to its keys and its value.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Row, Table, TableName};

use crate::stop;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ValueFormat {
    /// A string with the row as `watchd get` prints it
    #[default]
    Json,
    /// A hash with PostgreSQL's text for each column that is not NULL
    Hash,
}

/// How one table is stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Empty: the table's name and its key.
    templates: Vec<String>,
    pub format: ValueFormat,
}

enum Part {
    Text(String),
    /// By its index.
    Column(usize),
}

/// A table's templates, for the columns that it has now.
pub struct Templates(Vec<Vec<Part>>);

pub fn escaped(value: &str) -> String {
    value.replace('%', "%25").replace(':', "%3A")
}

/// The table that a flag's value names, and its template.
fn split_table(flag: &str) -> Option<(TableName, &str)> {
    let (table, template) = flag.split_once('=')?;
    Some((table.parse().ok().filter(|_| !table.contains(['{', ':']))?, template))
}

impl Layout {
    /// For each table, from the values of `--key-template`.
    pub fn of_each(
        tables: &[Table],
        flags: &[String],
        format: ValueFormat,
    ) -> Result<Vec<Self>, SinkError> {
        let mut layouts = vec![Self { templates: Vec::new(), format }; tables.len()];
        for flag in flags {
            let (index, template) = match split_table(flag) {
                Some((name, template)) => {
                    (tables.iter().position(|it| *it.name() == name), template)
                }
                None => ((tables.len() == 1).then_some(0), &flag[..]),
            };
            let index = index.ok_or_else(|| {
                stop(format!(
                    "--key-template {flag:?} must start with one of the sync's tables, as in {}=...",
                    tables[0].name()
                ))
            })?;
            layouts[index].templates.push(template.to_owned());
        }
        for (layout, table) in layouts.iter_mut().zip(tables) {
            layout.templates.sort();
            layout.templates.dedup();
            layout.templates_for(table)?;
        }
        Ok(layouts)
    }

    pub fn templates_for(&self, table: &Table) -> Result<Templates, SinkError> {
        if self.templates.is_empty() {
            let values = table
                .schema()
                .key
                .iter()
                .map(|at| [Part::Text(":".into()), Part::Column(*at as usize)]);
            let name = Part::Text(escaped(&table.name().to_string()));
            return Ok(Templates(vec![[name].into_iter().chain(values.flatten()).collect()]));
        }
        let parse = |text: &String| {
            parse(text, table).map_err(|why| stop(format!("--key-template {text:?} {why}")))
        };
        self.templates.iter().map(parse).collect::<Result<_, _>>().map(Templates)
    }

    /// The keys, for people.
    pub fn describe(&self, table: &TableName) -> String {
        match self.templates.is_empty() {
            true => format!("{table}:*"),
            false => self.templates.join(" and "),
        }
    }
}

fn parse(mut rest: &str, table: &Table) -> Result<Vec<Part>, String> {
    let mut parts = Vec::new();
    while let Some(at) = rest.find(['{', '}']) {
        parts.push(Part::Text(rest[..at].to_owned()));
        rest = &rest[at..];
        if let Some(after) = rest.strip_prefix("{{").or(rest.strip_prefix("}}")) {
            parts.push(Part::Text(rest[..1].to_owned()));
            rest = after;
            continue;
        }
        let named = rest.strip_prefix('{').and_then(|inside| inside.split_once('}'));
        let (name, after) =
            named.ok_or("has a brace with no partner: write {{ or }} for a plain one")?;
        let index = table.columns().position(|(column, _)| column == name).ok_or_else(|| {
            let names = Vec::from_iter(table.columns().map(|(name, _)| name)).join(", ");
            format!("names {name:?}, which is none of the columns of {}: {names}", table.name())
        })?;
        parts.push(Part::Column(index));
        rest = after;
    }
    parts.extend((!rest.is_empty()).then(|| Part::Text(rest.to_owned())));
    match parts.iter().any(|part| matches!(part, Part::Column(_))) {
        true => Ok(parts),
        false => Err("gives every row one key: name a column in braces, as in user:{id}".into()),
    }
}

impl Templates {
    /// A template that names a NULL gives no key. In a value that does not end its key, `%` and `:`
    /// are percent-encoded, so that `a:b, c` and `a, b:c` get different keys.
    pub fn keys(&self, row: &Row) -> Vec<Vec<u8>> {
        let render = |parts: &Vec<Part>| {
            let mut key = Vec::with_capacity(48);
            for (place, part) in (1..).zip(parts) {
                match part {
                    Part::Text(text) => key.extend_from_slice(text.as_bytes()),
                    Part::Column(index) => match row.columns().nth(*index)?.1? {
                        value if place == parts.len() => key.extend_from_slice(value.as_bytes()),
                        value => key.extend_from_slice(escaped(value).as_bytes()),
                    },
                }
            }
            Some(key)
        };
        let mut keys = Vec::from_iter(self.0.iter().filter_map(render));
        keys.sort();
        keys.dedup();
        keys
    }
}
