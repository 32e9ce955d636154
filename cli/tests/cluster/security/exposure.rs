//! What errors tell, what their advice would expose, and what a web page can reach.

use std::path::Path;

use tokio::process::Command;
use watchd_jepsen::{Process, eventually, free_address};

use super::rotation::noticed;
use super::site::{Site, watchd_in};
use crate::support::*;

/// All that a token is told of a table, over HTTP and by the command line, once that has `words`.
async fn told(site: &Site, token: &str, table: &str, words: &str) -> String {
    let path = format!("/v1/scan?table={table}&prefix=4");
    let over_http = async || {
        Some(site.get(site.node(), &path, Some(token)).await.1).filter(|body| body.contains(words))
    };
    let over_http = eventually(words, over_http).await.unwrap();
    let scan = site.run(&format!("scan {table} --prefix 4 --tls-ca ca.crt"), Some(token)).await;
    over_http + &assert_refused(scan, &[words])
}

pub async fn of_other_tenants(site: &mut Site) {
    let line = "token add four --tokens tokens.toml --read orders --prefix tenant=4";
    let add = async || watchd_in(site.dir.path(), line).await;
    let secret = noticed(site, "tokens.toml again", add).await;
    site.secrets.insert("four", secret);
    let orders = "
        CREATE TABLE orders (tenant int PRIMARY KEY) PARTITION BY LIST (tenant);
        CREATE TABLE orders_of_acme PARTITION OF orders FOR VALUES IN (5);
        ALTER TABLE orders_of_acme REPLICA IDENTITY NOTHING;
        ALTER PUBLICATION watchd ADD TABLE orders";
    site.cluster.sql(orders).await.unwrap();
    told(site, "admin", "orders", "orders_of_acme").await;
    let to_tenant = told(site, "four", "orders", "is not told why").await;
    assert!(!to_tenant.contains("acme"), "{to_tenant}");

    // A seed waits for this transaction, and says so to those who may know.
    let blocker = site.cluster.postgres.client().await.unwrap();
    blocker.batch_execute("BEGIN; SELECT pg_current_xact_id()").await.unwrap();
    let mend = "DROP TABLE orders; CREATE TABLE orders (tenant int PRIMARY KEY);
                ALTER PUBLICATION watchd ADD TABLE orders";
    site.cluster.sql(mend).await.unwrap();
    let scan = async |token| {
        let output = site.run("scan orders --prefix 4 --timeout 1s --tls-ca ca.crt", Some(token));
        String::from_utf8(output.await.stderr).unwrap()
    };
    let blocked = async || scan("admin").await.contains("PostgreSQL pid").then_some(());
    eventually("the seed is blocked", blocked).await.unwrap();
    let path = "/v1/scan?table=orders&prefix=4&timeout=1s";
    for to_tenant in [scan("four").await, site.get(site.node(), path, Some("four")).await.1] {
        assert!(to_tenant.contains("not told why") && !to_tenant.contains("pid"), "{to_tenant}");
    }
}

pub async fn of_columns_after_a_cascade(site: &Site) {
    // Column lists came with version 15.
    if major() < 15 {
        return;
    }
    let users = "
        CREATE TABLE users (id int PRIMARY KEY, legacy text, password_hash text);
        INSERT INTO users VALUES (4, 'old', 'hunter2');
        ALTER PUBLICATION watchd ADD TABLE users (id, legacy);
        ALTER TABLE users DROP COLUMN legacy CASCADE";
    site.cluster.sql(users).await.unwrap();
    let advice = told(site, "admin", "users", "CASCADE").await;
    let sql = advice.rsplit_once("run: ").unwrap().1;
    assert!(site.cluster.sql(sql).await.is_err(), "it must not run as it stands: {sql}");
    site.cluster
        .sql(&sql.replace("columns_to_serve", "id").replace("rows_to_serve", "true"))
        .await
        .unwrap();
    let served = async || {
        let (status, body) = site.get(site.node(), "/v1/scan?table=users", Some("admin")).await;
        (status == 200).then_some(body)
    };
    assert_eq!(eventually("it is served", served).await.unwrap().trim(), r#"{"id":4}"#);
}

#[tokio::test]
async fn a_site_that_resolves_to_loopback_reads_nothing_from_an_open_member() {
    let root = tempfile::tempdir().unwrap();
    let arguments = vec!["coordinator".into()];
    let mut member = Process::new(Path::new(WATCHD), root.path(), "c", free_address(), arguments);
    for (is_allowed, expected) in [("false", [false, true, true]), ("true", [true; 3])] {
        member.set_variable("WATCHD_ALLOW_UNAUTHENTICATED", is_allowed);
        member.start().unwrap();
        eventually("it is ready", async || member.is_ready().await.then_some(())).await.unwrap();
        for (host, expected) in
            ["localhost.site.test:1", "localhost:1", "[::1]:1"].iter().zip(expected)
        {
            let mut curl = Command::new("curl");
            curl.args(["--fail", "--noproxy", "*", "--header", &format!("Host: {host}")]);
            let answer = curl.arg(format!("http://{}/metrics", member.address)).output().await;
            assert_eq!(answer.unwrap().status.success(), expected, "{host}");
        }
        member.kill();
    }
}
