//! Ways in which the binlog differs from what happened to a table.

use mysql_async::prelude::Queryable;
use watchd_jepsen::mysql::ScratchMysql;

use super::{Rig, TABLE_T};

#[tokio::test]
async fn rolled_back_and_abridged_changes_leave_an_equal_copy() {
    let mut rig = Rig::start(TABLE_T).await;
    let mut xa = rig.cluster.mysql().client().await.unwrap();
    let prepare = |id: u8, change: &str| {
        format!("XA START '{id}'; {change}; XA END '{id}'; XA PREPARE '{id}'")
    };
    xa.query_drop(prepare(1, "UPDATE t SET v = 'never' WHERE id = 1")).await.unwrap();
    xa.query_drop(prepare(2, "UPDATE t SET v = 'later' WHERE id = 2")).await.unwrap();
    rig.cheap("UPDATE t SET n = 0 WHERE id = 3", 0).await;
    rig.unseen("XA ROLLBACK '1'").await;
    rig.cheap("XA COMMIT '2'", 0).await;
    rig.cheap("XA START 'x'; DELETE FROM t WHERE id = 8; XA END 'x'; XA COMMIT 'x' ONE PHASE", 0)
        .await;

    // The temporary table makes the server log the undone rows, and then the rollback.
    let many = "INSERT INTO t WITH RECURSIVE s (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM s WHERE i < 99)
        SELECT 100 + a.i * 100 + b.i, 'undone', 0 FROM s a, s b";
    for undone in ["DELETE FROM t", many] {
        let statements = format!(
            "BEGIN; UPDATE t SET n = n + 1; SAVEPOINT s; {undone}; CREATE TEMPORARY TABLE w (i int);
             ROLLBACK TO s; UPDATE t SET n = n + 1 WHERE id = 1; COMMIT"
        );
        rig.cheap(&statements, 0).await;
    }
    rig.cheap("SET binlog_transaction_compression = ON; UPDATE t SET v = 'packed'", 0).await;
    rig.cheap("SET gtid_next = 'AUTOMATIC:blue'; UPDATE t SET v = 'tagged'", 0).await;
    rig.unseen("FLUSH BINARY LOGS; UPDATE t SET v = 'rotated'").await;
    rig.cheap(
        "SET binlog_row_image = MINIMAL; UPDATE t SET v = 'short'; DELETE FROM t WHERE id = 7",
        0,
    )
    .await;
    rig.cheap("UPDATE t SET id = -id WHERE id < 3; REPLACE INTO t VALUES (3, 'r', 3)", 0).await;

    rig.repaired("SET binlog_row_image = MINIMAL; INSERT INTO t (id) VALUES (20)").await;
    rig.repaired("SET binlog_format = STATEMENT; UPDATE t SET v = 'statement'").await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn writes_that_are_not_logged_as_rows_are_repaired_wherever_they_reach() {
    let mysql = super::mysql_with(&[], TABLE_T).await;
    mysql
        .sql("XA START 'old'; DELETE FROM t WHERE id = 8; XA END 'old'; XA PREPARE 'old'")
        .await
        .unwrap();
    let url = mysql.url();
    let mut rig = Rig::start_on(mysql, &url).await;
    rig.repaired("XA COMMIT 'old'").await;

    rig.cheap("CREATE DATABASE other; CREATE TABLE other.a (id int PRIMARY KEY)", 0).await;
    rig.cheap("USE other; SET binlog_format = STATEMENT; INSERT INTO a VALUES (1)", 0).await;
    rig.cheap(
        "CREATE TRIGGER other.reach AFTER INSERT ON other.a FOR EACH ROW UPDATE shop.t SET n = 9",
        0,
    )
    .await;
    rig.repaired("USE other; SET binlog_format = STATEMENT; INSERT INTO a VALUES (2)").await;

    rig.cheap(
        "ALTER TABLE t ADD j json; UPDATE t SET j = JSON_OBJECT('a', 1, 'b', repeat('x', 99))",
        1,
    )
    .await;
    rig.repaired(
        "SET binlog_row_value_options = PARTIAL_JSON; UPDATE t SET j = JSON_SET(j, '$.a', 2)",
    )
    .await;

    // Outside the contract, but for `verify`.
    rig.cluster.sql("SET sql_log_bin = 0; UPDATE t SET n = 0 WHERE id = 1").await.unwrap();
    assert!(!rig.cluster.run(&["verify", "shop.t"]).await.unwrap().status.success());
}

const FAMILY: &str = "
    CREATE DATABASE other;
    CREATE TABLE other.top (id int PRIMARY KEY, note int);
    CREATE TABLE other.middle (id int PRIMARY KEY, top int, FOREIGN KEY (top) REFERENCES other.top (id) ON DELETE CASCADE);
    CREATE TABLE t (id int PRIMARY KEY, middle int,
        FOREIGN KEY (middle) REFERENCES other.middle (id) ON DELETE SET NULL ON UPDATE CASCADE);
    INSERT INTO other.top VALUES (1, 0), (2, 0);
    INSERT INTO other.middle VALUES (1, 1), (2, 2);
    INSERT INTO t VALUES (1, 1), (2, 2)";

#[tokio::test]
async fn cascades_are_repaired_on_8_and_streamed_on_9() {
    let cascades =
        ["UPDATE other.middle SET id = 7 WHERE id = 1", "DELETE FROM other.top WHERE id = 2"];
    for version in ["8.4", "9.6"] {
        let mysql = ScratchMysql::start_version(version, &[]).await.unwrap();
        mysql.sql(FAMILY).await.unwrap();
        let url = mysql.url();
        let mut rig = Rig::start_on(mysql, &url).await;
        rig.cheap("UPDATE other.top SET note = 1; UPDATE other.middle SET top = id", 0).await;
        for statement in cascades {
            match version {
                "8.4" => rig.repaired(statement).await,
                _ => rig.cheap(statement, 0).await,
            }
        }
    }
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_cascade_is_noticed_however_it_is_hidden() {
    let mysql = ScratchMysql::start_version("8.4", &[]).await.unwrap();
    let setup = "CREATE DATABASE other; CREATE TABLE other.p (id int PRIMARY KEY);
        CREATE TABLE t (id int PRIMARY KEY, p int); CREATE TABLE narrow LIKE t;
        ALTER TABLE narrow ADD FOREIGN KEY (p) REFERENCES other.p (id) ON DELETE CASCADE;
        INSERT INTO other.p VALUES (1), (2), (3), (4); INSERT INTO t SELECT id, id FROM other.p;
        INSERT INTO narrow SELECT * FROM t;
        CREATE USER reader; GRANT REPLICATION CLIENT, REPLICATION SLAVE ON *.* TO reader;
        GRANT SELECT ON other.* TO reader; GRANT SELECT ON t TO reader; GRANT SELECT (id) ON narrow TO reader";
    mysql.sql(setup).await.unwrap();
    let url = mysql.url().replace("root@", "reader@");
    let mut rig = Rig::start_on(mysql, &url).await;
    let add =
        "ALTER TABLE t ADD CONSTRAINT up FOREIGN KEY (p) REFERENCES other.p (id) ON DELETE CASCADE";
    let procedure = format!(
        "CREATE PROCEDURE m() BEGIN CREATE TEMPORARY TABLE w (i int); INSERT w VALUES (1); {add}; END"
    );
    rig.cheap(&procedure, 0).await;
    rig.step("CALL m()").await;
    rig.repaired("DELETE FROM other.p WHERE id = 1").await;
    let narrow = rig.cluster.lines(&["scan", "shop.narrow"]).await.unwrap();
    assert_eq!(narrow, [2, 3, 4].map(|id| serde_json::json!({"id": id})));

    rig.step("ALTER TABLE t DROP FOREIGN KEY up").await;
    rig.step(&format!("SET NAMES cp1251; {add}, COMMENT 'ю'")).await;
    rig.repaired("DELETE FROM other.p WHERE id = 2").await;
    rig.unseen("USE other; RENAME TABLE p TO q; DELETE FROM q WHERE id = 3; RENAME TABLE q TO p")
        .await;
    rig.repaired("").await;
}
