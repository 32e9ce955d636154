//! Compares the catalog with the topology: which tables flow, which are held, altered or broken, and
//! which start over.
//!
//! A hold takes effect in the feed at once, with or without the coordinators. They learn of it
//! from the [`Plan`]. Until they have, the source must keep the log from which a new reader would
//! reach the same verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, Table, TableId, TableName, Topology, pb};
use watchd_source::{Catalog, DecodeFingerprint, Reshape, SourceError, TrackedTable};

use super::events::{ComparisonOutcome, PendingComparison, StreamingEffect as Effect};
use super::plan::{Plan, Put};
use super::table_state::{Bounds, Flowing, TableState, inherit};

pub struct SchemaTracker {
    decode: DecodeFingerprint,
    /// Inclusive: what the last check covered. Before the first, what an earlier reader recorded as
    /// [`Self::judged_through`].
    checked_through: Lsn,
    /// The topology's tables, as of the last check.
    tables: BTreeMap<TableId, (TableName, TableState)>,
    /// The catalog and the topology's revision that the current verdicts were drawn from.
    judged: Option<(Catalog, u64)>,
    /// A table's state has changed since then.
    is_outdated: bool,
    /// The least of the tables' own, as of the verdicts.
    awaited: Option<Lsn>,
    unregistered_after: Option<Lsn>,
    /// Those for which a comparison has been started, and has not ended.
    compared: BTreeSet<TableId>,
    plan: Plan,
    /// As in [`pb::FeedTables`], from the first check on.
    unrouted: Option<BTreeMap<u64, u64>>,
}

