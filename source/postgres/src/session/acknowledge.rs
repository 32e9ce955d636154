//! Tells PostgreSQL how far it may forget, on a timer of its own, whatever the stream is doing.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::Instant;
use watchd_proto::crash_point;
use watchd_source::Positions;

use crate::stream::StreamShare;
use crate::wire::PostgresError;

const TICK: Duration = Duration::from_millis(100);
/// Short enough for any sensible `wal_sender_timeout`.
const STATUS_INTERVAL_MAX: Duration = Duration::from_secs(1);
/// How often an idle server is asked for a sign of life.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const REPLY_PAUSE: Duration = Duration::from_millis(20);
/// A server that is shutting down asks without end, until all is acknowledged or we hang up.
const REPLIES_IN_A_ROW_MAX: u32 = 50;

pub async fn run(share: &StreamShare) -> Result<Infallible, PostgresError> {
    let mut sent: Option<Positions> = None;
    let mut sent_at = Instant::now();
    let mut pinged_at = Instant::now();
    let mut replies = 0;
    loop {
        let is_reply = tokio::time::timeout(TICK, share.reply_asked.notified()).await.is_ok();
        replies = if is_reply { replies + 1 } else { 0 };
        if replies > REPLIES_IN_A_ROW_MAX {
            return Err(PostgresError::transient("PostgreSQL is shutting down"));
        }
        let positions = *share.positions.lock();
        let ping = pinged_at.elapsed() >= PING_INTERVAL;
        let is_due =
            is_reply || ping || sent != Some(positions) || sent_at.elapsed() >= STATUS_INTERVAL_MAX;
        if is_due && let Some(sender) = &mut *share.sender.lock().await {
            let rises = sent.is_some_and(|sent| sent.acknowledged < positions.acknowledged);
            if rises {
                crash_point!(Before, Acknowledge);
            }
            sender.status(positions.received, positions.acknowledged, ping).await?;
            if rises {
                crash_point!(After, Acknowledge);
            }
            sent = Some(positions);
            sent_at = Instant::now();
            pinged_at = if ping { sent_at } else { pinged_at };
        }
        if is_reply {
            tokio::time::sleep(REPLY_PAUSE).await;
        }
    }
}
