//! Fences and cursors, by span of keys.

use watchd_proto::{Key, KeyCodec, KeyRange, pb, planted};

use super::SinkError;
use crate::{Cursor, Epoch, Selection, Version};

/// The keys that one [`Sink`](super::Sink) writes, and the epoch under which it may.
///
/// ```
/// # use watchd_sdk::sink::Claim;
/// // At a resync or a truncate, other instances' rows must stay.
/// fn clear(rows: &mut std::collections::BTreeMap<Vec<u8>, String>, claim: &Claim) {
///     rows.retain(|encoded_key, _| !claim.contains(encoded_key));
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Claim {
    pub(super) keys: KeyRange,
    pub(super) epoch: Epoch,
    /// The kind of the tables' first key column, by which ranges are cut.
    pub(super) kind: pb::Kind,
}

impl Claim {
    /// The fencing token.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Whether it has the row with this [`encoded_key`](crate::Record::encoded_key).
    pub fn contains(&self, encoded_key: &[u8]) -> bool {
        self.keys.contains(encoded_key)
    }

    /// The values of the first key column at which it starts, inclusive, and ends, exclusive.
    /// Both are `None` for all keys. They bound it in watchd's key order, which is no collation's.
    pub fn bounds(&self) -> Result<(Option<String>, Option<String>), SinkError> {
        let value = |key: &Key| match KeyCodec::of_kinds(&[self.kind]).describe(&key.0) {
            Ok(mut values) => Ok(values.pop()),
            Err(_) => Err(SinkError::Stop(
                "the target's cursors are for a key of another type: rebuild it".into(),
            )),
        };
        Ok((value(&self.keys.start)?, self.keys.end.as_ref().map(value).transpose()?.flatten()))
    }

    /// Whether the entry has any of its keys.
    pub fn overlaps(&self, entry: &LedgerEntry) -> bool {
        self.keys.intersect(&entry.keys()).is_some()
    }

    pub(super) fn selections(&self, tables: &[Selection]) -> Vec<Selection> {
        let select = |whole: Selection| match self.keys == KeyRange::default() {
            true => whole,
            false => whole.shard(self.keys.clone(), vec![self.kind]),
        };
        tables.iter().cloned().map(select).collect()
    }
}

/// One span of a [`Ledger`], which has an example. Store all four fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LedgerEntry {
    /// An encoded key, inclusive.
    pub start: Vec<u8>,
    /// Exclusive. `None` is above every key.
    pub end: Option<Vec<u8>>,
    /// The fence: no lower epoch may commit for these keys.
    pub epoch: Epoch,
    /// The target holds these keys as the source did there. `None` until the first commit.
    pub cursor: Option<Cursor>,
}

impl LedgerEntry {
    pub(super) fn keys(&self) -> KeyRange {
        KeyRange { start: self.start.clone().into(), end: self.end.clone().map(Key::from) }
    }

    /// This entry and the next as one, if their cursors are at one place.
    fn joined(&self, next: &Self) -> Option<Self> {
        let cursor = match (&self.cursor, &next.cursor) {
            (Some(ours), Some(its)) => Some(ours.joined(its)?),
            (None, None) => None,
            _ => return None,
        };
        Some(Self { start: self.start.clone(), end: next.end.clone(), epoch: self.epoch, cursor })
    }

    fn with_keys(&self, keys: KeyRange) -> Self {
        Self { start: keys.start.0.into(), end: keys.end.map(|end| end.0.into()), ..self.clone() }
    }
}

/// What a sink keeps in its target beside the data. Store its entries in any way that suits.
///
/// ```
/// # use watchd_sdk::sink::{Ledger, LedgerEntry};
/// # use watchd_sdk::Cursor;
/// // As read from the target, with a cursor stored as its text.
/// let (start, end, epoch, cursor) = (Vec::new(), None, 7, None::<String>);
/// let cursor = cursor.map(|text| text.parse::<Cursor>().unwrap());
/// let entry = LedgerEntry { start, end, epoch: watchd_sdk::Epoch(epoch), cursor };
///
/// let ledger = Ledger::new(vec![entry.clone()]).unwrap();
/// assert_eq!(ledger.entries(), [entry]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ledger(Vec<LedgerEntry>);

impl Default for Ledger {
    fn default() -> Self {
        Self(vec![LedgerEntry::default()])
    }
}

impl Ledger {
    /// From stored entries, in any order. With none, it is a new target's.
    pub fn new(mut entries: Vec<LedgerEntry>) -> Result<Self, SinkError> {
        entries.sort_by(|left, right| left.start.cmp(&right.start));
        let Some((first, last)) = entries.first().zip(entries.last()) else {
            return Ok(Self::default());
        };
        let adjoin = |[left, right]: &[LedgerEntry; 2]| left.end.as_ref() == Some(&right.start);
        if first.start.is_empty() && last.end.is_none() && entries.array_windows().all(adjoin) {
            return Ok(Self(entries));
        }
        let problem = "the target's cursors do not cover every key once: delete them all";
        Err(SinkError::Stop(problem.into()))
    }

    /// In key order. Each key is in one.
    pub fn entries(&self) -> &[LedgerEntry] {
        &self.0
    }

