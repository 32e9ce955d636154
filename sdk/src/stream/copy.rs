//! What a watch's consumer holds of one table, and the patches that lie ahead of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_proto::{Batch, KeyRange, Lsn, Op, Position, Span, Version, pb};

use super::Route;
use super::ended_logs::EndedLogs;

/// The consumer holds `span` exactly as it was at `after`, but for the keys of a repair that it is in.
#[derive(Clone)]
pub struct ConsumerCopy {
    /// Its table's place among those that are watched.
    pub index: usize,
    pub span: Span,
    pub after: Position,
    /// As last announced. Empty if it has not been.
    pub schema: Arc<pb::Schema>,
    /// It is from after every `verify --repair` through this revision. `None` for a cursor that does not say.
    pub last_repair: Option<u64>,
    pub ended_logs: EndedLogs,
    /// Where the last alter that it has had is.
    pub altered_at: Position,
    /// Keys that a repair from another history has taken further than `after`.
    ahead: Vec<(KeyRange, Lsn)>,
    alters: BTreeMap<Position, pb::Alter>,
    /// Those that it has not reached, and those that it is in.
    repairs_ahead: Vec<pb::RepairWindow>,
    repairs_begun: Vec<pb::RepairWindow>,
}

fn keys_of(repair: &pb::RepairWindow) -> KeyRange {
    Span::from(repair.span.clone().unwrap_or_default()).keys
}

fn base(repair: &pb::RepairWindow) -> Position {
    Position::end_of(Lsn(repair.after))
}

impl ConsumerCopy {
    pub fn new(index: usize, span: Span, version: Lsn) -> Self {
        Self {
            index,
            span,
            after: Position::end_of(version),
            schema: Arc::default(),
            last_repair: None,
            ended_logs: EndedLogs::default(),
            altered_at: Position::default(),
            ahead: Vec::new(),
            alters: BTreeMap::new(),
            repairs_ahead: Vec::new(),
            repairs_begun: Vec::new(),
        }
    }

    /// Whether it may have rows from a replica that `verify --repair` has since voided.
    pub fn is_voided(&self, table: &watchd_proto::Table, keys: &KeyRange) -> bool {
        self.last_repair.is_some_and(|known| known < table.last_repair(keys))
    }

    /// Inclusive: how far any of its keys are.
    pub fn furthest(&self) -> Position {
        self.ahead.iter().map(|(_, lsn)| Position::end_of(*lsn)).fold(self.after, Position::max)
    }

    /// All that it had above `end` has been undone.
    pub fn roll_back(&mut self, end: Position) {
        self.after = self.after.min(end);
        self.altered_at = Position::default();
        self.ahead.iter_mut().for_each(|(_, lsn)| *lsn = end.lsn.min(*lsn));
    }

    /// Another replica may have other repairs.
    pub fn forget_patches_ahead(&mut self) {
        self.alters.clear();
        self.repairs_ahead.clear();
    }

    fn open_repairs(&self) -> impl Iterator<Item = &pb::RepairWindow> {
        self.repairs_begun.iter().filter(|it| self.after < Position::end_of(Lsn(it.before)))
    }

    pub fn is_in_repair(&self, keys: &KeyRange) -> bool {
        self.open_repairs().any(|repair| keys_of(repair).intersect(keys).is_some())
    }

    /// What to ask a node for, to go on after `start`.
    pub fn watched_spans(&self, route: &Route, start: Position) -> Vec<pb::WatchedSpan> {
        let repairs = Vec::from_iter(self.open_repairs().map(|it| (keys_of(it), it.id)));
        let ahead = self.ahead.iter().map(|(keys, lsn)| (keys.clone(), Position::end_of(*lsn)));
        let ahead = Vec::from_iter(ahead.filter(|(_, position)| *position > self.after));
        let mut spans = Vec::new();
        for (keys, after) in cut(route.keys.clone(), &ahead, start) {
            spans.extend(cut(keys, &repairs, 0).into_iter().map(|(keys, repair)| {
                pb::WatchedSpan {
                    span: Some(Route { keys, ..route.clone() }.span(self.span.table)),
                    after: Some(after.into()),
                    repair,
                }
            }));
        }
        spans
    }

    /// Each node of the table sends it.
    pub fn expect_alter(&mut self, alter: pb::Alter) {
        let at = alter.at.unwrap_or_default().into();
        if at > self.after {
            self.alters.insert(at, alter);
        }
    }

    pub fn expect_repair(&mut self, repair: pb::RepairWindow) {
        let is_begun =
            |it: &pb::RepairWindow| it.id == repair.id && keys_of(it).covers(&keys_of(&repair));
        if !self.repairs_begun.iter().any(is_begun) {
            self.repairs_ahead.push(repair);
        }
    }

