//! The tables that a round starts with, and the SQL that makes each of them watchable again.
//!
//! Every table has a primary key `id` and a unique index on `(u, id)`. Ids come in blocks, and a
//! table that can be a partition has its blocks in its name: `s7_2_4` holds blocks 2 and 3.

use std::ops::Range;

use super::catalog::{Catalog, Relation};
use super::dice::Dice;

/// `spare_6_8` is a table of its own, which at times becomes a partition.
pub const WATCHED: [&str; 6] = ["a", "b", "child", "p", "q", "spare_6_8"];
pub const BLOCK_IDS: u32 = 100_000;
pub const BLOCKS: Range<u32> = 0..8;
pub const KEYS: &str = "PRIMARY KEY (id), UNIQUE (u, id)";
pub const PUBLISH_ALL: &str =
    "ALTER PUBLICATION watchd SET (publish = 'insert, update, delete, truncate')";

const TYPES: &str = "
    CREATE SCHEMA other;
    CREATE TYPE mood AS ENUM ('sad', 'calm', 'glad');
    CREATE TYPE pair AS (x int, y mood);
    CREATE FUNCTION large(seed int) RETURNS text LANGUAGE sql
      AS 'SELECT string_agg(md5((seed * 100 + i)::text), '''') FROM generate_series(1, 100) i'";

pub fn blocks_of(name: &str) -> Range<u32> {
    let mut numbers = name.rsplit('_').map(str::parse);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(end)), Some(Ok(start))) => start..end,
        _ => BLOCKS,
    }
}

pub fn partition_name(dice: &mut Dice, blocks: &Range<u32>) -> String {
    format!("{}_{}_{}", dice.name("s"), blocks.start, blocks.end)
}

pub fn bounds_of(name: &str) -> String {
    let blocks = blocks_of(name);
    format!("FOR VALUES FROM ({}) TO ({})", blocks.start * BLOCK_IDS, blocks.end * BLOCK_IDS)
}

pub fn create(name: &str) -> String {
    let partitioning = if ["p", "q"].contains(&name) { " PARTITION BY RANGE (id)" } else { "" };
    format!(
        "CREATE TABLE {name} (id int, u int NOT NULL, n int, t text, e mood, c pair, {KEYS}){partitioning}"
    )
}

/// All but the publication.
pub fn tables(dice: &mut Dice) -> Vec<String> {
    let mut statements = vec![TYPES.to_owned()];
    statements.extend(WATCHED.map(create));
    statements.push("ALTER TABLE child INHERIT a".into());
    for (name, parent) in
        [("s_0_2", "p"), ("s_2_4", "p"), ("s_2_3", "s_2_4"), ("s_3_4", "s_2_4"), ("s_4_6", "q")]
    {
        let bounds = bounds_of(name);
        let partitioning = if name == "s_2_4" { " PARTITION BY RANGE (id)" } else { "" };
        statements
            .push(format!("CREATE TABLE {name} PARTITION OF {parent} {bounds}{partitioning}"));
    }
    // `s_3_4` stays empty, since DDL on an empty partition changes no row.
    for name in ["a", "b", "child", "spare_6_8", "s_0_2", "s_2_3", "s_4_6"] {
        let first = blocks_of(name).start * BLOCK_IDS;
        statements.push(format!(
            "INSERT INTO {name} SELECT {first} + i, i, i, CASE i WHEN 1 THEN large(i) ELSE 't' END, \
             'calm', ROW(i, 'sad')::pair FROM generate_series(1, {}) i",
            dice.number(1..=6)
        ));
        if dice.chance(0.3) {
            statements.push(format!("ALTER TABLE {name} REPLICA IDENTITY FULL"));
        }
    }
    statements
}

pub fn publication(dice: &mut Dice, catalog: &Catalog) -> String {
    let is_via_root = catalog.major > 14 && dice.chance(0.5);
    let is_listed = |table: &&Relation| !table.is_partition || catalog.major == 14;
    let listed = catalog.relations.iter().filter(is_listed);
    let listed = Vec::from_iter(listed.map(|table| {
        let takes_filter = catalog.major > 14 && (is_via_root || !table.is_partitioned);
        let filter = if takes_filter && dice.chance(0.25) { " WHERE (id % 2 <> 0)" } else { "" };
        format!("ONLY {}{filter}", table.name)
    }));
    let tables = match dice.number(1..=5) {
        1 => "ALL TABLES".to_owned(),
        2 if catalog.major > 14 => "TABLES IN SCHEMA public".to_owned(),
        2 => "ALL TABLES".to_owned(),
        _ => format!("TABLE {}", listed.join(", ")),
    };
    format!(
        "CREATE PUBLICATION watchd FOR {tables} WITH (publish_via_partition_root = {is_via_root})"
    )
}

/// The next statement that a watched table needs, by the refusals that `docs/tables.md` lists.
pub fn next_mend(dice: &mut Dice, catalog: &Catalog) -> Option<String> {
    let Some(published) = &catalog.publication else { return Some(publication(dice, catalog)) };
    if published.is_narrowed {
        return Some(PUBLISH_ALL.into());
    }
    if published.is_via_root && catalog.major == 14 {
        return Some("ALTER PUBLICATION watchd SET (publish_via_partition_root = false)".into());
    }
    let mend_any = |relation: &Relation| {
        let name = &relation.name;
        let parent = catalog.parent(relation).filter(|_| relation.is_partition);
        let listing = relation.listing.as_ref();
        let is_narrowed = listing.is_some_and(|it| it.has_filter || it.columns.is_some());
        let is_watched = WATCHED.contains(&name.as_str());
        let needs_listing = match catalog.major {
            14 => is_watched || relation.is_partition,
            _ => is_watched,
        };
        Some(match parent {
            Some(parent) if relation.is_detaching => {
                format!("ALTER TABLE {} DETACH PARTITION {name} FINALIZE", parent.name)
            }
            Some(parent) if is_watched => {
                format!("ALTER TABLE {} DETACH PARTITION {name}", parent.name)
            }
            Some(_) if is_narrowed && !published.is_via_root => {
                format!("ALTER PUBLICATION watchd DROP TABLE ONLY {name}")
            }
            None if relation.primary_key.is_none() => {
                format!("ALTER TABLE {name} ADD PRIMARY KEY (id)")
            }
            _ if relation.is_unlogged => format!("ALTER TABLE {name} SET LOGGED"),
            _ if relation.identity == 'n'
                || relation.identity == 'i' && relation.is_partitioned =>
            {
                format!("ALTER TABLE {name} REPLICA IDENTITY DEFAULT")
            }
            _ if needs_listing && !published.has(relation) => {
                format!("ALTER PUBLICATION watchd ADD TABLE ONLY {name}")
            }
            _ => return None,
        })
    };
    let missing = WATCHED.into_iter().find(|name| catalog.named(name).is_none());
    let restore = |name| match catalog.named(&format!("other.{name}")) {
        Some(moved) => format!("ALTER TABLE {} SET SCHEMA public", moved.name),
        None => create(name),
    };
    missing.map(restore).or_else(|| catalog.relations.iter().find_map(mend_any))
}
