//! A node's processor time for each unit of work, at one size and at ten times that.

use std::collections::BTreeSet;

use anyhow::ensure;
use watchd_net::cluster::operate;
use watchd_proto::pb;
use watchd_proto::pb::operate_request::Operation;

use super::figure::{Aim, Figure};
use super::items::{self, Tally};
use super::rig::{self, Rig, Watchd, caught_up, seconds_until, transactions, write_backlog};
use super::seed;
use super::usage::cpu_seconds;
use super::watchers::{WATCHERS, fan_out, idle_watches};

const ROWS: u64 = 2_000_000;
const CHANGES: u64 = 300_000;

/// What a backlog meets. Its transactions go to the tables in turn, and all over their keys.
#[derive(Clone, Copy)]
struct Shape {
    tables: u64,
    ranges: u64,
    bystanders: u64,
}

const BASE: Shape = Shape { tables: 10, ranges: 1, bystanders: 0 };

/// Cuts the ids below `keys` into ranges, each with a replica of its own, as a seed would leave them.
pub async fn cut(cluster: &Watchd<'_>, table: &str, keys: u64, ranges: u64) -> anyhow::Result<()> {
    let count = split(cluster, table, keys, ranges).await?;
    ensure!(count as u64 == ranges, "{table} has {count} ranges");
    Ok(())
}

/// Says how many ranges there are then. A large table has more, since it is also split by size.
async fn split(cluster: &Watchd<'_>, table: &str, keys: u64, ranges: u64) -> anyhow::Result<usize> {
    for range in 1..ranges {
        cluster.succeed(&["range", "split", table, &(keys * range / ranges).to_string()]).await?;
    }
    let client = cluster.client().await?;
    let ids = Vec::from_iter(client.table(table).await?.1.ranges.values().map(|range| range.id.0));
    let count = ids.len();
    let repair = Operation::Repair(pb::Repair { ranges: ids });
    seconds_until(async || Ok(operate(client.link(), repair.clone()).await?.is_none())).await?;
    cluster.settled().await.map(|_| count)
}

/// Cuts the ids below `keys` into ranges that several nodes own.
pub async fn spread(cluster: &Watchd<'_>, table: &str, keys: u64) -> anyhow::Result<()> {
    split(cluster, table, keys, cluster.nodes.len() as u64).await?;
    let ranges = cluster.client().await?.table(table).await?.1.ranges;
    let owners = BTreeSet::from_iter(ranges.values().map(|range| range.replicas.first()));
    ensure!(owners.len() > 1, "one node owns all of {table}");
    Ok(())
}

/// Inserts the ids below `changes`, ten a transaction and far apart, into tables `t0` and on.
pub fn scattered(changes: u64, tables: u64) -> String {
    let count = changes / 10;
    let insert = |table: u64| {
        let insert = items::insert(&format!("t{table}"), format!("i, {changes} - 1, {count}"));
        format!("WHEN {table} THEN {insert};")
    };
    transactions(
        count,
        &format!("CASE i % {tables} {} END CASE", String::from_iter((0..tables).map(insert))),
    )
}

async fn micros_per_change(rig: &Rig, shape: Shape) -> anyhow::Result<f64> {
    let changes = rig.scaled(CHANGES);
    let names = Vec::from_iter((0..shape.tables).map(|n| format!("t{n}")));
    let create = Vec::from_iter(names.iter().map(|name| items::create(name))).join("; ");
    let schema = format!("{create}; CREATE PUBLICATION watchd FOR ALL TABLES");
    let (postgres, sql) = rig::postgres(&schema).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    if shape.ranges > 1 {
        cut(&cluster, "t0", changes, shape.ranges).await?;
    }
    let mut bystanders = idle_watches(&cluster, "t0", changes..changes + shape.bystanders).await?;
    let mut watch = caught_up(cluster.client().await?.watch(&names)?).await?;

    write_backlog(&sql, &cluster.slot, &scattered(changes, shape.tables)).await?;
    let before = cpu_seconds(&cluster.nodes)?;
    let received = Tally::of_inserts(&mut watch, changes).await?;
    let spent = cpu_seconds(&cluster.nodes)? - before;

    let all = Vec::from_iter(names.iter().map(|name| format!("TABLE {name}"))).join(" UNION ALL ");
    received.check(Tally::of(&sql, &format!("({all}) rows")).await?, "the consumer")?;
    ensure!(bystanders.try_join_next().is_none(), "a bystander's watch has ended");
    Ok(spent * 1e6 / changes as f64)
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let figure =
        |work: String, unit| Figure::new(work, unit).against("a tenth as many", Aim::at_most(1.5));
    let rows = rig.scaled(ROWS);
    let watchers = rig.scaled(WATCHERS);
    let mut of_rows = figure(format!("Seeding {rows} rows"), "CPU µs a row");
    let mut of_watchers = figure(format!("{watchers} watchers"), "CPU µs an event");
    let one_table = Shape { tables: 1, ..BASE };
    let mut shapes = [
        (
            "100 ranges".into(),
            Shape { ranges: 100, ..one_table },
            Shape { ranges: 10, ..one_table },
        ),
        ("100 tables".into(), Shape { tables: 100, ..BASE }, BASE),
        (
            format!("{watchers} watchers of other keys"),
            Shape { bystanders: watchers, ..one_table },
            Shape { bystanders: watchers / 10, ..one_table },
        ),
    ]
    .map(|(work, large, small)| (figure(work, "CPU µs a change"), large, small));
    shapes[2].0.aim = Some(Aim::at_most(1.2));

    let sources = [seed::prepare(rows, false).await?, seed::prepare(rows / 10, false).await?];
    let per_row = async |index: usize| {
        let source = &sources[index];
        anyhow::Ok(seed::seed(rig, source).await?.cpu_seconds * 1e6 / source.2.rows as f64)
    };
    let per_event = async |watchers| anyhow::Ok(1e6 / fan_out(rig, watchers).await?[0]);
    for _ in 0..rig.rounds {
        of_rows.add_pair(per_row(0).await?, per_row(1).await?);
        of_watchers.add_pair(per_event(watchers).await?, per_event(watchers / 10).await?);
        for (figure, large, small) in &mut shapes {
            figure.add_pair(
                micros_per_change(rig, *large).await?,
                micros_per_change(rig, *small).await?,
            );
        }
    }
    Ok([of_rows, of_watchers].into_iter().chain(shapes.map(|(figure, ..)| figure)).collect())
}
