//! Entering the logs by commit time.

use std::collections::BTreeMap;

use watchd_proto::{BATCH_BYTES_TARGET, Batch, Lsn, pb};

use super::db::StoreError;
use super::handle::Store;
use super::replica::{LogRead, Piece, Replica};

impl Replica {
    pub fn horizon(&self) -> pb::Horizon {
        let log = self.log.lock();
        pb::Horizon { lsn: log.floor.lsn.0, time_micros: log.horizon_micros }
    }
}

impl Piece {
    /// The first commit in the replica's log that is from `since_micros` or later.
    ///
    /// It counts only if the horizon, read afterwards, is not later than that time.
    pub fn first_since(&self, since_micros: i64) -> Result<Option<Lsn>, StoreError> {
        loop {
            let mut after = {
                let log = self.replica.log.lock();
                let mut segments = log.segments.iter();
                match segments.position(|segment| segment.latest_commit_micros >= since_micros) {
                    None => return Ok(None),
                    Some(0) => log.floor,
                    Some(index) => log.segments[index - 1].through.max(log.floor),
                }
            };
            loop {
                let (batches, are_all) =
                    match self.replica.read_after(&self.keys, after, BATCH_BYTES_TARGET, false)? {
                        LogRead::Events { batches, are_all } => (batches, are_all),
                        // A trim has overtaken us.
                        LogRead::BelowFloor(_) => break,
                        LogRead::Retired => return Ok(None),
                    };
                for event in batches.iter().flat_map(Batch::frames) {
                    if event.time_micros() >= since_micros {
                        return Ok(Some(event.position().lsn));
                    }
                    after = after.max(event.position());
                }
                if are_all {
                    return Ok(None);
                }
            }
        }
    }
}

impl Store {
    /// By table id.
    pub fn horizons(&self) -> BTreeMap<u64, pb::Horizon> {
        let mut horizons = BTreeMap::<u64, pb::Horizon>::new();
        for replica in self.replicas().loaded.iter().filter(|it| it.continuity().past.is_none()) {
            let horizon = horizons.entry(replica.span.table.0).or_default();
            *horizon = horizon.and(replica.horizon());
        }
        horizons
    }
}
