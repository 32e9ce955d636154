//! A node's memory while rows, tables, ranges and clients keep coming and going.

use std::time::{Duration, Instant};

use watchd_sdk::Fresh;

use super::figure::{Aim, Figure, quantile};
use super::items::{self, Item};
use super::rig::{self, Rig, caught_up};
use super::usage::resident_kib;

const SECONDS: u64 = 600;
const ROWS: u64 = 20_000;
const PAUSE: Duration = Duration::from_millis(200);

/// One round. The store's caches and memory tables take the first half to fill.
pub async fn measure(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let duration = rig.scaled_seconds(SECONDS);
    let (postgres, sql) = rig::postgres(&items::published(ROWS)).await?;
    let cluster = rig.cluster(&postgres, (1, 3)).await?;
    let mut samples = Vec::new();
    let began = Instant::now();
    for turn in (0u64..).take_while(|_| began.elapsed() < duration) {
        let passing = format!("passing_{turn}");
        let steps = [
            format!("UPDATE t SET n = n + 1, pad = reverse(pad) WHERE id % 4 = {turn} % 4"),
            items::create(&passing),
            items::insert(&passing, "1, 200"),
            format!("ALTER PUBLICATION watchd ADD TABLE {passing}"),
        ];
        sql.batch_execute(&steps.join("; ")).await?;
        let client = cluster.client().await?;
        client.view::<Item>(passing.as_str()).await?.read(Fresh::Linearizable).await?;
        let _watch = caught_up(client.watch(["t"])?).await?;
        sql.batch_execute(&format!("DROP TABLE {passing}")).await?;
        let each = cluster.nodes.iter().map(resident_kib).collect::<anyhow::Result<Vec<_>>>()?;
        samples.push(quantile(&each, 1.0) / 1024.0);
        tokio::time::sleep(PAUSE).await;
    }
    cluster.verify(&["t"]).await?;
    let quarter = samples.len().div_ceil(4);
    let median =
        |index: usize| quantile(samples.chunks(quarter).nth(index).unwrap_or(&samples), 0.5);
    let work = format!("The largest node in the last quarter of {} s of churn", duration.as_secs());
    let mut figure = Figure::new(work, "MiB").against("the third quarter", Aim::at_most(1.1));
    figure.add_pair(median(3), median(2));
    Ok(vec![figure])
}
