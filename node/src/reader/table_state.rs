//! What the reader knows of one table's copies, from one check of the catalog to the next.
//!
//! A check that finds the table touched cannot tell where since the last check that was. So the
//! table's progress is held where that check left it, until the stream has passed all the DDL that was
//! found. The versions between stay unobserved for good.
//!
//! By then the stream has shown where the table's columns changed. That goes into its layout, with a
//! break if rows may have changed too. Nodes act only on a layout that the coordinators have logged, so
//! that no later reader can give them another.

use std::sync::Arc;

use watchd_proto::pb::Reason;
use watchd_proto::{History, Lsn, Position, Table, TableName, pb, planted};
use watchd_source::{Reshape, TableChange, TableDescription};

use super::events::ComparisonOutcome;
use super::plan::Put;

/// More than a layout keeps.
const RESHAPES_MAX: usize = 128;

pub type Registration = (Arc<dyn TableDescription>, Put);

pub enum TableState {
    Flowing(Box<Flowing>),
    /// It is from an earlier history, and flows once it has a layout in this one.
    Inherited,
    /// It never flows again under this id, even if the DDL is undone.
    Ended(pb::Cause),
}

pub struct Flowing {
    /// The newest description that `layout` accounts for.
    pub verified: Arc<dyn TableDescription>,
    /// From the last check, unless that found the table replaced.
    pub current: Arc<dyn TableDescription>,
    pub layout: Arc<pb::Layout>,
    /// Inclusive: the table's progress, until the coordinators have `layout`.
    layout_hold: Option<Lsn>,
    /// Inclusive: the same, for DDL that is under way or in doubt.
    ddl_hold: Option<Lsn>,
    /// It stays even if the DDL is undone: rows may have changed in between.
    doubt: Option<Doubt>,
    /// Those that `layout` does not have yet.
    reshapes: Vec<Reshape>,
    pub unobserved: pb::Unobserved,
    /// Exclusive: where the first interval begins that a new reader would not learn of from the coordinators.
    pub unregistered_after: Option<Lsn>,
}

/// DDL that has been found. It ends at a check that finds no more, with the stream at `through`.
struct Doubt {
    through: Lsn,
    broken: Option<pb::Break>,
    /// It ends instead when the coordinators have a layout for the new table.
    is_replaced: bool,
    /// Why it ends instead at a comparison. With anything more to it, that becomes a break.
    comparison: Option<String>,
}

/// What one check says of all tables.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub history: History,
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
            Self::Inherited | Self::Ended(_) => None,
        }
    }
}

fn layout_of(table: &Table) -> pb::Layout {
    table.layout.as_deref().cloned().unwrap_or_else(|| pb::Layout::of(&table.schema))
}

/// What gives an inherited table its layout in a new history. `None` if its key is another.
pub fn inherit(
    table: &Table,
    current: &dyn TableDescription,
    history: History,
    cause: &pb::Cause,
) -> Option<Put> {
    let old = layout_of(table);
    let slots = old.slots_by_name(&current.schema())?;
    let mut layout = pb::Layout {
        revision: old.revision + 1,
        history: history.0,
        slots,
        key: old.key,
        ..Default::default()
    };
    // For replicas that an older release's reader has fed in this history.
    layout.add_break(pb::Break {
        cause: Some(cause.clone()),
        missed: pb::Missed::Any.into(),
        ..Default::default()
    });
    Some(Put::Update(pb::Unobserved::default(), Some(Arc::new(layout))))
}

impl Flowing {
    /// As the coordinators have it.
    pub fn new(table: &Table, registered: Arc<dyn TableDescription>) -> Self {
        Self {
            layout: table
                .layout
                .clone()
                .unwrap_or_else(|| Arc::new(pb::Layout::of(&registered.schema()))),
            verified: registered.clone(),
            current: registered,
            layout_hold: None,
            ddl_hold: None,
            doubt: None,
            reshapes: Vec::new(),
            unobserved: table.unobserved.clone(),
            unregistered_after: None,
        }
    }

    /// Inclusive: the progress that the table may show, on whichever node.
    pub fn held_at(&self) -> Option<Lsn> {
        self.layout_hold.into_iter().chain(self.ddl_hold).min()
    }

    /// Where the DDL in doubt lies.
    pub fn changed(&self) -> Option<pb::Interval> {
        Some(pb::Interval { after: self.ddl_hold?.0, before: self.doubt.as_ref()?.through.0 })
    }

