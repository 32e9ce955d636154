//! libpq's `require_auth`: the ways in which a server may ask us to log in.
//!
//! The server's first message settles the method, so that is checked as it comes off the socket. No
//! password has been sent by then, whichever library logs in.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};

use super::PostgresError;
use super::conninfo::invalid;
use super::parameters::describe;
use super::socket::Socket;

/// Each login method, with the code of the request that begins it. watchd lacks those with no code.
const METHODS: [(&str, Option<u32>); 7] = [
    ("none", Some(0)),
    ("password", Some(3)),
    ("md5", Some(5)),
    ("scram-sha-256", Some(10)),
    ("gss", None),
    ("sspi", None),
    ("oauth", None),
];
/// A tag, a length and a request's code.
const HEAD_BYTES: usize = 9;

/// The codes of the requests that are allowed.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct AllowedMethods(Vec<u32>);

impl AllowedMethods {
    pub fn parse(list: &str) -> Result<Self, PostgresError> {
        let excludes = list.starts_with('!');
        let name = |item: &str| {
            let name = if excludes { item.strip_prefix('!')? } else { item };
            METHODS.iter().map(|(known, _)| *known).find(|known| *known == name)
        };
        let Some(named) = list.split(',').map(name).collect::<Option<Vec<_>>>() else {
            return Err(invalid(format!(
                "{} is a list of {}, with a `!` before each or before none",
                describe("require_auth"),
                METHODS.map(|(name, _)| name).join(", ")
            )));
        };
        let allowed = METHODS.iter().filter(|(name, _)| named.contains(name) != excludes);
        Ok(Self(allowed.filter_map(|(_, code)| *code).collect()))
    }

    /// The same socket, whose first read fails unless the server asks for an allowed method.
    pub fn enforce(&self, socket: Socket) -> Socket {
        let (reader, writer) = tokio::io::split(socket);
        Box::new(tokio::io::join(
            CheckedReader { reader, allowed: self.clone(), head: Vec::new() },
            writer,
        ))
    }

    fn check(&self, head: [u8; HEAD_BYTES]) -> Result<(), PostgresError> {
        let [tag, _, _, _, _, code @ ..] = head;
        let code = Some(u32::from_be_bytes(code)).filter(|_| tag == b'R');
        if tag == b'E' || code.is_some_and(|code| self.0.contains(&code)) {
            return Ok(());
        }
        let method = METHODS.iter().find(|(_, known)| code.is_some() && *known == code);
        Err(PostgresError::misconfigured(format!(
            "PostgreSQL chose the login method `{}`, which require_auth does not allow: \
             check that this is the right server, and its pg_hba.conf",
            method.map_or("unknown", |(name, _)| name)
        )))
    }
}

struct CheckedReader<R> {
    reader: R,
    allowed: AllowedMethods,
    /// The first bytes, up to [`HEAD_BYTES`].
    head: Vec<u8>,
}

impl<R: AsyncRead + Unpin> AsyncRead for CheckedReader<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.reader).poll_read(cx, buffer))?;
        let missing = HEAD_BYTES - self.head.len();
        self.head.extend(buffer.filled()[before..].iter().take(missing));
        if let Ok(head) = self.head[..].try_into()
            && let Err(refusal) = self.allowed.check(head)
        {
            buffer.set_filled(before);
            return Poll::Ready(Err(io::Error::other(refusal)));
        }
        Poll::Ready(Ok(()))
    }
}
