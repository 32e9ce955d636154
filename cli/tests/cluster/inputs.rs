//! Cursors, versions and URLs as users really have them.

use std::path::Path;

use serde_json::Value;
use tokio::process::Command;
use watchd_jepsen::{Cluster, DEADLINE, Layout};
use watchd_proto::pb;
use watchd_proto::pb::gateway_service_client::GatewayServiceClient;

use crate::sinks::refused;
use crate::support::*;

/// JSON lines, or the data of server-sent events.
async fn curl(cluster: &Cluster, target: &str, flags: &[&str]) -> Vec<Value> {
    let mut curl = Command::new("curl");
    curl.args([
        "--silent",
        "--show-error",
        "--fail-with-body",
        "--noproxy",
        "*",
        "--max-time",
        "300",
    ]);
    curl.args(flags).arg(format!("http://{}{target}", cluster.nodes[0].address));
    let output = curl.output().await.unwrap();
    let body = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{body}{}", String::from_utf8_lossy(&output.stderr));
    let objects = body.lines().map(|line| line.trim_start_matches("data: "));
    objects.filter(|line| line.starts_with('{')).map(|line| line.parse().unwrap()).collect()
}

fn last_of(lines: &[Value], field: &str) -> String {
    lines.last().unwrap()[field].as_str().unwrap().to_owned()
}

#[track_caller]
fn assert_resumed(lines: Vec<Value>) {
    let kinds = lines.iter().map(|line| line["type"].as_str().unwrap());
    let kinds = kinds.filter(|kind| !["schema", "progress", "heartbeat"].contains(kind));
    assert_eq!(Vec::from_iter(kinds), ["insert"]);
}

#[tokio::test]
async fn a_cursor_or_a_version_from_a_file_is_taken_with_its_line_ending() {
    let postgres = postgres_with(&[], TABLE_T).await;
    let url =
        format!("{}?keepalives_idle=30&client_encoding=utf8&hostaddr=127.0.0.1", postgres.url());
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = Cluster::start_on(Path::new(WATCHD), postgres, &url, layout).unwrap();
    cluster.settled().await.unwrap();
    let cursor =
        last_of(&cluster.lines(&["watch", "t", "--until", "now"]).await.unwrap(), "cursor");
    cluster.sql("INSERT INTO t VALUES (41)").await.unwrap();
    let version = last_of(&curl(&cluster, "/v1/barrier", &[]).await, "version");

    let file = cluster.root().join("cursor");
    std::fs::write(&file, format!("\u{feff}{cursor}\r\n")).unwrap();
    let until = format!("{version}\r");
    for after in [format!("{cursor}\r"), format!("{cursor} "), format!("file:{}", file.display())] {
        let resumed = cluster.lines(&["watch", "t", "--after", &after, "--until", &until]).await;
        assert_resumed(resumed.unwrap());
    }
    let from_file = format!("after@{}", file.display());
    let flags = ["--get", "--data-urlencode", &from_file];
    assert_resumed(curl(&cluster, "/v1/watch?table=t&until=now%0D%0A", &flags).await);
    let rows = curl(&cluster, &format!("/v1/scan?table=t&fresh={version}%0D%0A"), &[]).await;
    assert_eq!(rows.len(), 41);
}

