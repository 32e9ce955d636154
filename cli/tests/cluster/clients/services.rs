//! The example services, as replicas of one cache group.

use std::collections::BTreeSet;

use serde_json::Value;
use watchd_jepsen::{Process, eventually, free_address};

use super::*;
use crate::support::*;

const SERVICES: [[&str; 2]; 2] =
    [["python", "examples/python/service.py"], ["node", "build/examples/node/service.js"]];

/// The tenants that let Ada open the ledger, asked of one replica.
async fn allowing(replica: &Process) -> BTreeSet<usize> {
    let url = format!("http://{}/tenants/[1-100]/check?user=ada&resource=ledger", replica.address);
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "--write-out", "\n", &url]);
    let printed = String::from_utf8(curl.output().await.unwrap().stdout).unwrap();
    let lines = Vec::from_iter(printed.lines().filter(|line| !line.is_empty()));
    assert_eq!(lines.len(), 100, "{printed}{}", replica.log());
    let is_allowed = |line: &str| {
        let decision: Value = serde_json::from_str(line).expect(line);
        assert!(decision["epoch"].is_u64(), "{decision}");
        decision["allowed"] == true
    };
    (1..).zip(lines).filter(|(_, line)| is_allowed(line)).map(|(tenant, _)| tenant).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_in_each_language_forward_to_each_other_and_leave_warm() {
    let cluster = cluster_with(&shipped("examples/authz/schema.sql")).await;
    let tools = in_repository("scripts/client-tools");
    let mut replicas = SERVICES.map(|[program, path]| {
        let arguments = vec![program.into(), in_repository(path).display().to_string()];
        let mut replica =
            Process::new(&tools, cluster.root(), program, free_address(), arguments).diskless();
        replica.set_variable("WATCHD_ENDPOINT", &cluster.endpoints());
        replica
    });
    let start = async |replica: &mut Process| {
        replica.start().unwrap();
        eventually("it is ready", async || replica.is_ready().await.then_some(())).await.unwrap();
    };
    for replica in &mut replicas {
        start(replica).await;
    }
    let mut allowed = BTreeSet::from_iter(1..=100);
    for at in 0..replicas.len() {
        let mut others = Vec::from_iter(&mut replicas);
        let leaving = others.remove(at);
        assert_eq!(allowing(leaving).await, allowed);
        let (ended, meanwhile) = tokio::join!(leaving.terminate(), allowing(others[0]));
        ended.unwrap();
        assert_eq!(meanwhile, allowed);
        start(leaving).await;

        let tenant = allowed.pop_last().unwrap();
        cluster.sql(&format!("DELETE FROM memberships WHERE tenant = {tenant}")).await.unwrap();
        let is_revoked = async || (allowing(leaving).await == allowed).then_some(());
        eventually("the revocation takes effect", is_revoked).await.unwrap();
    }
}
