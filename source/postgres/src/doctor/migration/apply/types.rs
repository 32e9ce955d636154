//! Types and functions.

use std::collections::BTreeSet;
use std::sync::Arc;

use pg_query::protobuf::{
    AlterDomainStmt, AlterEnumStmt, AlterFunctionStmt, AlterTableCmd, CompositeTypeStmt,
    ConstrType, CreateDomainStmt, CreateFunctionStmt, TypeName,
};
use tokio_postgres::types::Type as Builtin;

use super::{Applied, Cost, Oid, Run, missing};
use crate::doctor::migration::model::{ColumnType, Function, Type};
use crate::doctor::migration::syntax::{Name, each, option, strings, text};

/// The types whose values show the names of other objects.
const NAMING: [Builtin; 12] = [
    Builtin::REGCLASS,
    Builtin::REGTYPE,
    Builtin::REGPROC,
    Builtin::REGPROCEDURE,
    Builtin::REGOPER,
    Builtin::REGOPERATOR,
    Builtin::REGCOLLATION,
    Builtin::REGCONFIG,
    Builtin::REGDICTIONARY,
    Builtin::REGNAMESPACE,
    Builtin::REGROLE,
    Builtin::ACLITEM,
];

/// The integer type that a serial column has.
pub fn serial_type(name: Option<&TypeName>) -> Option<Oid> {
    match Name::of(&name?.names).name.as_str() {
        "smallserial" | "serial2" => Some(Builtin::INT2.oid()),
        "serial" | "serial4" => Some(Builtin::INT4.oid()),
        "bigserial" | "serial8" => Some(Builtin::INT8.oid()),
        _ => None,
    }
}

impl Run {
    pub(super) fn find_type(&self, name: &Name) -> Applied<Oid> {
        let find = |schema: &str| {
            self.model.types.iter().find(|(_, it)| it.name == name.name && it.schema == schema)
        };
        let found = self.model.search(name, find).map(|(oid, _)| *oid);
        found
            .ok_or_else(|| Cost::NotJudged.because(format!("watchd does not know the type {name}")))
    }

    pub(super) fn type_mut(&mut self, oid: Oid) -> &mut Type {
        Arc::make_mut(&mut self.model.types).entry(oid).or_default()
    }

    pub(super) fn column_type(&self, name: Option<&TypeName>) -> Applied<ColumnType> {
        if let Some(oid) = serial_type(name) {
            return Ok(ColumnType { oid, modifiers: Vec::new() });
        }
        let name = name.ok_or_else(|| missing("type"))?;
        let element = self.find_type(&Name::of(&name.names))?;
        let array =
            Some(self.model.types[&element].array).filter(|it| self.model.types.contains_key(it));
        let oid = if name.array_bounds.is_empty() { Some(element) } else { array };
        let mut modifiers = strings(&name.typmods);
        if element == Builtin::NUMERIC.oid() && modifiers.len() == 1 {
            modifiers.push("0".into());
        }
        Ok(ColumnType { oid: oid.ok_or_else(|| missing("such array type"))?, modifiers })
    }

    pub(super) fn is_checked(&self, oid: Oid) -> bool {
        self.model
            .domain_chain(oid)
            .any(|it| self.model.types.get(&it).is_some_and(|it| it.is_checked))
    }

    /// Whether PostgreSQL can tell, without a rewrite, that every stored value stays as it is.
    pub(super) fn converts_in_place(&self, from: &ColumnType, to: &ColumnType) -> bool {
        let source = self.model.base_type(from.oid);
        let target = self.model.base_type(to.oid);
        if from == to {
            true
        } else if self.is_checked(to.oid) {
            false
        } else if to.modifiers.is_empty() {
            source == target || self.model.binary_casts.contains(&(source, target))
        } else {
            source == target && widens(target, &from.modifiers, &to.modifiers)
        }
    }

