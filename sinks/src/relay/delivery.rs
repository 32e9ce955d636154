//! Hands messages to NATS or a webhook in order, and decides what follows when one is refused.

use std::time::Duration;

use watchd_sdk::sink::SinkError;

use super::Settings;
use super::dead_letters::DeadLetters;
use super::message::{Message, SendError, Sent};
use super::nats::Nats;
use super::webhook::Webhook;
use crate::stop;

/// Before the one quick retry of a failure that follows headway. If that retry fails too, the
/// sink's own backoff takes over.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub enum Publisher {
    Nats(Box<Nats>),
    Webhook(Webhook),
}

fn is_skipped(settings: &Settings, message: &Message<'_>) -> bool {
    let names_it = |id: &String| *id == message.id || message.row_id().as_ref() == Some(id);
    settings.skipped.iter().any(names_it)
}

fn describe(settings: &Settings, message: &Message<'_>, why: &str) -> String {
    let table = settings.table.name();
    format!("the row of {table} with key {:?} was rejected: {why}", message.row.key())
}

fn rejection(settings: &Settings, message: &Message<'_>, why: &str) -> SinkError {
    let why = format!(
        "{}. The cursor stays before it: mend that, name a --dead-letter-table, or pass --skip {}",
        describe(settings, message, why),
        message.id
    );
    match message.position() {
        Some((version, _)) => SinkError::Rejected { version, why },
        None => stop(why),
    }
}

impl Publisher {
    /// Counts in `delivered` the messages sent, skipped or kept as dead letters, also when it fails.
    pub async fn deliver(
        &mut self,
        settings: &Settings,
        messages: &[Message<'_>],
        delivered: &mut usize,
    ) -> Result<(), SinkError> {
        let outcome = self.deliver_each(settings, messages, delivered).await;
        if let Self::Nats(nats) = self {
            nats.report_duplicates();
        }
        outcome
    }

    async fn deliver_each(
        &mut self,
        settings: &Settings,
        messages: &[Message<'_>],
        delivered: &mut usize,
    ) -> Result<(), SinkError> {
        let mut dead_letters: Option<DeadLetters<'_>> = None;
        let mut failed_at = 0;
        for run in messages.split_inclusive(|message| is_skipped(settings, message)) {
            let skipped = run.last().filter(|message| is_skipped(settings, message));
            let end = *delivered + run.len() - usize::from(skipped.is_some());
            while *delivered < end {
                let first = &messages[*delivered];
                match self.send(&messages[*delivered..end]).await {
                    Ok(count) => *delivered += count,
                    Err(SendError::Transient(why)) if failed_at == *delivered => {
                        return Err(SinkError::Retry(why));
                    }
                    Err(SendError::Transient(_)) => {
                        failed_at = *delivered;
                        tokio::time::sleep(RETRY_PAUSE).await;
                    }
                    Err(SendError::Fatal(why)) => return Err(stop(why)),
                    Err(SendError::Rejected(why)) => {
                        let Some(table) = &settings.dead_letters else {
                            return Err(rejection(settings, first, &why));
                        };
                        let session = match &mut dead_letters {
                            Some(session) => session,
                            absent => absent.insert(table.open().await?),
                        };
                        session.keep(&settings.name, first, &why).await?;
                        let rejected = describe(settings, first, &why);
                        tracing::warn!("{rejected}. It is kept in {}", table.name);
                        *delivered += 1;
                    }
                }
            }
            if let Some(message) = skipped {
                tracing::warn!("skipping message {}", message.id);
                *delivered += 1;
            }
        }
        Ok(())
    }

    async fn send(&mut self, messages: &[Message<'_>]) -> Sent {
        match self {
            Self::Nats(nats) => nats.send(messages).await,
            Self::Webhook(webhook) => webhook.send(&messages[0]).await.map(|()| 1),
        }
    }

    /// The most replicas that a stream with our messages has.
    pub fn replicas(&self) -> u64 {
        match self {
            Self::Nats(nats) => nats.replicas(),
            Self::Webhook(_) => 1,
        }
    }
}
