//! Posting to a webhook, one message at a time, signed as Standard Webhooks are.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_rustls::TlsConnector;
use watchd_proto::faults::wall_clock;
use watchd_proto::micros_of;
use watchd_proto::pb::Kind;
use watchd_sdk::BoxError;
use watchd_sdk::sink::SinkError;

use super::message::{Message, Refusal, Sent};
use crate::{inline_or_file, stop};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_AFTER_MAX: Duration = Duration::from_secs(60);
/// An answer's body is read only so that the connection can be used again.
const BODY_BYTES_MAX: usize = 64 << 10;

type Sender = SendRequest<Full<Bytes>>;

#[derive(Clone)]
pub struct Endpoint {
    uri: Uri,
    secret: Option<Vec<u8>>,
    tls: Option<TlsConnector>,
}

fn signing_key(secret: &str) -> Result<Vec<u8>, SinkError> {
    let secret = inline_or_file(secret)?;
    let key = match secret.strip_prefix("whsec_") {
        Some(encoded) => STANDARD
            .decode(encoded)
            .map_err(|_| stop("what follows whsec_ in --webhook-secret is not base64"))?,
        None => secret.into_bytes(),
    };
    if key.is_empty() { Err(stop("--webhook-secret is empty")) } else { Ok(key) }
}

fn system_tls() -> Result<TlsConnector, SinkError> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        return Err(stop("found no certificate authorities: install them, or set SSL_CERT_FILE"));
    }
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    Ok(Arc::new(config.map_err(stop)?.with_root_certificates(roots).with_no_client_auth()).into())
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<Sender, BoxError> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

impl Endpoint {
    pub fn parse(url: &str, secret: Option<&str>) -> Result<Self, SinkError> {
        let uri =
            url.parse::<Uri>().ok().filter(|uri| uri.host().is_some_and(|host| !host.is_empty()));
        let uri = uri.ok_or_else(|| stop("a webhook's URL is http[s]://HOST[:PORT]/PATH"))?;
        if uri.authority().is_some_and(|authority| authority.as_str().contains('@')) {
            return Err(stop(
                "a webhook's URL takes no user or password: sign with --webhook-secret",
            ));
        }
        let tls = (uri.scheme_str() == Some("https")).then(system_tls).transpose()?;
        Ok(Self { uri, secret: secret.map(signing_key).transpose()?, tls })
    }

    fn authority(&self) -> &str {
        self.uri.authority().map_or("", |authority| authority.as_str())
    }

    /// With no path, which may be a secret.
    fn shown(&self) -> String {
        format!("{}://{}", self.uri.scheme_str().unwrap_or_default(), self.authority())
    }

    async fn connect(&self) -> Result<Sender, BoxError> {
        let host = self.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = self.uri.port_u16().unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let tcp = TcpStream::connect((host, port)).await?;
        tcp.set_nodelay(true)?;
        match &self.tls {
            Some(tls) => speak_http(tls.connect(host.to_owned().try_into()?, tcp).await?).await,
            None => speak_http(tcp).await,
        }
    }

    /// Subject and key are in the body, so that the signature covers them.
    fn request(&self, message: &Message<'_>) -> Result<Request<Full<Bytes>>, BoxError> {
        let quoted = |text: Option<&str>| serde_json::Value::from(text).to_string();
        let Message { id, subject, key, payload, payload_kind, .. } = message;
        let json = payload.filter(|_| *payload_kind == Kind::Json);
        let body = format!(
            r#"{{"id":{},"subject":{},"key":{},"payload":{}}}"#,
            quoted(Some(id)),
            quoted(*subject),
            quoted(*key),
            json.map_or_else(|| quoted(*payload), str::to_owned)
        );
        let timestamp = micros_of(wall_clock()) / 1_000_000;
        let mut request =
            Request::post(self.uri.path_and_query().map_or("/", |path| path.as_str()))
                .header("host", self.authority())
                .header("content-type", "application/json")
                .header("user-agent", "watchd")
                .header("webhook-id", id)
                .header("webhook-timestamp", timestamp);
        if let Some(secret) = &self.secret {
            let mac = Hmac::<sha2::Sha256>::new_from_slice(secret)?;
            let signature =
                mac.chain_update(format!("{id}.{timestamp}.")).chain_update(&body).finalize();
            request = request.header(
                "webhook-signature",
                format!("v1,{}", STANDARD.encode(signature.into_bytes())),
            );
        }
        Ok(request.body(body.into())?)
    }
}

pub struct Webhook {
    endpoint: Endpoint,
    idle: Option<Sender>,
    not_before: Instant,
}

impl Webhook {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, idle: None, not_before: Instant::now() }
    }

    /// Sends the first of them.
    pub async fn send(&mut self, messages: &[Message<'_>]) -> Sent {
        if self.not_before > Instant::now() {
            tokio::time::sleep_until(self.not_before).await;
        }
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, self.post(&messages[0])).await;
        let shown = self.endpoint.shown();
        let refusal = match answer {
            Ok(Ok(status)) if status.is_success() => return (1, None),
            Ok(Ok(status)) if matches!(status.as_u16(), 408 | 425 | 429 | 500..) => {
                Refusal::ForNow(format!("{shown} answers {status}"))
            }
            Ok(Ok(status)) => Refusal::ForGood(format!("{shown} answers {status}")),
            Ok(Err(error)) => Refusal::ForNow(format!("cannot post to {shown}: {error}")),
            Err(_) => Refusal::ForNow(format!("{shown} has not answered in {ANSWER_TIMEOUT:?}")),
        };
        (0, Some(refusal))
    }

    async fn post(&mut self, message: &Message<'_>) -> Result<hyper::StatusCode, BoxError> {
        let mut idle = self.idle.take();
        if let Some(sender) = &mut idle
            && sender.ready().await.is_err()
        {
            idle = None;
        }
        let mut sender = match idle {
            Some(sender) => sender,
            None => self.endpoint.connect().await?,
        };
        let (head, body) = sender.send_request(self.endpoint.request(message)?).await?.into_parts();
        let seconds =
            head.headers.get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        if let Some(seconds) = seconds.filter(|_| !head.status.is_success()) {
            self.not_before = Instant::now() + RETRY_AFTER_MAX.min(Duration::from_secs(seconds));
        }
        self.idle = Limited::new(body, BODY_BYTES_MAX).collect().await.is_ok().then_some(sender);
        Ok(head.status)
    }
}
