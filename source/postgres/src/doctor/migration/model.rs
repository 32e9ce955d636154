//! A copy of the catalog that statements can be applied to. It is cheap to clone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use tokio_postgres::Client;
use watchd_proto::TableName;

use super::syntax::{Name, strings};
use crate::catalog::expand;
use crate::wire::PostgresError;

pub type Oid = u32;
/// By name, with `public` for everyone.
pub type Roles = BTreeSet<String>;

/// Where the model keeps temporary tables.
pub const TEMPORARY: &str = "pg_temp";

#[derive(Clone, Deserialize)]
pub struct Model {
    pub major: u32,
    pub reader: Arc<Reader>,
    /// The role that owns most of the tables, and so is taken to run the migration.
    pub migrator: String,
    /// The migrator's setting.
    pub search_path: String,
    #[serde(skip)]
    pub session: Session,
    #[serde(skip)]
    pub publication_name: String,
    pub publication: Option<Publication>,
    pub schemas: BTreeMap<String, Schema>,
    pub default_grants: BTreeSet<DefaultGrant>,
    pub tables: BTreeMap<Oid, Arc<Table>>,
    pub types: Arc<BTreeMap<Oid, Type>>,
    /// From and to. These change no stored byte.
    pub binary_casts: Arc<BTreeSet<(Oid, Oid)>>,
    /// Overloads that are alike are one entry.
    pub functions: Arc<Vec<Function>>,
    #[serde(skip)]
    last_oid: Oid,
}

/// watchd's role.
#[derive(Deserialize)]
pub struct Reader {
    pub name: String,
    /// Those whose privileges it has.
    pub roles: Roles,
    pub bypasses_policies: bool,
}

