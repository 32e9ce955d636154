//! The tables whose changes become frames, and the slot of each column at each position.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use watchd_proto::{KeyCodec, Layout, Lsn, Position, TableId, TableName, pb};
use watchd_source::{Reshape, TableDescription, TrackedTable, downcast};

use crate::catalog::cascades::Cascade;
use crate::catalog::description::Description;

pub struct Table {
    pub id: TableId,
    /// With the alterations that the stream has yet to reach.
    pub layout: Layout,
    pub codec: KeyCodec,
}

#[derive(Default)]
pub struct Tables {
    pub by_name: BTreeMap<TableName, Arc<Table>>,
    /// By parent: each child, and the column whose update cascades into it, or `None` for a delete.
    pub children: BTreeMap<TableName, Vec<(TableId, Option<String>)>>,
    /// The alterations that the reader learns of when the stream gets there.
    pub reshapes: BTreeMap<Lsn, Vec<Reshape>>,
}

impl Tables {
    pub fn new(tracked: &[TrackedTable]) -> Result<Self> {
        let mut tables = Self::default();
        for table in tracked {
            let current: &Description = downcast(&*table.current);
            let verified: &Description = downcast(&*table.verified);
            let mut layout = pb::Layout::clone(&table.layout);
            for (lsn, columns) in current.steps.iter().filter(|(at, _)| at.0 > verified.through) {
                let slots = verified.later_slots(&table.layout.slots, columns, current.next_number);
                let at = Position::of_alter(*lsn);
                layout.alter(at, 0, &slots);
                let reshape = Reshape { table: table.id, at, xid: 0, slots };
                tables.reshapes.entry(*lsn).or_default().push(reshape);
            }
            // In a backlog, the stream has yet to reach the drop of a foreign key.
            tables.add_cascades(table.id, verified.cascades.difference(&current.cascades));
            tables.add(&table.name, table.id, current, layout)?;
        }
        Ok(tables)
    }

    /// One table, whose frames have its columns in their own order.
    pub fn plain(name: &TableName, table: &Description) -> Result<Self> {
        let mut tables = Self::default();
        tables.add(name, TableId::default(), table, pb::Layout::of(&table.schema()))?;
        Ok(tables)
    }

    fn add_cascades<'a>(
        &mut self,
        child: TableId,
        cascades: impl IntoIterator<Item = &'a Cascade>,
    ) {
        for Cascade { parent, column, .. } in cascades {
            self.children.entry(parent.clone()).or_default().push((child, column.clone()));
        }
    }

    fn add(
        &mut self,
        name: &TableName,
        id: TableId,
        table: &Description,
        layout: pb::Layout,
    ) -> Result<()> {
        self.add_cascades(id, &table.cascades);
        let codec = KeyCodec::new(&table.schema())?;
        self.by_name
            .insert(name.clone(), Arc::new(Table { id, layout: Layout::new(layout), codec }));
        Ok(())
    }
}
