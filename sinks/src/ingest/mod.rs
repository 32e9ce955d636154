//! `watchd ingest`: a broker's log, appended to a table. The rows and the offsets that follow them
//! commit in one transaction, under the same fence as a sync's.

mod log;
mod table;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use watchd_sdk::sink::{Claim, Ledger, SinkError, Step, Task};

pub use self::log::{Event, Extent, Log, Logs, Offsets, PAGE_EVENTS_MAX, PAGE_WAIT, Page};
pub use self::table::EventTable;
use crate::database::{DatabaseError, LedgerStore};
use crate::{DatabaseUrl, parse_stored, stop};

const EXTENT_INTERVAL: Duration = Duration::from_secs(2);

pub struct Settings {
    pub name: String,
    pub logs: Arc<dyn Logs>,
    /// The topic's or the stream's name.
    pub log: String,
    pub url: DatabaseUrl,
    pub table: EventTable,
    /// Go on past events that the broker has deleted.
    pub accepts_gaps: bool,
}

/// It commits with the rows.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct State {
    log: String,
    /// As in the log's [`Extent`]. Empty until the first commit.
    id: String,
    table: String,
    /// The table has had every event below these.
    next: Offsets,
    /// The time of the last of those.
    last_micros: Option<i64>,
}

pub struct Ingest {
    settings: Arc<Settings>,
    store: LedgerStore,
    log: Option<Box<dyn Log>>,
    /// As last committed.
    state: State,
    /// Where the log ended when it was last described, and when that was.
    ends: Offsets,
    described_at: Instant,
    /// Where it ended when this instance was first asked whether it is done.
    goal: Option<Offsets>,
}

fn parse_state(json: Option<String>) -> Result<State, SinkError> {
    parse_stored(json, "the offsets of the ingest in watchd_sinks are damaged")
}

fn ends_of(extent: &Extent) -> Offsets {
    extent.partitions.iter().map(|(partition, range)| (*partition, range.end)).collect()
}

fn has_reached(next: &Offsets, ends: &Offsets) -> bool {
    ends.iter().all(|(partition, end)| next.get(partition).is_some_and(|next| next >= end))
}

