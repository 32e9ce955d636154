//! From an outbox to JetStream, by polling and then by `watchd relay`.

use std::time::Instant;

use async_nats::HeaderMap;
use tokio_postgres::Client;
use watchd_node::source::scratch::ScratchPostgres;

use super::{Comparison, Watchd, rate, transactions, write_backlog};
use crate::Nats;

const TABLE: &str =
    "CREATE TABLE outbox (id bigserial PRIMARY KEY, subject text, key text, payload jsonb)";
/// The poller's rate is steady, so it is given this share of the rows.
const POLLED_SHARE: u32 = 20;

fn fill(stream: &str, rows: u32) -> String {
    let insert = format!(
        "INSERT INTO outbox (subject, key, payload) SELECT '{stream}.created', i, \
         jsonb_build_object('order', n * 10 + i, 'note', md5(n::text)) FROM generate_series(1, 10) i"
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

pub async fn compare(rows: u32) -> anyhow::Result<Vec<Comparison>> {
    let (postgres, nats) = (ScratchPostgres::start(&[]).await?, Nats::start().await?);
    let source = postgres.client().await?;
    source.batch_execute(&format!("{TABLE}; CREATE PUBLICATION watchd FOR TABLE outbox")).await?;
    nats.create_stream("polled").await?;
    nats.create_stream("relayed").await?;
    source.batch_execute(&fill("polled", rows / POLLED_SHARE)).await?;
    let peer = poll(&source, &nats).await?;

    let cluster = Watchd::start(&postgres, "outbox").await?;
    let _relay = cluster.sink(&["relay", "outbox", "--into", &nats.url()])?;
    source.batch_execute(&fill("relayed", 10)).await?;
    rate(10, async || Ok(nats.count("relayed").await? == 10)).await?;
    write_backlog(&source, &fill("relayed", rows)).await?;
    let all = u64::from(rows / 10 * 10 + 10);
    let watchd = rate(rows, async || Ok(nats.count("relayed").await? == all)).await?;
    Ok(vec![Comparison { workload: "messages, 10 a transaction", watchd, peer, ratio_min: 20.0 }])
}
