//! Whatever the target's types, settings and names, a value arrives whole or stops the sync.

use super::{Copy, FileCopy, small_cluster};
use crate::support::select;

const NARROW: &str = "CREATE TABLE t (id int PRIMARY KEY, span interval day, code char(3), bits bit(2), \
    price numeric(10,2), at timestamp(0), ratio real, prices numeric(4,1)[])";

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_column_that_cannot_hold_a_value_is_named() {
    let setup = format!(
        "{NARROW}; INSERT INTO t VALUES (1, '1 day', 'a', '10', 1.5, '2020-01-01', 0.5, '{{1.5}}');
         CREATE TABLE words (word text PRIMARY KEY, v text); INSERT INTO words VALUES ('a', '007 ');
         CREATE PUBLICATION watchd FOR ALL TABLES"
    );
    let cluster = small_cluster(&setup, 1).await;
    let made = Copy::new(&cluster, "made", "t", "").await;
    let given = Copy::new(&cluster, "given", "t", NARROW).await;
    tokio::join!(made.catches_up(&["t"]), given.catches_up(&["t"]));

    // As the first release made them.
    made.run(
        r#"ALTER TABLE t ALTER span TYPE interval day, ALTER code TYPE char(3);
        UPDATE watchd_tables SET layout = ((layout::jsonb - 'filled') || jsonb_build_object('columns',
          layout::jsonb -> 'columns' || '{"span": "interval day", "code": "character(3)"}'))::text;
        DROP TABLE watchd_row_counts"#,
    )
    .await;
    let widen = "ALTER TABLE t ALTER span TYPE interval, ALTER code TYPE bpchar, ALTER at TYPE timestamp;
        INSERT INTO t (id, span, code, at) VALUES (2, '1 day 3 hours', 'longer', '2020-01-01 00:00:00.4')";
    cluster.sql(widen).await.unwrap();
    made.catches_up(&["t"]).await;
    let widen = "ALTER TABLE t ALTER price TYPE numeric, ALTER ratio TYPE float8, ALTER prices TYPE numeric[],
          ALTER bits TYPE bit(3) USING bits::bit(3);
        INSERT INTO t (id, price, ratio, prices) VALUES (3, 1.2345, 0.123456789012, '{1.25}')";
    given.run("ALTER TABLE t ALTER code TYPE bpchar, ALTER bits TYPE varbit").await;
    given.stops(&[r#"key ["2"]"#, r#"column "span""#]).await;
    cluster.sql(widen).await.unwrap();
    made.catches_up(&["t"]).await;
    for (column, wider) in [
        ("span", "interval"),
        ("at", "timestamp"),
        ("price", "numeric"),
        ("ratio", "float8"),
        ("prices", "numeric[]"),
    ] {
        given.stops(&[&format!("column \"{column}\" stored another value")]).await;
        given.run(&format!("ALTER TABLE t ALTER {column} TYPE {wider}")).await;
    }
    given.catches_up(&["t"]).await;

    // An assignment drops blanks at the end, and a collation can make one key of two.
    let folding = "CREATE COLLATION folding (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        CREATE TABLE words (word text COLLATE folding PRIMARY KEY, v varchar(3))";
    let folding = Copy::new(&cluster, "folding", "words", folding).await;
    let file = FileCopy::new(
        &cluster,
        "folding",
        "words",
        "CREATE TABLE words (word PRIMARY KEY, v INTEGER)",
    );
    tokio::join!(folding.stops(&[r#"column "v""#]), file.stops(&[r#"column "v""#]));
    folding.run("ALTER TABLE words ALTER v TYPE text").await;
    file.run("DROP TABLE words; CREATE TABLE words (word TEXT COLLATE NOCASE PRIMARY KEY ON CONFLICT REPLACE, v)");
    folding.catches_up(&["words"]).await;
    assert_eq!(file.then("SELECT v FROM words").await, "007 ");
    cluster.sql("INSERT INTO words VALUES ('A', 'other')").await.unwrap();
    tokio::join!(
        folding.stops(&[r#"key ["A"]"#, "unique"]),
        file.stops(&[r#"key ["A"]"#, "UNIQUE"])
    );
}

#[tokio::test]
async fn no_setting_and_no_name_changes_what_is_written() {
    let setup = r#"
        CREATE TYPE pair AS (a int, b int);
        CREATE TABLE excluded (id int PRIMARY KEY, "true" bool, held text, sent text, c0 text, place int,
          source text, rowid int, list text[], doc xml, pair pair, class regclass, day date, cash money);
        INSERT INTO excluded VALUES (1, false, 'h', 's', 'c', 7, 'o', 9, '{a,NULL,"NULL"}', 'no <b>root</b>',
          '(,)', 'excluded', '2020-02-03', 1234.5);
        CREATE TABLE sent (id int PRIMARY KEY, "a""; --" text); INSERT INTO sent VALUES (1, E'\\n');
        CREATE TABLE watchd_cursors (id int PRIMARY KEY);
        CREATE PUBLICATION watchd FOR ALL TABLES"#;
    let cluster = small_cluster(setup, 1).await;
    let settings = "ALTER DATABASE odd SET array_nulls = off; ALTER DATABASE odd SET xmloption = document;
        ALTER DATABASE odd SET DateStyle = 'SQL, DMY'; ALTER DATABASE odd SET quote_all_identifiers = on;
        ALTER DATABASE odd SET standard_conforming_strings = off; ALTER DATABASE odd SET search_path = extra;
        CREATE SCHEMA extra; CREATE FUNCTION extra.one() RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE FUNCTION is_fine() RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN one() = 1; END';
        CREATE TABLE sent (id int PRIMARY KEY CHECK (is_fine()));
        CREATE TYPE pair AS (a int, b int);
        CREATE FUNCTION unnest(text[]) RETURNS SETOF text LANGUAGE sql AS 'SELECT ''wrong''';
        CREATE FUNCTION concat(pair) RETURNS text LANGUAGE sql AS 'SELECT ''wrong'''";
    let copy = Copy::new(&cluster, "odd", "excluded sent", settings).await;
    let file = FileCopy::new(&cluster, "odd", "excluded sent", "");
    let summary = r#"SELECT group_concat(id || "true" || held || rowid) FROM excluded"#;
    for (change, expected) in [
        ("", "10h9"),
        ("UPDATE excluded SET held = 'new', rowid = 8; DELETE FROM sent", "10new8"),
        (
            "TRUNCATE excluded; INSERT INTO excluded (id, \"true\", held, rowid) VALUES (2, true, 'x', 1)",
            "21x1",
        ),
    ] {
        cluster.sql(change).await.unwrap();
        let ((), in_file) =
            tokio::join!(copy.catches_up(&["excluded", "sent"]), file.then(summary));
        assert_eq!(in_file, expected);
    }
    let reserved = format!("sync watchd_cursors --into {}", copy.url);
    super::refused(&cluster, &reserved, &["their own state", "`into`"]).await;
}

#[tokio::test]
async fn rows_that_go_by_copy_keep_every_character() {
    let rows = |first: u32| {
        format!(
            r"INSERT INTO t SELECT id, CASE WHEN id % 9 > 0 THEN chr(id % 127 + 1) || E'\\N\n\\.\n\r\té' END,
                CASE id % 3 WHEN 0 THEN '' WHEN 1 THEN '\.' END, int4send(id), to_jsonb(chr(id % 127 + 1))
              FROM generate_series({first}, {first} + 199) id"
        )
    };
    let table = "CREATE TABLE t (id int PRIMARY KEY, a text, b text, c bytea, d jsonb)";
    let setup = format!("{table}; {}; CREATE PUBLICATION watchd FOR TABLE t", rows(0));
    let cluster = small_cluster(&setup, 1).await;
    let in_other_order =
        "CREATE TABLE t (d jsonb, b text, own int DEFAULT 7, id int PRIMARY KEY, c bytea, a text);
        ALTER DATABASE copied SET log_statement = 'mod'";
    let copy = Copy::new(&cluster, "copied", "t", in_other_order).await;
    let source = cluster.postgres.client().await.unwrap();
    for change in [String::new(), rows(1000)] {
        cluster.sql(&change).await.unwrap();
        copy.catches_up(&[]).await;
        assert_eq!(
            select(&copy.sql, "SELECT * FROM t ORDER BY id").await,
            select(&source, "SELECT *, 7 AS own FROM t ORDER BY id").await
        );
    }
    assert!(cluster.postgres.log().contains("FROM STDIN"));
}
