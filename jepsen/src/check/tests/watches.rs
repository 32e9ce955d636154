use std::time::Duration;

use super::{NONE, broken, judged};
use crate::history::*;

const A: Change = Change { table: 0, key: 1, op: Op::Insert(Value(1)) };
const B: Change = Change { table: 0, key: 2, op: Op::Insert(Value(2)) };
const C: Change = Change { table: 0, key: 1, op: Op::Update(Value(3)) };
const D: Change = Change { table: 0, key: 2, op: Op::Delete };
const ELSEWHERE: Change = Change { table: 0, key: 500, op: Op::Insert(Value(4)) };
const END: Seen = Seen::SnapshotEnd { table: 0 };
const OTHER: Change = Change { table: 0, key: 3, op: Op::Insert(Value(5)) };
const NOW: Duration = Duration::from_secs(10);

fn source() -> History {
    let commits = [(10, vec![A]), (20, vec![B, C, ELSEWHERE]), (30, vec![D])];
    let oracle = commits.map(|(lsn, changes)| Commit { lsn, changes }).into();
    History { oracle, ..History::default() }
}

fn at(lsn: u64) -> Version {
    Version { history: 1, lsn }
}

fn event(lsn: u64, ordinal: u64, change: Change) -> Seen {
    Seen::Event { version: at(lsn), ordinal, change }
}

fn progress(lsn: u64) -> Seen {
    Seen::Progress(at(lsn))
}

fn resync(reason: &str) -> Seen {
    Seen::Resync { table: 0, reason: reason.into() }
}

fn row(key: i64, value: u64) -> Seen {
    Seen::Row { table: 0, key, value: Value(value) }
}

fn resumed(lsn: u64) -> Seen {
    Seen::Opened { after: Some(at(lsn)) }
}

fn log<T>(entries: impl IntoIterator<Item = T>) -> Vec<Log<T>> {
    let entries = entries.into_iter().map(|entry| (NOW, entry)).collect();
    vec![Log {
        client: "client".into(),
        mode: ClientMode::Stays,
        spans: vec![Span { table: 0, keys: 0..100 }],
        entries,
    }]
}

fn opened(seen: &[Seen]) -> History {
    History { watches: log([&[Seen::Opened { after: None }], seen].concat()), ..source() }
}

/// A watch that is right through version 10, and then sees this.
fn from_10(seen: &[Seen]) -> History {
    opened(&[&[resync("initial"), row(1, 1), END, progress(10)], seen].concat())
}

/// The same, through version 20.
fn from_20(seen: &[Seen]) -> History {
    from_10(&[&[event(20, 0, B), event(20, 1, C), progress(20)], seen].concat())
}

fn view(reads: &[(u64, &[(i64, u64)])]) -> History {
    let read = |(lsn, rows): &(u64, &[(i64, u64)])| {
        let mut digest = Digest::default();
        rows.iter().for_each(|(key, value)| digest.add(0, *key, Value(*value)));
        Read { version: at(*lsn), digest, as_of: None }
    };
    History { views: log(reads.iter().map(read)), ..source() }
}

fn lost(reason: &str, through: u64, history: History) -> History {
    let loss = Loss {
        table: None,
        reasons: vec![reason.into()],
        began: Duration::ZERO,
        through: at(through),
    };
    History { losses: vec![loss], ..history }
}

/// The source passed version 10 at time zero, and version 20 two seconds before the client saw anything.
fn with_logs_of(seconds: u64, history: History) -> History {
    let samples = vec![(Duration::ZERO, 10), (NOW - Duration::from_secs(2), 20), (NOW, 30)];
    History { samples, log_min_age: Some(Duration::from_secs(seconds)), ..history }
}

/// After version 20 the source went back to version 10, and then committed this.
fn forked(history: History) -> History {
    let mut commits = history.oracle.clone();
    let other = Commit { lsn: 20, changes: vec![OTHER] };
    commits.truncate(2);
    let oracle = vec![commits[0].clone(), other];
    lost(
        "history_forked",
        20,
        History {
            oracle,
            abandoned: vec![Branch { last_history: 1, commits, ..Branch::default() }],
            ..history
        },
    )
}

