//! Performs the reader's effects, and brings it events.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{AbortHandle, BoxFuture, OptionFuture, abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use watchd_net::cluster::{CALL_TIMEOUT, Link};
use watchd_net::{Backoff, clock};
use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{History, TableId, Topology, pb};
use watchd_source::{
    Attached, BarrierKind, Catalog, ChangeStream, Claim, Claimant, Connection, Continuity,
    Disputes, Result, Session, Source, SourceError, Spill,
};

use super::comparisons::Comparisons;
use super::contact::SourceContact;
use super::events::{Effect, Event, StreamingEffect, StreamingEvent};
use super::lifecycle::{Reader, ReaderSettings};
use super::promotion;
use super::role::{BARRIERS_WAITING_MAX, BarrierRequest, CurrentRole, OpenFeed, Role};
use crate::comparison::Comparer;
use crate::feed::Feed;
use crate::lease::Leases;

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(50);
/// A failover waits this long for the reader, at most.
const RETRY_PAUSE_MAX: Duration = Duration::from_millis(500);
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(2);
/// Judging more tables than this can take long enough to delay the lease's renewal.
const QUICK_TABLES_MAX: usize = 64;
/// Subscribers wait beyond this.
const EVENTS_WAITING_MAX: usize = 256;

pub struct Driver {
    reader: Reader,
    source: Arc<dyn Source>,
    link: Arc<Link>,
    comparisons: Arc<Comparisons>,
    current: Arc<CurrentRole>,
    spill_dir: PathBuf,
    backoff: Backoff,
    /// The effects that are under way.
    calls: FuturesUnordered<BoxFuture<'static, Result<Answer>>>,
    connection: Option<Box<dyn Connection>>,
    attachment: Option<Attachment>,
    /// The last connection's. A checkpoint makes no revision, so the topology's may be far older.
    resume_token: Option<(History, Bytes)>,
}

/// What a call returns: the reader's event, and what only the driver needs.
enum Answer {
    Event(Event),
    Connected(Continuity, Box<dyn Connection>),
    Attached(History, Attached, Arc<Spill>),
    Sampled(u64, Catalog),
    Nothing,
}

impl From<StreamingEvent> for Answer {
    fn from(event: StreamingEvent) -> Self {
        Self::Event(Event::Streaming(event))
    }
}

/// All that lasts for one stream.
struct Attachment {
    stream: Box<dyn ChangeStream>,
    session: Arc<dyn Session>,
    open: OpenFeed,
    events: mpsc::Receiver<Event>,
    barrier_requests: mpsc::Receiver<BarrierRequest>,
    /// Those who were waiting when the barrier under way began.
    barrier_callers: Vec<BarrierRequest>,
    comparisons: BTreeMap<TableId, AbortHandle>,
    /// What the stream has just answered to [`StreamingEffect::Track`].
    disputed: Disputes,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.open.feed.close();
    }
}

impl Attachment {
    /// Cancel-safe.
    async fn next(&mut self, reader: &Reader, role: &CurrentRole) -> Event {
        let callers = &mut self.barrier_callers;
        tokio::select! {
            Some(event) = self.events.recv() => event,
            read = self.stream.next(), if reader.wants_stream() => {
                role.expect().health().streamed_at = Instant::now();
                read.map_or_else(Event::Failed, |read| Event::Streaming(StreamingEvent::Stream(read)))
            }
            _ = self.barrier_requests.recv_many(callers, BARRIERS_WAITING_MAX), if reader.wants_barrier() => {
                role.expect().health().barrier_began_at = Some(Instant::now());
                Event::Streaming(one_barrier_for(callers))
            }
        }
    }
}

fn one_barrier_for(waiting: &[BarrierRequest]) -> StreamingEvent {
    let requests = || waiting.iter().map(|(request, _)| request);
    let callers = requests().flat_map(|it| it.other_callers.iter().chain([&it.caller])).copied();
    let may_sample = requests().all(|request| request.may_sample);
    StreamingEvent::BarrierRequested {
        callers: BTreeSet::from_iter(callers).into_iter().collect(),
        kind: if may_sample { BarrierKind::Sample } else { BarrierKind::Commit },
    }
}

impl Driver {
    pub fn new(
        settings: ReaderSettings,
        source: Arc<dyn Source>,
        link: Arc<Link>,
        comparer: Comparer,
        current: Arc<CurrentRole>,
        spill_dir: PathBuf,
    ) -> Self {
        Self {
            reader: Reader::new(settings, source.fingerprint_decoder()),
            source,
            link,
            comparisons: Arc::new(Comparisons::new(comparer)),
            current,
            spill_dir,
            backoff: Backoff::new(RETRY_PAUSE_MIN, RETRY_PAUSE_MAX),
            calls: FuturesUnordered::new(),
            connection: None,
            attachment: None,
            resume_token: None,
        }
    }

