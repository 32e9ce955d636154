use std::cell::RefCell;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use watchd_jepsen::{Cluster, DEADLINE, eventually};

use super::*;
use crate::support::*;

const EVENTS: &str = "Accept: text/event-stream";

/// Every one is held against the OpenAPI description in the end.
#[derive(Clone, Serialize)]
struct Exchange {
    target: String,
    status: u16,
    headers: Value,
    body: String,
    /// Whether the body ended cleanly.
    is_whole: bool,
}

impl Exchange {
    fn lines(&self) -> Vec<Value> {
        let lines = self.body.lines().filter(|line| !line.is_empty() && !line.starts_with("id: "));
        lines.map(|line| serde_json::from_str(line.trim_start_matches("data: ")).unwrap()).collect()
    }

    fn version(&self) -> &str {
        self.headers["watchd-version"][0].as_str().unwrap()
    }

    fn kinds(&self) -> String {
        let mut kinds = Vec::from_iter(
            self.lines().into_iter().map(|line| line["type"].as_str().unwrap().to_owned()),
        );
        kinds.retain(|kind| !["progress", "heartbeat"].contains(&&**kind));
        kinds.dedup();
        kinds.join(" ")
    }
}

struct Curl {
    address: String,
    exchanges: RefCell<Vec<Exchange>>,
}

impl Curl {
    fn command(&self, target: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--no-buffer", "--globoff", "--noproxy", "*", "--max-time", "60"]);
        curl.arg(format!("http://{}{target}", self.address)).kill_on_drop(true);
        curl
    }

    async fn send(&self, target: &str, flags: &[&str]) -> Exchange {
        let mut curl = self.command(target);
        let output = curl
            .args(flags)
            .args(["--write-out", "%{stderr}[%{http_code},%{header_json}]"])
            .output()
            .await
            .unwrap();
        let (status, headers) = serde_json::from_slice(&output.stderr).unwrap();
        let body = String::from_utf8(output.stdout).unwrap();
        let is_whole = output.status.success();
        let exchange = Exchange { target: target.into(), status, headers, body, is_whole };
        self.exchanges.borrow_mut().push(exchange.clone());
        exchange
    }

    async fn get(&self, target: &str) -> Exchange {
        let exchange = self.send(target, &[]).await;
        assert!(exchange.status == 200 && exchange.is_whole, "{target}: {}", exchange.body);
        exchange
    }

    async fn assert_refused(&self, target: &str, status: u16, code: &str, words: &str) {
        let exchange = self.send(target, &[]).await;
        let error = &exchange.lines()[0]["error"];
        assert_eq!((exchange.status, &error["code"]), (status, &json!(code)), "{target}: {error}");
        assert!(error["message"].as_str().unwrap().contains(words), "{target}: {error}");
    }
}

#[tokio::test]
async fn curl_is_enough_and_the_description_fits() {
    let odd = r#"CREATE TABLE "a&b" (k text, n numeric, PRIMARY KEY (k, n));
        INSERT INTO "a&b" VALUES (E'x +\n', 12345678901234567890.10); ALTER PUBLICATION watchd ADD TABLE "a&b""#;
    let mut cluster = cluster_with(&format!("{TABLE_T}; {odd}")).await;
    let curl = Curl { address: cluster.nodes[0].address.clone(), exchanges: RefCell::default() };
    reads_mirror_their_commands(&cluster, &curl).await;
    watches_resume(&cluster, &curl).await;
    patches_and_old_rows_mirror_the_command(&cluster, &curl).await;
    a_watch_waits_for_its_table(&cluster, &curl).await;
    bad_requests_say_why(&curl).await;
    a_watch_outlives_another_node(&mut cluster, &curl).await;
    what_cannot_be_proved_is_refused(&cluster, &curl).await;

    let description = curl.get("/v1/openapi.yaml").await.body;
    let input = json!({ "description": description, "exchanges": curl.exchanges });
    let mut check = tool("python");
    check.arg(repository().join("cli/tests/cluster/clients/openapi_check.py"));
    assert_succeeds(&mut check, input.to_string().as_bytes()).await;
}

#[tokio::test]
async fn a_scan_that_loses_its_nodes_midway_never_looks_whole() {
    let mut cluster =
        cluster_with(&format!("{TABLE_T}; UPDATE t SET v = repeat('x', 1000000)")).await;
    let curl = Curl { address: cluster.nodes[0].address.clone(), exchanges: RefCell::default() };
    let mut scan = curl.command("/v1/scan?table=t").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(scan.stdout.take().unwrap()).lines();
    assert!(lines.next_line().await.unwrap().is_some());
    cluster.nodes[1..].iter_mut().for_each(|node| node.kill());
    let mut rows = 1;
    while lines.next_line().await.unwrap().is_some() {
        rows += 1;
    }
    const PARTIAL_FILE: i32 = 18;
    assert_eq!((rows < 40, scan.wait().await.unwrap().code()), (true, Some(PARTIAL_FILE)));
}

