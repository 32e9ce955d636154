//! A look at the catalog that is cheap enough to precede every progress.
//!
//! PostgreSQL analyses a prepared statement again after any DDL on a relation that it names, even
//! DDL that was then undone, and `'now'` is fixed at that analysis. So a statement that names
//! every published relation returns the same time until something has happened to one. The few
//! other objects that rows depend on are read each time, by the transactions that wrote their rows.
//!
//! A commit is in the WAL before it is visible, and visible before it invalidates any statement.
//! But it keeps its locks until after both. So a look first notes where the WAL ends, then reads
//! the locks, and then runs the statement: DDL on a relation before that end shows in one of the
//! two. DDL on the other objects shows in a row's `xmin` once it is visible, and in `xmax` before.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use tokio_postgres::types::PgLsn;
use tokio_postgres::{Client, Statement};
use watchd_proto::{Lsn, SqlSnapshot, TableName};

use super::{CatalogReader, PublishedTables, Shared, oid_array};
use crate::wire::PostgresError;

/// Stands for the publication's own row, on which every table depends.
pub const EVERY_TABLE: u32 = 0;
/// `pg_authid`, which only a superuser may read. A lock on it is the one sign of a role's rename.
pub const ROLES: u32 = 1260;

/// The columns are evaluated from left to right. The third has each lock that DDL could have taken,
/// and each on a transaction's own id. Pairing those here would double the statement's cost.
const LOCKS: &str = "
    SELECT pg_current_wal_insert_lsn(), pg_current_snapshot()::text, ARRAY(
      SELECT concat(virtualtransaction, ' ', coalesce(relation, objid), ' ', transactionid)
      FROM pg_lock_status()
      WHERE granted AND CASE locktype
        WHEN 'transactionid' THEN mode = 'ExclusiveLock'
        WHEN 'object' THEN classid = 'pg_publication'::regclass AND database = $1
        WHEN 'relation' THEN database = $1 AND mode IN ('ShareUpdateExclusiveLock', 'AccessExclusiveLock')
                             OR relation = 'pg_authid'::regclass AND mode = 'RowExclusiveLock' END),
      pg_current_wal_flush_lsn(), pg_postmaster_start_time()";

/// Of these pairs of an object and a transaction, the objects whose DDL may be in the WAL already.
///
/// A transaction that is idle has not begun to commit, but only some roles may see that it is. One
/// that has only locked a plain table, as VACUUM FULL has for most of its time, has changed none
/// of its rows. Adding a partition changes no row that we can see.
const UNDECIDED: &str = "
    SELECT object FROM unnest($1::oid[], $2::oid[], $3::bool[]) suspects (object, number, is_relation),
      CAST(number::text AS xid) xid,
      CAST((pg_snapshot_xmax(pg_current_snapshot())::text::int8
            - age(xid) + age(xid(pg_snapshot_xmax(pg_current_snapshot()))))::text AS xid8) id
    WHERE CASE WHEN age(xid) > 0 THEN pg_xact_status(id) <> 'aborted' END
      AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE backend_xid = xid AND state = 'idle in transaction')
      AND (NOT is_relation OR pg_visible_in_snapshot(id, pg_current_snapshot())
        OR EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = object)
        OR EXISTS (SELECT FROM (
          SELECT xmax FROM pg_class WHERE oid = object
          UNION ALL SELECT xmax FROM pg_attribute WHERE attrelid = object
          UNION ALL SELECT xmax FROM pg_inherits WHERE inhrelid = object
          UNION ALL SELECT xmax FROM pg_publication_rel WHERE prrelid = object
        ) changed WHERE xmax <> '0' AND age(xmax) <= age(xid)))";

/// Changes when a table may have joined the publication, or have been refused or mended by
/// something that is not its own.
const MEMBERSHIP: &str = "
    WITH publication AS (SELECT oid, puballtables FROM pg_publication WHERE pubname = $1),
         schemas AS (SELECT pnnspid FROM {publication_namespace} n WHERE pnpubid = (SELECT oid FROM publication))
    SELECT count(*) || ' ' || sum(mark) FROM (
      SELECT xmin::text::int8 FROM pg_publication_rel WHERE prpubid = (SELECT oid FROM publication)
      UNION ALL SELECT xmin::text::int8 FROM pg_class
        WHERE (SELECT puballtables OR EXISTS (SELECT FROM schemas) FROM publication)
          AND relkind IN ('r', 'p') AND NOT relispartition AND relpersistence <> 't'
      UNION ALL SELECT xmin::text::int8 FROM pg_auth_members
      UNION ALL SELECT rolsuper::int + 2 * rolbypassrls::int + 4 * rolinherit::int FROM pg_roles WHERE rolname = current_user
    ) marks (mark)";

