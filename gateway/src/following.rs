//! A watch with a chosen start and end, as `watchd watch` and the gateway give it.

use std::time::SystemTime;

use futures::stream::{self, BoxStream, StreamExt};
use watchd_sdk::{Client, Cursor, Error, Selection, Signal, Version, Watch};

use crate::arguments::Until;

pub enum Start {
    Snapshot,
    After(Cursor),
    Since(SystemTime),
}

/// What a watch does when one of its tables is refused, or leaves the publication.
#[derive(Clone, Copy, PartialEq)]
enum OnRefusal {
    End,
    Wait,
}

struct Following {
    client: Client,
    selections: Vec<Selection>,
    watch: Watch,
    /// The version to end at, and the argument that it came from.
    goal: Option<(Version, Until)>,
    /// For `Start::Since`: its time, and the version up to which a resync would lose asked-for events.
    replay: Option<(SystemTime, Version)>,
    /// The version of the last signal, if it was a progress.
    reached: Option<Version>,
    on_refusal: OnRefusal,
    /// The watch has had a cursor or a signal, so none of its tables is misspelt.
    has_begun: bool,
}

/// It ends after its first error, and otherwise only at `until`.
pub async fn follow(
    client: Client,
    selections: Vec<Selection>,
    start: Start,
    until: Option<Until>,
) -> Result<BoxStream<'static, Result<Signal, Error>>, Error> {
    open(client, selections, start, until, OnRefusal::End).await
}

/// The same, for a process with a log. With several tables and no `until`, it waits for a table
/// that is refused, so that one table does not end the others' watch for good.
pub async fn follow_past_refusals(
    client: Client,
    selections: Vec<Selection>,
    start: Start,
    until: Option<Until>,
) -> Result<BoxStream<'static, Result<Signal, Error>>, Error> {
    let waits = selections.len() > 1 && until.is_none();
    let on_refusal = if waits { OnRefusal::Wait } else { OnRefusal::End };
    open(client, selections, start, until, on_refusal).await
}

async fn open(
    client: Client,
    selections: Vec<Selection>,
    start: Start,
    until: Option<Until>,
    on_refusal: OnRefusal,
) -> Result<BoxStream<'static, Result<Signal, Error>>, Error> {
    let has_begun = match &start {
        Start::After(cursor) => {
            selections.iter().flat_map(Selection::name).all(|name| cursor.span_of(&name).is_some())
        }
        Start::Snapshot | Start::Since(_) => false,
    };
    let goal = match until {
        Some(Until::Now) => Some((client.barrier().await?, Until::Now)),
        Some(until @ Until::Version(version)) => Some((version, until)),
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
        on_refusal,
        has_begun,
    });
    let next = async |mut following: Box<Following>| {
        Ok(following.next().await?.map(|signal| (signal, following)))
    };
    Ok(stream::try_unfold(following, next).boxed())
}

impl Following {
    async fn next(&mut self) -> Result<Option<Signal>, Error> {
        if let Some(reached) = self.reached.take()
            && Box::pin(self.ends_at(reached)).await?
        {
            return Ok(None);
        }
        let signal = match self.watch.next().await {
            Ok(signal) => signal,
            Err(error) if self.waits() => {
                Box::pin(self.watch.next_after_refusal(&self.client, &self.selections, error))
                    .await?
            }
            Err(error) => return Err(error),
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
                self.replay.take_if(|(_, now)| cursor.version() >= *now);
                self.reached = self.goal.map(|_| cursor.version());
            }
            _ => {}
        }
        Ok(Some(signal))
    }

    fn waits(&self) -> bool {
        self.on_refusal == OnRefusal::Wait && (self.has_begun || self.knows_every_table())
    }

    fn knows_every_table(&self) -> bool {
        let topology = self.client.link().topology();
        let mut names = self.selections.iter().flat_map(Selection::name);
        names
            .all(|name| topology.tables.contains_key(&name) || topology.refused.contains_key(&name))
    }

    async fn ends_at(&mut self, reached: Version) -> Result<bool, Error> {
        let Some((wanted, until)) = &mut self.goal else { return Ok(false) };
        if reached.history != wanted.history {
            if let Until::Version(_) = until {
                return Err(Error::Invalid(format!(
                    "version {wanted} is from another history, so it will never be reached: use --until now"
                )));
            }
            *wanted = self.client.barrier().await?;
        }
        Ok(reached >= *wanted)
    }
}
