//! Adding, dropping and changing columns.

use pg_query::protobuf::{ColumnDef, ConstrType, Constraint};
use pg_query::{Node, NodeEnum};

use super::types::serial_type;
use super::{Applied, Cost, Oid, Run, fails, unknown};
use crate::doctor::migration::model::{Column, ColumnType, Table};
use crate::doctor::migration::syntax::{Tree, each, inner, text, without_casts};

/// Nodes fill a new column with a value up to this size. A larger one is read from the source.
const DEFAULT_BYTES_MAX: usize = 8 << 10;

/// What the rows that a table has get in a new column.
enum Fill {
    Null,
    Constant,
    LargeConstant,
    Rewrite,
}

fn constraint(column: &ColumnDef, kind: ConstrType) -> Option<&Constraint> {
    each!(Constraint in column.constraints).find(|it| it.contype() == kind).map(|it| &**it)
}

impl Run {
    /// A type that is unknown does not keep the column out of the model.
    pub(super) fn define_column(&mut self, oid: Oid, definition: &ColumnDef) {
        use ConstrType::*;
        let mut r#type = ColumnType::default();
        self.attempt(|run| run.column_type(definition.type_name.as_ref()).map(|it| r#type = it));
        let generated = constraint(definition, ConstrGenerated);
        let inputs = generated.map(|it| Tree::of(&it.raw_expr).columns()).unwrap_or_default();
        let not_null =
            [ConstrNotnull, ConstrIdentity].iter().any(|it| constraint(definition, *it).is_some());
        let table = self.model.table_mut(oid);
        let column = Column {
            name: definition.colname.clone(),
            r#type,
            not_null: not_null || serial_type(definition.type_name.as_ref()).is_some(),
            generated: generated.map(|it| it.generated_kind.clone()).unwrap_or_default(),
            inputs: table.numbers_of(&inputs),
            is_local: true,
            ..Column::default()
        };
        table.push_column(column);
    }

    pub(super) fn add_column(
        &mut self,
        tables: &[Oid],
        definition: &ColumnDef,
        if_absent: bool,
    ) -> Applied {
        let name = &definition.colname;
        let lacks = |oid: &Oid| self.model.table(*oid).column(name).is_none();
        if !lacks(&tables[0]) {
            let problem =
                format!("column {name} is there already. Check that the migration has not run");
            return if if_absent { Ok(()) } else { unknown(problem) };
        }
        let lacking = Vec::from_iter(tables.iter().copied().filter(lacks));
        let known_types = self.alterable_types(tables[0]);
        for oid in &lacking {
            self.define_column(*oid, definition);
            let column = self.model.table_mut(*oid).column_mut(name);
            column.into_iter().for_each(|column| column.is_local = *oid == tables[0]);
        }
        self.add_column_constraints(tables, definition)?;
        self.note_fields_changed(self.model.table(tables[0]).row_type);
        let fill = self.fill(definition, &self.column(tables[0], name)?)?;
        let has_new_type = self.alterable_types(tables[0]) != known_types;
        for oid in lacking {
            let column = self.model.table_mut(oid).column_mut(name);
            column.into_iter().for_each(|it| {
                it.backfilled = matches!(fill, Fill::Constant | Fill::LargeConstant)
            });
            match fill {
                Fill::Null | Fill::Constant if has_new_type => {
                    let what = "has a composite or object identifier type that is new to the table";
                    self.note_column(oid, name, Cost::RepairIfDifferent, what);
                }
                Fill::Null => self.note_column(oid, name, Cost::Alter, "is added with no default"),
                Fill::Constant => {
                    self.note_column(oid, name, Cost::Alter, "is added with a constant default");
                }
                Fill::LargeConstant => {
                    self.note_column(
                        oid,
                        name,
                        Cost::Repair,
                        "is added with a default above 8 KiB",
                    );
                }
                Fill::Rewrite => {
                    self.rewrite(oid, format!("adding column {name} rewrites the table"));
                }
            }
        }
        Ok(())
    }

    fn fill(&self, definition: &ColumnDef, column: &Column) -> Applied<Fill> {
        let is_counted = constraint(definition, ConstrType::ConstrIdentity).is_some()
            || serial_type(definition.type_name.as_ref()).is_some();
        // Without the type, there is no telling whether it is a domain with constraints.
        self.column_type(definition.type_name.as_ref())?;
        if is_counted || column.generated == "s" || self.is_checked(column.r#type.oid) {
            return Ok(Fill::Rewrite);
        }
        let Some(default) = constraint(definition, ConstrType::ConstrDefault) else {
            if self.model.types[&column.r#type.oid].has_default {
                return unknown("the column takes its domain's default. Give it one of its own");
            }
            return Ok(Fill::Null);
        };
        for name in Tree::of(&default.raw_expr).functions() {
            let overloads = self.overloads(&name)?;
            if overloads.iter().all(|function| function.is_volatile) {
                return Ok(Fill::Rewrite);
            } else if overloads.iter().any(|function| function.is_volatile) {
                return unknown(format!("only some functions named {name} are volatile"));
            }
        }
        let value = without_casts(default.raw_expr.as_deref());
        Ok(match inner(value) {
            Some(NodeEnum::AConst(constant)) if constant.isnull => Fill::Null,
            _ if text(value).is_some_and(|it| it.len() > DEFAULT_BYTES_MAX) => Fill::LargeConstant,
            _ => Fill::Constant,
        })
    }

    pub(super) fn drop_column(&mut self, tables: &[Oid], name: &str, cascade: bool) -> Applied {
        self.column(tables[0], name)?;
        self.note_fields_changed(self.model.table(tables[0]).row_type);
        for oid in tables {
            let column = self.model.table(*oid).column(name);
            if let Some(column) = column.filter(|it| *oid == tables[0] || !it.is_local).cloned() {
                self.drop_own_column(*oid, &column, cascade)?;
            }
        }
        Ok(())
    }

    pub(super) fn drop_own_column(&mut self, oid: Oid, column: &Column, cascade: bool) -> Applied {
        let Column { name, number, .. } = column;
        let table = self.model.table(oid);
        let is_listed = is_named_by_publication(table, *number);
        if is_listed && !cascade {
            return fails(format!(
                "the publication's column list or row filter for {} uses {name}. Publish the table \
                 without it first, in the same transaction. CASCADE would take the table out of the publication",
                table.full_name()
            ));
        }
        let derived = table.columns.iter().filter(|other| other.inputs.contains(number));
        for derived in Vec::from_iter(derived.cloned()) {
            self.drop_own_column(oid, &derived, cascade)?;
        }
        self.note_column(oid, name, Cost::Alter, "is dropped");
        let table = self.model.table_mut(oid);
        table.columns.retain(|other| other.number != *number);
        table.indexes.retain(|it| !it.columns.contains(number) && !it.included.contains(number));
        table.listing.take_if(|_| is_listed);
        Ok(())
    }

    pub(super) fn rename_column(&mut self, tables: &[Oid], name: &str, new_name: &str) -> Applied {
        self.column(tables[0], name)?;
        for oid in tables {
            self.note_column(*oid, name, Cost::Alter, &format!("is renamed to {new_name}"));
        }
        self.change_column(tables, name, |column| column.name = new_name.into())
    }

    pub(super) fn set_not_null(&mut self, tables: &[Oid], name: &str, not_null: bool) -> Applied {
        self.change_column(tables, name, |column| column.not_null = not_null)
    }

    pub(super) fn drop_expression(&mut self, tables: &[Oid], name: &str) -> Applied {
        if self.column(tables[0], name)?.generated.is_empty() {
            return Ok(());
        }
        let is_hidden = |oid: &Oid| {
            let table = self.model.table(*oid);
            table.column(name).is_some_and(|column| !self.model.publishes(table, column))
        };
        let hiding = Vec::from_iter(tables.iter().copied().filter(is_hidden));
        self.change_column(tables, name, |column| {
            column.generated.clear();
            column.inputs.clear();
        })?;
        hiding
            .into_iter()
            .for_each(|oid| self.note_column(oid, name, Cost::RepairWithGap, "is now published"));
        Ok(())
    }

    fn change_column(
        &mut self,
        tables: &[Oid],
        name: &str,
        change: impl Fn(&mut Column),
    ) -> Applied {
        self.column(tables[0], name)?;
        for oid in tables {
            self.model.table_mut(*oid).column_mut(name).into_iter().for_each(&change);
        }
        Ok(())
    }

    pub(super) fn alter_column_type(
        &mut self,
        tables: &[Oid],
        name: &str,
        definition: &ColumnDef,
    ) -> Applied {
        let old = self.column(tables[0], name)?.r#type;
        let new = self.column_type(definition.type_name.as_ref())?;
        let converted = match definition.raw_default.as_deref() {
            Some(using) => self.type_if_unchanged(using, name, &old),
            None => Some(old.clone()),
        };
        let keeps_storage = converted.is_some_and(|from| self.converts_in_place(&from, &new));
        for oid in tables.iter().copied() {
            let number = self.column(oid, name)?.number;
            let table = self.model.table_mut(oid);
            if is_named_by_publication(table, number) {
                return fails(format!(
                    "PostgreSQL cannot alter the type of {name} while the publication's column list or row \
                     filter for {} uses it. Take the table out before, and add it again after, in one transaction",
                    table.full_name()
                ));
            }
            for index in &mut table.indexes {
                // A rewrite is told as such.
                let is_used = index.columns.contains(&number) || index.included.contains(&number);
                index.rebuilds += u32::from(is_used && keeps_storage);
            }
            if old.oid != new.oid {
                let what = format!("gets the type {}", self.model.types[&new.oid].name);
                self.note_column(oid, name, Cost::Repair, &what);
            }
            let is_told =
                |it: &super::Note| Some(it.root) == self.model.root(oid) && it.cost == Cost::Repair;
            if !keeps_storage && self.notes.iter().any(is_told) {
                self.write_out_defaults(oid);
            } else if !keeps_storage {
                self.rewrite(oid, format!("converting column {name} rewrites the table"));
            }
        }
        self.change_column(tables, name, |column| column.r#type = new.clone())
    }

    /// The type of a USING expression, if that is the column with casts that change no byte.
    fn type_if_unchanged(&self, using: &Node, name: &str, old: &ColumnType) -> Option<ColumnType> {
        match using.node.as_ref()? {
            NodeEnum::ColumnRef(_) if text(Some(using))? == name => Some(old.clone()),
            NodeEnum::TypeCast(cast) => {
                let from = self.type_if_unchanged(cast.arg.as_deref()?, name, old)?;
                let to = self.column_type(cast.type_name.as_ref()).ok()?;
                self.converts_in_place(&from, &to).then_some(to)
            }
            _ => None,
        }
    }
}

fn is_named_by_publication(table: &Table, column: i16) -> bool {
    let lists = table.listing.iter().flat_map(|listing| [&listing.columns, &listing.filter]);
    lists.flatten().any(|numbers| numbers.contains(&column))
}
