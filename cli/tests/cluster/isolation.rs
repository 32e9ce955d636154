//! One table's large transactions, large rows and stalled clients, and what they cost the others.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use watchd_jepsen::{Cluster, DEADLINE, Layout, eventually};
use watchd_sdk::{Change, Client, Cursor, Error, Signal};

use crate::support::*;

const TABLES: &str = "
    CREATE TABLE t (id int PRIMARY KEY, v text);
    ALTER TABLE t ALTER v SET STORAGE EXTERNAL;
    INSERT INTO t SELECT id, 'v' FROM generate_series(1, 40) id;
    CREATE TABLE small (id int PRIMARY KEY, v text);
    INSERT INTO small VALUES (1, 'a');
    CREATE PUBLICATION watchd FOR TABLE t, small";
const ONE_NODE: Layout =
    Layout { coordinators: 1, nodes: 1, coordinator_flags: &[], node_flags: &[] };

/// Each event through a barrier, with its ordinal.
async fn events_after(client: &Client, cursor: &Cursor) -> Vec<(u64, String)> {
    let barrier = client.barrier().await.unwrap();
    let mut watch = client.resume(["t"], cursor).unwrap();
    let mut events = Vec::new();
    loop {
        match tokio::time::timeout(DEADLINE, watch.next()).await.unwrap().unwrap() {
            Signal::Event(event) => {
                let (Change::Insert(record) | Change::Update(record)) = event.change else {
                    panic!()
                };
                events.push((event.ordinal, record.row.key().concat()));
            }
            Signal::Progress(cursor) if cursor.version() >= barrier => return events,
            Signal::Resync(_, cause) => panic!("{cause:?}"),
            _ => {}
        }
    }
}

async fn cursor_of(client: &Client) -> Cursor {
    let mut watch = client.watch(["t"]).unwrap();
    loop {
        if let Signal::Progress(cursor) = watch.next().await.unwrap() {
            return cursor;
        }
    }
}

