//! From a watch's signals to keys.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;
use watchd_sdk::sink::{Claim, Ledger, SinkError};
use watchd_sdk::{Change, Cursor, Event, Record, Signal, Table, Version};

use super::audit::Audit;
use super::output::{Output, check_layouts, rejection};
use super::pending::Holder;
use super::server::{Connection, Server};
use super::state::{State, is_reserved};
use super::template::{Layout, Templates};
use crate::keyed::{Settings, Writer, old_row, whole_ledger};
use crate::{digest, stop};

const AUDIT_INTERVAL: Duration = Duration::from_secs(1);
const AUDIT_PAGES: usize = 4;
const AUDIT_PAGES_AT_CLAIM: usize = 128;
/// JSON can take six bytes for one, and Redis takes no value over 512 MiB.
const ROW_BYTES_MAX: usize = 80 << 20;

/// Tables are known by their index in the watch.
pub struct KeyWriter {
    server: Arc<Server>,
    settings: Arc<Settings>,
    layouts: Vec<Layout>,
    /// For reading the ledger.
    reader: Option<Connection>,
    /// `None` before the first claim.
    output: Option<Output>,
    templates: BTreeMap<usize, Templates>,
    audit: Audit,
    next_audit: Instant,
    /// The tables that the next claim starts from a snapshot.
    forgotten: BTreeSet<usize>,
}

fn shape_of(table: &Table) -> String {
    let columns = table.schema().columns.iter().map(|it| (&it.name, it.kind, it.array));
    digest(&serde_json::json!(Vec::from_iter(columns)).to_string())
}

impl KeyWriter {
    pub fn new(server: Arc<Server>, settings: Arc<Settings>, layouts: Vec<Layout>) -> Self {
        Self {
            server,
            settings,
            layouts,
            reader: None,
            output: None,
            templates: BTreeMap::new(),
            audit: Audit::default(),
            next_audit: Instant::now(),
            forgotten: BTreeSet::new(),
        }
    }

    fn output(&mut self) -> &mut Output {
        self.output.as_mut().expect("a claim comes first")
    }

    fn needs_snapshot(&mut self, index: usize, why: &str) -> SinkError {
        self.forgotten.insert(index);
        SinkError::Retry(format!("{} needs a snapshot: {why}", self.settings.tables[index].name()))
    }

    fn templates(&self, table: &Table) -> Result<&Templates, SinkError> {
        let early = || stop(format!("a change of {} came before its columns", table.name()));
        self.templates.get(&table.index()).ok_or_else(early)
    }

    fn put(&mut self, record: &Record, version: Option<Version>) -> Result<(), SinkError> {
        for key in self.templates(&record.table)?.keys(&record.row) {
            let holder = Holder { record: record.clone(), version };
            if is_reserved(&key) {
                let why = "is empty, or starts as watchd's own do: put a prefix in --key-template";
                return Err(rejection(&key, &holder, why));
            }
            if record.row.cells().len() > ROW_BYTES_MAX {
                let why = format!(
                    "would hold over {ROW_BYTES_MAX} bytes: leave a column out with --columns"
                );
                return Err(rejection(&key, &holder, &why));
            }
            self.output().pending.put(key, holder);
        }
        Ok(())
    }

    fn release(&mut self, record: &Record, event: &Event) -> Result<(), SinkError> {
        for key in self.templates(&record.table)?.keys(old_row(event)?) {
            self.output().pending.release(key, record);
        }
        Ok(())
    }

    async fn apply(&mut self, signal: &Signal) -> Result<(), SinkError> {
        match signal {
            Signal::Resync(table, cause) => {
                tracing::info!("copying {}: {}", table.name(), cause.detail);
                self.output().table(table.index()).shape.clear();
                self.output().clear(table.index()).await?;
            }
            Signal::Schema(table) => {
                let index = table.index();
                let shape = shape_of(table);
                let before =
                    std::mem::replace(&mut self.output().table(index).shape, shape.clone());
                if !before.is_empty() && before != shape {
                    return Err(self.needs_snapshot(index, "its columns have changed"));
                }
                self.templates.insert(index, self.layouts[index].templates_for(table)?);
                return Ok(());
            }
            Signal::Row(record) => self.put(record, None)?,
            Signal::Event(event) => match &event.change {
                Change::Insert(record) => self.put(record, Some(event.version))?,
                Change::Update(record) => {
                    self.release(record, event)?;
                    self.put(record, Some(event.version))?;
                }
                Change::Delete(record) => self.release(record, event)?,
                Change::Truncate(table) => self.output().clear(table.index()).await?,
            },
            _ => {}
        }
        self.output().changed.extend(signal.table().map(Table::index));
        self.output().flush_if_full().await
    }

    /// A server that has come to evict fails the next claim, which also withdraws the version.
    async fn check_server(&mut self, pages: usize) -> Result<(), SinkError> {
        self.next_audit = Instant::now() + AUDIT_INTERVAL;
        let Some(output) = self.output.as_mut().filter(|output| output.is_whole()) else {
            return Ok(());
        };
        if let Some(policy) = output.connection.evicting_policy().await? {
            return Err(SinkError::Retry(format!("Redis now has maxmemory-policy {policy}")));
        }
        let registries = &output.registries[..self.settings.tables.len()];
        match self.audit.advance(&mut output.connection, registries, pages).await? {
            Some(index) => Err(self.needs_snapshot(index, "some of its keys are gone from Redis")),
            None => Ok(()),
        }
    }
}

#[async_trait]
impl Writer for KeyWriter {
    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        let mut connection = match self.reader.take() {
            Some(connection) => connection,
            None => self.server.connect().await?,
        };
        let state = State::read(&mut connection, &self.settings.name).await?;
        self.reader = Some(connection);
        check_layouts(&self.settings, &state, &self.layouts)?;
        whole_ledger(state.epoch, state.cursor)
    }

    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        self.templates.clear();
        let claimed = Output::claim(
            &self.server,
            self.settings.clone(),
            &self.layouts,
            claim,
            self.forgotten.clone(),
        );
        let (output, ledger) = claimed.await?;
        self.output = Some(output);
        self.forgotten.clear();
        self.check_server(AUDIT_PAGES_AT_CLAIM).await.map(|()| ledger)
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        for signal in signals {
            self.apply(signal).await?;
        }
        Ok(())
    }

    async fn commit(&mut self, cursor: &Cursor) -> Result<(), SinkError> {
        self.output().commit(cursor).await?;
        if Instant::now() >= self.next_audit {
            self.check_server(AUDIT_PAGES).await?;
        }
        Ok(())
    }

    async fn check(&mut self) -> Result<(), SinkError> {
        self.output().check_token().await?;
        self.check_server(AUDIT_PAGES).await
    }
}
