//! Key ranges of a table, and finding the one that a frame belongs to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Frame, Key, KeyRange, TableId, pb};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span {
    pub table: TableId,
    pub keys: KeyRange,
}

impl From<pb::Span> for Span {
    fn from(span: pb::Span) -> Self {
        let keys = KeyRange { start: Key(span.start), end: span.end.map(Key) };
        Self { table: TableId(span.table), keys }
    }
}

impl From<Span> for pb::Span {
    fn from(Span { table, keys }: Span) -> Self {
        Self { table: table.0, start: keys.start.0, end: keys.end.map(|end| end.0), range: 0 }
    }
}

/// Disjoint spans, each with a value.
#[derive(Clone, Debug)]
pub struct SpanIndex<T>(BTreeMap<TableId, Vec<(KeyRange, T)>>);

impl<T> Default for SpanIndex<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> FromIterator<(Span, T)> for SpanIndex<T> {
    fn from_iter<I: IntoIterator<Item = (Span, T)>>(spans: I) -> Self {
        let mut index = Self::default();
        for (span, value) in spans {
            index.0.entry(span.table).or_default().push((span.keys, value));
        }
        for ranges in index.0.values_mut() {
            ranges.sort_by(|left, right| left.0.start.cmp(&right.0.start));
        }
        index
    }
}

impl<T> SpanIndex<T> {
    /// A table's ranges, in key order.
    pub fn of_table(&self, table: TableId) -> &[(KeyRange, T)] {
        self.0.get(&table).map_or(&[], Vec::as_slice)
    }

    pub fn tables(&self) -> impl Iterator<Item = TableId> {
        self.0.keys().copied()
    }

    /// The range that holds `key`, if any does.
    pub fn containing(&self, table: TableId, key: &[u8]) -> &[(KeyRange, T)] {
        let ranges = self.of_table(table);
        let after = ranges.partition_point(|(range, _)| range.start.compare(key).is_le());
        match after.checked_sub(1) {
            Some(at) if ranges[at].0.contains(key) => &ranges[at..after],
            _ => &[],
        }
    }

    /// The ranges that `frame` changes.
    pub fn concerned(&self, frame: Frame<'_>) -> &[(KeyRange, T)] {
        if frame.is_table_wide() {
            self.of_table(frame.table())
        } else {
            self.containing(frame.table(), frame.key())
        }
    }
}
