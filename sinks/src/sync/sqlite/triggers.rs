//! Keeping the target's triggers off the synchronized rows. They may write anything else, such as a
//! full-text index.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use rusqlite::Connection;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use watchd_sdk::sink::SinkError;

use crate::database::DatabaseError;
use crate::stop;
use crate::sync::mapping::Plan;

#[derive(Default)]
pub struct TriggerGuard {
    /// The columns that sync writes, by table. All are in lower case.
    filled: BTreeMap<String, Arc<BTreeSet<String>>>,
    /// Why a statement was refused. SQLite's own error names no trigger.
    refusal: Arc<OnceLock<SinkError>>,
}

impl TriggerGuard {
    /// From now on, SQLite compiles no statement whose triggers could write what the plan does.
    pub fn protect(
        &mut self,
        connection: &mut Connection,
        plan: &Plan,
    ) -> Result<(), DatabaseError> {
        let columns = plan.columns.iter().map(|column| column.name.to_ascii_lowercase());
        self.filled.insert(super::name(plan).to_ascii_lowercase(), Arc::new(columns.collect()));
        let filled = self.filled.clone();
        let refusal = self.refusal.clone();
        Ok(connection.authorizer(Some(move |context: AuthContext<'_>| {
            let (table, column) = match context.action {
                AuthAction::Insert { table_name } | AuthAction::Delete { table_name } => (table_name, None),
                AuthAction::Update { table_name, column_name } => (table_name, Some(column_name)),
                _ => return Authorization::Allow,
            };
            let is_filled = filled.get(&table.to_ascii_lowercase()).is_some_and(|columns| {
                column.is_none_or(|column| columns.contains(&column.to_ascii_lowercase()))
            });
            let Some(trigger) = context.accessor.filter(|_| is_filled) else {
                return Authorization::Allow;
            };
            _ = refusal.set(stop(format!(
                "trigger {trigger:?} in the target writes to {table:?}, which sync keeps equal to the \
                 source: drop it, or let it write only to other tables and columns"
            )));
            Authorization::Deny
        }))?)
    }

    /// The cause of an error, if that was a trigger.
    pub fn refusal(&self) -> Option<SinkError> {
        self.refusal.get().cloned()
    }
}
