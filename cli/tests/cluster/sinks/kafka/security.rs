//! TLS and SASL.

use watchd_jepsen::{Kafka, KafkaSetup, free_address};

use crate::sinks::{Certificates, catch_up, refused, small_cluster};
use crate::support::TABLE_T;

const PASSWORD: &str = "s3cret/@";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn each_mechanism_logs_in_and_a_mistake_names_its_fix() {
    let cluster = small_cluster(TABLE_T, 1).await;
    let Certificates { ca, cert, key } = Certificates::write(cluster.root());
    let bundle = format!("{key}.bundle");
    std::fs::write(&bundle, [&key, &cert].map(|it| std::fs::read_to_string(it).unwrap()).concat())
        .unwrap();
    let [sasl, mutual] = [free_address(), free_address()];
    let module = "org.apache.kafka.common.security";
    let settings = format!(
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
         listener.name.sasl.plain.sasl.jaas.config={module}.plain.PlainLoginModule required user_app=\"{PASSWORD}\";
         listener.name.sasl.scram-sha-256.sasl.jaas.config={module}.scram.ScramLoginModule required;
         listener.name.sasl.scram-sha-512.sasl.jaas.config={module}.scram.ScramLoginModule required;
         ssl.keystore.type=PEM\nssl.keystore.location={bundle}\nssl.truststore.type=PEM\nssl.truststore.location={ca}
         listener.name.mutual.ssl.client.auth=required"
    );
    let scram = [256, 512].map(|bits| format!("SCRAM-SHA-{bits}=[name=app,password={PASSWORD}]"));
    let setup = KafkaSetup {
        listeners: &[["SASL", "SASL_SSL", &sasl, &sasl], ["MUTUAL", "SSL", &mutual, &mutual]],
        settings: &settings,
        format: &["--add-scram", &scram[0], "--add-scram", &scram[1]],
        ..Default::default()
    };
    let kafka = Kafka::start(setup).await.unwrap();

    let login = format!("kafkas://app:s3cret%2F%40@{sasl}?ca={ca}");
    let urls = [
        login.clone(),
        format!("{login}&sasl=plain"),
        format!("{login}&sasl=scram-sha-256"),
        format!("kafkas://{mutual}?ca={ca}&cert={cert}&key={key}"),
    ];
    for (id, url) in (1000..).zip(&urls) {
        cluster.sql(&format!("INSERT INTO t (id) VALUES ({id})")).await.unwrap();
        catch_up(&cluster, &format!("sync t --into {url} --name t")).await;
        let last = kafka.records("watchd.public.t").await.unwrap().pop().unwrap();
        assert!(last.key_str().unwrap().contains(&id.to_string()));
    }
    for (url, fix) in [
        (format!("kafkas://app:s3cret@{sasl}?ca={ca}"), "USER:PASSWORD@"),
        (format!("kafkas://app:s3cret%2F%40@{sasl}"), "ca="),
        (format!("kafka://app:s3cret%2F%40@{sasl}"), "kafkas://"),
        (format!("kafka://app:s3cret@{sasl}?ca={ca}"), "kafkas://"),
    ] {
        let error =
            refused(&cluster, &format!("sync t --into {url} --until now --timeout 2s"), &[fix])
                .await;
        assert!(!error.contains("s3cret"), "{error}");
    }
}
