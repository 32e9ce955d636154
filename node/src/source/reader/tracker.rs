//! Compares the catalog with the topology: which tables flow, which wait, and which start over.
//!
//! A verdict takes effect in the feed at once, with or without the coordinator. Entering it in the
//! topology is the registrar's job.

mod partition_keys;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_postgres::Client;
use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, Malformed, TableId, TableName, Topology, pb};

use self::partition_keys::PartitionKeys;
use super::doubts::{Doubt, Doubts, Outcome};
use super::tables::{Tables, Tracked};
use super::unseen::Unseen;
use crate::feed::Feed;
use crate::source::catalog::{Catalog, Fingerprint, Listing, Verdict};
use crate::source::wire::SourceError;

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// The coordinators keep every table's description in one Raft snapshot, and send it to everyone.
const COLUMNS_MAX: usize = 40_000;
/// What a table costs by itself, in columns.
const TABLE_COLUMNS: usize = 4;
const REFUSALS_MAX: usize = 2048;

/// What the topology at `revision` lacks.
#[derive(Clone, Default)]
pub struct Plan {
    pub revision: u64,
    /// With a cause, the table needs a new seed.
    pub put: Vec<(TableName, Arc<Fingerprint>, Option<pb::Cause>)>,
    pub removed: Vec<TableName>,
    pub refused: BTreeMap<TableName, String>,
    pub needed: bool,
}

pub struct Tracker {
    sql: Arc<Client>,
    catalog: Catalog,
    feed: Arc<Feed>,
    plans: watch::Sender<Plan>,
    /// Tables whose progress is held until their rows have been compared.
    pub doubts: watch::Sender<Doubts>,
    /// What an earlier reader recorded as [`Tracker::judged_through`].
    judged_before: Lsn,
    /// Where the stream was when the last check began. Zero before the first, since the slot may
    /// be past DDL that an earlier reader was still in doubt about.
    checked_through: Lsn,
    /// Inclusive: the progress that each held table may show, on whichever node.
    holds: BTreeMap<TableId, Lsn>,
    /// The newest fingerprint under which each table's copies are known to be right.
    accepted: BTreeMap<TableId, Arc<Fingerprint>>,
    /// The topology's fingerprints, as it encodes them and decoded. Most outlive many revisions.
    entered: BTreeMap<TableId, (Bytes, Arc<Fingerprint>)>,
    /// Tables that have ended. They never flow again, even if the DDL is undone.
    ended: BTreeMap<TableId, pb::Cause>,
    /// What the current verdicts were drawn from.
    judged: Option<(Arc<Listing>, BTreeSet<TableName>, u64)>,
    partition_keys: PartitionKeys,
    pub tables: Arc<Tables>,
    /// When the last check began.
    pub checked_at: Instant,
    /// Every transaction below it had ended when the catalog was last read, or is a barrier.
    pub first_unchecked_xid: i64,
    /// DDL is under way, so that some table waits for a later check.
    pub holding: bool,
    pub unseen: Unseen,
}

impl Tracker {
    pub fn new(
        sql: Arc<Client>,
        catalog: Catalog,
        feed: Arc<Feed>,
        plans: watch::Sender<Plan>,
        judged_before: Lsn,
    ) -> Self {
        let (doubts, checked_through, holds, accepted, entered, ended, judged, tables) =
            Default::default();
        Self {
            sql,
            catalog,
            feed,
            plans,
            doubts,
            judged_before,
            checked_through,
            holds,
            accepted,
            entered,
            ended,
            judged,
            partition_keys: PartitionKeys::default(),
            tables,
            checked_at: Instant::now(),
            first_unchecked_xid: 0,
            holding: false,
            unseen: Unseen::default(),
        }
    }

    /// No DDL at or below it is left for another reader to judge. So a replica that is no newer
    /// has met all the DDL that such a reader may come to doubt.
    pub fn judged_through(&self) -> Lsn {
        let through = self.holds.values().copied().fold(self.checked_through, Lsn::min);
        if self.ended.is_empty() { through.max(self.judged_before) } else { self.judged_before }
    }

    /// Ends a doubt, if it is still open. The next check acts on it.
    pub fn settle(&mut self, table: TableId, outcome: Outcome) {
        let mut settled = None;
        self.doubts.send_modify(|doubts| settled = doubts.remove(&table));
        let Some(Doubt { name, why, .. }) = settled else { return };
        match outcome {
            Outcome::Equal(lsn, fingerprint) => {
                tracing::info!(table = %name, "{why}, and its rows are still equal");
                self.accepted.insert(table, fingerprint);
                // So that progress goes on even if there is a new doubt by now.
                self.holds.insert(table, lsn);
            }
            Outcome::Different => self.end(&name, table, format!("{why}, and its rows differ")),
            Outcome::Disputed => {
                let why = "a partition was written and was attached or detached, in unknown order";
                self.end(&name, table, why.into());
            }
        }
        self.judged = None;
    }

