//! Logs what one client sees, and how far it has got.

use std::sync::Arc;

use anyhow::{Context, bail};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use watchd_sdk::{Client, Cursor, Missed, Record, Selection, Signal, Watch};

use crate::history::{Change, Log, Op, Seen, Span, Stopwatch, Version};
use crate::run::rows::Hashed;
use crate::run::workload::TABLES;

pub type Task<T> = AbortOnDropHandle<anyhow::Result<Log<T>>>;

pub struct Recorder<T> {
    pub log: Log<T>,
    pub is_patched: bool,
    pub reached: Arc<Mutex<Version>>,
    pub stopwatch: Stopwatch,
    pub stop: CancellationToken,
}

pub type Consuming<'a> = std::pin::Pin<Box<dyn Future<Output = anyhow::Result<()>> + Send + 'a>>;

impl<T: Send + 'static> Recorder<T> {
    pub fn spawn(
        mut self,
        consume: impl FnOnce(&mut Self) -> Consuming<'_> + Send + 'static,
    ) -> Task<T> {
        AbortOnDropHandle::new(tokio::spawn(async move {
            let ended = self.stop.clone().run_until_cancelled(consume(&mut self)).await;
            ended.transpose().with_context(|| self.log.client.clone())?;
            Ok(self.log)
        }))
    }

    pub fn note(&mut self, entry: T) {
        self.log.entries.push((self.stopwatch.now(), entry));
    }

    pub fn selections(&self) -> Vec<Selection> {
        let select = |span: &Span| match Selection::table(TABLES[span.table]) {
            whole if span.keys == Span::ALL_KEYS => whole,
            whole => whole.start(span.keys.start).end(span.keys.end),
        };
        let selections = self.log.spans.iter().map(select);
        selections.map(|it| if self.is_patched { it.patch() } else { it }).collect()
    }
}

impl Recorder<Seen> {
    pub fn open(&mut self, client: &Client, cursor: Option<&Cursor>) -> anyhow::Result<Watch> {
        self.note(Seen::Opened { after: cursor.map(|at| at.version().into()) });
        Ok(match cursor {
            Some(cursor) => client.resume(self.selections(), cursor)?,
            None => client.watch(self.selections())?,
        })
    }

    /// Notes what comes next. `None` for an error.
    pub async fn next(&mut self, watch: &mut Watch) -> anyhow::Result<Option<Signal>> {
        tokio::task::coop::consume_budget().await;
        let next = watch.next().await;
        match &next {
            Ok(Signal::Progress(at)) => {
                self.note(Seen::Progress(at.version().into()));
                *self.reached.lock() = at.version().into();
            }
            Ok(Signal::Schema(_)) => {}
            Ok(signal @ (Signal::Alter(_) | Signal::Repair(_))) if !self.is_patched => {
                bail!("it asked for no patches, and got {signal:?}")
            }
            Ok(signal) => self.note(translate(signal)?),
            Err(error) => self.note(Seen::Error(error.to_string())),
        }
        Ok(next.ok())
    }
}

fn translate(signal: &Signal) -> anyhow::Result<Seen> {
    let table = signal.table().and_then(|of| TABLES.iter().position(|t| *t == of.name().name()));
    let table = table.with_context(|| format!("{signal:?} is of no table of ours"))?;
    let key = |record: &Record| anyhow::Ok(record.row.text("id").context("no key")?.parse()?);
    let value = |record: &Record| record.row.decode::<Hashed>().map(|row| row.value);
    Ok(match signal {
        Signal::Resync(_, cause) => Seen::Resync { table, reason: cause.reason.into() },
        Signal::Row(record) => Seen::Row { table, key: key(record)?, value: value(record)? },
        Signal::SnapshotEnd(_) => Seen::SnapshotEnd { table },
        Signal::Alter(_) => Seen::Alter { table },
        Signal::Repair(repair) => Seen::Repair {
            table,
            reason: repair.cause.reason.into(),
            misses_events: repair.missed != Missed::Nothing,
        },
        Signal::Remove(record) => Seen::Remove { table, key: key(record)? },
        Signal::Event(event) => {
            let (key, op) = match &event.change {
                watchd_sdk::Change::Insert(record) => (key(record)?, Op::Insert(value(record)?)),
                watchd_sdk::Change::Update(record) => (key(record)?, Op::Update(value(record)?)),
                watchd_sdk::Change::Delete(record) => (key(record)?, Op::Delete),
                watchd_sdk::Change::Truncate(_) => (0, Op::Truncate),
            };
            Seen::Event {
                version: event.version.into(),
                ordinal: event.ordinal,
                change: Change { table, key, op },
            }
        }
        _ => bail!("cannot record {signal:?}"),
    })
}
