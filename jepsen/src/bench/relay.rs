//! From an outbox to JetStream, by polling and then by `watchd relay`.

use std::path::Path;
use std::time::Instant;

use anyhow::Context;
use async_nats::HeaderMap;
use serde_json::json;
use tokio_postgres::Client;
use watchd_postgres::scratch::ScratchPostgres;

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
    let delete = source.prepare("DELETE FROM outbox WHERE id = $1").await?;
    let began = Instant::now();
    loop {
        let rows = source.query(&next, &[]).await?;
        if rows.is_empty() {
            return Ok(nats.count("polled").await? as f64 / began.elapsed().as_secs_f64());
        }
        for row in rows {
            let id: i64 = row.get(0);
            let payload: String = row.get(3);
            let mut headers = HeaderMap::new();
            headers.insert("Nats-Msg-Id", id.to_string());
            headers.insert("Key", row.get::<_, &str>(2));
            nats.client
                .request_with_headers(row.get::<_, String>(1), headers, payload.into())
                .await?;
            source.execute(&delete, &[&id]).await?;
        }
    }
}

/// Messages a second: in atomic batches, one at a time, and by polling.
async fn round(rig: &Rig, rows: u64) -> anyhow::Result<[f64; 3]> {
    let postgres = ScratchPostgres::start(&[]).await?;
    let nats = Nats::start_from(Path::new("nats-server"), "").await?;
    let source = postgres.client().await?;
    source.batch_execute(&format!("{TABLE}; CREATE PUBLICATION watchd FOR TABLE outbox")).await?;
    nats.create_stream("polled").await?;
    nats.create_stream("single").await?;
    let batched = json!({ "name": "batched", "subjects": ["batched.>"], "allow_atomic": true });
    let created = nats.call("STREAM.CREATE.batched", batched).await?;
    created["config"]["allow_atomic"]
        .as_bool()
        .context("this needs NATS 2.12 or later on PATH, as it is under scripts/client-tools")?;
    source.batch_execute(&fill("polled", rows / POLLED_SHARE)).await?;
    let peer = poll(&source, &nats).await?;

    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    await_grants(&cluster, "outbox").await?;
    let _relay = rig.command(&cluster, &["relay", "outbox", "--into", &nats.url()])?;
    let rate = async |stream: &str| {
        source.batch_execute(&fill(stream, 10)).await?;
        seconds_until(async || Ok(nats.count(stream).await? == 10)).await?;
        write_backlog(&source, &cluster.slot, &fill(stream, rows)).await?;
        let seconds = seconds_until(async || Ok(nats.count(stream).await? == rows + 10)).await?;
        anyhow::Ok(rows as f64 / seconds)
    };
    Ok([rate("batched").await?, rate("single").await?, peer])
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let mut batched = Figure::new("`relay` in atomic batches: 10 a transaction", "messages/s")
        .against("polling", Aim::at_least(20.0));
    let mut single = Figure::new("`relay` one at a time: 10 a transaction", "messages/s")
        .against("polling", None);
    for _ in 0..rig.rounds {
        let [in_batches, one_at_a_time, polling] = round(rig, rig.scaled(ROWS)).await?;
        batched.add_pair(in_batches, polling);
        single.add_pair(one_at_a_time, polling);
    }
    Ok(vec![batched, single])
}
