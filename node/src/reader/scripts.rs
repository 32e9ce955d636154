//! Runs the scripts in `testdata/`. Each command gives the reader an event, and is followed by its effects.
//!
//! `REWRITE=1 cargo test` writes the effects into the scripts. Read the difference before you commit it.

use std::sync::Arc;
use std::time::Duration;

use datadriven::TestCase;
use futures::FutureExt;
use watchd_proto::pb::Reason;
use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{
    Assignment, Lease, Lsn, Moment, RangeMap, SessionId, Table, TableId, TableName, Topology, pb,
};
use watchd_source::memory::MemorySource;
use watchd_source::{
    Backlog, Barrier, BarrierKind, Catalog, Continuity, Promotion, Source, SourceError,
    StreamEvent, Transactions,
};

use super::*;

const SESSION: SessionId = SessionId(1);

struct Script {
    reader: Reader,
    source: MemorySource,
    topology: Topology,
    lease: Arc<Lease>,
    now: Moment,
    /// What the reader last asked of the coordinators.
    update: Option<Update>,
}

fn table() -> TableName {
    TableName::new("public", "t")
}

fn intervals(unobserved: &pb::Unobserved) -> String {
    unobserved
        .intervals
        .iter()
        .map(|it| format!(", unobserved ({}, {})", it.after, it.before))
        .collect()
}

fn breaks(layout: &pb::Layout) -> String {
    layout
        .breaks
        .iter()
        .map(|it| format!(", broken after {}: {}", it.after, it.cause.clone().unwrap().detail))
        .collect()
}

impl Script {
    fn new(halt_on_history_loss: bool) -> Self {
        let source = MemorySource::default();
        source.with(|database| database.alter(&table(), None));
        let settings = ReaderSettings { halt_on_history_loss };
        let mut reader = Reader::new(settings, source.fingerprint_decoder());
        let now = Moment(1 << 40);
        let lease = Arc::new(Lease::default());
        lease.extend(now, Duration::MAX);
        reader.handle(now, Event::Session(SESSION, lease.clone()));
        let live = |name: &str| (name.into(), pb::Node { session: 1, ..Default::default() });
        let topology = Topology { nodes: [live("a"), live("b")].into(), ..Topology::default() };
        Self { reader, source, topology, lease, now, update: None }
    }

