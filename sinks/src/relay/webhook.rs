//! Posting to a webhook, one message at a time, signed as Standard Webhooks are.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::percent_decode_str;
use reqwest::header::{CONTENT_TYPE, DATE, HeaderMap, RETRY_AFTER};
use reqwest::redirect::{Action, Attempt, Policy};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use sha2::Sha256;
use tokio::time::{Instant, sleep_until, timeout};
use watchd_net::TextFile;
use watchd_proto::faults::wall_clock;
use watchd_proto::micros_of;
use watchd_proto::pb::Kind;
use watchd_sdk::sink::SinkError;

use super::broker::{Broker, Publisher};
use super::message::{Contents, Message, SendError, Sent};
use crate::stop;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_AFTER_MAX: Duration = Duration::from_secs(60);
/// An answer's body is read only so that the connection can be used again.
const BODY_BYTES_MAX: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Endpoint {
    url: Url,
    signer: Option<Hmac<Sha256>>,
    client: Client,
}

fn signer(secret: &str) -> Result<Hmac<Sha256>, SinkError> {
    let secret = match secret.strip_prefix("file:") {
        Some(path) => TextFile::read(path.as_ref()).map_err(stop)?.text.trim().to_owned(),
        None => secret.to_owned(),
    };
    let key = match secret.strip_prefix("whsec_") {
        Some(encoded) => STANDARD
            .decode(encoded)
            .map_err(|_| stop("what follows whsec_ in --webhook-secret is not base64"))?,
        None => secret.into_bytes(),
    };
    if key.is_empty() {
        return Err(stop("--webhook-secret is empty"));
    }
    Hmac::new_from_slice(&key).map_err(stop)
}

/// Follows only to the same URL with a final slash more or less, as web frameworks ask.
/// Any other redirect could turn the POST into a GET, or end at a login page that answers 200.
fn redirect(attempt: Attempt<'_>) -> Action {
    let keeps_the_post = matches!(attempt.status().as_u16(), 307 | 308);
    let without_slash = |url: &Url| (url.origin(), url.path().trim_end_matches('/').to_owned());
    match attempt.previous() {
        [first] if keeps_the_post && without_slash(first) == without_slash(attempt.url()) => {
            attempt.follow()
        }
        _ => attempt.stop(),
    }
}

/// With its causes, and without the URL, whose path may be a secret.
fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

fn client_for(url: &Url) -> Result<Client, SinkError> {
    watchd_net::tls::install_default_provider();
    let builder =
        || Client::builder().user_agent("watchd").referer(false).redirect(Policy::custom(redirect));
    match builder().build() {
        // Plain HTTP must work on a host that has no certificate authorities.
        Err(_) if url.scheme() == "http" => builder().tls_certs_only([]).build(),
        built => built,
    }
    .map_err(|error| {
        stop(format!("{}: install certificate authorities, or set SSL_CERT_FILE", explain(error)))
    })
}

/// A date counts from the answer's own, since the two clocks may differ.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let pause = match text(RETRY_AFTER)?.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(now)).ok()?,
    };
    Some(pause.min(RETRY_AFTER_MAX))
}

async fn drain(mut response: Response) {
    let mut bytes = 0;
    while bytes < BODY_BYTES_MAX
        && let Ok(Some(chunk)) = response.chunk().await
    {
        bytes += chunk.len();
    }
}

impl Endpoint {
    pub fn parse(url: &str, secret: Option<&str>) -> Result<Self, SinkError> {
        let url = Url::parse(url).map_err(|error| {
            stop(format!(
                "a webhook's URL is http[s]://[USER:PASSWORD@]HOST[:PORT]/PATH, with any / ? or # \
                 in the password percent-encoded: {error}"
            ))
        })?;
        // The library would send an empty one.
        if percent_decode_str(url.password().unwrap_or_default()).decode_utf8().is_err() {
            return Err(stop(
                "the password in the webhook's URL is not UTF-8: write `%25` for `%`",
            ));
        }
        Ok(Self { signer: secret.map(signer).transpose()?, client: client_for(&url)?, url })
    }

    pub fn user(&self) -> &str {
        self.url.username()
    }

