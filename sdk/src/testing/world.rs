//! All the state of a simulated cluster: one node, which is also the coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::watch;
use tokio::time::Instant;
use tonic::{Response, Status};
use watchd_proto::pb::Reason;
use watchd_proto::{
    Assignment, Counter, GroupMap, History, Layout, Lsn, RangeMap, SessionId, Span, Table, TableId,
    TableName, Topology, Version, pb,
};

use super::database::{Database, Transaction, schema_of, table_name};

pub const ADDRESS: &str = "memory:1";
pub const LEASE: Duration = Duration::from_secs(3);
pub const HISTORY: History = History(1);
const NODE: &str = "memory";

pub type Reply<T> = Result<Response<T>, Status>;
pub type Updates<T> = BoxStream<'static, Result<T, Status>>;

pub struct World {
    pub ids: Counter,
    pub topology: Topology,
    pub database: Database,
    pub stalled_at: Option<Lsn>,
    pub groups: BTreeMap<String, GroupMap>,
    /// Each session's group, and when it was last renewed.
    pub sessions: BTreeMap<SessionId, (String, Instant)>,
    pub cut_off: BTreeSet<SessionId>,
}

#[derive(Clone)]
pub struct Service(pub watch::Sender<World>);

impl Service {
    pub fn change<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        let mut result = None;
        self.0.send_modify(|world| result = Some(change(world)));
        result.expect("send_modify calls its closure")
    }

    /// Sends what `render` gives now, and again whenever that differs.
    pub fn updates<T: Clone + PartialEq + Send + 'static>(
        &self,
        render: impl Fn(&World) -> T + Send + 'static,
    ) -> Reply<Updates<T>> {
        let start = (self.0.subscribe(), render, None);
        let updates = stream::unfold(start, |(mut worlds, render, sent)| async move {
            loop {
                let now = render(&worlds.borrow_and_update());
                if sent.as_ref() != Some(&now) {
                    return Some((Ok(now.clone()), (worlds, render, Some(now))));
                }
                worlds.changed().await.ok()?;
            }
        });
        Ok(Response::new(updates.boxed()))
    }
}

impl World {
    pub fn new() -> Self {
        let node = pb::Node {
            name: NODE.into(),
            address: ADDRESS.into(),
            session: 1,
            ..Default::default()
        };
        let topology = Topology {
            cluster: 1,
            revision: 1,
            coordinators: vec![ADDRESS.into()],
            nodes: [(NODE.into(), node)].into(),
            reader: Some(pb::Reader { node: NODE.into(), session: 1, epoch: 1 }),
            source: Some(pb::Source { history: HISTORY.0, listed: true, ..Default::default() }),
            ..Topology::default()
        };
        Self {
            ids: Counter(1),
            topology,
            database: Database::default(),
            stalled_at: None,
            groups: BTreeMap::new(),
            sessions: BTreeMap::new(),
            cut_off: BTreeSet::new(),
        }
    }

    /// How far the node has come.
    pub fn visible(&self) -> Lsn {
        self.stalled_at.unwrap_or(self.database.head)
    }

    pub fn table_of(&self, span: &Span) -> Result<(&TableName, &Layout), Status> {
        let seeded_again = || Status::unavailable("the table has been seeded again");
        let (name, _) = self.topology.table_by_id(span.table).ok_or_else(seeded_again)?;
        Ok((name, &self.database.layouts[name]))
    }

    pub fn create_table(&mut self, table: &str, key: &[(&str, &str)], others: &[(&str, &str)]) {
        assert!(!key.is_empty(), "table {table} needs a key");
        let ranges = RangeMap::cut([], || Assignment {
            replicas: vec![NODE.into()],
            ..Assignment::default()
        });
        let id = TableId(self.ids.draw());
        let schema = schema_of(key, others);
        self.database.layouts.insert(table_name(table), Layout::new(pb::Layout::of(&schema)));
        let created = Table {
            layout: None,
            is_inherited: false,
            hides_keys: false,
            unobserved: Default::default(),
            id,
            schema: schema.into(),
            fingerprint: Default::default(),
            cause: Default::default(),
            ranges,
        };
        assert!(
            self.topology.tables.insert(table_name(table), created).is_none(),
            "table {table} exists already"
        );
        self.topology.revision = self.ids.draw();
        self.commit(Transaction::default());
    }

    pub fn reseed(&mut self, table: &str) {
        let seeded = self
            .topology
            .tables
            .get_mut(&table_name(table))
            .unwrap_or_else(|| panic!("there is no table {table}"));
        seeded.id = TableId(self.ids.draw());
        seeded.cause = Reason::Reseeded.because("the test asked for it");
        self.topology.revision = self.ids.draw();
    }

    pub fn commit(&mut self, transaction: Transaction) -> Version {
        self.database.commit(transaction);
        Version { history: HISTORY, lsn: self.database.head }
    }

    pub fn alter(&mut self, table: &str, change: impl FnOnce(&mut Vec<pb::Slot>)) -> Version {
        let name = table_name(table);
        let schema = self.database.alter(&name, change);
        self.topology.tables.entry(name).and_modify(|table| table.schema = schema);
        self.topology.revision = self.ids.draw();
        Version { history: HISTORY, lsn: self.database.head }
    }

    pub fn group(&self, name: &str) -> &GroupMap {
        self.groups.get(name).unwrap_or_else(|| panic!("nobody has joined group {name:?}"))
    }

    /// Makes a change, and then gives the oldest member whatever is left with nowhere to go.
    pub fn change_group(&mut self, name: &str, change: impl FnOnce(&mut GroupMap, &mut Counter)) {
        let Some(map) = self.groups.get_mut(name) else { return };
        change(map, &mut self.ids);
        let stays =
            |member: &SessionId| map.members.get(member).is_some_and(|member| !member.leaving);
        let next_owner = map.members.keys().copied().find(stays);
        let unassigned =
            map.ranges.values().filter(|range| range.next.or(range.owner.filter(stays)).is_none());
        let moves: Vec<_> = unassigned.map(|range| (range.id, next_owner)).collect();
        map.direct(&moves, &mut self.ids);
        let is_loading = |member| map.ranges.values().any(|range| range.next == Some(member));
        let settled: Vec<_> =
            map.members.keys().copied().filter(|member| !is_loading(*member)).collect();
        map.settle(&settled, &mut self.ids);
    }

    pub fn end_session(&mut self, session: SessionId) {
        if let Some((group, _)) = self.sessions.remove(&session) {
            self.change_group(&group, |map, ids| map.remove(session, ids));
        }
    }
}
