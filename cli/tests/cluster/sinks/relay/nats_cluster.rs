//! Three servers of a current NATS, with replicated streams.

use serde_json::{Value, json};
use watchd_jepsen::{Nats, eventually, free_address};

use super::{OUTBOX, await_count, fill, issue_certificate, payloads, stored};
use crate::sinks::{small_cluster, words};
use crate::support::assert_refused;

async fn three_servers(settings: &str) -> Vec<Nats> {
    let program = crate::sinks::current_nats().await;
    let routes = [(); 3].map(|()| free_address());
    let urls = routes.each_ref().map(|route| format!("nats://{route}"));
    let mut servers = Vec::new();
    for (index, route) in routes.iter().enumerate() {
        let config = format!(
            "server_name: s{index}\ncluster {{ name: three, listen: {route:?}, routes: {urls:?} }}\n{settings}"
        );
        servers.push(Nats::start_from(&program, &config).await.unwrap());
    }
    servers
}

/// With three replicas, once the servers can place them.
async fn create(nats: &Nats, name: &str, mut config: Value) {
    config["name"] = name.into();
    config["num_replicas"] = 3.into();
    let create = async || nats.call(&format!("STREAM.CREATE.{name}"), config.clone()).await.ok();
    eventually("the stream is made", create).await.unwrap();
}

async fn describe(nats: &Nats, stream: &str) -> Value {
    let info = async || {
        let info = nats.call(&format!("STREAM.INFO.{stream}"), json!({})).await.ok()?;
        info["cluster"]["leader"].is_string().then_some(info)
    };
    eventually("the stream has a leader", info).await.unwrap()
}

async fn publish_zero(nats: &Nats, subject: &'static str) {
    let ack = nats.client.request(subject, "0".into()).await.unwrap();
    let ack: Value = serde_json::from_slice(&ack.payload).unwrap();
    assert!(ack["error"].is_null(), "{ack}");
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn replicated_streams_get_all_in_order_and_other_publishers_go_on() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let authority = issue_certificate(&cluster).await;
    let root = cluster.root().display();
    let servers = three_servers(&format!(
        "tls {{ cert_file: '{root}/127.0.0.1.crt', key_file: '{root}/127.0.0.1.key' }}\n\
         allow_non_tls: true\nno_auth_user: test\n\
         authorization {{ users: [{{ user: test, password: test }}, {{ user: relay, password: hush }}] }}"
    ))
    .await;
    let nats = &servers[0];
    create(nats, "a", json!({ "subjects": ["a.>"] })).await;
    create(nats, "b", json!({ "subjects": ["b.>"], "allow_atomic": true })).await;
    let odd = |stream: &str| json!({ "name": stream, "filter_subject": format!("{stream}.1") });
    create(nats, "sourced", json!({ "sources": [odd("b")] })).await;
    create(nats, "mirrored", json!({ "mirror": odd("a") })).await;
    // As an earlier release made it.
    let bucket = json!({ "name": "KV_watchd_cursors", "subjects": ["$KV.watchd_cursors.>"], "max_msgs_per_subject": 1 });
    nats.call("STREAM.CREATE.KV_watchd_cursors", bucket).await.unwrap();

    let line = format!("relay outbox --into tls://relay:hush@{} --until now", nats.process.address);
    let untrusted = cluster.run(&words(&format!("{line} --timeout 5s"))).await.unwrap();
    assert!(!assert_refused(untrusted, &["certificate"]).contains("hush"));
    let catch_up = async || {
        let mut command = cluster.command(&words(&line));
        command.env("SSL_CERT_FILE", &authority).env("WATCHD_LOG", "async_nats=debug");
        let output = command.output().await.unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !log.contains("hush"), "{log}");
    };
    catch_up().await;
    assert_eq!(describe(nats, "KV_watchd_cursors").await["config"]["num_replicas"], 3);

    // First the streams alternate, and then each has a long run.
    let in_a = |n: &u32| if *n <= 100 { n % 4 < 2 } else { *n <= 200 };
    let subject = "CASE WHEN n <= 100 AND n % 4 < 2 OR n BETWEEN 101 AND 200 THEN 'a.' ELSE 'b.' END || n % 2";
    cluster.sql(&fill(subject, 2, 300)).await.unwrap();
    let others = async {
        loop {
            publish_zero(&servers[1], "a.other").await;
            publish_zero(&servers[2], "b.other").await;
        }
    };
    tokio::select! { () = catch_up() => {}, () = others => {} }
    let (a, b): (Vec<u32>, Vec<u32>) = (1..=300).partition(in_a);
    for (stream, expected, copy) in [("a", &a, "mirrored"), ("b", &b, "sourced")] {
        let messages = stored(nats, stream).await;
        assert!(messages.iter().all(|(headers, _)| !headers.contains("Nats-Expected")));
        let is_batched = messages.iter().any(|(headers, _)| headers.contains("Nats-Batch-Id"));
        assert_eq!(is_batched, stream == "b");
        let ours = messages.iter().map(|(_, payload)| *payload).filter(|payload| *payload > 0);
        assert_eq!(&Vec::from_iter(ours), expected);
        let odd_ones = expected.iter().filter(|n| **n > 1 && **n % 2 == 1).count();
        await_count(nats, copy, odd_ones as u64).await;
    }
    publish_zero(nats, "a.other").await;
    assert!(servers.iter().all(|server| !server.process.log().contains("ritical")));

    let republish = json!({ "src": "e.>", "dest": "f.>" });
    create(nats, "e", json!({ "subjects": ["e.>"], "allow_atomic": true, "republish": republish }))
        .await;
    create(nats, "f", json!({ "subjects": ["f.>"] })).await;
    cluster.sql(&fill("'e.x'", 301, 320)).await.unwrap();
    catch_up().await;
    await_count(nats, "f", 20).await;

    // A full stream has room for a small message, which must not get ahead of a large one.
    for (name, is_atomic, first) in [("c", false, 400), ("d", true, 500)] {
        let mut config = json!({
            "name": name, "subjects": [name], "num_replicas": 3, "allow_atomic": is_atomic,
            "discard": "new", "max_bytes": 8000,
        });
        create(nats, name, config.clone()).await;
        let rows = format!(
            "INSERT INTO outbox SELECT n, '{name}', NULL, to_jsonb(n || repeat(' ', 9000 * (n % 100 = 10)::int))
             FROM generate_series({first}, {first} + 19) n"
        );
        cluster.sql(&rows).await.unwrap();
        let make_room = async {
            await_count(nats, name, 10).await;
            config["max_bytes"] = 100_000.into();
            nats.call(&format!("STREAM.UPDATE.{name}"), config).await.unwrap();
        };
        tokio::join!(catch_up(), make_room);
        assert_eq!(payloads(nats, name).await, Vec::from_iter(first..first + 20));
    }
}

