//! A migration costs a sync only what it changed.

use super::{Copy, FileCopy, logged, small_cluster, sqlite};
use crate::sinks::words;

const TABLES: &str = "
    CREATE TABLE t (id int PRIMARY KEY, a text, b text, old text, n int);
    INSERT INTO t SELECT id, 'a' || id, 'b' || id, 'o', id FROM generate_series(1, 200) id;
    CREATE TABLE u (id int PRIMARY KEY, n int); INSERT INTO u VALUES (1, 3);
    CREATE PUBLICATION watchd FOR ALL TABLES";

/// Rows are written between the steps, which the transaction has no room to commit between.
const ALTERS: &str = r"
    UPDATE t SET old = 'p', a = 'early' WHERE id % 50 = 0;
    ALTER TABLE t ADD c int NOT NULL DEFAULT 7, ADD raw bytea DEFAULT '\x00ff', DROP old;
    UPDATE t SET c = 9 WHERE id % 100 = 0; ALTER TABLE t ALTER c DROP DEFAULT;
    ALTER TABLE t RENAME a TO spare; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME spare TO b;
    ALTER TABLE t RENAME id TO number; ALTER TABLE t ADD old float8 DEFAULT 0.1;
    INSERT INTO t (number, c) VALUES (0, 1), (201, 1)";

/// The tables that a command copied, by its log.
fn copied(log: &str) -> Vec<&str> {
    log.split("copying public.").skip(1).map(|rest| &rest[..1]).collect()
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn only_what_cannot_be_patched_is_copied_again() {
    let cluster = small_cluster(TABLES, 1).await;
    let mapping = cluster.root().join("mapping.toml");
    std::fs::write(&mapping, "[tables.u]\nrename = { id = 'key' }\ncompute = { half = 'n / 2' }")
        .unwrap();
    let mapped = format!("--mapping {}", mapping.display());
    let copy = Copy::new(&cluster, "copy", &format!("t u {mapped}"), "").await;
    let file = FileCopy::new(&cluster, "copy", &format!("t u {mapped}"), "");
    let migrate = async |sql: &str, expected: [&[&str]; 2]| {
        cluster.sql(sql).await.unwrap();
        let logs = tokio::join!(logged(&cluster, &copy.line), logged(&cluster, &file.line));
        assert_eq!([copied(&logs.0), copied(&logs.1)], expected, "{sql}: {logs:?}");
        for url in [copy.url.clone(), format!("sqlite:{}", file.path.display())] {
            cluster.succeed(&words(&format!("verify --into {url} {mapped}"))).await.unwrap();
        }
    };
    migrate("SELECT", [&["t", "u"]; 2]).await;
    let own = "CREATE UNIQUE INDEX by_a ON t (a) WHERE a <> 'early'; CREATE INDEX by_n ON t (n);
        ALTER TABLE t ADD note text; UPDATE t SET note = 'mine'";
    copy.run(own).await;
    file.run(own);

    let untouched = "SELECT xmin FROM t WHERE n = 1";
    let before = copy.value(untouched).await;
    migrate(&format!("{ALTERS}; ALTER TABLE u ADD flag bool DEFAULT true"), [&[]; 2]).await;
    assert_eq!(copy.value(untouched).await, before);
    let row = "SELECT a || b || c || old || note FROM t WHERE number = 100";
    assert_eq!(copy.value(row).await, "b100early90.1mine");
    assert_eq!(sqlite(&file.path, row), ["b100early90.1mine"]);

    let rewrite =
        "ALTER TABLE t ALTER number TYPE bigint, ALTER n TYPE numeric USING n + (n = 3)::int * 0.5;
        DELETE FROM t WHERE number = 4; INSERT INTO t (number, c) VALUES (5000000000, 1)";
    migrate(rewrite, [&[]; 2]).await;
    let swap = "CREATE TABLE new (LIKE t INCLUDING ALL); INSERT INTO new SELECT * FROM t WHERE number <> 5;
        ALTER TABLE new RENAME TO next; DROP TABLE t; ALTER TABLE next RENAME TO t";
    migrate(swap, [&[]; 2]).await;

    migrate("ALTER TABLE u ALTER n TYPE float8", [&["u"]; 2]).await;
    assert_eq!(copy.value("SELECT half FROM u").await, "1.5");
    // SQLite needs no cast.
    migrate("ALTER TABLE t ALTER a TYPE int USING length(a)", [&["t"], &[]]).await;
    let kept = "SELECT count(note) || '' FROM t";
    assert_eq!([copy.value(kept).await, sqlite(&file.path, kept).remove(0)], ["198", "198"]);
    let index = copy.value("SELECT indexdef FROM pg_indexes WHERE indexname = 'by_a'").await;
    assert!(index.contains("(b)"), "{index}");
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn ranges_that_are_behind_their_table_catch_up_with_no_snapshot() {
    let cluster = small_cluster(TABLES, 1).await;
    let copy = Copy::new(&cluster, "copy", "t --sharded", "").await;
    copy.catches_up(&["t"]).await;
    let untouched = "SELECT xmin FROM t WHERE n = 1";
    let before = copy.value(untouched).await;

    // It ends after the table has been altered, and before the last range has committed.
    copy.run("ALTER TABLE t ADD CONSTRAINT low CHECK (id <= 200)").await;
    cluster.sql(ALTERS).await.unwrap();
    copy.stops(&[r#"key ["201"]"#]).await;
    assert_eq!(copy.value("SELECT a || b FROM t WHERE number = 200").await, "b200a200");
    copy.run("ALTER TABLE t DROP CONSTRAINT low").await;
    copy.catches_up(&["t"]).await;
    assert_eq!(copy.value(untouched).await, before);

    cluster.sql("ALTER TABLE t ALTER number TYPE bigint; INSERT INTO t (number, c) VALUES (5000000000, 1)").await.unwrap();
    let log = logged(&cluster, &copy.line).await;
    assert!(log.contains("repairing") && !log.contains("snapshot"), "{log}");
    copy.assert_equal(&["t"]).await;

    cluster.sql("ALTER TABLE t ALTER a TYPE int USING length(a)").await.unwrap();
    copy.catches_up(&["t"]).await;
    cluster.succeed(&words(&format!("verify --into {}", copy.url))).await.unwrap();
}
