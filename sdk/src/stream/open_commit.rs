//! Going on from inside a commit.
//!
//! PostgreSQL can replay a transaction with more or fewer changes, if the publication changed while it
//! was open. Two replicas may then number it differently, so an ordinal alone is no place to resume at.
//! The watch reads the commit again from its start instead, and leaves out what the consumer has had
//! only if the keys are the same.

use std::collections::{BTreeMap, BTreeSet};

use watchd_proto::{Batch, Position, Step, TableId};
use xxhash_rust::xxh3::xxh3_64;

/// By table: the sum of its events' keys' hashes.
type Sums = BTreeMap<TableId, u64>;

#[derive(Default)]
pub struct OpenCommit {
    /// Inclusive: how far the consumer is, if that is among a commit's events.
    at: Option<Position>,
    passed: Sums,
    /// Present until the nodes have reached `at` again.
    reread: Option<Sums>,
}

fn add(sums: &mut Sums, events: &Batch, commit: Position) {
    for event in events.frames().filter(|it| it.position().lsn == commit.lsn) {
        let sum = sums.entry(event.table()).or_default();
        *sum = sum.wrapping_add(xxh3_64(event.key()));
    }
}

impl OpenCommit {
    /// Begins an attempt for copies that are at `positions`.
    pub fn reopen(&mut self, mut positions: impl Iterator<Item = Position>) {
        match positions.any(|after| Some(after) == self.at) {
            true => self.reread = Some(Sums::new()),
            false => *self = Self::default(),
        }
    }

    /// Exclusive: where the nodes must start, for a copy that is at `after`.
    pub fn start_for(&self, after: Position) -> Position {
        match Some(after) == self.at {
            true => Position { ordinal: 0, ..after }.previous(),
            false => after,
        }
    }

    /// Whether the nodes are going through the commit of `position` again.
    pub fn is_rereading(&self, position: Position) -> bool {
        self.reread.is_some() && self.at.is_some_and(|at| at.lsn == position.lsn)
    }

    /// Takes from `step` what the consumer has had. Returns the tables of which it had something else.
    pub fn skip_passed(&mut self, step: &mut Step) -> Vec<TableId> {
        let (Some(at), Some(reread)) = (self.at, &mut self.reread) else { return Vec::new() };
        add(reread, &step.events.split_through(at), at);
        let Some(reread) = self.reread.take_if(|_| step.through >= at) else { return Vec::new() };
        let tables = BTreeSet::from_iter(self.passed.keys().chain(reread.keys()).copied());
        tables.into_iter().filter(|table| self.passed.get(table) != reread.get(table)).collect()
    }

    /// Notes a step that goes to the consumer.
    pub fn pass(&mut self, step: &Step) {
        let through = step.through;
        if Some(through) <= self.at {
            return;
        }
        let is_inside = through < Position::of_alter(through.lsn).previous();
        if !is_inside || self.at.is_some_and(|at| at.lsn != through.lsn) {
            self.passed.clear();
        }
        self.at = is_inside.then_some(through);
        if is_inside {
            add(&mut self.passed, &step.events, through);
        }
    }
}

#[cfg(test)]
mod tests {
    use watchd_proto::{BatchBuilder, Header, Lsn};

    use super::*;

    fn at(ordinal: u64) -> Position {
        Position { lsn: Lsn(10), ordinal }
    }

    /// Each event is an ordinal and a key.
    fn step(events: &[(u64, u8)], through: Position) -> Step {
        let mut batch = BatchBuilder::default();
        for (ordinal, key) in events {
            batch.push(Header { position: at(*ordinal), ..Header::default() }, &[*key], &[]);
        }
        Step { events: batch.finish(), through }
    }

    fn interrupted() -> OpenCommit {
        let mut commit = OpenCommit::default();
        commit.pass(&step(&[(0, b'a')], at(0)));
        commit.pass(&step(&[(2, b'b')], at(2)));
        commit.reopen([at(2)].into_iter());
        assert_eq!(commit.start_for(at(2)), Position::end_of(Lsn(9)));
        commit
    }

    #[test]
    fn a_commit_that_is_numbered_as_before_goes_on_where_it_stopped() {
        let mut commit = interrupted();
        let mut first = step(&[(0, b'a')], at(0));
        assert!(commit.skip_passed(&mut first).is_empty() && first.events.is_empty());
        commit.pass(&first);
        let end = Position::end_of(Lsn(10));
        let mut rest = step(&[(2, b'b'), (3, b'c')], end);
        assert!(commit.skip_passed(&mut rest).is_empty());
        assert_eq!(rest.events, step(&[(3, b'c')], end).events);
        commit.pass(&rest);
        assert_eq!(commit.start_for(end), end);
    }

    #[test]
    fn an_event_that_would_be_missed_or_repeated_is_noticed() {
        for renumbered in [[(0, b'a'), (1, b'b'), (2, b'c')], [(0, b'a'), (3, b'b'), (4, b'c')]] {
            let mut all = step(&renumbered, Position::end_of(Lsn(10)));
            assert_eq!(interrupted().skip_passed(&mut all), [TableId::default()]);
        }
    }
}
