//! DDL on enums and composite types, which changes how stored values print.

use super::Change;
use crate::ddl::catalog::{Catalog, Relation};
use crate::ddl::dice::Dice;

pub fn draw(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Option<Change> {
    let name = &table.name;
    let (enumeration, labels) = dice.pick(&catalog.enums)?;
    let label = dice.pick(labels)?;
    let (composite, attributes) = dice.pick(&catalog.composites)?;
    let (attribute, attribute_type) = dice.pick(attributes)?;
    let new = dice.name("x");
    let rename =
        |from: &str, to: &str| format!("ALTER TYPE {enumeration} RENAME VALUE '{from}' TO '{to}'");
    let alter = |action: String| [format!("ALTER TYPE {composite} {action}")];
    let with_column = |definition: &str, value: &str| {
        let statements = [
            format!("CREATE TYPE {new} AS {definition}"),
            format!("ALTER TABLE {name} ADD {new} {new}"),
            format!("UPDATE {name} SET {new} = {value}"),
        ];
        Change::new(name, statements)
    };
    Some(match dice.number(1..=10) {
        1 => Change::new(name, [format!("ALTER TYPE {enumeration} ADD VALUE '{new}'")])
            .undone_by([rename(&new, &dice.name("x"))]),
        2 | 3 => Change::new(name, [rename(label, &new)]).undone_by([rename(&new, label)]),
        4 => {
            let other = dice.pick(labels.iter().filter(|other| *other != label))?;
            let swap = [rename(label, &new), rename(other, label), rename(&new, other)];
            Change::new(name, swap.clone()).undone_by(swap)
        }
        5 | 6 => with_column("ENUM ('new', 'old')", "'new'")
            .undone_by([format!("ALTER TYPE {new} RENAME VALUE 'new' TO 'pending'")]),
        7 => with_column("(x int)", "ROW(1)")
            .undone_by([format!("ALTER TYPE {new} ADD ATTRIBUTE y int")]),
        8 => Change::new(name, alter(format!("ADD ATTRIBUTE {new} int")))
            .undone_by(alter(format!("DROP ATTRIBUTE {new}"))),
        9 if attributes.len() > 1 => {
            Change::new(name, alter(format!("DROP ATTRIBUTE {attribute}")))
                .undone_by(alter(format!("ADD ATTRIBUTE {attribute} {attribute_type}")))
        }
        _ => Change::new(name, alter(format!("RENAME ATTRIBUTE {attribute} TO {new}")))
            .undone_by(alter(format!("RENAME ATTRIBUTE {new} TO {attribute}"))),
    })
}
