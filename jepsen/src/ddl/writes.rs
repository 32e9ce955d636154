//! Random writes.

use super::catalog::{Catalog, Relation};
use super::dice::Dice;
use super::schema::{BLOCK_IDS, blocks_of};

/// A value of a type, as SQL.
pub fn value(dice: &mut Dice, catalog: &Catalog, type_name: &str) -> String {
    let number = dice.number(0..=99);
    if let Some(element) = type_name.strip_suffix("[]") {
        format!("ARRAY[{}]::{type_name}", value(dice, catalog, element))
    } else if let Some(label) = catalog.enums.get(type_name).and_then(|labels| dice.pick(labels)) {
        format!("'{label}'")
    } else if let Some(attributes) = catalog.composites.get(type_name) {
        let values = Vec::from_iter(attributes.iter().map(|(_, part)| value(dice, catalog, part)));
        format!("ROW({})::{type_name}", values.join(", "))
    } else if type_name == "text" && dice.chance(0.2) {
        format!("large({number})")
    } else {
        format!("'{number}'")
    }
}

/// No two rows of a round have the same id, so an id names its insert.
fn new_id(dice: &mut Dice, leaf: &str) -> u32 {
    dice.pick(blocks_of(leaf)).unwrap_or_default() * BLOCK_IDS + dice.serial()
}

/// The names and values of the columns that can be written, but for the keys.
fn payload<'a>(dice: &mut Dice, catalog: &Catalog, table: &'a Relation) -> Vec<(&'a str, String)> {
    let written = table.payload().filter(|column| column.generated.is_empty());
    written
        .map(|column| match dice.chance(0.1) {
            true => (column.name.as_str(), "NULL".to_owned()),
            false => (column.name.as_str(), value(dice, catalog, &column.type_name)),
        })
        .collect()
}

/// Inserts into `target`, which has the columns of `shape`, a row that belongs in `leaf`.
pub fn insert(
    dice: &mut Dice,
    catalog: &Catalog,
    shape: &Relation,
    target: &str,
    leaf: &str,
) -> String {
    let keys = [("id", new_id(dice, leaf).to_string()), ("u", dice.number(0..=9).to_string())];
    let (names, values): (Vec<_>, Vec<_>) =
        keys.into_iter().chain(payload(dice, catalog, shape)).unzip();
    format!("INSERT INTO {target} ({}) VALUES ({})", names.join(", "), values.join(", "))
}

/// One or two statements on `table` or a partition of it. Each returns the rows that it writes.
pub fn write(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Vec<String> {
    let leaf = dice.pick(catalog.leaves(table)).unwrap_or(table);
    let target = dice.pick(catalog.lineage(leaf)).unwrap_or(leaf);
    let name = &target.name;
    let order = dice.one_of(["min", "max"]);
    let one_row = format!("id = (SELECT {order}(id) FROM {})", leaf.name);
    let inserted = insert(dice, catalog, target, name, &leaf.name);
    let payload = payload(dice, catalog, target);
    let mut changes =
        Vec::from_iter(payload.iter().map(|(name, value)| format!("{name} = {value}")));
    changes.push(format!("u = {}", dice.one_of(["u", "u", "u + 1"])));
    let returning = |statement: String| statement + " RETURNING tableoid, *";
    vec![returning(match dice.number(1..=20) {
        1..=7 => inserted,
        // As an outbox is written, which leaves no row to compare.
        8..=10 => {
            let is_newest = format!("id % {BLOCK_IDS} = {}", dice.serial() - 1);
            return [inserted, format!("DELETE FROM {name} WHERE {is_newest}")]
                .map(returning)
                .into();
        }
        11..=13 => {
            let change = dice.pick(changes).unwrap_or_default();
            format!("UPDATE {name} SET {change} WHERE {one_row}")
        }
        14 | 15 => format!("UPDATE {name} SET {}", changes.join(", ")),
        16 => {
            let destination = dice.pick(catalog.leaves(target)).unwrap_or(leaf);
            format!("UPDATE {name} SET id = {} WHERE {one_row}", new_id(dice, &destination.name))
        }
        17 | 18 => format!("DELETE FROM {name} WHERE {one_row}"),
        19 => format!("DELETE FROM {name}"),
        _ => return vec![format!("TRUNCATE {name}")],
    })]
}
