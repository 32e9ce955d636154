//! Commit times, and how far back a log reaches.

use std::time::{Duration, SystemTime};

use crate::pb::Horizon;

/// Since 1970, as frames and messages count. An earlier time is zero.
pub fn micros_of(time: SystemTime) -> i64 {
    let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since_1970.as_micros().try_into().unwrap_or(i64::MAX)
}

pub fn time_of(micros: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros.try_into().unwrap_or(0))
}

impl Horizon {
    /// From where both logs are whole.
    pub fn and(self, other: Self) -> Self {
        Self { lsn: self.lsn.max(other.lsn), time_micros: self.time_micros.max(other.time_micros) }
    }
}
