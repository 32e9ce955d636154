//! Rows arrive whole and exact, by the seed and by the stream alike.

use serde::Deserialize;
use serde_json::{Value, json};
use watchd_sdk::{Fresh, Signal};

use super::bench::{Bench, LISTED, Plan, run};
use super::case::*;
use super::subject::Subject;

/// `big` is 96 kB that does not compress, so it is stored out of line.
pub const TOASTED: &str = "
    CREATE TABLE t (id int PRIMARY KEY, v text, big text);
    INSERT INTO t SELECT id, 'v' FROM generate_series(1, 40) id;
    UPDATE t SET big = (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 3000) n) WHERE id % 10 = 1";
const LARGE_KEYS: &str = "
    CREATE TABLE t (id text PRIMARY KEY, v text);
    ALTER TABLE t ALTER id SET STORAGE EXTERNAL;
    INSERT INTO t SELECT n || repeat('k', 2500), 'v' FROM generate_series(1, 9) n";
const FULL: &str = "ALTER TABLE t REPLICA IDENTITY FULL";
const GENERATED: &str = "ALTER TABLE t ADD g int GENERATED ALWAYS AS (length(v)) STORED";
const TWO_COLUMNS: &str = "SELECT id, v FROM t ORDER BY 1";

const AWKWARD: &str = r#"
    CREATE TYPE mood AS ENUM ('a "b"', 'NULL');
    CREATE TYPE pair AS (n int, s text);
    CREATE DOMAIN positive AS numeric CHECK (VALUE > 0);
    CREATE TABLE t AS SELECT 1 AS id,
        '{NaN,Infinity,-0,0.1,1e-320,0.30000000000000004}'::float8[] AS floats,
        '{NaN,12345678901234567890.12345678901234567890,1.500}'::numeric[] AS numerics,
        1.1::float4 AS single, 2.50::positive AS amount, 12.34::money AS cash,
        '0044-03-15 BC'::date AS bc, 'infinity'::timestamp AS never, '24:00'::time AS midnight,
        '2024-03-04 05:06:07.089+05:45'::timestamptz AS moment, '05:06+02'::timetz AS zoned,
        '1 year -2 days 03:04:05.6'::interval AS span, '\x005c27ff'::bytea AS bytes,
        E'tab\t newline\n return\r slash\\ \\N \b\f\013 😀' AS controls,
        '' AS empty, '\N' AS not_null, NULL::text AS nothing, 'x'::char(3) AS padded,
        '[0:1][1:2]={{a,NULL},{"NULL","x,\"y"}}'::text[] AS matrix, 'a "b"'::mood AS label,
        '[2024-01-01,infinity)'::tstzrange AS period, '{[1,3),[5,9)}'::int4multirange AS several,
        (1, 'a,"b"')::pair AS both, B'0101' AS bits, 'a cat'::tsvector AS words,
        E'{"a":\n 1.0, "a": 2}'::json AS raw, '{"b": [1e2]}'::jsonb AS parsed,
        '10.0.0.1/8'::inet AS host, '(1,2),(3,4)'::box AS area,
        'english'::regconfig AS language, 'public.bystander'::regclass AS relation;
    ALTER TABLE t ADD PRIMARY KEY (id)"#;
const AWKWARD_NAMES: &str = r#"
    CREATE TABLE "My.""T"" 'x'" ("Select" int PRIMARY KEY, "a.b ""c""; --" text);
    INSERT INTO "My.""T"" 'x'" SELECT generate_series(1, 20)"#;
const COPY_ROW: &str =
    "CREATE TEMP TABLE copy AS TABLE t; UPDATE copy SET id = 2; INSERT INTO t TABLE copy";

