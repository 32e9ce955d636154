//! What `ingest` needs of a broker's log.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use watchd_sdk::sink::SinkError;

pub const PAGE_EVENTS_MAX: usize = 4096;
/// How long a read waits for a first event.
pub const PAGE_WAIT: Duration = Duration::from_millis(250);

/// An offset for each partition.
pub type Offsets = BTreeMap<i32, i64>;

pub struct Extent {
    /// A log that is made again under the same name has another.
    pub id: String,
    /// The offsets that each partition has now.
    pub partitions: BTreeMap<i32, Range<i64>>,
}

pub struct Event {
    pub partition: i32,
    pub offset: i64,
    /// Since the Unix epoch.
    pub micros: i64,
    pub subject: String,
    pub key: Option<Bytes>,
    pub payload: Option<Bytes>,
    pub headers: Vec<(String, Option<Bytes>)>,
}

#[derive(Default)]
pub struct Page {
    pub events: Vec<Event>,
    /// Where each partition goes on.
    pub next: Offsets,
    /// Offsets below `next` whose events the broker has deleted, by partition and in order.
    pub missing: Vec<(i32, Range<i64>)>,
}

#[async_trait]
pub trait Logs: Send + Sync {
    async fn open(&self, name: &str) -> Result<Box<dyn Log>, SinkError>;
}

/// It is dropped after an error.
#[async_trait]
pub trait Log: Send {
    async fn extent(&mut self) -> Result<Extent, SinkError>;

    /// After an extent with another id than before: whether this is still the log that had the events
    /// below `next`, the last of them at `last_micros`.
    fn is_unchanged(&self, _next: &Offsets, _last_micros: Option<i64>) -> bool {
        false
    }

    async fn seek(&mut self, next: &Offsets) -> Result<(), SinkError>;

    /// It never passes over deleted events silently: it lists them, or it fails.
    async fn read(&mut self) -> Result<Page, SinkError>;
}
