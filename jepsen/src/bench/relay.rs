//! From an outbox to JetStream, by polling and then by `watchd relay`.

use std::time::Instant;

use async_nats::HeaderMap;
use tokio_postgres::Client;
use watchd_node::source::scratch::ScratchPostgres;

use super::figure::{Aim, Figure};
use super::rig::{Rig, seconds_until, transactions, write_backlog};
use super::sync::await_grants;
use crate::Nats;

const ROWS: u64 = 100_000;
const TABLE: &str =
    "CREATE TABLE outbox (id bigserial PRIMARY KEY, subject text, key text, payload jsonb)";
/// The poller's rate is steady, so it is given this share of the rows.
const POLLED_SHARE: u64 = 50;

fn fill(stream: &str, rows: u64) -> String {
    let insert = format!(
        "INSERT INTO outbox (subject, key, payload) SELECT '{stream}.created', k, \
         jsonb_build_object('order', i * 10 + k, 'note', md5(i::text)) FROM generate_series(1, 10) k"
    );
    transactions(rows / 10, &insert)
}

/// Reads a hundred rows at a time. Each is published, acknowledged, and then deleted.
async fn poll(source: &Client, nats: &Nats) -> anyhow::Result<f64> {
    let next = source
        .prepare("SELECT id, subject, key, payload::text FROM outbox ORDER BY id LIMIT 100")
        .await?;
    let (delete, began) =
        (source.prepare("DELETE FROM outbox WHERE id = $1").await?, Instant::now());
    loop {
        let rows = source.query(&next, &[]).await?;
        if rows.is_empty() {
            return Ok(nats.count("polled").await? as f64 / began.elapsed().as_secs_f64());
        }
        for row in rows {
            let (id, payload, mut headers): (i64, String, _) =
                (row.get(0), row.get(3), HeaderMap::new());
            headers.insert("Nats-Msg-Id", id.to_string());
            headers.insert("Key", row.get::<_, &str>(2));
            nats.client
                .request_with_headers(row.get::<_, String>(1), headers, payload.into())
                .await?;
            source.execute(&delete, &[&id]).await?;
        }
    }
}

async fn round(rig: &Rig, rows: u64) -> anyhow::Result<[f64; 2]> {
    let (postgres, nats) = (ScratchPostgres::start(&[]).await?, Nats::start().await?);
    let source = postgres.client().await?;
    source.batch_execute(&format!("{TABLE}; CREATE PUBLICATION watchd FOR TABLE outbox")).await?;
    nats.create_stream("polled").await?;
    nats.create_stream("relayed").await?;
    source.batch_execute(&fill("polled", rows / POLLED_SHARE)).await?;
    let peer = poll(&source, &nats).await?;

    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    await_grants(&cluster, "outbox").await?;
    let _relay = rig.command(&cluster, &["relay", "outbox", "--into", &nats.url()])?;
    source.batch_execute(&fill("relayed", 10)).await?;
    seconds_until(async || Ok(nats.count("relayed").await? == 10)).await?;
    write_backlog(&source, &cluster.slot, &fill("relayed", rows)).await?;
    let seconds = seconds_until(async || Ok(nats.count("relayed").await? == rows + 10)).await?;
    Ok([rows as f64 / seconds, peer])
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let mut figure = Figure::new("`relay`: 10 a transaction", "messages/s")
        .against("polling", Aim::at_least(20.0));
    for _ in 0..rig.rounds {
        let [ours, theirs] = round(rig, rig.scaled(ROWS)).await?;
        figure.add_pair(ours, theirs);
    }
    Ok(vec![figure])
}
