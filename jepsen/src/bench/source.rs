//! PostgreSQL's own processor time under a steady pgbench, with one or another reader attached.

use std::process::Stdio;

use anyhow::ensure;
use futures::future::OptionFuture;
use serde::de::IgnoredAny;
use tokio::process::Command;
use tokio_postgres::Client;
use watchd_postgres::scratch::ScratchPostgres;

use super::figure::{Aim, Figure};
use super::rig::{self, Rig, drop_idle_slots, seconds_until};
use super::usage::postgres_cpu_seconds;

const TABLES: [&str; 3] = ["pgbench_accounts", "pgbench_branches", "pgbench_tellers"];
const TRANSACTIONS: u64 = 4000;
const CLIENTS: u64 = 4;
const RATE: u64 = 400;

async fn run(postgres: &ScratchPostgres, program: &str, arguments: &str) -> anyhow::Result<()> {
    let output =
        Command::from(postgres.command(program)).args(arguments.split(' ')).output().await?;
    ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Microseconds a transaction, until the one walsender has sent them all.
async fn cost(rig: &Rig, postgres: &ScratchPostgres, sql: &Client) -> anyhow::Result<f64> {
    // Otherwise the first to run would pay for full pages in the WAL, and the others would not.
    sql.batch_execute("CHECKPOINT").await?;
    let each = rig.scaled(TRANSACTIONS) / CLIENTS;
    let before = postgres_cpu_seconds(postgres).await?;
    run(postgres, "pgbench", &format!("--no-vacuum -c {CLIENTS} -t {each} -R {RATE}")).await?;
    let end: String = sql.query_one("SELECT pg_current_wal_flush_lsn()::text", &[]).await?.get(0);
    let sent = format!("SELECT FROM pg_stat_replication WHERE sent_lsn >= '{end}'");
    seconds_until(async || Ok(sql.query_opt(&sent, &[]).await?.is_some())).await?;
    Ok((postgres_cpu_seconds(postgres).await? - before) * 1e6 / (each * CLIENTS) as f64)
}

async fn cost_with_peer(
    rig: &Rig,
    postgres: &ScratchPostgres,
    sql: &Client,
) -> anyhow::Result<f64> {
    drop_idle_slots(sql).await?;
    let slot = format!("-d postgres --slot peer_{:x}", rand::random::<u32>());
    run(postgres, "pg_recvlogical", &format!("{slot} --create-slot --plugin pgoutput")).await?;
    let start = format!("{slot} --start -f - -o proto_version=1 -o publication_names=watchd");
    let mut receiver = Command::from(postgres.command("pg_recvlogical"));
    let mut receiver =
        receiver.args(start.split(' ')).stdout(Stdio::null()).kill_on_drop(true).spawn()?;
    let cost = cost(rig, postgres, sql).await;
    receiver.kill().await?;
    cost
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let (postgres, sql) = rig::postgres("").await?;
    run(&postgres, "pgbench", &format!("--initialize --scale {CLIENTS}")).await?;
    sql.batch_execute(&format!("CREATE PUBLICATION watchd FOR TABLE {}", TABLES.join(", ")))
        .await?;
    let floor = Some(Aim::at_most(1.1));
    let cases = [
        (1, false, "1 node", floor),
        (5, false, "5 nodes", floor),
        (1, true, "1 node and a view", None),
    ];
    let mut figures = cases.map(|(nodes, has_view, name, aim)| {
        let figure =
            Figure::new(format!("The source under pgbench, with {name}"), "CPU µs a transaction");
        (nodes, has_view, figure.against("pg_recvlogical", aim))
    });
    for _ in 0..rig.rounds {
        let theirs = cost_with_peer(rig, &postgres, &sql).await?;
        for (nodes, has_view, figure) in &mut figures {
            let cluster = rig.cluster(&postgres, (1, *nodes)).await?;
            let client = cluster.client().await?;
            let view = has_view.then(|| client.view::<IgnoredAny>("pgbench_tellers"));
            let _view = OptionFuture::from(view).await.transpose()?;
            figure.add_pair(cost(rig, &postgres, &sql).await?, theirs);
            cluster.verify(&TABLES).await?;
        }
    }
    Ok(figures.map(|(.., figure)| figure).into())
}
