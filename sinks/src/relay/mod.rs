//! `watchd relay`: each insert into an outbox becomes a message, in commit order and at least once.

mod backlog;
mod bookmark;
mod dead_letters;
mod delivery;
mod message;
mod moves;
mod nats;
mod settings;
mod webhook;

use std::sync::Arc;

use watchd_proto::{Key, planted, time_of};
use watchd_sdk::sink::{Claim, Ledger, Sink, SinkError, Start};
use watchd_sdk::{Cause, Change, Client, Cursor, Event, Signal, Version};

use self::backlog::{Backlog, from_source};
use self::bookmark::{Bookmark, State};
pub use self::dead_letters::DeadLetterTable;
use self::delivery::Publisher;
pub use self::message::Columns;
use self::message::{Layout, Message, Place};
use self::moves::Moves;
use self::nats::{Bucket, Nats};
use self::settings::Address;
pub use self::settings::{Destination, Origin, Settings};
use self::webhook::Webhook;
use crate::database::Store;
use crate::stop;

/// A restart repeats what was sent since the last commit, and a webhook is slow.
const WEBHOOK_BATCH: usize = 64;
const NATS_BATCH: usize = 2048;

/// What a relay sends first, once it has its cursor.
#[derive(Clone, Copy, PartialEq)]
enum Beginning {
    NewBacklog,
    ResumedBacklog,
    Events,
}

impl Beginning {
    fn resumed(has_backlog: bool) -> Self {
        if has_backlog { Self::ResumedBacklog } else { Self::Events }
    }
}

pub struct RelaySink {
    settings: Arc<Settings>,
    links: Option<(Publisher, Bookmark)>,
    layout: Option<Layout>,
    /// Stands for the source database, in ids.
    source: u64,
    moves: Moves,
    /// With whether the backlog was still to be sent.
    committed: Option<(Cursor, bool)>,
    /// How far this value has got, so that its own retries repeat nothing that was taken.
    sent_event: Option<(Version, u64)>,
    sent_backlog: Option<Key>,
    /// Only with the planted bug: what waits for its cursor to be stored.
    postponed: Vec<Signal>,
}

