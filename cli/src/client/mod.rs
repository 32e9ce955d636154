//! The commands that talk to a cluster, and the flags that they share.

pub mod groups;
pub mod index;
pub mod membership;
pub mod operate;
pub mod output;
pub mod read;
pub mod sinks;
pub mod status;
pub mod verify;
pub mod watch;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use watchd_gateway::arguments;
pub use watchd_gateway::arguments::parse_duration;
use watchd_gateway::scope::Scope;
use watchd_net::cluster::ClusterError;
use watchd_sdk::{Client, Options};

type AttemptError = watchd_net::cluster::AttemptError<ClusterError>;

pub const DEFAULT_ENDPOINT: &str = "127.0.0.1:7400";

#[derive(Args)]
pub struct Connection {
    /// Any node, or several with commas between them
    #[arg(long, global = true, env = "WATCHD_ENDPOINT", value_name = "HOST:PORT", default_value = DEFAULT_ENDPOINT)]
    endpoint: String,
    /// Give up if the cluster gets no further for this long. A slow start or copy that keeps going is waited for
    #[arg(long, global = true, env = "WATCHD_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    timeout: Duration,
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, env = "WATCHD_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A token's secret, or file:PATH. Other users can see a secret in a flag
    #[arg(long, global = true, env = "WATCHD_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    token: Option<String>,
    /// A member's certificate, which may do anything, in place of a token
    #[arg(long, global = true, env = "WATCHD_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, global = true, env = "WATCHD_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

impl Connection {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        let mut options = Options::default().timeout(self.timeout);
        if let Some(authority) = &self.tls_ca {
            options = options.tls_ca(authority);
        }
        match (&self.token, &self.tls_cert, &self.tls_key, &self.tls_ca) {
            // A shared configuration file may name a key that this user cannot read.
            (Some(token), ..) => options = options.token(token),
            (None, Some(certificate), Some(key), Some(_)) => {
                options = options.as_member(certificate.clone(), key.clone());
            }
            (None, None, None, _) => {}
            _ => anyhow::bail!("--tls-cert and --tls-key go together, and need --tls-ca"),
        }
        Ok(options.connect(&self.endpoint).await?)
    }
}

/// One value, or a JSON array of values.
#[derive(Clone)]
pub struct KeyArgument(Vec<String>);

fn parse_key(text: &str) -> Result<KeyArgument, String> {
    arguments::parse_key(text).map(KeyArgument)
}

#[derive(Args)]
pub struct Keys {
    /// Only keys from this one on. KEY is one value, or a JSON array of values
    #[arg(long, env = "WATCHD_FROM", value_name = "KEY", allow_hyphen_values = true, value_parser = parse_key)]
    from: Option<KeyArgument>,
    /// Only keys below this one
    #[arg(long, env = "WATCHD_TO", value_name = "KEY", allow_hyphen_values = true, value_parser = parse_key)]
    to: Option<KeyArgument>,
    /// Only keys whose leading columns have these values
    #[arg(long, env = "WATCHD_PREFIX", value_name = "KEY", allow_hyphen_values = true, value_parser = parse_key)]
    prefix: Option<KeyArgument>,
    #[command(flatten)]
    filter: Filter,
}

impl Keys {
    fn scope(&self) -> Scope {
        let [from, to, prefix] =
            [&self.from, &self.to, &self.prefix].map(|key| key.clone().map(|key| key.0));
        Scope { from, to, prefix, ..self.filter.scope() }
    }
}

#[derive(Args)]
pub struct Filter {
    /// Only rows with this value. Repeat it for more columns, or for other values of one. TABLE.COLUMN limits one table alone
    #[arg(long = "where", env = "WATCHD_WHERE", value_name = "COLUMN=VALUE")]
    conditions: Vec<String>,
    /// Only rows in which this column is NULL, or has a value that --where gives
    #[arg(long, env = "WATCHD_WHERE_NULL", value_name = "COLUMN")]
    where_null: Vec<String>,
    /// Only these columns, and the key's
    #[arg(long, env = "WATCHD_COLUMNS", value_name = "COLUMN,...")]
    columns: Vec<String>,
}

impl Filter {
    fn scope(&self) -> Scope {
        Scope {
            conditions: self.conditions.clone(),
            nulls: self.where_null.clone(),
            columns: self.columns.clone(),
            ..Scope::default()
        }
    }
}