    fn run(&mut self, case: &TestCase) -> String {
        let has = |name: &str| case.args.contains_key(name);
        let number = |name: &str| case.args[name][0].parse::<u64>().unwrap();
        let streaming = Event::Streaming;
        let position = |name| Lsn(if has(name) { number(name) } else { 0 });
        let catalog = || Catalog {
            covers: position("covers"),
            ddl_through: position("ddl-through"),
            ..self.source.with(|database| database.catalog())
        };
        let event = match case.directive.as_str() {
            "start" => {
                *self = Self::new(has("halting"));
                self.resume(has("new"))
            }
            "depose" => {
                self.revise(|it| it.reader = Some(pb::Reader { epoch: 99, ..Default::default() }))
            }
            "detach" => self.revise(|it| it.attachment = pb::Attachment::Detaching),
            "no-checkpoint" => self.revise(|it| it.source.as_mut().unwrap().checkpoint = None),
            "allow-new-history" => self.revise(|it| it.source.as_mut().unwrap().may_end = true),
            "lease-lapses" => {
                self.lease.end();
                Event::Timer
            }
            "lease-returns" => {
                self.lease.extend(self.now, Duration::MAX);
                Event::Timer
            }
            "wait" => {
                self.now = self.now.plus(Duration::from_millis(number("ms")));
                Event::Timer
            }
            "connected" => Event::Connected(Continuity {
                loss: has("slot-lost").then(|| Reason::SlotLost.because("the slot is gone")),
                is_old_primary: has("old-primary"),
                ..Continuity::default()
            }),
            "promoted" => Event::Connected(Continuity {
                identity: pb::SourceIdentity { timeline: 2, ..Default::default() },
                loss: Some(Reason::HistoryForked.because("a standby was promoted")),
                promotion: Some(Promotion {
                    switch_point: Lsn(number("at")),
                    has_slot: !has("no-slot"),
                    followed_run: u64::from(!has("before-a-restore")),
                }),
                ..Continuity::default()
            }),
            "superseded" => {
                Event::Failed(SourceError::Superseded("a standby has been promoted".into()))
            }
            "nodes-have" => {
                let can_roll_back = !has("for-good");
                let answer = |it: &String| {
                    Some(pb::CheckSwitchResponse {
                        reached: it.parse().ok()?,
                        run: 1,
                        can_roll_back,
                    })
                };
                Event::SwitchChecked(case.args["through"].iter().map(answer).collect())
            }
            "logged" => self.log_update(),
            "confirmed" => {
                self.topology.revision += 1;
                Event::Updated(Arc::new(self.topology.clone()))
            }
            "not-logged" => streaming(StreamingEvent::TablesRegistered(None)),
            "attached" => Event::Attached {
                floor: Lsn(number("floor")),
                run: 1 + u64::from(has("restarted")),
            },
            "detached" => Event::Detached,
            "fails" => Event::Failed(SourceError::unavailable("the connection has ended")),
            "forked" => Event::Failed(SourceError::HistoryLost(
                Reason::HistoryForked.because("it was restored"),
            )),
            "backed-off" => Event::BackedOff,
            "backlog" => Event::Backlog(has("over-budget-at").then(|| Backlog {
                end: Lsn(0),
                retained_bytes: 0,
                over_budget_at: Some(Lsn(number("over-budget-at"))),
            })),
            ddl @ ("alter" | "rewrite" | "do-and-undo" | "ddl-ends") => {
                self.source.with(|database| {
                    match ddl {
                        "alter" => database.alter(&table(), None),
                        "rewrite" => database.rewrite(&table(), None),
                        "do-and-undo" => database.do_and_undo(&table(), 1),
                        _ => database.show_ddl(),
                    }
                    has("unfinished").then(|| database.hide_ddl());
                });
                return String::new();
            }
            "catalog" => streaming(StreamingEvent::CatalogRead(catalog())),
            "stream" => {
                let through = Lsn(number("through"));
                let barrier =
                    |_| Barrier { id: number("barrier"), position: through, invisible: Vec::new() };
                streaming(StreamingEvent::Stream(StreamEvent::Transactions(Transactions {
                    through,
                    last_commit: (!has("idle")).then_some(pb::Commit {
                        lsn: through.0,
                        xid: 1,
                        time_micros: 1,
                    }),
                    budget_floor: position("budget-floor"),
                    disputed: has("disputed")
                        .then(|| {
                            (
                                self.table_id(),
                                pb::Break::of_ddl("a change is in dispute", pb::Missed::Any),
                            )
                        })
                        .into_iter()
                        .collect(),
                    follow_no_ddl: has("plain"),
                    barrier: case.args.get("barrier").map(barrier),
                    ..Transactions::default()
                })))
            }
            "misfit" => streaming(StreamingEvent::Stream(StreamEvent::Misfit {
                repeats: number("repeats") as u32,
            })),
            "checkpoint-agrees" => streaming(StreamingEvent::CheckpointAgrees),
            "node" => streaming(StreamingEvent::NodeAgrees {
                node: case.args["name"][0].clone(),
                durable: Lsn(number("durable")),
            }),
            "demand" => streaming(StreamingEvent::NodeDemand {
                node: case.args["name"][0].clone(),
                is_idle: has("idle"),
            }),
            "barrier-requested" => {
                let is_sample = case.args.contains_key("sample");
                let kind = if is_sample { BarrierKind::Sample } else { BarrierKind::Commit };
                streaming(StreamingEvent::BarrierRequested { callers: Arc::default(), kind })
            }
            "barrier-written" => streaming(StreamingEvent::BarrierWritten(catalog())),
            other => panic!("no command is named {other}"),
        };
        let effects = self.reader.handle(self.now, event);
        effects
            .into_iter()
            .filter_map(|effect| self.describe(effect))
            .map(|line| line + "\n")
            .collect()
    }

    fn table_id(&self) -> TableId {
        self.topology.tables[&table()].id
    }

    fn revise(&mut self, change: impl FnOnce(&mut Topology)) -> Event {
        change(&mut self.topology);
        self.topology.revision += 1;
        Event::Topology(Arc::new(self.topology.clone()))
    }

    /// Elects this node. Unless the cluster `is_new`, it has history 1, with table 1 on nodes a and b.
    fn resume(&mut self, is_new: bool) -> Event {
        if !is_new {
            let identity = Some(pb::SourceIdentity::default());
            let checkpoint = Some(pb::Checkpoint { run: 1, ..Default::default() });
            self.topology.source = Some(pb::Source {
                history: 1,
                identity,
                listed: true,
                checkpoint,
                ..Default::default()
            });
            let listed = self.source.with(|database| database.catalog()).tables[&table()].clone();
            let listed = listed.unwrap();
            self.put_table(
                TableId(1),
                pb::TableDefinition {
                    schema: Some(listed.schema()),
                    fingerprint: listed.fingerprint(),
                    ..Default::default()
                },
            );
        }
        self.revise(|it| {
            it.reader = Some(pb::Reader { session: SESSION.0, epoch: 1, node: "a".into() })
        })
    }

    fn put_table(&mut self, id: TableId, put: pb::TableDefinition) {
        let range =
            || Assignment { replicas: vec!["a".into(), "b".into()], ..Assignment::default() };
        let ranges = RangeMap::cut([], range);
        let entry = Table {
            id,
            schema: Arc::new(put.schema.unwrap()),
            fingerprint: put.fingerprint,
            layout: put.layout.map(Arc::new),
            is_inherited: false,
            hides_keys: false,
            cause: Default::default(),
            ranges,
            unobserved: put.unobserved.unwrap_or_default(),
        };
        self.topology.tables.insert(table(), entry);
    }

