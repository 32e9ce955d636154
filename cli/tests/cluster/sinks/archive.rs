use serde_json::{Value, json};
use tempfile::TempDir;

use super::{catch_up, database, refused, small_cluster, sqlite, words};
use crate::support::{Consumer, TABLE_T, select, sorted};

fn events(lines: &[Value]) -> Vec<&Value> {
    lines.iter().filter(|line| line["ordinal"].is_u64()).collect()
}

#[tokio::test]
async fn an_archive_replays_what_a_watch_saw_and_never_less() {
    let cluster = small_cluster(TABLE_T, 2).await;
    let dir = TempDir::new().unwrap();
    let ((url, log), source) =
        (database(&cluster, "log", "").await, cluster.postgres.client().await.unwrap());
    let urls = [url, format!("sqlite:{}", dir.path().join("log.db").display())];
    let lines = async |line: String| cluster.lines(&words(&line)).await.unwrap();
    let archive = async || {
        let [first, second] = urls.each_ref().map(|url| format!("archive t --into {url}"));
        tokio::join!(catch_up(&cluster, &first), catch_up(&cluster, &second));
    };
    archive().await;

    let horizon = cluster.status().await.unwrap()["horizon"]["time"].as_str().unwrap().to_owned();
    refused(&cluster, "watch t --since 1h", &["public.t", "replay horizon"]).await;
    for sql in [
        "UPDATE t SET v = 'it''s' WHERE id = 1",
        "INSERT INTO t VALUES (50, NULL); DELETE FROM t WHERE id = 50",
        "ALTER TABLE t ADD n int; UPDATE t SET id = 60, n = 1 WHERE id = 2",
        "TRUNCATE t; INSERT INTO t VALUES (7, 'x', 2), (39, 'y', 3)",
    ] {
        cluster.sql(sql).await.unwrap();
    }
    let watched = lines(format!("watch t --text --since {horizon} --until now")).await;
    let seen = events(&watched);
    assert_eq!(seen.len(), 8);
    let time = seen[1]["time"].as_str().unwrap();
    let version = seen[0]["version"].as_str().unwrap();
    assert_eq!(
        events(&lines(format!("watch t --text --since {time} --until now")).await),
        seen[1..]
    );

    archive().await;
    archive().await;
    for url in &urls {
        for (flags, expected) in [
            ("--text".into(), &seen[..]),
            (format!("--text --after {version}"), &seen[1..]),
            (format!("--text --since {time}"), &seen[1..]),
            (format!("--text --until {version}"), &seen[..1]),
        ] {
            assert_eq!(
                events(&lines(format!("replay --archive {url} {flags}")).await),
                expected,
                "{flags}"
            );
        }
        refused(&cluster, &format!("replay --archive {url} --since 1h"), &["horizon is version"])
            .await;
    }

    cluster.sql("ALTER TABLE t ADD flag bool DEFAULT true").await.unwrap();
    archive().await;
    let gaps =
        select(&log, "SELECT data ->> 'reason' AS reason FROM watchd_events WHERE type = 'gap'")
            .await;
    assert_eq!(gaps, [json!({ "reason": "schema_changed" })]);
    for url in &urls {
        let mut consumer = Consumer::default();
        lines(format!("replay --archive {url} --text"))
            .await
            .into_iter()
            .for_each(|line| consumer.apply(line));
        assert_eq!(consumer.take_reasons(), ["initial", "schema_changed"]);
        assert_eq!(consumer.rows(), sorted(select(&source, "SELECT * FROM t").await));
    }

    // To a point in time, on to the end, and then live.
    let copy = dir.path().join("copy.db");
    let into = format!("--into sqlite:{}", copy.display());
    let ids = "SELECT id || v FROM t ORDER BY id";
    lines(format!("replay --archive {} {into} --until {version}", urls[0])).await;
    assert_eq!((sqlite(&copy, ids).len(), &*sqlite(&copy, ids)[0]), (40, "1it's"));
    lines(format!("replay --archive {} {into}", urls[1])).await;
    assert_eq!(sqlite(&copy, ids), ["7x", "39y"]);
    cluster.sql("DELETE FROM t WHERE id = 7").await.unwrap();
    catch_up(&cluster, &format!("sync t {into}")).await;
    assert_eq!(sqlite(&copy, ids), ["39y"]);

    // Under writes, changes follow a gap's snapshot with no progress between.
    cluster.sql("UPDATE t SET v = 'late'").await.unwrap();
    archive().await;
    let no_progress = "UPDATE watchd_events SET type = 'snapshot_end', table_name = 'public.t'
        WHERE type = 'progress' AND seq > (SELECT seq FROM watchd_events WHERE type = 'gap')
          AND seq < (SELECT max(seq) FROM watchd_events)";
    log.batch_execute(no_progress).await.unwrap();
    let late = select(&log, "SELECT max(version) FROM watchd_events WHERE type = 'delete'").await;
    let mut consumer = Consumer::default();
    let inside =
        format!("replay --archive {} --text --after {}", urls[0], late[0]["max"].as_str().unwrap());
    lines(inside).await.into_iter().for_each(|line| consumer.apply(line));
    assert_eq!(consumer.rows(), select(&source, "SELECT * FROM t").await);

    log.batch_execute("DELETE FROM watchd_events WHERE seq = 3").await.unwrap();
    refused(&cluster, &format!("replay --archive {}", urls[0]), &["entry 3", "deleted"]).await;
    log.batch_execute("DELETE FROM watchd_events WHERE seq < 3").await.unwrap();
    refused(&cluster, &format!("replay --archive {}", urls[0]), &["horizon is version"]).await;
    let rest = lines(format!("replay --archive {} --text --after {version}", urls[0])).await;
    assert_eq!(events(&rest)[..7], seen[1..]);
    assert_eq!(events(&rest).len(), 9);
}
