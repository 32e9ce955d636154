//! A binlog whose transactions have positions.

use anyhow::{Result, anyhow, bail};
use watchd_proto::Lsn;
use watchd_proto::pb::Reason;
use watchd_source::SourceError;

use super::{Binlog, Coordinates, Entry, Transaction};
use crate::gtid::GtidSet;
use crate::server::{SILENCE_MAX, Server};
use crate::sql::Statement;

/// A place between two transactions.
#[derive(Clone, Default)]
pub struct Point {
    /// Every transaction before it.
    pub executed: GtidSet,
    /// One of the latest of those.
    pub last: Option<Transaction>,
    /// At it, or before some of `executed` and nothing else.
    pub at: Coordinates,
}

impl Point {
    pub fn position(&self) -> Lsn {
        Lsn(self.executed.len())
    }
}

pub struct Log {
    binlog: Binlog,
    /// After the last whole transaction.
    pub point: Point,
    /// That of `point`.
    pub through: Lsn,
    /// `None` also inside a transaction that was executed before the start.
    open: Option<Transaction>,
    has_passed_start: bool,
}

pub async fn in_time(next: impl Future<Output = Result<Entry>>) -> Result<Entry> {
    let entry = tokio::time::timeout(SILENCE_MAX, next).await;
    entry.map_err(|_| anyhow!("MySQL has sent nothing for {SILENCE_MAX:?}"))?
}

impl Log {
    pub async fn open(server: &Server, point: Point) -> Result<Self> {
        let binlog = Binlog::open(server, &point.at).await?;
        Ok(Self { binlog, through: point.position(), point, open: None, has_passed_start: false })
    }

    /// Of the transaction that is being read.
    pub fn position(&self) -> Lsn {
        Lsn(self.through.0 + 1)
    }

    pub fn is_between_transactions(&self) -> bool {
        self.open.is_none()
    }

    pub fn bytes(&self) -> u64 {
        self.binlog.bytes
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Entry> {
        let mut entry = self.binlog.next().await?;
        match &entry {
            Entry::Begin(begun) if !self.point.executed.contains(&begun.gtid) => {
                self.has_passed_start = true;
                self.open = Some(begun.clone());
            }
            Entry::Begin(begun) if self.has_passed_start => {
                bail!(SourceError::HistoryLost(Reason::HistoryForked.because(format!(
                    "the server ran transactions that were never streamed before {}, which was",
                    GtidSet::from(&begun.gtid)
                ))));
            }
            _ if self.open.is_none() => entry = Entry::Nothing,
            Entry::End(_) => {
                self.point.last = self.open.take();
                self.point.last.iter().for_each(|it| self.point.executed.insert(&it.gtid));
                self.through = self.position();
            }
            _ => {}
        }
        if matches!(entry, Entry::End(_) | Entry::Nothing) {
            self.point.at.clone_from(&self.binlog.at);
        }
        Ok(entry)
    }

    /// Reads on to `end`, and returns all that comes before the first transaction that is not among `known`.
    pub async fn start_within(mut self, known: &GtidSet, end: &Coordinates) -> Result<GtidSet> {
        let mut start = None;
        while self.point.at < *end {
            if let Entry::Begin(begun) = in_time(self.next()).await?
                && !known.contains(&begun.gtid)
            {
                start.get_or_insert_with(|| self.point.executed.clone());
            }
        }
        Ok(start.unwrap_or(self.point.executed))
    }

    /// Reads on to `end`, and returns the statements on the way that are `wanted`.
    pub async fn statements_until(
        &mut self,
        end: &Coordinates,
        wanted: impl Fn(&Statement) -> bool,
    ) -> Result<Vec<(Lsn, Statement)>> {
        let mut statements = Vec::new();
        while self.point.at < *end {
            match in_time(self.next()).await? {
                Entry::Statement(it) if wanted(&it) => statements.push((self.position(), it)),
                _ => {}
            }
        }
        Ok(statements)
    }
}
