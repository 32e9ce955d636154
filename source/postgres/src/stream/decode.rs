//! Follows one transaction at a time, and decides how each of its changes is read. No I/O.
//!
//! Ordinals count PostgreSQL's messages. So they are the same in a replay, whichever tables are tracked
//! and whether or not the transaction is streamed, unless the publication changed while it was open.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use watchd_proto::{Header, Lsn, Malformed, Op, Position, TableId, pb};
use watchd_source::{Disputes, Reshape};

use super::framer::{Framer, Target};
use super::routes::{Place, Route, Router, Stage, stage_of};
use super::tables::{Tables, Tracked, Writes, dispute};
use crate::wire::pgoutput::{Change, Relation};

/// The prefix of the logical messages that are our barriers.
pub const BARRIER_PREFIX: &str = "watchd";

/// The end of a transaction, whose frames are complete but for their LSN.
pub struct Ended {
    /// `None` if it was empty.
    pub commit: Option<pb::Commit>,
    pub barrier: Option<Vec<u8>>,
}

/// A relation as the stream last described it.
struct Described {
    relation: Relation,
    /// The number of the message that did.
    number: u64,
    /// The start of the commit record of the transaction that did.
    at: Lsn,
    /// That of its last change, and for as long as these stay the same.
    route: Option<(Arc<Route>, u64, Stage)>,
    writes: Writes,
}

/// Stands for the open transaction's commit.
const OPEN: Lsn = Lsn(u64::MAX);

#[derive(Default)]
pub struct Decoder {
    tables: Tables,
    relations: HashMap<u32, Described>,
    /// Has the frames of the open transaction that have not been taken yet.
    pub framer: Framer,
    router: Router,
    disputed: Disputes,
    /// Of the transactions that have ended.
    reshapes: Vec<Reshape>,
    /// A relation is described again after any DDL on it, but a partition not after all on its table.
    may_follow_ddl: bool,
    open: Option<Open>,
}

#[derive(Default)]
struct Open {
    /// Its position holds the next ordinal.
    header: Header,
    commit_lsn: Lsn,
    barrier: Option<Vec<u8>>,
    /// Descriptions that came after this transaction's own, while it was being streamed.
    later: Vec<(Relation, u64)>,
    written: Vec<u32>,
    /// The relation that the last message described.
    described: Option<u32>,
    /// Tables whose changes were published as another's, while they were its partitions.
    strayed: BTreeSet<TableId>,
}

impl Open {
    /// Of the next change.
    fn place(&self) -> Place {
        Place {
            commit_lsn: self.commit_lsn,
            xid: self.header.xid,
            ordinal: self.header.position.ordinal,
        }
    }
}

impl Decoder {
    pub fn in_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Returns the tables that earlier changes dispute.
    pub fn use_tables(&mut self, tables: Tables) -> Disputes {
        let mut disputed = Disputes::new();
        for described in self.relations.values() {
            tables.add_disputes(&described.relation, described.writes, &mut disputed);
        }
        self.router.use_tables(&tables, &mut disputed);
        self.tables = tables;
        disputed
    }

    /// Of the changes since the last call, and those of the open transaction.
    pub fn take_may_follow_ddl(&mut self) -> bool {
        let may = self.may_follow_ddl;
        self.may_follow_ddl &= self.in_transaction();
        may
    }

    pub fn take_disputed(&mut self) -> Disputes {
        std::mem::take(&mut self.disputed)
    }

    pub fn take_reshapes(&mut self) -> Vec<Reshape> {
        std::mem::take(&mut self.reshapes)
    }

    /// Whether the relation's changes become events, given the tables that we have.
    pub fn fits(&self, oid: u32) -> bool {
        let place = self.open.as_ref().map(Open::place).unwrap_or_default();
        let known = self.tables.of_relation(oid).zip(self.relations.get(&oid));
        known.is_some_and(|(table, it)| {
            self.router.fits(table, &it.relation, stage_of(table, place))
        })
    }

    fn open(&mut self) -> Result<&mut Open, Malformed> {
        self.open.as_mut().ok_or(Malformed("stream"))
    }

