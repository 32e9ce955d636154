//! Connections: how many, who is at the other end, and how long one may stay unauthenticated.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use hyper::Request;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use super::authorizer::{Authorizer, Peer};
use super::stalls;
use crate::tls::{TrustedStream, member_name};

const CONNECTIONS_MAX: u64 = 100_000;
const STREAMS_PER_CONNECTION_MAX: u32 = 65_536;
/// Over HTTP/2. It holds the longest URL, or the longest cursor that any release has written.
const HEADERS_BYTES_MAX: u32 = 256 << 10;
/// A connection on which no credentials have been accepted by now is closed.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(30);
/// Long, because a paused client costs little and a dropped one must reconnect.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// The first byte of every TLS connection.
const TLS_HANDSHAKE: u8 = 22;

pub async fn run(listener: TcpListener, authorizer: Arc<Authorizer>, router: Router) -> Infallible {
    // The rest of the descriptors are the store's, which cannot go on without them.
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let permits = Arc::new(Semaphore::new(CONNECTIONS_MAX.min(descriptors / 4 * 3) as usize));
    loop {
        let Ok((tcp, from)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(permit) = permits.clone().try_acquire_owned() else {
            authorizer.count_refusal(tonic::Code::ResourceExhausted);
            continue;
        };
        let is_authenticated = Arc::new(AtomicBool::new(!authorizer.security.authenticates()));
        let connection =
            Connection { authorizer: authorizer.clone(), router: router.clone(), is_authenticated };
        tokio::spawn(async move {
            let _permit = permit;
            tokio::select! {
                ended = stalls::cuttable(connection.open(tcp)) => tracing::trace!(%from, ?ended, "a connection has ended"),
                () = connection.authentication_deadline() => {}
            }
        });
    }
}

#[derive(Clone)]
struct Connection {
    authorizer: Arc<Authorizer>,
    router: Router,
    is_authenticated: Arc<AtomicBool>,
}

impl Connection {
    async fn authentication_deadline(&self) {
        tokio::time::sleep(AUTHENTICATION_TIMEOUT).await;
        if self.is_authenticated.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    }

    async fn open(&self, tcp: TcpStream) -> io::Result<()> {
        tcp.set_nodelay(true)?;
        let Some(files) = &self.authorizer.security.tls else {
            return self.serve(tcp, Peer::Member).await;
        };
        let mut first = [0];
        tcp.peek(&mut first).await?;
        let tls = files.current();
        let Some(own) = tls.member.as_ref().filter(|_| first == [TLS_HANDSHAKE]) else {
            return self.serve(tcp, Peer::Unencrypted).await;
        };
        let stream = TlsAcceptor::from(own.server.clone()).accept(tcp).await?;
        let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let is_member = shown.and_then(member_name).is_some_and(|name| name == own.name);
        let stream = TrustedStream::new(stream, files.clone(), tls.clone());
        self.serve(stream, if is_member { Peer::Member } else { Peer::Client }).await
    }

    async fn serve(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: Peer,
    ) -> io::Result<()> {
        let this = self.clone();
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let mut request = request.map(Body::new);
            let router = this.router.clone();
            let track = this.authorizer.stalls.tracker(request.uri().path());
            let admission = this.authorizer.admit(peer, &mut request);
            this.is_authenticated.fetch_or(
                admission.as_ref().is_ok_and(|admission| admission.is_authenticated),
                Ordering::Relaxed,
            );
            async move {
                let answer = match admission {
                    Ok(admission) => router
                        .oneshot(request)
                        .await
                        .map(|answer| admission.finish(answer).map(track)),
                    Err(refusal) => Ok(*refusal),
                };
                answer.map(super::protocol::add_own_header)
            }
        });
        let mut http = Builder::new(stalls::Executor);
        http.http1().timer(TokioTimer::new());
        http.http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(STREAMS_PER_CONNECTION_MAX)
            .max_header_list_size(HEADERS_BYTES_MAX)
            // It counts over a connection's life, and ours live for months.
            .max_local_error_reset_streams(None)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL);
        http.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
    }
}
