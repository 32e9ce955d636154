//! A client that reads a view of all the tables.

use std::time::Duration;

use watchd_sdk::{Client, Error, Fresh};

use super::recorder::Recorder;
use crate::history::Read;
use crate::run::rows::{Hashed, digest};

/// Between two answers, each of which is hashed whole.
const PACE: Duration = Duration::from_millis(40);

pub async fn run(
    recorder: &mut Recorder<Read>,
    client: Client,
    fresh: Fresh,
) -> anyhow::Result<()> {
    let view = client.view_of::<(Hashed, Hashed, Hashed)>(recorder.selections()).await?;
    let mut last = None;
    loop {
        tokio::time::sleep(PACE).await;
        let as_of = (fresh == Fresh::Linearizable).then(|| recorder.stopwatch.now());
        // `changed` would hide a version that falls.
        let answer = match view.read(fresh).await {
            Err(Error::Stale(_) | Error::Unavailable(_)) if as_of.is_some() => continue,
            // Every token is refused while the tokens file is missing.
            Err(Error::Denied(_)) => continue,
            answer => answer?,
        };
        let version = answer.version.into();
        let digest = digest(&answer.value);
        if last.replace((version, digest)) != Some((version, digest)) || as_of.is_some() {
            recorder.note(Read { version, digest, as_of });
            *recorder.reached.lock() = version;
        }
    }
}
