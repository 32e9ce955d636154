//! A MySQL URL.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use mysql_async::{ClientIdentity, OptsBuilder, SslOpts};
use percent_encoding::percent_decode_str;
use watchd_net::TextFile;

const EXAMPLE: &str = "mysql://USER:PASSWORD@HOST:3306/DATABASE";
const PORT_DEFAULT: u16 = 3306;
/// The driver forgives a wrong name only if the error's text has this word, and that text quotes the name.
const ANY_NAME: &str = "NotValidForName.invalid";
/// The protocol's most. The server's own setting does not bound an event of the binlog.
const PACKET_BYTES_MAX: usize = 1 << 30;

/// A URL, or `file:PATH`, which is read at each connection. It displays with no password.
#[derive(Clone)]
pub struct ConnectionConfig(String);

pub(crate) struct Url {
    pub hosts: Vec<(String, u16)>,
    pub database: String,
    user: String,
    password: Option<String>,
    tls: Option<SslOpts>,
    /// As MySQL's own client does by default, it goes without TLS if the server has none.
    pub may_be_plain: bool,
}

impl ConnectionConfig {
    pub fn parse(text: &str) -> Result<Self> {
        let config = Self(text.to_owned());
        config.url().map(|_| config)
    }

    /// Empty if the URL names none.
    pub fn database(&self) -> Result<String> {
        Ok(self.url()?.database)
    }

    pub(crate) fn url(&self) -> Result<Url> {
        let Some(path) = self.0.strip_prefix("file:") else { return Url::parse(self.0.trim()) };
        let text = TextFile::read(path.as_ref())?.connection_string()?;
        Url::parse(&text).with_context(|| path.to_owned())
    }
}

impl fmt::Display for ConnectionConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ok(Url { hosts, database, user, .. }) = self.url() else { return f.write_str("MySQL") };
        let hosts = Vec::from_iter(hosts.iter().map(|(host, port)| format!("{host}:{port}")));
        write!(f, "mysql://{user}@{}/{database}", hosts.join(","))
    }
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn parse_host(text: &str) -> Option<(String, u16)> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, PORT_DEFAULT),
    };
    (!host.is_empty()).then(|| (host.trim_matches(['[', ']']).to_owned(), port))
}

impl Url {
    /// No error quotes the text, since any part of a mistyped URL may be the password.
    fn parse(text: &str) -> Result<Self> {
        let form = || format!("expected {EXAMPLE}, or file:PATH");
        let (login, rest) =
            text.strip_prefix("mysql://").and_then(|it| it.rsplit_once('@')).with_context(form)?;
        // A password may have any other character, so a second URL would be taken for a part of it.
        ensure!(
            !text.contains(char::is_whitespace),
            "the URL has a space or a line break: remove what follows the URL, or write a space as %20"
        );
        let (user, password) = login.split_once(':').map_or((login, None), |(u, p)| (u, Some(p)));
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
        ensure!(
            !database.contains(['/', ';', '#', '"', '\'']),
            "the database's name has a /, ;, # or quote: remove it, or percent-encode it"
        );
        let (tls, may_be_plain) = parse_tls(options)?;
        Ok(Self {
            hosts: hosts.split(',').map(parse_host).collect::<Option<_>>().with_context(form)?,
            database: decoded(database),
            user: decoded(user),
            password: password.map(decoded).or_else(|| std::env::var("MYSQL_PWD").ok()),
            tls,
            may_be_plain,
        })
    }

    pub fn options(&self, (host, port): &(String, u16)) -> OptsBuilder {
        OptsBuilder::default()
            .ip_or_hostname(host)
            .tcp_port(*port)
            .user(Some(&self.user))
            .pass(self.password.as_ref())
            .ssl_opts(self.tls.clone())
            .prefer_socket(false)
            .max_allowed_packet(Some(PACKET_BYTES_MAX))
    }
}

/// Also says whether TLS is only preferred.
fn parse_tls(options: &str) -> Result<(Option<SslOpts>, bool)> {
    let mut values = [None, None, None, None];
    for option in options.split('&').filter(|it| !it.is_empty()) {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        let known = ["ssl-mode", "ssl-ca", "ssl-cert", "ssl-key"];
        let index = known.iter().position(|it| *it == name.replace('_', "-"));
        let unknown = || format!("the URL's options are {}, and no others", known.join(", "));
        values[index.with_context(unknown)?] = Some(decoded(value));
    }
    let [mode, authority, certificate, key] = values;
    ensure!(certificate.is_some() == key.is_some(), "ssl-cert and ssl-key go together");
    let identity = certificate.zip(key).map(|(certificate, key)| {
        ClientIdentity::new(PathBuf::from(certificate).into(), PathBuf::from(key).into())
    });
    let default = if authority.is_some() { "VERIFY_CA" } else { "PREFERRED" };
    let mode = mode.as_deref().unwrap_or(default).to_uppercase().replace('-', "_");
    ensure!(mode != "VERIFY_CA" || authority.is_some(), "ssl-mode=VERIFY_CA needs ssl-ca=FILE");
    let tls = SslOpts::default()
        .with_client_identity(identity)
        .with_disable_built_in_roots(authority.is_some())
        .with_root_certs(Vec::from_iter(authority.map(|path| PathBuf::from(path).into())));
    let tls = match &*mode {
        "DISABLED" => None,
        "PREFERRED" | "REQUIRED" => Some(tls.with_danger_accept_invalid_certs(true)),
        "VERIFY_CA" => Some(
            tls.with_danger_skip_domain_validation(true)
                .with_danger_tls_hostname_override(Some(ANY_NAME)),
        ),
        "VERIFY_IDENTITY" => Some(tls),
        _ => bail!("ssl-mode is DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY"),
    };
    Ok((tls, mode == "PREFERRED"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_may_be_typed_as_it_is_and_is_never_shown() {
        let config = ConnectionConfig::parse("mysql://me:p@ss/w?d%21@a,[::1]:7/shop").unwrap();
        assert_eq!(config.url().unwrap().password.unwrap(), "p@ss/w?d!");
        assert_eq!(config.to_string(), "mysql://me@a:3306,::1:7/shop");
        for text in ["mysql://me:secret", "mysql://me@h?password=secret", "mysql://me@h:secret"] {
            let error = ConnectionConfig::parse(text).err().unwrap();
            assert!(!format!("{error:#}").contains("secret"), "{error:#}");
        }
    }

    #[test]
    fn what_follows_the_url_is_refused() {
        for (rest, words) in [
            (" # mysql://me:secret@old/shop", "a space"),
            ("\nmysql://me:secret@old/shop", "a line break"),
            ("/", "the database's name"),
            (";", "the database's name"),
        ] {
            let error =
                ConnectionConfig::parse(&format!("mysql://me@new/shop{rest}")).err().unwrap();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
