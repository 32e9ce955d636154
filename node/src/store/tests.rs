use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use watchd_proto::faults::wall_clock;
use watchd_proto::pb::Reason;
use watchd_proto::{
    Batch, BatchBuilder, Cell, Cells, Header, History, KeyRange, Lsn, Op, Position, RangeId, Span,
    TableId, Version, pb,
};

use super::replica::Replica;
use super::*;

const TABLE: TableId = TableId(5);
const RANGE: RangeId = RangeId(6);

/// LSN, ordinal, operation, key, and the value: `None` stands for an unchanged one.
type Event = (u64, u64, Op, u8, Option<&'static str>);

fn batch(events: &[Event]) -> Batch {
    batch_of(TABLE, events)
}

fn batch_of(table: TableId, events: &[Event]) -> Batch {
    let mut frames = BatchBuilder::default();
    for (lsn, ordinal, op, key, value) in events {
        let mut cells = Vec::new();
        value.map_or(Cell::Unchanged, |text| Cell::Text(text.as_bytes())).write(&mut cells);
        let position = Position { lsn: Lsn(*lsn), ordinal: *ordinal };
        frames.push(
            Header { op: *op, partial: value.is_none(), table, position, ..Header::default() },
            &[*key],
            &cells,
        );
    }
    frames.finish()
}

fn tables(held_at: &[u64]) -> Option<pb::FeedTables> {
    Some(pb::FeedTables {
        tracked: vec![pb::TableSchema { table: TABLE.0, schema: None }],
        held: held_at.iter().map(|lsn| (TABLE.0, *lsn)).collect(),
        ..Default::default()
    })
}

fn assigned(ranges: &[(u64, KeyRange)], repaired: u64) -> BTreeMap<RangeId, Assigned> {
    let range = |(id, keys): &(u64, KeyRange)| {
        (RangeId(*id), Assigned { span: Span { table: TABLE, keys: keys.clone() }, repaired })
    };
    ranges.iter().map(range).collect()
}

fn assign(store: &Store, revision: u64, ranges: BTreeMap<RangeId, Assigned>) {
    store
        .assign(&Assignment { history: History(1), revision, ranges, ..Assignment::default() })
        .unwrap();
}

/// A store whose one replica has joined the feed at 10.
fn joined() -> (TempDir, Store, Load) {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path()).unwrap();
    assign(&store, 1, assigned(&[(RANGE.0, KeyRange::default())], 0));
    let start = Some(pb::FeedStart { run: 1, feed: 1, gap: true, writes_layouts: true });
    store
        .apply(Update { start, tables: tables(&[]), through: Lsn(10), ..Update::default() })
        .unwrap();
    let load = store.replicas().loading.of_table(TABLE)[0].1.clone();
    (dir, store, load)
}

fn activate(store: &Store, load: Load, lsn: u64) {
    let origin = Origin::seeded(Lsn(lsn), load.cause.clone());
    assert!(store.activate(&load, origin).unwrap());
}

fn ready() -> (TempDir, Store) {
    let (dir, store, load) = joined();
    activate(&store, load, 10);
    (dir, store)
}

fn feed(store: &Store, events: &[Event], through: u64) {
    store
        .apply(Update { events: batch(events), through: Lsn(through), ..Update::default() })
        .unwrap();
}

fn replica(store: &Store) -> Arc<Replica> {
    store.replicas().loaded[0].clone()
}

/// The version and `key=value` of each row, unless no snapshot can be taken.
fn rows(store: &Store) -> Option<(u64, String)> {
    let mut piece = Piece { replica: replica(store), keys: KeyRange::default() };
    let pinned = store
        .pin(&store.replicas().cover(&Span { table: TABLE, keys: key_range(1, 2) }).unwrap())
        .unwrap()
        .filter(|pinned| pinned.lsn <= store.frontier().visible(TABLE))?;
    let batches = Vec::from_iter(std::iter::from_fn(|| pinned.rows(&mut piece, None).unwrap()));
    let show = |row: watchd_proto::Frame<'_>| match Cells(row.cells()).next() {
        Some(Ok(Cell::Text(text))) => format!("{}={}", row.key()[0], String::from_utf8_lossy(text)),
        other => panic!("{other:?}"),
    };
    Some((
        pinned.lsn.0,
        batches.iter().flat_map(Batch::frames).map(show).collect::<Vec<_>>().join(" "),
    ))
}

