//! Advice on a watchable table's key, and the SQL that changes it.
//!
//! PostgreSQL refuses updates and deletes unless, in every publication, the replica identity has
//! all the columns of the row filter and the column list has all those of the identity. It checks
//! that only when a row is written, so the order of our statements must keep it true throughout.
//! No advice adds to a column list, so none keys a table by a column that a list hides.

use std::collections::BTreeSet;

use tokio_postgres::Client;
use watchd_proto::TableName;

use super::entries::{Index, Relation};
use crate::doctor::{Finding, Severity};
use crate::wire::{PostgresError, quote_ident};

/// Leaves room in a name's 63 bytes for the suffix and a number.
const INDEX_STEM_BYTES_MAX: usize = 48;
const INDEX_SUFFIX: &str = "_watchd_key";

const RESTRICTIONS: &str = r"
    SELECT prrelid,
           ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY (prattrs::int2[]) ORDER BY attnum),
           ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = prrelid AND prqual::text ~ (':varattno ' || attnum || '\M') ORDER BY attnum)
    FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
    WHERE (pubupdate OR pubdelete) AND (prqual IS NOT NULL OR prattrs IS NOT NULL) ORDER BY pubname";

/// How one publication, ours or not, restricts a table by a row filter or a column list.
struct Restriction {
    table: u32,
    /// Empty if there is no list.
    listed: Vec<String>,
    filtered_by: Vec<String>,
}

pub struct KeyAdvisor {
    restrictions: Vec<Restriction>,
    /// Names like those that we give to indexes, in the database or in earlier advice.
    taken: BTreeSet<String>,
}

impl KeyAdvisor {
    pub async fn read(sql: &Client) -> Result<Self, PostgresError> {
        let query = "SELECT current_setting('server_version_num')::int >= 150000,
                            ARRAY(SELECT relname::text FROM pg_class WHERE strpos(relname, $1) > 0)";
        let row = sql.query_one(query, &[&INDEX_SUFFIX]).await?;
        let rows = if row.get(0) { sql.query(RESTRICTIONS, &[]).await? } else { Vec::new() };
        let restrictions = rows.iter().map(|row| Restriction {
            table: row.get(0),
            listed: row.get(1),
            filtered_by: row.get(2),
        });
        Ok(Self {
            restrictions: restrictions.collect(),
            taken: BTreeSet::from_iter(row.get::<_, Vec<String>>(1)),
        })
    }

    pub fn advise(&mut self, tree: &[Relation], key: &[&str]) -> Option<Finding> {
        let table = &tree[0];
        let name = tree[0].name();
        let restrictions =
            || self.restrictions.iter().filter(|restriction| restriction.table == table.oid);
        let has_list = restrictions().any(|restriction| !restriction.listed.is_empty());
        let is_hidden = |column: &str| self.hides(tree, column);
        let filtered_by = restrictions().flat_map(|restriction| restriction.filtered_by.clone());
        let outside: BTreeSet<String> =
            filtered_by.filter(|column| !key.contains(&column.as_str())).collect();

        let full = table.identity == 'f';
        let cause = match (full, has_list) {
            (true, true) => "has a column list under REPLICA IDENTITY FULL",
            (false, _) if !outside.is_empty() => {
                "has a row filter on columns outside its replica identity"
            }
            _ => return None,
        };
        let problem = format!(
            "{name} {cause}, so PostgreSQL refuses your application's own updates and deletes on it."
        );
        if has_list {
            let columns =
                Vec::from_iter(key.iter().copied().chain(outside.iter().map(String::as_str)));
            if let Some(hidden) = columns.iter().find(|column| is_hidden(column)) {
                return Some(Severity::Warning.of(format!(
                    "{problem} Its key would need {}, which a column list hides. Filter by listed \
                     columns, or if subscribers may see that one, add it to the list and ask again.",
                    quote_ident(hidden)
                )));
            }
            let problem = format!("{problem} It can be keyed by ({}).", columns.join(", "));
            return Some(self.rekey(Severity::Warning.of(problem), tree, &columns));
        }
        let to_full = |relation: &Relation| {
            format!("ALTER TABLE {} REPLICA IDENTITY FULL", relation.name().quoted())
        };
        Some(Severity::Warning.of(format!("{problem} Run:")).sql(tree.iter().map(to_full)))
    }

    /// Completes `finding` with the steps that key a table by `columns`.
    fn rekey(&mut self, mut finding: Finding, tree: &[Relation], columns: &[&str]) -> Finding {
        let table = &tree[0];
        let name = tree[0].name();
        let nullable =
            table.attributes.iter().filter(|a| !a.not_null && columns.contains(&a.name.as_str()));
        for column in nullable.map(|attribute| quote_ident(&attribute.name)) {
            finding.text += &format!(" No row may have a NULL in {column}.");
            finding
                .sql
                .push(format!("ALTER TABLE {} ALTER COLUMN {column} SET NOT NULL", name.quoted()));
        }
        // Partitions first, without blocking writes. The table's own index then adopts theirs.
        let leaves = tree[1..].iter().filter(|partition| partition.kind == 'r');
        let indexed: Vec<_> = (leaves.chain([table]))
            .map(|relation| (relation, self.index(relation, columns, &mut finding.sql)))
            .collect();
        for (relation, index) in &indexed {
            finding.sql.push(format!(
                "ALTER TABLE {} REPLICA IDENTITY USING INDEX {}",
                relation.name().quoted(),
                quote_ident(index)
            ));
        }
        if table.kind == 'p' {
            finding.text += " Each later partition needs its replica identity set too.";
        }
        finding.text += " Run:";
        finding
    }

    /// The name of a unique index on just `columns`. Adds to `sql` if there is none yet.
    fn index(&mut self, relation: &Relation, columns: &[&str], sql: &mut Vec<String>) -> String {
        let fits = |index: &&Index| {
            index.immediate
                && relation.columns_of(index).iter().map(|column| &column.name).eq(columns)
        };
        if let Some(index) = relation.indexes.iter().find(fits) {
            return index.name.clone();
        }
        let table = relation.name();
        let how = if relation.kind == 'p' { "" } else { " CONCURRENTLY" };
        let name = self.free_name(&table);
        sql.push(format!(
            "CREATE UNIQUE INDEX{how} {} ON {} ({})",
            quote_ident(&name),
            table.quoted(),
            quoted_list(columns)
        ));
        name
    }

    fn free_name(&mut self, table: &TableName) -> String {
        let stem = &table.name()[..table.name().floor_char_boundary(INDEX_STEM_BYTES_MAX)];
        let mut name = format!("{stem}{INDEX_SUFFIX}");
        let mut number = 0;
        while !self.taken.insert(name.clone()) {
            number += 1;
            name = format!("{stem}{INDEX_SUFFIX}{number}");
        }
        name
    }

    /// Whether the role's grants leave out the column, or any publication's list for the table or a
    /// partition.
    fn hides(&self, tree: &[Relation], column: &str) -> bool {
        tree[0].is_denied(column)
            || self.restrictions.iter().any(|Restriction { table, listed, .. }| {
                tree.iter().any(|relation| relation.oid == *table)
                    && !listed.is_empty()
                    && !listed.iter().any(|listed| listed == column)
            })
    }
}

fn quoted_list(columns: &[&str]) -> String {
    columns.iter().map(|column| quote_ident(column)).collect::<Vec<_>>().join(", ")
}
