//! Compares the catalog with the topology: which tables flow, which are held, and which start over.
//!
//! A verdict takes effect in the feed at once, with or without the coordinators. They learn of it
//! from the [`Plan`].

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, Malformed, Table, TableId, TableName, Topology, pb, planted};
use watchd_source::{Catalog, DecodeFingerprint, TableChange, TableDescription, TrackedTable};

use super::events::{ComparisonOutcome, PendingComparison, StreamingEffect as Effect};
use super::plan::Plan;

pub struct SchemaTracker {
    decode: DecodeFingerprint,
    /// What an earlier reader recorded as [`Self::judged_through`].
    judged_before: Lsn,
    /// Where the stream was when the last check began. Zero before the first, since the slot may
    /// be past DDL that an earlier reader had not finished comparing.
    checked_through: Lsn,
    /// The topology's tables, as of the last check.
    tables: BTreeMap<TableId, TableState>,
    /// The catalog and the topology's revision that the current verdicts were drawn from.
    judged: Option<(Catalog, u64)>,
    /// A comparison has ended since then.
    has_settled: bool,
    plan: Plan,
}

enum TableState {
    Flowing(Flowing),
    /// It never flows again under this id, even if the DDL is undone.
    Ended(pb::Cause),
}

struct Flowing {
    /// The topology's fingerprint, and what it means. Most outlive many revisions.
    registered: (Bytes, Arc<dyn TableDescription>),
    /// The newest description under which the table's copies are known to be right.
    verified: Arc<dyn TableDescription>,
    /// Inclusive: the progress that the table may show, on whichever node.
    held_at: Option<Lsn>,
    /// It stays even if the DDL is undone: rows may have changed in between.
    comparison: Option<PendingComparison>,
}

impl TableState {
    fn ended(name: &TableName, why: String) -> Self {
        tracing::warn!(table = %name, "its copies cannot be continued: {why}");
        Self::Ended(Reason::SchemaChanged.because(why))
    }

    fn comparison(&self) -> Option<&PendingComparison> {
        match self {
            Self::Flowing(table) => table.comparison.as_ref(),
            Self::Ended(_) => None,
        }
    }
}

