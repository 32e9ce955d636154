//! What earlier releases stored opens whole, and what later ones store is refused untouched.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use watchd_jepsen::{Cluster, Layout, Nats, eventually};
use watchd_postgres::scratch::ScratchPostgres;

use crate::sinks::{catch_up, database, refused, sqlite};
use crate::support::{WATCHD, assert_refused, in_repository, select, shipped};

#[derive(Clone, Copy)]
struct Sample(&'static str);

const FORMAT_1: Sample = Sample("compatibility/format-1");
const FORMAT_2: Sample = Sample("compatibility/format-2");

/// By their paths below `dir`.
fn files_in(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    let mut ahead = vec![dir.to_owned()];
    while let Some(path) = ahead.pop() {
        if path.is_dir() {
            ahead.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else {
            files.insert(path.strip_prefix(dir).unwrap().into(), std::fs::read(&path).unwrap());
        }
    }
    files
}

impl Sample {
    fn text(self, name: &str) -> String {
        shipped(&format!("{}/{name}", self.0))
    }

    fn lines(self, name: &str) -> Vec<Value> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn restore(self, name: &str, dir: &Path) {
        _ = std::fs::remove_dir_all(dir);
        for (path, bytes) in files_in(&in_repository(self.0).join(name)) {
            std::fs::create_dir_all(dir.join(&path).parent().unwrap()).unwrap();
            std::fs::write(dir.join(path), bytes).unwrap();
        }
    }

    /// On its directories, with the source down, so that whatever is served comes from them.
    async fn cluster(self) -> Cluster {
        let mut postgres = ScratchPostgres::start(&[]).await.unwrap();
        postgres.stop().await.unwrap();
        let node_flags = &["--retention-max-age", "1000y"];
        let layout = Layout { nodes: 1, node_flags, ..Layout::default() };
        let mut cluster = Cluster::start(Path::new(WATCHD), postgres, layout).unwrap();
        cluster.kill_members();
        self.restore("coordinator", &cluster.coordinators[0].data_dir);
        self.restore("node", &cluster.nodes[0].data_dir);
        cluster.start_members().unwrap();
        cluster
    }
}

fn changes(lines: Vec<Value>) -> Vec<Value> {
    assert!(lines.iter().all(|line| line["type"] != "resync"), "{lines:?}");
    lines.into_iter().filter(|line| line["xid"].is_number()).collect()
}

#[tokio::test]
async fn a_cluster_and_its_sinks_go_on_from_format_1() {
    go_on_from(FORMAT_1).await;
}

#[tokio::test]
async fn a_cluster_and_its_sinks_go_on_from_format_2() {
    go_on_from(FORMAT_2).await;
}

#[tokio::test]
async fn format_2_keeps_its_index_and_the_cursor_of_a_filter() {
    let cluster = FORMAT_2.cluster().await;
    let cursor = FORMAT_2.text("filtered-cursor");
    let all = FORMAT_2.lines("changes.jsonl");
    let last = all.last().unwrap()["version"].as_str().unwrap();
    let watch = ["watch", "t", "--where", "size=small", "--after", cursor.trim(), "--until", last];
    let resumed = cluster.lines(&watch).await.unwrap();
    assert_eq!(changes(resumed), FORMAT_2.lines("filtered-changes.jsonl"));

    let node = &cluster.nodes[0].address;
    let mut curl = tokio::process::Command::new("curl");
    curl.args(["--silent", "--include", "--noproxy", "*"]);
    curl.arg(format!("http://{node}/v1/scan?table=t&where=size=large&fresh=any"));
    let answer = String::from_utf8(curl.output().await.unwrap().stdout).unwrap();
    assert!(answer.contains(r#""name":"new""#) && !answer.contains("missing-index"), "{answer}");
}

async fn go_on_from(sample: Sample) {
    let mut cluster = sample.cluster().await;
    let cursor = sample.text("cursor");
    let expected = sample.lines("changes.jsonl");
    let last = expected.last().unwrap()["version"].as_str().unwrap();

    let resumed = cluster.lines(&["watch", "t", "--after", cursor.trim(), "--until", last]).await;
    assert_eq!(changes(resumed.unwrap()), expected);
    let snapshot = cluster.lines(&["watch", "t", "--text", "--until", last]).await.unwrap();
    let rows = snapshot.iter().filter(|line| line["type"] == "row").map(|line| line["row"].clone());
    assert_eq!(Vec::from_iter(rows), sample.lines("rows.jsonl"));

    // Another server, and so another history.
    cluster.postgres.resume().await.unwrap();
    let schema = "CREATE TYPE size AS ENUM ('small', 'large');
        CREATE TABLE t (tenant int, name text, price numeric, size size, note text, PRIMARY KEY (tenant, name));
        INSERT INTO t VALUES (99, 'later');
        CREATE TABLE outbox (id serial PRIMARY KEY, subject text, key text, payload text);
        CREATE PUBLICATION watchd FOR TABLE t, outbox";
    cluster.sql(schema).await.unwrap();

    let file = cluster.root().join("sinks.db");
    rusqlite::Connection::open(&file)
        .unwrap()
        .execute_batch(&sample.text("sinks.sqlite.sql"))
        .unwrap();
    let (url, target) = database(&cluster, "target", "").await;
    target.batch_execute(&sample.text("sinks.postgres.sql")).await.unwrap();
    // A dump keeps no oid, by which sync knows that a table is still the one that it filled.
    target.batch_execute("UPDATE watchd_tables SET identity = 't'::regclass::oid").await.unwrap();
    let names = async || {
        let in_postgres = select(&target, "SELECT name FROM t ORDER BY tenant, name").await;
        let in_sqlite = sqlite(&file, "SELECT name FROM t ORDER BY tenant, name");
        assert_eq!(Vec::from_iter(in_postgres.iter().map(|row| row["name"].clone())), in_sqlite);
        in_sqlite
    };
    let urls = [format!("sqlite:{}", file.display()), url];

    // The copies were left before the changes, and the archives after them.
    let version = cursor.trim().parse::<watchd_sdk::Cursor>().unwrap().version().to_string();
    for url in &urls {
        let replayed = cluster.lines(&["replay", "--archive", url, "--after", &version]).await;
        assert_eq!(changes(replayed.unwrap()), expected);
        cluster.succeed(&["replay", "--archive", url, "--into", url]).await.unwrap();
    }
    let stored = sample.lines("rows.jsonl").into_iter().map(|row| row["name"].clone());
    assert_eq!(Vec::from_iter(stored), names().await);

    let has_new_rows = async || cluster.lines(&["get", "t", r#"[99, "later"]"#]).await.ok()?.pop();
    eventually("the new source is read", has_new_rows).await.unwrap();
    for url in &urls {
        catch_up(&cluster, &format!("sync t --into {url}")).await;
        catch_up(&cluster, &format!("archive t --into {url}")).await;
    }
    assert_eq!(names().await, ["later"]);
    assert_eq!(
        sqlite(&file, "SELECT table_name FROM watchd_events WHERE type = 'gap'"),
        ["public.t"]
    );

    let newer = cluster.root().join("newer.db");
    let script = sample.text("sinks.sqlite.sql") + "UPDATE watchd_sinks SET format = 2";
    rusqlite::Connection::open(&newer).unwrap().execute_batch(&script).unwrap();
    let before = std::fs::read(&newer).unwrap();
    for command in ["sync t --until now --into", "archive t --until now --into", "replay --archive"]
    {
        let line = format!("{command} sqlite:{}", newer.display());
        refused(&cluster, &line, &["format 2", "newer watchd"]).await;
        assert!(std::fs::read(&newer).unwrap() == before, "{command} changed it");
    }

    // A relay that had lost its cursor would start afresh, and see no gap.
    let nats = Nats::start().await.unwrap();
    let value = sample.text("relay.nats.json");
    let bucket = json!({"name": "KV_watchd_cursors", "subjects": ["$KV.watchd_cursors.>"]});
    nats.call("STREAM.CREATE.KV_watchd_cursors", bucket).await.unwrap();
    nats.client.request("$KV.watchd_cursors.relay-outbox", value.clone().into()).await.unwrap();
    let left_at: watchd_sdk::Cursor =
        serde_json::from_str::<Value>(&value).unwrap()["cursor"].as_str().unwrap().parse().unwrap();
    let relay = format!("relay outbox --name relay-outbox --into {} --until now", nats.url());
    refused(&cluster, &relay, &["--on-gap", &left_at.version().to_string()]).await;
}

#[tokio::test]
async fn a_directory_of_a_newer_format_or_another_role_is_refused_untouched() {
    let node = "node --coordinators 127.0.0.1:1 --postgres postgres://127.0.0.1:1";
    for (command, name, stamp, words) in [
        (node, "node", "watchd node 3", ["format 3", "newer watchd"]),
        ("coordinator", "coordinator", "watchd coordinator 2", ["format 2", "newer watchd"]),
        (node, "coordinator", "watchd coordinator 1", ["a coordinator's", "of its own"]),
        ("coordinator", "node", "watchd node 1", ["a node's", "of its own"]),
        (node, "node", "", ["not watchd's", "empty directory"]),
    ] {
        let dir = tempfile::TempDir::new().unwrap();
        FORMAT_1.restore(name, dir.path());
        std::fs::write(dir.path().join("format"), stamp).unwrap();
        // This would otherwise have a node throw its store away.
        std::fs::write(dir.path().join("damaged"), "").unwrap();
        let before = files_in(dir.path());
        let mut member = tokio::process::Command::new(WATCHD);
        member.args(command.split(' ')).args(["--listen", "127.0.0.1:0", "--data-dir"]);
        let ended = member.arg(dir.path()).kill_on_drop(true).output();
        let ended = tokio::time::timeout(watchd_jepsen::DEADLINE, ended).await;
        assert_refused(ended.unwrap().unwrap(), &words);
        assert!(files_in(dir.path()) == before, "{command} changed the directory of {stamp:?}");
    }
}

#[tokio::test]
async fn a_caller_that_shares_no_protocol_is_told_who_must_upgrade() {
    let cluster = FORMAT_1.cluster().await;
    for member in [&cluster.nodes[0], &cluster.coordinators[0]] {
        eventually("it listens", async || member.http_status("/healthz").await).await.unwrap();
        for (spoken, status, words) in
            [("1-7", "200", "watchd_ready"), ("3-7", "503", "upgrade this member")]
        {
            let mut curl = tokio::process::Command::new("curl");
            curl.args(["--silent", "--include", "--noproxy", "*", "--header"]);
            curl.arg(format!("watchd-protocol: {spoken}"));
            let answer = curl.arg(format!("http://{}/metrics", member.address)).output().await;
            let answer = String::from_utf8(answer.unwrap().stdout).unwrap();
            for part in [&format!("HTTP/1.1 {status}"), "watchd-protocol: 1-2", words] {
                assert!(answer.contains(part), "{part} is not in {answer}");
            }
        }
    }
}
