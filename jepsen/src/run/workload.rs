//! The tables, and the statements that fill them.

use std::ops::Range;

use tokio_postgres::Client;

pub const TABLES: [&str; 3] = ["t0", "t1", "t2"];
pub const KEYS: Range<i64> = 0..1200;
/// With a kilobyte in each, they overflow a node's batch of 512 KiB.
pub const LARGE_ROWS: i64 = 600;
pub const HOT_KEY_STEP: usize = 50;
pub const TENANT_COLUMN: &str = "tenant";
const FLOOD_TRANSACTIONS: usize = 30;

pub async fn create_tables(postgres: &Client) -> anyhow::Result<()> {
    for table in TABLES {
        let columns = "id bigint PRIMARY KEY, stamp bigint NOT NULL, pad text NOT NULL";
        postgres.batch_execute(&format!("CREATE TABLE {table} ({columns})")).await?;
    }
    let publish = format!("CREATE PUBLICATION watchd FOR TABLE {}", TABLES.join(", "));
    Ok(postgres.batch_execute(&publish).await?)
}

/// Every new row gets a random tenant. Tenants are numbered as the hot keys are, which caches read.
pub async fn add_tenants(postgres: &Client) -> anyhow::Result<()> {
    let any = format!("floor(random() * {}) * {HOT_KEY_STEP}", hot_keys().count());
    for table in TABLES {
        let add = format!("ALTER TABLE {table} ADD {TENANT_COLUMN} bigint DEFAULT {any}");
        postgres.batch_execute(&add).await?;
    }
    Ok(())
}

pub fn hot_keys() -> impl Iterator<Item = i64> {
    KEYS.step_by(HOT_KEY_STEP)
}

/// Gives an empty table every second key.
pub fn fill(table: &str) -> String {
    format!(
        "INSERT INTO {table} SELECT id, 0, 'x' FROM generate_series({}, {}, 2) id",
        KEYS.start,
        KEYS.end - 1
    )
}

pub async fn fill_tables(postgres: &Client) -> anyhow::Result<()> {
    for table in TABLES {
        postgres.batch_execute(&format!("{}; ANALYZE {table}", fill(table))).await?;
    }
    Ok(())
}

/// Large transactions, each after a delete from every range.
pub fn flood() -> impl Iterator<Item = String> {
    (0..FLOOD_TRANSACTIONS).flat_map(|turn| {
        let table = TABLES[turn % TABLES.len()];
        let first = turn as i64 % 2 * LARGE_ROWS;
        [
            format!("DELETE FROM {table} WHERE id % 97 = {turn}"),
            upsert(table, first..first + LARGE_ROWS, turn as u32, 32),
        ]
    })
}

/// Each is streamed before its end. They lock their tables first, so that no deadlock undoes them.
pub fn imports(turn: u32) -> [String; 3] {
    let [first, second, third] =
        [0, 1, 2].map(|next| TABLES[(turn as usize + next) % TABLES.len()]);
    let begin = |tables: &str| format!("BEGIN; LOCK {tables} IN EXCLUSIVE MODE");
    let all = |table, stamp| upsert(table, KEYS, turn * 10 + stamp, 40);
    // The other writers' commits flush the WAL meanwhile, so the stream gets to it before the rollback.
    let linger = "SELECT pg_sleep(0.3)";
    let undone = |work: String| format!("SAVEPOINT s; {work}; {linger}; ROLLBACK TO s");
    // PostgreSQL reads this one back from its disk, and then does not report its rollback.
    let large_value = format!(
        "INSERT INTO {third} SELECT -1, 0, string_agg(md5(n::text), '') FROM generate_series(1, 300000) n"
    );
    let script = |statements: &[&str]| statements.join("; ");
    [
        script(&[&begin(first), &all(first, 1), linger, "ROLLBACK"]),
        script(&[&begin(third), &undone(large_value), &upsert(third, 0..3, turn, 1), "COMMIT"]),
        script(&[
            &begin(&format!("{first}, {second}")),
            &all(first, 2),
            &undone(all(second, 3)),
            &format!("DELETE FROM {first} WHERE id % 3 = 0"),
            &all(second, 4),
            "COMMIT",
        ]),
    ]
}

pub fn upsert(table: &str, keys: Range<i64>, stamp: u32, pad_hashes: u32) -> String {
    let first = keys.start;
    let last = keys.end - 1;
    format!(
        "INSERT INTO {table} SELECT id, {stamp}, repeat(md5((id + {stamp})::text), {pad_hashes}) \
         FROM generate_series({first}::bigint, {last}) id \
         ON CONFLICT (id) DO UPDATE SET stamp = excluded.stamp, pad = excluded.pad"
    )
}