async fn reads_mirror_their_commands(cluster: &Cluster, curl: &Curl) {
    for (target, command) in [
        ("/v1/scan?table=t", "scan t"),
        ("/v1/scan?table=t&from=5&to=25&text=true", "scan t --from 5 --to 25 --text"),
        ("/v1/scan?table=t&prefix=99", "scan t --prefix 99"),
        ("/v1/get?table=t&key=7", "get t 7"),
        ("/v1/scan?table=%22a%26b%22", "scan \"a&b\""),
        ("/v1/get?table=%22a%26b%22&key=[%22x+%2B%5Cn%22,12345678901234567890.1]", "scan \"a&b\""),
    ] {
        let printed = cluster.succeed(&Vec::from_iter(command.split(' '))).await.unwrap();
        assert_eq!(curl.get(target).await.body, String::from_utf8(printed).unwrap(), "{target}");
    }
    for round in 0..5 {
        cluster.sql(&format!("UPDATE t SET v = '{round}' WHERE id = 1")).await.unwrap();
        let fresh = match round {
            0 => String::new(),
            1 => "&fresh=0s".into(),
            _ => format!("&fresh={}", curl.get("/v1/barrier").await.version()),
        };
        let row = curl.get(&format!("/v1/get?table=t&key=1{fresh}")).await.lines();
        assert_eq!(row, [json!({ "id": 1, "v": round.to_string() })]);
    }
    let many = curl.get("/v1/get-many?table=t&key=99&key=7&text=true").await;
    let rows = json!([null, { "id": "7", "v": "v7" }]);
    assert_eq!(many.lines(), [json!({ "version": many.version(), "rows": rows })]);
    let absent = curl.send("/v1/get?table=t&key=99", &[]).await;
    assert!(
        absent.status == 404
            && absent.body.contains("no_row")
            && absent.body.contains(absent.version())
    );
    assert_eq!(curl.get("/v1/status").await.lines()[0]["nodes"].as_array().unwrap().len(), 3);
}

