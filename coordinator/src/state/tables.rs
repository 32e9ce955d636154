//! The source's history, its tables, and the nodes that have their ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{
    Assignment, Counter, Epoch, History, Key, RangeId, RangeMap, Table, TableId, TableName,
    Topology, pb,
};

use super::{Outcome, Placement, State};

/// How many tables' logs outlive their ids.
const ENDED_MAX: usize = 64;
/// How many failovers a cursor can cross, and how many old primaries are recognised.
const FAILOVERS_MAX: usize = 16;

impl State {
    pub(super) fn update_source(&mut self, request: pb::UpdateSourceRequest) -> Outcome {
        if self.topology.reader.as_ref().map(|reader| reader.epoch) != Some(request.reader_epoch) {
            return Outcome::Refused("another node is the reader now".into());
        }
        if self.topology.history().0 != request.history {
            return Outcome::Refused("the history has changed".into());
        }
        if let Some(source) =
            self.topology.source.as_mut().filter(|_| !request.resume_token.is_empty())
        {
            source.resume_token = request.resume_token;
        }
        match request.update {
            Some(Update::Detached(_)) if self.topology.is_attached() => {}
            Some(Update::Detached(_)) => {
                self.topology.attachment = pb::Attachment::Detached;
                self.topology
                    .source
                    .iter_mut()
                    .for_each(|source| source.slot = Some(String::new()));
            }
            // It would be followed by a new slot.
            Some(Update::NewHistory(_)) if !self.topology.is_attached() => {
                return Outcome::Refused(Topology::DETACHED.into());
            }
            Some(Update::NewHistory(history)) => self.begin_history(history),
            Some(Update::Promoted(identity)) => {
                if let Some(source) = &mut self.topology.source {
                    move_to(source, identity);
                }
            }
            Some(Update::Tables(changes)) => self.change_tables(changes),
            Some(Update::Checkpoint(checkpoint)) => {
                let runs = |it: &pb::Checkpoint| (it.run, it.earlier_runs.clone());
                let new_runs = runs(&checkpoint);
                let source = self.topology.source.as_mut();
                let replaced = source.and_then(|source| source.checkpoint.replace(checkpoint));
                // Only a new reader needs the rest, and its election is a revision.
                if runs(&replaced.unwrap_or_default()) == new_runs {
                    return Outcome::Revised(self.topology.revision);
                }
            }
            None => {}
        }
        Outcome::Revised(self.bump_revision())
    }

    fn begin_history(&mut self, new: pb::NewHistory) {
        let pb::NewHistory { identity, cause, slot, keeps_tables, branch, database } = new;
        let losses = self.topology.source.as_ref().map_or(0, |ended| ended.losses + 1);
        let mut source = self.topology.source.take().unwrap_or_default();
        move_to(&mut source, identity.unwrap_or_default());
        source =
            pb::Source { history: self.counter.draw(), cause, slot, losses, database, ..source };
        self.void_floors();
        if let Some(branch) = branch {
            source.checkpoint =
                Some(clip_checkpoint(source.checkpoint.unwrap_or_default(), &branch));
            push_bounded(&mut source.branches, branch);
            self.topology.source = Some(source);
            return;
        }
        self.topology.source = Some(pb::Source {
            listed: false,
            checkpoint: None,
            resume_token: Default::default(),
            branches: Vec::new(),
            ..source
        });
        if !keeps_tables {
            self.topology.tables.clear();
            self.topology.ended.clear();
        }
        for table in self.topology.tables.values_mut() {
            table.is_inherited = true;
            table.unobserved = pb::Unobserved::default();
        }
        self.topology.refused.clear();
    }

