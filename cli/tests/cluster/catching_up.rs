//! A backlog that is read through a copy of the slot, and the ways back from that to the stream.

use watchd_jepsen::{Layout, eventually};

use crate::support::*;

const CATCHES_UP: &str = "catches up through a copy of its slot";
const SMALL_COMMITS: usize = 1500;
const PADDED_COMMITS: usize = 700;

/// Each updates one row of `t`, and adds `padding` bytes to the log.
fn commits(count: usize, padding: usize) -> String {
    format!(
        "DO $$ BEGIN FOR i IN 1..{count} LOOP
           UPDATE t SET v = 'é' || i WHERE id = i % 30 + 1;
           PERFORM pg_logical_emit_message(true, 'padding', repeat('x', {padding}));
           SET LOCAL synchronous_commit = off; COMMIT;
         END LOOP; END $$"
    )
}

/// Writes 70 MB and more while the node is down, with `middle` as one more commit of one row.
/// The consumer must get every event once. Gives the node's log.
async fn drain(settings: &[(&str, &str)], middle: &str) -> String {
    let layout = Layout { nodes: 1, ..Layout::default() };
    let mut cluster = settled(postgres_with(settings, TABLE_T).await, layout).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    cluster.nodes[0].kill();

    let spanning = cluster.postgres.client().await.unwrap();
    spanning.batch_execute("BEGIN; UPDATE t SET v = 'spanning' WHERE id = 40").await.unwrap();
    cluster.sql(&commits(SMALL_COMMITS, 0)).await.unwrap();
    cluster.sql(&commits(PADDED_COMMITS / 2, 100_000)).await.unwrap();
    spanning.batch_execute("COMMIT").await.unwrap();
    cluster.sql(middle).await.unwrap();
    cluster.sql(&commits(PADDED_COMMITS / 2, 100_000)).await.unwrap();
    cluster.sql("CHECKPOINT").await.unwrap();

    cluster.start_members().unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
    assert_eq!(consumer.events, SMALL_COMMITS + PADDED_COMMITS + 2);

    cluster.sql("DELETE FROM t WHERE id = 1").await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
    let end = select(&spanning, "SELECT pg_current_wal_lsn() AS lsn").await[0]["lsn"].clone();
    let streams_alone = format!(
        "SELECT FROM pg_replication_slots HAVING bool_and(active AND NOT temporary AND confirmed_flush_lsn >= '{}')",
        end.as_str().unwrap()
    );
    let is_back = async || spanning.query_opt(&streams_alone, &[]).await.unwrap();
    eventually("the slot is streamed and acknowledged, and has no copy", is_back).await.unwrap();
    cluster.nodes[0].log()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_arrives_whole_across_chunks_and_a_new_column() {
    let log = drain(&[], "ALTER TABLE t ADD c text; UPDATE t SET c = 'new' WHERE id = 39").await;
    assert!(log.contains(CATCHES_UP) && !log.contains("not streaming"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_that_is_too_large_for_a_chunk_is_left_to_the_stream() {
    let large = "UPDATE t SET v = 'large' WHERE id = 39;
        SELECT pg_logical_emit_message(true, 'padding', repeat('x', 1000000)) FROM generate_series(1, 70)";
    let log = drain(&[], large).await;
    assert!(log.contains(CATCHES_UP) && !log.contains("not streaming"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_that_cannot_gather_a_chunk_is_streamed_instead() {
    let log = drain(&[("temp_file_limit", "1MB")], "DELETE FROM t WHERE id = 39").await;
    assert_eq!(log.matches(CATCHES_UP).count(), 1, "{log}");
    assert!(log.contains("temp_file_limit"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_slot_that_seeds_need_is_never_taken() {
    let log = drain(&[("max_replication_slots", "2")], "DELETE FROM t WHERE id = 39").await;
    assert!(!log.contains(CATCHES_UP), "{log}");
}
