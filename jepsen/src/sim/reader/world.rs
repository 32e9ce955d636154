//! The workload, the faults, the coordinators, and the checks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use watchd_coordinator::pure::{Command, Outcome, Placement, State};
use watchd_node::reader::{Event as ReaderEvent, ReaderSettings, StreamingEvent};
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{Lease, Lsn, SessionId, TableName, pb};
use watchd_source::memory::{Database, MemorySource};
use watchd_source::{BarrierKind, SourceError};

use super::driver::moment;
use super::event::{Call, Event};
use super::follower::Follower;
use super::node::Node;
use crate::sim::event_queue::{Broken, EventQueue, Trace};

const LEASE: Duration = Duration::from_millis(1500);
const FAULTS_END: Duration = Duration::from_secs(8);
const CONVERGED_BY: Duration = Duration::from_secs(30);
/// Raft's, which never changes here.
const TERM: u64 = 1;

struct World {
    queue: EventQueue<Event>,
    source: MemorySource,
    /// The database as it was before each restore.
    lost_pasts: Vec<Database>,
    tables: [TableName; 2],
    /// Each row has an id of its own, so that no later write hides one that is missing.
    rows_written: u64,
    state: State,
    lease_ends: BTreeMap<SessionId, Duration>,
    settings: ReaderSettings,
    nodes: Vec<Node>,
    /// The reader that was last asked for a barrier, and where the log ended then.
    barrier: Option<(Call, Lsn)>,
}

pub fn simulate(seed: u64, trace: &mut Trace) -> Result<(), Broken> {
    let mut world = World::new(seed);
    while let Some(event) = world.queue.next(trace).filter(|_| world.queue.now < CONVERGED_BY) {
        let may_be_over = matches!(event, Event::Coordinate) && world.queue.now > FAULTS_END;
        world.handle(event)?;
        if may_be_over && world.has_converged() {
            return Ok(());
        }
    }
    Err(("Live", "some node has not caught up with the source".into()))
}

impl World {
    fn new(seed: u64) -> Self {
        let mut queue = EventQueue::new(seed);
        let source = MemorySource::default();
        let tables = ["a", "b"].map(|name| TableName::new("public", name));
        source.with(|database| tables.iter().for_each(|table| database.alter(table, None)));
        source.with(|database| database.is_slotless = queue.random.random_bool(0.3));
        let mut state = State::default();
        state.apply(Command::Found { unix_micros: 1 }, TERM);
        let settings = ReaderSettings { halt_on_history_loss: false };
        let mut nodes = Vec::new();
        for node in 0..queue.random.random_range(1..=3) {
            let call = Call { node, connection: 0 };
            nodes.push(Node::start(call, settings, source.clone(), Follower::default()));
            for event in [Event::Renew(node), Event::Poll(node), Event::Follow(node)] {
                queue.within(0..50, event);
            }
        }
        for event in [Event::Write, Event::Ddl, Event::Fault, Event::Coordinate] {
            queue.within(0..900, event);
        }
        Self {
            queue,
            source,
            lost_pasts: Vec::new(),
            tables,
            rows_written: 0,
            state,
            lease_ends: BTreeMap::new(),
            settings,
            nodes,
            barrier: None,
        }
    }

    fn handle(&mut self, event: Event) -> Result<(), Broken> {
        match event {
            Event::Write | Event::Ddl | Event::Fault if self.queue.now > FAULTS_END => {}
            Event::Write => {
                let (table, id) = self.new_row();
                self.source.with(|database| database.put(&table, id, id));
                self.queue.within(1..250, Event::Write);
            }
            Event::Ddl => self.run_ddl(),
            Event::ShowDdl => self.source.with(Database::show_ddl),
            Event::Fault => self.strike(),
            Event::Coordinate => self.coordinate(),
            Event::Renew(node) => self.renew(node),
            Event::Poll(node) => self.poll(node)?,
            Event::Follow(node) => self.follow(node)?,
            Event::Update(call, request) => self.update(call, request),
            Event::Perform(call, _) | Event::Answer(call, _)
                if call != self.nodes[call.node].driver.call => {}
            Event::Perform(call, effect) => {
                let node = &mut self.nodes[call.node];
                node.driver.perform(&mut self.queue, effect, &node.topology);
            }
            Event::Answer(call, event) => {
                self.nodes[call.node].driver.handle(&mut self.queue, event)
            }
        }
        Ok(())
    }

    fn new_row(&mut self) -> (TableName, u64) {
        self.rows_written += 1;
        (self.tables[self.queue.random.random_range(0..2)].clone(), self.rows_written)
    }