impl Ingest {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            store: LedgerStore::new(&settings.url, &settings.name, "ingest"),
            settings,
            log: None,
            state: State::default(),
            ends: Offsets::new(),
            described_at: Instant::now(),
            goal: None,
        }
    }

    async fn log(&mut self) -> Result<&mut Box<dyn Log>, SinkError> {
        match &mut self.log {
            Some(log) => Ok(log),
            absent => Ok(absent.insert(self.settings.logs.open(&self.settings.log).await?)),
        }
    }

    /// Offsets mean nothing in another log, or for another table.
    fn check_identity(&self, state: &State, extent: &Extent) -> Result<(), SinkError> {
        let Settings { name, log, table, .. } = &*self.settings;
        if state.id.is_empty() {
            return Ok(());
        }
        if (&state.log, &state.table) != (log, &table.name) {
            return Err(stop(format!(
                "ingest {name} fills {} from {}: choose another --name",
                state.table, state.log
            )));
        }
        let is_unchanged =
            self.log.as_ref().is_some_and(|it| it.is_unchanged(&state.next, state.last_micros));
        if state.id != extent.id && !is_unchanged {
            return Err(stop(format!(
                "{log} is not the one that filled {}: it has been made again, or is on another broker. \
                 Its offsets would collide with the table's, so ingest it into another --table",
                table.name
            )));
        }
        Ok(())
    }

    fn accept_gaps(&self, missing: &[(i32, Range<i64>)]) -> Result<(), SinkError> {
        const LISTED_MAX: usize = 16;
        let describe = |(partition, offsets): &(i32, Range<i64>)| {
            format!("offsets {} to {} of partition {partition}", offsets.start, offsets.end - 1)
        };
        let listed = Vec::from_iter(missing.iter().take(LISTED_MAX).map(describe)).join(", ");
        let more = if missing.len() > LISTED_MAX { ", and more," } else { "" };
        let loss = format!(
            "{listed}{more} are missing from {}: the broker has trimmed or deleted them, and {} does \
             not have them",
            self.settings.log, self.settings.table.name
        );
        match self.settings.accepts_gaps {
            _ if missing.is_empty() => {}
            true => tracing::warn!("{loss}. Going on without them"),
            false => {
                return Err(stop(format!("{loss}. Pass --on-gap continue to go on without them")));
            }
        }
        Ok(())
    }

    /// The state from which the log can be read as it now is. A first start takes what there is.
    async fn describe(&mut self) -> Result<State, SinkError> {
        let extent = self.log().await?.extent().await?;
        self.check_identity(&self.state, &extent)?;
        let Settings { log, table, .. } = &*self.settings;
        let is_new = self.state.id.is_empty();
        let mut next = self.state.next.clone();
        let mut missing = Vec::new();
        for (partition, range) in &extent.partitions {
            let next = next.entry(*partition).or_insert(if is_new { range.start } else { 0 });
            if *next > range.end {
                return Err(stop(format!(
                    "partition {partition} of {log} ends at offset {}, and {} has its events up to {next}: \
                     the broker has lost some, and will use their offsets again. Ingest it into another --table",
                    range.end, table.name
                )));
            }
            missing.extend((*next < range.start).then_some((*partition, *next..range.start)));
            *next = range.start.max(*next);
        }
        self.accept_gaps(&missing)?;
        self.ends = ends_of(&extent);
        self.described_at = Instant::now();
        Ok(State {
            log: log.clone(),
            id: extent.id,
            table: table.name.clone(),
            next,
            last_micros: self.state.last_micros,
        })
    }

    async fn commit(&mut self, claim: &Claim, state: State) -> Result<(), SinkError> {
        let json = serde_json::to_string(&state).map_err(stop)?;
        self.store.commit_state(claim, &json).await?;
        self.state = state;
        Ok(())
    }

    async fn take_over(&mut self, claim: &Claim) -> Result<(), SinkError> {
        // Before anything is made in the database, so that a wrong name leaves nothing behind.
        self.log().await?.extent().await?;
        self.store.begin_claim(claim).await?;
        self.state = parse_state(self.store.finish_claim(claim).await?.1)?;
        let state = self.describe().await?;
        let is_new = self.state.id.is_empty();
        self.settings.table.prepare(self.store.transaction().await?, is_new).await?;
        self.commit(claim, state).await?;
        let next = self.state.next.clone();
        self.log().await?.seek(&next).await
    }

    /// Appends the events before the first that the table refuses, and gives that one's index and why.
    async fn append(&mut self, events: &[Event]) -> Result<Option<(usize, String)>, SinkError> {
        let database = self.store.transaction().await?;
        let mut start = 0;
        let mut count = events.len();
        while start < events.len() {
            let end = events.len().min(start + count);
            database.run("SAVEPOINT events").await?;
            match self.settings.table.append(database, &events[start..end]).await {
                Ok(()) => start = end,
                Err(DatabaseError { why, is_transient: false }) => {
                    database.run("ROLLBACK TO events").await?;
                    if count == 1 {
                        return Ok(Some((start, why)));
                    }
                    count /= 2;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    async fn advance(&mut self, claim: &Claim) -> Result<Step, SinkError> {
        if self.described_at.elapsed() > EXTENT_INTERVAL {
            let state = self.describe().await?;
            if state != self.state {
                self.log().await?.seek(&state.next).await?;
                self.commit(claim, state).await?;
            }
        }
        let Page { mut events, next, missing } = self.log().await?.read().await?;
        if !events.is_empty() || !missing.is_empty() || next != self.state.next {
            // After the read, since a consumer follows a name into a log that is made again.
            let extent = self.log().await?.extent().await?;
            self.check_identity(&self.state, &extent)?;
            self.ends = ends_of(&extent);
        }
        let mut outcome = self.accept_gaps(&missing);
        if outcome.is_err() {
            events.retain(|event| {
                missing.iter().all(|(at, gap)| *at != event.partition || event.offset < gap.start)
            });
        }
        if !events.is_empty()
            && let Some((index, why)) = self.append(&events).await?
        {
            let Event { partition, offset, key, .. } = &events[index];
            let key =
                key.as_ref().map(|key| format!(", with key {:?},", String::from_utf8_lossy(key)));
            outcome = Err(stop(format!(
                "the event at offset {offset} of partition {partition}{} was rejected: {why}. The offsets \
                 stay before it: make {} take it",
                key.unwrap_or_default(),
                self.settings.table.name
            )));
            events.truncate(index);
        }
        let mut state = self.state.clone();
        state.last_micros = events.last().map(|event| event.micros).or(state.last_micros);
        match outcome {
            Ok(()) => state.next.extend(next),
            Err(_) => {
                state.next.extend(events.iter().map(|event| (event.partition, event.offset + 1)))
            }
        }
        if state != self.state {
            self.commit(claim, state).await?;
        }
        let is_behind = !has_reached(&self.state.next, &self.ends);
        outcome.map(|()| Step {
            pending_micros: events.last().map(|event| event.micros).filter(|_| is_behind),
        })
    }

    fn close_on_error<T>(&mut self, outcome: Result<T, SinkError>) -> Result<T, SinkError> {
        self.log.take_if(|_| outcome.is_err());
        self.store.close_on_error(outcome)
    }
}

impl Task for Ingest {
    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        Ok(self.store.read().await?.0)
    }

    async fn claim(&mut self, claim: &Claim) -> Result<(), SinkError> {
        let outcome = self.take_over(claim).await;
        self.close_on_error(outcome)
    }

    async fn step(&mut self, claim: &Claim) -> Result<Step, SinkError> {
        let outcome = self.advance(claim).await;
        self.close_on_error(outcome)
    }

    async fn remaining(&mut self) -> Result<u64, SinkError> {
        let state = parse_state(self.store.read().await?.1)?;
        let goal = match self.goal.take() {
            Some(goal) => goal,
            None => {
                let extent = async { self.log().await?.extent().await }.await;
                let extent = self.close_on_error(extent)?;
                self.check_identity(&state, &extent)?;
                ends_of(&extent)
            }
        };
        // A partition that the ingest has not met counts even if it is empty.
        let lacking = |(partition, end): (&i32, &i64)| {
            state.next.get(partition).map_or(end + 1, |next| end - next).max(0) as u64
        };
        Ok(self.goal.insert(goal).iter().map(lacking).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_is_read_whole() {
        crate::assert_reads_sample::<State>("ingest");
    }
}
