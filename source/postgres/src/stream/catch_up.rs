//! Reading a backlog through SQL, which costs the server a quarter of what streaming it does.
//!
//! A walsender makes system calls for each record and each message. `pg_logical_slot_get_binary_changes`
//! gives the same messages with none of those, but forgets them as it does. So it is called on a temporary
//! copy of the slot, a chunk of the log at a time. The slot itself still moves only to what has been
//! acknowledged, and after any failure the reader starts from there as usual.
//!
//! The calls are made on the connection that was streaming, and the next stream must be of the same
//! server. Both begin exactly at a position between commits, and fail if the slot has been moved past that.

use std::ops::Range;
use std::sync::Arc;

use tokio_postgres::Client;
use watchd_proto::Lsn;

use super::share::StreamShare;
use crate::slot;
use crate::wire::{
    ConnectionConfig, PostgresError, Replication, WalReceiver, WalSender, quote_ident,
    quote_literal,
};

/// Less is streamed in about the time that it takes to change over and back.
const BACKLOG_BYTES_MIN: u64 = 48 << 20;
/// The rest is left to the stream.
const REST_BYTES_MAX: u64 = 1 << 20;
/// The server gathers a chunk in a temporary file before it sends any.
const CHUNK_BYTES_MIN: u64 = 16 << 20;
const CHUNK_BYTES_MAX: u64 = 128 << 20;
/// Each call reads the log again from the slot's `restart_lsn`, which an open transaction holds back.
const REREAD_BYTES_MAX: u64 = 8 * CHUNK_BYTES_MAX;
/// Advancing the slot reads the log again too.
const ADVANCE_BYTES_MIN: u64 = 256 << 20;
/// A larger transaction is left to the stream, which can take it in blocks.
const TRANSACTION_SIZE_MAX: &str = "64MB";

/// Where the log ends, and where reading it starts. There is no row if a copy of the slot cannot be made
/// with one to spare for a seed, or would pass the standbys that the slot must wait for.
fn outlook_sql(slot: &str) -> String {
    format!(
        "SELECT pg_current_wal_flush_lsn()::text, restart_lsn::text, confirmed_flush_lsn::text
         FROM pg_replication_slots WHERE slot_name = {slot}
           AND concat(current_setting('synchronized_standby_slots', true),
                      current_setting('pg_failover_slots.standby_slot_names', true)) = ''
           AND (temporary OR (SELECT count(*) + 2 <= current_setting('max_replication_slots')::int
                              FROM pg_replication_slots))"
    )
}

struct Outlook {
    end: Lsn,
    restart: Lsn,
}

impl Outlook {
    fn backlog_bytes(&self, position: Lsn) -> u64 {
        self.end.0.saturating_sub(position.0)
    }

    fn reread_bytes(&self, position: Lsn) -> u64 {
        position.0.saturating_sub(self.restart.0)
    }

    /// The stream must reread as much when it begins again, so that must be less than what is gained.
    fn is_worth_beginning(&self, position: Lsn) -> bool {
        let reread = self.reread_bytes(position);
        self.backlog_bytes(position) >= BACKLOG_BYTES_MIN.max(reread) && reread <= REREAD_BYTES_MAX
    }

    /// `expansion` is how many times as large as their log the last chunk's messages were. Values that
    /// are stored compressed are sent whole.
    fn chunk_end(&self, position: Lsn, expansion: u64) -> Option<Lsn> {
        let reread = self.reread_bytes(position);
        // Doubling keeps all the rereading of a burst to about one more pass over it.
        let bytes = reread.min(CHUNK_BYTES_MAX / expansion.max(1)).max(CHUNK_BYTES_MIN);
        let goes_on = self.backlog_bytes(position) > REST_BYTES_MAX && reread <= REREAD_BYTES_MAX;
        goes_on.then(|| self.end.min(Lsn(position.0 + bytes)))
    }
}

/// How one connection reads its slot.
pub struct SlotReader {
    pub connection: ConnectionConfig,
    /// The reader's `application_name`.
    pub name: String,
    pub slot: String,
    pub publication: String,
    /// Of the server.
    pub run: u64,
    /// Whether open transactions are streamed.
    pub may_stream: bool,
    pub sql: Arc<Client>,
    pub share: Arc<StreamShare>,
}