    /// `topology` must be from before this call, so that the catalog is the newer of the two.
    pub async fn check(&mut self, topology: &Topology) -> Result<(), SourceError> {
        let began = (Instant::now(), self.feed.head());
        let read = async {
            let (listing, ()) = tokio::try_join!(
                self.catalog.read(&self.sql, None),
                self.unseen.refresh(&self.sql)
            )?;
            self.partition_keys.refresh(&self.sql, &listing).await?;
            Ok::<_, SourceError>((listing, self.catalog.in_flux(&self.sql).await?))
        };
        let late = |_| {
            SourceError::transient(format!("reading the catalog took more than {CHECK_TIMEOUT:?}"))
        };
        let (listing, in_flux) =
            tokio::time::timeout(CHECK_TIMEOUT, read).await.map_err(late)??;
        let same =
            |(old_listing, old_flux, revision): &(Arc<Listing>, BTreeSet<TableName>, u64)| {
                Arc::ptr_eq(old_listing, &listing)
                    && *old_flux == in_flux
                    && *revision == topology.revision
            };
        if !self.judged.as_ref().is_some_and(same) {
            // With a large catalog it takes long enough to delay the lease's renewal.
            tokio::task::block_in_place(|| self.judge(topology, &listing, &in_flux))?;
            self.judged = Some((listing, in_flux, topology.revision));
        }
        (self.checked_at, self.checked_through) = began;
        self.first_unchecked_xid = self.catalog.oldest_open;
        Ok(())
    }

    fn judge(
        &mut self,
        topology: &Topology,
        listing: &Listing,
        in_flux: &BTreeSet<TableName>,
    ) -> Result<(), Malformed> {
        let mut plan = Plan { revision: topology.revision, ..Plan::default() };
        let (mut tables, mut announced, mut accepted) =
            (Tables::default(), pb::FeedTables::default(), BTreeMap::new());
        let (mut doubts, mut decoded) = (Doubts::new(), std::mem::take(&mut self.entered));
        for (name, table) in &topology.tables {
            let now = listing.get(name).and_then(|published| published.fingerprint.as_ref().ok());
            let Some(now) = now else {
                self.end(name, table.id, "the table could not be watched for a time".into());
                plan.removed.push(name.clone());
                continue;
            };
            let entered = match decoded.remove(&table.id) {
                Some((encoded, entered)) if encoded == table.fingerprint => entered,
                _ => Arc::new(Fingerprint::decode(&table.fingerprint)?),
            };
            self.entered.insert(table.id, (table.fingerprint.clone(), entered.clone()));
            let known = self.accepted.get(&table.id).unwrap_or(&entered).clone();
            let held_at = self.holds.get(&table.id).copied().unwrap_or(self.checked_through);
            // A doubt stays even if the DDL is undone: rows may have changed in between.
            let mut doubt = self.doubts.borrow().get(&table.id).cloned();
            match known.compare(now) {
                Verdict::Changed(why) => self.end(name, table.id, why),
                Verdict::Doubtful(why) if doubt.is_none() => {
                    doubt = Some(Doubt {
                        name: name.clone(),
                        why,
                        since: held_at.max(self.judged_before),
                        accepted: known.clone(),
                    });
                }
                Verdict::Doubtful(_) | Verdict::Routine => {}
            }
            if let Some(cause) = self.ended.get(&table.id) {
                plan.put.push((name.clone(), now.clone(), Some(cause.clone())));
                continue;
            }
            if doubt.is_none() && entered != *now {
                plan.put.push((name.clone(), now.clone(), None));
            }
            let movable = self.partition_keys.movable(now);
            tables.add(Tracked::new(table.id, now.clone(), movable)?, &known);
            accepted.insert(table.id, if doubt.is_none() { now.clone() } else { known });
            announced
                .tracked
                .push(pb::TableSchema { table: table.id.0, schema: Some(now.schema()) });
            if doubt.is_some() || in_flux.contains(name) {
                announced.held.insert(table.id.0, held_at.0);
            }
            doubts.extend(doubt.map(|doubt| (table.id, doubt)));
        }
        let weight = |columns: usize| columns + TABLE_COLUMNS;
        let mut columns: usize =
            topology.tables.values().map(|table| weight(table.schema.columns.len())).sum();
        for (name, published) in listing {
            match &published.fingerprint {
                Err(problem) => _ = plan.refused.insert(name.clone(), problem.clone()),
                Ok(_) if topology.tables.contains_key(name) => {}
                Ok(now) if columns + weight(now.columns.len()) > COLUMNS_MAX => {
                    let full = format!(
                        "the cluster has its limit of {COLUMNS_MAX} columns. Publish fewer tables or columns, or run a second cluster"
                    );
                    plan.refused.insert(name.clone(), full);
                }
                Ok(now) => {
                    columns += weight(now.columns.len());
                    let cause = Reason::SchemaChanged
                        .because("the table was out of the publication, or could not be watched");
                    plan.put.push((name.clone(), now.clone(), Some(cause)));
                }
            }
        }
        while plan.refused.len() > REFUSALS_MAX {
            plan.refused.pop_last();
        }
        let listed = topology.source.as_ref().is_some_and(|source| source.listed);
        plan.needed = !(listed
            && plan.put.is_empty()
            && plan.removed.is_empty()
            && plan.refused == topology.refused);

        self.ended.retain(|id, _| topology.tables.values().any(|table| table.id == *id));
        (self.accepted, self.tables, self.holding) =
            (accepted, Arc::new(tables), !in_flux.is_empty());
        self.holds = announced.held.iter().map(|(id, lsn)| (TableId(*id), Lsn(*lsn))).collect();
        self.doubts.send_replace(doubts);
        self.feed.announce(announced);
        self.plans.send_replace(plan);
        Ok(())
    }

    fn end(&mut self, name: &TableName, id: TableId, why: String) {
        self.ended.entry(id).or_insert_with(|| {
            tracing::warn!(table = %name, "its copies cannot be continued: {why}");
            Reason::SchemaChanged.because(why)
        });
    }
}