fn log_after(store: &Store, lsn: u64) -> Result<Vec<(u64, u64)>, Reason> {
    match replica(store)
        .read_after(&key_range(1, 2), Position::end_of(Lsn(lsn)), usize::MAX, false)
        .unwrap()
    {
        LogRead::Events { batches, .. } => Ok(batches
            .iter()
            .flat_map(Batch::frames)
            .map(|event| (event.position().lsn.0, event.position().ordinal))
            .collect()),
        LogRead::BelowFloor(cause) => Err(cause.reason()),
        LogRead::Retired => panic!("retired"),
    }
}

#[test]
fn the_seam_applies_exactly_the_events_after_the_snapshot() {
    let (_dir, store, load) = joined();
    feed(
        &store,
        &[
            (20, 0, Op::Insert, 1, Some("a")),
            (30, 0, Op::Update, 1, None),
            (30, 1, Op::Insert, 2, Some("b")),
        ],
        30,
    );
    store
        .ingest(std::slice::from_ref(&load))
        .put(&batch(&[(0, 0, Op::Row, 1, Some("a"))]), None)
        .unwrap();
    activate(&store, load, 20);
    assert_eq!(rows(&store), Some((30, "1=a 2=b".into())));
    assert_eq!(log_after(&store, 20), Ok(vec![(30, 0), (30, 1)]));
    assert_eq!(log_after(&store, 19), Err(Reason::Reseeded));
}

#[test]
fn a_large_load_keeps_rows_that_come_out_of_order_and_leaves_nothing_if_it_is_cut_short() {
    let (dir, store, load) = joined();
    let value = &*"v".repeat(100_000).leak();
    let order = (0..100).filter(|key| key % 7 != 0).chain((0..100).step_by(7)).chain(100..120);
    let mut ingest = store.ingest(std::slice::from_ref(&load));
    for key in order {
        assert_eq!(ingest.put(&batch(&[(0, 0, Op::Row, key, Some(value))]), None).unwrap(), 1);
    }
    let files = |extension: &str| {
        let paths = std::fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|it| it == extension)).count()
    };
    assert_eq!(files("intake"), 1);
    ingest.flush().unwrap();
    ingest.put(&batch(&[(0, 0, Op::Row, 200, Some("never flushed"))]), None).unwrap();
    drop(ingest);
    assert_eq!(files("intake"), 0);
    activate(&store, load, 10);
    drop(store);

    std::fs::write(dir.path().join("left.intake"), "").unwrap();
    let expected = Vec::from_iter((0..120).map(|key| format!("{key}={value}"))).join(" ");
    assert!(rows(&Store::open(dir.path()).unwrap()) == Some((10, expected)));
    assert_eq!(files("intake"), 0);
}

#[test]
fn a_transaction_cut_by_a_restart_is_never_visible_in_part_and_resumes_once() {
    let (dir, store) = ready();
    let first_half = [(20, 0, Op::Insert, 1, Some("a")), (20, 1, Op::Insert, 2, Some("b"))];
    feed(&store, &first_half, 10);
    assert_eq!(rows(&store), None);
    drop(store);

    let store = Store::open(dir.path()).unwrap();
    assert_eq!((rows(&store), store.position().0.lsn), (None, Lsn(10)));
    feed(&store, &[first_half[0], first_half[1], (20, 2, Op::Delete, 1, Some(""))], 20);
    assert_eq!(rows(&store), Some((20, "2=b".into())));
    assert_eq!(log_after(&store, 10), Ok(vec![(20, 0), (20, 1), (20, 2)]));
}

