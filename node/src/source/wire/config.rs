//! Where the source is and how to log in: the connection string, then `PG*`, then defaults.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use watchd_net::{BadFile, TextFile};

use super::SourceError;
use super::binding::BindingMode;
use super::conninfo::{self, Parameters, invalid};
use super::tls::{Roots, SslMode, TlsConfig};

/// libpq's default is to wait for ever, which would hide a dead link from the retry loop.
const DEFAULT_CONNECT_TIMEOUT_SECONDS: i64 = 10;

/// Each parameter, with the variable that stands in for it.
const SUPPORTED: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("dbname", "PGDATABASE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
];

/// To ignore one of these would reach another server, or with less protection, than was asked.
/// Each comes with the values that ask for nothing.
const UNSUPPORTED: &[(&str, &str, &[&str])] = &[
    ("service", "PGSERVICE", &[]),
    ("hostaddr", "PGHOSTADDR", &[]),
    ("sslcrl", "PGSSLCRL", &[]),
    ("sslcrldir", "PGSSLCRLDIR", &[]),
    ("require_auth", "PGREQUIREAUTH", &[]),
    ("requirepeer", "PGREQUIREPEER", &[]),
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"]),
];

/// How to reach the source. Neither `Debug` nor `Display` shows the password.
#[derive(Clone, PartialEq, Eq)]
pub struct SourceConfig {
    /// A name, an IP address, or the absolute path of a unix socket's directory.
    pub(super) host: String,
    pub(super) port: u16,
    /// Tried in order after the first.
    pub(super) other_hosts: Vec<(String, u16)>,
    /// Whether a standby is passed over.
    pub(super) primary_only: bool,
    pub(super) user: String,
    pub(super) password: Option<String>,
    /// Read at each connection that has no password, so a new one needs no restart.
    pub(super) passfile: Option<PathBuf>,
    pub(super) channel_binding: BindingMode,
    pub(super) dbname: String,
    pub(super) options: String,
    pub(in crate::source) application_name: String,
    /// Covers everything up to a usable session.
    pub(super) connect_timeout: Duration,
    pub(super) tls: TlsConfig,
    /// Where all of this was read, and is read again at each connection.
    pub(super) file: Option<PathBuf>,
}

impl SourceConfig {
    /// Reads a `postgres://` URL or `name=value` pairs, as libpq does, or `file:` and the path of either.
    pub fn parse(text: &str) -> Result<Self, SourceError> {
        match text.strip_prefix("file:") {
            Some(path) => Self::read(Path::new(path)),
            None => Self::parse_with_env(text, |name| std::env::var(name).ok()),
        }
    }

    fn read(path: &Path) -> Result<Self, SourceError> {
        let bad = |problem: BadFile| SourceError::misconfigured(problem.0);
        let file = TextFile::read(path).map_err(bad)?;
        // An empty string would name the local server, and with it another history.
        let parsed = match file.text.trim() {
            "" => Err(file.problem("is empty: put the source's URL in it")),
            text => Self::parse_with_env(text, |name| std::env::var(name).ok())
                .map_err(|error| file.problem(error)),
        };
        Ok(Self { file: Some(file.path), ..parsed.map_err(bad)? })
    }

    /// As it is now.
    pub(super) fn current(&self) -> Result<Self, SourceError> {
        self.file.as_deref().map_or_else(|| Ok(self.clone()), Self::read)
    }

