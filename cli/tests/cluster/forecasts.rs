//! `watchd doctor --migration`: what it says will happen, against what PostgreSQL and a cluster then do.

use std::collections::BTreeSet;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio_postgres::Client;
use watchd_jepsen::{DEADLINE, eventually};
use watchd_postgres::scratch::ScratchPostgres;

use crate::patched::Patched;
use crate::support::*;

const ROLE: &str =
    "CREATE ROLE app LOGIN REPLICATION; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO app";

const TABLES: &str = "
    RESET ALL; DROP PUBLICATION IF EXISTS watchd; DROP SCHEMA IF EXISTS public, other CASCADE;
    CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO app; CREATE SCHEMA other;
    CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (m mood); CREATE DOMAIN positive AS int CHECK (VALUE > 0);
    CREATE TABLE t (id int PRIMARY KEY, code varchar(9) NOT NULL, n numeric(6, 2), at timestamp(3), moods pair[]);
    CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);";

const NAMED: &str = "CREATE PUBLICATION watchd FOR TABLE t";
const ALL: &str = "CREATE PUBLICATION watchd FOR ALL TABLES";
const LISTED: &str = "CREATE PUBLICATION watchd FOR TABLE t (id, n)";
const FILTERED: &str =
    "ALTER TABLE t REPLICA IDENTITY FULL; CREATE PUBLICATION watchd FOR TABLE t WHERE (n > 0)";
const SCHEMA: &str = "CREATE PUBLICATION watchd FOR TABLES IN SCHEMA public";

const COMPARED: &str = "t: repair if rows differ";
const LEAVES: &str = "t: leaves the publication";
const GAP: &str = "t: repair with a gap";
const RESYNC: &str = "t: resync with a gap";

/// The publication, the migration, and its effects.
type Case = (&'static str, &'static str, &'static [&'static str]);

#[rustfmt::skip]
const COMMON: &[Case] = &[
    (NAMED, "ALTER TABLE t ADD c timestamptz NOT NULL DEFAULT now(), ALTER code TYPE varchar(20) USING code::varchar(20)", &["t: alter"]),
    (NAMED, "ALTER TABLE t ADD c uuid DEFAULT gen_random_uuid()", &[COMPARED]),
    (NAMED, "ALTER TABLE t RENAME id TO k; ALTER TABLE t ALTER k TYPE bigint", &["t: alter", "t: repair"]),
    (NAMED, "BEGIN; CREATE TABLE u (LIKE t INCLUDING ALL); ALTER TABLE t RENAME TO old; ALTER TABLE u RENAME TO t; COMMIT", &["old: joins", LEAVES]),
    (ALL, "CREATE TABLE u (id int); CREATE TABLE w (id int); ALTER TABLE w ADD PRIMARY KEY (id)", &["u: refused", "u: updates fail", "w: joins"]),
    (LISTED, "ALTER TABLE t DROP n CASCADE", &[LEAVES]),
    (LISTED, "ALTER TABLE t DROP n", &["fails"]),
];