impl RelaySink {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            links: None,
            layout: None,
            source: 0,
            moves: Moves::default(),
            committed: None,
            sent_event: None,
            sent_backlog: None,
            postponed: Vec::new(),
        }
    }

    async fn links(&mut self) -> Result<&mut (Publisher, Bookmark), SinkError> {
        let Settings { name, origin, destination, .. } = &*self.settings;
        let absent = match &mut self.links {
            Some(links) => return Ok(links),
            absent => absent,
        };
        let (publisher, bucket) = match &destination.address {
            Address::Nats(servers) => {
                let client = servers.connect().await?;
                let nats = Nats::new(client.clone(), matches!(origin, Origin::Archive { .. }));
                (Publisher::Nats(Box::new(nats)), Some(Bucket::new(client, name)))
            }
            Address::Webhook(endpoint) => {
                (Publisher::Webhook(Webhook::new(endpoint.clone())), None)
            }
        };
        let bookmark = match (origin, bucket) {
            (Origin::Archive { .. }, _) => Bookmark::Memory(Ledger::default()),
            (Origin::Cluster { cursor: Some(url), .. }, _) => {
                Bookmark::Database(Store::new(url, name, "relay"))
            }
            (_, bucket) => {
                Bookmark::Bucket(bucket.ok_or_else(|| stop("a webhook needs --cursor-store"))?)
            }
        };
        Ok(absent.insert((publisher, bookmark)))
    }

    /// Two relays that shared a cursor would each miss what the other sent.
    fn check_destination(&self, state: &State) -> Result<(), SinkError> {
        let Settings { name, origin, destination, .. } = &*self.settings;
        let Origin::Cluster { cursor, is_named: false, .. } = origin else { return Ok(()) };
        // A bucket is beside the messages, under whichever of its servers' URLs.
        let is_elsewhere = cursor.is_some()
            && !state.destination.is_empty()
            && state.destination != destination.digest;
        if is_elsewhere || state.sender.as_ref().is_some_and(|it| *it != self.settings.sender()) {
            return Err(stop(format!(
                "the cursor of {name} is that of a relay into another URL, as another user, or from \
                 other columns: pass --name {name} to go on from it, or another --name to start a \
                 second relay"
            )));
        }
        Ok(())
    }

    async fn store(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
        backlog: bool,
    ) -> Result<(), SinkError> {
        let sent = self.sent_backlog.clone().filter(|_| backlog);
        let destination = self.settings.destination.digest.clone();
        let state = State { backlog, sent, destination, sender: Some(self.settings.sender()) };
        let (publisher, bookmark) = self.links().await?;
        bookmark.commit(claim, cursor, &state).await?;
        bookmark.replicate(publisher.replicas()).await;
        self.committed = Some((cursor.clone(), backlog));
        Ok(())
    }

    /// Where to go on from when the store has no cursor. A replay has no such place.
    async fn recover_cursor(&mut self) -> Result<Option<(Cursor, Beginning)>, SinkError> {
        let Settings { name, table, origin, .. } = &*self.settings;
        if let Some((cursor, backlog)) = self.committed.clone() {
            tracing::warn!("the cursor of {name} has been lost: storing it again");
            return Ok(Some((cursor, Beginning::resumed(backlog))));
        }
        let Origin::Cluster { record, .. } = origin else { return Ok(None) };
        let (cursor, beginning) = match record.start().await.map_err(from_source)? {
            Start::First(cursor) => {
                let table = table.name();
                tracing::info!("{name} is new: starting with the rows that are in {table}");
                return Ok(Some((cursor, Beginning::NewBacklog)));
            }
            Start::Begun(cursor) => (cursor, Beginning::ResumedBacklog),
            Start::Committed(cursor) => (cursor, Beginning::Events),
        };
        tracing::warn!(
            "{name} has run before, but its cursor store has no cursor: going on from version {}, \
             which the cluster remembers",
            cursor.version()
        );
        Ok(Some((cursor, beginning)))
    }

    async fn meet_gap(&mut self, cause: &Cause) -> Result<(), SinkError> {
        let Settings { table, origin, accepts_gaps, .. } = &*self.settings;
        let now = match origin {
            Origin::Cluster { client, .. } => {
                let now = client.cursor_at([table.name().to_string()], time_of(i64::MAX)).await;
                match now {
                    Err(error) if *accepts_gaps => return Err(from_source(error)),
                    now => now.ok(),
                }
            }
            Origin::Archive { .. } if cause.reason == "initial" => return Ok(()),
            Origin::Archive { .. } => None,
        };
        // The gap may be that another database has become the source.
        self.source = now.as_ref().map_or(self.source, Cursor::source);
        self.accept_loss(&format!(
            "the inserts into {}{}{} are missing ({}: {})",
            table.name(),
            self.committed
                .as_ref()
                .map_or(String::new(), |(at, _)| format!(" after version {}", at.version())),
            now.map(|now| format!(", up to {} at most,", now.version())).unwrap_or_default(),
            cause.reason,
            cause.detail
        ))
    }

    fn accept_loss(&self, loss: &str) -> Result<(), SinkError> {
        if !self.settings.accepts_gaps {
            return Err(stop(format!(
                "{loss}. Pass --on-gap continue to send the rows that are in the table now, and go on. \
                 Those that were sent as inserts come again, under other ids unless there is an --id-column"
            )));
        }
        tracing::warn!("{loss}: sending the rows that remain");
        Ok(())
    }

    async fn send_backlog(
        &mut self,
        client: &Client,
        claim: &Claim,
        cursor: &Cursor,
        beginning: Beginning,
    ) -> Result<(), SinkError> {
        let sent = self.sent_backlog.clone();
        let mut backlog = Backlog::open(client, &self.settings, cursor, sent).await?;
        if let Some(cause) = &backlog.gap {
            self.meet_gap(cause).await?;
        }
        // A row that goes before the table is first read is like one that went before the start.
        if backlog.has_lost_rows() && beginning == Beginning::ResumedBacklog {
            self.accept_loss(&format!(
                "rows that were in {} at the relay's first start have been deleted, and may not \
                 have been sent",
                self.settings.table.name()
            ))?;
        }
        loop {
            let page = backlog.page().await?;
            if page.is_empty() {
                return Ok(());
            }
            let messages =
                Vec::from_iter(page.iter().map(|(key, row)| {
                    backlog.layout.message(self.source, row, Place::Table(&key.0))
                }));
            let mut taken = 0;
            let outcome = self.deliver(&messages, &mut taken).await;
            if let Some((key, _)) = page[..taken].last() {
                self.sent_backlog = Some(key.clone());
            }
            // So that an heir goes on from here.
            outcome.and(self.store(claim, cursor, true).await)?;
        }
    }

    async fn deliver(
        &mut self,
        messages: &[Message<'_>],
        taken: &mut usize,
    ) -> Result<(), SinkError> {
        let settings = self.settings.clone();
        self.links().await?.0.deliver(&settings, messages, taken).await
    }

    /// The messages among `signals` that this value has not sent.
    fn messages<'a>(&mut self, signals: &'a [Signal]) -> Result<Vec<Message<'a>>, SinkError> {
        let mut messages = Vec::new();
        for signal in signals {
            match (signal, &self.layout) {
                (Signal::Schema(table), _) => self.layout = Some(self.settings.layout(table)?),
                (Signal::Row(_) | Signal::Event(_), None) => {
                    return Err(stop("a row came before its table's columns"));
                }
                (Signal::Row(record), Some(layout)) => {
                    let place = Place::Table(record.encoded_key());
                    messages.push(layout.message(self.source, &record.row, place));
                }
                (Signal::Event(event), Some(layout)) => {
                    let Event { change, version, ordinal, .. } = event;
                    let is_sent = self.sent_event.is_some_and(|sent| (*version, *ordinal) <= sent);
                    match (self.moves.observe(event, layout), change) {
                        _ if is_sent => {}
                        (Some(delete), _) if delete.is_rekeyed() => {}
                        (Some(delete), _) => tracing::info!(
                            "the row of {} with key {:?} moved to another partition at version {version}, and is not sent again",
                            self.settings.table.name(),
                            delete.row.key()
                        ),
                        (None, Change::Insert(record)) => {
                            let place = Place::Event(*version, *ordinal);
                            messages.push(layout.message(self.source, &record.row, place));
                        }
                        (None, _) => {}
                    }
                }
                _ => {}
            }
        }
        Ok(messages)
    }

    async fn send(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        let messages = self.messages(signals)?;
        let mut taken = 0;
        let outcome = self.deliver(&messages, &mut taken).await;
        self.sent_event =
            messages[..taken].iter().rev().find_map(Message::position).or(self.sent_event);
        outcome
    }
}

