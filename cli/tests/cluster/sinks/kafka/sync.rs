//! Tables to compacted topics.

use std::collections::{BTreeMap, BTreeSet};

use krafka::Record;
use serde_json::{Value, json};
use watchd_jepsen::{Cluster, Kafka};

use crate::sinks::{catch_up, json_rows, logged, refused, words};
use crate::support::sorted;

pub const TABLES: &str = "CREATE TABLE empty (id int PRIMARY KEY); CREATE TABLE users (id int PRIMARY KEY, name text, bio text);
    ALTER TABLE users ALTER bio SET STORAGE EXTERNAL;
    INSERT INTO users SELECT n, 'u' || n, repeat('b', 3000) FROM generate_series(1, 20) n";
const TOPIC: &str = "watchd.public.users";

struct Consumer<'a> {
    cluster: &'a Cluster,
    kafka: &'a Kafka,
    /// Where each partition goes on.
    next: BTreeMap<i32, i64>,
    rows: BTreeMap<Vec<u8>, Value>,
    /// Those that each id has been in.
    partitions: BTreeSet<(i64, i32)>,
}

impl Consumer<'_> {
    /// Checks that the topic folds to the table, and gives the new records' payloads by key.
    async fn check(&mut self) -> BTreeMap<i64, Vec<Value>> {
        let mut new = BTreeMap::<_, Vec<_>>::new();
        let payload =
            |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap()["payload"].take();
        for record in self.kafka.records(TOPIC).await.unwrap() {
            let next = self.next.entry(record.partition).or_default();
            if record.offset < *next {
                continue;
            }
            *next = record.offset + 1;
            let key = record.key.unwrap().to_vec();
            let value = record.value.as_deref().map(payload).unwrap_or_default();
            match &value {
                Value::Null => self.rows.remove(&key),
                value => self.rows.insert(key.clone(), value["after"].clone()),
            };
            let id = payload(&key).as_object().unwrap().values().next().unwrap().as_i64().unwrap();
            self.partitions.insert((id, record.partition));
            new.entry(id).or_default().push(value);
        }
        let without_nulls = |mut row: Value| {
            row.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            row
        };
        let table =
            json_rows(&self.cluster.postgres.client().await.unwrap(), "SELECT * FROM users").await;
        let fold = self.rows.values().cloned().map(without_nulls).collect();
        assert_eq!(sorted(fold), sorted(table.into_iter().map(without_nulls).collect()));
        new
    }

    async fn after(&mut self, sync: &str, sql: &str) -> BTreeMap<i64, Vec<Value>> {
        self.cluster.sql(sql).await.unwrap();
        catch_up(self.cluster, sync).await;
        self.check().await
    }
}

/// `-` is a tombstone.
fn ops(records: &[Value]) -> String {
    records.iter().map(|record| record["op"].as_str().unwrap_or("-")).collect()
}

