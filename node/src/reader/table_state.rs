//! What the reader knows of one table's copies, from one check of the catalog to the next.
//!
//! A check that finds the table touched cannot tell where since the last check that was. So the
//! table's progress is held where that check left it. It goes on at a version that is known to be
//! right: where the stream has passed all the DDL that was found, or where the rows were compared.
//! The versions between stay unobserved for good.

use std::sync::Arc;

use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, TableName, pb, planted};
use watchd_source::{TableChange, TableDescription};

use super::events::PendingComparison;

pub enum TableState {
    Flowing(Box<Flowing>),
    /// It never flows again under this id, even if the DDL is undone.
    Ended(pb::Cause),
}

pub struct Flowing {
    /// The newest description under which the table's copies are known to be right.
    pub verified: Arc<dyn TableDescription>,
    /// From the last check.
    pub current: Arc<dyn TableDescription>,
    /// Inclusive: the progress that the table may show, on whichever node.
    pub held_at: Option<Lsn>,
    /// It stays even if the DDL is undone: rows may have changed in between.
    doubt: Option<Doubt>,
    /// Its open interval begins at `held_at`, and lasts for as long as `doubt`.
    pub unobserved: pb::Unobserved,
    /// Exclusive: where the first interval begins that a new reader would not learn of from the coordinators.
    pub unregistered_after: Option<Lsn>,
}

/// What ends a hold for DDL that has been found.
enum Doubt {
    /// A check that finds nothing more, with the stream at least here.
    Stream(Lsn),
    Comparison(PendingComparison),
}

/// What one check says of all tables.
#[derive(Clone, Copy)]
pub struct Bounds {
    /// Inclusive: what the check before covered.
    pub checked_through: Lsn,
    /// Inclusive: how far the stream has come.
    pub head: Lsn,
    /// Inclusive: no DDL that this check has found is above it.
    pub ddl_through: Lsn,
}

impl TableState {
    pub fn ended(name: &TableName, cause: pb::Cause) -> Self {
        tracing::warn!(table = %name, "its copies cannot be continued: {}", cause.detail);
        Self::Ended(cause)
    }

    pub fn changed(name: &TableName, why: impl Into<String>) -> Self {
        Self::ended(name, Reason::SchemaChanged.because(why.into()))
    }

    pub fn flowing(&self) -> Option<&Flowing> {
        match self {
            Self::Flowing(table) => Some(table),
            Self::Ended(_) => None,
        }
    }

    pub fn comparison(&self) -> Option<&PendingComparison> {
        match &self.flowing()?.doubt {
            Some(Doubt::Comparison(pending)) => Some(pending),
            _ => None,
        }
    }
}

impl Flowing {
    /// As the coordinators have it. An interval that an earlier reader left open needs a comparison,
    /// since the traces of its DDL may be gone.
    pub fn new(
        name: &TableName,
        registered: Arc<dyn TableDescription>,
        unobserved: pb::Unobserved,
    ) -> Self {
        let mut table = Self {
            verified: registered.clone(),
            current: registered,
            held_at: unobserved.open_after.map(Lsn),
            doubt: None,
            unobserved,
            unregistered_after: None,
        };
        if let Some(held_at) = table.held_at {
            table.compare(name, "an earlier reader had not finished with its DDL".into(), held_at);
        }
        table
    }

    /// Where the stream must be for the next check to end the hold.
    pub fn awaited(&self) -> Option<Lsn> {
        match self.doubt {
            Some(Doubt::Stream(position)) => Some(position),
            _ => None,
        }
    }

    fn compare(&mut self, name: &TableName, why: String, since: Lsn) {
        let verified = self.verified.clone();
        self.doubt =
            Some(Doubt::Comparison(PendingComparison { name: name.clone(), why, since, verified }));
    }

    /// The copies are right at `position`, under `description`. Progress gets that far even if
    /// there is more DDL by now.
    pub fn verify(&mut self, position: Lsn, description: Arc<dyn TableDescription>) {
        let held_at = self.held_at.replace(position).expect("a table in doubt is held");
        self.unobserved.add(held_at, position);
        self.unobserved.shorten();
        self.unobserved.open_after = None;
        self.unregistered_after.get_or_insert(held_at);
        self.verified = description;
        self.doubt = None;
    }

    /// Takes in a check. Fails, with the reason, if the copies cannot be continued.
    pub fn judge(
        &mut self,
        name: &TableName,
        current: &Arc<dyn TableDescription>,
        is_changing: bool,
        bounds: Bounds,
    ) -> Result<(), String> {
        let classify = |earlier: &Arc<dyn TableDescription>| match Arc::ptr_eq(earlier, current) {
            true => TableChange::None,
            false => earlier.classify(&**current),
        };
        let held_at = *self.held_at.get_or_insert(bounds.checked_through);
        // The nodes have been told of columns that are newer than `verified`.
        let latest = classify(&std::mem::replace(&mut self.current, current.clone()));
        match (classify(&self.verified), latest, &self.doubt) {
            (TableChange::Breaking(why), ..) | (_, TableChange::Breaking(why), _) => {
                return Err(why);
            }
            (.., Some(Doubt::Comparison(_))) => {}
            (TableChange::Unknown(_), ..) if planted!(IgnoredRewrite) => self.doubt = None,
            (TableChange::Unknown(why), ..) => self.compare(name, why, held_at),
            (_, TableChange::None, &Some(Doubt::Stream(position))) => {
                if position <= bounds.head && !is_changing {
                    self.verify(position, current.clone());
                }
            }
            (TableChange::None, _, None) => {}
            _ => self.doubt = Some(Doubt::Stream(bounds.ddl_through)),
        }
        if self.doubt.is_none() {
            self.verified = current.clone();
            self.held_at.take_if(|_| !is_changing);
        } else if self.unobserved.open_after.is_none() {
            self.unobserved.open_after = Some(held_at.0);
            self.unregistered_after.get_or_insert(held_at);
        }
        Ok(())
    }
}
