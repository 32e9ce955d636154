//! The task behind a watch. Each attempt compares what the consumer holds with the topology, sends
//! a snapshot for each table that cannot be continued, and follows the nodes from there. Whatever
//! ends an attempt, the next one starts at the last position that was passed on.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use watchd_net::cluster::Retry;
use watchd_proto::pb::Reason;
use watchd_proto::{
    Batch, Cursor, Evidence, History, KeyRange, Lsn, Position, Span, Step, TableId, TableName,
    Topology, Version, pb,
};

use super::follow::{FollowEvent, Follower, Piece, SILENCE_MAX};
use super::lineage::Lineage;
use super::selection::Selection;
use super::signal::{Cause, Signal, Table};
use super::snapshot::Snapshot;
use super::{route, widen};
use crate::error::AttemptError;
use crate::{Client, Error};

/// How often an error that the consumer has seen is checked again, if the topology stays as it is.
const ERROR_PAUSE: Duration = Duration::from_secs(5);

pub enum Update {
    Signal(Signal),
    Rows(Table, Batch),
    Events(History, Option<pb::Sighting>, Arc<[(TableId, Table)]>, Batch),
    Error(Error),
}

pub struct WatchTask {
    client: Client,
    pub retry: Retry,
    updates: mpsc::Sender<Update>,
    watched: Vec<WatchedTable>,
    /// The cluster and history that the consumer's copies come from. Zero while it has none.
    origin: (u64, History),
    /// The newest version of which the consumer has seen anything. No snapshot may be older.
    reached: Lsn,
    /// The last progress, unless a resync has followed it. A reconnection does not repeat it.
    announced: Option<Lsn>,
    /// Of all the tables, for as far as it lies ahead.
    unobserved: pb::Unobserved,
    lineage: Lineage,
}

struct WatchedTable {
    name: TableName,
    selection: Selection,
    /// `Err`: the table needs a resync, for this cause.
    copy: Result<ConsumerCopy, pb::Cause>,
}

/// The consumer holds `span` exactly as it was at `after`.
#[derive(Clone)]
struct ConsumerCopy {
    span: Span,
    after: Position,
    /// As last announced. Empty if it has not been.
    schema: Arc<pb::Schema>,
    /// It is from after every repair through this revision. `None` for a cursor that does not say.
    last_repair: Option<u64>,
}

impl ConsumerCopy {
    /// Whether it may have rows from a replica that a repair has since voided.
    fn is_repaired(&self, table: &watchd_proto::Table, keys: &KeyRange) -> bool {
        self.last_repair.is_some_and(|known| known < table.last_repair(keys))
    }
}

impl WatchTask {
    pub fn new(
        client: Client,
        selections: Vec<Selection>,
        cursor: Option<&Cursor>,
        updates: mpsc::Sender<Update>,
    ) -> Result<Self, Error> {
        let evidence = cursor.map(Cursor::evidence).unwrap_or_default();
        let mut watched: Vec<WatchedTable> = Vec::new();
        for selection in selections {
            let name = selection.name()?;
            if watched.iter().any(|other| other.name == name) {
                return Err(Error::Invalid(format!(
                    "{name} is named twice: watch each table once"
                )));
            }
            let copy = match cursor.map(|cursor| (cursor.span_of(&name), cursor.version().lsn)) {
                None => Err(Reason::Initial.because("the watch started with no cursor")),
                Some((None, _)) => {
                    Err(Reason::SelectionWidened.because("the cursor does not cover this table"))
                }
                Some((Some(span), lsn)) => Ok(ConsumerCopy {
                    span: span.clone(),
                    after: Position::end_of(lsn),
                    schema: Arc::default(),
                    last_repair: evidence.last_repair,
                }),
            };
            watched.push(WatchedTable { name, selection, copy });
        }
        if watched.is_empty() {
            return Err(Error::Invalid("name at least one table to watch".into()));
        }
        let origin =
            cursor.map(|cursor| (cursor.cluster(), cursor.version().history)).unwrap_or_default();
        let reached = cursor.map(|cursor| cursor.version().lsn).unwrap_or_default();
        Ok(Self {
            retry: client.retry(),
            client,
            updates,
            watched,
            origin,
            reached,
            announced: None,
            unobserved: pb::Unobserved::default(),
            lineage: Lineage::new(evidence.sighting),
        })
    }

