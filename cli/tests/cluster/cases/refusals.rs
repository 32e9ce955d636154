//! A table that cannot be kept equal is refused alone, and comes back once it is mended.

use super::bench::{LISTED, Plan};
use super::case::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_refusal_gives_the_sql_that_brings_the_table_back() {
    let cases = [
        refused(
            "no key",
            &["ALTER TABLE t DROP CONSTRAINT t_pkey", "INSERT INTO t VALUES (50)"],
            "no primary key",
        ),
        refused(
            "no key under FULL",
            &["ALTER TABLE t REPLICA IDENTITY FULL, DROP CONSTRAINT t_pkey", WRITE],
            "no primary key",
        ),
        refused(
            "a deferrable key",
            &["ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id) DEFERRABLE"],
            "deferrable",
        ),
        refused(
            "no replica identity",
            &["ALTER TABLE t REPLICA IDENTITY NOTHING"],
            "no replica identity",
        ),
        refused("the identity's index dropped", &["DROP INDEX by_id"], "no replica identity")
            .after(
                "CREATE UNIQUE INDEX by_id ON t (id);
                 ALTER TABLE t REPLICA IDENTITY USING INDEX by_id",
            ),
        refused("--key-index names an index that is gone", &["DROP INDEX by_id"], "no such index")
            .after("CREATE UNIQUE INDEX by_id ON t (id); ALTER TABLE t REPLICA IDENTITY FULL")
            .keyed_by("by_id"),
        refused(
            "--key-index names an index that is not logged",
            &["ALTER TABLE t REPLICA IDENTITY DEFAULT"],
            "do not carry",
        )
        .after("CREATE UNIQUE INDEX by_id ON t (id); ALTER TABLE t REPLICA IDENTITY FULL")
        .keyed_by("by_id"),
        refused(
            "a column list without the key",
            &["ALTER PUBLICATION watchd DROP TABLE t;
                 ALTER PUBLICATION watchd ADD TABLE t (v)"],
            "is not published",
        )
        .mended_by("ALTER PUBLICATION watchd DROP TABLE t; ALTER PUBLICATION watchd ADD TABLE t")
        .since(15),
        refused("no SELECT", &["REVOKE SELECT ON t FROM watcher", WRITE], "may not read"),
        refused("no USAGE", &["REVOKE USAGE ON SCHEMA $schema FROM watcher", WRITE], "may not use"),
        // Its mend holds for the whole server, so it can be seen only once.
        refused(
            "row-level security",
            &["ALTER TABLE t ENABLE ROW LEVEL SECURITY", WRITE],
            "BYPASSRLS",
        )
        .mended_by("ALTER ROLE watcher BYPASSRLS")
        .only_while_running(),
        refused(
            "out of the publication",
            &["ALTER PUBLICATION watchd DROP TABLE t", WRITE],
            "not in publication",
        )
        .mended_by("ALTER PUBLICATION watchd ADD TABLE t"),
        refused("dropped", &["DROP TABLE t"], "not in publication")
            .mended_by("CREATE TABLE t (id int PRIMARY KEY); ALTER PUBLICATION watchd ADD TABLE t"),
    ];
    check(Plan::publishing(LISTED), cases).await;
}
