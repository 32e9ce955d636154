//! Takes a migration's statements in order, and gives each its effects.
//!
//! watchd sees only what is committed, so a table's standing is compared across a transaction. One
//! that nobody could watch before the migration has no consumer to disturb, and is compared across
//! the whole file. The result goes to the last statement that changed the standing.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use pg_query::NodeEnum;
use pg_query::protobuf::TransactionStmtKind;
use watchd_proto::TableName;

use super::apply::{Note, apply};
use super::model::{Model, Session};
use super::script::Statement;
use super::standing::{Standing, Standings, Transition, standings};
use super::verdict::{Cost, Verdict};
use crate::settings::PostgresSource;

#[derive(Clone)]
struct State {
    model: Model,
    standings: Standings,
    /// For each name, the statements that changed its standing and have not been judged.
    changed_by: BTreeMap<TableName, Vec<usize>>,
    /// Those of this transaction, each with its statement.
    notes: Vec<(usize, Note)>,
    /// The session without what `SET LOCAL` did.
    lasting_session: Session,
}

pub struct Judge<'a> {
    source: &'a PostgresSource,
    before_migration: Standings,
    committed: State,
    now: State,
    savepoints: Vec<(String, State)>,
    in_transaction: bool,
    has_met_publication: bool,
    verdicts: Vec<Verdict>,
}

impl<'a> Judge<'a> {
    pub fn new(source: &'a PostgresSource, model: Model) -> Self {
        let now = State {
            standings: standings(source, &model, &Standings::new()),
            changed_by: BTreeMap::new(),
            notes: Vec::new(),
            lasting_session: model.session.clone(),
            model,
        };
        Self {
            source,
            before_migration: now.standings.clone(),
            committed: now.clone(),
            savepoints: Vec::new(),
            in_transaction: false,
            has_met_publication: now.model.publication.is_some(),
            verdicts: Vec::new(),
            now,
        }
    }

    pub fn has_met_publication(&self) -> bool {
        self.has_met_publication
    }

    pub fn take(&mut self, Statement { line, text, parsed }: Statement) {
        if let Ok(NodeEnum::TransactionStmt(control)) = &parsed
            && self.control(control.kind(), &control.savepoint_name, control.chain)
        {
            return;
        }
        self.verdicts.push(Verdict { line, text, effects: Vec::new() });
        let index = self.verdicts.len() - 1;
        match parsed {
            Ok(statement) => self.run(index, &statement),
            Err(effect) => self.verdicts[index].effects.push(effect),
        }
        if !self.in_transaction {
            self.commit();
        }
    }

    /// False for what it does not follow.
    fn control(&mut self, kind: TransactionStmtKind, savepoint: &str, chain: bool) -> bool {
        use TransactionStmtKind::*;
        let saved = self.savepoints.iter().rposition(|(name, _)| name == savepoint);
        match (kind, saved) {
            (TransStmtBegin | TransStmtStart, _) => self.in_transaction = true,
            (TransStmtCommit | TransStmtRollback, _) => {
                if kind == TransStmtRollback {
                    self.now = self.committed.clone();
                }
                self.commit();
                self.in_transaction = chain;
            }
            (TransStmtSavepoint, _) => self.savepoints.push((savepoint.into(), self.now.clone())),
            (TransStmtRelease, Some(saved)) => self.savepoints.truncate(saved),
            (TransStmtRollbackTo, Some(saved)) => {
                self.now = self.savepoints[saved].1.clone();
                self.savepoints.truncate(saved + 1);
            }
            _ => return false,
        }
        true
    }

    fn run(&mut self, index: usize, statement: &NodeEnum) {
        let now = &mut self.now;
        let outcome = apply(now.model.clone(), statement);
        self.verdicts[index].effects = outcome.problems;
        let Some(model) = outcome.model else { return };
        let can_reuse =
            model.publication == now.model.publication && model.schemas == now.model.schemas;
        let none = Standings::new();
        let after = standings(self.source, &model, if can_reuse { &now.standings } else { &none });
        for name in BTreeSet::from_iter(now.standings.keys().chain(after.keys())) {
            let old = now.standings.get(name).map(Arc::as_ref);
            let new = after.get(name).map(Arc::as_ref);
            // Both ways, since the end of a fault has no effect of its own.
            let differs = |old: Option<&Standing>, new: Option<&Standing>| {
                !Transition { name, old, new, was_served: true, model: &model }.effects().is_empty()
            };
            if differs(old, new) || differs(new, old) {
                now.changed_by.entry(name.clone()).or_default().push(index);
            }
        }
        if outcome.changes_session {
            now.lasting_session = model.session.clone();
        }
        now.notes.extend(outcome.notes.into_iter().map(|note| (index, note)));
        self.has_met_publication |= model.publication.is_some();
        now.standings = after;
        now.model = model;
    }

    fn commit(&mut self) {
        for (index, Note { root, cost, reason }) in take(&mut self.now.notes) {
            let is_served =
                |(_, it): &(&TableName, &Arc<Standing>)| it.oid == root && it.served.is_ok();
            if let Some((name, _)) = self.committed.standings.iter().find(is_served)
                && self.now.standings.get(name).is_some_and(|now| now.oid == root)
            {
                let effect = cost.on(name, reason);
                let effects = &mut self.verdicts[index].effects;
                if !effects.contains(&effect) {
                    effects.push(effect);
                }
            }
        }
        for name in Vec::from_iter(self.now.changed_by.keys().cloned()) {
            if self.was_served(&name) {
                self.judge_standing(&name, self.committed.standings.get(&name).cloned());
            }
        }
        self.now.model.session = self.now.lasting_session.clone();
        self.savepoints.clear();
        self.committed = self.now.clone();
    }

    fn was_served(&self, name: &TableName) -> bool {
        self.before_migration.get(name).is_some_and(|standing| standing.served.is_ok())
    }

    fn judge_standing(&mut self, name: &TableName, old: Option<Arc<Standing>>) {
        let mut statements = self.now.changed_by.remove(name).unwrap_or_default();
        let Some(last) = statements.pop() else { return };
        let transition = Transition {
            name,
            old: old.as_deref(),
            new: self.now.standings.get(name).map(Arc::as_ref),
            was_served: self.was_served(name),
            model: &self.now.model,
        };
        let effects = transition.effects();
        if !effects.is_empty() {
            let pointer = Cost::Deferred.on(name, format!("see line {}", self.verdicts[last].line));
            statements.iter().for_each(|it| self.verdicts[*it].effects.push(pointer.clone()));
        }
        self.verdicts[last].effects.extend(effects);
    }

    /// A transaction that is still open counts as committed, as the tool that runs the file may do that.
    pub fn finish(mut self) -> Vec<Verdict> {
        self.commit();
        for name in Vec::from_iter(self.now.changed_by.keys().cloned()) {
            self.judge_standing(&name, self.before_migration.get(&name).cloned());
        }
        self.verdicts
    }
}
