//! Whether and how the model's tables would be served, and what a difference in that costs.
//!
//! `Admission` decides, as it does for a running cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_proto::TableName;

use super::model::{Column, Model, Oid, Roles, Table};
use super::verdict::{Cost, Effect};
use crate::catalog::admit::Admission;
use crate::catalog::entries::{self, Relation, Types};
use crate::settings::PostgresSource;

pub type Standings = BTreeMap<TableName, Arc<Standing>>;

pub struct Standing {
    pub oid: Oid,
    /// What it was worked out from: the table, then its partitions.
    tree: Vec<Arc<Table>>,
    /// An error says why the table is refused.
    pub served: Result<Served, String>,
    /// Why PostgreSQL refuses updates and deletes.
    update_failure: Option<String>,
}

pub struct Served {
    membership: String,
    publication_changes: u32,
    key: Vec<KeyColumn>,
    /// Its oid, and how often it was made again.
    key_index: (Oid, u32),
}

struct KeyColumn {
    number: i16,
    name: String,
    /// The kind, and whether it is an array.
    encoding: (i32, bool),
}

/// Takes from `known` the standings of the tables that have not changed since.
pub fn standings(source: &PostgresSource, model: &Model, known: &Standings) -> Standings {
    let mut trees = BTreeMap::<Oid, Vec<Oid>>::new();
    for oid in model.tables.keys().copied() {
        if let Some(root) = model.root(oid) {
            trees.entry(root).or_insert(vec![root]).extend((oid != root).then_some(oid));
        }
    }
    let standing = |tree: &Vec<Oid>| {
        let name = model.table(tree[0]).full_name();
        let tables = || tree.iter().map(|oid| Arc::as_ptr(&model.tables[oid]));
        let known = known.get(&name).filter(|it| it.tree.iter().map(Arc::as_ptr).eq(tables()));
        (name, known.cloned().unwrap_or_else(|| Arc::new(Standing::of(source, model, tree))))
    };
    trees.values().map(standing).collect()
}

impl Standing {
    fn of(source: &PostgresSource, model: &Model, tree: &[Oid]) -> Self {
        let actual = model.publication.clone().unwrap_or_default();
        let publication = entries::Publication {
            oid: actual.oid,
            changed_by: String::new(),
            complete: actual.complete,
            via_root: actual.via_root,
            generated: actual.generated,
            all_tables: actual.all_tables,
            has_column_lists: model.major >= 15,
            follows_attachment: model.major >= 15,
        };
        let role = &model.reader.name;
        let admission =
            Admission { source, role, publication: &publication, types: &Types::new(&[]) };
        let relations = Vec::from_iter(tree.iter().map(|oid| relation(model, *oid)));
        let served = admission.admit(&relations).map(|table| {
            let key = table.key.iter().map(|place| &table.columns[*place as usize]);
            let key = key.map(|column| KeyColumn {
                number: column.number,
                name: column.described.name.clone(),
                encoding: (column.described.kind, column.described.array),
            });
            let index =
                model.table(tree[0]).indexes.iter().find(|it| it.oid == table.key_constraint);
            Served {
                key: key.collect(),
                key_index: (table.key_constraint, index.map_or(0, |index| index.rebuilds)),
                publication_changes: actual.changes,
                membership: table.membership,
            }
        });
        Self {
            oid: tree[0],
            tree: tree.iter().map(|oid| model.tables[oid].clone()).collect(),
            served: served.map_err(|refusal| refusal.to_string()),
            update_failure: relations.iter().find_map(|it| update_failure(model, tree[0], it)),
        }
    }
}

fn relation(model: &Model, oid: Oid) -> Relation {
    let table = model.table(oid);
    let roles = &model.reader.roles;
    let is_among =
        |granted: &Roles| roles.contains("pg_read_all_data") || !granted.is_disjoint(roles);
    let attribute = |column: &Column| entries::Attribute {
        number: column.number,
        name: column.name.clone(),
        generated: column.generated.clone(),
        type_oid: model.base_type(column.r#type.oid),
        not_null: column.not_null,
        readable: Some(is_among(&table.readers) || is_among(&column.readers)),
        ..Default::default()
    };
    let indexes = table.indexes.iter().map(|index| entries::Index {
        name: index.name.clone(),
        primary: index.primary,
        constraint_oid: index.oid,
        identity: index.identity,
        immediate: index.immediate,
        columns: index.columns.clone(),
    });
    let listing = model.listing_in_force(table).map(|listing| entries::PublicationEntry {
        oid: listing.oid,
        filtered: listing.filter.is_some(),
        columns: listing.columns.clone(),
    });
    let is_exempt =
        model.reader.bypasses_policies || (roles.contains(&table.owner) && !table.forces_policies);
    Relation {
        oid,
        schema: table.schema.clone(),
        name: table.name.clone(),
        kind: table.kind,
        logged: table.logged,
        identity: table.identity,
        has_parent: !table.parents.is_empty(),
        hidden_rows: table.has_policies && !is_exempt,
        schema_usable: model.schemas.get(&table.schema).is_some_and(|it| is_among(&it.users)),
        listing,
        schema_listing: model.schema_listing(table).map(|oid| format!("{oid} {}", table.moves)),
        attributes: table.columns.iter().map(attribute).collect(),
        indexes: indexes.collect(),
        ..Default::default()
    }
}

/// PostgreSQL checks all this only when a row is written.
fn update_failure(model: &Model, root: Oid, relation: &Relation) -> Option<String> {
    if relation.kind != 'r' || !relation.logged {
        return None;
    }
    let table = model.table(relation.oid);
    let name = table.full_name();
    let is_full = table.identity == 'f';
    let identity = match relation.identity_index() {
        Some(index) => table.names_of(&index.columns),
        None if is_full => table.columns.iter().map(|column| column.name.clone()).collect(),
        None => return Some(format!("{name} is published and has no replica identity")),
    };
    let listed = if model.publication.as_ref()?.via_root { model.table(root) } else { table };
    let listing = model.listing_in_force(listed);
    let filter = listed.names_of(listing.and_then(|it| it.filter.as_deref()).unwrap_or_default());
    let has_list = listing.is_some_and(|listing| listing.columns.is_some());
    let is_hidden = |it: &&String| listed.column(it).is_some_and(|it| !model.publishes(listed, it));
    if let Some(column) = filter.iter().find(|column| !identity.contains(column)) {
        Some(format!(
            "the row filter uses {column}, which is outside the replica identity of {name}"
        ))
    } else if has_list && is_full {
        Some(format!("{name} has a column list under REPLICA IDENTITY FULL"))
    } else {
        // Earlier versions allow an identity with a generated column, which they never publish.
        let column = identity.iter().find(is_hidden).filter(|_| has_list || model.major >= 18)?;
        Some(format!("the replica identity of {name} has {column}, which is not published"))
    }
}

/// What consumers of a name meet when `old` becomes `new`.
pub struct Transition<'a> {
    pub name: &'a TableName,
    pub old: Option<&'a Standing>,
    pub new: Option<&'a Standing>,
    /// It could be watched before the migration.
    pub was_served: bool,
    /// The model that `new` is of.
    pub model: &'a Model,
}

