//! What is remembered of a table. MySQL gives a column no lasting id, so these number them.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use watchd_proto::pb::{self, Missed};
use watchd_proto::{Lsn, Malformed};
use watchd_source::{TableChange, TableDescription, downcast};

use super::cascades::Cascade;
use super::column::ColumnDefinition;
use super::definition::Definition;
use crate::sql::fold;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub number: i32,
    pub definition: ColumnDefinition,
    /// Its value in the rows that are older than it.
    pub fill: Option<String>,
}

/// DDL that may have changed rows with no event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rewrites {
    /// The position of the latest of each sort, by the events that it may lack: none, updates, or any.
    pub latest: [u64; 3],
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// In the order of their numbers.
    pub columns: Vec<Column>,
    pub next_number: i32,
    pub key: Vec<i32>,
    pub key_index: String,
    pub cascades: BTreeSet<Cascade>,
    /// Where it was first described, or last replaced.
    pub origin: u64,
    /// Inclusive: it accounts for all DDL through here.
    pub through: u64,
    pub rewrites: Rewrites,
    /// Its columns after each of the latest statements, for a stream that has yet to pass those.
    #[serde(skip)]
    pub steps: Vec<(Lsn, Vec<Column>)>,
}

/// MySQL ignores the case of a column's name.
pub fn is_same_name(left: &str, right: &str) -> bool {
    left == right || fold(left) == fold(right)
}

impl Rewrites {
    pub fn note(&mut self, at: Lsn, missed: Missed, why: impl Into<String>) {
        self.latest[missed as usize] = self.latest[missed as usize].max(at.0);
        self.why = why.into();
    }
}

impl Description {
    pub fn decode(fingerprint: &[u8]) -> Result<Self, Malformed> {
        serde_json::from_slice(fingerprint).map_err(|_| Malformed("MySQL table description"))
    }

    pub fn decode_shared(fingerprint: &[u8]) -> Result<Arc<dyn TableDescription>, Malformed> {
        Ok(Arc::new(Self::decode(fingerprint)?))
    }

    pub fn named(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|it| is_same_name(&it.definition.name, name))
    }

    pub fn numbered(&self, number: i32) -> Option<&Column> {
        self.columns.iter().find(|it| it.number == number)
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &ColumnDefinition> {
        self.key.iter().filter_map(|number| Some(&self.numbered(*number)?.definition))
    }

    /// Whether it has those columns and that key. DDL that was undone does not show in this.
    pub fn fits(&self, definition: &Definition) -> bool {
        self.columns.len() == definition.columns.len()
            && self.columns.iter().all(|it| definition.columns.contains(&it.definition))
            && self.key_columns().map(|it| &it.name).eq(&definition.key.1)
    }

    /// The slots of `columns`, which are from after this description, given its own.
    pub fn later_slots(
        &self,
        slots: &[pb::Slot],
        columns: &[Column],
        next_number: i32,
    ) -> Vec<pb::Slot> {
        let slot = |number: i32, fill: Option<&Option<Bytes>>| {
            let column = columns.iter().find(|it| it.number == number);
            column.map_or_else(pb::Slot::default, |it| pb::Slot {
                column: Some(it.definition.described()),
                number,
                fill: fill.cloned().unwrap_or_else(|| it.fill.clone().map(Bytes::from)),
            })
        };
        let kept = slots.iter().map(|old| slot(old.number, Some(&old.fill)));
        kept.chain((self.next_number..next_number).map(|number| slot(number, None))).collect()
    }
}

impl TableDescription for Description {
    fn schema(&self) -> pb::Schema {
        let index_of = |number: &i32| self.columns.iter().position(|it| it.number == *number);
        pb::Schema {
            columns: self.columns.iter().map(|it| it.definition.described()).collect(),
            key: self.key.iter().filter_map(index_of).map(|index| index as u32).collect(),
            column_numbers: self.columns.iter().map(|it| it.number).collect(),
        }
    }

    fn fingerprint(&self) -> Bytes {
        serde_json::to_vec(self).expect("it has only text and numbers").into()
    }

    fn classify(&self, later: &dyn TableDescription) -> TableChange {
        let later: &Self = downcast(later);
        let kinds =
            |table: &Self| Vec::from_iter(table.key_columns().map(|it| it.described().key_kind()));
        let worst = [Missed::Any, Missed::Updates, Missed::Unspecified]
            .into_iter()
            .find(|missed| later.rewrites.latest[*missed as usize] > self.through);
        if self.fingerprint() == later.fingerprint() {
            TableChange::None
        } else if self.origin != later.origin || self.through >= later.through {
            TableChange::Replaced(
                "the table was replaced, or changed with nothing in the binlog".into(),
            )
        } else if self.key != later.key || kinds(self) != kinds(later) {
            TableChange::Breaking("its key has changed".into())
        } else if let Some(missed) = worst {
            TableChange::Repair(pb::Break {
                is_rerouted: !self.cascades.is_subset(&later.cascades),
                ..pb::Break::of_ddl(&later.rewrites.why, missed)
            })
        } else {
            TableChange::Harmless
        }
    }

    fn slots(&self, earlier: &dyn TableDescription, slots: &[pb::Slot]) -> Vec<pb::Slot> {
        downcast::<Self>(earlier).later_slots(slots, &self.columns, self.next_number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_is_read_whole() {
        let stored = include_bytes!("../../../../compatibility/states-1/mysql-description.json");
        assert_eq!(Description::decode(stored).unwrap().fingerprint(), stored.trim_ascii());
    }
}