#[test]
fn right_histories_are_accepted() {
    assert_eq!(broken(from_20(&[progress(25), event(30, 7, D), progress(35)])), NONE);
    let stopped_midway = [event(30, 0, D), resumed(20), event(30, 0, D), progress(30)];
    assert_eq!(broken(from_20(&stopped_midway)), NONE);
    assert_eq!(broken(from_20(&[Seen::Error("away".into()), event(30, 0, D), progress(30)])), NONE);
    let afresh = [Seen::Opened { after: None }, resync("initial"), row(1, 3), END, progress(30)];
    assert_eq!(broken(from_20(&afresh)), NONE);
    let cut_short = [resync("initial"), row(2, 2), resync("initial"), row(1, 3), END, progress(30)];
    assert_eq!(broken(opened(&cut_short)), NONE);
    assert_eq!(
        broken(lost(
            "slot_lost",
            20,
            from_20(&[resync("slot_lost"), row(1, 3), END, progress(30)])
        )),
        NONE
    );
    assert_eq!(broken(view(&[(15, &[(1, 1)]), (20, &[(2, 2), (1, 3)]), (30, &[(1, 3)])])), NONE);
}

#[test]
fn a_repair_stands_in_for_events_only_if_it_says_so() {
    let repair =
        |misses_events| Seen::Repair { table: 0, reason: "slot_lost".into(), misses_events };
    let remove = Seen::Remove { table: 0, key: 2 };
    let after_20 =
        |seen: &[Seen]| broken(lost("slot_lost", 20, from_20(&[seen, &[progress(30)]].concat())));
    assert_eq!(after_20(&[repair(true), remove.clone()]), NONE);
    assert_eq!(after_20(&[repair(true), remove.clone(), event(30, 0, D)]), NONE);
    assert_eq!(after_20(&[repair(true)]), ["Consistent"]);
    assert_eq!(after_20(&[repair(false), remove.clone()]), ["Honest", "Complete"]);
    assert_eq!(after_20(&[event(30, 0, D), remove.clone()]), ["Honest"]);
    assert_eq!(broken(from_20(&[repair(true), remove, progress(30)])), ["Ordered"]);
}

#[test]
fn a_rewritten_row_needs_a_repair_unless_it_is_written_again() {
    let rewritten = |key, seen: &[Seen]| {
        let mut history = from_20(&[seen, &[event(30, 0, D), progress(30)]].concat());
        let changes = vec![Change { table: 0, key, op: Op::Rewrite(Value(9)) }];
        history.oracle.insert(2, Commit { lsn: 25, changes });
        broken(lost("schema_changed", 20, history))
    };
    let repair = Seen::Repair { table: 0, reason: "schema_changed".into(), misses_events: false };
    assert_eq!(rewritten(1, &[repair, row(1, 9)]), NONE);
    assert_eq!(rewritten(1, &[]), ["Honest", "Complete", "Consistent"]);
    assert_eq!(rewritten(D.key, &[]), NONE);
}

#[test]
fn complete_rejects_progress_that_skips_or_overtakes_events() {
    // The rows end up right, so only the events show it.
    assert_eq!(broken(from_10(&[event(20, 1, C), progress(30)])), ["Complete"]);
    let overtaken = [progress(30), event(30, 0, D), progress(31)];
    assert_eq!(broken(from_20(&overtaken)), ["Complete", "Consistent"]);
    let in_the_snapshot = [resync("initial"), row(1, 3), END, progress(30), event(30, 0, D)];
    assert_eq!(broken(opened(&in_the_snapshot)), ["Complete"]);
}

#[test]
fn ordered_rejects_repeats_swaps_and_inventions() {
    for wrong in [
        vec![event(20, 0, B), event(20, 1, C), event(20, 1, C)],
        vec![event(20, 0, B), event(20, 1, C), event(20, 2, C)],
        vec![event(20, 1, B), event(20, 0, C)],
        vec![event(20, 0, C), event(20, 1, B)],
        vec![event(20, 0, B), event(20, 1, C), event(25, 0, C)],
    ] {
        let seen = [wrong, vec![event(30, 0, D), progress(30)]].concat();
        assert_eq!(broken(from_10(&seen)), ["Ordered"], "{seen:?}");
    }
    assert_eq!(broken(from_20(&[event(30, 0, D), progress(35), progress(30)])), ["Ordered"]);
    let replayed = [resumed(20), event(20, 1, C), event(30, 0, D), progress(30)];
    assert_eq!(broken(from_20(&replayed)), ["Ordered", "Complete"]);
    let unasked = [event(20, 0, B), event(20, 1, C), event(20, 2, ELSEWHERE)];
    assert_eq!(broken(from_10(&unasked)), ["Ordered", "Live"]);
}

