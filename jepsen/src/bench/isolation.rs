//! What a large transaction, a large value and clients that never read cost everybody else.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use watchd_sdk::Error;

use super::bystander::{self, Bystander};
use super::figure::{Aim, Figure, millis, quantile};
use super::items::{self, Tally};
use super::rig::{self, Rig, Watchd};
use super::usage::{peak_mib, resident_kib};

const PUBLISHED_ROWS: u64 = 500_000;
const UNPUBLISHED_ROWS: u64 = 1_000_000;
const VALUE_BYTES: u64 = 300_000_000;
const DEFAULT_ROW_BYTES_MAX: u64 = 64 << 20;
const STALLED_CLIENTS: u64 = 200;
const STALLED_ROWS: u64 = 200_000;
const STALL: Duration = Duration::from_secs(10);
/// Twice the node's budget, since clients must have stalled before they count against it.
const STALLED_MIB_MAX: f64 = 512.0;

fn schema(published: &str) -> String {
    let tables = [bystander::CREATE.into(), items::create("t"), items::create("other")];
    format!("{}; CREATE PUBLICATION watchd FOR TABLE small, {published}", tables.join("; "))
}

fn require_leases(cluster: &Watchd<'_>) -> anyhow::Result<()> {
    ensure!(!cluster.coordinators[0].log().contains("a lease has expired"), "a lease has expired");
    Ok(())
}

pub async fn import(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (table, rows) in [("t", PUBLISHED_ROWS), ("other", UNPUBLISHED_ROWS)] {
        let rows = rig.scaled(rows);
        let kind = if table == "t" { "published" } else { "unpublished" };
        let work = format!("The slowest get beside an import of {rows} {kind} rows");
        let mut whole = Figure::new(&work, "ms").against("the import", Aim::at_most(0.1));
        let mut statement = Figure::new(&work, "ms").against("its INSERT alone", None);
        let mut calm = Figure::new(&work, "ms").against("a calm get", None);
        for _ in 0..rig.rounds {
            let (postgres, sql) = rig::postgres(&schema("t")).await?;
            let cluster = rig.cluster(&postgres, (1, 1)).await?;
            let bystander = Bystander::of(&cluster).await?;
            let import = async {
                let began = Instant::now();
                sql.batch_execute(&items::insert(table, format!("1, {rows}"))).await?;
                let committed = millis(began.elapsed());
                let last = bystander.client.get("t", rows).await?.value;
                ensure!(last.is_some() == (table == "t"), "the last row is {last:?}");
                Ok((committed, millis(began.elapsed())))
            };
            let (delays, (committed, readable)) = bystander.delays_during(import).await?;
            let slowest = quantile(&delays, 1.0);
            whole.add_pair(slowest, readable);
            statement.add_pair(slowest, committed);
            calm.add_pair(slowest, bystander.calm);
            cluster.verify(&["t", "small"]).await?;
        }
        figures.extend([whole, statement, calm]);
    }
    Ok(figures)
}

pub async fn large_value(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let bytes = rig.scaled(VALUE_BYTES);
    let mut figures = Vec::new();
    // A value that is served is copied several times, which is why the limit is there.
    for (limit, is_served) in [(rig.scaled(DEFAULT_ROW_BYTES_MAX), false), (bytes * 2, true)] {
        let fate = if is_served { "served" } else { "refused" };
        let work = format!("A value of {} MB that is {fate}", bytes / 1_000_000);
        let mut memory = Figure::new(format!("{work}: the node's growth"), "MiB")
            .against("the value", (!is_served).then(|| Aim::at_most(3.0)));
        let mut delay = Figure::new(format!("{work}: the slowest get of another table"), "ms")
            .against("its INSERT", None);
        for _ in 0..rig.rounds {
            let (postgres, sql) = rig::postgres(&schema("t")).await?;
            sql.batch_execute("ALTER TABLE t ALTER pad SET STORAGE EXTERNAL").await?;
            let flags = ["--max-row-size", &limit.to_string()];
            let cluster = rig.start_with(&postgres, (1, 1), &flags).await?;
            cluster.settled().await?;
            let bystander = Bystander::of(&cluster).await?;
            let before = peak_mib(&cluster.nodes[0])?;
            let write = async {
                // It repeats too seldom to be compressed.
                let block =
                    "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 31250) n)";
                let began = Instant::now();
                let value = format!("repeat({block}, {})", bytes / 1_000_000);
                sql.batch_execute(&format!("INSERT INTO t VALUES (1, 1, {value})")).await?;
                let committed = millis(began.elapsed());
                match bystander.client.get("t", 1).await {
                    Ok(read) if is_served => {
                        let row = read.value.context("the row is missing")?;
                        ensure!(row.text("pad").map(str::len) == Some(bytes as usize), "it is cut");
                    }
                    Err(error @ Error::Invalid(_)) if !is_served => {
                        ensure!(error.to_string().contains("--max-row-size"), "{error}");
                    }
                    other => bail!("the value was not {fate}: {:?}", other.map(drop)),
                }
                Ok(committed)
            };
            let (delays, committed) = bystander.delays_during(write).await?;
            require_leases(&cluster)?;
            memory
                .add_pair(peak_mib(&cluster.nodes[0])? - before, bytes as f64 / f64::from(1 << 20));
            delay.add_pair(quantile(&delays, 1.0), committed);
        }
        figures.extend([memory, delay]);
    }
    Ok(figures)
}

pub async fn slow_clients(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let clients = rig.scaled(STALLED_CLIENTS);
    let work = format!("{clients} HTTP watches that are never read");
    let mut memory = Figure::new(format!("{work}: the node's growth"), "MiB")
        .against("the limit", Aim::at_most(1.0));
    let mut delay = Figure::new(format!("{work}: another client's get, p50"), "ms")
        .against("a calm get", Aim::at_most(2.0));
    for _ in 0..rig.rounds {
        let fill = items::insert("t", format!("1, {STALLED_ROWS}"));
        let (postgres, sql) = rig::postgres(&format!("{}; {fill}", schema("t"))).await?;
        let cluster = rig.cluster(&postgres, (1, 1)).await?;
        let node = &cluster.nodes[0];
        let bystander = Bystander::of(&cluster).await?;
        let before = resident_kib(node)? / 1024.0;
        let stall = async {
            let mut sockets = Vec::new();
            for _ in 0..clients {
                let mut socket = TcpStream::connect(&node.address).await?;
                let request = "GET /v1/watch?table=t HTTP/1.1\r\nHost: localhost\r\n\r\n";
                socket.write_all(request.as_bytes()).await?;
                sockets.push(socket);
            }
            tokio::time::sleep(STALL).await;
            Ok(sockets)
        };
        let (delays, sockets) = bystander.delays_during(stall).await?;
        let mut status = [0; 12];
        sockets[0].peek(&mut status).await?;
        ensure!(status.ends_with(b"200"), "a watch was answered {}", status.escape_ascii());
        memory.add_pair(peak_mib(node)? - before, STALLED_MIB_MAX);
        delay.add_pair(quantile(&delays, 0.5), bystander.calm);

        let mut scan = bystander.client.scan("t").await?;
        let mut tally = Tally::default();
        while let Some(row) = scan.next().await? {
            tally.add(&row.decode()?);
        }
        tally.check(Tally::of(&sql, "t").await?, "a scan beside them")?;
        require_leases(&cluster)?;
    }
    Ok(vec![memory, delay])
}
