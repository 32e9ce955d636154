//! Reading a JetStream stream, through a consumer that acknowledges nothing and that the server
//! removes once it is idle. A stream is one partition, and its sequence numbers are the offsets.

use std::time::Duration;

use async_nats::{Client, HeaderMap, StatusCode, Subscriber};
use async_trait::async_trait;
use futures::StreamExt;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;
use watchd_proto::micros_of;
use watchd_sdk::sink::SinkError;

use super::{ANSWER_TIMEOUT, ApiError, NO_MESSAGE_FOUND, STREAM_NOT_FOUND, Servers, call};
use crate::ingest::{Event, Extent, Log, Logs, Offsets, PAGE_EVENTS_MAX, PAGE_WAIT, Page};
use crate::stop;

const CONSUMER_IDLE_MAX: Duration = Duration::from_secs(30);
/// The largest `max_payload` that a server allows, with room for headers.
const PAGE_BYTES_MAX: usize = 65 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Info {
    name: String,
    created: String,
    state: StreamState,
    error: Option<ApiError>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StreamState {
    first_seq: i64,
    first_ts: String,
    last_seq: i64,
}

struct Stream {
    client: Client,
    name: String,
    consumer: Option<Consumer>,
    /// The sequence number of the next message.
    next: i64,
    /// As it was last described.
    state: StreamState,
}

struct Consumer {
    name: String,
    inbox: String,
    replies: Subscriber,
    /// How many messages have come from it.
    delivered: i64,
}

/// What a message's reply subject says of it.
struct Delivery {
    in_stream: i64,
    in_consumer: i64,
    nanos: i64,
}

impl Delivery {
    /// From `$JS.ACK.stream.consumer.count.in_stream.in_consumer.nanos.pending`. A newer form has a
    /// domain and an account before the stream.
    fn parse(subject: &str) -> Option<Self> {
        let tokens = Vec::from_iter(subject.split('.'));
        let first = if tokens.len() == 9 { 5 } else { 7 };
        let number = |at: usize| tokens.get(first + at)?.parse().ok();
        Some(Self { in_stream: number(0)?, in_consumer: number(1)?, nanos: number(2)? })
    }
}

fn retry(error: impl std::fmt::Display) -> SinkError {
    SinkError::Retry(format!("JetStream: {error}"))
}

#[async_trait]
impl Logs for Servers {
    async fn open(&self, name: &str) -> Result<Box<dyn Log>, SinkError> {
        // The name goes into the subjects of API calls.
        if name.is_empty()
            || name.contains(|c: char| c.is_whitespace() || c.is_control() || ".*>/\\".contains(c))
        {
            return Err(stop(format!(
                "{name:?} is no name of a JetStream stream: name the stream, and not one of its subjects"
            )));
        }
        let client = self.client().await?;
        Ok(Box::new(Stream {
            client,
            name: name.to_owned(),
            consumer: None,
            next: 1,
            state: StreamState::default(),
        }))
    }
}

impl Stream {
    async fn manage(&self, method: &str, request: serde_json::Value) -> Result<Info, SinkError> {
        let name = &self.name;
        let subject = format!("$JS.API.{method}.{name}");
        let info: Info = call(&self.client, subject, HeaderMap::new(), request).await?;
        let Some(error) = &info.error else { return Ok(info) };
        Err(match error.code {
            _ if error.err_code == STREAM_NOT_FOUND => {
                stop(format!("JetStream has no stream {name:?}: check the name, or create it"))
            }
            400 => stop(format!(
                "cannot read stream {name}, which must be no work queue. JetStream says: {}",
                error.description
            )),
            _ => retry(&error.description),
        })
    }

    async fn create_consumer(&self) -> Result<Consumer, SinkError> {
        let config = json!({
            "deliver_policy": "by_start_sequence", "opt_start_seq": self.next, "ack_policy": "none",
            "inactive_threshold": CONSUMER_IDLE_MAX.as_nanos() as u64,
            "mem_storage": true, "num_replicas": 1,
        });
        let request = json!({ "stream_name": self.name, "config": config });
        let name = self.manage("CONSUMER.CREATE", request).await?.name;
        let inbox = self.client.new_inbox();
        let replies = self.client.subscribe(inbox.clone()).await.map_err(retry)?;
        Ok(Consumer { name, inbox, replies, delivered: 0 })
    }

    /// Where the deleted messages from `next` on end. An empty answer does not prove that any are,
    /// since a consumer may be on a replica that lags.
    async fn end_of_deleted(&self) -> Result<i64, SinkError> {
        let subject = format!("$JS.API.STREAM.MSG.GET.{}", self.name);
        let end = (self.state.last_seq + 1).min(self.next + PAGE_EVENTS_MAX as i64);
        for sequence in self.next..end {
            let request = json!({ "seq": sequence });
            let info: Info = call(&self.client, subject.clone(), HeaderMap::new(), request).await?;
            match info.error {
                None => return Ok(sequence),
                Some(error) if error.err_code == NO_MESSAGE_FOUND => {}
                Some(error) => return Err(retry(error.description)),
            }
        }
        Ok(end)
    }

    /// Adds the messages of one request to `events`. It ends early at one that is not the next.
    async fn pull(
        &self,
        consumer: &mut Consumer,
        waits: bool,
        events: &mut Vec<Event>,
    ) -> Result<(), SinkError> {
        let (batch, request) = match waits {
            true => (1, json!({ "batch": 1, "expires": PAGE_WAIT.as_nanos() as u64 })),
            false => (
                PAGE_EVENTS_MAX,
                json!({ "batch": PAGE_EVENTS_MAX, "max_bytes": PAGE_BYTES_MAX, "no_wait": true }),
            ),
        };
        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{}.{}", self.name, consumer.name);
        let body = request.to_string().into();
        self.client
            .publish_with_reply(subject, consumer.inbox.clone(), body)
            .await
            .map_err(retry)?;
        while events.len() < batch {
            let reply = timeout(ANSWER_TIMEOUT, consumer.replies.next()).await.ok().flatten();
            let reply = reply.ok_or_else(|| retry("no answer to a request for messages"))?;
            let description = reply.description.unwrap_or_default();
            match reply.status {
                None => {}
                Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT) => break,
                // Since NATS 2.10 this follows a full batch, and so is of the request before.
                Some(StatusCode::REQUEST_TERMINATED) if description == "Batch Completed" => {
                    continue;
                }
                Some(StatusCode::REQUEST_TERMINATED) if !events.is_empty() => break,
                Some(status) => return Err(retry(format_args!("{status} {description}"))),
            }
            let delivery = reply.reply.as_deref().and_then(Delivery::parse);
            consumer.delivered += 1;
            // Otherwise a message that the connection has lost would pass for a deleted one.
            let delivery = delivery.filter(|it| it.in_consumer == consumer.delivered);
            let delivery = delivery.ok_or_else(|| retry("a message was lost on its way"))?;
            let headers = reply.headers.iter().flat_map(HeaderMap::iter);
            let headers = headers.flat_map(|(name, values)| {
                values.iter().map(move |value| (name.to_string(), Some(value.to_string().into())))
            });
            events.push(Event {
                partition: 0,
                offset: delivery.in_stream,
                micros: delivery.nanos / 1000,
                subject: reply.subject.to_string(),
                key: None,
                headers: headers.collect(),
                payload: Some(reply.payload),
            });
        }
        Ok(())
    }
}

