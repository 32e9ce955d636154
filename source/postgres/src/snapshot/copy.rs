//! One table's rows, from a transaction in the snapshot.

use std::pin::Pin;
use std::sync::Arc;

use bytesize::ByteSize;
use futures::StreamExt;
use tokio_postgres::CopyOutStream;
use tokio_postgres::types::Type;
use watchd_proto::{
    Batch, BatchBuilder, Cell, Cells, Header, KeyCodec, KeyRange, Malformed, TableName, pb,
};
use watchd_source::{Rows, SourceError, TableChange, async_trait};

use super::definitions::Definitions;
use super::sessions::{Session, Transaction};
use crate::catalog::Fingerprint;
use crate::wire::pgoutput::text_bytes;
use crate::wire::{PostgresError, copy_text, quote_ident, quote_literal};

/// Whether the table has the name and the files that the snapshot shows, and about how many rows.
const FILES: &str = "
    SELECT to_regclass($1)::oid = $2 AND bool_and(pg_relation_filenode(oid) IS NOT DISTINCT FROM nullif(relfilenode, 0)),
           coalesce(sum(reltuples) FILTER (WHERE relkind = 'r' AND reltuples > 0), 0)::int8
    FROM pg_class WHERE oid = ANY ($3)";
pub const FILTER: &str = "
    SELECT pg_get_expr(prqual, prrelid) FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
    WHERE pubname = $1 AND prrelid = $2";

pub struct TableCopy {
    reading: Reading,
    transaction: Transaction,
}

struct Reading {
    name: TableName,
    schema: pb::Schema,
    /// The table as the snapshot shows it.
    fingerprint: Arc<Fingerprint>,
    rows_estimate: u64,
    codec: KeyCodec,
    /// `None` once all are read.
    lines: Option<Pin<Box<CopyOutStream>>>,
    /// To be checked after the last line.
    types: Option<Definitions>,
    /// It has stopped at a row that is past the limit.
    has_large_row: bool,
}

impl TableCopy {
    /// Starts to copy at least the rows in `ranges` of a table that is known as `known`.
    pub async fn start(
        mut transaction: Transaction,
        name: &TableName,
        known: &Fingerprint,
        ranges: &[KeyRange],
    ) -> Result<Self, SourceError> {
        match Reading::start(&mut transaction, name, known, ranges).await {
            Ok(reading) => Ok(Self { reading, transaction }),
            Err(error) => Err(of_read(transaction.explain(error).await)),
        }
    }

    pub fn fingerprint(&self) -> &Arc<Fingerprint> {
        &self.reading.fingerprint
    }
}

#[async_trait]
impl Rows for TableCopy {
    fn estimate(&self) -> u64 {
        self.reading.rows_estimate
    }

    async fn next(&mut self) -> Result<Option<Batch>, SourceError> {
        match (self.reading.read(&mut self.transaction).await, self.reading.has_large_row) {
            (Err(error), _) => Err(of_read(self.transaction.explain(error).await)),
            (Ok(rows), false) => Ok(rows),
            (Ok(_), true) => Err(SourceError::LargeRow(format!(
                "one of its rows has more than {} as text. Shorten or delete that row, \
                 leave its column out of the publication, or raise --max-row-size on every node",
                ByteSize(self.transaction.sessions.source.row_bytes_max as u64),
            ))),
        }
    }
}

