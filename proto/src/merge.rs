//! Merges ordered lanes of events into one, releasing only what every lane has passed.
//!
//! A node merges its replicas' logs with it, and the SDK its nodes' streams. It holds no more than
//! the caller feeds it, and the caller feeds only lanes that [need input](Merge::needs_input). So a lane that
//! lags makes the others wait, and a transaction of any size passes through in bounded memory.

use std::collections::VecDeque;

use crate::{Batch, BatchBuilder, Frame, Lsn, Position, planted};

pub struct Merge {
    lanes: Vec<Lane>,
    /// Inclusive. At or below every lane's `through`.
    released: Position,
}

#[derive(Default)]
struct Lane {
    queue: VecDeque<Batch>,
    /// Inclusive: no further event will come at or below it.
    through: Position,
}

/// Every event above the previous step's `through`, up to and including this one's.
#[derive(Debug)]
pub struct Step {
    pub events: Batch,
    pub through: Position,
}

impl Step {
    /// The version that is complete after this step, unless it ends inside a transaction.
    pub fn progress(&self) -> Option<Lsn> {
        (self.through == Position::end_of(self.through.lsn)).then_some(self.through.lsn)
    }
}

impl Merge {
    pub fn new(lanes: usize) -> Self {
        Self { lanes: (0..lanes).map(|_| Lane::default()).collect(), released: Position::default() }
    }

    pub fn needs_input(&self, lane: usize) -> bool {
        self.lanes[lane].queue.is_empty()
    }

    /// Adds events, in order. Those that the lane has already passed are repeats, and are dropped.
    pub fn push(&mut self, lane: usize, mut events: Batch) {
        let lane = &mut self.lanes[lane];
        if !planted!(NoDedup) {
            events.split_through(lane.through);
        }
        if let Some(last) = events.last() {
            lane.through = lane.through.max(last.position());
            lane.queue.push_back(events);
        }
    }

    /// Records that the lane has no further event at or below `through`.
    pub fn advance(&mut self, lane: usize, through: Position) {
        let lane = &mut self.lanes[lane];
        lane.through = lane.through.max(through);
    }

    pub fn pop(&mut self) -> Option<Step> {
        let frontier = self.lanes.iter().map(|lane| lane.through).min()?;
        assert!(self.released <= frontier, "no lane goes back below what was released");
        // Stop at the last whole transaction first, so that a busy stream still shows progress.
        let boundary = Position { ordinal: 0, ..frontier }.previous();
        let inside_transaction = frontier != Position::end_of(frontier.lsn);
        let through = if inside_transaction && boundary > self.released {
            boundary.min(frontier)
        } else {
            frontier
        };
        if through <= self.released {
            return None;
        }
        self.released = through;

        let mut due = Vec::new();
        for lane in &mut self.lanes {
            while let Some(front) = lane.queue.front_mut() {
                due.push(front.split_through(through));
                if !front.is_empty() {
                    break;
                }
                lane.queue.pop_front();
            }
        }
        due.retain(|batch| !batch.is_empty());
        Some(Step { events: interleave(due), through })
    }
}

fn interleave(mut batches: Vec<Batch>) -> Batch {
    if batches.len() <= 1 {
        return batches.pop().unwrap_or_default();
    }
    let mut frames: Vec<(Position, Frame<'_>)> =
        batches.iter().flat_map(Batch::frames).map(|frame| (frame.position(), frame)).collect();
    frames.sort_by_key(|(position, _)| *position);
    // A truncate comes from every range of its table. Other frames share a position if they are two
    // repairs' differences, or if a replay has numbered their commit differently for two replicas.
    frames.dedup_by(|(position, frame), (earlier_position, earlier)| {
        position == earlier_position
            && (frame.table(), frame.key()) == (earlier.table(), earlier.key())
    });
    let mut merged = BatchBuilder::default();
    frames.into_iter().for_each(|(_, frame)| merged.copy(frame));
    merged.finish()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::Header;

    const LANES: usize = 3;

    fn batch(positions: &[Position]) -> Batch {
        let mut builder = BatchBuilder::default();
        for position in positions {
            builder.push(Header { position: *position, ..Header::default() }, &[], &[]);
        }
        builder.finish()
    }

    #[test]
    fn two_events_that_share_a_position_both_come() {
        let mut merge = Merge::new(2);
        for lane in 0..2 {
            let mut events = BatchBuilder::default();
            let position = Position { lsn: Lsn(1), ordinal: 7 };
            events.push(Header { position, ..Header::default() }, &[lane], &[]);
            merge.push(lane.into(), events.finish());
            merge.advance(lane.into(), Position::end_of(Lsn(1)));
        }
        let events = merge.pop().unwrap().events;
        assert_eq!(Vec::from_iter(events.frames().map(Frame::key)), [[0], [1]]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each event goes to one lane, or to all as a truncate does. Lanes deliver in any order,
        /// and sometimes repeat themselves.
        #[test]
        fn events_come_once_in_order_and_never_after_their_progress(
            transactions in vec(vec(0..=LANES, 1..5), 1..8),
            deliveries in vec((0..LANES, 1..4usize, any::<bool>()), 0..40),
        ) {
            let mut all = Vec::new();
            let mut lanes = vec![Vec::new(); LANES];
            for (lsn, events) in (10..).step_by(10).zip(&transactions) {
                for (ordinal, target) in (0..).zip(events) {
                    let position = Position { lsn: Lsn(lsn), ordinal };
                    all.push(position);
                    (0..LANES).filter(|lane| [*lane, LANES].contains(target)).for_each(|lane| lanes[lane].push(position));
                }
            }

            let mut merge = Merge::new(LANES);
            let mut sent = [0; LANES];
            let mut seen = Vec::new();
            let mut progress = None;
            for (lane, count, repeat) in deliveries.into_iter().chain((0..LANES).map(|lane| (lane, 99, false))) {
                let from = if repeat { 0 } else { sent[lane] };
                sent[lane] = (sent[lane] + count).min(lanes[lane].len());
                merge.push(lane, batch(&lanes[lane][from..sent[lane]]));
                if sent[lane] == lanes[lane].len() {
                    merge.advance(lane, Position::end_of(Lsn(1000)));
                }
                while let Some(step) = merge.pop() {
                    seen.extend(step.events.frames().map(|frame| frame.position()));
                    let due: Vec<_> = all.iter().copied().filter(|event| *event <= step.through).collect();
                    prop_assert_eq!(&seen, &due);
                    progress = step.progress();
                }
            }
            prop_assert_eq!((seen, progress), (all, Some(Lsn(1000))));
        }
    }
}
