//! Hands messages to a publisher in order, and decides what follows when one is refused.

use std::time::Duration;

use watchd_sdk::sink::SinkError;

use super::Settings;
use super::broker::Publisher;
use super::dead_letters::DeadLetters;
use super::message::{Message, SendError};
use crate::stop;

/// Before the one quick retry of a failure that follows headway. If that retry fails too, the
/// sink's own backoff takes over.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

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

/// Counts in `delivered` the messages sent, skipped or kept as dead letters, also when it fails.
pub async fn deliver(
    publisher: &mut dyn Publisher,
    settings: &Settings,
    messages: &[Message<'_>],
    delivered: &mut usize,
) -> Result<(), SinkError> {
    let outcome = deliver_each(publisher, settings, messages, delivered).await;
    publisher.report();
    outcome
}

async fn deliver_each(
    publisher: &mut dyn Publisher,
    settings: &Settings,
    messages: &[Message<'_>],
    delivered: &mut usize,
) -> Result<(), SinkError> {
    let mut dead_letters: Option<DeadLetters<'_>> = None;
    let mut failed_at = 0;
    // A failure has then undone the messages before it too, so only a new claim can retry.
    let is_transactional = settings.destination.broker.is_transactional();
    for run in messages.split_inclusive(|message| is_skipped(settings, message)) {
        let skipped = run.last().filter(|message| is_skipped(settings, message));
        let end = *delivered + run.len() - usize::from(skipped.is_some());
        while *delivered < end {
            let first = &messages[*delivered];
            match publisher.send(&messages[*delivered..end]).await {
                Ok(count) => *delivered += count,
                Err(SendError::Transient(why)) if failed_at == *delivered || is_transactional => {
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
