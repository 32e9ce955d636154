//! Members whose files were damaged or put back from an older copy. `watchd-storage` damages every kind of file.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use watchd_jepsen::{Cluster, Layout, Process, eventually};

use crate::support::*;

const WRITE: &str = "UPDATE t SET v = v || '.'";

async fn cluster_of(coordinators: usize) -> Cluster {
    let layout =
        Layout { coordinators, nodes: 2, node_flags: &["--take-over-slot"], ..Layout::default() };
    settled(postgres_with(&[], TABLE_T).await, layout).await
}

/// Flips a bit in the last record that was synced to the newest write-ahead log.
fn damage_wal(dir: &Path) {
    let checksums = fs::read_to_string(dir.join("checksums")).unwrap();
    let words = Vec::from_iter(checksums.lines().last().unwrap().split(' '));
    assert!(words[0].ends_with(".log"), "{checksums}");
    let mut bytes = fs::read(dir.join(words[0])).unwrap();
    bytes[words[1].parse::<usize>().unwrap() - 2] ^= 1;
    fs::write(dir.join(words[0]), bytes).unwrap();
}

/// Stops the member, copies its directory, and starts it again.
fn back_up(member: &mut Process) -> PathBuf {
    member.kill();
    let copy = member.data_dir.with_extension("copy");
    let mut cp = std::process::Command::new("cp");
    assert!(cp.arg("-a").args([&member.data_dir, &copy]).status().unwrap().success());
    member.start().unwrap();
    copy
}

fn put_back(member: &mut Process, copy: &Path) {
    member.kill();
    fs::remove_dir_all(&member.data_dir).unwrap();
    fs::rename(copy, &member.data_dir).unwrap();
}

/// It ends by itself, and again at the next start. Then its directory is emptied, as it asks.
async fn assert_stops_until_emptied(member: &mut Process, words: &str) {
    for _ in 0..2 {
        let said = member.log().matches(words).count();
        member.start().unwrap();
        let status = eventually("it ends", async || member.exit_status()).await.unwrap();
        assert!(
            !status.success() && member.log().matches(words).count() > said,
            "{}",
            member.log()
        );
        member.kill();
    }
    fs::remove_dir_all(&member.data_dir).unwrap();
    member.start().unwrap();
}

async fn epochs(cluster: &Cluster) -> BTreeSet<u64> {
    let topology = cluster.client().await.unwrap().link().status().await.unwrap().topology.unwrap();
    let topology = watchd_proto::Topology::try_from(topology).unwrap();
    topology.assignments().map(|range| range.epoch.0).collect()
}

/// Returns the epochs that this issued.
async fn split(cluster: &Cluster, key: &str) -> BTreeSet<u64> {
    cluster.settled().await.unwrap();
    let before = epochs(cluster).await;
    cluster.succeed(&["range", "split", "t", key]).await.unwrap();
    &epochs(cluster).await - &before
}

async fn assert_is_new_cluster(cluster: &Cluster, consumer: &mut Consumer, issued: &BTreeSet<u64>) {
    cluster.settled().await.unwrap();
    assert!(epochs(cluster).await.first() > issued.last());
    cluster.sql(WRITE).await.unwrap();
    assert_eq!(consumer.check_t(cluster).await, ["other_cluster"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_lone_coordinator_that_has_forgotten_something_stops_and_no_epoch_recurs() {
    let mut cluster = cluster_of(1).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let issued = split(&cluster, "3").await;
    cluster.coordinators[0].kill();
    damage_wal(&cluster.coordinators[0].data_dir);
    assert_stops_until_emptied(&mut cluster.coordinators[0], "Empty the directory").await;
    assert_is_new_cluster(&cluster, &mut consumer, &issued).await;

    let copy = back_up(&mut cluster.coordinators[0]);
    let issued = split(&cluster, "5").await;
    // A node has surely heard of the split once it has opened a session since.
    cluster.nodes[0].kill();
    cluster.start_members().unwrap();
    cluster.settled().await.unwrap();
    cluster.kill_members();
    put_back(&mut cluster.coordinators[0], &copy);

    // With no node to tell it, it goes on, though above all that it has forgotten.
    cluster.coordinators[0].start().unwrap();
    let client = watchd_sdk::connect(&cluster.coordinators[0].address).await.unwrap();
    let has_gone_on = async || Some(client.link().topology()).filter(|it| it.reader.is_none());
    let topology = eventually("the nodes' leases have expired", has_gone_on).await.unwrap();
    assert!(topology.revision > *issued.last().unwrap());

    cluster.coordinators[0].kill();
    cluster.nodes.iter_mut().for_each(|node| node.start().unwrap());
    assert_stops_until_emptied(&mut cluster.coordinators[0], "older copy: a node has seen").await;
    assert_is_new_cluster(&cluster, &mut consumer, &issued).await;
}

async fn all_vote(cluster: &Cluster) -> Value {
    for member in &cluster.coordinators {
        eventually("it is ready", async || member.is_ready().await.then_some(())).await.unwrap();
    }
    let votes = |member: &Value| member["role"] != "learner" && member["heard"] == true;
    let is_whole = |status: &Value| status["coordinators"].as_array().unwrap().iter().all(votes);
    eventually("all vote", async || cluster.status().await.ok().filter(is_whole)).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn one_member_of_several_is_replaced_at_no_cost_to_consumers() {
    let mut cluster = cluster_of(3).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    all_vote(&cluster).await;
    cluster.coordinators[0].kill();
    damage_wal(&cluster.coordinators[0].data_dir);
    assert_stops_until_emptied(&mut cluster.coordinators[0], "differs from what was written").await;
    all_vote(&cluster).await;
    // The group can commit only if the rejoined member does its part.
    cluster.coordinators[1].kill();
    split(&cluster, "3").await;
    cluster.start_members().unwrap();
    all_vote(&cluster).await;

    cluster.nodes[0].kill();
    damage_wal(&cluster.nodes[0].data_dir.join("store"));
    cluster.start_members().unwrap();
    cluster.sql(WRITE).await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
    cluster.settled().await.unwrap();
    assert!(cluster.nodes[0].log().contains("the store was damaged"));

    // A node from an older copy is one that has been away.
    let copy = back_up(&mut cluster.nodes[1]);
    cluster.settled().await.unwrap();
    cluster.sql(WRITE).await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
    put_back(&mut cluster.nodes[1], &copy);
    cluster.start_members().unwrap();
    cluster.settled().await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
    cluster.succeed(&["verify", "t"]).await.unwrap();
}