#[tokio::test(flavor = "multi_thread")]
async fn rows_are_whole_and_exact() {
    let cases = [
        equal("awkward values", &[COPY_ROW]).on(AWKWARD),
        equal("awkward names", &[r#"UPDATE "My.""T"" 'x'" SET "a.b ""c""; --" = 'y'"#])
            .on(AWKWARD_NAMES)
            .watching(r#""My.""T"" 'x'""#),
        equal("an unchanged large value", &[WRITE, &format!("{WRITE}; {WRITE}")]).on(TOASTED),
        equal(
            "a large value inserted and left unchanged at once",
            &[&format!("INSERT INTO t SELECT -id, v, big FROM t; {WRITE}")],
        )
        .on(TOASTED),
        equal("a large value moves within its range", &["UPDATE t SET id = 0 WHERE id = 1"])
            .on(TOASTED),
        equal("a large value moves to another range", &["UPDATE t SET id = id + 100"])
            .on(TOASTED)
            .or_resync("row_unavailable"),
        equal("a large value moves under FULL", &["UPDATE t SET id = id + 100"])
            .on(TOASTED)
            .after(FULL),
        equal("a large key", &[WRITE, "DELETE FROM t WHERE id < '5'"]).on(LARGE_KEYS),
        equal(
            "rows enter and leave a filter",
            &[
                "UPDATE t SET id = -id WHERE id % 2 = 0",
                "UPDATE t SET id = id + 100 WHERE id < 5",
                WRITE,
            ],
        )
        .publishing("TABLE t WHERE (id > 10)")
        .equal_to("SELECT * FROM t WHERE id > 10 ORDER BY 1")
        .since(15),
        equal("a large value stays in a filter", &[WRITE])
            .on(TOASTED)
            .publishing("TABLE t WHERE (id > 10)")
            .equal_to("SELECT * FROM t WHERE id > 10 ORDER BY 1")
            .since(15),
        resync("a large value enters a filter", &["UPDATE t SET id = 100 WHERE id = 1"])
            .because("row_unavailable")
            .on(TOASTED)
            .publishing("TABLE t WHERE (id > 10)")
            .equal_to("SELECT * FROM t WHERE id > 10 ORDER BY 1")
            .since(15),
        equal(
            "a large value enters a filter under FULL",
            &["UPDATE t SET v = 'in' WHERE id < 30", "UPDATE t SET v = NULL WHERE id < 5"],
        )
        .on(TOASTED)
        .after(FULL)
        .publishing("TABLE t WHERE (v = 'in')")
        .equal_to("SELECT * FROM t WHERE v = 'in' ORDER BY 1")
        .since(15),
        equal("a column list", &[WRITE, "UPDATE t SET id = -id"])
            .on(TOASTED)
            .publishing("TABLE t (v, id)")
            .equal_to(TWO_COLUMNS)
            .since(15),
        equal("a generated column is left out", &[WRITE]).after(GENERATED).equal_to(TWO_COLUMNS),
        equal("a generated column that is listed", &[WRITE])
            .after(GENERATED)
            .publishing("TABLE t (id, v, g)")
            .since(18),
        equal("a virtual column is left out", &[WRITE])
            .after("ALTER TABLE t ADD g int GENERATED ALWAYS AS (-id) VIRTUAL")
            .equal_to(TWO_COLUMNS)
            .since(18),
        equal(
            "a table that another inherits from",
            &["INSERT INTO child VALUES (2, 'twin')", WRITE],
        )
        .after(
            "CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t);
                 INSERT INTO child VALUES (1, 'twin')",
        )
        .equal_to("SELECT * FROM ONLY t ORDER BY 1"),
        equal("a table that inherits", &[WRITE])
            .after(
                "CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t);
                 INSERT INTO child VALUES (1), (2)",
            )
            .publishing("TABLE t")
            .watching("child"),
        equal(
            "savepoints",
            &["BEGIN; UPDATE t SET v = 'a'; SAVEPOINT s; DELETE FROM t; ROLLBACK TO s;
                 DELETE FROM t WHERE id < 5; COMMIT"],
        ),
        equal(
            "prepared transactions",
            &[
                "BEGIN; DELETE FROM t; PREPARE TRANSACTION '$schema'",
                "ROLLBACK PREPARED '$schema'",
                "BEGIN; UPDATE t SET v = 'p'; PREPARE TRANSACTION '$schema'",
                "COMMIT PREPARED '$schema'",
            ],
        ),
        equal("many rows by COPY", &["COPY t (id) FROM PROGRAM 'seq 41 2000'"]),
    ];
    check(Plan::publishing(LISTED).on_three_nodes(), cases.map(Case::only_while_running)).await;
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Mood {
    Glad,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Typed {
    big: i64,
    exact: String,
    ratio: f64,
    yes: bool,
    mood: Mood,
    grid: Vec<Vec<Option<i32>>>,
    doc: Value,
    bytes: Vec<u8>,
    absent: Option<String>,
}

#[tokio::test(flavor = "multi_thread")]
async fn typed_rows_lose_nothing() {
    const ROW: &str = r#"9223372036854775807, 12345678901234567890.10, 0.1, 'NaN', true, 'glad',
        '{{1,NULL},{3,4}}', '{"a": [1]}', '\x00ff', '2024-01-31 13:45+01',
        'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', NULL"#;
    const JSON: &str = concat!(
        r#""big":9223372036854775807,"exact":12345678901234567890.10,"ratio":0.1,"nan":"NaN","yes":true,"#,
        r#""mood":"glad","grid":[[1,null],[3,4]],"doc":{"a": [1]},"bytes":"\\x00ff","#,
        r#""at":"2024-01-31T12:45:00+00:00","uuid":"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11","absent":null"#
    );
    let bench = Bench::start(&Plan::publishing(LISTED)).await;
    let sql = bench.session("public").await;
    let create = "
        CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN count AS int8;
        CREATE TABLE t (id int PRIMARY KEY, big count, exact numeric, ratio float8, nan float4, yes bool,
            mood mood, grid int[], doc jsonb, bytes bytea, at timestamptz, uuid uuid, absent text);
        ALTER PUBLICATION watchd ADD TABLE t";
    run(&sql, &format!("{create}; INSERT INTO t VALUES (1, {ROW})")).await;
    let view = bench.client.view::<Typed>("t").await.unwrap();
    run(&sql, &format!("INSERT INTO t VALUES (2, {ROW})")).await;

    let printed = String::from_utf8(bench.cluster.run(&["scan", "t"]).await.unwrap().stdout);
    assert_eq!(printed.unwrap(), format!("{{\"id\":1,{JSON}}}\n{{\"id\":2,{JSON}}}\n"));
    let expected = Typed {
        big: i64::MAX,
        exact: "12345678901234567890.10".into(),
        ratio: 0.1,
        yes: true,
        mood: Mood::Glad,
        grid: vec![vec![Some(1), None], vec![Some(3), Some(4)]],
        doc: json!({"a": [1]}),
        bytes: vec![0, 255],
        absent: None,
    };
    let rows = view.read(Fresh::Linearizable).await.unwrap().value;
    assert_eq!(Vec::from_iter(rows.iter()), [&expected, &expected]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_50_mb_value_is_delivered_whole() {
    const INSERT: &str = "INSERT INTO t SELECT $1, 'v', repeat(md5('x'), 50 * 32768)";
    let bench = Bench::start(&Plan::publishing(LISTED)).await;
    let sql = bench.session("public").await;
    run(&sql, "CREATE TABLE t (id int PRIMARY KEY, v text, big text)").await;
    sql.execute(INSERT, &[&1]).await.unwrap();
    run(&sql, "ALTER PUBLICATION watchd ADD TABLE t").await;
    let big: String = sql.query_one("SELECT big FROM t", &[]).await.unwrap().get(0);

    #[derive(Deserialize)]
    struct Large {
        v: String,
        big: String,
    }
    let view = bench.client.view::<Large>("t").await.unwrap();
    sql.execute(INSERT, &[&2]).await.unwrap();
    run(&sql, "UPDATE t SET v = 'unchanged' WHERE id = 1").await;
    let barrier = bench.client.barrier().await.unwrap();
    let mut rows = view.read(Fresh::Any).await.unwrap();
    while rows.version < barrier {
        rows = view.changed(rows.version).await.unwrap();
    }
    let held: Vec<_> = rows.value.iter().map(|row| (row.v.as_str(), row.big == big)).collect();
    assert_eq!(held, [("unchanged", true), ("v", true)]);
    let got = bench.client.get("t", 2).await.unwrap().value.unwrap();
    assert!(got.text("big") == Some(&big));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_of_many_batches_is_never_seen_in_part() {
    /// Of 500 bytes each: some twenty batches.
    const ROWS: usize = 20_000;
    let bench = Bench::start(&Plan::publishing(LISTED).on_three_nodes()).await;
    let create = format!("{PLAIN}; ALTER PUBLICATION watchd ADD TABLE t");
    let mut subject = Subject::create(&bench, "large", &create).await;
    let mut watch = bench.client.watch(["large.t"]).unwrap();
    while !matches!(watch.next().await.unwrap(), Signal::Progress(_)) {}

    // Half of the rows fall in the first range, and half in the last.
    let insert = format!(
        "INSERT INTO t SELECT (n + 100) * (n % 2 * 2 - 1), repeat('x', 500)
                 FROM generate_series(1, {ROWS}) n"
    );
    let follow = async {
        let mut events = 0;
        loop {
            match watch.next().await.unwrap() {
                Signal::Event(_) => events += 1,
                Signal::Progress(_) if events == ROWS => break,
                Signal::Progress(_) => assert_eq!(events, 0, "progress inside the transaction"),
                other => panic!("{other:?}"),
            }
        }
    };
    let scan = async {
        loop {
            let mut scan = bench.client.scan("large.t").await.unwrap();
            let mut rows = 0;
            while scan.next().await.unwrap().is_some() {
                rows += 1;
            }
            if rows != 40 {
                return assert_eq!(rows, 40 + ROWS, "a scan saw part of the transaction");
            }
        }
    };
    tokio::join!(subject.run(&insert), follow, scan);
    subject.assert_no_resync(&bench).await;
}
