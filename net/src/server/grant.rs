//! What one caller may do, and see.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tonic::{Code, Request, Status};
use watchd_proto::{KeyCodec, KeyRange, Span, Table, TableName, Topology, pb};

use super::policy::Permission;
use super::readable::Readable;

/// In place of a cause, which may name another tenant's partition, or quote or count its rows.
const CAUSE_WITHHELD: &str =
    "a token for some of the rows is not told why, but an operator can see that in `watchd status`";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub(super) name: String,
    pub(super) reads_all: bool,
    pub(super) reads: BTreeMap<TableName, Vec<Readable>>,
    pub(super) groups: BTreeSet<String>,
    pub(super) monitors: bool,
    pub(super) is_admin: bool,
    pub(super) is_member: bool,
    pub(super) streams_max: usize,
}

impl Grant {
    /// For every client, where there are no tokens.
    pub(super) fn anyone() -> Self {
        Self { name: "anyone".into(), is_admin: true, streams_max: usize::MAX, ..Self::default() }
    }

    pub(super) fn member() -> Self {
        Self { is_member: true, ..Self::anyone() }
    }

    pub fn of<T>(request: &Request<T>) -> Result<Arc<Self>, Status> {
        let grant = request.extensions().get::<Arc<Self>>().cloned();
        grant.ok_or_else(|| Status::internal("the request has not passed the authorizer"))
    }

    fn require(&self, is_granted: bool, action: impl FnOnce() -> String) -> Result<(), Status> {
        let refusal =
            || Status::permission_denied(format!("token {:?} may not {}", self.name, action()));
        (is_granted || self.is_admin).then_some(()).ok_or_else(refusal)
    }

    pub(super) fn check(&self, permission: Permission) -> Result<(), Status> {
        let (is_granted, action) = match permission {
            Permission::Nothing | Permission::Token => return Ok(()),
            Permission::Member => return self.check_member(),
            Permission::Read => (self.reads_all || !self.reads.is_empty(), "read: it needs `read`"),
            Permission::Group => (!self.groups.is_empty(), "use cache groups: it needs `groups`"),
            Permission::Monitor => (self.monitors, "see the status or metrics: it needs `monitor`"),
            Permission::Admin => (false, "administer the cluster: it needs `admin`"),
        };
        self.require(is_granted, || action.into())
    }

    pub fn check_member(&self) -> Result<(), Status> {
        let refusal = || Status::permission_denied("only this cluster's members may do this");
        self.is_member.then_some(()).ok_or_else(refusal)
    }

    pub fn check_group(&self, group: &str) -> Result<(), Status> {
        self.require(self.groups.contains(group), || {
            "use this cache group: see its `groups`, which for a sink must have its --name".into()
        })
    }

    pub fn reads_all(&self) -> bool {
        self.reads_all || self.is_admin
    }

    fn reads_every_row(&self, name: &TableName) -> bool {
        let entries = self.reads.get(name);
        self.reads_all() || entries.is_some_and(|all| all.iter().any(Readable::has_all_rows))
    }

    /// Whether it may not see where the table's ranges start, since those are other rows' keys.
    pub fn hides_keys(&self, name: &TableName) -> bool {
        let mut entries = self.reads.get(name).into_iter().flatten();
        !self.reads_every_row(name) && entries.any(|entry| !entry.conditions.is_empty())
    }

    /// Replaces the detail of a resync or a repair, if that may tell it of other rows.
    pub fn withhold(&self, name: &TableName, detail: &mut String) {
        if !self.reads_every_row(name) && !detail.is_empty() {
            CAUSE_WITHHELD.clone_into(detail);
        }
    }

    /// What to answer instead, if an error with this code may tell it of rows that it may not read.
    pub fn redacted(&self, code: Code) -> Option<Status> {
        let what = match code {
            // These are about the caller's own request.
            Code::Ok
            | Code::InvalidArgument
            | Code::NotFound
            | Code::Unimplemented
            | Code::Aborted
            | Code::OutOfRange
            | Code::PermissionDenied
            | Code::ResourceExhausted => return None,
            Code::FailedPrecondition => "the table is not published, or cannot be watched",
            _ => "the rows cannot be served now",
        };
        let is_limited = !self.reads.keys().all(|name| self.reads_every_row(name));
        is_limited.then(|| Status::new(code, format!("{what}: {CAUSE_WITHHELD}")))
    }

    /// Its entries for the table, each with its keys. `Err`: it has some, and none fits the table's key.
    fn readable(
        &self,
        name: &TableName,
        schema: &pb::Schema,
    ) -> Result<Vec<(KeyRange, &Readable)>, String> {
        let Some(entries) = self.reads.get(name) else { return Ok(Vec::new()) };
        let codec = KeyCodec::new(schema).map_err(|error| error.to_string())?;
        let readable =
            Vec::from_iter(entries.iter().filter_map(|it| Some((it.keys(&codec).ok()?, it))));
        match entries[0].keys(&codec) {
            Err(rule) if readable.is_empty() => {
                Err(format!("token {:?} does not fit {name}: {rule}", self.name))
            }
            _ => Ok(readable),
        }
    }

