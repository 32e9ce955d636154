//! A TLS connection that ends once its peer's authority is no longer trusted.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use hyper_util::client::legacy::connect::{Connected, Connection};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::Tls;
use crate::reload::{CHECK_INTERVAL, Reloading};

/// It checks when it is read or written, so it needs no timer.
pub struct TrustedStream {
    stream: TlsStream<TcpStream>,
    files: Arc<Reloading<Tls>>,
    /// What the peer's certificate last passed.
    passed: Arc<Tls>,
    checked_at: Instant,
}

impl TrustedStream {
    /// `passed` is the value of `files` with which the handshake was made.
    pub(crate) fn new(
        stream: impl Into<TlsStream<TcpStream>>,
        files: Arc<Reloading<Tls>>,
        passed: Arc<Tls>,
    ) -> Self {
        Self { stream: stream.into(), files, passed, checked_at: Instant::now() }
    }

    fn checked(&mut self) -> io::Result<Pin<&mut TlsStream<TcpStream>>> {
        if self.checked_at.elapsed() >= CHECK_INTERVAL {
            let tls = self.files.current();
            if !Arc::ptr_eq(&tls, &self.passed) {
                // A client with a token has shown none.
                if let Some(chain) = self.stream.get_ref().1.peer_certificates() {
                    tls.authorities.check(chain).map_err(|error| {
                        io::Error::other(format!("the peer is no longer trusted: {error}"))
                    })?;
                }
                self.passed = tls;
            }
            self.checked_at = Instant::now();
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl Connection for TrustedStream {
    fn connected(&self) -> Connected {
        self.stream.get_ref().0.connected()
    }
}

impl AsyncRead for TrustedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.checked()?.poll_read(context, buffer)
    }
}

impl AsyncWrite for TrustedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.checked()?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.checked()?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
