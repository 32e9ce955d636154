//! Publishing to JetStream, in order though many messages are in flight.
//!
//! Each message of a window but the first is stored only if the one before it is the stream's last.
//! So when one is lost or refused, none after it gets ahead of it. Another publisher on the stream, or
//! subjects in several streams, break that chain too, and then messages go one at a time for a while.

use std::time::Duration;

use async_nats::{
    Client, ConnectErrorKind, ConnectOptions, HeaderMap, RequestErrorKind, ServerAddr, StatusCode,
};
use bytes::Bytes;
use futures::StreamExt;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use watchd_proto::pb::Kind;
use watchd_sdk::sink::SinkError;

use super::message::{Message, Refusal, Sent, header_value};
use crate::stop;

const WINDOW_MAX: usize = 1024;
const WINDOW_BYTES_MAX: usize = 4 << 20;
/// How many messages go one at a time after a broken chain. It doubles with each, since a
/// replicated stream may hold the refused ids against their retry for a while.
const SINGLES: usize = 1024;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Well within the server's limit for a line of its protocol.
const SUBJECT_BYTES_MAX: usize = 1024;
const WRONG_LAST_MESSAGE_ID: u32 = 10070;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ApiError {
    code: u16,
    pub err_code: u32,
    pub description: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Ack {
    pub seq: u64,
    pub error: Option<ApiError>,
}

#[derive(Clone)]
pub struct Servers(Vec<ServerAddr>);

impl Servers {
    pub fn parse(urls: &str) -> Result<Self, SinkError> {
        let servers = urls.split(',').map(str::parse).collect::<Result<_, _>>();
        servers.map(Self).map_err(|_| {
            stop("a NATS URL is nats://[USER:PASSWORD@]HOST:PORT, or several with commas")
        })
    }

    /// With no credentials.
    pub fn shown(&self) -> String {
        let shown = |server: &ServerAddr| format!("nats://{}:{}", server.host(), server.port());
        Vec::from_iter(self.0.iter().map(shown)).join(",")
    }

    pub async fn connect(&self) -> Result<Client, SinkError> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let options =
            ConnectOptions::new().name("watchd relay").request_timeout(Some(ANSWER_TIMEOUT));
        let options = match (self.0[0].username().map(decode), self.0[0].password().map(decode)) {
            (Some(user), Some(password)) => options.user_and_password(user, password),
            (Some(token), None) => options.token(token),
            _ => options,
        };
        options.connect(&self.0[..]).await.map_err(|error| {
            let why = format!("cannot connect to {}: {error}", self.shown());
            match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                    stop(format!("{why}; put USER:PASSWORD@ or TOKEN@ in the URL"))
                }
                _ => SinkError::Retry(why),
            }
        })
    }
}

/// A call of JetStream's API.
pub async fn call<T: DeserializeOwned>(
    client: &Client,
    subject: String,
    headers: HeaderMap,
    body: serde_json::Value,
) -> Result<T, SinkError> {
    let answer = client.request_with_headers(subject, headers, body.to_string().into()).await;
    let answer = answer.map_err(|error| match error.kind() {
        RequestErrorKind::NoResponders => {
            "JetStream does not answer: run nats-server with -js".into()
        }
        _ => format!("JetStream: {error}"),
    });
    let unreadable =
        |error| SinkError::Retry(format!("JetStream's answer cannot be read: {error}"));
    serde_json::from_slice(&answer.map_err(SinkError::Retry)?.payload).map_err(unreadable)
}

/// A row must not reach the server's own API, or anybody's replies.
fn check_subject(subject: Option<&str>) -> Result<&str, String> {
    let subject = subject.ok_or("its subject is NULL")?;
    let is_token = |token: &str| !["", "*", ">"].contains(&token);
    let is_plain = subject.len() <= SUBJECT_BYTES_MAX
        && subject.split('.').all(is_token)
        && !subject.contains(|c: char| c.is_whitespace() || c.is_control())
        && !subject.starts_with('$')
        && !subject.starts_with("_INBOX.");
    is_plain.then_some(subject).ok_or_else(|| {
        format!(
            "{:?} is no subject to publish on: that is words with dots between them, with no white \
             space, no wildcard and no leading $ or _INBOX, in at most {SUBJECT_BYTES_MAX} bytes",
            &subject[..subject.floor_char_boundary(80)]
        )
    })
}

pub struct Nats {
    client: Client,
    singles_left: usize,
    breaks: u32,
}

impl Nats {
    pub fn new(client: Client) -> Self {
        Self { client, singles_left: 0, breaks: 0 }
    }

