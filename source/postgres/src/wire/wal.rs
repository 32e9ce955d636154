//! The two directions of a replication stream. The socket closes when both are dropped.

use std::time::SystemTime;

use bytes::{Buf, BufMut, Bytes};
use postgres_protocol::message::frontend::CopyData;
use watchd_proto::faults::wall_clock;
use watchd_proto::{Lsn, Malformed};

use super::fields::FieldReader;
use super::messages::{MessageReader, MessageWriter, unexpected};
use super::{POSTGRES_EPOCH_UNIX_MICROS, PostgresError, transcode};

const COMMAND_COMPLETE: u8 = b'C';
const COPY_DATA: u8 = b'd';
const COPY_DONE: u8 = b'c';
const COPY_OUT_RESPONSE: u8 = b'H';
/// A binary `COPY` begins with this signature, its flags, and the length of an extension that is empty.
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wal {
    /// One pgoutput message, in UTF-8 where its text can be converted. It may share
    /// the receive buffer, so copy what is to be kept for long.
    Data(Bytes),
    /// The server has decoded the log up to `wal_end`.
    Keepalive { wal_end: Lsn, reply_requested: bool },
}

/// Call [`Self::next`] until it returns `None`, then [`Self::fill`].
pub struct WalReceiver {
    pub(super) reader: MessageReader,
    /// Between the start and the stop of a streamed transaction's block.
    is_in_block: bool,
    framing: Framing,
}

/// What pgoutput's messages come in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    Stream,
    /// The rows of a binary `COPY`, which have one column.
    Rows,
    /// The last of those has come.
    Ended,
}

impl WalReceiver {
    pub(super) fn new(reader: MessageReader, framing: Framing) -> Self {
        Self { reader, is_in_block: false, framing }
    }

    /// Whether it has given the last row of [`super::Replication::copy_changes`].
    pub fn has_ended(&self) -> bool {
        self.framing == Framing::Ended
    }

    pub(super) fn is_stream(&self) -> bool {
        self.framing == Framing::Stream
    }

    /// Reads what has arrived, waiting for at least a byte, and returns how many. Cancel-safe.
    pub async fn fill(&mut self) -> Result<usize, PostgresError> {
        self.reader.fill().await
    }

    /// The next whole message that was read. The end of the stream is an error.
    #[allow(clippy::should_implement_trait, reason = "`None` is a pause, not the end")]
    pub fn next(&mut self) -> Result<Option<Wal>, PostgresError> {
        while !self.has_ended()
            && let Some(message) = self.reader.buffered()?
        {
            let wal = match (self.framing, message.tag) {
                (Framing::Stream, COPY_DATA) => Some(parse(message.body)?),
                (Framing::Stream, COPY_DONE | COMMAND_COMPLETE) => {
                    return Err(PostgresError::transient(
                        "PostgreSQL ended the replication stream, as it does when it shuts down",
                    ));
                }
                (Framing::Rows, COPY_DATA) => parse_row(message.body)?.map(Wal::Data),
                (Framing::Rows, COMMAND_COMPLETE | COPY_OUT_RESPONSE) => None,
                (Framing::Rows, COPY_DONE) => {
                    self.framing = Framing::Ended;
                    None
                }
                (_, tag) => return Err(unexpected(tag)),
            };
            match (wal, &self.reader.charset) {
                (None, _) => {}
                (Some(Wal::Data(data)), Some(charset)) => {
                    let kind = data.first();
                    self.is_in_block =
                        kind == Some(&b'S') || (self.is_in_block && kind != Some(&b'E'));
                    return Ok(Some(Wal::Data(transcode::to_utf8(
                        charset,
                        data,
                        self.is_in_block,
                    )?)));
                }
                (wal, _) => return Ok(wal),
            }
        }
        Ok(None)
    }
}

/// `None` for the trailer. The server sends each row as a message, and the header with the first.
fn parse_row(mut body: Bytes) -> Result<Option<Bytes>, Malformed> {
    let mut input = FieldReader::new(body.strip_prefix(COPY_HEADER).unwrap_or(&body));
    match input.u16()? {
        u16::MAX => Ok(None),
        1 if input.u32()? as usize == input.rest.len() => {
            let header_len = body.len() - input.rest.len();
            body.advance(header_len);
            Ok(Some(body))
        }
        _ => Err(Malformed("row of changes")),
    }
}

fn parse(mut body: Bytes) -> Result<Wal, Malformed> {
    let mut input = FieldReader::new(&body);
    match input.u8()? {
        b'w' => {
            let _start = input.u64()?;
            let _end = input.u64()?;
            let _time = input.u64()?;
            let header_len = body.len() - input.rest.len();
            body.advance(header_len);
            Ok(Wal::Data(body))
        }
        b'k' => {
            let wal_end = Lsn(input.u64()?);
            let _time = input.u64()?;
            Ok(Wal::Keepalive { wal_end, reply_requested: input.u8()? != 0 })
        }
        _ => Err(Malformed("replication message: unknown kind")),
    }
}

pub struct WalSender {
    pub(super) writer: MessageWriter,
    pub(super) backend_pid: i32,
}

impl WalSender {
    /// Reports our position. The server may forget every commit that ends at or before `flushed`.
    pub async fn status(
        &mut self,
        received: Lsn,
        flushed: Lsn,
        request_reply: bool,
    ) -> Result<(), PostgresError> {
        let now = wall_clock().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let applied = flushed;
        let mut update = vec![b'r'];
        for position in [received, flushed, applied] {
            update.put_u64(position.0);
        }
        update.put_i64(now.as_micros() as i64 - POSTGRES_EPOCH_UNIX_MICROS);
        update.put_u8(request_reply.into());
        self.writer.send(|out| CopyData::new(&update[..]).map(|message| message.write(out))).await
    }
}
