//! The flags and parameters, their errors, and the sinks.

use serde_json::{Value, json};
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_proto::pb;
use watchd_proto::pb::gateway_service_client::GatewayServiceClient;
use watchd_sdk::{Fresh, Selection};

use super::USERS;
use crate::sinks::{catch_up, refused, sqlite};
use crate::support::*;

async fn lines(cluster: &Cluster, line: &str) -> Vec<Value> {
    cluster.lines(&Vec::from_iter(line.split(' '))).await.unwrap()
}

/// The head and the body.
async fn over_http(cluster: &Cluster, target: &str) -> String {
    let url = format!("http://{}/v1/{target}", cluster.nodes[0].address);
    let mut curl = tokio::process::Command::new("curl");
    let output = curl.args(["--silent", "--include", "--noproxy", "*", &url]).output().await;
    String::from_utf8(output.unwrap().stdout).unwrap()
}

async fn reads_and_errors(cluster: &Cluster) {
    let value = "a=b,\"c\" OR 1=1";
    cluster.sql(&format!("UPDATE users SET email = '{value}' WHERE id = 33")).await.unwrap();
    let scan = ["scan", "users", "--where", &format!("email={value}"), "--columns", "tenant_id"];
    let unindexed = cluster.run(&scan).await.unwrap();
    assert_eq!(unindexed.stdout, b"{\"id\":33,\"tenant_id\":1}\n");
    let advice = String::from_utf8(unindexed.stderr).unwrap();
    assert!(advice.contains("watchd index add public.users email"), "{advice}");
    let target = "scan?table=users&where=email=u2&where=email=u3&where=tenant_id=2&columns=email";
    let answer = over_http(cluster, target).await;
    assert!(answer.contains("watchd-missing-index: tenant_id"), "{answer}");
    assert!(answer.ends_with("\r\n{\"id\":2,\"email\":\"u2\"}\n"), "{answer}");
    let absent = over_http(cluster, "get?table=users&key=2&where=tenant_id=3").await;
    assert!(absent.contains("no_row"), "{absent}");

    let gateway = GatewayServiceClient::connect(format!("http://{}", cluster.nodes[0].address));
    let condition =
        pb::selection::Condition { column: "email".into(), values: vec![value.into()], null: true };
    let selection = Some(pb::Selection {
        table: "users".into(),
        r#where: vec![condition],
        ..Default::default()
    });
    let request = pb::ScanRequest { selection, ..Default::default() };
    let mut messages = gateway.await.unwrap().scan(request).await.unwrap().into_inner();
    assert_eq!(messages.message().await.unwrap().unwrap().missing_index, "email");
    let rows = messages.message().await.unwrap().unwrap().signals;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &*row.key[0])), ["33"]);

    cluster.succeed(&["index", "add", "users", "email"]).await.unwrap();
    let indexed = cluster.run(&scan).await.unwrap();
    assert_eq!((indexed.stdout, indexed.stderr), (unindexed.stdout, Vec::new()));

    for (line, words) in [
        ("scan users --where emial=x", &["\"emial\"", "id, tenant_id, email"][..]),
        ("scan users --where tenant_id=x", &["\"x\"", "\"tenant_id\" (integer)"]),
        ("scan users --where tenant_id", &["COLUMN=VALUE"]),
        ("get users 1 --columns nme", &["\"nme\""]),
        ("watch users tenants --where tenant_id=1", &["public.tenants", "\"tenant_id\""]),
        (
            "watch users pairs --prefix 1",
            &["id in public.users", "tenant_id in public.pairs", "--where"],
        ),
        ("sync users --into sqlite:/nonexistent/x --where-null nme", &["\"nme\""]),
        ("index add users nme", &["\"nme\""]),
        ("index drop users big", &["no index"]),
    ] {
        refused(cluster, line, words).await;
    }
    let mixed = over_http(cluster, "watch?table=users&table=pairs&prefix=1").await;
    assert!(mixed.contains("400 Bad Request") && mixed.contains("--where"), "{mixed}");
}

async fn cursors_are_bound_to_their_conditions(cluster: &Cluster) {
    let watch = "watch tenants users --where tenants.id=1 --columns users.email --until now";
    let first = lines(cluster, &format!("{watch} --where users.tenant_id=1")).await;
    assert_eq!(first.iter().filter(|line| line["type"] == "row").count(), 11);
    let watch = format!("{watch} --after {}", first.last().unwrap()["cursor"].as_str().unwrap());
    cluster.sql("UPDATE users SET tenant_id = 3 - tenant_id WHERE id IN (5, 6, 7)").await.unwrap();
    let shown = async |line: &str, fields: [&str; 2]| {
        let mut lines = lines(cluster, line).await;
        lines
            .retain(|line| !["progress", "schema", "row"].map(Value::from).contains(&line["type"]));
        json!(Vec::from_iter(lines.iter().map(|line| fields.map(|field| &line[field]))))
    };
    assert_eq!(
        shown(&format!("{watch} --where users.tenant_id=1 --old"), ["old", "row"]).await,
        json!([[{"id": 5, "email": "u5"}, null], [null, {"id": 6, "email": "u6"}]])
    );
    for other in [format!("{watch} --where users.tenant_id=2"), watch] {
        let resync = json!([["public.users", "selection_widened"], ["public.users", null]]);
        assert_eq!(shown(&other, ["table", "reason"]).await, resync);
    }
}