    fn run_ddl(&mut self) {
        let (table, id) = self.new_row();
        let random = &mut self.queue.random;
        let sets = random.random::<bool>().then_some((id, 0));
        let is_hidden = random.random_bool(0.3);
        self.source.with(|database| {
            match random.random_range(0..3) {
                0 => database.alter(&table, sets),
                1 => database.rewrite(&table, sets),
                _ => database.do_and_undo(&table, id),
            }
            if is_hidden {
                database.hide_ddl();
            }
        });
        if is_hidden {
            self.queue.within(10..600, Event::ShowDdl);
        }
        self.queue.within(100..2500, Event::Ddl);
    }

    fn strike(&mut self) {
        let until = self.queue.now + self.queue.millis(200..4500);
        let index = self.queue.random.random_range(0..self.nodes.len());
        let node = &mut self.nodes[index];
        match self.queue.random.random_range(0..12) {
            0 => self.source.with(Database::restart),
            1 => self.source.with(Database::drop_slot),
            2 | 3 => self.source.with(|database| {
                self.lost_pasts.push(database.clone());
                let created = self.tables.len() as u64;
                let lost = self.queue.random.random_range(1..8);
                database.restore(Lsn(database.end().0.saturating_sub(lost).max(created)));
            }),
            4..=6 => node.cut_off_until = until,
            7 | 8 => node.lags_until = until,
            9 => {
                let epoch = self.state.topology.reader.as_ref().map_or(0, |reader| reader.epoch);
                self.state.apply(Command::PassReader { epoch, to: node.name.clone() }, TERM);
            }
            _ => {
                node.driver.feed().inspect(|(feed, _)| feed.close());
                let call = Call { connection: node.driver.call.connection + 1, ..node.driver.call };
                *node = Node::start(call, self.settings, self.source.clone(), node.on_disk.clone());
            }
        }
        self.queue.within(100..1800, Event::Fault);
    }

    fn coordinate(&mut self) {
        for (session, _) in self.lease_ends.extract_if(.., |_, end| *end <= self.queue.now) {
            self.state.apply(Command::Expire { session, term: TERM }, TERM);
        }
        let replicas = Vec::from_iter(self.nodes.iter().map(|node| node.name.clone()));
        let unplaced = self.state.topology.assignments().filter(|range| range.replicas.is_empty());
        let placements = Vec::from_iter(unplaced.map(|range| Placement {
            range: range.id,
            replicas: replicas.clone(),
            retiring: Vec::new(),
        }));
        if !placements.is_empty() {
            self.state.apply(Command::Place(placements), TERM);
        }
        self.queue.within(20..150, Event::Coordinate);
    }

    fn renew(&mut self, index: usize) {
        self.queue.within(20..200, Event::Renew(index));
        let node = &mut self.nodes[index];
        if self.queue.now < node.cut_off_until {
            return;
        }
        if node.session.as_ref().is_none_or(|(id, _)| !self.state.sessions.contains_key(id)) {
            let role = pb::NodeRole {
                name: node.name.clone(),
                store: 1 + index as u64,
                zone: String::new(),
            };
            let request = pb::OpenSessionRequest {
                address: node.name.clone(),
                highest_seen: 0,
                role: Some(Role::Node(role)),
            };
            let open = Command::OpenSession { request, lease_millis: LEASE.as_millis() as u32 };
            let Outcome::Opened(session) = self.state.apply(open, TERM) else { return };
            let lease = Arc::new(Lease::default());
            node.session = Some((session, lease.clone()));
            node.driver.handle(&mut self.queue, ReaderEvent::Session(session, lease));
        }
        if let Some((session, lease)) = &node.session {
            lease.extend(moment(&self.queue), LEASE);
            self.lease_ends.insert(*session, self.queue.now + LEASE);
        }
        if node.topology.revision < self.state.topology.revision {
            node.topology = Arc::new(self.state.topology.clone());
            node.subscription = None;
            node.store.follow(&node.topology);
            node.driver.handle(&mut self.queue, ReaderEvent::Topology(node.topology.clone()));
        }
    }

