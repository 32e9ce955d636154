//! A rolling upgrade from the last release, under writes, with that release's caches and sinks attached.
//! `make test-upgrade` builds that release, and names its folder in `WATCHD_RELEASE_BIN`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use serde_json::Value;
use watchd_jepsen::{Cluster, Layout, Process, eventually, free_address};

use crate::sinks::relay::receiver::{Post, Receiver};
use crate::sinks::{catch_up, sqlite};
use crate::support::{Consumer, WATCHD, postgres_with, select, sorted};

const TENANTS: u64 = 100;
/// Rounds that must pass after each member has been replaced.
const ROUNDS_PER_STEP: u64 = 10;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs the last release"]
async fn with_the_coordinators_first() {
    upgrade(["coordinator-0", "coordinator-1", "coordinator-2", "node-0", "node-1", "node-2"])
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs the last release"]
async fn with_both_side_by_side_as_the_chart_does() {
    upgrade(["node-2", "coordinator-2", "node-1", "node-0", "coordinator-1", "coordinator-0"])
        .await;
}

/// Grants a tenant's permission and revokes it, and asks the caches about it after each commit.
async fn round(sql: &tokio_postgres::Client, caches: &[String], number: u64) {
    let tenant = 1 + number * 7 % TENANTS;
    let address = &caches[number as usize % caches.len()];
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let body = async |request: reqwest::RequestBuilder| {
        let response = request.send().await.unwrap();
        let status = response.status();
        let text = response.text().await.unwrap();
        assert!(status.is_success(), "round {number}: {status}: {text}");
        text
    };
    for (statement, is_allowed) in [
        (
            format!(
                "INSERT INTO permissions (tenant, group_name, resource) VALUES ({tenant}, 'finance', 'report')"
            ),
            true,
        ),
        ("DELETE FROM permissions WHERE resource = 'report'".into(), false),
    ] {
        sql.batch_execute(&statement).await.unwrap();
        let token = body(http.post(format!("http://{address}/token"))).await;
        let url = format!(
            "http://{address}/tenants/{tenant}/check?user=ada&resource=report&after={token}"
        );
        let decision: Value = serde_json::from_str(&body(http.get(url)).await).unwrap();
        assert_eq!(decision["allowed"], is_allowed, "round {number}");
    }
    let record = format!("INSERT INTO rounds VALUES ({number}); {}", message(number));
    sql.batch_execute(&record).await.unwrap();
}

fn message(number: u64) -> String {
    format!("INSERT INTO outbox VALUES ({number}, 'round', '{number}')")
}

async fn upgrade(order: [&str; 6]) {
    watchd_net::tls::install_default_provider();
    let release =
        PathBuf::from(std::env::var_os("WATCHD_RELEASE_BIN").expect("run `make test-upgrade`"));
    let schema = std::fs::read_to_string(release.join("../source/examples/authz/schema.sql"))
        .unwrap()
        + "CREATE TABLE rounds (id int PRIMARY KEY);
           CREATE TABLE outbox (id int PRIMARY KEY, subject text, payload jsonb);
           ALTER PUBLICATION watchd ADD TABLE rounds, outbox";
    let layout = Layout { coordinators: 3, ..Layout::default() };
    let mut cluster =
        Cluster::start(&release.join("watchd"), postgres_with(&[], &schema).await, layout).unwrap();
    cluster.settled().await.unwrap();

    let file = cluster.root().join("sinks.db");
    let webhook = Receiver::start().await;
    let relay = format!("relay outbox --into http://{} --cursor-store", webhook.address);
    let sinks = ["sync permissions rounds --into", "archive rounds --into", &relay]
        .map(|it| format!("{it} sqlite:{}", file.display()));
    let old = |name: &str, program: &str, line: &str| {
        let line = format!("{line} --endpoint {}", cluster.endpoints());
        let arguments = line.split_whitespace().map(str::to_owned).collect();
        let mut process =
            Process::new(&release.join(program), cluster.root(), name, free_address(), arguments);
        process.set_variable("WATCHD_LOG", "off");
        process
    };
    for sink in &sinks {
        catch_up(&cluster, sink).await;
    }
    let mut caches = ["cache-0", "cache-1"].map(|name| old(name, "authz", "").diskless());
    let mut old_sinks =
        [0, 1, 2].map(|index| old(&format!("sink-{index}"), "watchd", &sinks[index]).plain());
    let mut watch = old("watch", "watchd", "watch rounds --text").plain();
    for process in caches.iter_mut().chain(&mut old_sinks).chain([&mut watch]) {
        process.start().unwrap();
    }
    for cache in &caches {
        eventually("a cache is ready", async || cache.is_ready().await.then_some(()))
            .await
            .unwrap();
    }

    let sql = cluster.postgres.client().await.unwrap();
    let addresses = caches.each_ref().map(|cache| cache.address.clone());
    let rounds = AtomicU64::new(0);
    let is_over = AtomicBool::new(false);
    let write = async {
        while !is_over.load(Ordering::Relaxed) {
            round(&sql, &addresses, rounds.load(Ordering::Relaxed)).await;
            rounds.fetch_add(1, Ordering::Relaxed);
        }
    };
    let roll = async {
        for name in order {
            let mut members = cluster.nodes.iter_mut().chain(&mut cluster.coordinators);
            let member = members.find(|member| member.name == name).unwrap();
            assert!(member.terminate().await.unwrap().success(), "{}", member.log());
            member.program = WATCHD.into();
            member.start().unwrap();
            eventually("it is ready", async || member.is_ready().await.then_some(()))
                .await
                .unwrap();
            let goal = rounds.load(Ordering::Relaxed) + ROUNDS_PER_STEP;
            let has_gone_on = async || (rounds.load(Ordering::Relaxed) >= goal).then_some(());
            eventually("the caches answer", has_gone_on).await.unwrap();
            cluster.settled().await.unwrap();
        }
        is_over.store(true, Ordering::Relaxed);
    };
    tokio::join!(write, roll);

    let source = sorted(select(&sql, "SELECT * FROM rounds").await);
    let has_all = async || {
        let mut consumer = Consumer::default();
        let log = watch.log();
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.for_each(|line| consumer.apply(serde_json::from_str(line).expect(line)));
        (consumer.rows() == source).then_some(consumer)
    };
    let mut consumer = eventually("the old watch has every row", has_all).await.unwrap();
    assert_eq!(consumer.take_reasons(), ["initial"]);
    for address in &addresses {
        let metrics = reqwest::Client::builder()
            .no_proxy()
            .build()
            .unwrap()
            .get(format!("http://{address}/metrics"));
        let metrics = metrics.send().await.unwrap().text().await.unwrap();
        let counts = Vec::from_iter(
            metrics
                .lines()
                .filter(|it| it.starts_with("watchd_sdk_resyncs_total") && !it.ends_with(" 0")),
        );
        assert!(counts.len() == 1 && counts[0].contains("initial"), "{counts:?}");
    }
    let count = |table: &str| sqlite(&file, &format!("SELECT count(*) || '' FROM {table}"));
    let inserts = "watchd_events WHERE type = 'insert'";
    let expected = [source.len().to_string()];
    let is_kept =
        async || (count("rounds") == expected && count(inserts) == expected).then_some(());
    eventually("the old sinks have every row", is_kept).await.unwrap();

    // The changelog's last steps: the sinks and a cursor go on in this release, and DDL is allowed again.
    for sink in &mut old_sinks {
        assert!(sink.terminate().await.unwrap().success(), "{}", sink.log());
    }
    catch_up(&cluster, &sinks[2]).await;
    let next = rounds.into_inner();
    let mut relayed = webhook.take();
    let mut ids = HashSet::new();
    relayed.retain(|post| ids.insert(post.header("webhook-id").to_owned()));
    assert_eq!(Vec::from_iter(relayed.iter().map(Post::payload)), Vec::from_iter(0..next));

    cluster.watchd = Path::new(WATCHD).into();
    cluster.sql(&message(next)).await.unwrap();
    cluster.sql("INSERT INTO rounds VALUES (-1); ALTER TABLE rounds ADD note text").await.unwrap();
    for sink in &sinks {
        catch_up(&cluster, sink).await;
    }
    assert_eq!(webhook.take_payloads(), [next]);
    consumer.catch_up(&cluster, "rounds").await;
    assert_eq!((consumer.take_reasons().len(), consumer.rows().len()), (0, source.len() + 1));
    assert_eq!(count(inserts), [(source.len() + 1).to_string()]);
    assert_eq!(count("watchd_events WHERE type = 'gap'"), ["0"]);
    cluster.succeed(&["verify", "--into", &format!("sqlite:{}", file.display())]).await.unwrap();
}
