//! `make demo`: cache processes share a table under writes, while one joins and one is killed.

mod cache;

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio_util::sync::CancellationToken;
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_postgres::scratch::ScratchPostgres;

use crate::cache::{Price, Question, Reply};

const TENANTS: i32 = 6;
const ITEMS: i32 = 20;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [name, endpoints] => cache::run(name, endpoints).await,
        _ => tokio::select! {
            shown = show() => shown,
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        },
    }
}

async fn show() -> anyhow::Result<()> {
    println!("Starting PostgreSQL, three coordinators and three nodes.");
    let postgres = ScratchPostgres::start(&[]).await?;
    let sql = postgres.client().await?;
    sql.batch_execute(&format!(
        "CREATE TABLE prices (tenant int, item int, cents int NOT NULL, PRIMARY KEY (tenant, item));
         INSERT INTO prices SELECT t, i, 100 FROM generate_series(1, {TENANTS}) t, generate_series(1, {ITEMS}) i;
         CREATE PUBLICATION watchd FOR TABLE prices"
    ))
    .await?;
    let watchd =
        std::env::current_exe()?.parent().context("no directory")?.with_file_name("watchd");
    let cluster =
        Cluster::start(&watchd, postgres, Layout { coordinators: 3, ..Layout::default() })?;
    let stop_writing = CancellationToken::new();
    let writer = tokio::spawn(write(cluster.postgres.client().await?, stop_writing.clone()));

    println!(
        "\n1. Caches a and b share the table `prices` by tenant, while a writer keeps changing it."
    );
    let mut demo =
        Demo { endpoints: cluster.endpoints(), caches: BTreeMap::new(), last: BTreeMap::new() };
    demo.join("a")?;
    demo.join("b")?;
    demo.print_owners().await?;

    println!(
        "\n2. Cache c joins. It loads its share first, and takes it over when the old owner has let go."
    );
    demo.join("c")?;
    demo.print_owners().await?;

    println!("\n3. Cache a is killed. Nobody serves its tenants until its lease has run out.");
    demo.caches.remove("a").context("no cache a")?.child.kill().await?;
    let killed = Instant::now();
    demo.print_owners().await?;
    println!("   That took {:.1?}, with a lease of 3s.", killed.elapsed());

    stop_writing.cancel();
    println!(
        "\n4. The writer stops after {} commits, and every cache is compared with PostgreSQL.",
        writer.await??
    );
    for tenant in 1..=TENANTS {
        let rows = sql
            .query("SELECT item, cents FROM prices WHERE tenant = $1 ORDER BY item", &[&tenant])
            .await?;
        let source: Vec<Price> =
            rows.iter().map(|row| Price { item: row.get(0), cents: row.get(1) }).collect();
        let served = demo.read(tenant).await?;
        ensure!(
            served.prices == source,
            "cache {} differs from the source for tenant {tenant}",
            served.owner
        );
        println!(
            "   tenant {tenant}  cache {} has all {} rows right, and the other refuses",
            served.owner,
            source.len()
        );
    }
    println!(
        "\nEvery cache equals the source. No tenant had two owners, and no version went back."
    );
    Ok(())
}

async fn write(sql: tokio_postgres::Client, stop: CancellationToken) -> anyhow::Result<u32> {
    let mut commits = 0;
    while !stop.is_cancelled() {
        sql.execute(
            "UPDATE prices SET cents = cents + 1 WHERE item = $1",
            &[&rand::random_range(1..=ITEMS)],
        )
        .await?;
        commits += 1;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(commits)
}

struct Demo {
    endpoints: String,
    caches: BTreeMap<&'static str, Cache>,
    /// The owner, epoch and version of each tenant's last answer.
    last: BTreeMap<i32, (&'static str, u64, String)>,
}

struct Cache {
    child: Child,
    replies: Lines<BufReader<ChildStdout>>,
}

struct Served {
    owner: &'static str,
    epoch: u64,
    version: String,
    prices: Vec<Price>,
}

impl Cache {
    async fn ask(&mut self, question: Question) -> anyhow::Result<Reply> {
        let line = serde_json::to_string(&question)? + "\n";
        self.child.stdin.as_mut().context("no input")?.write_all(line.as_bytes()).await?;
        Ok(serde_json::from_str(&self.replies.next_line().await?.context("a cache has failed")?)?)
    }
}

impl Demo {
    fn join(&mut self, name: &'static str) -> anyhow::Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .args([name, &self.endpoints])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let replies = BufReader::new(child.stdout.take().context("no output")?).lines();
        self.caches.insert(name, Cache { child, replies });
        Ok(())
    }

    /// Whether all caches agree that they, and only they, share the ranges.
    async fn at_rest(&mut self) -> anyhow::Result<bool> {
        let (names, mut maps): (Vec<_>, Vec<_>) =
            (self.caches.keys().copied().collect(), Vec::new());
        for cache in self.caches.values_mut() {
            let Reply::Ranges(ranges) = cache.ask(Question::Ranges).await? else {
                bail!("a cache gave a wrong reply")
            };
            maps.push(ranges);
        }
        let owned_by_us = maps[0]
            .iter()
            .all(|(_, owner)| owner.as_deref().is_some_and(|owner| names.contains(&owner)));
        Ok(owned_by_us && maps.iter().all(|map| *map == maps[0]))
    }

    /// Asks every cache. Exactly one must answer.
    async fn read(&mut self, tenant: i32) -> anyhow::Result<Served> {
        let mut answers = Vec::new();
        for (owner, cache) in &mut self.caches {
            if let Reply::Prices { prices, epoch, version } =
                cache.ask(Question::Prices { tenant }).await?
            {
                answers.push(Served { owner, epoch, version, prices });
            }
        }
        ensure!(answers.len() == 1, "{} caches served tenant {tenant}", answers.len());
        Ok(answers.remove(0))
    }

    async fn print_owners(&mut self) -> anyhow::Result<()> {
        eventually("the ranges are at rest", async || {
            self.at_rest().await.map(|rest| rest.then_some(())).transpose()
        })
        .await??;
        for tenant in 1..=TENANTS {
            let Served { owner, epoch, version, .. } = self.read(tenant).await?;
            let mut moved = String::new();
            if let Some((old_owner, old_epoch, old_version)) =
                self.last.insert(tenant, (owner, epoch, version.clone()))
            {
                ensure!(
                    version >= old_version,
                    "tenant {tenant} went back from {old_version} to {version}"
                );
                if owner != old_owner {
                    ensure!(epoch > old_epoch, "tenant {tenant} moved, but its epoch did not rise");
                    moved = format!("  <- from {old_owner}, epoch +{}", epoch - old_epoch);
                }
            }
            println!("   tenant {tenant}  owner {owner}  epoch {epoch}  version {version}{moved}");
        }
        Ok(())
    }
}
