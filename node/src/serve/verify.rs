//! An audit that an operator asked for.

use std::time::Duration;

use parking_lot::Mutex;
use tonic::Status;
use watchd_proto::pb::verify_response::Part;
use watchd_proto::{TableId, pb};

use super::Outbox;
use crate::audit::Audit;
use crate::node::Node;
use crate::source::catalog::Fingerprint;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub async fn serve(
    node: &Node,
    table: TableId,
    outbox: Outbox<pb::VerifyResponse>,
) -> Result<(), Status> {
    let activity = Mutex::new(String::from("comparing"));
    let compare = async {
        let topology = node.link.topology();
        let audit = Audit::pin(node, &topology, table).await?;
        anyhow::ensure!(
            audit.speaks_for_all_since(watchd_proto::Lsn(u64::MAX)),
            "some range has no ready replica"
        );
        let known = topology.table_by_id(table).map_or(&[][..], |(_, table)| &table.fingerprint);
        audit.compare(&Fingerprint::decode(known)?, true, |what| *activity.lock() = what).await
    };
    let mut compare = std::pin::pin!(node.while_attached(compare));
    loop {
        let Ok(finding) = tokio::time::timeout(REPORT_INTERVAL, &mut compare).await else {
            let part = Some(Part::Activity(activity.lock().clone()));
            outbox.send(pb::VerifyResponse { part }).await?;
            continue;
        };
        let verdict = finding.map_err(|error| Status::unavailable(format!("{error:#}")))?.verdict;
        return outbox.send(pb::VerifyResponse { part: Some(Part::Verdict(verdict)) }).await;
    }
}
