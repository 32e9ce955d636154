//! A watch with a chosen start and end, as `watchd watch` and the gateway give it.

use std::time::{Duration, SystemTime};

use futures::stream::{self, BoxStream, StreamExt};
use watchd_sdk::{Client, Cursor, Error, Selection, Signal, Version, Watch};

use crate::arguments::Until;

/// Shared by all watches that have an end. Other callers are odd numbers.
const END_CALLER: u64 = 2;

pub enum Start {
    Snapshot,
    After(Cursor),
    Since(SystemTime),
}

#[derive(Clone, Copy)]
pub struct End {
    pub until: Until,
    /// How long to wait for a table that has gone. A watch with no end waits for ever.
    pub timeout: Duration,
}

#[expect(clippy::large_enum_variant, reason = "nearly every item is a signal")]
pub enum Item<Why = Error> {
    Signal(Signal),
    /// Nothing will come until this table is served again.
    Waiting(Why),
}

/// What a watch does if a table is refused, or not published, before its first signal.
#[derive(Clone, Copy, PartialEq)]
pub enum EarlyRefusal {
    Fail,
    /// Only with no end, and if a cursor or the watch's other tables show that it is worth it.
    Wait,
}

struct Following {
    client: Client,
    selections: Vec<Selection>,
    watch: Watch,
    /// The version to end at, and the arguments that it came from.
    goal: Option<(Version, End)>,
    /// For `Start::Since`: its time, and the version up to which a resync would lose asked-for events.
    replay: Option<(SystemTime, Version)>,
    /// The version of the last signal, if it was a progress.
    reached: Option<Version>,
    early_refusal: EarlyRefusal,
    /// The watch has had a signal, or may wait by its cursor, so none of its tables is misspelt.
    has_begun: bool,
    /// The error of the last item, if that was `Waiting`.
    refusal: Option<Error>,
}

/// It ends after its first error, and otherwise only at `end`. Once it has begun, it waits for a
/// table that is refused or leaves the publication.
pub async fn follow(
    client: Client,
    selections: Vec<Selection>,
    start: Start,
    end: Option<End>,
    early_refusal: EarlyRefusal,
) -> Result<BoxStream<'static, Result<Item, Error>>, Error> {
    let early_refusal = if end.is_none() { early_refusal } else { EarlyRefusal::Fail };
    let has_begun = match &start {
        Start::After(cursor) if early_refusal == EarlyRefusal::Wait => {
            selections.iter().flat_map(Selection::name).all(|name| cursor.span_of(&name).is_some())
        }
        _ => false,
    };
    // So that the end does not wait behind a crowd of quiet watches.
    let client = if end.is_some() { client.on_behalf_of(END_CALLER) } else { client };
    let goal = match end {
        Some(end @ End { until: Until::Now, .. }) => Some((client.barrier().await?, end)),
        Some(end @ End { until: Until::Version(version), .. }) => Some((version, end)),
        None => None,
    };
    let (watch, replay) = match start {
        Start::Snapshot => (client.watch(selections.clone())?, None),
        Start::After(cursor) => (client.resume(selections.clone(), &cursor)?, None),
        Start::Since(time) => {
            let cursor = client.cursor_at(selections.clone(), time).await?;
            let replay = Some((time, client.barrier().await?));
            (client.resume(selections.clone(), &cursor)?, replay)
        }
    };
    let following = Box::new(Following {
        client,
        selections,
        watch,
        goal,
        replay,
        reached: None,
        early_refusal,
        has_begun,
        refusal: None,
    });
    let next = async |mut following: Box<Following>| {
        Ok(following.next().await?.map(|item| (item, following)))
    };
    Ok(stream::try_unfold(following, next).boxed())
}

impl Following {
    async fn next(&mut self) -> Result<Option<Item>, Error> {
        if let Some(reached) = self.reached.take()
            && Box::pin(self.ends_at(reached)).await?
        {
            return Ok(None);
        }
        let signal = match self.refusal.take() {
            Some(refusal) => Box::pin(self.wait_out(refusal)).await?,
            None => match self.watch.next().await {
                Ok(signal) => signal,
                Err(error) if !self.waits() => return Err(error),
                Err(error @ Error::Table { .. }) => {
                    self.refusal = Some(error.clone());
                    return Ok(Some(Item::Waiting(error)));
                }
                Err(error) => Box::pin(self.wait_out(error)).await?,
            },
        };
        self.has_begun = true;
        match (&signal, self.replay) {
            (Signal::Resync(table, cause), Some((time, _))) => {
                Box::pin(self.client.cursor_at(self.selections.clone(), time)).await?;
                let table = table.name();
                let why = &cause.detail;
                return Err(Error::Unavailable(format!(
                    "the replay of {table} was cut short: {why}"
                )));
            }
            (Signal::Progress(cursor), _) => {
                let version = cursor.version();
                self.replay.take_if(|(_, now)| version >= *now || version.history > now.history);
                self.reached = self.goal.map(|_| version);
            }
            _ => {}
        }
        Ok(Some(Item::Signal(signal)))
    }

    /// The signal that follows `error`, if that is a table's refusal.
    async fn wait_out(&mut self, error: Error) -> Result<Signal, Error> {
        let next = self.watch.next_after_refusal(&self.client, &self.selections, error.clone());
        match self.goal {
            Some((_, end)) => tokio::time::timeout(end.timeout, next).await.unwrap_or(Err(error)),
            None => next.await,
        }
    }

    fn waits(&self) -> bool {
        let has_others = self.early_refusal == EarlyRefusal::Wait && self.selections.len() > 1;
        self.has_begun || (has_others && self.knows_every_table())
    }

    fn knows_every_table(&self) -> bool {
        let topology = self.client.link().topology();
        let mut names = self.selections.iter().flat_map(Selection::name);
        names
            .all(|name| topology.tables.contains_key(&name) || topology.refused.contains_key(&name))
    }

    async fn ends_at(&mut self, reached: Version) -> Result<bool, Error> {
        let Some((wanted, end)) = &mut self.goal else { return Ok(false) };
        // A patched watch finishes its cursor's history before it crosses into the present one.
        let present = self.client.link().topology().history();
        if reached.history < wanted.history && wanted.history == present {
            return Ok(false);
        }
        if reached.history != wanted.history {
            if let Until::Version(_) = end.until {
                return Err(Error::Invalid(format!(
                    "version {wanted} is from another history, so it will never be reached: use --until now"
                )));
            }
            *wanted = self.client.barrier().await?;
        }
        Ok(reached >= *wanted)
    }
}
