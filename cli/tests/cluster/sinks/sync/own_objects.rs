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
