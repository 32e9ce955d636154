//! Naming the messages that were sent for commits which a failover has lost.

use watchd_sdk::{Change, Event, TableName, Version};

use super::message::{ColumnIndexes, RowOrigin};
use super::moves::MoveDetector;

/// What a relay has sent of the history that a failover has ended.
pub struct Phantoms<'a> {
    pub table: &'a TableName,
    /// Exclusive: the later commits are lost.
    pub lost_after: Version,
    /// Inclusive: every message through here was sent.
    pub sent: Option<(Version, u64)>,
    /// An earlier process may have sent more, and stopped before it stored its cursor.
    pub may_be_more: bool,
}

impl Phantoms<'_> {
    /// For when the lost events are not known.
    pub fn report_versions(&self) {
        let Self { table, lost_after, .. } = self;
        if let Some((last, _)) = self.sent.filter(|(last, _)| last > lost_after) {
            tracing::warn!(
                "any message that was sent for {table} after version {lost_after}, through {last}, is of a \
                 commit that no longer exists: a failover has lost those"
            );
        }
    }

    pub fn report_each(&self, lost: &[Event], indexes: &ColumnIndexes, source: u64) {
        let mut moves = MoveDetector::default();
        for event in lost {
            let is_move = moves.observe(event, Some(indexes)).is_some();
            let Change::Insert(record) = &event.change else { continue };
            let was_sent = Some((event.version, event.ordinal)) <= self.sent;
            if !is_move && (was_sent || self.may_be_more) {
                let origin = RowOrigin::Event(event.version, event.ordinal);
                tracing::warn!(
                    "message {} {} for a commit that no longer exists: a failover lost the insert of {:?} into {}",
                    indexes.message(source, &record.row, origin).id,
                    if was_sent { "was sent" } else { "may have been sent" },
                    record.row.key(),
                    self.table
                );
            }
        }
    }
}
