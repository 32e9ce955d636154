//! Places in the source's history.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{History, pb};

/// A byte position in PostgreSQL's write-ahead log.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = crate::Malformed;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let half = |digits: &str| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Lsn(half(high)? << 32 | half(low)?)))
            .ok_or(crate::Malformed("LSN"))
    }
}

/// The source's state after some commit, inclusive.
///
/// Versions of different histories are not ordered: every comparison of them is false.
///
/// Store it and send it as its text, which is one shell-safe word. Its serde form is for watchd's
/// own use, and is not promised.
///
/// ```
/// # use watchd_proto::{BadVersion, Version};
/// # fn main() -> Result<(), BadVersion> {
/// let written: Version = "1-00000000016b3748".parse()?;
/// let held: Version = "1-00000000016b3800".parse()?;
/// assert!(held >= written);
/// assert_eq!(written.to_string(), "1-00000000016b3748");
///
/// let after_a_restore: Version = "2-00000000016b3800".parse()?;
/// assert_eq!(after_a_restore.partial_cmp(&written), None);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Version {
    #[doc(hidden)]
    pub history: History,
    #[doc(hidden)]
    pub lsn: Lsn,
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self.history == other.history).then(|| self.lsn.cmp(&other.lsn))
    }
}

/// Fixed width, so that within a history the text sorts as the versions do.
impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:016x}", self.history.0, self.lsn.0)
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The text is not that of a [`Version`]. Refuse the request that carried it.
///
/// ```
/// # use watchd_proto::Version;
/// assert!("0/16B3748".parse::<Version>().is_err()); // an LSN is no version
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a version: copy the `version` of an event or of a progress line")]
pub struct BadVersion(String);

/// Without what a file or a shell leaves around a word: blanks, line endings and a byte order mark.
pub(crate) fn trim_saved(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

impl FromStr for Version {
    type Err = BadVersion;

    fn from_str(text: &str) -> Result<Self, BadVersion> {
        let number = |digits: &str| u64::from_str_radix(digits, 16).ok();
        trim_saved(text)
            .split_once('-')
            .filter(|(_, lsn)| lsn.len() == 16)
            .and_then(|(history, lsn)| Some((number(history)?, number(lsn)?)))
            .map(|(history, lsn)| Version { history: History(history), lsn: Lsn(lsn) })
            .ok_or_else(|| BadVersion(text.to_owned()))
    }
}

#[doc(hidden)]
impl From<pb::Version> for Version {
    fn from(version: pb::Version) -> Self {
        Self { history: History(version.history), lsn: Lsn(version.lsn) }
    }
}

#[doc(hidden)]
impl From<Version> for pb::Version {
    fn from(version: Version) -> Self {
        Self { history: version.history.0, lsn: version.lsn.0 }
    }
}

/// A place in the order of events: a commit's end, then the ordinal within it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub lsn: Lsn,
    pub ordinal: u64,
}

impl Position {
    /// Above every event of the commit at `lsn`: where an alter is that no event shows.
    pub fn of_alter(lsn: Lsn) -> Self {
        Self { lsn, ordinal: 1 << 62 }
    }

    /// Above that: where a repair's first difference is.
    pub fn of_differences(lsn: Lsn) -> Self {
        Self { lsn, ordinal: 1 << 63 }
    }

    /// At or above every event through `lsn`, and below every later one.
    pub fn end_of(lsn: Lsn) -> Self {
        Self { lsn, ordinal: u64::MAX }
    }

    /// The highest position below this one.
    pub fn previous(self) -> Self {
        match self.ordinal.checked_sub(1) {
            Some(ordinal) => Self { ordinal, ..self },
            None => Self::end_of(Lsn(self.lsn.0.saturating_sub(1))),
        }
    }
}

impl Lsn {
    /// Above every real position: where a log leads out of its history.
    pub const END: Lsn = Lsn(u64::MAX - 1);
}

impl From<pb::Position> for Position {
    fn from(position: pb::Position) -> Self {
        Self { lsn: Lsn(position.lsn), ordinal: position.ordinal }
    }
}

impl From<Position> for pb::Position {
    fn from(position: Position) -> Self {
        Self { lsn: position.lsn.0, ordinal: position.ordinal }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(history: u64, lsn: u64) -> Version {
        Version { history: History(history), lsn: Lsn(lsn) }
    }

    #[test]
    fn versions_are_ordered_within_a_history_only() {
        assert!(version(1, 9) < version(1, 16));
        assert!(version(1, 9).to_string() < version(1, 16).to_string());
        assert_eq!(version(1, 9).partial_cmp(&version(2, 16)), None);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn altered_text_never_panics(at: proptest::sample::Index, other in "[-+/0fFé😀]{0,20}") {
            for text in [version(77, 1 << 40).to_string(), Lsn(1 << 40).to_string()] {
                let at = at.index(text.len());
                let altered = format!("{}{other}{}", &text[..at], &text[at + 1..]);
                _ = (altered.parse::<Version>(), altered.parse::<Lsn>());
            }
        }
    }

    #[test]
    fn text_round_trips_and_a_cut_version_is_refused() {
        let text = version(77, 1 << 40).to_string();
        assert_eq!(text.parse::<Version>().unwrap(), version(77, 1 << 40));
        assert!(text[..text.len() - 1].parse::<Version>().is_err());
        assert_eq!("1A/FF".parse::<Lsn>().unwrap().to_string(), "1A/FF");
    }
}
