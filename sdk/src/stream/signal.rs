//! What a watch tells its consumer.

use std::sync::Arc;
use std::time::SystemTime;

use watchd_proto::{
    Batch, BatchBuilder, Cell, Cursor, Header, History, KeyRange, Malformed, Op, Row, TableName,
    Version, pb, time_of,
};

use super::patch::{Alter, Repair};

/// One item of a [`Watch`](crate::Watch).
///
/// A consumer that applies these in order holds, at each `Progress`, exactly what the source held
/// at that version.
///
/// ```
/// # use serde_json::json;
/// # use watchd_sdk::testing::Source;
/// # use watchd_sdk::{Error, Signal};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Error> {
/// # let source = Source::new();
/// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
/// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
/// # let watchd = source.connect().await;
/// let mut watch = watchd.watch(["grants"])?;
/// let mut rows = Vec::new();
/// let cursor = loop {
///     match watch.next().await? {
///         Signal::Resync(..) => rows.clear(),
///         Signal::Row(record) => rows.push(record.row),
///         Signal::Progress(cursor) => break cursor,
///         _ => {} // a copy that is kept up applies each `Event` too
///     }
/// };
/// assert_eq!(rows[0].key(), ["42", "report"]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Signal {
    /// Replace your copy of this table with the rows that follow.
    Resync(Table, Cause),
    /// The table's columns, before its first row and whenever they change.
    /// Earlier rows are NULL in a new column, unless an `Alter` has just said otherwise.
    Schema(Table),
    /// A row of the snapshot that follows a resync, in key order. After a `Repair`, a row to insert or replace.
    Row(Record),
    /// The snapshot is whole.
    SnapshotEnd(Table),
    /// A change. Each comes once, in the order of version and ordinal.
    Event(Event),
    /// All that was asked for now equals the source at the cursor's version.
    Progress(Cursor),
    /// Change the columns of every row that you hold. Only with [`Selection::patch`](crate::Selection::patch).
    Alter(Alter),
    /// The `Row`s and `Remove`s up to the next progress mend your copy. Only with `Selection::patch`.
    Repair(Repair),
    /// After a `Repair`, a row to delete if you hold it. Only the key's columns are set.
    Remove(Record),
}

impl Signal {
    pub(crate) fn record(&self) -> Option<&Record> {
        match self {
            Signal::Row(record) | Signal::Remove(record) => Some(record),
            Signal::Event(event) => match &event.change {
                Change::Insert(record) | Change::Update(record) | Change::Delete(record) => {
                    Some(record)
                }
                Change::Truncate(_) => None,
            },
            _ => None,
        }
    }

    /// The table that it is about. Progress is about all of them.
    pub fn table(&self) -> Option<&Table> {
        match self {
            Signal::Resync(table, _) | Signal::Schema(table) | Signal::SnapshotEnd(table) => {
                Some(table)
            }
            Signal::Event(Event { change: Change::Truncate(table), .. }) => Some(table),
            Signal::Alter(Alter { table, .. }) | Signal::Repair(Repair { table, .. }) => {
                Some(table)
            }
            other => other.record().map(|record| &record.table),
        }
    }
}

/// Why a copy could not be continued.
///
/// ```
/// # use serde_json::json;
/// # use watchd_sdk::testing::Source;
/// # use watchd_sdk::{Error, Signal};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Error> {
/// # let source = Source::new();
/// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
/// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
/// # let watchd = source.connect().await;
/// let Signal::Resync(_, cause) = watchd.watch(["grants"])?.next().await? else { panic!() };
/// assert_eq!(cause.reason, "initial");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cause {
    /// One of the words in the guarantees' table of resyncs, such as `initial` or `slot_lost`.
    pub reason: &'static str,
    /// The same for people.
    pub detail: String,
    /// After a failover: any later commits of this version's history no longer exist.
    pub lost_after: Option<Version>,
}

impl Cause {
    #[doc(hidden)]
    pub fn new(cause: pb::Cause) -> Self {
        Self {
            reason: cause.reason().word(),
            detail: cause.detail,
            lost_after: cause.lost_after.map(Into::into),
        }
    }
}

