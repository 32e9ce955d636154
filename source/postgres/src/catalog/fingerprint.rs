//! What we remember of a table's catalog entries, to notice DDL that changes rows with no event.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use watchd_proto::pb::Missed;
use watchd_proto::{Malformed, TableName, pb};
use watchd_source::TableChange;

use crate::wire::quote_ident;

const FORMAT: u8 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub oid: u32,
    pub partitioned: bool,
    /// The catalog rows that put the table in the publication. They are new whenever it has been
    /// out of it, or its filter or column list has changed.
    pub membership: String,
    pub filtered: bool,
    /// The published columns.
    pub columns: Vec<Column>,
    /// Indexes into `columns`.
    pub key: Vec<u32>,
    /// The oid of the constraint or index that keeps the key unique. Under REPLICA IDENTITY FULL,
    /// writes go on while there is none.
    #[serde(rename = "key_guard")]
    pub key_constraint: u32,
    /// For partitions that order their columns differently: the place of each of `columns`.
    pub reordered: BTreeMap<u32, Vec<usize>>,
    /// The highest column number ever used.
    pub last_attribute: i16,
    /// How many columns have been dropped that would have been published.
    pub dropped: usize,
    /// What the text of its enums and composites depends on, by oid.
    #[serde(rename = "spellings")]
    pub type_definitions: BTreeMap<u32, String>,
    /// By oid, a text that changes when a name that its values may show is changed.
    #[serde(rename = "name_marks")]
    pub name_versions: BTreeMap<u32, String>,
    /// The table and its partitions by oid, with what identifies their contents.
    pub storage: BTreeMap<u32, String>,
    /// The partitions, by oid, that were once outside the table.
    #[serde(rename = "adoptions")]
    pub attachments: BTreeMap<u32, Attachment>,
    /// The transaction that last changed the publication's options.
    pub publication_changed_by: String,
    /// It changes with any DDL on the table, its partitions or its schema, even DDL that is undone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<i64>,
    /// The same for DDL on columns alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns_mark: Option<i64>,
    /// By oid, for the table and the partitions that could be made unlogged.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub toasts: BTreeMap<u32, Toast>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unlistings: Option<Unlistings>,
}

/// The traces of times when a table's changes may have gone through another relation's filter, or nowhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unlistings {
    /// By that relation's oid.
    pub counts: BTreeMap<u32, u32>,
    /// All of them are from transactions below this one.
    pub next_xid: i64,
    /// None is from a transaction below this one, since those traces have expired.
    pub horizon: i64,
}

impl Unlistings {
    fn has_more_than(&self, earlier: Option<&Self>) -> bool {
        let lasting = earlier.filter(|earlier| earlier.next_xid > self.horizon);
        self.counts
            .iter()
            .any(|(oid, count)| lasting.and_then(|it| it.counts.get(oid)) < Some(count))
    }
}

/// ALTER TABLE gives a relation that it rewrites a new TOAST table, and VACUUM FULL, CLUSTER and
/// TRUNCATE do not. So a new one with no change to a column is the trace of SET LOGGED.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Toast {
    /// Zero: it has none.
    pub oid: u32,
    /// It was made neither with its relation, nor with a change to a column.
    pub is_alone: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub number: i16,
    pub type_oid: u32,
    pub backfilled: bool,
    pub described: pb::Column,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    /// The transactions that attached the partition, or one above it.
    pub by: Vec<u32>,
    /// The partition's changes were streamed before it was attached, too.
    pub published_alone: bool,
}

impl Column {
    pub fn name(&self) -> &str {
        &self.described.name
    }

    fn type_change(&self, now: &Column) -> String {
        format!(
            "column {} changed its type from {} to {}",
            self.name(),
            self.described.type_name,
            now.described.type_name
        )
    }
}

/// Only the rows can tell whether this has changed any.
pub fn doubtful(why: impl Into<String>) -> TableChange {
    TableChange::Repair(pb::Break::of_ddl(why, Missed::Unspecified))
}

impl Fingerprint {
    pub fn encode(&self) -> Bytes {
        let mut bytes = vec![FORMAT];
        serde_json::to_writer(&mut bytes, self).expect("a fingerprint is plain data");
        bytes.into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let json = bytes
            .strip_prefix(&[FORMAT])
            .ok_or(Malformed("fingerprint, or one of a newer release"))?;
        serde_json::from_slice(json).map_err(|_| Malformed("fingerprint"))
    }

