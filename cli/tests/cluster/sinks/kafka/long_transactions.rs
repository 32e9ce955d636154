//! A source transaction that outlasts one of Kafka's.

use std::time::Duration;

use watchd_jepsen::{Flow, Impairment, Kafka, KafkaSetup, Proxy, eventually, free_address};

use crate::sinks::{await_state, catch_up, small_cluster, spawn, words};

const ROWS: usize = 300_000;
const SETUP: &str =
    "CREATE TABLE outbox (id int PRIMARY KEY, subject text DEFAULT 'orders', payload int);
    INSERT INTO outbox (id, payload) VALUES (0, 0); CREATE PUBLICATION watchd FOR ALL TABLES";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_sink_that_dies_after_committing_a_part_repeats_and_loses_nothing() {
    let cluster = small_cluster(SETUP, 1).await;
    let behind = free_address();
    let link = Proxy::to(&behind).await.unwrap();
    let listeners = &[["LINKED", "PLAINTEXT", &behind, &link.address]];
    let kafka = Kafka::start(KafkaSetup { listeners, ..Default::default() }).await.unwrap();
    let into = format!("outbox --into kafka://{}", link.address);
    let sinks = [
        ("relay", format!("relay {into} --name relay"), "orders"),
        ("sync", format!("sync {into} --name sync --no-schema"), "watchd.public.outbox"),
    ];
    let mut running = Vec::new();
    for (name, line, topic) in &sinks {
        catch_up(&cluster, line).await;
        let child = spawn(&cluster, line);
        await_state(&cluster, name, "running").await;
        let next = kafka.extent(topic).await.unwrap()[&0].end;
        running.push((child, kafka.consumer(topic, &[(0, next..next)].into()).await.unwrap()));
    }

    // Each of its 37 batches now takes a second or more.
    link.impair(Flow::FromTarget, Impairment::Delay(Duration::from_millis(1200)));
    let insert =
        format!("INSERT INTO outbox (id, payload) SELECT n, n FROM generate_series(1, {ROWS}) n");
    cluster.sql(&insert).await.unwrap();
    for (_, _, topic) in &sinks {
        let has_begun = async || (kafka.extent(topic).await.unwrap()[&0].end > 1000).then_some(());
        eventually("the transaction has begun", has_begun).await.unwrap();
    }
    let kill_after_a_part = running.into_iter().map(async |(mut child, consumer)| {
        let first = async || consumer.poll(Duration::from_millis(50)).await.unwrap().pop();
        _ = eventually("a part is committed", first).await.unwrap();
        child.kill().await.unwrap();
    });
    futures::future::join_all(kill_after_a_part).await;
    link.impair(Flow::FromTarget, Impairment::None);

    for (_, line, topic) in &sinks {
        assert!(
            kafka.extent(topic).await.unwrap()[&0].end < ROWS as i64,
            "{topic} is whole already"
        );
        catch_up(&cluster, line).await;
        assert_eq!(kafka.records(topic).await.unwrap().len(), ROWS + 1, "{topic}");
    }
    let messages = kafka.records("orders").await.unwrap();
    assert!(
        messages.iter().map(|it| it.value_str().unwrap().parse::<usize>().unwrap()).eq(0..=ROWS)
    );
    cluster.succeed(&words(&format!("verify --into {}", kafka.url()))).await.unwrap();
}
