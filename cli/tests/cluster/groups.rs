//! Cache groups on a real cluster: capacity, outages, SQL loaders, and the operator's commands.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_sdk::{Answer, Client, Degraded, Error, Fresh, Group, Loaded, Options, Rows};

use crate::support::*;

#[derive(Deserialize)]
struct Text {
    v: String,
}

type Cache = Group<Rows<Text>>;

async fn join(client: &Client, name: &str, capacity: u64) -> Cache {
    client
        .group("cache")
        .table::<Text>("t")
        .capacity(capacity)
        .advertise(name)
        .join()
        .await
        .unwrap()
}

fn text(rows: &Rows<Text>) -> String {
    rows.iter().map(|row| row.v.as_str()).collect()
}

/// From whichever member answers.
async fn ask(caches: &[Cache], id: i32, fresh: Fresh) -> Answer<String> {
    let anyone = async || {
        for cache in caches {
            if let Ok(answer) = cache.read(id, fresh, text).await {
                return Some(answer);
            }
        }
        None
    };
    eventually("a member answers", anyone).await.unwrap()
}

async fn group_status(cluster: &Cluster, wanted: impl Fn(&[Value], &[Value]) -> bool) -> Value {
    let probe = async || {
        let group = cluster.status().await.ok()?["groups"][0].take();
        wanted(group["members"].as_array()?, group["ranges"].as_array()?).then_some(group)
    };
    eventually("the group is as expected", probe).await.unwrap()
}

