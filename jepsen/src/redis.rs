//! A throwaway Redis server.

use std::path::Path;

use anyhow::Context;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue};
use tempfile::TempDir;

use crate::{DEADLINE, Process, eventually, free_address};

/// It is killed, and its files removed, when it is dropped. It saves only when it is told to.
pub struct Redis {
    pub process: Process,
    pub root: TempDir,
}

impl Redis {
    /// `settings` are more of its arguments.
    pub async fn start(settings: &[&str]) -> anyhow::Result<Self> {
        let root = TempDir::with_prefix("watchd-redis-")?;
        let address = free_address();
        let (host, port) = address.split_once(':').context("an address has a port")?;
        let folder = root.path().display().to_string();
        let own = ["--bind", host, "--port", port, "--save", "", "--dir", &folder];
        let arguments = own.iter().chain(settings).map(ToString::to_string).collect();
        let process =
            Process::new(Path::new("redis-server"), root.path(), "redis", address, arguments)
                .plain();
        let mut redis = Self { process, root };
        redis.resume().await?;
        Ok(redis)
    }

    /// Starts it unless it runs, and waits until it has loaded what it saved.
    pub async fn resume(&mut self) -> anyhow::Result<()> {
        self.process.start().context("install redis-server")?;
        let answers = async || self.call::<String>(&["PING"]).await.ok();
        eventually("Redis is up", answers).await.map(drop).with_context(|| self.process.log())
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.process.address)
    }

    pub async fn connection(&self) -> anyhow::Result<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(DEADLINE))
            .set_response_timeout(Some(DEADLINE));
        Ok(redis::Client::open(self.url())?
            .get_multiplexed_async_connection_with_config(&config)
            .await?)
    }

    /// One command, on a connection of its own.
    pub async fn call<T: FromRedisValue>(&self, words: &[&str]) -> anyhow::Result<T> {
        Ok(redis::cmd(words[0]).arg(&words[1..]).query_async(&mut self.connection().await?).await?)
    }
}
