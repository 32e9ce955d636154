//! The keys that a sync has put in Redis, read together with its cursor.

use std::time::Duration;

use anyhow::Context;
use redis::aio::MultiplexedConnection;
use serde::Deserialize;

use super::database::{StoredCursor, version_of};
use crate::Redis;
use crate::history::{Digest, Log, Read, Span, Value};
use crate::run::workload::TABLES;

/// The epoch, the version, and each row's key and value, as of one moment.
const READ_ALL: &str = "
    local rows = {}
    for _, key in ipairs(redis.call('KEYS', 'public.*')) do rows[#rows + 1] = { key, redis.call('GET', key) } end
    return { redis.call('HGET', KEYS[1], 'epoch'), redis.call('HGET', KEYS[1], 'version'), rows }";

type Reply = (Option<u64>, Option<String>, Vec<(String, String)>);

#[derive(Deserialize)]
struct Row {
    stamp: i64,
    pad: String,
}

pub struct Keys {
    pub server: Redis,
    connection: MultiplexedConnection,
    state: String,
}

impl Keys {
    pub async fn start(sink: &str) -> anyhow::Result<Self> {
        let server = Redis::start(&[]).await?;
        Ok(Self { connection: server.connection().await?, server, state: format!("watchd:{sink}") })
    }

    /// Gives the cursor, and logs the rows if it has a version.
    pub async fn poll(
        &mut self,
        log: &mut Log<Read>,
        now: Duration,
    ) -> anyhow::Result<Option<StoredCursor>> {
        let mut script = redis::cmd("EVAL");
        script.arg((READ_ALL, 1, &self.state));
        let (epoch, version, rows): Reply = script.query_async(&mut self.connection).await?;
        let version = version.as_deref().map(version_of).transpose()?;
        let mut digest = Digest::default();
        for (key, json) in rows {
            let (table, id) =
                key.trim_start_matches("public.").split_once(':').context("a key has no colon")?;
            let table =
                TABLES.iter().position(|name| *name == table).context("a key is of no table")?;
            let Row { stamp, pad } = serde_json::from_str(&json)?;
            digest.add(table, id.parse()?, Value::of(stamp, &pad));
        }
        log.entries.extend(version.map(|version| (now, Read { version, digest, as_of: None })));
        Ok(epoch.map(|epoch| StoredCursor { keys: Span::ALL_KEYS, epoch, version }))
    }
}