    /// As the coordinators would.
    fn log_update(&mut self) -> Event {
        self.topology.revision += 1;
        match self.update.take().unwrap() {
            Update::NewHistory(pb::NewHistory { identity, .. }) => {
                let history = self.topology.history().0 + 1;
                self.topology.source = Some(pb::Source { history, identity, ..Default::default() });
                self.topology.tables.values_mut().for_each(|table| table.is_inherited = true);
            }
            Update::Promoted(identity) => {
                self.topology.source.as_mut().unwrap().identity = Some(identity)
            }
            Update::Detached(_) => self.topology.attachment = pb::Attachment::Detached,
            Update::Checkpoint(_) => {
                return Event::Streaming(StreamingEvent::CheckpointSaved { is_saved: true });
            }
            Update::Tables(changes) => {
                self.topology.source.as_mut().unwrap().listed = true;
                for put in changes.put {
                    let id = self.topology.tables.get(&table()).map_or(0, |known| known.id.0);
                    self.put_table(TableId(id + u64::from(put.reseed.is_some())), put);
                }
                let registered = StreamingEvent::TablesRegistered(Some(self.topology.revision));
                assert!(self.reader.handle(self.now, Event::Streaming(registered)).is_empty());
                return Event::Topology(Arc::new(self.topology.clone()));
            }
        }
        Event::Updated(Arc::new(self.topology.clone()))
    }

    fn describe(&mut self, effect: Effect) -> Option<String> {
        use StreamingEffect::*;
        Some(match effect {
            Effect::TakeRole(..) => "take the role".into(),
            Effect::Report(problem) => format!("report: {problem}"),
            Effect::Connect(_) => "Connect".into(),
            Effect::CheckSwitch(_, at) => format!("ask the nodes about {}", at.0),
            Effect::Update(history, update) => match self.update.insert(update) {
                Update::NewHistory(new) => {
                    let at =
                        String::from_iter(new.branch.iter().map(|it| format!(" at {}", it.lsn)));
                    format!("end history {}{at}: {}", history.0, new.cause.clone()?)
                }
                Update::Promoted(identity) => format!("log timeline {}", identity.timeline),
                other => format!("log {other:?}"),
            },
            Effect::Attach { history, reset_slot } => {
                format!(
                    "attach in history {}{}",
                    history.0,
                    if reset_slot { ", to a new slot" } else { "" }
                )
            }
            Effect::Streaming(Track(_)) => return None,
            Effect::Streaming(Announce(pb::FeedTables {
                tracked,
                held,
                unobserved,
                layouts,
                ..
            })) => {
                let flowing = Vec::from_iter(tracked.iter().map(|tracked| tracked.table));
                let unobserved = String::from_iter(unobserved.values().map(intervals));
                let layouts = String::from_iter(layouts.values().map(breaks));
                format!("announce tables {flowing:?}, held at {held:?}{unobserved}{layouts}")
            }
            Effect::Streaming(OpenFeed(_)) => "open the feed".into(),
            Effect::Streaming(Preview(preview)) => format!("preview after {}", preview.after),
            Effect::Streaming(Append(append)) => format!("append through {}", append.through.0),
            Effect::Streaming(Acknowledge(positions)) => {
                format!("acknowledge {}", positions.acknowledged.0)
            }
            Effect::Streaming(AnswerBarrier(answer)) => {
                format!("answer the barrier with {}", answer.version?.lsn)
            }
            Effect::Streaming(RegisterTables(plan)) => {
                let changes = plan.into_changes(&self.source).now_or_never()?.unwrap();
                let reseed = changes.put[0].reseed.clone();
                let unobserved =
                    String::from_iter(changes.put[0].unobserved.as_ref().map(intervals));
                let layout = String::from_iter(changes.put[0].layout.as_ref().map(breaks));
                self.update = Some(Update::Tables(changes));
                reseed.map_or(format!("register its description{unobserved}{layout}"), |it| {
                    format!("register a seed: {}", it.detail)
                })
            }
            Effect::Streaming(SaveCheckpoint(checkpoint)) => {
                self.update = Some(Update::Checkpoint(checkpoint.clone()));
                format!(
                    "save a checkpoint at {}, judged through {}",
                    checkpoint.through, checkpoint.judged_through
                )
            }
            Effect::Streaming(other) => format!("{other:?}"),
            other => format!("{other:?}"),
        })
    }
}

#[test]
fn the_reader_does_as_its_scripts_say() {
    datadriven::walk("src/reader/testdata", |file| {
        let mut script = Script::new(false);
        file.run(|case| script.run(case));
    });
}
