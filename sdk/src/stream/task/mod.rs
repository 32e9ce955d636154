//! The task behind a watch. Each attempt compares what the consumer holds with the topology, sends
//! a snapshot for each table that cannot be continued, and follows the nodes from there. Whatever
//! ends an attempt, the next one starts at the last position that was passed on.
//!
//! Before that, an attempt may follow logs that have ended: to the repairs that lead out of an earlier
//! history, or to the last events of a table's earlier id.

mod branch;
mod emit;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use watchd_net::cluster::Retry;
use watchd_proto::pb::Reason;
use watchd_proto::{
    Batch, Cursor, Filters, History, KeyCodec, KeyRange, Lsn, Malformed, Span, TableId, TableName,
    Topology, pb,
};

use super::copy::ConsumerCopy;
use super::follow::{FollowEvent, Follower, Piece, SILENCE_MAX};
use super::lineage::Lineage;
use super::open_commit::OpenCommit;
use super::selection::Selection;
use super::signal::{Cause, Signal, Table};
use super::snapshot::{Snapshot, Wanted};
use super::{Route, ranges_of, route, widen};
use crate::error::AttemptError;
use crate::{Client, Error};

/// How often an error that the consumer has seen is checked again, if the topology stays as it is.
const ERROR_PAUSE: Duration = Duration::from_secs(5);

/// What a cursor covers.
type Spans = Arc<[(TableName, Span)]>;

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
    /// Theirs, for its cursors.
    filters: Filters,
    mode: pb::WatchMode,
    /// The cluster and history that the consumer's copies come from. Zero while it has none.
    origin: (u64, History),
    /// The last history whose lost commits it has been rid of.
    undone: History,
    /// The newest version of which the consumer has seen anything. No snapshot may be older.
    reached: Lsn,
    /// The last progress, unless a resync has followed it. A reconnection does not repeat it.
    announced: Option<Lsn>,
    /// Of all the tables, for as far as it lies ahead.
    unobserved: pb::Unobserved,
    lineage: Lineage,
    open_commit: OpenCommit,
}

