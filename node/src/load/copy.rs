//! Loading a replica from a peer, with its log, so that cursors survive.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::task::block_in_place;
use tonic::{Code, Streaming};
use watchd_net::cluster::{explain, within};
use watchd_proto::pb::copy_response::Part;
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{Assembler, Assignment, Lsn, Topology, Version, pb};

use super::{Activity, Loader, unless_of_store};
use crate::store::{Load, Origin, StoreError};

const PEER_SILENCE_MAX: Duration = Duration::from_secs(10);

/// What came of asking the peers for a range.
pub(super) enum Asked {
    Copied,
    NobodyHasIt,
    /// A live peer may have it, and is worth any wait.
    Later,
    Unreachable,
    /// The load holds part of a copy.
    Broken,
}

impl Loader {
    pub(super) async fn ask_peers(
        &self,
        topology: &Topology,
        range: &Assignment,
        load: &Load,
    ) -> Result<Asked, StoreError> {
        let _turn = self.node.loads.copies.acquire().await;
        let mut asked = Asked::NobodyHasIt;
        for peer in range.replicas.iter().filter(|peer| **peer != self.node.name) {
            let at_least = Some(Version { history: topology.history(), lsn: load.joined }.into());
            let feed = self.node.store.frontier().feed;
            let open = async {
                let channel =
                    self.node.link.channel(topology.address_of(peer).unwrap_or_default())?;
                PeerServiceClient::new(channel)
                    .copy(pb::CopyRequest {
                        span: Some(load.replica.span.clone().into()),
                        at_least,
                        revision: range.id.0,
                    })
                    .await
            };
            match within(PEER_SILENCE_MAX, open).await {
                Ok(parts) => {
                    self.set_activity(Activity::Busy(format!("copying from node {peer}")));
                    let Err(error) = self.copy(load, parts.into_inner(), feed).await else {
                        return Ok(Asked::Copied);
                    };
                    let error = unless_of_store(error)?;
                    tracing::warn!(peer, "copying a replica failed: {error:#}");
                    return Ok(Asked::Broken);
                }
                Err(status) if status.code() == Code::NotFound => {}
                Err(status) => {
                    self.set_activity(Activity::Busy(format!(
                        "waiting for node {peer}: {}",
                        explain(&status)
                    )));
                    if topology.is_live(peer) {
                        return Ok(Asked::Later);
                    }
                    asked = Asked::Unreachable;
                }
            }
        }
        Ok(asked)
    }

    async fn copy(
        &self,
        load: &Load,
        mut parts: Streaming<pb::CopyResponse>,
        feed: u64,
    ) -> anyhow::Result<()> {
        let mut next = async || {
            let message = within(PEER_SILENCE_MAX, parts.message()).await?;
            message.and_then(|message| message.part).context("the copy was cut short")
        };
        let Part::Start(start) = next().await? else { bail!("the copy has no start") };
        let (store, lsn) = (&self.node.store, Lsn(start.lsn));
        anyhow::ensure!(lsn >= load.joined, "the copy is older than was asked");
        let receive = async {
            let (mut assembler, mut intake) =
                (Assembler::default(), store.intake(std::slice::from_ref(load)));
            while !load.replica.is_retired() {
                match next().await? {
                    Part::Log(piece) => block_in_place(|| {
                        anyhow::Ok(store.put_log(load, &assembler.push(piece)?)?)
                    })?,
                    Part::Rows(piece) => {
                        _ = block_in_place(|| anyhow::Ok(intake.put(&assembler.push(piece)?)?))?
                    }
                    Part::End(_) => break,
                    Part::Start(_) => bail!("the copy starts twice"),
                }
                self.node.loads.headway.fetch_add(1, Ordering::Relaxed);
            }
            Ok(block_in_place(|| intake.flush())?)
        };
        tokio::try_join!(receive, self.reach(lsn, feed))?;
        let origin = Origin {
            lsn,
            log_floor: start.log_floor.unwrap_or_default().into(),
            horizon_micros: start.horizon_micros,
            cause: start.cause.unwrap_or_default(),
            schema: start.schema.unwrap_or_default(),
        };
        block_in_place(|| store.activate(load, origin))?;
        Ok(())
    }
}
