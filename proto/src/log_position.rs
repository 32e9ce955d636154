//! A place in the source's log, as the source's own clients can name it.

use std::fmt;
use std::str::FromStr;

use crate::Lsn;
use crate::version::trim_saved;

const MICROS_DIGITS: usize = 6;

/// Where PostgreSQL's log ended after your commit. Parse the answer to [`Self::SQL`].
///
/// It names the start of the server too, since a restore or a failover can use an LSN again.
///
/// ```
/// # use watchd_proto::{BadLogPosition, LogPosition};
/// # fn main() -> Result<(), BadLogPosition> {
/// let written: LogPosition = "0/16B3748@1769851800.250000".parse()?;
/// assert_eq!(written.to_string(), "0/16B3748@1769851800.250000");
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogPosition {
    #[doc(hidden)]
    pub lsn: Lsn,
    /// As in a sighting. Never zero.
    #[doc(hidden)]
    pub run: u64,
}

impl LogPosition {
    /// Run it after your `COMMIT` has returned, on the same connection.
    pub const SQL: &str = "SELECT pg_current_wal_insert_lsn() || '@' || extract(epoch FROM pg_postmaster_start_time())";
}

/// The text is not that of a [`LogPosition`].
///
/// ```
/// # use watchd_proto::LogPosition;
/// assert!("0/16B3748".parse::<LogPosition>().is_err()); // an LSN alone could be any server's
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("that is not a log position: after your COMMIT, take the answer to {}", LogPosition::SQL)]
#[non_exhaustive]
pub struct BadLogPosition;

impl FromStr for LogPosition {
    type Err = BadLogPosition;

    fn from_str(text: &str) -> Result<Self, BadLogPosition> {
        let parse = || {
            let (lsn, started) = trim_saved(text).split_once('@')?;
            let (seconds, micros) = started.split_once('.').unwrap_or((started, ""));
            let digits = format!("{seconds}{micros:0<MICROS_DIGITS$}");
            let run =
                digits.parse().ok().filter(|run| *run != 0 && micros.len() <= MICROS_DIGITS)?;
            Some(Self { lsn: lsn.parse().ok()?, run })
        };
        parse().ok_or(BadLogPosition)
    }
}

impl fmt::Display for LogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}.{:06}", self.lsn, self.run / 1_000_000, self.run % 1_000_000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_needs_both_parts_and_may_have_lost_its_last_zeros() {
        let expected = LogPosition { lsn: Lsn(1 << 32 | 0xab), run: 17_250_000 };
        for text in ["1/AB@17.250000", " 1/ab@17.25\r\n"] {
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        for text in ["1/AB", "1/AB@", "@17.25", "1/AB@0.0", "1/AB@17.2500001", "1/AB@-17", "1/AB@x"]
        {
            assert_eq!(text.parse::<LogPosition>(), Err(BadLogPosition), "{text}");
        }
    }
}
