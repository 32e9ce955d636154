//! The source's tables, types and publication, as one session sees them.

use std::collections::BTreeMap;

use serde::Deserialize;
use tokio_postgres::{Client, NoTls, Statement};

#[derive(Deserialize)]
pub struct Catalog {
    pub major: u32,
    pub publication: Option<Publication>,
    pub relations: Vec<Relation>,
    /// Each type's labels.
    pub enums: BTreeMap<String, Vec<String>>,
    /// Each type's attributes, with their types.
    pub composites: BTreeMap<String, Vec<(String, String)>>,
}

#[derive(Deserialize)]
pub struct Publication {
    pub has_all_tables: bool,
    pub is_via_root: bool,
    /// Whether `publish` leaves out a kind of change.
    pub is_narrowed: bool,
    pub has_generated: bool,
    pub schemas: Vec<String>,
}

#[derive(Deserialize)]
pub struct Relation {
    pub oid: u32,
    /// With its schema, unless that is `public`.
    pub name: String,
    pub schema: String,
    pub is_partitioned: bool,
    pub is_partition: bool,
    pub is_unlogged: bool,
    pub is_detaching: bool,
    /// By partitioning or by inheritance.
    pub parent: Option<u32>,
    /// As `pg_class.relreplident`.
    pub identity: char,
    pub primary_key: Option<String>,
    pub unique_index: Option<String>,
    pub listing: Option<Listing>,
    pub columns: Vec<Column>,
}

/// A table's own entry in the publication.
#[derive(Deserialize)]
pub struct Listing {
    pub has_filter: bool,
    pub columns: Option<Vec<i16>>,
}

#[derive(Deserialize)]
pub struct Column {
    pub number: i16,
    pub name: String,
    pub type_name: String,
    /// As `pg_attribute.attgenerated`.
    pub generated: String,
}

impl Relation {
    /// Without its schema.
    pub fn bare_name(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    /// The columns that are in no key.
    pub fn payload(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !["id", "u"].contains(&column.name.as_str()))
    }
}

impl Publication {
    /// Whether it has the relation with no listing. A listing's filter then counts for nothing.
    pub fn covers(&self, relation: &Relation) -> bool {
        self.has_all_tables || self.schemas.contains(&relation.schema)
    }

    pub fn has(&self, relation: &Relation) -> bool {
        self.covers(relation) || relation.listing.is_some()
    }
}

impl Catalog {
    pub fn named(&self, name: &str) -> Option<&Relation> {
        self.relations.iter().find(|relation| relation.name == name)
    }

    pub fn with_oid(&self, oid: u32) -> Option<&Relation> {
        self.relations.iter().find(|relation| relation.oid == oid)
    }

    pub fn parent(&self, relation: &Relation) -> Option<&Relation> {
        self.with_oid(relation.parent?)
    }

    /// The relation, and then each partitioned table that shows its rows.
    pub fn lineage<'a>(&'a self, relation: &'a Relation) -> impl Iterator<Item = &'a Relation> {
        std::iter::successors(Some(relation), |below| {
            self.parent(below).filter(|_| below.is_partition && !below.is_detaching)
        })
    }

    /// The relation, and its partitions at every depth.
    pub fn tree<'a>(&'a self, root: &'a Relation) -> impl Iterator<Item = &'a Relation> {
        let is_below = |part: &&Relation| self.lineage(part).any(|above| above.oid == root.oid);
        self.relations.iter().filter(is_below)
    }

    /// The relations that hold the rows of `root`.
    pub fn leaves<'a>(&'a self, root: &'a Relation) -> impl Iterator<Item = &'a Relation> {
        self.tree(root).filter(|part| !part.is_partitioned)
    }
}

/// A session that can read the catalog.
pub struct Connection {
    pub sql: Client,
    read_catalog: Statement,
}

impl Connection {
    pub async fn open(url: &str) -> anyhow::Result<Self> {
        let (sql, connection) = tokio_postgres::connect(url, NoTls).await?;
        tokio::spawn(connection);
        let has_schemas = "SELECT to_regclass('pg_publication_namespace') IS NOT NULL";
        let schemas = match sql.query_one(has_schemas, &[]).await?.get(0) {
            true => "SELECT pnnspid FROM pg_publication_namespace",
            false => "SELECT 0::oid",
        };
        let query = include_str!("catalog.sql").replace("{published_schemas}", schemas);
        let read_catalog = sql.prepare(&query).await?;
        Ok(Self { sql, read_catalog })
    }

    pub async fn catalog(&self) -> anyhow::Result<Catalog> {
        Ok(serde_json::from_str(self.sql.query_one(&self.read_catalog, &[]).await?.get(0))?)
    }
}
