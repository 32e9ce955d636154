use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::ConnectionConfig;

use crate::support::{ask_both, assert_both_refused, execute, set_hba};

#[tokio::test]
async fn a_password_file_is_read_as_libpq_does_at_each_login() {
    let mut server = ScratchPostgres::start(&[]).await.unwrap();
    execute(&server, r"CREATE ROLE app LOGIN REPLICATION PASSWORD 'secret:\é'").await;
    set_hba(&mut server, &["host all app all scram-sha-256"]).await;
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(".pgpass");
    let port = server.port();
    let login = |password: &str| {
        let env = |name: &str| (name == "HOME").then(|| home.path().display().to_string());
        ConnectionConfig::parse_with_env(
            &format!("postgres://app{password}@127.0.0.1:{port}/postgres"),
            env,
        )
        .unwrap()
    };
    let write = |text: &str, mode| {
        fs::write(&path, text.replace('$', r"secret\:\\é")).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    };

    let config = login("");
    assert_both_refused(&config, &["PGPASSFILE", "cannot be read"]).await;
    for text in [
        &format!("127.0.0.1:{port}:postgres:app:$"),
        "#*:*:*:*:no\n\nshort:line\n*:1:*:*:no\n\\*:*:*:*:no\n*:*:*:app:$\n*:*:*:*:no\n",
        "\u{feff}*:*:*:*:$\r\n",
        "#\r*:*:*:*:$\r",
    ] {
        write(text, 0o600);
        assert_eq!(ask_both(&config, "SELECT current_user::text").await, "app");
    }
    assert_both_refused(&login(":wrong"), &["check the user and password"]).await;
    for (text, mode, named) in [
        ("*:*:*:*:$", 0o644, "chmod 600"),
        ("*:*:*:other:$", 0o600, "no line that begins 127.0.0.1:"),
        ("\n*:*:*:*:$ ", 0o600, "on line 2, and the blanks"),
        ("*\0:\0", 0o600, "UTF-8"),
    ] {
        write(text, mode);
        assert_both_refused(&config, &[".pgpass", named]).await;
    }
}
