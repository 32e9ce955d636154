//! Which rows and columns of some tables are meant, as flags and HTTP parameters say it.
//!
//! A column is named as its table has it, or in double quotes. `TABLE.COLUMN` means one table's, and
//! a plain name every table's. All that follows the first `=` is the value.

use std::collections::BTreeMap;

use watchd_proto::{KeyCodec, TableName, take_quoted};
use watchd_sdk::{Client, Error, Selection};

/// Each condition is read once for each table.
const PAIRS_MAX: usize = 1 << 20;

#[derive(Default)]
pub struct Scope {
    pub from: Option<Vec<String>>,
    pub to: Option<Vec<String>>,
    pub prefix: Option<Vec<String>>,
    /// Each is `COLUMN=VALUE`.
    pub conditions: Vec<String>,
    pub nulls: Vec<String>,
    /// Each is a list, with commas.
    pub columns: Vec<String>,
}

/// Where `text` has `mark` outside double quotes.
fn marks(text: &str, mark: char) -> impl Iterator<Item = usize> {
    let mut is_quoted = false;
    text.char_indices().filter_map(move |(at, found)| {
        is_quoted ^= found == '"';
        (found == mark && !is_quoted).then_some(at)
    })
}

pub fn parse_column(text: &str) -> Result<String, String> {
    let text = text.trim();
    let name = match text.strip_prefix('"').map(take_quoted) {
        Some(quoted) => quoted.filter(|(_, rest)| rest.is_empty()).map(|(name, _)| name),
        None => Some(text.to_owned()),
    };
    name.filter(|name| !name.is_empty()).ok_or_else(|| {
        format!("{text:?} is not a column's name, such as email, users.email or \"Unit Price\"")
    })
}

/// The name and the value.
pub fn split_condition(text: &str) -> Result<(&str, &str), String> {
    let at = marks(text, '=').next();
    let name = &text[..at.unwrap_or(text.len())];
    if name.ends_with(['<', '>', '!']) || (at.is_none() && name.contains(['<', '>'])) {
        return Err("a condition can only test for equality, as in tenant_id=42. \
                    For a range of keys, use from and to"
            .into());
    }
    let at = at
        .filter(|_| !name.ends_with(' '))
        .ok_or("a condition is COLUMN=VALUE with no space before the =, such as tenant_id=42")?;
    Ok((&text[..at], &text[at + 1..]))
}

pub fn split_list(list: &str) -> Vec<&str> {
    let mut start = 0;
    let ends = marks(list, ',').chain([list.len()]);
    ends.map(|end| &list[std::mem::replace(&mut start, end + 1)..end]).collect()
}

/// The column that `name` means in `table`, unless it is that of another of `tables`.
pub fn column_in(
    name: &str,
    table: &TableName,
    tables: &[TableName],
) -> Result<Option<String>, String> {
    let qualified = Vec::from_iter(marks(name, '.')).into_iter().rev().find_map(|at| {
        let owner = name[..at].parse().ok().filter(|owner| tables.contains(owner))?;
        Some((owner, &name[at + 1..]))
    });
    let (owner, column) = qualified.unwrap_or((table.clone(), name));
    Ok(Some(parse_column(column)?).filter(|_| owner == *table))
}

impl Scope {
    pub fn select(&self, tables: &[impl AsRef<str>]) -> Result<Vec<Selection>, Error> {
        let names = tables.iter().map(|table| table.as_ref().parse());
        let names: Vec<TableName> = names.collect::<Result<_, _>>()?;
        if (self.conditions.len() + self.nulls.len() + self.columns.len()) * names.len() > PAIRS_MAX
        {
            let rule = format!("the conditions times the tables may be at most {PAIRS_MAX}");
            return Err(Error::Invalid(rule));
        }
        let select = |(table, name)| self.narrow(Selection::from(table), name, &names);
        tables.iter().zip(&names).map(select).collect::<Result<_, _>>().map_err(Error::Invalid)
    }

    pub fn select_one(&self, table: &str) -> Result<Selection, Error> {
        Ok(self.select(&[table])?.remove(0))
    }