#[test]
fn ordered_rejects_a_needless_resync() {
    for reason in ["reseeded", "initial"] {
        assert_eq!(broken(from_20(&[resync(reason), row(1, 3), END, progress(30)])), ["Ordered"]);
    }
    let resynced = |reason| from_20(&[resync(reason), row(1, 3), END, progress(30)]);
    assert_eq!(broken(lost("slot_lost", 20, resynced("schema_changed"))), ["Ordered"]);
    assert_eq!(broken(lost("slot_lost", 19, resynced("slot_lost"))), ["Ordered"]);
    assert_eq!(broken(with_logs_of(3, resynced("behind_retention"))), ["Ordered"]);
    assert_eq!(broken(with_logs_of(2, resynced("behind_retention"))), NONE);
}

#[test]
fn honest_rejects_a_gap_with_no_resync() {
    let after = |interruption| from_10(&[interruption, event(20, 1, C), progress(30)]);
    assert_eq!(broken(after(Seen::Error("away".into()))), ["Honest", "Complete"]);
    assert_eq!(broken(lost("slot_advanced", 20, after(resumed(10)))), ["Honest", "Complete"]);
    assert_eq!(broken(with_logs_of(5, after(resumed(10)))), ["Honest", "Complete"]);
    assert_eq!(broken(after(resumed(10))), ["Complete"]);
    let other_history = Seen::Progress(Version { history: 2, lsn: 30 });
    assert_eq!(broken(from_20(&[event(30, 0, D), other_history])), ["Honest"]);
    assert_eq!(broken(opened(&[resync("initial"), row(1, 3), progress(30)])), ["Honest"]);
    assert_eq!(broken(from_20(&[row(1, 3), event(30, 0, D), progress(30)])), ["Honest"]);
}

#[test]
fn consistent_rejects_torn_and_falling_views_and_wrong_snapshots() {
    assert_eq!(broken(view(&[(20, &[(1, 1), (2, 2)]), (30, &[(1, 3)])])), ["Consistent"]);
    assert_eq!(broken(view(&[(20, &[(1, 2), (2, 3)]), (30, &[(1, 3)])])), ["Consistent"]);
    assert_eq!(broken(view(&[(35, &[(1, 3)]), (30, &[(1, 3)])])), ["Consistent"]);
    assert_eq!(broken(opened(&[resync("initial"), row(1, 1), END, progress(30)])), ["Consistent"]);
    let replayed = [resync("initial"), row(1, 3), END, event(30, 0, D), progress(30)];
    assert_eq!(broken(opened(&replayed)), ["Consistent"]);
}

#[test]
fn live_rejects_whoever_stays_behind() {
    assert_eq!(broken(from_20(&[event(30, 0, D)])), ["Live"]);
    assert_eq!(broken(view(&[(10, &[(1, 1)])])), ["Live"]);
    assert_eq!(broken(opened(&[])), ["Live"]);
    assert_eq!(broken(History { stalls: vec!["no leader".into()], ..source() }), ["Live"]);
}

#[test]
fn a_fork_needs_a_new_history_and_a_resync() {
    let anew = Seen::Progress(Version { history: 2, lsn: 20 });
    let resynced = |rows: [Seen; 2]| {
        from_20(&[&[resync("history_forked")], &rows[..], &[END, anew.clone()]].concat())
    };
    assert_eq!(broken(forked(resynced([row(1, 1), row(3, 5)]))), NONE);
    assert_eq!(broken(forked(resynced([row(1, 3), row(2, 2)]))), ["Consistent"]);
    assert_eq!(broken(forked(from_20(&[progress(25)]))), ["Live"]);
    assert_eq!(
        broken(forked(from_10(&[event(20, 0, OTHER), progress(20)]))),
        ["Honest", "Ordered", "Complete", "Consistent", "Live"]
    );
}

/// The same fork, by the promotion of a standby that had the WAL through version 15.
fn promoted(history: History) -> History {
    let mut history = History { losses: Vec::new(), ..forked(history) };
    history.abandoned[0].switch = Some(Switch { at: Duration::ZERO, lsn: 15 });
    history
}

