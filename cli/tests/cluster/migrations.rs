//! What a schema change costs while an unrelated transaction is open, which any read of the source waits for.

use watchd_jepsen::{Cluster, DEADLINE, Layout, eventually};
use watchd_sdk::{Change, Client, Cursor, Fresh, Selection, Signal};

use crate::patched::Patched;
use crate::stale_columns::present_cursor;
use crate::support::*;

const TABLES: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TABLE t (id int PRIMARY KEY, v text, m mood);
    INSERT INTO t SELECT id, 'v' || id, 'glad' FROM generate_series(1, 40) id;
    UPDATE t SET m = 'sad' WHERE id % 10 = 0;
    CREATE TABLE numbers (id int PRIMARY KEY);
    CREATE TABLE parts (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE part_0 PARTITION OF parts FOR VALUES FROM (0) TO (10);
    CREATE PUBLICATION watchd FOR ALL TABLES";

async fn open_writer(cluster: &Cluster) -> tokio_postgres::Client {
    let writer = cluster.postgres.client().await.unwrap();
    writer.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    writer
}

async fn assert_equal(cluster: &Cluster, patched: &Patched, table: &str) {
    let sql = cluster.postgres.client().await.unwrap();
    let source = select(&sql, &format!("SELECT * FROM {table} ORDER BY id")).await;
    assert_eq!(cluster.lines(&["scan", table, "--text"]).await.unwrap(), source);
    assert_eq!(patched.rows(), sorted(source));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_alter_a_truncate_and_a_new_partition_wait_for_nothing() {
    let cluster = cluster_with(TABLES).await;
    let client = cluster.client().await.unwrap();
    let _writer = open_writer(&cluster).await;
    for (table, alters, step) in [
        (
            "t",
            1,
            "ALTER TABLE t ADD n int NOT NULL DEFAULT 7; UPDATE t SET n = 9 WHERE id = 1; ALTER TABLE t ALTER n DROP DEFAULT",
        ),
        ("t", 1, "ALTER TABLE t RENAME v TO w"),
        (
            "t",
            2,
            "DELETE FROM t WHERE id = 2; ALTER TABLE t DROP m; UPDATE t SET w = 'x'; ALTER TABLE t RENAME id TO pk; ALTER TABLE t RENAME pk TO id; ALTER TABLE t DROP w",
        ),
        ("t", 0, "TRUNCATE t; INSERT INTO t VALUES (1, 1)"),
        (
            "numbers",
            0,
            "INSERT INTO numbers VALUES (1); TRUNCATE numbers; INSERT INTO numbers VALUES (2)",
        ),
        (
            "parts",
            0,
            "CREATE TABLE part_1 PARTITION OF parts FOR VALUES FROM (10) TO (20); INSERT INTO parts VALUES (1), (11)",
        ),
        ("parts", 1, "ALTER TABLE parts ADD n text DEFAULT 'n'"),
        ("parts", 0, "TRUNCATE parts; INSERT INTO parts VALUES (12)"),
    ] {
        let mut patched = Patched::of(&client, table).await;
        cluster.sql(step).await.unwrap();
        let cost = patched.catch_up(&client, table).await;
        assert_eq!(
            (cost.alters, cost.rows, cost.repairs, cost.resyncs),
            (alters, 0, vec![], vec![]),
            "{step}"
        );
        assert_equal(&cluster, &patched, table).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn events_on_both_sides_of_a_dropped_column_have_their_own_columns() {
    let cluster = cluster_with(TABLES).await;
    let client = cluster.client().await.unwrap();
    let mut watch = client.watch([Selection::table("t").patch()]).unwrap();
    while !matches!(watch.next().await.unwrap(), Signal::Progress(_)) {}
    let around = "UPDATE t SET v = 'a' WHERE id = 1; ALTER TABLE t DROP v; UPDATE t SET m = 'sad' WHERE id = 1";
    cluster.sql(around).await.unwrap();
    let mut rows = Vec::new();
    while rows.len() < 2 {
        if let Signal::Event(event) = watch.next().await.unwrap()
            && let Change::Update(new) = event.change
        {
            rows.push(serde_json::Value::from_iter(new.row.columns()).to_string());
        }
    }
    assert_eq!(rows, [r#"{"id":"1","m":"glad","v":"a"}"#, r#"{"id":"1","m":"sad"}"#]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_stays_readable_while_its_repair_waits_and_only_the_differences_are_sent() {
    let cluster = cluster_with(TABLES).await;
    let client = cluster.client().await.unwrap();
    let mut patched = Patched::of(&client, "t").await;
    let any = async || {
        let mut scan = client.scan_with("t", Fresh::Any).await.unwrap();
        let mut rows = Vec::new();
        while let Some(row) = scan.next().await.unwrap() {
            rows.push(format!("{row:?}"));
        }
        rows
    };
    let before = any().await;
    let writer = open_writer(&cluster).await;
    cluster
        .sql("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'; UPDATE t SET v = 'later' WHERE id < 4")
        .await
        .unwrap();

    let names_the_wait = async || {
        assert_eq!(any().await, before);
        let fresh = cluster.run(&["scan", "t", "--timeout", "1s"]).await.unwrap();
        let told = assert_refused(fresh, &[]);
        (told.contains("is being repaired") && told.contains("PostgreSQL pid")).then_some(())
    };
    eventually("a fresh read names what it waits for", names_the_wait).await.unwrap();

    drop(writer);
    let cost = patched.catch_up(&client, "t").await;
    assert_eq!((cost.repairs, cost.rows, cost.resyncs), (vec!["schema_changed"], 4, vec![]));
    assert_equal(&cluster, &patched, "t").await;
    cluster.settled().await.unwrap();
    cluster.succeed(&["verify", "t"]).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_goes_on_with_its_sender_after_a_lost_connection() {
    // More than the buffers between a node and a consumer hold.
    const ROWS: usize = 4000;
    let table = format!(
        "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE PUBLICATION watchd FOR TABLE t;
         INSERT INTO t SELECT generate_series(1, {ROWS})"
    );
    let layout = Layout { nodes: 2, ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], &table).await, layout).await;
    let client = cluster.client().await.unwrap();
    let patched = Selection::table("t").patch();
    let cursor = present_cursor(&client, &patched).await;
    cluster.sql("ALTER TABLE t ALTER v TYPE varchar USING repeat('x', 10000)").await.unwrap();
    cluster.succeed(&["get", "t", "1"]).await.unwrap();
    cluster.settled().await.unwrap();

    let mut watch = client.resume([patched], &cursor).unwrap();
    while !matches!(watch.next().await.unwrap(), Signal::Repair(_)) {}
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.start_members().unwrap();
    cluster.settled().await.unwrap();
    let mut rows = 0;
    loop {
        match watch.next().await.unwrap() {
            Signal::Row(_) => rows += 1,
            Signal::Resync(_, cause) => panic!("{cause:?} after {rows} rows"),
            Signal::Progress(_) => break,
            _ => {}
        }
    }
    assert_eq!(rows, ROWS);
}

/// The ids of the inserts after `cursor` up to the first resync, and its reason.
async fn inserts_before_a_gap(client: &Client, cursor: &Cursor) -> (Vec<String>, &'static str) {
    let mut watch = client.resume([Selection::table("t").events_only()], cursor).unwrap();
    let mut ids = Vec::new();
    loop {
        match tokio::time::timeout(DEADLINE, watch.next()).await.unwrap().unwrap() {
            Signal::Event(event) => {
                if let Change::Insert(new) = event.change {
                    ids.push(new.row.key()[0].to_owned());
                }
            }
            Signal::Resync(_, cause) => return (ids, cause.reason),
            _ => {}
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn events_go_on_through_repairs_and_all_come_before_a_gap() {
    let cluster = cluster_with(TABLE_T).await;
    let client = cluster.client().await.unwrap();
    let now = async || client.cursor_at(["t"], watchd_proto::time_of(i64::MAX)).await.unwrap();
    let run = async |step: &str| {
        cluster.sql(step).await.unwrap();
        client.scan("t").await.unwrap();
    };
    let start = now().await;
    run(
        "INSERT INTO t VALUES (-1); ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (100)",
    )
    .await;
    run("ALTER TABLE t ALTER v TYPE int USING length(v); INSERT INTO t VALUES (-2, 5); DELETE FROM t WHERE id < 0").await;
    run("ALTER PUBLICATION watchd DROP TABLE t; INSERT INTO t VALUES (-3); ALTER PUBLICATION watchd ADD TABLE t").await;
    let (ids, reason) = inserts_before_a_gap(&client, &start).await;
    assert_eq!((ids.join(" "), reason), ("-1 100 -2".into(), "schema_changed"));

    // A new key ends the table's id, and its log outlives that.
    let start = now().await;
    run("INSERT INTO t VALUES (101, 1), (-4, 1)").await;
    run("UPDATE t SET v = 0 WHERE v IS NULL; ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v, id)").await;
    let (ids, reason) = inserts_before_a_gap(&client, &start).await;
    assert_eq!((ids.join(" "), reason), ("101 -4".into(), "schema_changed"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_last_events_of_an_ended_id_come_from_the_replica_that_has_them() {
    let mut cluster = cluster_with(TABLE_T).await;
    let client = cluster.client().await.unwrap();
    let start = client.cursor_at(["t"], watchd_proto::time_of(i64::MAX)).await.unwrap();
    let topology = client.link().topology();
    let (_, table) = client.table("t").await.unwrap();
    let reader = &topology.reader.as_ref().unwrap().node;
    let owner = table.ranges.values().map(|it| &it.replicas[0]).find(|it| *it != reader).unwrap();
    let owner = cluster.nodes.iter().position(|node| node.name == *owner).unwrap();

    // The id ends within the owner's lease, so that watches ask it first ever after.
    cluster.nodes[owner].kill();
    cluster.sql("INSERT INTO t VALUES (101, 'a'), (-4, 'b')").await.unwrap();
    client.scan("t").await.unwrap();
    cluster.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v, id)").await.unwrap();
    let has_ended = async || client.link().topology().ended_by_id(table.id).map(drop);
    eventually("the id has ended", has_ended).await.unwrap();
    cluster.nodes[owner].start().unwrap();
    cluster.settled().await.unwrap();

    let (ids, reason) = inserts_before_a_gap(&client, &start).await;
    assert_eq!((ids.join(" "), reason), ("101 -4".into(), "schema_changed"));
}
