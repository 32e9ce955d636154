//! What the catalog says of the rows in a table's files, so that some DDL needs no repair.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::entries::{Publication, Relation};
use super::fingerprint::Fingerprint;

/// It counts only beside a fingerprint from the same reading, and is not stored.
#[derive(Debug, Default)]
pub struct Storage {
    /// The table, or its partitions that hold rows.
    pub leaves: BTreeSet<u32>,
    /// The partitions whose every row was published as the table's, by the transactions that made them.
    pub born: BTreeMap<u32, u32>,
    /// The stream does not show when a partition is truncated.
    pub is_via_root: bool,
    /// By column name and leaf: the value of the rows that are older than the column. `None`: unknown.
    fills: BTreeMap<String, BTreeMap<u32, Option<Bytes>>>,
}

/// The rows that are older than a column do not all have one known value there.
pub struct UnknownFill;

impl Storage {
    pub fn new(tree: &[Relation], publication: &Publication) -> Self {
        let leaves = || tree.iter().filter(|relation| relation.kind == 'r');
        let mut fills = BTreeMap::<String, BTreeMap<u32, Option<Bytes>>>::new();
        for leaf in leaves() {
            for column in leaf.attributes.iter().filter(|it| it.backfilled && !it.dropped) {
                // Bytes with no UTF-8 have been replaced by now.
                let fill =
                    column.fill.clone().filter(|it| !it.contains(char::REPLACEMENT_CHARACTER));
                fills
                    .entry(column.name.clone())
                    .or_default()
                    .insert(leaf.oid, fill.map(Bytes::from));
            }
        }
        let is_published_at_birth = publication.follows_attachment || publication.all_tables;
        let born = tree[1..].iter().filter(|it| is_published_at_birth && it.attach_xids.is_empty());
        Self {
            leaves: leaves().map(|leaf| leaf.oid).collect(),
            born: born.filter_map(|it| Some((it.oid, it.born_by?))).collect(),
            is_via_root: publication.via_root && tree[0].kind == 'p',
            fills,
        }
    }

    /// For a column that `earlier` did not have. `None` is NULL.
    pub fn fill(&self, column: &str, earlier: &Fingerprint) -> Result<Option<Bytes>, UnknownFill> {
        let Some(fills) = self.fills.get(column) else { return Ok(None) };
        let mut older = self.leaves.iter().filter(|leaf| earlier.storage.contains_key(leaf));
        let first = fills.values().next().cloned().flatten();
        let is_one =
            fills.values().all(|fill| *fill == first) && older.all(|it| fills.contains_key(it));
        first.filter(|_| is_one).map(Some).ok_or(UnknownFill)
    }

    /// Whether the stream has shown all that the changes of files and partitions have done to rows.
    /// `was_rewritten` is false only if no relation of the table has been.
    pub fn is_streamed(
        &self,
        earlier: &Fingerprint,
        now: &Fingerprint,
        was_rewritten: bool,
    ) -> bool {
        let has_same_columns =
            earlier.columns_mark.is_some() && earlier.columns_mark == now.columns_mark;
        let is_explained = |(oid, new): (&u32, &String)| match earlier.storage.get(oid) {
            None => self.born.contains_key(oid),
            Some(old) if old == new => true,
            Some(old) => {
                let but_file =
                    |it: &str| it.trim_start_matches(|it: char| it.is_ascii_digit()).to_owned();
                // A rewrite changes rows only with a column, or by SET LOGGED, which replaces the TOAST table.
                let is_copy =
                    has_same_columns && earlier.toasts.get(oid).is_none_or(|it| it.oid != 0);
                but_file(old) == but_file(new) && !self.is_via_root && (is_copy || !was_rewritten)
            }
        };
        earlier.storage.keys().all(|oid| now.storage.contains_key(oid))
            && now.storage.iter().all(is_explained)
    }
}
