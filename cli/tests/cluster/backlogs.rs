//! The reader finds that partitions or tables have moved while it has yet to read earlier writes to them.

use watchd_jepsen::{Layout, eventually};
use watchd_sdk::{Cause, Change, Event, Selection, Signal};

use crate::health::Paused;
use crate::stale_columns::present_cursor;
use crate::support::*;

const TABLES: &str = "
    CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
    CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (20);
    CREATE TABLE stage (id int PRIMARY KEY);
    INSERT INTO t VALUES (1), (11);
    CREATE TABLE other (id int PRIMARY KEY);
    CREATE PUBLICATION watchd FOR ALL TABLES";

/// Runs both while the stream stands still, with a check of the catalog after each. Returns the
/// changes that a plain watch gets before its resync, and the cause of that.
async fn changes_before_the_resync(write: &str, ddl: &str) -> (Vec<Change>, Cause) {
    let cluster = cluster_with(TABLES).await;
    let client = cluster.client().await.unwrap();
    let table = Selection::table("t");
    let mut watch = client.resume([table.clone()], &present_cursor(&client, &table).await).unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let walsender = "SELECT active_pid FROM pg_replication_slots WHERE NOT temporary";
    let walsender = Paused::new(sql.query_one(walsender, &[]).await.unwrap().get(0));
    for (number, step) in [write, ddl].into_iter().enumerate() {
        cluster
            .sql(&format!("{step}; CREATE TABLE mark_{number} (id int PRIMARY KEY)"))
            .await
            .unwrap();
        // Any change of the topology brings a check.
        let key = number.to_string();
        cluster.run(&["range", "split", "other", &key, "--timeout", "1s"]).await.unwrap();
        let mark = watchd_sdk::TableName::new("public", format!("mark_{number}"));
        let is_listed = async || client.link().topology().tables.contains_key(&mark).then_some(());
        eventually("the catalog has been checked", is_listed).await.unwrap();
    }
    drop(walsender);

    let now = client.barrier().await.unwrap();
    let mut changes = Vec::new();
    loop {
        match watch.next().await.unwrap() {
            Signal::Event(Event { change, .. }) => changes.push(change),
            Signal::Resync(_, cause) => return (changes, cause),
            Signal::Progress(cursor) => assert!(cursor.version() < now, "only {changes:?}"),
            _ => {}
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_from_before_an_attach_are_no_events() {
    let attach = "ALTER TABLE t ATTACH PARTITION stage FOR VALUES FROM (20) TO (30)";
    let (changes, _) = changes_before_the_resync("INSERT INTO stage VALUES (21)", attach).await;
    assert!(changes.is_empty(), "{changes:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_from_before_a_drop_are_not_passed_over() {
    let (_, cause) =
        changes_before_the_resync("INSERT INTO low VALUES (2)", "DROP TABLE low").await;
    assert!(cause.detail.contains("a partition was written"), "{cause:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_truncate_of_the_partition_that_stays_is_not_the_tables() {
    let (changes, _) = changes_before_the_resync("TRUNCATE high", "DROP TABLE low").await;
    assert!(changes.is_empty(), "{changes:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_to_a_table_from_before_it_took_the_name_are_no_events() {
    let swap = "DROP TABLE t; ALTER TABLE stage RENAME TO t";
    let (changes, _) = changes_before_the_resync("INSERT INTO stage VALUES (21)", swap).await;
    assert!(changes.is_empty(), "{changes:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_replay_that_cannot_place_a_dropped_partitions_writes_is_a_gap() {
    let layout = Layout { nodes: 2, ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLES).await, layout).await;
    let client = cluster.client().await.unwrap();
    let events = Selection::table("t").events_only();
    let cursor = present_cursor(&client, &events).await;
    let reader = client.link().topology().reader.clone().unwrap().node;
    let behind = cluster.nodes.iter().position(|node| reader != node.name).unwrap();
    cluster.nodes[behind].kill();
    for step in ["INSERT INTO low VALUES (2)", "DROP TABLE low"] {
        cluster.sql(step).await.unwrap();
        cluster.succeed(&["scan", "t"]).await.unwrap();
    }
    cluster.nodes[1 - behind].kill();
    cluster.nodes[behind].start().unwrap();
    cluster.succeed(&["scan", "t"]).await.unwrap();

    let now = client.barrier().await.unwrap();
    let mut watch = client.resume([events], &cursor).unwrap();
    loop {
        match watch.next().await.unwrap() {
            Signal::Resync(_, cause) => {
                break assert!(cause.detail.contains("replay"), "{cause:?}");
            }
            Signal::Progress(cursor) => assert!(cursor.version() < now, "the insert is lost"),
            _ => {}
        }
    }
}
