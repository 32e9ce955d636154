//! What becomes of the history when a standby has been promoted.
//!
//! The new primary's log is the old one's through the *switch point*, and has other commits at the
//! positions above. So the history goes on only if nobody has seen anything above it. Otherwise a new
//! one *branches* there: nodes roll back, and consumers undo what they had of the rest.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use watchd_net::cluster::{Link, within};
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{Lsn, Table, Topology, Version, pb, planted};
use watchd_source::Promotion;

/// A node that takes longer counts as one that is down.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub enum Succession {
    SameHistory,
    /// From this run of the source.
    Branch(u64),
    /// The tables must be compared with the source's.
    NewHistory,
}

/// `streamed` is what this reader has had in the history, and `nodes` what the nodes have answered.
pub fn decide(
    topology: &Topology,
    promotion: Promotion,
    streamed: pb::Sighting,
    nodes: &[Option<pb::CheckSwitchResponse>],
) -> Succession {
    let Promotion { switch_point: Lsn(switch_point), has_slot, followed_run } = promotion;
    let source = topology.source.clone().unwrap_or_default();
    let checkpoint = source.checkpoint.unwrap_or_default();
    let answers = || nodes.iter().flatten();
    let reached = answers().map(|node| node.reached).fold(checkpoint.through, u64::max);
    let run = answers().map(|node| node.run).fold(checkpoint.run.max(streamed.run), u64::max);
    let is_unseen =
        reached.max(streamed.through) <= switch_point && nodes.iter().all(Option::is_some);
    // Neither layouts nor earlier branches can be taken back.
    let recorded = topology.tables.values().map(last_ddl);
    if recorded.chain(source.branches.last().map(|it| it.lsn)).any(|at| at > switch_point) {
        Succession::NewHistory
    } else if has_slot && (is_unseen || planted!(PastSwitchPoint)) {
        Succession::SameHistory
    } else if (1..=followed_run).contains(&run) && answers().all(|node| node.can_roll_back) {
        Succession::Branch(run)
    } else {
        Succession::NewHistory
    }
}

/// Inclusive: no DDL that the coordinators know of is above it.
fn last_ddl(table: &Table) -> u64 {
    let altered = table.layout.iter().flat_map(|it| &it.alterations).flat_map(|it| it.at);
    let unobserved = table.unobserved.intervals.iter().map(|it| it.before);
    altered.map(|at| at.lsn).chain(unobserved).max().unwrap_or(0)
}

/// Asks every node that may have fed a consumer.
pub async fn ask_nodes(
    link: &Link,
    topology: &Topology,
    switch_point: Lsn,
) -> Vec<Option<pb::CheckSwitchResponse>> {
    let at = Version { history: topology.history(), lsn: switch_point };
    let request = pb::CheckSwitchRequest { at: Some(at.into()), revision: topology.revision };
    let live = topology.nodes.keys().filter(|node| topology.is_live(node));
    let nodes = BTreeSet::from_iter(topology.assignments().flat_map(|it| &it.replicas).chain(live));
    let ask = async |node: &String| {
        let channel = link.channel(topology.address_of(node)?).ok()?;
        let answer =
            within(ANSWER_TIMEOUT, PeerServiceClient::new(channel).check_switch(request)).await;
        answer.ok().map(tonic::Response::into_inner)
    };
    join_all(nodes.into_iter().map(ask)).await
}