    /// Those that have any of the claim's keys.
    pub fn entries_of(&self, claim: &Claim) -> impl Iterator<Item = &LedgerEntry> {
        self.0.iter().filter(|entry| claim.overlaps(entry))
    }

    /// Raises the fence over the claim's keys, and keeps their cursors.
    /// [`SinkError::Fenced`] if it is higher already over any of them.
    pub fn claim(&mut self, claim: &Claim) -> Result<(), SinkError> {
        self.raise_fence(claim, |entry| entry.cursor.clone())
    }

    /// The same, and sets their cursor.
    ///
    /// ```
    /// # use watchd_sdk::sink::{Claim, Ledger, LedgerEntry, SinkError};
    /// # use watchd_sdk::Cursor;
    /// // Inside the target's transaction. If the ledger refuses, roll that back.
    /// fn stamped(stored: Vec<LedgerEntry>, claim: &Claim, cursor: &Cursor) -> Result<Ledger, SinkError> {
    ///     let mut ledger = Ledger::new(stored)?;
    ///     ledger.advance(claim, cursor)?;
    ///     Ok(ledger)
    /// }
    /// ```
    pub fn advance(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        self.raise_fence(claim, |_| Some(cursor.clone()))
    }

    /// Keeps the fences and drops the cursors, so that every key starts from a snapshot.
    pub fn forget(&mut self) {
        self.0.iter_mut().for_each(|entry| entry.cursor = None);
    }

    /// `None` unless every key has a cursor.
    pub(super) fn oldest_version(&self) -> Option<Version> {
        let versions = self.0.iter().map(|entry| entry.cursor.as_ref().map(Cursor::version));
        versions.min_by_key(|version| version.map(|at| (at.history.0, at.lsn))).flatten()
    }

    pub(super) fn highest_epoch(&self) -> Epoch {
        self.0.iter().map(|entry| entry.epoch).max().unwrap_or_default()
    }

    fn raise_fence(
        &mut self,
        claim: &Claim,
        cursor: impl Fn(&LedgerEntry) -> Option<Cursor>,
    ) -> Result<(), SinkError> {
        if self.entries_of(claim).any(|entry| entry.epoch > claim.epoch) && !planted!(UnfencedSink)
        {
            return Err(SinkError::Fenced);
        }
        let mut inside = Vec::<LedgerEntry>::new();
        let mut outside = Vec::new();
        for entry in &self.0 {
            let keys = entry.keys();
            outside
                .extend(keys.without([&claim.keys]).into_iter().map(|rest| entry.with_keys(rest)));
            let Some(claimed) = keys.intersect(&claim.keys) else { continue };
            let claimed = LedgerEntry {
                epoch: claim.epoch,
                cursor: cursor(entry),
                ..entry.with_keys(claimed)
            };
            match inside.last_mut().and_then(|last| Some((last.joined(&claimed)?, last))) {
                Some((joined, last)) => *last = joined,
                None => inside.push(claimed),
            }
        }
        *self = Self::new([inside, outside].concat())?;
        assert!(
            self.entries_of(claim).all(|entry| entry.epoch == claim.epoch),
            "every claimed key is fenced"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use watchd_proto::{History, Lsn};

    use super::*;

    const KEYS: u8 = 6;

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

            #[test]
            fn it_agrees_with_a_fence_and_a_cursor_for_each_key(
                steps in vec((0..KEYS, 1..=KEYS, 1..8u64, proptest::option::of(0..3u64)), 0..24),
            ) {
                let mut ledger = Ledger::default();
    let mut twin = vec![(Epoch(0), None); KEYS.into()];
                for (start, length, epoch, lsn) in steps {
                    let end = KEYS.min(start + length);
    let epoch = Epoch(epoch);
                    let keys = KeyRange { start: vec![start].into(), end: Some(vec![end].into()) };
                    let claim = Claim { keys, epoch, kind: pb::Kind::Bool };
                    let version = |lsn| Version { history: History(1), lsn: Lsn(lsn) };
                    let cursor = lsn.map(|lsn| Cursor::new(1, version(lsn), [].into()));
                    let taken = match &cursor {
                        Some(cursor) => ledger.advance(&claim, cursor),
                        None => ledger.claim(&claim),
                    };
                    let claimed = &mut twin[start.into()..end.into()];
                    prop_assert_eq!(taken.is_ok(), claimed.iter().all(|(fence, _)| *fence <= epoch));
                    for key in claimed.iter_mut().filter(|_| taken.is_ok()) {
                        *key = (epoch, cursor.clone().or(key.1.take()));
                    }
                    for (key, expected) in (0..).zip(&twin) {
                        let entry = ledger.0.iter().find(|entry| entry.keys().contains(&[key])).unwrap();
                        prop_assert_eq!(&(entry.epoch, entry.cursor.clone()), expected);
                    }
                }
            }
        }

    #[test]
    fn entries_with_a_hole_are_refused() {
        let below = LedgerEntry { end: Some(vec![1]), ..LedgerEntry::default() };
        let above = LedgerEntry { start: vec![2], ..LedgerEntry::default() };
        assert!(Ledger::new(vec![below, above]).is_err());
    }
}