async fn watches_resume(cluster: &Cluster, curl: &Curl) {
    let first = curl.send("/v1/watch?table=t&text=true&until=now", &["--header", EVENTS]).await;
    let mut consumer = Consumer::default();
    first.lines().into_iter().for_each(|line| consumer.apply(line));
    let cursor = consumer.cursor.clone().unwrap();
    let last_event = first.body.trim_end().rsplit("\n\n").next().unwrap();
    assert!(
        first.is_whole && last_event.starts_with(&format!("id: {cursor}\ndata: ")),
        "{last_event}"
    );
    assert_eq!(first.body.matches("id: ").count(), first.body.matches(r#""progress""#).count());

    let since = humantime::format_rfc3339_micros(watchd_proto::faults::wall_clock());
    cluster.sql(r#"UPDATE t SET v = 'x' WHERE id = 2; DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (50); TRUNCATE "a&b""#).await.unwrap();
    let resumed = format!("Last-Event-ID: {cursor}");
    let by_header = curl
        .send(
            "/v1/watch?table=t&text=true&until=now&since=1000d",
            &["--header", EVENTS, "--header", &resumed],
        )
        .await;
    let by_cursor =
        curl.get(&format!("/v1/watch?table=t&text=true&until=now&after={cursor}")).await;
    assert_eq!([by_header.kinds(), by_cursor.kinds()], ["schema update delete insert"; 2]);
    by_header.lines().into_iter().for_each(|line| consumer.apply(line));
    assert_eq!(consumer.check_t(cluster).await, ["initial"]);

    let both =
        curl.get(&format!("/v1/watch?table=t&table=%22a%26b%22&since={since}&until=now")).await;
    assert_eq!(both.kinds(), "schema update delete insert truncate");
}

/// Without what varies from one run to the next.
fn essence(mut lines: Vec<Value>) -> Vec<Value> {
    lines.retain(|line| {
        !["schema", "progress", "heartbeat"].contains(&line["type"].as_str().unwrap())
    });
    for line in lines.iter_mut().flat_map(Value::as_object_mut) {
        assert_eq!(line.remove("table").unwrap(), "public.m");
        line.retain(|name, _| !["ordinal", "xid", "time"].contains(&&**name));
        for name in ["version", "detail"] {
            line.entry(name).and_modify(|value| *value = json!("..."));
        }
    }
    lines
}

async fn patches_and_old_rows_mirror_the_command(cluster: &Cluster, curl: &Curl) {
    let create = "CREATE TABLE m (id int PRIMARY KEY, a int, d int); INSERT INTO m VALUES (1, 1), (2, 2), (3, 3);
        ALTER PUBLICATION watchd ADD TABLE m";
    cluster.sql(create).await.unwrap();
    let first = curl.get("/v1/watch?table=m&until=now").await.lines();
    let cursor = first.last().unwrap()["cursor"].as_str().unwrap();
    for step in [
        "ALTER TABLE m DROP d, ADD c int DEFAULT 7; ALTER TABLE m RENAME a TO b",
        "UPDATE m SET c = 9 WHERE id = 1; DELETE FROM m WHERE id = 2",
        "ALTER TABLE m ADD e text",
        "ALTER PUBLICATION watchd DROP TABLE m; UPDATE m SET id = 4 WHERE id = 3; ALTER PUBLICATION watchd ADD TABLE m",
    ] {
        cluster.sql(step).await.unwrap();
        curl.get("/v1/scan?table=m").await;
    }
    let version = "...";
    let expected = [
        json!({ "type": "alter", "drop": ["d"], "rename": { "a": "b" }, "add": { "c": 7 }, "version": version }),
        json!({ "type": "update", "key": ["1"], "row": { "id": 1, "b": 1, "c": 9 }, "old": { "id": 1, "b": 1, "c": 7 }, "version": version }),
        json!({ "type": "delete", "key": ["2"], "old": { "id": 2, "b": 2, "c": 7 }, "version": version }),
        json!({ "type": "alter", "drop": [], "rename": {}, "add": { "e": null }, "version": version }),
        json!({ "type": "repair", "reason": "schema_changed", "detail": "...", "missed": "anything" }),
        json!({ "type": "delete", "key": ["3"] }),
        json!({ "type": "row", "key": ["4"], "row": { "id": 4, "b": 3, "c": 7, "e": null } }),
    ];
    let target = format!("/v1/watch?table=m&until=now&after={cursor}");
    let command = ["watch", "m", "--patch", "--old", "--until", "now", "--after", cursor];
    for lines in [
        cluster.lines(&command).await.unwrap(),
        curl.get(&format!("{target}&patch=true&old=true")).await.lines(),
        curl.send(&target, &["--data", "patch=true&old=true", "--header", EVENTS]).await.lines(),
    ] {
        let mut lines = essence(lines);
        lines[5..].sort_by_key(|line| line["key"].to_string());
        assert_eq!(lines, expected);
    }
    let as_text = essence(curl.get(&format!("{target}&patch&old&text")).await.lines());
    assert_eq!([&as_text[0]["add"]["c"], &as_text[1]["old"]["c"]], ["7"; 2]);
    let plain = curl.get(&target).await;
    assert!(plain.kinds().ends_with("resync schema row snapshot_end"), "{}", plain.body);
    assert!(
        ["alter", "repair", "old"].iter().all(|word| !plain.body.contains(&format!("\"{word}\"")))
    );
}

async fn a_watch_waits_for_its_table(cluster: &Cluster, curl: &Curl) {
    let mut watch = curl.command("/v1/watch?table=m").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next_with = async |field: &str| loop {
        let line = lines.next_line().await.unwrap().expect("it has ended");
        let line: Value = serde_json::from_str(&line).unwrap();
        if line.get(field).is_some() {
            break line;
        }
    };
    let cursor = next_with("cursor").await["cursor"].as_str().unwrap().to_owned();
    cluster.sql("ALTER PUBLICATION watchd DROP TABLE m").await.unwrap();
    let waiting = next_with("detail").await;
    assert_eq!(waiting["type"], "heartbeat");
    assert!(waiting["detail"].as_str().unwrap().contains("not in publication"), "{waiting}");

    curl.assert_refused(&format!("/v1/watch?table=m&after={cursor}"), 404, "no_table", "").await;
    let resumed = ["--header", EVENTS, "--header", &format!("Last-Event-ID: {cursor}")];
    let retried = curl.send("/v1/watch?table=m", &resumed).await;
    assert_eq!((retried.status, retried.kinds()), (200, "error".into()));

    cluster.sql("ALTER PUBLICATION watchd ADD TABLE m").await.unwrap();
    assert_eq!(next_with("reason").await["type"], "resync");
    next_with("cursor").await;
}

async fn bad_requests_say_why(curl: &Curl) {
    for route in ["watch", "scan", "get", "get-many", "barrier"] {
        curl.assert_refused(&format!("/v1/{route}?tabel=t"), 400, "invalid", "this route takes")
            .await;
    }
    for (target, words) in [
        ("/v1/watch", "name from 1"),
        ("/v1/watch?table=t&table=t", "twice"),
        ("/v1/watch?table=t&after=c1xx", "after:"),
        ("/v1/scan", "table is missing"),
        ("/v1/scan?table=t&table=u", "only once"),
        ("/v1/scan?table=t&fresh=500", "fresh: expected"),
        ("/v1/scan?table=t&text=maybe", "true or false"),
        ("/v1/scan?table=t&timeout=1y", "at most"),
        ("/v1/get?table=t", "key is missing"),
        ("/v1/get?table=t&key=%FF", "UTF-8"),
        ("/v1/get?table=t&key=seven", "whole number"),
    ] {
        curl.assert_refused(target, 400, "invalid", words).await;
    }
    curl.assert_refused("/v1/scan?table=nothing", 404, "no_table", "ALTER PUBLICATION").await;
    curl.assert_refused("/v1/nothing", 404, "no_route", "openapi").await;
    curl.assert_refused(
        "/v1/scan?table=t&fresh=1-0000000000000001",
        409,
        "other_history",
        "new barrier",
    )
    .await;
    curl.assert_refused("/v1/watch?table=t&since=1000d", 410, "beyond_horizon", "horizon").await;
    assert_eq!(curl.send("/v1/scan?table=t", &["--http1.0"]).await.status, 400);
    let posted = curl.send("/v1/scan?table=t", &["--request", "POST"]).await;
    assert_eq!((posted.status, &posted.lines()[0]["error"]["code"]), (405, &json!("invalid")));
}

async fn a_watch_outlives_another_node(cluster: &mut Cluster, curl: &Curl) {
    let mut watch =
        curl.command("/v1/watch?table=t&text=true").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut consumer = Consumer::default();
    let mut next = async || {
        let line = tokio::time::timeout(DEADLINE, lines.next_line()).await.unwrap();
        serde_json::from_str::<Value>(&line.unwrap().unwrap()).unwrap()
    };
    loop {
        match next().await {
            line if line["type"] == "heartbeat" && consumer.cursor.is_some() => break,
            line => consumer.apply(line),
        }
    }
    cluster.nodes[1].kill();
    cluster.sql("UPDATE t SET v = 'after'").await.unwrap();
    let now = curl.get("/v1/barrier").await;
    loop {
        let line = next().await;
        let is_last = line["type"] == "progress" && line["version"].as_str() >= Some(now.version());
        consumer.apply(line);
        if is_last {
            break;
        }
    }
    assert_eq!(
        (consumer.events, consumer.check_t(cluster).await),
        (40, vec!["initial".to_owned()])
    );
}

async fn what_cannot_be_proved_is_refused(cluster: &Cluster, curl: &Curl) {
    let has_watches = async |wanted: bool| {
        let metrics = String::from_utf8(curl.command("/metrics").output().await.unwrap().stdout);
        (metrics.unwrap().contains("watchd_node_watches 0\n") != wanted).then_some(())
    };
    eventually("closed watches are let go", async || has_watches(false).await).await.unwrap();
    let history = cluster.client().await.unwrap().barrier().await.unwrap().history.0;
    let bounded = format!(
        "/v1/watch?table=t&table=%22a%26b%22&until={history:x}-7fffffffffffffff&timeout=5s"
    );
    let dropping = async {
        eventually("the watch has begun", async || has_watches(true).await).await.unwrap();
        cluster.sql(r#"DROP TABLE "a&b""#).await.unwrap();
    };
    let (broken, ()) = tokio::join!(curl.send(&bounded, &[]), dropping);
    assert_eq!(
        (broken.is_whole, &broken.lines().last().unwrap()["error"]["code"]),
        (false, &json!("no_table"))
    );

    curl.get("/v1/get?table=t&key=1").await;
    cluster.succeed(&["source", "detach"]).await.unwrap();
    for fresh in ["linearizable", "1ms"] {
        curl.assert_refused(
            &format!("/v1/get?table=t&key=1&timeout=100ms&fresh={fresh}"),
            503,
            "unavailable",
            "detached",
        )
        .await;
    }
    for fresh in ["any", "1h"] {
        let row = curl.get(&format!("/v1/get?table=t&key=1&fresh={fresh}")).await.lines();
        assert_eq!(row[0]["v"], "after");
    }
    let retried =
        curl.send("/v1/watch?table=t&until=now&timeout=100ms", &["--header", EVENTS]).await;
    assert_eq!((retried.status, retried.kinds()), (200, "error".into()));
}
