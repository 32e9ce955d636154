//! Traces of DDL that was undone, and left no row in the catalog.
//!
//! A partition that came and went, or a table that was in a publication for a moment, leaves only
//! a deleted catalog row. No query can read that row. But it keeps its index entry, since a logical
//! slot keeps VACUUM from the catalog rows that its unread WAL may need. So an index scan that
//! meets more entries than rows shows that something was there, and the session's own statistics
//! count those entries.
//!
//! A trace lasts until some time after the slot has passed its DDL, so it may be old news.

use std::collections::BTreeMap;

use tokio_postgres::{Client, SimpleQueryMessage};
use watchd_proto::Malformed;

use super::fingerprint::Unlistings;
use super::{Published, PublishedTables, oid_array, sorted};
use crate::wire::PostgresError;

/// The counts are right only under a plain index scan, which also marks old entries as dead.
const INDEX_SCANS_ONLY: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_indexscan = on";

/// The next transaction, and the oldest whose deleted catalog rows anything may still need.
const HORIZON: &str = "
    SELECT next::text::int8, next::text::int8 + age(xid(next)) - greatest(
      (SELECT max(greatest(age(xmin), age(catalog_xmin))) FROM pg_replication_slots),
      (SELECT max(greatest(age(backend_xmin), age(backend_xid))) FROM pg_stat_activity),
      (SELECT max(age(transaction)) FROM pg_prepared_xacts))
    FROM pg_snapshot_xmax(pg_current_snapshot()) next";

/// By oid, how many deleted rows there are of each kind. Those with none are left out.
#[derive(Default)]
pub struct DeletedRows {
    /// By parent: its partitions.
    partitions: BTreeMap<u32, u32>,
    /// By relation: its parents.
    parents: BTreeMap<u32, u32>,
    /// By partition, or unpublished ancestor: its own entries in the publication.
    entries: BTreeMap<u32, u32>,
    /// By enum: its labels.
    labels: BTreeMap<u32, u32>,
    /// By publication: its schemas.
    schemas: BTreeMap<u32, u32>,
    /// By relation: the new heaps into which it has been rewritten.
    rewrites: BTreeMap<u32, u32>,
    /// See [`Unlistings`].
    next_xid: i64,
    horizon: i64,
}

/// What may have happened to one table.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traces {
    /// How many partitions have left it.
    pub lost_partitions: usize,
    /// It, or one of its partitions, has been published as a part of something else.
    pub was_elsewhere: bool,
    /// Its changes may have been published through another filter or column list.
    pub other_filter: bool,
    pub renamed_label: bool,
    /// By anything that copies its rows, which TRUNCATE does not.
    pub was_rewritten: bool,
}

/// The SQL that counts the deleted rows of `catalog` that meet `condition`, for each `key` of `keys`.
fn count(kind: usize, catalog: &str, indexes: &[&str], condition: &str, keys: &[u32]) -> String {
    let met = |index: &&str| format!("pg_stat_get_xact_tuples_returned('{index}'::regclass)");
    let met = Vec::from_iter(indexes.iter().map(met)).join(" + ");
    // The terms are evaluated from left to right.
    format!(
        "SELECT {kind}, key, -({met}) - (SELECT count(xmin) FROM {catalog} WHERE {condition}) + ({met})
         FROM unnest({}) key",
        oid_array(keys)
    )
}

