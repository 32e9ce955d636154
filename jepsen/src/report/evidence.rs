//! Whether enough happened in a run for it to count as a pass.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::figures;
use crate::check::CheckResult;
use crate::check::segment::segments;
use crate::history::access::AccessLog;
use crate::history::caches::GroupLog;
use crate::history::tenants::{self, Move};
use crate::history::{ClientMode, History, Log, Loss, Seen};
use crate::run::LARGE_ROWS;

const FAULTS_MIN: usize = 5;
const COMMITS_MIN: usize = 200;
/// Events for a watch, and answers for a view or a group.
const OBSERVATIONS_MIN: usize = 50;
const OPENINGS_MIN: usize = 4;
const MOVES_MIN: usize = 10;
/// The commits that filled the tables, before anybody watched.
const FILLING_COMMITS: usize = 3;

/// The losses for which a watch that asks gets an alter or a repair.
const PATCHED_REASONS: [&str; 4] =
    ["schema_changed", "slot_lost", "slot_advanced", "history_forked"];

pub struct Evidence {
    pub what: String,
    pub had: usize,
    pub needed: usize,
}

fn needs(needed: usize, what: impl Into<String>, had: usize) -> Evidence {
    Evidence { what: what.into(), had, needed }
}

pub fn of(history: &History) -> Vec<Evidence> {
    let commits = || history.oracle.iter().skip(FILLING_COMMITS);
    let large = commits().filter(|commit| commit.changes.len() >= LARGE_ROWS as usize);
    let mut all = vec![
        needs(FAULTS_MIN, "faults", history.faults().count()),
        needs(COMMITS_MIN, "commits", commits().count()),
        needs(1, "large commits", large.count()),
        needs(OBSERVATIONS_MIN, "timed commits", history.acknowledged.len()),
        needs(
            1,
            "consumers",
            history.watches.len()
                + history.views.len()
                + history.groups.len()
                + history.sinks.len()
                + history.archives.len()
                + history.relays.len(),
        ),
    ];
    all.extend(history.watches.iter().flat_map(of_watch));
    all.extend(history.views.iter().map(|log| {
        needs(OBSERVATIONS_MIN, format!("answers for {}", log.client), log.entries.len())
    }));
    all.extend(of_sinks(history));
    all.extend(of_revocations(&history.access));
    let archives = history.archives.iter().map(|archive| &archive.stored);
    let streams = Vec::from_iter(history.watches.iter().chain(archives));
    let seen_during = |during: Range<Duration>| {
        let entries = streams.iter().flat_map(|log| &log.entries);
        entries.filter(move |(at, _)| during.contains(at)).map(|(_, seen)| seen)
    };
    let resyncs = |wanted: &str, during| {
        let is_wanted =
            |seen: &&Seen| matches!(seen, Seen::Resync { reason, .. } if reason == wanted);
        seen_during(during).filter(is_wanted).count()
    };
    let patches = |wanted: &str, during| {
        let is_wanted = |seen: &&Seen| match seen {
            Seen::Repair { reason, .. } => reason == wanted,
            Seen::Alter { .. } => wanted == "schema_changed",
            _ => false,
        };
        seen_during(during).filter(is_wanted).count()
    };
    if history.log_min_age.is_some() {
        let had = resyncs("behind_retention", Duration::ZERO..Duration::MAX);
        all.push(needs(1, "resyncs for retention", had));
    }
    // The target of a sync shows its rows, and not the resyncs that led to them.
    let has_only_syncs = streams.is_empty() && !history.sinks.is_empty();
    for Loss { reasons, began, .. } in history.losses.iter().filter(|_| !has_only_syncs) {
        let next_round = history.rounds.iter().map(|round| round.began).find(|at| at > began);
        let during = *began..next_round.unwrap_or(Duration::MAX);
        let Some(reason) = reasons.first() else { continue };
        let what = |kind| format!("{kind} for {reason} after {began:.1?}");
        let is_patched = PATCHED_REASONS.contains(&reason.as_str());
        if is_patched {
            all.push(needs(1, what("patches"), patches(reason, during.clone())));
        }
        // An archive always asks for patches.
        if !is_patched || !history.watches.is_empty() {
            all.push(needs(1, what("resyncs"), resyncs(reason, during)));
        }
    }
    if history.aims_at_promotion {
        let always = || Duration::ZERO..Duration::MAX;
        all.push(needs(1, "repairs that undid lost commits", patches("history_forked", always())));
        all.push(needs(1, "resyncs for lost commits", resyncs("history_forked", always())));
        all.push(needs(
            1,
            "watches that entered a new history with neither",
            free_crossings(history),
        ));
    }
    all.extend(history.groups.iter().flat_map(|group| of_group(group, history.aims_at_handoff)));
    all.extend(history.groups.iter().filter(|group| group.is_by_tenant).map(|group| {
        let what = format!("moves of a row between two owners in {}", group.name);
        needs(MOVES_MIN, what, observed_moves(history, group))
    }));
    if !history.groups.is_empty() {
        all.push(needs(1, "slow fills", history.groups.iter().map(|group| group.slow_fills).sum()));
    }
    all.extend(
        figures::contrast(history)
            .first()
            .map(|notified| needs(1, "stale answers of the contrast", notified.stale)),
    );
    all
}