    /// Where the stream must be for the next check to end the doubt.
    pub fn awaited(&self) -> Option<Lsn> {
        let doubt = self.doubt.as_ref().filter(|it| {
            !it.is_replaced && it.comparison.is_none() && self.layout_hold.is_none()
        })?;
        Some(doubt.through)
    }

    pub fn comparison(&self) -> Option<&str> {
        self.doubt.as_ref()?.comparison.as_deref()
    }

    /// Progress gets as far as equal rows, even if there is more DDL by now.
    pub fn end_comparison(&mut self, outcome: ComparisonOutcome) {
        match (outcome, self.ddl_hold) {
            (ComparisonOutcome::Equal(position, description), Some(held_at))
                if self.comparison().is_some() && self.has_only_names_in_doubt() =>
            {
                self.unobserved.add(held_at, position);
                self.unobserved.shorten();
                self.ddl_hold = Some(position);
                self.verified = description.clone();
                self.current = description;
                self.doubt = None;
            }
            _ => self.give_up_comparison(),
        }
    }

    fn has_only_names_in_doubt(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.broken.is_none())
            && self.reshapes.is_empty()
            && self.layout_hold.is_none()
            && self.current.slots(&*self.verified, &self.layout.slots) == self.layout.slots
    }

    fn give_up_comparison(&mut self) {
        let Some(doubt) = &mut self.doubt else { return };
        let names =
            doubt.comparison.take().map(|why| pb::Break::of_ddl(why, pb::Missed::Unspecified));
        doubt.broken = doubt.broken.take().or(names);
    }

    pub fn note_reshape(&mut self, reshape: Reshape) {
        self.reshapes.push(reshape);
        self.reshapes.drain(..self.reshapes.len().saturating_sub(RESHAPES_MAX));
    }

    /// Says whether that is news.
    pub fn dispute(&mut self, head: Lsn, through: Lsn, broken: pb::Break) -> bool {
        // In a backlog the hold is ahead of the feed, and the change may be below it.
        let is_early = self.ddl_hold.is_some_and(|held| head.max(Lsn(broken.after)) < held);
        let is_news = self.doubt.is_none() || is_early;
        // The changes above a doubt's end have the columns that it ends with.
        let through = self.doubt.as_ref().map_or(through, |doubt| doubt.through);
        self.doubt(self.ddl_hold.filter(|_| !is_news).unwrap_or(head), through, Some(broken));
        is_news
    }

    /// Something may have happened above `after`, and not above `through`.
    fn doubt(&mut self, after: Lsn, through: Lsn, broken: Option<pb::Break>) {
        let after = self.ddl_hold.map_or(after, |held| held.min(after));
        self.ddl_hold = Some(after);
        self.unregistered_after = Some(self.unregistered_after.map_or(after, |it| it.min(after)));
        let doubt = self.doubt.get_or_insert(Doubt {
            through,
            broken: None,
            is_replaced: false,
            comparison: None,
        });
        doubt.through = doubt.through.max(through);
        if let Some(new) = broken {
            doubt.broken = Some(doubt.broken.take().map_or(new.clone(), |known| known.and(&new)));
        }
    }

    /// Whether the coordinators have ended the table's replacement, so that it must be taken from them again.
    pub fn is_superseded(&self, table: &Table) -> bool {
        let registered = self.layout.revision - u64::from(self.layout_hold.is_some());
        let broken = table.layout.as_ref().and_then(|layout| layout.break_since(registered));
        self.is_replaced() && broken.is_some_and(|it| it.missed() == pb::Missed::Any)
    }

    pub fn is_replaced(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.is_replaced)
    }

    /// False if the coordinators have a layout that is not ours, from a call of an earlier connection.
    pub fn follow(&mut self, table: &Table) -> bool {
        if table.layout_revision() < self.layout.revision || self.is_replaced() {
            return true;
        }
        self.layout_hold = None;
        table.layout.as_ref().is_none_or(|layout| *layout == self.layout)
    }

    /// Takes in a check. Fails, with the reason, if the copies cannot be continued.
    pub fn judge(
        &mut self,
        current: &Arc<dyn TableDescription>,
        is_changing: bool,
        bounds: Bounds,
    ) -> Result<(), String> {
        if self.is_replaced() {
            return Ok(());
        }
        let classify = |earlier: &Arc<dyn TableDescription>| match Arc::ptr_eq(earlier, current) {
            true => TableChange::None,
            false => earlier.classify(&**current),
        };
        let whole = classify(&self.verified);
        // DDL that the last check found may have been undone since.
        let latest = classify(&self.current);
        let is_quiet = latest == TableChange::None;
        let held_at = *self.ddl_hold.get_or_insert(bounds.checked_through);
        for change in [whole, latest].into_iter().filter(|_| !is_quiet) {
            let broken = match change {
                TableChange::Breaking(why) => return Err(why),
                TableChange::Unknown(why) => {
                    self.doubt(held_at, bounds.ddl_through, None);
                    self.doubt.iter_mut().for_each(|doubt| doubt.comparison = Some(why.clone()));
                    continue;
                }
                TableChange::Replaced(why) => {
                    let broken =
                        pb::Break { is_rerouted: true, ..pb::Break::of_ddl(why, pb::Missed::Any) };
                    // The stream will soon take the new table's changes for this one's, wherever it is by then.
                    self.doubt(held_at.min(bounds.head), bounds.ddl_through, Some(broken));
                    self.give_up_comparison();
                    self.doubt.iter_mut().for_each(|doubt| doubt.is_replaced = true);
                    return Ok(());
                }
                TableChange::Repair(broken) if broken.is_certain || !planted!(IgnoredRewrite) => {
                    Some(broken)
                }
                _ => None,
            };
            self.doubt(held_at, bounds.ddl_through, broken);
        }
        self.current = current.clone();
        if self.comparison().is_some() && !self.has_only_names_in_doubt() {
            self.give_up_comparison();
        }
        if is_quiet && !is_changing && self.awaited().is_some_and(|end| end <= bounds.head) {
            self.settle(held_at, bounds.history);
        }
        if self.doubt.is_none() {
            self.verified = current.clone();
            self.ddl_hold.take_if(|_| !is_changing);
        }
        Ok(())
    }

    fn settle(&mut self, held_at: Lsn, history: History) {
        let Doubt { through, broken, .. } = self.doubt.take().expect("it is in doubt");
        let mut layout = pb::Layout::clone(&self.layout);
        for reshape in self.reshapes.drain(..).filter(|it| it.at.lsn <= through) {
            layout.alter(reshape.at, reshape.xid, &reshape.slots);
        }
        layout.alter(
            Position::of_alter(through),
            0,
            &self.current.slots(&*self.verified, &self.layout.slots),
        );
        if layout != *self.layout || broken.is_some() {
            layout.revision += 1;
            layout.history = history.0;
            broken
                .into_iter()
                .for_each(|it| layout.add_break(pb::Break { after: held_at.0, ..it }));
            self.layout = Arc::new(layout);
            self.layout_hold = Some(held_at);
        }
        self.unobserved.add(held_at, through);
        self.unobserved.shorten();
    }

    /// What the coordinators must be told, if they do not have the table as we do. Fails if the copies
    /// cannot be continued.
    pub fn register(
        &mut self,
        table: &Table,
        current: &Arc<dyn TableDescription>,
        bounds: Bounds,
    ) -> Result<Option<Registration>, String> {
        if let Some(Doubt { broken: Some(broken), is_replaced: true, .. }) = &self.doubt {
            let after = self.held_at().unwrap_or_default();
            let through = bounds.ddl_through.max(bounds.head).max(self.settled_through());
            let mut layout = layout_of(table);
            let why = || broken.cause.clone().unwrap_or_default().detail;
            let slots = layout.slots_by_name(&current.schema()).ok_or_else(why)?;
            layout.alter(Position::of_differences(through).previous(), 0, &slots);
            layout.revision += 1;
            layout.history = bounds.history.0;
            layout.add_break(pb::Break { after: after.0, ..broken.clone() });
            let mut unobserved = self.unobserved.clone();
            unobserved.add(after, through);
            unobserved.shorten();
            return Ok(Some((current.clone(), Put::Update(unobserved, Some(Arc::new(layout))))));
        }
        let is_registered = table.unobserved == self.unobserved
            && self.layout_hold.is_none()
            && table.fingerprint == self.verified.fingerprint();
        if is_registered {
            self.unregistered_after = self.ddl_hold.filter(|_| self.doubt.is_some());
        }
        let layout = Some(self.layout.clone()).filter(|layout| layout.revision > 0);
        Ok((!is_registered)
            .then(|| (self.verified.clone(), Put::Update(self.unobserved.clone(), layout))))
    }

    /// Inclusive: through here, `layout` has the columns of every change.
    pub fn settled_through(&self) -> Lsn {
        let altered = self.layout.alterations.last().and_then(|it| Some(it.at?.lsn));
        let observed = self.unobserved.intervals.last().map(|it| it.before);
        Lsn(altered.max(observed).max(self.changed().map(|it| it.after)).unwrap_or(0))
    }
}
