//! Databases that are not UTF-8.

use watchd_jepsen::eventually;

use super::bench::{Bench, LISTED, Plan};
use super::case::*;
use super::subject::Subject;

#[tokio::test(flavor = "multi_thread")]
async fn latin1() {
    let create = "
        CREATE TYPE größe AS ENUM ('groß');
        CREATE TABLE tür (clé text PRIMARY KEY, v größe);
        INSERT INTO tür VALUES ('é', 'groß'), ('z', NULL), ('ÿ', NULL)";
    let case = equal("LATIN1 names and values", &["INSERT INTO tür VALUES ('ñ', 'groß')"]);
    let plan = Plan { encoding: "LATIN1", ..Plan::publishing(LISTED) };
    check(plan, [case.on(create).watching("tür")]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn sql_ascii() {
    let cases = [
        equal("UTF-8 in SQL_ASCII", &["UPDATE t SET v = 'é→'"]),
        refused(
            "a bad byte in a value",
            &[r"UPDATE t SET v = E'caf\xe9' WHERE id = 7", WRITE],
            "Correct or delete",
        )
        .mended_by("UPDATE t SET v = 'café' WHERE id = 7"),
        resync(
            "a bad byte that is soon gone",
            &[r"UPDATE t SET v = E'\xff' WHERE id = 7; UPDATE t SET v = '' WHERE id = 7"],
        ),
        refused(
            "a bad byte in a column's name",
            &[r"DO $$ BEGIN EXECUTE format('ALTER TABLE t ADD %I int', E'caf\xe9'); END $$", WRITE],
            "not UTF-8",
        )
        .mended_by(
            r"DO $$ BEGIN EXECUTE format('ALTER TABLE t RENAME %I TO cafe', E'caf\xe9'); END $$",
        ),
        equal("a bad byte in an unused enum label", &[r"ALTER TYPE mood ADD VALUE E'\xe9'", WRITE])
            .after("CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE t ADD m mood"),
    ];
    check(Plan { encoding: "SQL_ASCII", ..Plan::publishing(LISTED) }, cases).await;
}

/// 0x81 is no character, though a WIN1252 database stores it.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn win1252() {
    const BAD_ROW: &str = "Correct or delete";
    const WITH_ENUM: &str = "CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE t ADD m mood";
    const BAD_LABEL: &str = r"ALTER TYPE mood ADD VALUE E'\x81'";
    let cases = [
        equal("good values and keys", &["INSERT INTO t VALUES ('€', 'œ'); UPDATE t SET clé = 'Š' WHERE clé = 'é'"])
            .on("CREATE TABLE t (clé text PRIMARY KEY, v text); INSERT INTO t VALUES ('é', 'ÿ'), ('a', '')")
            .equal_to("SELECT * FROM t ORDER BY convert_to(clé, 'UTF8')"),
        // As they are, these two bytes are UTF-8.
        refused("a bad value", &[r"UPDATE t SET v = E'\xc3\x81' WHERE id = 7", WRITE], BAD_ROW)
            .mended_by("UPDATE t SET v = 'café' WHERE id = 7"),
        refused("a bad key", &[r"INSERT INTO t VALUES (E'\x81')"], BAD_ROW)
            .on("CREATE TABLE t (id text PRIMARY KEY); INSERT INTO t VALUES ('a'), ('b')")
            .mended_by(r"DELETE FROM t WHERE id = E'\x81'"),
        resync(
            "a bad row that is deleted, and so is in an old tuple",
            &[r"INSERT INTO t VALUES (50, E'\x81'); DELETE FROM t WHERE id = 50"],
        )
        .after("ALTER TABLE t REPLICA IDENTITY FULL"),
        equal(
            "a bad byte in an unpublished table and in a logical message",
            &[
                r"CREATE TABLE other AS SELECT E'\x81'",
                r"SELECT pg_logical_emit_message(whole, E'\x81', E'\x81'::text) FROM unnest('{t, f}'::bool[]) whole",
                WRITE,
            ],
        ),
        equal(
            "a bad byte in an unpublished column or row",
            &[r"UPDATE t SET hidden = E'\x81'; INSERT INTO t VALUES (-1, E'\x81')", WRITE],
        )
        .after("ALTER TABLE t ADD hidden text")
        .publishing("TABLE t (id, v) WHERE (id > 0)")
        .equal_to("SELECT id, v FROM t WHERE id > 0 ORDER BY 1")
        .since(15),
        refused(
            "a bad byte that only a repair meets",
            &[r"ALTER TABLE t ALTER v TYPE text USING replace(v, 'v7', E'\x81') || '!'"],
            BAD_ROW,
        )
        .mended_by("DELETE FROM t WHERE id = 7"),
        refused(
            "a bad byte in a column's name",
            &[r"DO $$ BEGIN EXECUTE format('ALTER TABLE t ADD %I int', E'\xc3\x81'); END $$", WRITE],
            "not UTF-8",
        )
        .mended_by(r"DO $$ BEGIN EXECUTE format('ALTER TABLE t RENAME %I TO é', E'\xc3\x81'); END $$"),
        equal(
            "a bad byte in the name of another published table",
            &[
                r"DO $$ BEGIN EXECUTE format('CREATE TABLE %1$I (id int PRIMARY KEY);
                  ALTER PUBLICATION watchd ADD TABLE %1$I; INSERT INTO %1$I VALUES (1)', E'\x81'); END $$",
                WRITE,
            ],
        ),
        equal("a bad byte in an unused enum label", &[BAD_LABEL, WRITE]).after(WITH_ENUM),
        refused("a bad byte in a label in use", &[BAD_LABEL, r"UPDATE t SET m = E'\x81'"], BAD_ROW)
            .after(WITH_ENUM)
            .mended_by(r"ALTER TYPE mood RENAME VALUE E'\x81' TO 'glad'"),
    ];
    check(Plan { encoding: "WIN1252", ..Plan::publishing(LISTED) }, cases).await;
}

/// A9A1 is well formed, and no character.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn euc_jp() {
    let steps = ["UPDATE t SET v = '日本ｶ丂'", r"UPDATE t SET v = E'\xa9\xa1' WHERE id = 7"];
    let cases = [
        equal("characters of two and three bytes", &steps[..1]),
        refused("a bad character", &steps, "Correct or delete")
            .mended_by("UPDATE t SET v = '語' WHERE id = 7"),
    ];
    check(Plan { encoding: "EUC_JP", ..Plan::publishing(LISTED) }, cases).await;
}

