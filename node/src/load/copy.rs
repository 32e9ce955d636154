//! Loading a replica from a peer, with its log, so that cursors survive.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tonic::{Code, Streaming};
use watchd_net::cluster::{Link, explain, within};
use watchd_proto::faults::wall_clock;
use watchd_proto::pb::copy_response::Part;
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{Assembler, Assignment, Lsn, Topology, Version, micros_of, pb};

use super::status::Activity;
use super::target::{Target, unless_of_store};
use crate::store::{Load, Origin, StoreError};

/// Tables that a node copies from peers at once.
const COPIES_MAX: usize = 4;
const PEER_SILENCE_MAX: Duration = Duration::from_secs(10);

/// What came of asking the peers for a range.
pub enum CopyOutcome {
    Copied,
    NobodyHasIt,
    /// A live peer may have it, and is worth any wait.
    Later,
    Unreachable,
}

pub struct Copier {
    node: String,
    link: Arc<Link>,
    turns: Semaphore,
}

impl Copier {
    pub fn new(node: String, link: Arc<Link>) -> Self {
        Self { node, link, turns: Semaphore::new(COPIES_MAX) }
    }

    pub async fn ask_peers(
        &self,
        target: &Target,
        topology: &Topology,
        range: &Assignment,
        load: &Load,
    ) -> Result<CopyOutcome, StoreError> {
        let _turn = self.turns.acquire().await;
        let mut outcome = CopyOutcome::NobodyHasIt;
        for peer in range.replicas.iter().filter(|peer| **peer != self.node) {
            let at_least = Some(Version { history: topology.history(), lsn: load.joined }.into());
            let feed = target.store.frontier().feed;
            let open = async {
                let channel = self.link.channel(topology.address_of(peer).unwrap_or_default())?;
                PeerServiceClient::new(channel)
                    .copy(pb::CopyRequest {
                        span: Some(load.replica.span.clone().into()),
                        at_least,
                        revision: range.id.0,
                        reads_repairs: true,
                        layout_revision: load.replica.layout_revision,
                    })
                    .await
            };
            match within(PEER_SILENCE_MAX, open).await {
                Ok(parts) => {
                    target.set_activity(Activity::Busy(format!("copying from node {peer}")));
                    let Err(error) = receive_copy(target, load, parts.into_inner(), feed).await
                    else {
                        return Ok(CopyOutcome::Copied);
                    };
                    let error = unless_of_store(error)?;
                    tracing::warn!(peer, "copying a replica failed: {error:#}");
                    target.restart(std::slice::from_ref(load))?;
                    return Ok(CopyOutcome::Later);
                }
                Err(status) if status.code() == Code::NotFound => {}
                Err(status) => {
                    target.set_activity(Activity::Busy(format!(
                        "waiting for node {peer}: {}",
                        explain(&status)
                    )));
                    if topology.is_live(peer) {
                        return Ok(CopyOutcome::Later);
                    }
                    outcome = CopyOutcome::Unreachable;
                }
            }
        }
        Ok(outcome)
    }
}

async fn receive_copy(
    target: &Target,
    load: &Load,
    mut parts: Streaming<pb::CopyResponse>,
    feed: u64,
) -> anyhow::Result<()> {
    let mut next = async || {
        let message = within(PEER_SILENCE_MAX, parts.message()).await?;
        message.and_then(|message| message.part).context("the copy was cut short")
    };
    let Part::Start(start) = next().await? else { bail!("the copy has no start") };
    let store = &target.store;
    let lsn = Lsn(start.lsn);
    anyhow::ensure!(lsn >= load.joined, "the copy is older than was asked");
    // One of the two is cut off from the reader, and may have commits that the source has lost.
    let runs = [start.run, store.frontier().run];
    anyhow::ensure!(runs.contains(&0) || runs[0] == runs[1], "the source has restarted meanwhile");
    let receive = async {
        let mut assembler = Assembler::default();
        let mut ingest = store.ingest(std::slice::from_ref(load));
        while !load.replica.is_retired() {
            match next().await? {
                Part::Log(piece) => {
                    block_in_place(|| anyhow::Ok(store.put_log(load, &assembler.push(piece)?)?))?
                }
                Part::Rows(piece) => {
                    _ = block_in_place(|| anyhow::Ok(ingest.put(&assembler.push(piece)?, None)?))?
                }
                Part::End(_) => break,
                Part::Start(_) => bail!("the copy starts twice"),
            }
            target.status.note_headway();
        }
        Ok(block_in_place(|| ingest.flush())?)
    };
    tokio::try_join!(receive, target.reach(lsn, feed))?;
    let origin = Origin {
        lsn,
        log_floor: start.log_floor.unwrap_or_default().into(),
        horizon_micros: start.horizon_micros.or(Some(micros_of(wall_clock()))),
        cause: start.cause.unwrap_or_default(),
        repairs: start.repairs,
        unobserved: start.unobserved.unwrap_or_default(),
        former: None,
    };
    target.finish(load, origin).await?;
    Ok(())
}
