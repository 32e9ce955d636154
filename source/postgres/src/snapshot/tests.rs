use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio_postgres::Client;

use super::*;
use crate::catalog::CatalogReader;
use crate::failover::identify;
use crate::scratch::ScratchPostgres;
use crate::wire::ConnectionConfig;

struct Fixture {
    source: PostgresSource,
    sql: Client,
    postgres: ScratchPostgres,
}

impl Fixture {
    async fn start() -> Self {
        // Only a session that asks for it waits for this standby.
        let settings = [("synchronous_standby_names", "absent"), ("synchronous_commit", "local")];
        let postgres = ScratchPostgres::start(&settings).await.unwrap();
        let sql = postgres.client().await.unwrap();
        let setup = "CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                     CREATE TABLE part PARTITION OF t DEFAULT;
                     CREATE PUBLICATION watchd FOR TABLE t, part;
                     SET lock_timeout = '60s'";
        sql.batch_execute(setup).await.unwrap();
        let source = PostgresSource {
            connection: ConnectionConfig::parse_with_env(&postgres.url(), |_| None).unwrap(),
            publication: "watchd".into(),
            slot: None,
            slot_tag: String::new(),
            take_over_slot: false,
            keys: Default::default(),
            fallback: Default::default(),
            row_bytes_max: 1 << 20,
            wal_budget_bytes: 0,
        };
        Self { source, sql, postgres }
    }

    /// A snapshot in which `t` has one row, and the table as it is known there.
    async fn snapshot(&self) -> (ExportedSnapshot, Arc<Fingerprint>) {
        let Self { source, sql, .. } = self;
        sql.batch_execute("DELETE FROM t; INSERT INTO t VALUES (1, 'a')").await.unwrap();
        let listing =
            CatalogReader::prepare(sql, source).await.unwrap().read(sql, None).await.unwrap();
        (self.open(drop).await, listing.tables[&t()].fingerprint.clone().unwrap())
    }

    async fn open(&self, waiting: impl Fn(String) + Sync) -> ExportedSnapshot {
        let source = &self.source;
        let mut replication = source.connection.replication().await.unwrap();
        let identity = identify(&mut replication, &source.publication).await.unwrap();
        ExportedSnapshot::open(source, &identity, waiting).await.unwrap()
    }

    /// A session with an open transaction that has written a row, and its pid.
    async fn writer(&self, id: i32) -> (Client, i32) {
        let writer = self.postgres.client().await.unwrap();
        writer.batch_execute("BEGIN").await.unwrap();
        let insert = "INSERT INTO t VALUES ($1) RETURNING pg_backend_pid()";
        let pid = writer.query_one(insert, &[&id]).await.unwrap().get(0);
        (writer, pid)
    }

    async fn until_a_session(&self, condition: &str) {
        let query = format!("SELECT FROM pg_stat_activity WHERE {condition}");
        let found = async {
            while self.sql.query(&query, &[]).await.unwrap().is_empty() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), found).await.expect(condition);
    }
}

fn t() -> TableName {
    TableName::new("public", "t")
}

