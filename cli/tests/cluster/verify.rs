//! `watchd verify`, and rows compared where the catalog cannot tell.

use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use rocksdb::{DB, IteratorMode, Options};
use tonic::{Status, Streaming};
use watchd_jepsen::{DEADLINE, Layout, eventually};
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{Lsn, Topology, Version, pb};
use watchd_sdk::{Client, Signal};

use crate::support::*;

/// Changes the first row of a stopped node's store, drops the second, and returns their ids.
fn corrupt(data_dir: &Path) -> [u8; 2] {
    let db =
        DB::open_cf(&Options::default(), data_dir.join("store"), ["rows", "log", "stash", "index"])
            .unwrap();
    let rows = db.cf_handle("rows").unwrap();
    let found: Vec<_> =
        db.iterator_cf(rows, IteratorMode::Start).take(2).map(Result::unwrap).collect();
    let mut cells = found[0].1.to_vec();
    *cells.last_mut().unwrap() = b'!';
    db.put_cf(rows, &found[0].0, cells).unwrap();
    db.delete_cf(rows, &found[1].0).unwrap();
    [0, 1].map(|row| *found[row].0.last().unwrap())
}

/// Joins the feed as a node does that knows no newer topology, and waits for the first message.
async fn subscribe(
    client: &Client,
    topology: &Topology,
) -> Result<Streaming<pb::FeedResponse>, Status> {
    let request = Some(pb::feed_request::Request::Subscribe(pb::Subscribe {
        node: "cut-off".into(),
        reader_epoch: topology.reader.as_ref().unwrap().epoch,
        after: Some(Version { history: topology.history(), lsn: Lsn(0) }.into()),
        revision: topology.revision,
        ..Default::default()
    }));
    let requests = futures::stream::iter([pb::FeedRequest { request, is_idle: None }])
        .chain(futures::stream::pending());
    let channel = client.link().channel(topology.reader_address().unwrap())?;
    let mut feed = PeerServiceClient::new(channel).feed(requests).await?.into_inner();
    feed.message().await?;
    Ok(feed)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_has_not_heard_of_a_repair_stays_below_its_seed() {
    let cluster = cluster_with(TABLE_T).await;
    let client = cluster.client().await.unwrap();
    let join = async || {
        let topology = client.link().topology();
        Some((subscribe(&client, &topology).await.ok()?, topology))
    };
    let joined = client.scan("t").await.unwrap().version();
    let (mut feed, stale) = eventually("the feed is joined", join).await.unwrap();
    let ranges = vec![stale.assignments().next().unwrap().id.0];
    let repair = pb::operate_request::Operation::Repair(pb::Repair { ranges });
    watchd_net::cluster::operate(client.link(), repair).await.unwrap();

    let last = async {
        let mut through = joined.lsn.0;
        loop {
            match feed.message().await {
                Ok(message) => through = through.max(message.unwrap().through),
                Err(status) => return (through, status),
            }
        }
    };
    let (through, status) = tokio::time::timeout(DEADLINE, last).await.unwrap();
    assert!(status.message().contains("has not heard of a repair"), "{status}");
    assert!(subscribe(&client, &stale).await.is_err());

    // A consumer that has come as far as that node could take it.
    cluster.settled().await.unwrap();
    let spans = watchd_proto::Span {
        table: stale.tables.values().next().unwrap().id,
        keys: Default::default(),
    };
    let version = Version { history: stale.history(), lsn: Lsn(through) };
    let cursor =
        watchd_proto::Cursor::new(stale.cluster, version, [("t".parse().unwrap(), spans)].into());
    let lines = cluster
        .lines(&["watch", "t", "--until", "now", "--after", &cursor.to_string()])
        .await
        .unwrap();
    assert!(lines.iter().any(|line| line["reason"] == "repaired"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_is_noticed_by_a_consumer_that_a_void_replica_took_past_the_seed() {
    let cluster = cluster_with(TABLE_T).await;
    let client = cluster.client().await.unwrap();
    let mut consumer = Consumer::of_t(&cluster).await;
    let ranges = vec![client.table("t").await.unwrap().1.ranges.get(&[]).id.0];
    let repair = pb::operate_request::Operation::Repair(pb::Repair { ranges });
    watchd_net::cluster::operate(client.link(), repair).await.unwrap();
    cluster.settled().await.unwrap();
    // As a deposed reader's node would have issued it.
    let past_the_seed = client.scan("t").await.unwrap().version().lsn;
    let before: watchd_sdk::Cursor = consumer.cursor.unwrap().parse().unwrap();
    consumer.cursor = Some(before.at(past_the_seed).to_string());
    assert_eq!(consumer.check_t(&cluster).await, ["repaired"]);
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_names_corrupted_rows_under_writes_and_repairs_their_range() {
    let mut cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    cluster.nodes[1].kill();
    let [changed, dropped] = corrupt(&cluster.nodes[1].data_dir);
    cluster.start_members().unwrap();
    cluster.settled().await.unwrap();

    let sql = cluster.postgres.client().await.unwrap();
    let write = async {
        let others = format!(
            "UPDATE t SET v = md5(v) WHERE id % 7 = 0 AND id NOT IN ({changed}, {dropped}); SELECT pg_sleep(0.005)"
        );
        loop {
            sql.batch_execute(&others).await.unwrap();
        }
    };
    let verify = async |flags: &[&str]| {
        let output = cluster.run(&[&["verify"], flags].concat()).await.unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    let check = async {
        let (passed, report) = verify(&["t"]).await;
        assert!(!passed && report.contains("DIFFERENT in 1 of 4 ranges"), "{report}");
        let expected = [
            format!("  key [\"{changed}\"] has other values on node node-1"),
            format!("  key [\"{dropped}\"] is missing on node node-1"),
        ];
        assert_eq!(report.lines().skip(1).collect::<Vec<_>>(), expected);
        assert!(verify(&["--repair"]).await.0);
        cluster.settled().await.unwrap();
        let (passed, report) = verify(&[]).await;
        assert!(
            passed && report.contains("equal") && report.contains("40 rows, 8 replicas"),
            "{report}"
        );
    };
    tokio::select! { () = check => {}, () = write => {} }
    sql.batch_execute("").await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, ["repaired"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_rewrite_is_routine_also_while_a_node_is_down() {
    let mut cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let reader = cluster.status().await.unwrap()["source"]["reader"].clone();
    cluster.nodes.iter_mut().find(|node| reader != node.name).unwrap().kill();
    cluster.sql("VACUUM FULL t").await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
    cluster
        .sql("ALTER TABLE t ALTER v TYPE text USING v || CASE id WHEN 40 THEN '!' ELSE '' END")
        .await
        .unwrap();
    assert_eq!(consumer.check_t(&cluster).await, ["schema_changed"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_waits_for_its_repair_shows_no_progress_while_its_range_and_the_reader_move() {
    /// Only a wrong answer could come in this time.
    const QUIET: Duration = Duration::from_secs(2);
    let layout = Layout { nodes: 2, coordinator_flags: &["--copies", "1"], ..Layout::default() };
    let cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let reader = cluster.status().await.unwrap()["source"]["reader"].clone();
    let reader = reader.as_str().unwrap();
    let other = &cluster.nodes.iter().find(|node| node.name != reader).unwrap().name;
    cluster.lines(&["drain", other]).await.unwrap();
    let mut first_key = Consumer::default();
    let watch = ["watch", "t", "--text", "--prefix", "1", "--until"];
    let lines = cluster.lines(&[&watch[..], &["now"]].concat()).await.unwrap();
    lines.into_iter().for_each(|line| first_key.apply(line));

    // The repair waits for every open writer.
    let writer = cluster.postgres.client().await.unwrap();
    writer.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    let pid: i32 = writer.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
    cluster.sql("ALTER TABLE t ALTER v TYPE text USING upper(v)").await.unwrap();
    let barrier = cluster.client().await.unwrap().barrier().await.unwrap().to_string();
    let named = async || {
        let nodes = cluster.status().await.ok()?["nodes"].to_string();
        nodes.contains(&format!("PostgreSQL pid {pid}")).then_some(())
    };
    eventually("status names the writer", named).await.unwrap();

    let resume = [&watch[..], &[&barrier, "--after", first_key.cursor.as_ref().unwrap()]].concat();
    cluster.lines(&["drain", other, "--undo"]).await.unwrap();
    let commit = async {
        let has_moved =
            async || (cluster.status().await.ok()?["source"]["reader"] != reader).then_some(());
        eventually("another node is the reader", has_moved).await.unwrap();
        let passed = tokio::time::timeout(QUIET, cluster.lines(&resume)).await;
        assert!(passed.is_err(), "{passed:?}");
        writer.batch_execute("COMMIT").await.unwrap();
    };
    let drain = ["drain", reader];
    tokio::join!(cluster.lines(&drain), commit).0.unwrap();
    cluster.lines(&resume).await.unwrap().into_iter().for_each(|line| first_key.apply(line));
    assert_eq!(first_key.take_reasons(), ["initial", "schema_changed"]);
    assert_eq!(first_key.rows()[0]["v"], "V1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_always_in_doubt_still_makes_progress() {
    let setup = format!("{TABLE_T}; CREATE TABLE u (); ALTER TABLE t ADD r regclass DEFAULT 'u'");
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = settled(postgres_with(&[], &setup).await, layout).await;
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let mut watch = client.watch(["t"]).unwrap();
    while !matches!(watch.next().await.unwrap(), Signal::Progress(_)) {}
    let touch = "GRANT SELECT ON u TO PUBLIC";
    sql.batch_execute(touch).await.unwrap();
    let keep_touching = async {
        loop {
            sql.batch_execute(touch).await.unwrap();
        }
    };
    let read = async {
        for _ in 0..3 {
            let barrier = client.scan("t").await.unwrap().version();
            loop {
                match watch.next().await.unwrap() {
                    Signal::Progress(cursor) if cursor.version() >= barrier => break,
                    signal => assert!(!matches!(signal, Signal::Resync(..))),
                }
            }
        }
    };
    tokio::select! { read = tokio::time::timeout(DEADLINE, read) => read.unwrap(), () = keep_touching => {} }
}
