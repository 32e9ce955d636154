//! `watchd relay`: each insert into an outbox becomes a message, in commit order and at least once.

mod backlog;
mod bookmark;
mod bucket;
mod message;
mod nats;
mod settings;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use watchd_proto::{Key, planted, time_of};
use watchd_sdk::sink::{Claim, Ledger, Sink, SinkError};
use watchd_sdk::{Cause, Change, Client, Cursor, Event, Signal, Version};

use self::backlog::{Backlog, from_source};
use self::bookmark::{Bookmark, State};
use self::bucket::Bucket;
pub use self::message::Columns;
use self::message::{Layout, Message, Refusal};
use self::nats::Nats;
use self::settings::Address;
pub use self::settings::{Destination, Origin, Settings};
use self::webhook::Webhook;
use crate::database::Store;
use crate::stop;

/// After a failure that follows some headway. After a second, the sink's own backoff begins.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A webhook is slow, and a restart repeats what was sent since the last commit.
const WEBHOOK_BATCH: usize = 64;
const NATS_BATCH: usize = 8192;

enum Publisher {
    Nats(Nats),
    Webhook(Webhook),
}

pub struct RelaySink {
    settings: Arc<Settings>,
    links: Option<(Publisher, Bookmark)>,
    layout: Option<Layout>,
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
                (Publisher::Nats(Nats::new(client.clone())), Some(Bucket::new(client, name)))
            }
            Address::Webhook(endpoint) => {
                (Publisher::Webhook(Webhook::new(endpoint.clone())), None)
            }
        };
        let bookmark = match (origin, bucket) {
            (Origin::Archive, _) => Bookmark::Memory(Ledger::default()),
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
        let may_be_shared =
            matches!(origin, Origin::Cluster { cursor: Some(_), is_named: false, .. });
        if may_be_shared && !state.destination.is_empty() && state.destination != destination.digest
        {
            return Err(stop(format!(
                "the cursor of {name} is that of a relay into another URL: pass --name {name} to go on \
                 from it, or another --name to start a second relay"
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
        let state = State { backlog, sent, destination: self.settings.destination.digest.clone() };
        self.links().await?.1.commit(claim, cursor, &state).await?;
        self.committed = Some((cursor.clone(), backlog));
        Ok(())
    }

    async fn meet_gap(&mut self, cause: &Cause) -> Result<(), SinkError> {
        let Settings { table, origin, accepts_gaps, .. } = &*self.settings;
        let now = match origin {
            Origin::Cluster { client, .. } => client.barrier().await.ok(),
            Origin::Archive if cause.reason == "initial" => return Ok(()),
            Origin::Archive => None,
        };
        let missing = format!(
            "the inserts into {}{}{} are missing ({}: {})",
            table.name(),
            self.committed
                .as_ref()
                .map_or(String::new(), |(at, _)| format!(" after version {}", at.version())),
            now.map(|version| format!(", up to {version} at most,")).unwrap_or_default(),
            cause.reason,
            cause.detail
        );
        if !accepts_gaps {
            return Err(stop(format!(
                "{missing}. Pass --on-gap continue to send the rows that are in the table now, and go on. \
                 Those that were sent before come again, under other ids unless there is an --id-column"
            )));
        }
        tracing::warn!("{missing}: sending the rows that remain");
        Ok(())
    }

    async fn send_backlog(
        &mut self,
        client: &Client,
        claim: &Claim,
        cursor: &Cursor,
    ) -> Result<(), SinkError> {
        let settings = self.settings.clone();
        let (mut backlog, gap) = Backlog::open(client, &settings.table, cursor).await?;
        if let Some(cause) = gap {
            self.meet_gap(&cause).await?;
            self.sent_backlog = None;
        }
        let layout = settings.layout(&settings.table)?;
        loop {
            let page = backlog.page(self.sent_backlog.as_ref()).await?;
            if page.is_empty() {
                return Ok(());
            }
            let messages =
                page.iter().map(|(_, row)| layout.message(settings.table.name(), row, None));
            let mut taken = 0;
            let outcome = self.deliver(&Vec::from_iter(messages), &mut taken).await;
            page[..taken]
                .last()
                .into_iter()
                .for_each(|(key, _)| self.sent_backlog = Some(key.clone()));
            // So that an heir goes on from here.
            outcome.and(self.store(claim, cursor, true).await)?;
        }
    }

    /// Counts in `taken` how many are done with, also when it fails.
    async fn deliver(
        &mut self,
        messages: &[Message<'_>],
        taken: &mut usize,
    ) -> Result<(), SinkError> {
        let (settings, mut failed_at) = (self.settings.clone(), 0);
        while *taken < messages.len() {
            let rest = &messages[*taken..];
            let skipped = || rest.iter().position(|message| settings.skipped.contains(&message.id));
            let rest = &rest
                [..(!settings.skipped.is_empty()).then(skipped).flatten().unwrap_or(rest.len())];
            let (count, refusal) = match &mut self.links().await?.0 {
                _ if rest.is_empty() => {
                    tracing::warn!("skipping message {}", messages[*taken].id);
                    (1, None)
                }
                Publisher::Nats(nats) => nats.send(rest).await,
                Publisher::Webhook(webhook) => webhook.send(rest).await,
            };
            *taken += count;
            match refusal {
                None => {}
                Some(Refusal::ForNow(why)) if failed_at == *taken => {
                    return Err(SinkError::Retry(why));
                }
                Some(Refusal::ForNow(_)) => {
                    failed_at = *taken;
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                Some(Refusal::ForGood(why)) => {
                    let Message { id, row, position, .. } = &messages[*taken];
                    let why = format!(
                        "the row of {} with key {:?} was rejected: {why}. The cursor stays before it: \
                         mend that, or pass --skip {id}",
                        settings.table.name(),
                        row.key()
                    );
                    return Err(match position {
                        Some((version, _)) => SinkError::Rejected { version: *version, why },
                        None => stop(why),
                    });
                }
            }
        }
        Ok(())
    }

    async fn send(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        let mut messages = Vec::new();
        for signal in signals {
            let (record, position) = match signal {
                Signal::Row(record) => (record, None),
                Signal::Event(Event {
                    change: Change::Insert(record), version, ordinal, ..
                }) => (record, Some((*version, *ordinal))),
                Signal::Schema(table) => {
                    self.layout = Some(self.settings.layout(table)?);
                    continue;
                }
                _ => continue,
            };
            let layout =
                self.layout.ok_or_else(|| stop("a row came before its table's columns"))?;
            if !position.zip(self.sent_event).is_some_and(|(position, sent)| position <= sent) {
                messages.push(layout.message(record.table.name(), &record.row, position));
            }
        }
        let mut taken = 0;
        let outcome = self.deliver(&messages, &mut taken).await;
        self.sent_event =
            messages[..taken].iter().rev().find_map(|sent| sent.position).or(self.sent_event);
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
        let (mut ledger, mut state) = self.links().await?.1.claim(claim).await?;
        self.check_destination(&state)?;
        if let (None, Some((cursor, backlog))) =
            (&ledger.entries()[0].cursor, self.committed.clone())
        {
            tracing::warn!("the cursor of {} has been lost: storing it again", self.settings.name);
            self.store(claim, &cursor, backlog).await?;
            ledger.advance(claim, &cursor)?;
            state.backlog = backlog;
        }
        self.sent_backlog = self.sent_backlog.take().max(state.sent);
        let (settings, stored) = (self.settings.clone(), ledger.entries()[0].cursor.clone());
        self.committed = stored.clone().map(|cursor| (cursor, state.backlog));
        let Origin::Cluster { client, .. } = &settings.origin else { return Ok(ledger) };
        let cursor = match stored {
            Some(_) if !state.backlog => return Ok(ledger),
            Some(cursor) => cursor,
            None => {
                let table = settings.table.name().to_string();
                tracing::warn!(
                    "{} has no cursor yet: starting with the rows that are in {table}",
                    settings.name
                );
                let now =
                    client.cursor_at([table], time_of(i64::MAX)).await.map_err(from_source)?;
                self.store(claim, &now, true).await?;
                ledger.advance(claim, &now)?;
                now
            }
        };
        self.send_backlog(client, claim, &cursor).await?;
        self.store(claim, &cursor, false).await?;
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
