//! One entry of a token's `read`: the rows and columns of a table that it grants.
//!
//! It goes by names, so that it grants nothing rather than other rows if the table changes.

use std::collections::{BTreeMap, BTreeSet};

use watchd_proto::{KeyCodec, KeyRange, pb};

/// The default one is the whole table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Readable {
    /// Values for the leading key columns.
    pub prefix: BTreeMap<String, String>,
    /// For each of some columns, the values that it may have.
    pub conditions: BTreeMap<String, BTreeSet<String>>,
    /// Empty: all.
    pub columns: BTreeSet<String>,
}

fn list<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(items.into_iter().map(String::as_str)).join(", ")
}

impl Readable {
    pub fn has_all_rows(&self) -> bool {
        self.prefix.is_empty() && self.conditions.is_empty()
    }

    /// `Err`: what the entry must do, to fit the table's key.
    pub fn keys(&self, codec: &KeyCodec) -> Result<KeyRange, String> {
        let key = || codec.columns().iter().map(|column| &column.name);
        if !self.columns.is_empty() && !key().all(|name| self.columns.contains(name)) {
            return Err(format!("its `columns` must include the key ({})", list(key())));
        }
        let leading = key().take(self.prefix.len()).filter_map(|name| self.prefix.get(name));
        let values = Some(Vec::from_iter(leading)).filter(|it| it.len() == self.prefix.len());
        let prefix = values.and_then(|values| codec.prefix(&values).ok());
        prefix.map(KeyRange::prefixed).ok_or_else(|| {
            format!("its prefix must give values for leading columns of the key ({})", list(key()))
        })
    }

    /// `Err`: what the caller may not do. Values are compared as text, which holds under any type.
    pub fn check(&self, filter: &pb::Filter) -> Result<(), String> {
        for (column, granted) in &self.conditions {
            let is_within = |asked: &pb::Condition| {
                asked.column == *column
                    && !asked.null
                    && asked.range.is_none()
                    && asked.values.iter().all(|value| granted.contains(value))
            };
            if !filter.conditions.iter().any(is_within) {
                let values =
                    Vec::from_iter(granted.iter().map(|value| format!("{column}={value}")));
                return Err(format!("read these rows: ask only where {}", values.join(" or ")));
            }
        }
        // A condition on a column would tell of its values.
        let tested = filter.conditions.iter().map(|it| &it.column);
        let tested = tested.filter(|column| !self.conditions.contains_key(*column));
        let is_within = !filter.columns.is_empty()
            && filter.columns.iter().chain(tested).all(|column| self.columns.contains(column));
        (self.columns.is_empty() || is_within).then_some(()).ok_or_else(|| {
            format!("read these columns: list the columns, and name only {}", list(&self.columns))
        })
    }
}
