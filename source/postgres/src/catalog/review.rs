//! The doctor's look at the publication's tables.

use std::collections::BTreeSet;

use tokio_postgres::Client;
use watchd_proto::{Malformed, TableName};

use super::CatalogReader;
use super::admit::{Admission, identity_clause};
use super::entries::{Document, Publication, Relation, Types};
use super::key_advice::KeyAdvisor;
use crate::doctor::{Finding, Severity};
use crate::wire::{PostgresError, quote_ident};

/// Admission stops at a table's first fault. To find the next, the review assumes that one fixed.
const ASSUMED_FIXES: &[fn(&mut Relation)] = &[
    |relation| relation.logged = true,
    |relation| relation.schema_usable = true,
    |relation| relation.attributes.iter_mut().for_each(|column| column.readable = Some(true)),
    |relation| relation.hidden_rows = false,
];

#[derive(Default)]
pub struct Review {
    pub tables_ready: usize,
    pub findings: Vec<Finding>,
    pub indexable: Vec<(TableName, String)>,
}

impl CatalogReader {
    /// Leaves out what is wrong with the publication itself, which `PostgresSource::survey` reports.
    pub async fn review(mut self, sql: &Client) -> Result<Review, PostgresError> {
        let published = &self.read(sql, None).await?.tables;
        let Document { role, publication, tables, types, .. } =
            serde_json::from_str(&self.last_document).map_err(|_| Malformed("catalog"))?;
        let Some(actual) = publication else { return Ok(Review::default()) };
        let publication =
            Publication { complete: true, follows_attachment: true, ..actual.clone() };
        let source = &self.source;
        let types = &Types::new(&types);
        let admission = Admission { source, role: &role, publication: &publication, types };
        let mut advisor = KeyAdvisor::read(sql).await?;

        let mut findings = Vec::new();
        let mut indexable = Vec::new();
        let quoted = quote_ident(&source.publication);
        if tables.is_empty() {
            let add = format!(
                "ALTER PUBLICATION {quoted} ADD TABLE ONLY your_table (columns_to_serve) WHERE (rows_to_serve)"
            );
            findings.push(
                Severity::Warning
                    .of(format!(
                        "publication {quoted} has no tables. Leave out a column list or a filter only \
                         to serve every column or row. Run:"
                    ))
                    .sql([add]),
            );
        }
        for name in source.keys.keys().filter(|name| !published.contains_key(name)) {
            findings.push(
                Severity::Warning
                    .of(format!("--key-index names {name}, which is not in publication {quoted}")),
            );
        }
        for mut tree in tables {
            let name = tree[0].name();
            let readable = Vec::from_iter(tree[0].attributes.iter().map(|column| column.readable));
            findings.extend(tree.iter().filter_map(check_identity));
            // Last, since only a logged table can be published.
            let unstreamed =
                Admission { publication: &actual, ..admission }.check_streamed(&tree[1..]);
            for refusal in refusals(&admission, &mut tree).into_iter().chain(unstreamed.err()) {
                let text = format!("{name} cannot be watched: {}", refusal.text);
                findings.push(Finding { text, ..refusal });
            }
            if let Ok(fingerprint) = admission.admit(&tree) {
                // The advice must respect the grants as they are, not as the fixes assumed.
                let columns = tree[0].attributes.iter_mut().zip(readable);
                columns.for_each(|(column, readable)| column.readable = readable);
                let column =
                    |place: &u32| fingerprint.columns[*place as usize].described.name.as_str();
                let key: Vec<&str> = fingerprint.key.iter().map(column).collect();
                findings.extend(advisor.advise(&tree, &key));
                let is_served = |name: &&str| {
                    !tree[0].is_denied(name)
                        && fingerprint.columns.iter().any(|it| it.described.name == *name)
                };
                let columns = lookup_columns(&tree[0], key[0]).into_iter().filter(is_served);
                indexable.extend(columns.map(|column| (name.clone(), column.to_owned())));
            }
        }
        let tables_ready = published.values().filter(|table| table.fingerprint.is_ok()).count();
        Ok(Review { tables_ready, findings, indexable })
    }
}

/// For each unique index, the column that the nodes should index to find rows as it does. That is its
/// last, which in one such as (tenant_id, email) tells the most rows apart.
fn lookup_columns<'a>(table: &'a Relation, leading_key: &str) -> BTreeSet<&'a str> {
    let last = |index| {
        let names = Vec::from_iter(table.columns_of(index).into_iter().map(|it| &*it.name));
        let is_by_key = names.first() == Some(&leading_key);
        names.into_iter().rfind(|name| !is_by_key && *name != leading_key)
    };
    table.indexes.iter().filter_map(last).collect()
}

/// The faults of a table alone, then with each partition. Leaves `tree` with every assumed fix made.
fn refusals(admission: &Admission<'_>, tree: &mut [Relation]) -> Vec<Finding> {
    let mut found = Vec::new();
    for index in 0..tree.len() {
        let last = index.min(1);
        tree.swap(last, index);
        for fix in ASSUMED_FIXES.iter().map(Some).chain([None]) {
            found.extend(
                admission.admit(&tree[..=last]).err().filter(|refusal| !found.contains(refusal)),
            );
            fix.inspect(|fix| fix(&mut tree[last]));
        }
        tree.swap(last, index);
    }
    found
}

fn check_identity(relation: &Relation) -> Option<Finding> {
    let has_identity = relation.identity == 'f' || relation.identity_index().is_some();
    if has_identity || relation.kind != 'r' || !relation.logged {
        return None;
    }
    let identity = identity_clause(relation.best_index());
    let name = relation.name();
    let problem = format!(
        "{name} is published and has no replica identity, so PostgreSQL refuses your application's \
         own updates and deletes on it. Take it out of the publication, or run:"
    );
    Some(
        Severity::Warning
            .of(problem)
            .sql([format!("ALTER TABLE {} REPLICA IDENTITY {identity}", name.quoted())]),
    )
}
