use serde_json::{Value, json};
use tempfile::TempDir;

use super::relay::receiver::Receiver;
use super::{catch_up, database, refused, small_cluster, sqlite, words};
use crate::support::{Consumer, TABLE_T, select, sorted};

/// Changes that only a repair shows.
const UNPUBLISHED: &str = "ALTER PUBLICATION watchd SET (publish = 'update');
    INSERT INTO t VALUES (4, '4', 'd'); DELETE FROM t WHERE id = 2;
    ALTER PUBLICATION watchd SET (publish = 'insert, update, delete, truncate')";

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

    cluster.sql("ALTER TABLE t ADD luck float8 DEFAULT random()").await.unwrap();
    archive().await;
    let repairs =
        "SELECT data ->> 'reason' AS reason FROM watchd_events WHERE type IN ('gap', 'repair')";
    assert_eq!(select(&log, repairs).await, [json!({ "reason": "schema_changed" })]);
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

    // Under writes, changes follow a repair with no progress between.
    cluster.sql("UPDATE t SET v = 'late'").await.unwrap();
    archive().await;
    let no_progress = "UPDATE watchd_events SET type = 'snapshot_end', table_name = 'public.t'
        WHERE type = 'progress' AND seq > (SELECT seq FROM watchd_events WHERE type = 'repair')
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
    let rest =
        lines(format!("replay --archive {} --text --patch --after {version}", urls[0])).await;
    assert_eq!(events(&rest)[..7], seen[1..]);
    assert_eq!(events(&rest).len(), 9);
}

#[tokio::test]
async fn patches_are_stored_and_each_destination_gets_what_it_can_use() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, payload jsonb, v text);
        INSERT INTO t VALUES (1, '1', 'a'), (2, '2', 'B'); CREATE PUBLICATION watchd FOR TABLE t";
    let cluster = small_cluster(setup, 1).await;
    let (url, log) = database(&cluster, "log", "").await;
    let archive = format!("archive t --old --into {url}");
    let replay = format!("replay --archive {url}");
    let lines =
        async |flags: &str| cluster.lines(&words(&format!("{replay} {flags}"))).await.unwrap();
    let copy = cluster.root().join("copy.db");
    let mapping = cluster.root().join("mapping.toml");
    std::fs::write(&mapping, "[tables.t]\ncompute = { next = 'id + 1' }").unwrap();
    let into_copy = format!("--into sqlite:{} --mapping {}", copy.display(), mapping.display());
    let source = cluster.postgres.client().await.unwrap();
    catch_up(&cluster, &archive).await;
    lines(&into_copy).await;

    for (change, expected) in [
        ("ALTER TABLE t ADD n int DEFAULT 7; UPDATE t SET n = 9 WHERE id = 1", "1a9 2B7"),
        ("ALTER TABLE t RENAME payload TO body; INSERT INTO t VALUES (3, '3', 'C')", "1a9 2B7 3C7"),
        ("ALTER TABLE t ALTER v TYPE text USING upper(v)", "1A9 2B7 3C7"),
        // The copy cannot take this as a patch, since it computes a column from the key.
        ("ALTER TABLE t ALTER id TYPE bigint", "1A9 2B7 3C7"),
        (&format!("BEGIN; {UNPUBLISHED}; COMMIT"), "1A9 3C7 4d7"),
    ] {
        cluster.sql(change).await.unwrap();
        catch_up(&cluster, &archive).await;
        lines(&into_copy).await;
        assert_eq!(sqlite(&copy, "SELECT id || v || n FROM t ORDER BY id").join(" "), expected);
        let mut consumer = Consumer::default();
        lines("--text").await.into_iter().for_each(|line| consumer.apply(line));
        assert_eq!(consumer.rows(), sorted(select(&source, "SELECT * FROM t").await));
    }
    let stored = "SELECT string_agg(concat(type, key ->> 0, data ->> 'missed'), ' ' ORDER BY seq) AS entries \
        FROM watchd_events WHERE type NOT IN ('schema', 'progress', 'row', 'snapshot_end')";
    let expected = "resync alter old1 update1 alter insert3 repairnothing repairnothing repairanything remove2";
    assert_eq!(select(&log, stored).await[0]["entries"], expected);
    let patched = lines("--patch --old").await;
    let of_type = |kind: &str| Vec::from_iter(patched.iter().filter(|line| line["type"] == kind));
    assert_eq!(["resync", "alter", "repair", "row"].map(|kind| of_type(kind).len()), [1, 2, 3, 4]);
    assert_eq!(of_type("update")[0]["old"], json!({ "id": 1, "payload": 1, "v": "a", "n": 7 }));

    let receiver = Receiver::start().await;
    let into_webhook = format!("--into http://{}", receiver.address);
    refused(&cluster, &format!("{replay} {into_webhook}"), &["missing", "--on-gap continue"]).await;
    assert_eq!(receiver.take_payloads(), [1, 2, 3]);
    lines(&format!("{into_webhook} --on-gap continue")).await;
    assert_eq!(receiver.take_payloads(), [1, 2, 3, 4]);

    // With no snapshot left, only patches can be given.
    let first_progress = "FROM watchd_events WHERE type = 'progress' ORDER BY seq LIMIT 1";
    let first = select(&log, &format!("SELECT seq, version {first_progress}")).await.remove(0);
    let [seq, version] = ["seq", "version"].map(|name| first[name].as_str().unwrap());
    log.batch_execute(&format!("DELETE FROM watchd_events WHERE seq < {seq}")).await.unwrap();
    let output = cluster.run(&words(&format!("{replay} --after {version}"))).await.unwrap();
    assert!(
        !output.status.success() && String::from_utf8(output.stderr).unwrap().contains("--patch")
    );
    assert_eq!(events(&lines(&format!("--after {version} --patch")).await).len(), 2);
}
