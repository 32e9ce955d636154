//! Three replicas as processes, on a real cluster. It needs `watchd` built beside `authz`.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use axum::body::{Body, to_bytes};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;
use tokio::sync::RwLock;
use watchd_jepsen::{Cluster, Layout, Process, eventually, free_address};
use watchd_postgres::scratch::ScratchPostgres;

const AUTHZ: &str = env!("CARGO_BIN_EXE_authz");

/// Each statement that PostgreSQL has logged.
fn statements(log: &str) -> Vec<String> {
    let entries = log.split("LOG:  ").filter(|entry| {
        entry.starts_with("statement: ")
            || entry.starts_with("execute ")
            || entry.starts_with("received replication")
    });
    let text = |entry: &str| {
        let lines = entry.split_once(": ").unwrap().1.lines().enumerate();
        Vec::from_iter(
            lines
                .take_while(|(index, line)| *index == 0 || line.starts_with('\t'))
                .map(|(_, line)| line.trim()),
        )
        .join(" ")
    };
    entries.map(text).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_under_load_fails_no_request_and_reads_no_table() {
    let postgres =
        ScratchPostgres::start(&[("log_statement", "all"), ("log_replication_commands", "on")])
            .await
            .unwrap();
    let sql = postgres.client().await.unwrap();
    sql.batch_execute(concat!("SET log_statement = none;", include_str!("../schema.sql")))
        .await
        .unwrap();
    let cluster =
        Cluster::start(&Path::new(AUTHZ).with_file_name("watchd"), postgres, Layout::default())
            .unwrap();
    cluster.settled().await.unwrap();

    let root = tempfile::tempdir().unwrap();
    let replica = |name| {
        Process::new(
            Path::new(AUTHZ),
            root.path(),
            name,
            free_address(),
            vec!["--endpoint".into(), cluster.endpoints()],
        )
        .diskless()
    };
    let mut replicas = ["a", "b", "c"].map(replica);
    let start = async |replica: &mut Process| {
        replica.start().unwrap();
        eventually("it is ready", async || replica.is_ready().await.then_some(())).await.unwrap();
    };
    for replica in &mut replicas {
        start(replica).await;
    }
    // As a load balancer does, it sends nothing to a replica that is about to stop.
    let in_service =
        RwLock::new(BTreeSet::from_iter(replicas.iter().map(|replica| replica.address.clone())));
    let done = AtomicBool::new(false);
    let answered = AtomicUsize::new(0);
    let http = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build_http::<Body>();

    let load = async |resource: &str, allowed: bool| {
        while !done.load(Ordering::Relaxed) {
            let turn = answered.fetch_add(1, Ordering::Relaxed);
            let addresses = in_service.read().await;
            let address = addresses.iter().nth(turn % addresses.len()).unwrap();
            let tenant = 1 + turn * 7 % 100;
            let uri =
                format!("http://{address}/tenants/{tenant}/check?user=ada&resource={resource}");
            let (head, body) = http.get(uri.parse().unwrap()).await.unwrap().into_parts();
            let body = to_bytes(Body::new(body), usize::MAX).await.unwrap();
            assert!(head.status.is_success(), "{uri}: {} {body:?}", head.status);
            let decision: Value = serde_json::from_slice(&body).unwrap();
            assert!(
                decision["allowed"] == allowed && decision["epoch"].is_u64(),
                "{uri}: {decision}"
            );
        }
    };
    // Ada and the report are never in one group at once.
    let write = async {
        for statement in [
            "INSERT INTO memberships (tenant, user_name, group_name) SELECT tenant, 'ada', 'audit' FROM generate_series(1, 100) tenant",
            "DELETE FROM memberships WHERE group_name = 'audit'",
            "INSERT INTO permissions (tenant, group_name, resource) SELECT tenant, 'audit', 'report' FROM generate_series(1, 100) tenant",
            "DELETE FROM permissions WHERE group_name = 'audit'",
        ].iter().cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
            sql.batch_execute(statement).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    let some_requests = async || {
        let goal = answered.load(Ordering::Relaxed) + 200;
        eventually("requests are answered", async || {
            (answered.load(Ordering::Relaxed) > goal).then_some(())
        })
        .await
        .unwrap();
    };
    let logged_before = cluster.postgres.log().len();
    let restart = async {
        for replica in &mut replicas {
            some_requests().await;
            in_service.write().await.remove(&replica.address);
            assert!(replica.terminate().await.unwrap().success(), "{}", replica.log());
            start(replica).await;
            in_service.write().await.insert(replica.address.clone());
        }
        some_requests().await;
        done.store(true, Ordering::Relaxed);
    };
    tokio::join!(
        load("ledger", true),
        load("ledger", true),
        load("report", false),
        load("report", false),
        write,
        restart
    );

    let statements = statements(&cluster.postgres.log()[logged_before..]);
    let is_barrier = |text: &&String| text.contains("pg_logical_emit_message");
    // The checks of the catalog, and the reader's looks at its slot and at which server its URL leads to.
    let is_upkeep = |text: &&String| {
        [
            "pg_class",
            "pg_publication",
            "pg_current_snapshot()",
            "pg_replication_slots",
            "pg_is_in_recovery()",
            "SELECT oid FROM pg_database",
            "IDENTIFY_SYSTEM",
        ]
        .iter()
        .any(|mark| text.contains(mark))
    };
    let others =
        BTreeSet::from_iter(statements.iter().filter(|text| !is_barrier(text) && !is_upkeep(text)));
    assert!(statements.iter().any(|text| is_barrier(&text)) && others.is_empty(), "{others:#?}");
    assert!(
        statements
            .iter()
            .all(|text| !text.contains("memberships") && !text.contains("permissions"))
    );
}