/// EUC_TW takes 丄 from a UTF-8 client, and stores bytes that it then calls invalid.
#[tokio::test(flavor = "multi_thread")]
async fn euc_tw() {
    let case = refused("an invalid name", &["ALTER TABLE t ADD 丄 int", WRITE], "not UTF-8")
        .after(r#"ALTER TABLE t ADD "臺\灣" int"#)
        .mended_by("ALTER TABLE t DROP 丄")
        .only_while_running();
    check(Plan { encoding: "EUC_TW", ..Plan::publishing(LISTED) }, [case]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_standby_does_not_keep_every_write_to_a_table_that_cannot_be_seeded() {
    let plan = Plan { encoding: "SQL_ASCII", nodes: 2, ..Plan::publishing(LISTED) };
    let bench = Bench::start(&plan).await;
    // One row, and so one range.
    let create = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1);
                  ALTER PUBLICATION watchd ADD TABLE t";
    let mut subject = Subject::create(&bench, "s", create).await;
    subject.run(r"INSERT INTO t VALUES (2, E'\xff')").await;
    assert!(subject.refusal(&bench).await.contains("Correct or delete"));
    for _ in 0..20 {
        subject.run("UPDATE t SET v = repeat('x', 1000000) WHERE id = 1").await;
    }
    let topology = bench.client.link().topology();
    let replicas = &topology.tables[&"s.t".parse().unwrap()].ranges.get(&[]).replicas;
    let standby = bench.cluster.nodes.iter().find(|node| node.name == replicas[1]).unwrap();
    let dropped = async || standby.log().contains("dropping the changes").then_some(());
    eventually("the standby drops its stash", dropped).await.unwrap();
    subject.run("UPDATE t SET v = 'mended'").await;
    subject.assert_resync(&bench, "schema_changed").await;
}
