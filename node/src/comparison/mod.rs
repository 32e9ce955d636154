//! Comparing a table's replicas with the source at one exact version, while writes go on.
//!
//! The replicas pin their rows first, and the source's snapshot is taken after that, so its version
//! is at or above every pin. Each replica then takes its pinned rows there through its log, in
//! `serve/checksum.rs`. Only checksums travel, until some differ.

mod compare;
pub mod digest;

pub use self::compare::{COMPARISONS_MAX, Comparer, Finding};
