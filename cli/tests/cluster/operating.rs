//! Ranges that change shape and place, and disks and sources that fail.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use watchd_jepsen::{Cluster, DEADLINE, Flow, Impairment, Layout, Proxy, eventually};

use crate::support::*;

const WRITE: &str = "UPDATE t SET v = v || '.'";

async fn ranges(cluster: &Cluster) -> Vec<Value> {
    cluster.status().await.unwrap()["tables"][0]["ranges"].as_array().unwrap().clone()
}

async fn starts(cluster: &Cluster) -> Value {
    ranges(cluster).await.iter().map(|range| range["start"][0].clone()).collect()
}

fn holders(range: &Value) -> Vec<String> {
    let names = [&range["owner"]].into_iter().chain(range["standbys"].as_array().unwrap());
    names.map(|name| name.as_str().unwrap().to_owned()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn open_watches_and_old_cursors_go_on_through_splits_moves_merges_and_drains() {
    let layout = Layout { coordinator_flags: &["--copies", "1"], ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let mut from_the_start = Consumer::of_t(&cluster).await;
    let mut watch =
        cluster.command(&["watch", "t", "--text"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut open = Consumer::default();
    let mut read_until = async |events| {
        while open.cursor.is_none() || open.events < events {
            let line = tokio::time::timeout(DEADLINE, lines.next_line()).await.unwrap();
            open.apply(serde_json::from_str(&line.unwrap().unwrap()).unwrap());
            assert!(open.resyncs.len() <= 1, "{:?}", open.resyncs);
        }
    };
    read_until(0).await;

    let steps: [&[&str]; 8] = [
        &["range", "split", "t", "5"],
        &["range", "move", "t", "1", "node-0"],
        &["range", "move", "t", "5", "node-1"],
        &["range", "merge", "t", "5"],
        &["range", "merge", "t", "11"],
        &["range", "move", "t", "1", "node-2"],
        &["drain", "node-2"],
        &["drain", "node-2", "--undo"],
    ];
    for (done, step) in (1..).zip(steps) {
        let (ran, wrote) = tokio::join!(cluster.lines(step), cluster.sql(WRITE));
        ran.and(wrote).unwrap();
        read_until(40 * done).await;
        match done {
            3 => assert_eq!(
                (starts(&cluster).await, &ranges(&cluster).await[1]["owner"]),
                (json!([null, "5", "11", "21", "31"]), &json!("node-1"))
            ),
            7 => assert!(ranges(&cluster).await.iter().all(|range| holders(range) != ["node-2"])),
            _ => {}
        }
    }
    assert_eq!(starts(&cluster).await, json!([null, "21", "31"]));

    // With one copy of each range, only a drain keeps them served.
    let owner = ranges(&cluster).await[0]["owner"].clone();
    assert!(
        cluster
            .nodes
            .iter_mut()
            .find(|node| owner == node.name)
            .unwrap()
            .terminate()
            .await
            .unwrap()
            .success()
    );
    cluster.sql(WRITE).await.unwrap();
    read_until(360).await;
    assert_eq!((from_the_start.check_t(&cluster).await, from_the_start.events), (vec![], 360));
    let refusal = cluster.lines(&["drain", "nobody"]).await.unwrap_err().to_string();
    assert!(refusal.contains("no node is named") && refusal.contains("node-0"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_table_that_grows_at_its_end_is_spread_and_merges_when_it_shrinks() {
    let layout = Layout {
        coordinator_flags: &["--copies", "1", "--range-size", "64KiB", "--range-rest", "1s"],
        ..Layout::default()
    };
    let cluster =
        settled(postgres_with(&[], &format!("{TABLE_T}; TRUNCATE t")).await, layout).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    cluster
        .sql("INSERT INTO t SELECT id, repeat('x', 200) FROM generate_series(1, 2000) id")
        .await
        .unwrap();
    let spread = async || {
        let ranges = ranges(&cluster).await;
        let small = ranges.iter().all(|range| {
            range["bytes"].as_u64().is_some_and(|bytes| (1..=65_536).contains(&bytes))
        });
        (small && ranges.iter().flat_map(holders).collect::<BTreeSet<_>>().len() == 3)
            .then_some(ranges.len())
    };
    assert!(eventually("the table is spread", spread).await.unwrap() >= 7);
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);

    cluster.sql("DELETE FROM t WHERE id % 100 <> 0").await.unwrap();
    eventually("the ranges have merged", async || {
        (ranges(&cluster).await.len() == 4).then_some(())
    })
    .await
    .unwrap();
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 3980));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_history_halts_until_an_operator_attaches_again() {
    let layout = Layout { node_flags: &["--on-history-loss", "halt"], ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    cluster.kill_members();
    eventually("the slot is dropped", async || {
        cluster.sql("SELECT pg_drop_replication_slot('watchd_postgres')").await.ok()
    })
    .await
    .unwrap();
    cluster.sql(WRITE).await.unwrap();
    cluster.start_members().unwrap();

    let halted = async || {
        cluster.status().await.ok().filter(|status| {
            status["source"]["problem"].to_string().contains("watchd source attach")
        })
    };
    assert_eq!(
        eventually("the reader has halted", halted).await.unwrap()["source"]["histories_lost"],
        0
    );
    assert!(
        cluster
            .lines(&["scan", "t", "--timeout", "1s"])
            .await
            .unwrap_err()
            .to_string()
            .contains("halted")
    );
    cluster.lines(&["source", "attach"]).await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, ["slot_lost"]);
    assert_eq!(cluster.status().await.unwrap()["source"]["histories_lost"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_wal_budget_passes_a_stopped_node_without_the_coordinator_and_costs_no_cursor() {
    let layout = Layout { node_flags: &["--wal-budget", "1MiB"], ..Layout::default() };
    let mut cluster = settled(
        postgres_with(&[], &format!("{TABLE_T}; CREATE TABLE filler (n int)")).await,
        layout,
    )
    .await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let sql = cluster.postgres.client().await.unwrap();
    let reader = cluster.status().await.unwrap()["source"]["reader"].clone();
    let stopped = cluster.nodes.iter().position(|node| reader != node.name).unwrap();
    cluster.coordinators[0].kill();
    cluster.nodes[stopped].kill();
    cluster.sql(WRITE).await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
    cluster.sql("INSERT INTO filler SELECT generate_series(1, 50000)").await.unwrap();
    let within = "SELECT FROM pg_replication_slots WHERE pg_current_wal_flush_lsn() - confirmed_flush_lsn <= 1024 * 1024";
    eventually("the slot is within its budget", async || sql.query_opt(within, &[]).await.unwrap())
        .await
        .unwrap();
    assert!(cluster.nodes.iter().any(|node| node.log().contains("--wal-budget is spent")));

    cluster.start_members().unwrap();
    cluster.sql(WRITE).await.unwrap();
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 80));
    cluster.settled().await.unwrap();
    assert!(cluster.run(&["verify", "t"]).await.unwrap().status.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_corrupt_disk_costs_its_replicas_and_nothing_else() {
    let mut cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    // Opening the store again turns its write-ahead log into table files.
    for _ in 0..2 {
        cluster.start_members().unwrap();
        cluster.settled().await.unwrap();
        cluster.sql(WRITE).await.unwrap();
        cluster.nodes[0].kill();
    }
    let files = std::fs::read_dir(cluster.nodes[0].data_dir.join("store"))
        .unwrap()
        .map(|file| file.unwrap().path());
    for table_file in
        files.filter(|path| path.extension().is_some_and(|extension| extension == "sst"))
    {
        let mut bytes = std::fs::read(&table_file).unwrap();
        bytes[10] ^= 0xff;
        std::fs::write(table_file, bytes).unwrap();
    }
    cluster.start_members().unwrap();
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 80));
    let said = async || {
        cluster
            .settled()
            .await
            .ok()
            .filter(|status| status["nodes"][0]["disk_problem"].to_string().contains("damaged"))
    };
    eventually("the node says so", said).await.unwrap();
    assert!(cluster.run(&["verify", "t"]).await.unwrap().status.success());
}

/// Starts the first node again, with files of at most so many blocks.
fn cramp(cluster: &mut Cluster, blocks: u32) -> tokio::process::Child {
    // A limit on the size of files fails writes as a full disk does, and needs no privilege.
    cluster.nodes[0].kill();
    let node = &cluster.nodes[0];
    let url = cluster.postgres.url();
    let flags = [
        "--postgres",
        &url,
        "--coordinators",
        &cluster.coordinators[0].address,
        "--listen",
        &node.address,
        "--data-dir",
    ];
    let mut cramped = tokio::process::Command::new("sh");
    cramped
        .args([
            "-c",
            &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""),
            "sh",
            WATCHD,
            "node",
        ])
        .args(flags)
        .arg(&node.data_dir);
    cramped.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
}

async fn assert_stops_for_its_disk(cramped: tokio::process::Child) {
    let output = tokio::time::timeout(DEADLINE, cramped.wait_with_output()).await.unwrap().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && log.contains("is full, failing or gone"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_fills_during_a_seed_stops_its_node_too() {
    let layout = Layout { nodes: 1, ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    // Room for the first rows, which go through RocksDB's own log.
    let cramped = cramp(&mut cluster, 6000);
    let large = "CREATE TABLE large (id int PRIMARY KEY, v text);
        INSERT INTO large SELECT id, encode(sha512(int4send(id)), 'base64') FROM generate_series(1, 100000) id;
        ALTER PUBLICATION watchd ADD TABLE large";
    cluster.sql(large).await.unwrap();
    assert_stops_for_its_disk(cramped).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_stops_its_node_and_nothing_else() {
    let mut cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let cramped = cramp(&mut cluster, 512);
    cluster.settled().await.unwrap();

    for _ in 0..20 {
        cluster.sql("UPDATE t SET v = repeat(md5(v), 50)").await.unwrap();
    }
    assert_stops_for_its_disk(cramped).await;
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 800));
    cluster.start_members().unwrap();
    cluster.settled().await.unwrap();
    assert!(cluster.run(&["verify", "t"]).await.unwrap().status.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_reader_that_wakes_harms_nothing() {
    let cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let before = cluster.status().await.unwrap()["source"].clone();
    let reader = cluster.nodes.iter().find(|node| before["reader"] == node.name).unwrap();
    for signal in [Signal::STOP, Signal::CONT] {
        reader.signal(signal).unwrap();
        cluster.sql(WRITE).await.unwrap();
        assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
    }
    let after = cluster.settled().await.unwrap()["source"].clone();
    assert!(
        after["reader"] != before["reader"]
            && after["history"] == before["history"]
            && consumer.events == 80
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_is_cut_off_from_the_source_is_replaced() {
    let postgres = postgres_with(&[], TABLE_T).await;
    let link = Proxy::to(&format!("127.0.0.1:{}", postgres.port())).await.unwrap();
    let direct = postgres.url();
    let url = format!("postgres://postgres@{}/postgres", link.address);
    let cluster = Cluster::start_on(
        Path::new(WATCHD),
        postgres,
        &url,
        Layout { nodes: 1, ..Layout::default() },
    )
    .unwrap();
    let mut consumer = Consumer::of_t(&cluster).await;
    let root = tempfile::tempdir().unwrap();
    let flags = ["node", "--postgres", &direct, "--coordinators", &cluster.coordinators[0].address];
    let mut other = watchd_jepsen::Process::new(
        Path::new(WATCHD),
        root.path(),
        "other",
        watchd_jepsen::free_address(),
        flags.map(String::from).into(),
    );
    other.start().unwrap();
    eventually("it has joined", async || other.is_ready().await.then_some(())).await.unwrap();

    link.block(true);
    cluster.sql(WRITE).await.unwrap();
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 40));
    assert_eq!(cluster.status().await.unwrap()["source"]["reader"], other.address);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_reader_that_is_slow_to_connect_to_a_distant_source_keeps_its_role() {
    let postgres = postgres_with(&[], TABLE_T).await;
    let link = Proxy::to(&format!("127.0.0.1:{}", postgres.port())).await.unwrap();
    let url = format!("postgres://postgres@{}/postgres", link.address);
    let layout = Layout { nodes: 2, ..Layout::default() };
    let cluster = Cluster::start_on(Path::new(WATCHD), postgres, &url, layout).unwrap();
    let mut consumer = Consumer::of_t(&cluster).await;
    cluster.settled().await.unwrap();
    let client = cluster.client().await.unwrap();
    let reader = client.link().topology().reader.clone();

    link.impair(Flow::FromTarget, Impairment::Delay(Duration::from_millis(200)));
    let disconnect = "SELECT pg_terminate_backend(active_pid, 60000) FROM pg_replication_slots";
    cluster.sql(disconnect).await.unwrap();
    cluster.sql(WRITE).await.unwrap();
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 40));
    assert_eq!(client.link().topology().reader, reader);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn hundreds_of_splits_and_merges_in_a_row_leave_the_nodes_fed() {
    let layout =
        Layout { nodes: 2, coordinator_flags: &["--range-rest", "20s"], ..Layout::default() };
    let cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let client = cluster.client().await.unwrap();
    let reader = client.link().topology().reader.clone();
    let view = client.view::<serde::de::IgnoredAny>("t").await.unwrap();
    cut_t_in_a_thousand(&client).await;
    for left in [900, 700] {
        let has_merged = async || {
            cluster.sql(WRITE).await.unwrap();
            view.read(watchd_sdk::Fresh::Linearizable).await.unwrap();
            (client.link().topology().assignments().count() < left).then_some(())
        };
        eventually("the empty ranges merge", has_merged).await.unwrap();
    }
    // Nodes that hear nothing have the reader replaced.
    assert_eq!(client.link().topology().reader, reader);
}
