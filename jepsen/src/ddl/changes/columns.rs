//! DDL on columns.

use super::Change;
use crate::ddl::catalog::{Catalog, Relation};
use crate::ddl::dice::Dice;
use crate::ddl::writes::value;

/// Makes the statements for an action on `table`, and at times on every partitioned table, since a
/// partition can move only between tables that have the same columns.
pub fn alter_with_twins<'a>(
    dice: &mut Dice,
    catalog: &'a Catalog,
    table: &'a Relation,
) -> impl Fn(String) -> Vec<String> + use<'a> {
    let is_twin = |other: &&Relation| other.is_partitioned && !other.is_partition;
    let altered = match table.is_partitioned && dice.chance(0.6) {
        true => catalog.relations.iter().filter(is_twin).collect(),
        false => vec![table],
    };
    move |action| {
        Vec::from_iter(altered.iter().map(|table| format!("ALTER TABLE {} {action}", table.name)))
    }
}

/// Changes how a generated column is computed, or makes it an ordinary one.
pub fn draw_expression(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Option<Change> {
    let name = &dice.pick(table.payload().filter(|column| column.generated == "s"))?.name;
    let action = match catalog.major >= 17 && dice.chance(0.5) {
        true => format!("ALTER {name} SET EXPRESSION AS (u * 3)"),
        false => format!("ALTER {name} DROP EXPRESSION"),
    };
    Some(Change::new(&table.name, alter_with_twins(dice, catalog, table)(action)))
}

pub fn draw(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Option<Change> {
    let alter = alter_with_twins(dice, catalog, table);
    let change = |action: String| Change::new(&table.name, alter(action));
    let new = dice.name("c");
    let add = |definition: String| {
        change(format!("ADD {new} {definition}")).undone_by(alter(format!("DROP {new}")))
    };
    let new_type = dice.one_of(["int", "text", "mood", "mood[]", "pair"]);
    let column = dice.pick(table.payload())?;
    let name = &column.name;
    let type_name = &column.type_name;
    let overwrite =
        format!("UPDATE {} SET {name} = {}", table.name, value(dice, catalog, type_name));
    Some(match dice.number(1..=14) {
        1 | 2 => add(new_type.into()),
        3 => add(format!("{new_type} DEFAULT {}", value(dice, catalog, new_type))),
        // The rewrite clears the catalog's note that old rows have a default.
        4 => change(format!("ADD {new} int DEFAULT 7 + floor(random())"))
            .undone_by([format!("UPDATE {} SET {new} = NULL", table.name)]),
        5 | 6 => {
            let is_virtual = catalog.major >= 18 && dice.chance(0.3);
            let kind = if is_virtual { "VIRTUAL" } else { "STORED" };
            add(format!("int GENERATED ALWAYS AS (u * 2) {kind}"))
        }
        7 => change(format!("DROP {name}")).undone_by(alter(format!("ADD {name} {type_name}"))),
        8 => change(format!("RENAME {name} TO {new}"))
            .undone_by(alter(format!("RENAME {new} TO {name}"))),
        9 => {
            let other = &dice.pick(table.payload().filter(|other| other.name != *name))?.name;
            let swap = [(name, &new), (other, name), (&new, other)]
                .map(|(from, to)| alter(format!("RENAME {from} TO {to}")))
                .concat();
            Change::new(&table.name, swap.clone()).undone_by(swap)
        }
        10 => {
            let other = if type_name == "integer" { "numeric(12, 1)" } else { "varchar" };
            change(format!("ALTER {name} TYPE {other}")).undone_by(alter(format!(
                "ALTER {name} TYPE {type_name} USING {name}::{type_name}"
            )))
        }
        11 if type_name == "integer" => change(format!("ALTER {name} TYPE int USING {name} + 100"))
            .undone_by(alter(format!("ALTER {name} TYPE int USING {name} - 100"))),
        11..=13 => {
            let value = value(dice, catalog, type_name);
            change(format!("ALTER {name} TYPE {type_name} USING {value}")).undone_by([overwrite])
        }
        _ => change(format!("ALTER {name} SET DEFAULT {}", value(dice, catalog, type_name)))
            .undone_by(alter(format!("ALTER {name} DROP DEFAULT"))),
    })
}
