//! Promotions, restores and purged binlogs.

use std::path::Path;

use serde_json::Value;
use watchd_jepsen::mysql::ScratchMysql;
use watchd_jepsen::{Cluster, Layout, eventually};

use super::{Rig, TABLE_T, mysql_with};
use crate::support::WATCHD;

/// Also returns the replica.
async fn replicated() -> (Rig, ScratchMysql) {
    let primary = mysql_with(&[], TABLE_T).await;
    let replica = primary.replica().await.unwrap();
    let url = format!("mysql://root@{},{}/shop", replica.address(), primary.address());
    (Rig::start_on(primary, &url).await, replica)
}

/// Afterwards `replica` is the old primary, which is down.
async fn fail_over(rig: &mut Rig, replica: &mut ScratchMysql) {
    rig.cluster.mysql_mut().crash().await.unwrap();
    replica.promote().await.unwrap();
    std::mem::swap(rig.cluster.mysql_mut(), replica);
}

/// Afterwards `replica` is the old primary, which is read-only and follows nobody.
async fn switch_over(rig: &mut Rig, replica: &mut ScratchMysql) {
    rig.cluster.sql("SET GLOBAL super_read_only = ON").await.unwrap();
    replica.catch_up_with(rig.cluster.mysql()).await.unwrap();
    replica.promote().await.unwrap();
    std::mem::swap(rig.cluster.mysql_mut(), replica);
}