impl SchemaTracker {
    pub fn new(decode: DecodeFingerprint, judged_before: Lsn) -> Self {
        Self {
            decode,
            checked_through: judged_before,
            tables: BTreeMap::new(),
            judged: None,
            is_outdated: false,
            awaited: None,
            unregistered_after: None,
            compared: BTreeSet::new(),
            plan: Plan::default(),
            unrouted: None,
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Whether DDL was under way at the last check, so that some table waits for another.
    pub fn is_changing(&self) -> bool {
        self.judged.as_ref().is_some_and(|(catalog, _)| !catalog.changing.is_empty())
    }

    /// Whether a doubt waits for some transaction to end, and not only for the stream.
    pub fn may_wait_long(&self) -> bool {
        self.is_changing() || !self.compared.is_empty()
    }

    /// Whether the feed may advance to `position` with no further check.
    pub fn covers(&self, position: Lsn) -> bool {
        self.judged.is_some() && !self.is_outdated && position <= self.checked_through
    }

    /// Whether a check would end a hold, now that the stream is at `head`.
    pub fn has_reached_ddl(&self, head: Lsn) -> bool {
        self.awaited.is_some_and(|position| position <= head)
    }

    /// Inclusive: how far the source may forget, if the coordinators lack a verdict.
    pub fn unregistered_after(&self) -> Option<Lsn> {
        self.unregistered_after
    }

    fn flowing(&self) -> impl Iterator<Item = &Flowing> {
        self.tables.values().filter_map(|(_, state)| state.flowing())
    }

    /// No DDL at or below it is left for another reader to judge.
    pub fn judged_through(&self) -> Option<Lsn> {
        let limits = self.flowing().flat_map(Flowing::held_at).chain(self.unregistered_after);
        let has_ended = self.tables.values().any(|(_, state)| state.flowing().is_none());
        (!has_ended).then(|| limits.fold(self.checked_through, Lsn::min))
    }

    fn flowing_mut(&mut self, id: TableId) -> Option<&mut Flowing> {
        match self.tables.get_mut(&id)? {
            (_, TableState::Flowing(table)) => Some(table),
            _ => None,
        }
    }

    /// The next verdicts act on it.
    pub fn end_comparison(&mut self, id: TableId, outcome: ComparisonOutcome) {
        if self.compared.remove(&id)
            && let Some(table) = self.flowing_mut(id)
        {
            table.end_comparison(outcome);
            self.is_outdated = true;
        }
    }

    pub fn note_reshapes(&mut self, reshapes: Vec<Reshape>) {
        for reshape in reshapes {
            if let Some(table) = self.flowing_mut(reshape.table) {
                table.note_reshape(reshape);
            }
        }
    }

    /// A change at or below `through` can be read in several ways. The feed is at `head`.
    /// Says whether the table has yet to be held for that.
    pub fn dispute(&mut self, id: TableId, broken: pb::Break, head: Lsn, through: Lsn) -> bool {
        let is_news =
            self.flowing_mut(id).is_some_and(|table| table.dispute(head, through, broken));
        self.is_outdated |= is_news;
        is_news
    }

    /// Ends the tables whose verdicts the coordinators lack, since the source is about to forget
    /// what those were drawn from. Their nodes then drop them, whoever the next reader is.
    pub fn end_unregistered(&mut self) {
        let why = "the WAL budget ran out before the coordinators could be told of its DDL";
        for (name, state) in self.tables.values_mut() {
            if state.flowing().is_some_and(|table| table.unregistered_after.is_some()) {
                *state = TableState::ended(name, Reason::SlotAdvanced.because(why));
                self.is_outdated = true;
            }
        }
    }

    pub fn has_judged(&self, catalog: &Catalog, revision: u64) -> bool {
        self.judged.as_ref().is_some_and(|(last, judged)| {
            Arc::ptr_eq(&last.tables, &catalog.tables)
                && last.changing == catalog.changing
                && *judged == revision
        })
    }

    /// `catalog` must be newer than `topology`, and cover `head`.
    pub fn judge(
        &mut self,
        topology: &Topology,
        catalog: Catalog,
        head: Lsn,
    ) -> Result<Vec<Effect>, SourceError> {
        let covers = catalog.covers.max(head);
        let mut effects = Vec::new();
        if std::mem::take(&mut self.is_outdated)
            || self.has_reached_ddl(head)
            || !self.has_judged(&catalog, topology.revision)
        {
            effects = self.draw_verdicts(topology, &catalog, head)?;
            self.judged = Some((catalog, topology.revision));
        }
        self.checked_through = covers;
        Ok(effects)
    }

    fn draw_verdicts(
        &mut self,
        topology: &Topology,
        catalog: &Catalog,
        head: Lsn,
    ) -> Result<Vec<Effect>, SourceError> {
        let mut before = std::mem::take(&mut self.tables);
        let mut plan = Plan { revision: topology.revision, ..Plan::default() };
        let mut tracked = Vec::new();
        let unrouted = self.unrouted.get_or_insert_with(|| unrouted_above(head, topology)).clone();
        let mut announced = pb::FeedTables { unrouted, ..Default::default() };
        let history = topology.history();
        let bounds = Bounds {
            history,
            checked_through: self.checked_through,
            head,
            ddl_through: catalog.ddl_through,
        };
        let history_cause =
            topology.source.as_ref().and_then(|it| it.cause.clone()).unwrap_or_default();
        for (name, table) in &topology.tables {
            let mut state = self.resume(table, before.remove(&table.id).map(|(_, state)| state))?;
            let Some(Ok(current)) = catalog.tables.get(name) else {
                plan.removed.push(name.clone());
                if !matches!(state, TableState::Ended(_)) {
                    state = TableState::changed(name, "the table could not be watched for a time");
                }
                self.tables.insert(table.id, (name.clone(), state));
                continue;
            };
            let put = match &mut state {
                TableState::Flowing(flowing) => flowing
                    .judge(current, catalog.changing.contains(name), bounds)
                    .and_then(|()| flowing.register(table, current, bounds))
                    .map_err(|why| TableState::changed(name, why)),
                TableState::Inherited => inherit(table, &**current, history, &history_cause)
                    .map(|put| Some((current.clone(), put)))
                    .ok_or_else(|| TableState::ended(name, history_cause.clone())),
                TableState::Ended(_) => Ok(None),
            };
            match put {
                Ok(put) => {
                    plan.put.extend(put.map(|(description, put)| (name.clone(), description, put)))
                }
                Err(ended) => state = ended,
            }
            match &state {
                TableState::Flowing(flowing) => {
                    // The later counts, if a replaced table's relation now has another's name.
                    let place = if flowing.is_replaced() { 0 } else { tracked.len() };
                    tracked.insert(place, track(name, table.id, flowing));
                    announce(table, flowing, &mut announced);
                }
                TableState::Inherited => {}
                TableState::Ended(cause) => {
                    plan.put.push((name.clone(), current.clone(), Put::Seed(cause.clone())))
                }
            }
            self.tables.insert(table.id, (name.clone(), state));
        }
        plan.add_unlisted(topology, &catalog.tables);
        self.plan = plan;
        self.unregistered_after = self.flowing().filter_map(|table| table.unregistered_after).min();
        // One that is still changing is looked at again in any case.
        let settled = self.tables.values().filter(|(name, _)| !catalog.changing.contains(name));
        self.awaited = settled.filter_map(|(_, state)| state.flowing()?.awaited()).min();

        // The stream first: once nodes hear of a table, they count on its changes.
        let mut effects = vec![Effect::Track(tracked), Effect::Announce(announced)];
        let mut over = std::mem::take(&mut self.compared);
        for (id, (name, state)) in &self.tables {
            let Some((table, why)) = state.flowing().and_then(|it| Some((it, it.comparison()?)))
            else {
                continue;
            };
            self.compared.insert(*id);
            if !over.remove(id) {
                let pending = PendingComparison {
                    name: name.clone(),
                    why: why.to_owned(),
                    verified: table.verified.clone(),
                };
                effects.push(Effect::Compare(*id, pending));
            }
        }
        effects.extend(over.into_iter().map(Effect::CancelComparison));
        Ok(effects)
    }

    /// A table's state as of the last check, brought up to date with the coordinators.
    fn resume(&self, table: &Table, before: Option<TableState>) -> Result<TableState, SourceError> {
        Ok(match before {
            Some(ended @ TableState::Ended(_)) => ended,
            Some(TableState::Flowing(mut flowing)) if !flowing.is_superseded(table) => {
                if !flowing.follow(table) {
                    return Err(SourceError::unavailable(
                        "an earlier connection's update has arrived late",
                    ));
                }
                TableState::Flowing(flowing)
            }
            _ if table.is_inherited => TableState::Inherited,
            _ => TableState::Flowing(Box::new(Flowing::new(
                table,
                (self.decode)(&table.fingerprint)?,
            ))),
        })
    }
}

/// For the tables that an earlier connection found rerouted above `floor`: the last place where.
fn unrouted_above(floor: Lsn, topology: &Topology) -> BTreeMap<u64, u64> {
    let last = |table: &Table| {
        // A branch keeps the positions of its parent. Any other new history does not.
        let breaks = table.layout.as_ref().filter(|_| !table.is_inherited)?.breaks.iter();
        let after = breaks.filter(|it| it.is_rerouted).map(|it| it.after).max()?;
        (after > floor.0).then_some((table.id.0, after))
    };
    topology.tables.values().filter_map(last).collect()
}

fn track(name: &TableName, id: TableId, table: &Flowing) -> TrackedTable {
    TrackedTable {
        id,
        name: name.clone(),
        current: table.current.clone(),
        verified: table.verified.clone(),
        changed: table.changed(),
        layout: table.layout.clone(),
        settled_through: table.settled_through(),
    }
}

fn announce(registered: &Table, table: &Flowing, announced: &mut pb::FeedTables) {
    let TableId(id) = registered.id;
    announced
        .tracked
        .push(pb::TableSchema { table: id, schema: Some((*registered.schema).clone()) });
    announced.layouts.extend(registered.layout.as_deref().map(|layout| (id, layout.clone())));
    announced.held.extend(table.held_at().map(|at| (id, at.0)));
    if !table.unobserved.intervals.is_empty() {
        announced.unobserved.insert(id, table.unobserved.clone());
    }
}
