//! DDL on partitions.

use std::ops::Range;

use super::{Change, Step};
use crate::ddl::catalog::{Catalog, Column, Relation};
use crate::ddl::dice::Dice;
use crate::ddl::schema::{BLOCKS, KEYS, blocks_of, bounds_of, partition_name};
use crate::ddl::writes::insert;

fn attach(parent: &str, partition: &str) -> String {
    format!("ALTER TABLE {parent} ATTACH PARTITION {partition} {}", bounds_of(partition))
}

fn detach(parent: &str, partition: &str) -> String {
    format!("ALTER TABLE {parent} DETACH PARTITION {partition}")
}

/// The bounds that `parent` has no partition for.
fn vacancies(catalog: &Catalog, parent: &Relation) -> Vec<Range<u32>> {
    let blocks = blocks_of(&parent.name);
    let width = if blocks == BLOCKS { 2 } else { 1 };
    let mut free = Vec::from_iter(blocks.step_by(width as usize).map(|start| start..start + width));
    for child in catalog.relations.iter().filter(|child| child.parent == Some(parent.oid)) {
        free.retain(|blocks| *blocks != blocks_of(&child.name));
    }
    free
}

pub fn draw(dice: &mut Dice, catalog: &Catalog, table: &Relation) -> Option<Change> {
    if dice.chance(0.5) {
        let parent = dice.pick(catalog.tree(table).filter(|part| part.is_partitioned))?;
        add(dice, catalog, parent)
    } else {
        let partition = dice.pick(catalog.tree(table).filter(|part| part.oid != table.oid))?;
        remove(dice, catalog, partition)
    }
}

fn add(dice: &mut Dice, catalog: &Catalog, parent: &Relation) -> Option<Change> {
    let blocks = dice.pick(vacancies(catalog, parent))?;
    let mut name = partition_name(dice, &blocks);
    let mut statements = Vec::new();
    let unlogged = if dice.chance(0.1) { "UNLOGGED " } else { "" };
    let partition_of = format!("PARTITION OF {} {}", parent.name, bounds_of(&name));
    match dice.number(1..=10) {
        1..=3 => statements.push(format!("CREATE {unlogged}TABLE {name} {partition_of}")),
        4 if blocks.len() > 1 => {
            let leaf = partition_name(dice, &(blocks.start..blocks.start + 1));
            let bounds = dice.one_of([bounds_of(&leaf), "DEFAULT".into()]);
            statements.push(format!("CREATE TABLE {name} {partition_of} PARTITION BY RANGE (id)"));
            statements.push(format!("CREATE TABLE {leaf} PARTITION OF {name} {bounds}"));
        }
        4..=7 => {
            let mut columns = Vec::from_iter(parent.columns.iter().map(definition));
            if dice.chance(0.5) {
                dice.shuffle(&mut columns);
            }
            let columns = columns.join(", ");
            statements.push(format!("CREATE {unlogged}TABLE {name} ({columns}, {KEYS})"));
            for _ in 0..dice.number(0..=2) {
                statements.push(insert(dice, catalog, parent, &name, &name));
            }
            statements.push(attach(&parent.name, &name));
        }
        _ => {
            let fits =
                |other: &&Relation| other.parent.is_none() && blocks_of(&other.name) == blocks;
            name = dice.pick(catalog.relations.iter().filter(fits))?.name.clone();
            statements.push(attach(&parent.name, &name));
        }
    }
    // PostgreSQL 14 needs each partition listed.
    let is_listed = catalog.named(&name).is_some_and(|known| known.listing.is_some());
    let has_list = catalog.publication.as_ref().is_some_and(|it| !it.has_all_tables);
    if has_list && !is_listed && dice.chance(if catalog.major == 14 { 0.8 } else { 0.1 }) {
        statements.push(format!("ALTER PUBLICATION watchd ADD TABLE ONLY {name}"));
    }
    let undo = dice.one_of([format!("DROP TABLE {name}"), detach(&parent.name, &name)]);
    Some(Change::new(&name, statements).undone_by([undo]))
}

fn definition(column: &Column) -> String {
    let constraint = match column.generated.as_str() {
        "s" => " GENERATED ALWAYS AS (u * 2) STORED",
        "v" => " GENERATED ALWAYS AS (u * 2) VIRTUAL",
        _ if column.name == "u" => " NOT NULL",
        _ => "",
    };
    format!("{} {}{constraint}", column.name, column.type_name)
}

fn remove(dice: &mut Dice, catalog: &Catalog, partition: &Relation) -> Option<Change> {
    let name = &partition.name;
    let parent = &catalog.parent(partition)?.name;
    Some(match dice.number(1..=10) {
        1 | 2 => Change::new(name, [detach(parent, name)]).undone_by([attach(parent, name)]),
        3 => Change::new(name, [format!("DROP TABLE {name}")])
            .undone_by([format!("CREATE TABLE {name} PARTITION OF {parent} {}", bounds_of(name))]),
        4..=6 => {
            let is_left_pending = dice.chance(0.6);
            let finalize = is_left_pending.then(|| detach(parent, name) + " FINALIZE");
            let steps = vec![Step::DetachConcurrently {
                parent: parent.clone(),
                partition: name.clone(),
                is_left_pending,
            }];
            Change { steps, ..Change::new(name, []) }
                .undone_by(finalize.into_iter().chain([attach(parent, name)]))
        }
        _ => {
            let has_room = |other: &&Relation| {
                other.is_partitioned && vacancies(catalog, other).contains(&blocks_of(name))
            };
            let other = &dice.pick(catalog.relations.iter().filter(has_room))?.name;
            Change::new(name, [detach(parent, name), attach(other, name)])
                .undone_by([detach(other, name), attach(parent, name)])
        }
    })
}
