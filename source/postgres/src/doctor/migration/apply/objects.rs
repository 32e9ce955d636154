//! DROP, RENAME, SET SCHEMA and OWNER TO, which have one form for all kinds of object.

use std::sync::Arc;

use pg_query::protobuf::{
    AlterObjectSchemaStmt, AlterOwnerStmt, DropBehavior, DropStmt, ObjectType, RenameStmt,
};

use super::{Applied, Oid, Run, missing, unknown, unsupported};
use crate::doctor::migration::syntax::Name;

/// No table's rows, key or publication depend on these.
fn is_inert(kind: ObjectType) -> bool {
    use pg_query::protobuf::ObjectType::*;
    matches!(
        kind,
        ObjectView
            | ObjectMatview
            | ObjectTrigger
            | ObjectPolicy
            | ObjectRule
            | ObjectSequence
            | ObjectStatisticExt
            | ObjectProcedure
            | ObjectDomconstraint
            | ObjectEventTrigger
    )
}

impl Run {
    pub(super) fn drop_objects(&mut self, drop: &DropStmt) -> Applied {
        let cascade = drop.behavior() == DropBehavior::DropCascade;
        // Before any is dropped, since one may take another with it.
        let names = drop.objects.iter().map(|object| Name::of_object(Some(object)));
        let names = Vec::from_iter(names.map(|name| (self.model.find_table(&name), name)));
        for (table, name) in names {
            self.attempt(|run| {
                run.drop_object(drop.remove_type(), &name, table, cascade, drop.missing_ok)
            });
        }
        Ok(())
    }

    fn drop_object(
        &mut self,
        kind: ObjectType,
        name: &Name,
        table: Option<Oid>,
        cascade: bool,
        if_present: bool,
    ) -> Applied {
        use pg_query::protobuf::ObjectType::*;
        match kind {
            ObjectTable | ObjectForeignTable => match table {
                Some(oid) => self.drop_table(oid),
                None if if_present => Ok(()),
                None => Err(missing(format!("table {name}"))),
            },
            ObjectIndex => {
                self.find_index(name)
                    .into_iter()
                    .for_each(|(oid, place)| self.drop_index(oid, place));
                Ok(())
            }
            ObjectType | ObjectDomain => match self.find_type(name) {
                Ok(oid) => self.drop_type(oid, cascade),
                Err(_) if if_present => Ok(()),
                Err(problem) => Err(problem),
            },
            ObjectSchema => self.drop_schema(&name.name, cascade),
            ObjectPublication => {
                self.drop_publication(&name.name);
                Ok(())
            }
            _ if is_inert(kind) || !cascade => Ok(()),
            _ => unknown(format!("CASCADE may drop columns that use {name}. Drop without it")),
        }
    }

    fn drop_table(&mut self, oid: Oid) -> Applied {
        if !self.model.tables.contains_key(&oid) {
            return Ok(());
        }
        self.detach(oid, "dropped");
        let family = self.model.family(oid);
        let tables = Vec::from_iter(family.iter().filter_map(|oid| self.model.tables.remove(oid)));
        tables
            .iter()
            .filter(|it| it.row_type != 0)
            .try_for_each(|it| self.drop_type(it.row_type, true))
    }

    /// Without CASCADE, PostgreSQL drops it only if nothing uses it.
    fn drop_type(&mut self, oid: Oid, cascade: bool) -> Applied {
        // Its arrays and domains go with it. A composite only loses a field.
        let dropped = self.made_of(&[oid], |entry| entry.base.is_some() || entry.array == 0);
        let columns = self.columns_of(&dropped);
        if let Some((table, column)) = columns.first().filter(|_| !cascade) {
            let table = self.model.table(*table).full_name();
            return super::fails(format!("column {column} of {table} still has that type"));
        }
        for (table, name) in columns {
            if let Ok(column) = self.column(table, &name) {
                self.drop_own_column(table, &column, true)?;
            }
        }
        self.note_fields_changed(oid);
        Arc::make_mut(&mut self.model.types).retain(|oid, _| !dropped.contains(oid));
        Ok(())
    }

    fn drop_schema(&mut self, schema: &str, cascade: bool) -> Applied {
        if cascade {
            let tables = self.model.tables_where(|table| table.schema == schema);
            tables.into_iter().try_for_each(|oid| self.drop_table(oid))?;
            let types = self.model.types.iter().filter(|(_, entry)| entry.schema == schema);
            let types = Vec::from_iter(types.map(|(oid, _)| *oid));
            types.into_iter().try_for_each(|oid| self.drop_type(oid, true))?;
        }
        self.model.schemas.remove(schema);
        if cascade && self.model.functions.iter().any(|function| function.schema == schema) {
            return unknown(
                "CASCADE may drop columns that use the schema's functions. Drop those first",
            );
        }
        Ok(())
    }

