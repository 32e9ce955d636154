//! One checker for each guarantee. Each is a pure function of a [`History`].

mod archived;
mod atomic_cursor;
mod authorized;
mod complete;
mod consistent;
mod delivered;
mod durable;
mod exclusive;
mod fenced;
mod fresh;
mod honest;
mod live;
mod monotonic;
mod ordered;
pub(crate) mod segment;
#[cfg(test)]
mod tests;

use crate::history::caches::GroupLog;
use crate::history::{History, Operation};

/// The first that a checker finds, with the few operations that show it.
#[derive(Debug)]
pub struct Violation {
    pub summary: String,
    pub operations: Vec<Operation>,
}

/// How many observations could have broken the guarantee, and did not. With none, the run says
/// nothing of it.
pub type CheckResult = Result<usize, Violation>;
type Checker = fn(&History) -> CheckResult;

/// One bug can break several. The narrower come first, since the first names the verdict.
pub const GUARANTEES: [(&str, Checker); 14] = [
    ("Authorized", authorized::check),
    ("Durable", durable::check),
    ("Honest", honest::check),
    ("Ordered", ordered::check),
    ("Complete", complete::check),
    ("Fenced", fenced::check),
    ("Exclusive", exclusive::check),
    ("Monotonic", monotonic::check),
    ("Fresh", fresh::check),
    ("Consistent", consistent::check),
    ("Atomic cursor", atomic_cursor::check),
    ("Archived", archived::check),
    ("Delivered", delivered::check),
    ("Live", live::check),
];

fn violated<T>(
    summary: impl Into<String>,
    operations: impl IntoIterator<Item = Operation>,
) -> Result<T, Violation> {
    Err(Violation { summary: summary.into(), operations: operations.into_iter().collect() })
}

/// Runs `check` on each key of each group, and says in which it failed.
fn each_key(history: &History, check: impl Fn(&GroupLog, i64) -> CheckResult) -> CheckResult {
    let keys =
        history.groups.iter().flat_map(|group| group.keys.iter().map(move |key| (group, *key)));
    keys.map(|(group, key)| {
        check(group, key).map_err(|violation| Violation {
            summary: format!("key {key} of group {}: {}", group.name, violation.summary),
            ..violation
        })
    })
    .sum()
}
