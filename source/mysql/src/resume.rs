//! Whether a server continues what the cluster has read. MySQL keeps no place for a reader, so the
//! coordinators keep a token.

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use watchd_proto::faults::wall_clock;
use watchd_proto::pb::{self, Reason};
use watchd_source::SourceError;

use crate::binlog::log::{Log, Point};
use crate::binlog::{Binlog, Transaction};
use crate::gtid::GtidSet;
use crate::server::{Server, Sql, Variables, error_code};

const BINLOG_UNREADABLE: u16 = 1236;

#[derive(Serialize, Deserialize)]
pub struct Token {
    /// The one that was being read.
    pub server: [u8; 16],
    /// What its log had before the cluster began to read it. `executed` takes a few seconds to get past that.
    pub joined: GtidSet,
    pub executed: GtidSet,
    /// By this one, a server is known that was restored and has used the same GTIDs again.
    pub last: Option<Transaction>,
}

pub struct Located {
    pub point: Point,
    /// What begins both this server's log and that of the one that was being read. A write to a
    /// replica ends it, since all that follows has other positions.
    pub common_start: GtidSet,
}

impl Token {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }

    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("it has only text and numbers").into()
    }

    /// Whether a server that has `executed` was ever a replica of the one that was being read.
    pub fn has_followed(&self, executed: &GtidSet) -> bool {
        !executed.without(&self.joined).of_server(self.server).is_empty()
    }

    /// What a server that has `executed` has of the log of the one that was being read.
    pub fn shared_with(&self, executed: &GtidSet) -> GtidSet {
        let unknown = executed.without(&self.executed).without(&self.joined);
        let from_elsewhere = unknown.without(&unknown.of_server(self.server));
        executed.without(&from_elsewhere)
    }

    /// Where to go on, or why the history cannot.
    pub async fn locate(
        &self,
        server: &Server,
        sql: &mut Sql,
    ) -> Result<Result<Located, pb::Cause>> {
        let end = sql.log_end().await?;
        let purged = sql.gtids("gtid_purged").await?;
        // What has been streamed may not be in `gtid_executed` yet.
        sql.visible_end().await?;
        let executed = sql.gtids("gtid_executed").await?;
        let lost = self.executed.without(&executed);
        let unread = purged.without(&self.executed);
        if lost == self.executed {
            return Ok(Err(Reason::SourceReplaced
                .because("the server has none of the transactions that were streamed")));
        } else if !lost.is_empty() {
            return Ok(Err(Reason::HistoryForked
                .because(format!("the server lacks transactions that were streamed: {lost}"))));
        } else if !unread.is_empty() {
            return Ok(Err(purged_cause(&unread)));
        }
        let last = self.last.clone().filter(|it| !purged.contains(&it.gtid));
        let before = last
            .as_ref()
            .map_or(self.executed.clone(), |it| self.executed.without(&(&it.gtid).into()));
        let (at, first) = match Binlog::find_unknown(server, &before).await {
            Err(error) if error_code(&error) == Some(BINLOG_UNREADABLE) => {
                return Ok(Err(
                    Reason::SlotLost.because(format!("the binlog cannot be read: {error}"))
                ));
            }
            found => found?,
        };
        if last.is_some() && first != last {
            let why = "the server has other transactions than were streamed: it was restored, or was written to as a replica";
            return Ok(Err(Reason::HistoryForked.because(why)));
        }
        let point = Point { executed: self.executed.clone(), last, at };
        let shared = self.shared_with(&executed);
        if self.server == server.uuid() {
            return Ok(Ok(Located { point, common_start: shared }));
        }
        // It fails if the server has run them in another order.
        let log = Log::open(server, point.clone()).await?;
        match log.start_within(&shared, &end.at).await {
            Ok(common_start) => Ok(Ok(Located { point, common_start })),
            Err(error) => match error.downcast_ref() {
                Some(SourceError::HistoryLost(cause)) => Ok(Err(cause.clone())),
                _ => Err(error),
            },
        }
    }
}

fn purged_cause(unread: &GtidSet) -> pb::Cause {
    Reason::SlotLost.because(format!(
        "the binlogs no longer have transactions that were not streamed: {unread}. \
         If they expired, raise binlog_expire_logs_seconds. If an import has set gtid_purged, its rows \
         are not logged either: run `watchd verify --repair` when it has ended"
    ))
}

/// The end of the log, for a new history.
pub async fn newest_point(server: &Server, sql: &mut Sql) -> Result<Point> {
    let executed = sql.gtids("gtid_executed").await?;
    let logged = executed.without(&sql.gtids("gtid_purged").await?);
    let last = logged.of_server(server.uuid()).highest();
    let before = last.as_ref().map_or(executed.clone(), |it| executed.without(&it.into()));
    let (at, first) = Binlog::find_unknown(server, &before).await?;
    Ok(Point { executed, last: first.filter(|it| Some(&it.gtid) == last.as_ref()), at })
}

/// `None` if the binlogs are kept for ever. `needed` is the time of the oldest commit that is still needed.
pub fn expiry(variables: &Variables, needed: Option<i64>) -> Option<pb::LogExpiry> {
    let kept_seconds = variables.get("binlog_expire_logs_seconds").parse().ok();
    let is_on = variables.get("binlog_expire_logs_auto_purge") == "ON";
    let age = needed.map_or(0, |micros| watchd_proto::micros_of(wall_clock()) - micros);
    let needed_seconds = (age / 1_000_000).try_into().unwrap_or(0);
    Some(pb::LogExpiry {
        kept_seconds: kept_seconds.filter(|it| is_on && *it > 0)?,
        needed_seconds,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_former_primary_shares_what_it_passed_on_and_what_it_has_followed() {
        const OLD: &str = "01010101-0101-0101-0101-010101010101";
        const NEW: &str = "02020202-0202-0202-0202-020202020202";
        let set = |text: String| text.parse::<GtidSet>().unwrap();
        let joined = set(format!("{OLD}:1-8"));
        let executed = set(format!("{OLD}:1-5"));
        let token = Token { server: [2; 16], joined: joined.clone(), executed, last: None };

        let followed = set(format!("{OLD}:1-8,{NEW}:1-3"));
        assert_eq!(token.shared_with(&followed), followed);
        assert!(token.has_followed(&followed));
        let with_lost_commits = set(format!("{OLD}:1-20"));
        assert_eq!(token.shared_with(&with_lost_commits), joined);
        assert!(!token.has_followed(&with_lost_commits));

        // A write to the replica ended `joined` early.
        let executed = set(format!("{OLD}:1-12,{NEW}:1-3"));
        assert!(!Token { executed, ..token }.has_followed(&with_lost_commits));
    }

    #[test]
    fn the_stored_sample_is_read_whole() {
        let stored = include_bytes!("../../../compatibility/states-1/mysql-token.json");
        assert_eq!(Token::decode(stored).unwrap().encode(), stored.trim_ascii());
    }
}
