use super::*;
use crate::sinks::{refused, sqlite};

const ROLE: &str = "
    CREATE ROLE reader LOGIN REPLICATION PASSWORD 'secret';
    GRANT SELECT ON a, b TO reader";

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_sync_and_a_watch_wait_for_a_refused_table_and_go_on() {
    let postgres = postgres_with(&[], &format!("{TABLES}; {ROLE}")).await;
    let url = format!("postgres://reader:secret@127.0.0.1:{}/postgres", postgres.port());
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = Cluster::start_on(Path::new(WATCHD), postgres, &url, layout).unwrap();
    cluster.settled().await.unwrap();
    let client = cluster.client().await.unwrap();
    let line = format!("sync a b {} --name copy", into(&cluster, "copy.db"));
    let sql = async |statements: &str| cluster.sql(statements).await.unwrap();

    // A name that the cluster has never known is a mistake, and not worth waiting for.
    let misspelt = format!("sync a bb {}", into(&cluster, "misspelt.db"));
    refused(&cluster, &misspelt, &["public.bb", "Did you mean public.b?", "ADD TABLE"]).await;
    assert!(failed(&mut start(&cluster, "misspelt", "watch a bb")).await.contains("public.bb"));

    sql("ALTER TABLE b DROP CONSTRAINT b_pkey").await;
    client.barrier().await.unwrap();
    refused(&cluster, &format!("{line} --until now --timeout 3s"), &["no headway", "PRIMARY KEY"])
        .await;
    let report = String::from_utf8(cluster.succeed(&["verify"]).await.unwrap()).unwrap();
    assert!(report.contains("public.b: not checked") && report.contains("a: equal"), "{report}");
    ended(&client, "copy", SinkState::Failed).await;
    let mut sync = start(&cluster, "sync", &line);
    let watch = start(&cluster, "watch", "watch a b");
    waiting(&client, "copy", "PRIMARY KEY").await;
    logged(&sync, "PRIMARY KEY").await;
    logged(&watch, "PRIMARY KEY").await;

    let mut id = 1;
    let mut goes_on_after = async |mend: &str| {
        id += 1;
        sql(&format!("INSERT INTO a VALUES ({id}, 'a{id}')")).await;
        sql(&format!("{mend}; INSERT INTO b VALUES ({id}, 'b{id}')")).await;
        caught_up(&client, "copy").await;
        let copied =
            format!("SELECT v FROM a WHERE id = {id} UNION ALL SELECT v FROM b WHERE id = {id}");
        let expected = [format!("a{id}"), format!("b{id}")];
        assert_eq!(sqlite(&cluster.root().join("copy.db"), &copied), expected);
        for value in expected {
            logged(&watch, &format!("\"{value}\"")).await;
        }
    };
    goes_on_after("ALTER TABLE b ADD PRIMARY KEY (id)").await;

    sql("ALTER TABLE b REPLICA IDENTITY NOTHING").await;
    waiting(&client, "copy", "REPLICA IDENTITY").await;
    goes_on_after("ALTER TABLE b REPLICA IDENTITY DEFAULT").await;

    // Only a read of the table finds this out, and the new column calls for one.
    sql("REVOKE SELECT ON b FROM reader; ALTER TABLE b ADD n float8 DEFAULT random()").await;
    waiting(&client, "copy", "GRANT SELECT").await;
    goes_on_after("GRANT SELECT ON b TO reader").await;

    sql("ALTER PUBLICATION watchd DROP TABLE b").await;
    waiting(&client, "copy", "not in publication").await;
    for _ in ["while it runs", "while it waits to start"] {
        assert!(sync.terminate().await.unwrap().success());
        ended(&client, "copy", SinkState::Stopped).await;
        sync.start().unwrap();
        waiting(&client, "copy", "not in publication").await;
    }
    goes_on_after("ALTER PUBLICATION watchd ADD TABLE b").await;
}
