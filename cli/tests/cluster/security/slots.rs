//! A cluster leaves alone a slot that it did not make.

use std::fs;

use watchd_jepsen::{Layout, eventually, free_address};

use crate::support::*;

const FLAG: &str = "--take-over-slot";

#[tokio::test(flavor = "multi_thread")]
async fn a_new_cluster_takes_an_idle_slot_only_when_told_to() {
    let layout = Layout { nodes: 1, coordinator_flags: &["--copies", "1"], ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let sql = cluster.postgres.client().await.unwrap();
    let idle_slot = async || {
        let query = "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE NOT active";
        select(&sql, query).await.pop()
    };
    cluster.kill_members();
    cluster.sql("UPDATE t SET v = 'unread'").await.unwrap();
    let before = eventually("the slot is idle", idle_slot).await.unwrap();

    let url = cluster.postgres.url();
    let dev_dir = cluster.root().join("dev");
    for flags in [["--slot", "watchd_postgres"], ["--data-dir", dev_dir.to_str().unwrap()]] {
        let address = free_address();
        let dev = ["dev", "--postgres", &url, "--listen", &address];
        assert_refused(cluster.run(&[&dev[..], &flags].concat()).await.unwrap(), &[FLAG]);
    }
    fs::remove_dir_all(&cluster.coordinators[0].data_dir).unwrap();
    cluster.start_members().unwrap();
    let refused = async || cluster.status().await.ok()?.to_string().contains(FLAG).then_some(());
    eventually("the status names the flag", refused).await.unwrap();
    assert_eq!(idle_slot().await, Some(before));

    cluster.nodes[0].kill();
    cluster.nodes[0].set_variable("WATCHD_TAKE_OVER_SLOT", "true");
    cluster.start_members().unwrap();
    cluster.settled().await.unwrap();
    let mut consumer = Consumer::of_t(&cluster).await;

    cluster.kill_members();
    cluster.nodes[0].set_variable("WATCHD_TAKE_OVER_SLOT", "false");
    cluster.sql("UPDATE t SET v = 'its own'").await.unwrap();
    cluster.start_members().unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);

    // Having read the database gives it no right to a slot that another has made since.
    cluster.succeed(&["source", "detach"]).await.unwrap();
    cluster
        .sql("SELECT pg_create_logical_replication_slot('watchd_postgres', 'pgoutput')")
        .await
        .unwrap();
    cluster.sql("UPDATE t SET v = 'unread again'").await.unwrap();
    let before = idle_slot().await;
    assert_refused(cluster.run(&["source", "attach", "--timeout", "3s"]).await.unwrap(), &[FLAG]);
    assert!(before.is_some() && idle_slot().await == before);
}
