//! From one PostgreSQL server to another, by a subscription and then by `watchd sync`.

use tokio_postgres::Client;
use watchd_postgres::scratch::ScratchPostgres;

use super::figure::{Aim, Figure};
use super::rig::{Rig, Watchd, seconds_until, transactions, write_backlog};

const ROWS: u64 = 200_000;
const TABLE: &str = "CREATE TABLE t (id bigint PRIMARY KEY, v bigint, name text, at timestamptz)";
const WORKLOADS: [&str; 3] =
    ["first copy", "inserts, 100 a transaction", "updates, 1 a transaction"];

/// Waits until the cluster grants ranges, which a new one does only after a lease.
pub async fn await_grants(cluster: &Watchd<'_>, table: &str) -> anyhow::Result<()> {
    let group = cluster.client().await?.group("warm").table::<serde::de::IgnoredAny>(table);
    let group = group.look_aside(|_| ()).advertise("bench").join().await?;
    group.ready().await?;
    Ok(group.leave().await?)
}

async fn prepare(source: &Client, target: &Client, rows: u64) -> anyhow::Result<()> {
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
async fn measure(
    source: &Client,
    target: &Client,
    slot: &str,
    rows: u64,
) -> anyhow::Result<[f64; 3]> {
    let has = async |id: u64, v: u64| {
        Ok(!target
            .query(&format!("SELECT FROM t WHERE id = {id} AND v = {v}"), &[])
            .await?
            .is_empty())
    };
    let copy = rows as f64 / seconds_until(async || has(rows, 0).await).await?;
    // A subscription streams only once it has caught up after its copy.
    source.batch_execute("INSERT INTO t VALUES (0, 0)").await?;
    seconds_until(async || has(0, 0).await).await?;

    let insert = format!(
        "INSERT INTO t SELECT id, 0, md5(id::text), now() FROM generate_series({rows} + i * 100 + 1, {rows} + i * 100 + 100) id"
    );
    write_backlog(source, slot, &transactions(rows / 100, &insert)).await?;
    let inserts =
        rows as f64 / seconds_until(async || has(rows + rows / 100 * 100, 0).await).await?;

    let count = rows / 4;
    write_backlog(source, slot, &transactions(count, "UPDATE t SET v = 1 WHERE id = i + 1"))
        .await?;
    let updates = count as f64 / seconds_until(async || has(count, 1).await).await?;

    let sum = "SELECT count(*)::text || ' ' || sum(hashtext(t::text)) FROM t";
    let [ours, theirs]: [String; 2] =
        [target.query_one(sum, &[]).await?.get(0), source.query_one(sum, &[]).await?.get(0)];
    anyhow::ensure!(ours == theirs, "the target differs from the source");
    Ok([copy, inserts, updates])
}

async fn round(rig: &Rig, rows: u64) -> anyhow::Result<[[f64; 3]; 2]> {
    let from = ScratchPostgres::start(&[]).await?;
    let to = ScratchPostgres::start(&[]).await?;
    let source = from.client().await?;
    let target = to.client().await?;
    source.batch_execute("CREATE PUBLICATION watchd").await?;

    prepare(&source, &target, rows).await?;
    let subscribe =
        format!("CREATE SUBSCRIPTION peer CONNECTION '{}' PUBLICATION watchd", from.url());
    target.batch_execute(&subscribe).await?;
    let theirs = measure(&source, &target, "peer", rows).await?;
    target.batch_execute("DROP SUBSCRIPTION peer").await?;

    prepare(&source, &target, rows).await?;
    let cluster = rig.cluster(&from, (1, 1)).await?;
    await_grants(&cluster, "t").await?;
    let _sink = rig.command(&cluster, &["sync", "t", "--into", &to.url()])?;
    Ok([measure(&source, &target, &cluster.slot, rows).await?, theirs])
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let mut figures = WORKLOADS.map(|work| {
        Figure::new(format!("`sync`: {work}"), "rows/s")
            .against("subscription", Aim::at_least(1.0).goal(1.5))
    });
    for _ in 0..rig.rounds {
        let [ours, theirs] = round(rig, rig.scaled(ROWS)).await?;
        for (index, figure) in figures.iter_mut().enumerate() {
            figure.add_pair(ours[index], theirs[index]);
        }
    }
    Ok(figures.into())
}
