//! Which server this is, and where its WAL parts from another's.

use tokio_postgres::Client;
use watchd_proto::{Lsn, Malformed, pb};

use crate::wire::{PostgresError, Replication};

/// What a server is to the one that the cluster has read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kinship {
    Same,
    /// It was promoted from the known timeline, which it shares through this point.
    Successor(Lsn),
    /// Both were promoted from an earlier timeline, and share their WAL through this point.
    Sibling(Lsn),
    /// The cluster has gone on from it, or from a standby of it.
    OldPrimary,
    /// Another PostgreSQL cluster, database or publication.
    Stranger,
}

impl Kinship {
    pub fn of(
        found: &pb::SourceIdentity,
        known: &pb::SourceIdentity,
        old_primaries: &[pb::SourceIdentity],
    ) -> Self {
        let database = |it: &pb::SourceIdentity| {
            (it.system_id.clone(), it.database_oid, it.publication.clone())
        };
        if database(found) != database(known) {
            return Self::Stranger;
        }
        let mut ours = path(known);
        let mut theirs = path(found);
        // Format 1 has only the timeline's number.
        if known.ancestors.is_empty()
            && theirs.iter().any(|(timeline, _)| *timeline == known.timeline)
        {
            theirs.retain(|(timeline, _)| *timeline >= known.timeline);
        }
        // Numbers can repeat, so two timelines are one only if they began at the same point of the same parent.
        let shared = ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
        let last_switch = shared.checked_sub(1).and_then(|last| ours[last].1);
        let ours = ours.drain(shared..).next();
        let theirs = theirs.drain(shared..).next();
        let Some(((our_timeline, our_end), (their_timeline, their_end))) = ours.zip(theirs) else {
            return Self::Same;
        };
        match (our_end, their_end) {
            _ if old_primaries.contains(found) => Self::OldPrimary,
            _ if our_timeline != their_timeline => Self::Sibling(last_switch.unwrap_or_default()),
            (_, None) => Self::OldPrimary,
            (None, Some(theirs)) => Self::Successor(theirs),
            (Some(ours), Some(theirs)) => Self::Sibling(ours.min(theirs)),
        }
    }
}

/// Each timeline, and where it has ended.
fn path(identity: &pb::SourceIdentity) -> Vec<(u32, Option<Lsn>)> {
    let ended = identity.ancestors.iter().map(|it| (it.timeline, Some(Lsn(it.switch_lsn))));
    ended.chain([(identity.timeline, None)]).collect()
}

pub async fn identify(
    replication: &mut Replication,
    publication: &str,
) -> Result<pb::SourceIdentity, PostgresError> {
    let database = "SELECT oid FROM pg_database WHERE datname = current_database()";
    let database_oid =
        replication.query_value(database).await?.parse().map_err(|_| Malformed("oid"))?;
    let system = replication.query("IDENTIFY_SYSTEM").await?;
    let timeline = Replication::field(&system, 1)?.parse().map_err(|_| Malformed("timeline"))?;
    let history = match timeline {
        1 => Vec::new(),
        // `pg_resetwal` and some restores leave no history file.
        _ => match replication.query(&format!("TIMELINE_HISTORY {timeline}")).await {
            Err(error) if error.code() == Some(UNDEFINED_FILE) => Vec::new(),
            history => history?,
        },
    };
    Ok(pb::SourceIdentity {
        system_id: Replication::field(&system, 0)?.to_owned(),
        timeline,
        database_oid,
        publication: publication.to_owned(),
        ancestors: Replication::field(&history, 1)
            .unwrap_or_default()
            .lines()
            .filter_map(parse_line)
            .collect(),
    })
}

const UNDEFINED_FILE: &str = "58P01";

/// `None` for a blank line or a comment.
fn parse_line(line: &str) -> Option<pb::EndedTimeline> {
    let mut fields = line.split_whitespace();
    let timeline = fields.next()?.parse().ok()?;
    Some(pb::EndedTimeline { timeline, switch_lsn: fields.next()?.parse::<Lsn>().ok()?.0 })
}

/// When the last commit that a promoted standby replayed was made, by the old primary's clock, which
/// also names its runs. Zero once the server has been restarted, which forgets that.
pub async fn followed_run(
    sql: &Client,
    identity: &pb::SourceIdentity,
) -> Result<u64, PostgresError> {
    let query = "SELECT coalesce((SELECT (extract(epoch FROM pg_last_xact_replay_timestamp()) * 1000000)::int8
                                  WHERE pg_last_wal_replay_lsn() <= $1::text::pg_lsn), 0)";
    let promoted_at = Lsn(identity.ancestors.last().map_or(0, |it| it.switch_lsn)).to_string();
    Ok(sql.query_one(query, &[&promoted_at]).await?.get::<_, i64>(0).cast_unsigned())
}

#[cfg(test)]
mod tests {
    use super::Kinship::*;
    use super::*;

    fn server(timeline: u32, history: &str) -> pb::SourceIdentity {
        let ancestors = history.lines().filter_map(parse_line).collect();
        pb::SourceIdentity { timeline, ancestors, ..Default::default() }
    }

    #[test]
    fn timelines_are_compared_by_their_histories() {
        let first = server(1, "");
        let second = server(2, "1\t0/10\tno recovery target specified\n");
        let third = server(3, "1\t0/10\tno target\n\n# a comment\n2\t0/20\tno target\n");
        for (found, known, kinship) in [
            (&second, &second, Same),
            (&second, &first, Successor(Lsn(0x10))),
            (&third, &first, Successor(Lsn(0x10))),
            (&third, &second, Successor(Lsn(0x20))),
            (&first, &third, OldPrimary),
            (&second, &third, OldPrimary),
            (&server(2, "1 0/8"), &second, Sibling(Lsn(8))),
            (&server(3, "1 0/10"), &second, Sibling(Lsn(0x10))),
            (&server(3, "1 0/18\n2 0/20"), &second, Sibling(Lsn(0x10))),
            (&second, &server(2, ""), Same),
            (&third, &server(2, ""), Successor(Lsn(0x20))),
            (&pb::SourceIdentity { database_oid: 9, ..second.clone() }, &first, Stranger),
        ] {
            assert_eq!(Kinship::of(found, known, &[]), kinship, "{found:?} to {known:?}");
        }
        let sibling = server(2, "1 0/8");
        assert_eq!(Kinship::of(&sibling, &second, std::slice::from_ref(&sibling)), OldPrimary);
    }
}
