use watchd_postgres::scratch::ScratchPostgres;

use crate::support::{
    ask_both, assert_both_refused, assert_transient, config, config_for, execute, set_hba,
};

#[tokio::test]
async fn each_password_method_logs_in() {
    let mut server = ScratchPostgres::start(&[]).await.unwrap();
    execute(
        &server,
        "CREATE ROLE by_scram LOGIN REPLICATION PASSWORD 'p@ss/w:rd %é';
         CREATE ROLE by_text LOGIN REPLICATION PASSWORD 'p@ss/w:rd %é';
         SET password_encryption = md5;
         CREATE ROLE by_md5 LOGIN REPLICATION PASSWORD 'p@ss/w:rd %é'",
    )
    .await;
    let hba = [
        "host all by_scram all scram-sha-256",
        "host all by_text all password",
        "host all by_md5 all md5",
    ];
    set_hba(&mut server, &hba).await;

    for user in ["by_scram", "by_text", "by_md5"] {
        let port = server.port();
        let login =
            |password| config(&format!("postgres://{user}{password}@127.0.0.1:{port}/postgres"));
        let right = login(":p%40ss%2Fw%3Ard%20%25%C3%A9");
        assert_eq!(ask_both(&right, "SELECT current_user::text").await, user);
        assert_both_refused(&login(":secret"), &[user, "check the user and password"]).await;
        assert_both_refused(&login(""), &["PGPASSWORD"]).await;
    }
}

#[tokio::test]
async fn a_unix_socket_ignores_sslmode() {
    let server = ScratchPostgres::start(&[]).await.unwrap();
    let port = server.port();
    let dir = server.socket_dir().display();
    let unix = config(&format!("postgres://postgres@:{port}?host={dir}&sslmode=require"));
    assert_eq!(ask_both(&unix, "SELECT (inet_client_addr() IS NULL)::text").await, "true");
}

#[tokio::test]
async fn of_several_hosts_the_primary_is_chosen() {
    let start = async || ScratchPostgres::start(&[]).await.unwrap();
    let (mut down, mut standby, mut primary) = tokio::join!(start(), start(), start());
    down.stop().await.unwrap();
    standby.stop().await.unwrap();
    std::fs::write(standby.data_dir().join("standby.signal"), "").unwrap();
    standby.resume().await.unwrap();
    let hosts = [&down, &standby, &primary].map(|server| format!("127.0.0.1:{}", server.port()));
    let all = config(&format!("postgres://postgres@{}", hosts.join(",")));
    const PORT: &str = "SELECT current_setting('port')";
    assert_eq!(ask_both(&all, PORT).await, primary.port().to_string());
    assert_transient(
        config_for(&standby, "target_session_attrs=primary").sql().await,
        &["standby"],
    );

    primary.stop().await.unwrap();
    assert_transient(all.replication().await, &[&hosts[0], &hosts[1], &hosts[2], "standby"]);
    execute(&standby, "SELECT pg_promote()").await;
    assert_eq!(ask_both(&all, PORT).await, standby.port().to_string());
}

#[tokio::test]
async fn settings_are_pinned_whatever_else_sets_them() {
    let settings = [
        ("client_encoding", "LATIN1", "UTF8"),
        ("DateStyle", "German, DMY", "ISO, MDY"),
        ("IntervalStyle", "iso_8601", "postgres"),
        ("TimeZone", "Asia/Tokyo", "UTC"),
        ("extra_float_digits", "-5", "3"),
        ("bytea_output", "escape", "hex"),
        ("lc_monetary", "POSIX", "C"),
        ("search_path", "public", "pg_catalog"),
        ("standard_conforming_strings", "off", "on"),
        ("row_security", "on", "off"),
        ("statement_timeout", "1h", "0"),
        ("lock_timeout", "1h", "0"),
        ("idle_in_transaction_session_timeout", "1h", "0"),
        ("idle_session_timeout", "1h", "0"),
        ("default_transaction_read_only", "on", "off"),
        ("default_transaction_isolation", "serializable", "read committed"),
        ("jit", "on", "off"),
    ];
    let server = ScratchPostgres::start(&[]).await.unwrap();
    let admin = server.client().await.unwrap();
    admin.batch_execute("CREATE DATABASE odd ENCODING LATIN1 TEMPLATE template0").await.unwrap();
    for (name, hostile, _) in settings {
        for target in ["DATABASE odd", "ROLE postgres"] {
            admin.batch_execute(&format!("ALTER {target} SET {name} = '{hostile}'")).await.unwrap();
        }
    }

    let config = config_for(&server, "dbname=odd options='-c TimeZone=Asia/Dubai -c work_mem=5MB'");
    let kept = [("work_mem", "", "5MB"), ("application_name", "", "watchd")];
    for (name, _, expected) in settings.into_iter().chain(kept) {
        assert_eq!(ask_both(&config, &format!("SELECT current_setting('{name}')")).await, expected);
    }
    assert_eq!(ask_both(&config, "SELECT chr(233)").await, "é");
}

#[tokio::test]
async fn a_replication_session_outlives_a_failed_command() {
    let server = ScratchPostgres::start(&[]).await.unwrap();
    let mut session = config_for(&server, "").replication().await.unwrap();

    let raise = "DO $$ BEGIN RAISE 'what' USING DETAIL = 'why', HINT = 'how'; END $$";
    let error = session.query(raise).await.unwrap_err();
    assert_eq!(error.to_string(), "PostgreSQL: what (why); how");
    assert_eq!(error.code(), Some("P0001"));

    assert!(session.query("DROP TABLE IF EXISTS only_a_notice").await.unwrap().is_empty());
    let rows = session.query("SELECT pg_backend_pid(), NULL").await.unwrap();
    assert_eq!(rows, [[Some(session.backend_pid().to_string()), None]]);
    assert_eq!(session.query("IDENTIFY_SYSTEM").await.unwrap()[0][3].as_deref(), Some("postgres"));
}
