//! What a sync stores beside its cursor, by which it knows that its topics are as it left them.

use std::collections::BTreeMap;

use krafka::producer::murmur2;
use serde::{Deserialize, Serialize};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Table, TableName};

use crate::ingest::{Extent, Offsets};
use crate::parse_stored;
use crate::targets::kafka::debezium::{Encoder, wrap_key};
use crate::targets::kafka::topics::sanitized;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub prefix: String,
    pub has_schema: bool,
}

impl Layout {
    pub fn topic(&self, table: &TableName) -> String {
        sanitized(&format!("{}.{}.{}", self.prefix, table.schema(), table.name()))
    }

    pub fn encoder(&self, table: &Table, database: &str) -> Encoder {
        Encoder::new(table, &self.topic(table.name()), &self.prefix, database, self.has_schema)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// `None` until the first claim.
    pub layout: Option<Layout>,
    /// By table. It keeps those that the sync is no longer given, since their topics are still its own.
    pub topics: BTreeMap<String, TopicState>,
}

impl State {
    pub fn parse(json: Option<String>) -> Result<Self, SinkError> {
        parse_stored(json, "the state beside the sync's cursor is damaged")
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TopicState {
    /// A topic that is made again has another.
    pub id: String,
    /// Where each partition started, and where the sync's records end. Keys go to these partitions
    /// only, so that one which is added later moves none.
    pub starts: Offsets,
    pub ends: Offsets,
    /// Of the topic's live records. `None` while they differ among themselves, or are another writer's.
    pub shape: Option<Shape>,
    /// What preceded a key's payload at the first snapshot. Keys are partitioned as if it still did,
    /// so that a row stays in its partition when its key gets another schema.
    pub key_opening: Option<String>,
}

impl TopicState {
    pub fn new(extent: &Extent) -> Self {
        let starts =
            Offsets::from_iter(extent.partitions.iter().map(|(at, range)| (*at, range.start)));
        Self { id: extent.id.clone(), ends: starts.clone(), starts, shape: None, key_opening: None }
    }

    /// As Java's producer chooses it.
    pub fn partition(&self, key_payload: &[u8]) -> i32 {
        let key = wrap_key(self.key_opening.as_deref().unwrap_or_default(), key_payload);
        ((murmur2(&key) & 0x7fff_ffff) % self.ends.len() as u32) as i32
    }

    /// What has become of records that the sync wrote, if any are gone.
    pub fn loss(&self, now: Option<&Extent>) -> Option<&'static str> {
        let Some(now) = now.filter(|now| now.id == self.id) else {
            return Some("has been deleted");
        };
        let range = |partition: &i32| now.partitions.get(partition).cloned().unwrap_or_default();
        if self.starts.iter().any(|(partition, start)| range(partition).start > *start) {
            return Some("has been trimmed");
        }
        self.ends
            .iter()
            .any(|(partition, end)| range(partition).end < *end)
            .then_some("has lost records")
    }
}

/// Hashes of the types in which a table's records are written.
#[derive(Clone, Serialize, Deserialize)]
pub struct Shape {
    pub key: u32,
    pub columns: Vec<u32>,
}

impl Shape {
    pub fn of(encoder: &Encoder) -> Self {
        Self { key: encoder.key_layout, columns: encoder.types.clone() }
    }

    /// Whether they differ at most in columns at the end of one.
    pub fn fits(&self, other: &Self) -> bool {
        self.key == other.key
            && self.columns.iter().zip(&other.columns).all(|(ours, its)| ours == its)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_is_read_whole() {
        crate::assert_reads_sample::<State>("kafka-sync");
    }
}
