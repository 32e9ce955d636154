//! What a snapshot must write, given the rows that its topic has.
//!
//! Compaction knows a key by its bytes, and most consumers by its payload. The two differ when a key
//! gets another schema, as from `int` to `bigint`. The old bytes then need a tombstone, which must
//! come before the row's new record and in the same partition, or those consumers would lose the row.

use bytes::Bytes;
use watchd_sdk::sink::SinkError;

use super::state::TopicState;
use crate::keyed::Spill;
use crate::targets::kafka::debezium::{hash_of, split_key, wrap_key};

pub struct Comparison {
    /// The topic's rows that the snapshot has not had yet.
    pub live: Option<Spill>,
    /// They are in the table's present types, so one that is equal need not be written again.
    pub is_same_shape: bool,
    /// What precedes the payload in the topic's keys that have another schema than the table's.
    old_opening: Option<String>,
}

/// What to write for one row of the snapshot.
pub struct Needed {
    /// A key to delete first.
    pub tombstone: Option<Bytes>,
    pub row: bool,
}

impl Comparison {
    /// Also gives the keys to delete before any row is written: those that another writer has put
    /// where their row's records do not go.
    pub fn new(
        live: Option<Spill>,
        is_same_shape: bool,
        opening: &str,
        topic: &mut TopicState,
    ) -> Result<(Self, Option<Spill>), SinkError> {
        let mut old_opening = None;
        let mut has_current = false;
        let mut note_opening = |_, key: &[u8]| {
            match split_key(key) {
                Some((found, _)) if found == opening => has_current = true,
                Some((found, _)) => _ = old_opening.get_or_insert_with(|| found.to_owned()),
                None => {}
            }
            Ok(())
        };
        live.iter().try_for_each(|live| live.each_key(&mut note_opening))?;
        let inherited = old_opening.clone().filter(|_| !has_current);
        topic.key_opening.get_or_insert(inherited.unwrap_or_else(|| opening.to_owned()));
        let Some(all) = &live else {
            return Ok((Self { live, is_same_shape: true, old_opening }, None));
        };

        let misplaced = Spill::new()?;
        let mut has_misplaced = false;
        all.each_key(|partition, key| {
            let Some((found, payload)) = split_key(key) else { return Ok(()) };
            let is_known = found == opening || Some(found) == old_opening.as_deref();
            if is_known && partition == topic.partition(payload.as_bytes()) {
                return Ok(());
            }
            has_misplaced = true;
            misplaced.set(partition, key, Some(&[]))
        })?;
        misplaced.each_key(|partition, key| all.take(partition, key).map(drop))?;
        // Those tombstones may have the payload of any row.
        let is_same_shape = is_same_shape && !has_misplaced;
        Ok((Self { live, is_same_shape, old_opening }, Some(misplaced)))
    }

    pub fn take(
        &self,
        (partition, key): &(i32, Bytes),
        key_payload: &[u8],
        row: &[u8],
    ) -> Result<Needed, SinkError> {
        let Some(live) = &self.live else { return Ok(Needed { tombstone: None, row: true }) };
        let mut tombstone = None;
        if let Some(old_key) =
            self.old_opening.as_ref().map(|opening| wrap_key(opening, key_payload))
        {
            tombstone = live.take(*partition, &old_key)?.map(|_| old_key);
        }
        let stored =
            live.take(*partition, key)?.filter(|_| self.is_same_shape && tombstone.is_none());
        let is_equal =
            stored.is_some_and(|stored| stored == row || hash_of(&stored) == hash_of(row));
        Ok(Needed { tombstone, row: !is_equal })
    }
}
