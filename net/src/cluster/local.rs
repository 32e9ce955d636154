//! The node in this process, which its gateway calls with no socket.

use std::sync::Arc;

use tonic::Status;
use watchd_proto::{Topology, pb};

/// Some calls of `DataService`, with a member's rights.
#[tonic::async_trait]
pub trait LocalNode: Send + Sync {
    fn name(&self) -> &str;
    /// Whether it has heard from the reader lately.
    fn is_fed(&self, topology: &Topology) -> bool;
    /// The schema comes beside the answer, so that it need not be copied.
    async fn get(
        &self,
        request: pb::GetRequest,
    ) -> Result<(pb::GetResponse, Arc<pb::Schema>), Status>;
    async fn barrier(&self, request: pb::BarrierRequest) -> Result<pb::BarrierResponse, Status>;
}