/// What the connection is sending.
pub enum Reading {
    Stream(WalReceiver),
    Chunk(WalReceiver, Chunk),
    /// The chunks have ended, and the stream has yet to [resume](SlotReader::resume).
    Nothing(Replication),
}

pub struct Chunk {
    sender: WalSender,
    /// How much of the log it covers. Never zero.
    log_bytes: u64,
    /// How far the slot itself has been moved.
    advanced: Lsn,
}

impl SlotReader {
    /// Streams from `after`, or from the slot's own position if that is later. It returns the latter.
    pub async fn stream(
        &self,
        mut replication: Replication,
        after: Lsn,
    ) -> Result<(WalReceiver, Lsn), PostgresError> {
        if replication.query_value(slot::RUN).await? != self.run.to_string() {
            return Err(slot::on_another_server());
        }
        replication.query(&format!("SET application_name = {}", quote_literal(&self.name))).await?;
        // Our own timeout for a silent server needs it to answer at least every half of this.
        replication.query("SET wal_sender_timeout = '30s'").await?;
        if self.may_stream {
            // The server sends a transaction while it is open, in blocks of this size. Each delays the others.
            replication.query("SET logical_decoding_work_mem = '1MB'").await?;
        }
        let publication = quote_ident(&self.publication).replace('\'', "''");
        let start = format!(
            "START_REPLICATION SLOT {} LOGICAL {after} \
             (proto_version '2', streaming '{}', messages 'true', publication_names '{publication}')",
            quote_ident(&self.slot),
            self.may_stream
        );
        let (receiver, sender) = replication.start(&start).await?;
        // Only now: until we had the slot, anyone could move it, and the server would not say so.
        let found = slot::find(&self.sql, &self.slot).await?;
        let found = found.ok_or(PostgresError::transient("the slot has just been dropped"))?;
        *self.share.sender.lock().await = Some(sender);
        Ok((receiver, found.confirmed))
    }

    fn copy_name(&self) -> String {
        slot::copy_name(&quote_literal(&self.slot))
    }

    /// Leaves the stream, which has been read through `position`, if enough lies beyond that.
    pub async fn begin(
        &self,
        stream: WalReceiver,
        position: Lsn,
    ) -> Result<Reading, PostgresError> {
        let name = quote_literal(&self.slot);
        let Some(row) = self.sql.query_typed(&outlook_sql(&name), &[]).await?.pop() else {
            return Ok(Reading::Stream(stream));
        };
        let lsn = |index| row.get::<_, Option<&str>>(index).unwrap_or_default().parse();
        let outlook = Outlook { end: lsn(0)?, restart: lsn(1)? };
        let end = outlook.chunk_end(position, 1).filter(|_| outlook.is_worth_beginning(position));
        let Some(end) = end else { return Ok(Reading::Stream(stream)) };
        let mib = outlook.backlog_bytes(position) >> 20;
        tracing::info!("the reader is {mib} MiB behind, and catches up through a copy of its slot");

        let sender = self.share.sender.lock().await.take().expect("the stream has its sender");
        let mut replication = Replication::rejoin(stream, sender).await?;
        let copy = self.copy_name();
        replication
            .query(&format!("SELECT pg_copy_logical_replication_slot({name}, {copy}, true)"))
            .await?;
        // It fails if the slot is past that.
        replication
            .query(&format!("SELECT pg_replication_slot_advance({copy}, '{position}')"))
            .await?;
        self.read_chunk(replication, position..end, lsn(2)?).await
    }

    async fn read_chunk(
        &self,
        replication: Replication,
        Range { start, end }: Range<Lsn>,
        advanced: Lsn,
    ) -> Result<Reading, PostgresError> {
        let sql = format!(
            "SET LOCAL logical_decoding_work_mem = '{TRANSACTION_SIZE_MAX}';
             COPY (SELECT data FROM pg_logical_slot_get_binary_changes({}, '{end}', NULL,
                     'proto_version', '2', 'streaming', 'true', 'messages', 'true', 'publication_names', {}))
             TO STDOUT (FORMAT binary)",
            self.copy_name(),
            Replication::ascii_literal(&quote_ident(&self.publication))
        );
        let (receiver, sender) = replication.copy_changes(&sql).await?;
        Ok(Reading::Chunk(receiver, Chunk { sender, log_bytes: end.0 - start.0, advanced }))
    }

