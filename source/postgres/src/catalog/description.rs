//! A PostgreSQL table as a `TableDescription`.

use std::sync::Arc;

use bytes::Bytes;
use watchd_proto::{Lsn, Malformed, pb};
use watchd_source::{TableChange, TableDescription, downcast};

use super::fingerprint::{Column, Fingerprint, doubtful};
use super::storage::Storage;
use super::traces::Traces;

/// Only the fingerprint is stored.
#[derive(Debug)]
pub struct Description {
    pub fingerprint: Arc<Fingerprint>,
    encoded: Bytes,
    /// The key columns that an update changes to move a row to another partition.
    pub movable: Vec<u32>,
    pub traces: Traces,
    pub storage: Arc<Storage>,
    /// Inclusive: it accounts for no DDL above this. Zero if that is unknown.
    read_at: Lsn,
}

impl Description {
    pub fn new(fingerprint: Arc<Fingerprint>, read_at: Lsn) -> Self {
        let encoded = fingerprint.encode();
        Self {
            fingerprint,
            encoded,
            movable: Vec::new(),
            traces: Traces::default(),
            storage: Arc::default(),
            read_at,
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Arc<dyn TableDescription>, Malformed> {
        Ok(Arc::new(Self::new(Arc::new(Fingerprint::decode(bytes)?), Lsn(0))))
    }

    /// A table as a snapshot at `position` shows it. That has no traces, so it keeps those of `known`.
    pub fn of_snapshot(table: &Fingerprint, known: &Fingerprint, position: Lsn) -> Self {
        let table = Fingerprint { unlistings: known.unlistings.clone(), ..table.clone() };
        Self::new(Arc::new(table), position)
    }

    /// The traces of DDL that may have come after `earlier`.
    pub fn traces_since(&self, earlier: &Self) -> Traces {
        if self.read_at > earlier.read_at { self.traces } else { Traces::default() }
    }
}

pub fn fingerprint_of(table: &dyn TableDescription) -> &Arc<Fingerprint> {
    &downcast::<Description>(table).fingerprint
}

impl TableDescription for Description {
    fn schema(&self) -> pb::Schema {
        self.fingerprint.schema()
    }

    fn fingerprint(&self) -> Bytes {
        self.encoded.clone()
    }

    fn classify(&self, later: &dyn TableDescription) -> TableChange {
        let later: &Self = downcast(later);
        let traces = later.traces_since(self);
        let known = &self.fingerprint;
        let has_new_names =
            later.fingerprint.name_versions.keys().any(|it| !known.name_versions.contains_key(it));
        let is_streamed =
            later.storage.is_streamed(known, &later.fingerprint, later.traces.was_rewritten);
        let mut added =
            later.fingerprint.columns.iter().filter(|it| it.number > known.last_attribute);
        match known.classify(&later.fingerprint, is_streamed) {
            TableChange::Repair(broken) => {
                let moved = known.moved_partitions(&later.fingerprint, traces.was_elsewhere);
                TableChange::Repair(pb::Break { is_rerouted: !moved.is_empty(), ..broken })
            }
            change @ (TableChange::Breaking(_) | TableChange::Replaced(_)) => change,
            _ if added.any(|it| later.storage.fill(it.name(), known).is_err()) => doubtful(
                "a column was added with values for existing rows that the catalog does not give",
            ),
            _ if traces.other_filter => {
                doubtful("it may have been published through another filter for a time")
            }
            _ if traces.renamed_label && has_new_names => {
                doubtful("a new enum label may have been used, and then renamed")
            }
            // A seed may have copied that partition's rows. The reader of that time would then have
            // seen the partition too, so this matters only if it may have been an earlier reader.
            _ if traces.lost_partitions > 0 && self.read_at == Lsn(0) => {
                doubtful("a partition has come and gone")
            }
            TableChange::None if traces.lost_partitions > 0 => TableChange::Harmless,
            change => change,
        }
    }

    /// Every column number that is used after `earlier` takes a slot, even if no reader sees its column.
    fn slots(&self, earlier: &dyn TableDescription, slots: &[pb::Slot]) -> Vec<pb::Slot> {
        let earlier = fingerprint_of(earlier);
        let slot = |number: i16, fill: Option<Bytes>| {
            let column = self.fingerprint.column(number);
            let shown = |it: &Column| pb::Slot {
                column: Some(it.described.clone()),
                number: number.into(),
                fill,
            };
            column.map(shown).unwrap_or_default()
        };
        let kept = slots.iter().map(|old| slot(old.number as i16, old.fill.clone()));
        let added = (earlier.last_attribute + 1..=self.fingerprint.last_attribute).map(|number| {
            let fill =
                self.fingerprint.column(number).map(|it| self.storage.fill(it.name(), earlier));
            slot(number, fill.and_then(Result::ok).flatten())
        });
        kept.chain(added).collect()
    }
}
