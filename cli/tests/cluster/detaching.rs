//! The source's life: new passwords, upgrades, and leaving it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::IgnoredAny;
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_postgres::scratch::ScratchPostgres;
use watchd_sdk::{Error, Fresh, Options};

use crate::support::*;

async fn count(cluster: &Cluster, rows: &str) -> usize {
    cluster
        .postgres
        .client()
        .await
        .unwrap()
        .query(&format!("SELECT FROM {rows}"), &[])
        .await
        .unwrap()
        .len()
}

async fn start(postgres: ScratchPostgres, url: &str, node_flags: &[&str]) -> (Cluster, PathBuf) {
    let file = postgres.socket_dir().join("url");
    fs::write(&file, format!("{url}\n")).unwrap();
    let source = format!("file:{}", file.display());
    let layout = Layout { nodes: 2, node_flags, ..Layout::default() };
    let cluster = Cluster::start_on(Path::new(WATCHD), postgres, &source, layout).unwrap();
    cluster.settled().await.unwrap();
    (cluster, file)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_rotated_password_needs_no_restart_and_costs_no_resync() {
    let setup = format!(
        "{TABLE_T}; CREATE ROLE app LOGIN REPLICATION PASSWORD 'hunter1'; GRANT SELECT ON t TO app"
    );
    let mut postgres = postgres_with(&[], &setup).await;
    postgres.stop().await.unwrap();
    let rules = "host all app 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n";
    fs::write(postgres.data_dir().join("pg_hba.conf"), rules).unwrap();
    postgres.resume().await.unwrap();
    let port = postgres.port();
    let url = |password| format!("postgres://app:{password}@127.0.0.1:{port}/postgres");
    let (mut cluster, file) = start(postgres, &url("hunter1"), &[]).await;
    let mut consumer = Consumer::of_t(&cluster).await;

    cluster.sql("ALTER ROLE app PASSWORD 'hunter2'").await.unwrap();
    cluster
        .sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'")
        .await
        .unwrap();
    cluster.sql("UPDATE t SET v = 'while locked out'").await.unwrap();
    let locked_out = async || {
        let problem = cluster.status().await.ok()?["source"]["problem"].to_string();
        problem.contains("password authentication failed").then_some(())
    };
    eventually("the status names the password", locked_out).await.unwrap();
    // One that restarts meanwhile still has its rows to serve.
    cluster.nodes[0].kill();
    cluster.nodes[0].start().unwrap();
    cluster.settled().await.unwrap();

    fs::write(file, url("hunter2")).unwrap();
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);

    cluster.sql("ALTER ROLE app NOLOGIN").await.unwrap();
    let detach = cluster.run(&["source", "detach", "--timeout", "3s"]).await.unwrap();
    assert_refused(detach, &["drop the slot", "goes on trying"]);
    assert_eq!(cluster.status().await.unwrap()["source"]["detached"], false);
    cluster.nodes[0].kill();
    cluster.sql("ALTER ROLE app LOGIN").await.unwrap();
    cluster.lines(&["source", "detach"]).await.unwrap();
    assert_eq!(count(&cluster, "pg_replication_slots").await, 0);
    assert!(cluster.nodes.iter().all(|node| !node.log().contains("hunter")));
}

