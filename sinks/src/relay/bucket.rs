//! A relay's ledger and state as one value in a JetStream key-value bucket, written by compare-and-set.

use async_nats::{Client, HeaderMap};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::json;
use watchd_sdk::sink::{Ledger, LedgerEntry, SinkError};
use watchd_sdk::{Cursor, Epoch};

use super::nats::{Ack, ApiError, call};
use crate::{FORMAT, check_format, stop};

const BUCKET: &str = "watchd_cursors";
const STREAM_NOT_FOUND: u32 = 10059;
const NO_MESSAGE_FOUND: u32 = 10037;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Value {
    format: u64,
    epoch: Epoch,
    cursor: Option<String>,
    state: Option<String>,
}

#[derive(Deserialize)]
struct Fetched {
    message: Option<Stored>,
    error: Option<ApiError>,
}

#[derive(Deserialize)]
struct Stored {
    seq: u64,
    /// Empty if the key has been deleted.
    #[serde(default)]
    data: String,
}

pub struct Bucket {
    client: Client,
    subject: String,
    /// Of the value that was last read or written. `None`: there is no bucket.
    revision: Option<u64>,
}

fn refused(error: ApiError) -> SinkError {
    SinkError::Retry(format!("bucket {BUCKET}: JetStream says: {}", error.description))
}

impl Bucket {
    pub fn new(client: Client, name: &str) -> Self {
        let spell = |byte: u8| match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte).to_string(),
            _ => format!("={byte:02x}"),
        };
        let key = String::from_iter(name.bytes().map(spell));
        Self { client, subject: format!("$KV.{BUCKET}.{key}"), revision: None }
    }

    pub async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        let (get, last) = (
            format!("$JS.API.STREAM.MSG.GET.KV_{BUCKET}"),
            json!({ "last_by_subj": self.subject }),
        );
        let Fetched { message, error } = call(&self.client, get, HeaderMap::new(), last).await?;
        self.revision = match error {
            Some(error) if error.err_code == STREAM_NOT_FOUND => None,
            Some(error) if error.err_code != NO_MESSAGE_FOUND => return Err(refused(error)),
            _ => Some(message.as_ref().map_or(0, |stored| stored.seq)),
        };
        let Some(stored) = message.filter(|stored| !stored.data.is_empty()) else {
            return Ok(Default::default());
        };
        let damaged =
            || stop(format!("{} is damaged: delete that key to start anew", self.subject));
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

    /// Fails if anybody has written since this value last read or wrote.
    pub async fn write(
        &mut self,
        epoch: Epoch,
        cursor: Option<&Cursor>,
        state: Option<String>,
    ) -> Result<(), SinkError> {
        if self.revision.is_none() {
            let config = json!({
                "name": format!("KV_{BUCKET}"), "subjects": [format!("$KV.{BUCKET}.>")], "storage": "file",
                "max_msgs_per_subject": 1, "discard": "new", "allow_rollup_hdrs": true, "deny_delete": true,
            });
            let create = format!("$JS.API.STREAM.CREATE.KV_{BUCKET}");
            let created: Ack = call(&self.client, create, HeaderMap::new(), config).await?;
            created.error.map_or(Ok(()), |error| Err(refused(error)))?;
        }
        let mut headers = HeaderMap::new();
        headers
            .insert("Nats-Expected-Last-Subject-Sequence", self.revision.unwrap_or(0).to_string());
        let value = Value { format: FORMAT, epoch, cursor: cursor.map(Cursor::to_string), state };
        let Ack { seq, error } =
            call(&self.client, self.subject.clone(), headers, json!(value)).await?;
        error.map_or(Ok(()), |error| Err(refused(error)))?;
        self.revision = Some(seq);
        Ok(())
    }
}
