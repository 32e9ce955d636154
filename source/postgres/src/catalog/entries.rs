//! The document that `read.sql` returns.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use watchd_proto::TableName;
use watchd_proto::pb::Kind;

#[derive(Deserialize)]
pub struct Document {
    pub role: String,
    pub publication: Option<Publication>,
    /// Each is a published table, then its partitions at every level.
    pub tables: Vec<Vec<Relation>>,
    pub types: Vec<Type>,
}

#[derive(Clone, Deserialize)]
pub struct Publication {
    pub oid: u32,
    pub changed_by: String,
    pub complete: bool,
    pub via_root: bool,
    pub generated: bool,
    pub all_tables: bool,
    /// Column lists and row filters came with version 15.
    pub has_column_lists: bool,
    /// Version 14 decides once in a connection whether, and as what, a table is published. So a
    /// table that was written to before it was attached stays out of the stream.
    pub follows_attachment: bool,
}

#[derive(Default, Deserialize)]
pub struct Relation {
    pub oid: u32,
    pub schema: String,
    pub schema_oid: u32,
    /// The transaction that last changed its schema.
    pub schema_mark: i64,
    pub name: String,
    /// See `mark.sql`.
    pub mark: i64,
    pub kind: char,
    pub logged: bool,
    /// Changes when the relation is rewritten, truncated or attached again.
    pub storage: String,
    /// Changes with any DDL on a column.
    pub columns_mark: Option<i64>,
    /// The transaction that made it as a partition, unless it has been truncated or rewritten since.
    pub born_by: Option<u32>,
    /// The oid of the table for its large values, or zero.
    pub toast: u32,
    /// The transaction that made that table neither made this one nor changed a column of it.
    pub toast_is_alone: Option<bool>,
    /// For a published partition of tables that are not published: those.
    pub ancestors: Vec<u32>,
    /// The transactions that attached it or an ancestor, other than the one that created it.
    pub attach_xids: Vec<u32>,
    /// It may have been in the publication before it was a partition.
    pub published_alone: bool,
    pub identity: char,
    /// It is a partition of another table, or inherits from one.
    pub has_parent: bool,
    pub hidden_rows: bool,
    pub schema_usable: bool,
    pub listing: Option<PublicationEntry>,
    pub schema_listing: Option<String>,
    pub attributes: Vec<Attribute>,
    /// The valid unique indexes on plain columns, oldest first.
    pub indexes: Vec<Index>,
}

#[derive(Deserialize)]
pub struct PublicationEntry {
    pub oid: u32,
    pub filtered: bool,
    pub columns: Option<Vec<i16>>,
}

#[derive(Default, Deserialize)]
pub struct Attribute {
    pub number: i16,
    pub name: String,
    pub dropped: bool,
    pub generated: String,
    pub type_oid: u32,
    pub type_name: String,
    pub not_null: bool,
    /// Its collation is nondeterministic.
    pub loose: bool,
    /// Rows from before the column was added have its default.
    pub backfilled: bool,
    /// That default, unless it is long.
    pub fill: Option<String>,
    pub readable: Option<bool>,
}

#[derive(Deserialize)]
pub struct Index {
    pub name: String,
    pub primary: bool,
    /// The oid of its constraint, which outlives a REINDEX, or else its own.
    pub constraint_oid: u32,
    pub identity: bool,
    pub immediate: bool,
    pub columns: Vec<i16>,
}

#[derive(Deserialize)]
pub struct Type {
    pub oid: u32,
    base: u32,
    element: u32,
    delimiter: char,
    pub is_enum: bool,
    /// The oid of the relation that has a composite's fields, or zero.
    pub relation: u32,
    /// A composite's fields, with zero for one that was dropped.
    pub parts: Vec<u32>,
    subtypes: Vec<u32>,
    pub labels: Vec<(u32, String)>,
    /// By oid, a text that changes with any rename that its values may show, even one that is undone.
    pub name_versions: Vec<(u32, String)>,
}

