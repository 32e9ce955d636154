//! An old table's values in PostgreSQL, SQLite and Redis, in an archive, and in a dead letter.

use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use watchd_jepsen::Redis;
use watchd_postgres::scratch::ScratchPostgres;

use super::{LEGACY, MysqlCluster, assert_has, cluster_with, said};
use crate::sinks::sqlite;
use crate::support::{assert_refused, select};

/// Enough rows for a `COPY`, a name that PostgreSQL keeps for itself, and an outbox.
const MORE: &str = r"
    INSERT INTO legacy (id, note, day) WITH RECURSIVE n(n) AS (SELECT 100 UNION SELECT n + 1 FROM n WHERE n < 199)
        SELECT n, 'x', '2000-01-01' FROM n;
    CREATE TABLE plain (id int PRIMARY KEY, note text, day date) SELECT id, note, day FROM legacy WHERE id < 200;
    CREATE TABLE boxes (id int PRIMARY KEY, xmin int);
    CREATE TABLE outbox (id varchar(9) PRIMARY KEY, payload text);
    INSERT INTO outbox VALUES ('k\0', 'a\0b')";
const CHANGES: &str = r"SET sql_mode = '';
    UPDATE legacy SET note = 'c\0', day = '1999-00-00' WHERE id = 100;
    ALTER TABLE legacy ADD seen datetime NOT NULL DEFAULT 0;
    ALTER TABLE plain ADD tag varchar(5) NOT NULL DEFAULT 'd\0'";
const TABLES: &str = "shop.legacy shop.plain";

async fn column(postgres: &ScratchPostgres, name: &str, table: &str) -> Value {
    let query = format!("SELECT {name} FROM {table} WHERE id <= 100 ORDER BY id");
    let rows = select(&postgres.client().await.unwrap(), &query).await;
    rows.iter().map(|row| row[name].clone()).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn each_target_keeps_an_old_tables_values_or_says_what_it_stores_instead() {
    let setup = format!("{LEGACY}; {MORE}");
    let (cluster, postgres, redis) =
        tokio::join!(cluster_with(&setup), ScratchPostgres::start(&[]), Redis::start(&[]));
    let postgres = postgres.unwrap();
    let redis = redis.unwrap();
    let file = cluster.root().join("copy.db");
    let targets = [postgres.url(), format!("sqlite:{}", file.display()), redis.url()];
    let each_target = async |command: &str| {
        let run = async |target| said(&cluster, &format!("{command} --into {target}")).await;
        futures::future::join_all(targets.iter().map(run)).await
    };
    let sync = format!("sync {TABLES} --until now");
    let archive = format!("archive {TABLES} --until now --into {}", postgres.url());

    let (logs, _) = tokio::join!(each_target(&sync), said(&cluster, &archive));
    assert_has(
        &logs[0],
        &[
            r#"column "note" of shop.plain has NUL characters, which are stored as U+FFFD. The first is at key ["2"]"#,
            r#"column "stamp" of shop.legacy has dates that are not in the calendar, which are stored as NULL"#,
        ],
    );
    cluster.sql(CHANGES).await.unwrap();
    tokio::join!(each_target(&sync), said(&cluster, &archive));
    let reports = each_target("verify").await;

    assert_has(&reports[0], &["day: in 4 rows the source has dates", "note: in 3 rows"]);
    let notes = json!(["é", "a\u{FFFD}b", "\u{FFFD}", "c\u{FFFD}"]);
    assert_eq!(column(&postgres, "note", "shop.legacy").await, notes);
    assert_eq!(
        column(&postgres, "day", "shop.legacy").await,
        json!(["2024-02-29", null, null, null])
    );
    assert_eq!(column(&postgres, "tag", "shop.plain").await[0], "d\u{FFFD}");
    let exact = r#"SELECT note || ' ' || day || ' ' || seen FROM "shop.legacy" WHERE id = '2'"#;
    assert_eq!(sqlite(&file, exact), ["a\0b 0000-00-00 0000-00-00 00:00:00"]);
    let row: String = redis.call(&["GET", "shop.legacy:2"]).await.unwrap();
    assert_has(&row, &[r#""note":"a\u0000b","day":"0000-00-00""#]);

    // Only the substitute counts as equal.
    let sql = postgres.client().await.unwrap();
    sql.batch_execute("UPDATE shop.plain SET day = '1970-01-01', note = 'ab' WHERE id = 2")
        .await
        .unwrap();
    let report = cluster.run(&["verify", "--into", &targets[0]]).await.unwrap();
    assert_has(
        &String::from_utf8(report.stdout).unwrap(),
        &[r#"key ["2"] has other values in note, day"#],
    );

    let replayed = cluster.root().join("replayed.db");
    let replay = format!("replay --archive {} --into sqlite:{}", targets[0], replayed.display());
    said(&cluster, &replay).await;
    let all = r#"SELECT id || hex(note) || day || hex(tag) FROM "shop.plain" ORDER BY id"#;
    assert_eq!(sqlite(&replayed, all), sqlite(&file, all));

    let boxes = cluster.run(&["sync", "shop.boxes", "--into", &targets[0]]).await.unwrap();
    assert_refused(boxes, &[r#"cannot have a column "xmin""#, "`rename` it"]);
    a_key_gets_no_substitute_and_a_dead_letter_is_exact(&cluster, &postgres).await;
}

async fn a_key_gets_no_substitute_and_a_dead_letter_is_exact(
    cluster: &MysqlCluster,
    postgres: &ScratchPostgres,
) {
    let url = postgres.url();
    let sync = cluster.run(&["sync", "shop.outbox", "--into", &url, "--until", "now"]).await;
    assert_refused(sync.unwrap(), &[r#"key ["k\0"] was rejected"#]);

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let hook = format!("http://{}", listener.local_addr().unwrap());
    let rejects = axum::Router::new().fallback(async || StatusCode::BAD_REQUEST);
    tokio::spawn(axum::serve(listener, rejects).into_future());
    let flags = format!("--cursor-store {url} --dead-letter-table rejected --until now");
    said(cluster, &format!("relay shop.outbox --into {hook} {flags}")).await;
    let query = "SELECT payload, outbox_row->'payload' AS exact FROM rejected";
    assert_eq!(
        select(&postgres.client().await.unwrap(), query).await,
        [json!({"payload": "a\u{FFFD}b", "exact": r#"{"nul_separated": ["a", "b"]}"#})]
    );
}