    pub(super) fn create_type(&mut self, name: Name, definition: Type) -> Applied {
        let schema = self.schema_for(&name)?;
        let oid = self.model.new_oid();
        let array = self.model.new_oid();
        *self.type_mut(array) =
            Type { name: format!("{}[]", name.name), parts: vec![oid], ..Type::default() };
        *self.type_mut(oid) = Type { schema, name: name.name, array, ..definition };
        Ok(())
    }

    pub(super) fn create_domain(&mut self, create: &CreateDomainStmt) -> Applied {
        use ConstrType::*;
        let base = self.column_type(create.type_name.as_ref())?;
        let has = |kind| each!(Constraint in create.constraints).any(|it| it.contype() == kind);
        let domain = Type {
            base: Some(base.oid),
            is_checked: has(ConstrCheck) || has(ConstrNotnull) || !base.modifiers.is_empty(),
            has_default: has(ConstrDefault) || self.model.types[&base.oid].has_default,
            ..Type::default()
        };
        self.create_type(Name::of(&create.domainname), domain)
    }

    pub(super) fn alter_domain(&mut self, alter: &AlterDomainStmt) -> Applied {
        let domain = self.type_mut(self.find_type(&Name::of(&alter.type_name))?);
        match alter.subtype.as_str() {
            "T" => domain.has_default = alter.def.is_some(),
            "C" | "O" => domain.is_checked = true,
            _ => {}
        }
        Ok(())
    }

    pub(super) fn create_composite(&mut self, create: &CompositeTypeStmt) -> Applied {
        let fields = each!(ColumnDef in create.coldeflist);
        let parts = fields.map(|field| Ok(self.column_type(field.type_name.as_ref())?.oid));
        let composite =
            Type { parts: parts.collect::<Applied<_>>()?, is_composite: true, ..Type::default() };
        self.create_type(Name::of_relation(create.typevar.as_ref()), composite)
    }

    pub(super) fn alter_composite(&mut self, name: &Name, actions: &[&AlterTableCmd]) -> Applied {
        let oid = self.find_type(name)?;
        self.note_fields_changed(oid);
        for action in actions {
            for field in each!(ColumnDef in action.def) {
                let part = self.column_type(field.type_name.as_ref())?.oid;
                self.type_mut(oid).parts.push(part);
            }
            if action.behavior() == pg_query::protobuf::DropBehavior::DropCascade {
                return super::unknown(
                    "CASCADE also alters the tables that were created OF this type",
                );
            }
        }
        Ok(())
    }

    pub(super) fn alter_enum(&mut self, alter: &AlterEnumStmt) -> Applied {
        let oid = self.find_type(&Name::of(&alter.type_name))?;
        if !alter.old_val.is_empty() {
            self.note_columns_using(&[oid], Cost::Repair, "has an enum whose label is renamed");
        }
        Ok(())
    }

    pub(super) fn note_fields_changed(&mut self, composite: Oid) {
        if self.model.types.contains_key(&composite) {
            self.note_columns_using(&[composite], Cost::Repair, "has a type whose fields change");
        }
    }

    pub(super) fn note_naming_columns(&mut self) {
        let what = "shows the names of objects, and this may change one of their kind";
        self.note_columns_using(&NAMING.map(|it| it.oid()), Cost::RepairIfDifferent, what);
    }

