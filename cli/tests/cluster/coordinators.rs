//! Live: the coordinators lose members and disks, and are replaced, at no cost to consumers.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use watchd_jepsen::{Cluster, DEADLINE, Layout, Process, eventually, free_address};
use watchd_sdk::Fresh;

use crate::support::*;

async fn cluster_of(coordinators: usize) -> Cluster {
    let layout = Layout { coordinators, nodes: 2, ..Layout::default() };
    settled(postgres_with(&[], TABLE_T).await, layout).await
}

async fn leader(cluster: &Cluster) -> usize {
    let status = cluster.status().await.unwrap();
    cluster.coordinators.iter().position(|process| status["leader"] == process.address).unwrap()
}

/// Waits until the members are just the cluster's processes, all voting and heard from.
async fn whole(cluster: &Cluster) -> Value {
    let is_whole = |status: &Value| {
        let members = status["coordinators"].as_array().unwrap();
        let votes = |process: &Process| {
            members.iter().any(|member| {
                member["address"] == process.address
                    && member["role"] != "learner"
                    && member["heard"] == true
            })
        };
        members.len() == cluster.coordinators.len() && cluster.coordinators.iter().all(votes)
    };
    for process in &cluster.coordinators {
        eventually("it is ready", async || process.is_ready().await.then_some(())).await.unwrap();
    }
    eventually("the group is whole", async || cluster.status().await.ok().filter(is_whole))
        .await
        .unwrap()
}

async fn says_it_is_no_member(process: &Process) {
    let refuses = async || process.http_status("/readyz").await.filter(|status| *status == 503);
    eventually("it is not ready", refuses).await.unwrap();
}

/// Starts a coordinator that waits to be added.
async fn newcomer(cluster: &Cluster, name: &str) -> Process {
    let peers: Vec<_> = cluster.coordinators.iter().map(|process| &*process.address).collect();
    let arguments = vec!["coordinator".into(), "--peers".into(), peers.join(",")];
    let root = cluster.nodes[0].data_dir.parent().unwrap();
    let mut process = Process::new(Path::new(WATCHD), root, name, free_address(), arguments);
    process.start().unwrap();
    says_it_is_no_member(&process).await;
    process
}

async fn change(cluster: &Cluster, words: &[&str]) -> Result<(), String> {
    let output = cluster.run(&[&["membership"], words].concat()).await.unwrap();
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8(output.stderr).unwrap())
}

/// One `watchd watch`, and a cache that reads as an owner all the while.
struct Consumers {
    _watch: Child,
    lines: Lines<BufReader<ChildStdout>>,
    consumer: Consumer,
    stop_cache: oneshot::Sender<()>,
    cache: JoinHandle<()>,
}

impl Consumers {
    async fn of(cluster: &Cluster) -> Self {
        let group = cluster.client().await.unwrap().group("cache").table::<Value>("t");
        let group = group.advertise("cache").join().await.unwrap();
        group.ready().await.unwrap();
        let (stop_cache, mut stopped) = oneshot::channel();
        let cache = tokio::spawn(async move {
            let epoch = async || group.read(1, Fresh::Any, |_| ()).await.unwrap().epoch;
            let first = epoch().await;
            let mut pace = tokio::time::interval(Duration::from_millis(5));
            while stopped.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
                assert_eq!(epoch().await, first);
                pace.tick().await;
            }
        });
        let mut watch =
            cluster.command(&["watch", "t", "--text"]).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
        let mut consumers =
            Self { _watch: watch, lines, consumer: Consumer::default(), stop_cache, cache };
        consumers.read_until(0).await;
        assert_eq!(consumers.consumer.take_reasons(), ["initial"]);
        consumers
    }

    async fn read_until(&mut self, events: usize) {
        loop {
            let line = tokio::time::timeout(DEADLINE, self.lines.next_line()).await.unwrap();
            let line: Value = serde_json::from_str(&line.unwrap().unwrap()).unwrap();
            let is_progress = line["type"] == "progress";
            self.consumer.apply(line);
            if is_progress && self.consumer.events >= events {
                return assert_eq!(self.consumer.events, events);
            }
        }
    }

    async fn see_a_write(&mut self, cluster: &Cluster) {
        cluster.sql("UPDATE t SET v = v || '.'").await.unwrap();
        self.read_until(self.consumer.events + 40).await;
    }

    /// There was no resync, and no read of the cache failed.
    async fn were_undisturbed(mut self, cluster: &Cluster) {
        self.see_a_write(cluster).await;
        assert_eq!(self.consumer.check_t(cluster).await, NO_RESYNC);
        _ = self.stop_cache.send(());
        self.cache.await.unwrap();
    }
}

fn handovers_logged(cluster: &Cluster) -> usize {
    cluster.coordinators.iter().map(|process| process.log().matches("handing over").count()).sum()
}

