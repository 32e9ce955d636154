//! Compares the catalog with the topology: which tables flow, which are held, and which start over.
//!
//! A verdict takes effect in the feed at once, with or without the coordinators. They learn of it
//! from the [`Plan`]. Until they have, the source must keep the log from which a new reader would
//! reach the same verdict.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, Malformed, Table, TableId, TableName, Topology, pb};
use watchd_source::{Catalog, DecodeFingerprint, TrackedTable};

use super::events::{ComparisonOutcome, StreamingEffect as Effect};
use super::plan::{Entry, Plan, Put};
use super::table_state::{Bounds, Flowing, TableState};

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
    plan: Plan,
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
            plan: Plan::default(),
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Whether DDL was under way at the last check, so that some table waits for another.
    pub fn is_changing(&self) -> bool {
        self.judged.as_ref().is_some_and(|(catalog, _)| !catalog.changing.is_empty())
    }

    /// Whether the feed may advance to `position` with no further check.
    pub fn covers(&self, position: Lsn) -> bool {
        self.judged.is_some() && position <= self.checked_through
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

    /// No DDL at or below it is left for another reader to judge. So a replica that is no newer
    /// has met all the DDL that such a reader may come to compare rows for.
    pub fn judged_through(&self) -> Option<Lsn> {
        let limits = self.flowing().flat_map(|table| table.held_at).chain(self.unregistered_after);
        let has_ended = self.tables.values().any(|(_, state)| state.flowing().is_none());
        (!has_ended).then(|| limits.fold(self.checked_through, Lsn::min))
    }

    /// Ends a comparison, if it is still pending. The next verdicts act on it.
    pub fn settle(&mut self, id: TableId, outcome: ComparisonOutcome) {
        let Some((name, state)) = self.tables.get_mut(&id) else { return };
        let Some(why) = state.comparison().map(|pending| pending.why.clone()) else { return };
        self.is_outdated = true;
        match (outcome, state) {
            (ComparisonOutcome::Equal(position, description), TableState::Flowing(table)) => {
                tracing::info!(table = %name, "{why}, and its rows are still equal");
                table.verify(position, description);
            }
            (_, state) => *state = TableState::changed(name, format!("{why}, and its rows differ")),
        }
    }

    /// A change came that may or may not be the table's, which no later rows can show.
    pub fn dispute(&mut self, id: TableId) -> Option<Effect> {
        let why = "a partition was written and was attached or detached, in unknown order";
        self.end(id, Reason::SchemaChanged.because(why))
    }

    /// Ends the tables whose verdicts the coordinators lack, since the source is about to forget
    /// what those were drawn from. Their nodes then drop them, whoever the next reader is.
    pub fn end_unregistered(&mut self) -> Vec<Effect> {
        let is_unregistered = |state: &TableState| {
            state.flowing().is_some_and(|table| table.unregistered_after.is_some())
        };
        let ids = self.tables.iter().filter(|(_, (_, state))| is_unregistered(state));
        let ids = Vec::from_iter(ids.map(|(id, _)| *id));
        let why = "the WAL budget ran out before the coordinators could be told of its DDL";
        ids.into_iter().filter_map(|id| self.end(id, Reason::SlotAdvanced.because(why))).collect()
    }

    fn end(&mut self, id: TableId, cause: pb::Cause) -> Option<Effect> {
        let (name, state) = self.tables.get_mut(&id).filter(|(_, it)| it.flowing().is_some())?;
        self.is_outdated = true;
        let before = std::mem::replace(state, TableState::ended(name, cause));
        before.comparison().map(|_| Effect::CancelComparison(id))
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
    ) -> Result<Vec<Effect>, Malformed> {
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
    ) -> Result<Vec<Effect>, Malformed> {
        let mut before = std::mem::take(&mut self.tables);
        let was_compared = before.iter().filter(|(_, (_, state))| state.comparison().is_some());
        let was_compared = Vec::from_iter(was_compared.map(|(id, _)| *id));
        let mut plan = Plan { revision: topology.revision, ..Plan::default() };
        let mut tracked = Vec::new();
        let mut announced = pb::FeedTables::default();
        for (name, table) in &topology.tables {
            let before = before.remove(&table.id).map(|(_, state)| state);
            let mut state = self.judge_table(name, table, before, catalog, head)?;
            match (&mut state, catalog.tables.get(name).and_then(|table| table.as_ref().ok())) {
                (_, None) => plan.removed.push(name.clone()),
                (TableState::Ended(cause), Some(current)) => {
                    plan.put.push((name.clone(), current.clone(), Put::Seed(cause.clone())));
                }
                (TableState::Flowing(flowing), Some(_)) => {
                    tracked.push(track(table.id, flowing));
                    announce(table.id, flowing, &mut announced);
                    plan.put.extend(register(name, table, flowing));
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
        let comparison = |id: &TableId| self.tables.get(id)?.1.comparison();
        let over = was_compared.iter().filter(|id| comparison(id).is_none());
        effects.extend(over.copied().map(Effect::CancelComparison));
        for id in self.tables.keys().filter(|id| !was_compared.contains(id)) {
            effects.extend(comparison(id).map(|pending| Effect::Compare(*id, pending.clone())));
        }
        Ok(effects)
    }

    fn judge_table(
        &self,
        name: &TableName,
        table: &Table,
        before: Option<TableState>,
        catalog: &Catalog,
        head: Lsn,
    ) -> Result<TableState, Malformed> {
        let mut flowing = match before {
            Some(ended @ TableState::Ended(_)) => return Ok(ended),
            Some(TableState::Flowing(flowing)) => flowing,
            None => {
                let registered = (self.decode)(&table.fingerprint)?;
                Box::new(Flowing::new(name, registered, table.unobserved.clone()))
            }
        };
        let Some(Ok(current)) = catalog.tables.get(name) else {
            return Ok(TableState::changed(name, "the table could not be watched for a time"));
        };
        let bounds = Bounds {
            checked_through: self.checked_through,
            head,
            ddl_through: catalog.ddl_through,
        };
        Ok(match flowing.judge(name, current, catalog.changing.contains(name), bounds) {
            Ok(()) => TableState::Flowing(flowing),
            Err(why) => TableState::changed(name, why),
        })
    }
}

fn track(id: TableId, table: &Flowing) -> TrackedTable {
    TrackedTable {
        id,
        current: table.current.clone(),
        verified: table.verified.clone(),
        changed_after: table.unobserved.open_after.map(Lsn),
    }
}

fn announce(id: TableId, table: &Flowing, announced: &mut pb::FeedTables) {
    announced.tracked.push(pb::TableSchema { table: id.0, schema: Some(table.current.schema()) });
    announced.held.extend(table.held_at.map(|at| (id.0, at.0)));
    let intervals = table.unobserved.intervals.clone();
    if !intervals.is_empty() {
        announced.unobserved.insert(id.0, pb::Unobserved { intervals, open_after: None });
    }
}

/// What the coordinators must be told, if they do not have the table as we do.
fn register(name: &TableName, registered: &Table, table: &mut Flowing) -> Option<Entry> {
    let is_registered = registered.unobserved == table.unobserved;
    let is_open = |after: Lsn| registered.unobserved.open_after.is_some_and(|open| open <= after.0);
    table.unregistered_after.take_if(|after| is_registered || is_open(*after));
    (!is_registered || registered.fingerprint != table.verified.fingerprint())
        .then(|| (name.clone(), table.verified.clone(), Put::Update(table.unobserved.clone())))
}
