//! `watchd relay`: each insert into an outbox becomes a message, in commit order and at least once.
//! A broker that commits the cursor with the messages gets each exactly once.

mod backlog;
mod broker;
mod cursor_store;
mod dead_letters;
mod delivery;
pub(crate) mod message;
mod moves;
mod phantoms;
mod renames;
mod settings;
mod webhook;

use std::sync::Arc;

use watchd_proto::{Key, planted, time_of};
use watchd_sdk::sink::{Claim, Ledger, Sink, SinkError, Start};
use watchd_sdk::{Cause, Change, Client, Cursor, Event, Missed, Repair, Signal, Version};

use self::backlog::{Backlog, from_watchd};
pub(crate) use self::broker::{Broker, CursorStore, Publisher};
use self::cursor_store::{Connections, State};
pub use self::dead_letters::DeadLetterTable;
pub use self::message::Columns;
use self::message::{ColumnIndexes, Message, RowOrigin};
use self::moves::MoveDetector;
use self::phantoms::Phantoms;
use self::renames::Renames;
pub use self::settings::{Destination, Origin, Settings};
use crate::stop;

/// What a relay sends first, once it has its cursor.
#[derive(Clone, Copy, PartialEq)]
enum StartWith {
    NewBacklog,
    ResumedBacklog,
    Events,
}

impl StartWith {
    fn resumed(has_backlog: bool) -> Self {
        if has_backlog { Self::ResumedBacklog } else { Self::Events }
    }
}

pub struct RelaySink {
    settings: Arc<Settings>,
    connections: Option<Connections>,
    claim: Option<Claim>,
    /// `Err` while the outbox lacks a column that the relay needs.
    indexes: Result<ColumnIndexes, SinkError>,
    /// As of the last signal, and as of the cursor that was last stored.
    renames: Renames,
    committed_renames: Renames,
    /// The rows that follow make up for a gap. Those of any other repair were never inserted.
    sends_rows: bool,
    /// A hash that stands for the source database in message ids.
    source: u64,
    moves: MoveDetector,
    /// The cursor that was last stored, and what would follow it after a restart.
    committed: Option<(Cursor, StartWith)>,
    /// The last event and the last row delivered, so that a retry in this process repeats neither.
    sent_event: Option<(Version, u64)>,
    sent_backlog: Option<Key>,
    /// Signals that the planted bug `EarlyCursor` sends only after their cursor is stored.
    postponed: Vec<Signal>,
}

