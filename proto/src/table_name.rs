//! Table names, as SQL spells them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const DEFAULT_SCHEMA: &str = "public";

/// A table's schema and name, each exactly as the catalog holds it.
///
/// It parses and prints as SQL spells it. The schema defaults to `public`.
///
/// ```
/// # use watchd_proto::TableName;
/// let table: TableName = "Billing.Plans".parse().unwrap();
/// assert_eq!((table.schema(), table.name()), ("billing", "plans"));
/// assert_eq!(table.quoted(), r#""billing"."plans""#);
/// assert_eq!(TableName::new("public", "Price List").to_string(), r#"public."Price List""#);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct TableName {
    schema: String,
    name: String,
}

/// The text is not that of a [`TableName`]. Spell it as in SQL, with quotes where that needs them.
///
/// ```
/// # use watchd_proto::TableName;
/// assert!("Price List".parse::<TableName>().is_err());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "`{0}` is not a table name: give one table at a time, spelled as in SQL, such as plans, billing.plans or \"Price List\""
)]
pub struct BadTableName(String);

#[doc(hidden)]
impl From<BadTableName> for tonic::Status {
    fn from(error: BadTableName) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl TableName {
    /// From the catalog's names, with no quoting or folding of case.
    pub fn new(schema: impl Into<String>, name: impl Into<String>) -> Self {
        Self { schema: schema.into(), name: name.into() }
    }

    /// The schema, with no quotes.
    pub fn schema(&self) -> &str {
        &self.schema
    }

    /// The table's own name, with no schema and no quotes.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// With both parts quoted, and so safe to put in SQL.
    pub fn quoted(&self) -> String {
        format!("{}.{}", quote(&self.schema), quote(&self.name))
    }

    fn parse(text: &str) -> Option<Self> {
        let (first, rest) = take_identifier(text)?;
        if rest.is_empty() {
            return Some(Self::new(DEFAULT_SCHEMA, first));
        }
        let (second, rest) = take_identifier(rest.strip_prefix('.')?)?;
        rest.is_empty().then(|| Self::new(first, second))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |part: &str| if is_plain(part) { part.to_owned() } else { quote(part) };
        f.pad(&format!("{}.{}", spell(&self.schema), spell(&self.name)))
    }
}

impl FromStr for TableName {
    type Err = BadTableName;

    fn from_str(text: &str) -> Result<Self, BadTableName> {
        Self::parse(text).ok_or_else(|| BadTableName(text.to_owned()))
    }
}

impl TryFrom<String> for TableName {
    type Error = BadTableName;

    fn try_from(text: String) -> Result<Self, BadTableName> {
        text.parse()
    }
}

impl From<TableName> for String {
    fn from(table: TableName) -> Self {
        table.to_string()
    }
}

fn quote(part: &str) -> String {
    format!("\"{}\"", part.replace('"', "\"\""))
}

fn is_plain(part: &str) -> bool {
    part.starts_with(|c: char| !c.is_ascii_digit())
        && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}

/// The identifier at the start of `text`, and what follows it. White space around it is dropped.
fn take_identifier(text: &str) -> Option<(String, &str)> {
    let text = text.trim_ascii_start();
    let (identifier, rest) = match text.strip_prefix('"') {
        Some(inside) => take_quoted(inside)?,
        None => take_unquoted(text)?,
    };
    (!identifier.is_empty() && !identifier.contains('\0'))
        .then(|| (identifier, rest.trim_ascii_start()))
}

pub fn take_quoted(mut inside: &str) -> Option<(String, &str)> {
    let mut identifier = String::new();
    loop {
        let (piece, rest) = inside.split_once('"')?;
        identifier.push_str(piece);
        let Some(after_doubled_quote) = rest.strip_prefix('"') else {
            return Some((identifier, rest));
        };
        identifier.push('"');
        inside = after_doubled_quote;
    }
}

/// Like PostgreSQL in a UTF-8 database, this folds only ASCII letters.
fn take_unquoted(text: &str) -> Option<(String, &str)> {
    let may_start = |c: char| c.is_ascii_alphabetic() || c == '_' || !c.is_ascii();
    let rest = text.trim_start_matches(|c: char| may_start(c) || c.is_ascii_digit() || c == '$');
    let identifier = &text[..text.len() - rest.len()];
    identifier.starts_with(may_start).then(|| (identifier.to_ascii_lowercase(), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_sql_reads_them_and_round_trip() {
        for (typed, schema, name, shown) in [
            ("Plans", "public", "plans", "public.plans"),
            (" Billing . _t1 ", "billing", "_t1", "billing._t1"),
            ("ÉtÉ$", "public", "ÉtÉ$", r#"public."ÉtÉ$""#),
            (r#""a.b""#, "public", "a.b", r#"public."a.b""#),
            (r#""1"."Say ""hi""""#, "1", r#"Say "hi""#, r#""1"."Say ""hi""""#),
        ] {
            let table: TableName = typed.parse().unwrap();
            assert_eq!((table.schema(), table.name(), &*table.to_string()), (schema, name, shown));
            assert_eq!(table.quoted().parse(), Ok(table.clone()));
            assert_eq!(serde_json::to_value(&table).unwrap(), shown);
            assert_eq!(serde_json::from_value::<TableName>(shown.into()).unwrap(), table);
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_is_refused_or_round_trips(text in r#"[aB1é_$". \x00]{0,8}"#) {
            if let Ok(table) = text.parse::<TableName>() {
                assert_eq!(table.to_string().parse(), Ok(table.clone()));
                assert_eq!(table.quoted().parse(), Ok(table));
            }
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "a.", ".a", "a.b.c", "a b", "a-b", "1a", "\"a", "\"\"", "\"a\"b", "a;"] {
            assert!(text.parse::<TableName>().is_err(), "{text}");
        }
    }
}