    pub async fn run(mut self, mut leases: Leases) -> anyhow::Result<Infallible> {
        let mut topologies = self.link.topologies();
        topologies.mark_changed();
        loop {
            let timer = self.reader.deadline().map(|at| tokio::time::sleep(at.since(clock::now())));
            let attached = self.attachment.as_mut().map(|it| it.next(&self.reader, &self.current));
            let answer = tokio::select! {
                _ = topologies.changed() => Ok(Answer::Event(Event::Topology(topologies.borrow_and_update().clone()))),
                (session, lease) = leases.next() => Ok(Answer::Event(Event::Session(session, lease))),
                Some(()) = OptionFuture::from(timer) => Ok(Answer::Event(Event::Timer)),
                Some(event) = OptionFuture::from(attached) => Ok(Answer::Event(event)),
                Some(answer) = self.calls.next() => answer,
            };
            let event = match answer {
                Err(error) => Event::Failed(error),
                Ok(Answer::Event(event)) => event,
                Ok(Answer::Nothing) => continue,
                Ok(Answer::Sampled(id, catalog)) => {
                    self.flush_barrier(id);
                    Event::Streaming(StreamingEvent::BarrierWritten(catalog))
                }
                Ok(Answer::Connected(continuity, connection)) => {
                    self.current.expect().note_answer();
                    self.connection = Some(connection);
                    Event::Connected(continuity)
                }
                Ok(Answer::Attached(history, attached, spill)) => {
                    self.start_feed(history, attached, spill)
                }
            };
            self.handle(event);
        }
    }

    fn handle(&mut self, mut event: Event) {
        // However the stream ends, a fork that a node has shown must end the history.
        if matches!(event, Event::Failed(_))
            && let Some(cause) = self.attachment.as_ref().and_then(|it| it.open.feed.fork())
        {
            event = Event::Failed(SourceError::HistoryLost(cause));
        }
        let is_slow = matches!(
            &event,
            Event::Streaming(StreamingEvent::CatalogRead(catalog) | StreamingEvent::BarrierWritten(catalog))
                if catalog.tables.len() > QUICK_TABLES_MAX && !self.reader.has_judged(catalog)
        );
        let decide = || self.reader.handle(clock::now(), event);
        let effects = if is_slow { block_in_place(decide) } else { decide() };
        if let Err(error) = effects.into_iter().try_for_each(|effect| self.perform(effect)) {
            self.handle(Event::Failed(error));
        }
        let disputed = self.attachment.as_mut().map(|it| std::mem::take(&mut it.disputed));
        if let Some(tables) = disputed.filter(|tables| !tables.is_empty()) {
            self.handle(Event::Streaming(StreamingEvent::Disputed(tables)));
        }
    }

    fn call(&self, call: impl Future<Output = Result<Answer>> + Send + 'static) {
        self.calls.push(call.boxed());
    }

    fn flush_barrier(&self, id: u64) {
        let session = self.attachment.as_ref().expect("the reader has attached").session.clone();
        let role = self.current.expect();
        self.call(async move {
            let flushed = session.flush_barrier(id).await;
            flushed.inspect_err(|error| role.note_barrier(Some(error)))?;
            Ok(Answer::Nothing)
        });
    }

    fn claim(&self, topology: &Topology) -> Claim {
        let mut claim = Claim::new(topology, self.current.expect());
        if let Some((_, token)) = self.resume_token.as_ref().filter(|it| it.0 == topology.history())
        {
            claim.resume_token = token.clone();
        }
        claim
    }

