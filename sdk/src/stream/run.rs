//! The task behind a watch. Each attempt compares what the consumer holds with the topology, sends
//! a snapshot for each table that cannot be continued, and follows the nodes from there. Whatever
//! ends an attempt, the next one starts at the last position that was passed on.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use watchd_proto::pb::Reason;
use watchd_proto::{
    Batch, Cursor, History, KeyRange, Lsn, Position, Span, Step, TableId, TableName, Topology,
    Version, pb,
};

use super::follow::{Followed, Follower, SILENCE_MAX};
use super::selection::Selection;
use super::signal::{Cause, Signal, Table};
use super::snapshot::Snapshot;
use super::{route, widen};
use crate::cluster::patience::{Patience, Setback};
use crate::{Client, Error};

/// How often an error that the consumer has seen is checked again, if the topology stays as it is.
const ERROR_PAUSE: Duration = Duration::from_secs(5);

pub enum Update {
    Signal(Signal),
    Rows(Table, Batch),
    Events(History, Arc<[(TableId, Table)]>, Batch),
    Error(Error),
}

pub struct Run {
    client: Client,
    pub patience: Patience,
    updates: mpsc::Sender<Update>,
    wanted: Vec<Wanted>,
    /// The cluster and history that the consumer's copies come from. Zero while it has none.
    origin: (u64, History),
    /// The newest version of which the consumer has seen anything. No snapshot may be older.
    reached: Lsn,
    /// The last progress, unless a resync has followed it. A reconnection does not repeat it.
    announced: Option<Cursor>,
}

struct Wanted {
    name: TableName,
    selection: Selection,
    copy: Result<Copy, pb::Cause>,
}

/// The consumer holds `span` exactly as it was at `after`.
#[derive(Clone)]
struct Copy {
    span: Span,
    after: Position,
    /// As last announced. Empty if it has not been.
    schema: Arc<pb::Schema>,
}

impl Run {
    pub fn new(
        client: Client,
        selections: Vec<Selection>,
        cursor: Option<&Cursor>,
        updates: mpsc::Sender<Update>,
    ) -> Result<Self, Error> {
        let mut wanted: Vec<Wanted> = Vec::new();
        for selection in selections {
            let name = selection.name()?;
            if wanted.iter().any(|other| other.name == name) {
                return Err(Error::Invalid(format!(
                    "{name} is named twice: watch each table once"
                )));
            }
            let copy = match cursor.map(|cursor| (cursor.span_of(&name), cursor.version().lsn)) {
                None => Err(Reason::Initial.because("the watch started with no cursor")),
                Some((None, _)) => {
                    Err(Reason::SelectionWidened.because("the cursor does not cover this table"))
                }
                Some((Some(span), lsn)) => Ok(Copy {
                    span: span.clone(),
                    after: Position::end_of(lsn),
                    schema: Arc::default(),
                }),
            };
            wanted.push(Wanted { name, selection, copy });
        }
        if wanted.is_empty() {
            return Err(Error::Invalid("name at least one table to watch".into()));
        }
        let origin =
            cursor.map(|cursor| (cursor.cluster(), cursor.version().history)).unwrap_or_default();
        let reached = cursor.map(|cursor| cursor.version().lsn).unwrap_or_default();
        Ok(Self {
            patience: client.patience(),
            client,
            updates,
            wanted,
            origin,
            reached,
            announced: None,
        })
    }

