//! A small table that is written and read all the while, to show what another table's trouble costs it.

use std::time::{Duration, Instant};

use anyhow::ensure;
use tokio_postgres::Client;
use watchd_sdk::Options;

use super::figure::{millis, quantile};
use super::rig::{TIME_MAX, Watchd};

pub const CREATE: &str =
    "CREATE TABLE small (id int PRIMARY KEY, n int); INSERT INTO small VALUES (1, 0)";
const PAUSE: Duration = Duration::from_millis(10);
const CALM_READS: usize = 50;

pub struct Bystander {
    sql: Client,
    pub client: watchd_sdk::Client,
    /// The median milliseconds of a read while nothing else happens.
    pub calm: f64,
}

impl Bystander {
    pub async fn of(cluster: &Watchd<'_>) -> anyhow::Result<Self> {
        let client = Options::default().timeout(TIME_MAX).connect(&cluster.endpoints()).await?;
        let mut this = Self { sql: cluster.postgres.client().await?, client, calm: 0.0 };
        let mut delays = Vec::new();
        for _ in 0..CALM_READS {
            delays.push(this.read_own_write().await?);
        }
        this.calm = quantile(&delays, 0.5);
        Ok(this)
    }

    /// The milliseconds of a linearizable get, right after an update.
    async fn read_own_write(&self) -> anyhow::Result<f64> {
        tokio::time::sleep(PAUSE).await;
        let written =
            self.sql.query_one("UPDATE small SET n = n + 1 RETURNING n::text", &[]).await?;
        let began = Instant::now();
        let row = self.client.get("small", 1).await?.value;
        let is_fresh = row.as_ref().and_then(|row| row.text("n")) == Some(written.get(0));
        ensure!(is_fresh, "a linearizable get gave {row:?}");
        Ok(millis(began.elapsed()))
    }

    /// The milliseconds of each read, until `trouble` has ended and one more has been answered.
    pub async fn delays_during<T>(
        &self,
        trouble: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<(Vec<f64>, T)> {
        let has_ended = std::cell::Cell::new(false);
        let trouble = async {
            let outcome = trouble.await;
            has_ended.set(true);
            outcome
        };
        let read = async {
            let mut delays = Vec::new();
            loop {
                let is_last = has_ended.get();
                delays.push(self.read_own_write().await?);
                if is_last {
                    return Ok(delays);
                }
            }
        };
        tokio::try_join!(read, trouble)
    }
}
