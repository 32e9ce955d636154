//! One table of a watch: from stored events to those that its consumer gets, with their columns.

use std::sync::Arc;

use watchd_proto::pb::{Reason, WatchMode};
use watchd_proto::{
    BatchBuilder, Frame, Header, Layout, Lsn, Op, Position, Selector, Span, TableId, pb,
};

use crate::store::Frontier;

pub struct WatchedTable {
    pub id: TableId,
    layout: Arc<Layout>,
    /// `layout` with only the columns that the consumer has asked for.
    shown: Arc<Layout>,
    /// `None` if it has no filter.
    pub selector: Option<Box<Selector>>,
    /// Where its logs may have had wrong rows, besides `repairs`.
    pub doubtful: pb::Unobserved,
    /// Inclusive: where the longest of its logs ends, if they get no more changes. `layout` is then theirs.
    pub past_end: Option<Lsn>,
    /// Those of all its lanes.
    pub repairs: Vec<(Span, pb::RepairWindow)>,
    /// Inclusive: the consumer has been told of every alter through here.
    told_through: Position,
    /// How many columns it has been told of.
    columns_told: usize,
}

/// What the consumer has asked for.
#[derive(Clone, Copy)]
pub struct Style {
    pub mode: WatchMode,
    pub wants_old: bool,
}

#[derive(Default)]
pub struct Buffers {
    cells: Vec<u8>,
    stored_old: Vec<u8>,
    old: Vec<u8>,
    selecting: [Vec<u8>; 2],
}

impl WatchedTable {
    pub fn new(id: TableId, layout: Arc<Layout>, after: Position) -> Self {
        Self {
            id,
            shown: layout.clone(),
            layout,
            selector: None,
            doubtful: pb::Unobserved::default(),
            past_end: None,
            repairs: Vec::new(),
            told_through: after,
            columns_told: 0,
        }
    }

