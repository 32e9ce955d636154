//! A tower layer that takes each HTTP request to its key's owner.

mod hop;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::header::{CONNECTION, HeaderName, TRANSFER_ENCODING, UPGRADE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures::future::BoxFuture;
use tokio::time::{Instant, timeout, timeout_at};
use tower::{Layer, Service, ServiceExt};
use watchd_net::Backoff;
use watchd_net::tls::TlsClient;
use watchd_proto::Key;

use self::hop::Hop;
use super::{Group, Router};
use crate::{Error, KeyValues};

/// On a request that a member has passed on. It is never passed on again, so it cannot loop.
const FORWARDED: HeaderName = HeaderName::from_static("watchd-forwarded");
const CREDENTIALS_REFUSED: &str = "the request has credentials, and would reach the key's owner in \
    plain HTTP: give the forward layer `tls`, or `allow_cleartext_credentials`";
const PAUSE_MIN: Duration = Duration::from_millis(2);
const PAUSE_MAX: Duration = Duration::from_millis(200);

type KeyOf = Arc<dyn Fn(&Parts) -> Option<Key> + Send + Sync>;

/// Sends each request to the member that owns its key, from [`Group::forward_layer`].
///
/// A handler answers `421 Misdirected Request` when its read fails with [`Error::NotOwner`], as
/// returning that error does. The layer then asks again, wherever the key has gone. A request that
/// may have reached a member is repeated only if its method is idempotent.
///
/// Members advertise `HOST:PORT`. A forwarded request keeps its headers, and passes the other
/// member's own layers, so those check its credentials again.
///
/// Without [`tls`](Self::tls) members speak plain HTTP, and a request with credentials gets 502
/// rather than go to an address other than loopback. A credential is a header that is marked
/// sensitive, or a header or query parameter that is named like one: `Authorization`, `Cookie`,
/// `X-Api-Key`, `access_token` and the like. Paths and bodies are not looked at.
///
/// ```no_run
/// # use std::time::Duration;
/// # use watchd_sdk::Group;
/// # fn example(authz: Group<()>, routes: axum::Router) {
/// let layer = authz.forward_layer(|request| Some(request.headers.get("tenant")?.to_str().ok()?.to_owned()));
/// let app = routes.layer(layer.timeout(Duration::from_secs(5)).body_limit(64 << 10));
/// # }
/// ```
#[derive(Clone)]
pub struct ForwardLayer {
    router: Router,
    address: Arc<str>,
    key_of: KeyOf,
    timeout: Duration,
    body_bytes_max: usize,
    hop: Hop,
    allows_cleartext_credentials: bool,
}

/// The service that a [`ForwardLayer`] makes.
#[derive(Clone)]
pub struct Forward<S> {
    layer: Arc<ForwardLayer>,
    inner: S,
}

impl<V: Send + Sync + 'static> Group<V> {
    /// A layer for the outermost router of this member's HTTP server. `shard_key` finds a request's
    /// key. Requests that have none, or one that does not fit, stay here.
    ///
    /// ```no_run
    /// # fn example(authz: watchd_sdk::Group<()>, routes: axum::Router) {
    /// let tenant = |request: &axum::http::request::Parts| {
    ///     Some(request.uri.path().strip_prefix("/tenants/")?.split('/').next()?.to_owned())
    /// };
    /// let app = routes.layer(authz.forward_layer(tenant));
    /// # }
    /// ```
    pub fn forward_layer<K: Into<KeyValues>>(
        &self,
        shard_key: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> ForwardLayer {
        let codec = self.0.factory.tables.shard_key.clone();
        ForwardLayer {
            router: self.0.router.clone(),
            address: self.address().into(),
            key_of: Arc::new(move |request| codec.whole(&shard_key(request)?.into().0).ok()),
            timeout: Duration::from_secs(10),
            body_bytes_max: 2 << 20,
            hop: Hop::plain(),
            allows_cleartext_credentials: false,
        }
    }
}

impl ForwardLayer {
    /// How long to try for an owner's response before answering 503. The default is 10 s, which
    /// outlasts the expiry of an owner that has crashed.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// A body is kept so that it can be sent again. A larger one gets 413. The default is 2 MiB.
    pub fn body_limit(self, body_bytes_max: usize) -> Self {
        Self { body_bytes_max, ..self }
    }

    /// Forwards over HTTPS, which every member must serve at its advertised address. Their
    /// certificates all have the name `server_name`, such as their service's, and come from an
    /// authority in the PEM file `ca`, which is read again as it changes.
    ///
    /// ```no_run
    /// # fn example(layer: watchd_sdk::ForwardLayer) -> Result<(), watchd_sdk::Error> {
    /// let layer = layer.tls("/etc/authz/ca.crt", "authz.prod.svc")?;
    /// # Ok(()) }
    /// ```
    pub fn tls(self, ca: impl AsRef<Path>, server_name: &str) -> Result<Self, Error> {
        let client =
            TlsClient::new(ca.as_ref(), server_name).map_err(|bad| Error::Invalid(bad.0))?;
        Ok(Self { hop: Hop::tls(&client), ..self })
    }

    /// Forwards credentials between hosts in plain HTTP. It is for a network that encrypts by
    /// itself, as a service mesh does.
    pub fn allow_cleartext_credentials(self) -> Self {
        Self { allows_cleartext_credentials: true, ..self }
    }