struct WatchedTable {
    name: TableName,
    selection: Selection,
    /// `Err`: the table needs a resync, for this cause.
    copy: Result<ConsumerCopy, pb::Cause>,
    /// Those of the last attempt.
    routes: Vec<Route>,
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
                None => Err(Reason::Initial.because("this is the first copy")),
                Some((None, _)) => {
                    Err(Reason::SelectionWidened.because("the cursor does not cover this table"))
                }
                Some(_)
                    if cursor
                        .is_some_and(|it| it.filter_of(&name) != selection.filter.digest()) =>
                {
                    let why = "the cursor is for other conditions or columns";
                    Err(Reason::SelectionWidened.because(why))
                }
                Some((Some(span), lsn)) => {
                    let mut copy = ConsumerCopy::new(watched.len(), span.clone(), lsn);
                    copy.last_repair = evidence.last_repair;
                    Ok(copy)
                }
            };
            watched.push(WatchedTable { name, selection, copy, routes: Vec::new() });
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
            mode: watched.iter().map(|it| it.selection.mode).max().unwrap_or_default(),
            filters: watched.iter().map(|it| (&it.name, it.selection.filter.digest())).collect(),
            watched,
            origin,
            undone: History::default(),
            reached,
            announced: None,
            unobserved: pb::Unobserved::default(),
            lineage: Lineage::new(evidence.sighting),
            open_commit: OpenCommit::default(),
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
        let mut topology = self.client.link().topology();
        self.settle_branches(&topology).await?;
        let mut copies = self.copies_in_the_past(&topology)?;
        if copies.is_empty() {
            (topology, copies) = self.bring_to_the_present().await?;
        }
        let Err(failure) = self.follow(&topology, &mut copies).await;
        for mut copy in copies {
            if let Ok(kept) = &mut self.watched[copy.index].copy {
                copy.forget_patches_ahead();
                *kept = copy;
            }
        }
        Err(failure)
    }

    /// The copies to follow through logs that have ended. None, if there is nothing to get from those.
    fn copies_in_the_past(&self, topology: &Topology) -> Result<Vec<ConsumerCopy>, AttemptError> {
        let (cluster, history) = self.origin;
        let mut copies = Vec::new();
        let mut has_ended_id = false;
        for WatchedTable { selection, copy, .. } in &self.watched {
            let Ok(mut copy) = copy.clone() else { continue };
            let ended = topology.ended_by_id(copy.span.table).filter(|_| selection.keeps_history);
            let Some((_, table)) = ended.or(topology.table_by_id(copy.span.table)) else {
                continue;
            };
            let keys = selection.keys(&KeyCodec::new(&table.schema)?)?;
            let is_drained =
                ended.is_some() && !copy.ended_logs.choose(topology, table, &keys, &self.retry);
            if copy.span.keys.covers(&keys) && !copy.is_voided(table, &keys) && !is_drained {
                has_ended_id |= ended.is_some();
                copy.span.keys = keys;
                copies.push(copy);
            }
        }
        let is_past = match history < topology.history() {
            true if self.branch(topology).is_some() => false,
            true => self.mode != pb::WatchMode::Rows,
            false => {
                has_ended_id && history == topology.history() && copies.len() == self.watched.len()
            }
        };
        copies.retain(|_| is_past && cluster == topology.cluster && self.lineage.loss.is_none());
        Ok(copies)
    }

    /// Gives each table that cannot be continued a snapshot.
    async fn bring_to_the_present(
        &mut self,
    ) -> Result<(Arc<Topology>, Vec<ConsumerCopy>), AttemptError> {
        let selections: Vec<_> = self.watched.iter().map(|watched| &watched.selection).collect();
        let resolved = self.client.resolve(&selections).await;
        // Resolving may have brought news of an end.
        let topology =
            resolved.as_ref().map_or(self.client.link().topology(), |(it, _)| it.clone());
        self.settle_branches(&topology).await?;
        let past = self.copies_in_the_past(&topology)?;
        if !past.is_empty() {
            return Ok((topology, past));
        }
        let (_, spans) = resolved?;
        self.mark_resyncs(&topology, &spans)?;
        self.settle_branches(&topology).await?;

        let mut copies = Vec::new();
        for (index, span) in spans.into_iter().enumerate() {
            let last_repair = topology.tables[&self.watched[index].name].last_repair(&span.keys);
            let mut copy = match self.watched[index].copy.clone() {
                Ok(copy) => copy,
                Err(cause) => self.resync(&topology, index, span.clone(), cause).await?,
            };
            copy.span = span;
            copy.last_repair = copy.last_repair.max(Some(last_repair));
            self.watched[index].copy = Ok(copy.clone());
            copies.push(copy);
        }
        Ok((topology, copies))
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
            let has_ended = history != topology.history() && self.branch(topology).is_none();
            let source = topology.source.as_ref().filter(|_| has_ended);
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
            } else if copy.is_voided(&topology.tables[&watched.name], &span.keys) {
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
        let selected = (&topology.tables[&name], std::slice::from_ref(keys));
        let wanted = Wanted {
            // Not zero, so that the rows are of this history.
            at_least: self.reached.max(Lsn(1)),
            reason: cause.reason(),
            // Only a copy that can be patched gains by starting early.
            takes_frozen: cause.reason() == Reason::Initial
                && self.watched[index].selection.proves_reads,
            filter: &self.watched[index].selection.filter,
            is_lookup: false,
        };
        let opened = Snapshot::open(
            &self.client,
            topology,
            selected,
            wanted,
            &self.retry,
            &mut self.lineage,
        )
        .await;
        // After a restore, no node may ever get as far as the consumer has been.
        if opened.is_err() && self.lineage.loss.is_none() {
            _ = tokio::time::timeout(
                SILENCE_MAX,
                self.lineage.check(self.client.link(), topology.history()),
            )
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
        let mut copy = ConsumerCopy::new(index, span, self.reached);
        copy.schema = snapshot.schema;
        Ok(copy)
    }

    fn table(&self, copy: &ConsumerCopy) -> Table {
        let name = self.watched[copy.index].name.clone();
        Table::new(name, copy.index, copy.span.keys.clone(), copy.schema.clone())
    }

    fn tables(&self, copies: &[ConsumerCopy]) -> Arc<[(TableId, Table)]> {
        copies.iter().map(|copy| (copy.span.table, self.table(copy))).collect()
    }

    /// Another replica may lack a repair that has begun. So its sender is asked again, until that gets nowhere.
    fn route(
        &mut self,
        topology: &Topology,
        table: &watchd_proto::Table,
        copy: &ConsumerCopy,
    ) -> Result<Vec<Route>, AttemptError> {
        let mut routes = route(topology, table, &copy.span.keys, &self.retry)?;
        let earlier = &mut self.watched[copy.index].routes;
        for (route, (_, range)) in routes.iter_mut().zip(ranges_of(table, &copy.span.keys)) {
            if self.retry.has_headway_within(SILENCE_MAX)
                && copy.is_in_repair(&route.keys)
                && let Some(sender) =
                    earlier.iter().find(|it| it.range == route.range && it.keys.covers(&route.keys))
                && range.replicas.contains(&sender.node)
                && topology.is_live(&sender.node)
            {
                route.node = sender.node.clone();
            }
        }
        earlier.clone_from(&routes);
        Ok(routes)
    }

    async fn open(
        &mut self,
        topology: &Topology,
        copies: &[ConsumerCopy],
    ) -> Result<Follower, AttemptError> {
        self.open_commit.reopen(copies.iter().map(|copy| copy.after));
        let mut pieces = Vec::new();
        for copy in copies {
            let table = topology.tables.get(&self.watched[copy.index].name);
            let table = table.filter(|table| table.id == copy.span.table);
            let routes = match (table, topology.ended_by_id(copy.span.table)) {
                (Some(table), _) => self.route(topology, table, copy)?,
                (None, Some(_)) => copy.ended_logs.asked().to_vec(),
                (None, None) => {
                    return Err(AttemptError::Wait("a table is being seeded again".into()));
                }
            };
            let start = self.open_commit.start_for(copy.after);
            for route in routes {
                let repaired = route.repaired;
                let piece = |watched| Piece { node: route.node.clone(), watched, repaired };
                pieces.extend(copy.watched_spans(&route, start).into_iter().map(piece));
            }
        }
        let filter = |copy: &ConsumerCopy| {
            Some((copy.span.table.0, self.watched[copy.index].selection.filter.or_none()?.clone()))
        };
        let selections = || self.watched.iter().map(|watched| &watched.selection);
        let proves = selections().any(|selection| selection.proves_reads);
        let request = pb::WatchRequest {
            history: self.followed_history(topology).0,
            caller: self
                .client
                .other_caller
                .or(proves.then(|| self.client.barriers().caller))
                .unwrap_or(0),
            previews: self.wants_previews(),
            mode: self.mode.into(),
            old: selections().any(|selection| selection.wants_old),
            run: self.lineage.run(),
            filters: copies.iter().filter_map(filter).collect(),
            ..Default::default()
        };
        Follower::open(self.client.link(), topology, &request, pieces).await
    }

    /// The history whose logs the nodes are asked for, which may have ended.
    fn followed_history(&self, topology: &Topology) -> History {
        self.branch(topology).map_or(self.origin.1, |_| topology.history())
    }

    async fn follow(
        &mut self,
        topology: &Topology,
        copies: &mut [ConsumerCopy],
    ) -> Result<Infallible, AttemptError> {
        let name = |copy: &ConsumerCopy| self.watched[copy.index].name.clone();
        let spans: Spans = copies.iter().map(|copy| (name(copy), copy.span.clone())).collect();
        let mut topologies = self.client.link().topologies();
        let as_opened = copies.to_vec();
        let outdated = |newer: &Arc<Topology>| {
            // A node that has not heard of a failover would go on with what that has lost.
            let has_branched = newer.branch_of(topology.history()).is_some();
            has_branched
                || spans.iter().zip(&as_opened).any(|((name, span), copy)| {
                    let is_void = |table: &watchd_proto::Table| {
                        table.id != span.table || copy.is_voided(table, &span.keys)
                    };
                    newer.tables.get(name).is_none_or(is_void)
                        && topology.ended_by_id(span.table).is_none()
                })
        };
        let mut outdated = std::pin::pin!(async { _ = topologies.wait_for(outdated).await });

        let mut follower = self.open(topology, copies).await?;
        let opened = Instant::now();
        let mut tables = self.tables(copies);
        loop {
            let event = tokio::select! {
                biased;
                () = &mut outdated => return Err(AttemptError::Wait("a table or the history has changed".into())),
                event = follower.next() => event?,
            };
            match event {
                FollowEvent::Step(step) => {
                    let vouched =
                        if self.wants_previews() { follower.progress() } else { step.through.lsn };
                    self.emit(topology, (step, vouched), copies, &mut tables, &spans).await?
                }
                FollowEvent::Schemas(schemas) => {
                    for pb::TableSchema { table, schema } in schemas {
                        let Some(index) = copies.iter().position(|copy| copy.span.table.0 == table)
                        else {
                            continue;
                        };
                        let copy = &mut copies[index];
                        // The nodes begin with the columns from before an alter in the open commit.
                        let is_former = self.open_commit.is_rereading(copy.altered_at);
                        if !is_former && widen(&mut copy.schema, schema.unwrap_or_default()) {
                            tables = self.tables(copies);
                            self.send(Update::Signal(Signal::Schema(tables[index].1.clone())))
                                .await;
                        }
                    }
                }
                FollowEvent::Alters(alters) => {
                    for alter in alters {
                        copy_of(copies, alter.table)?.expect_alter(alter);
                    }
                }
                FollowEvent::Repairs(repairs) => {
                    for repair in repairs {
                        let copy = copy_of(copies, repair.span.as_ref().map_or(0, |it| it.table))?;
                        let cause = repair.cause.clone().unwrap_or_default();
                        copy.expect_repair(repair);
                        if copy.has_conflict() {
                            self.watched[copy.index].copy = Err(cause);
                            return Err(needs_resync());
                        }
                    }
                }
                FollowEvent::Sighting(new) => {
                    let history = self.followed_history(topology);
                    self.lineage.admit(&self.client, history, Some(new)).await?
                }
                FollowEvent::Unobserved(tables) => self.note_unobserved(tables, copies),
                FollowEvent::Resyncs(resyncs) => {
                    for pb::Resync { span, cause } in resyncs {
                        let Span { table, keys } = span.unwrap_or_default().into();
                        self.give_up(topology, copy_of(copies, table.0)?, &[keys], cause);
                    }
                    return Err(needs_resync());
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
        // A preview could take the consumer past the base of a repair.
        self.mode == pb::WatchMode::Rows
            && self.filters == Filters::default()
            && self.watched.iter().all(|it| it.selection.wants_previews && !it.selection.wants_old)
    }
}

fn copy_of(copies: &mut [ConsumerCopy], table: u64) -> Result<&mut ConsumerCopy, Malformed> {
    copies.iter_mut().find(|copy| copy.span.table.0 == table).ok_or(Malformed("table id"))
}

fn needs_resync() -> AttemptError {
    AttemptError::Wait("a table needs a resync".into())
}