#[test]
fn an_unchanged_value_follows_its_row_to_a_new_key_and_is_never_guessed() {
    let (_dir, store) = ready();
    feed(
        &store,
        &[
            (20, 0, Op::Insert, 1, Some("big")),
            (20, 1, Op::Delete, 1, None),
            (20, 2, Op::Insert, 2, None),
        ],
        20,
    );
    assert_eq!(rows(&store), Some((20, "2=big".into())));

    feed(&store, &[(30, 1, Op::Insert, 3, None)], 30);
    assert_eq!(replica(&store).continuity().broken.as_ref().unwrap().after, 29);
    assert_eq!(
        store.replicas().loading.of_table(TABLE)[0].1.cause.reason(),
        Reason::RowUnavailable
    );
}

#[test]
fn a_held_table_shows_nothing_newer_until_it_is_let_go() {
    let (_dir, store) = ready();
    let events = batch(&[(20, 0, Op::Insert, 1, Some("a"))]);
    store
        .apply(Update { tables: tables(&[15]), events, through: Lsn(20), ..Update::default() })
        .unwrap();
    assert_eq!((store.frontier().visible(TABLE), rows(&store)), (Lsn(15), None));
    store.apply(Update { tables: tables(&[5]), ..Update::default() }).unwrap();
    assert_eq!(store.frontier().visible(TABLE), Lsn(15), "a later reader takes nothing back");
    assert_eq!(store.frontier().frozen[&TABLE].version.lsn, Lsn(10));
    store.apply(Update { tables: tables(&[30]), ..Update::default() }).unwrap();
    assert_eq!(store.frontier().visible(TABLE), Lsn(20), "the hold is ahead of this node");
    store.apply(Update { tables: tables(&[]), ..Update::default() }).unwrap();
    assert_eq!(
        (store.frontier().visible(TABLE), rows(&store)),
        (Lsn(20), Some((20, "1=a".into())))
    );
}

#[test]
fn a_seed_from_past_a_hold_is_taken_again_once_the_source_has_restarted() {
    let is_kept = |seeded_at, run, is_finished_first: bool| {
        let (_dir, store, load) = joined();
        store
            .apply(Update { tables: tables(&[20]), through: Lsn(30), ..Update::default() })
            .unwrap();
        let finish = || store.activate(&load, Origin::seeded(Lsn(seeded_at), load.cause.clone()));
        assert!(!is_finished_first || finish().unwrap());
        let start = Some(pb::FeedStart { run, feed: 2, gap: false, writes_layouts: true });
        store
            .apply(Update { start, tables: tables(&[]), through: Lsn(30), ..Update::default() })
            .unwrap();
        _ = is_finished_first || finish().unwrap();
        let replicas = store.replicas();
        assert_eq!(replicas.loaded.len() + replicas.loading.of_table(TABLE).len(), 1);
        replicas.loaded.len() == 1
    };
    for is_finished_first in [true, false] {
        assert!(!is_kept(30, 2, is_finished_first));
        assert!(is_kept(30, 1, is_finished_first), "only the reader has restarted");
    }
    assert!(!is_kept(20, 2, true), "a table that was listed before its DDL is held just after it");
    assert!(is_kept(19, 2, true), "it is from before the DDL");
}

#[test]
fn a_trim_raises_the_floor_to_the_last_event_dropped_and_survives_a_restart() {
    let (dir, store) = ready();
    feed(&store, &[(20, 0, Op::Insert, 1, Some("a"))], 20);
    let tight = Retention { bytes_max: 0, age_max: Duration::MAX, age_min: Duration::ZERO };
    store.trim(Retention { age_min: Duration::from_secs(600), ..tight }, wall_clock()).unwrap();
    assert_eq!(log_after(&store, 10), Ok(vec![(20, 0)]));

    store.trim(tight, wall_clock()).unwrap();
    feed(&store, &[(30, 0, Op::Delete, 1, Some(""))], 30);
    drop(store);
    let store = Store::open(dir.path()).unwrap();
    assert_eq!(log_after(&store, 19), Err(Reason::BehindRetention));
    assert_eq!(log_after(&store, 20), Ok(vec![(30, 0)]));
}