    /// Sends some of them.
    pub async fn send(&mut self, messages: &[Message<'_>]) -> Sent {
        let window = if self.singles_left > 0 { 1 } else { WINDOW_MAX };
        self.singles_left = self.singles_left.saturating_sub(1);
        let inbox = self.client.new_inbox();
        let mut replies = match self.client.subscribe(format!("{inbox}.*")).await {
            Ok(replies) => replies,
            Err(error) => return (0, Some(Refusal::ForNow(error.to_string()))),
        };
        let (mut answers, mut bytes, mut unsent) = (Vec::new(), 0, None);
        for (index, message) in messages.iter().enumerate().take(window) {
            let previous = index.checked_sub(1).map(|before| messages[before].id.as_str());
            unsent = self.publish(message, previous, format!("{inbox}.{index}")).await.err();
            answers.extend(unsent.is_none().then_some(None));
            bytes += message.payload.map_or(0, str::len);
            if unsent.is_some() || bytes > WINDOW_BYTES_MAX {
                break;
            }
        }
        for taken in 0..answers.len() {
            while answers[taken].is_none()
                && let Ok(Some(reply)) = tokio::time::timeout(ANSWER_TIMEOUT, replies.next()).await
            {
                let index =
                    reply.subject.rsplit('.').next().and_then(|index| index.parse::<usize>().ok());
                let ack = match reply.status {
                    Some(StatusCode::NO_RESPONDERS) => Some(Ack::default()),
                    // A plain subscriber may answer too, in words of its own.
                    _ => serde_json::from_slice::<Ack>(&reply.payload)
                        .ok()
                        .filter(|ack| ack.seq > 0 || ack.error.is_some()),
                };
                if let Some(answer) = index.and_then(|index| answers.get_mut(index)) {
                    *answer = answer.take().or(ack);
                }
            }
            match answers[taken].take().unwrap_or_default() {
                Ack { error: None, seq: 1.. } => {}
                Ack { error: None, .. } => {
                    return (taken, Some(self.explain_silence(&messages[taken]).await));
                }
                Ack { error: Some(error), .. }
                    if error.err_code == WRONG_LAST_MESSAGE_ID && taken > 0 =>
                {
                    self.singles_left = SINGLES << self.breaks.min(20);
                    self.breaks = self.breaks.saturating_add(1);
                    return (taken, None);
                }
                Ack { error: Some(ApiError { code, description, .. }), .. } => {
                    let refusal = if code == 400 { Refusal::ForGood } else { Refusal::ForNow };
                    return (taken, Some(refusal(format!("JetStream says: {description}"))));
                }
            }
        }
        (answers.len(), unsent)
    }

    async fn publish(
        &self,
        message: &Message<'_>,
        previous: Option<&str>,
        reply: String,
    ) -> Result<(), Refusal> {
        let subject = check_subject(message.subject).map_err(Refusal::ForGood)?;
        let text = message.payload.unwrap_or_default();
        let bytea = text.strip_prefix("\\x").filter(|_| message.payload_kind == Kind::Bytea);
        let payload = bytea.and_then(|hex| hex::decode(hex).ok()).unwrap_or_else(|| text.into());
        let (key, mut headers) = (message.key.map(header_value), HeaderMap::new());
        let mut bytes = payload.len() + "NATS/1.0\r\n\r\n".len();
        for (name, value) in [
            ("Nats-Msg-Id", Some(message.id.as_str())),
            ("Nats-Expected-Last-Msg-Id", previous),
            ("Watchd-Key", key.as_deref()),
        ] {
            // Counted also where it is left out, so that a message fits wherever it is in a window.
            bytes += name.len() + value.map_or(message.id.len(), str::len) + ": \r\n".len();
            value.into_iter().for_each(|value| headers.insert(name, value));
        }
        let limit = self.client.max_payload();
        if bytes > limit {
            return Err(Refusal::ForGood(format!(
                "it has {bytes} bytes, and the server's max_payload is {limit}"
            )));
        }
        let published = self.client.publish_with_reply_and_headers(
            subject.to_owned(),
            reply,
            headers,
            Bytes::from(payload),
        );
        published.await.map_err(|error| Refusal::ForNow(error.to_string()))
    }

    async fn explain_silence(&self, message: &Message<'_>) -> Refusal {
        #[derive(Deserialize)]
        struct Names {
            total: u64,
            error: Option<ApiError>,
        }
        let subject = message.subject.unwrap_or_default();
        let filter = serde_json::json!({ "subject": subject });
        match call(&self.client, "$JS.API.STREAM.NAMES".into(), HeaderMap::new(), filter).await {
            Ok(Names { total: 0, error: None }) => Refusal::ForGood(format!(
                "no JetStream stream takes subject {subject:?}: create one that does"
            )),
            _ => {
                Refusal::ForNow(format!("JetStream has not acknowledged a message on {subject:?}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_can_be_no_command_wildcard_or_api_call() {
        assert!(check_subject(Some("orders.créé.a*b")).is_ok());
        for bad in
            ["", "a..b", "a.*", ">", "a b", "a\r\nPUB x 0", "$JS.API.STREAM.DELETE.x", "_INBOX.x"]
        {
            assert!(check_subject(Some(bad)).is_err(), "{bad}");
        }
    }
}