    fn update(&mut self, call: Call, request: pb::UpdateSourceRequest) {
        let update = request.update.clone();
        let is_logged = self.queue.now >= self.nodes[call.node].cut_off_until
            && matches!(
                self.state.apply(Command::UpdateSource(request), TERM),
                Outcome::Revised(_)
            );
        // The answer can be lost too.
        let is_heard = is_logged && self.queue.random.random_bool(0.95);
        let topology = &self.state.topology;
        let answer = match update {
            Some(Update::Tables(_)) => ReaderEvent::Streaming(StreamingEvent::TablesRegistered(
                is_heard.then_some(topology.revision),
            )),
            Some(Update::Checkpoint(_)) => {
                ReaderEvent::Streaming(StreamingEvent::CheckpointSaved { is_saved: is_heard })
            }
            _ if is_heard => ReaderEvent::Updated(Arc::new(topology.clone())),
            _ => ReaderEvent::Failed(SourceError::unavailable("no coordinator has answered")),
        };
        self.queue.within(1..30, Event::Answer(call, answer));
    }

    fn poll(&mut self, index: usize) -> Result<(), Broken> {
        let driver = &mut self.nodes[index].driver;
        self.queue.within(if driver.role.is_some() { 1..30 } else { 30..100 }, Event::Poll(index));
        driver.poll(&mut self.queue);
        if let Some(answer) = driver.barrier.take()
            && let Some((_, end)) = self.barrier.take_if(|(call, _)| *call == driver.call)
            && answer.version.is_none_or(|version| Lsn(version.lsn) < end)
        {
            return Err(("Fresh", format!("a barrier that was asked for at {end} is {answer:?}")));
        }
        let is_asked = self.queue.now < FAULTS_END && self.queue.random.random_bool(0.02);
        let kind =
            [BarrierKind::Sample, BarrierKind::Commit][self.queue.now.as_millis() as usize % 2];
        if is_asked && driver.request_barrier(kind, &mut self.queue) {
            self.barrier = Some((driver.call, self.source.with(|database| database.end())));
        }
        Ok(())
    }

    fn follow(&mut self, index: usize) -> Result<(), Broken> {
        self.queue.within(5..90, Event::Follow(index));
        let node = &self.nodes[index];
        let named = node.topology.reader.clone().unwrap_or_default();
        let is_named = |other: &Node| {
            other.driver.role.as_ref().is_some_and(|(epoch, _)| epoch.0 == named.epoch)
        };
        let Some(reader) = self.nodes.iter().position(is_named) else { return Ok(()) };
        let open = self.nodes[reader].driver.feed().filter(|_| self.queue.now >= node.lags_until);
        let Some((feed, checkpoint)) =
            open.map(|(feed, checkpoint)| (feed.clone(), checkpoint.clone()))
        else {
            return Ok(());
        };

        let node = &mut self.nodes[index];
        node.subscription.take_if(|(subscribed, _)| !Arc::ptr_eq(subscribed, &feed));
        let mut news = None;
        if node.subscription.is_some() {
            node.take_in_feed();
        } else if let Err(fork) = node.subscribe(&feed, checkpoint) {
            news = Some(ReaderEvent::Failed(fork.into()));
        }
        if node.subscription.is_some() {
            node.store.seed(&self.source, &node.topology);
            news = self.queue.random.random_bool(0.4).then(|| node.sync());
        }
        if let Some(event) = news {
            self.nodes[reader].driver.handle(&mut self.queue, event);
        }
        self.check_rows(&self.nodes[index])
    }

    /// The rows that a node shows must be those that the source had at that position, at some time.
    fn check_rows(&self, node: &Node) -> Result<(), Broken> {
        for (name, table) in &node.topology.tables {
            for at in node.store.shown(table.id) {
                let replica = node.store.replicas.get(&table.id);
                let Some(rows) = replica.and_then(|replica| replica.rows(at)) else { continue };
                let had_them =
                    |database: &Database| database.rows(name, at).as_ref() == Some(&rows);
                if !self.source.with(|database| had_them(database))
                    && !self.lost_pasts.iter().any(had_them)
                {
                    let ids = Vec::from_iter(rows.keys());
                    return Err((
                        "Consistent",
                        format!("{} shows {name} at {at} with the rows {ids:?}", node.name),
                    ));
                }
            }
        }
        Ok(())
    }

    fn has_converged(&self) -> bool {
        let topology = &self.state.topology;
        let is_equal = |node: &Node, name: &TableName, database: &Database| {
            let id = topology.tables.get(name)?.id;
            let rows = node.store.replicas.get(&id)?.rows(node.store.visible(id));
            Some(
                node.store.visible(id) == database.end()
                    && rows == database.rows(name, database.end()),
            )
        };
        self.source.with(|database| {
            let has_all =
                |node| self.tables.iter().all(|name| is_equal(node, name, database) == Some(true));
            self.nodes.iter().all(has_all) && database.acknowledged() == Some(database.end())
        })
    }
}
