//! The bodies that stream. One that fails is broken off, so that it never passes for a whole answer.

use std::time::Duration;

use axum::body::Body;
use futures::stream::{self, Stream, StreamExt};
use tonic::Status;
use watchd_net::server::describe_error;
use watchd_sdk::{Row, Signal};

use crate::batches::{Batches, Collected};
use crate::following::Item;
use crate::lines::{Encoder, write_row};
use crate::stall;

/// Breaking off discards what has not been written, so the line that says why goes this much earlier.
const ERROR_LINE_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    Lines,
    /// Server-sent events. Only progress has an id, so a client comes back with its last cursor.
    Events,
}

impl Framing {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Lines => "application/x-ndjson",
            Self::Events => "text/event-stream",
        }
    }

    fn around(self) -> (&'static str, &'static str) {
        match self {
            Self::Lines => ("", "\n"),
            Self::Events => ("data: ", "\n\n"),
        }
    }

    fn frame(self, object: &str) -> Vec<u8> {
        let (before, after) = self.around();
        [before, object, after].concat().into()
    }

    fn write(
        self,
        encoder: &mut Encoder,
        item: &Item<Status>,
        out: &mut Vec<u8>,
    ) -> Result<(), Status> {
        let signal = match item {
            Item::Signal(signal) => signal,
            Item::Waiting(why) => {
                let detail = serde_json::Value::from(why.message());
                out.extend(self.frame(&format!(r#"{{"type":"heartbeat","detail":{detail}}}"#)));
                return Ok(());
            }
        };
        let (before, after) = self.around();
        if let (Self::Events, Signal::Progress(cursor)) = (self, signal) {
            out.extend_from_slice(format!("id: {cursor}\n").as_bytes());
        }
        out.extend_from_slice(before.as_bytes());
        encoder.write(signal, out)?;
        out.extend_from_slice(after.as_bytes());
        Ok(())
    }

    /// The `error` line, and then the break.
    pub fn failure(self, status: Status) -> impl Stream<Item = Result<Vec<u8>, Status>> {
        let line =
            self.frame(&format!(r#"{{"type":"error","error":{}}}"#, describe_error(&status)));
        stream::iter([Ok(line)]).chain(stream::once(async {
            tokio::time::sleep(ERROR_LINE_DELAY).await;
            Err(status)
        }))
    }
}

pub fn of_signals(signals: Batches<Item<Status>>, framing: Framing, text: bool) -> Body {
    let chunks = stream::try_unfold(
        (signals, Encoder::new(text)),
        move |(mut signals, mut encoder)| async move {
            let mut chunk = Vec::new();
            let write = |item| framing.write(&mut encoder, &item, &mut chunk).map(|()| chunk.len());
            Ok(match signals.collect(write).await? {
                Collected::Items => Some((chunk, (signals, encoder))),
                Collected::Silence => {
                    Some((framing.frame(r#"{"type":"heartbeat"}"#), (signals, encoder)))
                }
                Collected::End => None,
            })
        },
    );
    Body::from_stream(stall::guard(chunks).flat_map(move |chunk| match chunk {
        Ok(chunk) => stream::iter([Ok(chunk)]).left_stream(),
        Err(status) => framing.failure(status).right_stream(),
    }))
}

/// The next rows as lines, or `None` after the last.
async fn next_rows(rows: &mut Batches<Row>, text: bool) -> Result<Option<Vec<u8>>, Status> {
    let mut chunk = Vec::new();
    let mut write = |row| {
        write_row(&row, text, &mut chunk);
        chunk.push(b'\n');
        Ok(chunk.len())
    };
    loop {
        match rows.collect(&mut write).await? {
            Collected::Items => return Ok(Some(chunk)),
            Collected::Silence => {}
            Collected::End => return Ok(None),
        }
    }
}

/// Every line is a row, so a failure has no line of its own.
pub fn of_rows(rows: Batches<Row>, text: bool) -> Body {
    Body::from_stream(stall::guard(stream::try_unfold(rows, move |mut rows| async move {
        Ok::<_, Status>(next_rows(&mut rows, text).await?.map(|chunk| (chunk, rows)))
    })))
}