#[rustfmt::skip]
const RARE: &[Case] = &[
    (NAMED, "ALTER TABLE t ADD c text, ADD d int DEFAULT NULL, DROP n; UPDATE t SET c = lower(code)", &["t: alter", "t: alter", "t: alter", "t: events"]),
    (NAMED, "ALTER TABLE t ADD c serial", &[COMPARED]),
    (NAMED, "ALTER TABLE t ADD c int GENERATED ALWAYS AS IDENTITY", &[COMPARED]),
    (NAMED, "ALTER TABLE t ADD c int GENERATED ALWAYS AS (id) STORED; ALTER TABLE t ALTER c DROP EXPRESSION", &[COMPARED, GAP]),
    (NAMED, "ALTER TABLE t ADD c positive DEFAULT 1", &[COMPARED]),
    (NAMED, "CREATE DOMAIN d AS text; CREATE TYPE e AS ENUM ('a'); ALTER TABLE t ADD c d, ADD e e[] DEFAULT '{a}'", &["t: alter", "t: alter"]),
    (NAMED, "CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS $$ BEGIN RETURN 1; END $$; ALTER TABLE t ADD c int DEFAULT 1 + f()", &[COMPARED]),
    (NAMED, "CREATE FUNCTION f() RETURNS int STABLE BEGIN ATOMIC SELECT 1; END; ALTER TABLE t ADD c int DEFAULT f()", &["t: alter"]),
    (NAMED, "ALTER TABLE t ALTER n TYPE numeric(9, 2), ALTER at TYPE timestamp(6), ALTER code TYPE varchar", &[]),
    (NAMED, "ALTER TABLE t ALTER n TYPE numeric(9, 3)", &[COMPARED]),
    (NAMED, "ALTER TABLE t ALTER at TYPE timestamp(0)", &[COMPARED]),
    (NAMED, "ALTER TABLE t ALTER code TYPE varchar(20); ALTER TABLE t ALTER code TYPE varchar(10)", &[COMPARED]),
    (NAMED, "ALTER TABLE t ALTER code TYPE varchar(9) USING upper(code)", &[COMPARED]),
    (NAMED, "ALTER TABLE t ALTER code TYPE text", &["t: repair"]),
    (NAMED, "ALTER TABLE t ALTER id TYPE text", &[RESYNC, "t: repair"]),
    (NAMED, "ALTER TYPE mood ADD VALUE 'glad'; CREATE INDEX ON t (n); ALTER TABLE t ADD CHECK (n > 0), ADD UNIQUE (code); COMMENT ON TABLE t IS ';'", &[]),
    (NAMED, "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'; ALTER TYPE pair ADD ATTRIBUTE x int", &["t: repair", "t: repair"]),
    (NAMED, "DROP TYPE pair CASCADE", &["t: alter"]),
    (NAMED, "DROP TYPE pair", &["fails"]),
    (NAMED, "ALTER TABLE t ADD c int DEFAULT 1; CLUSTER t USING t_pkey; CLUSTER t", &["t: alter", COMPARED]),
    (NAMED, "TRUNCATE t, p", &["t: events"]),
    (NAMED, "DROP TABLE t", &[LEAVES]),
    (NAMED, "BEGIN; DROP TABLE t; ROLLBACK; BEGIN; SAVEPOINT s; DROP TABLE t; ROLLBACK TO s; COMMIT", &[]),
    (NAMED, "ALTER TABLE t SET SCHEMA other", &["other.t: refused", LEAVES]),
    (NAMED, "BEGIN; CREATE TABLE u (LIKE t INCLUDING ALL); DROP TABLE t; ALTER TABLE u RENAME TO t; ALTER PUBLICATION watchd ADD TABLE t; COMMIT", &[GAP]),
    (NAMED, "ALTER TABLE t DROP CONSTRAINT t_pkey", &["t: refused", "t: updates fail"]),
    (NAMED, "ALTER TABLE t DROP id", &["t: refused", "t: updates fail", "t: alter"]),
    (NAMED, "ALTER TABLE t ADD PRIMARY KEY (id), DROP CONSTRAINT t_pkey", &[COMPARED]),
    (NAMED, "BEGIN; ALTER TABLE t DROP CONSTRAINT t_pkey; ALTER TABLE t ADD PRIMARY KEY (code, id); COMMIT", &[RESYNC]),
    (NAMED, "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id) DEFERRABLE", &["t: refused", "t: updates fail"]),
    (NAMED, "CREATE UNIQUE INDEX ON t (code); ALTER TABLE t REPLICA IDENTITY USING INDEX t_code_idx", &[RESYNC]),
    (NAMED, "ALTER TABLE t REPLICA IDENTITY FULL; REVOKE ALL ON t FROM PUBLIC", &[]),
    (NAMED, "REVOKE ALL ON ALL TABLES IN SCHEMA public FROM app", &["t: refused"]),
    (NAMED, "REVOKE USAGE ON SCHEMA public FROM app", &["t: refused"]),
    (NAMED, "ALTER TABLE t ENABLE ROW LEVEL SECURITY", &["t: refused"]),
    (NAMED, "ALTER TABLE t SET UNLOGGED", &["fails"]),
    (NAMED, "ALTER PUBLICATION watchd SET (publish = 'insert')", &["t: refused"]),
    (NAMED, "ALTER PUBLICATION watchd SET (publish_via_partition_root = false)", &[GAP]),
    (NAMED, "ALTER PUBLICATION watchd SET TABLE t, p, p1", &["p: joins"]),
    (NAMED, "SET search_path = other, public; CREATE TABLE t (id int); DROP TABLE t; ALTER TABLE t ADD c int", &["t: alter"]),
    (ALL, "ALTER TABLE t SET UNLOGGED", &["t: refused"]),
    (ALL, "CREATE TABLE u AS SELECT * FROM t; CREATE TEMP TABLE w (id int)", &["u: refused", "u: updates fail"]),
    (ALL, "CREATE TABLE u (id int PRIMARY KEY DEFERRABLE)", &["u: refused", "u: updates fail"]),
    (ALL, "ALTER DEFAULT PRIVILEGES IN SCHEMA other GRANT SELECT ON TABLES TO app; CREATE TABLE other.u (id int PRIMARY KEY)", &["other.u: refused"]),
    (ALL, "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20); ALTER TABLE p ADD c int DEFAULT 1", &["p: alter"]),
    (ALL, "BEGIN; CREATE TABLE p2 (LIKE p); ALTER TABLE p ATTACH PARTITION p2 DEFAULT; COMMIT", &["p: repair if rows differ"]),
    (ALL, "ALTER TABLE p DETACH PARTITION p1", &["p1: joins", "p: repair if rows differ"]),
    (ALL, "DROP TABLE p1", &["p: repair if rows differ"]),
    (ALL, "TRUNCATE p", &["p: events"]),
    (ALL, "ALTER TABLE p1 REPLICA IDENTITY NOTHING", &["p: refused", "p: updates fail"]),
    (LISTED, "ALTER TABLE t ADD c int DEFAULT 1, DROP at, ALTER code TYPE text", &[]),
    (LISTED, "ALTER TABLE t ALTER at TYPE date", &[COMPARED]),
    (LISTED, "ALTER TABLE t ALTER n TYPE numeric(9, 2)", &["fails"]),
    (LISTED, "BEGIN; ALTER PUBLICATION watchd SET TABLE t (id); ALTER TABLE t DROP n; COMMIT", &[GAP]),
    (LISTED, "ALTER TABLE t REPLICA IDENTITY FULL", &["t: updates fail"]),
    (FILTERED, "ALTER TABLE t DROP n CASCADE", &[LEAVES]),
    (FILTERED, "ALTER TABLE t REPLICA IDENTITY DEFAULT", &["t: updates fail"]),
    (SCHEMA, "ALTER TABLE t SET SCHEMA other", &[LEAVES]),
    (SCHEMA, "BEGIN; ALTER TABLE t SET SCHEMA other; ALTER TABLE other.t SET SCHEMA public; COMMIT", &[GAP]),
];

