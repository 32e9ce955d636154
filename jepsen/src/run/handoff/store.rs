//! An outside store that takes an owner's write only under the highest epoch that it has seen.

use std::time::Duration;

use crate::history::Version;
use crate::history::caches::{CacheRead, StoreWrite};
use crate::run::session::Session;

const TABLES: &str = "
    CREATE UNLOGGED TABLE fences (cache text, key bigint, epoch bigint, turn bigint, PRIMARY KEY (cache, key));
    CREATE UNLOGGED TABLE writes (
        cache text, key bigint, epoch bigint, process bigint, history bigint, lsn bigint, micros bigint, turn bigint)";

/// A write that is refused is kept too, with no turn.
const WRITE: &str = "
    WITH taken AS (
        INSERT INTO fences VALUES ($1, $2, $3, 1)
        ON CONFLICT (cache, key) DO UPDATE SET epoch = $3, turn = fences.turn + 1 WHERE fences.epoch <= $3
        RETURNING turn)
    INSERT INTO writes VALUES ($1, $2, $3, $4, $5, $6, $7, (SELECT turn FROM taken))";

pub struct Store(Session);

impl Store {
    pub fn new(url: &str) -> Self {
        Self(Session::new(url))
    }

    pub async fn create(&self) -> anyhow::Result<()> {
        Ok(self.0.client().await?.batch_execute(TABLES).await?)
    }

    /// Does nothing for an answer that is not an owner's.
    pub async fn write(&self, group: &str, read: CacheRead, now: Duration) -> anyhow::Result<()> {
        if let Some(epoch) = read.epoch {
            let numbers = [
                epoch,
                read.process.into(),
                read.version.history,
                read.version.lsn,
                now.as_micros() as u64,
            ];
            let [epoch, process, history, lsn, micros] = numbers.map(|number| number as i64);
            let sql = self.0.client().await?;
            sql.execute(WRITE, &[&group, &read.key, &epoch, &process, &history, &lsn, &micros])
                .await?;
        }
        Ok(())
    }

    /// For each key, those that were taken come in the order in which they were.
    pub async fn writes(&self, group: &str) -> anyhow::Result<Vec<StoreWrite>> {
        let all = "SELECT key, epoch, process, history, lsn, micros, turn IS NOT NULL FROM writes WHERE cache = $1 ORDER BY turn";
        let write = |row: tokio_postgres::Row| {
            let [epoch, process, history, lsn, micros] =
                [1, 2, 3, 4, 5].map(|column| row.get::<_, i64>(column) as u64);
            let version = Version { history, lsn };
            let sent = Duration::from_micros(micros);
            StoreWrite {
                key: row.get(0),
                epoch,
                process: process as u32,
                version,
                sent,
                taken: row.get(6),
            }
        };
        Ok(self.0.client().await?.query(all, &[&group]).await?.into_iter().map(write).collect())
    }
}
