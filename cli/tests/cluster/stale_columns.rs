//! A watch resumes on a node that has not heard of the last migration before its cursor.

use serde_json::{Value, json};
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_sdk::{Change, Client, Cursor, Event, Selection, Signal, Watch};

use crate::health::get;
use crate::support::*;

const TABLE: &str = "
    CREATE TABLE t (id int PRIMARY KEY, a text, b text);
    INSERT INTO t VALUES (1, 'first', 'second');
    CREATE PUBLICATION watchd FOR TABLE t";
const SWAP: &str =
    "ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME c TO b";

/// The node at the index was down during [`SWAP`], and still is.
async fn swapped_without_a_node() -> (Cluster, Client, usize) {
    let layout = Layout { nodes: 2, ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE).await, layout).await;
    let client = cluster.client().await.unwrap();
    let reader = client.link().topology().reader.clone().unwrap().node;
    let behind = cluster.nodes.iter().position(|node| reader != node.name).unwrap();
    cluster.nodes[behind].kill();
    cluster.sql(SWAP).await.unwrap();
    (cluster, client, behind)
}

pub async fn present_cursor(client: &Client, selection: &Selection) -> Cursor {
    let now = client.barrier().await.unwrap();
    let mut watch = client.watch([selection.clone()]).unwrap();
    loop {
        match watch.next().await.unwrap() {
            Signal::Progress(cursor) if cursor.version() >= now => return cursor,
            _ => {}
        }
    }
}

pub async fn next_written_row(watch: &mut Watch) -> Value {
    loop {
        match watch.next().await.unwrap() {
            Signal::Event(Event { change: Change::Update(new) | Change::Insert(new), .. }) => {
                return Value::from_iter(new.row.columns());
            }
            Signal::Resync(_, cause) => panic!("{cause:?}"),
            _ => {}
        }
    }
}

async fn await_watches(cluster: &Cluster, node: usize, count: usize) {
    let are_open = async || {
        let metrics = get(&cluster.nodes[node].address, "/metrics").await;
        metrics.contains(&format!("watchd_node_watches {count}\n")).then_some(())
    };
    eventually("the watches are open", are_open).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_tells_no_columns_until_it_has_reached_the_cursor() {
    let (mut cluster, client, behind) = swapped_without_a_node().await;
    let whole = Selection::table("t");
    let filtered = Selection::table("t").where_eq("a", "new");
    let cursors = [present_cursor(&client, &whole).await, present_cursor(&client, &filtered).await];
    cluster.sql("UPDATE t SET a = 'new'").await.unwrap();

    // With no source, the node stays behind until both watches are open.
    cluster.nodes[1 - behind].kill();
    cluster.postgres.stop().await.unwrap();
    cluster.nodes[behind].start().unwrap();
    let resume = |(selection, cursor)| client.resume([selection], cursor).unwrap();
    let watches = Vec::from_iter([whole, filtered].into_iter().zip(&cursors).map(resume));
    await_watches(&cluster, behind, 2).await;
    cluster.postgres.resume().await.unwrap();
    for mut watch in watches {
        assert_eq!(
            next_written_row(&mut watch).await,
            json!({"id": "1", "a": "new", "b": "first"})
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_that_ended_below_the_cursor_tells_no_columns() {
    let (mut cluster, client, behind) = swapped_without_a_node().await;
    let patched = Selection::table("t").patch();
    let cursor = present_cursor(&client, &patched).await;
    cluster.nodes[1 - behind].kill();
    let drop_slot = "SELECT pg_drop_replication_slot('watchd_postgres')";
    eventually("the slot is dropped", async || cluster.sql(drop_slot).await.ok()).await.unwrap();

    // The new history's slot waits for this transaction, and so does the repair.
    let writer = cluster.postgres.client().await.unwrap();
    writer.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    cluster.nodes[behind].start().unwrap();
    let has_ended =
        async || (client.link().topology().history() > cursor.version().history).then_some(());
    eventually("a new history has begun", has_ended).await.unwrap();
    let mut watch = client.resume([patched], &cursor).unwrap();
    await_watches(&cluster, behind, 1).await;
    cluster.nodes[1 - behind].start().unwrap();
    drop(writer);
    let table = loop {
        if let Signal::Schema(table) = watch.next().await.unwrap() {
            break table;
        }
    };
    assert_eq!(Vec::from_iter(table.columns().map(|(name, _)| name)), ["id", "b", "a"]);
}