/// Ends the leader in turn, and gives the times until its successor answered, shortest first.
async fn failovers(cluster: &mut Cluster, rounds: usize, kill: bool) -> Vec<Duration> {
    let client = cluster.client().await.unwrap();
    let mut pauses = Vec::new();
    for _ in 0..rounds {
        let old = leader(cluster).await;
        let before = handovers_logged(cluster);
        let process = &mut cluster.coordinators[old];
        let began = Instant::now();
        let address = process.address.clone();
        let end = async {
            if kill {
                process.kill()
            } else {
                assert!(process.terminate().await.unwrap().success())
            }
        };
        let succeed = async {
            let led = async || client.link().status().await.ok().filter(|s| s.leader != address);
            eventually("another leads", led).await.unwrap();
            began.elapsed()
        };
        pauses.push(tokio::join!(end, succeed).1);
        assert_eq!(handovers_logged(cluster) - before, usize::from(!kill));
        cluster.start_members().unwrap();
        whole(cluster).await;
    }
    pauses.sort();
    pauses
}

#[tokio::test(flavor = "multi_thread")]
async fn leases_outlast_a_leader_that_is_terminated_or_killed() {
    let rounds = std::env::var("FAILOVERS").map_or(3, |rounds| rounds.parse().unwrap());
    let mut cluster = cluster_of(3).await;
    let consumers = Consumers::of(&cluster).await;
    let handovers = failovers(&mut cluster, rounds, false).await;
    let elections = failovers(&mut cluster, rounds, true).await;
    println!("after SIGTERM: {handovers:.2?}\nafter SIGKILL: {elections:.2?}");
    consumers.were_undisturbed(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn five_coordinators_lose_two_and_shrink_to_three() {
    let mut cluster = cluster_of(5).await;
    let mut consumers = Consumers::of(&cluster).await;
    let refusal = change(&cluster, &["add", &free_address()]).await.unwrap_err();
    assert!(refusal.contains("at most 5"), "{refusal}");

    let old = leader(&cluster).await;
    let lost = [cluster.coordinators.remove(old), cluster.coordinators.remove(0)];
    let lost = lost.map(|process| process.address.clone());
    consumers.see_a_write(&cluster).await;
    let shows_both = async || {
        let text = String::from_utf8(cluster.run(&["status"]).await.unwrap().stdout).unwrap();
        let shown =
            |address| text.contains(&format!("coordinator {address} voter, NOT HEARD FROM"));
        lost.iter().all(shown).then_some(())
    };
    eventually("status shows who is lost", shows_both).await.unwrap();

    let refusal =
        change(&cluster, &["remove", &cluster.coordinators[0].address]).await.unwrap_err();
    assert!(refusal.contains("would lose its quorum"), "{refusal}");
    for address in &lost {
        change(&cluster, &["remove", address]).await.unwrap();
    }
    let refusal = change(&cluster, &["remove", &lost[0]]).await.unwrap_err();
    assert!(refusal.contains("is not a coordinator"), "{refusal}");
    whole(&cluster).await;
    consumers.were_undisturbed(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_coordinator_grows_to_three_and_each_loses_its_disk_in_turn() {
    let mut cluster = cluster_of(1).await;
    let mut consumers = Consumers::of(&cluster).await;
    for name in ["second", "third"] {
        let new = newcomer(&cluster, name).await;
        change(&cluster, &["add", &new.address]).await.unwrap();
        cluster.coordinators.push(new);
    }
    for wiped in 0..3 {
        cluster.coordinators[wiped].kill();
        std::fs::remove_dir_all(&cluster.coordinators[wiped].data_dir).unwrap();
        cluster.start_members().unwrap();
        // Its old id counts as heard from for a moment, so first wait for the new one.
        let rejoined = async || cluster.coordinators[wiped].is_ready().await.then_some(());
        eventually("it has rejoined", rejoined).await.unwrap();
        whole(&cluster).await;
        consumers.see_a_write(&cluster).await;
    }
    consumers.were_undisturbed(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn every_coordinator_is_replaced_under_an_open_watch() {
    let mut cluster = cluster_of(3).await;
    let mut consumers = Consumers::of(&cluster).await;
    for index in 0..3 {
        let new = newcomer(&cluster, &format!("successor-{index}")).await;
        let old = &cluster.coordinators[index];
        // Any coordinator will do as the endpoint, whether or not it leads.
        let words = ["replace", &old.address, &new.address, "--endpoint", &old.address];
        change(&cluster, &words).await.unwrap();
        says_it_is_no_member(old).await;
        cluster.coordinators[index] = new;
        consumers.see_a_write(&cluster).await;
    }
    whole(&cluster).await;
    consumers.were_undisturbed(&cluster).await;

    // Every process now has outdated flags.
    let mut consumer = Consumer::of_t(&cluster).await;
    cluster.kill_members();
    cluster.start_members().unwrap();
    whole(&cluster).await;
    cluster.settled().await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
}
