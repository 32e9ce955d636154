//! Small histories, each with exactly the guarantees that it breaks.

mod access;
mod caches;
mod damage;
mod sinks;
mod tenants;
mod watches;

use super::GUARANTEES;
use crate::history::History;

const NONE: [&str; 0] = [];

/// By way of a file, as `check` reads it.
fn broken(history: History) -> Vec<&'static str> {
    let file = tempfile::NamedTempFile::new().unwrap();
    history.save(file.path()).unwrap();
    let saved = History::load(file.path()).unwrap();
    GUARANTEES.iter().filter(|(_, check)| check(&saved).is_err()).map(|(name, _)| *name).collect()
}

/// How many observations the checker of a guarantee that holds has counted.
fn judged(guarantee: &str, history: &History) -> usize {
    let (_, check) = GUARANTEES.iter().find(|(name, _)| *name == guarantee).unwrap();
    check(history).unwrap()
}
