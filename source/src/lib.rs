//! The contract between a node and the database that it reads. This crate is internal to watchd.
//!
//! ```text
//! Source --connect--> Connection --attach--> ChangeStream: whole transactions of keyed changes
//!    |                                       Session: the catalog, barriers, acknowledgements
//!    '----snapshot--> Snapshot: rows at a position of that stream
//! ```
//!
//! A position ([`watchd_proto::Lsn`]) is a number that rises along the source's log. A node compares
//! positions, and leaves all arithmetic on them to the source.
//!
//! `watchd-postgres` implements the contract, and so does [`memory`], for tests.

mod catalog;
mod claim;
mod error;
pub mod memory;
mod snapshot;
mod source;
mod spill;
mod stream;

pub use async_trait::async_trait;

pub use self::catalog::{
    Catalog, DecodeFingerprint, Listing, Scope, TableChange, TableDescription, TrackedTable,
    downcast,
};
pub use self::claim::{Claim, Claimant};
pub use self::error::{Result, SourceError};
pub use self::snapshot::{Notice, Rows, Snapshot};
pub use self::source::{Backlog, Connection, Continuity, Promotion, Source};
pub use self::spill::{Spill, Spilled};
pub use self::stream::{
    Attached, Barrier, BarrierKind, ChangeStream, Disputes, LargeTransaction, Part, Positions,
    Reshape, Session, SourceStatus, StreamEvent, Transactions,
};
