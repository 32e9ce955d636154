//! A filter that is bound to a table's columns: which stored rows and events it lets through.
//!
//! A consumer's copy is always the filter applied to the replica's rows. So the row that an event
//! replaces says whether the consumer holds its key, and the new row says whether it must.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::pb::Reason;
use crate::{
    BatchBuilder, ColumnReader, Frame, Header, Key, KeyError, KeyRange, Layout, Op, Shape, Value,
    pb, planted,
};

#[derive(Debug, Default)]
pub struct Selector {
    pub tests: Vec<Test>,
    /// Every column that the filter names, as it was then.
    named: Vec<(String, ColumnReader)>,
    /// The slots that are shown. `None`: all.
    shown: Option<BTreeSet<u32>>,
}

/// One condition.
#[derive(Debug)]
pub struct Test {
    pub column: ColumnReader,
    allowed: Allowed,
    /// The column leads the table's key.
    leads_key: bool,
}

#[derive(Debug)]
enum Allowed {
    Listed { values: BTreeSet<Key>, null: bool },
    Range(KeyRange),
}

impl Allowed {
    fn new(condition: &pb::Condition, column: &pb::Column) -> Result<Self, KeyError> {
        match condition.range.clone() {
            None => {
                let values = condition.values.iter().map(|text| {
                    column.encode(text).map_err(|error| match text.eq_ignore_ascii_case("null") {
                        true => KeyError(format!("{error}. To ask for NULL, use where-null")),
                        false => error,
                    })
                });
                Ok(Self::Listed { values: values.collect::<Result<_, _>>()?, null: condition.null })
            }
            Some(range) if range.kind() == column.key_kind() => {
                let keys = KeyRange { start: Key(range.start), end: range.end.map(Key) };
                Ok(Self::Range(keys.detached()))
            }
            Some(_) => Err(KeyError(format!(
                "column {:?} ({}) does not have the type of the group's shard key",
                column.name, column.type_name
            ))),
        }
    }
}

impl pb::Filter {
    /// Whether a [`Selector`] can be made of it for these columns.
    pub fn check(&self, schema: &pb::Schema) -> Result<(), KeyError> {
        self.check_size()?;
        for condition in &self.conditions {
            Allowed::new(condition, &schema.columns[schema.find(&condition.column)?])?;
        }
        self.columns.iter().try_for_each(|name| schema.find(name).map(drop))
    }

    /// The columns that a consumer gets.
    pub fn project(&self, schema: &pb::Schema) -> Result<Arc<pb::Schema>, KeyError> {
        let layout = Arc::new(Layout::new(pb::Layout::of(schema)));
        Ok(Selector::new(self, layout.latest())?.project(&layout).latest().schema.clone())
    }
}

impl Test {
    fn new(condition: &pb::Condition, shape: &Shape) -> Result<Self, KeyError> {
        let index = shape.schema.find(&condition.column)?;
        Ok(Self {
            column: ColumnReader::stored(shape, index),
            allowed: Allowed::new(condition, &shape.schema.columns[index])?,
            leads_key: shape.schema.key.first() == Some(&(index as u32)),
        })
    }

    fn passes(&self, row: &[u8], buffer: &mut Vec<u8>) -> bool {
        match (&self.allowed, self.column.read(row, buffer)) {
            (Allowed::Listed { values, .. }, Value::Encoded(value)) => values.contains(value),
            (Allowed::Listed { null, .. }, Value::Null) => *null,
            (Allowed::Range(range), Value::Encoded(value)) => range.contains(value),
            _ => false,
        }
    }

    /// The hashes of the values that pass, unless those are a range.
    pub fn hashes(&self) -> Option<BTreeSet<u64>> {
        let Allowed::Listed { values, null } = &self.allowed else { return None };
        let values = values.iter().map(|value| Value::Encoded(&value.0));
        Some(values.chain(null.then_some(Value::Null)).map(Value::hash).collect())
    }

    /// Lower for a test that likely lets fewer rows through. `None` for a range.
    fn rank(&self) -> Option<(bool, usize)> {
        let Allowed::Listed { values, null } = &self.allowed else { return None };
        Some((*null || self.column.kind() == pb::Kind::Bool, values.len()))
    }
}

