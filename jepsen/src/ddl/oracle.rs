//! What the source published at each place in its WAL, by plain SQL and with no code of watchd's.
//!
//! One task runs every session's statements, one at a time, and reads the tables after each commit
//! and before the next. So each reading is the state at exactly that commit. The commit's end in the
//! WAL comes from a `test_decoding` slot, by transaction id, which adds nothing to the transaction.
//!
//! A table that an open transaction has locked cannot be read. It keeps its last state if the commit
//! cannot have changed it. Otherwise its state is unknown until it can be read again.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, ensure};
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

use super::catalog::{Catalog, Column, Connection, Publication, Relation};
use super::row::{Row, row_of};
use super::schema::WATCHED;

#[derive(Clone)]
pub enum TableState {
    Unpublished,
    Unknown,
    Published(Arc<Published>),
}

pub struct Published {
    pub oid: u32,
    pub is_filtered: bool,
    /// Sorted.
    pub rows: Vec<Row>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Insert,
    Update,
    Delete,
}

/// A change of one row of a logged relation.
pub struct Write {
    pub op: Op,
    /// As the statement returned it.
    pub row: Row,
    /// That relation, and the partitioned tables that it was then part of.
    pub tables: Vec<u32>,
}

/// What a transaction did.
#[derive(Default)]
pub struct Effects {
    pub xid: u64,
    pub has_ddl: bool,
    /// The relations that it had locked.
    pub locked: Vec<u32>,
    pub writes: Vec<Write>,
}

pub struct Commit {
    /// The end of its commit record.
    pub lsn: u64,
    pub effects: Effects,
    pub tables: BTreeMap<&'static str, TableState>,
}

pub struct Oracle {
    connection: Connection,
    /// Until `finish`, each has for its `lsn` a position between it and the next.
    commits: Vec<Commit>,
}

impl Oracle {
    /// The tables as they are now stand for every version before the first commit.
    pub async fn begin(url: &str) -> anyhow::Result<Self> {
        let connection = Connection::open(url).await?;
        let slot = "SELECT pg_create_logical_replication_slot('oracle', 'test_decoding')";
        let created = connection.sql.batch_execute(slot).await;
        created.context("the oracle needs PostgreSQL's test_decoding")?;
        connection.sql.batch_execute("SET lock_timeout = '1ms'").await?;
        let tables = WATCHED.map(|name| (name, TableState::Unknown)).into();
        let commits = vec![Commit { lsn: 0, effects: Effects::default(), tables }];
        let mut oracle = Self { connection, commits };
        oracle.read_unknown().await?;
        Ok(oracle)
    }

    /// To be called after each commit, and before the next.
    pub async fn record(&mut self, effects: Effects) -> anyhow::Result<()> {
        let position = "SELECT (pg_current_wal_insert_lsn() - '0/0')::int8";
        let lsn = self.connection.sql.query_one(position, &[]).await?.get::<_, i64>(0) as u64;
        let catalog = self.connection.catalog().await?;
        let mut tables = self.commits.last().context("there is a first state")?.tables.clone();
        for (name, state) in &mut tables {
            let mut tree = catalog.named(name).into_iter().flat_map(|table| catalog.tree(table));
            let may_differ = effects.has_ddl || tree.any(|part| effects.locked.contains(&part.oid));
            match read(&self.connection, &catalog, name).await? {
                TableState::Unknown if !may_differ => {}
                now => *state = now,
            }
        }
        self.commits.push(Commit { lsn, effects, tables });
        Ok(())
    }

    /// To be called after a rollback, which frees locks and leaves the last commit's state.
    pub async fn read_unknown(&mut self) -> anyhow::Result<()> {
        let last = self.commits.last_mut().context("there is a first state")?;
        for (name, state) in &mut last.tables {
            if matches!(state, TableState::Unknown) {
                let catalog = self.connection.catalog().await?;
                *state = read(&self.connection, &catalog, name).await?;
            }
        }
        Ok(())
    }

