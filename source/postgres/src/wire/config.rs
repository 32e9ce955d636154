//! Where the source is and how to log in: what a connection string's parameters mean.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use watchd_net::{BadFile, TextFile};

use super::PostgresError;
use super::binding::BindingMode;
use super::conninfo::invalid;
use super::parameters::{Env, ResolvedParameters, describe};
use super::require_auth::AllowedMethods;
use super::socket::TcpOptions;
use super::tls::TlsConfig;

/// libpq's default is to wait for ever, which would hide a dead link from the retry loop.
const DEFAULT_CONNECT_TIMEOUT_SECONDS: i32 = 10;

const BINDING_MODES: &[(&str, BindingMode)] = &[
    ("disable", BindingMode::Disable),
    ("prefer", BindingMode::Prefer),
    ("require", BindingMode::Require),
];

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Host {
    /// A DNS name, an IP address, a unix socket's directory, or `@` and an abstract socket's name.
    pub name: String,
    /// Dialled in place of the name, which still goes for the certificate and the password file.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub fn socket_path(&self) -> Option<String> {
        let is_unix = self.address.is_none() && self.name.starts_with(['/', '@']);
        is_unix.then(|| format!("{}/.s.PGSQL.{}", self.name.trim_end_matches('/'), self.port))
    }

    /// What is dialled over TCP.
    pub fn target(&self) -> String {
        self.address.map_or_else(|| self.name.clone(), |address| address.to_string())
    }

    fn tcp_address(&self) -> String {
        match self.target() {
            host if host.contains(':') => format!("[{host}]:{}", self.port),
            host => format!("{host}:{}", self.port),
        }
    }
}

/// How to reach the source. Neither `Debug` nor `Display` shows the password.
#[derive(Clone, PartialEq, Eq)]
pub struct ConnectionConfig {
    pub(super) host: Host,
    /// Tried in order after the first.
    pub(super) other_hosts: Vec<Host>,
    /// Whether a standby is passed over.
    pub(super) primary_only: bool,
    pub(super) user: String,
    pub(super) password: Option<String>,
    /// Read at each connection that has no password, so a new one needs no restart.
    pub(super) passfile: Option<PathBuf>,
    pub(super) channel_binding: BindingMode,
    /// `None` allows any method.
    pub(super) login_methods: Option<AllowedMethods>,
    /// The system's user that a server on a unix socket must run as.
    pub(super) peer_user: Option<String>,
    pub(super) dbname: String,
    pub(super) options: String,
    pub(crate) application_name: String,
    /// Covers everything up to a usable session.
    pub(super) connect_timeout: Duration,
    pub(super) tcp: TcpOptions,
    pub(super) tls: TlsConfig,
    /// The file that the string came from. It is read again at each connection.
    pub(super) file: Option<PathBuf>,
}

/// Where the values come from that a connection string leaves out.
struct System<'a> {
    env: Env<'a>,
    os_user: fn() -> Option<String>,
    socket_dir: fn() -> String,
}

impl ConnectionConfig {
    /// Reads a `postgres://` URL or `name=value` pairs, as libpq does, or `file:` and the path of
    /// either.
    pub fn parse(text: &str) -> Result<Self, PostgresError> {
        match text.strip_prefix("file:") {
            Some(path) => Self::read(Path::new(path)),
            None => Self::parse_with_env(text, process_env),
        }
    }

    fn read(path: &Path) -> Result<Self, PostgresError> {
        let bad = |problem: BadFile| PostgresError::misconfigured(problem.0);
        let file = TextFile::read(path).map_err(bad)?;
        let text = file.connection_string().map_err(bad)?;
        let parsed = Self::parse_with_env(&text, process_env).map_err(|error| file.problem(error));
        Ok(Self { file: Some(file.path), ..parsed.map_err(bad)? })
    }

    /// Reads the file again, if the string came from one.
    fn current(&self) -> Result<Self, PostgresError> {
        self.file.as_deref().map_or_else(|| Ok(self.clone()), Self::read)
    }

