//! A relay loses no message to DDL.

use watchd_jepsen::eventually;

use super::receiver::Receiver;
use super::{GAP, OUTBOX, catch_up, refused, small_cluster, spawn};

/// Leaves no row, so that only the event can deliver it.
fn send(id: u32, column: &str) -> String {
    format!(
        "INSERT INTO outbox (id, {column}) VALUES ({id}, '{id}'); DELETE FROM outbox WHERE id = {id}"
    )
}

#[tokio::test]
async fn it_follows_its_columns_and_delivers_all_that_precedes_a_stop() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let client = cluster.client().await.unwrap();
    let receiver = Receiver::start().await;
    let store = cluster.root().join("relay.db");
    let line = format!(
        "relay outbox --into http://{} --cursor-store sqlite:{}",
        receiver.address,
        store.display()
    );
    let sql = async |steps: &[&str]| {
        for step in steps {
            cluster.sql(step).await.unwrap();
        }
    };

    // Its first start is cut short, and the backlog is read again under other columns.
    receiver.reject(&[1]);
    refused(&cluster, &line, &["rejected"]).await;
    receiver.reject(&[]);
    sql(&[
        &send(2, "payload"),
        "UPDATE outbox SET id = -1",
        "ALTER TABLE outbox DROP key, ADD tries int DEFAULT 0; ALTER TABLE outbox RENAME payload TO body",
        &send(3, "body"),
    ])
    .await;
    catch_up(&cluster, &line).await;
    assert_eq!(receiver.take_payloads(), [1, 2, 3]);

    sql(&[
        &send(4, "body"),
        "ALTER TABLE outbox ALTER id TYPE bigint, ADD luck float8 DEFAULT random()",
        &send(5, "body"),
        "VACUUM FULL outbox",
        &send(6, "body"),
    ])
    .await;
    catch_up(&cluster, &line).await;
    assert_eq!(receiver.take_payloads(), [4, 5, 6]);

    sql(&[&send(7, "body"), "ALTER TABLE outbox DROP body"]).await;
    refused(&cluster, &line, &["no column \"payload\"", "--payload-column"]).await;
    sql(&["DELETE FROM outbox; ALTER TABLE outbox ADD payload jsonb", &send(8, "payload")]).await;
    // A gap begins at the last look at the catalog. A scan waits for one, and a barrier does not.
    client.scan("outbox").await.unwrap();
    sql(&[GAP]).await;
    for _ in ["delivers and commits", "repeats nothing"] {
        refused(&cluster, &line, &["missing", "--on-gap continue"]).await;
    }
    assert_eq!(receiver.take_payloads(), [7, 8]);
    catch_up(&cluster, &format!("{line} --on-gap continue")).await;

    // The table has left when the relay starts.
    sql(&[&send(9, "payload")]).await;
    client.scan("outbox").await.unwrap();
    sql(&["ALTER PUBLICATION watchd DROP TABLE outbox"]).await;
    client.barrier().await.unwrap();
    let _waiting = spawn(&cluster, &line);
    let sent = async || receiver.take_payloads().pop();
    assert_eq!(eventually("the last message comes", sent).await.unwrap(), 9);
}
