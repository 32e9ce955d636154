//! The contract, over a [`Database`].

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use watchd_proto::pb::Reason;
use watchd_proto::{BatchBuilder, Header, Key, Lsn, Op, Position, TableId, TableName, pb};

use super::database::{Database, Entry, Slot};
use super::table::{self, Definition, push_row};
use crate::catalog::{Catalog, DecodeFingerprint, Scope, TableDescription, TrackedTable, downcast};
use crate::claim::Claim;
use crate::error::{Result, SourceError};
use crate::snapshot::{Notice, Snapshot};
use crate::source::{Backlog, Connection, Continuity, Source};
use crate::stream::{
    Attached, Barrier, BarrierKind, ChangeStream, Disputes, Positions, Session, SourceStatus,
    StreamEvent, Transactions,
};

/// Few, so that a backlog comes in several parts.
const RECORDS_PER_EVENT: usize = 4;

/// Its clones share one database.
#[derive(Clone, Default)]
pub struct MemorySource {
    database: Arc<Mutex<Database>>,
    changed: watch::Sender<()>,
}

impl MemorySource {
    pub fn with<T>(&self, change: impl FnOnce(&mut Database) -> T) -> T {
        let result = change(&mut self.database.lock());
        self.changed.send_replace(());
        result
    }
}

#[async_trait]
impl Source for MemorySource {
    async fn connect(&self, claim: Claim) -> Result<(Continuity, Box<dyn Connection>)> {
        claim.reader.note_answer();
        self.with(|database| {
            if let Some(slot) = database.slot.as_mut().filter(|slot| slot.holder.is_some()) {
                claim.require_lease("end the previous reader's connection")?;
                slot.holder = None;
            }
            if database.is_slotless {
                database.slot = database.position_of(&claim.resume_token).map(idle_at);
            }
            let is_lost = claim.known.is_some() && database.slot.is_none();
            let continuity = Continuity {
                identity: pb::SourceIdentity { system_id: "memory".into(), ..Default::default() },
                slot: "slot".into(),
                loss: is_lost.then(|| Reason::SlotLost.because("the slot is gone")),
                ..Continuity::default()
            };
            let connection = MemoryConnection { source: self.clone(), number: database.draw() };
            Ok((continuity, Box::new(connection) as _))
        })
    }

    async fn detach(&self, claim: Claim) -> Result<()> {
        claim.require_lease("drop the slot")?;
        self.with(Database::drop_slot);
        Ok(())
    }

    async fn backlog(&self, _: Claim) -> Result<Option<Backlog>> {
        Ok(Some(Backlog {
            end: self.database.lock().end(),
            retained_bytes: 0,
            over_budget_at: None,
        }))
    }

    async fn discard_backlog(&self, claim: Claim) -> Result<()> {
        claim.require_lease("drop the slot")?;
        self.with(|database| database.slot.take_if(|slot| slot.holder.is_none()));
        Ok(())
    }

    async fn snapshot(&self, _: &pb::SourceIdentity, _: Notice<'_>) -> Result<Box<dyn Snapshot>> {
        let database = self.database.lock();
        match database.invisible_ddl {
            Some(_) => Err(SourceError::unavailable("DDL is under way")),
            None => Ok(Box::new(database.clone())),
        }
    }

    async fn cuts(
        &self,
        tables: &[(TableName, Arc<dyn TableDescription>)],
        _: bool,
    ) -> Result<Vec<Vec<Key>>> {
        Ok(vec![Vec::new(); tables.len()])
    }

    async fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    fn fingerprint_decoder(&self) -> DecodeFingerprint {
        table::decode
    }

    fn budget_bytes(&self) -> u64 {
        u64::MAX
    }

    /// In records.
    fn lag(&self, position: Lsn, end: Lsn) -> u64 {
        end.0.saturating_sub(position.0)
    }
}

fn idle_at(acknowledged: Lsn) -> Slot {
    Slot { created: acknowledged, acknowledged, holder: None, barrier: None }
}

#[derive(Clone)]
struct MemoryConnection {
    source: MemorySource,
    number: u64,
}

impl MemoryConnection {
    /// The database, if the slot is held by `holder` and this connection is open.
    fn database(&self, holder: Option<u64>) -> Result<MutexGuard<'_, Database>> {
        let database = self.source.database.lock();
        if self.number < database.first_open {
            Err(SourceError::unavailable("the database has restarted"))
        } else if database.slot.and_then(|slot| slot.holder) != holder {
            Err(SourceError::unavailable("another reader has taken the slot"))
        } else {
            Ok(database)
        }
    }

    fn attached(&self) -> Result<MutexGuard<'_, Database>> {
        self.database(Some(self.number))
    }
}

#[async_trait]
impl Connection for MemoryConnection {
    async fn reset_slot(&mut self) -> Result<()> {
        let mut database = self.database(None)?;
        database.slot = Some(idle_at(database.end()));
        Ok(())
    }

