//! Events that were never published are a gap, though the rows end up equal.

use serde_json::json;
use watchd_jepsen::Nats;

use super::{catch_up, database, refused, small_cluster, words};
use crate::support::{TABLE_T, select};

/// Each leaves the table as it was.
const LOSSES: [(&str, &str); 3] = [
    (
        "narrowed",
        "ALTER PUBLICATION watchd SET (publish = 'update'); INSERT INTO narrowed VALUES (1, 'a.x', '1');
         DELETE FROM narrowed; ALTER PUBLICATION watchd SET (publish = 'insert, update, delete, truncate')",
    ),
    (
        "transient",
        "CREATE TABLE day PARTITION OF transient DEFAULT; INSERT INTO transient VALUES (1, 'a.x', '1');
         DROP TABLE day",
    ),
    (
        "unlogged",
        "BEGIN; ALTER TABLE unlogged SET UNLOGGED; INSERT INTO unlogged VALUES (1, 'a.x', '1');
         DELETE FROM unlogged; ALTER TABLE unlogged SET LOGGED; COMMIT;
         ALTER TABLE unlogged ALTER subject SET DEFAULT 'a.y'",
    ),
];

#[tokio::test]
async fn a_relay_stops_and_an_archive_records_it() {
    let columns = "(id int PRIMARY KEY, subject text, payload jsonb)";
    let setup = format!(
        "CREATE TABLE narrowed {columns}; CREATE TABLE unlogged {columns};
         CREATE TABLE transient {columns} PARTITION BY RANGE (id); CREATE PUBLICATION watchd FOR ALL TABLES"
    );
    let mut cluster = small_cluster(&setup, 1).await;
    let nats = Nats::start().await.unwrap();
    nats.create_stream("a").await.unwrap();
    let (url, log) = database(&cluster, "log", "").await;
    let archive = format!("archive narrowed transient unlogged --into {url}");
    let relay = |table| format!("relay {table} --into {}", nats.url());
    // Last the one that concerns every table.
    for (table, loss) in LOSSES.into_iter().rev() {
        catch_up(&cluster, &relay(table)).await;
        catch_up(&cluster, &archive).await;
        cluster.kill_members();
        cluster.sql(loss).await.unwrap();
        cluster.start_members().unwrap();
        refused(&cluster, &format!("{} --until now", relay(table)), &["schema_changed"]).await;
        catch_up(&cluster, &archive).await;
        let gaps = "SELECT DISTINCT table_name FROM watchd_events \
            WHERE type = 'gap' OR data ->> 'missed' = 'anything' ORDER BY 1";
        let gaps = select(&log, gaps).await;
        assert_eq!(gaps[0], json!({ "table_name": format!("public.{table}") }));
    }
}

#[tokio::test]
async fn an_archive_has_no_state_of_a_version_that_was_not_observed() {
    let mut cluster = small_cluster(TABLE_T, 1).await;
    let (url, _) = database(&cluster, "log", "").await;
    let archive = format!("archive t --into {url}");
    catch_up(&cluster, &archive).await;
    cluster.kill_members();
    let rewrite = "ALTER TABLE t ALTER v TYPE text USING upper(v)";
    for step in [rewrite, "UPDATE t SET v = 'x' WHERE id = 1", "UPDATE t SET v = 'y'"] {
        cluster.sql(step).await.unwrap();
    }
    cluster.start_members().unwrap();
    cluster.client().await.unwrap().scan("t").await.unwrap();
    cluster.sql("DELETE FROM t WHERE id = 1").await.unwrap();
    cluster.sql("DELETE FROM t WHERE id = 2").await.unwrap();
    catch_up(&cluster, &archive).await;

    let replay = format!("replay --archive {url} --text");
    let lines = cluster.lines(&words(&replay)).await.unwrap();
    let until = |kind: &str| {
        let first = lines.iter().find(|line| line["type"] == kind).unwrap();
        format!("{replay} --until {}", first["version"].as_str().unwrap())
    };
    let output = cluster.run(&words(&until("update"))).await.unwrap();
    let told = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && told.contains("no state of that version"), "{told}");
    cluster.lines(&words(&until("delete"))).await.unwrap();
}
