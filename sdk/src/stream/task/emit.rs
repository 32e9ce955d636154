//! From the nodes' merged steps to a consumer's signals, with each patch and each progress in its place.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use watchd_proto::{
    Cursor, Evidence, KeyRange, Lsn, Malformed, Position, Step, TableId, Topology, Version, pb,
};

use super::{Spans, Update, WatchTask, needs_resync};
use crate::error::AttemptError;
use crate::stream::copy::ConsumerCopy;
use crate::stream::lineage::Lineage;
use crate::{Alter, Cause, Repair, Signal, Table};

impl WatchTask {
    /// A table's own position was vouched for when the consumer got there, whatever a later reader
    /// doubts, unless it got there by a preview.
    pub(super) fn note_unobserved(
        &mut self,
        tables: BTreeMap<u64, pb::Unobserved>,
        copies: &[ConsumerCopy],
    ) {
        for copy in copies {
            let vouched = if self.wants_previews() { Lsn(0) } else { copy.after.lsn };
            for interval in tables.get(&copy.span.table.0).into_iter().flat_map(|it| &it.intervals)
            {
                self.unobserved.add(Lsn(interval.after).max(vouched), Lsn(interval.before));
            }
        }
        self.unobserved.intervals.retain(|interval| interval.before > self.reached.0);
    }

    /// For an id that has ended, the topology will have the better cause.
    pub(super) fn give_up(
        &mut self,
        topology: &Topology,
        copy: &mut ConsumerCopy,
        keys: &[KeyRange],
        cause: Option<pb::Cause>,
    ) {
        match topology.ended_by_id(copy.span.table) {
            Some(_) => keys.iter().for_each(|keys| copy.ended_logs.exhaust(keys)),
            None => self.watched[copy.index].copy = Err(cause.unwrap_or_default()),
        }
    }

    /// Passes a step on, cut at each patch and at each edge of unobserved versions. An edge gets a
    /// progress, and the first says what follows: a sink or a replay takes any other version between
    /// two progresses for one at which it may stop.
    pub(super) async fn emit(
        &mut self,
        topology: &Topology,
        (mut step, vouched): (Step, Lsn),
        copies: &mut [ConsumerCopy],
        tables: &mut Arc<[(TableId, Table)]>,
        spans: &Spans,
    ) -> Result<(), AttemptError> {
        self.skip_passed(&mut step, copies)?;
        let dead_ends = copies.iter().enumerate().filter_map(|(index, copy)| {
            copy.dead_end(self.mode).map(|(base, repair)| (base, index, repair.cause.clone()))
        });
        let switch = self.branch(topology).map(|(branch, _)| branch.end());
        let limit = switch.map_or(step.through, |switch| switch.min(step.through));
        let dead_end = dead_ends.filter(|(base, ..)| *base <= limit).min_by_key(|it| it.0);
        let end = dead_end.as_ref().map_or(limit, |(base, ..)| *base);
        let refusal = copies.iter().find_map(|it| Some((it.index, it.refusal_of(&step.events)?)));
        if let Some((index, cause)) = refusal.filter(|_| self.mode == pb::WatchMode::Patches) {
            self.watched[index].copy = Err(cause);
            return Err(needs_resync());
        }
        let edges = self.unobserved.intervals.iter().flat_map(|it| [it.after, it.before]);
        let edges = edges.filter(|edge| (self.reached.0..end.lsn.0).contains(edge));
        let mut cuts = BTreeSet::from_iter(edges.map(|edge| Position::end_of(Lsn(edge))));
        cuts.extend(copies.iter().flat_map(|copy| copy.patches_below(end)));
        for through in cuts.into_iter().chain([end]) {
            let part = Step { events: step.events.split_through(through), through };
            let is_cut = through < end;
            self.pass_on(topology, (part, vouched, is_cut), copies, tables, spans).await;
            if is_cut {
                self.send_patches(through, copies).await?;
                *tables = self.tables(copies);
            }
        }
        if let Some((_, index, cause)) = dead_end {
            let keys = copies[index].keys_repaired_by(end);
            self.give_up(topology, &mut copies[index], &keys, cause);
            return Err(needs_resync());
        }
        let is_last = end == Position::end_of(Lsn::END);
        if is_last {
            self.cross(topology, copies);
        }
        if is_last || switch == Some(end) {
            return Err(AttemptError::Wait("a new history has begun".into()));
        }
        Ok(())
    }

