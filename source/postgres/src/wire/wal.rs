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
    pub(super) is_in_block: bool,
}

impl WalReceiver {
    /// Reads what has arrived, waiting for at least a byte, and returns how many. Cancel-safe.
    pub async fn fill(&mut self) -> Result<usize, PostgresError> {
        self.reader.fill().await
    }

    /// The next whole message that was read. The end of the stream is an error.
    #[allow(clippy::should_implement_trait, reason = "`None` is a pause, not the end")]
    pub fn next(&mut self) -> Result<Option<Wal>, PostgresError> {
        let Some(message) = self.reader.buffered()? else { return Ok(None) };
        match message.tag {
            COPY_DATA => match (parse(message.body)?, &self.reader.charset) {
                (Wal::Data(data), Some(charset)) => {
                    let kind = data.first();
                    self.is_in_block =
                        kind == Some(&b'S') || (self.is_in_block && kind != Some(&b'E'));
                    Ok(Some(Wal::Data(transcode::to_utf8(charset, data, self.is_in_block)?)))
                }
                (wal, _) => Ok(Some(wal)),
            },
            COPY_DONE | COMMAND_COMPLETE => Err(PostgresError::transient(
                "PostgreSQL ended the replication stream, as it does when it shuts down",
            )),
            tag => Err(unexpected(tag)),
        }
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

pub struct WalSender(pub(super) MessageWriter);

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
        self.0.send(|out| CopyData::new(&update[..]).map(|message| message.write(out))).await
    }
}