impl Type {
    /// As `regclass` does.
    pub fn prints_names(&self) -> bool {
        !self.is_enum && !self.name_versions.is_empty()
    }
}

impl Relation {
    /// Whether the role is denied this column, by grants on other columns or perhaps on a parent.
    pub fn is_denied(&self, column: &str) -> bool {
        let readable =
            || self.attributes.iter().filter(|it| !it.dropped && it.readable != Some(false));
        (self.has_parent || readable().next().is_some()) && readable().all(|it| it.name != column)
    }

    pub fn name(&self) -> TableName {
        TableName::new(&self.schema, &self.name)
    }

    pub fn columns_of(&self, index: &Index) -> Vec<&Attribute> {
        let find =
            |number: &i16| self.attributes.iter().find(|attribute| attribute.number == *number);
        index.columns.iter().filter_map(find).collect()
    }

    /// The index whose columns PostgreSQL sends with updates and deletes. None under FULL.
    pub fn identity_index(&self) -> Option<&Index> {
        let chosen = |index: &&Index| match self.identity {
            'd' => index.primary,
            'i' => index.identity,
            _ => false,
        };
        self.indexes.iter().find(chosen).filter(|index| index.immediate)
    }

    /// Of the indexes that can key it, the primary one or else the oldest.
    pub fn best_index(&self) -> Option<&Index> {
        let usable = || self.indexes.iter().filter(|index| self.can_key(index));
        usable().find(|index| index.primary).or(usable().next())
    }

    /// Whether no two rows share the index's columns, even for a moment.
    pub fn can_key(&self, index: &Index) -> bool {
        index.immediate && self.columns_of(index).iter().all(|column| column.not_null)
    }
}

pub struct Types<'a>(BTreeMap<u32, &'a Type>);

impl<'a> Types<'a> {
    pub fn new(types: &'a [Type]) -> Self {
        Self(types.iter().map(|entry| (entry.oid, entry)).collect())
    }

    fn base_type(&self, mut oid: u32) -> u32 {
        while let Some(domain) = self.0.get(&oid).filter(|entry| entry.base != 0) {
            oid = domain.base;
        }
        oid
    }

    /// How to read values of a type, and whether they are arrays of that.
    pub fn kind(&self, oid: u32) -> (Kind, bool) {
        let oid = self.base_type(oid);
        match self.0.get(&oid).and_then(|entry| self.0.get(&entry.element)) {
            Some(element) if element.delimiter == ',' => {
                (builtin_kind(self.base_type(element.oid)), true)
            }
            _ => (builtin_kind(oid), false),
        }
    }

    /// The given types, and all that they are made of.
    pub fn closure(&self, roots: impl Iterator<Item = u32>) -> Vec<&'a Type> {
        let mut pending = Vec::from_iter(roots);
        let mut seen = BTreeSet::new();
        let mut found = Vec::new();
        while let Some(oid) = pending.pop() {
            if let Some(entry) = self.0.get(&oid).filter(|_| seen.insert(oid)) {
                pending.extend(
                    [entry.base, entry.element].iter().chain(&entry.parts).chain(&entry.subtypes),
                );
                found.push(*entry);
            }
        }
        found
    }
}

fn builtin_kind(oid: u32) -> Kind {
    use tokio_postgres::types::Type;
    match Type::from_oid(oid).unwrap_or(Type::TEXT) {
        Type::BOOL => Kind::Bool,
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => Kind::Integer,
        Type::FLOAT4 | Type::FLOAT8 => Kind::Float,
        Type::NUMERIC => Kind::Numeric,
        Type::BPCHAR => Kind::PaddedText,
        Type::BYTEA => Kind::Bytea,
        Type::UUID => Kind::Uuid,
        Type::DATE => Kind::Date,
        Type::TIME => Kind::Time,
        Type::TIMESTAMP => Kind::Timestamp,
        Type::TIMESTAMPTZ => Kind::Timestamptz,
        Type::JSON | Type::JSONB => Kind::Json,
        _ => Kind::Unspecified,
    }
}
