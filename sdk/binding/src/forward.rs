//! Takes an HTTP request to its key's owner, with the Rust SDK's layer. The host is its inner service.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};
use tower::{Layer, ServiceExt, service_fn};
use watchd_sdk::{ForwardLayer, KeyValues};

use crate::handle::{Handle, Parent};
use crate::options::{ForwardOptions, duration, parse};
use crate::{Failure, Result, Stream, Value};

pub struct Forwarder(Handle<ForwardLayer>);

/// Each character of its text stands for one byte, as in Latin-1.
#[derive(Deserialize)]
struct Head {
    key: Vec<String>,
    method: String,
    target: String,
    headers: Vec<(String, String)>,
}

fn bytes_of(text: &str) -> Vec<u8> {
    text.chars().map(|it| it as u8).collect()
}

pub fn key_of(request: &Parts) -> Option<KeyValues> {
    request.extensions.get().cloned()
}

impl Forwarder {
    pub(crate) fn new(parent: &Parent, layer: ForwardLayer, given: ForwardOptions) -> Result<Self> {
        // The host has read the body, under a limit of its own.
        let mut layer = layer.body_limit(usize::MAX);
        if let Some(seconds) = given.timeout {
            layer = layer.timeout(duration("timeout", seconds)?);
        }
        if given.allow_cleartext_credentials {
            layer = layer.allow_cleartext_credentials();
        }
        layer = match (given.tls_ca, given.server_name) {
            (Some(ca), Some(name)) => layer.tls(ca, &name)?,
            (None, None) => layer,
            _ => return Err(Failure::invalid("TLS needs both an authority and a server name")),
        };
        Ok(Self(parent.open(layer)))
    }

    /// Gives `"local"` each time that the host should handle the request. Ask for more only if that
    /// finds it not to be the owner. Otherwise it gives a response's head, and then its body in parts.
    pub fn deliver(&self, head: &str, body: Vec<u8>) -> Result<Stream> {
        let Head { key, method, target, headers } = parse(head)?;
        let mut request = Request::builder().method(&*method).uri(bytes_of(&target));
        for (name, value) in headers {
            request = request.header(name, bytes_of(&value));
        }
        let request = request.extension(KeyValues::from(key)).body(Body::from(body));
        let request =
            request.map_err(|error| Failure::invalid(format!("in the request: {error}")))?;

        let (asks, asked) = mpsc::channel(1);
        let host = service_fn(move |_: Request<Body>| {
            let asks = asks.clone();
            async move {
                let (turn, turn_ended) = oneshot::channel::<()>();
                _ = asks.send(turn).await;
                _ = turn_ended.await;
                let refusal = (StatusCode::MISDIRECTED_REQUEST, "another member owns the key\n");
                Ok::<_, Infallible>(refusal.into_response())
            }
        });
        let turns = stream::unfold((asked, None), async |(mut asked, last_turn)| {
            drop::<Option<oneshot::Sender<()>>>(last_turn);
            let turn = asked.recv().await?;
            Some((Ok("local".into()), (asked, Some(turn))))
        });
        let response = self.0.get()?.layer(host).oneshot(request);
        let parts = response.map(|Ok(response)| parts_of(response)).flatten_stream();
        Ok(Stream::new(&self.0.as_parent()?, stream::select(turns, parts)))
    }
}

fn parts_of(response: Response) -> impl futures::Stream<Item = Result<Value>> {
    let headers = response.headers().iter().map(|(name, value)| {
        let value = String::from_iter(value.as_bytes().iter().copied().map(char::from));
        Value::list([name.to_string(), value])
    });
    let status = Value::Integer(response.status().as_u16().into());
    let head = Value::Record(vec![("status", status), ("headers", Value::list(headers))]);
    let broken =
        |error| Failure::new("Unavailable", format!("the owner's response broke: {error}"));
    let body = response.into_body().into_data_stream().map_ok(Value::Bytes).map_err(broken);
    stream::iter([Ok(head)]).chain(body)
}
