//! What a change of the source's columns means for the target's, under a mapping.

use watchd_proto::pb;
use watchd_sdk::Alter;

use super::{PatchError, inexact};
use crate::sync::mapping::{Plan, Value};

/// Names are the target's, and indexes those of the source's new columns.
#[derive(Default)]
pub struct ColumnChanges {
    pub dropped: Vec<String>,
    /// Each old name, with the new one.
    pub renamed: Vec<(String, String)>,
    pub added: Vec<AddedColumn>,
    pub retyped: Vec<RetypedColumn>,
    /// Another table has taken the source's name.
    pub is_renumbered: bool,
}

pub struct AddedColumn {
    pub index: usize,
    /// The value of the existing rows.
    pub fill: Option<String>,
}

pub struct RetypedColumn {
    pub index: usize,
    /// The repair puts every row that has a value there.
    pub is_sent_again: bool,
}

/// Whether an expression may name the column. `source` is its name for the whole row.
fn mentions(sql: &str, column: &str) -> bool {
    let sql = sql.to_lowercase();
    let is_in_word = |next: Option<char>| next.is_some_and(|it| it.is_alphanumeric() || it == '_');
    let has_word = |word: &str| {
        sql.match_indices(word).any(|(at, _)| {
            !is_in_word(sql[..at].chars().next_back())
                && !is_in_word(sql[at + word.len()..].chars().next())
        })
    };
    has_word(&column.replace('"', "\"\"").to_lowercase())
        || has_word("source")
        || sql.contains("u&\"")
}

impl ColumnChanges {
    /// With no `alter`, each column has kept its place. Outside a repair, a column's new type stores
    /// values as the old one did, and counts as no change.
    pub fn between(
        old: &Plan,
        new: &Plan,
        alter: Option<&Alter>,
        is_repairing: bool,
    ) -> Result<Self, PatchError> {
        let mut changes = Self::default();
        let mut unmatched = Vec::from_iter(old.schema.columns.iter().map(Some));
        // The source's names, old and new, that no longer mean the same values.
        let mut altered = Vec::new();
        for (index, column) in new.schema.columns.iter().enumerate() {
            let origin =
                alter.map_or(Some(index), |it| it.origins()[index].index.map(|at| at as usize));
            let name = new.copy_of(index);
            let Some((origin, was)) =
                origin.and_then(|at| Some((at, unmatched.get_mut(at)?.take()?)))
            else {
                altered.push(&column.name);
                let fill =
                    alter.and_then(|alter| alter.added.text(&column.name)).map(str::to_owned);
                changes.added.extend(name.map(|_| AddedColumn { index, fill }));
                continue;
            };
            let is_retyped =
                is_repairing && (was.type_name != column.type_name || !was.is_read_as(column));
            if is_retyped || was.name != column.name {
                altered.extend([&was.name, &column.name]);
            }
            match (old.copy_of(origin), name) {
                (Some(old_name), Some(name)) => {
                    changes
                        .renamed
                        .extend((old_name != name).then(|| (old_name.into(), name.into())));
                    let is_sent_again = !was.is_read_as(column);
                    changes
                        .retyped
                        .extend(is_retyped.then_some(RetypedColumn { index, is_sent_again }));
                    changes.is_renumbered |= old.schema.column_numbers.get(origin)
                        != new.schema.column_numbers.get(index);
                }
                (Some(old_name), None) => changes.dropped.push(old_name.into()),
                (None, Some(name)) => {
                    return Err(inexact(format!("{name:?} was not copied before")));
                }
                (None, None) => {}
            }
        }
        for (origin, column) in unmatched.into_iter().enumerate() {
            let Some(pb::Column { name, .. }) = column else { continue };
            altered.push(name);
            changes.dropped.extend(old.copy_of(origin).map(str::to_owned));
        }
        for column in &new.columns {
            if let Value::Computed { sql, .. } = &column.value
                && let Some(input) = altered.iter().find(|name| mentions(sql, name))
            {
                return Err(inexact(format!(
                    "{:?} is computed from {input:?}, which has changed",
                    column.name
                )));
            }
        }
        Ok(changes)
    }

    pub fn changes_names(&self) -> bool {
        !(self.dropped.is_empty() && self.renamed.is_empty() && self.added.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_mentions_only_whole_names() {
        for (sql, column, expected) in [
            ("(N / 2)", "n", true),
            ("length(name)", "n", false),
            ("n_2 + n", "n", true),
            (r#""a ""b""" || 'x'"#, r#"a "b""#, true),
            ("to_jsonb(source)", "n", true),
        ] {
            assert_eq!(mentions(sql, column), expected, "{sql}");
        }
    }
}
