//! `watchd verify --into`: comparing the tables that syncs keep in a target with the cluster's.

mod expected;
mod rows;
mod run;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use watchd_sdk::sink::SinkError;
use watchd_sdk::{Client, TableName, Version};

pub use self::rows::{Comparison, Difference};
use self::run::Run;
use super::Mapping;
use crate::database::Store;
use crate::{DatabaseUrl, stop};

pub struct Request<'a> {
    pub url: DatabaseUrl,
    /// `None`: every sync that has tables there.
    pub name: Option<&'a str>,
    /// Empty: all of their tables.
    pub tables: &'a [TableName],
    pub mapping: Option<&'a Path>,
    /// How long to wait for a sync that is behind and makes no headway.
    pub timeout: Duration,
}

/// Of one sync.
pub struct Report {
    pub sink: String,
    /// The lowest and the highest at which rows were compared. Only a sharded sync has two.
    pub versions: (Version, Version),
    /// It did not reach that version, and changes lie between.
    pub is_behind: bool,
    pub tables: Vec<TableReport>,
}

pub struct TableReport {
    pub source: TableName,
    pub target: TableName,
    pub comparison: Comparison,
    /// An expression may give another value each time, so these are not compared.
    pub computed: Vec<String>,
}

/// A row of `watchd_tables`.
struct Filled {
    source: TableName,
    target: TableName,
    fingerprint: String,
}

fn spill_failed(error: rusqlite::Error) -> SinkError {
    stop(format!(
        "cannot keep the rows' hashes in a temporary file ({error}): set TMPDIR to a disk with room"
    ))
}

/// The tables of each sync, by its name.
async fn registry(request: &Request<'_>) -> Result<BTreeMap<String, Vec<Filled>>, SinkError> {
    let url = &request.url;
    let mut store = Store::inspector(url, "", "sync");
    let names = store.names().await?;
    if names.is_empty() {
        return Err(stop(format!("no `watchd sync` has written to {url}")));
    }
    if let Some(name) = request.name.filter(|name| names.iter().all(|other| other != name)) {
        return Err(stop(format!("{url} has no sync named {name}: it has {}", names.join(", "))));
    }
    let mut sinks = BTreeMap::<_, Vec<_>>::new();
    let sql = "SELECT sink, source, name, fingerprint FROM watchd_tables ORDER BY source";
    for mut row in store.database().await?.query(sql).await? {
        let [sink, source, target, fingerprint] =
            std::array::from_fn(|at| row[at].take().unwrap_or_default());
        let filled = Filled {
            source: source.parse().map_err(stop)?,
            target: target.parse().map_err(stop)?,
            fingerprint,
        };
        if request.name.is_none_or(|name| name == sink) {
            sinks.entry(sink).or_default().push(filled);
        }
    }
    Ok(sinks)
}

pub async fn verify(client: &Client, request: &Request<'_>) -> Result<Vec<Report>, SinkError> {
    let sinks = registry(request).await?;
    let sources = Vec::from_iter(sinks.values().flatten().map(|filled| filled.source.clone()));
    if let Some(table) = request.tables.iter().find(|table| !sources.contains(table)) {
        return Err(stop(format!("no sync has filled a copy of {table} in {}", request.url)));
    }
    let mapping = request.mapping.map(|path| Mapping::read(path, &sources));
    let mapping = mapping.transpose()?.unwrap_or_default();
    let mut reports = Vec::new();
    for (sink, mut tables) in sinks {
        let mut store = Store::inspector(&request.url, &sink, "sync");
        let (ledger, _) = store.read().await?;
        let cursor = ledger.entries()[0].cursor.as_ref();
        tables.retain(|Filled { source, .. }| match request.tables {
            // The sync may have been given fewer tables since.
            [] => cursor.is_none_or(|cursor| cursor.span_of(source).is_some()),
            named => named.contains(source),
        });
        if !tables.is_empty() {
            let mut run =
                Run { client, store, tables, mapping: &mapping, timeout: request.timeout };
            reports.push(run.report().await?);
        }
    }
    match reports.is_empty() {
        true => Err(stop(format!("no sync has committed a table in {} yet", request.url))),
        false => Ok(reports),
    }
}
