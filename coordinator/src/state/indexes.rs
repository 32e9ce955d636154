//! Which columns the nodes keep indexes on.

use watchd_proto::TableName;

use super::{Outcome, State};

/// Every change of the topology carries them all.
const INDEXES_MAX: usize = 2048;
const INDEXES_PER_TABLE_MAX: usize = 16;

impl State {
    pub(super) fn add_index(&mut self, table: TableName, column: String) -> Outcome {
        let indexes = &self.topology.indexes;
        if self.topology.has_index(&table, &column) {
            return Outcome::Done;
        } else if indexes.values().map(|columns| columns.len()).sum::<usize>() >= INDEXES_MAX
            || indexes.get(&table).is_some_and(|columns| columns.len() >= INDEXES_PER_TABLE_MAX)
        {
            return Outcome::Refused(format!(
                "a table has at most {INDEXES_PER_TABLE_MAX} indexes, and a cluster {INDEXES_MAX}: drop one first"
            ));
        }
        let revision = self.bump_revision();
        self.topology.indexes.entry(table).or_default().insert(column, revision);
        Outcome::Revised(revision)
    }

    pub(super) fn drop_index(&mut self, table: &TableName, column: &str) {
        self.topology.indexes.get_mut(table).and_then(|columns| columns.remove(column));
        self.topology.indexes.retain(|_, columns| !columns.is_empty());
        self.bump_revision();
    }
}
