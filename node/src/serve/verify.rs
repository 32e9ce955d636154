//! A comparison that an operator asked for.

use std::time::Duration;

use parking_lot::Mutex;
use tonic::Status;
use watchd_proto::pb::verify_response::Part;
use watchd_proto::{TableId, pb};

use crate::attached::while_attached;
use crate::comparison::Comparer;
use crate::outbox::Outbox;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub async fn serve(
    comparer: &Comparer,
    table: TableId,
    outbox: Outbox<pb::VerifyResponse>,
) -> Result<(), Status> {
    let activity = Mutex::new(String::from("comparing"));
    let compare = async {
        let comparison = comparer.pin(table).await?;
        anyhow::ensure!(comparison.has_every_range(), "some range has no ready replica");
        let known = comparison.registered()?;
        comparison.compare(&*known, true, &|what| *activity.lock() = what).await
    };
    let mut compare = std::pin::pin!(while_attached(&comparer.link, compare));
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