    async fn attach(self: Box<Self>, _: Arc<crate::Spill>) -> Result<Attached> {
        let mut database = self.database(None)?;
        let slot = database.slot.as_mut().ok_or(SourceError::unavailable("there is no slot"))?;
        slot.holder = Some(self.number);
        // An earlier connection's would be taken for this one's of the same id.
        slot.barrier = None;
        let floor = slot.acknowledged;
        let stream =
            MemoryStream { connection: (*self).clone(), through: floor, tables: BTreeMap::new() };
        let session = Arc::new((*self).clone());
        Ok(Attached {
            floor,
            end: database.end(),
            run: database.run(),
            stream: Box::new(stream),
            session,
        })
    }
}

#[async_trait]
impl Session for MemoryConnection {
    async fn read_catalog(&self, _: Scope) -> Result<Catalog> {
        Ok(self.attached()?.catalog())
    }

    async fn write_barrier(&self, id: u64, kind: BarrierKind, _: Scope) -> Result<Catalog> {
        let database = &mut *self.attached()?;
        let end = database.end();
        let is_sampled = database.is_slotless || kind == BarrierKind::Sample;
        match database.slot.as_mut().filter(|_| is_sampled) {
            Some(slot) => slot.barrier = Some((id, end)),
            None => database.append(Entry::Barrier { connection: self.number, id }),
        }
        self.source.changed.send_replace(());
        Ok(database.catalog())
    }

    async fn status(&self) -> Result<SourceStatus> {
        Ok(SourceStatus { end: self.attached()?.end(), ..SourceStatus::default() })
    }

    fn acknowledge(&self, Positions { acknowledged, .. }: Positions) {
        if let Ok(mut database) = self.attached() {
            database.slot.iter_mut().for_each(|slot| slot.acknowledged = acknowledged);
        }
    }

    fn resume_token(&self) -> Bytes {
        let database = self.attached().ok().filter(|database| database.is_slotless);
        database.and_then(|it| Some(it.token_at(it.acknowledged()?))).unwrap_or_default()
    }

    async fn keep_alive(&self) -> SourceError {
        std::future::pending().await
    }
}

struct MemoryStream {
    connection: MemoryConnection,
    /// Inclusive.
    through: Lsn,
    /// Each tracked table, by the DDL that gave it its columns.
    tables: BTreeMap<u64, TableId>,
}

impl MemoryStream {
    fn read(&mut self) -> Result<Option<Transactions>> {
        let mut database = self.connection.attached()?;
        let records = database.log.iter().skip(self.through.0 as usize).take(RECORDS_PER_EVENT);
        let mut read = Transactions { through: self.through, ..Transactions::default() };
        let mut frames = BatchBuilder::default();
        for record in records {
            read.through.0 += 1;
            let mut header = Header {
                op: Op::Insert,
                position: Position { lsn: read.through, ordinal: 0 },
                time_micros: record.number as i64,
                ..Header::default()
            };
            match &record.entry {
                Entry::Ddl { .. } => continue,
                Entry::Put { table, id, value } => {
                    let columns = database.definitions(read.through)[table].columns;
                    if let Some(&table) = self.tables.get(&columns) {
                        push_row(&mut frames, Header { table, ..header }, *id, *value);
                    }
                }
                Entry::Barrier { connection, id } if *connection == self.connection.number => {
                    read.barrier =
                        Some(Barrier { id: *id, position: read.through, invisible: Vec::new() });
                }
                Entry::Barrier { .. } => {}
            }
            header.position.ordinal = 1;
            frames.push(Header { op: Op::Commit, ..header }, &[], &[]);
            read.last_commit =
                Some(pb::Commit { lsn: read.through.0, xid: 0, time_micros: header.time_micros });
        }
        read.changes = frames.finish();
        let unwritten = database.slot.as_mut().map(|slot| &mut slot.barrier);
        if let Some((id, position)) =
            unwritten.and_then(|it| it.take_if(|(_, at)| *at <= read.through))
        {
            read.barrier = Some(Barrier { id, position, invisible: Vec::new() });
        }
        let has_moved = std::mem::replace(&mut self.through, read.through) < read.through;
        Ok((has_moved || read.barrier.is_some()).then_some(read))
    }
}

#[async_trait]
impl ChangeStream for MemoryStream {
    async fn next(&mut self) -> Result<StreamEvent> {
        let mut changed = self.connection.source.changed.subscribe();
        loop {
            if let Some(transactions) = self.read()? {
                return Ok(StreamEvent::Transactions(transactions));
            }
            _ = changed.changed().await;
        }
    }

    fn track(&mut self, tables: &[TrackedTable]) -> Result<Disputes> {
        let columns = |table: &TrackedTable| downcast::<Definition>(&*table.current).columns;
        self.tables = tables.iter().map(|table| (columns(table), table.id)).collect();
        Ok(Disputes::new())
    }

    fn skip_misfit(&mut self) {}
}
