//! A consumer that has seen more of the source than any node which is left.

use watchd_jepsen::{Cluster, Layout};

use crate::continuity::copy_directory;
use crate::sinks::{catch_up, sqlite};
use crate::support::*;

/// Has a consumer read a commit that only one node sees, and that no checkpoint has. That node is
/// then down for good. With `is_restored` the source loses the commit, and else it only restarts.
async fn resume_ahead_of_the_cluster(is_restored: bool, later_writes: usize) -> Vec<String> {
    let layout = Layout { nodes: 2, ..Layout::default() };
    let mut cluster: Cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let reader = cluster.status().await.unwrap()["source"]["reader"].clone();
    let other = cluster.nodes.iter().position(|node| reader != node.name).unwrap();
    cluster.nodes[other].kill();
    cluster.coordinators[0].kill();
    let disk = cluster.postgres.data_dir().to_owned();
    let backups = tempfile::tempdir().unwrap();
    let copy = backups.path().join("copy");
    // The idle server is copied as it runs. A reader whose lease has lapsed would not follow a restart.
    cluster.sql("CHECKPOINT").await.unwrap();
    copy_directory(&disk, &copy);
    cluster.sql("INSERT INTO t VALUES (50, 'seen by one node')").await.unwrap();
    consumer.catch_up(&cluster, "t").await;
    assert_eq!((consumer.take_reasons().len(), consumer.rows().len()), (0, 41));

    cluster.kill_members();
    cluster.postgres.stop().await.unwrap();
    if is_restored {
        copy_directory(&copy, &disk);
    }
    cluster.postgres.resume().await.unwrap();
    for _ in 0..later_writes {
        cluster.sql("UPDATE t SET v = md5(v) WHERE id > 20").await.unwrap();
    }
    cluster.coordinators[0].start().unwrap();
    cluster.nodes[other].start().unwrap();
    consumer.check_t(&cluster).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_restore_is_noticed_while_the_source_is_behind_the_cursor() {
    assert_eq!(resume_ahead_of_the_cluster(true, 0).await, ["history_forked"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_is_noticed_once_the_source_has_overtaken_the_cursor() {
    assert_eq!(resume_ahead_of_the_cluster(true, 20).await, ["history_forked"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sync_is_not_at_its_goal_by_commits_that_were_lost() {
    let layout = Layout { nodes: 1, ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let dir = tempfile::tempdir().unwrap();
    let target = dir.path().join("copy.db");
    let sync = format!("sync t --into sqlite:{}", target.display());
    catch_up(&cluster, &sync).await;
    cluster.kill_members();
    cluster.postgres.stop().await.unwrap();
    // The members' disks go back too, so that only the cursor is left to tell.
    let members = cluster.nodes.iter().chain(&cluster.coordinators).map(|it| it.data_dir.clone());
    let disks = Vec::from_iter(members.chain([cluster.postgres.data_dir().to_owned()]));
    let copies =
        || disks.iter().enumerate().map(|(n, disk)| (disk, dir.path().join(n.to_string())));
    copies().for_each(|(disk, copy)| copy_directory(disk, &copy));
    cluster.postgres.resume().await.unwrap();
    cluster.sql("INSERT INTO t SELECT generate_series(100, 2099)").await.unwrap();
    cluster.start_members().unwrap();
    catch_up(&cluster, &sync).await;
    let count = || sqlite(&target, "SELECT count(*) || '' FROM t");
    assert_eq!(count(), ["2040"]);

    cluster.kill_members();
    cluster.postgres.stop().await.unwrap();
    copies().for_each(|(disk, copy)| copy_directory(&copy, disk));
    cluster.postgres.resume().await.unwrap();
    cluster.start_members().unwrap();
    catch_up(&cluster, &sync).await;
    assert_eq!(count(), ["40"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_that_lost_nothing_is_no_resync() {
    assert_eq!(resume_ahead_of_the_cluster(false, 1).await, NO_RESYNC);
}
