//! watchd's records beside Debezium's own, for the same changes.

use std::collections::BTreeMap;

use krafka::ConsumerRecord;
use serde_json::{Value, json};
use watchd_jepsen::{Connect, Kafka, KafkaSetup, eventually};

use crate::sinks::{catch_up, small_cluster};

const CHANGES: &str = "SELECT fill(10); UPDATE types SET text = 'changed' WHERE id IN (11, 12);
    DELETE FROM types WHERE id = 12; UPDATE types SET id = 99 WHERE id = 11; INSERT INTO types (id) VALUES (100)";

/// Java and Rust spell some numbers differently, such as 1.0E10 and 1e10.
fn numbers_by_value(json: &mut Value) {
    match json {
        Value::Number(number) if number.is_f64() => *json = json!(number.as_f64().unwrap() + 0.0),
        Value::Array(items) => items.iter_mut().for_each(numbers_by_value),
        Value::Object(members) => members.values_mut().for_each(numbers_by_value),
        _ => {}
    }
}

/// Every leaf by its path, less what differs between any two runs and what docs/kafka.md lists.
fn comparable(record: &ConsumerRecord, prefix: &str) -> BTreeMap<String, Value> {
    fn flatten(path: String, json: Value, leaves: &mut BTreeMap<String, Value>) {
        match json {
            Value::Object(members) => members
                .into_iter()
                .for_each(|(name, it)| flatten(format!("{path}.{name}"), it, leaves)),
            Value::Array(items) if !items.is_empty() => {
                for (at, item) in items.into_iter().enumerate() {
                    flatten(
                        format!("{path}.{at}{}", item["field"].as_str().unwrap_or_default()),
                        item,
                        leaves,
                    );
                }
            }
            leaf => _ = leaves.insert(path, leaf),
        }
    }
    let text = record
        .value_str()
        .unwrap_or("null")
        .replace(&format!("\"{prefix}.public"), "\"PREFIX.public");
    let mut value: Value = serde_json::from_str(&text).unwrap();
    numbers_by_value(&mut value);
    let mut leaves = BTreeMap::new();
    flatten(String::new(), value, &mut leaves);
    for (path, leaf) in &mut leaves {
        let name = path.rsplit('.').next().unwrap();
        if path.starts_with(".payload") && name.starts_with("ts_")
            || path.starts_with(".payload.source")
                && ["version", "name", "lsn", "sequence", "txId"].contains(&name)
        {
            *leaf = json!("varies");
        } else if path == ".payload.source.snapshot" {
            *leaf = json!(*leaf != "false");
        }
    }
    leaves.retain(|path, _| {
        !(path.starts_with(".schema") && path.contains("mood.") && !path.ends_with(".type"))
    });
    let headers = record.headers.iter().filter(|(name, _)| !name.starts_with("__debezium.context"));
    leaves.extend(headers.map(|(name, value)| {
        (name.clone(), json!(str::from_utf8(value.as_ref().unwrap()).unwrap()))
    }));
    leaves.insert(
        "key".into(),
        json!(record.key_str().unwrap().replace(&format!("\"{prefix}.public"), "\"PREFIX.public")),
    );
    leaves
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn every_type_and_change_is_written_as_debezium_writes_it() {
    // With the whole old row, Debezium has a `before` to compare.
    let setup = format!(
        "{}; ALTER TABLE types REPLICA IDENTITY FULL; SELECT fill(0); CREATE PUBLICATION watchd FOR TABLE types",
        include_str!("types.sql")
    );
    let cluster = small_cluster(&setup, 1).await;
    let kafka = Kafka::start(KafkaSetup::default()).await.unwrap();
    let _connect = Connect::start(&cluster.postgres, &kafka).await.unwrap();
    let sync = format!("sync types --into {}", kafka.url());
    catch_up(&cluster, &sync).await;
    cluster.sql(CHANGES).await.unwrap();
    catch_up(&cluster, &sync).await;

    let ours = kafka.records("watchd.public.types").await.unwrap();
    let has_last = |all: &Vec<ConsumerRecord>| {
        all.last().is_some_and(|it| it.key_str().unwrap().contains("100"))
    };
    let theirs = async || kafka.records("debezium.public.types").await.ok().filter(has_last);
    let theirs = eventually("Debezium has every change", theirs).await.unwrap();
    assert_eq!(ours.len(), theirs.len());
    let mut differences = Vec::new();
    for (at, (ours, theirs)) in ours.iter().zip(&theirs).enumerate() {
        let ours = comparable(ours, "watchd");
        let theirs = comparable(theirs, "debezium");
        for path in ours.keys().chain(theirs.keys().filter(|path| !ours.contains_key(*path))) {
            if ours.get(path) != theirs.get(path) {
                differences.push(format!(
                    "record {at}, {path}: {:?} and not {:?}",
                    ours.get(path),
                    theirs.get(path)
                ));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