impl Reading {
    async fn start(
        transaction: &mut Transaction,
        name: &TableName,
        known: &Fingerprint,
        ranges: &[KeyRange],
    ) -> Result<Self, PostgresError> {
        let sessions = transaction.sessions.clone();
        let Session { sql, catalog, is_copying, .. } = &mut **transaction;
        let changed = || changed(name);
        sql.batch_execute(&format!("SELECT FROM {} LIMIT 0", known.relation(name))).await?;
        let listing = catalog.read(sql, Some(known.oid)).await?;
        let table = (listing.tables)
            .get(name)
            .and_then(|table| table.fingerprint.clone().ok())
            .ok_or_else(changed)?;
        let oids: Vec<u32> = table.storage.keys().copied().collect();
        let quoted = name.quoted();
        let files = sql
            .query_typed_one(
                FILES,
                &[(&quoted, Type::TEXT), (&table.oid, Type::OID), (&oids, Type::OID_ARRAY)],
            )
            .await?;
        // The reader finds whatever else has happened, and then has the rows loaded again.
        let is_known = match known.classify(&table, true) {
            TableChange::None | TableChange::Harmless | TableChange::Unknown(_) => true,
            TableChange::Repair(it) => !it.is_certain && it.missed() == pb::Missed::Unspecified,
            TableChange::Replaced(_) | TableChange::Breaking(_) => false,
        };
        let schema = table.schema();
        if !is_known || known.schema() != schema || files.get::<_, Option<bool>>(0) != Some(true) {
            return Err(changed());
        }

        let codec = KeyCodec::new(&schema)?;
        let mut conditions = Vec::from_iter(key_condition(&codec, ranges));
        if table.filtered {
            let filter = sql.query_one(FILTER, &[&sessions.source.publication, &table.oid]).await?;
            conditions.push(filter.try_get(0)?);
        }
        let narrowed: String =
            conditions.iter().map(|condition| format!(" AND ({condition})")).collect();
        let columns = table.column_list(0..table.columns.len());
        let query = format!(
            "COPY (SELECT {columns} FROM {} WHERE true{narrowed}) TO STDOUT",
            table.relation(name)
        );
        let relations = Definitions::of_relations(sql, &table).await?;
        let types = Definitions::of_types(sql, &table).await?;
        *is_copying = true;
        let lines = Some(Box::pin(sql.copy_out(&query).await?));
        if !relations.are_current(sessions.present().await?).await? {
            return Err(changed());
        }
        Ok(Self {
            name: name.clone(),
            schema,
            fingerprint: table,
            rows_estimate: files.get::<_, i64>(1) as u64,
            codec,
            lines,
            types,
            has_large_row: false,
        })
    }

    async fn read(
        &mut self,
        transaction: &mut Transaction,
    ) -> Result<Option<Batch>, PostgresError> {
        let row_bytes_max = transaction.sessions.source.row_bytes_max;
        let mut rows = BatchBuilder::default();
        let mut key = Vec::new();
        let mut cells = Vec::new();
        while let Some(lines) = self.lines.as_mut().filter(|_| !rows.is_full()) {
            // The server sends each row as a message of its own.
            let Some(line) = lines.next().await.transpose()? else {
                self.lines = None;
                transaction.is_copying = false;
                if let Some(types) = self.types.take()
                    && !types.are_current(transaction.sessions.present().await?).await?
                {
                    return Err(changed(&self.name));
                }
                break;
            };
            key.clear();
            cells.clear();
            // Escapes double a value at most, and a column takes three bytes more.
            let least = (line.len() / 2).saturating_sub(2 * self.schema.columns.len());
            if least <= row_bytes_max {
                copy_text::to_row(&line, &mut cells)?;
            }
            self.has_large_row = least > row_bytes_max
                || (cells.len() > row_bytes_max
                    && text_bytes(Cells(&cells).flatten()) > row_bytes_max);
            if self.has_large_row {
                break;
            }
            drop(line);
            for (position, column) in self.schema.key.iter().enumerate() {
                let Some(Ok(Cell::Text(text))) = Cells(&cells).nth(*column as usize) else {
                    return Err(Malformed("row with no key").into());
                };
                self.codec
                    .push(position, text, &mut key)
                    .map_err(|error| PostgresError::misconfigured(error.to_string()))?;
            }
            rows.push(Header::default(), &key, &cells);
        }
        Ok(Some(rows.finish()).filter(|rows| !rows.is_empty()))
    }
}

fn changed(name: &TableName) -> PostgresError {
    PostgresError::transient(format!("{name} changed while its snapshot was being taken"))
}

/// SQLSTATE class 22 is bad data, such as bytes that cannot be converted to UTF-8.
fn of_read(error: PostgresError) -> SourceError {
    match error.code().is_some_and(|code| code.starts_with("22")) {
        true => SourceError::BadRow(format!(
            "PostgreSQL cannot send one of its rows: {error}. Correct or delete that row"
        )),
        false => error.into(),
    }
}

/// A condition that every key in `ranges` meets, if SQL orders the first key column as we do.
fn key_condition(codec: &KeyCodec, ranges: &[KeyRange]) -> Option<String> {
    let column =
        codec.columns().first().filter(|column| !column.array && column.type_name != "oid")?;
    let cast = match column.kind() {
        pb::Kind::Integer => "int8",
        pb::Kind::Uuid => "uuid",
        _ => return None,
    };
    let bound = |operator: &str, key: Option<&watchd_proto::Key>| {
        let value = key.and_then(|key| codec.describe(&key.0).ok()?.into_iter().next());
        value.map_or("true".into(), |value| {
            format!("{} {operator} {}::{cast}", quote_ident(&column.name), quote_literal(&value))
        })
    };
    let each = ranges.iter().map(|range| {
        format!("{} AND {}", bound(">=", Some(&range.start)), bound("<=", range.end.as_ref()))
    });
    Some(each.collect::<Vec<_>>().join(" OR "))
}