    /// With no credentials, and no path, which may be a secret.
    fn shown(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// Subject and key are in the body, so that the signature covers them.
    fn request(&self, message: &Message<'_>) -> RequestBuilder {
        let quoted = |text: Option<&str>| serde_json::Value::from(text).to_string();
        let Contents { subject, key, payload, .. } = message.contents;
        let id = &message.id;
        let json = payload.filter(|_| message.payload_kind == Kind::Json);
        let body = format!(
            r#"{{"id":{},"subject":{},"key":{},"payload":{}}}"#,
            quoted(Some(message.row_id().as_ref().unwrap_or(id))),
            quoted(subject),
            quoted(key),
            json.map_or_else(|| quoted(payload), str::to_owned)
        );
        let timestamp = micros_of(wall_clock()) / 1_000_000;
        let mut request = (self.client.post(self.url.clone()))
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp);
        if let Some(signer) = self.signer.clone() {
            let signed = signer.chain_update(format!("{id}.{timestamp}.")).chain_update(&body);
            let signature = STANDARD.encode(signed.finalize().into_bytes());
            request = request.header("webhook-signature", format!("v1,{signature}"));
        }
        request.body(body)
    }

    fn classify(&self, status: StatusCode) -> Result<(), SendError> {
        let answer = || format!("{} answers {status}", self.shown());
        let of_all = |advice: &str| SendError::Fatal(format!("{}: {advice}", answer()));
        Err(match status.as_u16() {
            200..=299 => return Ok(()),
            300..=399 => of_all(
                "if it redirects to a login, check the credentials, and otherwise give --into the new URL",
            ),
            401 => of_all("check --webhook-secret, and the user and password in the URL"),
            405 => of_all("check that --into is a URL that takes a POST"),
            407 => of_all("put the proxy's user and password in http_proxy or all_proxy"),
            408 | 425 | 429 | 500.. => SendError::Transient(answer()),
            _ => SendError::Rejected(answer()),
        })
    }
}

pub struct Webhook {
    endpoint: Arc<Endpoint>,
    not_before: Option<Instant>,
}

#[async_trait]
impl Broker for Arc<Endpoint> {
    async fn connect(&self, _: &str, _: bool) -> Result<Box<dyn Publisher>, SinkError> {
        Ok(Box::new(Webhook::new(self.clone())))
    }

    /// Small, because a webhook is slow and a restart repeats what was sent since the last commit.
    fn batch_size(&self) -> usize {
        64
    }

    fn needs_subject(&self) -> bool {
        false
    }

    fn keeps_cursor(&self) -> bool {
        false
    }
}

#[async_trait]
impl Publisher for Webhook {
    async fn send(&mut self, messages: &[Message<'_>]) -> Sent {
        self.post(&messages[0]).await.map(|()| 1)
    }
}

impl Webhook {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { endpoint, not_before: None }
    }

    async fn post(&mut self, message: &Message<'_>) -> Result<(), SendError> {
        if let Some(instant) = self.not_before.take() {
            sleep_until(instant).await;
        }
        let endpoint = &self.endpoint;
        let failed =
            |why| SendError::Transient(format!("cannot post to {}: {why}", endpoint.shown()));
        let response = timeout(ANSWER_TIMEOUT, endpoint.request(message).send())
            .await
            .map_err(|_| failed(format!("it has not answered in {ANSWER_TIMEOUT:?}")))?
            .map_err(|error| failed(explain(error)))?;
        let outcome = endpoint.classify(response.status());
        if let Err(SendError::Transient(_)) = outcome {
            let pause = retry_after(response.headers(), wall_clock());
            self.not_before = pause.map(|pause| Instant::now() + pause);
        }
        _ = timeout(BODY_TIMEOUT, drain(response)).await;
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_by_the_servers_clock() {
        let noon = "Tue, 03 Mar 2026 12:00:00 GMT";
        let now = httpdate::parse_http_date(noon).unwrap();
        for (after, date, seconds) in [
            ("7", None, Some(7)),
            ("86400", None, Some(60)),
            ("Tue, 03 Mar 2026 12:00:09 GMT", None, Some(9)),
            ("Tuesday, 03-Mar-26 12:00:09 GMT", None, Some(9)),
            ("Tue, 03 Mar 2026 09:00:05 GMT", Some("Tue, 03 Mar 2026 09:00:00 GMT"), Some(5)),
            ("Tue, 03 Mar 2026 11:00:00 GMT", None, None),
            ("soon", None, None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(RETRY_AFTER, after.parse().unwrap());
            headers.extend(date.map(|date: &str| (DATE, date.parse().unwrap())));
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{after}");
        }
    }
}