    fn change_tables(&mut self, changes: pb::TableChanges) {
        let parse = |name: &str| name.parse::<TableName>().ok();
        for name in changes.removed.iter().filter_map(|name| parse(name)) {
            self.end_table(&name);
        }
        for definition in changes.put {
            if let Some(name) = parse(&definition.name) {
                self.put_table(name, definition);
            }
        }
        let refused = changes.refused.into_iter();
        self.topology.refused =
            refused.filter_map(|table| Some((parse(&table.name)?, table.problem))).collect();
        if let Some(source) = &mut self.topology.source {
            source.listed = true;
        }
    }

    fn put_table(&mut self, name: TableName, definition: pb::TableDefinition) {
        let schema = Arc::new(definition.schema.unwrap_or_default());
        let fingerprint = definition.fingerprint;
        let layout = definition.layout.map(Arc::new);
        // A reader that knows no layouts has put the table's changes in other slots.
        let is_void = layout.is_none()
            && self
                .topology
                .tables
                .get(&name)
                .is_some_and(|it| it.layout.is_some() && definition.unobserved.is_none());
        let void = || pb::Reason::SchemaChanged.because("an older release met a schema change");
        if let Some(cause) = definition.reseed.or_else(|| is_void.then(void)) {
            self.end_table(&name);
            let id = TableId(self.counter.draw());
            let ranges = RangeMap::cut(definition.cuts.into_iter().map(Key), || Assignment {
                id: RangeId(self.counter.draw()),
                ..Assignment::default()
            });
            let unobserved = pb::Unobserved::default();
            let table = Table {
                id,
                schema,
                fingerprint,
                cause,
                ranges,
                unobserved,
                layout: None,
                is_inherited: false,
                hides_keys: false,
            };
            self.topology.tables.insert(name, table);
        } else if let Some(table) = self.topology.tables.get_mut(&name) {
            // A call that timed out can arrive after a later one.
            let is_next =
                layout.as_ref().is_some_and(|it| it.revision == table.layout_revision() + 1);
            if !is_next && layout != table.layout {
                return;
            }
            table.is_inherited &= !is_next;
            table.layout = layout;
            table.schema = schema;
            table.fingerprint = fingerprint;
            if let Some(unobserved) = definition.unobserved {
                table.unobserved = unobserved;
            }
        }
    }

    /// Keeps what a client needs to find the table's logs, and to be let read them.
    fn end_table(&mut self, name: &TableName) {
        let Some(table) = self.topology.tables.remove(name) else { return };
        let key = table.schema.key.iter().filter_map(|it| table.schema.columns.get(*it as usize));
        let schema = pb::Schema {
            columns: key.cloned().collect(),
            key: (0..table.schema.key.len() as u32).collect(),
            ..Default::default()
        };
        let table = Table {
            schema: Arc::new(schema),
            fingerprint: Default::default(),
            unobserved: Default::default(),
            layout: None,
            ..table
        };
        self.topology.ended.push((name.clone(), table));
        let surplus = self.topology.ended.len().saturating_sub(ENDED_MAX);
        self.topology.ended.drain(..surplus);
    }

    pub(super) fn detach(&mut self) {
        if self.topology.is_attached() {
            self.topology.attachment = pb::Attachment::Detaching;
            self.bump_revision();
        }
    }

    pub(super) fn attach(&mut self) {
        // What was lost meanwhile, such as the slot, is no news for a reader to halt on.
        if std::mem::take(&mut self.topology.attachment) == pb::Attachment::Detached {
            self.topology.source.iter_mut().for_each(|source| source.may_end = source.listed);
        }
        self.bump_revision();
    }

    pub(super) fn allow_new_history(&mut self, ending: History) {
        if let Some(source) = self
            .topology
            .source
            .as_mut()
            .filter(|source| source.history == ending.0 && !source.may_end)
        {
            source.may_end = true;
            self.bump_revision();
        }
    }

    pub(super) fn split(&mut self, table: TableId, at: Key) -> Outcome {
        let Some(table) = self.topology.tables.values_mut().find(|known| known.id == table) else {
            return changed();
        };
        table.ranges.split(at, |whole| renumbered(whole, &mut self.counter));
        Outcome::Revised(self.bump_revision())
    }

