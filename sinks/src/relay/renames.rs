//! Follows the columns that a relay reads through the outbox's migrations.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use watchd_sdk::{Alter, Table};

use super::message::Columns;

/// The name that each renamed column has now, by the name that the relay was given for it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Renames(BTreeMap<String, String>);

impl Renames {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The index of the column that `given` stands for. One that has the name itself comes first,
    /// since that is the one that a migration puts in another's place.
    pub fn find(&self, table: &Table, given: &str) -> Option<usize> {
        let index_of = |name: &str| table.columns().position(|(column, _)| column == name);
        index_of(given).or_else(|| index_of(self.0.get(given)?))
    }

    pub fn follow(&mut self, columns: &Columns, alter: &Alter) {
        for given in columns.names() {
            let before = self.0.remove(given).unwrap_or(given.to_owned());
            let renamed = alter.renamed.iter().find(|(old, _)| *old == before);
            let now = renamed.map_or(&before, |(_, new)| new);
            let is_replaced = alter.table.columns().any(|(name, _)| name == given);
            if !is_replaced && !alter.dropped.contains(&before) && now != given {
                self.0.insert(given.to_owned(), now.clone());
            }
        }
    }
}