    /// Sends the request to `owner`. `Err` gives the reason for a failure that is worth another try.
    async fn ask(
        &self,
        owner: &str,
        key: &Key,
        mut request: Request<Body>,
    ) -> Result<Response, String> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let Ok(uri) = Uri::builder()
            .scheme(self.hop.scheme())
            .authority(owner.trim_start_matches("http://"))
            .path_and_query(path)
            .build()
        else {
            return Ok((StatusCode::BAD_GATEWAY, "the key's owner does not advertise HOST:PORT\n")
                .into_response());
        };
        *request.uri_mut() = uri;
        strip_hop_headers(request.headers_mut());
        if !self.allows_cleartext_credentials && self.hop.would_expose(&request) {
            tracing::warn!("{CREDENTIALS_REFUSED}");
            let why = format!("{CREDENTIALS_REFUSED}\n");
            return Ok((StatusCode::BAD_GATEWAY, why).into_response());
        }
        request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1"));
        let may_repeat = request.method().is_idempotent();
        // An owner that hangs has lost the key once it is out of the group.
        let mut maps = self.router.maps.clone();
        let gone = async {
            _ = maps
                .wait_for(|map| {
                    map.as_ref().is_some_and(|map| {
                        map.members.values().all(|member| member.address != owner)
                            && map.server_of(&key.0).is_some()
                    })
                })
                .await
        };
        tokio::select! {
            sent = self.hop.send(request) => match sent {
                Ok(mut response) => {
                    strip_hop_headers(response.headers_mut());
                    Ok(response.map(Body::new))
                }
                Err(error) if may_repeat || error.is_connect() => {
                    Err(std::error::Error::source(&error).unwrap_or(&error).to_string())
                }
                Err(_) => Ok((StatusCode::BAD_GATEWAY, "the key's owner failed during the request\n").into_response()),
            },
            () = gone, if may_repeat => Err("it has left the group".into()),
        }
    }
}

fn strip_hop_headers(headers: &mut HeaderMap) {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<HeaderName> = listed
        .flat_map(|list| list.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    for name in named.into_iter().chain([CONNECTION, TRANSFER_ENCODING, UPGRADE]) {
        headers.remove(name);
    }
}

impl<S> Layer<S> for ForwardLayer {
    type Service = Forward<S>;

    fn layer(&self, inner: S) -> Forward<S> {
        Forward { layer: Arc::new(self.clone()), inner }
    }
}

impl<S> Forward<S>
where
    S: Service<Request<Body>, Response = Response, Error = Infallible, Future: Send> + Clone + Send,
{
    async fn deliver(mut self, key: Key, head: Parts, body: Bytes) -> Result<Response, Infallible> {
        let layer = &self.layer;
        let deadline = Instant::now() + layer.timeout;
        let mut backoff = Backoff::new(PAUSE_MIN, PAUSE_MAX);
        let mut maps = layer.router.maps.clone();
        loop {
            maps.mark_unchanged();
            let request = Request::from_parts(head.clone(), Body::from(body.clone()));
            let answer = match layer.router.owner_of(&key).filter(|owner| **owner != *layer.address)
            {
                None => Ok(self.inner.ready().await?.call(request).await?),
                Some(owner) => timeout_at(deadline, layer.ask(&owner, &key, request))
                    .await
                    .unwrap_or_else(|_| Err("no response".into())),
            };
            let problem = match answer {
                Ok(response) if response.status() != StatusCode::MISDIRECTED_REQUEST => {
                    return Ok(response);
                }
                Ok(_) => "the key keeps changing hands".into(),
                Err(problem) => problem,
            };
            if Instant::now() >= deadline {
                let why = format!(
                    "the key's owner has not answered within {:?}: {problem}\n",
                    layer.timeout
                );
                return Ok((StatusCode::SERVICE_UNAVAILABLE, why).into_response());
            }
            _ = timeout(backoff.next_pause(), maps.changed()).await;
        }
    }
}

impl<S> Service<Request<Body>> for Forward<S>
where
    S: Service<Request<Body>, Response = Response, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    /// The inner service is asked when a request turns out to be for it.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let this = self.clone();
        let (head, body) = request.into_parts();
        Box::pin(async move {
            let Some(key) =
                (this.layer.key_of)(&head).filter(|_| !head.headers.contains_key(FORWARDED))
            else {
                return this.inner.oneshot(Request::from_parts(head, body)).await;
            };
            let limit = this.layer.body_bytes_max;
            match to_bytes(body, limit).await {
                Ok(body) => this.deliver(key, head, body).await,
                Err(_) => Ok((
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("the body is cut short, or has more than {limit} bytes\n"),
                )
                    .into_response()),
            }
        })
    }
}

/// 421 for `NotOwner`, 400 for `Invalid`, 503 for what may pass, and otherwise 500.
/// Causes that can name rows or the cluster's insides are logged, not sent.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, text) = match &self {
            Error::Invalid(why) => {
                return (StatusCode::BAD_REQUEST, format!("{why}\n")).into_response();
            }
            Error::NotOwner { .. } => {
                return (StatusCode::MISDIRECTED_REQUEST, "another member owns the key\n")
                    .into_response();
            }
            Error::Stale(_) | Error::Unavailable(_) | Error::LeaseLapsed => {
                (StatusCode::SERVICE_UNAVAILABLE, "the answer cannot be proved now\n")
            }
            Error::Denied(_)
            | Error::BeyondHorizon { .. }
            | Error::Table { .. }
            | Error::Row(_)
            | Error::Application(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "the cache cannot answer for this key\n")
            }
        };
        tracing::warn!("a read failed: {self}");
        (status, text).into_response()
    }
}