impl SchemaTracker {
    pub fn new(decode: DecodeFingerprint, judged_before: Lsn) -> Self {
        Self {
            decode,
            judged_before,
            checked_through: Lsn(0),
            tables: BTreeMap::new(),
            judged: None,
            has_settled: false,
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

    /// No DDL at or below it is left for another reader to judge. So a replica that is no newer
    /// has met all the DDL that such a reader may come to compare rows for.
    pub fn judged_through(&self) -> Lsn {
        let limits = self.tables.values().filter_map(|table| match table {
            TableState::Flowing(table) => table.held_at,
            TableState::Ended(_) => Some(Lsn(0)),
        });
        limits.fold(self.checked_through, Lsn::min).max(self.judged_before)
    }

    /// Ends a comparison, if it is still pending. The next verdicts act on it.
    pub fn settle(&mut self, id: TableId, outcome: ComparisonOutcome) -> Option<Effect> {
        let state = self.tables.get_mut(&id)?;
        let TableState::Flowing(table) = state else { return None };
        let PendingComparison { name, why, .. } = table.comparison.take()?;
        self.has_settled = true;
        match outcome {
            ComparisonOutcome::Equal(position, description) => {
                tracing::info!(table = %name, "{why}, and its rows are still equal");
                table.verified = description;
                // So that progress goes on even if there is more DDL by now.
                table.held_at = Some(position);
            }
            ComparisonOutcome::Different => {
                *state = TableState::ended(&name, format!("{why}, and its rows differ"));
            }
            ComparisonOutcome::Disputed => {
                let why = "a partition was written and was attached or detached, in unknown order";
                *state = TableState::ended(&name, why.into());
                return Some(Effect::CancelComparison(id));
            }
        }
        None
    }

    /// `catalog` must be newer than `topology`, and than every commit through `head`.
    pub fn judge(
        &mut self,
        topology: &Topology,
        catalog: Catalog,
        head: Lsn,
    ) -> Result<Vec<Effect>, Malformed> {
        assert!(head >= self.checked_through, "the feed must not go back");
        let is_same = |(last, revision): &(Catalog, u64)| {
            Arc::ptr_eq(&last.tables, &catalog.tables)
                && last.changing == catalog.changing
                && *revision == topology.revision
        };
        let mut effects = Vec::new();
        if std::mem::take(&mut self.has_settled) || !self.judged.as_ref().is_some_and(is_same) {
            effects = self.draw_verdicts(topology, &catalog)?;
            self.judged = Some((catalog, topology.revision));
        }
        self.checked_through = head;
        Ok(effects)
    }

    fn draw_verdicts(
        &mut self,
        topology: &Topology,
        catalog: &Catalog,
    ) -> Result<Vec<Effect>, Malformed> {
        let mut before = std::mem::take(&mut self.tables);
        let was_compared = before.iter().filter(|(_, state)| state.comparison().is_some());
        let was_compared = Vec::from_iter(was_compared.map(|(id, _)| *id));
        let mut plan = Plan { revision: topology.revision, ..Plan::default() };
        let mut tracked = Vec::new();
        let mut announced = pb::FeedTables::default();
        for (name, table) in &topology.tables {
            let current = catalog.tables.get(name).and_then(|table| table.as_ref().ok());
            let mut state = self.judge_table(name, table, before.remove(&table.id), current)?;
            match (&mut state, current) {
                (_, None) => plan.removed.push(name.clone()),
                (TableState::Ended(cause), Some(current)) => {
                    plan.put.push((name.clone(), current.clone(), Some(cause.clone())));
                }
                (TableState::Flowing(flowing), Some(current)) => {
                    let verified = flowing.verified.clone();
                    tracked.push(TrackedTable { id: table.id, current: current.clone(), verified });
                    let schema = Some(current.schema());
                    announced.tracked.push(pb::TableSchema { table: table.id.0, schema });
                    if flowing.comparison.is_none() {
                        flowing.verified = current.clone();
                        flowing.held_at.take_if(|_| !catalog.changing.contains(name));
                        if flowing.registered.1.classify(&**current) != TableChange::None {
                            plan.put.push((name.clone(), current.clone(), None));
                        }
                    }
                    announced.held.extend(flowing.held_at.map(|at| (table.id.0, at.0)));
                }
            }
            self.tables.insert(table.id, state);
        }
        plan.add_unlisted(topology, &catalog.tables);
        self.plan = plan;

        // The stream first: once nodes hear of a table, they count on its changes.
        let mut effects = vec![Effect::Track(tracked), Effect::Announce(announced)];
        let is_over =
            |id: &&TableId| self.tables.get(id).and_then(TableState::comparison).is_none();
        effects.extend(was_compared.iter().filter(is_over).copied().map(Effect::CancelComparison));
        for (id, state) in self.tables.iter().filter(|(id, _)| !was_compared.contains(id)) {
            effects.extend(state.comparison().map(|it| Effect::Compare(*id, it.clone())));
        }
        Ok(effects)
    }

    /// A table that flows comes back held, at the last position where it was known to be right.
    fn judge_table(
        &self,
        name: &TableName,
        table: &Table,
        before: Option<TableState>,
        current: Option<&Arc<dyn TableDescription>>,
    ) -> Result<TableState, Malformed> {
        let before = match before {
            Some(ended @ TableState::Ended(_)) => return Ok(ended),
            Some(TableState::Flowing(flowing)) => Some(flowing),
            None => None,
        };
        let Some(current) = current else {
            return Ok(TableState::ended(name, "the table could not be watched for a time".into()));
        };
        let registered = match before.as_ref().map(|before| &before.registered) {
            Some(same) if same.0 == table.fingerprint => same.clone(),
            _ => (table.fingerprint.clone(), (self.decode)(&table.fingerprint)?),
        };
        let mut flowing = match before {
            Some(before) => Flowing { registered, ..before },
            None => {
                let verified = registered.1.clone();
                Flowing { registered, verified, held_at: None, comparison: None }
            }
        };
        let held_at = *flowing.held_at.get_or_insert(self.checked_through);
        match flowing.verified.classify(&**current) {
            TableChange::Breaking(why) => return Ok(TableState::ended(name, why)),
            TableChange::Unknown(_) if planted!(IgnoredRewrite) => {}
            TableChange::Unknown(why) => {
                flowing.comparison.get_or_insert_with(|| PendingComparison {
                    name: name.clone(),
                    why,
                    since: held_at.max(self.judged_before),
                    verified: flowing.verified.clone(),
                });
            }
            TableChange::None | TableChange::Harmless => {}
        }
        Ok(TableState::Flowing(flowing))
    }
}