/// A watched table. Cheap to clone.
///
/// ```
/// # use serde_json::json;
/// # use watchd_sdk::testing::Source;
/// # use watchd_sdk::Error;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Error> {
/// # let source = Source::new();
/// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
/// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
/// # let watchd = source.connect().await;
/// let signal = watchd.watch(["grants"])?.next().await?;
/// let table = signal.table().unwrap();
/// assert_eq!((table.name().name(), table.index()), ("grants", 0));
/// assert!(table.key_columns().eq(["tenant", "resource"]));
/// assert_eq!(table.columns().last(), Some(("resource", "text")));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Table(Arc<Watched>);

#[derive(Debug)]
struct Watched {
    name: TableName,
    index: usize,
    keys: KeyRange,
    schema: Arc<pb::Schema>,
}

impl Table {
    #[doc(hidden)]
    pub fn new(name: TableName, index: usize, keys: KeyRange, schema: Arc<pb::Schema>) -> Self {
        Self(Arc::new(Watched { name, index, keys, schema }))
    }

    /// Its name, with the schema.
    pub fn name(&self) -> &TableName {
        &self.0.name
    }

    /// Its place among the selections that were watched.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// Each column's name, and its type as SQL spells it.
    pub fn columns(&self) -> impl Iterator<Item = (&str, &str)> {
        self.schema().columns.iter().map(|column| (&*column.name, &*column.type_name))
    }

    /// The names of the key's columns, in key order.
    pub fn key_columns(&self) -> impl Iterator<Item = &str> {
        let schema = self.schema();
        schema.key.iter().filter_map(|index| Some(&*schema.columns.get(*index as usize)?.name))
    }

    #[doc(hidden)]
    pub fn schema(&self) -> &Arc<pb::Schema> {
        &self.0.schema
    }

    #[doc(hidden)]
    pub fn keys(&self) -> &KeyRange {
        &self.0.keys
    }
}

/// A row, with its table.
///
/// ```no_run
/// # use watchd_sdk::{Error, Signal};
/// # #[derive(serde::Deserialize)] struct Grant { resource: String }
/// # async fn example(mut watch: watchd_sdk::Watch) -> Result<(), Error> {
/// let mut grants = std::collections::BTreeMap::new();
/// if let Signal::Row(record) = watch.next().await? {
///     grants.insert(record.encoded_key().to_vec(), record.row.decode::<Grant>()?);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// The table that it is in.
    pub table: Table,
    /// Its values.
    pub row: Row,
    frame: Batch,
}

impl Record {
    /// `frame` is a batch of one.
    #[doc(hidden)]
    pub fn new(table: &Table, frame: Batch) -> Result<Self, Malformed> {
        let cells = frame.bytes().slice_ref(frame.first().ok_or(Malformed("row"))?.cells());
        Ok(Self { table: table.clone(), row: Row::new(table.schema().clone(), cells)?, frame })
    }

    /// A delete shows only the key, whatever else its frame holds.
    fn deleted(table: &Table, frame: Batch) -> Result<Self, Malformed> {
        let record = Self::new(table, frame)?;
        Ok(if record.maybe_moved_row().is_some() { record.key_only() } else { record })
    }

    pub(crate) fn of(table: &Table, key: &[u8], row: &Row) -> Result<Self, Malformed> {
        let mut frame = BatchBuilder::default();
        frame.push(Header::default(), key, row.cells());
        Self::new(table, frame.finish())
    }

    /// With only the key's columns set.
    pub(crate) fn key_only(&self) -> Self {
        let schema = self.table.schema();
        let mut cells = Vec::new();
        for (index, (_, text)) in (0..).zip(self.row.columns()) {
            Cell::of(text.filter(|_| schema.key.contains(&index)).map(str::as_bytes))
                .write(&mut cells);
        }
        let row = Row::new(schema.clone(), cells.into()).expect("they are a checked row's cells");
        Self { row, ..self.clone() }
    }

