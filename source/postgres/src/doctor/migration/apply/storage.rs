//! Statements that give tables new files. `catalog::Storage` decides the same for a running cluster.

use std::collections::BTreeSet;

use pg_query::protobuf::{DropBehavior, RangeVar, TruncateStmt, VacuumStmt};

use super::{Applied, Cost, Oid, Run, unknown, unsupported};
use crate::doctor::migration::syntax::{each, is_on, option};

impl Run {
    pub(super) fn truncate(&mut self, truncate: &TruncateStmt) -> Applied {
        let mut truncated = BTreeSet::new();
        for relation in each!(RangeVar in truncate.relations) {
            truncated.extend(self.relations(Some(relation))?);
        }
        for root in BTreeSet::from_iter(truncated.iter().filter_map(|oid| self.model.root(*oid))) {
            let is_spared =
                |oid: &Oid| self.model.table(*oid).kind == 'r' && !truncated.contains(oid);
            if self.model.tree(root).iter().any(is_spared) {
                self.note(root, Cost::RepairIfDifferent, "some of its partitions are truncated");
            } else if self.is_via_root(root) {
                self.note(
                    root,
                    Cost::RepairIfDifferent,
                    "it is truncated under publish_via_partition_root",
                );
            } else {
                self.note(root, Cost::Events, "TRUNCATE is one event");
            }
        }
        if truncate.behavior() == DropBehavior::DropCascade {
            return unknown("CASCADE also truncates the tables that refer to these. Name them all");
        }
        Ok(())
    }

    pub(super) fn vacuum(&mut self, vacuum: &VacuumStmt) -> Applied {
        if !option(&vacuum.options, "full").is_some_and(is_on) {
            return Ok(());
        }
        if vacuum.rels.is_empty() {
            self.model.tables_where(|_| true).into_iter().for_each(|oid| self.copy_rows(oid));
        }
        each!(VacuumRelation in vacuum.rels)
            .try_for_each(|it| self.copy_named(it.relation.as_ref()))
    }

    pub(super) fn copy_named(&mut self, relation: Option<&RangeVar>) -> Applied {
        if relation.is_none() {
            return unsupported();
        }
        self.model.tree(self.relation(relation)?).into_iter().for_each(|oid| self.copy_rows(oid));
        Ok(())
    }

    /// A rewrite that changes no value. It is free if the catalog shows that afterwards.
    pub(super) fn copy_rows(&mut self, oid: Oid) {
        let table = self.model.table(oid);
        let doubt = if table.kind != 'r' {
            return;
        } else if let Some(column) = table.columns.iter().find(|column| column.backfilled) {
            format!("the rewrite writes out the default that column {} was added with", column.name)
        } else if self.model.root(oid).is_some_and(|root| self.is_via_root(root)) {
            "its partitions are rewritten under publish_via_partition_root".into()
        } else if !table.has_toast && self.model.listing_in_force(table).is_none() {
            format!(
                "{} has no TOAST table, so its rewrite looks like SET LOGGED",
                table.full_name()
            )
        } else {
            return;
        };
        self.rewrite(oid, doubt);
    }

    /// A rewrite that may change values.
    pub(super) fn rewrite(&mut self, oid: Oid, reason: impl ToString) {
        self.note(oid, Cost::RepairIfDifferent, reason);
        self.write_out_defaults(oid);
    }

    /// Every rewrite does.
    pub(super) fn write_out_defaults(&mut self, oid: Oid) {
        self.model.table_mut(oid).columns.iter_mut().for_each(|column| column.backfilled = false);
    }

    /// The stream does not show when such a table's partitions are truncated.
    pub(super) fn is_via_root(&self, root: Oid) -> bool {
        self.model.table(root).kind == 'p'
            && self.model.publication.as_ref().is_some_and(|it| it.via_root)
    }
}