/// Moves for which one process answered for the old tenant before and after, and another for the new.
fn observed_moves(history: &History, group: &GroupLog) -> usize {
    let mut by_tenant = BTreeMap::<_, Vec<_>>::new();
    for read in group.reads.iter().filter(|read| read.epoch.is_some()) {
        by_tenant.entry(read.key).or_default().push(read);
    }
    let owners = |tenant: i64, lsns: &Range<u64>| {
        let reads = by_tenant.get(&tenant).into_iter().flatten();
        let reads = reads.filter(|read| lsns.contains(&read.version.lsn));
        BTreeSet::from_iter(reads.map(|read| read.process))
    };
    let was_observed = |Move { from, to, before, after }: &Move| {
        let losers = &owners(*from, before) & &owners(*from, after);
        owners(*to, after).iter().any(|gainer| losers.iter().any(|loser| loser != gainer))
    };
    tenants::moves(&history.tenant_changes).into_iter().filter(was_observed).count()
}

fn free_crossings(history: &History) -> usize {
    let mends = |seen: &Seen| matches!(seen, Seen::Resync { .. } | Seen::Repair { .. });
    let all = history.watches.iter().flat_map(segments);
    all.filter(|it| it.switch_point(history).is_some() && !it.seen().any(mends)).count()
}

fn of_watch(log: &Log<Seen>) -> Vec<Evidence> {
    let client = &log.client;
    let events = log.count(|seen| matches!(seen, Seen::Event { .. }));
    let mut all = vec![needs(OBSERVATIONS_MIN, format!("events for {client}"), events)];
    if !matches!(log.mode, ClientMode::Stays | ClientMode::Stalls) {
        all.push(needs(
            OPENINGS_MIN,
            format!("watches by {client}"),
            log.count(|seen| matches!(seen, Seen::Opened { .. })),
        ));
    }
    all
}

fn of_sinks(history: &History) -> Vec<Evidence> {
    let mut all = Vec::new();
    let looks = history.sinks.iter().map(|log| log.entries.len()).min();
    all.extend(looks.map(|looks| needs(OBSERVATIONS_MIN, "looks at each sink's target", looks)));
    all.extend(history.archives.iter().flat_map(|archive| of_watch(&archive.stored)));
    all.extend(history.relays.iter().map(|relay| {
        needs(OBSERVATIONS_MIN, format!("messages from {}", relay.name), relay.messages.len())
    }));
    if !all.is_empty() {
        let commits = history.sink_writes.iter().filter(|write| write.is_commit).count();
        let if_aimed = usize::from(history.aims_at("Fenced"));
        all.push(needs(OBSERVATIONS_MIN, "commits of sinks", commits));
        all.push(needs(if_aimed, "sinks fenced off", history.sinks_fenced_off));
    }
    all
}

/// Strangers alone would exercise Authorized, and say nothing of a revocation.
fn of_revocations(log: &AccessLog) -> impl Iterator<Item = Evidence> {
    log.tokens.iter().filter_map(|token| {
        let deadline = token.deadline()?;
        let late = log.requests.iter().filter(|request| request.sent >= deadline);
        let had = late.filter(|request| request.caller == token.name).count();
        Some(needs(1, format!("answers to {} after its revocation", token.name), had))
    })
}

