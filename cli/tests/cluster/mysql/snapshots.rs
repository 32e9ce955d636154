//! Snapshots under writes and DDL.

use std::sync::atomic::{AtomicBool, Ordering};

use mysql_async::prelude::Queryable;

use super::{Rig, TABLE_T, mysql_with};

#[tokio::test]
async fn a_snapshot_is_exact_while_commits_are_in_the_binlog_and_not_yet_visible() {
    let mysql = mysql_with(&["--binlog-group-commit-sync-delay=3000"], TABLE_T).await;
    let url = mysql.url();
    let mut rig = Rig::start_on(mysql, &url).await;
    let is_over = AtomicBool::new(false);
    let write = async |id: u8| {
        let mut sql = rig.cluster.mysql().client().await.unwrap();
        while !is_over.load(Ordering::Relaxed) {
            sql.query_drop(format!("UPDATE t SET n = ifnull(n, 0) + 1 WHERE id = {id}"))
                .await
                .unwrap();
        }
    };
    let verify = async {
        for _ in 0..10 {
            rig.cluster.succeed(&["verify", "shop.t"]).await.unwrap();
        }
        is_over.store(true, Ordering::Relaxed);
    };
    tokio::join!(futures::future::join_all((1..=4).map(write)), verify);
    rig.cheap("", 0).await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_copy_gives_way_to_ddl() {
    let rig = Rig::start(TABLE_T).await;
    let fill = "CREATE DATABASE other; CREATE TABLE other.big (id int PRIMARY KEY, v text);
        INSERT INTO other.big WITH RECURSIVE s (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM s WHERE i < 499)
        SELECT a.i * 500 + b.i, repeat('x', 200) FROM s a, s b; RENAME TABLE other.big TO big";
    rig.cluster.sql(fill).await.unwrap();
    let copying = "SELECT count(*) FROM information_schema.processlist WHERE info LIKE 'SELECT `id`, `v` FROM%'";
    let is_copying =
        async || (rig.cluster.mysql().value::<u8>(copying).await.unwrap() > 0).then_some(());
    watchd_jepsen::eventually("the table is being copied", is_copying).await.unwrap();
    rig.cluster.sql("ALTER TABLE big ADD c int DEFAULT 1").await.unwrap();
    let row = rig.cluster.lines(&["get", "shop.big", "7", "--columns", "c"]).await.unwrap();
    assert_eq!(row, [serde_json::json!({"id": 7, "c": 1})]);
    assert!(rig.cluster.nodes[0].log().contains("the copy has given way"));
    rig.cluster.succeed(&["verify", "shop.big"]).await.unwrap();
}
