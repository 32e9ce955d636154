//! Partitioned tables are watched by their root's name, however they are published.

use super::bench::{ALL, ALL_BY_ROOT, BY_ROOT, LISTED, Plan};
use super::case::*;
use crate::support::major;

/// `high` orders its columns differently, and has a level below it. `spare` is not attached.
pub const PARTITIONED: &str = "
    CREATE TABLE t (id int PRIMARY KEY, v text, w text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (20);
    CREATE TABLE high (w text, v text, id int NOT NULL) PARTITION BY HASH (id);
    CREATE TABLE high_0 PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE high_1 PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (20) TO (100);
    INSERT INTO t SELECT id, 'v' || id, 'w' FROM generate_series(1, 40) id;
    CREATE TABLE spare (LIKE t INCLUDING ALL);
    INSERT INTO spare VALUES (100, 'spare'), (101, 'spare')";
pub const ATTACH: &str = "ALTER TABLE t ATTACH PARTITION spare FOR VALUES FROM (100) TO (200)";
const NEW: &str = "CREATE TABLE new PARTITION OF t FOR VALUES FROM (200) TO (300)";
const NEW_BOUNDS: &str = "FOR VALUES FROM (200) TO (300)";
const STAGE: &str = "CREATE TABLE stage (LIKE t INCLUDING ALL)";
const SWAP_COLUMNS: &str =
    "ALTER TABLE t RENAME v TO x; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME x TO w";

fn visit() -> String {
    format!("{ATTACH}; INSERT INTO t VALUES (150, 'visitor'); ALTER TABLE t DETACH PARTITION spare")
}

/// Ends with just the rows that the stream has shown, so that no repair finds a difference.
fn staged(create: &str, more: &str) -> Case {
    let attach = format!("{more}; ALTER TABLE t ATTACH PARTITION stage {NEW_BOUNDS}");
    let fill = "INSERT INTO stage VALUES (200), (999)";
    let clean = "DELETE FROM stage WHERE id = 999";
    resync("a published table is filled and attached", &[create, fill, clean, &attach])
}

fn either_way() -> Vec<Case> {
    vec![
        equal(
            "rows move between partitions",
            &[
                WRITE,
                "UPDATE t SET id = id + 50 WHERE id % 3 = 0",
                "UPDATE t SET id = 3 WHERE id = 40",
            ],
        ),
        equal(
            "a large value moves between partitions",
            &[
                "UPDATE t SET v = (SELECT string_agg(md5(n::text), '')
                 FROM generate_series(1, 3000) n) WHERE id = 1",
                "UPDATE t SET id = 99 WHERE id = 1",
                "UPDATE t SET w = 'x'",
            ],
        ),
        equal("a new empty partition", &[NEW]),
        equal(
            "a new partition, written at once",
            &[&format!("{NEW}; INSERT INTO t VALUES (200, 'new')"), WRITE],
        ),
        equal(
            "an empty table attached, and written at once",
            &[
                STAGE,
                &format!("ALTER TABLE t ATTACH PARTITION stage {NEW_BOUNDS}"),
                "INSERT INTO t VALUES (200)",
            ],
        )
        .since(15),
        resync("a partition filled and dropped", &["INSERT INTO t VALUES (200)", "DROP TABLE new"])
            .after(NEW),
        equal("an empty partition dropped", &["DROP TABLE new"]).after(NEW),
        equal(
            "a nullable column on partitions",
            &[WRITE, "ALTER TABLE t ADD x int", "UPDATE t SET x = id"],
        ),
        equal("VACUUM FULL of partitions", &["VACUUM FULL t", WRITE]),
        alter("a column with a default on partitions", &["ALTER TABLE t ADD x int DEFAULT 1"]),
        resync("a filled partition attached", &[ATTACH]),
        resync("a partition detached", &["ALTER TABLE t DETACH PARTITION high"]),
        resync("a partition dropped", &["DROP TABLE low"]),
        resync("a partition truncated", &["TRUNCATE high_1"]),
        resync(
            "a partition away for a write",
            &["ALTER TABLE t DETACH PARTITION low; UPDATE low SET v = 'away';
                 ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (20)"],
        )
        .since(15),
        resync(
            "partitions' columns swapped and back",
            &[&format!("{SWAP_COLUMNS}; UPDATE t SET v = 'x' WHERE id > 30; {SWAP_COLUMNS}")],
        ),
        resync(
            "a partition's replica identity changed and back",
            &["ALTER TABLE low REPLICA IDENTITY USING INDEX by_v;
                 UPDATE t SET id = 0 WHERE id = 1; ALTER TABLE low REPLICA IDENTITY DEFAULT"],
        )
        .after("ALTER TABLE low ALTER v SET NOT NULL; CREATE UNIQUE INDEX by_v ON low (v)"),
        refused(
            "a partition with no replica identity",
            &["ALTER TABLE low REPLICA IDENTITY NOTHING"],
            "does not log the key",
        ),
        refused("an unlogged partition", &["ALTER TABLE low SET UNLOGGED", WRITE], "is unlogged"),
    ]
}

fn on_partitions(cases: impl IntoIterator<Item = Case>) -> impl Iterator<Item = Case> {
    cases.into_iter().map(|case| case.instead_of_plain(PARTITIONED))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn published_by_leaf() {
    let own = [
        resync("a partition that comes, is written and goes", &[&visit()]),
        resync(
            "a partition that has a filter of its own for a write",
            &["ALTER PUBLICATION watchd ADD TABLE low WHERE (id > 5); DELETE FROM t WHERE id = 1;
                 ALTER PUBLICATION watchd DROP TABLE low"],
        )
        .since(15),
        refused(
            "a partition with a filter of its own",
            &["ALTER PUBLICATION watchd ADD TABLE low WHERE (id > 5)"],
            "of its own",
        )
        .mended_by("ALTER PUBLICATION watchd DROP TABLE low")
        .since(15),
        staged("CREATE TABLE stage PARTITION OF u DEFAULT", "ALTER TABLE u DETACH PARTITION stage")
            .after("CREATE TABLE u (LIKE t INCLUDING ALL) PARTITION BY RANGE (id)")
            .publishing("TABLE t, u"),
        equal("the root truncated", &["TRUNCATE t; INSERT INTO t VALUES (1)"]),
    ];
    let publication = if major() >= 15 { LISTED } else { ALL };
    check(Plan::publishing(publication), on_partitions(either_way().into_iter().chain(own))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn version_14_needs_each_partition_published() {
    let cases = [
        refused("a filled partition that is not published", &[ATTACH], "only through its root"),
        refused("a new partition that is not published", &[NEW], "only through its root"),
        resync(
            "a partition that is not published comes, is written and goes",
            &[&format!("{NEW}; INSERT INTO t VALUES (200); DROP TABLE new")],
        ),
        equal(
            "a new partition, published at once",
            &[&format!(
                "{NEW}; ALTER PUBLICATION watchd ADD TABLE new; INSERT INTO t VALUES (200)"
            )],
        ),
    ];
    let cases = on_partitions(cases).map(|case| case.publishing("TABLE t, low, high_0, high_1"));
    if major() == 14 {
        check(Plan::publishing(LISTED), cases).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn published_by_root() {
    let own = [
        resync("a partition that comes, is written and goes", &[&visit()]),
        equal("the root truncated", &["TRUNCATE t; INSERT INTO t VALUES (1)"]),
        resync(
            "a table that was a partition of a filtered one for a write",
            &[&format!(
                "{ATTACH}; INSERT INTO spare VALUES (150); ALTER TABLE t DETACH PARTITION spare"
            )],
        )
        .publishing("TABLE t WHERE (id < 50), spare")
        .watching("spare"),
        resync(
            "a partition whose filtered root was published for a write",
            &["ALTER PUBLICATION watchd ADD TABLE t WHERE (id > 5); DELETE FROM low WHERE id = 1;
                 ALTER PUBLICATION watchd DROP TABLE t"],
        )
        .watching("low"),
        equal("a row filter on the root", &["UPDATE t SET id = id + 50 WHERE id % 3 = 0"])
            .publishing("TABLE t WHERE (id > 10)")
            .equal_to("SELECT * FROM t WHERE id > 10 ORDER BY 1"),
    ];
    let cases = on_partitions(either_way().into_iter().chain(own));
    check(Plan::publishing(BY_ROOT), cases.map(|case| case.since(15))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn published_with_all_tables() {
    let cases = [
        resync("a table that was a partition for a write", &[&visit()]).watching("spare"),
        resync("a published table that visits as a partition", &[&visit()]),
        resync(
            "a table that was unlogged for a write",
            &["ALTER TABLE spare SET UNLOGGED; UPDATE spare SET v = 'x';
                 ALTER TABLE spare SET LOGGED"],
        )
        .watching("spare"),
        refused("an unlogged table", &["ALTER TABLE spare SET UNLOGGED"], "is unlogged")
            .watching("spare"),
        equal("a new partition of a table", &[NEW, "INSERT INTO t VALUES (200, 'new')"]),
        staged(STAGE, ""),
    ];
    check(Plan::publishing(ALL_BY_ROOT), on_partitions(cases).map(|case| case.since(15))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn published_with_all_tables_by_leaf() {
    let cases = [
        equal("a new partition of a table", &[NEW, "INSERT INTO t VALUES (200, 'new')"]),
        staged(STAGE, ""),
    ];
    check(Plan::publishing(ALL), on_partitions(cases)).await;
}