/// What it printed, and whether it succeeded.
async fn doctor(postgres: &ScratchPostgres, migration: Option<&str>) -> (String, bool) {
    let mut command = Command::new(WATCHD);
    command.args(["doctor", "--postgres", &postgres.url().replace("postgres@", "app@")]);
    command.args(migration.iter().flat_map(|_| ["--migration", "-"]));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    child.stdin.take().unwrap().write_all(migration.unwrap_or_default().as_bytes()).await.unwrap();
    let output = tokio::time::timeout(DEADLINE, child.wait_with_output()).await.unwrap().unwrap();
    (String::from_utf8([output.stdout, output.stderr].concat()).unwrap(), output.status.success())
}

/// Each as its table and its cost.
fn effects(report: &str) -> Vec<String> {
    let lines = report.lines().filter_map(|line| line.strip_prefix("  "));
    let lines = lines.filter(|line| *line != "nothing" && !line.contains("judged later"));
    let effect = |line: &str| {
        let line = line.trim_start_matches("error: ").trim_start_matches("warning: ");
        let parts = Vec::from_iter(line.split(": "));
        let cost = usize::from(parts[0].contains('.'));
        parts[..=cost].join(": ").replace("public.", "")
    };
    lines.map(effect).collect()
}

/// The published tables and partitions: the table's name, the relation's, and its file.
async fn published(sql: &Client) -> BTreeSet<(String, String, u32)> {
    let query = "SELECT coalesce(pg_partition_root(c.oid), c.oid)::regclass::text, c.oid::regclass::text, relfilenode
                 FROM pg_publication_tables JOIN pg_class c ON c.oid = format('%I.%I', schemaname, tablename)::regclass";
    sql.query(query, &[])
        .await
        .unwrap()
        .iter()
        .map(|row| (row.get(0), row.get(1), row.get(2)))
        .collect()
}

