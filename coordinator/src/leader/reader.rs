//! Passing the reader's role on when its node is alive, but cut off from the source or its peers.

use std::time::{Duration, Instant};

use watchd_proto::{Topology, pb};

use super::Leader;
use super::replicas::eligible;
use crate::state::Command;

/// Long enough for every node to have reported again.
const GRACE: Duration = Duration::from_secs(1);
/// When the source itself is down no node does better, so the grace doubles, this many times at most.
const DOUBLINGS_MAX: u32 = 6;

#[derive(Default)]
pub struct ReaderHealth {
    failing_since: Option<Instant>,
    replacements: u32,
}

impl Leader {
    pub(crate) fn reader_report(&self, topology: &Topology) -> Option<&pb::ReaderReport> {
        self.report_of(topology, &topology.reader.as_ref()?.node)?.reader.as_ref()
    }

    pub(super) fn replace_reader(&mut self, topology: &Topology, now: Instant) -> Option<Command> {
        let reader =
            topology.reader.as_ref().filter(|_| topology.attachment != pb::Attachment::Detached)?;
        let report = self.reader_report(topology)?;
        let others: Vec<String> =
            eligible(topology).into_keys().filter(|node| *node != reader.node).collect();
        let unheard_by = others
            .iter()
            .filter(|node| self.report_of(topology, node).is_some_and(|report| report.cut_off))
            .count();
        let is_streaming = report.problem.is_empty();
        let is_failing = report.cut_off || (is_streaming && 2 * unheard_by > others.len());

        let health = &mut self.reader;
        if !is_failing {
            health.failing_since = None;
            health.replacements =
                if is_streaming && unheard_by == 0 { 0 } else { health.replacements };
            return None;
        }
        if now - *health.failing_since.get_or_insert(now) < GRACE * (1 << health.replacements) {
            return None;
        }
        let to = others.iter().find(|node| **node > reader.node).or(others.first())?.clone();
        *health = ReaderHealth {
            failing_since: None,
            replacements: DOUBLINGS_MAX.min(health.replacements + 1),
        };
        Some(Command::PassReader { epoch: reader.epoch, to })
    }
}
