//! The steps of each scenario, and the script that exposes each planted bug.

use std::time::Duration;

use rand::RngExt;
use rand::seq::SliceRandom;
use watchd_proto::faults::{Side, Step as Durable};

use super::catalog::Scenario;
use super::mixer::{Mixer, PAST_LEASE, RATE_AT_MARGIN, YEAR_SECONDS};
use crate::injector::Skew;
use crate::run::clients::running::SLOW_WATCHER;
use crate::run::damage::files::{Damage, DamageKind};
use crate::run::faults::Fault;
use crate::run::network::{Cut, Direction, Peers};
use crate::run::reshape::ReshapeKind;
use crate::run::settings::LOG_MIN_AGE;
use crate::run::source::{Ddl, SourceFault};
use crate::run::step::{
    AccessStep, CacheStep, DamageStep, FileMistake, Mixed, Promotion, Role, SinkStep, Step,
};
use crate::run::workload::TABLES;
use crate::{Plant, SourceKind};

const MOMENT: Duration = Duration::from_secs(1);

pub fn cycle(scenario: Scenario, mixer: &mut Mixer) -> Vec<Step> {
    let mut steps = match scenario {
        Scenario::Failover => failover(mixer),
        Scenario::Handoff | Scenario::Contrast => handoff(mixer),
        Scenario::Crashes => crashes(mixer),
        Scenario::History => history(mixer.source),
        Scenario::Promotion => promotion(mixer),
        Scenario::Schema => schema(mixer),
        Scenario::Coordinators => coordinators(mixer),
        Scenario::Clocks => clocks(mixer),
        Scenario::Slow => slow(mixer),
        Scenario::Imports => imports(mixer),
        Scenario::Sink => sink([
            Step::Sink(SinkStep::Reshape),
            Step::Sink(SinkStep::KillUnanswered),
            emptied_and_rewritten(mixer),
            altered(mixer),
        ]),
        Scenario::Sqlite => sink([emptied_and_rewritten(mixer), altered(mixer)]),
        Scenario::Archive => {
            sink([emptied_and_rewritten(mixer), altered(mixer), owner_killed(mixer)])
        }
        Scenario::Relay => relay(mixer),
        Scenario::Access => access(mixer),
        Scenario::Damage => damage(mixer),
        Scenario::Chaos => (0..3).map(|_| mixer.everything().into()).collect(),
    };
    steps.shuffle(&mut mixer.random);
    steps
}

pub fn script(plant: Plant, mixer: &mut Mixer) -> Step {
    match plant {
        Plant::NoFencing | Plant::IgnoredFloor => Step::Cache(CacheStep::Restart),
        Plant::PausedOwner => Step::Cache(CacheStep::Pause),
        Plant::StaleFill | Plant::NoExpiry | Plant::KeptRow => Step::Cache(CacheStep::Kill),
        Plant::StaleBarrier => Step::Cache(CacheStep::EvictWhileBlocked),
        Plant::EarlyProgress => reader_killed(),
        Plant::EarlyAck => all_nodes_killed(),
        Plant::SeamGap => all_nodes_wiped(),
        Plant::IgnoredRewrite | Plant::MissedDifference => {
            on_source(mixer.alter_any(Ddl::Rewrite)).into()
        }
        Plant::SlotGap => log_discarded(mixer.source),
        Plant::LooseSnapshot => slow_repair(mixer),
        Plant::PastSwitchPoint => Step::Promotion(Promotion::LaggingCrash, None),
        Plant::TrimmedDelete => stalled_past_retention(),
        Plant::PartialTransaction => on_source(SourceFault::Import).flowing().into(),
        Plant::NoDedup => long_replay(mixer),
        Plant::SplitCommit => Step::Sink(SinkStep::Kill(Side::Before)),
        Plant::UnfencedSink | Plant::UnfencedKafka | Plant::UnfencedRedis => {
            Step::Sink(SinkStep::Cut)
        }
        Plant::SkippedDelete | Plant::EarlyCursor => Step::Sink(SinkStep::Kill(Side::After)),
        Plant::LostEntry => emptied_and_rewritten(mixer),
        Plant::KeptToken => Step::Access(AccessStep::Revoke(FileMistake::StrayHeader)),
        Plant::IgnoredDamage => {
            Step::Damage(DamageStep::AllCoordinators(somewhere(DamageKind::FlipLog, mixer)))
        }
    }
}

