//! Seeding a large schema, and what seeds take from the source meanwhile.

use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio_postgres::Client;

use super::figure::{Aim, Figure, millis};
use super::items;
use super::rig::{self, Rig, TIME_MAX, Watchd};

const ROWS: u64 = 20;
const NODES: usize = 3;
const SECONDS_MAX: f64 = 30.0;
/// A status of thousands of tables is not free.
const STATUS_PAUSE: Duration = Duration::from_millis(20);
const BLOCKED_TABLES: u64 = 20;
const BLOCKED_FOR: Duration = Duration::from_secs(4);
const SEEDED_ROWS: u64 = 3_000_000;

/// Tables `t1` and so on, not yet published.
fn create(tables: u64) -> String {
    let create = items::create("t%1$s");
    let fill = items::insert("t%1$s", format!("1, {ROWS}")).replace("% 1000", "%% 1000");
    rig::transactions(tables, &format!("EXECUTE format($f${create}; {fill}$f$, i + 1)"))
}

async fn source(
    tables: u64,
) -> anyhow::Result<(watchd_postgres::scratch::ScratchPostgres, Client)> {
    let (postgres, sql) = rig::postgres(&items::published(ROWS)).await?;
    sql.batch_execute(&create(tables)).await?;
    sql.batch_execute("ANALYZE").await?;
    Ok((postgres, sql))
}

/// The seconds from publishing them until every replica is ready.
async fn publish(cluster: &Watchd<'_>, sql: &Client, tables: u64) -> anyhow::Result<f64> {
    let client = cluster.client().await?;
    let names = Vec::from_iter((1..=tables).map(|number| format!("t{number}")));
    sql.batch_execute(&format!("ALTER PUBLICATION watchd ADD TABLE {}", names.join(", "))).await?;
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        let status = client.link().status().await?;
        let listed = status.topology.unwrap_or_default().tables;
        let is_ready = |range: &watchd_proto::pb::Range| {
            let has =
                |node| status.reports.get(node).is_some_and(|it| it.ready.contains(&range.id));
            !range.replicas.is_empty() && range.replicas.iter().all(has)
        };
        if listed.len() as u64 > tables && listed.iter().flat_map(|it| &it.ranges).all(is_ready) {
            break;
        }
        ensure!(began.elapsed() < TIME_MAX, "the tables were not served in {TIME_MAX:?}");
        tokio::time::sleep(STATUS_PAUSE.max(asked.elapsed() * 10)).await;
    }
    let seconds = began.elapsed().as_secs_f64();
    for name in &names {
        ensure!(client.get(name, ROWS).await?.value.is_some(), "{name} lacks its last row");
    }
    Ok(seconds)
}

pub async fn seed_many(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let [few, some, many] = [50, 500, 2000].map(|tables| rig.scaled(tables));
    let mut growth = Figure::new(format!("Seeding {some} tables of {ROWS} rows"), "ms a table")
        .against("a tenth as many", Aim::at_most(1.5));
    let mut time = Figure::new(format!("Seeding {many} such tables"), "s")
        .against("the limit", Aim::at_most(1.0));
    let seconds = async |tables| {
        let (postgres, sql) = source(tables).await?;
        publish(&rig.cluster(&postgres, (1, NODES)).await?, &sql, tables).await
    };
    for _ in 0..rig.rounds {
        let each = async |tables| anyhow::Ok(seconds(tables).await? * 1e3 / tables as f64);
        growth.add_pair(each(some).await?, each(few).await?);
        time.add_pair(seconds(many).await?, SECONDS_MAX);
    }
    Ok(vec![growth, time])
}

pub async fn spare_source(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let work = format!("{BLOCKED_TABLES} new tables behind an open transaction");
    let mut senders = Figure::new(format!("{work}: the most at once"), "walsenders")
        .against("the limit", Aim::at_most(1.0));
    let mut sessions = Figure::new(format!("{work}: the most at once"), "sessions")
        .against("the limit", Aim::at_most(1.0));
    let mut ddl = Figure::new("ALTER TABLE during the table's seed", "ms")
        .against("the limit", Aim::at_most(1.0));
    for _ in 0..rig.rounds {
        let (postgres, sql) = source(BLOCKED_TABLES).await?;
        let cluster = rig.cluster(&postgres, (1, NODES)).await?;
        let writer = postgres.client().await?;
        writer.batch_execute("BEGIN; SELECT pg_current_xact_id()").await?;
        let observer = postgres.client().await?;
        let mut most = [0; 2];
        let count = async {
            let query = "SELECT count(*) FILTER (WHERE backend_type = 'walsender'),
                                count(*) FILTER (WHERE backend_type = 'client backend')
                         FROM pg_stat_activity WHERE starts_with(application_name, 'watchd')";
            let began = Instant::now();
            while began.elapsed() < BLOCKED_FOR {
                let now = observer.query_one(query, &[]).await?;
                most = [0, 1].map(|column| most[column].max(now.get::<_, i64>(column)));
                tokio::time::sleep(STATUS_PAUSE).await;
            }
            anyhow::Ok(writer.batch_execute("COMMIT").await?)
        };
        tokio::try_join!(publish(&cluster, &sql, BLOCKED_TABLES), count)?;
        senders.add_pair(most[0] as f64, 2.0);
        sessions.add_pair(most[1] as f64, (1 + NODES) as f64);

        let fill = items::insert("large", format!("1, {}", rig.scaled(SEEDED_ROWS)));
        sql.batch_execute(&format!("{}; {fill}", items::create("large"))).await?;
        sql.batch_execute("ALTER PUBLICATION watchd ADD TABLE large").await?;
        let copies = "SELECT FROM pg_stat_progress_copy";
        rig::seconds_until(async || Ok(!sql.query(copies, &[]).await?.is_empty())).await?;
        let began = Instant::now();
        sql.batch_execute("ALTER TABLE large ADD extra int").await?;
        ddl.add_pair(millis(began.elapsed()), 1000.0);
        cluster.settled().await?;
        cluster.verify(&["large"]).await?;
    }
    Ok(vec![senders, sessions, ddl])
}
