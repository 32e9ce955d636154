//! From naming a full table until its rows can be read.

use std::time::Instant;

use anyhow::ensure;
use tokio_postgres::Client;
use watchd_postgres::scratch::ScratchPostgres;

use super::figure::{Aim, Figure};
use super::items::{self, Tally};
use super::peers::subscription::Subscriber;
use super::rig::{self, Rig, seconds_until};
use super::usage::cpu_seconds;

const ROWS: u64 = 5_000_000;

pub struct Seeded {
    pub seconds: f64,
    pub cpu_seconds: f64,
}

/// With `t` not yet in watchd's publication.
pub async fn prepare(
    rows: u64,
    is_shuffled: bool,
) -> anyhow::Result<(ScratchPostgres, Client, Tally)> {
    let create = items::create("t");
    let fill = items::insert("t", format!("1, {rows}"));
    let fill = if is_shuffled { fill + " ORDER BY hashint8(id)" } else { fill };
    let other = items::create("other");
    let schema = format!("{create}; {fill}; {other}; CREATE PUBLICATION watchd FOR TABLE other");
    let (postgres, sql) = rig::postgres(&schema).await?;
    let tally = Tally::of(&sql, "t").await?;
    Ok((postgres, sql, tally))
}

pub async fn seed(
    rig: &Rig,
    (postgres, sql, expected): &(ScratchPostgres, Client, Tally),
) -> anyhow::Result<Seeded> {
    let cluster = rig.cluster(postgres, (1, 1)).await?;
    let client = cluster.client().await?;
    let began = Instant::now();
    let cpu_before = cpu_seconds(&cluster.nodes)?;
    sql.batch_execute("ALTER PUBLICATION watchd ADD TABLE t").await?;
    client.barrier().await?;
    // A client that waits asks less and less often, which would be timed too.
    let is_loaded = async || {
        let status = client.link().status().await?;
        let tables = status.topology.unwrap_or_default().tables;
        let is_ready = |id| status.reports.values().any(|report| report.ready.contains(id));
        Ok(tables.len() == 2 && tables.iter().flat_map(|it| &it.ranges).all(|it| is_ready(&it.id)))
    };
    seconds_until(is_loaded).await?;
    ensure!(client.get("t", expected.rows).await?.value.is_some(), "the last row is missing");
    let seeded = Seeded {
        seconds: began.elapsed().as_secs_f64(),
        cpu_seconds: cpu_seconds(&cluster.nodes)? - cpu_before,
    };

    let mut scan = client.scan("t").await?;
    let mut tally = Tally::default();
    while let Some(row) = scan.next().await? {
        tally.add(&row.decode()?);
    }
    tally.check(*expected, "the node")?;
    sql.batch_execute("ALTER PUBLICATION watchd DROP TABLE t").await?;
    Ok(seeded)
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let in_order = compare_on(rig, "Seeding, rows in key order", false).await?;
    Ok(vec![in_order, compare_on(rig, "Seeding, rows shuffled", true).await?])
}

async fn compare_on(rig: &Rig, work: &str, is_shuffled: bool) -> anyhow::Result<Figure> {
    let rows = rig.scaled(ROWS);
    let source @ (postgres, sql, expected) = &prepare(rows, is_shuffled).await?;
    sql.batch_execute("CREATE PUBLICATION peer FOR TABLE t").await?;
    let mut figure =
        Figure::new(work, "rows/s").against("subscription's copy", Aim::at_least(1.0).goal(2.0));
    for _ in 0..rig.rounds {
        let ours = seed(rig, source).await?.seconds;
        let subscriber = Subscriber::start().await?;
        subscriber.subscribe(postgres, "peer").await?;
        let theirs = subscriber.seconds_until_it_has(rows).await?;
        subscriber.check(*expected).await?;
        figure.add_pair(rows as f64 / ours, rows as f64 / theirs);
    }
    Ok(figure)
}