fn on_source(source_fault: SourceFault) -> Mixed {
    Mixed::of([(Role::Source, Fault::Source(source_fault))])
}

fn reader_killed() -> Step {
    Step::Timed { name: "reader killed", victim: Role::Reader, fault: Fault::Kill }
}

fn failover(mixer: &mut Mixer) -> Vec<Step> {
    let timed = |name, victim, fault| Step::Timed { name, victim, fault };
    vec![
        timed("owner killed", Role::Owner(mixer.index()), Fault::Kill),
        reader_killed(),
        timed("leader killed", Role::Leader, Fault::Kill),
        timed("node drained", mixer.node(), Fault::Drain),
        mixer.failover().into(),
        mixer.failover().into(),
    ]
}

fn handoff(mixer: &mut Mixer) -> Vec<Step> {
    use CacheStep::*;
    let direction = mixer.pick(&[Direction::Sent, Direction::Received]);
    [Kill, Pause, Cut(direction), Restart, EvictWhileBlocked, Reshape].map(Step::Cache).into()
}

/// The steps that every kind of sink gets, and `more`.
fn sink(more: impl IntoIterator<Item = Step>) -> Vec<Step> {
    use Side::{After, Before};
    use SinkStep::*;
    let common = [Kill(Before), Kill(After), Pause(Before), Pause(After), Cut];
    common.map(Step::Sink).into_iter().chain(more).collect()
}

/// Two tables, so that the repair of one does not hide the truncate of the other.
fn emptied_and_rewritten(mixer: &mut Mixer) -> Step {
    let table = mixer.table();
    let rewrite = mixer.alter((table + 1) % TABLES.len(), Ddl::Rewrite);
    on_source(SourceFault::Alter(table, Ddl::Truncate))
        .then(Role::Source, Fault::Source(rewrite))
        .into()
}

fn altered(mixer: &mut Mixer) -> Step {
    on_source(mixer.alter_any(Ddl::DropColumn)).into()
}

fn owner_killed(mixer: &mut Mixer) -> Step {
    Mixed::of([(Role::Owner(mixer.index()), Fault::Kill)]).lasting(MOMENT).into()
}

fn relay(mixer: &mut Mixer) -> Vec<Step> {
    let broker_killed = Mixed::of([(Role::Broker, Fault::Kill)]).lasting(MOMENT);
    let migrated = on_source(SourceFault::MigrateOutbox).into();
    sink([
        Step::Sink(SinkStep::KillUnanswered),
        broker_killed.into(),
        owner_killed(mixer),
        migrated,
    ])
}

fn access(mixer: &mut Mixer) -> Vec<Step> {
    let mistakes = [
        FileMistake::None,
        FileMistake::StrayHeader,
        FileMistake::BadGrant,
        FileMistake::DeletedFile,
    ];
    let steps = mistakes.map(AccessStep::Revoke).into_iter().chain([AccessStep::Renew]);
    steps.map(Step::Access).chain([mixer.failover().into()]).collect()
}

/// Never at the very end of the file, where damage is like a write that a crash cut short.
fn somewhere(kind: DamageKind, mixer: &mut Mixer) -> Damage {
    Damage { kind, percent: mixer.random.random_range(25..=75) }
}

fn damage(mixer: &mut Mixer) -> Vec<Step> {
    let mut any = || {
        let kind = mixer.pick(&[DamageKind::FlipLog, DamageKind::CutLog, DamageKind::FlipManifest]);
        somewhere(kind, mixer)
    };
    let [of_coordinator, of_node, of_nodes] = [any(), any(), any()];
    vec![
        Step::Damage(DamageStep::OneCoordinator(of_coordinator)),
        Step::Damage(DamageStep::AllCoordinators(somewhere(DamageKind::FlipLog, mixer))),
        Mixed::of([(mixer.node(), Fault::Damage(of_node))]).into(),
        Mixed::of([(Role::Nodes, Fault::Damage(of_nodes))]).into(),
    ]
}

