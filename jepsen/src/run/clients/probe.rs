//! A client that stays at the edge of retention, where a cursor is the likeliest to miss a change.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use watchd_sdk::{Client, Cursor, Signal};

use super::recorder::Recorder;
use crate::history::Seen;

const PACE: Duration = Duration::from_millis(400);
/// How many cursors further it reads from one that resumes.
const READ_AHEAD: usize = 20;

/// All that another client has been given, in order.
pub type Cursors = Arc<Mutex<Vec<Cursor>>>;

pub async fn run(
    recorder: &mut Recorder<Seen>,
    client: Client,
    cursors: Cursors,
) -> anyhow::Result<()> {
    let mut oldest = 0;
    loop {
        tokio::time::sleep(PACE).await;
        // A binary search that first tries where the edge last was.
        let mut guess = oldest;
        let mut newest = cursors.lock().len().saturating_sub(READ_AHEAD);
        while oldest < newest {
            let [from, to] = [guess, guess + READ_AHEAD].map(|index| cursors.lock()[index].clone());
            match resumes(recorder, &client, &from, &to).await? {
                true => newest = guess,
                false => oldest = guess + 1,
            }
            guess = oldest.midpoint(newest);
        }
    }
}

async fn resumes(
    recorder: &mut Recorder<Seen>,
    client: &Client,
    from: &Cursor,
    to: &Cursor,
) -> anyhow::Result<bool> {
    let mut watch = recorder.open(client, Some(from))?;
    loop {
        match recorder.next(&mut watch).await? {
            Some(Signal::Resync(..)) => return Ok(false),
            Some(Signal::Progress(at)) if at.version() >= to.version() => return Ok(true),
            _ => {}
        }
    }
}
