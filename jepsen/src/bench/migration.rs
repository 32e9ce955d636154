//! What two migrations of a large table cost: a column with a default, and a rewrite of a few rows.

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use tokio::time::timeout;
use tokio_postgres::Client;
use watchd_sdk::{Fresh, Options, Selection, Signal, Watch};

use super::figure::{Aim, Figure, millis, quantile};
use super::footprint::MEMORY_MIB_MAX;
use super::items::{self, Item, Tally};
use super::rig::{self, Rig, TIME_MAX, Watchd, caught_up};
use super::seed;
use super::usage::peak_mib;

const ROWS: u64 = 1_000_000;
/// Each round takes the median of this many, since one read is noisy.
const ADDED_COLUMNS: usize = 5;
const CALM_READS: usize = 50;
const CALM_WRITE: &str = "UPDATE t SET n = n + 1 WHERE id = 1";
const IS_CHANGED: &str = "id % 100 = 0";

/// The rows that a patched watch is sent outside of events, until a progress at or above a barrier.
async fn rows_sent(client: &watchd_sdk::Client, watch: &mut Watch) -> anyhow::Result<Tally> {
    let barrier = client.barrier().await?;
    let mut sent = Tally::default();
    loop {
        match timeout(TIME_MAX, watch.next()).await.context("the watch is silent")?? {
            Signal::Resync(_, cause) => bail!("a patched watch got a resync: {}", cause.detail),
            Signal::Remove(record) => bail!("a patched watch lost {:?}", record.row.key()),
            Signal::Row(record) => sent.add(&record.row.decode()?),
            Signal::Progress(cursor) if cursor.version() >= barrier => return Ok(sent),
            _ => {}
        }
    }
}

async fn patched_watch(cluster: &Watchd<'_>) -> anyhow::Result<(watchd_sdk::Client, Watch)> {
    let client = Options::default().timeout(TIME_MAX).connect(&cluster.endpoints()).await?;
    let watch = caught_up(client.watch([Selection::table("t").patch()])?).await?;
    Ok((client, watch))
}

/// The median milliseconds that `read` takes right after a new column, and right after an update.
/// It is given the column that it must find.
async fn delays(
    sql: &Client,
    column_prefix: &str,
    read: impl AsyncFn(Option<&str>) -> anyhow::Result<()>,
) -> anyhow::Result<(f64, f64)> {
    let after = async |statement: &str, column: Option<&str>| {
        sql.batch_execute(statement).await?;
        let asked = Instant::now();
        read(column).await?;
        anyhow::Ok(millis(asked.elapsed()))
    };
    let mut calm = Vec::new();
    let mut altered = Vec::new();
    for number in 0..ADDED_COLUMNS {
        for _ in 0..CALM_READS / ADDED_COLUMNS {
            calm.push(after(CALM_WRITE, None).await?);
        }
        let column = format!("{column_prefix}{number}");
        let add = format!(
            "ALTER TABLE t ADD {column} int NOT NULL DEFAULT 7; ALTER TABLE t ALTER {column} DROP DEFAULT"
        );
        altered.push(after(&add, Some(&column)).await?);
    }
    Ok((quantile(&altered, 0.5), quantile(&calm, 0.5)))
}

pub async fn add_column(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let rows = rig.scaled(ROWS);
    let work = format!("A column with a default on {rows} rows");
    let mut sent = Figure::new(format!("{work}: sent to a patched watch"), "rows");
    let mut get = Figure::new(format!("{work}: the next linearizable get"), "ms")
        .against("after an update", Aim::at_most(10.0));
    let mut view_read = Figure::new(format!("{work}: the next linearizable read of a view"), "ms")
        .against("after an update", None);
    for _ in 0..rig.rounds {
        let (postgres, sql) = rig::postgres(&items::published(rows)).await?;
        let cluster = rig.cluster(&postgres, (1, 1)).await?;
        let (client, mut watch) = patched_watch(&cluster).await?;

        let get_last = async |column: Option<&str>| {
            let row = client.get("t", rows).await?.value.context("the last row is missing")?;
            ensure!(column.is_none_or(|it| row.text(it) == Some("7")), "a get lacks {column:?}");
            Ok(())
        };
        let (altered, calm) = delays(&sql, "a", get_last).await?;
        get.add_pair(altered, calm);

        let view = client.view::<Item>("t").await?;
        let read_view = async |_: Option<&str>| {
            let read = view.read(Fresh::Linearizable).await?;
            ensure!(read.value.get(rows)?.is_some(), "the view lacks the last row");
            Ok(())
        };
        let (altered, calm) = delays(&sql, "b", read_view).await?;
        view_read.add_pair(altered, calm);

        let count = rows_sent(&client, &mut watch).await?.rows;
        ensure!(count == 0, "a patched watch was sent {count} rows");
        sent.add(count as f64);
        cluster.verify(&["t"]).await?;
    }
    Ok(vec![sent, get, view_read])
}

pub async fn repair(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let rows = rig.scaled(ROWS);
    let work = format!("A repair of {rows} rows, of which 1% changed");
    let mut sent = Figure::new(format!("{work}: sent to a patched watch"), "rows")
        .against("changed", Aim::at_most(1.0));
    let mut time = Figure::new(&work, "s").against("a seed", Aim::at_most(1.5));
    let mut memory = Figure::new(format!("{work}: the node at its largest"), "MiB")
        .against("the limit", Aim::at_most(1.0));
    let rewrite = |value: &str| format!("ALTER TABLE t ALTER n TYPE int USING {value}");
    for _ in 0..rig.rounds {
        let source @ (postgres, sql, _) = &seed::prepare(rows, false).await?;
        // The first read of a rewritten table also sets its hint bits, so both sides get one.
        sql.batch_execute(&rewrite("n + 0")).await?;
        let seed_seconds = seed::seed(rig, source).await?.seconds;

        sql.batch_execute("ALTER PUBLICATION watchd ADD TABLE t").await?;
        let cluster = rig.cluster(postgres, (1, 1)).await?;
        let (client, mut watch) = patched_watch(&cluster).await?;
        sql.batch_execute(&rewrite(&format!("n + ({IS_CHANGED})::int"))).await?;
        let began = Instant::now();
        let differences = rows_sent(&client, &mut watch).await?;
        time.add_pair(began.elapsed().as_secs_f64(), seed_seconds);
        memory.add_pair(peak_mib(&cluster.nodes[0])?, MEMORY_MIB_MAX);

        let changed = Tally::of(sql, &format!("t WHERE {IS_CHANGED}")).await?;
        differences.check(changed, "the repair")?;
        sent.add_pair(differences.rows as f64, changed.rows as f64);
        cluster.verify(&["t"]).await?;
    }
    Ok(vec![sent, time, memory])
}
