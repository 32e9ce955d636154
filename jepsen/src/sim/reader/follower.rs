//! A stand-in for a node's store: rows and a log in memory, fed by the real subscription.

use std::collections::BTreeMap;

use futures::FutureExt;
use watchd_proto::{Batch, Cell, Cells, Frame, History, Lsn, TableId, TableName, Topology, pb};
use watchd_source::Source;
use watchd_source::memory::{MemorySource, TableRows};

const SHOWN_MAX: usize = 4;

#[derive(Clone, Default)]
pub struct Follower {
    pub history: History,
    /// Inclusive.
    pub frontier: Lsn,
    pub last_commit: pb::Commit,
    feed: u64,
    run: u64,
    unobserved: BTreeMap<u64, pb::Unobserved>,
    held: BTreeMap<u64, u64>,
    pub replicas: BTreeMap<TableId, Replica>,
}

#[derive(Clone, Default)]
pub struct Replica {
    /// Its rows at a position, and the feed that was up when they were taken.
    seed: Option<(Lsn, TableRows, u64)>,
    pub is_ready: bool,
    /// Every change since it joined the feed.
    log: Vec<(Lsn, u64, u64)>,
    joined: Lsn,
    layout_revision: u64,
}

fn row_of(frame: Frame<'_>) -> (u64, u64) {
    let mut numbers = Cells(frame.cells()).filter_map(|cell| match cell {
        Ok(Cell::Text(text)) => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    });
    numbers.next().zip(numbers.next()).expect("a row is two numbers")
}

fn rows_in(batch: &Batch) -> TableRows {
    batch.frames().map(row_of).collect()
}

impl Replica {
    /// `None` unless it is ready, and was seeded by then.
    pub fn rows(&self, at: Lsn) -> Option<TableRows> {
        let (seeded, rows, _) = self.seed.as_ref().filter(|seed| self.is_ready && seed.0 <= at)?;
        let changes = self.log.iter().filter(|(lsn, ..)| seeded < lsn && *lsn <= at);
        Some(rows.clone().into_iter().chain(changes.map(|(_, id, value)| (*id, *value))).collect())
    }
}

impl Follower {
    /// Inclusive: the progress that the table shows.
    pub fn visible(&self, table: TableId) -> Lsn {
        self.held.get(&table.0).map_or(self.frontier, |held| Lsn(*held).min(self.frontier))
    }

    /// The newest few versions at which a watch of the table could show progress.
    pub fn shown(&self, table: TableId) -> impl Iterator<Item = Lsn> {
        let unobserved = self.unobserved.get(&table.0);
        let newest = (0..=self.visible(table).0).rev().take(SHOWN_MAX).map(Lsn);
        newest.filter(move |lsn| !unobserved.is_some_and(|it| it.contains(*lsn)))
    }

    pub fn follow(&mut self, topology: &Topology) {
        if self.history != topology.history() {
            *self = Self { history: topology.history(), ..Self::default() };
        }
        self.replicas.retain(|id, _| topology.table_by_id(*id).is_some());
    }

    pub fn apply(&mut self, message: pb::FeedResponse) {
        if let Some(start) = message.start {
            self.feed = start.feed;
            if std::mem::replace(&mut self.run, start.run) != start.run {
                self.replicas.retain(|id, replica| {
                    let seeded = replica.seed.as_ref().map(|(at, ..)| at.0);
                    self.held.get(&id.0).is_none_or(|held| seeded < Some(*held))
                });
            }
            if start.gap {
                self.replicas.clear();
                self.frontier = Lsn(message.through);
                self.last_commit = message.last_commit.unwrap_or_default();
            }
        }
        if let Some(tables) = message.tables {
            let mut known = std::mem::take(&mut self.replicas);
            for id in tables.tracked.iter().map(|tracked| TableId(tracked.table)) {
                let layout = tables.layouts.get(&id.0).cloned().unwrap_or_default();
                let joining = || Replica {
                    joined: self.frontier,
                    layout_revision: layout.revision,
                    ..Replica::default()
                };
                let kept =
                    known.remove(&id).filter(|it| layout.break_since(it.layout_revision).is_none());
                self.replicas.insert(id, kept.unwrap_or_else(joining));
            }
            self.held = tables.held;
            self.unobserved = tables.unobserved;
        }
        let events =
            Batch::parse(message.events.unwrap_or_default().data).expect("it is one piece");
        for event in events.frames() {
            let (id, value) = row_of(event);
            let replica = self.replicas.get_mut(&event.table());
            replica.into_iter().for_each(|it| it.log.push((event.position().lsn, id, value)));
        }
        self.frontier = self.frontier.max(Lsn(message.through));
        if let Some(commit) = message.last_commit.filter(|commit| commit.is_known()) {
            self.last_commit = commit;
        }
    }

    /// Takes each seed one step further: a snapshot, and later the feed's reaching it.
    pub fn seed(&mut self, source: &MemorySource, topology: &Topology) {
        for (id, replica) in self.replicas.iter_mut().filter(|(_, replica)| !replica.is_ready) {
            replica.seed.take_if(|(_, _, feed)| *feed != self.feed);
            match (&replica.seed, topology.table_by_id(*id)) {
                (Some((seeded, ..)), _) => replica.is_ready = *seeded <= self.frontier,
                (None, Some((name, table))) => {
                    let copied = copy(source, self.run, name, &table.fingerprint);
                    let usable = copied.filter(|(position, _)| *position >= replica.joined);
                    replica.seed = usable.map(|(position, rows)| (position, rows, self.feed));
                }
                (None, None) => {}
            }
        }
    }
}

fn copy(
    source: &MemorySource,
    run: u64,
    name: &TableName,
    fingerprint: &[u8],
) -> Option<(Lsn, TableRows)> {
    let copy = async {
        let known = source.fingerprint_decoder()(fingerprint).ok()?;
        let snapshot = source.snapshot(&pb::SourceIdentity::default(), &drop).await.ok()?;
        (snapshot.run() == run).then_some(())?;
        let rows = snapshot.copy(name, &*known, &[]).await.ok()?.next().await.ok()?;
        Some((snapshot.position(), rows_in(&rows.unwrap_or_default())))
    };
    copy.now_or_never()?
}