async fn count(snapshot: &ExportedSnapshot, known: &Fingerprint) -> Result<usize, SourceError> {
    let mut copy = snapshot.start_copy(&t(), known, &[KeyRange::default()]).await?;
    let mut count = 0;
    while let Some(rows) = copy.next().await? {
        count += rows.frames().count();
    }
    Ok(count)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_emptied_or_altered_just_after_the_snapshot_is_not_copied() {
    let fixture = Fixture::start().await;
    for (statement, copied) in [
        ("DELETE FROM t", Some(1)),
        ("TRUNCATE t", None),
        ("TRUNCATE part", None),
        ("ALTER TABLE t ALTER v TYPE text USING upper(v)", None),
        ("ALTER TABLE t RENAME v TO w; ALTER TABLE t RENAME w TO v", None),
        ("CREATE TABLE more (LIKE t); ALTER TABLE t ATTACH PARTITION more FOR VALUES FROM (5) TO (6);
          ALTER PUBLICATION watchd ADD TABLE more", None),
        ("CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE t ADD m mood", None),
        ("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'", None),
    ] {
        let (snapshot, known) = fixture.snapshot().await;
        fixture.sql.batch_execute(statement).await.unwrap();
        let counted = count(&snapshot, &known).await.inspect_err(|error| {
            assert!(error.to_string().contains("changed while its snapshot"), "{error}")
        });
        assert_eq!(counted.ok(), copied, "{statement}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_locks_only_while_it_lasts_and_gives_way_to_ddl() {
    let fixture = Fixture::start().await;
    let (snapshot, known) = fixture.snapshot().await;
    assert_eq!(count(&snapshot, &known).await.unwrap(), 1);
    fixture.sql.batch_execute("BEGIN; LOCK t; DELETE FROM t; COMMIT").await.unwrap();
    assert_eq!(count(&snapshot, &known).await.unwrap(), 1, "the snapshot outlives the locks");

    fixture
        .sql
        .batch_execute(
            "INSERT INTO t SELECT id, repeat('x', 1000) FROM generate_series(1, 30000) id",
        )
        .await
        .unwrap();
    let snapshot = fixture.open(drop).await;
    let mut stalled = snapshot.start_copy(&t(), &known, &[KeyRange::default()]).await.unwrap();
    fixture.sql.batch_execute("DROP TABLE part").await.unwrap();
    let error = loop {
        match stalled.next().await {
            Ok(rows) => assert!(rows.is_some(), "it has gone on"),
            Err(error) => break error,
        }
    };
    assert!(error.to_string().contains("gave way to PostgreSQL pid"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn those_who_wait_for_one_writer_share_a_walsender_and_its_snapshot() {
    let fixture = Fixture::start().await;
    let (writer, pid) = fixture.writer(2).await;
    let waiting = tokio::sync::Semaphore::new(0);
    let open = async || {
        let is_new = AtomicBool::new(true);
        let notice = |why: String| {
            if why.contains(&format!("pid {pid} ")) && is_new.swap(false, Ordering::SeqCst) {
                waiting.add_permits(1);
            }
        };
        let source = &fixture.source;
        let mut replication = source.connection.replication().await.unwrap();
        let identity = identify(&mut replication, &source.publication).await.unwrap();
        drop(replication);
        ExportedSnapshot::open(source, &identity, notice).await.unwrap()
    };
    let release = async {
        drop(waiting.acquire_many(3).await);
        let senders = "SELECT FROM pg_stat_activity WHERE backend_type = 'walsender'";
        assert_eq!(fixture.sql.query(senders, &[]).await.unwrap().len(), 1);
        writer.batch_execute("COMMIT").await.unwrap();
    };
    let (first, second, third, ()) = tokio::join!(open(), open(), open(), release);
    assert_eq!([second.position(), third.position()], [first.position(); 2]);
    fixture.sql.batch_execute("DELETE FROM t").await.unwrap();
    assert!(
        fixture.open(drop).await.position() > first.position(),
        "an offer is from before the call"
    );
}

/// A commit that waits for a standby stands in for one that has yet to write the commit log.
#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_waits_for_the_commits_that_it_includes_and_for_no_other() {
    let fixture = Fixture::start().await;
    let (_, known) = fixture.snapshot().await;
    let waits = tokio::sync::Notify::new();
    let is_released = AtomicBool::new(false);
    let (first, first_pid) = fixture.writer(2).await;
    let open = async {
        let notice =
            |why: String| _ = why.contains("finish its commit").then(|| waits.notify_one());
        let snapshot = fixture.open(notice).await;
        assert!(is_released.load(Ordering::SeqCst), "it did not wait");
        snapshot
    };
    // A new slot waits for two generations of writers, and not for a third.
    let write = async {
        fixture.until_a_session(&format!("{first_pid} = ANY (pg_blocking_pids(pid))")).await;
        let (second, second_pid) = fixture.writer(3).await;
        first.batch_execute("COMMIT").await.unwrap();
        fixture.until_a_session(&format!("{second_pid} = ANY (pg_blocking_pids(pid))")).await;
        let (uncommitted, _) = fixture.writer(4).await;
        let (committing, pid) = fixture.writer(5).await;
        let release = async {
            fixture.until_a_session("wait_event = 'SyncRep'").await;
            second.batch_execute("COMMIT").await.unwrap();
            // A release that waits by itself does so before watchd can.
            let server_waits = format!("{pid} = ANY (pg_blocking_pids(pid))");
            tokio::select! {
                () = waits.notified() => {}
                () = fixture.until_a_session(&server_waits) => {}
            }
            is_released.store(true, Ordering::SeqCst);
            fixture.sql.execute("SELECT pg_cancel_backend($1)", &[&pid]).await.unwrap();
        };
        let commit = committing.batch_execute("SET LOCAL synchronous_commit = on; COMMIT");
        tokio::join!(commit, release).0.unwrap();
        uncommitted
    };
    let (snapshot, _uncommitted) = tokio::join!(open, write);
    assert_eq!(count(&snapshot, &known).await.unwrap(), 4);
}
