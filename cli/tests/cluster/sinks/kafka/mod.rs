//! `relay`, `sync` and `ingest` against Apache Kafka. They share a broker, which is slow to start.

mod debezium;
mod long_transactions;
mod relay;
mod security;
mod sync;

use watchd_jepsen::{Kafka, KafkaSetup};

use super::{ingest, small_cluster};

#[tokio::test(flavor = "multi_thread")]
async fn messages_come_once_topics_fold_to_their_tables_and_a_log_is_ingested() {
    let setup =
        format!("{}; {}; CREATE PUBLICATION watchd FOR ALL TABLES", relay::OUTBOX, sync::TABLES);
    let settings = "num.partitions=3";
    let (cluster, kafka) = tokio::join!(
        small_cluster(&setup, 1),
        Kafka::start(KafkaSetup { settings, ..Default::default() })
    );
    let kafka = kafka.unwrap();
    tokio::join!(
        relay::steps(&cluster, &kafka),
        sync::steps(&cluster, &kafka),
        ingest::from_kafka(&cluster, &kafka)
    );
}