async fn sinks_keep_their_rows_alone(cluster: &Cluster) {
    let copy = cluster.root().join("copy.db");
    let into = format!("--into sqlite:{}", copy.display());
    let log = format!("sqlite:{}", cluster.root().join("log.db").display());
    let sql = cluster.postgres.client().await.unwrap();
    for (tenant, change) in [
        (1, "SELECT"),
        (1, "UPDATE users SET tenant_id = (tenant_id + 1) % 4 WHERE id < 20"),
        (1, "ALTER TABLE users ADD other int DEFAULT 1; DELETE FROM users WHERE id = 4"),
        (2, "SELECT"),
    ] {
        sql.batch_execute(change).await.unwrap();
        let flags = format!("--where tenant_id={tenant} --columns email");
        catch_up(cluster, &format!("sync users {into} {flags}")).await;
        let source =
            format!("SELECT id || email FROM users WHERE tenant_id = {tenant} ORDER BY id");
        let source = Vec::from_iter(
            sql.query(&source, &[]).await.unwrap().iter().map(|it| it.get::<_, String>(0)),
        );
        assert_eq!(sqlite(&copy, "SELECT id || email FROM users ORDER BY id"), source, "{change}");
        if tenant == 1 {
            catch_up(cluster, &format!("archive users --into {log} {flags}")).await;
        }
    }
    assert_eq!(sqlite(&copy, "SELECT name FROM pragma_table_info('users')"), ["id", "email"]);
    refused(cluster, &format!("verify {into}"), &["--where"]).await;
    let verify = format!("verify {into} --where tenant_id=2 --columns email");
    cluster.succeed(&Vec::from_iter(verify.split(' '))).await.unwrap();
    let mut replayed = Consumer::default();
    let replay = lines(cluster, &format!("replay --archive {log} --text")).await;
    replay.into_iter().for_each(|line| replayed.apply(line));
    let source = select(&sql, "SELECT id, email FROM users WHERE tenant_id = 1").await;
    assert_eq!(replayed.rows(), sorted(source));
}

/// More rows than one answer or one batch holds, while every commit moves two of them between tenants.
async fn a_lookup_across_nodes_is_at_one_version(cluster: &Cluster) {
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let rows = "TRUNCATE users; INSERT INTO users SELECT id, (id IN (1, 39))::int + (id > 40)::int * 2 FROM generate_series(1, 5040) id";
    sql.batch_execute(rows).await.unwrap();
    client.barrier().await.unwrap();
    let writer = tokio::spawn(async move {
        let swap = "UPDATE users SET tenant_id = 1 - tenant_id WHERE id IN (1, 14, 27, 39)";
        loop {
            sql.batch_execute(swap).await.unwrap();
        }
    });
    let ids = async |tenants: &[i32], fresh| {
        let selection = Selection::table("users").where_in("tenant_id", tenants);
        let mut scan = client.scan_with(selection, fresh).await.unwrap();
        assert_eq!(scan.missing_index(), None);
        let mut ids = Vec::new();
        while let Some(row) = scan.next().await.unwrap() {
            ids.push(row.text("id").unwrap().parse::<i32>().unwrap());
        }
        ids
    };
    assert_eq!(ids(&[0, 1, 2], Fresh::Linearizable).await, Vec::from_iter(1..=5040));
    for _ in 0..50 {
        let found = ids(&[1], Fresh::Any).await;
        assert!(found == [1, 39] || found == [14, 27], "{found:?}");
    }
    writer.abort();
}

#[tokio::test(flavor = "multi_thread")]
async fn every_way_of_reading_takes_conditions_and_columns() {
    let pairs = "CREATE TABLE pairs (tenant_id int, id int, PRIMARY KEY (tenant_id, id));
                 ALTER PUBLICATION watchd ADD TABLE pairs";
    let postgres = postgres_with(&[], &format!("{USERS}; {pairs}")).await;
    let layout = Layout { node_flags: &["--index", "later=x"], ..Layout::default() };
    let cluster = settled(postgres, layout).await;
    let is_declared = async || {
        let listed = cluster.succeed(&["index", "list"]).await.unwrap();
        listed.starts_with(b"public.later x  (unused").then_some(())
    };
    eventually("the nodes' index is listed", is_declared).await.unwrap();
    reads_and_errors(&cluster).await;
    cursors_are_bound_to_their_conditions(&cluster).await;
    sinks_keep_their_rows_alone(&cluster).await;
    cluster.succeed(&["index", "add", "users", "tenant_id"]).await.unwrap();
    a_lookup_across_nodes_is_at_one_version(&cluster).await;
}
