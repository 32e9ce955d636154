//! Where a watch must start, to have every commit from a time on.

use tonic::Status;
use watchd_proto::{Version, pb};

use super::replicas::{Audience, LocalReplicas, discarded};

pub async fn serve(
    replicas: &LocalReplicas,
    request: pb::SeekRequest,
) -> Result<pb::SeekResponse, Status> {
    let at_least = Version::from(request.at_least.unwrap_or_default());
    let mut found = pb::SeekResponse { before_lsn: at_least.lsn.0, ..Default::default() };
    for span in request.spans {
        let table = span.table;
        let pieces = replicas.pieces_of(&span.into(), at_least.lsn)?;
        // Only to wait until the logs have reached that version.
        drop(replicas.pin(&pieces, at_least, Audience::Consumer).await?);
        for piece in pieces {
            let first = piece.first_since(request.since_micros);
            if let Some(first) = replicas.store.checked(&piece.replica, first)? {
                found.before_lsn = found.before_lsn.min(first.0 - 1);
            }
            let horizon = found.horizons.entry(table).or_default();
            *horizon = horizon.and(piece.replica.horizon());
            if !piece.replica.covers(&piece.keys) {
                return Err(discarded());
            }
        }
    }
    Ok(found)
}
