//! Triggers that fire in the target may do their own work, and may not change the copy.

use super::{Copy, FileCopy, small_cluster};

const TABLES: &str =
    "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE u (id int PRIMARY KEY)";

fn trigger(name: &str, when: &str, body: &str) -> String {
    format!(
        "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {body}; END$$;
         CREATE {} FOR EACH ROW EXECUTE FUNCTION {name}(); ALTER TABLE t ENABLE ALWAYS TRIGGER {name}",
        when.replace("NAME", name)
    )
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_trigger_that_would_change_the_copy_is_named() {
    let setup = format!(
        "{TABLES}; INSERT INTO t VALUES (1, 'a'); CREATE PUBLICATION watchd FOR ALL TABLES"
    );
    let cluster = small_cluster(&setup, 1).await;
    let own = format!(
        "{TABLES}; ALTER TABLE t ADD length int; CREATE TABLE log (id int); {}; {}",
        trigger(
            "measure",
            "TRIGGER NAME BEFORE INSERT OR UPDATE ON t",
            "NEW.length = length(NEW.v); RETURN NEW"
        ),
        trigger(
            "log",
            "TRIGGER NAME AFTER INSERT ON t",
            "INSERT INTO log VALUES (NEW.id); RETURN NULL"
        ),
    );
    let copy = Copy::new(&cluster, "copy", "t u", &own).await;
    let equal = ["(SELECT id, v FROM t) t", "u"];
    copy.catches_up(&equal).await;
    assert_eq!(copy.value("SELECT length || ' ' || (SELECT id FROM log) FROM t").await, "1 1");

    cluster.sql("UPDATE t SET v = 'bb'").await.unwrap();
    let before = "TRIGGER NAME BEFORE UPDATE ON t";
    let deferred = "CONSTRAINT TRIGGER NAME AFTER UPDATE ON t INITIALLY DEFERRED";
    for (name, when, body) in [
        ("shout", before, "NEW.v = upper(NEW.v); RETURN NEW"),
        ("skip", before, "RETURN NULL"),
        (
            "undo",
            "TRIGGER NAME AFTER UPDATE ON t",
            "UPDATE t SET v = 'x' WHERE v <> 'x'; RETURN NULL",
        ),
        ("spill", deferred, "INSERT INTO u VALUES (7); RETURN NULL"),
    ] {
        copy.run(&trigger(name, when, body)).await;
        copy.stops(&["triggers", name]).await;
        assert_eq!(copy.value("SELECT v || (SELECT count(*) FROM u) FROM t").await, "a0");
        copy.run(&format!("DROP TRIGGER {name} ON t")).await;
    }
    copy.run("CREATE RULE mute AS ON UPDATE TO t DO INSTEAD NOTHING; ALTER TABLE t ENABLE REPLICA RULE mute").await;
    copy.stops(&["rule mute"]).await;
    copy.run("DROP RULE mute ON t").await;
    copy.catches_up(&equal).await;

    let own = format!(
        "{TABLES}; CREATE TABLE log (id UNIQUE); CREATE TRIGGER log AFTER INSERT ON t \
         BEGIN INSERT OR IGNORE INTO log VALUES (NEW.id), (NEW.id); END"
    );
    let file = FileCopy::new(&cluster, "copy", "t u", &own);
    assert_eq!(file.then("SELECT v || (SELECT id FROM log) FROM t").await, "bb1");
    cluster.sql("UPDATE t SET v = 'c'").await.unwrap();
    for (name, rest) in [
        ("touch", "AFTER UPDATE ON t BEGIN UPDATE t SET v = 'x'; END"),
        ("spill", "AFTER UPDATE ON t BEGIN INSERT INTO u VALUES (7); END"),
        ("skip", "BEFORE UPDATE ON t BEGIN SELECT RAISE(IGNORE); END"),
    ] {
        file.run(&format!("CREATE TRIGGER {name} {rest}"));
        file.stops(&["trigger", name]).await;
        file.run(&format!("DROP TRIGGER {name}"));
    }
    assert_eq!(file.then("SELECT v FROM t").await, "c");
}

#[tokio::test]
async fn a_role_with_no_privilege_has_deferrable_foreign_keys_checked() {
    let tables = "CREATE TABLE u (id int PRIMARY KEY); CREATE TABLE t (id int PRIMARY KEY, u int REFERENCES u DEFERRABLE)";
    let setup = format!(
        "{tables}; INSERT INTO u VALUES (1); INSERT INTO t VALUES (1, 1);
         CREATE ROLE app LOGIN; CREATE PUBLICATION watchd FOR ALL TABLES"
    );
    let cluster = small_cluster(&setup, 1).await;
    let owned = format!("GRANT CREATE ON SCHEMA public TO app; SET ROLE app; {tables}");
    let mut copy = Copy::new(&cluster, "copy", "t", &owned).await.by_role("app");
    copy.stops(&["t_u_fkey", "Sync that table too", "session_replication_role"]).await;
    copy.line += " u";
    copy.catches_up(&["t", "u"]).await;
    copy.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY").await;
    copy.stops(&["ALTER ROLE app BYPASSRLS"]).await;
}