    pub fn begin(&mut self, commit_lsn: Lsn, xid: u32, time_micros: i64) {
        let header = Header { xid, time_micros, ..Header::default() };
        self.open = Some(Open { commit_lsn, header, ..Open::default() });
    }

    /// Takes the `number`th message. Unless it [`Self::fits`], check the catalog before the next.
    pub fn describe(&mut self, relation: Relation, number: u64) {
        let oid = relation.oid;
        self.may_follow_ddl = true;
        let at = self.open.as_ref().map_or(OPEN, |open| open.commit_lsn);
        let writes = self.relations.get(&oid).map(|it| it.writes).unwrap_or_default();
        let last =
            self.relations.insert(oid, Described { relation, number, at, route: None, writes });
        if let Some(open) = &mut self.open {
            open.described = Some(oid);
            open.later
                .extend(last.filter(|it| it.number > number).map(|it| (it.relation, it.number)));
        }
    }

    pub fn note_barrier(&mut self, content: Vec<u8>) -> Result<(), Malformed> {
        self.open()?.barrier = Some(content);
        Ok(())
    }

    /// Passes over changes that are framed elsewhere.
    pub fn skip_to(&mut self, ordinal: u64) -> Result<(), Malformed> {
        self.open()?.header.position.ordinal = ordinal;
        Ok(())
    }

    pub fn commit(&mut self, end: Lsn) -> Result<Ended, Malformed> {
        let Open { mut header, barrier, strayed, written, later, .. } =
            self.open.take().ok_or(Malformed("stream"))?;
        for oid in written {
            let Described { relation, writes, .. } =
                self.relations.get_mut(&oid).expect("it was described before its change");
            *writes = Writes { any: end, ignored: writes.ignored.min(end) };
            self.tables.add_disputes(relation, *writes, &mut self.disputed);
            self.tables.add_early_disputes(oid, end, &mut self.disputed);
        }
        // The server goes by the last one that it has sent.
        for (relation, number) in later {
            let described = self.relations.get_mut(&relation.oid).expect("it has been replaced");
            if described.number < number {
                *described = Described { relation, number, route: None, ..*described };
            }
        }
        let stamped = |it: Reshape| Reshape { at: Position { lsn: end, ..it.at }, ..it };
        self.reshapes.extend(self.router.reshapes.drain(..).map(stamped));
        for table in strayed {
            self.framer.push_bare(Header { op: Op::Reseed, table, ..header });
            header.position.ordinal += 1;
        }
        // Whether an empty transaction is sent at all depends on the server's version.
        let commit = (header.position.ordinal > 0 || barrier.is_some()).then(|| {
            self.framer.push_bare(Header { op: Op::Commit, ..header });
            pb::Commit { lsn: end.0, xid: header.xid, time_micros: header.time_micros }
        });
        self.framer.finish();
        Ok(Ended { commit, barrier })
    }

    /// Returns its frames. A table is truncated if it is named, or all of its partitions are, and
    /// then its first one stands for it.
    pub fn truncate(&mut self, relations: &[u32]) -> Result<Vec<Header>, Malformed> {
        let mut emptied = BTreeSet::new();
        let mut frames = Vec::new();
        for &oid in relations {
            let open = self.open()?;
            let header = open.header;
            let place = open.place();
            open.header.position.ordinal += 1;
            open.described = None;
            self.note_write(oid);
            let Some(table) = self.tables.of_relation(oid) else { continue };
            self.may_follow_ddl = true;
            let may_have_had_more =
                table.has_lost_partitions && stage_of(table, place) != Stage::Latest;
            let has_all_leaves =
                !may_have_had_more && table.storage.leaves.iter().all(|it| relations.contains(it));
            if oid != table.fingerprint.oid && !has_all_leaves {
                frames.push(Header { op: Op::Reseed, table: table.id, partial: true, ..header });
            } else if emptied.insert(table.id) {
                frames.push(Header { op: Op::Truncate, table: table.id, ..header });
            }
        }
        Ok(frames)
    }

