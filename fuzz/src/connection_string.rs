//! The input is a connection string. It also serves as a value in one, and as the two ends of a
//! password. Nothing here connects, or reads a file or the environment.

use watchd_postgres::wire::ConnectionConfig;
use xxhash_rust::xxh3::xxh3_64;

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    shown(text);
    check_spellings_agree(text);

    // The input cannot contain its own hash, so whatever shows this has shown the password.
    let secret = format!("secret{:x}", xxh3_64(input));
    let assert_hidden = |string: String| {
        let shown = shown(&string);
        assert!(!shown.contains(&secret), "{string:?} is shown as {shown:?}");
    };
    assert_hidden(format!("postgres://u:{secret}@{text}"));
    assert_hidden(format!("password={secret} {text}"));
    assert_hidden(format!("{text} password={secret}"));
    // A password that was not percent-encoded. With `=` it could spell a valid URL of another meaning.
    if !text.contains('=') {
        let (start, end) = text.split_once('\n').unwrap_or((text, ""));
        assert_hidden(format!("postgres://u:{start}{secret}{end}@db/app"));
    }
}

/// What a log would say of the string.
fn shown(text: &str) -> String {
    match ConnectionConfig::parse_isolated(text) {
        Ok(config) => config.to_string(),
        Err(error) => {
            assert!(error.is_misconfiguration(), "{error}");
            error.to_string()
        }
    }
}

/// A value means the same in a URL's login, in its query, and in a pair.
fn check_spellings_agree(value: &str) {
    let encoded = String::from_iter(value.bytes().map(|byte| format!("%{byte:02x}")));
    let quoted = value.replace('\\', r"\\").replace('\'', r"\'");
    let [login, query, pairs] = [
        format!("postgres://u:{encoded}@db/{encoded}"),
        format!("postgres://u@db?password={encoded}&dbname={encoded}"),
        format!("user=u host=db password='{quoted}' dbname='{quoted}'"),
    ]
    .map(|text| ConnectionConfig::parse_isolated(&text).ok());
    assert_eq!(login, pairs);
    assert_eq!(query, pairs);
    assert_eq!(pairs.is_none(), value.contains('\0') || value.contains("password="));
}
