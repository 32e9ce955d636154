//! Random DDL. PostgreSQL rejects some of it, which costs only that statement or its transaction.

mod columns;
mod partitions;
mod publications;
mod tables;
mod types;

use super::catalog::{Catalog, Relation};
use super::dice::Dice;

pub struct Change {
    pub steps: Vec<Step>,
    /// What undoes the change, or hides its effect.
    pub undo: Vec<Step>,
    /// The relation that writes around the change should go to.
    pub subject: String,
}

pub enum Step {
    Ddl(String),
    /// A statement that cannot run in a transaction block, and changes no row.
    Maintenance(String),
    DetachConcurrently {
        parent: String,
        partition: String,
        is_left_pending: bool,
    },
}

impl Change {
    fn new(subject: &str, statements: impl IntoIterator<Item = String>) -> Self {
        let steps = statements.into_iter().map(Step::Ddl).collect();
        Self { steps, undo: Vec::new(), subject: subject.to_owned() }
    }

    fn undone_by(self, statements: impl IntoIterator<Item = String>) -> Self {
        Self { undo: statements.into_iter().map(Step::Ddl).collect(), ..self }
    }
}

/// `None` if the kind of change that was drawn does not fit `table` or the server's version.
pub fn draw(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Option<Change> {
    match dice.number(1..=if table.is_partitioned { 20 } else { 12 }) {
        1..=3 => columns::draw(dice, catalog, table),
        4 | 5 => types::draw(dice, catalog, table),
        6..=9 => publications::draw(dice, catalog, table),
        10..=12 => tables::draw(dice, catalog, table),
        _ => partitions::draw(dice, catalog, table),
    }
}
