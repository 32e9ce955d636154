//! The versions of a table that nobody vouches for.
//!
//! The reader learns of DDL from two looks at the catalog, and cannot tell where between them it
//! was, or what was done and undone. So no progress and no snapshot of that table falls between
//! the two. Its events still have their own versions.

use crate::Lsn;
use crate::pb::{Interval, Unobserved};

/// For one table. Past this, the oldest two become one.
const INTERVALS_MAX: usize = 8;

impl Unobserved {
    /// Adds the versions above `after` and below `before`.
    pub fn add(&mut self, after: Lsn, before: Lsn) {
        if after.0.saturating_add(1) >= before.0 {
            return;
        }
        let mut new = Interval { after: after.0, before: before.0 };
        self.intervals.retain(|old| {
            let overlaps = old.after < new.before && new.after < old.before;
            if overlaps {
                new.after = new.after.min(old.after);
                new.before = new.before.max(old.before);
            }
            !overlaps
        });
        let place = self.intervals.partition_point(|old| old.after < new.after);
        self.intervals.insert(place, new);
    }

    pub fn add_all(&mut self, other: &Self) {
        other.intervals.iter().for_each(|it| self.add(Lsn(it.after), Lsn(it.before)));
    }

    /// Keeps the list short, at the cost of progress for a watch that is many intervals behind.
    pub fn shorten(&mut self) {
        while self.intervals.len() > INTERVALS_MAX {
            self.intervals[0].before = self.intervals.remove(1).before;
        }
    }

    /// The newest version at or below `lsn` that was observed.
    pub fn floor(&self, lsn: Lsn) -> Lsn {
        self.around(lsn).map_or(lsn, |interval| Lsn(interval.after))
    }

    /// The oldest at or above it.
    pub fn ceiling(&self, lsn: Lsn) -> Lsn {
        self.around(lsn).map_or(lsn, |interval| Lsn(interval.before))
    }

    fn around(&self, lsn: Lsn) -> Option<&Interval> {
        self.intervals.iter().find(|interval| interval.after < lsn.0 && lsn.0 < interval.before)
    }

    pub fn contains(&self, lsn: Lsn) -> bool {
        self.around(lsn).is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_has_exactly_what_was_added_and_shortening_only_adds(
            added in prop::collection::vec((0..90u64, 0..8u64), 0..30),
        ) {
            let mut exact = Unobserved::default();
            added.iter().for_each(|(after, length)| exact.add(Lsn(*after), Lsn(after + length)));
            let mut short = exact.clone();
            short.shorten();
            prop_assert!(short.intervals.len() <= INTERVALS_MAX);
            for lsn in 0..100 {
                let was_added = added.iter().any(|(after, length)| *after < lsn && lsn < after + length);
                prop_assert_eq!(exact.contains(Lsn(lsn)), was_added);
                prop_assert!(short.contains(Lsn(lsn)) || !was_added);
                prop_assert!(!short.contains(short.floor(Lsn(lsn))));
            }
        }
    }
}