    /// Never returns: the watch aborts it.
    pub async fn run(mut self) {
        loop {
            let mut topologies = self.client.link().topologies();
            let Err(setback) = self.attempt().await;
            self.client.measures().retries.inc();
            if let Err(error) = self.patience.endure(self.client.link(), setback).await {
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
        self.patience.note_headway();
    }

    async fn attempt(&mut self) -> Result<Infallible, Setback> {
        let selections: Vec<_> = self.wanted.iter().map(|wanted| &wanted.selection).collect();
        let (topology, spans) = self.client.resolve(&selections).await?;
        self.void_what_cannot_continue(&topology, &spans)?;

        let mut copies = Vec::new();
        for (index, span) in spans.into_iter().enumerate() {
            let copy = match self.wanted[index].copy.clone() {
                Ok(copy) => Copy { span, ..copy },
                Err(cause) => self.resync(&topology, index, span, cause).await?,
            };
            self.wanted[index].copy = Ok(copy.clone());
            copies.push(copy);
        }

        let Err(setback) = self.follow(&topology, &mut copies).await;
        for (wanted, copy) in self.wanted.iter_mut().zip(copies) {
            if let Ok(held) = &mut wanted.copy {
                *held = copy;
            }
        }
        Err(setback)
    }

    fn void_what_cannot_continue(
        &mut self,
        topology: &Topology,
        spans: &[Span],
    ) -> Result<(), Setback> {
        let (cluster, history) = self.origin;
        let ids = self.wanted.iter().flat_map(|wanted| &wanted.copy).map(|copy| copy.span.table.0);
        if cluster == topology.cluster && ids.chain([history.0]).any(|id| id > topology.revision) {
            return Err(Setback::Wait("the cursor is newer than this endpoint's topology".into()));
        }
        let ended = if cluster != topology.cluster {
            Some(Reason::OtherCluster.because(
                "the cursor is from another cluster, or from before its coordinators were rebuilt",
            ))
        } else {
            let source = topology.source.as_ref().filter(|source| source.history != history.0);
            source.map(|source| source.cause.clone().unwrap_or_default())
        };
        if ended.is_some() {
            (self.origin, self.reached) = ((topology.cluster, topology.history()), Lsn(0));
        }
        for (wanted, span) in self.wanted.iter_mut().zip(spans) {
            let Ok(copy) = &wanted.copy else { continue };
            if let Some(cause) = &ended {
                wanted.copy = Err(cause.clone());
            } else if copy.span.table != span.table {
                wanted.copy = Err(topology.tables[&wanted.name].cause.clone());
            } else if !copy.span.keys.covers(&span.keys) {
                wanted.copy = Err(Reason::SelectionWidened.because("the cursor covers fewer keys"));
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
    ) -> Result<Copy, Setback> {
        let name = self.wanted[index].name.clone();
        let nothing = KeyRange { end: Some(span.keys.start.clone()), ..span.keys.clone() };
        let keys = if self.wanted[index].selection.changes_only { &nothing } else { &span.keys };
        let selected = (&topology.tables[&name], keys);
        let mut snapshot = Snapshot::open(
            self.client.link(),
            topology,
            selected,
            (self.reached, cause.reason()),
            &self.patience,
        )
        .await?;
        self.client.measures().resyncs.with_label_values(&[cause.reason().word()]).inc();
        self.announced = None;
        let table = Table::new(name, index, span.keys.clone(), snapshot.schema.clone());
        self.send(Update::Signal(Signal::Resync(table.clone(), Cause::new(cause)))).await;
        self.send(Update::Signal(Signal::Schema(table.clone()))).await;
        while let Some(rows) = snapshot.next().await? {
            self.send(Update::Rows(table.clone(), rows)).await;
        }
        self.send(Update::Signal(Signal::SnapshotEnd(table))).await;
        self.reached = snapshot.version.lsn;
        Ok(Copy { span, after: Position::end_of(self.reached), schema: snapshot.schema })
    }

    fn tables(&self, copies: &[Copy]) -> Arc<[(TableId, Table)]> {
        let table = |(index, copy): (usize, &Copy)| {
            (
                copy.span.table,
                Table::new(
                    self.wanted[index].name.clone(),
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
        copies: &mut [Copy],
    ) -> Result<Infallible, Setback> {
        let mut pieces = Vec::new();
        for (wanted, copy) in self.wanted.iter().zip(&*copies) {
            let routed =
                route(topology, &topology.tables[&wanted.name], &copy.span.keys, &self.patience)?;
            let table = copy.span.table;
            pieces.extend(
                routed.into_iter().map(|(node, keys)| (node, Span { table, keys }, copy.after)),
            );
        }
        let spans: Arc<[(TableName, Span)]> = self
            .wanted
            .iter()
            .zip(&*copies)
            .map(|(wanted, copy)| (wanted.name.clone(), copy.span.clone()))
            .collect();
        let mut topologies = self.client.link().topologies();
        let outdated = |newer: &Arc<Topology>| {
            spans.iter().any(|(name, span)| {
                newer.tables.get(name).is_none_or(|table| table.id != span.table)
            })
        };
        let mut outdated = std::pin::pin!(async { _ = topologies.wait_for(outdated).await });

        let proves = self.wanted.iter().any(|wanted| wanted.selection.proves_reads);
        let caller = if proves { self.client.barriers().caller } else { 0 };
        let mut follower = Follower::open(self.client.link(), topology, caller, pieces).await?;
        let (opened, mut tables) = (Instant::now(), self.tables(copies));
        loop {
            let followed = tokio::select! {
                biased;
                () = &mut outdated => return Err(Setback::Wait("a table is being seeded again".into())),
                followed = follower.next() => followed?,
            };
            match followed {
                Followed::Step(step) => self.pass_on(topology, step, copies, &tables, &spans).await,
                Followed::Schemas(schemas) => {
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
                Followed::Resyncs(resyncs) => {
                    for pb::Resync { span, cause } in resyncs {
                        let table = span.unwrap_or_default().table;
                        if let Some(index) =
                            copies.iter().position(|copy| copy.span.table.0 == table)
                        {
                            self.wanted[index].copy = Err(cause.unwrap_or_default());
                        }
                    }
                    return Err(Setback::Wait("a table needs a resync".into()));
                }
                // Only by now would a silent node have ended the attempt.
                Followed::Heartbeat if opened.elapsed() > SILENCE_MAX * 2 => {
                    self.patience.note_headway()
                }
                // Each node has answered at once, and one has since heard from the source.
                Followed::Heartbeat if opened.elapsed() > SILENCE_MAX / 4 => {
                    *self.patience.obstacle.lock() = None
                }
                Followed::Heartbeat => {}
            }
        }
    }

    async fn pass_on(
        &mut self,
        topology: &Topology,
        step: Step,
        copies: &mut [Copy],
        tables: &Arc<[(TableId, Table)]>,
        spans: &Arc<[(TableName, Span)]>,
    ) {
        let (_, history) = self.origin;
        // Until every table has been brought to the newest snapshot, no version fits them all.
        let progress = step.progress().filter(|lsn| *lsn >= self.reached);
        copies.iter_mut().for_each(|copy| copy.after = copy.after.max(step.through));
        self.reached = self.reached.max(step.through.lsn);
        if !step.events.is_empty() {
            self.client.measures().note_events(&step.events);
            self.send(Update::Events(history, tables.clone(), step.events)).await;
        }
        if let Some(lsn) = progress {
            let cursor = Cursor::issued(topology, Version { history, lsn }, spans.clone());
            if self.announced.as_ref() != Some(&cursor) {
                self.announced = Some(cursor.clone());
                self.send(Update::Signal(Signal::Progress(cursor))).await;
            }
        }
    }
}