#[derive(Clone, Default)]
pub struct Session {
    pub role: String,
    pub search_path: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
pub struct Publication {
    pub oid: Oid,
    pub all_tables: bool,
    pub via_root: bool,
    pub complete: bool,
    pub generated: bool,
    /// How often the migration has changed its options, its owner or its name.
    #[serde(skip)]
    pub changes: u32,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
pub struct Schema {
    /// Its entry in the publication.
    pub listing: Option<Oid>,
    pub users: Roles,
}

/// SELECT on new tables, or USAGE on new schemas.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct DefaultGrant {
    pub owner: String,
    pub schema: Option<String>,
    pub on_tables: bool,
    pub grantee: String,
}

#[derive(Clone, Default, Deserialize)]
pub struct Table {
    pub schema: String,
    pub name: String,
    /// How often the migration has moved it to another schema.
    #[serde(skip)]
    pub moves: u32,
    pub kind: char,
    pub row_type: Oid,
    pub logged: bool,
    pub identity: char,
    pub is_partition: bool,
    pub parents: Vec<Oid>,
    pub owner: String,
    pub has_policies: bool,
    pub forces_policies: bool,
    pub readers: Roles,
    pub listing: Option<Listing>,
    /// The highest column number ever used.
    pub last_column: i16,
    /// It has a table for large values. One that the migration would give it is not counted.
    pub has_toast: bool,
    pub columns: Vec<Column>,
    /// The valid unique indexes on plain columns, oldest first.
    pub indexes: Vec<Index>,
}

/// A table's entry in the publication.
#[derive(Clone, Deserialize)]
pub struct Listing {
    pub oid: Oid,
    pub columns: Option<Vec<i16>>,
    /// The columns that its row filter uses.
    pub filter: Option<Vec<i16>>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Column {
    pub number: i16,
    pub name: String,
    pub r#type: ColumnType,
    pub not_null: bool,
    /// As `attgenerated`.
    pub generated: String,
    /// The columns that it is generated from.
    pub inputs: Vec<i16>,
    /// It is not only inherited.
    pub is_local: bool,
    /// Rows from before it was added take its default from the catalog, until a rewrite.
    pub backfilled: bool,
    pub readers: Roles,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
pub struct ColumnType {
    /// Zero if it is unknown.
    pub oid: Oid,
    /// Such as a length.
    pub modifiers: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Index {
    pub oid: Oid,
    pub name: String,
    /// The index of the partitioned table that it is a part of.
    pub parent: Option<Oid>,
    pub is_constraint: bool,
    pub primary: bool,
    pub identity: bool,
    pub immediate: bool,
    pub columns: Vec<i16>,
    pub included: Vec<i16>,
    /// How often the migration has made it, or its constraint, again.
    #[serde(skip)]
    pub rebuilds: u32,
}

#[derive(Clone, Default, Deserialize)]
pub struct Type {
    pub schema: String,
    pub name: String,
    pub array: Oid,
    /// What a domain is over.
    pub base: Option<Oid>,
    /// A domain that not every value of its base fits.
    pub is_checked: bool,
    pub has_default: bool,
    pub is_composite: bool,
    /// The types of its elements, fields or bounds.
    pub parts: Vec<Oid>,
}

#[derive(Clone, Deserialize)]
pub struct Function {
    pub schema: String,
    pub name: String,
    pub is_volatile: bool,
    pub is_compiled: bool,
}

impl Table {
    pub fn full_name(&self) -> TableName {
        TableName::new(&self.schema, &self.name)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn column_mut(&mut self, name: &str) -> Option<&mut Column> {
        self.columns.iter_mut().find(|column| column.name == name)
    }

    pub fn names_of(&self, numbers: &[i16]) -> Vec<String> {
        let find = |number: &i16| self.columns.iter().find(|column| column.number == *number);
        numbers.iter().filter_map(find).map(|column| column.name.clone()).collect()
    }

    pub fn numbers_of(&self, names: &[String]) -> Vec<i16> {
        names.iter().filter_map(|name| self.column(name)).map(|column| column.number).collect()
    }

    pub fn push_column(&mut self, column: Column) {
        self.last_column += 1;
        self.columns.push(Column { number: self.last_column, ..column });
    }
}

impl Model {
    pub async fn read(sql: &Client, publication: &str) -> anyhow::Result<Self> {
        let has_schemas = "SELECT to_regclass('pg_publication_namespace') IS NOT NULL";
        let has_schemas = sql.query_one(has_schemas, &[]).await.map_err(PostgresError::from)?;
        let query = expand(include_str!("model.sql"), has_schemas.get(0));
        let row = sql.query_one(&query, &[&publication]).await.map_err(PostgresError::from)?;
        let mut model: Self = serde_json::from_str(row.get(0))?;
        model.publication_name = publication.into();
        model.session = model.first_session();
        Ok(model)
    }

    pub fn first_session(&self) -> Session {
        Session { role: self.migrator.clone(), search_path: parse_search_path(&self.search_path) }
    }

    /// PostgreSQL gives these last, so no database has them yet.
    pub fn new_oid(&mut self) -> Oid {
        self.last_oid = self.last_oid.max(Oid::MAX - (1 << 24)) + 1;
        self.last_oid
    }

    pub fn table(&self, oid: Oid) -> &Table {
        &self.tables[&oid]
    }

    pub fn table_mut(&mut self, oid: Oid) -> &mut Table {
        Arc::make_mut(self.tables.get_mut(&oid).expect("the oid is of a table in the model"))
    }

    pub fn tables_where(&self, is_wanted: impl Fn(&Table) -> bool) -> Vec<Oid> {
        self.tables.iter().filter(|(_, table)| is_wanted(table)).map(|(oid, _)| *oid).collect()
    }

    /// The schemas of the search path that exist.
    pub fn path(&self) -> impl Iterator<Item = &str> {
        let Session { role, search_path } = &self.session;
        let schemas = search_path.iter().map(move |it| if it == "$user" { role } else { it });
        schemas.filter(|it| self.schemas.contains_key(*it)).map(String::as_str)
    }

    /// What `find` gives in the first schema where it finds the name.
    pub fn search<T>(&self, name: &Name, find: impl Fn(&str) -> Option<T>) -> Option<T> {
        match &name.schema {
            Some(schema) => find(schema),
            None => [TEMPORARY, "pg_catalog"].into_iter().chain(self.path()).find_map(find),
        }
    }

    pub fn find_table(&self, name: &Name) -> Option<Oid> {
        self.search(name, |schema| self.table_named(schema, &name.name))
    }

    pub fn table_named(&self, schema: &str, name: &str) -> Option<Oid> {
        self.tables_where(|table| table.name == name && table.schema == schema).pop()
    }

    /// The table, then its partitions or the tables that inherit from it, each after its parent.
    pub fn family(&self, oid: Oid) -> Vec<Oid> {
        let mut family = vec![oid];
        let mut parents = BTreeSet::from([oid]);
        while !parents.is_empty() {
            let mut children =
                self.tables_where(|table| table.parents.iter().any(|it| parents.contains(it)));
            children.retain(|child| !family.contains(child));
            family.extend(&children);
            parents = children.into_iter().collect();
        }
        family
    }

    /// The table, then its partitions.
    pub fn tree(&self, oid: Oid) -> Vec<Oid> {
        if self.table(oid).kind == 'p' { self.family(oid) } else { vec![oid] }
    }

    /// The published table under whose name this one's rows are served.
    pub fn root(&self, oid: Oid) -> Option<Oid> {
        let table = self.table(oid);
        let parent = table.parents.first().filter(|_| table.is_partition);
        let is_implied = table.kind != 'f'
            && table.schema != TEMPORARY
            && (self.publication.as_ref()?.all_tables || self.schema_listing(table).is_some());
        let own = (is_implied || table.listing.is_some()).then_some(oid);
        parent.and_then(|parent| self.root(*parent)).or(own)
    }

    pub fn schema_listing(&self, table: &Table) -> Option<Oid> {
        self.schemas.get(&table.schema)?.listing
    }

    /// A table's own entry has no effect while its schema is published.
    pub fn listing_in_force<'a>(&self, table: &'a Table) -> Option<&'a Listing> {
        table.listing.as_ref().filter(|_| self.schema_listing(table).is_none())
    }

    pub fn publishes(&self, table: &Table, column: &Column) -> bool {
        let has_stored = self.publication.as_ref().is_some_and(|it| it.generated);
        match self.listing_in_force(table).and_then(|listing| listing.columns.as_ref()) {
            Some(listed) => listed.contains(&column.number),
            None => column.generated.is_empty() || (column.generated == "s" && has_stored),
        }
    }

    /// The type, then each that it is a domain over.
    pub fn domain_chain(&self, oid: Oid) -> impl Iterator<Item = Oid> {
        std::iter::successors(Some(oid), |oid| self.types.get(oid)?.base)
    }

    pub fn base_type(&self, oid: Oid) -> Oid {
        self.domain_chain(oid).last().unwrap_or(oid)
    }
}

pub fn parse_search_path(setting: &str) -> Vec<String> {
    let parsed = pg_query::parse(&format!("SET search_path = {setting}"), 0).ok();
    match parsed.and_then(|mut parsed| parsed.protobuf.stmts.pop()?.stmt?.node) {
        Some(pg_query::NodeEnum::VariableSetStmt(set)) => strings(&set.args),
        _ => Vec::new(),
    }
}
