//! A Kafka cluster's URL, the connection to it, and what follows from its errors.

use std::fmt;
use std::time::Duration;

use krafka::auth::{AuthConfig, TlsConfig};
use krafka::error::ErrorCode;
use krafka::{Kafka, KrafkaError};
use percent_encoding::percent_decode_str;
use watchd_sdk::sink::SinkError;

use crate::stop;
use crate::targets::tls_files::TlsFiles;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_PORT: u16 = 9092;

/// `Display` shows no credentials.
pub struct Brokers {
    /// With commas between them.
    addresses: String,
    pub user: String,
    security: AuthConfig,
}

fn unusable() -> SinkError {
    stop(
        "a Kafka URL is kafka://[USER:PASSWORD@]HOST:PORT[,HOST:PORT...], or kafkas:// for TLS, and \
         may end in ?sasl=plain|scram-sha-256|scram-sha-512&ca=FILE&cert=FILE&key=FILE. \
         Percent-encode any ? in the password",
    )
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Part of a password must not be taken for a host, and shown.
fn address(text: &str) -> Option<String> {
    let text = text.trim().trim_start_matches("kafka://").trim_start_matches("kafkas://");
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, DEFAULT_PORT),
    };
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let is_v6 = host.starts_with('[') && host.ends_with(']');
    (!host.is_empty() && (is_name || is_v6)).then(|| format!("{host}:{port}"))
}

impl Brokers {
    pub fn parse(url: &str) -> Result<Self, SinkError> {
        let (scheme, rest) = url.split_once("://").ok_or_else(unusable)?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, hosts) =
            rest.rsplit_once('@').map_or((None, rest), |(it, hosts)| (Some(it), hosts));
        let addresses: Option<Vec<_>> =
            hosts.trim_end_matches('/').split(',').map(address).collect();
        let mut files = TlsFiles::default();
        let mut mechanism = None;
        for parameter in query.split('&').filter(|it| !it.is_empty()) {
            match parameter.split_once('=').ok_or_else(unusable)? {
                ("sasl", name) => mechanism = Some(name.to_ascii_lowercase()),
                (name, path) if files.take(name, &decode(path))? => {}
                _ => return Err(unusable()),
            }
        }
        let login = login.map(|it| it.split_once(':').ok_or_else(unusable)).transpose()?;
        let login = login.map(|(user, password)| (decode(user), decode(password)));
        let user = login.as_ref().map(|(user, _)| user.clone()).unwrap_or_default();
        let security = match (login, mechanism.as_deref()) {
            (None, None) => AuthConfig::plaintext(),
            // The default, because it never sends the password.
            (Some((user, password)), None | Some("scram-sha-512")) => {
                AuthConfig::sasl_scram_sha512(user, password)
            }
            (Some((user, password)), Some("scram-sha-256")) => {
                AuthConfig::sasl_scram_sha256(user, password)
            }
            (Some((user, password)), Some("plain")) => AuthConfig::sasl_plain(user, password),
            _ => return Err(unusable()),
        };
        let security = match scheme {
            "kafkas" => security.with_tls(tls(&files)?),
            _ => files.refuse("kafkas").map(|()| security)?,
        };
        Ok(Self { addresses: addresses.ok_or_else(unusable)?.join(","), user, security })
    }

    /// With `creates_topics`, a broker that is set to do so makes a topic that is written to.
    pub async fn client(&self, creates_topics: bool) -> Result<Kafka, SinkError> {
        watchd_net::tls::install_default_provider();
        let builder = Kafka::builder(&self.addresses)
            .client_id("watchd")
            .security(self.security.clone())
            .connect_timeout(CONNECT_TIMEOUT)
            .request_timeout(REQUEST_TIMEOUT)
            .allow_auto_create_topics(creates_topics);
        builder.connect().await.map_err(|error| match failed(error) {
            SinkError::Retry(why) => SinkError::Retry(format!(
                "cannot connect to {self}: {why}. If it is up, check whether it needs kafkas:// or a login"
            )),
            other => stop(format!("cannot connect to {self}: {other}")),
        })
    }
}

fn tls(files: &TlsFiles) -> Result<TlsConfig, SinkError> {
    let config = match &files.ca {
        Some(ca) => TlsConfig::new().with_ca_cert_pem(ca.clone()),
        None => TlsConfig::new().with_native_roots(),
    };
    Ok(match files.identity()? {
        Some((cert, key)) => config.with_client_cert_pem(cert, key.into_bytes()),
        None => config,
    })
}

impl fmt::Display for Brokers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kafka://{}", self.addresses)
    }
}

/// Within a transaction, the library gives the broker's code only in words.
pub fn has_code(error: &KrafkaError, codes: &[ErrorCode]) -> bool {
    match error {
        KrafkaError::Broker { code, .. } => codes.contains(code),
        KrafkaError::TransactionAbortable { message } => {
            codes.iter().any(|code| message.contains(&format!("{code:?}")))
        }
        _ => false,
    }
}

/// A producer that the broker has fenced tries again: only the cursor's epoch says who is deposed.
pub fn failed(error: KrafkaError) -> SinkError {
    use ErrorCode::*;
    let denials =
        [TopicAuthorizationFailed, ClusterAuthorizationFailed, TransactionalIdAuthorizationFailed];
    let refusals = [
        InvalidTopic,
        InvalidConfig,
        InvalidReplicationFactor,
        InvalidTransactionTimeout,
        PolicyViolation,
        SaslAuthenticationFailed,
    ];
    let why = format!("Kafka: {error}");
    match error {
        KrafkaError::Auth { .. } => {
            stop(format!("{why}. Check USER:PASSWORD@, sasl= and ca= in the URL"))
        }
        KrafkaError::Config { .. } => stop(why),
        _ if has_code(&error, &denials) => {
            stop(format!("{why}. Give this user the ACLs that docs/kafka.md lists"))
        }
        _ if has_code(&error, &refusals) => stop(why),
        _ => SinkError::Retry(why),
    }
}

pub fn on_topic(topic: &str, error: SinkError) -> SinkError {
    match error {
        SinkError::Retry(why) => SinkError::Retry(format!("topic {topic}: {why}")),
        other => stop(format!("topic {topic}: {other}")),
    }
}

pub fn failed_on(topic: &str, error: KrafkaError) -> SinkError {
    on_topic(topic, failed(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_shows_its_hosts_and_never_its_password() {
        for (url, shown) in [
            ("kafka://a", "kafka://a:9092"),
            ("kafkas://u:p@s/s,@a:1, b:2/?sasl=PLAIN", "kafka://a:1,b:2"),
            ("kafka://[::1]:1,kafka://[::2]", "kafka://[::1]:1,[::2]:9092"),
        ] {
            assert_eq!(Brokers::parse(url).unwrap().to_string(), shown);
        }
        for url in
            ["kafka://u:secret?x@a:1", "kafka://u:secret", "kafka://secret@a", "kafka://a/topic"]
        {
            let error = Brokers::parse(url).err().unwrap().to_string();
            assert!(error.contains("a Kafka URL is") && !error.contains("secret"), "{error}");
        }
    }
}
