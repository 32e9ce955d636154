//! A throwaway NATS server with JetStream.

use std::path::Path;

use anyhow::Context;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Process, eventually, free_address};

/// It is killed, and its files removed, when it is dropped.
pub struct Nats {
    pub process: Process,
    pub client: async_nats::Client,
    _root: TempDir,
}

impl Nats {
    pub async fn start() -> anyhow::Result<Self> {
        // Debian keeps it where an ordinary user's PATH does not look.
        let program = Some(Path::new("/usr/sbin/nats-server")).filter(|path| path.exists());
        Self::start_from(program.unwrap_or(Path::new("nats-server")), "").await
    }

    /// `config` is more settings, as in the server's configuration file.
    pub async fn start_from(program: &Path, config: &str) -> anyhow::Result<Self> {
        let root = TempDir::with_prefix("watchd-nats-")?;
        let address = free_address();
        let file = root.path().join("nats.conf");
        let store = root.path().display();
        let config =
            format!("listen: '{address}'\njetstream {{ store_dir: '{store}' }}\n{config}\n");
        std::fs::write(&file, config)?;
        let arguments = ["-c".to_owned(), file.display().to_string()];
        let mut process =
            Process::new(program, root.path(), "nats", address.clone(), arguments.into()).plain();
        process.start().context("install nats-server")?;
        let client =
            eventually("NATS is up", async || async_nats::connect(&address).await.ok()).await?;
        Ok(Self { process, client, _root: root })
    }

    pub fn url(&self) -> String {
        format!("nats://{}", self.process.address)
    }

    /// `method` follows `$JS.API.`.
    pub async fn call(&self, method: &str, request: Value) -> anyhow::Result<Value> {
        let body = if request.is_null() { String::new() } else { request.to_string() };
        let answer = self.client.request(format!("$JS.API.{method}"), body.into()).await?;
        let answer: Value = serde_json::from_slice(&answer.payload)?;
        anyhow::ensure!(answer["error"].is_null(), "{method}: {answer}");
        Ok(answer)
    }

    /// On disk, for the subjects that start with its name.
    pub async fn create_stream(&self, name: &str) -> anyhow::Result<()> {
        let config = json!({ "name": name, "subjects": [format!("{name}.>")], "storage": "file" });
        self.call(&format!("STREAM.CREATE.{name}"), config).await.map(drop)
    }

    pub async fn count(&self, stream: &str) -> anyhow::Result<u64> {
        let info = self.call(&format!("STREAM.INFO.{stream}"), json!({})).await?;
        info["state"]["messages"].as_u64().context("a stream has a count")
    }
}
