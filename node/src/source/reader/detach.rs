//! Letting go of the source, at an operator's word.
//!
//! That the slot is gone is recorded in the topology, so that no later reader connects to see.

use watchd_proto::Topology;
use watchd_proto::pb::Attachment;
use watchd_proto::pb::update_source_request::Update;

use super::Reader;
use crate::source::slot;
use crate::source::wire::SourceError;

impl Reader {
    /// Drops the slot, and returns once the source is attached again.
    pub(super) async fn stay_detached(&self) -> Result<(), SourceError> {
        let topology = self.link.topology();
        if topology.attachment == Attachment::Detaching {
            self.drop_our_slot(&topology).await?;
            self.update(topology.history(), Update::Detached(true)).await?;
        }
        self.retention.lock().1 = 0;
        self.set_problem(Topology::DETACHED.into());
        _ = self.link.topologies().wait_for(|now| now.attachment != Attachment::Detached).await;
        self.note_answer();
        Ok(())
    }

    async fn drop_our_slot(&self, topology: &Topology) -> Result<(), SourceError> {
        let sql = self.source.connection.sql().await?;
        self.note_answer();
        let Some(name) = self.our_slot(&sql).await? else {
            let name = self.source.survey(&sql).await?.slot?;
            if topology.source.is_none() && slot::find(&sql, &name).await?.is_none() {
                return Ok(());
            }
            return Err(SourceError::misconfigured(format!(
                "this cluster has not read this database, so it drops nothing here. If its slot is left \
                 anywhere, run there: SELECT pg_drop_replication_slot('{name}')"
            )));
        };
        self.free_slot(&sql, &name).await?;
        self.require_lease("drop the slot")?;
        slot::remove(&sql, &name).await?;
        tracing::info!("dropped replication slot {name}");
        Ok(())
    }
}
