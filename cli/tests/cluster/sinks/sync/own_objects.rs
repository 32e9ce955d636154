//! What the user adds to a target outlasts the source's migrations, and gets no column that is not meant for it.

use super::{Copy, FileCopy, catch_up, small_cluster};

#[tokio::test]
async fn indexes_views_and_columns_outlast_migrations() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL UNIQUE, n int, old text, v text);
        INSERT INTO t VALUES (1, 'a', 1, 'o', 'one'), (2, 'b', 2, 'o', 'two'); CREATE PUBLICATION watchd FOR TABLE t";
    let cluster = small_cluster(setup, 1).await;
    let copy = Copy::new(&cluster, "copy", "t", "").await;
    let file = FileCopy::new(&cluster, "copy", "t", "");
    tokio::join!(copy.catches_up(&["t"]), file.then("1"));
    let own =
        "CREATE INDEX by_v ON t (v); CREATE INDEX by_n ON t (n); CREATE INDEX by_old ON t (old, n);
        ALTER TABLE t ADD note text DEFAULT 'none'; UPDATE t SET note = 'mine' WHERE id = 1";
    copy.run(&format!("{own}; CREATE VIEW shown AS SELECT v FROM t")).await;
    file.run(own);

    let indexes = "SELECT string_agg(substring(indexdef, '\\(.*'), ' ' ORDER BY indexname) FROM pg_indexes WHERE tablename = 't'";
    let in_file = "SELECT group_concat(info.name, ' ') FROM (SELECT name FROM sqlite_schema WHERE name LIKE 'by%' ORDER BY 1) list, \
        pragma_index_info(list.name) info";
    let migrate = "ALTER TABLE t RENAME v TO w; ALTER TABLE t RENAME id TO number; ALTER TABLE t ALTER n TYPE numeric;
        ALTER TABLE t DROP old; ALTER TABLE t ADD secret text DEFAULT 's'; DELETE FROM t WHERE number = 2;
        INSERT INTO t (number, code) VALUES (3, 'c')";
    cluster.sql(migrate).await.unwrap();
    let copied = ["(SELECT number, code, n, w, secret FROM t) t"];
    let ((), indexed) = tokio::join!(copy.catches_up(&copied), file.then(in_file));
    assert_eq!(indexed, "n old n w");
    assert_eq!(copy.value(indexes).await, "(n) (old, n) (w) (number)");
    let notes =
        "SELECT string_agg(number || note || coalesce(old, '-'), ' ' ORDER BY number) FROM t";
    assert_eq!(copy.value(notes).await, "1mine- 3none-");
    assert_eq!(file.then(notes).await, "1mine- 3none-");
    assert_eq!(copy.value("SELECT max(v) FROM shown").await, "one");

    // Another key.
    cluster.sql("ALTER TABLE t REPLICA IDENTITY USING INDEX t_code_key").await.unwrap();
    tokio::join!(copy.stops(&["the key", "--rebuild"]), file.stops(&["the key", "--rebuild"]));
    catch_up(&cluster, &format!("{} --rebuild", copy.line)).await;
    assert_eq!(copy.value(indexes).await, "(n) (old, n) (w) (code)");
    assert_eq!(copy.value(notes).await, "1mine- 3none-");
    let rebuild = format!("{} --rebuild", file.line);
    super::refused(&cluster, &rebuild, &["would lose its column"]).await;
    file.run("DROP INDEX by_old; ALTER TABLE t DROP old; ALTER TABLE t DROP note");
    catch_up(&cluster, &rebuild).await;
    assert_eq!(file.then(in_file).await, "n w");
}

#[tokio::test]
async fn a_mapping_that_lists_its_columns_copies_no_new_one() {
    let table = "CREATE TABLE t (id int PRIMARY KEY, name text, hash text)";
    let setup = format!(
        "{table}; INSERT INTO t VALUES (1, 'a', 'h'); CREATE PUBLICATION watchd FOR TABLE t"
    );
    let cluster = small_cluster(&setup, 1).await;
    let mut copy = Copy::new(&cluster, "copy", "t", table).await;
    copy.catches_up(&["t"]).await;

    let mapping = cluster.root().join("mapping.toml");
    std::fs::write(&mapping, "[tables.t]\nkeep = ['id', 'name']").unwrap();
    copy.line += &format!(" --mapping {}", mapping.display());
    copy.stops(&["mapping", "--rebuild"]).await;
    catch_up(&cluster, &format!("{} --rebuild", copy.line)).await;
    for change in ["ADD mfa_secret text; UPDATE t SET mfa_secret = 's'", "ADD pin int DEFAULT 1"] {
        cluster.sql(&format!("ALTER TABLE t {change}")).await.unwrap();
        catch_up(&cluster, &copy.line).await;
        assert_eq!(
            copy.value("SELECT row_to_json(t) FROM t").await,
            r#"{"id":1,"name":"a","hash":null}"#
        );
    }
}

#[tokio::test]
async fn values_are_neither_lost_to_a_namesake_nor_left_over_from_one() {
    let table = "CREATE TABLE t (id numeric(10,2) PRIMARY KEY, notes text, adm bool DEFAULT true)";
    let setup = format!(
        "{table}; INSERT INTO t VALUES (1, 'theirs'), (2, 'theirs'); CREATE PUBLICATION watchd FOR TABLE t"
    );
    let cluster = small_cluster(&setup, 1).await;
    let mapping = cluster.root().join("mapping.toml");
    std::fs::write(&mapping, "[tables.t]\ndrop = ['notes']").unwrap();
    let made = Copy::new(&cluster, "made", &format!("t --mapping {}", mapping.display()), "").await;
    let sharded = Copy::new(&cluster, "sharded", "t --sharded", &table.replace("(10,2)", "")).await;
    tokio::join!(made.catches_up(&[]), sharded.catches_up(&["t"]));

    made.run(
        "ALTER TABLE t ADD notes text, ADD score int; UPDATE t SET notes = 'mine', score = 99",
    )
    .await;
    cluster.sql("ALTER TABLE t ALTER id TYPE numeric(12,4), DROP adm").await.unwrap();
    tokio::join!(made.catches_up(&["(SELECT id FROM t) t"]), sharded.catches_up(&[]));
    let own = "SELECT string_agg(notes || score, ' ') FROM t";
    assert_eq!(made.value(own).await, "mine99 mine99");
    cluster.sql("ALTER TABLE t ADD adm bool").await.unwrap();
    sharded.catches_up(&["(SELECT notes, adm FROM t) t"]).await;

    // As after a restore from a dump.
    made.run("UPDATE watchd_tables SET identity = '1'; ALTER TABLE t DROP notes").await;
    catch_up(&cluster, &format!("{} --overwrite", made.line)).await;
    made.run("UPDATE t SET score = score + id").await;
    cluster.sql("ALTER TABLE t ADD score int DEFAULT 0").await.unwrap();
    made.stops(&[r#"new column "score""#, "--rebuild"]).await;
    assert_eq!(made.value("SELECT sum(score) FROM t").await, "201");
}
