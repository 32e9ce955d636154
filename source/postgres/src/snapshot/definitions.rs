//! A query reads rows as of its snapshot, but by the newest columns, partitions and enum labels.
//! So a copy is right only if those were still the snapshot's, which takes a second session to see.

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::catalog::Fingerprint;
use crate::wire::PostgresError;

const MARKS: &str = "
    SELECT count(*) || ' ' || coalesce(sum(xmin::text::int8), 0) FROM (
      SELECT xmin FROM pg_attribute WHERE attrelid = ANY ($1) AND attnum > 0
      UNION ALL SELECT xmin FROM pg_inherits WHERE inhparent = ANY ($1)
      UNION ALL SELECT xmin FROM pg_enum WHERE oid = ANY ($2)
      UNION ALL SELECT a.xmin FROM pg_type t JOIN pg_attribute a ON attrelid = typrelid WHERE t.oid = ANY ($2)
    ) written";

/// Some catalog rows, as a snapshot has them.
pub struct Definitions {
    relations: Vec<u32>,
    types: Vec<u32>,
    marks: String,
}

impl Definitions {
    /// They matter when the query is planned. Its locks then keep all but new partitions away.
    pub async fn of_relations(sql: &Client, table: &Fingerprint) -> Result<Self, PostgresError> {
        Self::read(sql, table.storage.keys().copied().collect(), Vec::new()).await
    }

    /// They matter until the last row is printed, and no lock protects them.
    pub async fn of_types(
        sql: &Client,
        table: &Fingerprint,
    ) -> Result<Option<Self>, PostgresError> {
        let types = Vec::from_iter(table.type_definitions.keys().copied());
        if types.is_empty() {
            return Ok(None);
        }
        Self::read(sql, Vec::new(), types).await.map(Some)
    }

    async fn read(
        sql: &Client,
        relations: Vec<u32>,
        types: Vec<u32>,
    ) -> Result<Self, PostgresError> {
        let marks = sql
            .query_typed_one(MARKS, &[(&relations, Type::OID_ARRAY), (&types, Type::OID_ARRAY)])
            .await?
            .get(0);
        Ok(Self { relations, types, marks })
    }

    pub async fn are_current(self, present: &Client) -> Result<bool, PostgresError> {
        let now = Self::read(present, self.relations, self.types).await?;
        Ok(now.marks == self.marks)
    }
}
