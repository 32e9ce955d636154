//! A broker's log into a table.

use krafka::Record;
use rustix::process::Signal;
use serde_json::json;
use watchd_jepsen::{Cluster, Kafka, Nats, eventually};

use super::{
    active_and_standby, await_state, catch_up, database, json_rows, logged, refused, signal,
    small_cluster, spawn, sqlite,
};
use crate::support::TABLE_T;

pub async fn from_kafka(cluster: &Cluster, kafka: &Kafka) {
    let (url, log) = database(cluster, "log", "").await;
    let ingest = format!("ingest shop.clicks --from {} --into {url}", kafka.url());
    refused(cluster, &format!("{ingest} --until now"), &["no topic shop.clicks"]).await;
    kafka.create_topic("shop.clicks", 2, &[]).await.unwrap();
    let producer = kafka.client.producer().build_transactional("clicks").await.unwrap();
    let produce = async |payloads: &[&str], commits: bool| {
        producer.begin().unwrap();
        for payload in payloads {
            _ = producer
                .send(Record::new("shop.clicks", payload.to_string()).partition(0).key("k"))
                .await
                .unwrap();
        }
        if commits { producer.commit().await } else { producer.abort().await }.unwrap();
    };
    let payloads = async || {
        let rows = json_rows(
            &log,
            "SELECT payload FROM shop_clicks WHERE partition = 0 ORDER BY message_offset",
        )
        .await;
        String::from_iter(rows.iter().map(|row| row["payload"].as_str().unwrap()))
    };

    produce(&["a", "b"], true).await;
    produce(&["x"], false).await;
    let binary =
        Record::new("shop.clicks", &b"\0\xff"[..]).partition(1).key("'); --").timestamp(1000);
    let binary = binary.header("h", "1").header("h", &b"\xff"[..]).header("i", "2");
    _ = kafka.client.producer().build().await.unwrap().send(binary).await.unwrap();
    catch_up(cluster, &ingest).await;
    assert_eq!(payloads().await, "ab");
    let columns =
        "key, payload, payload_bytes, headers, subject, extract(epoch FROM time)::int AS at";
    assert_eq!(
        json_rows(&log, &format!("SELECT {columns} FROM shop_clicks WHERE partition = 1")).await,
        [json!({
            "key": "'); --", "payload": null, "payload_bytes": "\\x00ff", "subject": "shop.clicks", "at": 1,
            "headers": { "h": ["1", { "base64": "/w==" }], "i": "2" },
        })]
    );

    log.batch_execute("ALTER TABLE shop_clicks ADD CONSTRAINT no_e CHECK (payload <> 'e')")
        .await
        .unwrap();
    produce(&["c", "d", "e", "f"], true).await;
    refused(
        cluster,
        &format!("{ingest} --until now"),
        &["offset 7 of partition 0", r#"key "k""#, "no_e"],
    )
    .await;
    assert_eq!(payloads().await, "abcd");
    log.batch_execute("ALTER TABLE shop_clicks DROP CONSTRAINT no_e").await.unwrap();

    kafka.trim("shop.clicks", 0, 8).await.unwrap();
    refused(
        cluster,
        &format!("{ingest} --until now"),
        &["offsets 7 to 7 of partition 0", "--on-gap continue"],
    )
    .await;
    catch_up(cluster, &format!("{ingest} --on-gap continue")).await;
    assert_eq!(payloads().await, "abcdf");

    // It is made again under a running ingest, which must take none of its records.
    let mut running = spawn(cluster, &format!("{ingest} --name ingest-shop_clicks"));
    await_state(cluster, "ingest-shop_clicks", "running").await;
    signal(&running, Signal::STOP);
    kafka.delete_topic("shop.clicks").await.unwrap();
    kafka.create_topic("shop.clicks", 2, &[]).await.unwrap();
    let producer = krafka::Kafka::builder(&kafka.process.address)
        .connect()
        .await
        .unwrap()
        .producer()
        .build()
        .await
        .unwrap();
    for _ in 0..20 {
        _ = producer.enqueue(Record::new("shop.clicks", "z").partition(0)).await.unwrap();
    }
    producer.flush().await.unwrap();
    signal(&running, Signal::CONT);
    assert!(!running.wait().await.unwrap().success());
    refused(cluster, &format!("{ingest} --until now"), &["made again", "--table"]).await;
    assert_eq!(payloads().await, "abcdf");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_becomes_rows_that_can_be_watched() {
    let cluster = small_cluster(TABLE_T, 1).await;
    let mut nats = Nats::start().await.unwrap();
    nats.create_stream("events").await.unwrap();
    let publish = async |numbers: std::ops::RangeInclusive<u32>| {
        for number in numbers {
            nats.client.request("events.seen", number.to_string().into()).await.unwrap();
        }
    };
    let sql = cluster.postgres.client().await.unwrap();
    let has = async |count: i64| {
        let query = "SELECT count(*), sum(payload::int) FROM events";
        let probe = async || {
            sql.query_one(query, &[]).await.ok().filter(|row| row.get::<_, i64>(0) >= count)
        };
        let row = eventually("the events are in the table", probe).await.unwrap();
        assert_eq!((row.get(0), row.get(1)), (count, count * (count + 1) / 2));
    };
    let ingest = format!("ingest events --from {} --into {}", nats.url(), cluster.postgres.url());
    publish(1..=5).await;
    let [active, standby] = active_and_standby(&cluster, &ingest, "events").await;
    has(5).await;
    signal(&active, Signal::STOP);
    publish(6..=10).await;
    has(10).await;
    signal(&active, Signal::CONT);
    drop(standby);
    publish(11..=15).await;
    has(15).await;
    drop(active);
    cluster.sql("ALTER PUBLICATION watchd ADD TABLE events").await.unwrap();
    let scan = async || cluster.lines(&["scan", "events"]).await.ok();
    assert_eq!(eventually("the table is served", scan).await.unwrap().len(), 15);

    // One is deleted from the middle, and one from the end.
    let file = cluster.root().join("events.db");
    let ingest = format!("ingest events --from {} --into sqlite:{}", nats.url(), file.display());
    catch_up(&cluster, &ingest).await;
    publish(16..=19).await;
    for sequence in [17, 19] {
        nats.call("STREAM.MSG.DELETE.events", json!({ "seq": sequence })).await.unwrap();
    }
    refused(&cluster, &format!("{ingest} --until now"), &["offsets 17 to 17"]).await;
    let last = "SELECT payload FROM events WHERE message_offset > 14 ORDER BY message_offset";
    assert_eq!(sqlite(&file, last), ["15", "16"]);
    assert!(
        logged(&cluster, &format!("{ingest} --on-gap continue")).await.contains("offsets 19 to 19")
    );
    assert_eq!(sqlite(&file, last), ["15", "16", "18"]);

    // An edit and a restart can change a stream's time of creation.
    nats.call(
        "STREAM.UPDATE.events",
        json!({ "name": "events", "subjects": ["events.>", "more"] }),
    )
    .await
    .unwrap();
    nats.process.terminate().await.unwrap();
    nats.process.start().unwrap();
    eventually("NATS is back", async || nats.count("events").await.ok()).await.unwrap();
    catch_up(&cluster, &ingest).await;
    for payload in ["20", "21"] {
        nats.client.request("events.seen", payload.into()).await.unwrap();
    }
    nats.call("STREAM.PURGE.events", json!({})).await.unwrap();
    refused(&cluster, &format!("{ingest} --until now"), &["offsets 20 to 21"]).await;
    nats.call("STREAM.DELETE.events", json!({})).await.unwrap();
    nats.create_stream("events").await.unwrap();
    for _ in 0..30 {
        nats.client.request("events.seen", "0".into()).await.unwrap();
    }
    refused(&cluster, &format!("{ingest} --until now --on-gap continue"), &["made again"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_of_several_pages_needs_no_retry_on_a_current_server() {
    let cluster = small_cluster(TABLE_T, 1).await;
    let nats = Nats::start_from(&super::current_nats().await, "").await.unwrap();
    nats.create_stream("events").await.unwrap();
    for _ in 0..9000 {
        nats.client.publish("events.seen", "x".into()).await.unwrap();
    }
    let is_stored = async || (nats.count("events").await.ok()? == 9000).then_some(());
    eventually("the stream has them", is_stored).await.unwrap();
    let file = cluster.root().join("events.db");
    let ingest = format!("ingest events --from {} --into sqlite:{}", nats.url(), file.display());
    let log = logged(&cluster, &ingest).await;
    assert!(!log.contains("JetStream"), "{log}");
    assert_eq!(sqlite(&file, "SELECT count(*) || '' FROM events"), ["9000"]);
}
