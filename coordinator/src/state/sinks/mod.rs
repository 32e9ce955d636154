//! The sinks' records, which outlive their groups.
//!
//! A relay that has lost its cursor resumes from its record. So a record's version may be behind
//! its target, which costs repeats, but is never ahead of it, nor taken from another sink.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use watchd_proto::SessionId;
use watchd_proto::pb::{self, SinkState};

use super::{Holder, Outcome, State};

// Together these keep all of the records within one status message.
const SINKS_MAX: usize = 1024;
const ERROR_BYTES_MAX: usize = 1024;
const TABLES_BYTES_MAX: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sink {
    pub record: pb::SinkRecord,
    /// That of the instance whose position the record began with. Only sessions from this one on
    /// may report a position, since earlier ones belonged to another sink of the same name.
    first_session: SessionId,
    pub role: pb::SinkRole,
    instances: BTreeMap<SessionId, Instance>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Instance {
    address: String,
    /// Why it is about to leave, once it has said.
    ending: Option<pb::EndSinkRequest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SinkCommand {
    Begin(pb::BeginSinkRequest),
    /// What the leader has heard, by sink. Sinks that have ended since the last one get this time.
    Checkpoint {
        sinks: BTreeMap<String, Checkpoint>,
        unix_micros: i64,
    },
    End(pb::EndSinkRequest),
    Forget(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The session that reported it.
    pub session: SessionId,
    pub version: Option<pb::Version>,
    pub committed_micros: i64,
    pub problem: String,
}

/// An error as it is stored: short, and with nothing that a terminal would act on.
pub fn printable(error: &str) -> String {
    error[..error.floor_char_boundary(ERROR_BYTES_MAX)].replace(char::is_control, " ")
}

fn leading_tables(tables: &[String]) -> Vec<String> {
    let mut bytes = 0;
    let fits = |table: &&String| {
        bytes += table.len();
        bytes <= TABLES_BYTES_MAX
    };
    tables.iter().take_while(fits).cloned().collect()
}

/// Histories are numbered in the order in which they began.
fn rank(version: Option<pb::Version>) -> Option<(u64, u64)> {
    version.map(|version| (version.history, version.lsn))
}

fn set_position(record: &mut pb::SinkRecord, version: Option<pb::Version>, committed_micros: i64) {
    // An instance does not know when the cursor that it found was committed.
    let is_known = version == record.version && committed_micros == 0;
    if version.is_some() && !is_known {
        record.version = version;
        record.committed_micros = committed_micros;
    }
}

impl Sink {
    fn new(session: SessionId, member: &pb::MemberRole, role: &pb::SinkRole) -> Self {
        Self {
            record: pb::SinkRecord {
                name: member.group.clone(),
                tables: leading_tables(&member.tables),
                ..Default::default()
            },
            first_session: session,
            role: pb::SinkRole { version: None, refusal: String::new(), ..role.clone() },
            instances: BTreeMap::new(),
        }
    }

    fn has_position(&self) -> bool {
        self.record.version.or(self.record.origin).is_some()
    }

    /// Whether it has ended, and its record does not yet say when.
    pub fn lacks_end_time(&self) -> bool {
        self.instances.is_empty() && self.record.ended_micros == 0
    }

    /// The record as a checkpoint would leave it.
    pub fn record_with(&self, reported: Option<&Checkpoint>) -> pb::SinkRecord {
        let mut record = self.record.clone();
        let Some(reported) = reported.filter(|reported| reported.session >= self.first_session)
        else {
            return record;
        };
        // An instance that said why it left also said where, and that is newer than its reports.
        if !self.instances.is_empty() || rank(reported.version) > rank(record.version) {
            set_position(&mut record, reported.version, reported.committed_micros);
        }
        if !matches!(record.state(), SinkState::Failed | SinkState::Finished) {
            record.error.clone_from(&reported.problem);
        }
        record
    }

    fn end(&mut self, ending: &pb::EndSinkRequest) {
        self.record.state = ending.state;
        self.record.ended_micros = 0;
        if ending.state() != SinkState::Stopped {
            self.record.error.clone_from(&ending.error);
        }
    }
}

impl State {
    pub(super) fn join_sink(
        &mut self,
        session: SessionId,
        address: String,
        member: pb::MemberRole,
    ) -> Result<Holder, Outcome> {
        let name = member.group.clone();
        let role = member.sink.clone().unwrap_or_default();
        let is_waiting = !role.refusal.is_empty();
        let mut sink = match self.sinks.get(&name) {
            None => {
                self.make_room_for_sink()?;
                Sink::new(session, &member, &role)
            }
            Some(known) if is_waiting => known.clone(),
            Some(known) => self.continue_sink(known, session, &member, &role)?,
        };
        if !is_waiting {
            self.join_group(session, address.clone(), member)?;
            sink.role.keeps_history = role.keeps_history;
        }
        sink.instances.insert(session, Instance { address, ending: None });
        sink.record.version = sink.record.version.or(role.version);
        sink.record.set_state(SinkState::Running);
        sink.record.ended_micros = 0;
        sink.record.error = printable(&role.refusal);
        self.sinks.insert(name.clone(), sink);
        Ok(Holder::Member { group: name })
    }

    /// The record for an instance that joins under a name that has one.
    fn continue_sink(
        &self,
        known: &Sink,
        session: SessionId,
        member: &pb::MemberRole,
        role: &pb::SinkRole,
    ) -> Result<Sink, Outcome> {
        let name = &member.group;
        let tables = known.record.tables.join(", ");
        let is_running = self.groups.contains_key(name);
        if known.role.work == role.work && (is_running || known.role.target == role.target) {
            return Ok(known.clone());
        }
        // It would stand by for ever. It may be a replacement, though, so it can try again.
        if is_running {
            return Err(Outcome::Later(format!(
                "a sink named {name:?} is running with another command or other tables ({tables}): \
                 stop that one, or give this one another name (--name)"
            )));
        }
        let keeps_history = known.role.keeps_history || role.keeps_history;
        if keeps_history && known.has_position() && role.version.is_none() {
            return Err(Outcome::Refused(format!(
                "the target has no cursor, and the cluster remembers {name:?} as a sink of \
                 {tables} with another target, command or set of tables. Start it as before, give \
                 this one another name (--name), or begin anew with `watchd sink forget {name}`"
            )));
        }
        Ok(Sink { instances: known.instances.clone(), ..Sink::new(session, member, role) })
    }

    /// A one-off copy that has finished is no problem and has nothing to resume, so it can go.
    fn make_room_for_sink(&mut self) -> Result<(), Outcome> {
        if self.sinks.len() < SINKS_MAX {
            return Ok(());
        }
        let is_spare =
            |sink: &&Sink| sink.record.state() == SinkState::Finished && !sink.role.keeps_history;
        let oldest =
            self.sinks.values().filter(is_spare).min_by_key(|sink| sink.record.ended_micros);
        let Some(name) = oldest.map(|sink| sink.record.name.clone()) else {
            return Err(Outcome::Refused(format!(
                "the cluster remembers its limit of {SINKS_MAX} sinks: \
                 drop those that are gone for good with `watchd sink forget`"
            )));
        };
        self.sinks.remove(&name);
        Ok(())
    }

    pub(super) fn leave_sink(&mut self, name: &str, session: SessionId) {
        let Some(sink) = self.sinks.get_mut(name) else { return };
        let Some(instance) = sink.instances.remove(&session) else { return };
        if !sink.instances.is_empty() {
            return;
        }
        match instance.ending {
            Some(ending) => {
                set_position(&mut sink.record, ending.version, ending.committed_micros);
                sink.end(&ending);
            }
            None => sink.record.set_state(SinkState::Lost),
        }
    }

    pub(super) fn change_sink(&mut self, command: SinkCommand) -> Outcome {
        match command {
            SinkCommand::Begin(request) => self.begin_sink(&request),
            SinkCommand::Checkpoint { sinks, unix_micros } => {
                for (name, sink) in &mut self.sinks {
                    sink.record = sink.record_with(sinks.get(name));
                    if sink.lacks_end_time() {
                        sink.record.ended_micros = unix_micros;
                    }
                }
            }
            SinkCommand::End(ending) => self.end_sink(&ending),
            SinkCommand::Forget(name) => return self.forget_sink(&name),
        }
        Outcome::Done
    }

    fn begin_sink(&mut self, request: &pb::BeginSinkRequest) {
        if let Some(sink) = self.sinks.get_mut(&request.name).filter(|sink| !sink.has_position()) {
            sink.record.origin = request.origin;
        }
    }

    fn end_sink(&mut self, ending: &pb::EndSinkRequest) {
        let Some(sink) = self.sinks.get_mut(&ending.name) else { return };
        let callers = sink.instances.values_mut().filter(|one| one.address == ending.address);
        callers.for_each(|caller| caller.ending = Some(ending.clone()));
        // It failed before it joined, or its session has ended already.
        if sink.instances.is_empty() && sink.role.work == ending.work {
            sink.end(ending);
        }
    }

    fn forget_sink(&mut self, name: &str) -> Outcome {
        // One that was killed a moment ago still has its lease.
        if let Some(instance) = self.sinks.get(name).and_then(|sink| sink.instances.values().next())
        {
            let address = &instance.address;
            return Outcome::Later(format!("sink {name:?} is running at {address}: stop it first"));
        }
        self.sinks.remove(name);
        Outcome::Done
    }
}

#[cfg(test)]
mod tests;
