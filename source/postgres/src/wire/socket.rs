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
use super::parameters::ResolvedParameters;
use super::tls::{CERTIFICATE_UNUSED, SslMode};
use super::{ConnectionConfig, PostgresError};

/// Together these notice a silently dead link in 30 s, even under a query that is waiting.
const KEEPALIVE_IDLE_SECONDS: u32 = 15;
const KEEPALIVE_INTERVAL_SECONDS: u32 = 5;
const KEEPALIVE_COUNT: u32 = 3;

/// A walsender sends each message by itself, and on loopback it does the receiver's share of TCP
/// too. Behind a small window its sends merge, and a backlog passes twice as fast. Across a network
/// the window has to cover the round trip, so there it is left to the kernel.
const LOOPBACK_WAL_WINDOW_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    Sql,
    Wal,
}

/// libpq's `keepalives*` and `tcp_user_timeout`.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct TcpOptions {
    keepalives: bool,
    idle_seconds: u32,
    interval_seconds: u32,
    count: u32,
    user_timeout_millis: Option<u32>,
}

impl TcpOptions {
    pub fn new(given: &ResolvedParameters) -> Result<Self, PostgresError> {
        // Zero asks for the default.
        let positive = |name| {
            let number = given.number(name)?.filter(|number| *number > 0);
            Ok::<_, PostgresError>(number.map(i32::unsigned_abs))
        };
        Ok(Self {
            keepalives: given.number("keepalives")? != Some(0),
            idle_seconds: positive("keepalives_idle")?.unwrap_or(KEEPALIVE_IDLE_SECONDS),
            interval_seconds: positive("keepalives_interval")?
                .unwrap_or(KEEPALIVE_INTERVAL_SECONDS),
            count: positive("keepalives_count")?.unwrap_or(KEEPALIVE_COUNT),
            user_timeout_millis: positive("tcp_user_timeout")?,
        })
    }

    fn apply(&self, socket: &SockRef<'_>) -> io::Result<()> {
        if self.keepalives {
            let keepalive = TcpKeepalive::new()
                .with_time(Duration::from_secs(self.idle_seconds.into()))
                .with_interval(Duration::from_secs(self.interval_seconds.into()))
                .with_retries(self.count);
            socket.set_tcp_keepalive(&keepalive)?;
        }
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(
            self.user_timeout_millis.map(|it| Duration::from_millis(it.into())),
        )?;
        Ok(())
    }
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
    config: &ConnectionConfig,
    traffic: Traffic,
    log_in: impl Fn(Channel) -> F,
) -> Result<T, PostgresError>
where
    F: Future<Output = Result<T, PostgresError>>,
{
    let timeout = config.connect_timeout;
    tokio::time::timeout(timeout, negotiate(config, traffic, log_in)).await.unwrap_or_else(|_| {
        Err(unreachable(config, io::Error::other(format!("no answer in {timeout:?}"))))
    })
}

