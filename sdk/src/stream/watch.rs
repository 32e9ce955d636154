//! The watch stream.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::Stream;
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior};
use tokio_util::task::AbortOnDropHandle;
use watchd_net::cluster::WaitReason;
use watchd_proto::{Cursor, Malformed, Op};

use super::selection::Selection;
use super::signal::{Event, Record, Signal};
use super::task::{Update, WatchTask};
use crate::{Client, Error};

/// The changes to some tables, in one order, from [`Client::watch`] or [`Client::resume`].
///
/// It finds the nodes, survives their failures, and never repeats or skips an event. An error does
/// not end it: ask again to keep waiting. It is also a [`Stream`].
///
/// ```no_run
/// # use watchd_sdk::Signal;
/// # async fn example(watchd: watchd_sdk::Client) -> Result<(), watchd_sdk::Error> {
/// let mut watch = watchd.watch(["plans"])?;
/// loop {
///     match watch.next().await? {
///         Signal::Resync(table, cause) => println!("forget {}: {}", table.name(), cause.detail),
///         Signal::Row(record) => println!("hold {:?}", record.row.key()),
///         Signal::Event(event) => println!("apply {:?}", event.change),
///         Signal::Progress(cursor) => println!("complete through {}", cursor.version()),
///         _ => {}
///     }
/// }
/// # }
/// ```
pub struct Watch {
    updates: mpsc::Receiver<Update>,
    /// The update being taken apart.
    current: Option<Update>,
    /// Paces the error for an update that cannot be read, so that a consumer who asks again does not spin.
    repeats: Option<Interval>,
    pub(crate) wait_reason: WaitReason,
    _task: AbortOnDropHandle<()>,
}

fn error_repeats() -> Interval {
    let mut repeats = tokio::time::interval(Duration::from_secs(1));
    repeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    repeats
}

impl Watch {
    pub(crate) fn start(
        client: Client,
        selections: Vec<Selection>,
        cursor: Option<&Cursor>,
    ) -> Result<Self, Error> {
        let (sender, updates) = mpsc::channel(client.read_ahead);
        let task = WatchTask::new(client, selections, cursor, sender)?;
        let wait_reason = task.retry.wait_reason.clone();
        Ok(Self {
            updates,
            current: None,
            repeats: None,
            wait_reason,
            _task: AbortOnDropHandle::new(tokio::spawn(task.run())),
        })
    }

    /// Waits for the next signal. Safe to cancel.
    pub async fn next(&mut self) -> Result<Signal, Error> {
        std::future::poll_fn(|context| self.poll_signal(context)).await
    }

    fn poll_signal(&mut self, context: &mut Context<'_>) -> Poll<Result<Signal, Error>> {
        loop {
            match self.unpack() {
                Ok(Some(signal)) => return Poll::Ready(Ok(signal)),
                Ok(None) => self.current = None,
                // The frame stays in place, so that no later progress can pass over it.
                Err(malformed) => {
                    ready!(self.repeats.get_or_insert_with(error_repeats).poll_tick(context));
                    return Poll::Ready(Err(Error::Unavailable(format!(
                        "the cluster sent a {malformed}"
                    ))));
                }
            }
            match ready!(self.updates.poll_recv(context)) {
                Some(Update::Signal(signal)) => return Poll::Ready(Ok(signal)),
                Some(Update::Error(error)) => return Poll::Ready(Err(error)),
                Some(update) => self.current = Some(update),
                None => {
                    return Poll::Ready(Err(Error::Unavailable(
                        "the watch's runtime has stopped".into(),
                    )));
                }
            }
        }
    }

    fn unpack(&mut self) -> Result<Option<Signal>, Malformed> {
        let Some(update) = &mut self.current else { return Ok(None) };
        match update {
            Update::Rows(table, rows) => {
                let mut rest = rows.clone();
                let record = rest.pop_front().map(|frame| Record::new(table, frame)).transpose()?;
                *rows = rest;
                Ok(record.map(Signal::Row))
            }
            Update::Events(history, sighting, tables, events) => {
                let mut rest = events.clone();
                let Some(frame) = rest.pop_front() else { return Ok(None) };
                let (id, op) = frame.first().map(|it| (it.table(), it.op())).unwrap_or_default();
                let (_, table) =
                    tables.iter().find(|(known, _)| *known == id).ok_or(Malformed("event"))?;
                let signal = match op {
                    Op::Row => Signal::Row(Record::new(table, frame)?),
                    Op::Remove => Signal::Remove(Record::new(table, frame)?),
                    _ => Signal::Event(Event {
                        sighting: *sighting,
                        ..Event::new(table, *history, frame)?
                    }),
                };
                *events = rest;
                Ok(Some(signal))
            }
            Update::Signal(_) | Update::Error(_) => Ok(None),
        }
    }
}

impl Stream for Watch {
    type Item = Result<Signal, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_signal(context).map(Some)
    }
}
