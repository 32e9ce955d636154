//! What concerns a whole server or publication, or needs sessions that overlap.

use std::fs::File;
use std::time::Duration;

use tokio_postgres::Client;
use watchd_jepsen::{DEADLINE, eventually};
use watchd_sdk::Signal;

use super::bench::{Bench, LISTED, Plan, run};
use super::case::{PLAIN, WRITE};
use super::partitions::{ATTACH, PARTITIONED};
use super::subject::Subject;
use super::values::TOASTED;
use crate::support::major;

const PUBLISH: &str = "ALTER PUBLICATION watchd ADD TABLE t";

async fn published(bench: &Bench, schema: &str, create: &str) -> Subject {
    Subject::create(bench, schema, &format!("{create}; {PUBLISH}")).await
}

async fn bench_with_t() -> (Bench, Subject) {
    let bench = Bench::start(&Plan::publishing(LISTED)).await;
    let subject = published(&bench, "s", PLAIN).await;
    (bench, subject)
}

async fn until_found(sql: &Client, query: &str) {
    let found = async || sql.query(query, &[]).await.unwrap().pop();
    eventually(query, found).await.unwrap();
}

async fn set(sql: &Client, setting: &str, value: &str) {
    run(sql, &format!("ALTER SYSTEM SET {setting} = '{value}'")).await;
    run(sql, "SELECT pg_reload_conf()").await;
    let is_set = format!("SELECT WHERE current_setting('{setting}') = '{value}'");
    until_found(sql, &is_set).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn transactions_that_overlap_each_other_or_a_seed() {
    let (bench, mut subject) = bench_with_t().await;
    let early = bench.session("s").await;
    run(&early, "BEGIN; INSERT INTO t VALUES (50, 'begun first')").await;
    subject.run("INSERT INTO t VALUES (51, 'committed first')").await;
    subject.assert_no_resync(&bench).await;
    run(&early, "UPDATE t SET v = 'last' WHERE id = 51; COMMIT").await;
    subject.assert_no_resync(&bench).await;

    // Each is open while its table is published, and commits once the seed waits for it.
    let seed_waits = "SELECT FROM pg_stat_activity
                 WHERE backend_type = 'walsender' AND wait_event = 'transactionid'";
    for (schema, open, then) in [
        ("inserted", "INSERT INTO t VALUES (50)", "INSERT INTO t VALUES (51)"),
        ("unchanged", WRITE, WRITE),
        ("truncated", WRITE, "COMMIT; TRUNCATE t; INSERT INTO t VALUES (1)"),
        ("rewritten", WRITE, "COMMIT; ALTER TABLE t ALTER v TYPE text USING upper(v)"),
    ] {
        let writer = bench.session(schema).await;
        let sql = bench.session(schema).await;
        run(&sql, &format!("CREATE SCHEMA {schema}; {TOASTED}")).await;
        run(&writer, &format!("BEGIN; {open}")).await;
        run(&sql, PUBLISH).await;
        until_found(&sql, seed_waits).await;
        run(&writer, &format!("{then}; COMMIT; {WRITE}")).await;
        let mut subject = Subject::new(sql, format!("{schema}.t"), "TABLE t ORDER BY 1");
        subject.assert_equal(&bench).await;
        subject.run(WRITE).await;
        subject.assert_no_resync(&bench).await;
    }
    until_found(&early, "SELECT FROM pg_replication_slots HAVING count(*) = 1").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_publication_that_is_narrowed_or_made_again() {
    let (mut bench, mut subject) = bench_with_t().await;
    subject.run("ALTER PUBLICATION watchd SET (publish = 'insert')").await;
    subject.run("DELETE FROM t WHERE id = 1").await;
    let told = subject.refusal(&bench).await;
    subject.run(told.split_once("Run: ").expect(&told).1).await;
    subject.assert_resync(&bench, "schema_changed").await;

    let drop = "DROP PUBLICATION watchd";
    let create = "CREATE PUBLICATION watchd FOR TABLE t";
    // Before version 18, the slot cannot be read past a write that had no publication.
    let unpublished_write = if major() < 18 { "slot_lost" } else { "schema_changed" };
    let narrowed = [
        "ALTER PUBLICATION watchd SET (publish = 'insert')",
        WRITE,
        "ALTER PUBLICATION watchd SET (publish = 'insert, update, delete, truncate')",
    ];
    for (steps, reason) in [
        (narrowed, "schema_changed"),
        ([drop, create, WRITE], "schema_changed"),
        ([drop, WRITE, create], unpublished_write),
    ] {
        for stopped in [false, true] {
            eprintln!("{steps:?}, stopped: {stopped}");
            if stopped {
                bench.stop().await;
            }
            for step in steps {
                subject.run(step).await;
            }
            bench.resume();
            // The catalog can show the change before the stream does.
            for mut reasons in subject.assert_equal(&bench).await {
                assert!(reasons.remove(reason), "{reasons:?}");
                assert!(reasons.iter().all(|other| other == "schema_changed"), "{reasons:?}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn generated_columns_follow_the_publication() {
    let bench = Bench::start(&Plan::publishing(LISTED)).await;
    let create = format!("{PLAIN}; ALTER TABLE t ADD g int GENERATED ALWAYS AS (length(v)) STORED");
    let sql = bench.session("public").await;
    run(&sql, &format!("{create}; {PUBLISH}")).await;
    let mut subject = Subject::new(sql, "t".into(), "SELECT id, v FROM t ORDER BY 1");
    subject.open(&bench).await;
    let options = [("stored", "*"), ("none", "id, v")];
    for (option, columns) in options.into_iter().filter(|_| major() >= 18) {
        subject
            .run(&format!("ALTER PUBLICATION watchd SET (publish_generated_columns = {option})"))
            .await;
        subject.query = format!("SELECT {columns} FROM t ORDER BY 1");
        subject.assert_resync(&bench, "schema_changed").await;
        subject.run(WRITE).await;
        subject.assert_no_resync(&bench).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_invalidated_slot_is_a_resync_that_says_so() {
    let (mut bench, mut subject) = bench_with_t().await;
    bench.stop().await;
    let sql = bench.session("s").await;
    set(&sql, "max_slot_wal_keep_size", "1MB").await;
    let invalidated = async || {
        run(&sql, &format!("{WRITE}; SELECT pg_switch_wal(); CHECKPOINT")).await;
        let lost = "SELECT FROM pg_replication_slots WHERE wal_status = 'lost'";
        sql.query_opt(lost, &[]).await.unwrap()
    };
    eventually("the slot is invalidated", invalidated).await.unwrap();
    set(&sql, "max_slot_wal_keep_size", "-1").await;
    bench.resume();
    subject.assert_resync(&bench, "slot_lost").await;

    // No sampled position is reached here, for many seconds.
    run(&sql, &format!("{WRITE}; SELECT pg_switch_wal()")).await;
    subject.assert_no_resync(&bench).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_is_waited_out_and_one_that_has_a_copy_of_the_slot_goes_on() {
    let (mut bench, mut subject) = bench_with_t().await;
    for promoted in [false, true] {
        subject.run(WRITE).await;
        let signal = bench.cluster.postgres.data_dir().join("standby.signal");
        bench.cluster.postgres.stop().await.unwrap();
        File::create(&signal).unwrap();
        bench.cluster.postgres.resume().await.unwrap();
        let noticed = async || {
            let status = bench.cluster.status().await.ok()?;
            status["source"]["problem"].as_str()?.contains("is a standby").then_some(())
        };
        eventually("status names the standby", noticed).await.unwrap();
        if promoted {
            run(&bench.session("s").await, "SELECT pg_promote()").await;
        } else {
            bench.cluster.postgres.stop().await.unwrap();
            std::fs::remove_file(signal).unwrap();
            bench.cluster.postgres.resume().await.unwrap();
        }
        subject.sql = bench.session("s").await;
        subject.run(WRITE).await;
        subject.assert_no_resync(&bench).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_database_at_the_same_url_is_a_resync_that_says_so() {
    let (mut bench, mut subject) = bench_with_t().await;
    bench.stop().await;
    let admin = bench.cluster.postgres.client().await.unwrap();
    run(
        &admin,
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = 'cases'",
    )
    .await;
    run(&admin, "CREATE DATABASE copy TEMPLATE cases").await;
    run(&admin, "DROP DATABASE cases").await;
    run(&admin, "ALTER DATABASE copy RENAME TO cases").await;
    subject.sql = bench.session("s").await;
    subject.run(WRITE).await;
    bench.resume();
    subject.assert_resync(&bench, "source_replaced").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ddl_that_is_in_the_wal_but_not_visible_holds_its_table() {
    /// Only a wrong answer could come in this time.
    const QUIET: Duration = Duration::from_millis(500);
    let bench = Bench::start(&Plan::publishing(LISTED)).await;
    let admin = bench.session("public").await;
    run(&admin, "ALTER ROLE postgres SET synchronous_commit = local").await;
    set(&admin, "synchronous_standby_names", "absent").await;
    let with_enum = format!(
        "CREATE TYPE mood AS ENUM ('sad'); {PLAIN}; ALTER TABLE t ADD m mood DEFAULT 'sad'"
    );

    let changes = [
        ("defaulted", PLAIN, "ALTER TABLE t ADD w int DEFAULT 1"),
        ("rewritten", PLAIN, "ALTER TABLE t ALTER v TYPE text USING upper(v)"),
        ("relabelled", &with_enum, "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"),
        ("attached", PARTITIONED, ATTACH),
        ("detached", PARTITIONED, "ALTER TABLE t DETACH PARTITION low"),
    ];
    // Version 14 is refused partitions that are published only through their root.
    let watchable = changes.into_iter().filter(|change| change.1 != PARTITIONED || major() >= 15);
    for (schema, create, ddl) in watchable {
        let mut subject = published(&bench, schema, create).await;
        let mut watch = bench.client.watch([format!("{schema}.t").as_str()]).unwrap();
        while !matches!(watch.next().await.unwrap(), Signal::Progress(_)) {}
        let writer = bench.session(schema).await;
        let observe = async {
            let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
            until_found(&admin, &format!("SELECT {waiting}")).await;
            bench.assert_bystander_flows().await;
            let barrier = bench.client.barrier().await.unwrap();
            while let Ok(signal) = tokio::time::timeout(QUIET, watch.next()).await {
                if let Signal::Progress(cursor) = signal.unwrap() {
                    assert!(cursor.version() < barrier, "{schema}: progress passed the DDL");
                }
            }
            // This ends the wait, and the commit stands.
            run(&admin, &format!("SELECT pg_cancel_backend(pid) {waiting}")).await;
        };
        let commit = format!("SET synchronous_commit = on; {ddl}");
        tokio::join!(run(&writer, &commit), observe);
        let resync = async { while !matches!(watch.next().await.unwrap(), Signal::Resync(..)) {} };
        tokio::time::timeout(DEADLINE, resync).await.expect(schema);
        subject.assert_resync(&bench, "schema_changed").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_watch_read_ahead_of_a_hold_is_not_sent_when_the_table_starts_over() {
    let (bench, subject) = bench_with_t().await;
    let mut watch = bench.client.watch(["s.t"]).unwrap();
    // Every range gets changes to read ahead, and keeps rows that only the rewrite has changed.
    let rewrite_and_write = "BEGIN; ALTER TABLE t ALTER v TYPE text USING v || '!'; COMMIT;
        BEGIN; UPDATE t SET v = v || '.' WHERE id % 2 = 0; COMMIT";
    for _ in 0..5 {
        while !matches!(watch.next().await.unwrap(), Signal::Progress(_)) {}
        subject.run(rewrite_and_write).await;
        loop {
            match tokio::time::timeout(DEADLINE, watch.next()).await.unwrap().unwrap() {
                Signal::Resync(..) => break,
                Signal::Progress(_) => {}
                _ => panic!("a change from after the rewrite came before its resync"),
            }
        }
    }
}
