//! `watchd verify --into`: comparing the tables that syncs keep in a target with the cluster's.

mod expected;
mod rows;
mod run;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use watchd_sdk::sink::SinkError;
use watchd_sdk::{Client, Cursor, Error, Selection, TableName, Version};

pub use self::rows::{Comparison, Difference};
use self::run::Verification;
pub(crate) use self::run::lacks_changes;
use super::Mapping;
use crate::database::{LedgerStore, comma_list, literal};
use crate::{DatabaseUrl, stop};

type Select<'a> = dyn Fn(&[String]) -> Result<Vec<Selection>, Error> + Sync + 'a;

pub struct Request<'a> {
    /// `None`: every sync that has tables there.
    pub name: Option<&'a str>,
    /// Empty: all of their tables.
    pub tables: &'a [TableName],
    pub mapping: Option<&'a Path>,
    /// Gives tables the conditions and columns that their sync runs with.
    pub select: &'a Select<'a>,
    /// How long to wait for a sync that is behind and makes no headway.
    pub timeout: Duration,
}

/// The outcome for one sync.
pub struct Report {
    pub sink: String,
    /// The lowest and the highest version compared. They differ only for a sharded sync.
    pub versions: (Version, Version),
    /// The sync did not reach the snapshot's version in time, and lacks changes.
    pub is_behind: bool,
    pub tables: Vec<TableReport>,
}

pub struct TableReport {
    pub source: TableName,
    pub target: String,
    pub comparison: Comparison,
    /// An expression may give another value each time, so these are not compared.
    pub computed: Vec<String>,
}

/// A row of `watchd_tables`.
struct SyncedTable {
    source: TableName,
    target: TableName,
    fingerprint: String,
}

fn spill_failed(error: rusqlite::Error) -> SinkError {
    stop(format!(
        "cannot keep the rows' hashes in a temporary file ({error}): set TMPDIR to a disk with room"
    ))
}

/// Each sync that the request names, with its tables.
async fn registry(
    url: &DatabaseUrl,
    request: &Request<'_>,
) -> Result<Vec<(LedgerStore, Vec<SyncedTable>)>, SinkError> {
    let mut sinks = Vec::new();
    for mut store in LedgerStore::inspectors(url, "sync").await? {
        for name in store.names().await? {
            let sql = format!(
                "SELECT source, name, fingerprint FROM watchd_tables WHERE sink = {} ORDER BY source",
                literal(&name)
            );
            let mut tables = Vec::new();
            for mut row in store.database().await?.query(&sql).await? {
                let [source, target, fingerprint] =
                    std::array::from_fn(|at| row[at].take().unwrap_or_default());
                tables.push(SyncedTable {
                    source: source.parse().map_err(stop)?,
                    target: target.parse().map_err(stop)?,
                    fingerprint,
                });
            }
            sinks.push((store.for_sink(&name), tables));
        }
    }
    let names = comma_list(sinks.iter().map(|(store, _)| store.name.clone()));
    sinks.retain(|(store, _)| request.name.is_none_or(|name| name == store.name));
    match request.name {
        _ if !sinks.is_empty() => Ok(sinks),
        Some(name) if !names.is_empty() => {
            Err(stop(format!("{url} has no sync named {name}: it has {names}")))
        }
        _ => Err(stop(format!(
            "no `watchd sync` has written to {url}, or this role may not read its tables"
        ))),
    }
}

/// Fails if the sync's cursor is for other rows or columns of the table.
pub(crate) fn check_filter(
    sink: &str,
    cursor: Option<&Cursor>,
    table: &TableName,
    selection: &Selection,
) -> Result<(), SinkError> {
    let covering = cursor.filter(|cursor| cursor.span_of(table).is_some());
    if covering.is_some_and(|cursor| cursor.filter_of(table) != selection.filter().digest()) {
        return Err(stop(format!(
            "sync {sink} keeps other rows or columns of {table}: pass the --where and --columns \
             that it runs with, and --name {sink} if other syncs write there too"
        )));
    }
    Ok(())
}

pub async fn verify(
    client: &Client,
    url: &DatabaseUrl,
    request: &Request<'_>,
) -> Result<Vec<Report>, SinkError> {
    let sinks = registry(url, request).await?;
    let sources = Vec::from_iter(
        sinks.iter().flat_map(|(_, tables)| tables).map(|filled| filled.source.clone()),
    );
    if let Some(table) = request.tables.iter().find(|table| !sources.contains(table)) {
        return Err(stop(format!("no sync has filled a copy of {table} in {url}")));
    }
    let mapping = request.mapping.map(|path| Mapping::read(path, &sources));
    let mapping = mapping.transpose()?.unwrap_or_default();
    let selections = (request.select)(&Vec::from_iter(sources.iter().map(TableName::to_string)));
    let selections = BTreeMap::from_iter(sources.iter().zip(selections.map_err(stop)?));
    let mut reports = Vec::new();
    for (mut store, mut tables) in sinks {
        let (ledger, _) = store.read().await?;
        let cursor = ledger.entries()[0].cursor.as_ref();
        tables.retain(|SyncedTable { source, .. }| match request.tables {
            // The sync may have been given fewer tables since.
            [] => cursor.is_none_or(|cursor| cursor.span_of(source).is_some()),
            named => named.contains(source),
        });
        for SyncedTable { source, .. } in &tables {
            check_filter(&store.name, cursor, source, &selections[source])?;
        }
        if !tables.is_empty() {
            let selections = tables.iter().map(|it| selections[&it.source].clone()).collect();
            let mut run = Verification {
                client,
                store,
                tables,
                selections,
                mapping: &mapping,
                timeout: request.timeout,
            };
            reports.push(run.report().await?);
        }
    }
    match reports.is_empty() {
        true => Err(stop(format!("no sync has committed a table in {url} yet"))),
        false => Ok(reports),
    }
}
