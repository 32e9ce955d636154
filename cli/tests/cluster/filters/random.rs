//! Filtered watches and scans against the same SELECT, at every version of a random history.

use std::collections::BTreeSet;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use watchd_jepsen::Cluster;
use watchd_sdk::{Client, Fresh, Selection, Watch};

use super::USERS;
use crate::patched::{Cost, Patched};
use crate::support::*;

struct Case {
    selection: Selection,
    query: &'static str,
    copy: Patched,
    watch: Watch,
    cost: Cost,
    /// Of the last progress. A step that writes nothing brings no other.
    version: Option<watchd_sdk::Version>,
}

fn cases(client: &Client) -> Vec<Case> {
    let users = || Selection::table("users");
    let case = |(selection, query): (Selection, _)| {
        let copy = Patched::default();
        let watch = copy.watch(client, selection.clone());
        Case { selection, query, copy, watch, cost: Cost::default(), version: None }
    };
    let cases = [
        (users().where_eq("tenant_id", 1), "* FROM users WHERE tenant_id = 1"),
        (
            users().where_in("tenant_id", [0, 2]).where_null("tenant_id").columns(["email"]),
            "id, email FROM users WHERE tenant_id IN (0, 2) OR tenant_id IS NULL",
        ),
        (
            users()
                .where_in("email", ["", "a", "a'"])
                .where_in("tenant_id", [1, 3])
                .start(5)
                .end(45),
            "* FROM users WHERE email IN ('', 'a', 'a''') AND tenant_id IN (1, 3) AND id BETWEEN 5 AND 44",
        ),
        (
            users().where_in("id", [1, 21, 48]).columns(["big"]),
            "id, big FROM users WHERE id IN (1, 21, 48)",
        ),
    ];
    cases.map(case).into()
}

/// A key never changes with a large value, which would be a repair.
fn random_statement(random: &mut StdRng) -> String {
    let id = random.random_range(1..=50);
    let tenant = ["0", "1", "1", "2", "3", "NULL"][random.random_range(0..6)];
    let email = ["''", "'a'", "'a'''", "'b'", "NULL"][random.random_range(0..5)];
    match random.random_range(0..7) {
        0 => format!("DELETE FROM users WHERE id = {id}"),
        1 => format!("UPDATE users SET email = {email} WHERE id % 7 = {id} % 7"),
        2 => format!("UPDATE users SET tenant_id = {tenant} WHERE id % 10 = {id} % 10"),
        3 => format!("UPDATE users SET tenant_id = (tenant_id + 1) % 4 WHERE id > {id}"),
        4 => format!(
            "UPDATE users SET id = {id} WHERE id = 51 - {id} AND big IS NULL AND {id} NOT IN (SELECT id FROM users)"
        ),
        _ => format!(
            "INSERT INTO users (id, tenant_id, email) VALUES ({id}, {tenant}, {email})
             ON CONFLICT (id) DO UPDATE SET tenant_id = excluded.tenant_id, email = excluded.email"
        ),
    }
}

impl Case {
    /// The source has had one transaction at most since the last call.
    async fn check(&mut self, client: &Client, sql: &tokio_postgres::Client, step: &str) {
        let before = self.copy.rows();
        let now = select(sql, &format!("SELECT {} ORDER BY id", self.query)).await;
        let barrier = client.barrier().await.unwrap();
        let scan = client.scan_with(self.selection.clone(), Fresh::AtLeast(barrier));
        let mut scan = scan.await.unwrap();
        let mut scanned = Vec::new();
        while let Some(row) = scan.next().await.unwrap() {
            scanned.push(Value::from_iter(row.columns()));
        }
        assert_eq!(scanned, now, "the scan of {} after {step}", self.query);
        let now = sorted(now);
        while self.version < Some(barrier) {
            self.version = Some(self.copy.next_progress(&mut self.watch, &mut self.cost).await);
            let rows = self.copy.rows();
            assert!(rows == before || rows == now, "{} within {step}: {rows:?}", self.query);
        }
        assert_eq!(self.copy.rows(), now, "the watch of {} after {step}", self.query);
    }
}

async fn disturb(cluster: &mut Cluster, what: &str) {
    match what {
        "kill" => cluster.nodes[0].kill(),
        "start" => cluster.nodes[0].start().unwrap(),
        _ if what.starts_with(char::is_lowercase) => {
            cluster.succeed(&Vec::from_iter(what.split(' '))).await.unwrap();
        }
        sql => cluster.sql(sql).await.unwrap(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn watches_and_scans_equal_the_select_with_and_without_an_index() {
    let mut cluster = cluster_with(USERS).await;
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let seed = std::env::var("WATCHD_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = StdRng::seed_from_u64(seed);
    let mut cases = cases(&client);
    let mut away = Patched::of(&client, cases[0].selection.clone()).await;
    let move_to_first = format!("range move users 35 {}", cluster.nodes[0].name);
    let disturbances = [
        "SELECT",
        "index add users tenant_id",
        "ALTER TABLE users ADD n int DEFAULT 7",
        "range split users 15",
        "ALTER TABLE users ALTER tenant_id TYPE bigint USING (tenant_id + 1) % 4",
        &move_to_first,
        "index add users email",
        "kill",
        "start",
        "ALTER TABLE users REPLICA IDENTITY FULL",
        "index drop users tenant_id",
        "TRUNCATE users; INSERT INTO users SELECT id, id % 4, 'a' FROM generate_series(1, 40) id",
    ];
    for disturbance in disturbances {
        disturb(&mut cluster, disturbance).await;
        let mut step = disturbance.to_owned();
        for round in 0..=5 {
            if round > 0 {
                let count = random.random_range(1..=4);
                step = Vec::from_iter((0..count).map(|_| random_statement(&mut random))).join("; ");
                sql.batch_execute(&step).await.unwrap();
            }
            let step = format!("{step} (seed {seed}, after {disturbance})");
            join_all(cases.iter_mut().map(|case| case.check(&client, &sql, &step))).await;
        }
    }
    let costs = cases.iter().map(|case| (case.cost.resyncs.len(), case.cost.alters));
    assert_eq!(Vec::from_iter(costs), [(1, 1), (1, 0), (1, 1), (1, 0)]);
    assert_eq!(BTreeSet::from_iter(&cases[0].cost.repairs), [&"schema_changed"].into());
    assert_eq!(away.catch_up(&client, cases[0].selection.clone()).await.resyncs, NO_RESYNC);
    assert_eq!(away.rows(), cases[0].copy.rows());

    // Another column takes the name, and every row is in tenant 1 with no event.
    let swap =
        "ALTER TABLE users RENAME tenant_id TO was; ALTER TABLE users ADD tenant_id int DEFAULT 1";
    for step in [swap, "UPDATE users SET tenant_id = 2 WHERE id < 9"] {
        cluster.sql(step).await.unwrap();
        join_all(cases.iter_mut().map(|case| case.check(&client, &sql, step))).await;
    }
    assert_eq!(Vec::from_iter(cases.iter().map(|case| case.cost.resyncs.len())), [2, 2, 2, 1]);
}
