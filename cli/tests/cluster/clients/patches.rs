//! Patched watches across a new history, a table that is swapped, and a key that is renamed.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use watchd_jepsen::{DEADLINE, eventually};

use super::*;
use crate::security::site::Site;
use crate::support::*;

#[tokio::test]
async fn until_is_reached_in_the_history_that_a_repair_leads_into() {
    let mut cluster = cluster_with(TABLE_T).await;
    let cursor = Consumer::of_t(&cluster).await.cursor.unwrap();
    cluster.sql("UPDATE t SET v = 'seen' WHERE id = 1").await.unwrap();
    let old = cluster.client().await.unwrap().barrier().await.unwrap();
    // The slot moves only past what every node has stored.
    let sql = cluster.postgres.client().await.unwrap();
    let moved = format!(
        "SELECT FROM pg_replication_slots WHERE NOT temporary AND confirmed_flush_lsn >= '{}'",
        old.lsn
    );
    eventually("the update is stored", async || sql.query_opt(&moved, &[]).await.unwrap())
        .await
        .unwrap();
    cluster.kill_members();
    let drop_slot = "SELECT pg_drop_replication_slot('watchd_postgres')";
    eventually("the slot is dropped", async || cluster.sql(drop_slot).await.ok()).await.unwrap();
    cluster.sql("DELETE FROM t WHERE id = 2").await.unwrap();
    cluster.start_members().unwrap();
    let new = cluster.client().await.unwrap().barrier().await.unwrap();

    let mended = ["update", "repair", "delete"];
    for (until, reached, expected) in [
        (old.to_string(), old, &mended[..1]),
        (new.to_string(), new, &mended[..]),
        ("now".into(), new, &mended[..]),
    ] {
        let command = ["watch", "t", "--patch", "--after", &cursor, "--until", &until];
        let lines = cluster.lines(&command).await.unwrap();
        let mut kinds = Vec::from_iter(lines.iter().map(|line| line["type"].as_str().unwrap()));
        kinds.retain(|kind| !["schema", "progress"].contains(kind));
        kinds.dedup();
        assert_eq!(kinds, expected, "until {until}: {lines:?}");
        let last = lines.last().unwrap()["version"].as_str().unwrap();
        assert!(last.parse::<watchd_sdk::Version>().unwrap() >= reached, "{last}");
    }
    let never = format!("{:x}-7fffffffffffffff", old.history.0);
    let passed =
        cluster.run(&["watch", "t", "--patch", "--after", &cursor, "--until", &never]).await;
    assert!(String::from_utf8(passed.unwrap().stderr).unwrap().contains("another history"));
}

#[tokio::test]
async fn a_watch_outlasts_its_only_table_being_swapped() {
    let cluster = cluster_with(TABLE_T).await;
    let start = |more: &[&str]| {
        let mut watch = cluster.command(&[&["watch", "t", "--patch"], more].concat());
        watch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let history = cluster.client().await.unwrap().barrier().await.unwrap().history;
    let never = format!("{:x}-7fffffffffffffff", history.0);
    let mut endless = start(&[]);
    let mut bounded = start(&["--until", &never, "--timeout", "5s"]);
    let mut outputs =
        [&mut endless, &mut bounded].map(|it| BufReader::new(it.stdout.take().unwrap()).lines());
    let mut next = async |watch: usize, kind: &str| loop {
        let line = tokio::time::timeout(DEADLINE, outputs[watch].next_line()).await.unwrap();
        let line: Value = serde_json::from_str(&line.unwrap().expect("it has ended")).unwrap();
        if line["type"] == kind {
            break line;
        }
    };
    next(0, "progress").await;
    next(1, "progress").await;

    cluster.sql("ALTER TABLE t RENAME TO t_old").await.unwrap();
    let given_up = tokio::time::timeout(DEADLINE, bounded.wait_with_output()).await.unwrap();
    assert_refused(given_up.unwrap(), &["waiting until", "not in publication"]);
    let swap =
        "CREATE TABLE t_new (id int PRIMARY KEY, v text); INSERT INTO t_new VALUES (1, 'new');
        ALTER PUBLICATION watchd ADD TABLE t_new; ALTER TABLE t_new RENAME TO t";
    cluster.sql(swap).await.unwrap();
    assert_eq!(next(0, "row").await["row"], json!({ "id": 1, "v": "new" }));
    next(0, "progress").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prefix_is_checked_again_when_its_column_is_renamed() {
    let site = Site::start(1).await;
    let path = "/v1/watch?table=grants&prefix=4&patch=true";
    let mut curl = site.curl();
    curl.args(["--no-buffer", "--oauth2-bearer", &site.secrets["tenant"]]);
    curl.arg(format!("https://{}{path}", site.node()));
    let mut curl = curl.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(curl.stdout.take().unwrap()).lines();
    while !lines.next_line().await.unwrap().unwrap().contains("progress") {}
    site.cluster.sql("ALTER TABLE grants RENAME tenant TO owner").await.unwrap();
    let mut last = String::new();
    while let Some(line) = lines.next_line().await.unwrap() {
        assert!(!line.contains(r#""alter""#), "{line}");
        last = line;
    }
    assert!(last.contains(r#""code":"forbidden""#), "{last}");

    // A cursor from when the column had a name that the token lacks is good once it has the token's.
    let (_, body) = site.get(site.node(), &format!("{path}&until=now"), Some("admin")).await;
    let progress: Value = serde_json::from_str(body.lines().last().unwrap()).unwrap();
    site.cluster.sql("ALTER TABLE grants RENAME owner TO tenant").await.unwrap();
    let resumed = format!("{path}&until=now&after={}", progress["cursor"].as_str().unwrap());
    let is_served = async || {
        let (status, body) = site.get(site.node(), &resumed, Some("tenant")).await;
        (status == 200).then_some(body)
    };
    let body = eventually("the token fits again", is_served).await.unwrap();
    assert!(
        body.contains(r#""rename":{"owner":"tenant"}"#) && !body.contains("forbidden"),
        "{body}"
    );
}
