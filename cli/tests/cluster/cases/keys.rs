//! Which columns are the key, and that keys are as distinct and as ordered as in SQL.

use super::bench::{LISTED, Plan};
use super::case::*;

const TENANTS: &str = "
    CREATE TABLE t (id int PRIMARY KEY, tenant_id int NOT NULL, v text);
    CREATE UNIQUE INDEX by_tenant ON t (tenant_id, id);
    INSERT INTO t SELECT id, id % 5, 'v' FROM generate_series(1, 40) id";
const BY_TENANT: &str = "SELECT * FROM t ORDER BY tenant_id, id";
const MOVES: &[&str] = &[
    WRITE,
    "UPDATE t SET tenant_id = 4 - tenant_id WHERE id < 20",
    "UPDATE t SET id = -id WHERE id > 30",
    "DELETE FROM t WHERE tenant_id = 2",
];

/// Not every server is built with ICU, and not every system has a locale.
const LINGUISTIC: &str = "DO $$ BEGIN EXECUTE (
    SELECT format('CREATE COLLATION linguistic FROM %I', collname) FROM pg_collation
    ORDER BY array_position('{und-x-icu,en_US.utf8,POSIX}', collname) LIMIT 1); END $$";

/// Values that must all be distinct keys, in the order of the server's ORDER BY.
const ORDERED: &[(&str, &str)] = &[
    ("int2", "-32768|-1|0|1|9|10|32767"),
    ("int8", "-9223372036854775808|-10|-9|0|256|255|9223372036854775807"),
    ("oid", "0|9|10|2147483648|4294967295"),
    ("bool", "t|f"),
    (
        "numeric",
        "NaN|Infinity|-Infinity|0|-0.001|0.001|0.0011|-10|-9.99|9.99|10|1e30|-1e30|12345678901234567890.5|12345678901234567890.25",
    ),
    (
        "uuid",
        "ffffffff-0000-0000-0000-000000000000|00000000-0000-0000-0000-000000000001|80000000-0000-0000-0000-000000000000",
    ),
    ("bytea", r"\x|\x00|\x0000|\x0001|\x01|\xff|\xff00|\x00ff"),
    (
        "date",
        "infinity|-infinity|4713-01-01 BC|0001-12-31 BC|0001-01-01|1999-12-31|2000-01-01|10000-01-01|5874897-12-31",
    ),
    ("time", "00:00|24:00|09:59:59.999999|10:00|10:00:00.5|10:00:00.05"),
    (
        "timestamp",
        "infinity|-infinity|4713-01-01 BC|0044-03-15 12:00 BC|1969-12-31 23:59:59.9|2024-02-29|294276-12-31 23:59:59.999999",
    ),
    (
        "timestamptz",
        "infinity|-infinity|0044-03-15 12:00+01 BC|2024-01-01 00:00+14|2023-12-31 23:00-12|294276-12-31 23:59:59+00",
    ),
    ("text", "|a|B|_x|a b|ab|é|z|→|😀"),
    ("char(4)", "|a|a b|ab|B"),
];

/// Half of the values come by the seed, and half by the stream.
fn ordered(sql_type: &str, values: &str, order: &str) -> Case {
    let insert = |parity: u8| {
        format!(
            "INSERT INTO t SELECT value::{sql_type}, n FROM unnest(string_to_array('{values}', '|'))
             WITH ORDINALITY AS given (value, n) WHERE n % 2 = {parity}"
        )
    };
    equal(&format!("keys of {sql_type}"), &[&insert(0), "UPDATE t SET n = -n"])
        .on(&format!("CREATE TABLE t (k {sql_type} PRIMARY KEY, n int); {}", insert(1)))
        .equal_to(&format!("SELECT * FROM t ORDER BY {order}"))
        .only_while_running()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn keys_are_distinct_and_in_their_documented_order() {
    let by_text = r#"k::text COLLATE "C""#;
    let others = [
        ordered("text COLLATE linguistic", "a|B|_x|A|b|é", by_text).before(LINGUISTIC),
        ordered("float8", "NaN|-Infinity|-1.5|0|1e-300|10|9|1e+300", by_text),
        ordered("interval", "1 day|25 hours|-1 year|10 days", by_text),
        ordered("int[]", "{}|{1}|{1,2}|{10}|{9}|{NULL}", by_text),
        equal(
            "keys that join to the same text",
            &["INSERT INTO t VALUES ('a', 'bc'), ('', 'abc'), ('abc', '')"],
        )
        .on("CREATE TABLE t (a text, b text, PRIMARY KEY (a, b)); INSERT INTO t VALUES ('ab', 'c')")
        .equal_to("SELECT * FROM t ORDER BY a, b"),
        equal("a key respelt as an equal one", &["UPDATE t SET k = 1.00", "UPDATE t SET v = 'x'"])
            .on("CREATE TABLE t (k numeric PRIMARY KEY, v text); INSERT INTO t VALUES (1.0)"),
        equal("keys that trade places", &["UPDATE t SET id = -id; UPDATE t SET id = 41 + id"]),
        equal("a key with included columns", &[WRITE, "UPDATE t SET id = -id"])
            .after("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id) INCLUDE (v)"),
        equal("the primary key under FULL", MOVES)
            .on(TENANTS)
            .after("ALTER TABLE t REPLICA IDENTITY FULL"),
        equal("a tenant's key by USING INDEX", MOVES)
            .on(TENANTS)
            .after("ALTER TABLE t REPLICA IDENTITY USING INDEX by_tenant")
            .equal_to(BY_TENANT),
        equal("a tenant's key by --key-index under FULL", MOVES)
            .on(TENANTS)
            .after("ALTER TABLE t REPLICA IDENTITY FULL")
            .keyed_by("by_tenant")
            .equal_to(BY_TENANT),
    ];
    let cases = ORDERED.iter().map(|(sql_type, values)| ordered(sql_type, values, "k"));
    check(Plan::publishing(LISTED), cases.chain(others)).await;
}
