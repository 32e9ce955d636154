//! Taking the slot, and finding out whether it continues what the cluster has read.

use std::sync::Arc;

use tokio_postgres::Client;
use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, pb};
use watchd_source::{
    Attached, Claim, Connection, Continuity, Positions, Promotion, Result, SourceError, Spill,
    async_trait,
};

use crate::failover::{Kinship, StandbyWatch, followed_run, identify};
use crate::release;
use crate::session::PostgresSession;
use crate::settings::PostgresSource;
use crate::slot::{self, Purpose, Slot};
use crate::stream::{PostgresStream, SlotReader, StreamShare};
use crate::wire::{Replication, quote_ident, quote_literal};

pub struct PostgresConnection {
    /// With only the primary's host.
    source: PostgresSource,
    standbys: StandbyWatch,
    claim: Claim,
    sql: Client,
    replication: Replication,
    slot: String,
}

impl PostgresConnection {
    pub async fn open(all: &PostgresSource, claim: Claim) -> Result<(Continuity, Self)> {
        let (source, sql) = all.primary_for(&claim).await?;
        let name = source.examine(&sql).await?;
        let mut replication = source.connection.replication().await?;
        let identity = identify(&mut replication, &source.publication).await?;
        let found = free_slot(&sql, &name, &claim).await?;

        let was_read = claim.known.as_ref().is_some_and(|known| is_same_database(known, &identity));
        let is_ours = was_read && claim.owns_slot(&name);
        if found.is_some() && !is_ours {
            source.check_takeover(&name, found.as_ref())?;
            tracing::warn!(
                "replication slot {name} is left from another cluster, and is made anew"
            );
        }
        let mut continuity = Continuity {
            identity: identity.clone(),
            database: replication.query_value("SELECT current_database()").await?,
            slot: name.clone(),
            ..Continuity::default()
        };
        if let Some(known) = &claim.known {
            let position = usable_position(found, &name, is_ours);
            match Kinship::of(&identity, known, &claim.old_primaries) {
                Kinship::Same => {
                    continuity.identity = known.clone();
                    continuity.loss = position.err().map(|why| Reason::SlotLost.because(why));
                }
                Kinship::Successor(switch_point) | Kinship::Sibling(switch_point) => {
                    let has_slot = position.is_ok_and(|position| position <= switch_point);
                    let followed_run = followed_run(&sql, &identity).await?;
                    continuity.promotion = Some(Promotion { switch_point, has_slot, followed_run });
                    continuity.loss = Some(Reason::HistoryForked.because(format!(
                        "the source went from timeline {} to {} at {switch_point}{}: a standby was promoted, or a backup restored",
                        known.timeline,
                        identity.timeline,
                        if has_slot { "" } else { ", with no usable copy of the slot" }
                    )));
                }
                Kinship::OldPrimary => continuity.is_old_primary = true,
                Kinship::Stranger => continuity.loss = Some(replaced(known, &identity)),
            }
        }
        let own_name = quote_literal(&slot::reader_name(&claim));
        replication.query(&format!("SET application_name = {own_name}")).await?;
        let standbys = StandbyWatch::new(
            source.clone(),
            (identity, slot::run(&sql).await?),
            claim.clone(),
            all.hosts_besides(&source)?,
        );
        Ok((continuity, Self { source, standbys, claim, sql, replication, slot: name }))
    }
}

fn usable_position(
    found: Option<Slot>,
    name: &str,
    is_ours: bool,
) -> std::result::Result<Lsn, String> {
    match found.filter(|slot| !slot.is_temporary) {
        None => Err(format!(
            "replication slot {name} is gone: it was dropped or detached, or the source was restored without it"
        )),
        Some(slot) if slot.unusable => Err(format!(
            "PostgreSQL invalidated replication slot {name}: see its max_slot_wal_keep_size"
        )),
        Some(_) if !is_ours => {
            Err(format!("replication slot {name} is not the one that this cluster made"))
        }
        Some(slot) => Ok(slot.confirmed),
    }
}

#[async_trait]
impl Connection for PostgresConnection {
    async fn reset_slot(&mut self) -> Result<()> {
        self.claim.require_lease("create the slot")?;
        slot::remove(&self.sql, &self.slot).await?;
        let waiting = |why| self.claim.reader.note_wait(why);
        slot::create(&mut self.replication, &self.sql, (&self.slot, Purpose::Stream), waiting)
            .await?;
        Ok(())
    }

    async fn attach(self: Box<Self>, spill: Arc<Spill>) -> Result<Attached> {
        let Self { source, standbys, claim, sql, mut replication, slot: name } = *self;
        let release = release::check(&mut replication).await?;
        if release.has_failover_slots()
            && slot::find(&sql, &name).await?.is_some_and(|it| !it.is_failover)
        {
            replication
                .query(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", quote_ident(&name)))
                .await?;
        }
        let may_stream = source.fallback.may_stream(slot::flushed_wal(&sql).await?);
        let run = slot::run(&sql).await?;
        let sql = Arc::new(sql);
        let share = Arc::<StreamShare>::default();
        let reader = SlotReader {
            connection: source.connection.clone(),
            name: slot::reader_name(&claim),
            slot: name.clone(),
            run,
            publication: source.publication.clone(),
            may_stream,
            sql: sql.clone(),
            share: share.clone(),
        };
        let (receiver, floor) = reader.stream(replication, Lsn(0)).await?;
        let end = slot::flushed_wal(&sql).await?;

        *share.positions.lock() = Positions { received: floor, acknowledged: floor };
        let stream = PostgresStream::new(&source, (receiver, reader), floor, spill);
        let session = PostgresSession::open(source, standbys, sql, name, run, share).await?;
        Ok(Attached { floor, end, run, stream: Box::new(stream), session: Arc::new(session) })
    }
}

/// Finds the slot, and ends the connection of an earlier reader that still has it.
pub async fn free_slot(sql: &Client, name: &str, claim: &Claim) -> Result<Option<Slot>> {
    let found = slot::find(sql, name).await?;
    match found.as_ref().and_then(|slot| slot.holder.as_ref()) {
        Some((pid, holder)) if *holder == slot::reader_name(claim) => {
            claim.require_lease("end the previous reader's connection")?;
            slot::evict(sql, *pid).await?;
        }
        Some((pid, holder)) => {
            return Err(SourceError::unavailable(format!(
                "replication slot {name} is in use by PostgreSQL pid {pid} ({holder:?}). \
                 If that is another cluster, give this one its own with --slot"
            )));
        }
        None => {}
    }
    Ok(found)
}

fn is_same_database(old: &pb::SourceIdentity, new: &pb::SourceIdentity) -> bool {
    (&old.system_id, old.database_oid) == (&new.system_id, new.database_oid)
}

fn replaced(old: &pb::SourceIdentity, new: &pb::SourceIdentity) -> pb::Cause {
    if !is_same_database(old, new) {
        Reason::SourceReplaced
            .because("the source is another PostgreSQL cluster or database than before")
    } else {
        Reason::SourceReplaced.because(format!(
            "the publication is now {:?}, not {:?}",
            new.publication, old.publication
        ))
    }
}
