//! What a relay has stored in NATS: its messages, and every value that its cursor has had.

use anyhow::{Context, ensure};
use async_nats::{Client, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::database::StoredCursor;
use crate::Nats;
use crate::history::Span;
use crate::history::sinks::Message;
use crate::run::outbox::SUBJECT;

const MESSAGES: &str = "outbox";
const BUCKET: &str = "KV_watchd_cursors";

pub struct JetStream {
    client: Client,
    /// Of the relay's key in the bucket.
    subject: String,
}

#[derive(Deserialize)]
struct BucketValue {
    epoch: u64,
    cursor: Option<String>,
}

fn stored_cursor(value: &async_nats::Message) -> anyhow::Result<StoredCursor> {
    let BucketValue { epoch, cursor } = serde_json::from_slice(&value.payload)?;
    let cursor = cursor.as_deref().map(str::parse::<watchd_sdk::Cursor>).transpose()?;
    let version = cursor.map(|cursor| cursor.version().into());
    Ok(StoredCursor { keys: Span::ALL_KEYS, epoch, version })
}

impl JetStream {
    /// The bucket is made here so that it keeps every value. The relay's own would keep the last.
    pub async fn create(nats: &Nats, sink: &str) -> anyhow::Result<Self> {
        for (name, subjects) in [(MESSAGES, SUBJECT), (BUCKET, "$KV.watchd_cursors.>")] {
            let config = json!({
                "name": name, "subjects": [subjects], "storage": "file", "allow_direct": true,
            });
            nats.call(&format!("STREAM.CREATE.{name}"), config).await?;
        }
        Ok(Self { client: nats.client.clone(), subject: format!("$KV.watchd_cursors.{sink}") })
    }

    async fn get(&self, stream: &str, which: Value) -> anyhow::Result<Option<async_nats::Message>> {
        let get = format!("$JS.API.DIRECT.GET.{stream}");
        let answer = self.client.request(get, which.to_string().into()).await?;
        if answer.status == Some(StatusCode::NOT_FOUND) {
            return Ok(None);
        }
        ensure!(answer.status.is_none(), "NATS says {:?}", answer.description);
        Ok(Some(answer))
    }

    /// In the order in which they were stored.
    async fn all_of(&self, stream: &str) -> anyhow::Result<Vec<async_nats::Message>> {
        let mut all = Vec::new();
        while let Some(message) = self.get(stream, json!({ "seq": all.len() + 1 })).await? {
            all.push(message);
        }
        Ok(all)
    }

    /// `None` while there is none, or the server is down.
    pub async fn cursor(&self) -> anyhow::Result<Option<StoredCursor>> {
        let last = self.get(BUCKET, json!({ "last_by_subj": self.subject })).await;
        last.ok().flatten().as_ref().map(stored_cursor).transpose()
    }

    pub async fn all_cursors(&self) -> anyhow::Result<Vec<StoredCursor>> {
        self.all_of(BUCKET).await?.iter().map(stored_cursor).collect()
    }

    pub async fn messages(&self) -> anyhow::Result<Vec<Message>> {
        let message = |stored: &async_nats::Message| {
            let id = stored.headers.as_ref().and_then(|headers| headers.get("Nats-Msg-Id"));
            let id = id.context("a message has no Nats-Msg-Id")?.to_string();
            Ok(Message { id, payload: String::from_utf8_lossy(&stored.payload).into_owned() })
        };
        self.all_of(MESSAGES).await?.iter().map(message).collect()
    }
}
