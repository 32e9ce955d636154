mod cursors;
mod ids;
mod migrations;
mod moves;
mod nats_cluster;
pub mod receiver;
mod webhooks;

use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use watchd_jepsen::{Cluster, Nats, eventually};

use super::{GAP, catch_up, logged, refused, small_cluster, spawn, words};

const OUTBOX: &str = "
    CREATE TABLE outbox (id int PRIMARY KEY, subject text, key text, payload jsonb);
    INSERT INTO outbox VALUES (1, 'a.old', E'k\\r\\nX: y', '1');
    CREATE PUBLICATION watchd FOR TABLE outbox";

fn insert(id: u32, subject: &str) -> String {
    format!("INSERT INTO outbox VALUES ({id}, '{subject}', 'k', '{id}');")
}

/// Inserts the numbers as payloads, and leaves no row.
fn fill(subject: &str, first: u32, last: u32) -> String {
    format!(
        "INSERT INTO outbox SELECT n, {subject}, 'k', to_jsonb(n) FROM generate_series({first}, {last}) n;
         DELETE FROM outbox WHERE id BETWEEN {first} AND {last};"
    )
}

/// Makes `127.0.0.1.crt` and its key in the cluster's directory, and gives the authority's path.
async fn issue_certificate(cluster: &Cluster) -> String {
    let dir = cluster.root().display();
    let line = format!("certificate issue --dir {dir} 127.0.0.1");
    cluster.succeed(&words(&line)).await.unwrap();
    format!("{dir}/ca.crt")
}

/// Each message's headers and payload.
async fn stored(nats: &Nats, stream: &str) -> Vec<(String, u32)> {
    let mut messages = Vec::new();
    let count = eventually("the stream answers", async || nats.count(stream).await.ok()).await;
    for seq in 1..=count.unwrap() {
        let method = format!("STREAM.MSG.GET.{stream}");
        let get = async || nats.call(&method, json!({ "seq": seq })).await.ok();
        let answer = eventually("the message is read", get).await.unwrap();
        let part = |name: &str| {
            let encoded = answer["message"][name].as_str().unwrap_or_default();
            String::from_utf8(STANDARD.decode(encoded).unwrap()).unwrap()
        };
        messages.push((part("hdrs"), part("data").trim_matches(['"', ' ']).parse().unwrap()));
    }
    messages
}

async fn payloads(nats: &Nats, stream: &str) -> Vec<u32> {
    stored(nats, stream).await.into_iter().map(|(_, payload)| payload).collect()
}

async fn await_count(nats: &Nats, stream: &str, at_least: u64) {
    let has_them = async || (nats.count(stream).await.ok()? >= at_least).then_some(());
    eventually(&format!("{stream} has {at_least} messages"), has_them).await.unwrap();
}