    fn skip_passed(
        &mut self,
        step: &mut Step,
        copies: &[ConsumerCopy],
    ) -> Result<(), AttemptError> {
        let size = step.events.bytes().len();
        let renumbered = self.open_commit.skip_passed(step);
        if step.events.bytes().len() < size {
            self.retry.note_headway();
        }
        let was_reread = |copy: &&ConsumerCopy| self.open_commit.start_for(copy.after) < copy.after;
        let mut outcome = Ok(());
        for copy in
            copies.iter().filter(was_reread).filter(|it| renumbered.contains(&it.span.table))
        {
            self.watched[copy.index].copy = Err(pb::Reason::SchemaChanged.because(
                "two replicas number a transaction's changes differently, as after a change to the publication while it was open",
            ));
            outcome = Err(needs_resync());
        }
        outcome
    }

    async fn pass_on(
        &mut self,
        topology: &Topology,
        (step, vouched, is_cut): (Step, Lsn, bool),
        copies: &mut [ConsumerCopy],
        tables: &Arc<[(TableId, Table)]>,
        spans: &Spans,
    ) {
        let (_, history) = self.origin;
        // Until every table has been brought to the newest snapshot, no version fits them all.
        let progress = step.progress().filter(|lsn| {
            (self.reached..=vouched).contains(lsn)
                && !self.unobserved.contains(*lsn)
                && *lsn != Lsn::END
                && copies.len() == self.watched.len()
        });
        self.open_commit.pass(&step);
        copies.iter_mut().for_each(|copy| copy.after = copy.after.max(step.through));
        self.reached = self.reached.max(step.through.lsn);
        if !step.events.is_empty() {
            self.client.instruments().note_events(&step.events);
            self.send(Update::Events(history, self.lineage.seen, tables.clone(), step.events))
                .await;
        }
        let Some(lsn) = progress else { return };
        let precedes_unobserved = is_cut && self.unobserved.contains(Lsn(lsn.0 + 1));
        if self.announced != Some(lsn) || precedes_unobserved {
            self.announced = Some(lsn);
            let last_repair = copies.iter().filter_map(|copy| copy.last_repair).max();
            let evidence =
                Evidence { sighting: self.lineage.seen, last_repair, precedes_unobserved };
            let cursor = Cursor::issued(topology, Version { history, lsn }, spans.clone());
            let cursor = cursor.with_filters(self.filters.clone()).with_evidence(evidence);
            self.send(Update::Signal(Signal::Progress(cursor))).await;
        }
    }

    /// Those that follow `position`.
    async fn send_patches(
        &mut self,
        position: Position,
        copies: &mut [ConsumerCopy],
    ) -> Result<(), AttemptError> {
        for copy in copies {
            if let Some(repair) =
                copy.begin_repairs(position).filter(|_| self.mode == pb::WatchMode::Patches)
            {
                let missed = repair.missed().into();
                let repair = Repair::new(
                    self.table(copy),
                    Cause::new(repair.cause.unwrap_or_default()),
                    missed,
                );
                self.send(Update::Signal(Signal::Repair(repair))).await;
            }
            while let Some(pb::Alter { at, schema, origins, .. }) = copy.take_alter(position) {
                let before =
                    std::mem::replace(&mut copy.schema, Arc::new(schema.unwrap_or_default()));
                let version = match Lsn(at.unwrap_or_default().lsn) {
                    Lsn::END => copy.next_version(),
                    lsn => Some(Version { history: self.origin.1, lsn }),
                };
                let version = version.ok_or(Malformed("alter"))?;
                let alter = Alter::new(&before, self.table(copy), version, origins)?;
                if self.mode != pb::WatchMode::Rows && !alter.is_empty() {
                    self.send(Update::Signal(Signal::Alter(alter))).await;
                }
                self.send(Update::Signal(Signal::Schema(self.table(copy)))).await;
            }
        }
        Ok(())
    }

    /// Leaves a history whose logs have been read to their ends. What was not followed there needs a resync.
    fn cross(&mut self, topology: &Topology, copies: &mut [ConsumerCopy]) {
        let next =
            Vec::from_iter(copies.iter_mut().filter_map(|copy| Some((copy.index, copy.cross()?))));
        let history = next.iter().map(|(_, version)| version.history).max();
        let crossed = next.iter().filter(|(_, version)| Some(version.history) == history);
        let cause = topology.source.as_ref().and_then(|source| source.cause.clone());
        for (index, watched) in self.watched.iter_mut().enumerate() {
            if watched.copy.is_ok() && !crossed.clone().any(|(crossed, _)| *crossed == index) {
                watched.copy = Err(cause.clone().unwrap_or_default());
            }
        }
        self.origin.1 = history.unwrap_or_default();
        self.reached = crossed.map(|(_, version)| version.lsn).max().unwrap_or_default();
        self.announced = None;
        self.unobserved = pb::Unobserved::default();
        self.lineage = Lineage::default();
    }
}
