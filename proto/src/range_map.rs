//! A value for every key, stored by range.

use serde::{Deserialize, Serialize};

use crate::{Key, KeyRange, Malformed};

/// Ranges that are sorted, disjoint and total, so that a lookup cannot fail.
///
/// Only starts are stored: the first is the empty key, and each range ends where the next starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<(Key, T)>")]
pub struct RangeMap<T>(Vec<(Key, T)>);

impl<T> TryFrom<Vec<(Key, T)>> for RangeMap<T> {
    type Error = Malformed;

    fn try_from(starts: Vec<(Key, T)>) -> Result<Self, Malformed> {
        let total = starts.first().is_some_and(|(start, _)| start.0.is_empty());
        let sorted = starts.is_sorted_by(|left, right| left.0 < right.0);
        if total && sorted { Ok(Self(starts)) } else { Err(Malformed("range map")) }
    }
}

impl<T> RangeMap<T> {
    /// Cuts the key space at `cuts`, which may come in any order and repeat.
    pub fn cut(cuts: impl IntoIterator<Item = Key>, mut value: impl FnMut() -> T) -> Self {
        let mut starts: Vec<Key> = cuts.into_iter().chain([Key::default()]).collect();
        starts.sort();
        starts.dedup();
        Self(starts.into_iter().map(|start| (start, value())).collect())
    }

    fn index_of(&self, key: &[u8]) -> usize {
        self.0.partition_point(|(start, _)| start.compare(key).is_le()) - 1
    }

    fn entry(&self, index: usize) -> (KeyRange, &T) {
        let (start, value) = &self.0[index];
        let end = self.0.get(index + 1).map(|(next, _)| next.clone());
        (KeyRange { start: start.clone(), end }, value)
    }

    pub fn get(&self, key: &[u8]) -> &T {
        &self.0[self.index_of(key)].1
    }