async fn check(postgres: &ScratchPostgres, sql: &Client, (publication, migration, expected): Case) {
    sql.batch_execute(&format!("{TABLES} {publication}")).await.unwrap();
    let before = published(sql).await;
    let (report, passed) = doctor(postgres, Some(&format!("{migration};\n"))).await;
    println!("{publication}\n{report}");
    let mut said = effects(&report);
    let mut expected = expected.to_vec();
    said.sort();
    expected.sort();
    assert_eq!(said, expected, "{migration}");
    let breaks =
        |effect: &&str| ["gap", "leaves", "refused", "fail"].iter().any(|it| effect.contains(it));
    assert_eq!(passed, !expected.iter().any(breaks), "{migration}");

    let ran = sql.batch_execute(migration).await;
    assert_eq!(ran.is_err(), expected == ["fails"], "{migration}: {ran:?}");
    sql.batch_execute("RESET ALL").await.unwrap();
    let tables_that =
        |cost: &str| BTreeSet::from_iter(expected.iter().filter_map(|it| it.strip_suffix(cost)));

    let (checkup, _) = doctor(postgres, None).await;
    let checkup = checkup.replace("public.", "");
    let refused = checkup
        .lines()
        .filter_map(|line| Some(line.strip_prefix("error: ")?.split_once(" cannot be watched")?.0));
    let refused =
        BTreeSet::from_iter(refused.chain(checkup.contains("SET (publish =").then_some("t")));
    assert_eq!(refused, tables_that(": refused"), "{migration}");

    let after = published(sql).await;
    let remains = |table: &&str| refused.contains(table) || after.iter().any(|now| now.0 == *table);
    let gone = before.iter().map(|old| old.0.as_str()).filter(|table| !remains(table));
    // A table with no partition publishes nothing, so PostgreSQL does not list it.
    assert_eq!(
        BTreeSet::from_iter(gone.filter(|table| *table != "p")),
        tables_that(": leaves the publication"),
        "{migration}"
    );

    for (table, relation, file) in &before {
        let Some(now) = after.iter().find(|now| now.0 == *table && now.1 == *relation) else {
            continue;
        };
        let says =
            |cost: &str| expected.iter().any(|it| it.starts_with(&format!("{table}: {cost}")));
        if now.2 != *file {
            assert!(
                says("repair") || migration.starts_with("TRUNCATE"),
                "{migration} rewrote {table}"
            );
        } else {
            let is_said =
                |line: &str| line.contains(&format!("{table}: repair")) && line.contains(" rewrit");
            assert!(!report.lines().any(is_said), "{migration} did not rewrite {table}");
        }
    }
    let mut failing = BTreeSet::new();
    for (table, relation, _) in &after {
        if sql.batch_execute(&format!("DELETE FROM {relation}")).await.is_err() {
            failing.insert(table.as_str());
        }
    }
    assert_eq!(failing, tables_that(": updates fail"), "{migration}");
}

async fn check_all(cases: &[Case]) {
    let postgres = postgres_with(&[], ROLE).await;
    let sql = postgres.client().await.unwrap();
    let has_lists = major() >= 15;
    for case in cases.iter().filter(|case| has_lists || [NAMED, ALL].contains(&case.0)) {
        check(&postgres, &sql, *case).await;
    }
}

