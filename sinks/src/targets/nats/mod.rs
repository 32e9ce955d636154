//! The connection to NATS, and calls of JetStream's API.

mod bucket;
mod envelope;
mod ingest;
mod publisher;
mod relay;
mod streams;

use std::sync::Arc;
use std::time::Duration;

use async_nats::{
    Client, ConnectErrorKind, ConnectOptions, Event, HeaderMap, RequestErrorKind, ServerAddr,
};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use watchd_sdk::sink::SinkError;

use super::{Options, Target};
use crate::stop;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const STREAM_NOT_FOUND: u32 = 10059;
const NO_MESSAGE_FOUND: u32 = 10037;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ApiError {
    code: u16,
    err_code: u32,
    description: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ack {
    stream: String,
    seq: u64,
    /// The stream has a message with this id, at `seq`, and has not stored this one.
    duplicate: bool,
    /// How many messages the batch had.
    count: usize,
    error: Option<ApiError>,
}

/// The answer to a request for one message.
#[derive(Deserialize)]
struct MessageResponse {
    message: Option<StoredMessage>,
    error: Option<ApiError>,
}

/// Its headers and data are base64.
#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredMessage {
    seq: u64,
    hdrs: String,
    data: String,
}

pub fn parse(url: &str, _: &Options) -> Result<Target, SinkError> {
    let servers = Arc::new(Servers::parse(url)?);
    Ok(Target {
        kind: "NATS",
        shown: servers.shown(),
        user: servers.user().to_owned(),
        broker: Some(servers.clone()),
        store: None,
        logs: Some(servers),
    })
}

struct Servers {
    /// Without credentials, since the library logs addresses.
    addresses: Vec<ServerAddr>,
    /// From the first URL: a user and a password, or a token.
    login: (String, Option<String>),
}

impl Servers {
    fn parse(urls: &str) -> Result<Self, SinkError> {
        let unusable = || {
            stop(
                "a NATS URL is nats://[USER:PASSWORD@]HOST:PORT, or several with commas. \
                 Percent-encode any , / ? or # in the password",
            )
        };
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut logins = Vec::new();
        let mut addresses = Vec::new();
        for text in urls.split(',') {
            let mut url = text.parse::<ServerAddr>().map_err(|_| unusable())?.into_inner();
            // Part of a password would be taken for the host, and shown.
            if url.path().len() > 1 || url.query().or(url.fragment()).is_some() {
                return Err(unusable());
            }
            logins.push((decode(url.username()), url.password().map(decode)));
            url.set_password(None).and(url.set_username("")).map_err(|()| unusable())?;
            addresses.push(ServerAddr::from_url(url).map_err(|_| unusable())?);
        }
        Ok(Self { addresses, login: logins.swap_remove(0) })
    }

    /// Empty if the login is a token, which names no user.
    fn user(&self) -> &str {
        if self.login.1.is_some() { &self.login.0 } else { "" }
    }

    /// The URLs without credentials.
    fn shown(&self) -> String {
        let shown = |server: &ServerAddr| format!("nats://{}:{}", server.host(), server.port());
        Vec::from_iter(self.addresses.iter().map(shown)).join(",")
    }

    async fn client(&self) -> Result<Client, SinkError> {
        let options = ConnectOptions::new()
            .name("watchd")
            .request_timeout(Some(ANSWER_TIMEOUT))
            // A publish that the user may not make gets no other answer.
            .event_callback(|event| async move {
                if let Event::ServerError(error) = event {
                    tracing::warn!("NATS says: {error}");
                }
            });
        let options = match self.login.clone() {
            (user, Some(password)) => options.user_and_password(user, password),
            (token, None) if !token.is_empty() => options.token(token),
            _ => options,
        };
        options.connect(&self.addresses[..]).await.map_err(|error| {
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
async fn call<T: DeserializeOwned>(
    client: &Client,
    subject: String,
    headers: HeaderMap,
    body: serde_json::Value,
) -> Result<T, SinkError> {
    let answer = client.request_with_headers(subject, headers, body.to_string().into()).await;
    let answer = answer.map_err(|error| match error.kind() {
        RequestErrorKind::NoResponders => {
            "JetStream does not answer: it has no leader yet, or nats-server runs without -js"
                .into()
        }
        _ => format!("JetStream: {error}"),
    });
    let unreadable =
        |error| SinkError::Retry(format!("JetStream's answer cannot be read: {error}"));
    serde_json::from_slice(&answer.map_err(SinkError::Retry)?.payload).map_err(unreadable)
}
