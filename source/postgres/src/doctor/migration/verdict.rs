//! What is said of one statement.

use std::fmt;

use watchd_proto::TableName;

use crate::doctor::Severity;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// Its effect is told with that of a later statement.
    Deferred,
    Events,
    Joins,
    Alter,
    RepairIfDifferent,
    Repair,
    NotJudged,
    RepairWithGap,
    Resync,
    Leaves,
    Refused,
    /// PostgreSQL would refuse the application's updates and deletes.
    UpdatesFail,
    /// PostgreSQL would refuse the statement.
    Fails,
}

impl Cost {
    pub fn severity(self) -> Option<Severity> {
        use Cost::*;
        match self {
            Deferred | Events | Joins | Alter | RepairIfDifferent | Repair => None,
            NotJudged => Some(Severity::Warning),
            RepairWithGap | Resync | Leaves | Refused | UpdatesFail => Some(Severity::RefusesTable),
            Fails => Some(Severity::Blocks),
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Deferred => "judged later",
            Self::Events => "events",
            Self::Joins => "joins",
            Self::Alter => "alter",
            Self::RepairIfDifferent => "repair if rows differ",
            Self::Repair => "repair",
            Self::NotJudged => "not judged",
            Self::RepairWithGap => "repair with a gap",
            Self::Resync => "resync with a gap",
            Self::Leaves => "leaves the publication",
            Self::Refused => "refused",
            Self::UpdatesFail => "updates fail",
            Self::Fails => "fails",
        }
    }

    pub(super) fn because(self, reason: impl ToString) -> Effect {
        Effect { table: None, cost: self, reason: reason.to_string() }
    }

    pub(super) fn on(self, table: &TableName, reason: impl ToString) -> Effect {
        Effect { table: Some(table.clone()), ..self.because(reason) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Effect {
    pub table: Option<TableName>,
    pub cost: Cost,
    pub reason: String,
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.iter().try_for_each(|table| write!(f, "{table}: "))?;
        write!(f, "{}: {}", self.cost.label(), self.reason)
    }
}

pub struct Verdict {
    /// Where the statement begins, from 1.
    pub line: usize,
    pub text: String,
    /// None if it costs nothing.
    pub effects: Vec<Effect>,
}