#[async_trait]
impl Log for Stream {
    async fn extent(&mut self) -> Result<Extent, SinkError> {
        let Info { created, state, .. } = self.manage("STREAM.INFO", json!({})).await?;
        let partitions = [(0, state.first_seq.max(1)..state.last_seq + 1)].into();
        self.state = state;
        Ok(Extent { id: created, partitions })
    }

    /// A server may change a stream's time of creation when it is edited. But one that is made again
    /// has only messages from after the last that was read.
    fn is_unchanged(&self, next: &Offsets, last_micros: Option<i64>) -> bool {
        let oldest = humantime::parse_rfc3339(&self.state.first_ts).ok().map(micros_of);
        next.values().all(|next| *next <= self.state.first_seq.max(1))
            || oldest.zip(last_micros).is_some_and(|(oldest, last)| oldest <= last)
    }

    async fn seek(&mut self, next: &Offsets) -> Result<(), SinkError> {
        self.next = next.get(&0).copied().unwrap_or(1);
        self.consumer = None;
        Ok(())
    }

    async fn read(&mut self) -> Result<Page, SinkError> {
        let mut consumer = match self.consumer.take() {
            Some(consumer) => consumer,
            None => self.create_consumer().await?,
        };
        let mut page = Page::default();
        self.pull(&mut consumer, false, &mut page.events).await?;
        if page.events.is_empty() {
            self.pull(&mut consumer, true, &mut page.events).await?;
        }
        self.consumer = Some(consumer);
        // Sequence numbers skip only what has been deleted.
        let tail = match page.events.is_empty() {
            true => Some(self.end_of_deleted().await?).map(|end| (end, end)),
            false => None,
        };
        let ends = page.events.iter().map(|event| (event.offset, event.offset + 1));
        for (start, next) in ends.chain(tail) {
            page.missing.extend((start > self.next).then_some((0, self.next..start)));
            self.next = self.next.max(next);
        }
        page.next.insert(0, self.next);
        Ok(page)
    }
}
