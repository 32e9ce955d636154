//! What the Raft log builds: sessions, the topology, the cache groups and the sinks' records.
//!
//! Applying a command is a pure step. Whatever needs a clock or a policy is decided by the leader
//! and arrives here as a command, so members that run different releases still agree.

mod groups;
mod indexes;
mod sinks;
mod tables;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::{
    Counter, GroupMap, History, Key, RangeId, SessionId, TableId, TableName, Topology, pb,
};

pub use self::groups::GroupCommand;
pub use self::sinks::{Checkpoint, Sink, SinkCommand, printable};

const SESSIONS_MAX: usize = 10_000;
const SKIPS_MAX: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub counter: Counter,
    /// The latest jumps of the counter: it never had a value above the first number, through the second.
    #[serde(default)]
    pub skipped: VecDeque<(u64, u64)>,
    pub sessions: BTreeMap<SessionId, Session>,
    pub topology: Topology,
    pub groups: BTreeMap<String, GroupMap>,
    /// When a group last lost its last member.
    pub group_ended: u64,
    /// A lease has passed since founding, so no cache still has one from an earlier cluster.
    pub settled: bool,
    /// By the names of their groups. Snapshots from before protocol 2 have none.
    #[serde(default)]
    pub sinks: BTreeMap<String, Sink>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Session {
    /// As promised to the holder. It binds every later leader, however that one is configured.
    pub lease_millis: u32,
    pub holder: Holder,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Holder {
    Node(pb::NodeRole),
    Member { group: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Starts the counter at the wall clock, above anything that an earlier cluster handed out.
    Found {
        unix_micros: u64,
    },
    Settle,
    OpenSession {
        request: pb::OpenSessionRequest,
        lease_millis: u32,
    },
    CloseSession(SessionId),
    /// Void outside `term`: a later leader has restarted the timer, and may have renewed it.
    Expire {
        session: SessionId,
        term: u64,
    },
    /// Drops a node that has no session and no replica.
    ForgetNode(String),
    UpdateSource(pb::UpdateSourceRequest),
    Place(Vec<Placement>),
    /// Starts a range at a key, on the nodes that have it.
    Split {
        table: TableId,
        at: Key,
    },
    /// Joins the ranges around a key, if the same nodes have both.
    Merge {
        table: TableId,
        at: Key,
    },
    /// Voids the rows of ranges, so that they are seeded again.
    Repair(Vec<RangeId>),
    SetMode(String, NodeMode),
    /// Makes another node the reader, unless that has changed since this epoch.
    PassReader {
        epoch: u64,
        to: String,
    },
    /// Lets a halted reader end this history.
    AllowNewHistory(History),
    /// Tells the reader to drop the slot and stay away, or to come back.
    Detach,
    Attach,
    /// A step that the leader takes for a cache group.
    Direct(String, GroupCommand),
    Handoff(pb::HandoffRequest),
    /// These three need protocol 2 of every coordinator.
    Sink(SinkCommand),
    AddIndex(TableName, String),
    DropIndex(TableName, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeMode {
    Serving,
    Draining,
    Stopping,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub range: RangeId,
    pub replicas: Vec<String>,
    pub retiring: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Opened(SessionId),
    /// The topology shows the command from this revision on.
    Revised(u64),
    SessionEnded,
    /// Not possible yet.
    Later(String),
    Refused(String),
}

impl State {
    pub fn apply(&mut self, command: Command, term: u64) -> Outcome {
        let was_founded = self.topology.cluster != 0;
        let counter = self.counter.0;
        let revision = self.topology.revision;
        let outcome = self.execute(command, term);
        // Ids, epochs and revisions are all drawn from the counter, so none may ever repeat.
        assert!(!was_founded || self.counter.0 >= counter, "the counter fell");
        assert!(!was_founded || self.topology.revision >= revision, "the revision fell");
        outcome
    }

    fn execute(&mut self, command: Command, term: u64) -> Outcome {
        match command {
            Command::Found { unix_micros } if self.topology.cluster == 0 => {
                self.counter = Counter(unix_micros);
                self.topology.cluster = self.bump_revision();
            }
            Command::Found { .. } => {}
            Command::Settle => self.settled = true,
            Command::OpenSession { request, lease_millis } => {
                return self.open_session(request, lease_millis);
            }
            Command::CloseSession(session) => self.end_session(session),
            Command::Expire { session, term: decided } if decided == term => {
                self.end_session(session);
            }
            Command::Expire { .. } => {}
            Command::ForgetNode(name) => self.forget_node(&name),
            Command::UpdateSource(request) => return self.update_source(request),
            Command::Place(placements) => self.place(placements),
            Command::Split { table, at } => return self.split(table, at),
            Command::Merge { table, at } => return self.merge(table, &at),
            Command::Repair(ranges) => return self.repair(&ranges),
            Command::SetMode(node, mode) => self.set_mode(&node, mode),
            Command::PassReader { epoch, to } => self.pass_reader(epoch, &to),
            Command::AllowNewHistory(history) => self.allow_new_history(history),
            Command::Detach => self.detach(),
            Command::Attach => self.attach(),
            Command::Direct(group, command) => self.direct(&group, command),
            Command::Handoff(request) => return self.handoff(request),
            Command::Sink(command) => return self.change_sink(command),
            Command::AddIndex(table, column) => return self.add_index(table, column),
            Command::DropIndex(table, column) => self.drop_index(&table, &column),
        }
        Outcome::Done
    }

    /// Follows Raft's own entries. The revision stays zero until the cluster is founded.
    pub(crate) fn set_coordinators(&mut self, addresses: Vec<String>) {
        let changed = self.topology.coordinators != addresses;
        self.topology.coordinators = addresses;
        if changed && self.topology.cluster != 0 {
            self.bump_revision();
        }
    }

    /// Called last by whatever changes the topology, so that the revision tops its ids.
    fn bump_revision(&mut self) -> u64 {
        self.topology.revision = self.counter.draw();
        self.topology.revision
    }

    fn skip_to(&mut self, value: u64) {
        if value > self.counter.0 {
            if self.skipped.len() == SKIPS_MAX {
                self.skipped.pop_front();
            }
            self.skipped.push_back((self.counter.0, value));
            self.counter.0 = value;
        }
    }

    fn open_session(&mut self, request: pb::OpenSessionRequest, lease_millis: u32) -> Outcome {
        if self.topology.cluster == 0 {
            return Outcome::Later("the cluster is being founded".into());
        }
        // Caches must not be able to keep a node out.
        if self.sessions.len() >= SESSIONS_MAX && !matches!(request.role, Some(Role::Node(_))) {
            return Outcome::Refused(format!(
                "the cluster has its limit of {SESSIONS_MAX} sessions"
            ));
        }
        self.skip_to(request.highest_seen);
        let session = SessionId(self.counter.draw());
        let joined = match request.role {
            Some(Role::Node(role)) => self.join_node(session, request.address, role),
            Some(Role::Member(role)) if role.sink.is_some() => {
                self.join_sink(session, request.address, role)
            }
            Some(Role::Member(role)) => self.join_group(session, request.address, role),
            None => Err(Outcome::Refused("a session needs a role".into())),
        };
        match joined {
            Ok(holder) => {
                self.sessions.insert(session, Session { lease_millis, holder });
                Outcome::Opened(session)
            }
            Err(outcome) => outcome,
        }
    }

    fn join_node(
        &mut self,
        session: SessionId,
        address: String,
        role: pb::NodeRole,
    ) -> Result<Holder, Outcome> {
        if let Some(node) = self.topology.nodes.get(&role.name) {
            let previous = SessionId(node.session);
            match self.sessions.get(&previous).map(|session| &session.holder) {
                Some(Holder::Node(other))
                    if other.store != role.store && node.address != address =>
                {
                    return Err(Outcome::Later(format!(
                        "a node named {:?} is running at {}: stop it, or choose another --name",
                        role.name, node.address
                    )));
                }
                // Only one process can have a store or an address, so the previous one is gone.
                _ => self.end_session(previous),
            }
        }
        let draining = self.topology.nodes.get(&role.name).is_some_and(|node| node.draining);
        let name = role.name.clone();
        let zone = role.zone.clone();
        let node = pb::Node { name, address, session: session.0, zone, draining, stopping: false };
        self.topology.nodes.insert(role.name.clone(), node);
        self.elect_reader();
        self.bump_revision();
        Ok(Holder::Node(role))
    }

    fn end_session(&mut self, session: SessionId) {
        match self.sessions.remove(&session).map(|session| session.holder) {
            Some(Holder::Node(role)) => {
                if let Some(node) = self.topology.nodes.get_mut(&role.name) {
                    node.session = 0;
                    node.stopping = false;
                }
                self.topology.reader.take_if(|reader| reader.session == session.0);
                self.elect_reader();
                self.bump_revision();
            }
            Some(Holder::Member { group }) => {
                self.remove_member(&group, session);
                self.leave_sink(&group, session);
            }
            None => {}
        }
    }

    fn set_mode(&mut self, name: &str, mode: NodeMode) {
        let Some(node) = self.topology.nodes.get_mut(name) else { return };
        match mode {
            NodeMode::Stopping => node.stopping = node.session != 0,
            mode => node.draining = mode == NodeMode::Draining,
        }
        self.elect_reader();
        self.bump_revision();
    }

    fn pass_reader(&mut self, epoch: u64, to: &str) {
        let successor = self.topology.nodes.get(to).filter(|node| node.session != 0);
        if let Some((reader, successor)) =
            self.topology.reader.as_mut().filter(|reader| reader.epoch == epoch).zip(successor)
        {
            *reader = pb::Reader {
                node: successor.name.clone(),
                session: successor.session,
                epoch: self.counter.draw(),
            };
            self.bump_revision();
        }
    }

    /// Keeps the reader, unless there is none or it is leaving and another node is not.
    fn elect_reader(&mut self) {
        let current = self.topology.reader.as_ref().map(|reader| reader.session);
        let live = self.topology.nodes.values().filter(|node| node.session != 0);
        // The newest session, which in a rolling restart is the last that has to hand it on again.
        let best = live.min_by_key(|node| {
            (node.draining || node.stopping, Some(node.session) != current, u64::MAX - node.session)
        });
        if let Some(best) = best.filter(|best| Some(best.session) != current) {
            let node = best.name.clone();
            let epoch = self.counter.draw();
            self.topology.reader = Some(pb::Reader { node, session: best.session, epoch });
        }
    }

    fn forget_node(&mut self, name: &str) {
        let has_replicas =
            self.topology.assignments().any(|range| range.replicas.iter().any(|n| n == name));
        if !has_replicas && !self.topology.is_live(name) {
            self.topology.nodes.remove(name);
            self.bump_revision();
        }
    }
}
