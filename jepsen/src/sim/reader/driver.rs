//! Performs a reader's effects as the node's own driver does, but with delays that the seed picks.

use std::sync::Arc;

use futures::FutureExt;
use rand::RngExt;
use watchd_node::feed::{Feed, ResumeCheck};
use watchd_node::reader::{
    Effect, Event as ReaderEvent, Reader, ReaderSettings, StreamingEffect, StreamingEvent,
};
use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{Epoch, History, Lease, Lsn, Moment, Topology, pb};
use watchd_source::memory::MemorySource;
use watchd_source::{
    BarrierKind, ChangeStream, Claim, Claimant, Connection, Result, Session, Source,
};

use super::event::{Call, Event};
use crate::sim::event_queue::EventQueue;

pub struct Driver {
    reader: Reader,
    source: MemorySource,
    pub call: Call,
    pub role: Option<(Epoch, Arc<Lease>)>,
    connection: Option<Box<dyn Connection>>,
    attachment: Option<Attachment>,
    /// The answer to the last barrier, until the world has judged it.
    pub barrier: Option<pb::BarrierResponse>,
}

struct Attachment {
    stream: Box<dyn ChangeStream>,
    session: Arc<dyn Session>,
    feed: Arc<Feed>,
    /// Once nodes may subscribe.
    checkpoint: Option<pb::Checkpoint>,
}

struct HasLease(bool);

impl Claimant for HasLease {
    fn has_lease(&self) -> bool {
        self.0
    }

    fn note_answer(&self) {}

    fn note_wait(&self, _: String) {}
}

pub fn moment(queue: &EventQueue<Event>) -> Moment {
    Moment(1 << 40).plus(queue.now)
}

fn at_once<T>(call: impl Future<Output = T>) -> T {
    call.now_or_never().expect("the source in memory does not wait")
}

fn delay(queue: &mut EventQueue<Event>, event: Event) {
    let is_slow = queue.random.random_bool(0.03);
    queue.within(if is_slow { 50..400 } else { 1..10 }, event);
}

impl Driver {
    pub fn new(call: Call, settings: ReaderSettings, source: MemorySource) -> Self {
        let reader = Reader::new(settings, source.fingerprint_decoder());
        Self { reader, source, call, role: None, connection: None, attachment: None, barrier: None }
    }

    /// The feed and the checkpoint to compare it with, if nodes may subscribe.
    pub fn feed(&self) -> Option<(&Arc<Feed>, &pb::Checkpoint)> {
        let attachment = self.attachment.as_ref()?;
        Some((&attachment.feed, attachment.checkpoint.as_ref()?))
    }

    pub fn handle(&mut self, queue: &mut EventQueue<Event>, event: ReaderEvent) {
        let effects = self.reader.handle(moment(queue), event);
        if let Err(error) = effects.into_iter().try_for_each(|effect| self.begin(queue, effect)) {
            self.handle(queue, ReaderEvent::Failed(error));
        }
    }

    pub fn poll(&mut self, queue: &mut EventQueue<Event>) {
        if self.reader.deadline().is_some_and(|at| at <= moment(queue)) {
            self.handle(queue, ReaderEvent::Timer);
        }
        let readable = self.attachment.as_mut().filter(|_| self.reader.wants_stream());
        if let Some(read) = readable.and_then(|it| it.stream.next().now_or_never()) {
            let streamed = |read| ReaderEvent::Streaming(StreamingEvent::Stream(read));
            self.handle(queue, read.map_or_else(ReaderEvent::Failed, streamed));
        }
    }

    /// Says whether it could.
    pub fn request_barrier(&mut self, kind: BarrierKind, queue: &mut EventQueue<Event>) -> bool {
        let is_possible = self.feed().is_some() && self.reader.wants_barrier();
        if is_possible {
            let requested = StreamingEvent::BarrierRequested { callers: Arc::default(), kind };
            self.handle(queue, ReaderEvent::Streaming(requested));
        }
        is_possible
    }

    fn attachment(&mut self) -> &mut Attachment {
        self.attachment.as_mut().expect("the reader has attached")
    }