async fn printed(cluster: &Cluster, arguments: &[&str]) -> String {
    let output = cluster.run(arguments).await.unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_cold_start_and_the_loss_of_half_the_members_overfill_nobody() {
    const CAPACITY: u64 = 740_000;
    let cluster = cluster_with(
        "CREATE TABLE t (id int PRIMARY KEY, v text);
         INSERT INTO t SELECT id, repeat('x', 1000) FROM generate_series(1, 1000) id;
         CREATE PUBLICATION watchd FOR TABLE t",
    )
    .await;
    let client = cluster.client().await.unwrap();
    let at_rest = |count: usize, whole: bool| {
        move |members: &[Value], ranges: &[Value]| {
            let is_full = |member: &Value| {
                member["state"] == "ready" && member["bytes"].as_u64() > Some(CAPACITY / 2)
            };
            let unowned = ranges.iter().filter(|range| range["state"] == "unowned").count();
            let owned = ranges.iter().filter(|range| range["state"] == "owned").count();
            members.len() == count
                && members
                    .iter()
                    .all(|member| is_full(member) && member["bytes"].as_u64() <= Some(CAPACITY))
                && owned + unowned == ranges.len()
                && (unowned == 0) == whole
        }
    };
    let unowned_reads = async |caches: &[Cache]| {
        let mut unowned = 0;
        for id in (1..=1000).step_by(25) {
            let answer = ask(caches, id, Fresh::Any).await;
            assert_eq!(answer.value.len(), 1000);
            unowned += usize::from(answer.epoch.is_none());
        }
        unowned
    };

    let mut caches = vec![join(&client, "a", CAPACITY).await];
    group_status(&cluster, at_rest(1, false)).await;
    assert!((24..=33).contains(&unowned_reads(&caches).await));
    assert!(printed(&cluster, &["status"]).await.contains("no member has room"));

    for name in ["b", "c", "d"] {
        caches.push(join(&client, name, CAPACITY).await);
    }
    group_status(&cluster, at_rest(4, true)).await;
    assert_eq!(unowned_reads(&caches).await, 0);

    caches.truncate(2);
    let before = Vec::from_iter(
        caches.iter().flat_map(Cache::ranges).filter(|range| range.version.is_some()),
    );
    group_status(&cluster, at_rest(2, false)).await;
    assert!((10..=24).contains(&unowned_reads(&caches).await));
    let after = caches[0].ranges();
    assert!(
        before
            .iter()
            .all(|old| after.iter().any(|now| now.start == old.start && now.owner.is_some()))
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn each_freshness_mode_with_the_source_the_quorum_or_all_nodes_down() {
    let mut cluster = cluster_with(TABLE_T).await;
    let options = Options::default().read_timeout(Duration::from_secs(2));
    let client = options.connect(&cluster.endpoints()).await.unwrap();
    let (cache, view) =
        ([join(&client, "a", u64::MAX).await], client.view::<Text>("t").await.unwrap());
    cache[0].ready().await.unwrap();
    let outcome = |error: Option<Error>| match error {
        None => "answer",
        Some(Error::Stale(_)) => "stale",
        Some(Error::LeaseLapsed) => "lapsed",
        Some(other) => panic!("{other}"),
    };
    let cut_off = ["answer", "answer", "answer", "stale", "stale"];
    for (down, of_owner, of_view, through) in [
        ("source", cut_off, cut_off, "answer"),
        ("nodes", cut_off, cut_off, "stale"),
        ("quorum", ["lapsed"; 5], ["answer"; 5], "answer"),
    ] {
        let proved = async || cache[0].read(1, Fresh::Linearizable, text).await.ok();
        let reached = eventually("the cache is proved", proved).await.unwrap().version;
        eventually("the view is proved", async || view.read(Fresh::Linearizable).await.ok())
            .await
            .unwrap();
        match down {
            "source" => cluster.postgres.crash().await.unwrap(),
            "nodes" => cluster.nodes.iter_mut().for_each(|node| node.kill()),
            _ => {
                cluster.coordinators[0].kill();
                eventually("the lease lapses", async || {
                    cache[0].read(1, Fresh::Any, text).await.err()
                })
                .await
                .unwrap();
            }
        }
        let modes = [
            Fresh::Any,
            Fresh::AtLeast(reached),
            Fresh::Within(Duration::from_secs(600)),
            Fresh::Within(Duration::ZERO),
            Fresh::Linearizable,
        ];
        for (index, fresh) in modes.into_iter().enumerate() {
            let (owner, view) = tokio::join!(cache[0].read(1, fresh, text), view.read(fresh));
            assert_eq!(
                [outcome(owner.err()), outcome(view.err())],
                [of_owner[index], of_view[index]],
                "{fresh:?} with the {down} down"
            );
        }
        let (degraded, read_through) = tokio::join!(
            cache[0].read_degraded(1, Fresh::Linearizable, text),
            cache[0].read_through(1, Fresh::Any, text)
        );
        assert!(
            matches!(degraded, Ok(Degraded::Unproved { last, age: Some(_), .. }) if last.value == "v1")
        );
        assert_eq!(outcome(read_through.err()), through, "with the {down} down");
        if down == "source" {
            assert!(
                printed(&cluster, &["explain", "cache", "1"])
                    .await
                    .contains("HELD BACK by the source")
            );
            cluster.postgres.resume().await.unwrap();
        }
        cluster.start_members().unwrap();
        cluster.settled().await.unwrap();
    }
    assert_eq!(ask(&cache, 1, Fresh::Linearizable).await.value, "v1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_misses_a_streamed_commit_is_never_cached() {
    let settings = [("synchronous_standby_names", "absent"), ("synchronous_commit", "local")];
    let mut cluster = settled(postgres_with(&settings, TABLE_T).await, Layout::default()).await;
    let writer = cluster.postgres.client().await.unwrap();
    let waiting = tokio::spawn(async move {
        writer
            .batch_execute("SET synchronous_commit = on; UPDATE t SET v = 'new' WHERE id = 1")
            .await
    });
    let streamed =
        async || cluster.lines(&["get", "t", "1"]).await.ok().filter(|rows| rows[0]["v"] == "new");
    eventually("the commit is streamed", streamed).await.unwrap();

    // The cache never sees the event, and after a restart neither does the reader.
    let sql = Arc::new(cluster.postgres.client().await.unwrap());
    let loader = move |key: Vec<String>| {
        let sql = sql.clone();
        async move {
            let row = sql
                .query_one(
                    "SELECT v, pg_current_snapshot()::text FROM t WHERE id = $1",
                    &[&key[0].parse::<i32>()?],
                )
                .await?;
            Ok(Loaded { value: row.get::<_, String>(0), bytes: 32, snapshot: row.get(1) })
        }
    };
    let client = Options::default()
        .read_timeout(Duration::from_secs(2))
        .connect(&cluster.endpoints())
        .await
        .unwrap();
    let cache =
        client.group("g").look_aside_sql(["t"], loader).advertise("a").join().await.unwrap();
    cache.ready().await.unwrap();
    for restart in [false, true] {
        if restart {
            let lsn = client.barrier().await.unwrap().lsn;
            let query =
                format!("SELECT FROM pg_replication_slots WHERE confirmed_flush_lsn >= '{lsn}'");
            let sql = cluster.postgres.client().await.unwrap();
            eventually("the slot has passed it", async || {
                sql.query_opt(&query, &[]).await.unwrap()
            })
            .await
            .unwrap();
            cluster.nodes.iter_mut().for_each(|node| node.kill());
            cluster.start_members().unwrap();
        }
        let refused = async || {
            cache
                .read(1, Fresh::Any, String::clone)
                .await
                .unwrap_err()
                .to_string()
                .contains("synchronous standby")
                .then_some(())
        };
        eventually("the read says why", refused).await.unwrap();
    }

    cluster
        .sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
        .await
        .unwrap();
    waiting.await.unwrap().unwrap();
    let answer =
        eventually("it is filled", async || cache.read(1, Fresh::Any, String::clone).await.ok());
    assert_eq!(answer.await.unwrap().value, "new");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn an_operator_reshapes_explains_and_evicts_and_a_new_history_keeps_the_owners() {
    let mut cluster = cluster_with(TABLE_T).await;
    let client = cluster.client().await.unwrap();
    let caches = [join(&client, "a", u64::MAX).await, join(&client, "b", u64::MAX).await];
    tokio::try_join!(caches[0].ready(), caches[1].ready()).unwrap();
    let router = client.router("cache").await.unwrap();

    let mut last = ask(&caches, 20, Fresh::Any).await;
    for verb in ["merge", "split"] {
        cluster.lines(&["group", verb, "cache", "20"]).await.unwrap();
        let newer =
            async || Some(ask(&caches, 20, Fresh::Any).await).filter(|now| now.epoch > last.epoch);
        let now = eventually("the epoch rises", newer).await.unwrap();
        assert!(now.value == "v20" && now.version >= last.version);
        last = now;
    }
    let explained = async || {
        let explained =
            cluster.lines(&["explain", "cache", "20", "--json"]).await.unwrap().remove(0);
        Some(explained).filter(|explained| explained["held_back_by"].is_null())
    };
    let explained = eventually("nothing holds it back", explained).await.unwrap();
    assert!(explained["cache_version"].as_str() >= explained["source_version"].as_str());
    assert_eq!(explained["nodes"][0]["table"], "public.t");
    let causes = Vec::from_iter(
        explained["handoffs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|handoff| handoff["cause"].as_str().unwrap()),
    );
    assert!(
        ["granted", "released", "merged", "split"].iter().all(|cause| causes.contains(cause)),
        "{causes:?}"
    );
    for (arguments, problem) in [
        (&["explain", "cash", "20"][..], "there are cache"),
        (&["explain", "cache", "twenty"], "does not fit"),
        (&["group", "evict", "cache", "z"], "there are a, b"),
    ] {
        assert!(printed(&cluster, arguments).await.contains(problem), "{arguments:?}");
    }

    cluster.nodes.iter_mut().for_each(|node| node.kill());
    let sql = cluster.postgres.client().await.unwrap();
    let drop_slot = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots";
    eventually("the slot is dropped", async || sql.batch_execute(drop_slot).await.ok())
        .await
        .unwrap();
    sql.batch_execute("UPDATE t SET v = 'new'").await.unwrap();
    cluster.start_members().unwrap();
    let reborn = ask(&caches, 20, Fresh::Linearizable).await;
    assert!(reborn.value == "new" && reborn.version.history != last.version.history);

    cluster.lines(&["group", "evict", "cache", "a"]).await.unwrap();
    assert!(!caches[0].is_ready() && caches[0].leave().await.is_ok());
    for id in 1..=40 {
        // A range that b has had all along may not have its new snapshot yet. One from a must.
        let any = ask(&caches[1..], id, Fresh::Any).await;
        let is_old = any.version.history == last.version.history;
        assert_eq!(any.value, if is_old { format!("v{id}") } else { "new".into() });
        assert!(!is_old || any.epoch.is_some_and(|epoch| epoch.0 < reborn.version.history.0));
        assert_eq!(ask(&caches[1..], id, Fresh::Linearizable).await.value, "new");
    }
    eventually("the router has heard", async || (router.members() == ["b"]).then_some(()))
        .await
        .unwrap();
    caches[1].leave().await.unwrap();
    eventually("the group has gone", async || router.owner("any").ok().filter(Option::is_none))
        .await
        .unwrap();
}