    /// Never returns: the watch aborts it.
    pub async fn run(mut self) {
        loop {
            let mut topologies = self.client.link().topologies();
            let Err(failure) = self.attempt().await;
            self.client.instruments().retries.inc();
            if let Err(error) = self.retry.pause_after(self.client.link(), failure).await {
                let lasting = !matches!(error, Error::Unavailable(_));
                _ = self.updates.send(Update::Error(error)).await;
                if lasting {
                    _ = tokio::time::timeout(ERROR_PAUSE, topologies.changed()).await;
                }
            }
        }
    }

    async fn send(&mut self, update: Update) {
        _ = self.updates.send(update).await;
        // Also after a long wait for the consumer, which is not the cluster's fault.
        self.retry.note_headway();
    }

    async fn attempt(&mut self) -> Result<Infallible, AttemptError> {
        let selections: Vec<_> = self.watched.iter().map(|watched| &watched.selection).collect();
        let (topology, spans) = self.client.resolve(&selections).await?;
        self.mark_resyncs(&topology, &spans)?;

        let mut copies = Vec::new();
        for (index, span) in spans.into_iter().enumerate() {
            let last_repair = topology.tables[&self.watched[index].name].last_repair(&span.keys);
            let mut copy = match self.watched[index].copy.clone() {
                Ok(copy) => ConsumerCopy { span, ..copy },
                Err(cause) => self.resync(&topology, index, span, cause).await?,
            };
            copy.last_repair = copy.last_repair.max(Some(last_repair));
            self.watched[index].copy = Ok(copy.clone());
            copies.push(copy);
        }

        let Err(failure) = self.follow(&topology, &mut copies).await;
        for (watched, copy) in self.watched.iter_mut().zip(copies) {
            if let Ok(kept) = &mut watched.copy {
                *kept = copy;
            }
        }
        Err(failure)
    }

    fn mark_resyncs(&mut self, topology: &Topology, spans: &[Span]) -> Result<(), AttemptError> {
        let (cluster, history) = self.origin;
        let ids =
            self.watched.iter().flat_map(|watched| &watched.copy).map(|copy| copy.span.table.0);
        if cluster == topology.cluster && ids.chain([history.0]).any(|id| id > topology.revision) {
            return Err(AttemptError::Wait(
                "the cursor is newer than this endpoint's topology".into(),
            ));
        }
        let ended = if cluster != topology.cluster {
            Some(Reason::OtherCluster.because(
                "the cursor is from another cluster, or from before its coordinators were rebuilt",
            ))
        } else {
            let source = topology.source.as_ref().filter(|source| source.history != history.0);
            source
                .map(|source| source.cause.clone().unwrap_or_default())
                .or(self.lineage.loss.take())
        };
        if ended.is_some() {
            self.origin = (topology.cluster, topology.history());
            self.reached = Lsn(0);
            self.unobserved = pb::Unobserved::default();
            self.lineage = Lineage::default();
        }
        for (watched, span) in self.watched.iter_mut().zip(spans) {
            let Ok(copy) = &watched.copy else { continue };
            if let Some(cause) = &ended {
                watched.copy = Err(cause.clone());
            } else if copy.span.table != span.table {
                watched.copy = Err(topology.tables[&watched.name].cause.clone());
            } else if !copy.span.keys.covers(&span.keys) {
                watched.copy =
                    Err(Reason::SelectionWidened.because("the cursor covers fewer keys"));
            } else if copy.is_repaired(&topology.tables[&watched.name], &span.keys) {
                let why = "a replica differed from the source, so the range was seeded again";
                watched.copy = Err(Reason::Repaired.because(why));
            }
        }
        Ok(())
    }

