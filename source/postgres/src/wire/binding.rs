//! SCRAM's `tls-server-end-point` channel binding (RFC 5929): the login covers a hash of the
//! server's certificate, so it cannot be relayed by whoever has another.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
pub(super) use tokio_postgres::config::ChannelBinding as BindingMode;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use super::socket::Io;

/// Hashes a certificate as its signature does, but with no less than SHA-256.
/// `None` for a signature whose algorithm names no hash.
pub(super) fn end_point(certificate: &[u8]) -> Option<Vec<u8>> {
    let algorithm = yasna::parse_der(certificate, |reader| {
        reader.read_sequence(|fields| {
            let _signed_part = fields.next().read_der()?;
            let algorithm = fields.next().read_sequence(|fields| {
                let id = fields.next().read_oid()?;
                let _parameters = fields.read_optional(|reader| reader.read_der())?;
                Ok(id)
            })?;
            let _signature = fields.next().read_der()?;
            Ok(algorithm)
        })
    });
    // RSA's identifiers, then ECDSA's.
    Some(match algorithm.ok()?.components()[..] {
        [1, 2, 840, 113549, 1, 1, 4 | 5 | 11]
        | [1, 2, 840, 10045, 4, 1]
        | [1, 2, 840, 10045, 4, 3, 2] => Sha256::digest(certificate).to_vec(),
        [1, 2, 840, 113549, 1, 1, 12] | [1, 2, 840, 10045, 4, 3, 3] => {
            Sha384::digest(certificate).to_vec()
        }
        [1, 2, 840, 113549, 1, 1, 13] | [1, 2, 840, 10045, 4, 3, 4] => {
            Sha512::digest(certificate).to_vec()
        }
        _ => return None,
    })
}

/// Tells tokio-postgres the end point of a socket whose TLS, if any, is set up already.
pub(super) struct Negotiated(pub Option<Vec<u8>>);

impl<S: Io> TlsConnect<S> for Negotiated {
    type Stream = Bound<S>;
    type Error = Infallible;
    type Future = Ready<Result<Bound<S>, Infallible>>;

    fn connect(self, socket: S) -> Self::Future {
        ready(Ok(Bound { socket, end_point: self.0 }))
    }
}

pub(super) struct Bound<S> {
    socket: S,
    end_point: Option<Vec<u8>>,
}

impl<S: Io> TlsStream for Bound<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.end_point.clone().map_or(ChannelBinding::none(), ChannelBinding::tls_server_end_point)
    }
}

impl<S: Io> AsyncRead for Bound<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl<S: Io> AsyncWrite for Bound<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