#[test]
fn the_horizon_passes_what_is_trimmed_though_the_log_grows_meanwhile() {
    let (_dir, store) = ready();
    let commit = |lsn: u64, time_micros: i64| {
        let mut frames = BatchBuilder::default();
        let position = Position { lsn: Lsn(lsn), ordinal: 0 };
        let header =
            Header { op: Op::Delete, table: TABLE, position, time_micros, ..Header::default() };
        frames.push(header, &[1], &[]);
        store
            .apply(Update { events: frames.finish(), through: Lsn(lsn), ..Update::default() })
            .unwrap();
    };
    let time = replica(&store).horizon().time_micros + 1000;
    commit(20, time);
    let tight = Retention { bytes_max: 0, age_max: Duration::MAX, age_min: Duration::ZERO };
    let cuts = store.choose_cuts(tight, wall_clock());
    commit(30, time + 5);
    store.cut(cuts).unwrap();
    assert_eq!(log_after(&store, 20), Ok(vec![(30, 0)]));
    assert_eq!(replica(&store).horizon(), pb::Horizon { lsn: 20, time_micros: time + 1 });
}

fn key_range(start: u8, end: u8) -> KeyRange {
    KeyRange { start: vec![start].into(), end: Some(vec![end].into()) }
}

#[test]
fn a_replica_outlives_splits_gives_up_just_what_moves_and_is_voided_by_a_repair() {
    let (dir, store) = ready();
    feed(
        &store,
        &[
            (20, 0, Op::Insert, 1, Some("a")),
            (20, 1, Op::Insert, 2, Some("b")),
            (20, 2, Op::Insert, 3, Some("c")),
        ],
        20,
    );
    let outer = [(7, key_range(1, 2)), (9, key_range(3, 4))];
    assign(&store, 10, assigned(&outer, 0));
    assert_eq!(
        (rows(&store), &store.replicas().ready_ranges[..]),
        (Some((20, "1=a 3=c".into())), &[RangeId(7), RangeId(9)][..])
    );
    feed(&store, &[(30, 0, Op::Truncate, 0, Some(""))], 30);
    assert_eq!(log_after(&store, 20), Ok(vec![(30, 0)]));
    drop(store);

    let store = Store::open(dir.path()).unwrap();
    assign(&store, 12, assigned(&[(11, key_range(1, 4))], 0));
    store.apply(Update { tables: tables(&[]), ..Update::default() }).unwrap();
    let loading = |store: &Store| {
        store
            .replicas()
            .loading
            .of_table(TABLE)
            .iter()
            .map(|(keys, load)| (keys.clone(), load.cause.reason()))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        loading(&store),
        [(key_range(2, 3), Reason::Reseeded)],
        "what it gave up is not its own again"
    );

    assign(&store, 14, assigned(&[(13, key_range(1, 4))], 13));
    store.apply(Update { tables: tables(&[]), ..Update::default() }).unwrap();
    assert_eq!(loading(&store), [(key_range(1, 4), Reason::Repaired)]);
}

#[test]
fn a_snapshot_pins_the_log_within_a_bound() {
    let (_dir, store) = ready();
    let _pin = store.log_pins.pin(TABLE, Lsn(10));
    feed(&store, &[(20, 0, Op::Insert, 1, Some("a"))], 20);
    let of_size =
        |bytes_max| Retention { bytes_max, age_max: Duration::ZERO, age_min: Duration::ZERO };
    store.trim(of_size(store.log_bytes() - 1), wall_clock()).unwrap();
    assert_eq!(log_after(&store, 10), Ok(vec![(20, 0)]));
    store.trim(of_size(store.log_bytes() / 3), wall_clock()).unwrap();
    assert_eq!(log_after(&store, 10), Err(Reason::BehindRetention));
}