    pub(super) fn rename(&mut self, rename: &RenameStmt) -> Applied {
        use pg_query::protobuf::ObjectType::*;
        let relation = Name::of_relation(rename.relation.as_ref());
        let object = Name::of_object(rename.object.as_deref());
        let new_name = rename.newname.clone();
        let table = self.model.find_table(&relation);
        match rename.rename_type() {
            // PostgreSQL lets each of these statements rename the other's objects.
            ObjectTable | ObjectForeignTable | ObjectIndex => {
                match (table, self.find_index(&relation)) {
                    (Some(oid), _) => self.model.table_mut(oid).name = new_name,
                    (None, Some((oid, place))) => {
                        self.model.table_mut(oid).indexes[place].name = new_name
                    }
                    _ if rename.missing_ok || rename.rename_type() == ObjectIndex => {}
                    _ => return Err(missing(format!("table {relation}"))),
                }
            }
            ObjectColumn | ObjectTabconstraint if table.is_none() && rename.missing_ok => {}
            ObjectColumn if is_inert(rename.relation_type()) => {}
            ObjectColumn => {
                let tables = self.relations(rename.relation.as_ref())?;
                self.rename_column(&tables, &rename.subname, &new_name)?;
            }
            ObjectTabconstraint => {
                let oid = self.table(&relation)?;
                if let Some(place) = self.place_of(oid, &rename.subname) {
                    self.model.table_mut(oid).indexes[place].name = new_name;
                }
            }
            ObjectType | ObjectDomain => self.type_mut(self.find_type(&object)?).name = new_name,
            ObjectSchema => self.rename_schema(&rename.subname, &new_name)?,
            ObjectPublication => self.rename_publication(&object.name, &new_name)?,
            // A composite's text has no field names, and a call of an unknown function is not judged.
            ObjectAttribute | ObjectFunction => {}
            kind if is_inert(kind) => {}
            _ => return unsupported(),
        }
        Ok(())
    }

    fn rename_schema(&mut self, name: &str, new_name: &str) -> Applied {
        let schema =
            self.model.schemas.remove(name).ok_or_else(|| missing(format!("schema {name}")))?;
        self.model.schemas.insert(new_name.into(), schema);
        for oid in self.model.tables_where(|table| table.schema == name) {
            self.model.table_mut(oid).schema = new_name.into();
        }
        let types = Arc::make_mut(&mut self.model.types).values_mut().map(|it| &mut it.schema);
        let functions =
            Arc::make_mut(&mut self.model.functions).iter_mut().map(|it| &mut it.schema);
        types.chain(functions).filter(|it| *it == name).for_each(|it| *it = new_name.into());
        Ok(())
    }

    pub(super) fn set_schema(&mut self, alter: &AlterObjectSchemaStmt) -> Applied {
        use pg_query::protobuf::ObjectType::*;
        let relation = Name::of_relation(alter.relation.as_ref());
        let schema = alter.newschema.clone();
        match alter.object_type() {
            _ if !self.model.schemas.contains_key(&schema) => {
                return Err(missing(format!("schema {schema}")));
            }
            ObjectTable if alter.missing_ok && self.table(&relation).is_err() => {}
            ObjectTable | ObjectForeignTable => {
                let table = self.model.table_mut(self.table(&relation)?);
                table.moves += u32::from(table.schema != schema);
                table.schema = schema;
            }
            ObjectType | ObjectDomain => {
                self.type_mut(self.find_type(&Name::of_object(alter.object.as_deref()))?).schema =
                    schema;
            }
            kind if is_inert(kind) || kind == ObjectFunction => {}
            _ => return unsupported(),
        }
        Ok(())
    }

    pub(super) fn set_owner(&mut self, alter: &AlterOwnerStmt) -> Applied {
        let name = Name::of_object(alter.object.as_deref()).name;
        match alter.object_type() {
            ObjectType::ObjectPublication => self.touch_publication(&name),
            ObjectType::ObjectSchema => {
                let owner = self.role(alter.newowner.as_ref());
                self.model.schemas.entry(name).and_modify(|schema| _ = schema.users.insert(owner));
            }
            _ => {}
        }
        Ok(())
    }
}