fn of_group(group: &GroupLog, aims_at_handoff: bool) -> [Evidence; 5] {
    let if_aimed = |needed| if aims_at_handoff { needed } else { 0 };
    let epochs = |key: &i64| BTreeSet::from_iter(group.owned(*key).iter().map(|(epoch, _)| *epoch));
    let handoffs = group.keys.iter().map(|key| epochs(key).len().saturating_sub(1)).sum();
    let reads = || group.reads.iter();
    let taken = group.writes.iter().filter(|write| write.taken).count();
    [
        (OBSERVATIONS_MIN, "owners' answers", reads().filter(|read| read.epoch.is_some()).count()),
        (
            OBSERVATIONS_MIN,
            "answers with proof",
            reads().filter(|read| read.as_of.is_some()).count(),
        ),
        (if_aimed(group.keys.len() / 2), "handoffs of a key", handoffs),
        (OBSERVATIONS_MIN, "writes taken", taken),
        (if_aimed(1), "writes fenced off", group.writes.len() - taken),
    ]
    .map(|(needed, what, had)| needs(needed, format!("{what} in {}", group.name), had))
}

/// Why finding no violation in this history would prove too little.
pub fn shortfall(
    history: &History,
    guarantees: &[(&str, CheckResult)],
    evidence: &[Evidence],
) -> Option<String> {
    if let Some(fault) = history.faults().find(|fault| !fault.landed) {
        return Some(format!("a fault did not land: {}", fault.what));
    }
    let was_exercised = |aim: &String| {
        guarantees.iter().any(|(name, judged)| name == aim && !matches!(judged, Ok(0)))
    };
    if let Some(aim) = history.aims.iter().find(|aim| !was_exercised(aim)) {
        return Some(format!("the scenario is for {aim}, which was not exercised"));
    }
    let Evidence { what, had, needed } = evidence.iter().find(|item| item.had < item.needed)?;
    Some(format!("too few {what}: {had}, and it takes {needed}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::GUARANTEES;
    use crate::history::{
        Acknowledged, Change, Commit, Digest, Injected, Op, Read, Round, Value, Version,
    };
    use crate::report::{Report, Verdict};

    fn busy() -> History {
        let changes = vec![Change { table: 0, key: 0, op: Op::Delete }; LARGE_ROWS as usize];
        let faults = vec![Injected { landed: true, ..Injected::default() }; FAULTS_MIN + 1];
        let version = Version { history: 0, lsn: 1 };
        let read = Read { version, digest: Digest::default(), as_of: None };
        let entries = vec![(Duration::ZERO, read); OBSERVATIONS_MIN];
        History {
            views: vec![Log {
                client: "view".into(),
                mode: ClientMode::Stays,
                spans: Vec::new(),
                entries,
            }],
            acknowledged: vec![
                Acknowledged { at: Duration::ZERO, value: Value(0) };
                OBSERVATIONS_MIN
            ],
            oracle: vec![Commit { lsn: 1, changes }; 2 * COMMITS_MIN],
            rounds: vec![Round { faults, ..Round::default() }],
            ..History::default()
        }
    }

    #[test]
    fn a_run_that_did_not_exercise_a_guarantee_of_its_scenario_is_no_pass() {
        let aimed_at = |aim: &str| History { aims: vec![aim.into()], ..busy() };
        assert_eq!(Report::of(&aimed_at("Live")).verdict, Verdict::Pass);
        for (name, _) in GUARANTEES.iter().filter(|(name, _)| *name != "Live") {
            let history = aimed_at(name);
            let report = Report::of(&history);
            let why = format!("the scenario is for {name}, which was not exercised");
            assert_eq!(report.verdict, Verdict::Inconclusive(why));
            let line = format!("{name:<13}  not exercised (the scenario is for this)");
            assert!(report.to_string().contains(&line));
            assert!(report.page().contains(r#"<td>yes</td><td class="unsure">not exercised"#));
        }
    }

    #[test]
    fn a_run_in_which_too_little_happened_is_no_pass() {
        assert_eq!(Report::of(&busy()).verdict, Verdict::Pass);
        let spoilers: [fn(&mut History); 8] = [
            |history| history.views.clear(),
            |history| history.acknowledged.clear(),
            |history| {
                let reasons = vec!["slot_lost".into()];
                let through = Version::default();
                history.losses.push(Loss { table: None, reasons, began: Duration::ZERO, through })
            },
            |history| history.rounds[0].faults[0].landed = false,
            |history| history.rounds.clear(),
            |history| history.oracle.truncate(COMMITS_MIN / 2),
            |history| history.oracle.iter_mut().for_each(|commit| commit.changes.truncate(1)),
            |history| history.log_min_age = Some(Duration::ZERO),
        ];
        for spoil in spoilers {
            let mut history = busy();
            spoil(&mut history);
            assert!(matches!(Report::of(&history).verdict, Verdict::Inconclusive(_)));
        }
    }
}
