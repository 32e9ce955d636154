//! The source and its reader, as `status` shows them.

use std::fmt;

use serde::Serialize;
use watchd_proto::{Lsn, Topology, pb};

use super::{or_none, size};

#[derive(Serialize)]
pub struct Source {
    reader: Option<String>,
    history: Option<String>,
    history_began_because: Option<String>,
    /// How far its WAL is known to reach.
    end: Option<String>,
    received: Option<String>,
    acknowledged: Option<String>,
    retained_wal_bytes: Option<u64>,
    /// The WAL that the reader has yet to receive.
    lag_bytes: Option<u64>,
    histories_lost: u64,
    detached: bool,
    problem: Option<String>,
}

impl Source {
    pub fn new(topology: &Topology, reading: Option<&pb::ReaderReport>) -> Self {
        let streaming = reading.filter(|reading| reading.problem.is_empty());
        Self {
            reader: topology.reader.as_ref().map(|reader| reader.node.clone()),
            history: topology.source.as_ref().map(|source| format!("{:x}", source.history)),
            history_began_because: topology
                .source
                .as_ref()
                .and_then(|source| Some(source.cause.as_ref()?.to_string())),
            end: reading
                .filter(|reading| reading.source_lsn != 0)
                .map(|reading| Lsn(reading.source_lsn.max(reading.received_lsn)).to_string()),
            received: streaming.map(|reading| Lsn(reading.received_lsn).to_string()),
            acknowledged: streaming.map(|reading| Lsn(reading.acknowledged_lsn).to_string()),
            retained_wal_bytes: reading
                .filter(|reading| reading.source_lsn != 0)
                .map(|reading| reading.retained_bytes),
            lag_bytes: streaming
                .map(|reading| reading.source_lsn.saturating_sub(reading.received_lsn)),
            histories_lost: topology.source.as_ref().map_or(0, |source| source.losses),
            detached: topology.attachment == pb::Attachment::Detached,
            problem: reading
                .map(|reading| reading.problem.clone())
                .filter(|problem| !problem.is_empty()),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "history  {} ({})",
            or_none(&self.history),
            or_none(&self.history_began_because)
        )?;
        match (&self.problem, &self.received) {
            (Some(problem), _) => {
                writeln!(f, "reader   {}, NOT STREAMING: {problem}", or_none(&self.reader))?
            }
            (None, received) => {
                let (reader, acknowledged) = (or_none(&self.reader), or_none(&self.acknowledged));
                writeln!(
                    f,
                    "reader   {reader}, received {}, acknowledged {acknowledged}",
                    or_none(received)
                )?;
            }
        }
        let (retained, lag, lost) =
            (size(self.retained_wal_bytes), size(self.lag_bytes), self.histories_lost);
        writeln!(f, "WAL      {retained} retained, {lag} not yet received; histories lost: {lost}")
    }
}