    /// The positions below `through` that a patch follows.
    pub fn patches_below(&self, through: Position) -> impl Iterator<Item = Position> {
        let alters = self.alters.keys().map(|at| at.previous());
        alters.chain(self.repairs_ahead.iter().map(base)).filter(move |at| *at < through)
    }

    /// The keys that have a repair at or below `end`.
    pub fn keys_repaired_by(&self, end: Position) -> Vec<KeyRange> {
        self.repairs_ahead.iter().filter(|it| base(it) <= end).map(keys_of).collect()
    }

    /// The first repair that the consumer cannot pass, and its base.
    pub fn dead_end(&self, mode: pb::WatchMode) -> Option<(Position, &pb::RepairWindow)> {
        let is_gap =
            |it: &pb::RepairWindow| mode == pb::WatchMode::Events && it.missed() == pb::Missed::Any;
        let ends = self.repairs_ahead.iter().filter(|it| it.is_final || is_gap(it));
        ends.map(|it| (base(it), it)).min_by_key(|(base, _)| *base)
    }

    /// Begins the repairs that follow `position`. Returns the worst, unless the consumer is in one as bad.
    pub fn begin_repairs(&mut self, position: Position) -> Option<pb::RepairWindow> {
        self.repairs_begun.retain(|it| position <= Position::end_of(Lsn(it.before)));
        let open =
            self.repairs_begun.iter().filter(|it| position < Position::end_of(Lsn(it.before)));
        let announced = open.map(|it| it.missed).max();
        let begun = Vec::from_iter(self.repairs_ahead.extract_if(.., |it| base(it) <= position));
        let worst = begun.iter().max_by_key(|it| it.missed).cloned();
        self.repairs_begun.extend(begun);
        worst.filter(|it| Some(it.missed) > announced)
    }

    /// Why it cannot take `events`. A node with a gap may have missed a truncate that another has, and
    /// then has no differences for the rows that this would take from its keys.
    pub fn refusal_of(&self, events: &Batch) -> Option<pb::Cause> {
        let all = self.repairs_ahead.iter().chain(&self.repairs_begun);
        let mut gaps = all.filter(|it| it.missed() == pb::Missed::Any);
        let has_truncate = |gap: &&pb::RepairWindow| {
            let mut truncates = events
                .frames()
                .filter(|it| it.op() == Op::Truncate && it.table() == self.span.table);
            truncates.any(|it| (gap.after + 1..=gap.before).contains(&it.position().lsn.0))
        };
        Some(gaps.find(has_truncate)?.cause.clone().unwrap_or_default())
    }

    /// The alter that follows `position`.
    pub fn take_alter(&mut self, position: Position) -> Option<pb::Alter> {
        let alter = self.alters.first_entry().filter(|it| it.key().previous() <= position)?;
        self.altered_at = *alter.key();
        Some(alter.remove())
    }

    /// Whether the nodes disagree on the columns with which a history ended.
    pub fn has_conflict(&self) -> bool {
        let all = self.repairs_ahead.iter().chain(&self.repairs_begun);
        let mut ends = all.filter_map(|it| Some((it.next?.history, it.layout_revision)));
        ends.next().is_some_and(|first| ends.any(|other| other != first))
    }

    /// Where one of its repairs leads, in another history.
    pub fn next_version(&self) -> Option<Version> {
        self.repairs_begun.iter().find_map(|it| it.next).map(Into::into)
    }

    /// At the end of a history, goes where its repairs lead. Returns the newest of those versions.
    pub fn cross(&mut self) -> Option<Version> {
        let next = |it: pb::RepairWindow| Some((keys_of(&it), Version::from(it.next?)));
        let next = Vec::from_iter(self.repairs_begun.drain(..).filter_map(next));
        self.ahead = next.iter().map(|(keys, version)| (keys.clone(), version.lsn)).collect();
        self.altered_at = Position::default();
        self.after = Position::end_of(self.ahead.iter().map(|(_, lsn)| *lsn).min()?);
        next.into_iter().map(|(_, version)| version).max_by_key(|version| version.lsn)
    }
}

/// Cuts `keys` at the edges of `marked`, whose keys are disjoint, and gives each piece its mark.
fn cut<T: Copy>(keys: KeyRange, marked: &[(KeyRange, T)], unmarked: T) -> Vec<(KeyRange, T)> {
    if keys.is_empty() {
        return vec![(keys, marked.first().map_or(unmarked, |(_, mark)| *mark))];
    }
    let within = marked.iter().filter_map(|(other, mark)| Some((other.intersect(&keys)?, *mark)));
    let mut pieces = Vec::from_iter(within);
    pieces.sort_by(|left, right| left.0.start.cmp(&right.0.start));
    let rest = keys.without(pieces.iter().map(|(keys, _)| keys));
    pieces.extend(rest.into_iter().map(|keys| (keys, unmarked)));
    pieces
}
