use proptest::prelude::*;
use watchd_postgres::wire::ConnectionConfig;

use crate::support::{assert_misconfigured, config, seeded};

#[test]
fn urls_and_pairs_agree() {
    for (url, pairs) in [
        ("postgres://u:p@db:6000/app", "host=db port=6000 user=u password=p dbname=app"),
        ("postgresql://u@db", "host = db  user=u port=5432 dbname=u application_name=watchd"),
        ("postgres://u:a%40%2F%20%27+@db", r"host=db user=u password='a@/ \'+'"),
        ("postgres://u:a@b:c@db", "host=db user=u password=a@b:c"),
        ("postgres://u:x?y=1@db/app", "host=db user=u password=x?y=1 dbname=app"),
        ("postgres://db:1?user=u@x", "host=db port=1 user=u@x"),
        ("postgres://u@db?password=a@b", "host=db user=u password=a@b"),
        (
            "\u{feff}postgres://u@db?fallback_application_name=a\r\n",
            "host=db user=u application_name=a",
        ),
        ("postgres://u@[::1]:6000", "host=::1 port=6000 user=u"),
        ("postgres://u@[::1]/caf%C3%A9", "host=::1 user=u dbname=café"),
        ("postgres:///app?host=/run/pg&user=u@x", "host=/run/pg user=u@x dbname=app"),
        ("postgres://u@%2Frun%2Fpg", "host=/run/pg user=u password=''"),
        ("postgres://u@db:1?port=2", "host=db port=2 user=u sslmode=prefer"),
        ("postgres://u@db?options=-c%20a%3Db", r"host=db user=u options=-c\ a=b"),
        ("postgres://?sslrootcert=system&user=u", "user=u sslrootcert=system sslmode=verify-full"),
        ("postgres://u@a:1,[::1],c:3", "host=a,::1,c port=1,5432,3 user=u"),
        ("postgres://u@a:1,b:1?target_session_attrs=read-write", "host=a,b port=1 user=u"),
        ("postgres://u@db?channel_binding=prefer", "host=db user=u"),
        ("postgres://u:p%20@db", "host=db user=u password=p\\ \r\n"),
        ("app\n", "dbname=app"),
    ] {
        assert_eq!(config(url), config(pairs), "{url}");
    }
}

#[test]
fn the_environment_fills_only_the_gaps() {
    let env = |name: &str| match name {
        "PGHOST" => Some("elsewhere".to_owned()),
        "PGPORT" => Some("6000".to_owned()),
        "PGUSER" => Some("u".to_owned()),
        "PGPASSWORD" => Some("p".to_owned()),
        "PGSSLMODE" => Some("require".to_owned()),
        _ => None,
    };
    assert_eq!(
        ConnectionConfig::parse_with_env("postgres://db/app", env).unwrap(),
        config("postgres://u:p@db:6000/app?sslmode=require")
    );
    let service = |name: &str| (name == "PGSERVICE").then(|| "production".to_owned());
    assert_misconfigured(ConnectionConfig::parse_with_env("", service), &["PGSERVICE"]);
}

#[test]
fn mistakes_are_named_without_the_password() {
    for (text, named) in [
        ("postgres://u:secret@db?sslmdoe=require", "sslmdoe"),
        ("postgres://u:secret@db?sslmode=on", "verify-full"),
        ("postgres://u:secret@db?channel_binding=yes", "channel_binding"),
        ("postgres://u:secret@db?target_session_attrs=standby", "needs the primary"),
        ("postgres://u:secret@db?sslrootcert=system&sslmode=require", "verify-full"),
        ("postgres://u:secret@db?sslcert=a.crt", "sslkey"),
        ("postgres://u:secret@db?connect_timeout=soon", "connect_timeout"),
        ("postgres://u:secret@db:70000", "port"),
        ("host=a,b,c port=1,2 password=secret", "one for each"),
        ("postgres://u:secret@[::1", "]"),
        ("postgres://u:secret/x@db/app", "percent-encode"),
        ("postgres://u:1/secret@db/app", "percent-encode"),
        ("postgres://u:secret%zz@db", "%25"),
        ("postgres://u:secret%ff@db", "UTF-8"),
        ("postgres://u:secret%00@db", "NUL"),
        ("mysql://u:secret@db?a=b", "postgres://"),
        ("password=my secret host=db", "quotes"),
        ("password='secret", "quote"),
        ("user= password=secret", "empty value"),
        ("postgres://u@db/app&password=secret", "in place of `?`"),
        ("password=secret min_protocol_version=3.2", "above 3.0"),
        ("password=secret sslcrl=root.crl", "sslrootcert"),
        ("scram_client_key=secret", "give the password"),
        ("postgres://u:a@b/secret@db/app", "percent-encode"),
    ] {
        assert_misconfigured(ConnectionConfig::parse_with_env(text, |_| None), &[named]);
    }
}

#[test]
fn a_config_prints_without_its_password() {
    for (text, shown) in [
        ("postgres://u:secret@[::1]/app", "postgres://u@[::1]:5432/app"),
        ("postgres://u:secret@a,[::1]:2/app", "postgres://u@a:5432,[::1]:2/app"),
        ("host=/run/pg user=u password=secret", "postgres://u@:5432/u?host=/run/pg"),
    ] {
        assert_eq!(config(text).to_string(), shown);
        assert_eq!(format!("{:?}", config(text)), shown);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_string_panics(text in r"(postgres://|host=)?[a1é%:@/?&=\[\]'\\ ,]{0,20}") {
        let _ = ConnectionConfig::parse_with_env(&text, |_| None);
    }
}