impl DeletedRows {
    pub async fn read(sql: &Client, published: &PublishedTables) -> Result<Self, PostgresError> {
        let Some(publication) = &published.publication else { return Ok(Self::default()) };
        let tables = || published.tables.values();
        let parents = Vec::from_iter(tables().flat_map(|table| table.parents.iter().copied()));
        let relations = Vec::from_iter(published.marks.keys().copied());
        let partitions = tables()
            .flat_map(|table| table.relations[1..].iter().chain(&table.other_filters).copied());
        // As a range of both columns, which no other index serves.
        let entry = format!(
            "(prrelid, prpubid) >= (key, {0}) AND (prrelid, prpubid) <= (key, {0})",
            format_args!("'{}'::oid", publication.oid)
        );
        let label_indexes = ["pg_enum_typid_label_index", "pg_enum_typid_sortorder_index"];
        let mut counts = vec![
            count(0, "pg_inherits", &["pg_inherits_parent_index"], "inhparent = key", &parents),
            count(
                1,
                "pg_inherits",
                &["pg_inherits_relid_seqno_index"],
                "inhrelid = key",
                &relations,
            ),
            count(
                2,
                "pg_publication_rel",
                &["pg_publication_rel_prrelid_prpubid_index"],
                &entry,
                &sorted(partitions),
            ),
            count(3, "pg_enum", &label_indexes, "enumtypid = key", &published.shared.enums),
            count(
                5,
                "pg_class",
                &["pg_class_relname_nsp_index"],
                "relname = ('pg_temp_' || key)::name",
                &relations,
            ),
        ];
        if publication.has_column_lists {
            let index = ["pg_publication_namespace_pnnspid_pnpubid_index"];
            let condition = "pnnspid > 0 AND pnpubid = key";
            counts.push(count(
                4,
                "pg_publication_namespace",
                &index,
                condition,
                &[publication.oid],
            ));
        }
        let counts = counts.join(" UNION ALL ");
        let found = format!("FROM ({counts} OFFSET 0) counts (kind, key, count) WHERE count <> 0");
        // The first round only marks the entries that no slot needs any more.
        let statements = format!("{INDEX_SCANS_ONLY}; SELECT {found}; SELECT * {found}");

        // First, so that the traces below the horizon are gone when they are counted.
        let horizon = sql.query_one(HORIZON, &[]).await?.get(1);
        let mut rows = Self { horizon, ..Self::default() };
        let Self { partitions, parents, entries, labels, schemas, rewrites, .. } = &mut rows;
        let kinds = [partitions, parents, entries, labels, schemas, rewrites];
        for message in sql.simple_query(&statements).await? {
            if let SimpleQueryMessage::Row(row) = message
                && !row.is_empty()
            {
                // A count is negative if the server keeps no statistics.
                let number = |column| row.get(column).and_then(|text| text.parse::<u32>().ok());
                let number = |column| number(column).ok_or(Malformed("count of index entries"));
                kinds[number(0)? as usize].insert(number(1)?, number(2)?);
            }
        }
        rows.next_xid = sql.query_one(HORIZON, &[]).await?.get(0);
        Ok(rows)
    }

    pub fn is_empty(&self) -> bool {
        let Self { partitions, parents, entries, labels, schemas, rewrites, .. } = self;
        [partitions, parents, entries, labels, schemas, rewrites].iter().all(|rows| rows.is_empty())
    }

    pub fn unlistings(&self, table: &Published) -> Option<Unlistings> {
        let count_in = |rows: &BTreeMap<u32, u32>, oid: &u32| Some((*oid, *rows.get(oid)?));
        let entries = table.other_filters.iter().filter_map(|oid| count_in(&self.entries, oid));
        let parents = count_in(&self.parents, &table.relations[0]).filter(|_| table.obeys_parents);
        let unlisted = table.parents.iter().filter(|_| table.needs_partitions_listed);
        let unlisted = unlisted.filter_map(|oid| count_in(&self.partitions, oid));
        let counts = BTreeMap::from_iter(entries.chain(parents).chain(unlisted));
        (!counts.is_empty()).then_some(Unlistings {
            counts,
            next_xid: self.next_xid,
            horizon: self.horizon,
        })
    }

    pub fn traces(&self, table: &Published) -> Traces {
        let any =
            |rows: &BTreeMap<u32, u32>| table.relations.iter().any(|it| rows.contains_key(it));
        let is_filtered = table.fingerprint.as_ref().is_ok_and(|it| it.filtered);
        // While its schema is published too, a table's filter does not apply.
        let had_schema = !self.schemas.is_empty();
        Traces {
            lost_partitions: table
                .parents
                .iter()
                .filter_map(|oid| self.partitions.get(oid))
                .sum::<u32>() as usize,
            was_elsewhere: any(&self.parents) || any(&self.entries) || had_schema,
            other_filter: is_filtered && had_schema || self.unlistings(table).is_some(),
            was_rewritten: any(&self.rewrites),
            renamed_label: self.labels.keys().any(|oid| table.shared.contains(oid)),
        }
    }
}
