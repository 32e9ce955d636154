//! ALTER TABLE.

use pg_query::NodeEnum;
use pg_query::protobuf::{AlterTableCmd, AlterTableStmt, AlterTableType, DropBehavior};

use super::{Applied, Cost, Oid, Run, unsupported};
use crate::doctor::migration::syntax::{Name, each, inner};

impl Run {
    pub(super) fn alter_table(&mut self, alter: &AlterTableStmt) -> Applied {
        use pg_query::protobuf::ObjectType::*;
        let name = Name::of_relation(alter.relation.as_ref());
        let mut actions = Vec::from_iter(each!(AlterTableCmd in alter.cmds).map(|it| &**it));
        match alter.objtype() {
            ObjectTable | ObjectForeignTable => {}
            ObjectType => return self.alter_composite(&name, &actions),
            // The last of these makes the parent index valid, which the model does not follow.
            ObjectIndex
                if actions.iter().any(|it| it.subtype() == AlterTableType::AtAttachPartition) =>
            {
                return unsupported();
            }
            _ => return Ok(()),
        }
        if alter.missing_ok && self.model.find_table(&name).is_none() {
            return Ok(());
        }
        let tables = self.relations(alter.relation.as_ref())?;
        actions.sort_by_key(|action| pass(action.subtype()));
        actions.into_iter().for_each(|action| self.attempt(|run| run.action(&tables, action)));
        Ok(())
    }

    /// `tables` is the one named, then those below it.
    fn action(&mut self, tables: &[Oid], action: &AlterTableCmd) -> Applied {
        use AlterTableType::*;
        let oid = tables[0];
        let name = &action.name;
        let kind = action.subtype();
        match (kind, inner(action.def.as_deref())) {
            (AtAddColumn, Some(NodeEnum::ColumnDef(column))) => {
                self.add_column(tables, column, action.missing_ok)?;
            }
            (AtDropColumn, _) if action.missing_ok && self.column(oid, name).is_err() => {}
            (AtDropColumn, _) => {
                self.drop_column(tables, name, action.behavior() == DropBehavior::DropCascade)?;
            }
            (AtAlterColumnType, Some(NodeEnum::ColumnDef(column))) => {
                self.alter_column_type(tables, name, column)?;
            }
            (AtSetNotNull | AtDropNotNull, _) => {
                self.set_not_null(tables, name, kind == AtSetNotNull)?
            }
            (AtDropExpression, _) => self.drop_expression(tables, name)?,
            (AtSetExpression, _) if self.column(oid, name)?.generated == "v" => {}
            (AtSetExpression, _) => {
                let reason = format!("computing column {name} again rewrites the table");
                tables.iter().for_each(|oid| self.rewrite(*oid, &reason));
            }
            (AtAddConstraint, Some(NodeEnum::Constraint(constraint))) => {
                self.add_constraint(tables, constraint)?;
            }
            (AtDropConstraint, _) => self.drop_constraint(oid, name)?,
            (AtReplicaIdentity, Some(NodeEnum::ReplicaIdentityStmt(identity))) => {
                self.set_identity(oid, identity)?;
            }
            (AtSetLogged | AtSetUnLogged, _) => self.set_logged(oid, kind == AtSetLogged)?,
            (AtSetAccessMethod | AtSetTableSpace, _) if self.model.table(oid).kind == 'p' => {}
            (AtSetAccessMethod, _) if self.model.table(oid).listing.is_none() => {
                self.note(oid, Cost::RepairWithGap, "the catalog shows this as it does SET LOGGED");
            }
            (AtSetAccessMethod, _) => self.copy_rows(oid),
            (AtSetTableSpace, _) if self.model.root(oid).is_some_and(|it| self.is_via_root(it)) => {
                self.note(
                    oid,
                    Cost::RepairIfDifferent,
                    "a partition is moved under publish_via_partition_root",
                );
            }
            (AtAttachPartition, Some(NodeEnum::PartitionCmd(command))) => {
                self.attach(oid, self.relation(command.name.as_ref())?)?;
            }
            (AtDetachPartition, Some(NodeEnum::PartitionCmd(command))) => {
                self.detach(self.relation(command.name.as_ref())?, "detached");
            }
            (AtAddInherit | AtDropInherit, Some(NodeEnum::RangeVar(parent))) => {
                let parent = self.relation(Some(parent))?;
                let parents = &mut self.model.table_mut(oid).parents;
                parents.retain(|other| *other != parent);
                parents.extend((kind == AtAddInherit).then_some(parent));
            }
            (AtChangeOwner, _) => self.set_table_owner(oid, action.newowner.as_ref()),
            (AtEnableRowSecurity | AtDisableRowSecurity, _) => {
                self.model.table_mut(oid).has_policies = kind == AtEnableRowSecurity;
            }
            (AtForceRowSecurity | AtNoForceRowSecurity, _) => {
                self.model.table_mut(oid).forces_policies = kind == AtForceRowSecurity;
            }
            (
                AtColumnDefault | AtSetTableSpace | AtSetStatistics | AtSetOptions | AtResetOptions
                | AtSetStorage | AtSetCompression | AtAlterConstraint | AtValidateConstraint
                | AtClusterOn | AtDropCluster | AtDropOids | AtSetRelOptions | AtResetRelOptions
                | AtEnableTrig | AtEnableAlwaysTrig | AtEnableReplicaTrig | AtDisableTrig
                | AtEnableTrigAll | AtDisableTrigAll | AtEnableTrigUser | AtDisableTrigUser
                | AtEnableRule | AtEnableAlwaysRule | AtEnableReplicaRule | AtDisableRule
                | AtAddIdentity | AtSetIdentity | AtDropIdentity,
                _,
            ) => {}
            _ => return unsupported(),
        }
        Ok(())
    }

