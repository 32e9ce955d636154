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