impl Sink for RelaySink {
    fn batch_size(&self) -> usize {
        match self.settings.destination.address {
            Address::Nats(_) => NATS_BATCH,
            Address::Webhook(_) => WEBHOOK_BATCH,
        }
    }

    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        let (mut ledger, state) = self.links().await?.1.read().await?;
        self.check_destination(&state)?;
        if state.backlog {
            ledger.forget();
        }
        Ok(ledger)
    }

    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        let settings = self.settings.clone();
        if let (Some(table), None) = (&settings.dead_letters, &self.committed) {
            // So that a mistake shows now, and not at the first rejection.
            table.open().await?;
        }
        let (mut ledger, state) = self.links().await?.1.claim(claim).await?;
        self.check_destination(&state)?;
        self.sent_backlog = self.sent_backlog.take().max(state.sent);
        let mut start = (ledger.entries()[0].cursor.clone())
            .map(|cursor| (cursor, Beginning::resumed(state.backlog)));
        if start.is_none() {
            start = self.recover_cursor().await?;
            if let Some((cursor, beginning)) = &start {
                self.store(claim, cursor, *beginning != Beginning::Events).await?;
                ledger.advance(claim, cursor)?;
            }
        }
        if let Origin::Archive { end } = &settings.origin {
            self.source = end.source();
        }
        let Some((cursor, beginning)) = start else { return Ok(ledger) };
        self.committed = Some((cursor.clone(), beginning != Beginning::Events));
        if let Origin::Cluster { client, .. } = &settings.origin {
            self.source = cursor.source();
            if beginning != Beginning::Events {
                self.send_backlog(client, claim, &cursor, beginning).await?;
                self.store(claim, &cursor, false).await?;
            }
        }
        Ok(ledger)
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        for run in signals.chunk_by(|_, next| !matches!(next, Signal::Resync(..))) {
            if let Signal::Resync(_, cause) = &run[0] {
                self.meet_gap(cause).await?;
            }
            if planted!(EarlyCursor) {
                self.postponed.extend_from_slice(run);
                continue;
            }
            self.send(run).await?;
        }
        Ok(())
    }

    async fn commit(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        self.store(claim, cursor, false).await?;
        if planted!(EarlyCursor) {
            let postponed = std::mem::take(&mut self.postponed);
            self.send(&postponed).await?;
        }
        Ok(())
    }
}