/// To the version in `WATCHD_PG_UPGRADE_BIN`, or else to a new cluster of the same one.
fn upgrade(old: &ScratchPostgres) -> (PathBuf, PathBuf) {
    let old_bin = ScratchPostgres::bin_dir().unwrap();
    let bin = std::env::var_os("WATCHD_PG_UPGRADE_BIN").map_or(old_bin.clone(), PathBuf::from);
    let data = old.socket_dir().join("upgraded");
    let run = |command: &mut std::process::Command| {
        let output = command.env_remove("PGHOST").env_remove("PGPORT").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let control = run(old.command("pg_controldata").arg(old.data_dir()));
    let has_checksums =
        control.lines().any(|line| line.contains("checksum version") && !line.ends_with(" 0"));
    let mut initdb = old.command(bin.join("initdb"));
    run(initdb.args(["-E", "UTF8", "--locale=C", "-U", "postgres", "--no-sync"]).arg(&data));
    let mut checksums = old.command(bin.join("pg_checksums"));
    // It fails if they are as asked already.
    checksums
        .args([if has_checksums { "--enable" } else { "--disable" }, "--no-sync"])
        .arg(&data)
        .output()
        .unwrap();
    let mut pg_upgrade = old.command(bin.join("pg_upgrade"));
    run(pg_upgrade
        .arg("-b")
        .arg(old_bin)
        .arg("-B")
        .arg(&bin)
        .arg("-d")
        .arg(old.data_dir())
        .arg("-D")
        .arg(&data));
    (bin, data)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_detached_cluster_stays_away_says_so_and_comes_back_after_pg_upgrade() {
    let postgres = postgres_with(&[("log_connections", "on"), ("fsync", "off")], TABLE_T).await;
    let url = postgres.url();
    let (mut cluster, _) = start(postgres, &url, &["--on-history-loss", "halt"]).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let options = Options::default().read_timeout(Duration::from_secs(1));
    let view =
        options.connect(&cluster.endpoints()).await.unwrap().view::<IgnoredAny>("t").await.unwrap();

    for _ in 0..3 {
        cluster.lines(&["source", "detach"]).await.unwrap();
        cluster.lines(&["source", "attach"]).await.unwrap();
        assert_eq!(consumer.check_t(&cluster).await, ["slot_lost"]);
    }

    // A seed that waits for an open transaction has a slot and sessions of its own.
    let writer = cluster.postgres.client().await.unwrap();
    writer.batch_execute("BEGIN; UPDATE t SET v = 'open' WHERE id = 1").await.unwrap();
    cluster
        .sql("CREATE TABLE u (id int PRIMARY KEY); ALTER PUBLICATION watchd ADD TABLE u")
        .await
        .unwrap();
    let seeds = "pg_replication_slots WHERE temporary";
    eventually("a seed waits", async || (count(&cluster, seeds).await > 0).then_some(()))
        .await
        .unwrap();
    cluster.lines(&["source", "detach"]).await.unwrap();
    assert_eq!(count(&cluster, "pg_replication_slots WHERE NOT temporary").await, 0);
    let sessions = "pg_stat_activity WHERE application_name LIKE 'watchd%'";
    eventually("watchd has no session", async || {
        (count(&cluster, sessions).await == 0).then_some(())
    })
    .await
    .unwrap();
    assert_eq!(count(&cluster, "pg_replication_slots").await, 0);
    writer.batch_execute("ROLLBACK; DROP TABLE u").await.unwrap();
    let logins =
        |cluster: &Cluster| cluster.postgres.log().matches("application_name=watchd").count();
    let before = logins(&cluster);
    cluster.kill_members();
    cluster.start_members().unwrap();
    for node in &cluster.nodes {
        eventually("it has joined", async || node.is_ready().await.then_some(())).await.unwrap();
    }
    cluster.sql("DELETE FROM t WHERE id > 30").await.unwrap();
    let stale = view.read(Fresh::Within(Duration::from_secs(1))).await.err();
    assert!(matches!(&stale, Some(Error::Stale(why)) if why.contains("detached")), "{stale:?}");
    assert_refused(
        cluster.run(&["scan", "t", "--timeout", "1s"]).await.unwrap(),
        &["source attach"],
    );
    assert_eq!(cluster.status().await.unwrap()["source"]["detached"], true);
    cluster.lines(&["source", "detach"]).await.unwrap();
    assert!(before > 0 && logins(&cluster) == before);

    cluster.lines(&["source", "attach"]).await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, ["slot_lost"]);

    cluster.lines(&["source", "detach"]).await.unwrap();
    cluster.postgres.stop().await.unwrap();
    let ((bin, data), old) = (upgrade(&cluster.postgres), cluster.postgres.data_dir());
    fs::copy(old.join("postgresql.conf"), data.join("postgresql.conf")).unwrap();
    fs::remove_dir_all(old).unwrap();
    fs::rename(data, old).unwrap();
    cluster.postgres.use_programs_in(bin);
    cluster.postgres.resume().await.unwrap();
    cluster.sql("DELETE FROM t WHERE id > 20").await.unwrap();
    cluster.lines(&["source", "attach"]).await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, ["source_replaced"]);
    let fresh =
        eventually("the view is proved again", async || view.read(Fresh::Linearizable).await.ok());
    assert_eq!(fresh.await.unwrap().value.iter().count(), 20);
}
