//! Slow consumers, crowds, and a catalog that is larger than a message.

use futures::future::join_all;
use watchd_jepsen::{Layout, eventually};
use watchd_proto::pb::data_service_client::DataServiceClient;
use watchd_proto::{Span, pb};
use watchd_sdk::{Client, Signal, Watch};

use crate::support::*;

const ROWS: usize = 500;

/// Counts rows and events until the watch has passed a barrier.
async fn count(client: &Client, watch: &mut Watch) -> usize {
    let barrier = client.barrier().await.unwrap();
    let mut count = 0;
    loop {
        match watch.next().await.unwrap() {
            Signal::Resync(_, cause) => assert_eq!(cause.reason, "initial"),
            Signal::Row(_) | Signal::Event(_) => count += 1,
            Signal::Progress(cursor) if cursor.version() >= barrier => return count,
            _ => {}
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_consumer_that_stops_holds_nobody_up_and_a_crowd_never_reaches_postgresql() {
    let setup =
        format!("{TABLE_T}; INSERT INTO t SELECT id, 'v' FROM generate_series(41, {ROWS}) id");
    let cluster =
        settled(postgres_with(&[("log_statement", "all")], &setup).await, Default::default()).await;
    // On one connection, where it could do the most harm.
    let client = cluster.client().await.unwrap();
    let mut stopped = client.watch(["t"]).unwrap();
    let mut eager = client.watch(["t"]).unwrap();
    assert_eq!(
        (count(&client, &mut stopped).await, count(&client, &mut eager).await),
        (ROWS, ROWS)
    );
    let reads_of_t = || cluster.postgres.log().matches("\"public\".\"t\"").count();
    let seeding = reads_of_t();

    // Far more than the stopped watch's queues and windows hold.
    for _ in 0..30 {
        cluster.sql("UPDATE t SET v = repeat(md5(v), 56)").await.unwrap();
        assert_eq!(count(&client, &mut eager).await, ROWS);
    }
    cluster.sql("UPDATE t SET v = 'short'").await.unwrap();
    client.scan("t").await.unwrap();
    let crowd =
        (0..300).map(|_| async { client.scan("t").await.unwrap().next().await.unwrap().unwrap() });
    assert!(join_all(crowd).await.iter().all(|row| row.text("v") == Some("short")));
    assert!(seeding > 0 && reads_of_t() == seeding);
    assert_eq!(count(&client, &mut stopped).await, 31 * ROWS);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_crowd_past_the_limit_of_snapshots_is_admitted_in_turn() {
    const SNAPSHOTS_MAX: usize = 1024;
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let client = cluster.client().await.unwrap();
    let mut watch = client.watch(["t"]).unwrap();
    assert_eq!(count(&client, &mut watch).await, 40);
    let table = client.link().topology().tables.values().next().unwrap().id;
    let request = pb::SnapshotRequest {
        spans: vec![Span { table, keys: Default::default() }.into(); 100],
        at_least: Some(client.barrier().await.unwrap().into()),
        ..Default::default()
    };
    // With so small a window, each of these stops inside its snapshot.
    let endpoint = watchd_proto::transport::endpoint(&cluster.nodes[0].address).unwrap();
    let channel = endpoint.initial_stream_window_size(1).connect().await.unwrap();
    let mut data = DataServiceClient::new(channel);
    let mut stopped = Vec::new();
    let refusal = loop {
        match data.snapshot(request.clone()).await {
            Ok(snapshot) => stopped.push(snapshot),
            Err(refusal) => break refusal,
        }
        assert!(stopped.len() <= SNAPSHOTS_MAX);
    };
    assert_eq!((refusal.code(), stopped.len()), (tonic::Code::ResourceExhausted, SNAPSHOTS_MAX));
    cluster.sql("UPDATE t SET v = 'new'").await.unwrap();
    assert_eq!(count(&client, &mut watch).await, 40);

    // All of the crowd passes through one place.
    stopped.pop();
    let crowd =
        (0..20).map(|_| async { client.scan("t").await.unwrap().next().await.unwrap().unwrap() });
    assert!(join_all(crowd).await.iter().all(|row| row.text("v") == Some("new")));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_topology_larger_than_a_message_arrives_and_tables_past_the_limit_are_refused() {
    let columns: String =
        (0..1500).map(|column| format!(", a_rather_long_name_for_column_{column} int")).collect();
    let tables: String = (10..38)
        .map(|table| format!("CREATE TABLE wide{table} (id int PRIMARY KEY{columns});"))
        .collect();
    let layout = Layout { nodes: 1, ..Default::default() };
    let postgres =
        postgres_with(&[], &format!("{tables} CREATE PUBLICATION watchd FOR ALL TABLES")).await;
    let cluster =
        watchd_jepsen::Cluster::start(std::path::Path::new(WATCHD), postgres, layout).unwrap();
    let client = cluster.client().await.unwrap();
    let listed =
        async || Some(client.link().topology()).filter(|topology| topology.tables.len() == 26);
    let topology = eventually("the tables are listed", listed).await.unwrap();
    assert!(topology.tables.values().map(|table| table.fingerprint.len()).sum::<usize>() > 4 << 20);
    let status = cluster.status().await.unwrap();
    assert!(status["tables"][27]["problem"].to_string().contains("limit of 40000 columns"));
}
