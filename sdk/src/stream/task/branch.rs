//! Taking a consumer through a failover that has ended its history.
//!
//! What it has above the switch point is undone at once. What it lacks below comes from the present
//! history's logs under the versions that it always had, so that an event has one name for everybody.
//! At the switch point the consumer enters the next history.

use std::collections::HashSet;
use std::sync::Arc;

use futures::TryStreamExt;
use tonic::{Code, Status};
use watchd_net::cluster::within;
use watchd_net::filtered;
use watchd_proto::pb::WatchMode;
use watchd_proto::{Assembler, Batch, History, Lsn, Malformed, Position, Topology, pb};

use super::{Update, WatchTask};
use crate::error::AttemptError;
use crate::stream::copy::ConsumerCopy;
use crate::stream::follow::SILENCE_MAX;
use crate::stream::{Route, ranges_of, widen};
use crate::{Cause, Change, Event, Missed, Record, Repair, Signal, Table};

#[derive(Default)]
struct Lost {
    schema: pb::Schema,
    events: Vec<Batch>,
}

impl WatchTask {
    /// The branch that lies ahead of the consumer.
    pub(super) fn branch<'a>(&self, topology: &'a Topology) -> Option<(&'a pb::Branch, History)> {
        let (cluster, history) = self.origin;
        topology.branch_of(history).filter(|_| cluster == topology.cluster)
    }

    /// Undoes what failovers have lost, and enters each next history if nothing is left to follow before it.
    pub(super) async fn settle_branches(
        &mut self,
        topology: &Topology,
    ) -> Result<(), AttemptError> {
        while let Some((branch, next)) = self.branch(topology) {
            if self.undone != self.origin.1 {
                for index in 0..self.watched.len() {
                    self.undo(topology, branch, index).await?;
                }
                self.lineage.seen = self.lineage.seen.map(|seen| branch.clip(seen));
                self.undone = self.origin.1;
            }
            let mut copies = self.watched.iter().map(|watched| watched.copy.as_ref());
            // A snapshot can only be of the present history.
            let needs_snapshot = copies.clone().any(|copy| copy.is_err());
            if !needs_snapshot && copies.any(|copy| copy.is_ok_and(|it| it.after < branch.end())) {
                break;
            }
            self.origin.1 = next;
            self.reached = self.reached.min(Lsn(branch.lsn));
            self.announced = None;
            self.unobserved = pb::Unobserved::default();
        }
        Ok(())
    }

    async fn undo(
        &mut self,
        topology: &Topology,
        branch: &pb::Branch,
        index: usize,
    ) -> Result<(), AttemptError> {
        let Ok(mut copy) = self.watched[index].copy.clone() else { return Ok(()) };
        let is_past = copy.furthest() > branch.end();
        let keeps_copy = self.mode != WatchMode::Events;
        // One that keeps no copy may have acted on events beyond its cursor, before it was restarted.
        if !is_past && keeps_copy {
            return Ok(());
        }
        let cause = branch.cause.clone().unwrap_or_default();
        let is_of_other_run = self.lineage.seen.is_some_and(|seen| seen.run != branch.run);
        let fetch_through = |through| self.fetch_lost(topology, &copy, through);
        let lost = match keeps_copy {
            true if is_of_other_run || copy.furthest() != copy.after => None,
            true => fetch_through(Some(copy.after)).await?,
            // The list of a node that was behind the consumer would be too short.
            false if is_past && fetch_through(Some(copy.after)).await?.is_none() => None,
            false => fetch_through(None).await?,
        };
        let is_unharmed = lost.as_ref().map_or(!is_past, |lost| lost.events.is_empty());
        if !is_unharmed && (self.mode == WatchMode::Rows || keeps_copy && lost.is_none()) {
            self.watched[index].copy = Err(cause);
            return Ok(());
        }
        if !is_unharmed {
            let is_listed = lost.is_some();
            let Lost { schema, events } = lost.unwrap_or_default();
            if is_past && widen(&mut copy.schema, schema.clone()) {
                self.send(Update::Signal(Signal::Schema(self.table(&copy)))).await;
            }
            // A copy below the switch point has yet to meet the alters that lead to these columns.
            let schema = if is_past { copy.schema.clone() } else { Arc::new(schema) };
            let table =
                Table::new(self.watched[index].name.clone(), index, copy.span.keys.clone(), schema);
            let events = decode(&table, self.origin.1, events)?;
            let rows = if keeps_copy { undoing(&table, &events)? } else { Vec::new() };
            let lost_events = is_listed.then_some(events);
            let repair =
                Repair { lost_events, ..Repair::new(table, Cause::new(cause), Missed::Nothing) };
            for signal in [Signal::Repair(repair)].into_iter().chain(rows) {
                self.send(Update::Signal(signal)).await;
            }
        }
        copy.roll_back(branch.end());
        self.watched[index].copy = Ok(copy);
        Ok(())
    }

    /// `None` if no node can tell for some of its keys. With no `through`, as many as any replica had.
    async fn fetch_lost(
        &self,
        topology: &Topology,
        copy: &ConsumerCopy,
        through: Option<Position>,
    ) -> Result<Option<Lost>, AttemptError> {
        let Some((_, table)) = topology.table_by_id(copy.span.table) else { return Ok(None) };
        let mut all = Lost::default();
        for (keys, range) in ranges_of(table, &copy.span.keys) {
            if keys.is_empty() {
                continue;
            }
            let request = pb::LostEventsRequest {
                span: Some(Route::new("", table, (keys, range)).span(table.id)),
                filter: self.watched[copy.index].selection.filter.or_none().cloned(),
                history: self.origin.1.0,
                through: through.map(Into::into),
            };
            let mut lists = Vec::new();
            let mut failure = None;
            for node in range.replicas.iter().filter(|node| topology.is_live(node)) {
                match self.ask_for_lost(topology, node, request.clone()).await {
                    Ok(lost) => lists.push(lost),
                    Err(status) if status.code() == Code::NotFound => {}
                    Err(status) => failure = Some(AttemptError::node(node, status)),
                }
                if through.is_some() && !lists.is_empty() {
                    break;
                }
            }
            let count = |lost: &Lost| lost.events.iter().flat_map(Batch::frames).count();
            let Some(lost) = lists.into_iter().max_by_key(count) else {
                return failure.map_or(Ok(None), Err);
            };
            all.schema = lost.schema;
            all.events.extend(lost.events);
        }
        Ok(Some(all))
    }

    async fn ask_for_lost(
        &self,
        topology: &Topology,
        node: &str,
        request: pb::LostEventsRequest,
    ) -> Result<Lost, Status> {
        let request = filtered(request.filter.is_some(), request);
        let call = async { self.client.link().data(topology, node)?.lost_events(request).await };
        let mut messages = within(SILENCE_MAX, call).await?.into_inner();
        let mut assembler = Assembler::default();
        let mut lost = Lost::default();
        while let Some(message) = within(SILENCE_MAX, messages.try_next()).await? {
            lost.schema = message.schema.unwrap_or(lost.schema);
            let events = assembler.push(message.events.unwrap_or_default())?;
            lost.events.extend(Some(events).filter(|events| !events.is_empty()));
        }
        Ok(lost)
    }
}

/// In the order of their commits.
fn decode(table: &Table, history: History, batches: Vec<Batch>) -> Result<Arc<[Event]>, Malformed> {
    let mut events = Vec::new();
    for mut batch in batches {
        while let Some(frame) = batch.pop_front() {
            events.push(Event::new(table, history, frame)?);
        }
    }
    events.sort_by_key(|event| (event.version.lsn, event.ordinal));
    Ok(events.into())
}

/// For each key, the row that it had before its first event.
fn undoing(table: &Table, events: &[Event]) -> Result<Vec<Signal>, Malformed> {
    let mut undone = HashSet::new();
    let mut signals = Vec::new();
    for event in events {
        let (Change::Insert(record) | Change::Update(record) | Change::Delete(record)) =
            &event.change
        else {
            return Err(Malformed("lost event"));
        };
        if undone.insert(record.encoded_key()) {
            signals.push(match &event.old {
                Some(old) => Signal::Row(Record::of(table, record.encoded_key(), old)?),
                None => {
                    Signal::Remove(Record::of(table, record.encoded_key(), &record.key_only().row)?)
                }
            });
        }
    }
    Ok(signals)
}
