mod dump;
mod losses;
mod own_objects;
mod patches;
mod reactions;
mod values;
mod verify;

use std::path::PathBuf;

use serde_json::json;
use tempfile::TempDir;
use tokio_postgres::Client;
use watchd_jepsen::{Cluster, eventually};

use super::{catch_up, database, logged, refused, small_cluster, spawn, sqlite};
use crate::support::{select, sorted};

const TABLES: &str = r#"
    CREATE TYPE mood AS ENUM ('ok', 'it''s');
    CREATE TABLE users (id int PRIMARY KEY, "user" varchar(3), first_name varchar(3), last_name text);
    INSERT INTO users SELECT id, 'u' || id, 'F' || id, 'L''); --' FROM generate_series(1, 20) id;
    CREATE TABLE kinds (id numeric PRIMARY KEY, m mood, b bytea, f float8, yes bool, a int[], j json, c char(3));
    INSERT INTO kinds VALUES (1.0, 'it''s', '\x00ff', 'NaN', true, '{1,NULL}', '{"a":  1}', 'x');
    CREATE TABLE words (word text PRIMARY KEY, n int);
    INSERT INTO words SELECT chr(65 + n % 2 * 32 + n % 26) || n, n FROM generate_series(1, 300) n;
    CREATE PUBLICATION watchd FOR ALL TABLES"#;

const MAPPING: &str = "\u{feff}[tables.users]\r\nrename = { user = \"username\" }\r\n\
    drop = [\"first_name\", \"last_name\"]\r\ncompute = { full_name = \"first_name || ' ' || last_name\" }\r\n";

async fn is_equal(cluster: &Cluster, target: &Client, table: &str) -> bool {
    let source = cluster.postgres.client().await.unwrap();
    let all = format!("SELECT * FROM {table}");
    sorted(select(&source, &all).await) == sorted(select(target, &all).await)
}

/// A target database on the source's server, and the command that fills it.
struct Copy<'a> {
    cluster: &'a Cluster,
    url: String,
    sql: Client,
    line: String,
}

impl<'a> Copy<'a> {
    async fn new(cluster: &'a Cluster, name: &str, tables: &str, setup: &str) -> Self {
        let (url, sql) = database(cluster, name, "").await;
        sql.batch_execute(setup).await.unwrap();
        Self { cluster, line: format!("sync {tables} --into {url}"), url, sql }
    }

    fn by_role(self, role: &str) -> Self {
        let login = format!("//{role}@");
        let line = self.line.replace("//postgres@", &login);
        Self { line, ..self }
    }

    async fn run(&self, sql: &str) {
        self.sql.batch_execute(sql).await.unwrap();
    }

    async fn value(&self, query: &str) -> String {
        let rows = select(&self.sql, &format!("SELECT ({query})::text AS value")).await;
        rows[0]["value"].as_str().unwrap_or("NULL").to_owned()
    }

    /// `tables` are FROM items, or queries in parentheses with an alias.
    async fn assert_equal(&self, tables: &[&str]) {
        let source = self.cluster.postgres.client().await.unwrap();
        for table in tables {
            let all = format!("SELECT * FROM {table}");
            let copied = sorted(select(&self.sql, &all).await);
            assert_eq!(copied, sorted(select(&source, &all).await), "{table}");
        }
    }

    async fn catches_up(&self, tables: &[&str]) {
        catch_up(self.cluster, &self.line).await;
        self.assert_equal(tables).await;
    }

    async fn stops(&self, words: &[&str]) -> String {
        refused(self.cluster, &format!("{} --until now", self.line), words).await
    }
}

/// The same in SQLite.
struct FileCopy<'a> {
    cluster: &'a Cluster,
    path: PathBuf,
    line: String,
}

impl<'a> FileCopy<'a> {
    fn new(cluster: &'a Cluster, name: &str, tables: &str, setup: &str) -> Self {
        let path = cluster.root().join(format!("{name}.db"));
        let copy =
            Self { cluster, line: format!("sync {tables} --into sqlite:{}", path.display()), path };
        copy.run(setup);
        copy
    }

    fn run(&self, sql: &str) {
        rusqlite::Connection::open(&self.path).unwrap().execute_batch(sql).unwrap();
    }

    /// Catches up, and gives the query's one value.
    async fn then(&self, query: &str) -> String {
        catch_up(self.cluster, &self.line).await;
        sqlite(&self.path, &format!("SELECT coalesce(({query}), 'NULL') || ''")).remove(0)
    }

    async fn stops(&self, words: &[&str]) -> String {
        refused(self.cluster, &format!("{} --until now", self.line), words).await
    }
}

