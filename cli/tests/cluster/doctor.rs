//! `watchd doctor`: each finding goes when the SQL that it prints is run.

use std::path::{Path, PathBuf};

use serde_json::json;
use tokio::process::Command;
use watchd_jepsen::{Cluster, DEADLINE, Layout, Process, eventually, free_address};
use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::ConnectionConfig;

use crate::support::*;

const WAL_LIMIT: (&str, &str) = ("max_slot_wal_keep_size", "8GB");

struct Report {
    text: String,
    passed: bool,
}

impl Report {
    async fn of(url: &str, flags: &[&str]) -> Self {
        let mut command = Command::new(WATCHD);
        command.args(["doctor", "--postgres", url]).args(flags).kill_on_drop(true);
        let output = tokio::time::timeout(DEADLINE, command.output()).await.unwrap().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        println!("{text}");
        Self { text, passed: output.status.success() }
    }

    /// Each finding is expected as its label and some of its words, with no other finding beside them.
    #[track_caller]
    fn expect(self, expected: &[(&str, &str)]) -> Self {
        let lines = self.text.lines().filter_map(|line| line.split_once(": "));
        let found: Vec<_> =
            lines.filter(|(label, _)| ["error", "warning", "hint"].contains(label)).collect();
        for (label, words) in expected {
            assert!(
                found.iter().any(|line| line.0 == *label && line.1.contains(words)),
                "no {label}: {words}"
            );
        }
        assert_eq!(found.len(), expected.len());
        assert_eq!(self.passed, expected.iter().all(|(label, _)| *label != "error"));
        self
    }

    async fn obey(&self, postgres: &mut ScratchPostgres) {
        let sql = postgres.client().await.unwrap();
        for statement in self.text.lines().filter_map(|line| line.strip_prefix("    ")) {
            let statement = statement
                .replace("your_table (columns_to_serve) WHERE (rows_to_serve)", "t")
                .replace("its_key_columns", "id");
            sql.batch_execute(&statement).await.expect(&statement);
        }
        // Unlike a reload, a restart can be waited for.
        if self.text.contains("ALTER SYSTEM") {
            postgres.stop().await.unwrap();
            postgres.resume().await.unwrap();
        }
    }
}

fn as_app(postgres: &ScratchPostgres) -> String {
    postgres.url().replace("postgres@", "app@")
}

#[tokio::test]
async fn one_run_finds_all_that_is_wrong_with_a_server() {
    let settings = [
        ("wal_level", "minimal"),
        ("track_counts", "off"),
        ("max_wal_senders", "0"),
        ("max_replication_slots", "0"),
        ("synchronous_standby_names", "*"),
        ("synchronous_commit", "local"),
    ];
    let setup =
        "CREATE ROLE app LOGIN; CREATE TABLE t (id int PRIMARY KEY); GRANT SELECT ON t TO app;
                 DO $$ DECLARE f regprocedure; BEGIN
                   FOR f IN SELECT oid FROM pg_proc WHERE proname = 'pg_logical_emit_message' LOOP
                     EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', f);
                   END LOOP;
                 END $$";
    let mut postgres = postgres_with(&settings, setup).await;
    let report = Report::of(&as_app(&postgres), &[]).await.expect(&[
        ("error", "wal_level = minimal"),
        ("error", "track_counts = off"),
        ("error", "no publication"),
        ("error", "max_replication_slots = 0"),
        ("error", "max_wal_senders = 0"),
        ("error", "may not use replication"),
        ("error", "barriers"),
        ("warning", "max_slot_wal_keep_size = -1"),
        ("warning", "synchronous standby"),
    ]);
    report.obey(&mut postgres).await;

    let sql = postgres.client().await.unwrap();
    let state = "SELECT pg_snapshot_xmax(pg_current_snapshot()), (SELECT count(*) FROM pg_replication_slots)";
    let before = select(&sql, state).await;
    let report = Report::of(&as_app(&postgres), &[]).await.expect(&[]);
    assert!(
        report.text.contains("is PostgreSQL 1") && report.text.contains("1 table can be watched")
    );
    assert_eq!(select(&sql, state).await, before, "it changes nothing");

    postgres.stop().await.unwrap();
    Report::of(&as_app(&postgres), &[]).await.expect(&[("error", "cannot reach")]);
    std::fs::write(postgres.data_dir().join("standby.signal"), "").unwrap();
    postgres.resume().await.unwrap();
    Report::of(&as_app(&postgres), &[]).await.expect(&[("error", "is a standby")]);
}

