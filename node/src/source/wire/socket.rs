//! Opens the socket under a session, with or without TLS as `sslmode` says.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::binding::{self, BindingMode};
use super::error::NOT_BOUND;
use super::tls::SslMode;
use super::{SourceConfig, SourceError};

/// Notices a silently dead link in 30 s, even under a query that is waiting.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(5))
    .with_retries(3);

/// A walsender sends each message by itself, and on loopback it does the receiver's share of TCP
/// too. Behind a small window its sends merge, and a backlog passes twice as fast. Across a network
/// the window has to cover the round trip, so there it is left to the kernel.
const LOOPBACK_WAL_WINDOW_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    Sql,
    Wal,
}

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

pub(super) type Socket = Box<dyn Io>;

/// A socket on which no session has begun.
pub(super) struct Channel {
    pub socket: Socket,
    /// What SCRAM can bind the login to, under TLS.
    pub end_point: Option<Vec<u8>>,
}

/// Opens a socket and logs in on it, within the deadline. `allow` and `prefer` may need two.
pub(super) async fn connect<T, F>(
    config: &SourceConfig,
    traffic: Traffic,
    log_in: impl Fn(Channel) -> F,
) -> Result<T, SourceError>
where
    F: Future<Output = Result<T, SourceError>>,
{
    let timeout = config.connect_timeout;
    tokio::time::timeout(timeout, negotiate(config, traffic, log_in)).await.unwrap_or_else(|_| {
        Err(unreachable(config, io::Error::other(format!("no answer in {timeout:?}"))))
    })
}

async fn negotiate<T, F>(
    config: &SourceConfig,
    traffic: Traffic,
    log_in: impl Fn(Channel) -> F,
) -> Result<T, SourceError>
where
    F: Future<Output = Result<T, SourceError>>,
{
    if let Some(path) = config.socket_path() {
        let unix = UnixStream::connect(path).await.map_err(|error| unreachable(config, error))?;
        return log_in(Channel { socket: Box::new(unix), end_point: None }).await;
    }
    let plain = |tcp: TcpStream| log_in(Channel { socket: Box::new(tcp), end_point: None });
    let encrypted = |tcp: TcpStream| async {
        let tls = config.tls.handshake(&config.host, tcp).await?;
        let certificate = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let end_point = certificate.and_then(|certificate| binding::end_point(certificate));
        log_in(Channel { socket: Box::new(tls), end_point }).await
    };

    let mut tcp = open_tcp(config, traffic).await?;
    match config.tls.mode {
        SslMode::Disable => plain(tcp).await,
        SslMode::Allow | SslMode::Prefer if config.channel_binding == BindingMode::Require => {
            match request_tls(config, &mut tcp).await? {
                true => encrypted(tcp).await,
                false => Err(SourceError::misconfigured(NOT_BOUND)),
            }
        }
        SslMode::Allow => match plain(tcp).await {
            Err(first) if first.is_login_refused() => {
                let mut tcp = open_tcp(config, traffic).await?;
                if !request_tls(config, &mut tcp).await? {
                    return Err(first);
                }
                encrypted(tcp).await.map_err(|second| first.followed_by("with TLS", second))
            }
            outcome => outcome,
        },
        SslMode::Prefer if !request_tls(config, &mut tcp).await? => plain(tcp).await,
        SslMode::Prefer => match encrypted(tcp).await {
            // With no SQLSTATE, it may be TLS itself that failed.
            Err(first) if first.is_login_refused() || first.code().is_none() => {
                let tcp = open_tcp(config, traffic).await?;
                plain(tcp).await.map_err(|second| first.followed_by("without TLS", second))
            }
            outcome => outcome,
        },
        _ if request_tls(config, &mut tcp).await? => encrypted(tcp).await,
        _ => Err(SourceError::misconfigured(format!(
            "PostgreSQL at {} does not offer TLS: set ssl = on there, or use sslmode=prefer",
            config.address()
        ))),
    }
}

async fn open_tcp(config: &SourceConfig, traffic: Traffic) -> Result<TcpStream, SourceError> {
    let tcp = TcpStream::connect((config.host.as_str(), config.port)).await;
    let tcp = tcp.map_err(|error| unreachable(config, error))?;
    tcp.set_nodelay(true)?;
    SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
    if traffic == Traffic::Wal && tcp.peer_addr()?.ip().is_loopback() {
        SockRef::from(&tcp).set_recv_buffer_size(LOOPBACK_WAL_WINDOW_BYTES)?;
    }
    Ok(tcp)
}

/// Returns whether the server agrees. Reads one byte only, so no plaintext can pass for TLS data.
async fn request_tls(config: &SourceConfig, tcp: &mut TcpStream) -> Result<bool, SourceError> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    tcp.write_all(&request).await?;
    match tcp.read_u8().await.map_err(|error| unreachable(config, error))? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        b'E' => Err(unreachable(config, io::Error::other("it could not start a session"))),
        _ => Err(SourceError::misconfigured(format!(
            "the server at {} is not PostgreSQL: check the host and port",
            config.address()
        ))),
    }
}

fn unreachable(config: &SourceConfig, error: io::Error) -> SourceError {
    SourceError::transient(format!(
        "cannot reach PostgreSQL at {}: {error}; check the host and port, and that it is running",
        config.address()
    ))
}
