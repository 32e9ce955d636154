//! An update is no message, whatever it does to the key, and an insert always is one.

use super::receiver::{Post, Receiver};
use crate::sinks::{catch_up, refused, small_cluster, words};
use crate::support::major;

const OUTBOXES: &str = "
    CREATE TABLE plain (id int PRIMARY KEY, payload jsonb);

    CREATE TABLE by_state (id int, done bool DEFAULT false, payload jsonb, done_at timestamptz,
      PRIMARY KEY (done, id)) PARTITION BY LIST (done);
    CREATE TABLE open PARTITION OF by_state FOR VALUES IN (false) PARTITION BY HASH (id);
    CREATE TABLE open_0 PARTITION OF open FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE open_1 PARTITION OF open FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    CREATE TABLE closed PARTITION OF by_state FOR VALUES IN (true);

    CREATE TABLE by_day (id serial, day int, payload jsonb, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
    CREATE TABLE early PARTITION OF by_day FOR VALUES FROM (0) TO (10);
    CREATE TABLE late PARTITION OF by_day FOR VALUES FROM (10) TO (20);

    CREATE TABLE reused (id int, day int, payload jsonb, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
    CREATE TABLE reused_early PARTITION OF reused FOR VALUES FROM (0) TO (10);
    CREATE TABLE reused_late PARTITION OF reused FOR VALUES FROM (10) TO (20);

    CREATE PUBLICATION watchd FOR ALL TABLES";

/// Each table's transactions, and the payloads that they must send.
const CASES: [(&str, &[&str], &[u64]); 4] = [
    (
        "plain",
        &[
            "INSERT INTO plain VALUES (1, '1'); UPDATE plain SET id = 2",
            "UPDATE plain SET id = 3, payload = '9'",
            "ALTER TABLE plain REPLICA IDENTITY FULL; UPDATE plain SET id = 4",
            "DELETE FROM plain; INSERT INTO plain VALUES (4, '9')",
            "DELETE FROM plain; INSERT INTO plain VALUES (5, '9'); DELETE FROM plain",
        ],
        &[1, 9, 9],
    ),
    (
        "by_state",
        &[
            "INSERT INTO by_state VALUES (1, false, '1'), (2, false, '2')",
            "UPDATE by_state SET done = true, done_at = now()",
            "UPDATE by_state SET id = id + 10",
            "INSERT INTO by_state VALUES (3, false, '3'); UPDATE by_state SET done = NOT done",
            // With the key that a move would give, but another message.
            "DELETE FROM by_state WHERE id = 3; INSERT INTO by_state VALUES (3, false, '4')",
            "DELETE FROM by_state WHERE id = 3; INSERT INTO by_state VALUES (3, false, '4')",
            "DELETE FROM by_state WHERE id = 3; INSERT INTO by_state VALUES (1, false, '4')",
            "DELETE FROM by_state WHERE id = 1",
            "INSERT INTO by_state VALUES (1, true, '4')",
        ],
        &[1, 2, 3, 4, 4, 4, 4],
    ),
    (
        "by_day",
        &[
            "INSERT INTO by_day (day, payload) VALUES (1, '1')",
            "UPDATE by_day SET day = 2",
            "UPDATE by_day SET day = 12",
            "DELETE FROM by_day; INSERT INTO by_day (day, payload) VALUES (1, '1')",
        ],
        &[1, 1],
    ),
    (
        "reused",
        &[
            "INSERT INTO reused VALUES (1, 9, '1')",
            "DELETE FROM reused; INSERT INTO reused VALUES (1, 10, '1')",
        ],
        &[1, 1],
    ),
];

async fn check_cases(options: &str) {
    let cluster = small_cluster(&format!("{OUTBOXES} {options}"), 1).await;
    let store = format!("sqlite:{}", cluster.root().join("relay.db").display());
    let archive = format!("archive plain by_state by_day reused --into {store}");
    catch_up(&cluster, &archive).await;
    let sent = |posts: Vec<Post>| Vec::from_iter(posts.into_iter().map(|post| post.body));
    for (table, transactions, expected) in CASES {
        let receiver = Receiver::start().await;
        let into = format!("--into http://{}", receiver.address);
        let line = format!("relay {table} {into} --cursor-store {store}");
        catch_up(&cluster, &line).await;
        for sql in transactions {
            cluster.sql(sql).await.unwrap();
        }
        catch_up(&cluster, &line).await;
        let posts = receiver.take();
        assert_eq!(Vec::from_iter(posts.iter().map(Post::payload)), expected, "{table}");

        catch_up(&cluster, &archive).await;
        let replay = format!("replay {table} --archive {store} {into}");
        cluster.succeed(&words(&replay)).await.unwrap();
        assert_eq!(sent(receiver.take()), sent(posts), "{table}");
    }

    // So many that the reader cuts the transaction into pieces.
    let receiver = Receiver::start().await;
    let many = "DELETE FROM by_state; INSERT INTO by_state SELECT n, false, \
                to_jsonb(repeat('x', 1000)) FROM generate_series(1, 700) n";
    let line = format!(
        "relay by_state --name many --into http://{} --cursor-store {store}",
        receiver.address
    );
    cluster.sql(many).await.unwrap();
    catch_up(&cluster, &line).await;
    cluster.sql("UPDATE by_state SET done = true").await.unwrap();
    catch_up(&cluster, &line).await;
    assert_eq!(receiver.take().len(), 700);
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_change_of_key_or_partition_is_no_message_and_an_insert_always_is() {
    check_cases("").await;
    // Version 14's tables are refused with this option.
    if major() >= 15 {
        check_cases("WITH (publish_via_partition_root)").await;
    }
}

#[tokio::test]
async fn the_first_rows_are_each_sent_once_while_the_table_changes() {
    let rows = "INSERT INTO plain SELECT n, to_jsonb(n) FROM generate_series(1, 5) n";
    let cluster = small_cluster(&format!("{OUTBOXES}; {rows}"), 1).await;
    let receiver = Receiver::start().await;
    let store = format!("sqlite:{}", cluster.root().join("relay.db").display());
    let line = format!("relay plain --into http://{} --cursor-store {store}", receiver.address);
    receiver.reject(&[2]);
    refused(&cluster, &line, &["400", r#"key ["2"]"#]).await;

    // A sent row goes above the rest, an unsent one below them, and a new one to an unsent one's key.
    let shuffle = "UPDATE plain SET id = 9 WHERE id = 1; UPDATE plain SET id = 0 WHERE id = 3;
                   INSERT INTO plain VALUES (6, '6'); UPDATE plain SET id = 3 WHERE id = 6";
    cluster.sql(shuffle).await.unwrap();
    receiver.reject(&[4]);
    refused(&cluster, &line, &["400", r#"key ["4"]"#]).await;
    assert_eq!(receiver.take_payloads(), [1, 2, 3]);

    receiver.reject(&[]);
    cluster.sql("DELETE FROM plain WHERE id = 4").await.unwrap();
    refused(&cluster, &line, &["have been deleted", "--on-gap continue"]).await;
    catch_up(&cluster, &format!("{line} --on-gap continue")).await;
    assert_eq!(receiver.take_payloads(), [5, 6]);
}
