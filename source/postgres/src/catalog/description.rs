//! A PostgreSQL table as a `TableDescription`.

use std::sync::Arc;

use bytes::Bytes;
use watchd_proto::{Lsn, Malformed, pb};
use watchd_source::{TableChange, TableDescription, downcast};

use super::fingerprint::Fingerprint;
use super::traces::Traces;

/// Only the fingerprint is stored.
#[derive(Debug)]
pub struct Description {
    pub fingerprint: Arc<Fingerprint>,
    encoded: Bytes,
    /// The key columns that an update changes to move a row to another partition.
    pub movable: Vec<u32>,
    pub traces: Traces,
    /// Inclusive: it accounts for no DDL above this. Zero if that is unknown.
    read_at: Lsn,
}

impl Description {
    pub fn new(fingerprint: Arc<Fingerprint>, read_at: Lsn) -> Self {
        let encoded = fingerprint.encode();
        Self { fingerprint, encoded, movable: Vec::new(), traces: Traces::default(), read_at }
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
        let known = &self.fingerprint.name_versions;
        let has_new_names =
            later.fingerprint.name_versions.keys().any(|it| !known.contains_key(it));
        match self.fingerprint.classify(&later.fingerprint) {
            change @ (TableChange::Breaking(_) | TableChange::Unknown(_)) => change,
            _ if traces.other_filter => TableChange::Unknown(
                "it may have been published through another filter for a time".into(),
            ),
            _ if traces.renamed_label && has_new_names => {
                TableChange::Unknown("a new enum label may have been used, and then renamed".into())
            }
            // A seed may have copied that partition's rows. The reader of that time would then have
            // seen the partition too, so this matters only if it may have been an earlier reader.
            _ if traces.lost_partitions > 0 && self.read_at == Lsn(0) => {
                TableChange::Unknown("a partition has come and gone".into())
            }
            _ if traces.lost_partitions > 0 => TableChange::Harmless,
            change => change,
        }
    }
}
