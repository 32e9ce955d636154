//! Which changes of key suggest that a row has moved to another partition.
//!
//! PostgreSQL streams such a move as a plain delete and insert. A new row nearly always differs from
//! a deleted one in a time or an id, so the columns of range and hash partitioning count only where
//! the database generates another key column: a new row would have had a new value there.

use std::collections::{HashMap, HashSet};

use tokio_postgres::Client;

use crate::catalog::{Fingerprint, PublishedTables};
use crate::wire::PostgresError;

/// For each column of the tables in $1: whether it is partitioned by list alone, or NULL if nothing
/// is partitioned by it, and whether it is generated. $2 has a relation of each one's tree. It
/// locks no table.
const COLUMNS: &str = "
    WITH partitioning AS (
      SELECT root, attname, bool_and(partstrat = 'l') AS by_list
      FROM unnest($1::oid[], $2::oid[]) tree (root, member)
      JOIN pg_partitioned_table ON partrelid = member
      JOIN pg_attribute ON attrelid = member AND attnum = ANY (partattrs)
      GROUP BY root, attname)
    SELECT attrelid, attnum, by_list, attidentity <> '' OR atthasdef AND (atttypid = 'uuid'::regtype OR EXISTS (
      SELECT FROM pg_attrdef d
      JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid AND refclassid = 'pg_class'::regclass
      JOIN pg_sequence ON seqrelid = refobjid
      WHERE adrelid = attrelid AND adnum = attnum))
    FROM pg_attribute a LEFT JOIN partitioning p ON p.root = attrelid AND p.attname = a.attname
    WHERE attrelid = ANY ($1) AND attnum > 0";

/// A table's oid, and the number of one of its columns.
type ColumnId = (u32, i16);

#[derive(Default)]
pub struct PartitionKeys {
    /// The columns that a table is partitioned by at any level, and whether only by list.
    by_list: HashMap<ColumnId, bool>,
    /// Those that get their values from a sequence, or are UUIDs with a default.
    generated: HashSet<ColumnId>,
}

impl PartitionKeys {
    pub async fn read(sql: &Client, tables: &PublishedTables) -> Result<Self, PostgresError> {
        let (roots, members): (Vec<u32>, Vec<u32>) = (tables.tables.values())
            .flat_map(|table| &table.fingerprint)
            .filter(|table| table.partitioned)
            .flat_map(|table| table.storage.keys().map(|member| (table.oid, *member)))
            .unzip();
        let mut keys = Self::default();
        if !roots.is_empty() {
            for row in sql.query(COLUMNS, &[&roots, &members]).await? {
                let column: ColumnId = (row.get(0), row.get(1));
                keys.by_list.extend(row.get::<_, Option<bool>>(2).map(|by_list| (column, by_list)));
                keys.generated.extend(row.get::<_, bool>(3).then_some(column));
            }
        }
        Ok(keys)
    }

    /// Indexes into the table's columns. The rest of its key identifies a row across a move.
    pub fn movable(&self, table: &Fingerprint) -> Vec<u32> {
        let id = |column: &u32| (table.oid, table.columns[*column as usize].number);
        let is_generated = |column: &u32| self.generated.contains(&id(column));
        let has_generated_key = table.key.iter().any(is_generated);
        let is_movable = |column: &u32| {
            let by_list = self.by_list.get(&id(column));
            by_list.is_some_and(|by_list| *by_list || has_generated_key) && !is_generated(column)
        };
        let movable = Vec::from_iter(table.key.iter().copied().filter(is_movable));
        if movable.len() < table.key.len() { movable } else { Vec::new() }
    }
}
