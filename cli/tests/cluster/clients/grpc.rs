use futures::stream::{self, StreamExt};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tonic::Code;
use watchd_jepsen::{Cluster, DEADLINE};
use watchd_proto::pb;
use watchd_proto::pb::gateway_service_client::GatewayServiceClient;
use watchd_proto::pb::signal::Type;

use super::*;
use crate::support::*;

/// Larger than a gRPC message may be.
const LARGE_BYTES: usize = 5 << 20;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn the_python_example_keeps_a_right_copy_through_a_failover() {
    let generated = TempDir::new().unwrap();
    let out = |flag: &str| format!("--{flag}_out={}", generated.path().display());
    let mut protoc = tool("python");
    protoc.args(["-m", "grpc_tools.protoc", "-Iproto", "watchd/v1/gateway.proto"]);
    assert_succeeds(
        protoc.args([out("python"), out("grpc_python")]).current_dir(repository()),
        b"",
    )
    .await;

    let mut cluster =
        cluster_with(&format!("{ACCOUNTS}; ALTER TABLE accounts ADD note text")).await;
    let mut python = tool("python");
    python.arg(repository().join("examples/python/follow.py")).arg("accounts");
    python.args(cluster.endpoints().split(',')).env("PYTHONPATH", generated.path());
    let mut python = python.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut copies = BufReader::new(python.stdout.take().unwrap()).lines();
    // Every copy on the way must be whole, and the last must equal the source.
    let mut catch_up = async |cluster: &Cluster| {
        let now = cluster.client().await.unwrap().barrier().await.unwrap().to_string();
        loop {
            let line = tokio::time::timeout(DEADLINE, copies.next_line()).await.unwrap();
            let copy: Value = serde_json::from_str(&line.unwrap().expect("it has ended")).unwrap();
            let rows = copy["rows"].as_array().unwrap();
            assert_eq!(rows.iter().map(|row| row["balance"].as_i64().unwrap()).sum::<i64>(), 4000);
            if copy["version"].as_str().unwrap() >= &*now {
                let source = "SELECT json_agg(accounts)::text FROM accounts";
                let source = cluster.postgres.client().await.unwrap().query_one(source, &[]).await;
                let source: Vec<Value> = serde_json::from_str(source.unwrap().get(0)).unwrap();
                return assert!(sorted(rows.clone()) == sorted(source));
            }
        }
    };
    catch_up(&cluster).await;

    let sql = cluster.postgres.client().await.unwrap();
    for step in 0..60 {
        let from = 1 + step % 20;
        let to = 40 - step % 19;
        let transfer = format!(
            "UPDATE accounts SET balance = balance + sign(id - 20.5) WHERE id IN ({from}, {to})"
        );
        sql.batch_execute(&transfer).await.unwrap();
        if step == 30 {
            cluster.nodes[0].kill();
        }
    }
    sql.batch_execute("UPDATE accounts SET id = 41 WHERE id = 1").await.unwrap();
    catch_up(&cluster).await;
    for migration in [
        "ALTER TABLE accounts ADD tier int DEFAULT 7, ADD spare int",
        "ALTER TABLE accounts DROP spare; ALTER TABLE accounts RENAME tier TO rank",
        "ALTER PUBLICATION watchd DROP TABLE accounts; UPDATE accounts SET id = 42 WHERE id = 41;
         ALTER PUBLICATION watchd ADD TABLE accounts",
    ] {
        sql.batch_execute(migration).await.unwrap();
        catch_up(&cluster).await;
    }
    let large = format!("UPDATE accounts SET note = repeat('é', {LARGE_BYTES} / 2) WHERE id = 2");
    sql.batch_execute(&large).await.unwrap();
    catch_up(&cluster).await;

    python.start_kill().unwrap();
    let said = String::from_utf8(python.wait_with_output().await.unwrap().stderr).unwrap();
    assert!(said.contains(&cluster.nodes[0].address), "{said}");
    assert_eq!(
        Vec::from_iter(said.lines().filter(|line| line.starts_with("resync"))),
        ["resync: initial"]
    );
    scans_and_barriers(&cluster).await;
    old_rows_come_in_pieces_and_a_table_is_waited_for(&cluster).await;
}

async fn old_rows_come_in_pieces_and_a_table_is_waited_for(cluster: &Cluster) {
    let channel = cluster.client().await.unwrap().link().channel(&cluster.nodes[1].address);
    let selections = vec![pb::Selection { table: "accounts".into(), ..Default::default() }];
    let request = pb::GatewayServiceWatchRequest { selections, old: true, ..Default::default() };
    let messages = GatewayServiceClient::new(channel.unwrap()).watch(request).await.unwrap();
    let mut signals = messages.into_inner().flat_map(|it| stream::iter(it.unwrap().signals));
    // The row and the old row of the next signal of a type.
    let mut next = async |wanted: Type| {
        let mut row = Vec::new();
        let mut old = Vec::new();
        loop {
            let signal = tokio::time::timeout(DEADLINE, signals.next()).await.unwrap().unwrap();
            row.extend_from_slice(&signal.row);
            old.extend_from_slice(&signal.old);
            if signal.r#type() == wanted {
                return [row, old];
            }
            if signal.r#type() != Type::Piece {
                row.clear();
                old.clear();
            }
        }
    };
    next(Type::Progress).await;
    cluster.sql("UPDATE accounts SET note = note || '!' WHERE id = 2").await.unwrap();
    let rows = next(Type::Update).await.map(|json| serde_json::from_slice::<Value>(&json).unwrap());
    assert_eq!(rows.map(|row| row["note"].as_str().unwrap().len()), [LARGE_BYTES + 1, LARGE_BYTES]);

    cluster.sql("ALTER PUBLICATION watchd DROP TABLE accounts").await.unwrap();
    next(Type::Heartbeat).await;
    cluster.sql("ALTER PUBLICATION watchd ADD TABLE accounts").await.unwrap();
    next(Type::Resync).await;
}

async fn scans_and_barriers(cluster: &Cluster) {
    let channel = cluster.client().await.unwrap().link().channel(&cluster.nodes[1].address);
    let mut gateway = GatewayServiceClient::new(channel.unwrap());
    let fresh =
        gateway.barrier(pb::GatewayServiceBarrierRequest {}).await.unwrap().into_inner().version;
    let mut scan = async |table: &str, end: &str| {
        let selection =
            pb::Selection { table: table.into(), end: vec![end.into()], ..Default::default() };
        let request =
            pb::ScanRequest { selection: Some(selection), fresh: fresh.clone(), text: true };
        let mut messages = gateway.scan(request).await?.into_inner();
        let mut json = Vec::new();
        while let Some(message) = messages.message().await? {
            assert!(message.version >= fresh);
            message.signals.iter().for_each(|signal| json.extend_from_slice(&signal.row));
        }
        let rows = serde_json::Deserializer::from_slice(&json).into_iter::<Value>();
        Ok::<_, tonic::Status>(Vec::from_iter(rows.map(Result::unwrap)))
    };
    let rows = scan("accounts", "4").await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["id"])), [&json!("2"), &json!("3")]);
    assert_eq!(rows[0]["note"].as_str().unwrap().len(), LARGE_BYTES);
    assert!(scan("accounts", "0").await.unwrap().is_empty());
    assert_eq!(scan("accounts", "x").await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(scan("nothing", "1").await.unwrap_err().code(), Code::FailedPrecondition);
}
