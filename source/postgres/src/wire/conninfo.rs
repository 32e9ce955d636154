//! A libpq connection string, as a URL, as pairs or as a database's name, read into names and values.
//!
//! In a string with a mistake any part may be the password, so errors quote none of it.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use super::PostgresError;
use super::parameters::is_known;

pub(super) type Parameters = BTreeMap<String, String>;

pub(super) fn parse(text: &str) -> Result<Parameters, PostgresError> {
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    let scheme = ["postgres://", "postgresql://"].iter().find_map(|it| text.strip_prefix(it));
    let parameters = match (scheme, text.trim_end()) {
        (Some(rest), _) => url(rest.trim_end())?,
        (None, name) if !name.is_empty() && is_name(name) => {
            [("dbname".into(), name.into())].into()
        }
        (None, _) => pairs(text)?,
    };
    // Any other value may be shown in errors.
    match parameters
        .iter()
        .find(|(name, value)| !name.ends_with("password") && value.contains("password="))
    {
        Some(_) => Err(invalid(
            "the password has become part of another value: look for an empty value, or for `&` in place of `?`",
        )),
        None => Ok(parameters),
    }
}

pub(super) fn invalid(problem: impl std::fmt::Display) -> PostgresError {
    PostgresError::misconfigured(format!("invalid PostgreSQL connection string: {problem}"))
}

/// `[user[:password]@][host][:port][,...][/dbname][?name=value&...]`, which general URL parsers refuse
/// when the host is absent.
fn url(text: &str) -> Result<Parameters, PostgresError> {
    let (login, text) = split_login(text);
    let (text, query) = text.split_once('?').unwrap_or((text, ""));
    let (address, dbname) = text.split_once('/').unwrap_or((text, ""));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let addresses = address.split(',').map(host_and_port);
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.collect::<Result<_, _>>()?;
    // A `/` in a password leaves its end, and the real address, where the database's name should be.
    let has_split_password = dbname.rsplit_once('@').is_some_and(|(_, after)| {
        after.contains([':', '/']) || (login.is_empty() && address.contains(':'))
    });
    if has_split_password || !ports.concat().bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(invalid(
            "expected host:port/dbname; percent-encode any `/` or `@` in a password or name",
        ));
    }

    let mut parameters = Parameters::new();
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", dbname),
    ];
    for (name, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
        parameters.insert(name.to_owned(), decode(value)?);
    }
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) =
            pair.split_once('=').ok_or_else(|| invalid("expected name=value after `?` and `&`"))?;
        match (decode(name.trim())?, decode(value.trim())?) {
            // As JDBC spells it.
            (name, value) if name == "ssl" && value == "true" => {
                set(&mut parameters, "sslmode", "require".into())
            }
            (name, value) => set(&mut parameters, &name, value),
        }
    }
    Ok(parameters)
}

/// The user and password, which may contain a raw `?` or `@`, and what follows them.
fn split_login(text: &str) -> (&str, &str) {
    let authority = text.split('/').next().unwrap_or_default();
    let Some((before_at, after_at)) = authority.split_once('@') else { return ("", text) };
    // The `@` may instead be in a parameter, as in `db:5432?user=me@example`.
    if let Some((address, query)) = before_at.split_once('?')
        && let Some((name, _)) = query.split_once('=')
        && (is_known(name) || !address.contains(':'))
    {
        return ("", text);
    }
    let address = after_at.split('?').next().unwrap_or_default();
    let end = before_at.len() + address.rfind('@').map_or(0, |at| at + 1);
    (&text[..end], &text[end + 1..])
}

/// Of two values the last counts. `requiressl` is the old name of two values of `sslmode`.
fn set(parameters: &mut Parameters, name: &str, value: String) {
    let (name, value) = match name {
        "requiressl" if value.starts_with('1') => ("sslmode", "require".into()),
        "requiressl" => ("sslmode", "prefer".into()),
        _ => (name, value),
    };
    parameters.insert(name.to_owned(), value);
}

fn host_and_port(address: &str) -> Result<(&str, &str), PostgresError> {
    let Some(address) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    let (host, port) = address.split_once(']').ok_or_else(|| invalid("`[` has no `]`"))?;
    Ok((host, port.strip_prefix(':').unwrap_or(port)))
}

fn decode(text: &str) -> Result<String, PostgresError> {
    let starts_with_hex = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count();
    if text.split('%').skip(1).any(|after| starts_with_hex(after) < 2) {
        return Err(invalid("`%` must be followed by two hex digits; write `%25` for `%` itself"));
    }
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| invalid("a percent-encoded value is not UTF-8"))?.into_owned())
}

/// `name=value name='quoted value'`, where a backslash escapes the next character.
fn pairs(mut text: &str) -> Result<Parameters, PostgresError> {
    let is_name = |name: &str| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    let mut parameters = Parameters::new();
    while !text.is_empty() {
        let Some((name, rest)) = text.split_once('=').filter(|(name, _)| is_name(name.trim_end()))
        else {
            return Err(invalid(
                "expected postgres://user:password@host:port/dbname, \
                 or name=value pairs with 'quotes' around values that have spaces",
            ));
        };
        let (value, rest) = value(rest.trim_start())?;
        set(&mut parameters, name.trim_end(), value);
        text = rest.trim_start();
    }
    Ok(parameters)
}

/// Returns the first value and the text after it.
fn value(text: &str) -> Result<(String, &str), PostgresError> {
    let quoted = text.starts_with('\'');
    let mut chars = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted => break,
            Some(space) if !quoted && space.is_ascii_whitespace() => break,
            Some(other) => value.push(other),
            None if quoted => return Err(invalid("a quote is not closed")),
            None => break,
        }
    }
    Ok((value, chars.as_str()))
}
