use super::*;
use crate::source::scratch::ScratchPostgres;
use crate::source::wire::SourceConfig;

struct Bench {
    source: Source,
    sql: Client,
    _postgres: ScratchPostgres,
}

impl Bench {
    async fn start() -> Self {
        let postgres = ScratchPostgres::start(&[]).await.unwrap();
        let sql = postgres.client().await.unwrap();
        let setup = "CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                     CREATE TABLE part PARTITION OF t DEFAULT;
                     CREATE PUBLICATION watchd FOR TABLE t;
                     SET lock_timeout = '60s'";
        sql.batch_execute(setup).await.unwrap();
        let source = Source {
            connection: SourceConfig::parse_with_env(&postgres.url(), |_| None).unwrap(),
            publication: "watchd".into(),
            slot: None,
            slot_tag: String::new(),
            take_over_slot: false,
            keys: Default::default(),
            schema_check_interval: Duration::ZERO,
            wal_budget_bytes: 0,
            halt_on_history_loss: false,
        };
        Self { source, sql, _postgres: postgres }
    }

    /// A snapshot in which `t` has one row, and the table as it is known there.
    async fn freeze(&self) -> (Frozen, Arc<Fingerprint>) {
        let Self { source, sql, .. } = self;
        sql.batch_execute("DELETE FROM t; INSERT INTO t VALUES (1, 'a')").await.unwrap();
        let listing = Catalog::prepare(sql, source).await.unwrap().read(sql, None).await.unwrap();
        let database = source.examine(sql).await.unwrap().database_oid;
        let mut replication = source.connection.replication().await.unwrap();
        let identity = slot::identify(&mut replication, source, database).await.unwrap();
        let frozen = Frozen::open(source, &identity, drop).await.unwrap();
        (frozen, listing[&t()].fingerprint.clone().unwrap())
    }
}

fn t() -> TableName {
    TableName::new("public", "t")
}

async fn count(frozen: &Frozen, known: &Fingerprint) -> Result<usize, SourceError> {
    let (mut copy, mut count) = (frozen.copy(&t(), known, &[KeyRange::default()]).await?, 0);
    while let Some(rows) = copy.next().await? {
        count += rows.frames().count();
    }
    Ok(count)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_emptied_or_rewritten_just_after_the_snapshot_is_not_copied() {
    let bench = Bench::start().await;
    for (statement, copied) in [
        ("DELETE FROM t", Some(1)),
        ("TRUNCATE t", None),
        ("TRUNCATE part", None),
        ("ALTER TABLE t ALTER v TYPE text USING upper(v)", None),
    ] {
        let (frozen, known) = bench.freeze().await;
        bench.sql.batch_execute(statement).await.unwrap();
        let counted = count(&frozen, &known).await.inspect_err(|error| {
            assert!(error.to_string().contains("changed while its snapshot"), "{error}")
        });
        assert_eq!(counted.ok(), copied, "{statement}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_comparison_locks_only_while_it_reads_and_gives_way_to_ddl() {
    let bench = Bench::start().await;
    let (frozen, known) = bench.freeze().await;
    assert_eq!(frozen.giving_way(count(&frozen, &known)).await.unwrap(), 1);
    bench.sql.batch_execute("BEGIN; LOCK t NOWAIT; DELETE FROM t; COMMIT").await.unwrap();

    let locked = tokio::sync::Notify::new();
    let endless = async {
        assert_eq!(count(&frozen, &known).await?, 1, "the snapshot outlives the locks");
        locked.notify_one();
        std::future::pending::<Result<(), _>>().await
    };
    let ddl = async {
        locked.notified().await;
        bench.sql.batch_execute("DROP TABLE part").await.unwrap();
    };
    let (read, ()) = tokio::join!(frozen.giving_way(endless), ddl);
    assert!(read.unwrap_err().to_string().contains("gave way to PostgreSQL pid"));
}
