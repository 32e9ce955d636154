//! A relay that has lost its cursor delivers everything, or stops.

use std::collections::BTreeMap;

use serde_json::Value;
use watchd_jepsen::Nats;

use super::receiver::Receiver;
use super::{OUTBOX, fill, payloads};
use crate::sinks::{catch_up, refused, small_cluster, words};
use crate::support::assert_refused;

#[tokio::test]
async fn a_cursor_that_is_missing_or_old_loses_no_message() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let receiver = Receiver::start().await;
    let nats = Nats::start().await.unwrap();
    nats.create_stream("a").await.unwrap();
    let to_nats = format!("relay outbox --into {}", nats.url());
    let to_webhook = format!(
        "relay outbox --into http://{} --cursor-store sqlite:relay.db --until now",
        receiver.address
    );
    let run_in = async |folder: &str| {
        let folder = cluster.root().join(folder);
        std::fs::create_dir_all(&folder).unwrap();
        cluster.command(&words(&to_webhook)).current_dir(folder).output().await.unwrap()
    };
    let mut ids = BTreeMap::new();
    let mut deliver_in = async |folder: &str, last: u64| {
        let output = run_in(folder).await;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        for post in receiver.take() {
            let id = post.header("webhook-id").to_owned();
            assert_eq!(*ids.entry(post.payload()).or_insert(id.clone()), id);
        }
        assert!(ids.keys().copied().eq(1..=last), "{ids:?}");
    };
    deliver_in("first", 1).await;
    catch_up(&cluster, &to_nats).await;

    cluster.sql(&fill("'a.x'", 2, 10)).await.unwrap();
    deliver_in("second", 10).await;
    nats.call("STREAM.DELETE.KV_watchd_cursors", Value::Null).await.unwrap();
    catch_up(&cluster, &to_nats).await;
    assert_eq!(payloads(&nats, "a").await, Vec::from_iter(1..=10));

    // The first folder's store is now what a restore from a backup would give.
    cluster.sql(&fill("'a.x'", 11, 15)).await.unwrap();
    deliver_in("first", 15).await;

    // The cluster no longer has the changes after the position that it remembers.
    cluster.sql(&fill("'a.x'", 16, 20)).await.unwrap();
    cluster.sql("ALTER TABLE outbox ADD tries int DEFAULT 0").await.unwrap();
    assert_refused(run_in("third").await, &["missing", "--on-gap continue"]);
    nats.call("STREAM.DELETE.KV_watchd_cursors", Value::Null).await.unwrap();
    refused(&cluster, &format!("{to_nats} --until now"), &["missing", "--on-gap continue"]).await;
}