async fn negotiate<T, F>(
    config: &ConnectionConfig,
    traffic: Traffic,
    log_in: impl Fn(Channel) -> F,
) -> Result<T, PostgresError>
where
    F: Future<Output = Result<T, PostgresError>>,
{
    let log_in = |socket: Socket, end_point| match &config.login_methods {
        Some(methods) => log_in(Channel { socket: methods.enforce(socket), end_point }),
        None => log_in(Channel { socket, end_point }),
    };
    let unix_path = config.host.socket_path();
    if config.tls.needs_identity && (unix_path.is_some() || config.tls.mode == SslMode::Disable) {
        return Err(PostgresError::misconfigured(CERTIFICATE_UNUSED));
    }
    if let Some(path) = unix_path {
        let unix = open_unix(config, path).await?;
        return log_in(Box::new(unix), None).await;
    }
    let plain = |tcp: TcpStream| log_in(Box::new(tcp), None);
    let encrypted = |tcp: TcpStream| async {
        let tls = config.tls.handshake(&config.host.name, tcp).await?;
        let certificate = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let end_point = certificate.and_then(|certificate| binding::end_point(certificate));
        log_in(Box::new(tls), end_point).await
    };

    let mut tcp = open_tcp(config, traffic).await?;
    match config.tls.mode {
        SslMode::Disable => plain(tcp).await,
        SslMode::Allow | SslMode::Prefer if config.channel_binding == BindingMode::Require => {
            match request_tls(config, &mut tcp).await? {
                true => encrypted(tcp).await,
                false => Err(PostgresError::misconfigured(NOT_BOUND)),
            }
        }
        SslMode::Allow | SslMode::Prefer if config.tls.needs_identity => {
            match request_tls(config, &mut tcp).await? {
                true => encrypted(tcp).await,
                false => Err(PostgresError::misconfigured(CERTIFICATE_UNUSED)),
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
        _ if config.tls.direct => encrypted(tcp).await.map_err(|error| {
            let hint = "sslnegotiation=direct needs PostgreSQL 17 or later";
            match error.code().is_some() || error.is_misconfiguration() {
                true => error,
                false => PostgresError::transient(format!("{error}; {hint}")),
            }
        }),
        _ if request_tls(config, &mut tcp).await? => encrypted(tcp).await,
        _ => Err(PostgresError::misconfigured(format!(
            "PostgreSQL at {} does not offer TLS: set ssl = on there, or use sslmode=prefer",
            config.address()
        ))),
    }
}

async fn open_unix(config: &ConnectionConfig, path: String) -> Result<UnixStream, PostgresError> {
    let path = path.strip_prefix('@').map_or(path.clone(), |name| format!("\0{name}"));
    let unix = UnixStream::connect(path).await.map_err(|error| unreachable(config, error))?;
    if let Some(wanted) = &config.peer_user {
        let uid = unix.peer_cred()?.uid();
        if uid_of(wanted)? != Some(uid) {
            return Err(PostgresError::misconfigured(format!(
                "the server at {} runs as user {uid}, and in /etc/passwd that is not {wanted}, \
                 which requirepeer names: check who has that socket",
                config.address()
            )));
        }
    }
    Ok(unix)
}

fn uid_of(user: &str) -> io::Result<Option<u32>> {
    let users = std::fs::read("/etc/passwd")?;
    let uid =
        |line: &str| line.strip_prefix(user)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok();
    Ok(String::from_utf8_lossy(&users).lines().find_map(uid))
}

async fn open_tcp(config: &ConnectionConfig, traffic: Traffic) -> Result<TcpStream, PostgresError> {
    let tcp = TcpStream::connect((config.host.target(), config.host.port)).await;
    let tcp = tcp.map_err(|error| unreachable(config, error))?;
    tcp.set_nodelay(true)?;
    config.tcp.apply(&SockRef::from(&tcp)).map_err(|error| {
        PostgresError::misconfigured(format!(
            "the system refuses a `keepalives_*` value: {error}; lower it"
        ))
    })?;
    if traffic == Traffic::Wal && tcp.peer_addr()?.ip().is_loopback() {
        SockRef::from(&tcp).set_recv_buffer_size(LOOPBACK_WAL_WINDOW_BYTES)?;
    }
    Ok(tcp)
}

/// Returns whether the server agrees. Reads one byte only, so no plaintext can pass for TLS data.
async fn request_tls(
    config: &ConnectionConfig,
    tcp: &mut TcpStream,
) -> Result<bool, PostgresError> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    tcp.write_all(&request).await?;
    match tcp.read_u8().await.map_err(|error| unreachable(config, error))? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        b'E' => Err(unreachable(config, io::Error::other("it could not start a session"))),
        _ => Err(PostgresError::misconfigured(format!(
            "the server at {} is not PostgreSQL: check the host and port",
            config.address()
        ))),
    }
}

fn unreachable(config: &ConnectionConfig, error: io::Error) -> PostgresError {
    PostgresError::transient(format!(
        "cannot reach PostgreSQL at {}: {error}; check the host and port, and that it is running",
        config.address()
    ))
}