    pub fn get_mut(&mut self, key: &[u8]) -> &mut T {
        let index = self.index_of(key);
        &mut self.0[index].1
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (KeyRange, &T)> {
        (0..self.0.len()).map(|index| self.entry(index))
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = &T> {
        self.0.iter().map(|(_, value)| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|(_, value)| value)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (KeyRange, &mut T)> {
        let bounds: Vec<KeyRange> = self.iter().map(|(keys, _)| keys).collect();
        bounds.into_iter().zip(self.values_mut())
    }

    /// The range that holds `key`, with its bounds.
    pub fn locate(&self, key: &[u8]) -> (KeyRange, &T) {
        self.entry(self.index_of(key))
    }

    /// Puts `parts` in place of the ranges that start in `keys`, which they must tile.
    pub fn replace(&mut self, keys: &KeyRange, parts: impl IntoIterator<Item = (Key, T)>) {
        self.0.retain(|(start, _)| !keys.contains(&start.0));
        self.0.extend(parts);
        self.0.sort_by(|left, right| left.0.cmp(&right.0));
    }

    /// The parts into which the map cuts `range`, in order.
    pub fn overlapping<'a>(
        &'a self,
        range: &'a KeyRange,
    ) -> impl Iterator<Item = (KeyRange, &'a T)> {
        (self.index_of(&range.start.0)..self.0.len()).map_while(|index| {
            let (whole, value) = self.entry(index);
            Some((whole.intersect(range)?, value))
        })
    }

    /// The ranges that end and start at `boundary`, if it is one.
    pub fn around(&self, boundary: &Key) -> Option<(&T, &T)> {
        let right = self.index_of(&boundary.0);
        (right > 0 && self.0[right].0 == *boundary)
            .then(|| (&self.0[right - 1].1, &self.0[right].1))
    }

    /// Replaces the ranges around `boundary` by one, if it is a boundary.
    pub fn merge(&mut self, boundary: &Key, whole: T) {
        if self.around(boundary).is_some() {
            let right = self.index_of(&boundary.0);
            self.0.remove(right);
            self.0[right - 1].1 = whole;
        }
    }

    /// Replaces the range around `at` by its halves, unless a range starts there already.
    pub fn split(&mut self, at: Key, mut half: impl FnMut(&T) -> T) {
        let index = self.index_of(&at.0);
        if self.0[index].0 != at {
            let left = half(&self.0[index].1);
            let right = half(&self.0[index].1);
            self.0[index].1 = left;
            self.0.insert(index + 1, (at, right));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn key() -> impl Strategy<Value = Key> {
        vec(prop_oneof![Just(0u8), Just(1), Just(254), Just(255)], 0..4).prop_map(Key::from)
    }

    fn numbered(cuts: Vec<Key>) -> RangeMap<u32> {
        let mut numbers = 0..;
        RangeMap::cut(cuts, || numbers.next().unwrap())
    }

    #[test]
    fn gaps_and_overlaps_are_refused_also_when_decoded() {
        let at = |byte: u8| (Key::from(vec![byte]), ());
        let origin = (Key::default(), ());
        for starts in
            [vec![], vec![at(1)], vec![origin.clone(), at(2), at(1)], vec![origin, at(1), at(1)]]
        {
            let json = serde_json::to_string(&starts).unwrap();
            assert!(serde_json::from_str::<RangeMap<()>>(&json).is_err(), "{json}");
            assert!(RangeMap::try_from(starts).is_err());
        }
    }

    proptest! {
            #![proptest_config(crate::seeded())]

            #[test]
            fn every_key_is_in_exactly_the_range_that_lookup_finds(cuts in vec(key(), 0..8), key in key()) {
                let map = numbered(cuts);
                let scanned: Vec<_> = map.iter().filter(|(range, _)| range.contains(&key.0)).map(|(_, n)| n).collect();
                prop_assert_eq!(scanned, [map.get(&key.0)]);
                let json = serde_json::to_string(&map).unwrap();
                prop_assert_eq!(serde_json::from_str::<RangeMap<u32>>(&json).unwrap(), map);
            }

            #[test]
            fn overlapping_parts_tile_the_range(
                cuts in vec(key(), 0..8), start in key(), end in proptest::option::of(key()), key in key(),
            ) {
                let map = numbered(cuts);
    let range = KeyRange { start, end };
                let holders: Vec<_> = map.overlapping(&range).filter(|(part, _)| part.contains(&key.0)).map(|(_, n)| n).collect();
                let expected: Vec<_> = range.contains(&key.0).then(|| map.get(&key.0)).into_iter().collect();
                prop_assert_eq!(holders, expected);
            }

            #[test]
            fn a_split_keeps_every_keys_value(cuts in vec(key(), 0..8), at in key(), key in key()) {
                let before = numbered(cuts);
                let mut after = before.clone();
                after.split(at.clone(), |value| *value);
                prop_assert_eq!(after.get(&key.0), before.get(&key.0));
                prop_assert!(after.iter().any(|(range, _)| range.start == at));
                prop_assert!(RangeMap::try_from(after.0).is_ok());
            }

            #[test]
            fn a_merge_undoes_a_split(cuts in vec(key(), 0..8), at in key()) {
                let before = numbered(cuts);
                prop_assume!(before.iter().all(|(range, _)| range.start != at));
                let mut after = before.clone();
                after.split(at.clone(), |value| *value);
                after.merge(&at, *before.get(&at.0));
                prop_assert_eq!(after, before);
            }

            #[test]
            fn what_is_left_without_some_ranges_is_the_other_keys(
                cuts in vec(key(), 0..8), start in key(), end in proptest::option::of(key()), key in key(),
            ) {
                let map = numbered(cuts);
    let range = KeyRange { start, end };
                let odd: Vec<_> = map.iter().filter(|(_, n)| *n % 2 == 1).map(|(keys, _)| keys).collect();
                let reached = odd.iter().filter(|other| other.intersect(&range).is_some());
                prop_assert!(range.is_empty() || reached.eq(range.among(&odd, |other| other)));
                let holders = range.without(&odd).into_iter().filter(|gap| gap.contains(&key.0)).count();
                prop_assert_eq!(holders, usize::from(range.contains(&key.0) && map.get(&key.0).is_multiple_of(2)));
            }

            #[test]
            fn a_prefix_range_holds_exactly_the_keys_with_that_prefix(prefix in key(), key in key()) {
                let expected = key.0.starts_with(&prefix.0);
                prop_assert_eq!(KeyRange::prefixed(prefix).contains(&key.0), expected);
            }
        }
}
