//! Encoded keys, and half-open ranges of them.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A row's key, or a prefix of one, encoded so that byte order is key order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Key(pub Bytes);

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        self.compare(&other.0)
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Key {
    /// Every table starts at the empty key, whose address is no real one. With AVX-512, `memcmp` takes
    /// hundreds of cycles to compare nothing there.
    #[inline]
    pub fn compare(&self, other: &[u8]) -> Ordering {
        match self.0.is_empty() || other.is_empty() {
            true => self.0.len().cmp(&other.len()),
            false => self.0[..].cmp(other),
        }
    }

    /// The lowest key above every key that starts with this one, if there is such a key.
    fn after_prefix(&self) -> Option<Key> {
        let last = self.0.iter().rposition(|byte| *byte != u8::MAX)?;
        let mut bytes = self.0[..=last].to_vec();
        bytes[last] += 1;
        Some(bytes.into())
    }
}

impl From<Vec<u8>> for Key {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0x{}", hex::encode(&self.0))
    }
}

/// The keys in `[start, end)`. The default is every key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyRange {
    /// Inclusive.
    pub start: Key,
    /// Exclusive. `None` is above every key.
    pub end: Option<Key>,
}

impl KeyRange {
    /// Every key that starts with `prefix`.
    pub fn prefixed(prefix: Key) -> Self {
        Self { end: prefix.after_prefix(), start: prefix }
    }

    pub fn is_empty(&self) -> bool {
        self.end.as_ref().is_some_and(|end| *end <= self.start)
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.start.compare(key).is_le() && self.end.as_ref().is_none_or(|end| *key < *end.0)
    }

    /// Whether every key of `other` is in this range.
    pub fn covers(&self, other: &KeyRange) -> bool {
        let ends_within = |end: &Key| other.end.as_ref().is_some_and(|other| other <= end);
        other.is_empty() || (self.start <= other.start && self.end.as_ref().is_none_or(ends_within))
    }

    /// A copy that shares no buffer with anything else.
    pub fn detached(&self) -> Self {
        let copy = |key: &Key| Key(Bytes::copy_from_slice(&key.0));
        Self { start: copy(&self.start), end: self.end.as_ref().map(copy) }
    }

    /// The keys in both ranges, or `None` if there are none.
    pub fn intersect(&self, other: &KeyRange) -> Option<KeyRange> {
        let start = (&self.start).max(&other.start).clone();
        let end = self.end.iter().chain(&other.end).min().cloned();
        Some(KeyRange { start, end }).filter(|both| !both.is_empty())
    }

    /// The stretches of this range that none of `others` has. `others` must be sorted and disjoint.
    pub fn without<'a>(&self, others: impl IntoIterator<Item = &'a KeyRange>) -> Vec<KeyRange> {
        let mut gaps = Vec::new();
        let mut start = Some(self.start.clone());
        for other in others.into_iter().filter_map(|other| other.intersect(self)) {
            gaps.extend(start.map(|start| KeyRange { start, end: Some(other.start) }));
            start = other.end;
        }
        gaps.extend(start.map(|start| KeyRange { start, end: self.end.clone() }));
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    /// Those of `items` that reach into this range. Their ranges must be sorted and disjoint.
    pub fn among<'a, T>(&self, items: &'a [T], keys_of: impl Fn(&T) -> &KeyRange) -> &'a [T] {
        let is_below = |item: &T| keys_of(item).end.as_ref().is_some_and(|end| *end <= self.start);
        let starts_in_time =
            |item: &T| self.end.as_ref().is_none_or(|end| keys_of(item).start < *end);
        let rest = &items[items.partition_point(is_below)..];
        &rest[..rest.partition_point(starts_in_time)]
    }
}