    pub fn schema(&self) -> pb::Schema {
        pb::Schema {
            columns: self.columns.iter().map(|column| column.described.clone()).collect(),
            key: self.key.clone(),
            column_numbers: self.columns.iter().map(|column| column.number.into()).collect(),
        }
    }

    /// The published columns at `indexes`, for a SELECT.
    pub fn column_list(&self, indexes: impl IntoIterator<Item = usize>) -> String {
        let quoted =
            indexes.into_iter().map(|index| quote_ident(&self.columns[index].described.name));
        quoted.collect::<Vec<_>>().join(", ")
    }

    /// The table for a FROM clause: with its partitions, but without tables that inherit from it.
    pub fn relation(&self, name: &TableName) -> String {
        format!("{}{}", if self.partitioned { "" } else { "ONLY " }, name.quoted())
    }

    /// Where the table, or one of its partitions, has a published column.
    pub fn place(&self, relation: u32, column: usize) -> usize {
        self.reordered.get(&relation).map_or(column, |places| places[column])
    }

    pub fn column(&self, number: i16) -> Option<&Column> {
        self.columns.iter().find(|column| column.number == number)
    }

    /// `is_streamed` says that what has happened to its files and partitions needs no repair.
    pub fn classify(&self, now: &Fingerprint, is_streamed: bool) -> TableChange {
        if let Some(change) = self.replacement(now) {
            TableChange::Replaced(change)
        } else if let Some(change) = self.key_change(now) {
            TableChange::Breaking(change)
        } else if let Some(change) = self.unpublished_time(now) {
            TableChange::Repair(pb::Break::of_ddl(
                format!("{change}, so some changes may not have been published"),
                Missed::Any,
            ))
        } else if let Some(change) = self.value_change(now) {
            TableChange::Repair(pb::Break {
                is_certain: true,
                ..pb::Break::of_ddl(change, Missed::Unspecified)
            })
        } else if self.storage != now.storage && !is_streamed {
            doubtful(self.storage_change(now))
        } else if self.key_constraint != now.key_constraint {
            doubtful("its key's index was made again")
        } else if self.has_new_alterable_type(now) {
            doubtful("a new column's type may have changed since it was added")
        } else if self
            .name_versions
            .iter()
            .any(|(oid, old)| now.name_versions.get(oid).is_some_and(|new| new != old))
        {
            TableChange::Unknown("something that its values name may have been renamed".into())
        } else if self != now {
            TableChange::Harmless
        } else {
            TableChange::None
        }
    }

    /// The partitions that have come or gone since, whose changes may be from a time outside the
    /// table: the stream does not show when. One that was not published before it came has none such.
    pub fn moved_partitions(&self, now: &Fingerprint, was_elsewhere: bool) -> Vec<u32> {
        let gone = self.storage.keys().filter(|oid| !now.storage.contains_key(oid));
        let is_new = |(oid, new): &(&u32, &Attachment)| {
            self.attachments.get(oid).is_none_or(|old| old.by != new.by)
        };
        let come = || now.attachments.iter().filter(is_new);
        // A partition is also published through any of those above it.
        let was_published = was_elsewhere || come().any(|(_, new)| new.published_alone);
        gone.chain(come().map(|(oid, _)| oid).filter(|_| was_published)).copied().collect()
    }