impl Selector {
    pub fn new(filter: &pb::Filter, shape: &Shape) -> Result<Self, KeyError> {
        filter.check_size()?;
        let tests = filter.conditions.iter().map(|condition| Test::new(condition, shape));
        let mut tests = tests.collect::<Result<Vec<_>, _>>()?;
        tests.sort_by_key(|test| (test.rank().is_none(), test.rank()));
        let reader = |name: &String| {
            Ok((name.clone(), ColumnReader::stored(shape, shape.schema.find(name)?)))
        };
        let mut named = filter.columns.iter().map(reader).collect::<Result<Vec<_>, _>>()?;
        let key = shape.schema.key.iter().map(|index| shape.columns[*index as usize].0 as u32);
        let shown = named.iter().map(|(_, column)| column.slot).chain(key).collect();
        for condition in &filter.conditions {
            named.push(reader(&condition.column)?);
        }
        Ok(Self { tests, named, shown: (!filter.columns.is_empty()).then_some(shown) })
    }

    pub fn matches(&self, row: &[u8], buffer: &mut Vec<u8>) -> bool {
        self.tests.iter().all(|test| test.passes(row, buffer))
    }

    /// The only keys that can match, in order, if a condition is on the leading key column.
    pub fn key_ranges(&self) -> Option<Vec<KeyRange>> {
        Some(match &self.tests.iter().find(|test| test.leads_key)?.allowed {
            Allowed::Listed { values, .. } => {
                values.iter().cloned().map(KeyRange::prefixed).collect()
            }
            Allowed::Range(range) => vec![range.clone()],
        })
    }

    /// The layout as the consumer sees it.
    pub fn project(&self, layout: &Arc<Layout>) -> Arc<Layout> {
        let Some(shown) = &self.shown else { return layout.clone() };
        let mut stored = layout.stored.clone();
        for (index, slot) in (0..).zip(&mut stored.slots) {
            if !shown.contains(&index) {
                *slot = pb::Slot::default();
            }
        }
        // So that no stored row is ever sent as it is.
        stored.slots.push(pb::Slot::default());
        stored.alterations.retain_mut(|alteration| {
            alteration.before.retain(|slot, _| shown.contains(slot));
            !alteration.before.is_empty()
        });
        Arc::new(Layout::new(stored))
    }

    /// Fails if the filter's names mean something else in `shape`, which could move rows with no event.
    pub fn check_names(&self, shape: &Shape) -> Result<(), pb::Cause> {
        let is_same = |(name, bound): &&(String, ColumnReader)| {
            shape.schema.find(name).is_ok_and(|index| ColumnReader::stored(shape, index) == *bound)
        };
        self.named.iter().find(|it| !is_same(it)).map_or(Ok(()), |(name, _)| {
            Err(Reason::SchemaChanged.because(format!(
                "column {name}, which the selection names, was dropped, renamed or given another type"
            )))
        })
    }

