//! DDL on an ordinary table: what is routine, and what changes rows with no event.

use super::bench::{LISTED, Plan};
use super::case::*;

const ENUM: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TYPE pair AS (n int, m mood);
    CREATE TABLE t (id int PRIMARY KEY, v mood, nested pair[]);
    INSERT INTO t SELECT id, 'sad', ARRAY[(id, 'glad')::pair] FROM generate_series(1, 9) id";
const NAMES: &str = "
    CREATE SCHEMA $schema_far; CREATE TABLE $schema_far.u ();
    ALTER TABLE t ADD r regclass DEFAULT '$schema_far.u'";
const SECOND_COLUMN: &str = "ALTER TABLE t ADD w text DEFAULT 'w'";
const SWAP_COLUMNS: &str =
    "ALTER TABLE t RENAME v TO x; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME x TO w";
const UNPUBLISH: &str = "ALTER PUBLICATION watchd DROP TABLE t";
const PUBLISH: &str = "ALTER PUBLICATION watchd ADD TABLE t";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn routine_ddl_causes_no_resync() {
    let cases = [
        equal(
            "a nullable column",
            &[WRITE, "ALTER TABLE t ADD w int", "UPDATE t SET w = 1 WHERE id < 9"],
        ),
        equal("a nullable column that stays empty", &["ALTER TABLE t ADD w int"]),
        equal(
            "a column added between writes",
            &["DELETE FROM t WHERE id = 1; ALTER TABLE t ADD w int;
                 INSERT INTO t VALUES (1, 'a', 2)"],
        ),
        equal(
            "a default for new rows",
            &[
                "ALTER TABLE t ADD w int; ALTER TABLE t ALTER w SET DEFAULT 7",
                "INSERT INTO t VALUES (50)",
            ],
        ),
        equal(
            "indexes",
            &[
                "CREATE INDEX ON t (v)",
                "CREATE UNIQUE INDEX ON t (v, id)",
                "REINDEX TABLE t",
                WRITE,
            ],
        ),
        equal("constraints", &["ALTER TABLE t ALTER v SET NOT NULL, ADD CHECK (id > 0)", WRITE]),
        equal("VACUUM and ANALYZE", &[WRITE, "VACUUM FREEZE t", "ANALYZE t", WRITE]),
        equal("GRANT and COMMENT", &["GRANT ALL ON t TO PUBLIC; COMMENT ON TABLE t IS 'x'", WRITE]),
        equal("VACUUM FULL", &[WRITE, "VACUUM FULL t", WRITE]),
        equal("CLUSTER", &["CLUSTER t USING t_pkey"]),
        equal("a rewrite that changes nothing", &["ALTER TABLE t ALTER v TYPE text USING v || ''"]),
        equal("a longer varchar", &["ALTER TABLE t ALTER v TYPE varchar(20)", WRITE])
            .after("ALTER TABLE t ALTER v TYPE varchar(10)"),
        equal("a new table beside a regclass", &["CREATE TABLE other ()", WRITE]).after(NAMES),
        equal("the key's index rebuilt", &["REINDEX TABLE CONCURRENTLY t", WRITE]),
        equal(
            "a new enum label",
            &["ALTER TYPE mood ADD VALUE 'ok' BEFORE 'glad'", "UPDATE t SET v = 'ok'"],
        )
        .on(ENUM),
        equal(
            "REPLICA IDENTITY FULL, and back",
            &[
                "ALTER TABLE t REPLICA IDENTITY FULL",
                "UPDATE t SET id = -id",
                "ALTER TABLE t REPLICA IDENTITY DEFAULT",
                WRITE,
            ],
        ),
        equal(
            "DDL that is rolled back",
            &["BEGIN; ALTER TABLE t DROP v; TRUNCATE t; ROLLBACK", WRITE],
        ),
        equal("TRUNCATE", &["TRUNCATE t"]),
        equal(
            "TRUNCATE between inserts",
            &["INSERT INTO t VALUES (50); TRUNCATE t; INSERT INTO t VALUES (1), (51)"],
        ),
        equal("TRUNCATE of several tables", &["TRUNCATE u, t; INSERT INTO t VALUES (1)"])
            .after("CREATE TABLE u (id int PRIMARY KEY)")
            .publishing("TABLE t, u"),
        equal("DDL outside the column list", &["ALTER TABLE t DROP w, ADD x int DEFAULT 1", WRITE])
            .after(SECOND_COLUMN)
            .publishing("TABLE t (id, v)")
            .equal_to("SELECT id, v FROM t ORDER BY 1")
            .since(15),
    ];
    check(Plan::publishing(LISTED), cases).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ddl_that_changes_rows_is_a_resync() {
    let cases = [
        alter("a column with a default", &[SECOND_COLUMN]),
        alter("a default that later writes overrule", &["ALTER TABLE t ADD w int DEFAULT 7; UPDATE t SET w = 9 WHERE id < 9; UPDATE t SET w = NULL WHERE id = 9; ALTER TABLE t ALTER w DROP DEFAULT"]),
        alter("defaults of awkward types", &[r#"ALTER TABLE t ADD a text[] DEFAULT '{"a,b",NULL}', ADD b box DEFAULT '(1,1),(0,0)', ADD c text DEFAULT '', ADD d timestamptz DEFAULT now(), ADD e bytea DEFAULT 'x', ADD f jsonb DEFAULT '{"\\": 1}'"#]),
        alter("a column replaced by one of another type", &["ALTER TABLE t ADD next int; UPDATE t SET next = length(v); ALTER TABLE t DROP v; ALTER TABLE t RENAME next TO v; UPDATE t SET v = 0 WHERE id = 1"]),
        resync("a column replaced by one of its own type", &["ALTER TABLE t DROP v; ALTER TABLE t ADD v text DEFAULT 'new'; UPDATE t SET v = 'newer' WHERE id < 9"]),
        resync("a wider key", &[WRITE, "ALTER TABLE t ALTER id TYPE bigint", WRITE]),
        resync("a column with a volatile default",
            &["ALTER TABLE t ADD w float8 DEFAULT random()"],
        ),
        resync("a default that VACUUM FULL writes out", &[SECOND_COLUMN, "VACUUM FULL t"]),
        resync("another type", &["ALTER TABLE t ALTER v TYPE int USING length(v)"]),
        resync(
            "the same type with other values",
            &["ALTER TABLE t ALTER v TYPE text USING upper(v)"],
        ),
        resync("other keys of the same type", &["ALTER TABLE t ALTER id TYPE int USING id + 100"]),
        alter("a column dropped", &[WRITE, "ALTER TABLE t DROP v"]),
        alter("a column dropped and added again", &["ALTER TABLE t DROP v, ADD v text"]),
        alter("a column renamed",
            &["ALTER TABLE t RENAME v TO w", "UPDATE t SET w = 'w' WHERE id = 1"],
        ),
        resync("an enum label renamed", &["ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"]).on(ENUM),
        resync(
            "a label renamed in an array of composites",
            &["ALTER TYPE mood RENAME VALUE 'glad' TO 'merry'"],
        )
        .on(ENUM),
        resync(
            "a new enum whose label is used and renamed",
            &["CREATE TYPE state AS ENUM ('new'); ALTER TABLE t ADD s state; UPDATE t SET s = 'new';
                 ALTER TYPE state RENAME VALUE 'new' TO 'pending'"],
        ),
        resync(
            "a new composite that is used and gains a field",
            &["CREATE TYPE one AS (n int); ALTER TABLE t ADD o one; UPDATE t SET o = ROW(1);
                 ALTER TYPE one ADD ATTRIBUTE more int"],
        ),
        resync("a composite gains a field", &["ALTER TYPE pair ADD ATTRIBUTE more int"]).on(ENUM),
        resync("a table renamed that a regclass names", &["ALTER TABLE $schema_far.u RENAME TO w"])
            .after(NAMES),
        resync(
            "a schema renamed that a regclass names",
            &["ALTER SCHEMA $schema_far RENAME TO $schema_near"],
        )
        .after(NAMES),
        resync("a role renamed that an array names", &["ALTER ROLE $schema RENAME TO $schema_2"])
            .after("CREATE ROLE $schema; ALTER TABLE t ADD who regrole[] DEFAULT '{$schema}'"),
        resync(
            "another primary key",
            &["ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v)"],
        ).rekeyed(),
        resync(
            "a generated column made plain",
            &["ALTER TABLE t ALTER g DROP EXPRESSION; CREATE OR REPLACE VIEW shown AS TABLE t"],
        )
        .after(
            "ALTER TABLE t ADD g int GENERATED ALWAYS AS (id * 2) STORED;
                 CREATE VIEW shown AS SELECT id, v FROM t",
        )
        .equal_to("TABLE shown ORDER BY 1"),
        resync("out of the publication for a write", &[UNPUBLISH, WRITE, PUBLISH]).may_vanish(),
        resync(
            "another row filter",
            &["ALTER PUBLICATION watchd DROP TABLE t;
                 ALTER PUBLICATION watchd ADD TABLE t WHERE (id > 30);
                 CREATE OR REPLACE VIEW shown AS SELECT * FROM t WHERE id > 30"],
        )
        .after("CREATE VIEW shown AS SELECT * FROM t WHERE id < 20")
        .publishing("TABLE t WHERE (id < 20)")
        .equal_to("TABLE shown ORDER BY 1")
        .since(15),
        resync(
            "out of a published schema for a write",
            &[
                "CREATE SCHEMA $schema_away; ALTER TABLE t SET SCHEMA $schema_away",
                "UPDATE $schema_away.t SET v = 'away'",
                "ALTER TABLE $schema_away.t SET SCHEMA $schema",
            ],
        )
        .publishing("TABLES IN SCHEMA $schema")
        .may_vanish()
        .since(15),
        resync("dropped and created again", &["DROP TABLE t", PLAIN, WRITE, PUBLISH]).may_vanish(),
        resync(
            "two tables swapped by renaming",
            &["ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t;
                 ALTER TABLE x RENAME TO u"],
        )
        .after("CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (1, 'u')")
        .publishing("TABLE t, u"),
    ];
    check(Plan::publishing(LISTED), cases).await;
}

/// Each is one transaction, so that no look at the catalog can fall in between.
#[tokio::test(flavor = "multi_thread")]
async fn ddl_that_is_undone_leaves_no_difference() {
    let cases = [
        alter(
            "a column renamed and back",
            &["ALTER TABLE t RENAME v TO w; UPDATE t SET w = 'w'; ALTER TABLE t RENAME w TO v"],
        ),
        alter(
            "two columns swapped and back",
            &[&format!("{SWAP_COLUMNS}; {WRITE}; {SWAP_COLUMNS}")],
        )
        .after(SECOND_COLUMN),
        equal(
            "a column added and dropped",
            &[&format!("{SECOND_COLUMN}; {WRITE}; ALTER TABLE t DROP w")],
        ),
        resync(
            "an enum label renamed and back",
            &["ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'; UPDATE t SET nested = NULL;
                 ALTER TYPE mood RENAME VALUE 'blue' TO 'sad'"],
        )
        .on(ENUM),
        resync(
            "another replica identity and back",
            &["ALTER TABLE t REPLICA IDENTITY USING INDEX by_v; UPDATE t SET id = -id;
                 ALTER TABLE t REPLICA IDENTITY DEFAULT"],
        )
        .after("ALTER TABLE t ALTER v SET NOT NULL; CREATE UNIQUE INDEX by_v ON t (v)"),
        resync(
            "a key that was not unique for a time",
            &["ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t VALUES (1, 'twin');
                 DELETE FROM t WHERE v = 'twin'; ALTER TABLE t ADD PRIMARY KEY (id)"],
        )
        .after("ALTER TABLE t REPLICA IDENTITY FULL"),
        resync("unpublished and back", &[&format!("{UNPUBLISH}; {WRITE}; {PUBLISH}")]),
        resync(
            "a filter that its schema overrode for a write",
            &["ALTER PUBLICATION watchd ADD TABLES IN SCHEMA $schema; INSERT INTO t VALUES (50);
                 ALTER PUBLICATION watchd DROP TABLES IN SCHEMA $schema"],
        )
        .publishing("TABLE t WHERE (id < 20)")
        .equal_to("SELECT * FROM t WHERE id < 20 ORDER BY 1")
        .since(15),
        resync(
            "a filter that a stay in a published schema overrode",
            &["ALTER TABLE t SET SCHEMA $schema_open; INSERT INTO $schema_open.t VALUES (50);
                 ALTER TABLE $schema_open.t SET SCHEMA $schema"],
        )
        .before("CREATE SCHEMA $schema_open")
        .publishing("TABLE t WHERE (id < 20), TABLES IN SCHEMA $schema_open")
        .equal_to("SELECT * FROM t WHERE id < 20 ORDER BY 1")
        .since(15),
        equal(
            "a table renamed and back",
            &["ALTER TABLE t RENAME TO u; UPDATE u SET v = 'u'; ALTER TABLE u RENAME TO t"],
        ),
    ];
    check(Plan::publishing(LISTED), cases).await;
}