#[tokio::test]
async fn tables_stay_equal_through_changes_mappings_and_refusals() {
    let cluster = small_cluster(TABLES, 1).await;
    let dir = TempDir::new().unwrap();
    let ((url, target), file) = (database(&cluster, "copy", "").await, dir.path().join("copy.db"));
    let into = [
        format!("sync users kinds --into {url}"),
        format!("sync users kinds --into sqlite:{}", file.display()),
    ];
    let check = async || {
        tokio::join!(catch_up(&cluster, &into[0]), catch_up(&cluster, &into[1]));
        assert!(
            is_equal(&cluster, &target, "users").await
                && is_equal(&cluster, &target, "kinds").await
        );
        let sql = r#"SELECT id || "user" AS line FROM users ORDER BY id"#;
        let copied =
            Vec::from_iter(sqlite(&file, sql).into_iter().map(|line| json!({ "line": line })));
        assert_eq!(copied, select(&target, sql).await);
    };
    target
        .batch_execute(r#"CREATE TABLE users (id int PRIMARY KEY); INSERT INTO users VALUES (99)"#)
        .await
        .unwrap();
    refused(&cluster, &into[0], &["did not put there", "--overwrite"]).await;
    refused(
        &cluster,
        &format!("sync users --overwrite --into {}", cluster.postgres.url()),
        &["the source itself"],
    )
    .await;
    catch_up(&cluster, &format!("{} --overwrite", into[0])).await;
    check().await;

    cluster
        .sql(
            "ALTER TABLE users ADD age int; UPDATE users SET id = 100, age = 3 WHERE id = 1;
        DELETE FROM users WHERE id = 2; UPDATE kinds SET id = 1.00",
        )
        .await
        .unwrap();
    check().await;
    let kinds = "SELECT id || m || hex(b) || f || yes || a || j || c FROM kinds";
    assert_eq!(sqlite(&file, kinds), [r#"1it's00FFNaN1{1,NULL}{"a":  1}x  "#]);

    // A repair follows the columns.
    cluster.sql("TRUNCATE users; INSERT INTO users VALUES (1, 'a', 'Ann', 'Lee'), (2, 'b', 'Bo', 'Yu');
        DELETE FROM kinds; INSERT INTO kinds VALUES (2); ALTER TABLE kinds DROP j, ALTER f TYPE text").await.unwrap();
    check().await;
    assert_eq!(sqlite(&file, "SELECT id FROM kinds"), ["2"]);

    target
        .batch_execute("DROP TABLE kinds; CREATE UNIQUE INDEX ON users (first_name)")
        .await
        .unwrap();
    rusqlite::Connection::open(&file).unwrap().execute_batch("DROP TABLE users").unwrap();
    check().await;

    // The swap passes the target's own index only in the source's order. The long value is not cut short.
    target.batch_execute("ALTER TABLE users ALTER last_name TYPE varchar(3)").await.unwrap();
    cluster.sql("UPDATE users SET first_name = 'x' WHERE id = 1; UPDATE users SET first_name = 'Ann' WHERE id = 2;
        UPDATE users SET first_name = 'Bo' WHERE id = 1").await.unwrap();
    cluster.sql("INSERT INTO users VALUES (3, 'c')").await.unwrap();
    cluster
        .sql("INSERT INTO users VALUES (5, 'e'); INSERT INTO users VALUES (4, 'd', 'Di', 'Longer')")
        .await
        .unwrap();
    refused(&cluster, &into[0], &[r#"key ["4"]"#, "too long"]).await;
    let names = select(
        &target,
        "SELECT string_agg(coalesce(first_name, '?'), ' ' ORDER BY id) AS names FROM users",
    )
    .await;
    assert_eq!(names, [json!({ "names": "Bo Ann ?" })]);
    target.batch_execute("ALTER TABLE users ALTER last_name TYPE text").await.unwrap();
    check().await;

    let mapping = dir.path().join("mapping.toml");
    let mapped = |index: usize| format!("{} --mapping {}", into[index], mapping.display());
    for (good, bad, complaint) in [
        ("rename", "renmae", ["line 2", "renmae"]),
        ("{ user", "{ usr", ["line 2", "no column \"usr\""]),
        ("[\"first_name\"", "[\"id\"", ["line 3", "key"]),
        ("|| last_name", "|| surname", ["line 4", "surname"]),
        ("tables.users", "tables.user", ["line 1", "not among"]),
        ("drop = [", "keep = [\"user\", ", ["line 3", "\"id\" is in the key"]),
        ("drop = [", "keep = [\"id\", ", ["line 2", "not among the columns that are kept"]),
        ("drop = [", "keep = [\"id\"]\ndrop = [", ["line 3", "not both"]),
    ] {
        std::fs::write(&mapping, MAPPING.replace(good, bad)).unwrap();
        refused(&cluster, &format!("{} --rebuild", mapped(0)), &complaint).await;
        refused(&cluster, &format!("{} --rebuild", mapped(1)), &complaint).await;
    }
    std::fs::write(&mapping, MAPPING).unwrap();
    for index in [0, 1] {
        refused(&cluster, &mapped(index), &["mapping", "--rebuild"]).await;
        catch_up(&cluster, &format!("{} --rebuild", mapped(index))).await;
        refused(&cluster, &into[index], &["mapping", "--rebuild"]).await;
    }
    cluster
        .sql(
            "ALTER TABLE users ALTER \"user\" TYPE varchar(9), ALTER first_name TYPE varchar(9);
        UPDATE users SET \"user\" = 'bobby', first_name = 'Bobby', last_name = 'Ng' WHERE id = 1",
        )
        .await
        .unwrap();
    tokio::join!(async { catch_up(&cluster, &mapped(0)).await }, async {
        catch_up(&cluster, &mapped(1)).await
    });
    let row = select(&target, "SELECT username, full_name FROM users WHERE id = 1").await;
    assert_eq!(row, [json!({ "username": "bobby", "full_name": "Bobby Ng" })]);
    assert_eq!(
        sqlite(&file, "SELECT username || full_name FROM users WHERE id = 1"),
        ["bobbyBobby Ng"]
    );

    let other = small_cluster(TABLES, 1).await;
    refused(&other, &mapped(0), &["another database", "--name"]).await;

    target.batch_execute("UPDATE watchd_sinks SET format = 2").await.unwrap();
    refused(&cluster, &mapped(0), &["format 2", "newer watchd"]).await;
}

#[tokio::test]
async fn what_a_user_does_to_the_target_is_never_passed_over() {
    let cluster = small_cluster(TABLES, 1).await;
    let dir = TempDir::new().unwrap();
    let (url, target) = database(&cluster, "copy", "").await;
    let line = format!("sync words --into {url}");
    catch_up(&cluster, &line).await;

    let mut running = spawn(&cluster, &line);
    for change in ["", "DROP TABLE words; CREATE TABLE words (word text PRIMARY KEY, n int)"] {
        target.batch_execute(change).await.unwrap();
        cluster.sql("UPDATE words SET n = n + 1 WHERE word = 'b1'").await.unwrap();
        let equal = async || is_equal(&cluster, &target, "words").await.then_some(());
        eventually("the target equals the source", equal).await.unwrap();
    }
    refused(&cluster, &format!("{line} --rebuild --until now --timeout 2s"), &["stands by"]).await;
    running.kill().await.unwrap();

    let line = format!("sync users --into {url}");
    catch_up(&cluster, &line).await;
    let own = "ALTER TABLE users ADD note text DEFAULT 'mine';
        CREATE TABLE orders (of int REFERENCES users DEFERRABLE); INSERT INTO orders VALUES (1)";
    target.batch_execute(own).await.unwrap();
    cluster.sql("ALTER TABLE users ADD note text").await.unwrap();
    refused(&cluster, &line, &["\"note\"", "--rebuild"]).await;
    cluster.sql("ALTER TABLE users DROP last_name").await.unwrap();
    catch_up(&cluster, &format!("{line} --rebuild")).await;
    assert!(is_equal(&cluster, &target, "users").await);

    let mapping = dir.path().join("big.toml");
    let file = dir.path().join("big.db");
    std::fs::write(&mapping, "[tables.kinds]\ncompute = { big = 'id > 100' }").unwrap();
    catch_up(
        &cluster,
        &format!("sync kinds --mapping {} --into sqlite:{}", mapping.display(), file.display()),
    )
    .await;
    assert_eq!(sqlite(&file, "SELECT big || '' FROM kinds"), ["0"]);
}

#[tokio::test]
async fn shared_ranges_leave_each_others_rows_alone_under_any_collation() {
    let cluster = small_cluster(TABLES, 2).await;
    let (url, target) = database(&cluster, "copy", "").await;
    let unlike_bytes = r#"CREATE TABLE words (word text COLLATE "en-x-icu" PRIMARY KEY, n int)"#;
    target.batch_execute(unlike_bytes).await.unwrap();
    let line = format!("sync words --name words --into {url}");
    let sharded = format!("{line} --sharded");
    let mut instances = [spawn(&cluster, &sharded), spawn(&cluster, &sharded)];
    let equal = async || {
        let probe = async || is_equal(&cluster, &target, "words").await.then_some(());
        eventually("the target equals the source", probe).await.unwrap()
    };
    equal().await;
    let both_active = async || {
        let sink = cluster.status().await.ok()?["sinks"][0].take();
        (sink["active"].as_array()?.len() == 2 && sink["margin_bytes"].is_u64()).then_some(sink)
    };
    let sink = eventually("both are active", both_active).await.unwrap();
    assert_eq!((&sink["name"], &sink["behind_horizon"]), (&json!("words"), &json!(false)));

    let refill = "TRUNCATE words; INSERT INTO words SELECT chr(65 + n % 2 * 32 + n % 26) || n, -n FROM generate_series(1, 200) n";
    cluster.sql(refill).await.unwrap();
    equal().await;
    cluster.sql("ALTER TABLE words ADD seen bool DEFAULT true").await.unwrap();
    equal().await;

    // One instance goes on from all of those cursors, with no snapshot.
    for instance in &mut instances {
        instance.kill().await.unwrap();
    }
    let untouched = "SELECT xmin::text FROM words WHERE n = -1";
    let before = select(&target, untouched).await;
    cluster.sql("DELETE FROM words WHERE n % 2 = 0").await.unwrap();
    catch_up(&cluster, &line).await;
    assert!(is_equal(&cluster, &target, "words").await);
    assert_eq!(select(&target, untouched).await, before);
    assert_eq!(select(&target, "SELECT 1 FROM watchd_cursors").await.len(), 1);
}