/// With as many tables as `tables`, whose names and schema are as long as PostgreSQL allows.
async fn every_client_resumes(tables: usize) {
    let names =
        Vec::from_iter((0..tables).map(|index| format!("{}.t{index:t<62}", "s".repeat(63))));
    let create = |name: &String| format!("CREATE TABLE {name} (id int PRIMARY KEY);");
    let setup = format!(
        "CREATE SCHEMA {}; {} CREATE PUBLICATION watchd FOR ALL TABLES",
        "s".repeat(63),
        String::from_iter(names.iter().map(create))
    );
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster =
        Cluster::start(Path::new(WATCHD), postgres_with(&[], &setup).await, layout).unwrap();
    let mut watch = vec!["watch", "--until", "now", "--timeout", "10m"];
    watch.extend(names.iter().map(String::as_str));
    // Seeding them all may take longer than a command is usually given.
    let first = cluster.command(&watch).output().await.unwrap();
    assert!(first.status.success(), "{}", String::from_utf8_lossy(&first.stderr));
    let last_line = String::from_utf8(first.stdout).unwrap().lines().last().unwrap().parse();
    let cursor = last_of(&[last_line.unwrap()], "cursor");
    cluster.sql(&format!("INSERT INTO {} VALUES (1)", names[tables - 1])).await.unwrap();

    assert_resumed(cluster.lines(&[&watch[..], &["--after", &cursor]].concat()).await.unwrap());

    let form = cluster.root().join("form");
    let pairs = String::from_iter(names.iter().map(|name| format!("table={name}&")));
    std::fs::write(&form, format!("{pairs}until=now\r\n")).unwrap();
    let form = format!("@{}", form.display());
    let after = format!("/v1/watch?after={cursor}");
    let event_id = format!("Last-Event-ID: {cursor}");
    for protocol in ["--http1.1", "--http2-prior-knowledge"] {
        assert_resumed(curl(&cluster, &after, &[protocol, "--data-binary", &form]).await);
        let events = [protocol, "-H", "Accept: text/event-stream", "-H", &event_id];
        assert_resumed(curl(&cluster, "/v1/watch", &[&events[..], &["-d", &form]].concat()).await);
        // As many as fit in a URL. A cursor also serves for some of its tables.
        let some = names.iter().rev().take(300).map(|name| format!("&table={name}"));
        let some = String::from_iter(some) + "&until=now";
        assert_resumed(curl(&cluster, &format!("{after}{some}"), &[protocol]).await);
        assert_resumed(curl(&cluster, &format!("/v1/watch?{some}"), &events).await);
    }

    let endpoint = format!("http://{}", cluster.nodes[0].address);
    let channel = tonic::transport::Endpoint::new(endpoint.clone()).unwrap().connect_lazy();
    let whole = |table: &String| pb::Selection { table: table.clone(), ..Default::default() };
    let request = pb::GatewayServiceWatchRequest {
        selections: names.iter().map(whole).collect(),
        after: format!("{cursor}\r\n"),
        ..Default::default()
    };
    let mut messages =
        GatewayServiceClient::new(channel).watch(request).await.unwrap().into_inner();
    let mut kinds = Vec::new();
    while !kinds.contains(&pb::signal::Type::Insert) {
        let message = tokio::time::timeout(DEADLINE, messages.message()).await.unwrap();
        kinds.extend(message.unwrap().unwrap().signals.iter().map(pb::Signal::r#type));
    }
    assert!(!kinds.contains(&pb::signal::Type::Resync));

    let names_file = cluster.root().join("names");
    std::fs::write(&names_file, names.join("\n")).unwrap();
    let mut go = Command::new(in_repository("scripts/client-tools"));
    go.args(["go", "test", "-count=1", "-tags=resume", "-run=TestResume", "."]);
    go.current_dir(in_repository("sdk/go")).env("WATCHD_TEST_ENDPOINTS", endpoint);
    go.env("WATCHD_TEST_TABLES_FILE", names_file)
        .env("WATCHD_TEST_CURSOR", format!("{cursor}\r\n"));
    let output = go.output().await.unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && !printed.contains("no tests"), "{printed}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn every_client_resumes_many_tables_with_long_names() {
    every_client_resumes(130).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it seeds 1,024 tables"]
async fn every_client_resumes_the_most_tables_with_long_names() {
    every_client_resumes(1024).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn common_slips_are_refused_with_their_fixes() {
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    for (line, fix) in [
        ("scan t --where id=NULL", "use where-null"),
        ("watch t,u", "one table at a time"),
        (
            "sync t --into mysql://localhost/shop",
            "takes a postgres://, sqlite:, kafka:// or redis://",
        ),
        ("sync t --into sqlite::memory: --until now", "put a file's path"),
    ] {
        refused(&cluster, line, &[fix]).await;
    }
}
