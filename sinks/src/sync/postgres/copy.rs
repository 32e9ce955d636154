//! Inserting many rows by `COPY`, which costs the target about half of what an `INSERT` does.

use bytes::Bytes;
use futures::SinkExt;
use tokio_postgres::{Client, Statement};
use watchd_sdk::Record;

use super::Substituter;
use crate::database::{DatabaseError, comma_list, identifier};
use crate::sync::mapping::Plan;

/// The target starts on each piece while the next is written.
const PIECE_BYTES: usize = 64 << 10;

pub struct CopyIn {
    statement: Statement,
    /// The source columns that it takes, in the source's order.
    inputs: Vec<usize>,
}

impl CopyIn {
    /// `None` unless each column of the plan is a copy of another column of the source.
    pub async fn prepare(client: &Client, plan: &Plan) -> Result<Option<Self>, DatabaseError> {
        let mut columns = Vec::from_iter(plan.copied());
        columns.sort_by_key(|(_, at)| *at);
        columns.dedup_by_key(|(_, at)| *at);
        if columns.len() != plan.columns.len() {
            return Ok(None);
        }
        let names = comma_list(columns.iter().map(|(name, _)| identifier(name)));
        let sql = format!("COPY {} ({names}) FROM STDIN", plan.target.quoted());
        let inputs = columns.iter().map(|(_, at)| *at).collect();
        Ok(Some(Self { statement: client.prepare(&sql).await?, inputs }))
    }

    /// Gives the number of rows that the target has stored.
    pub async fn send(
        &self,
        client: &Client,
        records: &[&Record],
        substituter: &Substituter,
    ) -> Result<u64, DatabaseError> {
        let mut sink = std::pin::pin!(client.copy_in::<_, Bytes>(&self.statement).await?);
        let mut piece = Vec::new();
        for record in records {
            self.write_line(record, substituter, &mut piece);
            if piece.len() >= PIECE_BYTES {
                sink.send(std::mem::take(&mut piece).into()).await?;
            }
        }
        sink.feed(piece.into()).await?;
        Ok(sink.finish().await?)
    }

    fn write_line(&self, record: &Record, substituter: &Substituter, line: &mut Vec<u8>) {
        let mut cells = record.row.columns();
        let mut next = 0;
        for at in &self.inputs {
            let text = cells.nth(at - next).and_then(|(_, text)| text);
            let text = text.and_then(|text| substituter.storable(*at, text, Some(record)));
            write_value(text.as_deref(), line);
            line.push(b'\t');
            next = at + 1;
        }
        line.pop();
        line.push(b'\n');
    }
}

fn write_value(text: Option<&str>, line: &mut Vec<u8>) {
    let Some(text) = text else { return line.extend_from_slice(b"\\N") };
    let mut rest = text.as_bytes();
    while let Some(at) = rest.iter().position(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r'))
    {
        line.extend_from_slice(&rest[..at]);
        line.extend_from_slice(match rest[at] {
            b'\t' => b"\\t",
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            _ => b"\\\\",
        });
        rest = &rest[at + 1..];
    }
    line.extend_from_slice(rest);
}
