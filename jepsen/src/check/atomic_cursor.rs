//! Atomic cursor: a transactional sink's state and its cursor commit together.
//!
//! So whoever reads both in one transaction finds the source's rows at that cursor, as in a view.

use super::{CheckResult, consistent};
use crate::history::History;

pub fn check(history: &History) -> CheckResult {
    history.sinks.iter().map(|log| consistent::check_reads(history, log)).sum()
}
