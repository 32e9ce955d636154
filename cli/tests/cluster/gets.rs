//! Gets of many keys, and fresh reads that write nothing on the source.

use serde_json::{Value, json};
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_sdk::{Client, Error, Fresh, LogPosition, Row};

use crate::support::*;

/// A commit that does not wait for the disk is then visible long before it is flushed.
const SLOW_FLUSH: &[(&str, &str)] = &[("wal_writer_delay", "10s"), ("autovacuum", "off")];

#[derive(serde::Deserialize)]
struct T {
    v: String,
}

fn v_of(row: &Option<Row>) -> Option<&str> {
    row.as_ref().and_then(|row| row.text("v"))
}

async fn over_http(cluster: &Cluster, node: usize, target: &str) -> Value {
    let url = format!("http://{}{target}", cluster.nodes[node].address);
    let mut curl = tokio::process::Command::new("curl");
    let output = curl.args(["--silent", "--noproxy", "*", &url]).output().await.unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

fn barrier_count(client: &Client) -> u64 {
    let metrics = client.metrics();
    let mut lines = metrics.lines();
    let count = lines.find_map(|it| it.strip_prefix("watchd_sdk_barrier_duration_seconds_count "));
    count.unwrap().parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn many_keys_are_read_at_one_version_on_any_node() {
    let cluster = cluster_with(&format!("{TABLE_T}; UPDATE t SET v = '0'")).await;
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let writer = tokio::spawn(async move {
        loop {
            sql.batch_execute("UPDATE t SET v = v::int + 1").await.unwrap();
        }
    });
    for round in 0..30 {
        // In one range, and then in all four.
        for keys in [[2, 99, 1, 2, 3], [40, 99, 1, 25, 15]] {
            let rows = client.get_many("t", keys, Fresh::Any).await.unwrap().value;
            let v = v_of(&rows[0]);
            assert_eq!(Vec::from_iter(rows.iter().map(v_of)), [v, None, v, v, v]);

            let query = String::from_iter(keys.map(|key| format!("&key={key}")));
            let target = format!("/v1/get-many?table=t&fresh=any{query}");
            let rows = over_http(&cluster, round % 3, &target).await["rows"].take();
            let row =
                |id| if id == 99 { Value::Null } else { json!({ "id": id, "v": rows[0]["v"] }) };
            assert_eq!(rows, json!(keys.map(row)));
        }
    }
    writer.abort();

    // More than one message holds, and then more than a get may.
    cluster.sql("UPDATE t SET v = repeat('x', 700000) WHERE id <= 2").await.unwrap();
    let large = client.get_many("t", [1, 2], Fresh::Linearizable).await.unwrap().value;
    assert!(large.iter().all(|row| v_of(row).unwrap().len() == 700_000));
    for (keys, words) in
        [(vec![1; 100], "fewer keys"), (vec![3; 1001], "to 1000"), (vec![], "from 1")]
    {
        let refusal = client.get_many("t", keys, Fresh::Any).await;
        assert!(matches!(&refusal, Err(Error::Invalid(why)) if why.contains(words)), "{words}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_barrier_writes_only_to_flush_a_commit_that_nobody_else_does() {
    let cluster = settled(postgres_with(SLOW_FLUSH, TABLE_T).await, Layout::default()).await;
    let client = cluster.client().await.unwrap();
    let view = client.view::<T>("t").await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    sql.batch_execute("SET synchronous_commit = off").await.unwrap();
    for round in 0..20 {
        sql.batch_execute(&format!("UPDATE t SET v = '{round}'")).await.unwrap();
        let rows = view.read(Fresh::Linearizable).await.unwrap().value;
        assert!(rows.iter().all(|row| row.v == round.to_string()), "round {round}");
    }

    let next_xid = async || select(&sql, "SELECT pg_snapshot_xmax(pg_current_snapshot())").await;
    let writes_nothing = async || {
        let before = next_xid().await;
        for _ in 0..20 {
            view.read(Fresh::Linearizable).await.unwrap();
        }
        (next_xid().await == before).then_some(())
    };
    eventually("twenty barriers take no transaction id", writes_nothing).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_position_stands_in_for_a_barrier_only_on_the_server_that_gave_it() {
    let cluster = settled(postgres_with(SLOW_FLUSH, TABLE_T).await, Layout::default()).await;
    let client = cluster.client().await.unwrap();
    let view = client.view::<T>("t").await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let write = async |v: &str| {
        sql.batch_execute(&format!("UPDATE t SET v = '{v}' WHERE id = 1")).await.unwrap();
        sql.query_one(LogPosition::SQL, &[]).await.unwrap().get::<_, String>(0)
    };
    let read = async |way: usize, position: &str| {
        let fresh = Fresh::Written(position.parse().unwrap());
        match way {
            0 => view.read(fresh).await.unwrap().value.get(1).unwrap().unwrap().v.clone(),
            1 => v_of(&client.get_many("t", [1], fresh).await.unwrap().value[0]).unwrap().into(),
            2 => v_of(&client.scan_with("t", fresh).await.unwrap().next().await.unwrap())
                .unwrap()
                .into(),
            _ => {
                let row =
                    over_http(&cluster, 0, &format!("/v1/get?table=t&key=1&fresh={position}"))
                        .await;
                row["v"].as_str().unwrap().into()
            }
        }
    };

    let position = write("flushed").await;
    for way in 0..2 {
        let takes_none = async || {
            let before = barrier_count(&client);
            assert_eq!(read(way, &position).await, "flushed");
            (barrier_count(&client) == before).then_some(())
        };
        eventually("a read takes no barrier", takes_none).await.unwrap();
    }

    // Only a barrier brings these. The second position is as a restored server would give it.
    sql.batch_execute("SET synchronous_commit = off").await.unwrap();
    for way in 0..4 {
        let position = write(&format!("own {way}")).await;
        assert_eq!(read(way, &position).await, format!("own {way}"));
        write(&format!("other {way}")).await;
        assert_eq!(read(way, "0/1@1769851800.250000").await, format!("other {way}"));
    }
    let refusal = over_http(&cluster, 0, "/v1/get?table=t&key=1&fresh=0/16B3748").await;
    assert!(refusal["error"]["message"].as_str().unwrap().contains(LogPosition::SQL), "{refusal}");
}