impl RelaySink {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            connections: None,
            claim: None,
            indexes: Err(stop("a row came before its table's columns")),
            renames: Renames::default(),
            committed_renames: Renames::default(),
            sends_rows: false,
            source: 0,
            moves: MoveDetector::default(),
            committed: None,
            sent_event: None,
            sent_backlog: None,
            postponed: Vec::new(),
        }
    }

    async fn connections(&mut self) -> Result<&mut Connections, SinkError> {
        match &mut self.connections {
            Some(connections) => Ok(connections),
            absent => Ok(absent.insert(Connections::open(&self.settings).await?)),
        }
    }

    /// Two relays that shared a cursor would each miss what the other sent.
    fn check_destination(&self, state: &State) -> Result<(), SinkError> {
        let Settings { name, origin, destination, .. } = &*self.settings;
        let Origin::Cluster { cursor, is_named: false, .. } = origin else { return Ok(()) };
        // A broker's own store is in the cluster that gets the messages, so there the URL may differ.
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
        let state = self.state(self.renames.clone(), backlog);
        self.connections().await?.commit(claim, cursor, &state).await?;
        self.committed = Some((cursor.clone(), StartWith::resumed(backlog)));
        self.committed_renames = state.renames;
        Ok(())
    }

    fn state(&self, renames: Renames, backlog: bool) -> State {
        let is_transactional = self.settings.destination.broker.is_transactional();
        let sent_event = self.sent_event.filter(|_| is_transactional);
        State {
            backlog,
            sent: self.sent_backlog.clone().filter(|_| backlog),
            sent_event: sent_event.map(|(version, ordinal)| (version.to_string(), ordinal)),
            destination: self.settings.destination.digest.clone(),
            sender: Some(self.settings.sender()),
            renames,
        }
    }

    /// Commits what has been sent of a source transaction that outlasts one of the broker's.
    async fn store_if_overdue(&mut self) -> Result<(), SinkError> {
        let (Some(claim), Some((cursor, _))) = (self.claim.clone(), self.committed.clone()) else {
            return Ok(());
        };
        let state = self.state(self.committed_renames.clone(), false);
        let connections = self.connections().await?;
        match connections.publisher.is_overdue() {
            true => connections.commit(&claim, &cursor, &state).await,
            false => Ok(()),
        }
    }

    /// Finds where to go on when the store has no cursor. `None` for a replay.
    async fn recover_cursor(&mut self) -> Result<Option<(Cursor, StartWith)>, SinkError> {
        let Settings { name, table, origin, .. } = &*self.settings;
        if let Some(committed) = self.committed.clone() {
            tracing::warn!("the cursor of {name} has been lost: storing it again");
            return Ok(Some(committed));
        }
        let Origin::Cluster { record, .. } = origin else { return Ok(None) };
        let (cursor, start_with) = match record.start().await.map_err(from_watchd)? {
            Start::First(cursor) => {
                let table = table.name();
                tracing::info!("{name} is new: starting with the rows that are in {table}");
                return Ok(Some((cursor, StartWith::NewBacklog)));
            }
            Start::Begun(cursor) => (cursor, StartWith::ResumedBacklog),
            Start::Committed(cursor) => (cursor, StartWith::Events),
        };
        tracing::warn!(
            "{name} has run before, but its cursor store has no cursor: going on from version {}, \
             which the cluster remembers",
            cursor.version()
        );
        Ok(Some((cursor, start_with)))
    }

    /// `None` unless `cause` is a failover that has ended the history which the relay is in.
    fn phantoms(&self, cause: &Cause) -> Option<Phantoms<'_>> {
        // A replay leaves them out.
        let lost_after =
            cause.lost_after.filter(|_| matches!(self.settings.origin, Origin::Cluster { .. }))?;
        let is_of_that_history = |(at, _): &(Version, u64)| at.history == lost_after.history;
        let committed = self.committed.as_ref().map(|(cursor, _)| (cursor.version(), u64::MAX));
        let committed = Some(committed.filter(is_of_that_history)?);
        let sent_here = self.sent_event.filter(is_of_that_history);
        let sent = if sent_here > committed { sent_here } else { committed };
        let table = self.settings.table.name();
        Some(Phantoms { table, lost_after, sent, may_be_more: sent_here.is_none() })
    }

    fn report_phantoms(&self, cause: &Cause, lost: Option<(&[Event], ColumnIndexes)>) {
        let Some(phantoms) = self.phantoms(cause) else { return };
        match lost {
            Some((lost, indexes)) => phantoms.report_each(lost, &indexes, self.source),
            None => phantoms.report_versions(),
        }
    }

    async fn handle_gap(&mut self, cause: &Cause) -> Result<(), SinkError> {
        let Settings { table, origin, accepts_gaps, .. } = &*self.settings;
        let now = match origin {
            Origin::Cluster { client, .. } => {
                let now = client.cursor_at([table.name().to_string()], time_of(i64::MAX)).await;
                match now {
                    Err(error) if *accepts_gaps => return Err(from_watchd(error)),
                    now => now.ok(),
                }
            }
            Origin::Archive { .. } if cause.reason == "initial" => return Ok(()),
            Origin::Archive { .. } => None,
        };
        // The gap may be that another database has become the source.
        self.source = now.as_ref().map_or(self.source, Cursor::source);
        self.report_phantoms(cause, None);
        let committed = self.committed.as_ref().map(|(cursor, _)| cursor.version());
        // After a failover, the source has other commits from the switch point on.
        let after = cause.lost_after.filter(|kept| Some(*kept) < committed).or(committed);
        self.accept_loss(&format!(
            "the inserts into {}{}{} are missing ({}: {})",
            table.name(),
            after.map(|after| format!(" after version {after}")).unwrap_or_default(),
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
        start_with: StartWith,
    ) -> Result<(), SinkError> {
        let sent = self.sent_backlog.clone();
        let mut backlog =
            Backlog::open(client, &self.settings, cursor, sent, self.renames.clone()).await?;
        if let Some(cause) = &backlog.gap {
            self.handle_gap(cause).await?;
        }
        // On the first start, a row deleted before the scan counts as deleted before the relay began.
        if backlog.has_lost_rows() && start_with == StartWith::ResumedBacklog {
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
            let messages = Vec::from_iter(page.iter().map(|(key, row)| {
                backlog.indexes.message(self.source, row, RowOrigin::Table(&key.0))
            }));
            let mut delivered = 0;
            let outcome = self.deliver(&messages, &mut delivered).await;
            if let Some((key, _)) = page[..delivered].last() {
                self.sent_backlog = Some(key.clone());
            }
            // Stored even after an error, so that the next instance goes on from here.
            outcome.and(self.store(claim, cursor, true).await)?;
        }
    }

    async fn deliver(
        &mut self,
        messages: &[Message<'_>],
        delivered: &mut usize,
    ) -> Result<(), SinkError> {
        let settings = self.settings.clone();
        let publisher = &mut *self.connections().await?.publisher;
        delivery::deliver(publisher, &settings, messages, delivered).await
    }

    /// Adds the messages among `signals` that this process has not sent, up to the first that cannot be made.
    fn collect_messages<'a>(
        &mut self,
        signals: &'a [Signal],
        messages: &mut Vec<Message<'a>>,
    ) -> Result<(), SinkError> {
        for signal in signals {
            match signal {
                Signal::Alter(alter) => self.renames.follow(&self.settings.columns, alter),
                Signal::Schema(table) => self.indexes = self.settings.indexes(table, &self.renames),
                Signal::Row(record) if self.sends_rows => {
                    let indexes = self.indexes.as_ref().map_err(Clone::clone)?;
                    let origin = RowOrigin::Table(record.encoded_key());
                    messages.push(indexes.message(self.source, &record.row, origin));
                }
                Signal::Event(event) => messages.extend(self.message(event)?),
                _ => {}
            }
        }
        Ok(())
    }

    fn message<'a>(&mut self, event: &'a Event) -> Result<Option<Message<'a>>, SinkError> {
        let Event { change, version, ordinal, .. } = event;
        let table = self.settings.table.name();
        let is_sent = self.sent_event.is_some_and(|sent| (*version, *ordinal) <= sent);
        match (self.moves.observe(event, self.indexes.as_ref().ok()), change, &self.indexes) {
            _ if is_sent => {}
            (Some(delete), ..) if delete.is_rekeyed() => {}
            (Some(delete), ..) => tracing::info!(
                "the row of {table} with key {:?} moved to another partition at version {version}, and is not sent again",
                delete.row.key()
            ),
            (None, Change::Insert(record), Ok(indexes)) => {
                let origin = RowOrigin::Event(*version, *ordinal);
                return Ok(Some(indexes.message(self.source, &record.row, origin)));
            }
            (None, Change::Insert(record), Err(lack)) => {
                let why = format!(
                    "the row with key {:?} makes no message, since at version {version} {lack}",
                    record.row.key()
                );
                // The flag must not let a misspelt name discard every message.
                let is_mended = self.settings.indexes(&self.settings.table, &self.renames).is_ok()
                    && self.settings.check_served_columns(&self.renames).is_ok();
                if !(self.settings.accepts_gaps && is_mended) {
                    let why = format!(
                        "{why}. If the outbox has that column again, --on-gap continue leaves such rows out"
                    );
                    return Err(SinkError::Rejected { version: *version, why });
                }
                tracing::warn!("{why}. It is left out");
            }
            (None, ..) => {}
        }
        Ok(None)
    }

    async fn send(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        let mut messages = Vec::new();
        let collected = self.collect_messages(signals, &mut messages);
        let mut delivered = 0;
        let outcome = self.deliver(&messages, &mut delivered).await;
        if let Some(last) = messages[..delivered].iter().rev().find_map(Message::position) {
            let is_repeat = self.sent_event.is_some_and(|sent| last <= sent);
            assert!(!is_repeat, "the relay went back to {last:?} from {:?}", self.sent_event);
            self.sent_event = Some(last);
        }
        outcome.and(collected)
    }
}

