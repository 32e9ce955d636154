//! Each way to reach the source, through a whole cluster whose role has only REPLICATION and SELECT.

use std::fs::{self, File, Permissions};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Output;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tokio::process::Command;
use watchd_jepsen::{DEADLINE, Layout, eventually, free_address};
use watchd_postgres::scratch::ScratchPostgres;

use crate::support::*;

const PASSWORD: &str = "hunter2 @/%";
const ENCODED: &str = "hunter2%20%40%2F%25";

type Env<'a> = &'a [(&'a str, &'a str)];

/// Writes a file beside the server's socket, for its user's eyes only.
fn save(postgres: &ScratchPostgres, name: &str, text: &str) -> String {
    let path = postgres.socket_dir().join(name);
    let owner = postgres.data_dir().metadata().unwrap();
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    chown(&path, Some(owner.uid()), Some(owner.gid())).unwrap();
    path.display().to_string()
}

/// A server with TLS, which lets the role `app` in by just this line of pg_hba.conf.
async fn server(hba: &str) -> ScratchPostgres {
    let setup = format!(
        "{TABLE_T}; CREATE ROLE app LOGIN REPLICATION PASSWORD '{PASSWORD}'; GRANT SELECT ON t TO app"
    );
    let mut postgres = postgres_with(&[], &setup).await;
    let named = |name: &str| {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        (params, KeyPair::generate().unwrap())
    };
    let (mut params, key) = named("ca");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    save(&postgres, "ca.crt", &params.self_signed(&key).unwrap().pem());
    let ca = Issuer::new(params, key);
    for name in ["localhost", "app"] {
        let (params, key) = named(name);
        save(&postgres, &format!("{name}.crt"), &params.signed_by(&key, &ca).unwrap().pem());
        save(&postgres, &format!("{name}.key"), &key.serialize_pem());
    }
    let sql = postgres.client().await.unwrap();
    for setting in [
        "ssl = on",
        "ssl_ca_file = '../ca.crt'",
        "ssl_cert_file = '../localhost.crt'",
        "ssl_key_file = '../localhost.key'",
    ] {
        sql.batch_execute(&format!("ALTER SYSTEM SET {setting}")).await.unwrap();
    }
    postgres.stop().await.unwrap();
    fs::write(
        postgres.data_dir().join("pg_hba.conf"),
        format!("host all postgres all trust\n{hba}"),
    )
    .unwrap();
    postgres.resume().await.unwrap();
    postgres
}

/// With none of the developer's own `PG*` variables or files, and a talkative log.
fn watchd(arguments: &[&str], env: Env<'_>) -> Command {
    let mut command = Command::new(WATCHD);
    command.args(arguments).env_clear().envs(env.iter().copied()).kill_on_drop(true);
    command.env("WATCHD_LOG", "trace,openraft=off,h2=off,hyper_util=off,tonic=off,tower=off");
    command
}

async fn run(arguments: &[&str], env: Env<'_>) -> (bool, String) {
    let output = tokio::time::timeout(DEADLINE, watchd(arguments, env).output()).await;
    let Output { status, stdout, stderr } = output.unwrap().unwrap();
    let text = String::from_utf8([stdout, stderr].concat()).unwrap();
    assert!(!text.contains("hunter2"), "{text}");
    (status.success(), text)
}

