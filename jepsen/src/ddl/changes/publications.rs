//! DDL on the publication.

use super::Change;
use crate::ddl::catalog::{Catalog, Relation};
use crate::ddl::dice::Dice;
use crate::ddl::schema::{self, PUBLISH_ALL};

fn alter(action: &str) -> String {
    format!("ALTER PUBLICATION watchd {action}")
}

pub fn draw(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Option<Change> {
    let publication = catalog.publication.as_ref()?;
    let name = &table.name;
    let toggle =
        |there: &str, back: &str| Change::new(name, [alter(there)]).undone_by([alter(back)]);
    let set = |option: &str, there: &str, back: &str| {
        toggle(&format!("SET ({option} = {there})"), &format!("SET ({option} = {back})"))
    };
    Some(match dice.number(1..=20) {
        1..=3 => {
            let kinds =
                dice.one_of(["update, delete, truncate", "insert", "insert, update, delete"]);
            Change::new(name, [alter(&format!("SET (publish = '{kinds}')"))])
                .undone_by([PUBLISH_ALL.into()])
        }
        4 | 5 => {
            let [there, back] = [!publication.is_via_root, publication.is_via_root];
            set("publish_via_partition_root", &there.to_string(), &back.to_string())
        }
        6 | 7 if catalog.major >= 18 => match publication.has_generated {
            true => set("publish_generated_columns", "none", "stored"),
            false => set("publish_generated_columns", "stored", "none"),
        },
        8 => {
            let statements = ["DROP PUBLICATION watchd".into(), schema::publication(dice, catalog)];
            Change::new(name, statements)
        }
        _ if publication.has_all_tables => return None,
        9..=12 if catalog.major > 14 => {
            let schema = dice.one_of(["public", "public", "other"]);
            let add = format!("ADD TABLES IN SCHEMA {schema}");
            let drop = format!("DROP TABLES IN SCHEMA {schema}");
            match publication.schemas.iter().any(|published| published == schema) {
                true => toggle(&drop, &add),
                false => toggle(&add, &drop),
            }
        }
        _ => {
            let part = dice.pick(catalog.tree(table))?;
            let listed = dice.one_of([table, part]);
            relist(dice, catalog, listed)
        }
    })
}

/// Takes `table` out of the publication's list, or lists it in another way.
fn relist(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Change {
    let name = &table.name;
    let drop = alter(&format!("DROP TABLE ONLY {name}"));
    let add = alter(&format!("ADD TABLE ONLY {name}"));
    let narrowed = format!("{add}{}", narrowing(dice, catalog, table));
    match table.listing {
        None => Change::new(name, [narrowed]).undone_by([drop]),
        Some(_) if dice.chance(0.3) => Change::new(name, [drop]).undone_by([add]),
        // Left as it is, so that later changes meet filters and column lists.
        Some(_) if dice.chance(0.5) => Change::new(name, [drop, narrowed]),
        Some(_) => Change::new(name, [drop.clone(), narrowed]).undone_by([drop, add]),
    }
}

/// A column list, a filter, both or neither.
fn narrowing(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> String {
    let mut clauses = String::new();
    if catalog.major == 14 {
        return clauses;
    }
    // PostgreSQL rejects updates unless the list has all of the identity, and that has all of the filter.
    let is_full = table.identity == 'f';
    if !is_full && dice.chance(0.4) {
        let listable = table.payload().filter(|column| {
            column.generated.is_empty() || column.generated == "s" && catalog.major >= 18
        });
        let kept = listable.filter(|_| dice.chance(0.6)).map(|column| format!(", {}", column.name));
        clauses += &format!(" (id, u{})", String::from_iter(kept));
    }
    if dice.chance(0.7) {
        let column = if is_full { dice.one_of(["id", "u"]) } else { "id" };
        clauses += &format!(" WHERE ({column} % {} <> 0)", dice.number(2..=3));
    }
    clauses
}
