//! A relay that has lost its cursor delivers everything, or stops.

use std::collections::BTreeMap;

use serde_json::Value;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use watchd_jepsen::Nats;

use super::receiver::Receiver;
use super::{GAP, OUTBOX, await_count, fill, payloads};
use crate::sinks::{catch_up, refused, small_cluster, spawn, words};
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

    // A gap follows the position that the cluster remembers.
    cluster.sql(&fill("'a.x'", 16, 20)).await.unwrap();
    cluster.sql(GAP).await.unwrap();
    assert_refused(run_in("third").await, &["missing", "--on-gap continue"]);
    nats.call("STREAM.DELETE.KV_watchd_cursors", Value::Null).await.unwrap();
    refused(&cluster, &format!("{to_nats} --until now"), &["missing", "--on-gap continue"]).await;
}

#[tokio::test]
async fn a_relay_is_never_taken_for_another_or_for_a_new_one() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let receiver = Receiver::start().await;
    let line = |user: &str, token: &str, store: &str| {
        let into = format!("http://{user}:p@{}/in?token={token}", receiver.address);
        let store = cluster.root().join(store);
        format!("relay outbox --into {into} --cursor-store sqlite:{}", store.display())
    };

    // With no position, it could not tell what it had missed while it waited.
    cluster.sql("ALTER TABLE outbox REPLICA IDENTITY NOTHING").await.unwrap();
    cluster.client().await.unwrap().barrier().await.unwrap();
    refused(&cluster, &line("ann", "old", "relay.db"), &["REPLICA IDENTITY"]).await;
    cluster.sql("ALTER TABLE outbox REPLICA IDENTITY DEFAULT").await.unwrap();
    catch_up(&cluster, &line("ann", "old", "relay.db")).await;

    cluster.sql(&fill("'a.x'", 2, 3)).await.unwrap();
    for other in [
        line("bob", "old", "relay.db"),
        line("ann", "old", "relay.db") + " --payload-column key",
        line("ann", "new", "lost.db"),
        line("bob", "old", "lost.db"),
    ] {
        refused(&cluster, &format!("{other} --until now"), &["--name"]).await;
    }
    catch_up(&cluster, &(line("ann", "new", "relay.db") + " --name relay-outbox")).await;
    assert_eq!(receiver.take_payloads(), [1, 2, 3]);

    // What comes and goes while a new relay waits for its broker is sent.
    let nats = Nats::start().await.unwrap();
    nats.create_stream("a").await.unwrap();
    let gate = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let _relay =
        spawn(&cluster, &format!("relay outbox --into nats://{}", gate.local_addr().unwrap()));
    drop(gate.accept().await.unwrap());
    cluster.sql(&fill("'a.x'", 4, 5)).await.unwrap();
    let server = nats.process.address.clone();
    tokio::spawn(async move {
        while let Ok((mut relay, _)) = gate.accept().await {
            let mut server = TcpStream::connect(&server).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut relay, &mut server).await });
        }
    });
    await_count(&nats, "a", 3).await;
    assert_eq!(payloads(&nats, "a").await, [1, 4, 5]);
}
