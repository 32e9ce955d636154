//! What each schema change costs.

use super::{Rig, TABLE_T};

#[tokio::test]
async fn a_change_that_the_statement_explains_sends_no_row() {
    let mut rig = Rig::start(TABLE_T).await;
    let defaults = "ALTER TABLE t ADD a bool NOT NULL DEFAULT TRUE FIRST, ADD b decimal(6,2) DEFAULT -1.5,
        ADD c enum('x','y') DEFAULT 'y', ADD d longtext NOT NULL, ADD e datetime DEFAULT '2024-01-31 10:00:00'";
    rig.cheap(defaults, 1).await;
    rig.cheap("ALTER TABLE t DROP a, DROP b, DROP c, DROP d, DROP e, ALGORITHM = COPY", 1).await;
    rig.cheap("CREATE INDEX i ON t (n); ALTER TABLE t ADD INDEX ((n + 1)); OPTIMIZE TABLE t; UPDATE t SET n = 2", 0).await;
    rig.cheap(
        "ALTER TABLE t MODIFY v varchar(300) NOT NULL; UPDATE t SET v = 'wide' WHERE id = 1",
        0,
    )
    .await;

    // The catalog has the end of all this before the stream has its start.
    rig.unseen(
        "ALTER TABLE t ADD c int DEFAULT 7, ADD d int DEFAULT 1; ALTER TABLE t ALTER c DROP DEFAULT;
         UPDATE t SET c = 9 WHERE id = 1;
         ALTER TABLE t RENAME COLUMN c TO d, RENAME COLUMN d TO c;
         UPDATE t SET c = 5 WHERE id = 2;
         ALTER TABLE t DROP v; ALTER TABLE t ADD v varchar(300) NOT NULL;
         UPDATE t SET v = 'new' WHERE id = 3",
    )
    .await;
    rig.cheap("", 4).await;
    // It leaves the definition as it was.
    rig.unseen("ALTER TABLE t DROP v; ALTER TABLE t ADD v varchar(300) NOT NULL").await;
    rig.cheap("", 2).await;
    rig.cheap("TRUNCATE t; INSERT INTO t (id, v, d) VALUES (1, 'only', 0)", 0).await;
}

#[tokio::test]
async fn any_other_is_a_repair_and_a_new_key_is_a_resync() {
    let mut rig = Rig::start(TABLE_T).await;
    rig.repaired("ALTER TABLE t MODIFY n decimal(5,1)").await;
    rig.repaired("ALTER TABLE t ADD g int AS (id * 2), ADD u varchar(9) DEFAULT (concat('u', id))")
        .await;
    let swap = "CREATE TABLE _t_gho LIKE t; ALTER TABLE _t_gho DROP g, ADD w int DEFAULT 3;
        INSERT INTO _t_gho (id, v, n) SELECT id, v, n FROM t; RENAME TABLE t TO _t_del, _t_gho TO t;
        UPDATE t SET w = 4 WHERE id = 1";
    rig.repaired(swap).await;
    rig.cheap("DROP TABLE _t_del; UPDATE t SET w = 5 WHERE id = 2", 0).await;
    let rekeyed = rig.step("ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (v)").await;
    assert_eq!(rekeyed.resyncs, ["schema_changed"]);
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn partitions_and_undone_changes_are_repairs_and_a_refusal_has_its_fix() {
    let mut rig = Rig::start(TABLE_T).await;
    let split = "ALTER TABLE t PARTITION BY RANGE (id)
        (PARTITION a VALUES LESS THAN (3), PARTITION b VALUES LESS THAN (5), PARTITION c VALUES LESS THAN MAXVALUE)";
    rig.cheap(split, 0).await;
    rig.repaired("ALTER TABLE t DROP PARTITION a").await;
    rig.repaired("CREATE TABLE x LIKE t; ALTER TABLE x REMOVE PARTITIONING; ALTER TABLE t EXCHANGE PARTITION b WITH TABLE x").await;
    rig.repaired("ALTER TABLE t REMOVE PARTITIONING; SET sql_mode = ''; UPDATE t SET n = NULL; ALTER TABLE t MODIFY n int NOT NULL").await;
    rig.cheap("UPDATE t SET n = 1000", 0).await;
    rig.unseen("SET sql_mode = ''; ALTER TABLE t MODIFY n tinyint NOT NULL; ALTER TABLE t MODIFY n int NOT NULL").await;
    rig.repaired("").await;

    for (table, definition, words) in [
        ("keyless", "(id int)", "ADD row_id"),
        ("flat", "(id int PRIMARY KEY) ENGINE = MyISAM", "ENGINE = InnoDB"),
        ("wide", "(id int PRIMARY KEY, v text CHARSET utf16)", "CONVERT TO"),
        (
            "undated",
            "(day date PRIMARY KEY); SET sql_mode = ''; INSERT INTO undated VALUES (0)",
            "0000-00-00",
        ),
    ] {
        rig.cluster.sql(&format!("CREATE TABLE {table} {definition}")).await.unwrap();
        rig.await_refusal(&format!("shop.{table}"), words).await;
    }
    rig.cluster.sql("ALTER TABLE keyless ADD row_id BIGINT AUTO_INCREMENT INVISIBLE PRIMARY KEY; INSERT INTO keyless VALUES (5)").await.unwrap();
    let rows = rig.cluster.lines(&["scan", "shop.keyless"]).await.unwrap();
    assert_eq!(rows, [serde_json::json!({"id": 5, "row_id": 1})]);
    rig.cheap("UPDATE t SET n = 1", 0).await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn values_that_depend_on_the_session_are_not_guessed() {
    let mut rig = Rig::start(TABLE_T).await;
    rig.step("SET sql_mode = ''; ALTER TABLE t ADD c text DEFAULT ''").await;
    rig.cheap("SET sql_mode = ''; ALTER TABLE t ADD day date; UPDATE t SET day = '2020-00-15'", 1)
        .await;
    rig.repaired("SET sql_mode = 'NO_ZERO_IN_DATE'; ALTER TABLE t ALGORITHM = COPY, FORCE").await;

    let zoned =
        "CREATE TABLE zoned (id int PRIMARY KEY, at timestamp NULL, day date AS (date(at)))";
    rig.cluster.sql(zoned).await.unwrap();
    rig.await_refusal("shop.zoned", "ADD `day` date AS (cast(`at` as date)) STORED").await;
    let stored = "ALTER TABLE zoned DROP day, ADD day date AS (date(at)) STORED;
        SET time_zone = '+09:00'; INSERT INTO zoned (id, at) VALUES (1, '2026-01-02 01:00')";
    for (statements, day) in [
        (stored, "2026-01-02"),
        (
            "SET time_zone = '+00:00'; ALTER TABLE zoned ALGORITHM = COPY, MODIFY at timestamp NULL",
            "2026-01-01",
        ),
    ] {
        rig.cluster.sql(statements).await.unwrap();
        assert_eq!(rig.cluster.lines(&["get", "shop.zoned", "1"]).await.unwrap()[0]["day"], day);
    }
}