    /// The commits in their order. No transaction may be open.
    pub async fn finish(mut self) -> anyhow::Result<Vec<Commit>> {
        let query = "SELECT xid::text::int8, (lsn - '0/0')::int8 \
                     FROM pg_logical_slot_get_changes('oracle', NULL, NULL) WHERE data LIKE 'COMMIT%'";
        self.connection.sql.batch_execute("RESET lock_timeout").await?;
        let rows = self.connection.sql.query(query, &[]).await?;
        let ends: HashMap<i64, i64> = rows.iter().map(|row| (row.get(0), row.get(1))).collect();
        let mut previous = 0;
        for commit in &mut self.commits {
            let bounds = previous..=commit.lsn;
            previous = commit.lsn;
            // One that is not decoded has changed nothing that is logged, and keeps its upper bound.
            if let Some(&end) = ends.get(&(commit.effects.xid as i64)) {
                ensure!(bounds.contains(&(end as u64)), "the oracle's commits are out of order");
                commit.lsn = end as u64;
            }
        }
        Ok(self.commits)
    }
}

async fn read(source: &Connection, catalog: &Catalog, name: &str) -> anyhow::Result<TableState> {
    let Some((table, publication)) = catalog.named(name).zip(catalog.publication.as_ref()) else {
        return Ok(TableState::Unpublished);
    };
    // Rows go by the name of the topmost published table that shows them.
    let topmost = catalog.lineage(table).filter(|above| publication.has(above)).last();
    if topmost.is_none_or(|topmost| topmost.oid != table.oid) {
        return Ok(TableState::Unpublished);
    }
    match select(source, catalog, publication, table).await {
        Ok(published) => Ok(TableState::Published(published.into())),
        Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
            Ok(TableState::Unknown)
        }
        Err(error) => Err(error).with_context(|| format!("the oracle cannot read {name}")),
    }
}

async fn select(
    source: &Connection,
    catalog: &Catalog,
    publication: &Publication,
    table: &Relation,
) -> Result<Published, tokio_postgres::Error> {
    let mut conditions = vec!["true".to_owned()];
    // For each leaf, the names of the columns that it publishes.
    let mut shown = HashMap::new();
    for leaf in catalog.leaves(table) {
        // PostgreSQL takes the filter and the column list from the relation that it publishes as.
        let ruling = if publication.is_via_root { table } else { leaf };
        let listing = ruling.listing.as_ref().filter(|_| !publication.covers(ruling));
        if listing.is_some_and(|listing| listing.has_filter) {
            let query =
                "SELECT pg_get_expr(prqual, prrelid) FROM pg_publication_rel WHERE prrelid = $1";
            let filter: String = source.sql.query_one(query, &[&ruling.oid]).await?.get(0);
            conditions.push(format!("(tableoid <> {} OR {filter})", leaf.oid));
        }
        let is_shown = |column: &&Column| match listing.and_then(|it| it.columns.as_ref()) {
            Some(numbers) => numbers.contains(&column.number),
            None if column.generated == "s" => publication.has_generated,
            None => column.generated.is_empty(),
        };
        let names = ruling.columns.iter().filter(is_shown).map(|column| column.name.as_str());
        shown.insert(leaf.oid.to_string(), Vec::from_iter(names));
    }
    let only = if table.is_partitioned { "" } else { "ONLY" };
    let query =
        format!("SELECT tableoid, * FROM {only} {} WHERE {}", table.name, conditions.join(" AND "));
    let mut rows = Vec::new();
    for message in source.sql.simple_query(&query).await? {
        if let SimpleQueryMessage::Row(row) = message {
            let names = &shown[row.get(0).unwrap_or_default()];
            rows.push(row_of(names.iter().map(|name| (*name, row.get(*name)))));
        }
    }
    rows.sort();
    Ok(Published { oid: table.oid, is_filtered: conditions.len() > 1, rows })
}
