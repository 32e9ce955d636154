//! Publishing to JetStream, in order.
//!
//! A server may lose or refuse one message and store the next, as when a stream is full or its leader
//! changes. So a message is sent only once the one before it has been acknowledged. The exception is
//! an atomic batch, which a stream that allows them stores whole or not at all.
//!
//! The `Nats-Expected-*` headers cannot keep the order instead. They are stored with the message, and
//! checked again by replicas and by streams that source it, where a failed check does damage.

use async_nats::{Client, HeaderMap, StatusCode, Subscriber};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::json;

use super::envelope::{DEFAULT_ID_HEADER, Envelope};
use super::streams::Streams;
use super::{ANSWER_TIMEOUT, Ack, ApiError, call};
use crate::relay::message::{Message, ROW_ID_PREFIX, SendError, Sent};

/// A server stages each batch on disk, which costs more than a few acknowledgements do.
const BATCH_MESSAGES_MIN: usize = 8;
/// Below the 1,000 that a server allows by default.
const BATCH_MESSAGES_MAX: usize = 512;
const BATCH_BYTES_MAX: usize = 4 << 20;
/// Room for the `Nats-Batch-*` headers of one message.
const BATCH_HEADER_BYTES: usize = 128;
const ACCOUNT_FULL: u32 = 10002;
const STREAM_SEALED: u32 = 10109;

pub struct Nats {
    client: Client,
    streams: Streams,
    /// A replay may send as an insert what a relay found in the table.
    is_replay: bool,
    /// A prefix for replies, and the subscription to them.
    inbox: Option<(String, Subscriber)>,
    requests: u64,
    /// How many messages go one at a time, after a batch has failed. That finds out which is at fault.
    singles_left: usize,
    /// The id of the first duplicate that has not been reported, and how many there are.
    duplicates: Option<(String, usize)>,
}

fn transient(error: impl ToString) -> SendError {
    SendError::Transient(error.to_string())
}

fn refusal(ApiError { code, err_code, description }: ApiError) -> SendError {
    let why = format!("JetStream says: {description}");
    match (code, err_code) {
        (_, STREAM_SEALED) => SendError::Fatal(why),
        (400, _) if err_code != ACCOUNT_FULL => SendError::Rejected(why),
        _ => SendError::Transient(why),
    }
}

impl Nats {
    pub fn new(client: Client, is_replay: bool) -> Self {
        Self {
            streams: Streams::new(client.clone()),
            client,
            is_replay,
            inbox: None,
            requests: 0,
            singles_left: 0,
            duplicates: None,
        }
    }

    pub fn replicas(&self) -> u64 {
        self.streams.replicas()
    }