fn all_nodes_killed() -> Step {
    Mixed::of([(Role::Nodes, Fault::Kill)]).into()
}

/// A paused node keeps the slot from advancing, and then PostgreSQL sends all that again.
fn long_replay(mixer: &mut Mixer) -> Step {
    let paused = Mixed::of([(Role::Owner(mixer.index()), Fault::Pause)]).lasting(MOMENT);
    paused.then(Role::Source, Fault::Source(SourceFault::Crash)).lasting(MOMENT).into()
}

fn crashes(mixer: &mut Mixer) -> Vec<Step> {
    let mut steps = vec![all_nodes_killed(), long_replay(mixer)];
    for side in [Side::Before, Side::After] {
        let crash = |role, step| Mixed::of([(role, Fault::CrashAt(side, step))]);
        let rewrite = Fault::Source(mixer.alter_any(Ddl::Rewrite));
        let mixed = [
            crash(mixer.node(), Durable::Seed).then(Role::Source, rewrite),
            crash(Role::Reader, Durable::Acknowledge),
            crash(Role::Leader, Durable::Grant).then(Role::Cache(mixer.index()), Fault::Drain),
            crash(Role::Cache(mixer.index()), Durable::Release),
            Mixed {
                reshape: Some(mixer.reshape(ReshapeKind::Split)),
                ..crash(Role::Leader, Durable::Split)
            },
            crash(mixer.node(), Durable::Trim),
        ];
        steps.extend(mixed.map(Step::from));
    }
    steps
}

/// The feed stops first, so that every replica has on disk all that a watch has seen. A watch that is past
/// the replica that repairs its range gets a resync, and the run would then test no repair.
fn log_discarded(source: SourceKind) -> Step {
    let discard = match source {
        SourceKind::Postgres => SourceFault::AdvanceSlot,
        SourceKind::Mysql => SourceFault::PurgeBinlogs,
    };
    let unfed = Fault::Partition(Cut { peers: Peers::Source, direction: Direction::Received });
    let stopped = Mixed::of([(Role::Reader, unfed)]).lasting(MOMENT).then(Role::Nodes, Fault::Kill);
    stopped.then(Role::Source, Fault::Source(discard)).into()
}

/// Every range is seeded again, under writes.
fn all_nodes_wiped() -> Step {
    Mixed::of([(Role::Nodes, Fault::Wipe)]).into()
}

fn history(source: SourceKind) -> Vec<Step> {
    let source_faults: &[_] = match source {
        SourceKind::Postgres => {
            &[SourceFault::DropSlot, SourceFault::Restore, SourceFault::Promote]
        }
        SourceKind::Mysql => &[SourceFault::Restore],
    };
    let mut steps = vec![log_discarded(source), all_nodes_wiped()];
    steps.extend(source_faults.iter().map(|source_fault| on_source(*source_fault).into()));
    steps
}

/// The two servers take turns, so every second promotion is a failback.
fn promotion(mixer: &mut Mixer) -> Vec<Step> {
    use Promotion::*;
    // Nothing on a MySQL server tells which of two writable ones is the primary.
    let stays_up = if mixer.source == SourceKind::Mysql { Demotion } else { SplitBrain };
    let all_up =
        [Switchover, Switchover, Crash, LaggingCrash, stays_up].map(|it| Step::Promotion(it, None));
    let one_away = [Crash, LaggingCrash].map(|it| Step::Promotion(it, Some(mixer.node())));
    all_up.into_iter().chain(one_away).collect()
}

/// Many commits fall between the repair's snapshot and its end.
fn slow_repair(mixer: &mut Mixer) -> Step {
    let slow = Fault::Delay(
        Cut { peers: Peers::Nodes, direction: Direction::Sent },
        Duration::from_millis(25),
    );
    let rewrite = Fault::Source(mixer.alter_any(Ddl::Rewrite));
    Mixed::of([(Role::Source, slow), (Role::Source, rewrite)]).lasting(MOMENT * 2).into()
}