const MARKS: &str = "SELECT c.oid, {mark} FROM pg_class c WHERE c.oid = ANY ($1)";

/// An object, and a transaction that may be changing it.
type Suspect = (u32, u32);

pub struct Look {
    /// Inclusive: it accounts for all DDL through here.
    pub covers: Lsn,
    /// Whether the log was on disk through there.
    pub is_flushed: bool,
    pub server_started: SystemTime,
    pub snapshot: SqlSnapshot,
    /// Something has happened to a published relation, if only ANALYZE.
    pub has_fired: bool,
    /// Something has changed that only a reading of the catalog can describe.
    pub has_changed: bool,
    locks: Vec<Suspect>,
    writers: Vec<Suspect>,
}

pub struct Tripwire {
    database: u32,
    locks: Statement,
    undecided: Statement,
    membership: Statement,
    marks: Statement,
    /// The statement, and the relations and other objects that it names.
    armed: (Statement, Vec<u32>, Shared),
    /// What the statements last returned. `None` for one that is new.
    analysed_at: Option<String>,
    shared_marks: Option<String>,
    membership_marks: Option<String>,
}

fn tripwire_sql(reader: &CatalogReader, relations: &[u32], shared: &Shared) -> String {
    let relations = relations.iter().map(|oid| format!("'{oid}'::regclass"));
    let relations = Vec::from_iter(relations).join(", ");
    let Shared { schemas, enums, composites, naming } = shared;
    let xmin = "xmin::text::int8, xmax";
    let mut marks = vec![
        format!("SELECT {EVERY_TABLE}::oid, {xmin} FROM pg_publication WHERE pubname = $1"),
        format!("SELECT pnnspid, {xmin} FROM {{publication_namespace}} n"),
    ];
    let catalogs = [
        ("pg_namespace", "oid", schemas),
        ("pg_enum", "enumtypid", enums),
        ("pg_class", "oid", composites),
        ("pg_attribute", "attrelid", composites),
    ];
    marks.extend(catalogs.iter().filter(|(.., oids)| !oids.is_empty()).map(
        |(catalog, key, oids)| {
            format!("SELECT {key}, {xmin} FROM {catalog} WHERE {key} = ANY ({})", oid_array(oids))
        },
    ));
    marks.extend(naming.iter().map(|oid| {
        format!("SELECT '{oid}', hashtext(mark), xmax FROM {{named}} named WHERE '{oid}'::regtype = ANY (types)")
    }));
    reader.expand(&format!(
        "SELECT 'now'::timestamptz::text, count(*) || ' ' || coalesce(sum(mark), 0),
                coalesce(array_agg(object::int8 << 32 | xmax::text::int8) FILTER (WHERE xmax <> '0'), '{{}}')
         FROM ({}) marks (object, mark, xmax) WHERE ARRAY[{relations}]::regclass[] IS NOT NULL",
        marks.join(" UNION ALL ")
    ))
}

fn suspects(pairs: Vec<i64>) -> Vec<Suspect> {
    pairs.into_iter().map(|pair| ((pair >> 32) as u32, pair as u32)).collect()
}

/// Pairs each locked object with the ids of its transaction. One that has none has written nothing.
fn lock_holders(locks: Vec<&str>) -> Vec<Suspect> {
    let mut holders = BTreeMap::<&str, (Vec<u32>, Vec<u32>)>::new();
    for lock in locks {
        let mut fields = lock.split(' ');
        let (objects, xids) = holders.entry(fields.next().unwrap_or_default()).or_default();
        for list in [objects, xids] {
            list.extend(fields.next().and_then(|number| number.parse::<u32>().ok()));
        }
    }
    let pairs = holders.values().map(|(objects, xids)| {
        objects.iter().flat_map(move |object| xids.iter().map(move |xid| (*object, *xid)))
    });
    pairs.flatten().collect()
}

/// Stores `now`, and says whether it differs from what was there.
fn differs(last: &mut Option<String>, now: String) -> bool {
    let differs = last.as_ref() != Some(&now);
    *last = Some(now);
    differs
}

