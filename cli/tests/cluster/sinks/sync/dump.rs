//! The commonest target: the source's own schema, from `pg_dump -s`.

use watchd_postgres::scratch::ScratchPostgres;

use super::{Copy, catch_up, small_cluster};
use crate::support::major;

const SHOP: &str = "
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
      AS 'BEGIN NEW.updated_at = clock_timestamp(); RETURN NEW; END';
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
      AS 'BEGIN INSERT INTO public.audit (what) VALUES (TG_OP); RETURN NULL; END';
    CREATE SEQUENCE countdown INCREMENT -1;
    CREATE TABLE audit (id bigserial PRIMARY KEY, what text);
    CREATE TABLE customers (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, email text UNIQUE,
      shout text GENERATED ALWAYS AS (upper(email)) STORED, updated_at timestamptz);
    CREATE TABLE orders (code text PRIMARY KEY, number int GENERATED ALWAYS AS IDENTITY,
      ticket int DEFAULT nextval('countdown'), customer int NOT NULL REFERENCES customers ON DELETE CASCADE);
    CREATE TABLE tags (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
    CREATE TABLE cities (id int PRIMARY KEY, name text);
    CREATE TABLE capitals (PRIMARY KEY (id)) INHERITS (cities);
    CREATE TABLE visits (day int PRIMARY KEY, customer int REFERENCES customers) PARTITION BY RANGE (day);
    CREATE TABLE early PARTITION OF visits FOR VALUES FROM (0) TO (10);
    CREATE TABLE late PARTITION OF visits DEFAULT;
    CREATE TRIGGER touch BEFORE INSERT OR UPDATE ON customers FOR EACH ROW EXECUTE FUNCTION touch();
    CREATE TRIGGER audit AFTER INSERT OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION audit();
    CREATE RULE noted AS ON UPDATE TO capitals DO ALSO INSERT INTO audit (what) VALUES ('rule');
    INSERT INTO customers (email) VALUES ('a'), ('b'), ('c');
    INSERT INTO orders (code, customer) VALUES ('x', 1), ('y', 2);
    INSERT INTO tags DEFAULT VALUES;
    INSERT INTO cities VALUES (1, 'Bergen'), (2, 'Lyon'); INSERT INTO capitals VALUES (1, 'Oslo'), (3, 'Paris');
    INSERT INTO visits VALUES (1, 1), (20, 3);
    CREATE PUBLICATION watchd FOR ALL TABLES";

const NAMES: &str = "orders capitals cities audit visits tags customers";
const TABLES: [&str; 7] =
    ["orders", "capitals", "ONLY cities", "audit", "visits", "tags", "customers"];

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_dump_of_the_schema_is_filled_with_one_privilege() {
    let cluster = small_cluster(SHOP, 1).await;
    cluster.sql("CREATE ROLE app LOGIN").await.unwrap();
    let mut copy =
        Copy::new(&cluster, "copy", NAMES, "ALTER DATABASE copy OWNER TO app").await.by_role("app");
    let program = |name: &str| ScratchPostgres::bin_dir().unwrap().join(name);
    let dump = cluster.root().join("schema.sql");
    let mut pg_dump = tokio::process::Command::new(program("pg_dump"));
    pg_dump
        .args(["-s", "--no-owner", "--no-publications", &cluster.postgres.url(), "-f"])
        .arg(&dump);
    assert!(pg_dump.status().await.unwrap().success());
    let mut psql = tokio::process::Command::new(program("psql"));
    psql.args(["-qX", "-vON_ERROR_STOP=1", &copy.url.replace("//postgres@", "//app@"), "-f"])
        .arg(&dump);
    assert!(psql.output().await.unwrap().status.success());

    let message =
        copy.stops(&["orders_customer_fkey", "one privilege", "session_replication_role"]).await;
    let grant = message.rsplit_once("run: ").unwrap().1;
    assert_eq!(grant.starts_with("GRANT SET ON PARAMETER"), major() >= 15);
    copy.run(grant).await;
    copy.catches_up(&TABLES).await;
    copy.run("ALTER TABLE orders ADD note text; UPDATE orders SET note = 'mine'").await;
    cluster.sql("UPDATE orders SET number = DEFAULT WHERE code = 'y'").await.unwrap();
    copy.catches_up(&["(SELECT code, number FROM orders) orders"]).await;
    assert_eq!(copy.value("SELECT note FROM orders WHERE code = 'y'").await, "mine");
    copy.run("ALTER TABLE orders DROP note").await;

    for change in [
        "UPDATE customers SET email = 'z' WHERE id = 1; DELETE FROM customers WHERE id = 2;
         INSERT INTO orders (code, customer) VALUES ('z', 3); UPDATE orders SET number = DEFAULT WHERE code = 'x';
         UPDATE capitals SET name = 'Roma' WHERE id = 3; UPDATE ONLY cities SET name = 'Bodo' WHERE id = 1;
         UPDATE visits SET day = 30 WHERE day = 1; UPDATE tags SET id = DEFAULT",
        "DELETE FROM ONLY cities WHERE id = 1",
        "TRUNCATE ONLY cities",
        "ALTER TABLE cities RENAME name TO title; ALTER TABLE customers ADD vip bool DEFAULT true",
    ] {
        cluster.sql(change).await.unwrap();
        copy.catches_up(&TABLES).await;
    }

    // It can take over the writes.
    let next = "INSERT INTO customers (email) VALUES ('new'); INSERT INTO orders (code, customer) VALUES ('new', 4)";
    copy.run(next).await;
    cluster.sql(next).await.unwrap();
    copy.assert_equal(&["orders", "audit"]).await;

    copy.line += " --overwrite";
    cluster.sql("ALTER TABLE orders DROP customer").await.unwrap();
    copy.catches_up(&["(SELECT code, number FROM orders) orders"]).await;
}

#[tokio::test]
async fn a_role_needs_no_more_than_a_schema_of_its_own() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);
        CREATE ROLE app LOGIN; CREATE PUBLICATION watchd FOR TABLE t";
    let cluster = small_cluster(setup, 1).await;
    let closed = "REVOKE CREATE ON SCHEMA public FROM PUBLIC";
    let copy = Copy::new(&cluster, "copy", "t", closed).await.by_role("app");
    copy.stops(&["cannot create watchd_sinks", "own a schema"]).await;
    copy.run("CREATE SCHEMA \"My copy\" AUTHORIZATION app; SET search_path = \"My copy\"").await;
    copy.catches_up(&["t"]).await;

    // It stays there when it could go elsewhere, and another role finds it.
    copy.run("GRANT CREATE ON SCHEMA public TO app").await;
    cluster.sql("INSERT INTO t VALUES (2)").await.unwrap();
    copy.catches_up(&["t"]).await;
    assert_eq!(copy.value("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").await, "0");
    catch_up(&cluster, &format!("sync t --into {}", copy.url)).await;
    cluster.succeed(&["verify", "--into", &copy.url]).await.unwrap();
    copy.run("DELETE FROM t").await;
    let found = cluster.run(&["verify", "--into", &copy.url]).await.unwrap();
    assert!(
        String::from_utf8(found.stderr)
            .unwrap()
            .contains(r#"differs from the source in "My copy".t"#)
    );

    copy.run("DROP TABLE t; REVOKE CREATE ON SCHEMA public FROM app").await;
    copy.stops(&["GRANT SELECT, INSERT, UPDATE, DELETE ON public.t TO app"]).await;
}
