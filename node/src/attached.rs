//! Keeps a node away from a source that an operator has detached.

use watchd_net::cluster::Link;
use watchd_proto::Topology;

/// Runs `work`, which has sessions on the source, unless or until the source is detached.
pub async fn while_attached<T>(
    link: &Link,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let mut topologies = link.topologies();
    tokio::select! {
        biased;
        () = async { _ = topologies.wait_for(|now| !now.is_attached()).await } => anyhow::bail!(Topology::DETACHED),
        done = work => done,
    }
}
