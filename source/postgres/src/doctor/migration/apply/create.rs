//! New tables and schemas.

use std::sync::Arc;

use pg_query::NodeEnum;
use pg_query::protobuf::{
    CreateSchemaStmt, CreateStmt, CreateTableAsStmt, IntoClause, ObjectType, RangeVar,
};

use super::{Applied, Oid, Run, unknown, unsupported};
use crate::doctor::migration::model::{Column, Roles, Schema, TEMPORARY, Table};
use crate::doctor::migration::syntax::{Name, each, inner, strings, text};

/// Bits of a LIKE clause's options.
const LIKE_GENERATED: u32 = 1 << 4;
const LIKE_INDEXES: u32 = 1 << 6;

impl Run {
    pub(super) fn create_table(&mut self, create: &CreateStmt, kind: char) -> Applied {
        let parents = each!(RangeVar in create.inh_relations).map(|it| self.relation(Some(it)));
        let parents: Vec<Oid> = parents.collect::<Applied<_>>()?;
        let kind = if create.partspec.is_some() { 'p' } else { kind };
        let Some(oid) = self.empty_table(create.relation.as_ref(), kind, create.if_not_exists)?
        else {
            return Ok(());
        };
        for parent in &parents {
            self.copy_columns(*parent, oid, |column| column.is_local = false);
        }
        let mut likes = Vec::new();
        for element in &create.table_elts {
            match &element.node {
                Some(NodeEnum::ColumnDef(column)) if self.column(oid, &column.colname).is_err() => {
                    self.define_column(oid, column);
                }
                Some(NodeEnum::TableLikeClause(like)) => {
                    let from = self.relation(like.relation.as_ref())?;
                    self.copy_columns(from, oid, |column| {
                        if like.options & LIKE_GENERATED == 0 {
                            column.generated.clear();
                            column.inputs.clear();
                        }
                    });
                    likes.extend((like.options & LIKE_INDEXES != 0).then_some(from));
                }
                _ => {}
            }
        }
        match parents[..] {
            [parent] if create.partbound.is_some() => self.make_partition(parent, oid),
            _ => self.model.table_mut(oid).parents = parents,
        }
        each!(ColumnDef in create.table_elts)
            .try_for_each(|it| self.add_column_constraints(&[oid], it))?;
        each!(Constraint in create.table_elts)
            .try_for_each(|it| self.add_constraint(&[oid], it))?;
        likes.into_iter().for_each(|from| self.copy_indexes(from, oid));
        if create.of_typename.is_some() { unsupported() } else { Ok(()) }
    }

    /// `None` if it is there already, and may be.
    fn empty_table(
        &mut self,
        relation: Option<&RangeVar>,
        kind: char,
        if_absent: bool,
    ) -> Applied<Option<Oid>> {
        let name = Name::of_relation(relation);
        let persistence = relation.map_or("p", |relation| &relation.relpersistence);
        let schema = if persistence == "t" { TEMPORARY.into() } else { self.schema_for(&name)? };
        if self.model.table_named(&schema, &name.name).is_some() {
            let problem =
                format!("table {name} is there already. Check that the migration has not run");
            return if if_absent { Ok(None) } else { unknown(problem) };
        }
        let owner = self.model.session.role.clone();
        let table = Table {
            readers: self.default_grantees(&owner, Some(&schema)),
            schema,
            name: name.name,
            kind,
            logged: persistence == "p",
            identity: 'd',
            owner,
            ..Table::default()
        };
        let oid = self.model.new_oid();
        self.model.tables.insert(oid, Arc::new(table));
        Ok(Some(oid))
    }

    fn copy_columns(&mut self, from: Oid, oid: Oid, adjust: impl Fn(&mut Column)) {
        let from = self.model.tables[&from].clone();
        let table = self.model.table_mut(oid);
        for column in &from.columns {
            if table.column(&column.name).is_none() {
                let inputs = table.numbers_of(&from.names_of(&column.inputs));
                let mut copy = Column {
                    inputs,
                    is_local: true,
                    backfilled: false,
                    readers: Roles::new(),
                    ..column.clone()
                };
                adjust(&mut copy);
                table.push_column(copy);
            }
        }
    }

    pub(super) fn create_table_or_view_as(&mut self, create: &CreateTableAsStmt) -> Applied {
        if create.objtype() != ObjectType::ObjectTable {
            return Ok(());
        }
        self.create_table_as(
            create.into.as_deref(),
            inner(create.query.as_deref()),
            create.if_not_exists,
        )
    }

    /// Only columns that are taken as they are from a table get a type.
    pub(super) fn create_table_as(
        &mut self,
        into: Option<&IntoClause>,
        query: Option<&NodeEnum>,
        if_absent: bool,
    ) -> Applied {
        let (Some(into), Some(query @ NodeEnum::SelectStmt(select))) = (into, query) else {
            return unsupported();
        };
        let from = each!(RangeVar in select.from_clause).next();
        let from = self
            .relation(from)
            .map(|oid| self.model.table(oid).columns.clone())
            .unwrap_or_default();
        let Some(oid) = self.empty_table(into.rel.as_ref(), 'r', if_absent)? else { return Ok(()) };
        let mut columns = Vec::new();
        for target in each!(ResTarget in select.target_list) {
            let value = target.val.as_deref();
            if let Some(NodeEnum::ColumnRef(it)) = inner(value)
                && each!(AStar in it.fields).next().is_some()
            {
                columns.extend(from.iter().map(|it| (it.name.clone(), it.r#type.clone())));
            } else {
                let name = text(value).unwrap_or_default();
                let r#type = from.iter().find(|it| it.name == name).map(|it| it.r#type.clone());
                let name = if target.name.is_empty() { name } else { target.name.clone() };
                columns.push((name, r#type.unwrap_or_default()));
            }
        }
        let mut names = strings(&into.col_names).into_iter();
        for (name, r#type) in columns {
            let name = names.next().unwrap_or(name);
            self.model.table_mut(oid).push_column(Column {
                name,
                r#type,
                is_local: true,
                ..Column::default()
            });
        }

        self.query(query)
    }

    pub(super) fn create_schema(&mut self, create: &CreateSchemaStmt) -> Applied {
        let owner = self.role(create.authrole.as_ref());
        let name = if create.schemaname.is_empty() { &owner } else { &create.schemaname };
        let schema = Schema { listing: None, users: self.default_grantees(&owner, None) };
        self.model.schemas.entry(name.clone()).or_insert(schema);
        if create.schema_elts.is_empty() { Ok(()) } else { unsupported() }
    }

    pub(super) fn create_extension(&self) -> Applied {
        let has_all = self.model.publication.as_ref().is_some_and(|it| it.all_tables);
        if has_all || self.model.schemas.values().any(|schema| schema.listing.is_some()) {
            return unknown("any table that the extension creates may join the publication");
        }
        Ok(())
    }
}
