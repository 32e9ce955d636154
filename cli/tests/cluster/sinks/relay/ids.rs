//! Messages that differ never share an id, since JetStream would drop the second.

use serde_json::json;
use watchd_jepsen::Nats;

use super::{GAP, await_count, logged, payloads, stored};
use crate::sinks::{catch_up, small_cluster, words};

const TWO_OUTBOXES: &str = "
    CREATE TABLE one (id bigserial PRIMARY KEY, subject text, payload jsonb, audit jsonb);
    CREATE TABLE two (LIKE one INCLUDING INDEXES);
    ALTER TABLE two ALTER id ADD GENERATED ALWAYS AS IDENTITY;
    CREATE PUBLICATION watchd FOR TABLE one, two";

fn fill(table: &str, subject: &str) -> String {
    format!(
        "INSERT INTO {table} (subject, payload, audit)
         SELECT '{subject}', to_jsonb(n), to_jsonb(n + 100) FROM generate_series(1, 10) n;"
    )
}

#[tokio::test]
async fn outboxes_relays_and_databases_share_a_stream_and_lose_nothing() {
    let (cluster, other) =
        tokio::join!(small_cluster(TWO_OUTBOXES, 1), small_cluster(TWO_OUTBOXES, 1));
    let nats = Nats::start().await.unwrap();
    let hour: u64 = 3_600_000_000_000;
    let config = json!({ "name": "a", "subjects": ["a.>"], "duplicate_window": hour });
    nats.call("STREAM.CREATE.a", config).await.unwrap();
    let into = format!("--into {}", nats.url());
    let by_id = format!("{into} --id-column id");
    let archive = format!("sqlite:{}", cluster.root().join("log.db").display());
    let mut total = 0;
    let mut assert_gained = async |count: u64| {
        total += count;
        assert_eq!(nats.count("a").await.unwrap(), total);
    };

    // All four tables have the same rows.
    for cluster in [&cluster, &other] {
        cluster.sql(&[fill("one", "a.x"), fill("two", "a.x")].concat()).await.unwrap();
    }
    catch_up(&cluster, &format!("archive one --into {archive}")).await;
    for (cluster, line) in [
        (&cluster, format!("relay one {by_id}")),
        (&cluster, format!("relay two {by_id}")),
        (&other, format!("relay one {by_id} --name other")),
        (&cluster, format!("relay two {into} --name plain")),
        (&other, format!("relay two {into} --name other-plain")),
        (&cluster, format!("relay two {into} --name audit --payload-column audit")),
    ] {
        catch_up(cluster, &line).await;
        assert_gained(10).await;
    }
    assert!(stored(&nats, "a").await[2].0.contains("Watchd-Id: 3\r\n"));

    // Two relays make different messages of the same inserts.
    cluster.sql(&fill("two", "a.x")).await.unwrap();
    for flags in ["--name plain", "--name audit --payload-column audit"] {
        catch_up(&cluster, &format!("relay two {into} {flags}")).await;
        assert_gained(10).await;
    }

    // The ids start again: with other messages, and then with those of a row and of an insert.
    for (subject, is_noticed) in [("a.y", false), ("a.x", true), ("a.y", true)] {
        let again = format!("TRUNCATE one RESTART IDENTITY; {}", fill("one", subject));
        cluster.sql(&again).await.unwrap();
        let log = logged(&cluster, &format!("relay one {by_id}")).await;
        assert_eq!(log.contains("Use each value once"), is_noticed, "{log}");
        assert_gained(10).await;
    }

    // True repeats are dropped: those of a replay, and the table's rows after a gap.
    catch_up(&cluster, &format!("archive one --into {archive}")).await;
    cluster.succeed(&words(&format!("replay --archive {archive} {by_id}"))).await.unwrap();
    assert_gained(0).await;
    cluster.sql(GAP).await.unwrap();
    let log = logged(&cluster, &format!("relay one {by_id} --on-gap continue")).await;
    assert!(log.contains("already had 10"), "{log}");
    assert_gained(0).await;

    // With no id column, the ten inserts that remain come again as rows, and then keep those ids.
    for count in [10, 0] {
        cluster.sql(GAP).await.unwrap();
        catch_up(&cluster, &format!("relay two {into} --name plain --on-gap continue")).await;
        assert_gained(count).await;
    }

    // An old server checks a stored expectation again in each stream that copies the message.
    let filtered = json!({ "name": "a", "filter_subject": "a.y" });
    nats.call("STREAM.CREATE.sourced", json!({ "name": "sourced", "sources": [filtered] }))
        .await
        .unwrap();
    await_count(&nats, "sourced", 20).await;
    assert_eq!(payloads(&nats, "sourced").await, Vec::from_iter((1..=10).chain(1..=10)));
}
