//! What running sinks have reported, and when that goes into their records.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use watchd_proto::{GroupMap, SessionId, micros_of, pb};

use super::owners_copy;
use crate::state::{Checkpoint, Command, Sink, SinkCommand, State, printable};

/// Sinks commit many times a second. Their positions are logged together, this often.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Sinks {
    reported: BTreeMap<String, Checkpoint>,
    checkpoint_at: Option<Instant>,
}

impl Sinks {
    pub(super) fn record_report(
        &mut self,
        group: &GroupMap,
        member: SessionId,
        reports: &BTreeMap<SessionId, pb::MemberReport>,
    ) {
        if group.ranges.values().all(|range| range.owner != Some(member)) {
            return;
        }
        let copies = || group.ranges.values().map(|range| owners_copy(range, reports));
        let reported = self.reported.entry(group.name.clone()).or_default();
        reported.session = member;
        let problem = copies().flatten().map(|copy| &copy.problem).find(|text| !text.is_empty());
        reported.problem = problem.map(|text| printable(text)).unwrap_or_default();
        let rank = |copy: &Option<&pb::CopyReport>| {
            copy.and_then(|copy| copy.version).map(|version| (version.history, version.lsn))
        };
        // Until every range has a cursor, the sink as a whole has none.
        if let Some(oldest) = copies().min_by_key(rank).flatten()
            && oldest.version.is_some()
        {
            reported.version = oldest.version;
            reported.committed_micros = oldest.committed_micros;
        }
    }

    /// With what has been heard since the last checkpoint.
    pub fn record(&self, sink: &Sink) -> pb::SinkRecord {
        sink.record_with(self.reported.get(&sink.record.name))
    }

    pub fn statuses(&self, state: &State) -> Vec<pb::SinkRecord> {
        state.sinks.values().map(|sink| self.record(sink)).collect()
    }

    /// A sink's first position and its end are logged at once.
    pub fn checkpoint(&mut self, state: &State, now: Instant, time: SystemTime) -> Option<Command> {
        let is_due = self.checkpoint_at.is_none_or(|at| now - at >= CHECKPOINT_INTERVAL);
        let has_changed = |(name, reported): &(&String, &Checkpoint)| {
            let Some(sink) = state.sinks.get(*name) else { return false };
            let is_first = sink.record.version.is_none() && reported.version.is_some();
            (is_due || is_first || !state.groups.contains_key(*name))
                && sink.record_with(Some(reported)) != sink.record
        };
        let changed = self.reported.iter().filter(has_changed);
        let sinks =
            BTreeMap::from_iter(changed.map(|(name, reported)| (name.clone(), reported.clone())));
        self.reported.retain(|name, _| state.groups.contains_key(name));
        if is_due {
            self.checkpoint_at = Some(now);
        }
        let is_needed = !sinks.is_empty() || state.sinks.values().any(Sink::lacks_end_time);
        let unix_micros = micros_of(time);
        is_needed.then_some(Command::Sink(SinkCommand::Checkpoint { sinks, unix_micros }))
    }
}

#[cfg(test)]
mod tests {
    use watchd_proto::pb::open_session_request::Role;

    use super::*;
    use crate::state::tests::Script;

    #[test]
    fn a_busy_sink_is_logged_once_an_interval_and_where_it_was_killed() {
        let mut script = Script::founded();
        let sink = Some(pb::SinkRole::default());
        let role = pb::MemberRole { group: "g".into(), sink, ..Default::default() };
        let session = script.opened(Role::Member(role));
        script.offer(session);
        let mut sinks = Sinks::default();
        let began = Instant::now();
        let mut logged = Vec::new();
        for second in 1..=16 {
            if let Some(group) = script.state.groups.get("g") {
                let version = Some(pb::Version { history: 1, lsn: second });
                let copy = pb::CopyReport { version, ..Default::default() };
                let copies = [(group.ranges.get(&[]).id.0, copy)].into();
                let report = pb::MemberReport { copies, ..Default::default() };
                sinks.record_report(group, session, &[(session, report)].into());
            }
            if second == 14 {
                script.apply(Command::Expire { session, term: 1 });
            }
            let now = began + Duration::from_secs(second);
            if let Some(command) =
                sinks.checkpoint(&script.state, now, watchd_proto::faults::wall_clock())
            {
                script.apply(command);
                logged.push(script.state.sinks["g"].record.version.unwrap().lsn);
            }
        }
        assert_eq!(logged, [1, 11, 14]);
    }
}
