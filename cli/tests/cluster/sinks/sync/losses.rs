//! A target that loses rows and keeps its cursor is copied again.

use watchd_jepsen::eventually;

use super::{Copy, FileCopy, catch_up, is_equal, small_cluster, spawn};
use crate::support::TABLE_T;

#[tokio::test]
async fn rows_that_the_target_loses_are_copied_again() {
    let cluster = small_cluster(TABLE_T, 1).await;
    let parts = "CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
        CREATE UNLOGGED TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE rest PARTITION OF t DEFAULT";
    let copy = Copy::new(&cluster, "copy", "t", parts).await;
    copy.stops(&["unlogged", "ALTER TABLE low SET LOGGED"]).await;
    copy.run("ALTER TABLE low SET LOGGED").await;
    for loss in ["", "DELETE FROM t WHERE id = 5", "DROP TABLE low"] {
        copy.run(loss).await;
        copy.catches_up(&["t"]).await;
    }
    let passed = copy.value("SELECT version FROM watchd_cursors").await;
    copy.run("TRUNCATE t").await;
    let line = format!("{} --until {passed}", copy.line);
    cluster.succeed(&Vec::from_iter(line.split(' '))).await.unwrap();
    copy.assert_equal(&["t"]).await;
    copy.run("INSERT INTO t VALUES (99)").await;
    copy.stops(&["did not put there", "1 too many", "--overwrite"]).await;
    catch_up(&cluster, &format!("{} --overwrite", copy.line)).await;
    copy.catches_up(&["t"]).await;

    // And under a running sync.
    let mut running = spawn(&cluster, &copy.line);
    for (loss, change) in [
        ("", "UPDATE t SET v = 'first'"),
        ("TRUNCATE t", "INSERT INTO t VALUES (41)"),
        ("DELETE FROM t WHERE id < 3", "UPDATE t SET v = 'again' WHERE id = 1"),
        ("DELETE FROM t WHERE id < 3", ""),
    ] {
        copy.run(loss).await;
        cluster.sql(change).await.unwrap();
        let equal = async || is_equal(&cluster, &copy.sql, "t").await.then_some(());
        eventually("the target equals the source", equal).await.unwrap();
    }
    copy.run("ALTER TABLE rest SET UNLOGGED").await;
    cluster.sql("DELETE FROM t WHERE id = 41").await.unwrap();
    let ended = eventually("it stops", async || running.try_wait().unwrap()).await.unwrap();
    assert!(!ended.success());
    copy.stops(&["ALTER TABLE rest SET LOGGED"]).await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_sqlite_file_that_is_deleted_or_replaced_is_made_whole() {
    let cluster = small_cluster(TABLE_T, 1).await;
    let file = FileCopy::new(&cluster, "copy", "t", "");
    assert_eq!(file.then("SELECT count(*) FROM t").await, "40");
    file.run("DELETE FROM t WHERE id > 30");
    assert_eq!(file.then("SELECT count(*) FROM t").await, "40");

    let older = file.path.with_extension("old");
    std::fs::copy(&file.path, &older).unwrap();
    let _running = spawn(&cluster, &file.line);
    let has_rows = async |expected: i64| {
        let count = || {
            let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY;
            let connection = rusqlite::Connection::open_with_flags(&file.path, flags)?;
            connection.query_row("SELECT count(*) FROM t", [], |row| row.get::<_, i64>(0))
        };
        let probe = async || (count() == Ok(expected)).then_some(());
        eventually("the file has every row", probe).await.unwrap();
    };
    cluster.sql("INSERT INTO t VALUES (41)").await.unwrap();
    has_rows(41).await;
    // With no change in the source.
    std::fs::remove_file(&file.path).unwrap();
    has_rows(41).await;

    std::fs::rename(&older, &file.path).unwrap();
    cluster.sql("INSERT INTO t VALUES (42)").await.unwrap();
    // Until the sync has let go of the old log, a reader would apply that to the other file.
    let barrier = cluster.client().await.unwrap().barrier().await.unwrap();
    let has_caught_up = async || {
        let version = cluster.status().await.ok()?["sinks"][0]["version"].take();
        (version.as_str()?.parse::<watchd_sdk::Version>().unwrap() >= barrier).then_some(())
    };
    eventually("the sync has caught up", has_caught_up).await.unwrap();
    has_rows(42).await;
}