    async fn resync(
        &mut self,
        topology: &Topology,
        index: usize,
        span: Span,
        cause: pb::Cause,
    ) -> Result<ConsumerCopy, AttemptError> {
        let name = self.watched[index].name.clone();
        let nothing = KeyRange { end: Some(span.keys.start.clone()), ..span.keys.clone() };
        let keys = if self.watched[index].selection.changes_only { &nothing } else { &span.keys };
        let selected = (&topology.tables[&name], keys);
        let opened = Snapshot::open(
            &self.client,
            topology,
            selected,
            (self.reached, cause.reason()),
            &self.retry,
            &mut self.lineage,
        )
        .await;
        // After a restore, no node may ever get as far as the consumer has been.
        if opened.is_err() && self.lineage.loss.is_none() {
            _ = tokio::time::timeout(SILENCE_MAX, self.lineage.check(self.client.link(), topology))
                .await;
        }
        let mut snapshot = opened?;
        self.client.instruments().resyncs.with_label_values(&[cause.reason().word()]).inc();
        self.announced = None;
        let table = Table::new(name, index, span.keys.clone(), snapshot.schema.clone());
        self.send(Update::Signal(Signal::Resync(table.clone(), Cause::new(cause)))).await;
        self.send(Update::Signal(Signal::Schema(table.clone()))).await;
        while let Some(rows) = snapshot.next().await? {
            self.send(Update::Rows(table.clone(), rows)).await;
        }
        self.send(Update::Signal(Signal::SnapshotEnd(table))).await;
        assert!(
            snapshot.version.lsn >= self.reached,
            "a snapshot is no older than what was emitted"
        );
        self.reached = snapshot.version.lsn;
        let after = Position::end_of(self.reached);
        Ok(ConsumerCopy { span, after, schema: snapshot.schema, last_repair: None })
    }

    fn tables(&self, copies: &[ConsumerCopy]) -> Arc<[(TableId, Table)]> {
        let table = |(index, copy): (usize, &ConsumerCopy)| {
            (
                copy.span.table,
                Table::new(
                    self.watched[index].name.clone(),
                    index,
                    copy.span.keys.clone(),
                    copy.schema.clone(),
                ),
            )
        };
        copies.iter().enumerate().map(table).collect()
    }

    async fn follow(
        &mut self,
        topology: &Topology,
        copies: &mut [ConsumerCopy],
    ) -> Result<Infallible, AttemptError> {
        let mut pieces = Vec::new();
        for (watched, copy) in self.watched.iter().zip(&*copies) {
            let routed =
                route(topology, &topology.tables[&watched.name], &copy.span.keys, &self.retry)?;
            let table = copy.span.table;
            for (node, keys) in routed {
                let repaired = topology.tables[&watched.name].ranges.get(&keys.start.0).last_repair;
                pieces.push(Piece {
                    node,
                    span: Span { table, keys },
                    after: copy.after,
                    repaired,
                });
            }
        }
        let spans: Arc<[(TableName, Span)]> = self
            .watched
            .iter()
            .zip(&*copies)
            .map(|(watched, copy)| (watched.name.clone(), copy.span.clone()))
            .collect();
        let mut topologies = self.client.link().topologies();
        let as_opened = copies.to_vec();
        let outdated = |newer: &Arc<Topology>| {
            spans.iter().zip(&as_opened).any(|((name, span), copy)| {
                let is_void = |table: &watchd_proto::Table| {
                    table.id != span.table || copy.is_repaired(table, &span.keys)
                };
                newer.tables.get(name).is_none_or(is_void)
            })
        };
        let mut outdated = std::pin::pin!(async { _ = topologies.wait_for(outdated).await });

        let proves = self.watched.iter().any(|watched| watched.selection.proves_reads);
        let caller = proves.then(|| self.client.barriers().caller);
        let mut follower =
            Follower::open(self.client.link(), topology, caller, self.wants_previews(), pieces)
                .await?;
        let opened = Instant::now();
        let mut tables = self.tables(copies);
        loop {
            let event = tokio::select! {
                biased;
                () = &mut outdated => return Err(AttemptError::Wait("a table is being seeded again".into())),
                event = follower.next() => event?,
            };
            match event {
                FollowEvent::Step(step) => {
                    let vouched =
                        if self.wants_previews() { follower.progress() } else { step.through.lsn };
                    self.emit(topology, (step, vouched), copies, &tables, &spans).await
                }
                FollowEvent::Schemas(schemas) => {
                    for pb::TableSchema { table, schema } in schemas {
                        let Some(index) = copies.iter().position(|copy| copy.span.table.0 == table)
                        else {
                            continue;
                        };
                        if widen(&mut copies[index].schema, schema.unwrap_or_default()) {
                            tables = self.tables(copies);
                            self.send(Update::Signal(Signal::Schema(tables[index].1.clone())))
                                .await;
                        }
                    }
                }
                FollowEvent::Sighting(new) => {
                    self.lineage.admit(&self.client, topology, Some(new)).await?
                }
                FollowEvent::Unobserved(tables) => self.note_unobserved(tables, copies),
                FollowEvent::Resyncs(resyncs) => {
                    for pb::Resync { span, cause } in resyncs {
                        let table = span.unwrap_or_default().table;
                        if let Some(index) =
                            copies.iter().position(|copy| copy.span.table.0 == table)
                        {
                            self.watched[index].copy = Err(cause.unwrap_or_default());
                        }
                    }
                    return Err(AttemptError::Wait("a table needs a resync".into()));
                }
                // Only by now would a silent node have ended the attempt.
                FollowEvent::Heartbeat if opened.elapsed() > SILENCE_MAX * 2 => {
                    self.retry.note_headway()
                }
                // Each node has answered at once, and one has since heard from the source.
                FollowEvent::Heartbeat if opened.elapsed() > SILENCE_MAX / 4 => {
                    *self.retry.wait_reason.lock() = None
                }
                FollowEvent::Heartbeat => {}
            }
        }
    }

