//! Which processes are in each group.

use super::cache::{ASIDE, Kind};
use super::program;
use crate::run::network::Party;
use crate::run::settings::MEMBERS;

pub const CACHES: [(&str, Kind); 6] = [
    ("rows-0", Kind::Rows),
    ("rows-1", Kind::Rows),
    ("rows-2", Kind::Rows),
    ("aside-nodes", Kind::AsideByNodes),
    ("aside-sql-0", Kind::AsideBySql),
    ("aside-sql-1", Kind::AsideBySql),
];

/// One that holds rows, and one that is look-aside.
pub fn members(index: usize) -> [Party; 2] {
    [0, 1].map(|group| Party::Client(CACHES[group * MEMBERS + index % MEMBERS].0))
}

/// The processes in `group`, in a run that has so many of the user's programs. Those come first,
/// and take the places of all but one of the harness's own members that hold rows.
pub fn members_of(group: &str, programs: usize) -> Vec<&'static str> {
    let own = CACHES.iter().filter(|(_, kind)| (kind.group() == ASIDE) == (group == ASIDE));
    let programs = if group == ASIDE { 0 } else { programs };
    let all = program::NAMES[..programs].iter().copied().chain(own.map(|(name, _)| *name));
    all.take(MEMBERS.max(programs + 1)).collect()
}
