//! The outbox that relays publish, and the transactions that write to it.

use std::ops::Range;

use rand::RngExt;
use rand::rngs::StdRng;
use tokio_postgres::Client;

pub const OUTBOX: &str = "outbox";
pub const SUBJECT: &str = "outbox.written";
/// Two, so that the order of commits is not that of keys.
pub const WRITERS: usize = 2;
/// A relay may send one message at a time, and must still catch up after each fault.
pub const THINK_MILLIS: Range<u64> = 100..500;
/// The rows that a relay finds at its first start.
const BACKLOG_ROWS: u32 = 20;

fn insert(rows: u32) -> String {
    format!("INSERT INTO {OUTBOX} SELECT FROM generate_series(1, {rows})")
}

/// To be called once the oracle has begun.
pub async fn create(postgres: &Client) -> anyhow::Result<()> {
    let create = format!(
        "CREATE TABLE {OUTBOX} (id bigserial PRIMARY KEY, subject text DEFAULT '{SUBJECT}', \
           payload text DEFAULT gen_random_uuid(), key text); \
         ALTER PUBLICATION watchd ADD TABLE {OUTBOX}"
    );
    postgres.batch_execute(&create).await?;
    Ok(postgres.batch_execute(&insert(BACKLOG_ROWS)).await?)
}

/// DDL that leaves every insert published: two alters, a rewrite and a change of type.
pub fn migration(column: &str) -> [String; 4] {
    let add = format!("ADD {column} int NOT NULL DEFAULT 1");
    let rewrite = format!("ALTER {column} TYPE int USING {column} + 1");
    let retype = format!("ALTER {column} TYPE bigint");
    [add, rewrite, retype, format!("DROP {column}")].map(|it| format!("ALTER TABLE {OUTBOX} {it}"))
}

/// Each has an insert, so that no batch of a relay is without a message to lose.
pub fn transaction(random: &mut StdRng) -> String {
    let rows = if random.random_bool(0.02) { 15 } else { random.random_range(1..=2) };
    let last = format!("id = currval('{OUTBOX}_id_seq')");
    // None of these is a message.
    let then = match random.random_range(0..10) {
        0..5 => format!("DELETE FROM {OUTBOX} WHERE {last}"),
        5 => format!("UPDATE {OUTBOX} SET key = 'changed' WHERE {last}"),
        6 => format!("UPDATE {OUTBOX} SET id = -id WHERE {last}"),
        7 => format!("SAVEPOINT s; {}; ROLLBACK TO s", insert(1)),
        _ => String::new(),
    };
    let end = if random.random_bool(0.1) { "ROLLBACK" } else { "COMMIT" };
    format!("BEGIN; {}; {then}; {end}", insert(rows))
}