    /// Sends the first message, or a batch that starts with it.
    pub async fn send(&mut self, messages: &[Message<'_>]) -> Sent {
        let batch = self.batch(messages);
        let count = batch.len();
        if count >= BATCH_MESSAGES_MIN {
            if self.send_batch(batch).await? {
                return Ok(count);
            }
            self.singles_left = count;
        }
        self.singles_left = self.singles_left.saturating_sub(1);
        self.send_single(&messages[0]).await.map(|()| 1)
    }

    pub fn report_duplicates(&mut self) {
        if let Some((first, count)) = self.duplicates.take() {
            tracing::warn!(
                "JetStream already had {count} of the messages, from {first} on, and has not stored \
                 them again. They were sent before, or repeat both a value of --id-column and its message"
            );
        }
    }

    /// The first messages, as far as one stream can take them atomically.
    fn batch(&self, messages: &[Message<'_>]) -> Vec<Envelope> {
        let subject = messages[0].contents.subject.filter(|_| self.singles_left == 0);
        let Some(stream) = subject.and_then(|subject| self.streams.atomic(subject)) else {
            return Vec::new();
        };
        let max_payload = self.client.max_payload().saturating_sub(BATCH_HEADER_BYTES);
        let mut bytes = 0;
        let fits = |envelope: &Envelope| {
            bytes += envelope.bytes;
            bytes <= BATCH_BYTES_MAX && stream.takes(&envelope.subject)
        };
        (messages.iter().take(BATCH_MESSAGES_MAX))
            .map_while(|message| Envelope::new(message, &message.id, max_payload).ok())
            .take_while(fits)
            .collect()
    }

    /// Returns whether the batch is known to be stored. A stream refuses a batch that has a duplicate.
    async fn send_batch(&mut self, batch: Vec<Envelope>) -> Result<bool, SendError> {
        let inbox = self.client.new_inbox();
        let id = inbox.rsplit('.').next().unwrap_or_default();
        let count = batch.len();
        for (sequence, mut envelope) in (1..).zip(batch) {
            envelope.headers.insert("Nats-Batch-Id", id);
            envelope.headers.insert("Nats-Batch-Sequence", sequence.to_string());
            if sequence == count {
                envelope.headers.insert("Nats-Batch-Commit", "1");
                let ack = self.request(envelope).await?;
                return Ok(ack.is_some_and(|ack| ack.error.is_none() && ack.count == count));
            }
            let Envelope { subject, headers, payload, .. } = envelope;
            self.client.publish_with_headers(subject, headers, payload).await.map_err(transient)?;
        }
        Ok(false)
    }

    async fn send_single(&mut self, message: &Message<'_>) -> Result<(), SendError> {
        let mut ack = self.publish(message, &message.id).await?;
        if ack.duplicate && self.is_another_insert(message, &ack).await {
            let Message { id, default_id, .. } = message;
            tracing::warn!(
                "another insert had the same message and value of --id-column, and so the id {id}: \
                 sending this one as {default_id}. Use each value once"
            );
            ack = self.publish(message, default_id).await?;
        }
        if ack.duplicate {
            self.duplicates.get_or_insert_with(|| (message.id.clone(), 0)).1 += 1;
        }
        Ok(())
    }

    /// Whether the stored message with this one's id is known to come from another insert.
    async fn is_another_insert(&mut self, message: &Message<'_>, ack: &Ack) -> bool {
        if message.id == message.default_id {
            return false;
        }
        let Some(stored) = self.streams.stored_header(ack, DEFAULT_ID_HEADER).await else {
            return false;
        };
        let was_in_table = stored.starts_with(ROW_ID_PREFIX);
        let is_in_table = message.position().is_none();
        match (was_in_table, is_in_table) {
            // After a gap, rows that were sent as inserts are found in the table.
            (false, true) => false,
            (true, false) => !self.is_replay,
            _ => stored != message.default_id,
        }
    }

    async fn publish(&mut self, message: &Message<'_>, id: &str) -> Result<Ack, SendError> {
        let envelope =
            Envelope::new(message, id, self.client.max_payload()).map_err(SendError::Rejected)?;
        match self.request(envelope).await? {
            Some(Ack { error: Some(error), .. }) => Err(refusal(error)),
            Some(ack) => {
                self.streams.refresh(&ack.stream).await;
                Ok(ack)
            }
            None => {
                Err(self.explain_missing_ack(message.contents.subject.unwrap_or_default()).await)
            }
        }
    }

    /// `None` if no stream answers.
    async fn request(&mut self, envelope: Envelope) -> Result<Option<Ack>, SendError> {
        let (prefix, replies) = match &mut self.inbox {
            Some(inbox) => inbox,
            absent => {
                let prefix = self.client.new_inbox();
                let replies =
                    self.client.subscribe(format!("{prefix}.*")).await.map_err(transient)?;
                absent.insert((prefix, replies))
            }
        };
        self.requests += 1;
        let reply_to = format!("{prefix}.{}", self.requests);
        let Envelope { subject, headers, payload, .. } = envelope;
        (self.client.publish_with_reply_and_headers(subject, reply_to.clone(), headers, payload))
            .await
            .map_err(transient)?;
        let answer = async {
            while let Some(reply) = replies.next().await {
                if reply.subject.as_str() != reply_to {
                    continue;
                }
                if reply.status == Some(StatusCode::NO_RESPONDERS) {
                    break;
                }
                // A plain subscriber may answer too, in words of its own.
                if let Ok(ack) = serde_json::from_slice::<Ack>(&reply.payload)
                    && !ack.stream.is_empty()
                    && (ack.seq > 0 || ack.error.is_some())
                {
                    return Some(ack);
                }
            }
            None
        };
        Ok(tokio::time::timeout(ANSWER_TIMEOUT, answer).await.ok().flatten())
    }

    async fn explain_missing_ack(&self, subject: &str) -> SendError {
        #[derive(Deserialize)]
        struct Names {
            total: u64,
            error: Option<ApiError>,
        }
        let filter = json!({ "subject": subject });
        match call(&self.client, "$JS.API.STREAM.NAMES".into(), HeaderMap::new(), filter).await {
            Ok(Names { total: 0, error: None }) => SendError::Rejected(format!(
                "no JetStream stream takes subject {subject:?}: create one that does"
            )),
            _ => transient(format!(
                "JetStream has not acknowledged a message on {subject:?}: its stream has no leader, \
                 or has no_ack set, or this user may not publish there"
            )),
        }
    }
}
