//! Reading the publication's tables from PostgreSQL's catalog.

mod admit;
mod description;
mod entries;
mod fingerprint;
mod key_advice;
mod partition_keys;
mod review;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::task::block_in_place;
use tokio_postgres::{Client, Statement};
use watchd_proto::{Malformed, TableName};

use self::admit::Admission;
pub use self::description::{Description, fingerprint_of};
use self::entries::{Document, Types};
pub use self::fingerprint::Fingerprint;
pub use self::partition_keys::PartitionKeys;
use super::wire::PostgresError;
use crate::settings::PostgresSource;

/// Publishing whole schemas came with version 15.
const NO_SCHEMAS: &str =
    "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid, '0'::xid AS xmax WHERE false)";

/// Of these transactions, those that may have a commit in the WAL that is not visible yet.
/// One that is idle has not begun to commit, but only some roles may see that it is.
const UNDECIDED: &str = "
    SELECT id FROM unnest($1::int8[]) id
    WHERE CASE WHEN age((id & 4294967295)::text::xid) > 0 THEN pg_xact_status(id::text::xid8) <> 'aborted' END
      AND NOT EXISTS (SELECT FROM pg_stat_activity
                      WHERE backend_xid::text::int8 = id & 4294967295 AND state = 'idle in transaction')";

/// The transactions that have a lock with which to add a partition. Adding one changes no catalog
/// row that we can see.
const ATTACHING: &str = "
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
    SELECT taken.relation, own.transactionid::text::int8
    FROM locks taken JOIN locks own USING (virtualtransaction)
    WHERE taken.relation = ANY ($1) AND taken.mode IN ('ShareUpdateExclusiveLock', 'AccessExclusiveLock')
      AND taken.database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'";

pub struct Published {
    /// An error says why the table cannot be watched.
    pub fingerprint: Result<Arc<Fingerprint>, String>,
    changing: BTreeSet<u32>,
    /// The oids in its tree that can have partitions.
    parents: Vec<u32>,
}

pub type PublishedTables = BTreeMap<TableName, Published>;

pub struct CatalogReader {
    statement: Statement,
    attaching: Statement,
    /// The result of [`ATTACHING`] from just before the document.
    attachers: Vec<(u32, u32)>,
    source: PostgresSource,
    last_document: String,
    /// What `last_document` describes.
    last_tables: Arc<PublishedTables>,
    /// Every transaction below this one had ended when the document was read.
    pub oldest_open: i64,
}

impl CatalogReader {
    pub async fn prepare(sql: &Client, source: &PostgresSource) -> Result<Self, PostgresError> {
        let has_schemas = sql
            .query_one("SELECT to_regclass('pg_publication_namespace') IS NOT NULL", &[])
            .await?;
        let schemas = if has_schemas.get(0) { "pg_publication_namespace" } else { NO_SCHEMAS };
        // Planning `read.sql` costs several times as much as running it.
        sql.batch_execute("SET plan_cache_mode = force_generic_plan").await?;
        let statement = sql
            .prepare(&include_str!("read.sql").replace("{publication_namespace}", schemas))
            .await?;
        Ok(Self {
            statement,
            attaching: sql.prepare(ATTACHING).await?,
            attachers: Vec::new(),
            source: source.clone(),
            last_document: String::new(),
            last_tables: Arc::default(),
            oldest_open: 0,
        })
    }

    /// All published tables, or the one with oid `only`. The same `Arc` while nothing changes.
    pub async fn read(
        &mut self,
        sql: &Client,
        only: Option<u32>,
    ) -> Result<Arc<PublishedTables>, PostgresError> {
        // Locks first: one is released only after its commit has become visible.
        let parents: Vec<&u32> =
            self.last_tables.values().flat_map(|table| &table.parents).collect();
        self.attachers.clear();
        if !parents.is_empty() {
            let rows = sql.query(&self.attaching, &[&parents]).await?;
            self.attachers
                .extend(rows.iter().map(|row| (row.get::<_, u32>(0), row.get::<_, i64>(1) as u32)));
        }
        let row = sql.query_one(&self.statement, &[&self.source.publication, &only]).await?;
        let text = &*String::from_utf8_lossy(row.get(0));
        if text != self.last_document {
            let document = block_in_place(|| serde_json::from_str(text)).map_err(|error| {
                tracing::error!(%error, "the catalog's document has an unexpected shape");
                Malformed("catalog")
            })?;
            self.last_tables = Arc::new(block_in_place(|| self.interpret(&document)));
            self.last_document = text.to_owned();
        }
        self.oldest_open = row.get(1);
        Ok(self.last_tables.clone())
    }

    fn interpret(&self, document: &Document) -> PublishedTables {
        let Some(publication) = &document.publication else { return PublishedTables::new() };
        let types = Types::new(&document.types);
        let admission =
            Admission { source: &self.source, role: &document.role, publication, types: &types };
        let mut tables = PublishedTables::new();
        for tree in &document.tables {
            let used = types.closure(tree[0].attributes.iter().map(|attribute| attribute.type_oid));
            let changing = tree.iter().flat_map(|relation| &relation.changing);
            let changing =
                changing.chain(used.iter().flat_map(|entry| &entry.changing)).copied().collect();
            let parents = tree.iter().filter(|relation| relation.kind == 'p');
            let parents = parents.map(|relation| relation.oid).collect();
            tables.insert(
                tree[0].name(),
                Published {
                    fingerprint: admission.admit(tree).map(Arc::new).map_err(|it| it.to_string()),
                    changing,
                    parents,
                },
            );
        }
        tables
    }

    /// The tables of the last read whose DDL may be in the WAL already, but is not yet visible to us.
    pub async fn changing(&self, sql: &Client) -> Result<BTreeSet<TableName>, PostgresError> {
        // A catalog row has 32 bits of a transaction's id. One older than `oldest_open` has ended, and
        // since we do not see its change, it aborted.
        let widen = |xid: u32| {
            let ahead = xid.wrapping_sub(self.oldest_open as u32) as i32;
            (ahead >= 0).then(|| self.oldest_open + i64::from(ahead))
        };
        let tables = &self.last_tables;
        let changing = |table: &Published| -> BTreeSet<u32> {
            let attachers = self.attachers.iter().filter(|(oid, _)| table.parents.contains(oid));
            attachers.map(|(_, xid)| xid).chain(&table.changing).copied().collect()
        };
        let recent: BTreeSet<i64> = tables.values().flat_map(changing).filter_map(widen).collect();
        if recent.is_empty() {
            return Ok(BTreeSet::new());
        }
        let rows = sql.query(UNDECIDED, &[&Vec::from_iter(recent)]).await?;
        let undecided: BTreeSet<u32> = rows.iter().map(|row| row.get::<_, i64>(0) as u32).collect();
        let affected = tables.iter().filter(|(_, table)| !changing(table).is_disjoint(&undecided));
        Ok(affected.map(|(name, _)| name.clone()).collect())
    }
}
