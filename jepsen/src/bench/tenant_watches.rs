//! What a change to one tenant's row costs the nodes while other tenants are watched.
//!
//! An idle watch is sent progress once a second, however many changes there are. So the nodes are
//! measured with the changes and without them, and the difference is what the changes cost.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use tokio::time::{interval, sleep, timeout};
use tokio_postgres::Client;
use watchd_sdk::{Change, Selection, Signal, Watch};

use super::figure::{Aim, Figure};
use super::growth::spread;
use super::items::{Item, Tally};
use super::reads::Writer;
use super::rig::{self, Rig, TIME_MAX, Watchd, caught_up};
use super::usage::cpu_seconds;
use super::users;
use super::watchers::idle_watches_of;

const TENANTS: u64 = 20_000;
const WATCHES: u64 = 10_000;
/// Long beside the second between two progresses, of which each period may have one more or less.
const SECONDS: u64 = 15;
const CHANGES_PER_SECOND: u32 = 500;
/// Below this share of that pace the machine is full. Changes then take their time from the idle
/// watches, and the difference is less than they cost.
const PACE_SHARE_MIN: f64 = 0.9;
/// Of another table. Progress waits for a commit or a heartbeat, so it would be rarer at rest.
const OTHER_COMMITS_PER_SECOND: u32 = 50;

/// Of the three nodes together.
struct Cost {
    /// Microseconds for each change, beyond `idle_percent`.
    net_micros: f64,
    /// The same with nothing taken off.
    gross_micros: f64,
    /// Of a core, while the watched table does not change.
    idle_percent: f64,
    changes_per_second: f64,
}

fn of_tenant(tenant: u64) -> Selection {
    Selection::table("users").where_eq("tenant_id", tenant)
}

/// Updates the rows in turn, each in a commit of its own.
async fn write(sql: &Client, ids: &[u64], changes: u64) -> anyhow::Result<Tally> {
    let update = sql.prepare("UPDATE users SET n = n + 1 WHERE id = $1 RETURNING n, pad").await?;
    let mut pace = interval(Duration::from_secs(1) / CHANGES_PER_SECOND);
    let mut written = Tally::default();
    for &id in ids.iter().cycle().take(changes as usize) {
        pace.tick().await;
        let row = sql.query_one(&update, &[&(id as i64)]).await?;
        written.add(&Item { id, n: row.get::<_, i32>(0) as u64, pad: row.get(1) });
    }
    Ok(written)
}

async fn receive(watch: &mut Watch, changes: u64) -> anyhow::Result<Tally> {
    let mut received = Tally::default();
    while received.rows < changes {
        match watch.next().await? {
            Signal::Event(event) => match event.change {
                Change::Update(record) => received.add(&record.row.decode()?),
                other => bail!("an update was due, not {other:?}"),
            },
            Signal::Progress(_) => {}
            other => bail!("an update was due, not {other:?}"),
        }
    }
    Ok(received)
}

/// `ids` are the rows of tenant 0, which has a watch that must get every change.
async fn cost(rig: &Rig, cluster: &Watchd<'_>, ids: &[u64]) -> anyhow::Result<Cost> {
    let period = rig.scaled_seconds(SECONDS);
    let changes = period.as_secs() * u64::from(CHANGES_PER_SECOND);
    let sql = cluster.postgres.client().await?;
    let mut watch = caught_up(cluster.client().await?.watch([of_tenant(0)])?).await?;
    let other = Writer::start(cluster.postgres.client().await?, OTHER_COMMITS_PER_SECOND);

    let began = Instant::now();
    let before = cpu_seconds(&cluster.nodes)?;
    sleep(period).await;
    let between = cpu_seconds(&cluster.nodes)?;
    let idle_share = (between - before) / began.elapsed().as_secs_f64();

    let began = Instant::now();
    let both = async { tokio::try_join!(write(&sql, ids, changes), receive(&mut watch, changes)) };
    let (written, received) = timeout(TIME_MAX, both).await??;
    let spent = cpu_seconds(&cluster.nodes)? - between;
    let seconds = began.elapsed().as_secs_f64();
    other.stop().await?;
    received.check(written, "the written tenant's watch")?;
    Ok(Cost {
        net_micros: (spent - idle_share * seconds) * 1e6 / changes as f64,
        gross_micros: spent * 1e6 / changes as f64,
        idle_percent: 100.0 * idle_share,
        changes_per_second: changes as f64 / seconds,
    })
}

/// With all of the watches, and with a tenth of them.
async fn round(rig: &Rig, watches: u64) -> anyhow::Result<[Cost; 2]> {
    let rows = rig.scaled(users::ROWS);
    let tenants = rig.scaled(TENANTS);
    let (postgres, sql) = rig::postgres(&users::published(rows, tenants)).await?;
    let cluster = rig.cluster(&postgres, (1, 3)).await?;
    spread(&cluster, "users", rows).await?;
    // Each watch's snapshot would otherwise read the whole table.
    cluster.succeed(&["index", "add", "users", "tenant_id"]).await?;
    let ids = Vec::from_iter((tenants..=rows).step_by(tenants as usize));

    let first = idle_watches_of(&cluster, 1..1 + watches / 10, of_tenant).await?;
    let with_few = cost(rig, &cluster, &ids).await?;
    let rest = idle_watches_of(&cluster, 1 + watches / 10..1 + watches, of_tenant).await?;
    let with_all = cost(rig, &cluster, &ids).await?;

    // A new row for each watched tenant shows that its watch is live, and has had no other event.
    sql.batch_execute(&users::insert(format!("{rows} + 1, {rows} + {watches}"), tenants)).await?;
    let mut received = Tally::default();
    for readers in [first, rest] {
        for tally in timeout(TIME_MAX, readers.join_all()).await? {
            let tally = tally?;
            ensure!(tally.rows == 1, "a watch got more than its own row");
            received = Tally { rows: received.rows + 1, sum: received.sum + tally.sum };
        }
    }
    received.check(Tally::of(&sql, &format!("users WHERE id > {rows}")).await?, "the others")?;
    Ok([with_all, with_few])
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let watches = rig.scaled(WATCHES);
    let figure = |work: &str, unit, aim| Figure::new(work, unit).against("a tenth as many", aim);
    let work = format!("A change beside {watches} watches of other tenants");
    let mut net = figure(&work, "CPU µs", Some(Aim::at_most(1.5)));
    let mut gross = figure(&format!("{work}, with their progress"), "CPU µs", None);
    let mut idle = figure(&format!("{watches} idle watches of tenants"), "% of a core", None);
    let mut pace = Figure::new("Changes beside those watches, in the slower case", "changes/s")
        .against("their pace", Aim::at_least(PACE_SHARE_MIN));
    for _ in 0..rig.rounds {
        let [with_all, with_few] = round(rig, watches).await?;
        net.add_pair(with_all.net_micros, with_few.net_micros);
        gross.add_pair(with_all.gross_micros, with_few.gross_micros);
        idle.add_pair(with_all.idle_percent, with_few.idle_percent);
        let slower = with_all.changes_per_second.min(with_few.changes_per_second);
        pace.add_pair(slower, CHANGES_PER_SECOND.into());
    }
    Ok(vec![net, gross, idle, pace])
}