#[test]
fn a_pin_costs_other_tables_none_of_their_log() {
    let (busy, (_dir, store)) = (TableId(7), ready());
    let mut ranges = assigned(&[(RANGE.0, KeyRange::default())], 0);
    let span = Span { table: busy, keys: KeyRange::default() };
    ranges.insert(RangeId(8), Assigned { span, repaired: 0 });
    assign(&store, 8, ranges);
    let tracked = [TABLE, busy].map(|table| pb::TableSchema { table: table.0, schema: None });
    let tables = Some(pb::FeedTables { tracked: tracked.into(), ..Default::default() });
    store.apply(Update { tables, ..Update::default() }).unwrap();
    activate(&store, store.replicas().loading.of_table(busy)[0].1.clone(), 10);

    let _pin = store.log_pins.pin(busy, Lsn(10));
    let events = batch_of(busy, &[(20, 0, Op::Insert, 1, Some("a"))]);
    store.apply(Update { events, through: Lsn(20), ..Update::default() }).unwrap();
    feed(&store, &[(30, 0, Op::Insert, 1, Some("a"))], 30);
    let both = store.log_bytes();
    let one = Retention { bytes_max: both / 2, age_max: Duration::MAX, age_min: Duration::ZERO };
    store.trim(one, wall_clock()).unwrap();
    assert_eq!((log_after(&store, 10), store.log_bytes()), (Ok(vec![(30, 0)]), both));
}

#[test]
fn changes_stay_counted_when_another_range_is_assigned() {
    let (_dir, store) = ready();
    let mine = (RANGE.0, key_range(1, 2));
    assign(&store, 2, assigned(std::slice::from_ref(&mine), 0));
    feed(&store, &[(20, 0, Op::Insert, 1, Some("a"))], 20);
    assign(&store, 3, assigned(&[mine, (7, key_range(2, 3))], 0));
    let counter = store.replicas().ready.of_table(TABLE)[0].1.counter.clone();
    assert_eq!(counter.changes.load(std::sync::atomic::Ordering::Relaxed), 1);
}

#[test]
fn a_repair_logs_exactly_what_differs_after_the_old_log_and_survives_a_restart() {
    let (dir, store) = ready();
    let before = [1, 2, 3].map(|key| (20, u64::from(key), Op::Insert, key, Some("a")));
    feed(&store, &before, 20);
    let start = Some(pb::FeedStart { run: 1, feed: 2, gap: true, writes_layouts: true });
    store
        .apply(Update { start, tables: tables(&[]), through: Lsn(30), ..Update::default() })
        .unwrap();
    feed(&store, &[(40, 0, Op::Insert, 5, Some("a")), (60, 0, Op::Update, 5, Some("b"))], 60);
    assert_eq!(store.frontier().frozen[&TABLE].version.lsn, Lsn(20));

    let load = store.replicas().loading.of_table(TABLE)[0].1.clone();
    let seeded = [(1, "a"), (3, "b"), (4, "a"), (5, "a")]
        .map(|(key, value)| (0, 0, Op::Row, key, Some(value)));
    store.ingest(std::slice::from_ref(&load)).put(&batch(&seeded), None).unwrap();
    let base = store.base_of(&load).unwrap();
    let pinned = store.pin(std::slice::from_ref(&base)).unwrap().unwrap();
    feed(&store, &[(70, 0, Op::Delete, 1, Some(""))], 70);
    // One slot, so that rows can differ.
    let schema = pb::Schema { columns: vec![pb::Column::default()], ..Default::default() };
    let tracked = vec![pb::TableSchema { table: TABLE.0, schema: Some(schema) }];
    store
        .apply(Update {
            tables: Some(pb::FeedTables { tracked, ..Default::default() }),
            ..Update::default()
        })
        .unwrap();
    let origin = store.repair(&load, &base, &pinned, Origin::seeded(Lsn(50), load.cause.clone()));
    assert!(store.activate(&load, origin.unwrap().unwrap()).unwrap());
    drop((pinned, base, load));
    drop(store);

    let store = Store::open(dir.path()).unwrap();
    assert_eq!(rows(&store), Some((70, "3=b 4=a 5=b".into())));
    let read =
        replica(&store).read_after(&key_range(1, 2), Position::end_of(Lsn(10)), usize::MAX, false);
    let Ok(LogRead::Events { batches, .. }) = read else { panic!("the old log is gone") };
    let show = |it: watchd_proto::Frame<'_>| {
        format!("{}:{:?}{}", it.position().lsn.0, it.op(), it.key()[0])
    };
    assert_eq!(
        Vec::from_iter(batches.iter().flat_map(Batch::frames).map(show)).join(" "),
        "20:Insert1 20:Insert2 20:Insert3 40:Insert5 60:Update5 60:Remove2 60:Row3 60:Row4 70:Delete1"
    );
    let [repair] = &replica(&store).continuity().repairs.clone()[..] else { panic!() };
    assert_eq!((repair.after, repair.before, repair.missed()), (20, 60, pb::Missed::Any));
}