/// The doctor passes, and a cluster seeds, streams, and finds its way back after losing its sessions.
async fn assert_works(postgres: &ScratchPostgres, url: &str, env: Env<'_>) {
    let (passed, report) = run(&["doctor", "--postgres", url], env).await;
    assert!(passed, "{report}");
    let address = free_address();
    let log_path = postgres.socket_dir().join("watchd.log");
    let log = File::create(&log_path).unwrap();
    let data_dir = tempfile::tempdir().unwrap();
    let mut dev = watchd(&["dev", "--postgres", url, "--listen", &address, "--data-dir"], env);
    let mut dev =
        dev.arg(data_dir.path()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();

    let sql = postgres.client().await.unwrap();
    let mut consumer = Consumer::default();
    for change in [
        "",
        "UPDATE t SET v = repeat(md5(v), 1000); DELETE FROM t WHERE id = 1",
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'; INSERT INTO t VALUES (0)",
    ] {
        sql.batch_execute(change).await.unwrap();
        let mut watch = vec!["watch", "t", "--text", "--until", "now"];
        let cursor = consumer.cursor.clone();
        watch.extend(cursor.iter().flat_map(|cursor| ["--after", cursor]));
        let output =
            Command::new(WATCHD).args(watch).args(["--endpoint", &address]).output().await.unwrap();
        assert!(output.status.success(), "{output:?}\n{}", fs::read_to_string(&log_path).unwrap());
        let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        lines.for_each(|line| consumer.apply(line.unwrap()));
        assert_eq!(consumer.rows(), sorted(select(&sql, "SELECT * FROM t").await));
    }
    assert_eq!((consumer.take_reasons(), consumer.events), (vec!["initial".into()], 42));
    dev.kill().await.unwrap();
    assert!(!(fs::read_to_string(&log_path).unwrap() + &postgres.log()).contains("hunter2"));
}

/// The doctor, `dev` and a node all fail, and say `words`.
async fn assert_refused(url: &str, words: &str) {
    let address = free_address();
    let dir = tempfile::tempdir().unwrap();
    let flags =
        ["--postgres", url, "--listen", &address, "--data-dir", dir.path().to_str().unwrap()];
    for (command, flags) in [("doctor", &flags[..2]), ("dev", &flags), ("node", &flags)] {
        let (passed, text) = run(&[&[command], flags].concat(), &[]).await;
        assert!(!passed && text.contains(words), "{command}: {text}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_full_with_a_client_certificate() {
    let postgres = server("hostssl all app all cert").await;
    let port = postgres.port();
    let dir = postgres.socket_dir().display();
    let pairs = format!(
        "host=localhost port={port} user=app dbname=postgres sslmode=verify-full sslrootcert={dir}/ca.crt"
    );
    assert_refused(&pairs, "set sslcert").await;
    assert_works(&postgres, &format!("{pairs} sslcert={dir}/app.crt sslkey={dir}/app.key"), &[])
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn scram_with_channel_binding_and_an_encoded_password() {
    let postgres = server("hostssl all app all scram-sha-256").await;
    let rest =
        format!("127.0.0.1:{}/postgres?sslmode=require&channel_binding=require", postgres.port());
    assert_refused(&format!("postgresql://app:hunter2@{rest}"), "check the user and password")
        .await;
    assert_works(&postgres, &format!("postgresql://app:{ENCODED}@{rest}"), &[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_unix_socket_named_by_variables_alone() {
    let postgres = server("local all app scram-sha-256").await;
    let env = [
        ("PGHOST", postgres.socket_dir().to_str().unwrap()),
        ("PGPORT", &postgres.port().to_string()),
        ("PGUSER", "app"),
        ("PGPASSWORD", PASSWORD),
        ("PGDATABASE", "postgres"),
    ];
    assert_works(&postgres, "", &env).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn the_second_of_two_hosts_with_a_password_file() {
    let postgres = server("hostnossl all app all scram-sha-256").await;
    let mut down = ScratchPostgres::start(&[]).await.unwrap();
    down.stop().await.unwrap();
    let port = postgres.port();
    let file = save(&postgres, "passwords", &format!("*:{port}:*:app:{PASSWORD}\n"));
    let url = format!(
        "postgres://app@127.0.0.1:{},127.0.0.1:{port}/postgres?target_session_attrs=read-write",
        down.port()
    );
    assert_works(&postgres, &url, &[("PGPASSFILE", &file)]).await;
}

fn pgbouncer() -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain([Path::new("/usr/sbin").to_owned()]);
    let found = dirs.map(|dir| dir.join("pgbouncer")).find(|program| program.is_file());
    found.expect("pgbouncer is missing: run scripts/setup")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pooler_is_named_whether_it_refuses_or_drops_our_settings() {
    let postgres = postgres_with(&[], TABLE_T).await;
    let users = save(&postgres, "users.txt", "\"postgres\" \"\"\n");
    for settings in [
        "pool_mode = session",
        "pool_mode = transaction\nignore_startup_parameters = options,replication",
    ] {
        let address = free_address();
        let (host, port) = address.split_once(':').unwrap();
        let ini = format!(
            "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = {host}\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = trust\nauth_file = {users}\n{settings}\n",
            postgres.port()
        );
        // As the server's user, since it refuses to run as root.
        let mut pooler = Command::from(postgres.command(pgbouncer()));
        pooler.arg("--quiet").arg(save(&postgres, "pgbouncer.ini", &ini)).kill_on_drop(true);
        let _pooler = pooler.spawn().unwrap();
        eventually("the pooler listens", async || TcpStream::connect(&address).ok()).await.unwrap();
        assert_refused(
            &format!("postgres://postgres:hunter2@{address}/postgres"),
            "connection pooler",
        )
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_free_slot_a_cluster_says_so_and_goes_on_once_there_are_two() {
    let mut setup = format!("{TABLE_T};");
    for table in ["a", "b", "c"] {
        setup += &format!(
            "CREATE TABLE {table} (LIKE t INCLUDING ALL); ALTER PUBLICATION watchd ADD TABLE {table};"
        );
    }
    let postgres = postgres_with(&[("max_replication_slots", "2")], &setup).await;
    let sql = postgres.client().await.unwrap();
    sql.batch_execute(
        "SELECT pg_create_physical_replication_slot(name) FROM unnest('{x,y}'::text[]) name",
    )
    .await
    .unwrap();
    let (passed, text) =
        run(&["dev", "--postgres", &postgres.url(), "--listen", &free_address()], &[]).await;
    assert!(!passed && text.contains("SET max_replication_slots"), "{text}");

    let cluster =
        watchd_jepsen::Cluster::start(Path::new(WATCHD), postgres, Layout::default()).unwrap();
    let named = async || {
        cluster
            .status()
            .await
            .ok()
            .filter(|status| status.to_string().contains("raise max_replication_slots"))
    };
    eventually("status names the limit", named).await.unwrap();
    cluster
        .sql("SELECT pg_drop_replication_slot(name) FROM unnest('{x,y}'::text[]) name")
        .await
        .unwrap();
    // Seeds that find the one spare slot taken wait for it, and so do their readers.
    cluster.lines(&["watch", "t", "a", "b", "c", "--until", "now"]).await.unwrap();
    Consumer::of_t(&cluster).await;
}
