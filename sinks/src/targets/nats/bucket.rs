//! A relay's ledger and state as one value in a JetStream key-value bucket, written by compare-and-set.

use std::time::Duration;

use async_nats::{Client, HeaderMap};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;
use watchd_sdk::sink::{Ledger, LedgerEntry, SinkError};
use watchd_sdk::{Cursor, Epoch};

use super::{Ack, ApiError, MessageResponse, NO_MESSAGE_FOUND, STREAM_NOT_FOUND, call};
use crate::{FORMAT, check_format, stop};

const BUCKET: &str = "watchd_cursors";
/// The replicas of a new bucket in a NATS cluster.
const REPLICAS: u64 = 3;
const REPLICATE_RETRY: Duration = Duration::from_secs(60);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Value {
    format: u64,
    epoch: Epoch,
    cursor: Option<String>,
    state: Option<String>,
}

#[derive(Deserialize)]
struct StreamInfo {
    #[serde(default)]
    config: serde_json::Value,
    error: Option<ApiError>,
}

pub struct Bucket {
    client: Client,
    subject: String,
    /// The revision that was last read or written. `None`: there is no bucket.
    revision: Option<u64>,
    /// The bucket is known to have at least this many replicas.
    replicas: u64,
    replicate_at: Instant,
}

fn refused(error: ApiError) -> SinkError {
    SinkError::Retry(format!("bucket {BUCKET}: JetStream says: {}", error.description))
}

impl Bucket {
    pub fn new(client: Client, name: &str) -> Self {
        let escape = |byte: u8| match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte).to_string(),
            _ => format!("={byte:02x}"),
        };
        let key = String::from_iter(name.bytes().map(escape));
        let subject = format!("$KV.{BUCKET}.{key}");
        Self { client, subject, revision: None, replicas: 1, replicate_at: Instant::now() }
    }

    pub async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        let get = format!("$JS.API.STREAM.MSG.GET.KV_{BUCKET}");
        let last = json!({ "last_by_subj": self.subject });
        let MessageResponse { message, error } =
            call(&self.client, get, HeaderMap::new(), last).await?;
        self.revision = match error {
            Some(error) if error.err_code == STREAM_NOT_FOUND => None,
            Some(error) if error.err_code != NO_MESSAGE_FOUND => return Err(refused(error)),
            _ => Some(message.as_ref().map_or(0, |stored| stored.seq)),
        };
        // A key that has been deleted has no data.
        let Some(stored) = message.filter(|stored| !stored.data.is_empty()) else {
            return Ok(Default::default());
        };
        let damaged = || stop(format!("{} is damaged: delete that key", self.subject));
        let value: serde_json::Value = STANDARD
            .decode(stored.data)
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .ok_or_else(damaged)?;
        check_format(
            value["format"].as_u64().ok_or_else(damaged)?,
            format_args!("bucket {BUCKET}"),
        )?;
        let Value { epoch, cursor, state, .. } =
            serde_json::from_value(value).map_err(|_| damaged())?;
        let cursor = cursor.as_deref().map(str::parse).transpose().map_err(|_| damaged())?;
        Ok((Ledger::new(vec![LedgerEntry { epoch, cursor, ..Default::default() }])?, state))
    }

    /// Fails if anybody has written since our last read or write.
    pub async fn write(
        &mut self,
        epoch: Epoch,
        cursor: Option<&Cursor>,
        state: Option<String>,
    ) -> Result<(), SinkError> {
        if self.revision.is_none() {
            let is_clustered = self.client.server_info().cluster.is_some();
            // A small cluster or an account's limits may allow fewer replicas, and then for streams
            // too.
            if !is_clustered || self.create(REPLICAS).await.is_err() {
                self.create(1).await?;
            }
        }
        let mut headers = HeaderMap::new();
        headers
            .insert("Nats-Expected-Last-Subject-Sequence", self.revision.unwrap_or(0).to_string());
        let value = Value { format: FORMAT, epoch, cursor: cursor.map(Cursor::to_string), state };
        let Ack { seq, error, .. } =
            call(&self.client, self.subject.clone(), headers, json!(value)).await?;
        error.map_or(Ok(()), |error| Err(refused(error)))?;
        self.revision = Some(seq);
        Ok(())
    }

    /// Gives the bucket at least as many replicas as a stream has, so that it survives what that does.
    pub async fn replicate(&mut self, replicas: u64) {
        if replicas <= self.replicas || Instant::now() < self.replicate_at {
            return;
        }
        match self.raise_replicas(replicas).await {
            Ok(()) => self.replicas = replicas,
            Err(error) => {
                tracing::warn!("cannot give {BUCKET} the {replicas} replicas of a stream: {error}");
                self.replicate_at = Instant::now() + REPLICATE_RETRY;
            }
        }
    }

    async fn raise_replicas(&self, replicas: u64) -> Result<(), SinkError> {
        let mut config = self.manage("INFO", json!({})).await?;
        if config["num_replicas"].as_u64().is_some_and(|now| now < replicas) {
            config["num_replicas"] = replicas.into();
            self.manage("UPDATE", config).await?;
        }
        Ok(())
    }

    async fn create(&self, replicas: u64) -> Result<(), SinkError> {
        let config = json!({
            "name": format!("KV_{BUCKET}"), "subjects": [format!("$KV.{BUCKET}.>")],
            "storage": "file", "num_replicas": replicas, "max_msgs_per_subject": 1,
            "discard": "new", "allow_rollup_hdrs": true, "deny_delete": true,
        });
        self.manage("CREATE", config).await.map(drop)
    }

    /// Gives the configuration of the bucket's stream.
    async fn manage(
        &self,
        method: &str,
        request: serde_json::Value,
    ) -> Result<serde_json::Value, SinkError> {
        let subject = format!("$JS.API.STREAM.{method}.KV_{BUCKET}");
        let StreamInfo { config, error } =
            call(&self.client, subject, HeaderMap::new(), request).await?;
        error.map_or(Ok(config), |error| Err(refused(error)))
    }
}
