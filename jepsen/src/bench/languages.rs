//! A view's read from each language, against that language's Redis client.
//!
//! The programs are in `jepsen/bench-clients`. Each checks what it reads.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::Deserialize;
use tokio::process::Command;

use super::figure::{Aim, Figure};
use super::items;
use super::peers::redis::Redis;
use super::reads::Writer;
use super::rig::{self, Rig};

const ROWS: u64 = 100_000;
const SECONDS: u64 = 3;
const COMMITS_PER_SECOND: u32 = 100;
/// Each language, its Redis client, and the command in the repository's root.
const PROGRAMS: [(&str, &str, &str); 4] = [
    ("Python", "redis-py", "python jepsen/bench-clients/python/reads.py blocking"),
    ("asyncio", "redis.asyncio", "python jepsen/bench-clients/python/reads.py asyncio"),
    ("Node", "node-redis", "node build/jepsen/bench-clients/node/reads.js"),
    ("Go", "go-redis", "go run -C jepsen/bench-clients/go ."),
];

/// Reads a second.
#[derive(Deserialize)]
struct Rates {
    watchd: f64,
    redis: f64,
}

async fn run(command: &str, arguments: &[String]) -> anyhow::Result<Rates> {
    let (program, first) = command.split_once(' ').context("a command has arguments")?;
    let mut process = Command::new(program);
    process.args(first.split(' ')).args(arguments).kill_on_drop(true);
    let output = process.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).output();
    let output = output.await.with_context(|| format!("cannot run {command}: use `make bench`"))?;
    ensure!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let rows = rig.scaled(ROWS);
    let (postgres, sql) = rig::postgres(&items::published(rows)).await?;
    let redis = Redis::with_items(rows).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    let writer = Writer::start(sql, COMMITS_PER_SECOND);
    let arguments = [
        cluster.nodes[0].address.clone(),
        redis.server.process.address.clone(),
        rows.to_string(),
        rig.scaled_seconds(SECONDS).as_secs_f64().to_string(),
    ];
    let mut figures = Vec::new();
    for (language, peer, command) in PROGRAMS {
        let mut figure = Figure::new(format!("A view's read in {language}"), "reads/s")
            .against(peer, Aim::at_least(20.0).goal(50.0));
        for _ in 0..rig.rounds {
            let rates = run(command, &arguments).await?;
            figure.add_pair(rates.watchd, rates.redis);
        }
        figures.push(figure);
    }
    writer.stop().await.map(|()| figures)
}
