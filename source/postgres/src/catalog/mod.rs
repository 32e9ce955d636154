//! Reading the publication's tables from PostgreSQL's catalog.

pub mod admit;
mod description;
pub mod entries;
mod fingerprint;
mod key_advice;
mod partition_keys;
mod review;
mod storage;
mod traces;
mod tripwire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::task::block_in_place;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};
use watchd_proto::{Malformed, TableName};

use self::admit::Admission;
pub use self::description::{Description, fingerprint_of};
use self::entries::{Document, Publication, Relation, Types};
pub use self::fingerprint::Fingerprint;
pub use self::partition_keys::PartitionKeys;
pub use self::storage::Storage;
pub use self::traces::DeletedRows;
pub use self::tripwire::Tripwire;
use self::tripwire::{EVERY_TABLE, ROLES};
use super::wire::{Charset, PostgresError};
use crate::settings::PostgresSource;

/// Publishing whole schemas came with version 15.
const NO_SCHEMAS: &str = "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid, \
                           '0'::xid AS xmin, '0'::xid AS xmax WHERE false)";

pub struct Published {
    /// An error says why the table cannot be watched.
    pub fingerprint: Result<Arc<Fingerprint>, String>,
    pub storage: Arc<Storage>,
    /// The oids of the table, and then of its partitions.
    relations: Vec<u32>,
    /// Those of them that can have partitions.
    parents: Vec<u32>,
    /// The other objects that its rows depend on.
    shared: BTreeSet<u32>,
    /// The relations whose filter or column list its changes would go through, if they joined the
    /// publication with one: its partitions, or with `publish_via_partition_root` its ancestors.
    other_filters: Vec<u32>,
    /// The same holds for any table that it became a partition of.
    obeys_parents: bool,
    /// As on version 14, where a partition that came and went may never have been streamed.
    needs_partitions_listed: bool,
}

/// The objects that tables depend on besides their own relations, by oid and in order.
#[derive(Clone, Default, PartialEq)]
struct Shared {
    schemas: Vec<u32>,
    enums: Vec<u32>,
    /// The relations that have the fields of composite types.
    composites: Vec<u32>,
    /// The types whose values print the names of other objects.
    naming: Vec<u32>,
}

#[derive(Default)]
pub struct PublishedTables {
    pub tables: BTreeMap<TableName, Published>,
    publication: Option<Publication>,
    /// For every table and partition, by oid: see `mark.sql`.
    marks: BTreeMap<u32, i64>,
    shared: Shared,
    /// All that any table's rows depend on.
    objects: BTreeSet<u32>,
}

pub struct CatalogReader {
    statement: Statement,
    has_schemas: bool,
    source: PostgresSource,
    charset: Option<Arc<Charset>>,
    last_document: String,
    /// What `last_document` describes.
    last_tables: Arc<PublishedTables>,
}

fn oid_array(oids: &[u32]) -> String {
    format!("'{{{}}}'::oid[]", Vec::from_iter(oids.iter().map(u32::to_string)).join(","))
}

fn sorted(oids: impl Iterator<Item = u32>) -> Vec<u32> {
    BTreeSet::from_iter(oids).into_iter().collect()
}

pub fn expand(sql: &str, has_schemas: bool) -> String {
    let schemas = if has_schemas { "pg_publication_namespace" } else { NO_SCHEMAS };
    (sql.replace("{publication_namespace}", schemas))
        .replace("{mark}", include_str!("mark.sql"))
        .replace("{named}", include_str!("named.sql"))
}

impl CatalogReader {
    pub async fn prepare(sql: &Client, source: &PostgresSource) -> Result<Self, PostgresError> {
        Self::prepare_with(sql, source, "IS NOT NULL").await
    }

    /// For reading one table at a time, at a cost that does not grow with the others.
    pub async fn prepare_for_one(
        sql: &Client,
        source: &PostgresSource,
    ) -> Result<Self, PostgresError> {
        Self::prepare_with(
            sql,
            source,
            "= ANY (ARRAY(SELECT rel FROM above UNION SELECT rel FROM below))",
        )
        .await
    }

