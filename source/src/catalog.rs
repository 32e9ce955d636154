//! A source's tables, and what a change to one means for its copies.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;

use bytes::Bytes;
use watchd_proto::{Malformed, TableId, TableName, pb};

/// All that a source must remember of a table, to notice DDL that changes rows with no event.
pub trait TableDescription: Any + Debug + Send + Sync {
    fn schema(&self) -> pb::Schema;
    /// The description as the coordinators store it.
    fn fingerprint(&self) -> Bytes;
    /// What has happened between this description and a later one.
    fn classify(&self, later: &dyn TableDescription) -> TableChange;
}

/// The inverse of [`TableDescription::fingerprint`].
pub type DecodeFingerprint = fn(&[u8]) -> Result<Arc<dyn TableDescription>, Malformed>;

/// Gives a source its own type back.
pub fn downcast<T: TableDescription>(table: &dyn TableDescription) -> &T {
    (table as &dyn Any).downcast_ref().expect("a source is given only its own descriptions")
}

#[derive(Debug, PartialEq)]
pub enum TableChange {
    None,
    /// Copies still equal the source.
    Harmless,
    /// Only a comparison of rows can tell.
    Unknown(String),
    /// Copies cannot be continued.
    Breaking(String),
}

/// Each published table's description, or why it cannot be watched.
pub type Listing = BTreeMap<TableName, Result<Arc<dyn TableDescription>, String>>;

/// It accounts for all DDL that was in the log when it was asked for.
#[derive(Clone, Debug)]
pub struct Catalog {
    /// The same `Arc` for as long as nothing changes.
    pub tables: Arc<Listing>,
    /// Tables whose DDL may be in the log, though `tables` does not show it yet.
    pub changing: BTreeSet<TableName>,
}

/// A table whose changes the stream must pass on.
#[derive(Clone, Debug)]
pub struct TrackedTable {
    pub id: TableId,
    /// From the latest catalog.
    pub current: Arc<dyn TableDescription>,
    /// The last description under which the table's copies were known to be right.
    pub verified: Arc<dyn TableDescription>,
}