    /// The types within a table's published columns whose text can change and leave no trace.
    pub(super) fn alterable_types(&self, oid: Oid) -> BTreeSet<Oid> {
        let table = self.model.table(oid);
        let published = table.columns.iter().filter(|column| self.model.publishes(table, column));
        let mut pending = Vec::from_iter(published.map(|column| column.r#type.oid));
        let mut found = BTreeSet::new();
        while let Some(oid) = pending.pop() {
            if let Some(entry) = self.model.types.get(&oid).filter(|_| found.insert(oid)) {
                pending.extend(entry.parts.iter().chain(&entry.base));
            }
        }
        found.retain(|oid| {
            self.model.types[oid].is_composite || NAMING.iter().any(|it| it.oid() == *oid)
        });
        found
    }

    fn note_columns_using(&mut self, types: &[Oid], cost: Cost, what: &str) {
        let types = self.made_of(types, |_| true);
        for (oid, column) in self.columns_of(&types) {
            self.note_column(oid, &column, cost, what);
        }
    }

    /// The given types, and those that contain one of them and that `follows` accepts.
    pub(super) fn made_of(&self, parts: &[Oid], follows: impl Fn(&Type) -> bool) -> BTreeSet<Oid> {
        let mut found = BTreeSet::from_iter(parts.iter().copied());
        loop {
            let before = found.len();
            for (oid, entry) in self.model.types.iter() {
                if entry.parts.iter().chain(&entry.base).any(|it| found.contains(it))
                    && follows(entry)
                {
                    found.insert(*oid);
                }
            }
            if found.len() == before {
                return found;
            }
        }
    }

    /// Each as its table and its name.
    pub(super) fn columns_of(&self, types: &BTreeSet<Oid>) -> Vec<(Oid, String)> {
        let columns = self.model.tables.iter().flat_map(|(oid, table)| {
            let columns = table.columns.iter().filter(|column| types.contains(&column.r#type.oid));
            columns.map(|column| (*oid, column.name.clone()))
        });
        columns.collect()
    }

    /// The functions that a call may mean, in any schema of the search path.
    pub(super) fn overloads(&self, name: &Name) -> Applied<Vec<&Function>> {
        let is_visible = |it: &&Function| {
            self.model.search(name, |schema| (schema == it.schema).then_some(())).is_some()
        };
        let named = self.model.functions.iter().filter(|function| function.name == name.name);
        let overloads = Vec::from_iter(named.filter(is_visible));
        if overloads.is_empty() {
            return super::unknown(format!("watchd does not know the function {name}"));
        }
        Ok(overloads)
    }

    /// It counts as an overload of any that it replaces, since the model has no parameters.
    pub(super) fn create_function(&mut self, create: &CreateFunctionStmt) -> Applied {
        self.add_function(Name::of(&create.funcname), &create.options)
    }

    pub(super) fn alter_function(&mut self, alter: &AlterFunctionStmt) -> Applied {
        match &alter.func {
            Some(function) if option(&alter.actions, "volatility").is_some() => {
                self.add_function(Name::of(&function.objname), &alter.actions)
            }
            _ => Ok(()),
        }
    }

    fn add_function(&mut self, name: Name, options: &[pg_query::Node]) -> Applied {
        let schema = self.schema_for(&name)?;
        let volatility = option(options, "volatility").and_then(|it| text(it.arg.as_deref()));
        let is_volatile = volatility.is_none_or(|it| it == "volatile");
        let function = Function { schema, name: name.name, is_volatile, is_compiled: false };
        Arc::make_mut(&mut self.model.functions).push(function);
        Ok(())
    }
}

/// The changes of length or precision that PostgreSQL knows to need no check.
fn widens(oid: Oid, from: &[String], to: &[String]) -> bool {
    use Builtin as T;
    let numbers =
        |all: &[String]| Vec::from_iter(all.iter().filter_map(|it| it.parse::<i32>().ok()));
    let is_time = |it: &T| [T::TIME, T::TIMETZ, T::TIMESTAMP, T::TIMESTAMPTZ].contains(it);
    match (T::from_oid(oid), &numbers(from)[..], &numbers(to)[..]) {
        (Some(T::VARCHAR | T::VARBIT), [old], [new]) => new >= old,
        (Some(T::NUMERIC), [old, old_scale], [new, new_scale]) => {
            new >= old && old_scale == new_scale
        }
        (Some(time), old, [new]) if is_time(&time) => new >= old.first().unwrap_or(&6),
        _ => false,
    }
}