    fn set_logged(&mut self, oid: Oid, logged: bool) -> Applied {
        let table = self.model.table_mut(oid);
        if table.logged == logged || table.kind != 'r' {
            return Ok(());
        }
        if table.listing.is_some() && !logged {
            return super::fails("a table that a publication names cannot be unlogged");
        }
        table.logged = logged;
        if logged {
            self.note(oid, Cost::RepairWithGap, "it was unlogged for a time");
        }
        Ok(())
    }

    fn attach(&mut self, parent: Oid, partition: Oid) -> Applied {
        if self.model.family(partition).contains(&parent) {
            return super::fails("a table cannot be a partition of itself");
        }
        self.make_partition(parent, partition);
        let name = self.model.table(partition).full_name();
        self.note(parent, Cost::RepairIfDifferent, format!("partition {name} is attached"));
        Ok(())
    }

    pub(super) fn make_partition(&mut self, parent: Oid, partition: Oid) {
        let table = self.model.table_mut(partition);
        table.is_partition = true;
        table.parents = vec![parent];
        table.columns.iter_mut().for_each(|column| column.is_local = false);
        self.inherit_indexes(partition);
    }

    pub(super) fn detach(&mut self, partition: Oid, verb: &str) {
        let table = self.model.table(partition);
        let Some(parent) = table.parents.first().copied().filter(|_| table.is_partition) else {
            return;
        };
        // There, partitions are published one by one.
        let is_gap = self.model.major == 14 && table.listing.is_some();
        let cost = if is_gap { Cost::RepairWithGap } else { Cost::RepairIfDifferent };
        self.note(parent, cost, format!("partition {} is {verb}", table.full_name()));
        let table = self.model.table_mut(partition);
        table.is_partition = false;
        table.parents.clear();
        table.columns.iter_mut().for_each(|column| column.is_local = true);
        table.indexes.iter_mut().for_each(|index| index.parent = None);
    }
}

/// PostgreSQL runs the actions of one statement in this order, and not as they are written.
fn pass(action: AlterTableType) -> u8 {
    use AlterTableType::*;
    match action {
        AtDropColumn | AtDropConstraint | AtDropNotNull | AtDropExpression => 0,
        AtAlterColumnType => 1,
        AtAddColumn => 2,
        AtSetNotNull | AtAddConstraint => 3,
        _ => 4,
    }
}
