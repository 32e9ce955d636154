//! A node needs nothing of its source but the contract.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use watchd_coordinator::Policy;
use watchd_net::server::Security;
use watchd_node::Retention;
use watchd_node::reader::ReaderSettings;
use watchd_sdk::{Fresh, TableName};
use watchd_source::memory::{Database, MemorySource};

#[derive(Deserialize)]
struct Row {
    id: u64,
    value: u64,
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// Returns the node's address.
async fn start_cluster(dir: &TempDir, source: MemorySource) -> String {
    let (listener, coordinator) = listen().await;
    let config = watchd_coordinator::Config {
        data_dir: dir.path().join("coordinator"),
        advertise: coordinator.clone(),
        peers: Vec::new(),
        policy: Policy::default(),
        security: Security::local(),
    };
    tokio::spawn(watchd_coordinator::run(config, listener, CancellationToken::new()));
    let (listener, node) = listen().await;
    let config = watchd_node::Config {
        indexes: Vec::new(),
        name: None,
        data_dir: dir.path().join("node"),
        advertise: node.clone(),
        link: watchd_node::link_to(vec![coordinator], &Security::local()).unwrap(),
        source: Arc::new(source),
        reader: ReaderSettings { halt_on_history_loss: false },
        retention: Retention {
            bytes_max: u64::MAX,
            age_max: Duration::MAX,
            age_min: Duration::ZERO,
        },
        zone: String::new(),
        stop_timeout: Duration::ZERO,
        security: Security::local(),
        routes: Default::default(),
    };
    tokio::spawn(watchd_node::run(config, listener, CancellationToken::new()));
    node
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_follows_the_source_in_memory_through_ddl_and_a_lost_connection() {
    tokio::join!(follow(false), follow(true));
}

async fn follow(is_slotless: bool) {
    let table = &TableName::new("public", "t");
    let source = MemorySource::default();
    source.with(|database| database.is_slotless = is_slotless);
    source.with(|database| database.alter(table, Some((1, 10))));
    let dir = TempDir::new().unwrap();
    let client = watchd_sdk::connect(&start_cluster(&dir, source.clone()).await).await.unwrap();
    let view = client.view::<Row>("t").await.unwrap();
    let changes: [&(dyn Fn(&mut Database) + Sync); 5] = [
        &|database| database.put(table, 2, 20),
        &|database| database.rewrite(table, None),
        &|database| database.rewrite(table, Some((1, 11))),
        &|database| database.alter(table, Some((3, 30))),
        &|database| {
            database.drop_slot();
            database.put(table, 4, 40);
        },
    ];
    for change in changes {
        let expected = source.with(|database| {
            change(database);
            database.rows(table, database.end()).unwrap()
        });
        let now = view.read(Fresh::Linearizable).await.unwrap();
        assert!(now.value.iter().map(|row| (row.id, row.value)).eq(expected));
    }
}
