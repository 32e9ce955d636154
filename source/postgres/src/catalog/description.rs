//! A PostgreSQL table as a `TableDescription`.

use std::sync::Arc;

use bytes::Bytes;
use watchd_proto::{Malformed, pb};
use watchd_source::{TableChange, TableDescription, downcast};

use super::fingerprint::Fingerprint;

#[derive(Debug)]
pub struct Description {
    pub fingerprint: Arc<Fingerprint>,
    /// The key columns that an update changes to move a row to another partition. Only the stream
    /// needs them, so they are not stored.
    pub movable: Vec<u32>,
}

impl Description {
    pub fn of(fingerprint: Arc<Fingerprint>) -> Arc<dyn TableDescription> {
        Arc::new(Self { fingerprint, movable: Vec::new() })
    }

    pub fn decode(bytes: &[u8]) -> Result<Arc<dyn TableDescription>, Malformed> {
        Ok(Self::of(Arc::new(Fingerprint::decode(bytes)?)))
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
        self.fingerprint.encode()
    }

    fn classify(&self, later: &dyn TableDescription) -> TableChange {
        self.fingerprint.classify(fingerprint_of(later))
    }
}
