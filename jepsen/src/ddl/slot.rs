//! Takes changes away from watchd by way of its replication slot.

use tokio_postgres::Client;

use crate::eventually;

#[derive(Clone, Copy, Debug)]
pub enum SlotFault {
    Drop,
    Advance,
}

impl SlotFault {
    /// Does nothing while watchd has yet to replace a slot that it lost.
    pub async fn inject(self, sql: &Client) -> anyhow::Result<()> {
        let call = match self {
            Self::Drop => "pg_drop_replication_slot(slot_name)",
            Self::Advance => "pg_replication_slot_advance(slot_name, pg_current_wal_lsn())",
        };
        let slot = "FROM pg_replication_slots WHERE slot_name = 'watchd_' || current_database()";
        let statements =
            format!("SELECT pg_terminate_backend(active_pid, 1000) {slot}; SELECT {call} {slot}");
        // The reader may take the slot again between the two.
        eventually(&statements, async || sql.batch_execute(&statements).await.ok()).await
    }
}
