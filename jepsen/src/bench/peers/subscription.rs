//! A second PostgreSQL server that subscribes to table `t` of the first.

use tokio_postgres::Client;
use watchd_postgres::scratch::ScratchPostgres;

use crate::bench::items::{self, Tally};
use crate::bench::rig::{self, seconds_until};

pub struct Subscriber {
    sql: Client,
    _server: ScratchPostgres,
}

impl Subscriber {
    pub async fn start() -> anyhow::Result<Self> {
        let (_server, sql) = rig::postgres(&items::create("t")).await?;
        Ok(Self { sql, _server })
    }

    pub async fn subscribe(
        &self,
        source: &ScratchPostgres,
        publication: &str,
    ) -> anyhow::Result<()> {
        let name = format!("peer_{:x}", rand::random::<u32>());
        let url = source.url();
        let create =
            format!("CREATE SUBSCRIPTION {name} CONNECTION '{url}' PUBLICATION {publication}");
        Ok(self.sql.batch_execute(&create).await?)
    }

    pub async fn seconds_until_it_has(&self, id: u64) -> anyhow::Result<f64> {
        let query = self.sql.prepare(&format!("SELECT FROM t WHERE id = {id}")).await?;
        seconds_until(async || Ok(self.sql.query_opt(&query, &[]).await?.is_some())).await
    }

    pub async fn check(&self, expected: Tally) -> anyhow::Result<()> {
        Tally::of(&self.sql, "t").await?.check(expected, "the subscriber")
    }
}