impl Transition<'_> {
    pub fn effects(&self) -> Vec<Effect> {
        let old_failure = self.old.and_then(|old| old.update_failure.as_ref());
        let new_failure = self.new.and_then(|new| new.update_failure.as_ref());
        let failure = new_failure.filter(|_| old_failure.is_none()).map(|why| {
            (
                Cost::UpdatesFail,
                format!("{why}, so PostgreSQL refuses your application's updates and deletes"),
            )
        });
        self.change()
            .into_iter()
            .chain(failure)
            .map(|(cost, why)| cost.on(self.name, why))
            .collect()
    }

    fn change(&self) -> Option<(Cost, String)> {
        let old = self.old.map(|old| (old.oid, &old.served));
        let new = self.new.map(|new| (new.oid, &new.served));
        match (old, new) {
            (None | Some((_, Err(_))), None) | (Some((_, Err(_))), Some((_, Err(_)))) => None,
            (Some((oid, Ok(_))), None) => Some((Cost::Leaves, self.departure(oid))),
            (_, Some((_, Err(refusal)))) => Some((Cost::Refused, refusal.clone())),
            (Some((old_oid, Ok(old))), Some((new_oid, Ok(new)))) => {
                old.change(new, old_oid == new_oid)
            }
            _ if self.was_served => Some((
                Cost::Resync,
                "it comes back. In one transaction, it would not be away in between".into(),
            )),
            _ => Some((Cost::Joins, "it is read once, and can then be watched".into())),
        }
    }

    fn departure(&self, oid: Oid) -> String {
        let model = self.model;
        let fate = match model.tables.get(&oid).map(|table| table.full_name()) {
            None => "it is dropped".into(),
            Some(name) if name != *self.name => format!("it becomes {name}"),
            Some(_) => {
                return match model.root(oid) {
                    Some(root) => {
                        format!("it is served as a part of {}", model.table(root).full_name())
                    }
                    None => {
                        "the publication no longer has it. Add it again in the same transaction"
                            .into()
                    }
                };
            }
        };
        match model.table_named(self.name.schema(), self.name.name()) {
            Some(_) => format!(
                "{fate}, and the table that takes its name is not published. Publish that one in the same transaction"
            ),
            None => fate,
        }
    }
}

impl Served {
    fn change(&self, new: &Self, is_same_table: bool) -> Option<(Cost, String)> {
        let pairs = || self.key.iter().zip(&new.key);
        let is_same_column = |(old, new): (&KeyColumn, &KeyColumn)| {
            if is_same_table { old.number == new.number } else { old.name == new.name }
        };
        let gap = |why: &str| Some((Cost::RepairWithGap, why.into()));
        if self.key.len() != new.key.len() || !pairs().all(is_same_column) {
            let why =
                format!("its key changes from ({}) to ({})", self.key_names(), new.key_names());
            Some((Cost::Resync, why))
        } else if let Some((_, column)) = pairs().find(|(old, new)| old.encoding != new.encoding) {
            Some((
                Cost::Resync,
                format!("its key column {} gets another kind of type", column.name),
            ))
        } else if !is_same_table {
            gap("another table takes its name")
        } else if self.membership != new.membership {
            gap("it is published anew, or with another filter or column list")
        } else if self.publication_changes != new.publication_changes {
            gap("the publication is altered")
        } else {
            (self.key_index != new.key_index)
                .then(|| (Cost::RepairIfDifferent, "its key's index is made again".into()))
        }
    }

    fn key_names(&self) -> String {
        Vec::from_iter(self.key.iter().map(|column| column.name.as_str())).join(", ")
    }
}
