//! A real feed, subscription and store, against a model, while large transactions leave tables behind.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;
use watchd_proto::{
    Batch, BatchBuilder, Cell, Header, History, KeyRange, Lsn, Op, Position, RangeId, Span,
    TableId, pb,
};
use watchd_source::{LargeTransaction, Part, Spill};

use super::*;
use crate::feed::{Append, Feed, Subscription};

const TABLES: [TableId; 3] = [TableId(1), TableId(2), TableId(3)];
const FLOOR: Lsn = Lsn(10);

struct Frames(Batch);

impl Part for Frames {
    /// So that each goes in a message of its own.
    fn size(&self) -> usize {
        1 << 20
    }

    fn last_ordinal(&self) -> u64 {
        self.0.last().unwrap().position().ordinal
    }

    fn read(&self) -> io::Result<Batch> {
        Ok(self.0.clone())
    }
}

fn span(table: TableId) -> Span {
    Span { table, keys: KeyRange::default() }
}

fn new_feed(id: u64, dir: &TempDir) -> Feed {
    let feed = Feed::new(id, History(1), 1, FLOOR, Lsn::END, Spill::new(dir.path()));
    let tracked = TABLES.map(|table| pb::TableSchema { table: table.0, schema: None }).into();
    feed.announce(pb::FeedTables { tracked, ..Default::default() });
    feed
}

struct World {
    dir: TempDir,
    store: Option<Store>,
    feed: Feed,
    subscription: Option<Subscription>,
    /// Every change that has been committed: its table, position and key.
    changes: Vec<(TableId, Position, u8)>,
}

impl World {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let feed = new_feed(1, &dir);
        let mut world = Self { dir, store: None, feed, subscription: None, changes: Vec::new() };
        world.restart();
        let store = world.store();
        for table in TABLES {
            let load = store.replicas().loading.of_table(table)[0].1.clone();
            assert!(store.activate(&load, Origin::seeded(FLOOR, load.cause.clone())).unwrap());
        }
        world
    }

    fn store(&self) -> &Store {
        self.store.as_ref().unwrap()
    }

    fn restart(&mut self) {
        self.store = None;
        self.store = Some(Store::open(self.dir.path()).unwrap());
        self.subscribe(true);
    }

    /// Without `may_lag`, as under the reader of a release that sends all in one order.
    fn subscribe(&mut self, may_lag: bool) {
        let ranges =
            TABLES.map(|it| (RangeId(it.0), Assigned { span: span(it), repaired: 0 })).into();
        let assignment =
            Assignment { history: History(1), revision: 1, ranges, ..Default::default() };
        self.store().assign(&assignment).unwrap();
        let (after, applied, _) = self.store().position();
        let subscribe = pb::Subscribe {
            after: Some(after.into()),
            applied: may_lag.then_some(applied),
            spans: TABLES.map(|table| span(table).into()).into(),
            ..Default::default()
        };
        let (subscription, first) =
            Subscription::start(&self.feed, &subscribe, after.lsn != Lsn(0));
        self.subscription = Some(subscription);
        self.apply(vec![first]);
    }

    fn apply(&self, messages: Vec<pb::FeedResponse>) {
        for pb::FeedResponse { start, tables, events, through, lagging, last_commit, .. } in
            messages
        {
            let events = Batch::parse(events.unwrap_or_default().data).unwrap();
            let update =
                Update { start, tables, events, through: Lsn(through), lagging, last_commit };
            self.store().apply(update).unwrap();
        }
    }

    fn poll(&mut self, of_lag: bool) -> bool {
        let subscription = self.subscription.as_mut().unwrap();
        let messages = match of_lag {
            true => subscription.poll_lag(&self.feed).unwrap(),
            false => subscription.poll(&self.feed, false).unwrap(),
        };
        let has_any = !messages.is_empty();
        self.apply(messages);
        has_any
    }

    /// Each batch writes one key of each of its tables. All but the last are parts.
    fn commit(&mut self, batches: &[&[TableId]], key: u8) {
        let lsn = Lsn(self.feed.head().0 + 10);
        let mut position = Position { lsn, ordinal: 0 };
        let mut frame = |tables: &&[TableId]| {
            let mut frames = BatchBuilder::default();
            for &table in *tables {
                let count = self.changes.iter().filter(|it| it.0 == table).count();
                let key = key + (count % 3) as u8;
                let header = Header { op: Op::Insert, table, position, ..Header::default() };
                frames.push_cells(header, &[key], [Cell::Text(count.to_string().as_bytes())]);
                self.changes.push((table, position, key));
                position.ordinal += 1;
            }
            frames.finish()
        };
        let (rest, start) = batches.split_last().unwrap();
        let parts = Vec::from_iter(start.iter().map(|it| Arc::new(Frames(frame(it))) as _));
        let tables = Arc::new(start.concat().into_iter().collect());
        let large = (!parts.is_empty()).then_some(LargeTransaction { tables, parts });
        let last_commit = pb::Commit { lsn: lsn.0, xid: 1, time_micros: 1 };
        let append =
            Append { large, changes: frame(rest), through: lsn, last_commit, barrier: None };
        self.feed.append(append).unwrap();
    }

    /// The version of the rows that a reader gets, which must be the model's there.
    fn check(&self, table: TableId) -> Option<Lsn> {
        let store = self.store();
        let mut piece = store.replicas().cover(&span(table)).unwrap().remove(0);
        let frontier = store.frontier();
        let frozen = frontier.frozen.get(&table).map(|rows| store.pin_frozen(rows));
        let pinned = store.pin(std::slice::from_ref(&piece)).unwrap().or(frozen)?;
        let changes = self.changes.iter().filter(|it| it.0 == table && it.1.lsn <= pinned.lsn);
        let logged = pinned.log(&piece.replica, Position::default()).unwrap();
        assert!(logged.frames().map(|it| it.position()).eq(changes.clone().map(|it| it.1)));
        let expected = BTreeMap::from_iter(
            changes.enumerate().map(|(count, (.., key))| (*key, count.to_string())),
        );
        let rows = pinned.rows(&mut piece, None).unwrap().unwrap_or_default();
        let rows = rows
            .frames()
            .map(|it| (it.key()[0], String::from_utf8_lossy(&it.cells()[1..]).into_owned()));
        assert_eq!(BTreeMap::from_iter(rows), expected);
        Some(pinned.lsn)
    }
}