    /// Fails if the table lacked a column, or had another type, where the consumer is.
    pub fn bind(&mut self, filter: &pb::Filter) -> Result<(), pb::Cause> {
        let selector = Selector::new(filter, self.layout.at(self.told_through));
        let selector = selector
            .map_err(|misfit| Reason::SchemaChanged.because(format!("at the cursor, {misfit}")))?;
        self.shown = selector.project(&self.layout);
        self.selector = Some(Box::new(selector));
        Ok(())
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn set_layout(&mut self, layout: &Arc<Layout>) {
        if !Arc::ptr_eq(&self.layout, layout) {
            self.layout = layout.clone();
            self.shown = self.selector.as_ref().map_or(layout.clone(), |it| it.project(layout));
        }
    }

    /// Its selector, if that has conditions.
    pub fn conditions(&self) -> Option<&Selector> {
        self.selector.as_deref().filter(|selector| !selector.tests.is_empty())
    }

    /// Whether the node has not reached the consumer's position, so that its layout may lack alters below it.
    pub fn is_behind(&self, frontier: &Frontier) -> bool {
        self.past_end.unwrap_or_else(|| frontier.visible(self.id)) < self.told_through.lsn
    }

    pub fn is_past(&self) -> bool {
        self.past_end.is_some()
    }

    pub fn has_told_columns(&self) -> bool {
        self.columns_told > 0
    }

    /// Whether its filter was bound while it was behind, to columns that turn out to be others.
    pub fn is_misbound(&self) -> bool {
        let differs = |it: &Selector| it.check_names(self.layout.at(self.told_through)).is_err();
        !self.has_told_columns() && self.selector.as_deref().is_some_and(differs)
    }

    /// Adds the messages that must precede the events through `visible`. Fails if it needs a resync instead.
    pub fn tell_columns(
        &mut self,
        visible: Position,
        mode: WatchMode,
        due: &mut impl Extend<pb::WatchResponse>,
    ) -> Result<(), pb::Cause> {
        if self.told_through < self.layout.floor() {
            return Err(Reason::SchemaChanged
                .because("the table has been altered too often since the cursor"));
        }
        let through = visible.max(self.told_through);
        if let Some(selector) = &self.selector {
            let shapes = self.layout.between(self.told_through, through);
            shapes.iter().try_for_each(|shape| selector.check_names(shape))?;
        }
        let table = self.id.0;
        let schemas = |schema| pb::WatchResponse {
            schemas: vec![pb::TableSchema { table, schema }],
            ..Default::default()
        };
        let schema = &self.shown.at(self.told_through).schema;
        if schema.columns.len() > self.columns_told {
            self.columns_told = schema.columns.len();
            due.extend([schemas(Some((**schema).clone()))]);
        }
        let steps = self.shown.between(self.told_through, through).len() - 1;
        for (before, alter) in self.shown.alters_after(self.told_through).take(steps) {
            if mode < WatchMode::Patches && !alter.is_widening(&before.schema) {
                return Err(Reason::SchemaChanged.because(describe(&before.schema, &alter)));
            }
            self.columns_told = alter.origins.len();
            due.extend([match mode {
                WatchMode::Unspecified => schemas(alter.schema),
                _ => pb::WatchResponse {
                    alters: vec![pb::Alter { table, ..alter }],
                    ..Default::default()
                },
            }]);
        }
        self.told_through = through;
        Ok(())
    }

    /// Whether its stored events from `first` on can be sent as they are.
    pub fn is_plain_from(&self, first: Position) -> bool {
        self.shown.between(first, Position::end_of(Lsn::END)).iter().all(|shape| shape.is_plain)
            && self.repairs.iter().all(|(_, it)| it.before < first.lsn.0)
    }

    fn repair_around(&self, event: Frame<'_>) -> Option<&pb::RepairWindow> {
        let lsn = event.position().lsn;
        let is_around = |(span, it): &&(Span, pb::RepairWindow)| {
            Lsn(it.after) < lsn
                && lsn <= Lsn(it.before)
                && (event.is_table_wide() || span.keys.contains(event.key()))
        };
        self.repairs.iter().find(is_around).map(|(_, repair)| repair)
    }

    /// Applies its conditions. Fails if the consumer needs a resync instead.
    pub fn select(
        &self,
        event: Frame<'_>,
        buffers: &mut Buffers,
        selected: &mut BatchBuilder,
    ) -> Result<(), pb::Cause> {
        let Some(selector) = self.conditions() else {
            selected.copy(event);
            return Ok(());
        };
        let Position { lsn, .. } = event.position();
        let repair = self.repair_around(event);
        let is_doubtful = repair.is_some()
            || self.doubtful.intervals.iter().any(|it| it.after < lsn.0 && lsn.0 <= it.before);
        let event = (event, self.layout.at(event.position()));
        let outcome = selector.select(event, is_doubtful, &mut buffers.selecting, selected);
        outcome.map_err(|cause| repair.and_then(|it| it.cause.clone()).unwrap_or(cause))
    }

    /// Fails if the consumer needs a resync instead.
    pub fn show(
        &self,
        event: Frame<'_>,
        style: Style,
        buffers: &mut Buffers,
        shown: &mut BatchBuilder,
    ) -> Result<(), pb::Cause> {
        let mut header = event.header();
        let repair = self.repair_around(event);
        let lacks_old = style.wants_old
            && event.old().is_none()
            && matches!(header.op, Op::Update | Op::Delete);
        match repair {
            // The copy needs it, and it may not be what happened.
            Some(repair) if repair.missed() == pb::Missed::Any || header.filled => {
                let op = match header.op {
                    Op::Insert | Op::Update => Op::Row,
                    Op::Delete => Op::Remove,
                    other => other,
                };
                // A relay must have a row that an update moved, though it does not send it.
                let is_needed = style.mode == WatchMode::Events && header.op == Op::Insert;
                header = Header { op: if is_needed { header.op } else { op }, ..header };
            }
            None if lacks_old => {
                return Err(
                    Reason::BehindRetention.because("the log after the cursor has no old rows")
                );
            }
            _ => {}
        }
        let is_difference = matches!(header.op, Op::Row | Op::Remove);
        if event.is_table_wide() {
            shown.copy(event);
        } else if !is_difference || style.mode == WatchMode::Patches {
            let shape = self.shown.at(header.position);
            let old = (style.wants_old && matches!(header.op, Op::Update | Op::Delete))
                .then(|| event.whole_old(&mut buffers.stored_old));
            let old = old.flatten().map(|old| shape.show(old, &mut buffers.old));
            shown.push_with_old(
                header,
                event.key(),
                shape.show(event.cells(), &mut buffers.cells),
                old,
            );
        }
        Ok(())
    }
}

/// The first thing in it that a consumer cannot follow by a `schema` line.
pub fn describe(before: &pb::Schema, alter: &pb::Alter) -> String {
    let columns = alter.schema.iter().flat_map(|schema| &schema.columns);
    let is_dropped = |index: &usize| alter.origins.iter().all(|it| it.index != Some(*index as u32));
    let dropped = (0..before.columns.len()).find(is_dropped);
    let dropped = dropped.map(|index| format!("column {} was dropped", before.columns[index].name));
    let changed = columns.zip(&alter.origins).find_map(|(new, origin)| {
        let Some(old) = origin.index.and_then(|index| before.columns.get(index as usize)) else {
            return origin
                .fill
                .is_some()
                .then(|| format!("column {} was added with values for existing rows", new.name));
        };
        if old.name != new.name {
            return Some(format!("column {} was renamed to {}", old.name, new.name));
        }
        (!old.is_read_as(new)).then(|| {
            format!(
                "column {} changed its type from {} to {}",
                old.name, old.type_name, new.type_name
            )
        })
    });
    dropped.or(changed).unwrap_or_else(|| "the order of its columns changed".into())
}