    /// After a whole chunk: asks for the next, if one is due. Also gives how far that one reached, if known.
    pub async fn go_on(
        &self,
        (receiver, chunk): (WalReceiver, Chunk),
        received_bytes: u64,
    ) -> Result<(Reading, Option<Lsn>), PostgresError> {
        let mut replication = Replication::rejoin(receiver, chunk.sender).await?;
        let rows = replication.query(&outlook_sql(&self.copy_name())).await?;
        if rows.is_empty() {
            return Ok((Reading::Nothing(replication), None));
        }
        let lsn = |index| Replication::field(&rows, index)?.parse();
        let reached = lsn(2)?;
        let outlook = Outlook { end: lsn(0)?, restart: lsn(1)? };
        let Some(end) = outlook.chunk_end(reached, received_bytes / chunk.log_bytes) else {
            return Ok((Reading::Nothing(replication), Some(reached)));
        };
        let mut advanced = chunk.advanced;
        let acknowledged = self.share.positions.lock().acknowledged;
        if acknowledged.0 >= advanced.0 + ADVANCE_BYTES_MIN {
            let slot = quote_literal(&self.slot);
            replication
                .query(&format!("SELECT pg_replication_slot_advance({slot}, '{acknowledged}')"))
                .await?;
            advanced = acknowledged;
        }
        Ok((self.read_chunk(replication, reached..end, advanced).await?, Some(reached)))
    }

    /// In the middle of a chunk that has been read through `position`.
    pub async fn give_up(
        &self,
        (receiver, chunk): (WalReceiver, Chunk),
        position: Lsn,
    ) -> Result<Reading, PostgresError> {
        self.resume(Replication::rejoin(receiver, chunk.sender).await?, position).await
    }

    /// Streams again. Every message through `after` has been taken.
    pub async fn resume(
        &self,
        mut replication: Replication,
        after: Lsn,
    ) -> Result<Reading, PostgresError> {
        replication
            .query(&format!("SELECT pg_drop_replication_slot({})", self.copy_name()))
            .await?;
        drop(replication);
        let (receiver, confirmed) =
            self.stream(self.connection.replication().await?, after).await?;
        if confirmed > after {
            return Err(PostgresError::transient("the slot was moved while the reader caught up"));
        }
        Ok(Reading::Stream(receiver))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Whether to begin, and the size of the chunk, all in MiB.
    fn plan(reread: u64, backlog: u64) -> (bool, Option<u64>) {
        let position = Lsn(reread * MIB);
        let outlook = Outlook { end: Lsn((reread + backlog) * MIB), restart: Lsn(0) };
        let chunk = outlook.chunk_end(position, 1).map(|end| (end.0 - position.0) / MIB);
        (outlook.is_worth_beginning(position), chunk)
    }

    #[test]
    fn chunks_grow_with_what_each_call_reads_again_until_that_is_too_much() {
        assert_eq!(plan(0, 1), (false, None));
        assert_eq!(plan(0, 10), (false, Some(10)));
        assert_eq!(plan(0, 100), (true, Some(16)));
        assert_eq!(plan(50, 100), (true, Some(50)));
        assert_eq!(plan(200, 100), (false, Some(100)));
        assert_eq!(plan(1000, 9000), (true, Some(128)));
        assert_eq!(plan(2000, 9000), (false, None));
    }

    #[test]
    fn chunks_stay_small_while_their_messages_are_much_larger_than_their_log() {
        let position = Lsn(500 * MIB);
        let outlook = Outlook { end: Lsn(9000 * MIB), restart: Lsn(0) };
        let mib =
            |expansion| (outlook.chunk_end(position, expansion).unwrap().0 - position.0) / MIB;
        assert_eq!([0, 1, 4, 100].map(mib), [128, 128, 32, 16]);
    }
}