    /// For a delete: whether the insert that follows is the same row, whose key an update changed.
    #[doc(hidden)]
    pub fn is_rekeyed(&self) -> bool {
        self.frame.first().is_some_and(|frame| frame.header().rekeyed)
    }

    /// For a delete: the whole row, if the insert that follows may be it in another partition.
    #[doc(hidden)]
    pub fn maybe_moved_row(&self) -> Option<Row> {
        let frame = self.frame.first().filter(|frame| frame.maybe_moved())?;
        Row::new(self.table.schema().clone(), self.frame.bytes().slice_ref(frame.cells())).ok()
    }

    /// Roughly what it takes in memory, once decoded and entered in a map.
    pub(crate) fn bytes(&self) -> u64 {
        const ENTRY_BYTES: usize = 64;
        (self.frame.bytes().len() + ENTRY_BYTES) as u64
    }

    /// The key as bytes that sort in key order, and are equal exactly when keys are.
    pub fn encoded_key(&self) -> &[u8] {
        self.frame.first().map_or(&[], |frame| frame.key())
    }
}

/// What a transaction did. A change of key is a delete and an insert at one version.
///
/// It will gain no variant, since a copy that passed over one would be wrong. Match on all four.
///
/// ```no_run
/// # use watchd_sdk::{Change, Error, Event};
/// # async fn example(event: Event) -> Result<(), Error> {
/// let mut rows = std::collections::BTreeMap::new();
/// match event.change {
///     Change::Insert(new) | Change::Update(new) => _ = rows.insert(new.encoded_key().to_vec(), new.row),
///     Change::Delete(old) => _ = rows.remove(old.encoded_key()),
///     Change::Truncate(_) => rows.clear(),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub enum Change {
    /// The new row.
    Insert(Record),
    /// The whole row as it now is.
    Update(Record),
    /// Only the key's columns are set.
    Delete(Record),
    /// Every row is gone.
    Truncate(Table),
}

/// A change, and its place in the source's history.
///
/// ```no_run
/// # use watchd_sdk::{Error, Signal};
/// # async fn example(mut watch: watchd_sdk::Watch) -> Result<(), Error> {
/// if let Signal::Event(event) = watch.next().await? {
///     let id = format!("{}/{}", event.version, event.ordinal); // the same if it is read again
///     println!("{id} at {:?}: {:?}", event.commit_time, event.change);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub change: Change,
    /// That of its transaction's commit.
    pub version: Version,
    /// Rises within the transaction, and may skip numbers.
    pub ordinal: u64,
    /// PostgreSQL's transaction id.
    pub xid: u32,
    /// By the source's clock.
    pub commit_time: SystemTime,
    /// The whole row before an update or a delete, with [`Selection::old`](crate::Selection::old).
    /// Between a [`Repair`] and the next progress, it is the row as your copy has it, if it has one.
    pub old: Option<Row>,
    /// It covers this event. `None` if the event is not from a node.
    pub(crate) sighting: Option<pb::Sighting>,
}

impl Event {
    /// `frame` is a batch of one.
    #[doc(hidden)]
    pub fn new(table: &Table, history: History, frame: Batch) -> Result<Self, Malformed> {
        let first = frame.first().ok_or(Malformed("event"))?;
        let header = first.header();
        let old =
            first.old().map(|old| Row::new(table.schema().clone(), frame.bytes().slice_ref(old)));
        let change = match header.op {
            Op::Insert => Change::Insert(Record::new(table, frame)?),
            Op::Update => Change::Update(Record::new(table, frame)?),
            Op::Delete => Change::Delete(Record::deleted(table, frame)?),
            Op::Truncate => Change::Truncate(table.clone()),
            Op::Row | Op::Remove | Op::Reseed | Op::Commit => return Err(Malformed("event")),
        };
        Ok(Self {
            change,
            version: Version { history, lsn: header.position.lsn },
            ordinal: header.position.ordinal,
            xid: header.xid,
            commit_time: time_of(header.time_micros),
            old: old.transpose()?,
            sighting: None,
        })
    }
}