    /// Like [`Self::parse`], with `env` in place of the process's environment.
    pub fn parse_with_env(
        text: &str,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, SourceError> {
        let mut given = conninfo::parse(text)?;
        refuse_unsupported(&mut given, &env)?;
        for (name, variable) in SUPPORTED {
            if let Some(value) = env(variable) {
                given.entry((*name).to_owned()).or_insert(value);
            }
        }
        given.retain(|_, value| !value.is_empty());
        if let Some((name, _)) = given.iter().find(|(_, value)| value.contains('\0')) {
            return Err(invalid(format!("`{name}` holds a NUL character")));
        }

        let mut list = |name| given.remove(name).unwrap_or_default();
        let mut other_hosts = hosts(&list("host"), &list("port"))?;
        let (host, port) = other_hosts.remove(0);
        let user = given.remove("user").or_else(|| whoami::username().ok());
        let user = user.ok_or_else(|| invalid("it needs a `user`"))?;
        Ok(Self {
            host,
            port,
            // Of several hosts, only the primary is of any use.
            primary_only: wants_primary(given.remove("target_session_attrs"))?
                || !other_hosts.is_empty(),
            other_hosts,
            password: given.remove("password"),
            passfile: given
                .remove("passfile")
                .map(PathBuf::from)
                .or_else(|| Some(Path::new(&env("HOME")?).join(".pgpass"))),
            channel_binding: binding_mode(given.remove("channel_binding"))?,
            dbname: given.remove("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: given.remove("options").unwrap_or_default(),
            application_name: given.remove("application_name").unwrap_or_else(|| "watchd".into()),
            connect_timeout: connect_timeout(given.remove("connect_timeout"))?,
            tls: tls_config(&mut given, env("HOME"))?,
            file: None,
        })
    }

    pub(super) fn socket_path(&self) -> Option<PathBuf> {
        let dir = Path::new(&self.host);
        dir.is_absolute().then(|| dir.join(format!(".s.PGSQL.{}", self.port)))
    }

    /// The server, as errors name it.
    pub(super) fn address(&self) -> String {
        match self.socket_path() {
            Some(path) => path.display().to_string(),
            None => tcp_address(&self.host, self.port),
        }
    }
}

fn tcp_address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn refuse_unsupported(
    given: &mut Parameters,
    env: impl Fn(&str) -> Option<String>,
) -> Result<(), SourceError> {
    for (name, variable, harmless) in UNSUPPORTED {
        let value = given.remove(*name).or_else(|| env(variable)).unwrap_or_default();
        if !value.is_empty() && !harmless.contains(&value.as_str()) {
            return Err(invalid(format!("`{name}` ({variable}) is not supported: remove it")));
        }
    }
    let names: Vec<_> = SUPPORTED.iter().map(|(name, _)| *name).collect();
    match given.keys().find(|name| !names.contains(&name.as_str())) {
        Some(name) => Err(invalid(format!("`{name}` is not one of {}", names.join(", ")))),
        None => Ok(()),
    }
}

/// At least one. A single port stands for every host.
fn hosts(hosts: &str, ports: &str) -> Result<Vec<(String, u16)>, SourceError> {
    let (hosts, ports): (Vec<_>, Vec<_>) = (hosts.split(',').collect(), ports.split(',').collect());
    if ports.len() != 1 && ports.len() != hosts.len() {
        return Err(invalid("give one `port`, or one for each `host`"));
    }
    let pair = |(host, port): (&str, &str)| {
        let (host, port) = (host.trim(), port.trim());
        let host = if host.is_empty() { default_socket_dir() } else { host.to_owned() };
        let port = if port.is_empty() { Some(5432) } else { port.parse().ok() };
        Ok((host, port.filter(|port| *port > 0).ok_or_else(|| invalid("`port` is not a port"))?))
    };
    hosts.into_iter().zip(ports.into_iter().cycle()).map(pair).collect()
}

fn wants_primary(attributes: Option<String>) -> Result<bool, SourceError> {
    match attributes.as_deref() {
        None | Some("any") => Ok(false),
        Some("primary" | "read-write") => Ok(true),
        _ => Err(invalid(
            "`target_session_attrs` is not any, primary or read-write: watchd needs the primary",
        )),
    }
}

fn binding_mode(name: Option<String>) -> Result<BindingMode, SourceError> {
    match name.as_deref() {
        Some("disable") => Ok(BindingMode::Disable),
        None | Some("prefer") => Ok(BindingMode::Prefer),
        Some("require") => Ok(BindingMode::Require),
        _ => Err(invalid("`channel_binding` is not disable, prefer or require")),
    }
}

/// libpq's choice is compiled in: Linux distributions use the first, other builds the second.
pub(super) fn default_socket_dir() -> String {
    let packaged = "/var/run/postgresql";
    if Path::new(packaged).is_dir() { packaged } else { "/tmp" }.to_owned()
}

fn connect_timeout(seconds: Option<String>) -> Result<Duration, SourceError> {
    match seconds.map_or(Ok(DEFAULT_CONNECT_TIMEOUT_SECONDS), |seconds| seconds.parse()) {
        Ok(..=0) => Ok(Duration::MAX),
        Ok(seconds) => Ok(Duration::from_secs(seconds.unsigned_abs())),
        Err(_) => Err(invalid("`connect_timeout` is not a whole number of seconds")),
    }
}

fn tls_config(given: &mut Parameters, home: Option<String>) -> Result<TlsConfig, SourceError> {
    let mut file = |name: &str, default: &str| {
        let default = home.as_ref().map(|home| Path::new(home).join(".postgresql").join(default));
        given.remove(name).map(PathBuf::from).or_else(|| default.filter(|path| path.exists()))
    };
    let roots = file("sslrootcert", "root.crt")
        .map(|path| if path == Path::new("system") { Roots::System } else { Roots::File(path) });
    let identity = match (file("sslcert", "postgresql.crt"), file("sslkey", "postgresql.key")) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        (Some(_), None) => return Err(invalid("`sslcert` needs `sslkey`")),
        (None, _) => None,
    };
    let system_roots = roots == Some(Roots::System);
    let mode = match given.remove("sslmode") {
        Some(name) => SslMode::from_name(&name).ok_or_else(|| {
            invalid("`sslmode` is not disable, allow, prefer, require, verify-ca or verify-full")
        })?,
        None if system_roots => SslMode::VerifyFull,
        None => SslMode::Prefer,
    };
    // Anyone can get a public authority's certificate for some name.
    if system_roots && mode != SslMode::VerifyFull {
        return Err(invalid("`sslrootcert=system` needs `sslmode=verify-full`"));
    }
    Ok(TlsConfig { mode, roots, identity })
}

impl fmt::Display for SourceConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, dbname, host, port, .. } = self;
        match self.socket_path() {
            _ if !self.other_hosts.is_empty() => {
                write!(f, "postgres://{user}@{}", self.address())?;
                for (host, port) in &self.other_hosts {
                    write!(f, ",{}", tcp_address(host, *port))?;
                }
                write!(f, "/{dbname}")
            }
            Some(_) => write!(f, "postgres://{user}@:{port}/{dbname}?host={host}"),
            None => write!(f, "postgres://{user}@{}/{dbname}", self.address()),
        }
    }
}

impl fmt::Debug for SourceConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
