//! Cuts the server's bytes into messages without copying them.

use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use watchd_proto::Malformed;

use super::socket::Socket;
use super::{Charset, PostgresError};

const HEADER_BYTES: usize = 5;
/// PostgreSQL cannot build a larger message.
const MAX_BODY_BYTES: usize = 1 << 30;
/// A walsender runs much faster when its reader takes much at a time.
const BUFFER_BYTES: usize = 1 << 20;
const MIN_READ_BYTES: usize = BUFFER_BYTES / 4;

pub(super) struct BackendMessage {
    pub tag: u8,
    pub body: Bytes,
}

pub(super) fn split(socket: Socket) -> (MessageReader, MessageWriter) {
    let (read, write) = tokio::io::split(socket);
    (
        MessageReader { socket: read, buffer: BytesMut::new(), charset: None },
        MessageWriter { socket: write, buffer: BytesMut::new() },
    )
}

pub(super) struct MessageReader {
    socket: ReadHalf<Socket>,
    buffer: BytesMut,
    /// The encoding of the server's text, once that is not UTF-8.
    pub charset: Option<Arc<Charset>>,
}

impl MessageReader {
    /// Waits for bytes, then takes all that have arrived and fit. Cancel-safe.
    pub async fn fill(&mut self) -> Result<usize, PostgresError> {
        if self.spare_bytes() < MIN_READ_BYTES {
            self.buffer.reserve(BUFFER_BYTES);
        }
        let mut total = self.socket.read_buf(&mut self.buffer).await?;
        if total == 0 {
            return Err(PostgresError::transient("PostgreSQL closed the connection"));
        }
        // TLS hands over a record at a time. After a failure here, the next call fails too.
        while self.spare_bytes() > 0
            && let Some(Ok(more @ 1..)) = self.socket.read_buf(&mut self.buffer).now_or_never()
        {
            total += more;
        }
        Ok(total)
    }

    fn spare_bytes(&self) -> usize {
        self.buffer.capacity() - self.buffer.len()
    }

    /// The next whole message in the buffer, less those that the server may send at any time.
    pub fn buffered(&mut self) -> Result<Option<BackendMessage>, PostgresError> {
        while let Some(&[tag, len @ ..]) = self.buffer.first_chunk::<HEADER_BYTES>() {
            // The length counts its own four bytes.
            let body_len = (u32::from_be_bytes(len) as usize)
                .checked_sub(len.len())
                .filter(|body_len| *body_len <= MAX_BODY_BYTES)
                .ok_or(Malformed("message from PostgreSQL: impossible length"))?;
            if self.buffer.len() < HEADER_BYTES + body_len {
                break;
            }
            self.buffer.advance(HEADER_BYTES);
            let body = self.buffer.split_to(body_len).freeze();
            if body_len > BUFFER_BYTES {
                // Or the room that it took would never be given back.
                self.buffer = BytesMut::from(&self.buffer[..]);
            }
            match tag {
                b'E' => {
                    let converted = self.charset.as_ref().map(|charset| charset.convert(&body));
                    return Err(PostgresError::from_response(
                        converted.as_deref().unwrap_or(&body),
                    ));
                }
                // NoticeResponse, ParameterStatus and NotificationResponse.
                b'N' | b'S' | b'A' => {}
                _ => return Ok(Some(BackendMessage { tag, body })),
            }
        }
        Ok(None)
    }

    pub async fn receive(&mut self) -> Result<BackendMessage, PostgresError> {
        loop {
            match self.buffered()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            };
        }
    }
}

pub(super) struct MessageWriter {
    socket: WriteHalf<Socket>,
    buffer: BytesMut,
}

impl MessageWriter {
    /// If this is cancelled, the next call finishes the message first.
    pub async fn send(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<(), PostgresError> {
        let len_before = self.buffer.len();
        encode(&mut self.buffer).inspect_err(|_| self.buffer.truncate(len_before))?;
        self.socket.write_all_buf(&mut self.buffer).await?;
        Ok(self.socket.flush().await?)
    }
}

pub(super) fn unexpected(tag: u8) -> PostgresError {
    PostgresError::transient(format!("unexpected message {:?} from PostgreSQL", char::from(tag)))
}
