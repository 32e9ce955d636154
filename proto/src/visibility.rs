//! Which transactions a query saw.

use std::str::FromStr;

use crate::Malformed;

/// The text of `pg_current_snapshot()`. Ids are cut to the 32 bits that the stream carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SqlSnapshot {
    /// Every id below it had ended.
    xmin: u32,
    /// No id from here on had ended.
    xmax: u32,
    running: Vec<u32>,
}

/// Ids wrap around, and PostgreSQL keeps those in use within half the circle.
fn precedes(left: u32, right: u32) -> bool {
    (left.wrapping_sub(right) as i32) < 0
}

impl SqlSnapshot {
    /// Whether the transaction had ended. Unlike [`Self::sees`], it is right for a subtransaction.
    pub fn is_past(&self, xid: u32) -> bool {
        precedes(xid, self.xmin)
    }

    /// Whether it sees the transaction's commit. `None` if it does not say.
    pub fn sees(&self, xid: u32) -> Option<bool> {
        if self.is_past(xid) {
            Some(true)
        } else if !precedes(xid, self.xmax) || self.running.contains(&xid) {
            Some(false)
        } else {
            // A standby lists nothing as running, not even `xmin`.
            self.running.contains(&self.xmin).then_some(true)
        }
    }
}

impl FromStr for SqlSnapshot {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let xid = |digits: &str| digits.parse::<u64>().ok().map(|full| full as u32);
        let parse = || {
            let (xmin, rest) = text.split_once(':')?;
            let (xmax, running) = rest.split_once(':')?;
            let running = running.split_terminator(',').map(xid).collect::<Option<_>>()?;
            Some(Self { xmin: xid(xmin)?, xmax: xid(xmax)?, running })
        };
        parse().ok_or(Malformed("snapshot"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sights(text: &str, xids: [u32; 4]) -> [Option<bool>; 4] {
        xids.map(|xid| text.parse::<SqlSnapshot>().unwrap().sees(xid))
    }

    #[test]
    fn it_sees_what_had_ended_also_across_a_wraparound() {
        let expected = [Some(true), Some(false), Some(true), Some(false)];
        assert_eq!(sights("10:20:10,14", [9, 14, 15, 20]), expected);
        assert_eq!(
            sights("4294967290:4294967305:4294967290,4294967300", [u32::MAX - 9, 4, 5, 9]),
            expected
        );
    }

    #[test]
    fn a_standbys_snapshot_says_nothing_between_its_bounds() {
        assert_eq!(sights("10:20:", [9, 10, 15, 20]), [Some(true), None, None, Some(false)]);
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "1:2", "a:2:", "1:2:x", "0/16B3748"] {
            assert!(text.parse::<SqlSnapshot>().is_err(), "{text}");
        }
    }
}
