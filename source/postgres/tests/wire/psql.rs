//! The same strings and variables, given to watchd and to the real psql.

use std::process::Command;

use tempfile::TempDir;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::ConnectionConfig;

use crate::support::{ask_both, execute, set_hba};

/// Who has logged in where, and how.
const SESSION: &str = "SELECT concat_ws(' ', current_user, current_database(), \
    coalesce(version, 'plain'), CASE WHEN inet_client_addr() IS NULL THEN 'unix' END) \
    FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

/// The major version of the server and of its psql.
pub async fn major(server: &ScratchPostgres) -> i32 {
    let query = "SELECT current_setting('server_version_num')::int / 10000";
    server.client().await.unwrap().query_one(query, &[]).await.unwrap().get(0)
}

/// `expected` is what [`SESSION`] gives, or words of watchd's refusal. psql is asked too if `compare`.
pub async fn check(
    text: &str,
    variables: &[(&str, &str)],
    expected: Result<&str, &str>,
    compare: bool,
) {
    println!("{text} {variables:?}");
    let empty = TempDir::new().unwrap();
    let variables = [variables, &[("HOME", empty.path().to_str().unwrap())]].concat();
    let env =
        |name: &str| variables.iter().find(|(it, _)| *it == name).map(|(_, value)| (*value).into());
    let config = ConnectionConfig::parse_with_env(text, env);
    match (config, expected) {
        (config, Ok(session)) => assert_eq!(ask_both(&config.unwrap(), SESSION).await, session),
        (Err(error), Err(words)) => assert!(error.to_string().contains(words), "{error}"),
        (Ok(config), Err(words)) => {
            for error in [config.sql().await.err(), config.replication().await.err()] {
                let error = error.expect("it must be refused").to_string();
                assert!(error.contains(words), "{error}");
            }
        }
    }
    if compare {
        let mut psql = Command::new(ScratchPostgres::bin_dir().unwrap().join("psql"));
        psql.env_clear().envs(variables.iter().rev().copied());
        let output = psql.args(["-XAtw", "-d", text, "-c", SESSION]).output().unwrap();
        let session = String::from_utf8(output.stdout).unwrap();
        let session = output.status.success().then(|| session.trim());
        assert_eq!(session, expected.ok(), "psql: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[tokio::test]
async fn strings_and_variables_mean_what_they_do_to_psql() {
    let mut server = ScratchPostgres::start(&[]).await.unwrap();
    let major = major(&server).await;
    execute(&server, r#"CREATE DATABASE "a@b""#).await;
    execute(
        &server,
        "CREATE ROLE app LOGIN REPLICATION PASSWORD 'a?b=c&d#e:[f]+;,';
         CREATE ROLE by_text LOGIN REPLICATION PASSWORD 'p'",
    )
    .await;
    let hba = [
        "local all postgres trust",
        "host all postgres all trust",
        "host all app all scram-sha-256",
        "host all by_text all password",
    ];
    set_hba(&mut server, &hba).await;
    let port = server.port();
    let url = |login: &str, rest: &str| format!("postgres://{login}@127.0.0.1:{port}/{rest}");
    let plain = Ok("postgres postgres plain");
    let app = Ok("app postgres plain");
    let with_password = "app:a?b=c&d#e:[f]+;,";

    check(&url(with_password, "postgres"), &[], app, true).await;
    check(&url("postgres", "a@b"), &[], Ok("postgres a@b plain"), true).await;
    let no_path = format!("postgres://{with_password}@127.0.0.1:{port}?dbname=postgres");
    check(&no_path, &[], app, true).await;

    // Each with the first release whose psql knows it.
    for (since, parameters, expected) in [
        (14, "keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=5", plain),
        (14, "keepalives=0&tcp_user_timeout=5000&connect_timeout=%205", plain),
        (14, "keepalives_idle=soon", Err("keepalives_idle")),
        (14, "client_encoding=LATIN1&fallback_application_name=x&replication=false", plain),
        (14, "sslsni=0&sslcompression=1&sslpassword=x&ssl_min_protocol_version=tlsv1", plain),
        (14, "ssl_min_protocol_version=TLSv1.3&ssl_max_protocol_version=TLSv1.2", Err("TLSv1.3")),
        (14, "gssencmode=disable&krbsrvname=x&gsslib=gssapi", plain),
        (14, "gssencmode=require", Err("GSSAPI")),
        (14, "target_session_attrs=prefer-standby", plain),
        (14, "host=db.invalid&hostaddr=127.0.0.1", plain),
        (14, "host=&hostaddr=127.0.0.1", plain),
        (14, "hostaddr=localhost", Err("not an IP address")),
        (14, "host=a,b&hostaddr=127.0.0.1", Err("for each")),
        (14, "ssl=true", Err("does not offer TLS")),
        (14, "requiressl=1", Err("does not offer TLS")),
        (14, "requiressl=1&sslmode=disable", plain),
        (14, "requirepeer=nobody", plain),
        (14, "service=absent", Err("no service file")),
        (16, "load_balance_hosts=random&gssdelegation=1&sslcertmode=disable", plain),
        (16, "load_balance_hosts=yes", Err("random")),
        (16, "sslcertmode=require", Err("would use no certificate")),
        (16, "require_auth=none,md5", plain),
        (16, "require_auth=!password", plain),
        (16, "require_auth=scram-sha-256", Err("`none`")),
        (16, "require_auth=!none", Err("`none`")),
        (16, "require_auth=md5,!none", Err("before each")),
        (16, "require_auth=scram-sha-256&user=by_text&password=p", Err("`password`")),
        (16, "require_auth=password&user=by_text&password=p", Ok("by_text postgres plain")),
        (17, "sslnegotiation=postgres", plain),
        (17, "sslnegotiation=direct", Err("sslmode=require")),
        (18, "min_protocol_version=3.0&max_protocol_version=latest&sslkeylogfile=/dev/null", plain),
        (18, "oauth_issuer=https://issuer.invalid&oauth_client_id=x&oauth_scope=y", plain),
    ] {
        check(&url("postgres", &format!("postgres?{parameters}")), &[], expected, major >= since)
            .await;
    }
    check(&url(with_password, "postgres?require_auth=scram-sha-256"), &[], app, major >= 16).await;

    let dir = TempDir::new().unwrap();
    let file = dir.path().join("pg_service.conf");
    let services = format!(
        "[other]\r\nport=1\r\n\r\n[app]\r\n# The primary\r\n host=127.0.0.1 \r\nport={port}\r\n\
         user=by_text\r\npassword=p\r\ndbname=postgres\r\ndbname=later\r\n[odd]\r\nport = 1\r\n"
    );
    std::fs::write(&file, services).unwrap();
    let in_file = ("PGSERVICEFILE", file.to_str().unwrap());
    let in_dir = ("PGSYSCONFDIR", dir.path().to_str().unwrap());
    let by_text = Ok("by_text postgres plain");
    check("service=app", &[in_file, ("PGUSER", "postgres")], by_text, true).await;
    check("user=postgres", &[in_dir, ("PGSERVICE", "app")], plain, true).await;
    check("service=odd", &[in_file], Err("line 13"), true).await;

    let superuser = url("postgres", "postgres");
    for (since, variable, expected) in [
        (14, ("PGREQUIRESSL", "1"), Err("does not offer TLS")),
        (14, ("PGHOSTADDR", "127.0.0.1"), plain),
        (14, ("PGSSLMINPROTOCOLVERSION", "TLSv9"), Err("PGSSLMINPROTOCOLVERSION")),
        (16, ("PGSSLCERTMODE", "require"), Err("would use no certificate")),
        (16, ("PGREQUIREAUTH", "md5"), Err("require_auth")),
    ] {
        check(&superuser, &[variable], expected, major >= since).await;
    }

    let owner = Command::new("stat").arg("--format=%U").arg(server.data_dir()).output().unwrap();
    let owner = String::from_utf8(owner.stdout).unwrap();
    let unix = format!("host={} port={port} user=postgres", server.socket_dir().display());
    let local = Ok("postgres postgres plain unix");
    check(&format!("{unix} requirepeer={owner}"), &[], local, true).await;
    check(&unix, &[("PGREQUIREPEER", "daemon")], Err("requirepeer"), true).await;
}