#[tokio::test]
async fn a_promotion_keeps_the_history_unless_it_loses_commits() {
    let (mut rig, mut other) = replicated().await;
    rig.cheap("UPDATE t SET n = 10", 0).await;
    other.catch_up_with(rig.cluster.mysql()).await.unwrap();
    let before = rig.client.barrier().await.unwrap();
    fail_over(&mut rig, &mut other).await;
    rig.cheap("UPDATE t SET n = 11", 0).await;
    assert!(rig.client.barrier().await.unwrap() > before);

    other.resume().await.unwrap();
    other.follow(rig.cluster.mysql()).await.unwrap();
    other.catch_up_with(rig.cluster.mysql()).await.unwrap();
    other.sql("STOP REPLICA IO_THREAD").await.unwrap();
    rig.cheap("UPDATE t SET v = 'lost' WHERE id = 1", 0).await;
    fail_over(&mut rig, &mut other).await;
    // The new primary has as many commits as the old, but other ones.
    let cost = rig.step("UPDATE t SET v = 'kept' WHERE id = 2").await;
    assert_eq!((cost.repairs, cost.resyncs), (vec!["history_forked"], vec![]));
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_write_to_the_replica_is_not_applied_out_of_its_order() {
    let (mut rig, mut other) = replicated().await;
    let errant = "SET GLOBAL super_read_only = OFF; UPDATE t SET v = 'errant' WHERE id = 1";
    other.sql(errant).await.unwrap();
    rig.cheap("UPDATE t SET v = 'later' WHERE id = 1", 0).await;
    other.catch_up_with(rig.cluster.mysql()).await.unwrap();
    fail_over(&mut rig, &mut other).await;
    rig.step("UPDATE t SET n = 0 WHERE id = 2").await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn purged_binlogs_an_import_and_a_restore_are_repairs() {
    let mut rig = Rig::start(TABLE_T).await;
    let purge = async |rig: &Rig| {
        rig.cluster.sql("FLUSH BINARY LOGS").await.unwrap();
        // A file is kept while a stream has it open, even one whose reader has gone.
        let is_purged = async || {
            let newest: String = rig.cluster.mysql().value("SHOW BINARY LOG STATUS").await.unwrap();
            rig.cluster.sql(&format!("PURGE BINARY LOGS TO '{newest}'")).await.ok()?;
            (rig.cluster.mysql().value::<String>("SHOW BINARY LOGS").await.unwrap() == newest)
                .then_some(())
        };
        eventually("the binlogs are purged", is_purged).await.unwrap();
    };
    rig.cheap("UPDATE t SET n = 1", 0).await;
    rig.cluster.nodes[0].terminate().await.unwrap();
    rig.cluster.sql("UPDATE t SET n = 2").await.unwrap();
    purge(&rig).await;
    rig.cluster.start_members().unwrap();
    assert_eq!(rig.step("").await.repairs, ["slot_lost"]);

    let import = "SET sql_log_bin = 0; UPDATE t SET n = 3; SET GLOBAL gtid_purged = '+3e11fa47-71ca-11e1-9e33-c80aa9429562:1-9'";
    rig.cluster.sql(import).await.unwrap();
    assert_eq!(rig.step("").await.repairs, ["slot_lost"]);

    let data = rig.cluster.mysql().data_dir().to_owned();
    let backup = data.with_extension("backup");
    rig.cluster.mysql_mut().stop().await.unwrap();
    assert!(
        std::process::Command::new("cp")
            .arg("-a")
            .args([&data, &backup])
            .status()
            .unwrap()
            .success()
    );
    rig.cluster.mysql_mut().resume().await.unwrap();
    rig.cheap("UPDATE t SET v = 'lost'", 0).await;
    rig.cluster.nodes[0].terminate().await.unwrap();
    rig.cluster.mysql_mut().stop().await.unwrap();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&backup, &data).unwrap();
    rig.cluster.mysql_mut().resume().await.unwrap();
    // It gets the GTID of the commit that was lost.
    rig.cluster.sql("UPDATE t SET n = 4").await.unwrap();
    rig.cluster.start_members().unwrap();
    assert_eq!(rig.step("").await.repairs, ["history_forked"]);
}

#[tokio::test]
async fn attaching_again_goes_on_from_the_binlog() {
    let mut rig = Rig::start(TABLE_T).await;
    rig.cheap("UPDATE t SET n = 1", 0).await;
    let before = rig.client.barrier().await.unwrap();
    rig.cluster.succeed(&["source", "detach"]).await.unwrap();
    rig.cluster.sql("DELETE FROM t WHERE id = 1").await.unwrap();
    rig.cluster.succeed(&["source", "attach"]).await.unwrap();
    rig.cheap("UPDATE t SET n = 2", 0).await;
    assert!(rig.client.barrier().await.unwrap() > before);
    assert!(!rig.client.link().topology().source.as_ref().unwrap().may_end);
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_listed_server_that_never_answers_does_not_cost_the_reader_its_role() {
    let primary = mysql_with(&[], TABLE_T).await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("mysql://root@{},{}/shop", silent.local_addr().unwrap(), primary.address());
    let layout = Layout { nodes: 2, ..Layout::default() };
    let cluster = Cluster::start_on(Path::new(WATCHD), primary, &url, layout).unwrap();
    let client = cluster.client().await.unwrap();
    let reader = async || client.link().topology().reader.clone();
    let first = eventually("there is a reader", reader).await.unwrap();

    client.barrier().await.unwrap();
    assert_eq!(reader().await, Some(first));
}

/// The cluster's place in the binlog is then still before the first of them.
#[tokio::test]
async fn switchovers_in_quick_succession_keep_the_history() {
    let (mut rig, mut other) = replicated().await;
    for round in 0..4 {
        rig.cheap(&format!("UPDATE t SET n = {round}"), 0).await;
        switch_over(&mut rig, &mut other).await;
        // As the manual says: otherwise watchd may read the new primary's commits from the old one.
        rig.client.barrier().await.unwrap();
        other.follow(rig.cluster.mysql()).await.unwrap();
    }
    rig.cheap("UPDATE t SET n = 10", 0).await;
}

/// Otherwise a quick switchover back would take the two logs for the same.
#[tokio::test]
#[ignore = "long: make test-long"]
async fn what_a_replica_ran_after_a_write_of_its_own_does_not_count_as_shared() {
    let (mut rig, mut other) = replicated().await;
    let shared: String = rig.cluster.mysql().value("SELECT @@gtid_executed").await.unwrap();
    other.catch_up_with(rig.cluster.mysql()).await.unwrap();
    let token = |rig: &Rig| {
        let source = rig.client.link().topology().source.clone().unwrap();
        serde_json::from_slice::<Value>(&source.resume_token).unwrap()
    };
    let first = token(&rig)["server"].clone();
    rig.cluster.nodes[0].terminate().await.unwrap();
    let errant = "SET GLOBAL super_read_only = OFF; UPDATE t SET v = 'errant' WHERE id = 1";
    other.sql(errant).await.unwrap();
    rig.cluster.sql("UPDATE t SET v = 'later' WHERE id = 1").await.unwrap();
    switch_over(&mut rig, &mut other).await;
    rig.cluster.start_members().unwrap();
    rig.cheap("UPDATE t SET n = 0 WHERE id = 2", 0).await;

    let has_moved = async || Some(token(&rig)).filter(|it| it["server"] != first);
    assert_eq!(eventually("the token has moved", has_moved).await.unwrap()["joined"], shared);
}