    fn perform(&mut self, effect: Effect) -> Result<()> {
        let source = self.source.clone();
        match effect {
            Effect::Streaming(effect) => return self.perform_streaming(effect),
            Effect::TakeRole(epoch, lease) => {
                let role = Role::new(epoch, lease, self.link.clone(), source.budget_bytes());
                self.current.set(Some(Arc::new(role)));
                self.resume_token = None;
                self.backoff.reset();
            }
            Effect::Resign => self.current.set(None),
            Effect::Disconnect => self.disconnect(),
            Effect::Report(problem) => self.current.expect().set_problem(problem),
            Effect::BackOff => {
                let pause = tokio::time::sleep(self.backoff.next_pause());
                self.call(pause.map(|()| Ok(Answer::Event(Event::BackedOff))));
            }
            Effect::MeasureBacklog => {
                let claim = self.claim(&self.link.topology());
                let role = self.current.expect();
                self.call(async move {
                    let backlog = best_effort(source.backlog(claim)).await.flatten();
                    backlog.inspect(|backlog| role.note_log(backlog.end, backlog.retained_bytes));
                    Ok(Answer::Event(Event::Backlog(backlog)))
                });
            }
            Effect::DiscardBacklog => {
                let claim = self.claim(&self.link.topology());
                self.call(async move {
                    best_effort(source.discard_backlog(claim)).await;
                    Ok(Answer::Event(Event::Backlog(None)))
                });
            }
            Effect::Connect(topology) => {
                self.current.expect().note_reattachment();
                let claim = self.claim(&topology);
                self.call(async move {
                    let (continuity, connection) = source.connect(claim).await?;
                    Ok(Answer::Connected(continuity, connection))
                });
            }
            Effect::CheckSwitch(topology, switch_point) => {
                let link = self.link.clone();
                self.call(async move {
                    let answers = promotion::ask_nodes(&link, &topology, switch_point).await;
                    Ok(Answer::Event(Event::SwitchChecked(answers)))
                });
            }
            Effect::Update(history, update) => {
                let updated = self.updater(history).update(update);
                self.call(async move { Ok(Answer::Event(Event::Updated(updated.await?))) });
            }
            Effect::Confirm(history) => {
                let confirmed = self.updater(history).confirm();
                self.call(async move { Ok(Answer::Event(Event::Updated(confirmed.await?))) });
            }
            Effect::Attach { history, reset_slot } => {
                let mut connection = self.connection.take().expect("the reader has connected");
                let spill = Spill::new(&self.spill_dir);
                self.call(async move {
                    if reset_slot {
                        connection.reset_slot().await?;
                    }
                    Ok(Answer::Attached(history, connection.attach(spill.clone()).await?, spill))
                });
            }
            Effect::Detach => {
                let claim = self.claim(&self.link.topology());
                self.call(async move {
                    source.detach(claim).await.map(|()| Answer::Event(Event::Detached))
                });
            }
        }
        Ok(())
    }

    fn disconnect(&mut self) {
        self.calls.clear();
        self.connection = None;
        let Some(attachment) = self.attachment.take() else { return };
        let feed = &attachment.open.feed;
        self.resume_token = Some((feed.history, attachment.session.resume_token()));
        let role = self.current.expect();
        let mut health = role.health();
        health.spill_failed_at = feed.spill_failed().then(|| (feed.history, feed.head()));
        health.barrier_began_at = None;
        health.comparisons.clear();
    }

    fn start_feed(&mut self, history: History, attached: Attached, spill: Arc<Spill>) -> Event {
        let Attached { floor, end, run, stream, session } = attached;
        let feed = Arc::new(Feed::new(rand::random(), history, run, floor, end, spill));
        let (event_sender, events) = mpsc::channel(EVENTS_WAITING_MAX);
        let (barriers, barrier_requests) = mpsc::channel(BARRIERS_WAITING_MAX);
        self.call(keep_session(session.clone(), self.current.expect()));
        self.attachment = Some(Attachment {
            stream,
            open: OpenFeed {
                session: Arc::downgrade(&session),
                feed,
                checkpoint: Default::default(),
                compared: Arc::default(),
                events: event_sender,
                barriers,
            },
            session,
            events,
            barrier_requests,
            barrier_callers: Vec::new(),
            comparisons: BTreeMap::new(),
            disputed: Disputes::new(),
        });
        Event::Attached { floor, run }
    }

