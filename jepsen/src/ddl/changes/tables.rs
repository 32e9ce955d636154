//! DDL on whole tables: their names, keys, storage and inheritance.

use super::{Change, Step};
use crate::ddl::catalog::{Catalog, Relation};
use crate::ddl::dice::Dice;
use crate::ddl::schema::{self, BLOCKS, blocks_of};

pub fn draw(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Option<Change> {
    let part = dice.pick(catalog.tree(table))?;
    let leaf = dice.pick(catalog.leaves(table)).unwrap_or(table);
    let name = &table.name;
    let toggle = |relation: &Relation, there: &str, back: &str| {
        let alter = |action| [format!("ALTER TABLE {} {action}", relation.name)];
        Change::new(&relation.name, alter(there)).undone_by(alter(back))
    };
    let rename = |from: &str, to: &str| format!("ALTER TABLE {from} RENAME TO {to}");
    let aside = format!("{}_{}", dice.name("old"), part.bare_name());
    Some(match dice.number(1..=16) {
        1..=3 => {
            let by_index = format!("USING INDEX {}", part.unique_index.as_ref()?);
            let back = match part.identity {
                'f' => "FULL",
                'i' => &by_index,
                _ => "DEFAULT",
            };
            let there = dice.one_of(["DEFAULT", "FULL", "NOTHING", &by_index]);
            toggle(part, &format!("REPLICA IDENTITY {there}"), &format!("REPLICA IDENTITY {back}"))
        }
        4 => {
            let drop = format!("DROP CONSTRAINT {}", table.primary_key.as_ref()?);
            toggle(table, &drop, "ADD PRIMARY KEY (id)")
        }
        5 | 6 => toggle(leaf, "SET UNLOGGED", "SET LOGGED"),
        7 | 8 => {
            let moved = part.name.replace(part.bare_name(), &aside);
            Change::new(&moved, [rename(&part.name, &aside)])
                .undone_by([rename(&moved, part.bare_name())])
        }
        9 | 10 if blocks_of(name) == BLOCKS => {
            let others = ["a", "b", "p", "q"].into_iter().filter(|other| other != name);
            let other = dice.pick(others)?;
            let swap = [rename(name, &aside), rename(other, name), rename(&aside, other)];
            Change::new(name, swap.clone()).undone_by(swap)
        }
        11 => {
            let there = if part.schema == "public" { "other" } else { "public" };
            let moved = format!("{there}.{}", part.bare_name());
            let set = |name, schema| [format!("ALTER TABLE {name} SET SCHEMA {schema}")];
            Change::new(moved.trim_start_matches("public."), set(&part.name, there))
                .undone_by(set(&moved, &part.schema))
        }
        12 => {
            let replace = [rename(name, &dice.name("old")), schema::create(name)];
            let recreate = [format!("DROP TABLE {name} CASCADE"), schema::create(name)];
            Change::new(name, dice.one_of([replace, recreate]))
        }
        13 | 14 if !table.is_partitioned => {
            let child = catalog.named("child")?;
            match catalog.parent(child).map(|parent| &parent.name) {
                Some(parent) => {
                    toggle(child, &format!("NO INHERIT {parent}"), &format!("INHERIT {parent}"))
                }
                None => toggle(child, &format!("INHERIT {name}"), &format!("NO INHERIT {name}")),
            }
        }
        _ => {
            let command = dice.one_of(["VACUUM FULL", "VACUUM FULL", "VACUUM FREEZE", "ANALYZE"]);
            let steps = vec![Step::Maintenance(format!("{command} {}", part.name))];
            Change { steps, ..Change::new(name, []) }
        }
    })
}
