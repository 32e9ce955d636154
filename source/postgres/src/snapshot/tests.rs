use super::*;
use crate::scratch::ScratchPostgres;
use crate::wire::ConnectionConfig;

struct Fixture {
    source: PostgresSource,
    sql: Client,
    _postgres: ScratchPostgres,
}

impl Fixture {
    async fn start() -> Self {
        let postgres = ScratchPostgres::start(&[]).await.unwrap();
        let sql = postgres.client().await.unwrap();
        let setup = "CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                     CREATE TABLE part PARTITION OF t DEFAULT;
                     CREATE PUBLICATION watchd FOR TABLE t;
                     SET lock_timeout = '60s'";
        sql.batch_execute(setup).await.unwrap();
        let source = PostgresSource {
            connection: ConnectionConfig::parse_with_env(&postgres.url(), |_| None).unwrap(),
            publication: "watchd".into(),
            slot: None,
            slot_tag: String::new(),
            take_over_slot: false,
            keys: Default::default(),
            wal_budget_bytes: 0,
        };
        Self { source, sql, _postgres: postgres }
    }

    /// A snapshot in which `t` has one row, and the table as it is known there.
    async fn snapshot(&self) -> (ExportedSnapshot, Arc<Fingerprint>) {
        let Self { source, sql, .. } = self;
        sql.batch_execute("DELETE FROM t; INSERT INTO t VALUES (1, 'a')").await.unwrap();
        let listing =
            CatalogReader::prepare(sql, source).await.unwrap().read(sql, None).await.unwrap();
        let database = source.examine(sql).await.unwrap().database_oid;
        let mut replication = source.connection.replication().await.unwrap();
        let identity = slot::identify(&mut replication, source, database).await.unwrap();
        let snapshot = ExportedSnapshot::open(source, &identity, drop).await.unwrap();
        (snapshot, listing.tables[&t()].fingerprint.clone().unwrap())
    }
}

fn t() -> TableName {
    TableName::new("public", "t")
}

async fn count(snapshot: &ExportedSnapshot, known: &Fingerprint) -> Result<usize, PostgresError> {
    let mut copy = snapshot.start_copy(&t(), known, &[KeyRange::default()]).await?;
    let mut count = 0;
    while let Some(rows) = copy.read().await? {
        count += rows.frames().count();
    }
    Ok(count)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_emptied_or_rewritten_just_after_the_snapshot_is_not_copied() {
    let fixture = Fixture::start().await;
    for (statement, copied) in [
        ("DELETE FROM t", Some(1)),
        ("TRUNCATE t", None),
        ("TRUNCATE part", None),
        ("ALTER TABLE t ALTER v TYPE text USING upper(v)", None),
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
async fn a_comparison_locks_only_while_it_reads_and_gives_way_to_ddl() {
    let fixture = Fixture::start().await;
    let (snapshot, known) = fixture.snapshot().await;
    assert_eq!(snapshot.giving_way(count(&snapshot, &known)).await.unwrap(), 1);
    fixture.sql.batch_execute("BEGIN; LOCK t NOWAIT; DELETE FROM t; COMMIT").await.unwrap();

    let locked = tokio::sync::Notify::new();
    let endless = async {
        assert_eq!(count(&snapshot, &known).await?, 1, "the snapshot outlives the locks");
        locked.notify_one();
        std::future::pending::<Result<(), _>>().await
    };
    let ddl = async {
        locked.notified().await;
        fixture.sql.batch_execute("DROP TABLE part").await.unwrap();
    };
    let (read, ()) = tokio::join!(snapshot.giving_way(endless), ddl);
    assert!(read.unwrap_err().to_string().contains("gave way to PostgreSQL pid"));
}
