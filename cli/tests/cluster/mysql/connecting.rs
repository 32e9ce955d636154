//! `doctor`, grants and TLS.

use std::process::Output;

use tokio::process::Command;
use watchd_jepsen::free_address;

use super::{Rig, TABLE_T, mysql_with};
use crate::support::{WATCHD, assert_refused};

async fn watchd(arguments: &[&str]) -> Output {
    let mut command = Command::new(WATCHD);
    command.args(arguments).env("WATCHD_ENDPOINT", free_address()).env("WATCHD_TIMEOUT", "1ms");
    command.output().await.unwrap()
}

#[tokio::test]
async fn the_sql_that_doctor_prints_is_all_that_a_default_server_needs() {
    let dir = tempfile::tempdir().unwrap();
    let path = |file: &str| dir.path().join(file).display().to_string();
    assert!(
        watchd(&["certificate", "issue", "--dir", &path(""), "localhost"]).await.status.success()
    );
    let tls = [
        format!("--ssl-cert={}", path("localhost.crt")),
        format!("--ssl-key={}", path("localhost.key")),
    ];
    let setup = format!(
        "{TABLE_T}; CREATE USER reader IDENTIFIED WITH caching_sha2_password BY 'p@ss:w/d' REQUIRE SSL;
         SET GLOBAL binlog_row_metadata = MINIMAL, GLOBAL gtid_mode = ON_PERMISSIVE;
         SET GLOBAL gtid_mode = OFF_PERMISSIVE; SET GLOBAL gtid_mode = OFF"
    );
    let mysql = mysql_with(&[&tls[0], &tls[1]], &setup).await;
    let url = |host: &str, options: &str| {
        format!("mysql://reader:p@ss:w/d@{host}:{}/shop?{options}", mysql.port())
    };
    let checked = url("localhost", &format!("ssl-mode=VERIFY_IDENTITY&ssl-ca={}", path("ca.crt")));

    let first = watchd(&["doctor", "--mysql", &checked]).await;
    let advice = String::from_utf8(first.stdout).unwrap();
    assert!(!first.status.success() && !advice.contains("p@ss"), "{advice}");
    for statement in advice.lines().filter(|line| line.starts_with("    ")) {
        mysql.sql(statement).await.unwrap();
    }
    let authority = format!("ssl-ca={}", path("ca.crt"));
    for (url, works) in [
        (checked.clone(), true),
        (url("127.0.0.1", ""), true),
        (url("127.0.0.1", &authority), true),
        (url("127.0.0.1", &format!("ssl-mode=VERIFY_IDENTITY&{authority}")), false),
        (url("localhost", "ssl-mode=VERIFY_IDENTITY"), false),
        (url("localhost", &format!("ssl-ca={}", mysql.data_dir().join("ca.pem").display())), false),
        (url("localhost", "ssl-mode=DISABLED"), false),
    ] {
        let output = watchd(&["doctor", "--mysql", &url]).await;
        assert_eq!(
            output.status.success(),
            works,
            "{url}: {}",
            String::from_utf8_lossy(&output.stdout)
        );
    }
    let wrong = watchd(&[
        "node",
        "--data-dir",
        &path("node"),
        "--listen",
        &free_address(),
        "--mysql",
        &checked.replace("p@ss", "wrong"),
    ])
    .await;
    assert!(!assert_refused(wrong, &["Access denied"]).contains("wrong"));

    let mut rig = Rig::start_on(mysql, &checked).await;
    rig.cheap("UPDATE t SET n = 0; ALTER TABLE t ADD c int", 1).await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn doctor_warns_when_the_cluster_needs_binlogs_that_are_about_to_expire() {
    let mut rig = Rig::start(TABLE_T).await;
    let url = rig.cluster.mysql().url();
    let doctor = async |rig: &Rig| {
        String::from_utf8(
            rig.cluster
                .succeed(&[
                    "doctor",
                    "--mysql",
                    &url,
                    "--endpoint",
                    &rig.cluster.coordinators[0].address,
                ])
                .await
                .unwrap(),
        )
        .unwrap()
    };
    assert!(!doctor(&rig).await.contains("warning"));
    rig.cluster.nodes[0].terminate().await.unwrap();
    let old = "SET original_commit_timestamp = (unix_timestamp() - 20 * 86400) * 1000000; UPDATE t SET n = 1";
    rig.cluster.sql(old).await.unwrap();
    let advice = doctor(&rig).await;
    assert!(advice.contains("the cluster needs binlogs that are 17280"), "{advice}");
}