    /// Events may be missing after these, which no comparison of rows could show.
    fn unpublished_time(&self, now: &Fingerprint) -> Option<&'static str> {
        let is_replaced = |(oid, new): (&u32, &Toast)| match self.toasts.get(oid) {
            Some(old) => new.is_alone && old.oid != 0 && old.oid != new.oid,
            None => {
                new.is_alone
                    && !self.storage.contains_key(oid)
                    && !now.attachments.contains_key(oid)
            }
        };
        if self.membership != now.membership {
            Some("the table was published again, or its filter or column list changed")
        } else if self.publication_changed_by != now.publication_changed_by {
            Some("the publication was altered")
        } else if now
            .unlistings
            .as_ref()
            .is_some_and(|it| it.has_more_than(self.unlistings.as_ref()))
        {
            Some("a partition or a parent may have been published in another way for a time")
        } else if now.toasts.iter().any(is_replaced) {
            Some("it was rewritten as by SET LOGGED")
        } else {
            None
        }
    }

    /// A composite, or a type that prints names, whose earlier state we never saw. An enum's labels
    /// are in both maps, and leave traces instead.
    fn has_new_alterable_type(&self, now: &Fingerprint) -> bool {
        let is_label =
            |oid| now.type_definitions.contains_key(oid) && now.name_versions.contains_key(oid);
        let was_known =
            |oid| self.type_definitions.contains_key(oid) || self.name_versions.contains_key(oid);
        now.type_definitions
            .keys()
            .chain(now.name_versions.keys())
            .any(|oid| !is_label(oid) && !was_known(oid))
    }

    /// After these, a column's number does not say which slot it has.
    fn replacement(&self, now: &Fingerprint) -> Option<String> {
        if self.oid != now.oid || now.last_attribute < self.last_attribute {
            return Some("another table has taken its name".into());
        }
        let is_revealed =
            |new: &&Column| new.number <= self.last_attribute && self.column(new.number).is_none();
        Some(format!("column {} is now published", now.columns.iter().find(is_revealed)?.name()))
    }

    fn key_change(&self, now: &Fingerprint) -> Option<String> {
        if !self.key_columns().map(|it| it.number).eq(now.key_columns().map(|it| it.number)) {
            return Some(format!(
                "its key changed from ({}) to ({})",
                self.key_names(),
                now.key_names()
            ));
        }
        let mut pairs = self.key_columns().zip(now.key_columns());
        pairs
            .find(|(old, new)| !old.described.is_read_as(&new.described))
            .map(|(old, new)| old.type_change(new))
    }

    /// What changes the text of values, or what they mean.
    fn value_change(&self, now: &Fingerprint) -> Option<String> {
        let retyped = |old: &Column| {
            now.column(old.number)
                .filter(|new| new.type_oid != old.type_oid)
                .map(|new| old.type_change(new))
        };
        let is_redefined = |&(oid, old): &(&u32, &String)| {
            now.type_definitions.get(oid).is_some_and(|new| new != old)
        };
        self.columns.iter().find_map(retyped).or_else(|| {
            let (oid, _) = self.type_definitions.iter().find(is_redefined)?;
            Some(match self.columns.iter().find(|column| column.type_oid == *oid) {
                Some(column) => format!(
                    "a label or a field of {}, the type of column {}, changed",
                    column.described.type_name,
                    column.name()
                ),
                None => "an enum label or a composite type within its columns changed".into(),
            })
        })
    }

    /// Names the column whose change may have caused a rewrite, if there is one.
    fn storage_change(&self, now: &Fingerprint) -> String {
        let mut kept = self.columns.iter().filter_map(|old| Some((old, now.column(old.number)?)));
        let resized = kept.find(|(old, new)| old.described.type_name != new.described.type_name);
        match (resized, now.columns.iter().find(|new| new.number > self.last_attribute)) {
            (Some((old, new)), _) => format!("{}, which rewrote the table", old.type_change(new)),
            (None, Some(new)) => format!("column {} was added and the table rewritten", new.name()),
            (None, None) => {
                "the table was rewritten or truncated, or its partitions changed".into()
            }
        }
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.key.iter().map(|index| &self.columns[*index as usize])
    }

    fn key_names(&self) -> String {
        Vec::from_iter(self.key_columns().map(Column::name)).join(", ")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn fingerprints_in(value: &Value) -> Vec<Vec<u8>> {
        match value {
            Value::Object(fields) => match fields.get("fingerprint") {
                Some(bytes) => vec![Vec::deserialize(bytes).unwrap()],
                None => fields.values().flat_map(fingerprints_in).collect(),
            },
            Value::Array(items) => items.iter().flat_map(fingerprints_in).collect(),
            _ => Vec::new(),
        }
    }

    #[test]
    fn stored_fingerprints_are_read_whole_and_newer_ones_refused() {
        let sample =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../compatibility/format-1/raft-snapshot.json");
        let stored =
            fingerprints_in(&serde_json::from_slice(&std::fs::read(sample).unwrap()).unwrap());
        assert_eq!(stored.len(), 2);
        for mut bytes in stored {
            assert_eq!(Fingerprint::decode(&bytes).unwrap().encode(), bytes);
            bytes[0] = FORMAT + 1;
            assert!(Fingerprint::decode(&bytes).is_err());
        }
    }
}