    fn note_write(&mut self, oid: u32) {
        let (Some(open), Some(Described { writes, .. })) =
            (&mut self.open, self.relations.get_mut(&oid))
        else {
            return;
        };
        if std::mem::replace(&mut writes.any, OPEN) != OPEN {
            open.written.push(oid);
        }
        if self.tables.of_relation(oid).is_none() {
            writes.ignored = OPEN;
        }
    }

    pub fn change(&mut self, change: &Change<'_>) -> Result<(), Malformed> {
        let header = self.open()?.header;
        if let Some(target) = self.resolve(change.relation)? {
            self.framer.push_change(header, change, &target);
        }
        self.skip_to(header.position.ordinal + change.ordinals())
    }

    /// For the next change, which is of this relation. `None` if it is no tracked table's.
    pub fn resolve(&mut self, oid: u32) -> Result<Option<Target>, Malformed> {
        let open = self.open()?;
        let place = open.place();
        // Published by its root, a partition shows only in being described before its first change.
        let partition = open.described.take().filter(|last| *last != oid);
        // Version 14 describes no relation anew when publish_via_partition_root changes. That
        // change is a gap for every table, and later DDL is described, so the catalog is right for the rest.
        if let Entry::Vacant(vacant) = self.relations.entry(oid) {
            let Some(relation) = self.tables.describe(oid) else { return Ok(None) };
            self.may_follow_ddl = true;
            vacant.insert(Described {
                relation,
                number: 0,
                at: place.commit_lsn,
                route: None,
                writes: Writes::default(),
            });
        }
        self.note_write(oid);
        let is_trusted = partition.is_none_or(|partition| self.check_partition(oid, partition));
        let Some(table) = self.tables.of_relation(oid).cloned() else { return Ok(None) };
        let route = self.route(&table, oid, place);
        self.may_follow_ddl |= table.fingerprint.partitioned;
        Ok(Some(Target { table, route, is_trusted }))
    }

    fn route(&mut self, table: &Tracked, oid: u32, place: Place) -> Arc<Route> {
        let described = self.relations.get_mut(&oid).expect("it was described before its change");
        let stage = stage_of(table, place);
        if let Some((route, ..)) = described
            .route
            .as_ref()
            .filter(|(_, generation, at)| (*generation, *at) == (self.router.generation, stage))
        {
            return route.clone();
        }
        let route = Arc::new(self.router.route(
            table,
            (&described.relation, described.at),
            place,
            &mut self.disputed,
        ));
        described.route = Some((route.clone(), self.router.generation, stage));
        route
    }

    /// For the first change of a partition that is published as `root`. Whether that is an event of the root's table.
    fn check_partition(&mut self, root: u32, partition: u32) -> bool {
        let (Some(open), Some(described)) = (&mut self.open, self.relations.get(&partition)) else {
            return true;
        };
        let id = |oid| self.tables.of_relation(oid).map(|table| table.id);
        open.strayed.extend(id(partition).filter(|own| Some(*own) != id(root)));
        let Some(table) = self.tables.of_relation(root) else { return false };
        // The transaction that makes a partition can truncate it and leave no sign. A parent's xid is below its children's.
        let may_have_made = |by: &u32| by.wrapping_sub(open.header.xid).cast_signed() >= 0;
        if table.changed.is_some() && table.storage.born.get(&partition).is_some_and(may_have_made)
        {
            let why = "a partition was written by the transaction that made it";
            dispute(&mut self.disputed, table.id, pb::Break::of_ddl(why, pb::Missed::Unspecified));
        }
        is_sound_partition(table, &described.relation)
    }
}

/// Whether we know it as one of the table's partitions, and it logs the table's key.
fn is_sound_partition(table: &Tracked, partition: &Relation) -> bool {
    let known = &table.fingerprint;
    let in_key = |name: &str| known.key_columns().any(|column| column.name() == name);
    known.storage.contains_key(&partition.oid)
        && partition.columns.iter().all(|column| column.identity || !in_key(&column.name))
}
