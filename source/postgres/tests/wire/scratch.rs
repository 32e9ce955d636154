use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use tokio_postgres::NoTls;
use watchd_postgres::scratch::ScratchPostgres;

use crate::support::{TIMEOUT, execute};

#[tokio::test]
async fn a_server_survives_a_crash_and_leaves_nothing_when_dropped() {
    let mut server = ScratchPostgres::start(&[("cluster_name", "it's")]).await.unwrap();
    execute(&server, "CREATE TABLE t AS SELECT current_setting('cluster_name')").await;
    server.crash().await.unwrap();
    server.resume().await.unwrap();
    assert!(server.log().contains("automatic recovery"));
    assert_eq!(
        server.command("psql").arg("-XAtc").arg("TABLE t").output().unwrap().stdout,
        b"it's\n"
    );

    let client = server.client().await.unwrap();
    let dir = server.socket_dir().to_owned();
    drop(server);
    assert!(client.batch_execute("SELECT").await.is_err());
    assert!(!dir.exists());
}

#[tokio::test]
async fn a_server_that_cannot_start_shows_its_log() {
    let error = ScratchPostgres::start(&[("no_such_setting", "1")]).await.err().unwrap();
    assert!(error.to_string().contains("no_such_setting"), "{error}");
}

/// Runs itself again as the owner of a server, and kills that process.
#[tokio::test]
async fn a_server_does_not_outlive_a_killed_owner() {
    const AS_OWNER: &str = "WATCHD_TEST_AS_OWNER";
    if std::env::var_os(AS_OWNER).is_some() {
        let server = ScratchPostgres::start(&[]).await.unwrap();
        eprintln!("{} {}", server.url(), server.socket_dir().display());
        let _ = tokio::io::stdin().read_u8().await;
        return;
    }
    let mut owner = Command::new(std::env::current_exe().unwrap())
        .args(["a_server_does_not_outlive_a_killed_owner", "--nocapture"])
        .env(AS_OWNER, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(owner.stderr.take().unwrap()).lines();
    let line = lines.next_line().await.unwrap().unwrap();
    let (url, dir) = line.split_once(' ').map(|(url, dir)| (url, PathBuf::from(dir))).unwrap();
    let (_client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();

    owner.kill().await.unwrap();
    let gone = async {
        connection.await.unwrap_err();
        while dir.exists() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TIMEOUT, gone).await.unwrap();
}