    pub(super) fn merge(&mut self, table: TableId, at: &Key) -> Outcome {
        let Some(table) = self.topology.tables.values_mut().find(|known| known.id == table) else {
            return changed();
        };
        let nodes = |range: &Assignment| BTreeSet::from_iter(range.replicas.clone());
        let Some((left, right)) =
            table.ranges.around(at).filter(|(left, right)| nodes(left) == nodes(right))
        else {
            return changed();
        };
        // Each replica has reported both ranges ready since their repairs, so the lower bound is safe.
        let whole = Assignment {
            repaired: left.repaired.min(right.repaired),
            last_repair: left.last_repair.max(right.last_repair),
            ..renumbered(left, &mut self.counter)
        };
        table.ranges.merge(at, whole);
        Outcome::Revised(self.bump_revision())
    }

    pub(super) fn repair(&mut self, ranges: &[RangeId]) -> Outcome {
        let all = self.topology.tables.values_mut().flat_map(|table| table.ranges.values_mut());
        for range in all.filter(|range| ranges.contains(&range.id)) {
            *range = renumbered(range, &mut self.counter);
            range.repaired = range.id.0;
            range.last_repair = range.id.0;
        }
        Outcome::Revised(self.bump_revision())
    }

    pub(super) fn place(&mut self, placements: Vec<Placement>) {
        let mut placements: BTreeMap<RangeId, Placement> =
            placements.into_iter().map(|placement| (placement.range, placement)).collect();
        for range in self.topology.tables.values_mut().flat_map(|table| table.ranges.values_mut()) {
            if let Some(Placement { replicas, retiring, .. }) = placements.remove(&range.id) {
                if replicas.first() != range.replicas.first() {
                    range.epoch = next_epoch(range, &mut self.counter);
                }
                range.replicas = replicas;
                range.retiring = retiring;
            }
        }
        self.bump_revision();
    }
}

fn move_to(source: &mut pb::Source, identity: pb::SourceIdentity) {
    source.may_end = false;
    source.old_primaries.retain(|old| *old != identity);
    let is_failover = |old: &pb::SourceIdentity| {
        (old.timeline, &old.ancestors) != (identity.timeline, &identity.ancestors)
            && old.system_id == identity.system_id
    };
    if let Some(old) = source.identity.replace(identity.clone()).filter(is_failover) {
        push_bounded(&mut source.old_primaries, old);
    }
}

fn push_bounded<T>(list: &mut Vec<T>, item: T) {
    list.push(item);
    list.drain(..list.len().saturating_sub(FAILOVERS_MAX));
}

fn clip_checkpoint(checkpoint: pb::Checkpoint, branch: &pb::Branch) -> pb::Checkpoint {
    pb::Checkpoint {
        through: checkpoint.through.min(branch.lsn),
        last_commit: checkpoint.last_commit.map(|commit| branch.clip_commit(commit)),
        judged_through: checkpoint.judged_through.min(branch.lsn),
        earlier_runs: (checkpoint.earlier_runs.into_iter())
            .map(|(run, through)| (run, through.min(branch.lsn)))
            // It may be too new for the checkpoint, and with no slot there is no replay to prove it.
            .chain([(branch.run, branch.lsn)])
            .collect(),
        ..checkpoint
    }
}

fn changed() -> Outcome {
    Outcome::Later("the table's ranges have just changed".into())
}

/// A new range on the same nodes.
fn renumbered(range: &Assignment, counter: &mut Counter) -> Assignment {
    Assignment { id: RangeId(counter.draw()), epoch: next_epoch(range, counter), ..range.clone() }
}

fn next_epoch(range: &Assignment, counter: &mut Counter) -> Epoch {
    let epoch = Epoch(counter.draw());
    assert!(epoch > range.epoch, "the epoch of a range must rise");
    epoch
}
