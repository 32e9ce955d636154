//! What one caller may do, and see.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tonic::{Code, Request, Status};
use watchd_proto::{KeyCodec, KeyRange, Span, Table, TableName, Topology, pb};

use super::policy::Permission;

/// Values for the leading key columns, by name. Empty: the whole table.
///
/// By name, so that it grants nothing rather than other rows if the table gets another key.
pub type Prefix = BTreeMap<String, String>;

/// In place of a cause, which may name another tenant's partition, or quote or count its rows.
const CAUSE_WITHHELD: &str =
    "a token with a prefix is not told why, but an operator can see that in `watchd status`";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub(super) name: String,
    pub(super) reads_all: bool,
    pub(super) reads: BTreeMap<TableName, Vec<Prefix>>,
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
            "use this cache group: see its `groups`".into()
        })
    }

    pub fn reads_all(&self) -> bool {
        self.reads_all || self.is_admin
    }

    fn reads_whole(&self, name: &TableName) -> bool {
        let prefixes = self.reads.get(name);
        self.reads_all() || prefixes.is_some_and(|all| all.iter().any(Prefix::is_empty))
    }

    /// What to answer instead, if an error with this code may tell it of keys outside its prefix.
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
        let has_prefix = !self.reads.keys().all(|name| self.reads_whole(name));
        has_prefix.then(|| Status::new(code, format!("{what}: {CAUSE_WITHHELD}")))
    }

    /// `Err`: none of its prefixes fits the table's key.
    fn readable(&self, name: &TableName, schema: &pb::Schema) -> Result<Vec<KeyRange>, String> {
        let Some(prefixes) = self.reads.get(name) else { return Ok(Vec::new()) };
        let codec = KeyCodec::new(schema).map_err(|error| error.to_string())?;
        let keys = |prefix: &Prefix| {
            let leading = codec.columns().get(..prefix.len())?.iter();
            let values: Option<Vec<_>> = leading.map(|column| prefix.get(&column.name)).collect();
            Some(KeyRange::prefixed(codec.prefix(&values?).ok()?))
        };
        let readable: Vec<KeyRange> = prefixes.iter().filter_map(keys).collect();
        if readable.is_empty() {
            let key: Vec<_> = codec.columns().iter().map(|column| column.name.as_str()).collect();
            return Err(format!(
                "the prefix of token {:?} must give values for leading columns of the key ({})",
                self.name,
                key.join(", ")
            ));
        }
        Ok(readable)
    }

    pub fn check_read<'a>(
        &self,
        topology: &Topology,
        spans: impl IntoIterator<Item = Option<&'a pb::Span>>,
    ) -> Result<(), Status> {
        if self.reads_all() {
            return Ok(());
        }
        let mut readable = BTreeMap::new();
        for span in spans {
            let span = Span::from(span.cloned().unwrap_or_default());
            if let std::collections::btree_map::Entry::Vacant(entry) = readable.entry(span.table) {
                let unknown = || Status::unavailable("it does not know the table");
                let (name, table) = (topology.table_by_id(span.table))
                    .or_else(|| topology.ended_by_id(span.table))
                    .ok_or_else(unknown)?;
                entry
                    .insert(self.readable(name, &table.schema).map_err(Status::permission_denied)?);
            }
            self.require_among(&readable[&span.table], &span.keys)?;
        }
        Ok(())
    }

    /// Whether it may read any of the table, so that it may learn whether there is one.
    pub fn check_table(&self, name: &TableName) -> Result<(), Status> {
        self.require(self.reads_all || self.reads.contains_key(name), || {
            format!("read {name}: see its `read`")
        })
    }

    pub fn check_keys(
        &self,
        name: &TableName,
        schema: &pb::Schema,
        keys: &KeyRange,
    ) -> Result<(), Status> {
        if self.reads_all() {
            return Ok(());
        }
        self.require_among(&self.readable(name, schema).map_err(Status::permission_denied)?, keys)
    }

    fn require_among(&self, granted: &[KeyRange], wanted: &KeyRange) -> Result<(), Status> {
        self.require(granted.iter().any(|keys| keys.covers(wanted)), || match granted {
            [] => "read this table: see its `read`".into(),
            _ => "read these keys: ask only for those under its prefix".into(),
        })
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
            problem: if self.reads_whole(name) { problem } else { CAUSE_WITHHELD }.to_owned(),
        });
        shown.refused = refusals.collect();
        for (mut table, (name, whole)) in
            std::mem::take(&mut shown.tables).into_iter().zip(&topology.tables)
        {
            match self.readable(name, &whole.schema) {
                Err(problem) => shown.refused.push(pb::RefusedTable { name: table.name, problem }),
                Ok(readable) if readable.is_empty() => {}
                Ok(readable) => {
                    table.fingerprint.clear();
                    table.layout = None;
                    table.ranges = clip(table.ranges, whole, &readable);
                    shown.tables.push(table);
                }
            }
        }
        for (table, (name, whole)) in
            std::mem::take(&mut shown.ended).into_iter().zip(&topology.ended)
        {
            let readable = self.readable(name, &whole.schema).unwrap_or_default();
            let ranges = clip(table.ranges, whole, &readable);
            shown.ended.extend((!ranges.is_empty()).then_some(pb::Table { ranges, ..table }));
        }
        shown
    }
}

/// The ranges that hold readable keys, each starting at the first of those.
fn clip(ranges: Vec<pb::Range>, table: &Table, readable: &[KeyRange]) -> Vec<pb::Range> {
    let clip = |(range, (keys, _)): (pb::Range, (KeyRange, _))| {
        let starts = readable.iter().filter_map(|readable| Some(readable.intersect(&keys)?.start));
        Some(pb::Range { start: starts.min()?.0, ..range })
    };
    let mut clipped: Vec<_> =
        ranges.into_iter().zip(table.ranges.iter()).filter_map(clip).collect();
    clipped.iter_mut().take(1).for_each(|first| first.start.clear());
    clipped
}