    fn perform_streaming(&mut self, effect: StreamingEffect) -> Result<()> {
        let attachment = self.attachment.as_mut().expect("the reader has attached");
        let session = attachment.session.clone();
        let feed = attachment.open.feed.clone();
        let role = self.current.expect();
        match effect {
            StreamingEffect::ReadCatalog(scope) => self.call(async move {
                // A preview goes out first, or the two would compete for a core.
                tokio::task::yield_now().await;
                Ok(StreamingEvent::CatalogRead(session.read_catalog(scope).await?).into())
            }),
            StreamingEffect::WriteBarrier(id, kind @ BarrierKind::Sample, scope) => {
                self.call(async move {
                    Ok(Answer::Sampled(id, session.write_barrier(id, kind, scope).await?))
                })
            }
            StreamingEffect::WriteBarrier(id, kind, scope) => self.call(async move {
                let written = session.write_barrier(id, kind, scope).await;
                role.note_barrier(written.as_ref().err());
                Ok(StreamingEvent::BarrierWritten(written?).into())
            }),
            StreamingEffect::Track(tables) => {
                attachment.disputed = attachment.stream.track(&tables)?
            }
            StreamingEffect::SkipMisfit => attachment.stream.skip_misfit(),
            StreamingEffect::Announce(tables) => feed.announce(tables),
            StreamingEffect::OpenFeed(checkpoint) => {
                tracing::info!(floor = %feed.head(), "the reader is streaming");
                self.backoff.reset();
                role.health().streamed_at = Instant::now();
                role.open_feed(OpenFeed {
                    checkpoint: checkpoint.clone(),
                    ..attachment.open.clone()
                });
                self.call(async move {
                    role.retry_barrier().await;
                    Ok(Answer::Nothing)
                });
                self.call(async move {
                    feed.compare_checkpoint(&checkpoint).await?;
                    Ok(StreamingEvent::CheckpointAgrees.into())
                });
            }
            StreamingEffect::Preview(preview) => feed.preview(preview),
            StreamingEffect::Append(append) => feed.append(append)?,
            StreamingEffect::Acknowledge(positions) => {
                feed.trim(positions.acknowledged);
                session.acknowledge(positions);
            }
            StreamingEffect::AnswerBarrier(response) => {
                for (_, caller) in attachment.barrier_callers.drain(..) {
                    _ = caller.send(response.clone());
                }
                role.health().barrier_began_at = None;
            }
            StreamingEffect::Compare(table, pending) => {
                let comparisons = self.comparisons.clone();
                let (compared, handle) = abortable(async move {
                    StreamingEvent::Compared(table, comparisons.run(&role, table, pending).await)
                });
                attachment.comparisons.insert(table, handle);
                self.call(compared.map(|event| Ok(event.map_or(Answer::Nothing, Answer::from))));
            }
            StreamingEffect::CancelComparison(table) => {
                attachment.comparisons.remove(&table).inspect(AbortHandle::abort);
                role.health().comparisons.remove(&table);
            }
            StreamingEffect::RegisterTables(plan) => {
                let known = self.link.topology();
                for (name, problem) in &plan.refused {
                    if known.refused.get(name) != Some(problem) {
                        tracing::warn!(table = %name, "it cannot be watched: {problem}");
                    }
                }
                let source = self.source.clone();
                let updater = self.updater(feed.history);
                self.call(async move {
                    let changes = plan.into_changes(&*source).await?;
                    let updated =
                        updater.update(Update::Tables(changes)).await.inspect_err(|error| {
                            tracing::warn!("the tables could not be registered: {error}")
                        });
                    Ok(StreamingEvent::TablesRegistered(updated.ok().map(|it| it.revision)).into())
                });
            }
            StreamingEffect::SaveCheckpoint(checkpoint) => {
                let checkpoint = pb::Checkpoint { earlier_runs: feed.earlier_runs(), ..checkpoint };
                let saved = self.updater(feed.history).update(Update::Checkpoint(checkpoint));
                self.call(async move {
                    Ok(StreamingEvent::CheckpointSaved { is_saved: saved.await.is_ok() }.into())
                });
            }
        }
        Ok(())
    }

    fn updater(&self, history: History) -> Updater {
        let request = pb::UpdateSourceRequest {
            reader_epoch: self.current.expect().epoch.0,
            history: history.0,
            update: None,
            resume_token: self
                .attachment
                .as_ref()
                .map(|it| it.session.resume_token())
                .unwrap_or_default(),
        };
        Updater { link: self.link.clone(), request }
    }
}

/// A change to the topology, fenced by the reader's epoch and its history.
struct Updater {
    link: Arc<Link>,
    request: pb::UpdateSourceRequest,
}

impl Updater {
    /// Returns a topology that shows the update.
    async fn update(self, update: Update) -> Result<Arc<Topology>> {
        self.send(&pb::UpdateSourceRequest { update: Some(update), ..self.request.clone() }).await
    }

    async fn confirm(self) -> Result<Arc<Topology>> {
        self.send(&pb::UpdateSourceRequest { resume_token: Bytes::new(), ..self.request.clone() })
            .await
    }

    async fn send(&self, request: &pb::UpdateSourceRequest) -> Result<Arc<Topology>> {
        let call = self.link.call_leader(CALL_TIMEOUT, |mut leader| async move {
            leader.update_source(request.clone()).await
        });
        let updated = call.await.map_err(|status| SourceError::unavailable(status.message()))?;
        Ok(self.link.topology_from(updated.revision).await)
    }
}

/// Keeps the connection open, and the source's status fresh, until either fails.
async fn keep_session(session: Arc<dyn Session>, role: Arc<Role>) -> Result<Answer> {
    let measure = async {
        loop {
            let status = session.status().await?;
            role.note_log(status.end, status.retained_bytes);
            role.health().source.conditions = status.conditions;
            role.health().contact = SourceContact::new(Instant::now());
            tokio::time::sleep(STATUS_INTERVAL).await;
        }
    };
    tokio::select! {
        failed = measure => failed,
        error = session.keep_alive() => Err(error),
    }
}

async fn best_effort<T>(call: impl Future<Output = Result<T>>) -> Option<T> {
    let result = tokio::time::timeout(BACKLOG_TIMEOUT, call).await.ok()?;
    result.inspect_err(|error| tracing::debug!("the WAL budget cannot be kept: {error}")).ok()
}