    fn narrow(
        &self,
        mut selection: Selection,
        table: &TableName,
        tables: &[TableName],
    ) -> Result<Selection, String> {
        selection = self.from.clone().into_iter().fold(selection, Selection::start);
        selection = self.to.clone().into_iter().fold(selection, Selection::end);
        selection = self.prefix.clone().into_iter().fold(selection, Selection::prefix);
        let mut values = BTreeMap::<String, Vec<&str>>::new();
        for condition in &self.conditions {
            let (name, value) = split_condition(condition)?;
            if let Some(column) = column_in(name, table, tables)? {
                values.entry(column).or_default().push(value);
            }
        }
        for (column, values) in values {
            selection = selection.where_in(&column, values);
        }
        for name in &self.nulls {
            let column = column_in(name, table, tables)?;
            selection = column.iter().fold(selection, |it, column| it.where_null(column));
        }
        let listed = self.columns.iter().flat_map(|list| split_list(list));
        let listed = listed.filter_map(|name| column_in(name, table, tables).transpose());
        Ok(selection.columns(listed.collect::<Result<Vec<_>, _>>()?))
    }

    /// How many leading key columns its prefix gives.
    pub fn prefix_columns(&self) -> usize {
        self.prefix.as_ref().map_or(0, Vec::len)
    }
}

/// Refuses one prefix of `count` values that would mean a tenant in one table, and an id in another.
pub async fn check_prefix(
    client: &Client,
    tables: &[Selection],
    count: usize,
) -> Result<(), Error> {
    let mut first = None;
    for selection in tables.iter().filter(|_| count > 0 && tables.len() > 1) {
        let name = selection.name()?;
        // The watch itself reports a table that is missing, or waits for it.
        let topology = match client.await_table(&name).await {
            Err(Error::Table { .. }) => continue,
            topology => topology?,
        };
        let Ok(key) = KeyCodec::new(&topology.tables[&name].schema) else { continue };
        let leading = Vec::from_iter(key.columns().iter().take(count).map(|it| &*it.name));
        let leading = leading.join(", ");
        let (other, expected) = first.get_or_insert((name.clone(), leading.clone()));
        if *expected != leading {
            return Err(Error::Invalid(format!(
                "the prefix would mean {expected} in {other}, but {leading} in {name}: name the \
                 column with --where COLUMN=VALUE, or for one table --where TABLE.COLUMN=VALUE"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filters(conditions: &[&str], columns: &[&str]) -> Result<Vec<String>, Error> {
        let owned = |texts: &[&str]| texts.iter().map(|text| text.to_string()).collect();
        let scope =
            Scope { conditions: owned(conditions), columns: owned(columns), ..Scope::default() };
        let describe = |selection: &Selection| {
            let filter = selection.filter();
            let conditions = filter.conditions.iter().map(|it| (&it.column, &it.values));
            format!("{:?} {:?}", Vec::from_iter(conditions), filter.columns)
        };
        Ok(scope.select(&["a", "s.b"])?.iter().map(describe).collect())
    }

    #[test]
    fn a_comparison_is_refused_as_such() {
        for condition in ["a>1", "a>=1", "a <= 1", "a!=1", "a<>1"] {
            assert!(split_condition(condition).unwrap_err().contains("equality"), "{condition}");
        }
        assert_eq!(split_condition(r#""a>"=<1"#), Ok((r#""a>""#, "<1")));
    }

    #[test]
    fn a_name_may_have_a_table_and_quotes_and_a_value_is_never_syntax() {
        let conditions = ["t=2", "t= x,\"=y", "public.a.t=2", "s.b.\"u=.\"=", "c.Id=1"];
        assert_eq!(
            filters(&conditions, &["x, A.y", "\"z,\"\"\""]).unwrap(),
            [
                r#"[("c.Id", ["1"]), ("t", [" x,\"=y", "2"])] ["x", "y", "z,\""]"#,
                r#"[("c.Id", ["1"]), ("t", [" x,\"=y", "2"]), ("u=.", [""])] ["x", "z,\""]"#,
            ]
        );
        for condition in ["t", "t = 2", "=2", "a.=2", "\"t=2", "\"t\"x=2"] {
            assert!(filters(&[condition], &[]).is_err(), "{condition}");
        }
        assert!(["", "x,,y"].iter().all(|columns| filters(&[], &[columns]).is_err()));
    }
}
