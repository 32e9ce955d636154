//! The indexes and constraints that can be a key.

use pg_query::protobuf::{
    ColumnDef, ConstrType, Constraint, IndexStmt, ReindexObjectType, ReindexStmt,
    ReplicaIdentityStmt,
};

use super::{Applied, Oid, Run, missing, unknown, unsupported};
use crate::doctor::migration::model::Index;
use crate::doctor::migration::syntax::{Name, each, is_on, option, strings};

const NAME_BYTES_MAX: usize = 63;

impl Run {
    /// Its table, and its place there.
    pub(super) fn find_index(&self, name: &Name) -> Option<(Oid, usize)> {
        self.model.search(name, |schema| {
            let mut tables = self.model.tables.iter().filter(|(_, table)| table.schema == schema);
            tables.find_map(|(oid, _)| Some((*oid, self.place_of(*oid, &name.name)?)))
        })
    }

    pub(super) fn place_of(&self, oid: Oid, index: &str) -> Option<usize> {
        self.model.table(oid).indexes.iter().position(|other| other.name == index)
    }

    pub(super) fn create_index(&mut self, create: &IndexStmt) -> Applied {
        let names = |elements: &[pg_query::Node]| {
            Vec::from_iter(each!(IndexElem in elements).map(|element| element.name.clone()))
        };
        let columns = names(&create.index_params);
        // An expression has no name.
        if !create.unique || create.where_clause.is_some() || columns.iter().any(String::is_empty) {
            return Ok(());
        }
        let oid = self.relation(create.relation.as_ref())?;
        // With ONLY, the index is invalid until each partition's is attached.
        let is_invalid =
            self.model.tree(oid).len() > 1 && create.relation.as_ref().is_some_and(|it| !it.inh);
        if is_invalid || self.place_of(oid, &create.idxname).is_some() {
            return Ok(());
        }
        let index = Index { name: create.idxname.clone(), immediate: true, ..Index::default() };
        self.add_index(oid, index, &columns, &names(&create.index_including_params))
    }

    pub(super) fn add_column_constraints(&mut self, tables: &[Oid], column: &ColumnDef) -> Applied {
        use ConstrType::*;
        let constraints = Vec::from_iter(each!(Constraint in column.constraints));
        for (place, constraint) in constraints.iter().enumerate() {
            // DEFERRABLE is parsed as a constraint of its own, after the one that it belongs to.
            let mut attributes = constraints[place + 1..].iter().map(|it| it.contype());
            let deferrable = attributes
                .find(|it| *it != ConstrAttrImmediate)
                .is_some_and(|it| [ConstrAttrDeferrable, ConstrAttrDeferred].contains(&it));
            self.add_key(tables, constraint, std::slice::from_ref(&column.colname), deferrable)?;
        }
        Ok(())
    }

    pub(super) fn add_constraint(&mut self, tables: &[Oid], constraint: &Constraint) -> Applied {
        let columns = strings(&constraint.keys);
        if constraint.contype() == ConstrType::ConstrNotnull {
            return columns.iter().try_for_each(|name| self.set_not_null(tables, name, true));
        }
        self.add_key(tables, constraint, &columns, constraint.deferrable)
    }

    fn add_key(
        &mut self,
        tables: &[Oid],
        constraint: &Constraint,
        columns: &[String],
        deferrable: bool,
    ) -> Applied {
        let oid = tables[0];
        let primary = constraint.contype() == ConstrType::ConstrPrimary;
        if !primary && constraint.contype() != ConstrType::ConstrUnique {
            return Ok(());
        }
        let mut columns = columns.to_vec();
        let name = constraint.conname.clone();
        let index = Index {
            name,
            primary,
            is_constraint: true,
            immediate: !deferrable,
            ..Index::default()
        };
        if constraint.indexname.is_empty() {
            self.add_index(oid, index, &columns, &strings(&constraint.including))?;
        } else {
            let place = self.place_of(oid, &constraint.indexname);
            let place =
                place.ok_or_else(|| missing(format!("unique index {}", constraint.indexname)))?;
            let table = self.model.table_mut(oid);
            columns = table.names_of(&table.indexes[place].columns);
            let adopted = &mut table.indexes[place];
            adopted.primary = primary;
            adopted.is_constraint = true;
            adopted.immediate = index.immediate;
            adopted.rebuilds += 1;
            if !index.name.is_empty() {
                adopted.name = index.name;
            }
        }
        columns
            .iter()
            .filter(|_| primary)
            .try_for_each(|name| self.set_not_null(tables, name, true))
    }

    /// Names it as PostgreSQL would, if it has no name, and gives each partition its part.
    fn add_index(
        &mut self,
        oid: Oid,
        mut index: Index,
        columns: &[String],
        included: &[String],
    ) -> Applied {
        columns.iter().try_for_each(|name| self.column(oid, name).map(drop))?;
        let table = self.model.table(oid);
        index.columns = table.numbers_of(columns);
        index.included = table.numbers_of(included);
        self.push_index(oid, index);
        self.model.tree(oid)[1..].iter().for_each(|partition| self.inherit_own_indexes(*partition));
        Ok(())
    }

    fn push_index(&mut self, oid: Oid, mut index: Index) {
        index.oid = self.model.new_oid();
        if index.name.is_empty() {
            index.name = self.index_name(oid, &index);
        }
        self.model.table_mut(oid).indexes.push(index);
    }