    /// `is_concerned` follows a relation's oid.
    async fn prepare_with(
        sql: &Client,
        source: &PostgresSource,
        is_concerned: &str,
    ) -> Result<Self, PostgresError> {
        let read = include_str!("read.sql").replace("{is_concerned}", is_concerned);
        let has_schemas = "SELECT to_regclass('pg_publication_namespace') IS NOT NULL";
        let has_schemas = sql.query_one(has_schemas, &[]).await?.get(0);
        // Planning `read.sql` costs several times as much as running it.
        sql.batch_execute("SET plan_cache_mode = force_generic_plan").await?;
        Ok(Self {
            statement: sql.prepare(&expand(&read, has_schemas)).await?,
            has_schemas,
            source: source.clone(),
            charset: Charset::of(sql).await?,
            last_document: String::new(),
            last_tables: Arc::default(),
        })
    }

    /// Fills in the parts that several statements share.
    fn expand(&self, sql: &str) -> String {
        expand(sql, self.has_schemas)
    }

    /// All published tables, or the one with oid `only`. The same `Arc` while nothing changes.
    pub async fn read(
        &mut self,
        sql: &Client,
        only: Option<u32>,
    ) -> Result<Arc<PublishedTables>, PostgresError> {
        let row = sql.query_one(&self.statement, &[&self.source.publication, &only]).await?;
        let converted = self.charset.as_ref().map(|charset| charset.convert(row.get(0)));
        let text = &*String::from_utf8_lossy(converted.as_deref().unwrap_or(row.get(0)));
        if text != self.last_document {
            let document = block_in_place(|| serde_json::from_str(text)).map_err(|error| {
                tracing::error!(%error, "the catalog's document has an unexpected shape");
                Malformed("catalog")
            })?;
            self.last_tables = Arc::new(block_in_place(|| self.interpret(&document)));
            self.last_document = text.to_owned();
        }
        Ok(self.last_tables.clone())
    }

    fn interpret(&self, document: &Document) -> PublishedTables {
        let Some(publication) = &document.publication else { return PublishedTables::default() };
        let types = Types::new(&document.types);
        let admission =
            Admission { source: &self.source, role: &document.role, publication, types: &types };
        let relations = || document.tables.iter().flatten();
        let types_that =
            |has: fn(&entries::Type) -> bool| document.types.iter().filter(move |it| has(it));
        let tables =
            document.tables.iter().map(|tree| (tree[0].name(), describe(&admission, tree)));
        let tables = BTreeMap::from_iter(tables);
        let objects = tables.values().flat_map(|table| table.relations.iter().chain(&table.shared));
        PublishedTables {
            objects: objects.copied().collect(),
            tables,
            publication: Some(publication.clone()),
            marks: relations().map(|relation| (relation.oid, relation.mark)).collect(),
            shared: Shared {
                schemas: sorted(relations().map(|relation| relation.schema_oid)),
                enums: sorted(types_that(|it| it.is_enum).map(|it| it.oid)),
                composites: sorted(types_that(|it| it.relation != 0).map(|it| it.relation)),
                naming: sorted(types_that(entries::Type::prints_names).map(|it| it.oid)),
            },
        }
    }
}

fn describe(admission: &Admission<'_>, tree: &[Relation]) -> Published {
    let Admission { publication, types, .. } = admission;
    let fingerprint = admission.admit(tree).map(Arc::new).map_err(|it| it.to_string());
    let parents = tree.iter().filter(|relation| relation.kind == 'p');
    let parents = Vec::from_iter(parents.map(|relation| relation.oid));
    let relations = Vec::from_iter(tree.iter().map(|relation| relation.oid));
    let other_filters = match (publication.all_tables, publication.via_root) {
        (true, _) => Vec::new(),
        (false, true) => tree[0].ancestors.clone(),
        (false, false) => relations[1..].to_vec(),
    };
    let needs_partitions_listed = !publication.follows_attachment && !publication.all_tables;
    let obeys_parents = publication.via_root && !publication.all_tables;

    let mut shared = BTreeSet::from([EVERY_TABLE]);
    shared.extend(tree.iter().map(|relation| relation.schema_oid));
    for used in types.closure(tree[0].attributes.iter().map(|attribute| attribute.type_oid)) {
        shared.extend([used.oid, used.relation]);
        shared.extend(
            [Type::REGROLE, Type::ACLITEM].iter().any(|it| it.oid() == used.oid).then_some(ROLES),
        );
    }
    // A change to the publication's list locks the publication, and can change what a filter lets through.
    if !other_filters.is_empty() || fingerprint.as_ref().is_ok_and(|table| table.filtered) {
        shared.insert(publication.oid);
    }
    Published {
        fingerprint,
        storage: Arc::new(Storage::new(tree, publication)),
        relations,
        parents,
        shared,
        other_filters,
        obeys_parents,
        needs_partitions_listed,
    }
}