    /// With no filter, the answer has no rows, and only the keys are checked.
    pub fn check_read(
        &self,
        topology: &Topology,
        span: &pb::Span,
        filter: Option<&pb::Filter>,
    ) -> Result<(), Status> {
        if self.reads_all() {
            return Ok(());
        }
        let Span { table, keys } = span.clone().into();
        let (name, table) = (topology.table_by_id(table))
            .or_else(|| topology.ended_by_id(table))
            .ok_or_else(|| Status::unavailable("it does not know the table"))?;
        self.check_rows(name, &table.schema, &keys, filter)?;
        // Or it could find the ranges' keys by where it is refused.
        if self.hides_keys(name) && span.range == 0 {
            return Err(Status::unavailable("each span must name its range"));
        }
        Ok(())
    }

    /// Whether it may read any of the table, so that it may learn whether there is one.
    pub fn check_table(&self, name: &TableName) -> Result<(), Status> {
        self.require(self.reads_all || self.reads.contains_key(name), || {
            format!("read {name}: see its `read`")
        })
    }

    /// One entry must grant all of it. `filter` is as in [`Self::check_read`].
    pub fn check_rows(
        &self,
        name: &TableName,
        schema: &pb::Schema,
        keys: &KeyRange,
        filter: Option<&pb::Filter>,
    ) -> Result<(), Status> {
        if self.reads_all() {
            return Ok(());
        }
        let mut refusal = "read this table: see its `read`".to_owned();
        for (granted, entry) in self.readable(name, schema).map_err(Status::permission_denied)? {
            let checked = match granted.covers(keys) {
                true => filter.map_or(Ok(()), |filter| entry.check(filter)),
                false => Err("read these keys: ask only for those under its prefix".into()),
            };
            let Err(why) = checked else { return Ok(()) };
            refusal = why;
        }
        self.require(false, || refusal)
    }

    /// The topology without the tables that it may not read, or the keys: ranges start at real ones.
    pub fn visible(&self, topology: &Topology) -> pb::Topology {
        let mut shown = pb::Topology::from(topology);
        if self.reads_all() {
            return shown;
        }
        shown.partial = true;
        let refusals = topology.refused.iter().filter(|(name, _)| self.reads.contains_key(name));
        let refusals = refusals.map(|(name, problem)| pb::RefusedTable {
            name: name.to_string(),
            problem: if self.reads_every_row(name) { problem } else { CAUSE_WITHHELD }.to_owned(),
        });
        shown.refused = refusals.collect();
        let is_readable = |table: &str| table.parse().is_ok_and(|it| self.reads.contains_key(&it));
        shown.indexes.retain(|index| is_readable(&index.table));
        for (table, (name, whole)) in
            std::mem::take(&mut shown.tables).into_iter().zip(&topology.tables)
        {
            match self.readable(name, &whole.schema) {
                Err(problem) => shown.refused.push(pb::RefusedTable { name: table.name, problem }),
                Ok(readable) if readable.is_empty() => {}
                Ok(readable) => shown.tables.push(self.shown(name, (table, whole), &readable)),
            }
        }
        for (table, (name, whole)) in
            std::mem::take(&mut shown.ended).into_iter().zip(&topology.ended)
        {
            let readable = self.readable(name, &whole.schema).unwrap_or_default();
            let table = self.shown(name, (table, whole), &readable);
            shown.ended.extend(Some(table).filter(|table| !table.ranges.is_empty()));
        }
        shown
    }

    /// With the ranges that hold readable keys, each starting at the first of those.
    fn shown(
        &self,
        name: &TableName,
        (mut table, whole): (pb::Table, &Table),
        readable: &[(KeyRange, &Readable)],
    ) -> pb::Table {
        table.fingerprint.clear();
        table.layout = None;
        table.hides_keys = self.hides_keys(name);
        self.withhold(name, &mut table.cause.get_or_insert_default().detail);
        let clip = |(range, (keys, _)): (pb::Range, (KeyRange, _))| {
            let starts = readable.iter().filter_map(|(it, _)| Some(it.intersect(&keys)?.start));
            Some(pb::Range { start: starts.min()?.0, ..range })
        };
        table.ranges = table.ranges.into_iter().zip(whole.ranges.iter()).filter_map(clip).collect();
        for (index, range) in (0u32..).zip(&mut table.ranges) {
            if index == 0 {
                range.start.clear();
            } else if table.hides_keys {
                range.start = index.to_be_bytes().to_vec().into();
            }
        }
        table
    }
}