    /// Adds to `selected` what `event` is to the consumer, if anything. Both are as stored, in `shape`.
    /// `is_doubtful`: the replica's rows may have been wrong, so an insert may have replaced one.
    pub fn select(
        &self,
        (event, shape): (Frame<'_>, &Shape),
        is_doubtful: bool,
        [old, value]: &mut [Vec<u8>; 2],
        selected: &mut BatchBuilder,
    ) -> Result<(), pb::Cause> {
        if event.is_table_wide() {
            selected.copy(event);
            return Ok(());
        }
        let header = Header { rekeyed: false, maybe_moved: false, ..event.header() };
        let is_in =
            !matches!(header.op, Op::Delete | Op::Remove) && self.matches(event.cells(), value);
        let is_new = header.op == Op::Insert && !is_doubtful;
        if !event.knows_old() && !is_new {
            let why = "the log after the cursor lacks an old row, by which conditions are judged";
            return Err(Reason::BehindRetention.because(why));
        }
        let old = event.whole_old(old).filter(|old| self.matches(old, value));
        let op = match (header.op, is_in) {
            (_, false) if old.is_none() => return Ok(()),
            (Op::Row | Op::Remove, false) => Op::Remove,
            (Op::Update, false) if planted!(KeptRow) => return Ok(()),
            (_, false) => Op::Delete,
            (Op::Update, true) if old.is_none() => Op::Insert,
            (op, true) => op,
        };
        let header = Header { op, ..header };
        let cells = if is_in { event.cells() } else { &shape.key_cells(event.cells()) };
        selected.push_with_old(header, event.key(), cells, old);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cell, Cells, Lsn, Position};

    fn layout() -> pb::Layout {
        let column = |(name, kind): (&str, pb::Kind)| pb::Column {
            name: name.into(),
            kind: kind.into(),
            ..Default::default()
        };
        let columns =
            [("id", pb::Kind::Integer), ("tenant", pb::Kind::Integer), ("secret", pb::Kind::Json)];
        let columns = columns.map(column).into();
        pb::Layout::of(&pb::Schema { columns, key: vec![0], column_numbers: vec![1, 2, 3] })
    }

    fn of_tenant_4(layout: &Layout) -> Selector {
        let mut filter = pb::Filter::default();
        filter.allow("tenant", [Some("+04".into())]);
        filter.show(["tenant".into()]);
        Selector::new(&filter, &layout.shapes()[0]).unwrap()
    }

    fn row(tenant: &str) -> Vec<u8> {
        let mut cells = Vec::new();
        let texts = ["1", tenant, "s"].into_iter().filter(|_| !tenant.is_empty());
        texts.for_each(|text| Cell::Text(text.as_bytes()).write(&mut cells));
        cells
    }

    #[test]
    fn the_old_row_decides_and_nothing_of_another_tenant_is_shown() {
        use Op::*;
        let layout = Layout::new(layout());
        let selector = of_tenant_4(&layout);
        // An empty old row says that there was none.
        for (op, old, new, is_doubtful, expected) in [
            (Insert, None, "4", false, Ok(Some(Insert))),
            (Insert, None, "5", false, Ok(None)),
            (Insert, None, "5", true, Err(())),
            (Insert, Some(""), "5", true, Ok(None)),
            (Insert, Some("4"), "5", true, Ok(Some(Delete))),
            (Update, Some("4"), "4", false, Ok(Some(Update))),
            (Update, Some("5"), "4", false, Ok(Some(Insert))),
            (Update, Some("4"), "5", false, Ok(Some(Delete))),
            (Update, Some("5"), "x", false, Ok(None)),
            (Update, None, "4", false, Err(())),
            (Delete, Some("5"), "5", false, Ok(None)),
            (Row, Some("4"), "5", true, Ok(Some(Remove))),
            (Row, Some("5"), "4", true, Ok(Some(Row))),
            (Remove, Some("5"), "5", true, Ok(None)),
        ] {
            let mut event = BatchBuilder::default();
            let header = Header { op, ..Header::default() };
            event.push_with_old(header, b"k", &row(new), old.map(row).as_deref());
            let event = event.finish();
            let event = (event.first().unwrap(), layout.latest());
            let mut selected = BatchBuilder::default();
            let outcome =
                selector.select(event, is_doubtful, &mut Default::default(), &mut selected);
            let selected = selected.finish();
            let got = outcome.map(|()| selected.first().map(Frame::op)).map_err(drop);
            assert_eq!(got, expected, "{op:?} from {old:?} to {new}");
            for cells in selected.frames().flat_map(|it| it.old().into_iter().chain([it.cells()])) {
                assert!(Cells(cells).all(|cell| cell != Ok(Cell::Text(b"5"))));
            }
        }
    }

    #[test]
    fn only_an_alter_of_a_named_column_concerns_the_consumer() {
        for (slot, is_named) in [(1, true), (2, false)] {
            let mut stored = layout();
            let mut slots = stored.slots.clone();
            slots[slot].column.as_mut().unwrap().name = "other".into();
            stored.alter(Position::of_alter(Lsn(5)), 0, &slots);
            let layout = Arc::new(Layout::new(stored));
            let selector = of_tenant_4(&layout);
            assert_eq!(selector.check_names(layout.latest()).is_err(), is_named);
            let projected = selector.project(&layout);
            assert_eq!(projected.shapes().len(), 1 + usize::from(is_named));
            assert_eq!(Cells(projected.latest().show(&row("4"), &mut Vec::new())).count(), 2);
        }
    }
}
