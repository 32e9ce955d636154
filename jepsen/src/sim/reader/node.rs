//! One simulated node: its session, its reader, and its subscription to whichever node reads.

use std::sync::Arc;
use std::time::Duration;

use watchd_node::feed::{Feed, FeedError, ResumeCheck, Subscription};
use watchd_node::reader::{Event as ReaderEvent, ReaderSettings, StreamingEvent};
use watchd_proto::{KeyRange, Lease, Lsn, SessionId, Span, Topology, Version, pb};
use watchd_source::memory::MemorySource;

use super::driver::Driver;
use super::event::Call;
use super::follower::Follower;

pub struct Node {
    pub name: String,
    pub driver: Driver,
    pub topology: Arc<Topology>,
    pub session: Option<(SessionId, Arc<Lease>)>,
    /// It hears no coordinator before this.
    pub cut_off_until: Duration,
    /// It takes in nothing from its feed before this.
    pub lags_until: Duration,
    pub store: Follower,
    /// What a crash leaves of the store.
    pub on_disk: Follower,
    pub subscription: Option<(Arc<Feed>, Subscription)>,
}

impl Node {
    pub fn start(
        call: Call,
        settings: ReaderSettings,
        source: MemorySource,
        on_disk: Follower,
    ) -> Self {
        Self {
            name: format!("node-{}", call.node),
            driver: Driver::new(call, settings, source),
            topology: Arc::default(),
            session: None,
            cut_off_until: Duration::ZERO,
            lags_until: Duration::ZERO,
            store: on_disk.clone(),
            on_disk,
            subscription: None,
        }
    }

    /// Subscribes, if the replay can tell by now whether it continues this node.
    pub fn subscribe(
        &mut self,
        feed: &Arc<Feed>,
        checkpoint: pb::Checkpoint,
    ) -> Result<(), FeedError> {
        let Follower { history, frontier, last_commit, .. } = self.store;
        let seen = checkpoint.last_commit.unwrap_or_default();
        if history != feed.history
            || feed.check_resume(Lsn(checkpoint.through), seen)? == ResumeCheck::Unproved
        {
            return Ok(());
        }
        let continues = match feed.check_resume(frontier, last_commit)? {
            ResumeCheck::Unproved => return Ok(()),
            check => check == ResumeCheck::Continues,
        };
        let span =
            |table: &watchd_proto::Table| Span { table: table.id, keys: KeyRange::default() };
        let subscribe = pb::Subscribe {
            reads_layouts: true,
            after: Some(Version { history, lsn: frontier }.into()),
            spans: self.topology.tables.values().map(|table| span(table).into()).collect(),
            ..Default::default()
        };
        let (subscription, first) = Subscription::start(feed, &subscribe, continues);
        self.store.apply(first);
        self.subscription = Some((feed.clone(), subscription));
        Ok(())
    }

    pub fn take_in_feed(&mut self) {
        let Some((feed, subscription)) = &mut self.subscription else { return };
        match subscription.poll(feed, false) {
            Ok(messages) => messages.into_iter().for_each(|message| self.store.apply(message)),
            Err(_) => self.subscription = None,
        }
    }

    /// Returns what to tell the reader.
    pub fn sync(&mut self) -> ReaderEvent {
        self.on_disk = self.store.clone();
        let durable = self.store.frontier;
        ReaderEvent::Streaming(StreamingEvent::NodeAgrees { node: self.name.clone(), durable })
    }
}
