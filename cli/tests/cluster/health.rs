//! The verdict tells the truth, and the same truth in `status`, `/v1/status` and the metrics.

use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::process::{Child, Command};
use watchd_jepsen::{Cluster, Layout, eventually};

use crate::sinks::database;
use crate::support::*;

const HEALTHY: [&str; 0] = [];

pub async fn get(address: &str, path: &str) -> String {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", &format!("http://{address}{path}")]);
    String::from_utf8(curl.output().await.unwrap().stdout).unwrap()
}

async fn metric(cluster: &Cluster, series: &str) -> Option<f64> {
    let metrics = get(&cluster.coordinators[0].address, "/metrics").await;
    metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

async fn printed(cluster: &Cluster, flags: &[&str]) -> String {
    let arguments = [&["status", "--timeout", "30s"], flags].concat();
    String::from_utf8(cluster.succeed(&arguments).await.unwrap()).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn kinds(problems: &Value) -> Vec<&str> {
    items(problems).iter().map(|problem| problem["kind"].as_str().unwrap()).collect()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    items(list).iter().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

/// Waits until all four show just these problems and `also` holds. Gives the status, and its text.
async fn expect_that(
    cluster: &Cluster,
    wanted: &[&str],
    also: impl Fn(&Value) -> bool,
) -> (Value, String) {
    let headline = match wanted.len() {
        0 => "Healthy\n".to_owned(),
        count => format!("{count} problem"),
    };
    let agree = async || {
        let shows = |status: &Value| {
            status["healthy"] == wanted.is_empty() && kinds(&status["problems"]) == wanted
        };
        let served = get(&cluster.nodes[0].address, "/v1/status").await;
        serde_json::from_str(&served).ok().filter(|status| shows(status) && also(status))?;
        let metrics = get(&cluster.coordinators[0].address, "/metrics").await;
        let mut counts =
            metrics.lines().filter_map(|it| it.strip_prefix("watchd_problems{kind=\""));
        let is_right = |(kind, count): (&str, &str)| {
            count.parse() == Ok(wanted.iter().filter(|wanted| **wanted == kind).count())
        };
        let is_served = |kind: &&str| metrics.contains(&format!("{{kind=\"{kind}\"}}"));
        let is_counted = counts.all(|line| line.split_once("\"} ").is_some_and(is_right));
        (is_counted && wanted.iter().all(is_served)).then_some(())?;
        let text = Some(printed(cluster, &[]).await).filter(|text| text.starts_with(&headline))?;
        let status = cluster.status().await.ok().filter(|status| shows(status) && also(status))?;
        Some((status, text))
    };
    match eventually("", agree).await {
        Ok(agreed) => agreed,
        Err(_) => panic!("{wanted:?} was due:\n{}", printed(cluster, &["--verbose"]).await),
    }
}

async fn expect(cluster: &Cluster, wanted: &[&str]) -> (Value, String) {
    expect_that(cluster, wanted, |_| true).await
}

#[track_caller]
pub fn assert_has(text: &str, phrases: &[&str]) {
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in:\n{text}"));
}

/// A process of the test's own PostgreSQL, which goes on when this is dropped.
pub struct Paused(Pid);

impl Paused {
    pub fn new(pid: i32) -> Self {
        let pid = Pid::from_raw(pid).unwrap();
        kill_process(pid, Signal::STOP).unwrap();
        Self(pid)
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        _ = kill_process(self.0, Signal::CONT);
    }
}

/// A session with a transaction that has written, and its pid.
async fn open_transaction(cluster: &Cluster) -> (tokio_postgres::Client, i32) {
    let session = cluster.postgres.client().await.unwrap();
    session.batch_execute("BEGIN; CREATE TABLE unfinished ()").await.unwrap();
    let pid = session.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
    (session, pid)
}

async fn run_the_fix(cluster: &Cluster, status: &Value) {
    let sql = status["problems"][0]["run"].as_str().unwrap();
    let sql = sql.replace("your_table (columns_to_serve) WHERE (rows_to_serve)", "t");
    cluster.sql(&sql).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn trouble_on_the_source_is_one_problem_whose_fix_works() {
    let setup = format!(
        "{TABLE_T}; CREATE ROLE app LOGIN REPLICATION IN ROLE pg_read_all_data;
         DO $$ BEGIN FOR n IN 1..8 LOOP
           EXECUTE format('CREATE TABLE u%s (id int PRIMARY KEY); ALTER PUBLICATION watchd ADD TABLE u%1$s', n);
         END LOOP; END $$"
    );
    let postgres = postgres_with(&[("max_slot_wal_keep_size", "64MB")], &setup).await;
    let url = postgres.url().replace("postgres@", "app@");
    let layout = Layout { nodes: 2, ..Layout::default() };
    let cluster = Cluster::start_on(Path::new(WATCHD), postgres, &url, layout).unwrap();
    let (_, text) = expect(&cluster, &HEALTHY).await;
    assert!(text.contains("tables: 9 ready") && text.lines().count() <= 10, "{text}");
    assert_has(
        &printed(&cluster, &["--verbose"]).await,
        &["table public.u8: ready", "standby node-"],
    );

    a_rewrite_waits_for_a_transaction(&cluster).await;
    a_resync_names_its_column(&cluster).await;
    the_walsender_stops(&cluster).await;

    let revoke = "DO $$ DECLARE f regprocedure; BEGIN
        FOR f IN SELECT oid FROM pg_proc WHERE proname = 'pg_logical_emit_message' LOOP
          EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', f);
        END LOOP; END $$";
    cluster.sql(revoke).await.unwrap();
    run_the_fix(&cluster, &expect(&cluster, &["barriers_failing"]).await.0).await;
    expect(&cluster, &HEALTHY).await;
    cluster.succeed(&["get", "t", "1"]).await.unwrap();

    // No check knows of this one, so only a barrier can show it.
    let emit = "pg_logical_emit_message";
    let flush = if major() >= 17 { ", bool" } else { "" };
    let rename = |from, to| {
        format!("ALTER FUNCTION pg_catalog.{from}(bool, text, text{flush}) RENAME TO {to}")
    };
    let failing = "CREATE FUNCTION pg_catalog.pg_logical_emit_message(bool, text, text) RETURNS pg_lsn LANGUAGE plpgsql
                   AS $$ BEGIN RAISE 'out of order'; END $$";
    cluster.sql(&format!("{}; {failing}", rename(emit, "spare"))).await.unwrap();
    // The reader's prepared statement has the old function, so it must connect again.
    cluster.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots").await.unwrap();
    // A barrier of an idle source writes nothing, unless it is also to look for a table.
    let unknown = cluster.run(&["get", "unknown", "1", "--timeout", "3s"]).await.unwrap();
    assert_refused(unknown, &["no headway"]);
    assert_has(&expect(&cluster, &["barriers_failing"]).await.1, &["out of order"]);
    let mend = format!("DROP FUNCTION {emit}(bool, text, text); {}", rename("spare", emit));
    cluster.sql(&mend).await.unwrap();
    cluster.succeed(&["get", "t", "1"]).await.unwrap();

    cluster
        .sql("ALTER PUBLICATION watchd DROP TABLE t, u1, u2, u3, u4, u5, u6, u7, u8")
        .await
        .unwrap();
    run_the_fix(&cluster, &expect(&cluster, &["publication_empty"]).await.0).await;
    expect(&cluster, &HEALTHY).await;
    cluster.sql("DROP PUBLICATION watchd").await.unwrap();
    let is_gone = |status: &Value| status["problems"].to_string().contains("CREATE PUBLICATION");
    run_the_fix(&cluster, &expect_that(&cluster, &["publication_empty"], is_gone).await.0).await;
    expect(&cluster, &HEALTHY).await;

    let (_session, pid) = open_transaction(&cluster).await;
    for _ in 0..3 {
        cluster.sql("UPDATE t SET id = id WHERE id = 1; SELECT pg_switch_wal()").await.unwrap();
    }
    let names_it = |status: &Value| status["problems"].to_string().contains(&format!("pid {pid}"));
    let (_, text) = expect_that(&cluster, &["wal_retained"], names_it).await;
    assert_has(&text, &["max_slot_wal_keep_size"]);
}

async fn a_rewrite_waits_for_a_transaction(cluster: &Cluster) {
    let (_session, pid) = open_transaction(cluster).await;
    cluster.sql("ALTER TABLE t ALTER v TYPE text USING v || '!'").await.unwrap();
    cluster.sql("UPDATE t SET v = 'new'").await.unwrap();
    let lags =
        |status: &Value| named(&status["tables"], "public.t")["lag_seconds"].as_u64() > Some(0);
    let (status, text) = expect_that(cluster, &["open_transaction"], lags).await;
    assert_has(&text, &[&format!("pid {pid}"), "So table public.t: fresh reads fail", "t: HELD"]);
    assert!(named(&status["tables"], "public.t")["lag_bytes"].as_u64() > Some(0));
    assert_eq!(named(&status["tables"], "public.u1")["state"], "ready");
    assert!(!cluster.run(&["get", "t", "1", "--timeout", "1s"]).await.unwrap().status.success());
    run_the_fix(cluster, &status).await;
    expect(cluster, &HEALTHY).await;
    cluster.succeed(&["get", "t", "1", "--timeout", "10s"]).await.unwrap();
}

async fn a_resync_names_its_column(cluster: &Cluster) {
    let mut consumer = Consumer::of_t(cluster).await;
    for (change, detail) in [
        ("ADD seats int DEFAULT 1", "column seats was added with values for existing rows"),
        ("RENAME seats TO places", "column seats was renamed to places"),
        ("ALTER places TYPE bigint", "column places changed its type from integer to bigint"),
        ("DROP places", "column places was dropped"),
    ] {
        cluster.sql(&format!("ALTER TABLE t {change}")).await.unwrap();
        consumer.catch_up(cluster, "t").await;
        assert_eq!(consumer.resyncs.pop().unwrap()["detail"], detail);
        let is_listed =
            |status: &Value| items(&status["resyncs"]).iter().any(|it| it["detail"] == detail);
        let (_, text) = expect_that(cluster, &HEALTHY, is_listed).await;
        assert_has(&text, &[&format!("resync of public.t: schema_changed ({detail})")]);
    }
}

async fn the_walsender_stops(cluster: &Cluster) {
    let sql = cluster.postgres.client().await.unwrap();
    let walsender = "SELECT active_pid FROM pg_replication_slots WHERE NOT temporary";
    let paused = Paused::new(sql.query_one(walsender, &[]).await.unwrap().get(0));
    cluster.sql("INSERT INTO u1 SELECT generate_series(1, 20000)").await.unwrap();
    let is_behind = |table: &Value| {
        table["lag_bytes"].as_u64() > Some(1 << 20) && table["lag_seconds"].as_u64() >= Some(5)
    };
    let all_are = |status: &Value| items(&status["tables"]).iter().all(is_behind);
    let (status, text) = expect_that(cluster, &["reader_lagging"], all_are).await;
    assert_has(&text, &["So 9 tables", "tables: 9 stale"]);
    assert!(items(&status["nodes"]).iter().all(|node| node["state"] == "live"));
    assert!(metric(cluster, "watchd_table_lag_seconds").await >= Some(5.0));
    assert!(metric(cluster, "watchd_table_lag_bytes").await > Some(1e6));
    drop(paused);
    let has_caught_up = |status: &Value| status["tables"][0]["lag_bytes"] == 0;
    expect_that(cluster, &HEALTHY, has_caught_up).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn dead_nodes_stay_down_until_they_are_forgotten_and_drained_ones_look_drained() {
    let layout = Layout { coordinator_flags: &["--replace-after", "1s"], ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    assert_refused(
        cluster.run(&["drain", "node-2", "--forget"]).await.unwrap(),
        &["node-2 is running", "stop it"],
    );
    cluster.nodes[2].kill();
    let is_drained = |status: &Value| {
        let node = &status["nodes"][2];
        node["state"] == "drained" && node["live"] == false
    };
    assert_has(&expect_that(&cluster, &HEALTHY, is_drained).await.1, &[") drained, owns 0 ranges"]);
    cluster.succeed(&["drain", "node-2", "--undo"]).await.unwrap();

    cluster.nodes[1].kill();
    let is_replaced = |status: &Value| {
        let is_alone = |range: &Value| range["owner"] == "node-0" && range["standbys"] == json!([]);
        items(&status["tables"][0]["ranges"]).iter().all(is_alone)
    };
    let (status, text) = expect_that(&cluster, &["node_down", "node_down"], is_replaced).await;
    assert_has(&text, &["node node-1: it is down", "node node-2: it is down", "have no standby"]);
    assert_eq!(kinds(&status["problems"][0]["consequences"]), ["ranges_degraded"]);
    assert_eq!(metric(&cluster, "watchd_nodes{state=\"down\"}").await, Some(2.0));
    assert_eq!(metric(&cluster, "watchd_ranges{state=\"degraded\"}").await, Some(4.0));

    cluster.coordinators[0].kill();
    cluster.coordinators[0].start().unwrap();
    expect(&cluster, &["node_down", "node_down"]).await;
    for node in ["node-1", "node-2"] {
        cluster.succeed(&["drain", node, "--forget"]).await.unwrap();
    }
    expect(&cluster, &["too_few_nodes"]).await;
    cluster.nodes[1].start().unwrap();
    expect(&cluster, &HEALTHY).await;

    cluster.postgres.stop().await.unwrap();
    let is_old = |status: &Value| status["tables"][0]["lag_seconds"].as_u64() >= Some(5);
    let (status, _) = expect_that(&cluster, &["source_not_streaming"], is_old).await;
    assert!(items(&status["nodes"]).iter().all(|node| node["state"] == "live"), "{status}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_sink_that_stops_stays_with_its_error_and_a_growing_lag_until_it_is_forgotten() {
    let layout = Layout { nodes: 2, ..Layout::default() };
    let cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let (url, target) = database(&cluster, "target", "").await;
    let start = || -> Child {
        let mut sync = cluster.command(&["sync", "t", "--name", "copier", "--into", &url]);
        sync.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let runs = |status: &Value| status["sinks"][0]["state"] == "running";
    let mut sync = start();
    expect_that(&cluster, &HEALTHY, runs).await;

    sync.kill().await.unwrap();
    let (before, text) = expect(&cluster, &["sink_stopped"]).await;
    assert_has(&text, &["sink copier: it was killed", "watchd sink forget copier", "at version "]);
    cluster
        .sql("INSERT INTO t SELECT id, 'more' FROM generate_series(100, 1000) id")
        .await
        .unwrap();
    let has_grown = |status: &Value| {
        let grew = |measure: &str| {
            status["sinks"][0][measure].as_u64() > before["sinks"][0][measure].as_u64()
        };
        grew("lag_bytes") && grew("lag_seconds")
    };
    let (after, _) = expect_that(&cluster, &["sink_stopped"], has_grown).await;
    assert_eq!(after["sinks"][0]["version"], before["sinks"][0]["version"]);
    assert_eq!(metric(&cluster, "watchd_sink_stopped{sink=\"copier\"}").await, Some(1.0));
    assert!(metric(&cluster, "watchd_sink_lag_seconds{sink=\"copier\"}").await > Some(0.0));

    target.batch_execute("ALTER TABLE t ADD CONSTRAINT no_bad CHECK (v <> 'bad')").await.unwrap();
    let mut sync = start();
    expect_that(&cluster, &HEALTHY, runs).await;
    cluster.sql("INSERT INTO t VALUES (99, 'bad')").await.unwrap();
    assert!(!sync.wait().await.unwrap().success());
    let (status, text) = expect(&cluster, &["sink_stopped"]).await;
    assert_has(&text, &["it stopped with an error", "no_bad"]);
    assert_has(status["sinks"][0]["problem"].as_str().unwrap(), &["no_bad"]);

    cluster.succeed(&["sink", "forget", "copier"]).await.unwrap();
    assert_eq!(expect(&cluster, &HEALTHY).await.0["sinks"], json!([]));

    a_relay_stops_at_a_gap(&cluster).await;
}

async fn a_relay_stops_at_a_gap(cluster: &Cluster) {
    let outbox = "CREATE TABLE outbox (id int PRIMARY KEY, subject text, key text, payload text);
         ALTER PUBLICATION watchd ADD TABLE outbox";
    cluster.sql(outbox).await.unwrap();
    let webhook = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let into = format!("http://{}/", webhook.local_addr().unwrap());
    let store = format!("sqlite:{}", cluster.root().join("relay.db").display());
    let mut relay =
        cluster.command(&["relay", "outbox", "--into", &into, "--cursor-store", &store]);
    let mut relay = relay.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    expect_that(cluster, &HEALTHY, |status| status["sinks"][0]["state"] == "running").await;
    let unpublished_insert =
        "ALTER PUBLICATION watchd DROP TABLE outbox; INSERT INTO outbox VALUES (1);
                              DELETE FROM outbox; ALTER PUBLICATION watchd ADD TABLE outbox";
    cluster.sql(unpublished_insert).await.unwrap();
    let (status, _) = expect(cluster, &["sink_stopped"]).await;
    assert_has(status["sinks"][0]["problem"].as_str().unwrap(), &["gap"]);
    assert!(!relay.wait().await.unwrap().success());
}