fn schema(mixer: &mut Mixer) -> Vec<Step> {
    use Ddl::*;
    let mut steps = vec![slow_repair(mixer)];
    for ddl in [Routine, VacuumFull, Truncate, Rewrite, AddDefault, DropColumn] {
        let alter = Fault::Source(mixer.alter_any(ddl));
        // Half of the time, the reader that meets it is not the one that saw the table before.
        let reader = mixer.random.random::<bool>().then_some((Role::Reader, Fault::Kill));
        steps.push(
            Mixed::of(reader.into_iter().chain([(Role::Source, alter)])).lasting(MOMENT).into(),
        );
    }
    steps
}

fn coordinators(mixer: &mut Mixer) -> Vec<Step> {
    let all = |fault| Mixed::of([(Role::Coordinators, fault)]);
    let apart = Fault::Partition(Cut { peers: Peers::Coordinators, direction: Direction::Both });
    let majority =
        Mixed::of([(Role::Leader, Fault::Kill), (Role::Follower(mixer.index()), Fault::Kill)]);
    let outages = [all(Fault::Kill), all(Fault::Pause), all(apart), majority];
    let mut steps = Vec::from(outages.map(|outage| outage.lasting(PAST_LEASE).flowing().into()));
    // Back at once, while the caches still have leases from the cluster before.
    steps.push(all(Fault::Wipe).into());
    steps
}

fn clocks(mixer: &mut Mixer) -> Vec<Step> {
    let wall = |wall_seconds| Fault::Clocks(Skew { wall_seconds, ..Skew::NONE });
    let leap = Fault::Clocks(Skew { leap: PAST_LEASE, ..Skew::NONE });
    let jump = mixer.pick(&[YEAR_SECONDS, -YEAR_SECONDS]);
    let everyone = [
        (Role::Coordinators, wall(jump)),
        (Role::Nodes, wall(-jump)),
        (Role::Cache(mixer.index()), wall(jump)),
    ];
    vec![
        Step::Cache(CacheStep::Drift(RATE_AT_MARGIN)),
        Step::Cache(CacheStep::Drift(1.5)),
        Mixed::of(everyone)
            .lasting(MOMENT)
            .then(Role::Leader, Fault::Kill)
            .lasting(MOMENT)
            .flowing()
            .into(),
        Mixed::of([(Role::Nodes, wall(YEAR_SECONDS))]).lasting(MOMENT * 2).flowing().into(),
        Mixed::of([(Role::Reader, leap), (Role::Cache(mixer.index()), leap)])
            .lasting(MOMENT)
            .flowing()
            .into(),
        // A new cluster draws its epochs from the time of day.
        Mixed::of([(Role::Coordinators, wall(-YEAR_SECONDS)), (Role::Coordinators, Fault::Wipe)])
            .into(),
    ]
}

fn stalled() -> Mixed {
    Mixed::of([
        (Role::Client(SLOW_WATCHER), Fault::Stall),
        (Role::Source, Fault::Source(SourceFault::Flood)),
    ])
    .flowing()
}

fn stalled_past_retention() -> Step {
    stalled().lasting(LOG_MIN_AGE + MOMENT * 2).into()
}

fn slow(mixer: &mut Mixer) -> Vec<Step> {
    let briefly =
        Mixed::of([(Role::Client(SLOW_WATCHER), Fault::Stall)]).lasting(MOMENT * 2).flowing();
    vec![stalled_past_retention(), briefly.into(), stalled().then(mixer.node(), Fault::Kill).into()]
}

/// Each fault meets nodes that are still storing the last transaction, or has them get all of them at once.
fn imports(mixer: &mut Mixer) -> Vec<Step> {
    let import = Fault::Source(SourceFault::Import);
    let after = |role, fault| on_source(SourceFault::Import).then(role, fault).lasting(MOMENT);
    let behind = |role, fault| Mixed::of([(role, fault), (Role::Source, import)]);
    let mixed = [
        after(Role::Reader, Fault::Kill),
        after(Role::Nodes, Fault::Kill),
        after(Role::Source, Fault::Source(SourceFault::Crash)),
        after(Role::Owner(mixer.index()), Fault::Wipe),
        behind(Role::Owner(mixer.index()), Fault::Pause),
        behind(Role::Nodes, Fault::Kill),
        Mixed {
            reshape: Some(mixer.reshape(ReshapeKind::Split)),
            ..on_source(SourceFault::Import)
        },
    ];
    mixed.map(Step::from).into()
}
