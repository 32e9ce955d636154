//! The command line, as a newcomer meets it.

use std::net::TcpStream;
use std::path::Path;
use std::process::{Output, Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use watchd_jepsen::{Cluster, DEADLINE, Layout, Process, eventually, free_address};

use crate::support::*;

async fn watchd(arguments: &[&str]) -> Output {
    let mut command = Command::new(WATCHD);
    tokio::time::timeout(DEADLINE, command.args(arguments).kill_on_drop(true).output())
        .await
        .unwrap()
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_source_is_named_with_its_fix() {
    let (good, replica) =
        tokio::join!(postgres_with(&[], ""), postgres_with(&[("wal_level", "replica")], TABLE_T));
    let nobody = format!("postgres://app:hunter2@{}/db", free_address());
    for (url, words) in [
        ("mysql://app:hunter2@localhost/db", &["postgres://"][..]),
        (&nobody, &["refused", "port"]),
        (&format!("{}x", good.url()), &["postgresx", "does not exist"]),
        (&replica.url(), &["wal_level = replica", "ALTER SYSTEM SET wal_level = logical"]),
        (&good.url(), &["no publication", "CREATE PUBLICATION \"watchd\""]),
    ] {
        let message = assert_refused(
            watchd(&["dev", "--postgres", url, "--listen", &free_address()]).await,
            words,
        );
        assert!(!message.contains("hunter2"), "{message}");
    }
    for misplaced in
        [&["doctor", &nobody][..], &["doctor", "--postgres", "host=db", "password=hunter2"]]
    {
        let message = String::from_utf8(watchd(misplaced).await.stderr).unwrap();
        assert!(
            message.contains("unexpected argument") && !message.contains("hunter2"),
            "{message}"
        );
    }
    let node = [
        "node",
        "--postgres",
        &replica.url(),
        "--listen",
        &free_address(),
        "--data-dir",
        "/nonexistent",
    ];
    assert_refused(watchd(&node).await, &["wal_level"]);
    assert_refused(
        watchd(&["status", "--endpoint", &free_address(), "--timeout", "1s"]).await,
        &["does not answer", "start it"],
    );
    assert_refused(
        watchd(&["scan", "t", "--endpoint", "http://localhost:7400"]).await,
        &["HOST:PORT"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_table_key_or_cursor_is_named_with_its_fix() {
    let cluster = cluster_with(&format!(
        "{TABLE_T}; CREATE TABLE keyless (n int); ALTER PUBLICATION watchd ADD TABLE keyless"
    ))
    .await;
    let cursor = Consumer::of_t(&cluster).await.cursor.unwrap();
    for (command, words) in [
        (&["scan", "nope"][..], &["public.nope", "not in publication", "ADD TABLE"][..]),
        (&["watch", "t", "T.\"x"], &["not a table name", "as in SQL"]),
        (&["watch", "t", "public.T"], &["named twice"]),
        (&["scan", "keyless"], &["no primary key", "ADD PRIMARY KEY"]),
        (&["get", "t", "seven"], &["\"seven\"", "\"id\"", "whole number"]),
        (&["get", "t", "[1,2]"], &["id integer", "2 values"]),
        (&["watch", "t", "--from", "x"], &["\"id\""]),
        (&["watch", "t", "--after", &cursor[..cursor.len() - 3]], &["cut short", "progress line"]),
        (&["watch", "t", "--until", "soon"], &["not a version", "now"]),
    ] {
        assert_refused(cluster.run(command).await.unwrap(), words);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn scan_get_and_watch_print_what_was_selected() {
    let cluster = cluster_with(
        "CREATE TABLE \"Pairs\" (a int, b text, n numeric, PRIMARY KEY (a, b));
         INSERT INTO \"Pairs\" SELECT a, b FROM generate_series(-2, 2) a, unnest('{x,y}'::text[]) b;
         CREATE TABLE empty (a int PRIMARY KEY);
         CREATE PUBLICATION watchd FOR ALL TABLES",
    )
    .await;
    const PAIRS: &str = "public.\"Pairs\"";
    let keys = async |flags: &[&str]| {
        let rows = cluster.lines(&[&["scan", PAIRS], flags].concat()).await.unwrap();
        rows.iter()
            .map(|row| format!("{}{}", row["a"], row["b"].as_str().unwrap()))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(keys(&["--from", "-1", "--to", "[1,\"y\"]"]).await, "-1x -1y 0x 0y 1x");
    assert_eq!(keys(&["--prefix", "-2"]).await, "-2x -2y");
    assert_eq!(keys(&["--from", "1", "--to", "1"]).await, "");
    assert_eq!(
        cluster.lines(&["get", PAIRS, "[0,\"y\"]"]).await.unwrap(),
        [json!({"a": 0, "b": "y", "n": null})]
    );
    assert!(cluster.lines(&["get", PAIRS, "[0,\"z\"]"]).await.unwrap().is_empty());
    assert!(cluster.lines(&["scan", "empty"]).await.unwrap().is_empty());

    let watch = async |flags: &[&str]| {
        let mut lines =
            cluster.lines(&[&["watch", "--until", "now"], flags].concat()).await.unwrap();
        let cursor = lines.pop().unwrap()["cursor"].as_str().unwrap().to_owned();
        lines.retain(|line| {
            !["schema", "snapshot_end", "progress"].contains(&line["type"].as_str().unwrap())
        });
        for line in &mut lines {
            line.as_object_mut()
                .unwrap()
                .retain(|name, _| !["version", "xid", "time", "detail"].contains(&name.as_str()));
        }
        (Value::from(lines), cursor)
    };
    let (lines, cursor) = watch(&["empty", PAIRS, "--prefix", "7"]).await;
    let resync = |table, reason| json!({"type": "resync", "table": table, "reason": reason});
    assert_eq!(lines, json!([resync("public.empty", "initial"), resync(PAIRS, "initial")]));

    let write =
        "INSERT INTO empty VALUES (7); INSERT INTO \"Pairs\" VALUES (7, 'x', 1.5), (8, 'x', 0);
                 UPDATE \"Pairs\" SET b = 'y' WHERE a = 7; DELETE FROM empty";
    cluster.sql(write).await.unwrap();
    let expected = json!([
        {"type": "insert", "table": "public.empty", "key": ["7"], "row": {"a": 7}, "ordinal": 0},
        {"type": "insert", "table": PAIRS, "key": ["7", "x"], "row": {"a": 7, "b": "x", "n": 1.5}, "ordinal": 1},
        {"type": "delete", "table": PAIRS, "key": ["7", "x"], "ordinal": 3},
        {"type": "insert", "table": PAIRS, "key": ["7", "y"], "row": {"a": 7, "b": "y", "n": 1.5}, "ordinal": 4},
        {"type": "delete", "table": "public.empty", "key": ["7"], "ordinal": 5},
    ]);
    assert_eq!(watch(&["empty", PAIRS, "--prefix", "7", "--after", &cursor]).await.0, expected);
    assert_eq!(
        watch(&["empty", "--after", &cursor]).await.0,
        json!([resync("public.empty", "selection_widened")])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_ends_quietly_with_its_reader_and_the_port_answers_http() {
    let cluster = cluster_with(TABLE_T).await;
    let mut watch = cluster
        .command(&["watch", "t"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    // All that it has to say is out by then, so no failed write can tell it.
    while !lines.next_line().await.unwrap().unwrap().contains("progress") {}
    drop(lines);
    let output = tokio::time::timeout(DEADLINE, watch.wait_with_output()).await.unwrap().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");

    for (member, path) in [&cluster.nodes[0], &cluster.coordinators[0]]
        .into_iter()
        .flat_map(|m| [(m, "/healthz"), (m, "/readyz")])
    {
        assert_eq!(member.http_status(path).await, Some(200), "{} {path}", member.name);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_seed_that_waits_says_for_whom() {
    let cluster =
        Cluster::start(Path::new(WATCHD), postgres_with(&[], TABLE_T).await, Layout::default())
            .unwrap();
    cluster.settled().await.unwrap();
    let blocker = cluster.postgres.client().await.unwrap();
    let pid: i32 = blocker.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
    blocker.batch_execute("BEGIN; INSERT INTO t VALUES (99, 'open')").await.unwrap();
    cluster.sql("CREATE TABLE late AS SELECT 1 AS id; ALTER TABLE late ADD PRIMARY KEY (id); ALTER PUBLICATION watchd ADD TABLE late").await.unwrap();

    let mut scan = cluster
        .command(&["scan", "late"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut notices = BufReader::new(scan.stderr.take().unwrap()).lines();
    let named = format!("pid {pid}");
    while !notices.next_line().await.unwrap().unwrap().contains(&named) {}
    assert!(cluster.status().await.unwrap()["nodes"].to_string().contains(&named));
    assert_eq!(cluster.lines(&["scan", "t"]).await.unwrap().len(), 40, "other tables flow");
    blocker.batch_execute("COMMIT").await.unwrap();
    assert_eq!(scan.wait_with_output().await.unwrap().stdout, b"{\"id\":1}\n");
}

fn dev(root: &Path, flags: &[&str]) -> Process {
    let arguments = ["dev"].iter().chain(flags).map(ToString::to_string).collect();
    let mut dev = Process::new(Path::new(WATCHD), root, "dev", free_address(), arguments);
    dev.start().unwrap();
    dev
}

#[tokio::test(flavor = "multi_thread")]
async fn dev_runs_a_throwaway_database_and_stops_it_on_exit() {
    let root = tempfile::tempdir().unwrap();
    let mut dev = dev(root.path(), &[]);
    let suggested = async || Some(dev.log()).filter(|log| log.contains("Ctrl-C"));
    let greeting = eventually("it says what to try", suggested).await.unwrap();
    let commands = greeting
        .lines()
        .filter_map(|line| line.trim().strip_prefix(WATCHD))
        .filter(|command| !command.contains("watch "));
    let commands: Vec<Vec<&str>> =
        commands.map(|command| command.split_whitespace().collect()).collect();
    assert_eq!(commands.len(), 3);
    for command in commands {
        let output = watchd(&command).await;
        assert!(output.status.success() && !output.stdout.is_empty(), "{command:?}: {output:?}");
    }

    let database = greeting.split('@').nth(1).unwrap().split('/').next().unwrap();
    assert!(TcpStream::connect(database).is_ok());
    assert!(dev.terminate().await.unwrap().success());
    assert!(TcpStream::connect(database).is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn dev_resumes_from_its_data_directory_after_kill_9() {
    let postgres = postgres_with(&[], TABLE_T).await;
    let root = tempfile::tempdir().unwrap();
    let mut dev = dev(root.path(), &["--postgres", &postgres.url()]);
    let mut consumer = Consumer::default();
    let endpoint = dev.address.clone();
    for _ in 0..3 {
        let mut command = vec!["watch", "t", "--text", "--until", "now", "--endpoint", &endpoint];
        let cursor = consumer.cursor.clone();
        command.extend(cursor.iter().flat_map(|cursor| ["--after", cursor]));
        let output = watchd(&command).await;
        assert!(output.status.success(), "{output:?}\n{}", dev.log());
        serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .for_each(|line| consumer.apply(line.unwrap()));

        dev.kill();
        postgres.client().await.unwrap().batch_execute("UPDATE t SET v = v || '.'").await.unwrap();
        dev.start().unwrap();
    }
    assert_eq!(
        (consumer.take_reasons(), consumer.events),
        (vec!["initial".into()], 80),
        "{}",
        dev.log()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_passing_dev_leaves_no_slot_and_spares_a_clusters() {
    let cluster = cluster_with(TABLE_T).await;
    let address = free_address();
    let mut consumer = Consumer::of_t(&cluster).await;
    let flags =
        ["dev", "--postgres", &cluster.postgres.url(), "--nodes", "1", "--listen", &address];
    let dev =
        cluster.command(&flags).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert!(watchd(&["get", "t", "1", "--endpoint", &address]).await.status.success());
    let pid = rustix::process::Pid::from_raw(dev.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::INT).unwrap();
    assert!(dev.wait_with_output().await.unwrap().status.success());
    let slots = select(
        &cluster.postgres.client().await.unwrap(),
        "SELECT slot_name FROM pg_replication_slots",
    )
    .await;
    assert_eq!(slots, [json!({"slot_name": "watchd_postgres"})]);
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
}
