//! The commands that talk to a cluster, and the flags that they share.

pub mod coordinators;
pub mod groups;
pub mod operate;
pub mod output;
pub mod read;
mod since;
pub mod sinks;
pub mod status;
pub mod verify;
pub mod watch;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde_json::value::RawValue;
use watchd_sdk::{Client, Options, Selection};

pub const DEFAULT_ENDPOINT: &str = "127.0.0.1:7400";

#[derive(Args)]
pub struct Connection {
    /// Any node, or several with commas between them
    #[arg(long, global = true, env = "WATCHD_ENDPOINT", value_name = "HOST:PORT", default_value = DEFAULT_ENDPOINT)]
    endpoint: String,
    /// How long to wait through start-up, failover or seeding with no headway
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
    async fn connect(&self) -> anyhow::Result<Client> {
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

/// `500ms`, `30s` or `2h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    duration
        .map(|duration| duration.min(LONGEST))
        .ok_or_else(|| "expected a duration, such as 500ms, 30s or 2h".into())
}

/// One value, or a JSON array of values.
#[derive(Clone)]
pub struct KeyArgument(Vec<String>);

fn parse_key(text: &str) -> Result<KeyArgument, String> {
    // Anything that is not a JSON array is a value, so a text key may start with a bracket.
    let Ok(values) = serde_json::from_str::<Vec<&RawValue>>(text) else {
        return Ok(KeyArgument(vec![text.to_owned()]));
    };
    let value = |value: &&RawValue| match serde_json::from_str::<Option<String>>(value.get()) {
        Ok(Some(text)) => Ok(text),
        Ok(None) => Err("no key column is ever null".to_owned()),
        // As it was typed, so that a number keeps all of its digits.
        Err(_) => Ok(value.get().to_owned()),
    };
    values.iter().map(value).collect::<Result<_, _>>().map(KeyArgument)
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
}

impl Keys {
    fn of(&self, table: &str) -> Selection {
        let mut selection = Selection::table(table);
        if let Some(key) = &self.from {
            selection = selection.start(key.0.clone());
        }
        if let Some(key) = &self.to {
            selection = selection.end(key.0.clone());
        }
        if let Some(key) = &self.prefix {
            selection = selection.prefix(key.0.clone());
        }
        selection
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_a_value_or_an_array_whose_numbers_keep_their_digits() {
        let values = |text| parse_key(text).map(|key| key.0);
        assert_eq!(values("[x").unwrap(), ["[x"]);
        assert_eq!(
            values(r#"[12345678901234567890.10, "a\"b", true]"#).unwrap(),
            ["12345678901234567890.10", "a\"b", "true"]
        );
        assert!(values("[null]").is_err());
    }
}