#[tokio::test]
async fn postgresql_does_as_forecast() {
    check_all(COMMON).await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn postgresql_does_as_forecast_for_every_kind_of_statement() {
    check_all(RARE).await;
}

/// Each starts from what those before it left.
#[rustfmt::skip]
const STEPS: &[(&str, &str)] = &[
    ("t", "VACUUM FULL t"),
    ("t", "CLUSTER t USING t_pkey"),
    ("t", "ALTER TABLE t ADD c int NOT NULL DEFAULT 1"),
    ("t", "VACUUM FULL t"),
    ("t", "VACUUM FULL t"),
    ("t", "ALTER TABLE t RENAME c TO d"),
    ("t", "ALTER TABLE t ALTER code TYPE varchar(20)"),
    ("t", "ALTER TABLE t ALTER n TYPE numeric(9, 3)"),
    ("t", "ALTER TABLE t ALTER id TYPE bigint"),
    ("t", "ALTER TABLE t ADD u uuid DEFAULT gen_random_uuid()"),
    ("t", "ALTER TABLE t ADD pair pair"),
    ("t", "ALTER TABLE t DROP d"),
    ("t", "ALTER TYPE mood ADD VALUE 'glad'"),
    ("t", "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"),
    ("t", "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id)"),
    ("t", "REINDEX TABLE t"),
    ("t", "TRUNCATE t"),
    ("numbers", "VACUUM FULL numbers"),
    ("numbers", "ALTER TABLE numbers ADD m mood"),
    ("numbers", "ALTER TABLE numbers ADD pair pair"),
    ("p", "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20)"),
    ("p", "VACUUM FULL p"),
    ("p", "TRUNCATE p"),
    ("p", "TRUNCATE p1"),
    ("p", "ALTER PUBLICATION watchd SET (publish_via_partition_root)"),
    ("p", "TRUNCATE p"),
    ("p", "VACUUM FULL p"),
    ("p", "DROP TABLE p2"),
    ("t", "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (code)"),
];

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_cluster_does_as_forecast() {
    let rows = "CREATE TABLE numbers (id int PRIMARY KEY); INSERT INTO numbers VALUES (1);
                INSERT INTO t VALUES (1, 'a'); INSERT INTO p VALUES (1);";
    let cluster = cluster_with(&format!("{ROLE}; {TABLES} {rows} {ALL}")).await;
    let client = cluster.client().await.unwrap();
    let writer = cluster.postgres.client().await.unwrap();
    let mut wrong = Vec::new();
    for (table, step) in STEPS {
        let mut patched = Patched::of(&client, table).await;
        let (report, _) = doctor(&cluster.postgres, Some(step)).await;
        let says = |cost: &str| report.contains(&format!("public.{table}: {cost}"));

        // A read of the source waits for this, so even a repair that finds nothing shows.
        writer.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
        cluster.sql(step).await.unwrap();
        let waits = async || {
            let scan = cluster.run(&["scan", table, "--timeout", "1s"]).await.unwrap();
            let waits = String::from_utf8_lossy(&scan.stderr).contains("PostgreSQL pid");
            (waits || scan.status.success()).then_some(waits)
        };
        let was_read =
            eventually("a fresh read is answered, or names the writer", waits).await.expect(step);
        writer.batch_execute("ROLLBACK").await.unwrap();
        let cost = patched.catch_up(&client, table).await;

        let is_right = was_read == (says("repair") || says("resync"))
            && (was_read || says("alter") == (cost.alters > 0))
            && says("resync") != cost.resyncs.is_empty();
        if !is_right {
            wrong.push(format!("{report}The source was read: {was_read}. {cost:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

#[tokio::test]
async fn a_script_is_judged_by_line_with_no_lock_and_no_write() {
    let postgres = postgres_with(&[], &format!("{ROLE}; {TABLES} {NAMED}")).await;
    let sql = postgres.client().await.unwrap();
    let script = r#"\set ON_ERROR_STOP on
BEGIN;
-- Add field; don't wait
ALTER TABLE "t" /* ; */ ADD COLUMN "É;" text
  DEFAULT $x$;
\i not_a_command$x$; ALTER TABLE T DROP "É;";
\echo it's running
COPY t (id, code) FROM stdin;
1	it's; DROP TABLE t;
\.
DO $$ BEGIN DROP TABLE t; END $$;
-- THIS OPERATION CANNOT BE WRITTEN AS SQL
SELECT 'DROP TABLE t' \gexec
ALTER TABLE :name ADD c int;
ALTER TABLE absent ADD c int;
ALTER SYSTEM SET wal_level = minimal;
COMMIT;
CREATE INDEX ON t (n)"#;
    // It would wait for ever for any lock on the table.
    sql.batch_execute("BEGIN; LOCK t").await.unwrap();
    let next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())";
    let before = select(&sql, next_xid).await;
    let (report, passed) =
        doctor(&postgres, Some(&format!("\u{feff}{}", script.replace('\n', "\r\n")))).await;
    assert_eq!(select(&sql, next_xid).await, before, "it changes nothing");
    let lines = report.lines().filter_map(|line| line.strip_prefix("line ")?.split(':').next());
    assert_eq!(Vec::from_iter(lines).join(" "), "4 6 8 11 12 13 14 15 16 18", "{report}");
    assert_eq!(effects(&report)[..3], ["t: alter", "t: alter", "t: events"], "{report}");
    assert!(passed && report.contains("change nothing: lines 11, 12, 13, 14, 15, 16."), "{report}");

    for (script, words) in
        [("\nALTER TABEL t;", "at line 2"), ("SELECT 'a;\n", "unterminated"), ("\n", "is empty")]
    {
        let (report, passed) = doctor(&postgres, Some(script)).await;
        assert!(!passed && report.contains(words), "{report}");
    }
}
