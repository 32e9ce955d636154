//! Who may read a table.

use std::collections::BTreeSet;

use pg_query::NodeEnum;
use pg_query::protobuf::{
    AlterDefaultPrivilegesStmt, GrantStmt, GrantTargetType, ObjectType, RoleSpec, RoleSpecType,
};

use super::{Applied, Oid, Run, missing};
use crate::doctor::migration::model::{DefaultGrant, Roles};
use crate::doctor::migration::syntax::{Name, each, inner, option, strings};

impl Run {
    pub(super) fn role(&self, role: Option<&RoleSpec>) -> String {
        match role.map(|role| (role.roletype(), &role.rolename)) {
            Some((RoleSpecType::RolespecCstring, name)) => name.clone(),
            Some((RoleSpecType::RolespecPublic, _)) => "public".into(),
            _ => self.model.session.role.clone(),
        }
    }

    fn roles(&self, roles: &[pg_query::Node]) -> Vec<String> {
        each!(RoleSpec in roles).map(|role| self.role(Some(role))).collect()
    }

    /// Who may read a new table in `schema`, or with none, use a new schema.
    pub(super) fn default_grantees(&self, owner: &str, schema: Option<&str>) -> Roles {
        let grants = self.model.default_grants.iter().filter(|grant| {
            grant.owner == owner
                && grant.on_tables == schema.is_some()
                && grant.schema.as_deref().is_none_or(|it| Some(it) == schema)
        });
        grants.map(|grant| grant.grantee.clone()).chain([owner.into()]).collect()
    }

    pub(super) fn set_table_owner(&mut self, oid: Oid, owner: Option<&RoleSpec>) {
        let owner = self.role(owner);
        let table = self.model.table_mut(oid);
        if table.readers.remove(&table.owner) {
            table.readers.insert(owner.clone());
        }
        table.owner = owner;
    }

    pub(super) fn grant(&mut self, grant: &GrantStmt) -> Applied {
        let Some(columns) = reading_privilege(grant) else { return Ok(()) };
        let grantees = self.roles(&grant.grantees);
        let change = |roles: &mut Roles| update(roles, grantees.iter().cloned(), grant.is_grant);
        for name in grant.objects.iter().map(|object| Name::of_object(Some(object))) {
            if grant.objtype() == ObjectType::ObjectSchema {
                let schema = self.model.schemas.get_mut(&name.name);
                change(&mut schema.ok_or_else(|| missing(format!("schema {name}")))?.users);
                continue;
            }
            // Any other name may be of a view or a sequence.
            let tables = match grant.targtype() {
                GrantTargetType::AclTargetAllInSchema => {
                    self.model.tables_where(|it| it.schema == name.name)
                }
                _ => Vec::from_iter(self.model.find_table(&name)),
            };
            for oid in tables {
                let table = self.model.table_mut(oid);
                if columns.is_empty() {
                    change(&mut table.readers);
                }
                let revokes_all = columns.is_empty() && !grant.is_grant;
                let named =
                    table.columns.iter_mut().filter(|it| revokes_all || columns.contains(&it.name));
                named.for_each(|column| change(&mut column.readers));
            }
        }
        Ok(())
    }

    pub(super) fn alter_default_privileges(
        &mut self,
        alter: &AlterDefaultPrivilegesStmt,
    ) -> Applied {
        let Some(grant) = alter.action.as_ref().filter(|it| reading_privilege(it).is_some()) else {
            return Ok(());
        };
        let list = |name| match inner(option(&alter.options, name)?.arg.as_deref()) {
            Some(NodeEnum::List(list)) => Some(&list.items),
            _ => None,
        };
        let owners = list("roles").map_or(vec![self.role(None)], |roles| self.roles(roles));
        let schemas =
            list("schemas").map_or(vec![None], |it| strings(it).into_iter().map(Some).collect());
        let on_tables = grant.objtype() == ObjectType::ObjectTable;
        for grantee in self.roles(&grant.grantees) {
            for owner in &owners {
                let grants = schemas.iter().cloned().map(|schema| DefaultGrant {
                    owner: owner.clone(),
                    schema,
                    on_tables,
                    grantee: grantee.clone(),
                });
                update(&mut self.model.default_grants, grants, grant.is_grant);
            }
        }
        Ok(())
    }
}

/// `None` unless it gives or takes what reading needs. Then the columns, if it is only for some.
fn reading_privilege(grant: &GrantStmt) -> Option<Vec<String>> {
    let needed = match grant.objtype() {
        _ if grant.grant_option && !grant.is_grant => return None,
        ObjectType::ObjectTable => "select",
        ObjectType::ObjectSchema => "usage",
        _ => return None,
    };
    // ALL is parsed as no privilege, or with columns as one that has no name.
    let mut privileges = each!(AccessPriv in grant.privileges);
    let privilege = privileges.find(|it| it.priv_name == needed || it.priv_name.is_empty());
    privilege.map(|it| strings(&it.cols)).or(grant.privileges.is_empty().then(Vec::new))
}

fn update<T: Ord>(set: &mut BTreeSet<T>, items: impl Iterator<Item = T>, is_added: bool) {
    for item in items {
        if is_added {
            set.insert(item)
        } else {
            set.remove(&item)
        };
    }
}
