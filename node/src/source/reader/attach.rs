//! Taking hold of the slot, and deciding whether the source still continues our history.

use tokio_postgres::Client;
use watchd_net::clock;
use watchd_proto::pb::Reason;
use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{History, Lsn, pb};

use super::{HALTED, Reader};
use crate::source::slot::{self, Purpose, Slot};
use crate::source::wire::{SourceError, WalReceiver, WalSender, quote_ident, quote_literal};

pub struct Attached {
    pub sql: Client,
    pub receiver: WalReceiver,
    pub sender: WalSender,
    pub history: History,
    pub slot: String,
    /// Exclusive: the stream starts after it.
    pub floor: Lsn,
    /// How far the source's WAL went once we had the slot.
    pub source_lsn: Lsn,
}

impl Reader {
    /// `broken` is why the current history cannot go on, if the last stream showed that.
    pub(super) async fn attach(&self, broken: Option<pb::Cause>) -> Result<Attached, SourceError> {
        let source = &self.source;
        let sql = source.connection.sql().await?;
        self.note_answer();
        let server = source.examine(&sql).await?;
        let mut replication = source.connection.replication().await?;
        let identity = slot::identify(&mut replication, source, server.database_oid).await?;
        let topology = self.link.topology();
        let name = &server.slot;
        let found = self.free_slot(&sql, name).await?;

        let known = topology.source.as_ref();
        let same_source = known.is_some_and(|known| known.identity.as_ref() == Some(&identity));
        let read_before = known.and_then(|known| known.identity.as_ref());
        if found.is_some() && !read_before.is_some_and(|old| is_same_database(old, &identity)) {
            source.check_takeover(name, found.as_ref())?;
            tracing::warn!(
                "replication slot {name} is left from another cluster, and is made anew"
            );
        }
        let cause = match (known, found) {
            (None, _) => Some(Reason::Initial.because("the cluster is new")),
            (Some(known), _) if !same_source => Some(replaced(&known.identity.clone().unwrap_or_default(), &identity)),
            (_, None) => Some(Reason::SlotLost.because(format!(
                "replication slot {name} is gone: it was dropped or detached, or the source was restored without it"
            ))),
            (_, Some(slot)) if slot.unusable => Some(Reason::SlotLost.because(format!(
                "PostgreSQL invalidated replication slot {name}: see its max_slot_wal_keep_size"
            ))),
            _ => broken,
        };
        let mut history = topology.history();
        replication
            .query(&format!("SET application_name = {}", quote_literal(&self.application_name())))
            .await?;
        if let Some(cause) = cause {
            self.require_lease("begin a new history")?;
            // The history ends before the slot is touched, so that no crash can hide the break.
            // One in which no table was listed yet holds nothing, and can be kept.
            if !same_source || known.is_some_and(|known| known.listed) {
                if source.halt_on_history_loss && known.is_some_and(|known| !known.may_end) {
                    return Err(SourceError::misconfigured(format!(
                        "{HALTED}, because the history is lost ({cause}). \
                         Run `watchd source attach` to begin a new one, in which every consumer gets a resync"
                    )));
                }
                if known.is_some() {
                    tracing::error!(
                        "the history is broken, so every consumer gets a resync: {cause}"
                    );
                }
                let update = Update::NewHistory(pb::NewHistory {
                    identity: Some(identity),
                    cause: Some(cause),
                });
                history = self.update(history, update).await?.history();
            }
            self.require_lease("create the slot")?;
            slot::remove(&sql, name).await?;
            slot::create(&mut replication, &sql, (name, Purpose::Stream), |why| {
                self.note_answer();
                self.set_problem(why);
            })
            .await?;
        }

        // Our own timeout for a silent server needs it to answer at least every half of this.
        replication.query("SET wal_sender_timeout = '30s'").await?;
        // A SQL_ASCII database would end the whole stream at one bad byte. Let it through instead.
        replication
            .query("SELECT set_config('client_encoding', 'SQL_ASCII', false) WHERE getdatabaseencoding() = 'SQL_ASCII'")
            .await?;
        let publication = quote_ident(&source.publication).replace('\'', "''");
        let options =
            format!("proto_version '1', messages 'true', publication_names '{publication}'");
        let start = format!("START_REPLICATION SLOT {} LOGICAL 0/0 ({options})", quote_ident(name));
        let (receiver, sender) = replication.start(&start).await?;
        // Only now: until we held the slot, anyone could move it, and the server would not say so.
        let floor = slot::find(&sql, name)
            .await?
            .ok_or_else(|| SourceError::transient("the slot has just been dropped"))?
            .confirmed;
        let source_lsn = sql
            .query_one("SELECT pg_current_wal_flush_lsn()::text", &[])
            .await?
            .get::<_, &str>(0)
            .parse()?;
        Ok(Attached { sql, receiver, sender, history, slot: server.slot, floor, source_lsn })
    }

    fn application_name(&self) -> String {
        format!("{}{:x}", slot::READER_PREFIX, self.link.topology().cluster)
    }

    /// Finds the slot, and ends an earlier reader's hold on it.
    pub(super) async fn free_slot(
        &self,
        sql: &Client,
        name: &str,
    ) -> Result<Option<Slot>, SourceError> {
        let found = slot::find(sql, name).await?;
        match found.as_ref().and_then(|slot| slot.holder.as_ref()) {
            Some((pid, holder)) if *holder == self.application_name() => {
                self.require_lease("end the previous reader's connection")?;
                slot::evict(sql, *pid).await?;
            }
            Some((pid, holder)) => {
                return Err(SourceError::transient(format!(
                    "replication slot {name} is in use by PostgreSQL pid {pid} ({holder:?}). \
                     If that is another cluster, give this one its own with --slot"
                )));
            }
            None => {}
        }
        Ok(found)
    }

    /// The slot's name, if this is the database that we have read. Anywhere else, a slot of that
    /// name is another cluster's.
    pub(super) async fn our_slot(&self, sql: &Client) -> Result<Option<String>, SourceError> {
        let query = "SELECT system_identifier, oid FROM pg_control_system(), pg_database
                     WHERE datname = current_database()";
        let server = sql.query_one(query, &[]).await?;
        let server = ((server.get::<_, i64>(0) as u64).to_string(), server.get(1));
        let ours = self.link.topology().source.as_ref().and_then(|source| source.identity.clone());
        if ours.is_none_or(|ours| (ours.system_id, ours.database_oid) != server) {
            return Ok(None);
        }
        self.source.survey(sql).await?.slot.map(Some)
    }

    pub(super) fn require_lease(&self, deed: &str) -> Result<(), SourceError> {
        let lapsed = || {
            SourceError::transient(format!("the reader's lease has lapsed, so it may not {deed}"))
        };
        self.lease.is_valid(clock::now()).then_some(()).ok_or_else(lapsed)
    }
}

fn is_same_database(old: &pb::SourceIdentity, new: &pb::SourceIdentity) -> bool {
    (&old.system_id, old.database_oid) == (&new.system_id, new.database_oid)
}

fn replaced(old: &pb::SourceIdentity, new: &pb::SourceIdentity) -> pb::Cause {
    if !is_same_database(old, new) {
        Reason::SourceReplaced
            .because("the source is another PostgreSQL cluster or database than before")
    } else if old.publication != new.publication {
        Reason::SourceReplaced.because(format!(
            "the publication is now {:?}, not {:?}",
            new.publication, old.publication
        ))
    } else {
        Reason::HistoryForked.because(format!(
            "the source went from timeline {} to {}: a standby was promoted, or a backup restored",
            old.timeline, new.timeline
        ))
    }
}
