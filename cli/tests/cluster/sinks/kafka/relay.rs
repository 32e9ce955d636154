//! An outbox to topics.

use std::collections::BTreeMap;

use rustix::process::Signal;
use watchd_jepsen::{Cluster, Kafka, eventually};

use crate::sinks::{active_and_standby, catch_up, refused, signal, sqlite};

pub const OUTBOX: &str =
    "CREATE TABLE outbox (id serial PRIMARY KEY, subject text, key text, payload text);
    INSERT INTO outbox (subject, key, payload) VALUES ('orders', 'a', '0')";

/// The numbers from `first` to `last`, over five keys and no key.
async fn insert(cluster: &Cluster, first: u32, last: u32) {
    let sql = format!(
        "INSERT INTO outbox (subject, key, payload) SELECT 'orders', nullif(n % 6, 0), n \
         FROM generate_series({first}, {last}) n; DELETE FROM outbox"
    );
    cluster.sql(&sql).await.unwrap();
}

/// Each number up to `last` is there once, and those of one key are in order in one partition.
async fn assert_exactly_once(kafka: &Kafka, last: u32) {
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    let mut all = Vec::new();
    for record in kafka.records("orders").await.unwrap() {
        let number: u32 = record.value_str().unwrap().parse().unwrap();
        by_key.entry(record.key.clone()).or_default().push((record.partition, number));
        all.push(number);
    }
    all.sort();
    assert_eq!(all, Vec::from_iter(0..=last));
    assert!(
        by_key.values().all(|it| it.is_sorted() && it[0].0 == it[it.len() - 1].0),
        "{by_key:?}"
    );
}

pub async fn steps(cluster: &Cluster, kafka: &Kafka) {
    let relay = format!("relay outbox --into {}", kafka.url());
    refused(cluster, &format!("{relay} --cursor-store sqlite:x.db"), &["leave out --cursor-store"])
        .await;

    // The owner wakes with messages that its successor has sent.
    let [active, standby] = active_and_standby(cluster, &relay, "relay").await;
    let relay = format!("{relay} --name relay");
    let has = async |count: usize| {
        let probe = async || (kafka.records("orders").await.ok()?.len() >= count).then_some(());
        eventually("the messages are there", probe).await.unwrap();
    };
    has(1).await;
    signal(&active, Signal::STOP);
    insert(cluster, 1, 100).await;
    has(101).await;
    signal(&active, Signal::CONT);
    insert(cluster, 101, 200).await;
    drop(standby);
    insert(cluster, 201, 300).await;
    catch_up(cluster, &relay).await;
    assert_exactly_once(kafka, 300).await;
    drop(active);

    // One is too large only with its framing, so the broker refuses it, and with it its whole batch.
    kafka.create_topic("compacted", 1, &[("cleanup.policy", "compact")]).await.unwrap();
    kafka.create_topic("small", 1, &[("max.message.bytes", "20000")]).await.unwrap();
    insert(cluster, 301, 310).await;
    let large = "INSERT INTO outbox (id, subject, key, payload) VALUES \
        (1001, 'small', 'k', 'before'), (1002, 'small', 'k', repeat('x', 19990)), (1003, 'small', 'k', NULL), \
        (1004, '_watchd.relay', 'cursor', '{}'), (1005, 'no topic', 'k', 'x'), (1006, 'compacted', NULL, 'x')";
    cluster.sql(large).await.unwrap();
    insert(cluster, 311, 320).await;
    refused(cluster, &format!("{relay} --until now"), &[r#"["1002"]"#, "max.message.bytes"]).await;
    assert_exactly_once(kafka, 310).await;
    let letters = cluster.root().join("letters.db");
    let keep =
        format!("--dead-letter-table rejected --dead-letter-store sqlite:{}", letters.display());
    catch_up(cluster, &format!("{relay} {keep}")).await;
    assert_exactly_once(kafka, 320).await;
    let small = kafka.records("small").await.unwrap();
    assert_eq!(Vec::from_iter(small.iter().map(|it| it.value_str())), [Some("before"), None]);
    assert_ne!(small[0].header_str("id").unwrap(), small[1].header_str("id").unwrap());
    let subjects = sqlite(&letters, "SELECT subject FROM rejected ORDER BY 1");
    assert_eq!(subjects, ["_watchd.relay", "compacted", "no topic", "small"]);

    // In a transaction of several batches, each retry first commits the cursor from before it.
    let many = "INSERT INTO outbox (id, subject, key, payload) \
        SELECT n, 'orders', 'k', repeat('y', 600000) FROM generate_series(2001, 2016) n \
        UNION ALL SELECT 2017, 'small', 'k', repeat('x', 19990)";
    cluster.sql(many).await.unwrap();
    refused(cluster, &format!("{relay} --until now"), &[r#"["2017"]"#]).await;
    assert_exactly_once(kafka, 320).await;
}