#[tokio::test]
async fn an_outbox_reaches_jetstream_in_commit_order_and_a_gap_stops_it() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let nats = Nats::start().await.unwrap();
    nats.create_stream("a").await.unwrap();
    nats.create_stream("b").await.unwrap();
    let line = format!("relay outbox --into {}", nats.url());
    refused(&cluster, &format!("{line} --payload-column body"), &["no column \"body\""]).await;
    catch_up(&cluster, &line).await;

    // The lower key commits later, and one row is never visible.
    let late = cluster.postgres.client().await.unwrap();
    late.batch_execute(&format!("BEGIN; {}", insert(2, "a.x"))).await.unwrap();
    cluster
        .sql(
            &[insert(3, "a.x"), insert(4, "b.x"), insert(5, "a.x"), "DELETE FROM outbox".into()]
                .concat(),
        )
        .await
        .unwrap();
    late.batch_execute("COMMIT").await.unwrap();
    cluster
        .sql(&[insert(6, "$JS.API.STREAM.DELETE.a"), insert(7, "c.x"), insert(8, "a.x")].concat())
        .await
        .unwrap();
    let complaint = refused(&cluster, &line, &[r#"key ["6"]"#, "no subject"]).await;
    let line = format!("{line} --skip {}", complaint.trim().rsplit(' ').next().unwrap());
    refused(&cluster, &line, &[r#"key ["7"]"#, "no JetStream stream"]).await;
    assert_eq!(payloads(&nats, "a").await, [1, 3, 5, 2]);
    nats.create_stream("c").await.unwrap();
    catch_up(&cluster, &line).await;
    assert_eq!(
        (payloads(&nats, "a").await, payloads(&nats, "b").await),
        (vec![1, 3, 5, 2, 8], vec![4])
    );

    // Killed under way, it repeats some, and their ids tell JetStream so.
    let mut relay = spawn(&cluster, &line);
    cluster.sql("INSERT INTO outbox SELECT n, 'c.x', NULL, to_jsonb(n) FROM generate_series(100, 1599) n;
        DELETE FROM outbox WHERE id <> 8").await.unwrap();
    eventually("it is under way", async || (nats.count("c").await.ok()? > 1).then_some(()))
        .await
        .unwrap();
    relay.kill().await.unwrap();
    catch_up(&cluster, &line).await;
    assert_eq!(payloads(&nats, "c").await, Vec::from_iter([7].into_iter().chain(100..1600)));

    // One that loses its stored cursor does not start again, which would send the table's row.
    let mut relay = spawn(&cluster, &line);
    for (id, count) in [(2000, 2), (2001, 3)] {
        cluster
            .sql(&format!("{} DELETE FROM outbox WHERE id = {id}", insert(id, "b.x")))
            .await
            .unwrap();
        eventually("it is sent", async || (nats.count("b").await.ok()? == count).then_some(()))
            .await
            .unwrap();
        if id == 2000 {
            nats.call("STREAM.DELETE.KV_watchd_cursors", Value::Null).await.unwrap();
        }
    }
    let stored = async || {
        let last = json!({ "last_by_subj": "$KV.watchd_cursors.relay-outbox" });
        let stored = nats.call("STREAM.MSG.GET.KV_watchd_cursors", last).await.ok()?;
        let value = STANDARD.decode(stored["message"]["data"].as_str()?).unwrap();
        serde_json::from_slice::<Value>(&value).unwrap()["cursor"].as_str().map(drop)
    };
    eventually("the cursor is stored again", stored).await.unwrap();
    relay.kill().await.unwrap();
    catch_up(&cluster, &line).await;
    assert_eq!(payloads(&nats, "a").await, [1, 3, 5, 2, 8]);

    cluster.sql(GAP).await.unwrap();
    refused(&cluster, &line, &["after version", "missing", "schema_changed", "--on-gap continue"])
        .await;
    catch_up(&cluster, &format!("{line} --on-gap continue")).await;
    assert_eq!(payloads(&nats, "a").await, [1, 3, 5, 2, 8, 8]);
}

#[tokio::test]
async fn a_webhook_gets_signed_messages_again_until_it_takes_them() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let dir = TempDir::new().unwrap();
    let posts = Arc::new(Mutex::new(Vec::<Value>::new()));
    let taken = posts.clone();
    let receive = async move |headers: HeaderMap, body: String| {
        let header = |name: &str| headers[name].to_str().unwrap();
        let signed = format!("{}.{}.{body}", header("webhook-id"), header("webhook-timestamp"));
        let mac = Hmac::<sha2::Sha256>::new_from_slice(b"key").unwrap().chain_update(signed);
        if header("webhook-signature")
            != format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes()))
        {
            return StatusCode::UNAUTHORIZED;
        }
        let post = serde_json::from_str(&body).unwrap();
        let mut posts = taken.lock();
        let is_repeat = posts.contains(&post);
        posts.push(post);
        if is_repeat { StatusCode::NO_CONTENT } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let into = format!("--into http://{}/hush", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());

    refused(&cluster, &format!("relay outbox {into}"), &["--cursor-store"]).await;
    let database = format!("sqlite:{}", dir.path().join("relay.db").display());
    let line = format!("relay outbox {into} --cursor-store {database}");
    catch_up(&cluster, &format!("archive outbox --into {database}")).await;
    let complaint =
        refused(&cluster, &format!("{line} --webhook-secret wrong"), &["401", "--webhook-secret"])
            .await;
    assert!(!complaint.contains("hush") && !complaint.contains("wrong"), "{complaint}");

    // What comes and goes before the first rows have been sent is not lost.
    cluster
        .sql(&[insert(3, "x"), insert(2, "x"), "DELETE FROM outbox WHERE id = 3".into()].concat())
        .await
        .unwrap();
    catch_up(&cluster, &format!("{line} --webhook-secret whsec_a2V5")).await;
    let sent = posts.lock().clone();
    assert_eq!(Vec::from_iter(sent.iter().map(|post| post["payload"].clone())), [1, 1, 3, 3, 2, 2]);
    assert_eq!((&sent[0]["subject"], &sent[0]["key"]), (&json!("a.old"), &json!("k\r\nX: y")));
    refused(
        &cluster,
        &format!("relay outbox {into}2 --cursor-store {database}"),
        &["another URL", "--name"],
    )
    .await;

    catch_up(&cluster, &format!("archive outbox --into {database}")).await;
    cluster
        .lines(&words(&format!("replay --archive {database} {into} --webhook-secret key")))
        .await
        .unwrap();
    assert_eq!(posts.lock()[6..], [0, 2, 4].map(|index| sent[index].clone()));
}
