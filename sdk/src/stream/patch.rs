//! What a watch gets in place of a resync, if it asks.

use std::sync::Arc;

use watchd_proto::{Cell, Malformed, Row, Version, pb};

use super::signal::{Cause, Event, Table};

/// Columns were dropped, renamed or added. For every row that you hold: drop, rename all at once,
/// and add. A [`Signal::Schema`](crate::Signal::Schema) follows.
///
/// ```no_run
/// # use watchd_sdk::{Error, Row, Selection, Signal};
/// # async fn example(watchd: watchd_sdk::Client, mut rows: Vec<Row>) -> Result<(), Error> {
/// let mut watch = watchd.watch([Selection::table("plans").patch()])?;
/// if let Signal::Alter(alter) = watch.next().await? {
///     rows.iter_mut().for_each(|row| *row = alter.apply(row));
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Alter {
    /// The table, with its new columns.
    pub table: Table,
    /// The DDL committed at or below it.
    pub version: Version,
    /// The names that these columns had.
    pub dropped: Vec<String>,
    /// Each column's old name, and its new one.
    pub renamed: Vec<(String, String)>,
    /// Only the new columns, with the values that existing rows get.
    pub added: Row,
    origins: Arc<[pb::ColumnOrigin]>,
}

impl Alter {
    /// `origins` are for the columns of `table`, and name those of `before`.
    #[doc(hidden)]
    pub fn new(
        before: &pb::Schema,
        table: Table,
        version: Version,
        origins: Vec<pb::ColumnOrigin>,
    ) -> Result<Self, Malformed> {
        let mut dropped = Vec::from_iter(before.columns.iter().map(|it| Some(it.name.clone())));
        let mut renamed = Vec::new();
        let mut added = pb::Schema::default();
        let mut fills = Vec::new();
        if origins.len() != table.schema().columns.len() {
            return Err(Malformed("alter"));
        }
        for (column, origin) in table.schema().columns.iter().zip(&origins) {
            if let Some(index) = origin.index {
                let old = dropped.get_mut(index as usize).and_then(Option::take);
                let old = old.ok_or(Malformed("alter"))?;
                renamed.extend((old != column.name).then(|| (old, column.name.clone())));
            } else {
                added.columns.push(column.clone());
                Cell::of(origin.fill.as_deref()).write(&mut fills);
            }
        }
        Ok(Self {
            table,
            version,
            dropped: dropped.into_iter().flatten().collect(),
            renamed,
            added: Row::new(Arc::new(added), fills.into())?,
            origins: origins.into(),
        })
    }

    /// A row from before the alter, as it is after.
    pub fn apply(&self, row: &Row) -> Row {
        row.altered(self.table.schema().clone(), &self.origins)
    }

    #[doc(hidden)]
    pub fn origins(&self) -> &[pb::ColumnOrigin] {
        &self.origins
    }

    /// Whether it changes only types, or the columns' order.
    pub(crate) fn is_empty(&self) -> bool {
        let is_in_place = (0..).zip(self.origins.iter()).all(|(index, it)| it.index == Some(index));
        self.dropped.is_empty() && self.renamed.is_empty() && is_in_place
    }
}

/// Rows have changed with no event. Keep your copy, and apply all that follows: each
/// [`Row`](crate::Signal::Row) inserts or replaces a row, and each [`Remove`](crate::Signal::Remove)
/// deletes one. At the next progress your copy equals the source again, perhaps in a new history.
///
/// Until then an insert may find its key present, and an update or a delete may find it absent.
///
/// ```no_run
/// # use watchd_sdk::{Error, Missed, Selection, Signal};
/// # async fn example(watchd: watchd_sdk::Client) -> Result<(), Error> {
/// let mut watch = watchd.watch([Selection::table("plans").patch()])?;
/// if let Signal::Repair(repair) = watch.next().await? && repair.missed != Missed::Nothing {
///     println!("the audit trail of {} has a hole: {}", repair.table.name(), repair.cause.detail);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Repair {
    /// The table that it mends.
    pub table: Table,
    /// Why it needs mending.
    pub cause: Cause,
    /// The events that do not come.
    pub missed: Missed,
    /// If it undoes commits that a failover has lost: their events, if the nodes could tell.
    #[doc(hidden)]
    pub lost_events: Option<Arc<[Event]>>,
}

impl Repair {
    #[doc(hidden)]
    pub fn new(table: Table, cause: Cause, missed: Missed) -> Self {
        Self { table, cause, missed, lost_events: None }
    }
}

/// Which events a [`Repair`] stands in for. It has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Missed {
    /// Every change that PostgreSQL published comes as an event.
    Nothing,
    /// Some updates, deletes or truncates do not. Every insert does.
    Updates,
    /// There is a gap in the events.
    Anything,
}

impl From<pb::Missed> for Missed {
    fn from(missed: pb::Missed) -> Self {
        match missed {
            pb::Missed::Unspecified => Self::Nothing,
            pb::Missed::Updates => Self::Updates,
            pb::Missed::Any => Self::Anything,
        }
    }
}
