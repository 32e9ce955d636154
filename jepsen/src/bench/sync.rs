//! From one PostgreSQL server to another, by a subscription and then by `watchd sync`.

use tokio_postgres::Client;
use watchd_node::source::scratch::ScratchPostgres;

use super::{Comparison, Watchd, rate, transactions, write_backlog};

const TABLE: &str = "CREATE TABLE t (id bigint PRIMARY KEY, v bigint, name text, at timestamptz)";
const WORKLOADS: [&str; 3] =
    ["first copy", "inserts, 100 a transaction", "updates, 1 a transaction"];

async fn prepare(source: &Client, target: &Client, rows: u32) -> anyhow::Result<()> {
    let fill = format!(
        "INSERT INTO t SELECT id, 0, md5(id::text), now() FROM generate_series(1, {rows}) id"
    );
    source
        .batch_execute(&format!(
            "DROP TABLE IF EXISTS t; {TABLE}; {fill}; ALTER PUBLICATION watchd ADD TABLE t"
        ))
        .await?;
    target.batch_execute(&format!("DROP TABLE IF EXISTS t; {TABLE}")).await?;
    source.batch_execute("CHECKPOINT").await?;
    Ok(target.batch_execute("CHECKPOINT").await?)
}

/// To be called as the consumer starts. Both apply in commit order, so the last row stands for all.
async fn measure(source: &Client, target: &Client, rows: u32) -> anyhow::Result<[f64; 3]> {
    let has = async |id: u32, v: u32| {
        Ok(!target
            .query(&format!("SELECT FROM t WHERE id = {id} AND v = {v}"), &[])
            .await?
            .is_empty())
    };
    let copy = rate(rows, async || has(rows, 0).await).await?;
    // A subscription streams only once it has caught up after its copy.
    source.batch_execute("INSERT INTO t VALUES (0, 0)").await?;
    rate(1, async || has(0, 0).await).await?;

    let insert = format!(
        "INSERT INTO t SELECT id, 0, md5(id::text), now() FROM generate_series({rows} + n * 100 + 1, {rows} + n * 100 + 100) id"
    );
    write_backlog(source, &transactions(rows / 100, &insert)).await?;
    let inserts = rate(rows, async || has(rows + rows / 100 * 100, 0).await).await?;

    let count = rows / 4;
    write_backlog(source, &transactions(count, "UPDATE t SET v = 1 WHERE id = n + 1")).await?;
    let updates = rate(count, async || has(count, 1).await).await?;

    let sum = "SELECT count(*)::text || ' ' || sum(hashtext(t::text)) FROM t";
    let [ours, theirs]: [String; 2] =
        [target.query_one(sum, &[]).await?.get(0), source.query_one(sum, &[]).await?.get(0)];
    anyhow::ensure!(ours == theirs, "the target differs from the source");
    Ok([copy, inserts, updates])
}

pub async fn compare(rows: u32) -> anyhow::Result<Vec<Comparison>> {
    let (from, to) = (ScratchPostgres::start(&[]).await?, ScratchPostgres::start(&[]).await?);
    let (source, target) = (from.client().await?, to.client().await?);
    source.batch_execute("CREATE PUBLICATION watchd").await?;

    prepare(&source, &target, rows).await?;
    target
        .batch_execute(&format!(
            "CREATE SUBSCRIPTION peer CONNECTION '{}' PUBLICATION watchd",
            from.url()
        ))
        .await?;
    let peer = measure(&source, &target, rows).await?;
    target.batch_execute("DROP SUBSCRIPTION peer").await?;

    prepare(&source, &target, rows).await?;
    let cluster = Watchd::start(&from, "t").await?;
    let _sink = cluster.sink(&["sync", "t", "--into", &to.url()])?;
    let watchd = measure(&source, &target, rows).await?;
    let compare = |at: usize| Comparison {
        workload: WORKLOADS[at],
        watchd: watchd[at],
        peer: peer[at],
        ratio_min: 0.5,
    };
    Ok((0..WORKLOADS.len()).map(compare).collect())
}
