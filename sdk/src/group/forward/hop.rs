//! How a forwarded request travels to another member, and what may travel in the clear.

use std::net::IpAddr;
use std::time::Duration;

use axum::BoxError;
use axum::body::Body;
use axum::http::{Request, Uri, Version};
use futures::FutureExt;
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;
use watchd_net::tls::{TlsClient, TrustedStream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A header or query parameter is a credential if its name, in letters alone, has one of these.
const CREDENTIAL_WORDS: [&str; 14] = [
    "accesskey",
    "apikey",
    "assertion",
    "auth",
    "bearer",
    "cookie",
    "credential",
    "jwt",
    "oidc",
    "passw",
    "secret",
    "session",
    "signature",
    "token",
];

type TlsConnector = BoxCloneSyncService<Uri, TokioIo<TrustedStream>, BoxError>;

#[derive(Clone)]
pub enum Hop {
    Plain(Clients<HttpConnector>),
    Tls(Clients<TlsConnector>),
}

/// A request goes on in the version in which it came, which every member is known to speak.
#[derive(Clone)]
pub struct Clients<C> {
    http1: Client<C, Body>,
    http2: Client<C, Body>,
}

impl<C: Connect + Clone + Send + Sync + 'static> Clients<C> {
    fn new(http1: C, http2: C) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new());
        Self { http1: builder.build(http1), http2: builder.http2_only(true).build(http2) }
    }

    fn send(&self, request: Request<Body>) -> ResponseFuture {
        let client = if request.version() == Version::HTTP_2 { &self.http2 } else { &self.http1 };
        client.request(request)
    }
}

fn tcp() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector.enforce_http(false);
    connector
}

impl Hop {
    pub fn plain() -> Self {
        Self::Plain(Clients::new(tcp(), tcp()))
    }

    pub fn tls(client: &TlsClient) -> Self {
        let connector = |protocol: &'static str| {
            let client = client.clone();
            BoxCloneSyncService::new(tower::service_fn(move |owner: Uri| {
                connect(client.clone(), owner, protocol).boxed()
            }))
        };
        Self::Tls(Clients::new(connector("http/1.1"), connector("h2")))
    }

    pub fn scheme(&self) -> &'static str {
        match self {
            Self::Plain(_) => "http",
            Self::Tls(_) => "https",
        }
    }

    /// Whether sending the request to its URI would put a credential on the network in the clear.
    pub fn would_expose(&self, request: &Request<Body>) -> bool {
        matches!(self, Self::Plain(_)) && !is_loopback(request.uri()) && has_credentials(request)
    }

    pub fn send(&self, request: Request<Body>) -> ResponseFuture {
        match self {
            Self::Plain(clients) => clients.send(request),
            Self::Tls(clients) => clients.send(request),
        }
    }
}

async fn connect(
    client: TlsClient,
    owner: Uri,
    protocol: &'static str,
) -> Result<TokioIo<TrustedStream>, BoxError> {
    let tcp = tcp().oneshot(owner).await?.into_inner();
    Ok(TokioIo::new(client.handshake(tcp, protocol).await?))
}

fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
}

fn has_credentials(request: &Request<Body>) -> bool {
    let query = request.uri().query().unwrap_or_default();
    let mut parameters = query.split('&').filter_map(|pair| Some(pair.split_once('=')?.0));
    let mut headers = request.headers().iter();
    headers.any(|(name, value)| value.is_sensitive() || names_credential(name.as_str()))
        || parameters.any(names_credential)
}

fn names_credential(name: &str) -> bool {
    // An `author` is none, though `authorization` begins with one.
    let name = name.to_ascii_lowercase().replace("authoriz", "auth").replace("author", "");
    let letters = name.replace(['-', '_', '.'], "");
    // kubectl puts that id on every request, for the logs.
    name != "kubectl-session" && CREDENTIAL_WORDS.iter().any(|word| letters.contains(word))
}