impl Tripwire {
    /// It names nothing yet, and its first look finds a change.
    pub async fn prepare(sql: &Client, reader: &CatalogReader) -> Result<Self, PostgresError> {
        let nothing = Shared::default();
        let [membership, marks] = [MEMBERSHIP, MARKS].map(|text| reader.expand(text));
        let tripwire = tripwire_sql(reader, &[], &nothing);
        let (database, locks, undecided, membership, marks, tripwire) = tokio::try_join!(
            sql.query_one("SELECT oid FROM pg_database WHERE datname = current_database()", &[]),
            sql.prepare(LOCKS),
            sql.prepare(UNDECIDED),
            sql.prepare(&membership),
            sql.prepare(&marks),
            sql.prepare(&tripwire),
        )?;
        Ok(Self {
            database: database.get(0),
            locks,
            undecided,
            membership,
            marks,
            armed: (tripwire, Vec::new(), nothing),
            analysed_at: None,
            shared_marks: None,
            membership_marks: None,
        })
    }

    /// Has it name all that `published` depends on. Whatever happened to those since they were
    /// read shows at the next look.
    pub async fn arm(
        &mut self,
        sql: &Client,
        reader: &CatalogReader,
        published: &PublishedTables,
    ) -> Result<(), PostgresError> {
        let (_, relations, shared) = &self.armed;
        if !relations.iter().eq(published.marks.keys()) || *shared != published.shared {
            self.analysed_at = None;
            self.shared_marks.take_if(|_| *shared != published.shared);
            let relations = Vec::from_iter(published.marks.keys().copied());
            let statement =
                sql.prepare(&tripwire_sql(reader, &relations, &published.shared)).await?;
            self.armed = (statement, relations, published.shared.clone());
        }
        Ok(())
    }

    /// Both statements go in one round trip, in this order.
    pub async fn look(&mut self, sql: &Client, publication: &str) -> Result<Look, PostgresError> {
        let database = self.database;
        let (locks, tripwire) = tokio::try_join!(
            biased;
            async { sql.query_one(&self.locks, &[&database]).await },
            async { sql.query_one(&self.armed.0, &[&publication]).await },
        )?;
        Ok(Look {
            covers: Lsn(locks.get::<_, PgLsn>(0).into()),
            is_flushed: locks.get::<_, PgLsn>(3) >= locks.get(0),
            server_started: locks.get(4),
            snapshot: locks.get::<_, &str>(1).parse()?,
            has_fired: differs(&mut self.analysed_at, tripwire.get(0)),
            has_changed: differs(&mut self.shared_marks, tripwire.get(1)),
            locks: lock_holders(locks.get(2)),
            writers: suspects(tripwire.get(2)),
        })
    }

    /// It needs no `&mut`, so that it can share a look's round trip.
    pub fn read_membership<'a>(
        &self,
        sql: &'a Client,
        publication: &'a str,
    ) -> impl Future<Output = Result<String, PostgresError>> + use<'a> {
        let statement = self.membership.clone();
        async move { Ok(sql.query_one(&statement, &[&publication]).await?.get(0)) }
    }

    /// Says whether it differs from the last one.
    pub fn note_membership(&mut self, marks: String) -> bool {
        differs(&mut self.membership_marks, marks)
    }

    /// After the tripwire has fired: whether that was for DDL which the relations' rows show.
    pub async fn finds_ddl(
        &self,
        sql: &Client,
        published: &PublishedTables,
    ) -> Result<bool, PostgresError> {
        let rows = sql.query(&self.marks, &[&Vec::from_iter(published.marks.keys())]).await?;
        Ok(BTreeMap::from_iter(rows.iter().map(|row| (row.get(0), row.get(1)))) != published.marks)
    }

    /// The tables whose DDL may be in the WAL that `look` covers, though `published` does not show it.
    pub async fn changing(
        &self,
        sql: &Client,
        look: &Look,
        published: &PublishedTables,
    ) -> Result<BTreeSet<TableName>, PostgresError> {
        // A writer that had ended before the rows were read has aborted, or we would see its rows.
        let writers = look.writers.iter().filter(|(_, xid)| !look.snapshot.is_past(*xid));
        let is_ours = |(object, _): &&Suspect| published.objects.contains(object);
        let (objects, xids): (Vec<u32>, Vec<u32>) =
            look.locks.iter().chain(writers).filter(is_ours).copied().unzip();
        if objects.is_empty() {
            return Ok(BTreeSet::new());
        }
        let is_relation = Vec::from_iter(objects.iter().map(|it| published.marks.contains_key(it)));
        let rows = sql.query(&self.undecided, &[&objects, &xids, &is_relation]).await?;
        let undecided = BTreeSet::<u32>::from_iter(rows.iter().map(|row| row.get::<_, u32>(0)));
        let affected = published.tables.iter().filter(|(_, table)| {
            table.relations.iter().chain(&table.shared).any(|oid| undecided.contains(oid))
        });
        Ok(affected.map(|(name, _)| name.clone()).collect())
    }
}
