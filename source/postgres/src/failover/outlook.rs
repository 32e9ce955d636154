//! Whether a failover right now would keep the history, and what to set if not.

use watchd_proto::pb::{self, FailoverOutcome};

use super::standby::{PrimaryState, StandbyState};
use crate::wire::quote_literal;

const LIST_THEM: &str = "List every standby's host in --postgres, after the primary's";
const RELOAD: &str = "SELECT pg_reload_conf()";

/// `standbys` are the other hosts, each with its address. `None` if there is no standby at all.
pub fn assess(
    primary: &PrimaryState,
    standbys: &[(String, Result<&StandbyState, String>)],
) -> Option<pb::FailoverOutlook> {
    let listed = standbys.iter().map(|(address, state)| match state {
        Ok(state) => of_standby(primary, address, state),
        Err(why) => {
            outlook(FailoverOutcome::Unknown, format!("{address} cannot be asked: {why}"), [])
        }
    });
    let unlisted =
        (standbys.is_empty() && primary.standbys_connected > 0).then(|| of_unlisted(primary));
    listed.chain(unlisted).max_by_key(|it| it.outcome)
}

fn outlook(
    outcome: FailoverOutcome,
    why: String,
    sql: impl IntoIterator<Item = String>,
) -> pb::FailoverOutlook {
    pb::FailoverOutlook { outcome: outcome.into(), why, sql: sql.into_iter().collect() }
}

fn set(settings: &[(&str, &str)]) -> Vec<String> {
    let each = settings.iter().map(|(name, value)| format!("ALTER SYSTEM SET {name} = {value}"));
    each.chain([RELOAD.into()]).collect()
}

fn of_unlisted(primary: &PrimaryState) -> pb::FailoverOutlook {
    use FailoverOutcome::{Loses, Unknown};
    match primary.major {
        ..16 => outlook(
            Unknown,
            format!(
                "only Patroni or pg_failover_slots can copy the slot to a standby of this version, and watchd cannot see whether one does. {LIST_THEM}"
            ),
            [],
        ),
        16 => outlook(
            Loses,
            format!("watchd keeps a slot on each standby, but has none's address. {LIST_THEM}"),
            [],
        ),
        _ if primary.slots_with_feedback.is_empty() => outlook(
            Loses,
            format!(
                "no standby has both primary_slot_name and hot_standby_feedback, without which PostgreSQL does not copy the slot. Set those, sync_replication_slots, and dbname in primary_conninfo. {LIST_THEM}"
            ),
            [],
        ),
        _ => outlook(
            Unknown,
            format!(
                "watchd cannot see whether the standbys have sync_replication_slots, and their copies of the slot. {LIST_THEM}"
            ),
            [],
        ),
    }
}

fn of_standby(
    primary: &PrimaryState,
    address: &str,
    standby: &StandbyState,
) -> pb::FailoverOutlook {
    let loses = |why: String, sql| {
        outlook(FailoverOutcome::Loses, format!("the standby at {address} {why}"), sql)
    };
    let name = &primary.slot_name;
    let mut missing = Vec::new();
    missing.extend((!standby.is_logical).then_some(("wal_level", "logical")));
    missing.extend((!standby.sends_feedback).then_some(("hot_standby_feedback", "on")));
    let usable =
        standby.slot.as_ref().filter(|it| !it.unusable && !it.is_temporary && !it.is_left_over());
    // Patroni may copy the slot by other means.
    let lacks_sync = primary.major >= 17
        && !standby.synchronizes_slots
        && usable.is_none_or(|it| it.is_synchronized);
    missing.extend(lacks_sync.then_some(("sync_replication_slots", "on")));
    if !missing.is_empty() {
        let restart = if standby.is_logical { "" } else { ", and restart it" };
        return loses(
            format!("lacks settings that a copy of slot {name} needs. Run there{restart}:"),
            set(&missing),
        );
    }
    if standby.physical_slot.is_empty()
        && (standby.synchronizes_slots || primary.major == 16 && usable.is_none())
    {
        let why = "has no primary_slot_name, so the primary may remove what a copy of the slot needs. \
                   On the primary, run SELECT pg_create_physical_replication_slot('standby'). Then run on the standby:";
        return loses(why.into(), set(&[("primary_slot_name", "'standby'")]));
    }
    if !standby.is_receiving {
        return loses(
            "is not receiving WAL, so it lacks the latest commits. See its log".into(),
            Vec::new(),
        );
    }
    let Some(confirmed) = primary.confirmed() else {
        let why = format!(
            "the standby at {address} has its settings, and there is no slot {name} to copy yet"
        );
        return outlook(FailoverOutcome::Unknown, why, []);
    };
    if usable.is_none_or(|slot| slot.confirmed > confirmed) {
        let how = match primary.major {
            ..16 => "On this version Patroni or pg_failover_slots must copy it",
            16 => {
                "watchd makes one while it runs, within 15 s unless a transaction is open or a node is down"
            }
            _ => {
                "PostgreSQL copies it within a minute, if primary_conninfo there has a dbname. Otherwise see the standby's log"
            }
        };
        return loses(format!("has no usable copy of slot {name}. {how}"), Vec::new());
    }
    if primary.awaited_slots.contains(&standby.physical_slot) {
        let why = "every standby has the slot, and watchd gets no commit before they do";
        return outlook(FailoverOutcome::Keeps, why.into(), []);
    }
    let ahead = format!(
        "the standby at {address} has the slot, but watchd can get a commit before it does"
    );
    if primary.major < 17 || standby.physical_slot.is_empty() {
        return outlook(FailoverOutcome::KeepsIfCaughtUp, ahead, []);
    }
    let slots = Vec::from_iter(
        primary.awaited_slots.iter().chain([&standby.physical_slot]).map(String::as_str),
    );
    let why =
        format!("{ahead}. To have watchd wait for it, even while it is down, run on the primary:");
    outlook(
        FailoverOutcome::KeepsIfCaughtUp,
        why,
        set(&[("synchronized_standby_slots", &quote_literal(&slots.join(", ")))]),
    )
}