#[tokio::test]
async fn a_wildcard_standby_is_replaced_by_the_real_ones() {
    let names = ("synchronous_standby_names", "ANY 1 (east, WatchD, *)");
    let setup = format!("{TABLE_T}; CREATE ROLE app LOGIN REPLICATION; GRANT SELECT ON t TO app");
    let mut postgres =
        postgres_with(&[WAL_LIMIT, names, ("synchronous_commit", "local")], &setup).await;
    let mut standby = Command::from(postgres.command("psql"));
    standby.arg("replication=true application_name=west").stdin(std::process::Stdio::piped());
    let _standby = standby.kill_on_drop(true).spawn().unwrap();
    let sql = postgres.client().await.unwrap();
    let connected = async || select(&sql, "SELECT pid FROM pg_stat_replication").await.pop();
    eventually("the standby connects", connected).await.unwrap();

    // The standby is not in the URL, and sends no feedback.
    let failover = (if major() >= 16 { "warning" } else { "hint" }, "List every standby's host");
    let report =
        Report::of(&as_app(&postgres), &[]).await.expect(&[("warning", "synchronous"), failover]);
    assert!(report.text.contains(r#"'ANY 1 ("east", "west")'"#));
    report.obey(&mut postgres).await;
    Report::of(&as_app(&postgres), &[]).await.expect(&[]);
}

#[tokio::test]
async fn slots_that_are_idle_lost_or_foreign_are_found() {
    let settings = [("max_slot_wal_keep_size", "1MB"), ("max_replication_slots", "4")];
    let mut postgres = postgres_with(&settings, TABLE_T).await;
    let sql = postgres.client().await.unwrap();
    let url = postgres.url();
    let create = |name| format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')");
    sql.batch_execute(&create("watchd_postgres")).await.unwrap();
    sql.batch_execute(&create("lost")).await.unwrap();
    for _ in 0..3 {
        sql.batch_execute("UPDATE t SET v = v; SELECT pg_switch_wal(); CHECKPOINT").await.unwrap();
    }
    sql.batch_execute("SELECT pg_create_physical_replication_slot('idle', true)").await.unwrap();
    let report = Report::of(&url, &[]).await.expect(&[
        ("warning", "watchd_postgres was invalidated"),
        ("warning", "lost was invalidated"),
        ("warning", "idle is inactive"),
        ("warning", "--wal-budget"),
    ]);
    assert!(
        Report::of(&url, &["--slot", "idle"])
            .await
            .text
            .contains("error: replication slot idle belongs")
    );
    report.obey(&mut postgres).await;
    Report::of(&url, &[]).await.expect(&[]);
    Report::of(&url, &["--slot", "No"]).await.expect(&[("error", "lower-case")]);

    let other = ConnectionConfig::parse(&format!("{url}?application_name=other")).unwrap();
    let mut other = other.replication().await.unwrap();
    other.query("CREATE_REPLICATION_SLOT held TEMPORARY LOGICAL pgoutput").await.unwrap();
    Report::of(&url, &["--slot", "held"]).await.expect(&[("error", "in use by")]);
}

#[tokio::test]
async fn one_run_finds_all_that_is_wrong_with_the_tables() {
    let setup = "
        CREATE ROLE app LOGIN REPLICATION; CREATE SCHEMA \"Shut\";
        CREATE TABLE \"Shut\".all_wrong (id int); ALTER TABLE \"Shut\".all_wrong ENABLE ROW LEVEL SECURITY;
        CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE one PARTITION OF parts FOR VALUES IN (1); ALTER TABLE one REPLICA IDENTITY NOTHING;
        CREATE UNLOGGED TABLE two PARTITION OF parts FOR VALUES IN (2);
        GRANT SELECT ON parts TO app;
        CREATE PUBLICATION watchd FOR TABLE \"Shut\".all_wrong, parts WITH (publish = 'insert, update')";
    let mut postgres = postgres_with(&[WAL_LIMIT], setup).await;
    let sql = postgres.client().await.unwrap();
    const WRITE: &str = "UPDATE \"Shut\".all_wrong SET id = id; UPDATE parts SET id = id";
    assert!(sql.batch_execute(WRITE).await.is_err());
    let mut expected = vec![
        ("error", "leaves out some kinds of change"),
        ("error", "may not use its schema"),
        ("error", "may not read it"),
        ("error", "row-level security"),
        ("error", "no primary key"),
        ("error", "does not log the key"),
        ("error", "is unlogged"),
        ("warning", "all_wrong is published and has no replica identity"),
        ("warning", "one is published and has no replica identity"),
    ];
    expected.extend((major() == 14).then_some(("error", "only through its root")));
    let report = Report::of(&as_app(&postgres), &[]).await.expect(&expected);
    report.obey(&mut postgres).await;
    Report::of(&as_app(&postgres), &[]).await.expect(&[("error", "row-level security")]);
    sql.batch_execute("ALTER ROLE app BYPASSRLS").await.unwrap();
    Report::of(&as_app(&postgres), &[]).await.expect(&[]);
    Report::of(&as_app(&postgres), &["--key-index", "typo=i"])
        .await
        .expect(&[("warning", "public.typo")]);
    sql.batch_execute(WRITE).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn its_sql_lets_updates_pass_a_filter_or_a_list_and_its_indexes_can_be_added() {
    let setup = "
        CREATE TABLE plain (id int PRIMARY KEY, tenant_id int);
        CREATE TABLE users (id int PRIMARY KEY, tenant_id int, \"E mail\" text, UNIQUE (tenant_id, \"E mail\"), UNIQUE (id, tenant_id));
        CREATE PUBLICATION watchd FOR TABLE plain, users";
    let mut postgres = postgres_with(&[WAL_LIMIT], setup).await;
    let sql = postgres.client().await.unwrap();
    let url = postgres.url();
    let mut tables = vec!["plain", "users"];
    let mut expected = Vec::new();
    // Column lists and row filters came with version 15.
    if major() >= 15 {
        let narrowed = "
            CREATE TABLE listed (LIKE plain INCLUDING ALL); CREATE TABLE filtered (LIKE plain INCLUDING ALL);
            CREATE TABLE listed_watchd_key (); ALTER TABLE listed ADD hash text UNIQUE;
            CREATE TABLE full_list (LIKE plain INCLUDING ALL); ALTER TABLE full_list REPLICA IDENTITY FULL;
            ALTER PUBLICATION watchd ADD TABLE listed (id, tenant_id) WHERE (tenant_id = 7),
              filtered WHERE (tenant_id = 7), full_list (id, tenant_id)";
        sql.batch_execute(narrowed).await.unwrap();
        tables.extend(["listed", "filtered", "full_list"]);
        expected.extend([
            ("warning", "listed has a row filter"),
            ("warning", "filtered has a row filter"),
            ("warning", "full_list has a column list"),
        ]);
    }
    for table in &tables {
        sql.batch_execute(&format!("INSERT INTO {table} VALUES (1, 7), (2, 8)")).await.unwrap();
    }
    Report::of(&url, &[]).await.expect(&expected).obey(&mut postgres).await;
    let report = Report::of(&url, &[]).await.expect(&[]);

    let cluster = settled(postgres, Layout { nodes: 1, ..Layout::default() }).await;
    for command in report.text.lines().filter_map(|line| line.strip_prefix("  watchd ")) {
        let words = shlex::split(command).unwrap();
        cluster.succeed(&Vec::from_iter(words.iter().map(String::as_str))).await.unwrap();
    }
    assert_eq!(cluster.succeed(&["index", "list"]).await.unwrap(), b"public.users E mail\n");
    for table in tables {
        cluster.sql(&format!("UPDATE {table} SET id = 3 WHERE id = 1")).await.unwrap();
        let rows = cluster.lines(&["scan", table, "--where", "tenant_id=7"]).await.unwrap();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["id"])), [&json!(3)], "{table}");
    }
}

#[tokio::test]
async fn following_the_advice_exposes_nothing_that_was_hidden() {
    let setup = "
        CREATE ROLE app LOGIN REPLICATION; CREATE SCHEMA shut;
        CREATE TABLE ungranted (id int PRIMARY KEY); CREATE TABLE shut.t (id int PRIMARY KEY);
        GRANT SELECT ON shut.t TO PUBLIC;
        CREATE TABLE policed (id int PRIMARY KEY); ALTER TABLE policed ENABLE ROW LEVEL SECURITY;
        CREATE TABLE users (id int PRIMARY KEY, name text, hash text);
        GRANT SELECT ON policed TO app; GRANT SELECT (id, name) ON users TO app;
        CREATE PUBLICATION everything FOR ALL TABLES; CREATE PUBLICATION watchd FOR TABLE users";
    let mut postgres = postgres_with(&[WAL_LIMIT], setup).await;
    let url = as_app(&postgres);
    let report = Report::of(&url, &["--publication", "everything"]).await.expect(&[
        ("error", "may not read it"),
        ("error", "may not use its schema"),
        ("error", "row-level security"),
        ("error", "only some of its columns, and not \"hash\""),
    ]);
    assert!(!report.text.contains("\n    "), "every mend would expose something");
    // Column lists and row filters came with version 15.
    if major() < 15 {
        let report = Report::of(&url, &[]).await.expect(&[("error", "only some of its columns")]);
        return assert!(!report.text.contains("\n    "));
    }

    let sql = postgres.client().await.unwrap();
    let narrowed = "
        DROP PUBLICATION everything;
        CREATE TABLE listed (id int PRIMARY KEY, hash text, tenant_id int NOT NULL);
        CREATE TABLE by_hidden (id int PRIMARY KEY, hash text NOT NULL);
        CREATE TABLE shared (id int PRIMARY KEY, tenant_id int NOT NULL);
        CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF parts DEFAULT;
        GRANT SELECT ON by_hidden, shared, parts TO app;
        CREATE TABLE people (id int PRIMARY KEY, tenant_id int NOT NULL, hash text);
        CREATE TABLE staff (PRIMARY KEY (id)) INHERITS (people); GRANT SELECT (id) ON people TO app;
        ALTER PUBLICATION watchd ADD TABLE people, listed (id), by_hidden (id) WHERE (hash = ''), shared,
          parts, part WHERE (id > 5);
        CREATE PUBLICATION other FOR TABLE shared (id)";
    sql.batch_execute(narrowed).await.unwrap();
    let published = "SELECT pubname, tablename, attnames, rowfilter FROM pg_publication_tables
                     WHERE tablename NOT IN ('users', 'people') ORDER BY 1, 2";
    let before = select(&sql, published).await;
    let lasting = [
        ("error", "of its own"),
        ("warning", "which a column list hides"),
        ("error", "its parent's grants"),
    ];
    let mendable = [
        ("error", "and not \"hash\""),
        ("error", "and not \"tenant_id\""),
        ("error", "may not read it. Run"),
    ];
    Report::of(&url, &[]).await.expect(&[lasting, mendable].concat()).obey(&mut postgres).await;
    Report::of(&url, &[]).await.expect(&lasting);
    assert_eq!(select(&sql, published).await, before);
    let readable = "SELECT FROM unnest('{users, listed, staff}'::text[]) t
                    WHERE has_column_privilege('app', t, 'hash', 'SELECT')";
    assert!(sql.query(readable, &[]).await.unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn dev_and_nodes_give_the_advice_and_run_on() {
    let setup = format!(
        "{TABLE_T}; CREATE TABLE keyless (n int); ALTER PUBLICATION watchd ADD TABLE keyless"
    );
    let cluster = cluster_with(&setup).await;
    let root = tempfile::tempdir().unwrap();
    let arguments =
        ["dev", "--slot", "dev", "--postgres", &cluster.postgres.url()].map(str::to_owned);
    let mut dev =
        Process::new(Path::new(WATCHD), root.path(), "dev", free_address(), arguments.into());
    dev.start().unwrap();
    for (process, last) in [(&dev, "Ctrl-C"), (&cluster.nodes[0], "own updates")] {
        let log = eventually(last, async || Some(process.log()).filter(|log| log.contains(last)))
            .await
            .unwrap();
        for words in ["ADD PRIMARY KEY", "max_slot_wal_keep_size", "own updates"] {
            assert!(log.contains(words), "{words}: {log}");
        }
    }
    assert_eq!(cluster.lines(&["scan", "t", "--endpoint", &dev.address]).await.unwrap().len(), 40);
}

/// After its server has come back with an obstacle: no change is read, no new node or `watchd dev`
/// starts, and the slot can still be dropped.
async fn assert_blocked(cluster: &Cluster, words: &str) {
    cluster.sql("INSERT INTO t VALUES (100, 'unread')").await.unwrap();
    let named = async || {
        let status = cluster.status().await.ok()?;
        status["source"]["problem"].as_str()?.contains(words).then_some(())
    };
    eventually("the status names the obstacle", named).await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let slots = "SELECT active FROM pg_replication_slots";
    assert!(!sql.query_one(slots, &[]).await.unwrap().get::<_, bool>(0));

    let root = tempfile::tempdir().unwrap();
    let node = ["node", "--coordinators", &cluster.coordinators[0].address];
    for arguments in [&["dev"][..], &node] {
        let mut command = Command::new(WATCHD);
        command.args(arguments).args(["--postgres", &cluster.postgres.url()]);
        command.args(["--listen", "127.0.0.1:0", "--data-dir"]).arg(root.path().join(arguments[0]));
        let output = tokio::time::timeout(DEADLINE, command.kill_on_drop(true).output()).await;
        assert_refused(output.unwrap().unwrap(), &[words]);
    }
    cluster.lines(&["source", "detach"]).await.unwrap();
    assert!(sql.query(slots, &[]).await.unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_obstacle_that_appears_later_stops_the_reader_but_not_a_detach() {
    let mut cluster = settled(postgres_with(&[WAL_LIMIT], TABLE_T).await, Layout::default()).await;
    cluster.sql("ALTER DATABASE postgres SET track_counts = off").await.unwrap();
    cluster.postgres.stop().await.unwrap();
    cluster.postgres.resume().await.unwrap();
    assert_blocked(&cluster, "track_counts = off").await;

    let url = cluster.postgres.url();
    let report = Report::of(&url, &[]).await.expect(&[("error", "track_counts = off")]);
    report.obey(&mut cluster.postgres).await;
    Report::of(&url, &[]).await.expect(&[]);
}

/// `WATCHD_PG_REFUSED_BIN` is PostgreSQL 17.4, and `WATCHD_PG_BIN` a later 17.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs two releases of PostgreSQL: make test-postgres runs it"]
async fn a_release_that_loses_changes_is_refused() {
    let refused = std::env::var_os("WATCHD_PG_REFUSED_BIN").expect("WATCHD_PG_REFUSED_BIN");
    let mut cluster = settled(postgres_with(&[WAL_LIMIT], TABLE_T).await, Layout::default()).await;
    cluster.postgres.stop().await.unwrap();
    cluster.postgres.use_programs_in(PathBuf::from(refused));
    cluster.postgres.resume().await.unwrap();
    let advice = "Update it to 17.7";
    assert_blocked(&cluster, advice).await;
    Report::of(&cluster.postgres.url(), &[]).await.expect(&[("error", advice)]);
}