    /// Like [`Self::parse`], with `env` in place of the process's environment.
    pub fn parse_with_env(
        text: &str,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, PostgresError> {
        let os_user = || whoami::username().ok();
        Self::parse_on(text, System { env: &env, os_user, socket_dir: default_socket_dir })
    }

    /// Like [`Self::parse`], but asks nothing of the environment or the file system. For fuzzing.
    pub fn parse_isolated(text: &str) -> Result<Self, PostgresError> {
        // A path with a NUL never reaches the system, so no service file is found.
        let env = |name: &str| (name == "PGSYSCONFDIR").then(|| "\0".to_owned());
        Self::parse_on(text, System { env: &env, os_user: || None, socket_dir: || "/tmp".into() })
    }

    fn parse_on(text: &str, system: System<'_>) -> Result<Self, PostgresError> {
        let System { env, os_user, socket_dir } = system;
        let given = ResolvedParameters::gather(text, env)?;
        refuse_unsupported(&given)?;
        let mut other_hosts = hosts(&given, socket_dir)?;
        let host = other_hosts.remove(0);
        let user = given.text("user").or_else(os_user);
        let user = user.ok_or_else(|| invalid("it needs a `user`"))?;
        let name = given.text("application_name").or(given.text("fallback_application_name"));
        let methods = given.text("require_auth").map(|list| AllowedMethods::parse(list.trim()));
        Ok(Self {
            host,
            // Of several hosts, only the primary is of any use.
            primary_only: wants_primary(&given)? || !other_hosts.is_empty(),
            other_hosts,
            password: given.text("password"),
            passfile: given
                .text("passfile")
                .map(PathBuf::from)
                .or_else(|| Some(Path::new(&env("HOME")?).join(".pgpass"))),
            channel_binding: given
                .choice("channel_binding", BINDING_MODES)?
                .unwrap_or(BindingMode::Prefer),
            login_methods: methods.transpose()?,
            peer_user: given.text("requirepeer"),
            dbname: given.text("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: given.text("options").unwrap_or_default(),
            application_name: name.unwrap_or_else(|| "watchd".into()),
            connect_timeout: connect_timeout(&given)?,
            tcp: TcpOptions::new(&given)?,
            tls: TlsConfig::new(&given, env)?,
            file: None,
        })
    }

    /// One for each host, in order.
    pub(crate) fn each_host(&self) -> Result<Vec<Self>, PostgresError> {
        let all = self.current()?;
        let one = |host: &Host| Self {
            host: host.clone(),
            other_hosts: Vec::new(),
            file: None,
            ..all.clone()
        };
        Ok(std::iter::once(&all.host).chain(&all.other_hosts).map(one).collect())
    }

    pub(crate) fn or_standby(self) -> Self {
        Self { primary_only: false, ..self }
    }

    /// The server, as errors name it.
    pub(crate) fn address(&self) -> String {
        self.host.socket_path().unwrap_or_else(|| self.host.tcp_address())
    }
}

fn process_env(name: &str) -> Option<String> {
    match name {
        // As libpq does, this asks the system's user database if the variable is not set.
        "HOME" => std::env::home_dir()?.into_os_string().into_string().ok(),
        _ => std::env::var(name).ok(),
    }
}

/// To ignore one of these parameters would give less protection than was asked for.
fn refuse_unsupported(given: &ResolvedParameters) -> Result<(), PostgresError> {
    let refuse = |name, why| Err(invalid(format!("{} {why}", describe(name))));
    let gss_modes = [("disable", false), ("prefer", false), ("require", true)];
    if given.choice("gssencmode", &gss_modes)? == Some(true) {
        return refuse(
            "gssencmode",
            "requires GSSAPI, which watchd lacks: use sslmode=verify-full",
        );
    }
    let protocols = [("3.0", false), ("3.2", true), ("latest", true)];
    given.choice("max_protocol_version", &protocols)?;
    if given.choice("min_protocol_version", &protocols)? == Some(true) {
        return refuse("min_protocol_version", "is above 3.0, which watchd speaks: remove it");
    }
    match ["scram_client_key", "scram_server_key"]
        .into_iter()
        .find(|name| given.text(name).is_some())
    {
        Some(name) => refuse(name, "is not supported: give the password"),
        None => Ok(()),
    }
}

/// Returns at least one host. A single port stands for every host.
fn hosts(
    given: &ResolvedParameters,
    socket_dir: fn() -> String,
) -> Result<Vec<Host>, PostgresError> {
    // Any order finds the one primary, and a fixed order keeps all of a sink's sessions on one server.
    given.choice("load_balance_hosts", &[("disable", ()), ("random", ())])?;
    let [names, addresses, ports] = ["host", "hostaddr", "port"].map(|name| {
        let list = given.text(name);
        Vec::from_iter(list.iter().flat_map(|list| list.split(',')).map(|it| it.trim().to_owned()))
    });
    let count = names.len().max(addresses.len()).max(1);
    if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
        return Err(invalid(format!("give one {} for each `host`", describe("hostaddr"))));
    }
    if ports.len() > 1 && ports.len() != count {
        return Err(invalid("give one `port`, or one for each `host`"));
    }
    let host = |index: usize| {
        let [name, address, port] =
            [names.get(index), addresses.get(index), ports.get(index).or(ports.first())]
                .map(|item| item.filter(|item| !item.is_empty()));
        let port = port.map_or(Some(5432), |port| port.parse().ok()).filter(|port| *port > 0);
        let not_an_address = |_| invalid(format!("{} is not an IP address", describe("hostaddr")));
        Ok(Host {
            name: name.or(address).cloned().unwrap_or_else(socket_dir),
            address: address.map(|address| address.parse()).transpose().map_err(not_an_address)?,
            port: port.ok_or_else(|| invalid("`port` is not a port"))?,
        })
    };
    (0..count).map(host).collect()
}

fn wants_primary(given: &ResolvedParameters) -> Result<bool, PostgresError> {
    match given.text("target_session_attrs").as_deref() {
        None | Some("any" | "prefer-standby") => Ok(false),
        Some("primary" | "read-write") => Ok(true),
        _ => Err(invalid(
            "`target_session_attrs` is not any, primary, read-write or prefer-standby: \
             watchd needs the primary",
        )),
    }
}

/// libpq's choice is compiled in: Linux distributions use the first, other builds the second.
pub(super) fn default_socket_dir() -> String {
    let packaged = "/var/run/postgresql";
    if Path::new(packaged).is_dir() { packaged } else { "/tmp" }.to_owned()
}

fn connect_timeout(given: &ResolvedParameters) -> Result<Duration, PostgresError> {
    Ok(match given.number("connect_timeout")?.unwrap_or(DEFAULT_CONNECT_TIMEOUT_SECONDS) {
        ..=0 => Duration::MAX,
        seconds => Duration::from_secs(seconds.unsigned_abs().into()),
    })
}

impl fmt::Display for ConnectionConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, dbname, host, other_hosts, .. } = self;
        if host.socket_path().is_some() && other_hosts.is_empty() {
            return write!(f, "postgres://{user}@:{}/{dbname}?host={}", host.port, host.name);
        }
        write!(f, "postgres://{user}@{}", self.address())?;
        for other in other_hosts {
            write!(f, ",{}", other.tcp_address())?;
        }
        write!(f, "/{dbname}")
    }
}

impl fmt::Debug for ConnectionConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
