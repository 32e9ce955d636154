//! Running a sink with no cluster, as `watchd replay` does from an archive.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use watchd_proto::{KeyRange, TableName, pb};

use super::worker::{Ending, Job, Signals, Worker};
use super::{Claim, Sink};
use crate::{Cursor, Epoch, Error};

/// Feeds `sink` the signals that `open` gives from after a cursor, until they end.
pub async fn replay<S: Sink>(
    mut sink: S,
    tables: Vec<TableName>,
    time_limit: Duration,
    open: impl Fn(Option<&Cursor>) -> Signals + Send + Sync + 'static,
) -> Result<(), Error> {
    let ledger = sink.ledger().await.map_err(|error| Error::Application(error.to_string()))?;
    let cursor = &ledger.entries()[0].cursor;
    if ledger.entries().iter().any(|entry| entry.cursor != *cursor) {
        let problem = "the target's ranges are at different versions: rebuild it";
        return Err(Error::Invalid(problem.into()));
    }
    // A claim would fence a running sink, also for a replay that cannot even begin.
    open(cursor.as_ref()).next().await.transpose()?;
    let epoch = Epoch(ledger.highest_epoch().0 + 1);
    let claim = Claim { keys: KeyRange::default(), epoch, kind: pb::Kind::Unspecified };
    let job = Job {
        tables,
        open: Box::new(move |_, after| Ok(open(after))),
        time_limit: Some(time_limit),
        record: None,
        keeps_history: false,
        last_commit: Mutex::default(),
        goal: watch::Sender::default(),
        goal_commits: watch::Sender::default(),
        workers: Arc::default(),
    };
    match (Worker { sink: &mut sink, job: &job, report: &Mutex::default() }).run(&claim).await {
        Ending::Drained => Ok(()),
        Ending::Fenced => Err(Error::Application(
            "a running sink has taken the target back: stop it before a replay".into(),
        )),
        Ending::Failed(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use watchd_proto::{History, Lsn, Span};

    use super::*;
    use crate::sink::{Ledger, SinkError};
    use crate::{Cause, Signal, Table, Version};

    /// Refuses every write. If `is_taken_over`, another instance has claimed the target by then.
    struct Colliding {
        ledger: Ledger,
        is_taken_over: bool,
    }

    impl Sink for Colliding {
        async fn ledger(&mut self) -> Result<Ledger, SinkError> {
            Ok(self.ledger.clone())
        }

        async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
            self.ledger.claim(claim)?;
            Ok(self.ledger.clone())
        }

        async fn write(&mut self, _: &[Signal]) -> Result<(), SinkError> {
            if self.is_taken_over {
                let (keys, kind) = (KeyRange::default(), pb::Kind::Unspecified);
                self.ledger.claim(&Claim { keys, epoch: Epoch(9), kind })?;
            }
            Err(SinkError::Stop("a duplicate key".into()))
        }

        async fn commit(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
            self.ledger.advance(claim, cursor)
        }
    }

    #[tokio::test]
    async fn a_write_that_collides_with_a_successor_is_fenced() {
        for (is_taken_over, expected) in [(true, "taken the target back"), (false, "duplicate")] {
            let name = TableName::new("public", "t");
            let table = Table::new(name.clone(), 0, KeyRange::default(), Arc::default());
            let version = Version { history: History(1), lsn: Lsn(10) };
            let signals = [
                Signal::Resync(table.clone(), Cause::new(pb::Cause::default())),
                Signal::SnapshotEnd(table),
                Signal::Progress(Cursor::new(1, version, [(name.clone(), Span::default())].into())),
            ];
            let sink = Colliding { ledger: Ledger::default(), is_taken_over };
            let open =
                move |_: Option<&Cursor>| futures::stream::iter(signals.clone().map(Ok)).boxed();
            let error = replay(sink, vec![name], Duration::MAX, open).await.unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