#[tokio::test]
#[ignore = "it waits for several elections"]
async fn the_loss_of_a_streams_leader_loses_and_reorders_nothing() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let mut servers = three_servers("").await;
    create(&servers[0], "a", json!({ "subjects": ["a.>"] })).await;
    create(&servers[0], "b", json!({ "subjects": ["b.>"], "allow_atomic": true })).await;
    let urls = Vec::from_iter(servers.iter().map(Nats::url)).join(",");
    let _relay = crate::sinks::spawn(&cluster, &format!("relay outbox --into {urls}"));
    await_count(&servers[0], "a", 1).await;
    assert_eq!(describe(&servers[0], "KV_watchd_cursors").await["config"]["num_replicas"], 3);

    for (stream, first, last) in [("a", 2, 2000), ("b", 2001, 12_000)] {
        let expected = Vec::from_iter(if stream == "a" { 1 } else { first }..=last);
        let info = describe(&servers[0], stream).await;
        let leader: usize = info["cluster"]["leader"].as_str().unwrap()[1..].parse().unwrap();
        let survivor = (leader + 1) % 3;
        cluster.sql(&fill(&format!("'{stream}.x'"), first, last)).await.unwrap();
        await_count(&servers[survivor], stream, 20).await;
        servers[leader].process.kill();
        await_count(&servers[survivor], stream, expected.len() as u64).await;
        assert_eq!(payloads(&servers[survivor], stream).await, expected);
        servers[leader].process.start().unwrap();
        for stream in ["a", "b", "KV_watchd_cursors"] {
            let is_whole = async || {
                let info = describe(&servers[survivor], stream).await;
                let replicas = info["cluster"]["replicas"].as_array()?;
                replicas.iter().all(|replica| replica["current"] == true).then_some(())
            };
            eventually("the server has caught up", is_whole).await.unwrap();
        }
    }
}