    /// Does what takes no time, and sends the rest on its way.
    fn begin(&mut self, queue: &mut EventQueue<Event>, effect: Effect) -> Result<()> {
        use StreamingEffect::*;
        match effect {
            Effect::TakeRole(epoch, lease) => self.role = Some((epoch, lease)),
            Effect::Resign => self.role = None,
            Effect::Disconnect => {
                self.call.connection += 1;
                self.connection = None;
                self.attachment.take().inspect(|attachment| attachment.feed.close());
            }
            Effect::Report(_) => {}
            Effect::BackOff => {
                queue.within(25..300, Event::Answer(self.call, ReaderEvent::BackedOff))
            }
            Effect::Update(history, update) => self.update(queue, history, Some(update)),
            Effect::Confirm(history) => self.update(queue, history, None),
            Effect::Streaming(Track(tables)) => _ = self.attachment().stream.track(&tables)?,
            Effect::Streaming(SkipMisfit) => self.attachment().stream.skip_misfit(),
            Effect::Streaming(Announce(tables)) => self.attachment().feed.announce(tables),
            Effect::Streaming(Preview(preview)) => self.attachment().feed.preview(preview),
            Effect::Streaming(Append(append)) => self.attachment().feed.append(append)?,
            Effect::Streaming(Acknowledge(positions)) => {
                self.attachment().feed.trim(positions.acknowledged);
                self.attachment().session.acknowledge(positions);
            }
            Effect::Streaming(AnswerBarrier(answer)) => self.barrier = Some(answer),
            Effect::Streaming(RegisterTables(plan)) => {
                let changes = at_once(plan.into_changes(&self.source))?;
                let history = self.attachment().feed.history;
                self.update(queue, history, Some(Update::Tables(changes)));
            }
            Effect::Streaming(SaveCheckpoint(checkpoint)) => {
                let history = self.attachment().feed.history;
                self.update(queue, history, Some(Update::Checkpoint(checkpoint)));
            }
            effect => {
                if let Effect::Streaming(OpenFeed(checkpoint)) = &effect {
                    self.attachment().checkpoint = Some(checkpoint.clone());
                }
                delay(queue, Event::Perform(self.call, effect));
            }
        }
        Ok(())
    }

    fn update(&self, queue: &mut EventQueue<Event>, history: History, update: Option<Update>) {
        let (epoch, _) = self.role.as_ref().expect("the reader has its role");
        let request = pb::UpdateSourceRequest {
            reader_epoch: epoch.0,
            history: history.0,
            update,
            resume_token: self
                .attachment
                .as_ref()
                .map(|it| it.session.resume_token())
                .unwrap_or_default(),
        };
        delay(queue, Event::Update(self.call, request));
    }

    pub fn perform(&mut self, queue: &mut EventQueue<Event>, effect: Effect, topology: &Topology) {
        let answer = self.try_perform(queue, &effect, topology);
        let event = match answer.unwrap_or_else(|error| Some(ReaderEvent::Failed(error))) {
            Some(answer) => Event::Answer(self.call, answer),
            None => return queue.within(20..100, Event::Perform(self.call, effect)),
        };
        delay(queue, event);
    }

    /// `None` if it must be tried again.
    fn try_perform(
        &mut self,
        queue: &mut EventQueue<Event>,
        effect: &Effect,
        topology: &Topology,
    ) -> Result<Option<ReaderEvent>> {
        let has_lease = self.role.as_ref().is_some_and(|(_, lease)| lease.is_valid(moment(queue)));
        let claim = |topology| Claim::new(topology, Arc::new(HasLease(has_lease)));
        Ok(Some(match effect {
            Effect::MeasureBacklog => {
                ReaderEvent::Backlog(at_once(self.source.backlog(claim(topology)))?)
            }
            Effect::Connect(known) => {
                let (continuity, connection) = at_once(self.source.connect(claim(known)))?;
                self.connection = Some(connection);
                ReaderEvent::Connected(continuity)
            }
            &Effect::Attach { history, reset_slot } => {
                let mut connection = self.connection.take().expect("the reader has connected");
                if reset_slot {
                    at_once(connection.reset_slot())?;
                }
                let spill = watchd_source::Spill::new(&std::env::temp_dir());
                let attached = at_once(connection.attach(spill.clone()))?;
                let id = queue.random.random();
                let feed =
                    Feed::new(id, history, attached.run, attached.floor, attached.end, spill);
                self.attachment = Some(Attachment {
                    stream: attached.stream,
                    session: attached.session,
                    feed: Arc::new(feed),
                    checkpoint: None,
                });
                ReaderEvent::Attached { floor: attached.floor, run: attached.run }
            }
            Effect::Streaming(effect) => {
                return Ok(self.perform_streaming(effect)?.map(ReaderEvent::Streaming));
            }
            other => unreachable!("nothing here leads to {other:?}"),
        }))
    }

    fn perform_streaming(&mut self, effect: &StreamingEffect) -> Result<Option<StreamingEvent>> {
        let Attachment { session, feed, .. } = self.attachment();
        Ok(match effect {
            StreamingEffect::ReadCatalog(scope) => {
                Some(StreamingEvent::CatalogRead(at_once(session.read_catalog(*scope))?))
            }
            StreamingEffect::WriteBarrier(id, kind, scope) => Some(StreamingEvent::BarrierWritten(
                at_once(session.write_barrier(*id, *kind, *scope))?,
            )),
            StreamingEffect::OpenFeed(checkpoint) => {
                let seen = checkpoint.last_commit.unwrap_or_default();
                let check = feed.check_resume(Lsn(checkpoint.through), seen)?;
                (check != ResumeCheck::Unproved).then_some(StreamingEvent::CheckpointAgrees)
            }
            other => unreachable!("{other:?} takes no time"),
        })
    }
}