async fn streamed_transactions(cluster: &Cluster) -> i64 {
    let sql = cluster.postgres.client().await.unwrap();
    let query = "SELECT coalesce(sum(stream_txns), 0)::int8 FROM pg_stat_replication_slots";
    sql.query_one(query, &[]).await.unwrap().get(0)
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_streamed_transaction_rolls_back_is_never_seen_and_takes_no_ordinal() {
    let cluster = cluster_with(TABLES).await;
    let client = cluster.client().await.unwrap();
    let cursor = cursor_of(&client).await;
    let writer = cluster.postgres.client().await.unwrap();
    let many = |first: u32| {
        format!(
            "INSERT INTO t SELECT id, repeat('x', 500) FROM generate_series({first}, {first} + 3999) id"
        )
    };
    // PostgreSQL reports no rollback for the second, which it has read back from its disk.
    let large = "INSERT INTO t VALUES (100, repeat('x', 10000000))";
    for (work, end) in [
        (format!("BEGIN; {}", many(10_000)), "ROLLBACK"),
        (format!("BEGIN; {}; SAVEPOINT s; {}", many(20_000), many(30_000)), "ROLLBACK TO s"),
        (
            format!("RELEASE s; SAVEPOINT s; {large}"),
            "ROLLBACK TO s; UPDATE t SET v = 'w' WHERE id = 1; COMMIT",
        ),
    ] {
        writer.batch_execute(&work).await.unwrap();
        client.barrier().await.unwrap();
        assert_eq!(events_after(&client, &cursor).await, []);
        writer.batch_execute(end).await.unwrap();
    }
    let keys = (20_000..24_000).chain([1]).map(|id| id.to_string());
    assert!(events_after(&client, &cursor).await == Vec::from_iter((0..).zip(keys)));
    let has_streamed = async || (streamed_transactions(&cluster).await >= 2).then_some(());
    eventually("PostgreSQL has streamed both", has_streamed).await.unwrap();
    cluster.succeed(&["verify", "t"]).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_streamed_transaction_may_change_its_table_in_another_encoding() {
    let postgres =
        postgres_with(&[], "CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
            .await;
    let url = format!("{}/latin", postgres.url().rsplit_once('/').unwrap().0);
    let (sql, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    sql.batch_execute(TABLES).await.unwrap();
    let cluster = Cluster::start_on(WATCHD.as_ref(), postgres, &url, ONE_NODE).unwrap();
    cluster.settled().await.unwrap();
    let migration =
        "TRUNCATE t; INSERT INTO t SELECT id, repeat('é', 300) FROM generate_series(1, 4000) id;
                     ALTER TABLE t ADD n int DEFAULT 7; UPDATE t SET n = 8 WHERE id > 100;
                     ALTER TABLE t RENAME v TO ü; DELETE FROM t WHERE id % 2 = 0";
    let client = cluster.client().await.unwrap();
    let mut patched = crate::patched::Patched::of(&client, "t").await;
    sql.batch_execute(migration).await.unwrap();
    let cost = patched.catch_up(&client, "t").await;
    assert_eq!((cost.alters, cost.repairs, cost.resyncs), (2, vec![], vec![]));
    assert!(patched.rows() == sorted(select(&sql, "SELECT * FROM t").await));
}

/// PostgreSQL describes the table again in each block.
#[tokio::test(flavor = "multi_thread")]
async fn a_column_that_comes_and_goes_in_a_streamed_transaction_loses_no_event() {
    let cluster = settled(postgres_with(&[], TABLES).await, ONE_NODE).await;
    let client = cluster.client().await.unwrap();
    let cursor = cursor_of(&client).await;
    let migration = "ALTER TABLE t ADD passing bigint;
                     INSERT INTO t SELECT id, repeat('x', 500), 1 FROM generate_series(101, 5100) id;
                     ALTER TABLE t DROP passing";
    cluster.sql(migration).await.unwrap();
    assert_eq!(events_after(&client, &cursor).await.len(), 5000);
    cluster.succeed(&["verify", "t"]).await.unwrap();
}

/// Releases before November 2026 fail on it with "could not map filenumber", if they stream it.
#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_that_postgresql_cannot_stream_is_read_at_its_commit() {
    let mut cluster = settled(postgres_with(&[], TABLES).await, ONE_NODE).await;
    cluster.nodes[0].kill();
    let transaction = "BEGIN; SAVEPOINT s; ALTER TABLE t ADD x int; ROLLBACK TO s; CREATE TEMP TABLE scratch (i int);
                       INSERT INTO t SELECT id, repeat('x', 200) FROM generate_series(100, 10000) id;
                       ALTER TABLE t ADD y int; COMMIT";
    cluster.sql(transaction).await.unwrap();
    cluster.nodes[0].start().unwrap();
    assert!(cluster.client().await.unwrap().get("t", 10_000).await.unwrap().value.is_some());
    cluster.succeed(&["verify", "t"]).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_past_the_limit_has_its_table_refused_until_it_is_gone() {
    let layout = Layout { node_flags: &["--max-row-size", "1MiB"], ..ONE_NODE };
    let cluster = settled(postgres_with(&[], TABLES).await, layout).await;
    let client = cluster.client().await.unwrap();
    cluster.sql("UPDATE t SET v = repeat('x', 1048575) WHERE id = 1").await.unwrap();
    assert!(client.get("t", 1).await.unwrap().value.is_some());
    cluster
        .sql("UPDATE t SET v = repeat('x', 1048576) WHERE id = 2; UPDATE small SET v = 'b'")
        .await
        .unwrap();
    let refusal = client.get("t", 2).await.unwrap_err();
    assert!(matches!(refusal, Error::Invalid(_)), "{refusal}");
    assert!(refusal.to_string().contains("more than 1.0 MiB"), "{refusal}");
    assert_eq!(client.get("small", 1).await.unwrap().value.unwrap().text("v"), Some("b"));

    cluster.sql("UPDATE t SET v = 'short' WHERE id = 2").await.unwrap();
    let served = async || client.get("t", 2).await.ok();
    let row = eventually("the table is served again", served).await.unwrap().value.unwrap();
    assert_eq!(row.text("v"), Some("short"));
}

#[tokio::test(flavor = "multi_thread")]
async fn many_tables_have_a_range_each_and_wait_for_a_writer_on_one_walsender() {
    let cluster = cluster_with(TABLES).await;
    let client = cluster.client().await.unwrap();
    let writer = cluster.postgres.client().await.unwrap();
    let blocker = writer.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get::<_, i32>(0);
    writer.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    let names = Vec::from_iter((0..30).map(|number| format!("new_{number}")));
    let create = |name| {
        format!(
            "CREATE TABLE {name} (LIKE t INCLUDING ALL); INSERT INTO {name} TABLE t; ALTER PUBLICATION watchd ADD TABLE {name};"
        )
    };
    cluster.sql(&String::from_iter(names.iter().map(create))).await.unwrap();
    let all_wait = async || {
        let reports = client.link().status().await.ok()?.reports;
        let loads = reports.values().flat_map(|report| &report.loads);
        let waiting = loads.filter(|load| load.activity.contains(&format!("pid {blocker} ")));
        (waiting.count() == names.len()).then_some(())
    };
    eventually("each table names the writer", all_wait).await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    assert_eq!(sql.query("SELECT FROM pg_stat_replication", &[]).await.unwrap().len(), 2);

    writer.batch_execute("COMMIT").await.unwrap();
    for name in &names {
        assert!(client.get(name, 40).await.unwrap().value.is_some());
        assert_eq!(client.table(name).await.unwrap().1.ranges.values().len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_seed_that_waits_for_a_writer_forgets_its_stash_and_loses_nothing() {
    let cluster = settled(postgres_with(&[], TABLES).await, ONE_NODE).await;
    let client = cluster.client().await.unwrap();
    let writer = cluster.postgres.client().await.unwrap();
    writer.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    cluster
        .sql("CREATE TABLE new (LIKE t INCLUDING ALL); ALTER PUBLICATION watchd ADD TABLE new")
        .await
        .unwrap();
    let waits = async || {
        cluster.status().await.ok().filter(|it| it.to_string().contains("open transaction"))
    };
    eventually("the seed waits", waits).await.unwrap();
    cluster
        .sql("INSERT INTO new SELECT id, repeat('x', 1000000) FROM generate_series(1, 20) id")
        .await
        .unwrap();
    let has_trimmed =
        async || cluster.nodes[0].log().contains("until there is a snapshot").then_some(());
    eventually("the stash is trimmed", has_trimmed).await.unwrap();
    writer.batch_execute("UPDATE new SET v = 'y' WHERE id > 1; COMMIT").await.unwrap();
    assert_eq!(client.get("new", 20).await.unwrap().value.unwrap().text("v"), Some("y"));
    cluster.succeed(&["verify", "new"]).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn the_longest_stalled_clients_are_cut_off_and_never_see_a_clean_end() {
    let fill = "INSERT INTO t SELECT id, repeat('x', 1500) FROM generate_series(41, 10000) id";
    let cluster = settled(postgres_with(&[], &format!("{TABLES}; {fill}")).await, ONE_NODE).await;
    let address = &cluster.nodes[0].address;
    let request =
        |path| format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    let mut sockets = Vec::new();
    for _ in 0..100 {
        let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
        socket.write_all(request("/v1/scan?table=t").as_bytes()).await.unwrap();
        sockets.push(socket);
    }
    let cut_off = async || {
        let mut socket = tokio::net::TcpStream::connect(address).await.ok()?;
        socket.write_all(request("/metrics").as_bytes()).await.ok()?;
        let mut metrics = String::new();
        socket.read_to_string(&mut metrics).await.ok()?;
        metrics.contains("watchd_streams_cut_off_total 15\n").then_some(())
    };
    eventually("all but 85 are cut off", cut_off).await.unwrap();
    let client = cluster.client().await.unwrap();
    assert!(client.get("t", 1).await.is_ok());
    // All at once, since one that waited for its turn could reach the limit of a minute.
    let read = async |mut socket: tokio::net::TcpStream| {
        let (mut length, mut tail, mut buffer) = (0, Vec::new(), vec![0; 1 << 16]);
        while let Ok(count @ 1..) = socket.read(&mut buffer).await {
            length += count;
            tail.drain(..tail.len().saturating_sub(8));
            tail.extend_from_slice(&buffer[..count]);
        }
        let is_whole = tail.ends_with(b"\r\n0\r\n\r\n");
        assert_eq!(is_whole, length > 15_000_000);
        is_whole
    };
    let ends = futures::future::join_all(sockets.into_iter().map(read)).await;
    assert_eq!(ends.into_iter().filter(|is_whole| *is_whole).count(), 85);
}