    fn index_name(&self, oid: Oid, index: &Index) -> String {
        let table = self.model.table(oid);
        let columns = table.names_of(&[&index.columns[..], &index.included].concat()).join("_");
        let (columns, label) = match (index.primary, index.is_constraint) {
            (true, _) => ("", "pkey"),
            (false, true) => (&*columns, "key"),
            (false, false) => (&*columns, "idx"),
        };
        let is_free = |name: &String| {
            self.find_index(&Name { schema: Some(table.schema.clone()), name: name.clone() })
                .is_none()
        };
        let labels =
            std::iter::once(label.to_owned()).chain((1..).map(|it: u32| format!("{label}{it}")));
        labels
            .map(|label| object_name(&table.name, columns, &label))
            .find(is_free)
            .unwrap_or_default()
    }

    /// A copy of one of `from`'s indexes, for a table with the same columns.
    fn index_like(&self, from: Oid, index: &Index, oid: Oid) -> Index {
        let renumber = |it| self.model.table(oid).numbers_of(&self.model.table(from).names_of(it));
        Index {
            columns: renumber(&index.columns),
            included: renumber(&index.included),
            primary: index.primary,
            is_constraint: index.is_constraint,
            immediate: index.immediate,
            ..Index::default()
        }
    }

    pub(super) fn copy_indexes(&mut self, from: Oid, oid: Oid) {
        for index in self.model.table(from).indexes.clone() {
            self.push_index(oid, self.index_like(from, &index, oid));
        }
    }

    pub(super) fn inherit_indexes(&mut self, partition: Oid) {
        self.model.tree(partition).into_iter().for_each(|oid| self.inherit_own_indexes(oid));
    }

    /// Each index of the parent adopts one like it, or else gets a new one.
    fn inherit_own_indexes(&mut self, oid: Oid) {
        let parent = self.model.table(oid).parents[0];
        for index in self.model.table(parent).indexes.clone() {
            let part = Index { parent: Some(index.oid), ..self.index_like(parent, &index, oid) };
            let fits = |own: &&mut Index| {
                own.parent == part.parent
                    || (own.parent.is_none()
                        && own.columns == part.columns
                        && own.is_constraint >= part.is_constraint)
            };
            match self.model.table_mut(oid).indexes.iter_mut().find(fits) {
                Some(own) => own.parent = part.parent,
                None => self.push_index(oid, part),
            }
        }
    }

    pub(super) fn drop_constraint(&mut self, oid: Oid, name: &str) -> Applied {
        let table = self.model.table(oid);
        match self.place_of(oid, name) {
            Some(place) => self.drop_index(oid, place),
            // From version 18, NOT NULL is a constraint with a name, which the model lacks.
            None if self.model.major >= 18
                && name.contains("_not_null")
                && table.identity == 'f' =>
            {
                return unknown("the column may be of the key. Use ALTER COLUMN ... DROP NOT NULL");
            }
            None => {}
        }
        Ok(())
    }

    pub(super) fn drop_index(&mut self, oid: Oid, place: usize) {
        let mut dropped = vec![self.model.table_mut(oid).indexes.remove(place).oid];
        for partition in self.model.tree(oid) {
            let is_part = |index: &mut Index| index.parent.is_some_and(|it| dropped.contains(&it));
            let parts = self.model.table_mut(partition).indexes.extract_if(.., is_part);
            let parts = Vec::from_iter(parts.map(|part| part.oid));
            dropped.extend(parts);
        }
    }

    pub(super) fn set_identity(&mut self, oid: Oid, identity: &ReplicaIdentityStmt) -> Applied {
        if !identity.name.is_empty() && self.place_of(oid, &identity.name).is_none() {
            return Err(missing(format!("valid unique index {} on plain columns", identity.name)));
        }
        let table = self.model.table_mut(oid);
        table.identity = identity.identity_type.chars().next().unwrap_or('d');
        table.indexes.iter_mut().for_each(|index| index.identity = index.name == identity.name);
        Ok(())
    }

    /// CONCURRENTLY gives an index another oid. A constraint keeps its own.
    pub(super) fn reindex(&mut self, reindex: &ReindexStmt) -> Applied {
        if !option(&reindex.params, "concurrently").is_some_and(is_on) {
            return Ok(());
        }
        let name = Name::of_relation(reindex.relation.as_ref());
        let (oid, only) = match (reindex.kind(), self.find_index(&name)) {
            (ReindexObjectType::ReindexObjectTable, _) => (self.table(&name)?, None),
            (ReindexObjectType::ReindexObjectIndex, Some((oid, place))) => (oid, Some(place)),
            (ReindexObjectType::ReindexObjectIndex, None) => return Ok(()),
            _ => return unsupported(),
        };
        for (place, index) in self.model.table_mut(oid).indexes.iter_mut().enumerate() {
            index.rebuilds += u32::from(!index.is_constraint && only.is_none_or(|it| it == place));
        }
        Ok(())
    }
}

/// PostgreSQL's `makeObjectName`: the longer part is cut until all fit.
fn object_name(table: &str, columns: &str, label: &str) -> String {
    let room = NAME_BYTES_MAX - label.len() - 1 - usize::from(!columns.is_empty());
    let column_bytes = columns.len().min(room.saturating_sub(table.len()).max(room / 2));
    let table = &table[..table.floor_char_boundary(room - column_bytes)];
    let columns = &columns[..columns.floor_char_boundary(column_bytes)];
    Vec::from_iter([table, columns, label].into_iter().filter(|part| !part.is_empty())).join("_")
}