fn fail_over(store: &Store, lsn: u64) {
    let branches = vec![pb::Branch { history: 1, lsn, run: 1, cause: None }];
    let ranges = assigned(&[(RANGE.0, KeyRange::default())], 0);
    let assignment =
        Assignment { history: History(2), branches, revision: 2, ranges, ..Assignment::default() };
    store.assign(&assignment).unwrap();
}

#[test]
fn a_rollback_cuts_a_batch_and_a_transaction_and_outlasts_a_restart() {
    let (dir, store) = ready();
    feed(&store, &[(20, 0, Op::Insert, 1, Some("a")), (20, 1, Op::Insert, 2, Some("b"))], 20);
    let (kept, lost) = ((30, 0, Op::Update, 1, Some("c")), (40, 0, Op::Update, 1, Some("d")));
    feed(
        &store,
        &[kept, lost, (40, 1, Op::Delete, 2, Some("")), (40, 2, Op::Insert, 3, Some("e"))],
        40,
    );
    feed(&store, &[(50, 0, Op::Update, 1, Some("f")), (50, 1, Op::Insert, 2, Some("g"))], 40);
    let answer = store.check_switch(Version { history: History(1), lsn: Lsn(35) }).unwrap();
    assert_eq!((answer.reached, answer.can_roll_back), (50, true));

    fail_over(&store, 35);
    assert_eq!(rows(&store), Some((35, "1=c 2=b".into())));
    assert_eq!(log_after(&store, 20), Ok(vec![(30, 0)]));
    assert_eq!(log_after(&store, 30), Ok(vec![]));
    feed(&store, &[(38, 0, Op::Insert, 4, Some("h"))], 38);
    drop(store);
    let store = Store::open(dir.path()).unwrap();
    assert_eq!(rows(&store), Some((38, "1=c 2=b 4=h".into())));
    assert_eq!(log_after(&store, 20), Ok(vec![(30, 0), (38, 0)]));
    let past = store.replicas().past[0].continuity().past.clone().unwrap();
    assert_eq!(past.lost_through, Some(Position { lsn: Lsn(50), ordinal: 1 }));
}

#[test]
fn a_replica_that_cannot_roll_back_says_so_and_is_given_up() {
    for (events, switch_point) in [(&[(20, 0, Op::Truncate, 0, Some(""))][..], 15), (&[], 5)] {
        let (_dir, store) = ready();
        feed(&store, events, 20);
        let at = Version { history: History(1), lsn: Lsn(switch_point) };
        assert!(!store.check_switch(at).unwrap().can_roll_back);
        fail_over(&store, switch_point);
        assert!(store.replicas().loaded.is_empty());
    }
}