    fn wants_previews(&self) -> bool {
        self.watched.iter().all(|watched| watched.selection.wants_previews)
    }

    /// A table's own position was vouched for when the consumer got there, whatever a later reader
    /// doubts, unless it got there by a preview.
    fn note_unobserved(&mut self, tables: BTreeMap<u64, pb::Unobserved>, copies: &[ConsumerCopy]) {
        for copy in copies {
            let vouched = if self.wants_previews() { Lsn(0) } else { copy.after.lsn };
            for interval in tables.get(&copy.span.table.0).into_iter().flat_map(|it| &it.intervals)
            {
                self.unobserved.add(Lsn(interval.after).max(vouched), Lsn(interval.before));
            }
        }
        self.unobserved.intervals.retain(|interval| interval.before > self.reached.0);
    }

    /// It adds a progress at each edge of unobserved versions, and the first says what follows. A sink
    /// or a replay takes any other version between two progresses for one at which it may stop.
    async fn emit(
        &mut self,
        topology: &Topology,
        (mut step, vouched): (Step, Lsn),
        copies: &mut [ConsumerCopy],
        tables: &Arc<[(TableId, Table)]>,
        spans: &Arc<[(TableName, Span)]>,
    ) {
        let (_, history) = self.origin;
        let edges =
            self.unobserved.intervals.iter().flat_map(|it| [(it.after, true), (it.before, false)]);
        let passed = edges.filter(|(edge, _)| (self.reached.0..step.through.lsn.0).contains(edge));
        let mut parts = Vec::from_iter(passed.map(|(edge, is_start)| {
            let through = Position::end_of(Lsn(edge));
            (Step { events: step.events.split_through(through), through }, is_start)
        }));
        parts.push((step, false));
        for (step, precedes_unobserved) in parts {
            // Until every table has been brought to the newest snapshot, no version fits them all.
            let progress = step.progress().filter(|lsn| {
                (self.reached..=vouched).contains(lsn) && !self.unobserved.contains(*lsn)
            });
            copies.iter_mut().for_each(|copy| copy.after = copy.after.max(step.through));
            self.reached = self.reached.max(step.through.lsn);
            if !step.events.is_empty() {
                self.client.instruments().note_events(&step.events);
                self.send(Update::Events(history, self.lineage.seen, tables.clone(), step.events))
                    .await;
            }
            if let Some(lsn) =
                progress.filter(|lsn| self.announced != Some(*lsn) || precedes_unobserved)
            {
                self.announced = Some(lsn);
                let last_repair = copies.iter().filter_map(|copy| copy.last_repair).max();
                let evidence =
                    Evidence { sighting: self.lineage.seen, last_repair, precedes_unobserved };
                let cursor = Cursor::issued(topology, Version { history, lsn }, spans.clone());
                self.send(Update::Signal(Signal::Progress(cursor.with_evidence(evidence)))).await;
            }
        }
    }
}
