//! Watches, scans and gets on a caller's behalf, within its token's grant.
//!
//! A grant names columns, and a table's key can change. So the keys are checked before a stream
//! begins, and again whenever it says what a table is now.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use watchd_net::server::Grant;
use watchd_proto::{KeyCodec, KeyRange, pb};
use watchd_sdk::{
    Alter, Client, Error, Fresh, KeyValues, Lookup, Repair, Row, Selection, Signal, Table, Version,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::batches::Batches;
use crate::following::{EarlyRefusal, End, Item, Start, follow};
use crate::scope::check_prefix;

const STREAMS_MAX: usize = 10_000;
const TABLES_MAX: usize = 1024;
/// Any text that a client gives with both its watches and its barriers.
pub const CALLER_HEADER: &str = "watchd-caller";

#[derive(Clone)]
pub struct Reads {
    pub client: Client,
    permits: Arc<Semaphore>,
}

pub struct Scanned {
    pub version: Version,
    /// As [`watchd_sdk::Scan::missing_index`].
    pub missing_index: Option<String>,
    pub rows: Batches<Row>,
}

pub fn check_table_count(count: usize) -> Result<(), Status> {
    let rule = || Status::invalid_argument(format!("name from 1 to {TABLES_MAX} tables"));
    (1..=TABLES_MAX).contains(&count).then_some(()).ok_or_else(rule)
}

/// By remedy, as docs/http.md lists them.
pub fn status_of(error: Error) -> Status {
    let message = error.to_string();
    match error {
        Error::Invalid(_) => Status::invalid_argument(message),
        Error::Table { .. } => Status::failed_precondition(message),
        Error::BeyondHorizon { .. } => Status::out_of_range(message),
        Error::Stale(_) => Status::aborted(message),
        _ => Status::unavailable(message),
    }
}

/// The same, with nothing of the tables and keys that the caller may not read.
fn status_for(client: &Client, grant: &Grant, mut error: Error) -> Status {
    if let Error::Table { table, problem, .. } = &mut error
        && !grant.reads_all()
    {
        let refusal = client.link().topology().refused.get(&*table).cloned();
        *problem = refusal.unwrap_or("it is not published".into());
    }
    let status = status_of(error);
    grant.redacted(status.code()).unwrap_or(status)
}

fn check(grant: &Grant, table: &Table, filter: &pb::Filter) -> Result<(), Status> {
    grant.check_rows(table.name(), table.schema(), table.keys(), Some(filter))
}

/// Checks a watch's tables against its grant, each time that it says what one of them is.
struct KeyChecker {
    client: Client,
    grant: Arc<Grant>,
    /// By table. Empty if the grant has no limits.
    filters: Vec<pb::Filter>,
    /// By table: it is resumed, and perhaps from before its key's columns got the names that the grant has.
    may_be_behind: Vec<bool>,
}

impl KeyChecker {
    fn check(&mut self, signal: &mut Signal) -> Result<(), Status> {
        if self.grant.reads_all() {
            return Ok(());
        }
        if let Signal::Resync(table, cause) | Signal::Repair(Repair { table, cause, .. }) = signal {
            self.grant.withhold(table.name(), &mut cause.detail);
        }
        let (table, may_be_past) = match &*signal {
            Signal::Resync(table, _) => (table, false),
            Signal::Schema(table) | Signal::Alter(Alter { table, .. }) => {
                (table, self.may_be_behind[table.index()])
            }
            _ => return Ok(()),
        };
        let filter = &self.filters[table.index()];
        let checked = check(&self.grant, table, filter);
        self.may_be_behind[table.index()] &= checked.is_err();
        match self.client.link().topology().tables.get(table.name()) {
            Some(present) if may_be_past && checked.is_err() => {
                self.grant.check_rows(table.name(), &present.schema, table.keys(), Some(filter))
            }
            _ => checked,
        }
    }
}

impl Reads {
    pub fn new(client: Client) -> Self {
        Self { client, permits: Arc::new(Semaphore::new(STREAMS_MAX)) }
    }

    /// For one request, which waits this long with no headway.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { client: self.client.with_timeout(timeout), permits: self.permits.clone() }
    }

    /// For a watch or a barrier, with the value of its [`CALLER_HEADER`].
    pub fn on_behalf_of(self, caller: Option<&[u8]>) -> Self {
        let caller = caller.map_or(0, |caller| xxh3_64(caller) | 1);
        Self { client: self.client.on_behalf_of(caller), ..self }
    }

    fn take_permit(&self) -> Result<OwnedSemaphorePermit, Status> {
        self.permits.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!(
                "this node's gateway is serving its limit of {STREAMS_MAX} streams: try another node"
            ))
        })
    }

    /// Checks the keys that `select` gives, under the table's present key.
    async fn check_access(
        &self,
        grant: &Grant,
        selection: &Selection,
        select: impl FnOnce(&KeyCodec) -> Result<Vec<KeyRange>, Error>,
    ) -> Result<(), Status> {
        let name = &selection.name().map_err(status_of)?;
        grant.check_table(name)?;
        let topology = self.client.await_table(name).await;
        let topology = topology.map_err(|error| status_for(&self.client, grant, error))?;
        let schema = &topology.tables[name].schema;
        let keys = select(&KeyCodec::new(schema)?).map_err(status_of)?;
        keys.iter()
            .try_for_each(|keys| grant.check_rows(name, schema, keys, Some(selection.filter())))
    }

    async fn admit(
        &self,
        grant: &Grant,
        selections: &[Selection],
    ) -> Result<OwnedSemaphorePermit, Status> {
        check_table_count(selections.len())?;
        let permit = self.take_permit()?;
        for selection in selections {
            self.check_access(grant, selection, |codec| Ok(vec![selection.keys(codec)?])).await?;
        }
        Ok(permit)
    }

    pub async fn get(
        &self,
        grant: &Grant,
        selection: &Selection,
        keys: &[KeyValues],
        fresh: Fresh,
    ) -> Result<Lookup, Status> {
        let _permit = self.take_permit()?;
        let select = |codec: &KeyCodec| keys.iter().map(|key| key.span(codec)).collect();
        if !grant.reads_all() {
            self.check_access(grant, selection, select).await?;
        }
        let found = Lookup::run(&self.client, selection, keys, fresh).await;
        let found = found.map_err(|error| status_for(&self.client, grant, error))?;
        for key in found.keys.iter().filter(|_| !grant.reads_all()) {
            let name = selection.name().map_err(status_of)?;
            let keys = KeyRange::prefixed(key.clone());
            grant.check_rows(&name, &found.schema, &keys, Some(selection.filter()))?;
        }
        Ok(found)
    }

    /// The number is of the key columns in a prefix that all of the selections share.
    pub async fn watch(
        &self,
        grant: Arc<Grant>,
        (selections, prefix_columns): (Vec<Selection>, usize),
        start: Start,
        end: Option<End>,
    ) -> Result<Batches<Item<Status>>, Status> {
        let permit = self.admit(&grant, &selections).await?;
        let client = self.client.clone();
        let checked = check_prefix(&client, &selections, prefix_columns).await;
        checked.map_err(|error| status_for(&client, &grant, error))?;
        let limited = selections.iter().filter(|_| !grant.reads_all());
        let mut checker = KeyChecker {
            filters: limited.map(|selection| selection.filter().clone()).collect(),
            client: client.clone(),
            grant: grant.clone(),
            may_be_behind: vec![!matches!(start, Start::Snapshot); selections.len()],
        };
        let items = follow(client.clone(), selections, start, end, EarlyRefusal::Fail).await;
        let items = items.map_err(|error| status_for(&client, &grant, error))?;
        let checked = items.map(move |item| {
            let _permit = &permit;
            let mut signal = match item.map_err(|error| status_for(&client, &grant, error))? {
                Item::Signal(signal) => signal,
                Item::Waiting(why) => return Ok(Item::Waiting(status_for(&client, &grant, why))),
            };
            checker.check(&mut signal)?;
            Ok(Item::Signal(signal))
        });
        Batches::begin(checked.boxed()).await
    }

    pub async fn scan(
        &self,
        grant: &Grant,
        selection: Selection,
        fresh: Fresh,
    ) -> Result<Scanned, Status> {
        let permit = self.admit(grant, std::slice::from_ref(&selection)).await?;
        let scan = self.client.scan_with(selection.clone(), fresh).await;
        let scan = Box::new(scan.map_err(|error| status_for(&self.client, grant, error))?);
        check(grant, scan.table(), selection.filter())?;
        let missing_index = scan.missing_index().map(str::to_owned);
        let version = scan.version();
        let rows = stream::try_unfold((scan, permit), |(mut scan, permit)| async move {
            Ok(scan.next().await?.map(|row| (row, (scan, permit))))
        });
        let client = self.client.clone();
        let grant = grant.clone();
        let rows = rows.map(move |row| row.map_err(|error| status_for(&client, &grant, error)));
        Ok(Scanned { version, missing_index, rows: Batches::begin(rows.boxed()).await? })
    }
}