impl Sink for RelaySink {
    fn batch_size(&self) -> usize {
        self.settings.destination.broker.batch_size()
    }

    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        let (mut ledger, state) = self.connections().await?.read().await?;
        self.check_destination(&state)?;
        // With a cursor, an alter after that may say what has become of a column.
        if ledger.entries()[0].cursor.is_none() {
            self.settings.check_served_columns(&state.renames)?;
        }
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
        let (mut ledger, state) = self.connections().await?.claim(claim).await?;
        self.check_destination(&state)?;
        self.claim = Some(claim.clone());
        if settings.destination.broker.is_transactional() && !settings.is_replay() {
            // What was sent since the last commit has been rolled back.
            self.sent_event = state.sent_event();
            self.sent_backlog = None;
        }
        self.sent_backlog = self.sent_backlog.take().max(state.sent);
        let mut start = (ledger.entries()[0].cursor.clone())
            .map(|cursor| (cursor, StartWith::resumed(state.backlog)));
        if start.is_some() {
            self.committed_renames = state.renames;
        }
        self.renames = self.committed_renames.clone();
        if start.is_none() {
            start = self.recover_cursor().await?;
            if let Some((cursor, start_with)) = &start {
                self.store(claim, cursor, *start_with != StartWith::Events).await?;
                ledger.advance(claim, cursor)?;
            }
        }
        if let Origin::Archive { end } = &settings.origin {
            self.source = end.source();
        }
        let Some((cursor, start_with)) = start else { return Ok(ledger) };
        self.committed =
            Some((cursor.clone(), StartWith::resumed(start_with != StartWith::Events)));
        if let Origin::Cluster { client, .. } = &settings.origin {
            self.source = cursor.source();
            if start_with != StartWith::Events {
                self.send_backlog(client, claim, &cursor, start_with).await?;
                self.store(claim, &cursor, false).await?;
            }
        }
        Ok(ledger)
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        for run in
            signals.chunk_by(|_, next| !matches!(next, Signal::Resync(..) | Signal::Repair(_)))
        {
            match &run[0] {
                Signal::Resync(_, cause)
                | Signal::Repair(Repair { cause, missed: Missed::Anything, .. }) => {
                    self.handle_gap(cause).await?;
                    self.sends_rows = true;
                }
                Signal::Repair(repair) => {
                    self.sends_rows = false;
                    let indexes = self.settings.indexes(&repair.table, &self.renames).ok();
                    self.report_phantoms(&repair.cause, repair.lost_events.as_deref().zip(indexes));
                }
                _ => {}
            }
            if planted!(EarlyCursor) {
                self.postponed.extend_from_slice(run);
                continue;
            }
            self.send(run).await?;
        }
        self.store_if_overdue().await
    }

    async fn commit(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        self.store(claim, cursor, false).await?;
        if planted!(EarlyCursor) {
            let postponed = std::mem::take(&mut self.postponed);
            self.send(&postponed).await?;
        }
        // Only now, so that a relay with other columns can go on from here. If the outbox has the
        // column again by now, a later alter brings it.
        if self.indexes.is_err() {
            self.settings.check_served_columns(&self.renames)?;
        }
        Ok(())
    }
}
