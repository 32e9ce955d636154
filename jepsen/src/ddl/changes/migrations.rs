//! Migrations of several steps, with writes between them, whose order decides what old rows hold.

use super::columns::alter_with_twins;
use super::{Change, Step};
use crate::ddl::catalog::{Catalog, Relation};
use crate::ddl::dice::Dice;
use crate::ddl::writes::value;

/// A type and a default. The catalog keeps such a value inside an array, which quotes it again.
fn defaulted(dice: &mut Dice, catalog: &Catalog) -> String {
    match dice.one_of(["int", "int", "text", "mood", "mood[]", "pair", "numeric(6, 2)", "jsonb"]) {
        "text" => {
            let texts = ["''", "'NULL'", r#"' a "b", {c} \ '"#, "repeat('x', 9000)", "'plain'"];
            format!("text DEFAULT {}", dice.one_of(texts))
        }
        other => format!("{other} DEFAULT {}", value(dice, catalog, other)),
    }
}

pub fn draw(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Option<Change> {
    let alter = alter_with_twins(dice, catalog, table);
    let table_name = &table.name;
    let new = dice.name("c");
    let aside = dice.name("c");
    let column = dice.pick(table.payload())?;
    let name = &column.name;
    let type_name = &column.type_name;
    let some_rows = dice.one_of(["true", "id % 2 = 0", "id % 2 = 1"]);
    let update = |column: &str, value: &str| {
        vec![format!("UPDATE {table_name} SET {column} = {value} WHERE {some_rows}")]
    };
    let rename = |from: &str, to: &str| alter(format!("RENAME {from} TO {to}"));
    let definition = defaulted(dice, catalog);
    let add = alter(format!("ADD {new} {definition}"));
    let add_seven = alter(format!("ADD {new} int DEFAULT 7"));
    let stages = match dice.number(1..=12) {
        // As Django does it.
        1 => vec![add, alter(format!("ALTER {new} DROP DEFAULT"))],
        2 => vec![add_seven, update(&new, dice.one_of(["9", "NULL"]))],
        3 => vec![add_seven, alter(format!("ALTER {new} SET DEFAULT 8")), update(&new, "DEFAULT")],
        4 => vec![alter(format!("DROP {name}")), alter(format!("ADD {name} {definition}"))],
        5 => {
            let value = value(dice, catalog, type_name);
            vec![alter(format!("DROP {name}, ADD {name} {type_name} DEFAULT {value}"))]
        }
        6 => {
            let other = &dice.pick(table.payload().filter(|other| other.name != *name))?.name;
            vec![rename(name, &aside), rename(other, name), rename(&aside, other)]
        }
        // A column is replaced by a copy of itself.
        7 => vec![
            alter(format!("ADD {new} {type_name}")),
            update(&new, name),
            alter(format!("DROP {name}")),
            rename(&new, name),
        ],
        8 => vec![rename(name, &aside), alter(format!("ADD {name} {definition}"))],
        9 => vec![add, rename(&new, &aside), alter(format!("DROP {aside}"))],
        10 => vec![add, alter(format!("DROP {new}")), add_seven],
        // The rewrite clears the catalog's note that old rows have a default.
        11 => vec![add_seven, alter(format!("ALTER {new} TYPE bigint"))],
        _ => vec![add, alter(format!("ALTER id TYPE {}", dice.one_of(["int", "bigint"])))],
    };
    let mut steps = Vec::new();
    for stage in stages {
        steps.extend(stage.into_iter().map(Step::Ddl));
        steps.extend(dice.chance(0.6).then(|| Step::Writes(table_name.clone())));
    }
    Some(Change { steps, ..Change::new(table_name, []) })
}