pub async fn steps(cluster: &Cluster, kafka: &Kafka) {
    let sync = &format!("sync users --into {}", kafka.url());
    let mut topic = Consumer {
        cluster,
        kafka,
        next: BTreeMap::new(),
        rows: BTreeMap::new(),
        partitions: BTreeSet::new(),
    };
    assert!(topic.after(sync, "").await.values().all(|records| ops(records) == "r"));

    let changes = "UPDATE users SET name = 'x' WHERE id = 1; DELETE FROM users WHERE id = 2;
        UPDATE users SET id = 99 WHERE id = 3; INSERT INTO users VALUES (50)";
    let new = topic.after(sync, changes).await;
    assert_eq!(Vec::from_iter(new.values().map(|it| ops(it))), ["u", "d-", "d-", "c", "c"]);
    assert_eq!(new[&1][0]["before"], json!({ "id": 1, "name": "u1", "bio": "b".repeat(3000) }));
    assert_eq!(new[&2][0]["before"]["name"], "u2");
    assert_eq!(new[&1][0]["source"]["db"], "postgres");

    // No event is lost around an alter, and the old rows get the new columns.
    let migration = "INSERT INTO users VALUES (60); DELETE FROM users WHERE id = 60; COMMIT;
        ALTER TABLE users ADD plan int DEFAULT 7, DROP bio; ALTER TABLE users RENAME name TO nick";
    assert_eq!(ops(&topic.after(sync, migration).await[&60]), "cd-");
    let new = topic
        .after(
            sync,
            "ALTER TABLE users ADD note text; COMMIT; UPDATE users SET note = 'n' WHERE id = 1",
        )
        .await;
    assert_eq!(Vec::from_iter(new.keys()), [&1]);

    // A rewrite and a rebuild write only what differs.
    let new =
        topic.after(sync, "ALTER TABLE users ALTER plan TYPE int USING plan + (id = 4)::int").await;
    assert_eq!(Vec::from_iter(new.keys()), [&4]);
    let verify = format!("verify --into {}", kafka.url());
    cluster.succeed(&words(&verify)).await.unwrap();
    let stored = kafka.records(TOPIC).await.unwrap().pop().unwrap();
    let producer = kafka.client.producer().build().await.unwrap();
    let key = String::from_utf8(stored.key.unwrap().into()).unwrap();
    let stray = format!(r#"{}"payload":{{"id":777}}}}"#, key.split_once(r#""payload""#).unwrap().0);
    _ = producer.send(Record::new(TOPIC, stored.value.unwrap()).key(stray)).await.unwrap();
    _ = producer.send(Record::tombstone(TOPIC, key).partition(stored.partition)).await.unwrap();
    let report = cluster.run(&words(&verify)).await.unwrap();
    let lines = String::from_utf8(report.stdout).unwrap();
    assert!(
        !report.status.success() && lines.contains(r#"key {"id":777} is not in the source"#),
        "{lines}"
    );
    assert!(lines.contains("DIFFERENT in 2 rows") && lines.contains("is missing"), "{lines}");
    let new = topic.after(&format!("{sync} --rebuild"), "").await;
    assert!(new.len() == 2 && ops(&new[&777]).ends_with("d-"), "{new:?}");

    // A truncate also deletes what its own transaction has inserted.
    let truncate = "INSERT INTO users VALUES (70); TRUNCATE users; INSERT INTO users VALUES (1, 'again'), (2, 'two')";
    let new = topic.after(sync, truncate).await;
    assert_eq!([ops(&new[&70]), ops(&new[&1])], ["cd-", "d-c"]);

    // Another key's type gives other bytes. A consumer that decodes keys must get each tombstone first.
    topic.after(sync, "INSERT INTO users SELECT generate_series(3, 12)").await;
    let before = topic.partitions.clone();
    let new = topic.after(sync, "ALTER TABLE users ALTER id TYPE bigint").await;
    assert!(new.len() == 12 && new.values().all(|records| ops(records) == "-r"), "{new:?}");
    assert_eq!(topic.partitions, before);

    cluster.sql("UPDATE users SET note = 'fits' WHERE id = 1").await.unwrap();
    cluster.sql("UPDATE users SET note = repeat('x', 2000000) WHERE id = 2").await.unwrap();
    refused(cluster, &format!("{sync} --until now"), &[r#"{"id":2}"#, "max.message.bytes"]).await;
    let records = kafka.records(TOPIC).await.unwrap();
    assert!(records.iter().any(|record| record.value_str().is_some_and(|it| it.contains("fits"))));
    topic.after(&format!("{sync} --rebuild"), "UPDATE users SET note = NULL").await;

    refused(cluster, &format!("{sync} --no-schema --until now"), &["--rebuild"]).await;
    refused(
        cluster,
        &format!("{sync} --name second --until now"),
        &["did not write", "--overwrite"],
    )
    .await;
    kafka.delete_topic(TOPIC).await.unwrap();
    kafka.create_topic(TOPIC, 1, &[]).await.unwrap();
    refused(cluster, &format!("{sync} --until now"), &["cleanup.policy=compact"]).await;
    kafka.delete_topic(TOPIC).await.unwrap();
    assert!(logged(cluster, sync).await.contains("has been deleted"));
    Consumer {
        cluster,
        kafka,
        next: BTreeMap::new(),
        rows: BTreeMap::new(),
        partitions: BTreeSet::new(),
    }
    .check()
    .await;

    let empty = format!("sync empty --into {}", kafka.url());
    catch_up(cluster, &empty).await;
    refused(cluster, &format!("{empty} --name twin --until now"), &["is that of sync sync-empty"])
        .await;
}
