//! A `replication=database` session while it is not streaming. tokio-postgres has no such mode.

use bytes::{BufMut, BytesMut};
use postgres_protocol::message::frontend;
use watchd_proto::Malformed;

use super::fields::FieldReader;
use super::messages::{self, MessageReader, MessageWriter, unexpected};
use super::socket::Channel;
use super::wal::Framing;
use super::{
    Charset, ConnectionConfig, PostgresError, WalReceiver, WalSender, auth, quote_literal,
};

const BACKEND_KEY_DATA: u8 = b'K';
const COMMAND_COMPLETE: u8 = b'C';
const COPY_BOTH_RESPONSE: u8 = b'W';
const DATA_ROW: u8 = b'D';
const EMPTY_QUERY_RESPONSE: u8 = b'I';
const QUERY: u8 = b'Q';
const READY_FOR_QUERY: u8 = b'Z';
const ROW_DESCRIPTION: u8 = b'T';

/// Dropping it ends the session, and with it any temporary slot or exported snapshot.
pub struct Replication {
    reader: MessageReader,
    writer: MessageWriter,
    backend_pid: i32,
    /// False while the last command's replies are unread: it failed, or its future was dropped.
    ready: bool,
}

impl Replication {
    pub(super) async fn log_in(
        channel: Channel,
        config: &ConnectionConfig,
    ) -> Result<Self, PostgresError> {
        let (mut reader, mut writer) = messages::split(channel.socket);
        let options = config.pinned_options();
        let parameters = [
            ("user", config.user.as_str()),
            ("database", &config.dbname),
            ("replication", "database"),
            ("application_name", &config.application_name),
            ("options", &options),
        ];
        writer.send(|out| frontend::startup_message(parameters, out)).await?;
        auth::authenticate(&mut reader, &mut writer, config, channel.end_point).await?;
        let mut backend_pid = 0;
        loop {
            let message = reader.receive().await?;
            match message.tag {
                BACKEND_KEY_DATA => {
                    backend_pid = FieldReader::new(&message.body).u32()?.cast_signed()
                }
                READY_FOR_QUERY => return Ok(Self { reader, writer, backend_pid, ready: true }),
                tag => return Err(unexpected(tag)),
            }
        }
    }

    /// The walsender's process, as in `pg_replication_slots.active_pid`.
    pub fn backend_pid(&self) -> i32 {
        self.backend_pid
    }

    /// Runs a replication command or SQL, and returns its rows as text.
    pub async fn query(
        &mut self,
        command: &str,
    ) -> Result<Vec<Vec<Option<String>>>, PostgresError> {
        self.send(command.as_bytes()).await?;
        let mut rows = Vec::new();
        while !self.ready {
            let message = self.reader.receive().await?;
            match message.tag {
                DATA_ROW => rows.push(data_row(&message.body)?),
                ROW_DESCRIPTION | COMMAND_COMPLETE | EMPTY_QUERY_RESPONSE => {}
                READY_FOR_QUERY => self.ready = true,
                tag => return Err(unexpected(tag)),
            }
        }
        Ok(rows)
    }

    /// The first column of the first row, which must not be NULL.
    pub async fn query_value(&mut self, command: &str) -> Result<String, PostgresError> {
        let value = self.query(command).await?.into_iter().flatten().next().flatten();
        Ok(value.ok_or(Malformed("replication reply"))?)
    }

    /// A column of the first of `rows`, which must not be NULL.
    pub fn field(rows: &[Vec<Option<String>>], index: usize) -> Result<&str, Malformed> {
        rows.first()
            .and_then(|row| row.get(index)?.as_deref())
            .ok_or(Malformed("replication reply"))
    }

    /// Sends a START_REPLICATION command, and returns once the server is streaming.
    ///
    /// The server would end the whole stream at one byte that it cannot convert. So it is told to
    /// convert nothing, which goes for the command too, and we convert instead.
    pub async fn start(mut self, command: &str) -> Result<(WalReceiver, WalSender), PostgresError> {
        let charset = Charset::learn(&mut self).await?;
        let stop_converting = format!(
            "SELECT encode(convert_to({}, getdatabaseencoding()), 'hex'),
                    set_config('client_encoding', getdatabaseencoding(), false)",
            quote_literal(command)
        );
        let command = hex::decode(self.query_value(&stop_converting).await?)
            .map_err(|_| Malformed("replication reply"))?;
        self.reader.charset = charset;
        self.send(&command).await?;
        match self.reader.receive().await?.tag {
            COPY_BOTH_RESPONSE => Ok(self.split(Framing::Stream)),
            tag => Err(unexpected(tag)),
        }
    }

    /// An expression for `text` that means the same in every client encoding.
    pub fn ascii_literal(text: &str) -> String {
        format!("convert_from(decode('{}', 'hex'), 'UTF8')", hex::encode(text))
    }

    /// Sends statements that end in a binary `COPY TO` of pgoutput's messages. The sender must stay silent.
    pub async fn copy_changes(
        mut self,
        sql: &str,
    ) -> Result<(WalReceiver, WalSender), PostgresError> {
        self.send(sql.as_bytes()).await?;
        Ok(self.split(Framing::Rows))
    }

    fn split(self, framing: Framing) -> (WalReceiver, WalSender) {
        let Self { reader, writer, backend_pid, .. } = self;
        (WalReceiver::new(reader, framing), WalSender { writer, backend_pid })
    }

    /// Ends a stream or a copy, and frees its slot. What was not read of it is passed over.
    /// The session cannot stream again: the server would end that at once.
    pub async fn rejoin(receiver: WalReceiver, sender: WalSender) -> Result<Self, PostgresError> {
        let WalSender { mut writer, backend_pid } = sender;
        if receiver.is_stream() {
            let done = |out: &mut BytesMut| {
                frontend::copy_done(out);
                Ok(())
            };
            writer.send(done).await?;
        }
        Ok(Self { reader: receiver.reader, writer, backend_pid, ready: false })
    }

    async fn send(&mut self, command: &[u8]) -> Result<(), PostgresError> {
        if command.contains(&0) {
            return Err(Malformed("command: it holds a NUL character").into());
        }
        while !self.ready {
            self.ready = self.reader.receive().await?.tag == READY_FOR_QUERY;
        }
        self.ready = false;
        // The library's encoder takes only UTF-8. The length counts itself and the NUL.
        let len = u32::try_from(command.len() + 5).map_err(|_| Malformed("command: too long"))?;
        let encode = |out: &mut BytesMut| {
            out.put_u8(QUERY);
            out.put_u32(len);
            out.put_slice(command);
            out.put_u8(0);
            Ok(())
        };
        self.writer.send(encode).await
    }
}

fn data_row(body: &[u8]) -> Result<Vec<Option<String>>, Malformed> {
    const NULL_LEN: u32 = u32::MAX;
    let mut input = FieldReader::new(body);
    (0..input.u16()?)
        .map(|_| match input.u32()? {
            NULL_LEN => Ok(None),
            len => str::from_utf8(input.bytes(len as usize)?)
                .map(|text| Some(text.to_owned()))
                .map_err(|_| Malformed("row from PostgreSQL: it is not UTF-8")),
        })
        .collect()
}