#[test]
fn a_promotion_costs_a_repair_or_a_resync_only_past_the_switch_point() {
    let version = Version { history: 2, lsn: 20 };
    let anew = [Seen::Event { version, ordinal: 0, change: OTHER }, Seen::Progress(version)];
    let repair =
        |misses_events| Seen::Repair { table: 0, reason: "history_forked".into(), misses_events };
    let undo = [repair(false), row(1, 1), Seen::Remove { table: 0, key: 2 }];
    let resynced = [resync("history_forked"), row(1, 1), row(3, 5), END, anew[1].clone()];
    let behind = |seen: &[&[Seen]]| broken(promoted(from_10(&seen.concat())));
    let past = |seen: &[&[Seen]]| broken(promoted(from_20(&seen.concat())));

    assert_eq!(behind(&[&anew]), NONE);
    assert_eq!(behind(&[&anew[1..]]), ["Complete", "Consistent"]);
    assert_eq!(behind(&[&resynced]), ["Ordered"]);
    assert_eq!(behind(&[&undo, &anew]), ["Ordered"]);
    assert_eq!(behind(&[&[event(20, 0, B)], &undo, &anew]), NONE);
    assert_eq!(behind(&[&[event(20, 0, B)], &anew]), ["Honest", "Consistent"]);

    assert_eq!(past(&[&undo, &anew]), NONE);
    assert_eq!(past(&[&resynced]), NONE);
    assert_eq!(past(&[&anew]), ["Honest", "Consistent"]);
    assert_eq!(past(&[&undo[..2], &anew]), ["Consistent"]);
    assert_eq!(past(&[&undo, &anew[1..]]), ["Complete", "Consistent"]);
    assert_eq!(past(&[&[repair(true)], &undo[1..], &anew]), ["Ordered"]);
    assert_eq!(past(&[&undo, &anew, &resynced]), ["Ordered"]);
}

#[test]
fn a_truncate_concerns_every_watch_of_its_table() {
    let truncate = Change { table: 0, key: 0, op: Op::Truncate };
    let truncated = |seen: &[Seen]| {
        let mut history = from_20(seen);
        history.oracle[2].changes = vec![truncate];
        history.watches[0].spans[0].keys = 1..100;
        history
    };
    assert_eq!(broken(truncated(&[event(30, 0, truncate), progress(30)])), NONE);
    assert_eq!(broken(truncated(&[progress(30)])), ["Complete", "Consistent"]);
}

#[test]
fn a_watch_may_resume_from_any_earlier_cursor() {
    let again = [
        resumed(10),
        event(20, 0, B),
        event(20, 1, C),
        progress(20),
        event(30, 0, D),
        progress(30),
    ];
    assert_eq!(broken(from_20(&[&[event(30, 0, D), progress(30)], &again[..]].concat())), NONE);
}

#[test]
fn fresh_rejects_a_view_that_lacks_an_acknowledged_commit() {
    let linearizable = |index: usize| {
        let mut history = view(&[(15, &[(1, 1)]), (30, &[(1, 3)])]);
        history.acknowledged = vec![Acknowledged { at: Duration::ZERO, value: Value(3) }];
        history.views[0].entries[index].1.as_of = Some(NOW);
        history
    };
    assert_eq!(broken(linearizable(1)), NONE);
    assert_eq!(broken(linearizable(0)), ["Fresh"]);
}

#[test]
fn fenced_rejects_a_sinks_commit_under_an_older_epoch_only_where_keys_overlap() {
    let write = |keys, epoch| sinks::SinkWrite { sink: "s".into(), keys, epoch, is_commit: true };
    let late = |keys| History {
        sink_writes: vec![write(0..9, 1), write(5..9, 2), write(keys, 1)],
        ..source()
    };
    assert_eq!(broken(late(0..5)), NONE);
    assert_eq!(judged("Fenced", &late(0..5)), 1);
    assert_eq!(broken(late(0..6)), ["Fenced"]);
}

#[test]
fn atomic_cursor_rejects_rows_that_are_ahead_of_the_cursor_or_behind_it() {
    let sink = |first: (u64, &[(i64, u64)])| History {
        sinks: view(&[first, (30, &[(1, 3)])]).views,
        ..source()
    };
    assert_eq!(broken(sink((20, &[(1, 3), (2, 2)]))), NONE);
    assert_eq!(broken(sink((10, &[(1, 3), (2, 2)]))), ["Atomic cursor"]);
    assert_eq!(broken(sink((20, &[(1, 1)]))), ["Atomic cursor"]);
}

#[test]
fn a_first_snapshot_and_quiet_progress_exercise_nothing_of_gaps_or_events() {
    let counts =
        |history: History| ["Honest", "Ordered", "Complete"].map(|name| judged(name, &history));
    assert_eq!(counts(from_10(&[progress(15)])), [0, 0, 0]);
    assert_eq!(counts(from_20(&[])), [0, 2, 1]);
    let resynced = from_20(&[resync("slot_lost"), row(1, 3), END, progress(30)]);
    assert_eq!(counts(lost("slot_lost", 20, resynced)), [1, 2, 1]);
}