#[test]
fn a_table_passes_the_large_transaction_of_another_which_stays_readable() {
    let [large, small, _] = TABLES;
    let mut world = World::new();
    world.commit(&[&[large], &[large], &[large], &[large]], 0);
    world.commit(&[&[small, large]], 0);
    assert!(world.poll(false) && world.poll(true));
    assert_eq!([world.check(small), world.check(large)], [Some(Lsn(30)), Some(FLOOR)]);
    assert_eq!(world.store().frontier().least(), FLOOR, "the source must keep the rest");
    while world.poll(true) {}
    assert_eq!((world.check(large), world.store().frontier().least()), (Some(Lsn(30)), Lsn(30)));
}

#[test]
fn a_replay_that_numbers_a_transaction_differently_breaks_the_table_inside_it() {
    let [large, small, other] = TABLES;
    let first: &[&[TableId]] = &[&[other], &[large], &[large], &[large], &[large]];
    let longer: &[&[TableId]] = &[&[other, other], &[large], &[large], &[large], &[large]];
    for (replay, broken) in
        [(first, vec![]), (&first[1..], vec![large, other]), (longer, vec![large])]
    {
        let mut world = World::new();
        world.commit(first, 0);
        assert!(world.poll(false) && world.poll(true) && world.poll(true) && world.poll(true));
        world.feed = new_feed(2, &world.dir);
        world.changes.clear();
        world.commit(replay, 0);
        world.restart();
        while world.poll(false) || world.poll(true) {}
        assert_eq!(Vec::from_iter(world.store().replicas().broken_tables()), broken);
        assert_eq!(world.check(small), Some(Lsn(20)));
    }
}

#[test]
fn every_table_is_always_at_a_version_of_its_own() {
    let mut world = World::new();
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..1500 {
        match random.random_range(0..100) {
            0..12 => {
                let sets = [&TABLES[..1], &TABLES[1..2], &TABLES[2..], &TABLES[..2], &TABLES[1..]];
                let count = if random.random_bool(0.6) { 1 } else { random.random_range(2..5) };
                let batches =
                    Vec::from_iter((0..count).map(|_| sets[random.random_range(0..sets.len())]));
                world.commit(&batches, random.random_range(0..5));
            }
            12..45 => _ = world.poll(false),
            45..92 => _ = world.poll(true),
            92..95 => world.feed.trim(world.store().frontier().least()),
            95..99 => world.subscribe(random.random_bool(0.7)),
            _ => world.restart(),
        }
        TABLES.iter().for_each(|table| _ = world.check(*table));
    }
    while world.poll(false) || world.poll(true) {}
    assert_eq!(TABLES.map(|table| world.check(table)), [Some(world.feed.head()); 3]);
}
