//! What coordinators and nodes share: their port, its security, and their log.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use watchd_net::TlsFiles;
use watchd_net::server::Security;

use crate::logging::LogFormat;

#[derive(Args)]
pub struct Member {
    /// Its certificate, as PEM. It, the key, the authorities and the tokens are read again as they change
    #[arg(long, env = "WATCHD_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, env = "WATCHD_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The authorities that members' certificates come from
    #[arg(long, env = "WATCHD_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// What each client's token may do
    #[arg(long, env = "WATCHD_TOKENS", value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Listen beyond loopback with no --tokens, so that anyone who can connect may read every row
    #[arg(long, env = "WATCHD_ALLOW_UNAUTHENTICATED", value_parser = clap::builder::BoolishValueParser::new())]
    allow_unauthenticated: bool,
    /// How it writes its log, to standard error
    #[arg(long, env = "WATCHD_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

impl Member {
    fn security(&self) -> anyhow::Result<Security> {
        match (self.tls_cert.clone(), self.tls_key.clone(), self.tls_ca.clone()) {
            (Some(certificate), Some(key), Some(authority)) => {
                let tls = TlsFiles { authority, member: Some((certificate, key)) };
                Ok(Security::load(tls, self.tokens.clone())?)
            }
            (None, None, None) if self.tokens.is_none() => {
                Ok(if self.allow_unauthenticated { Security::default() } else { Security::local() })
            }
            _ => bail!(
                "--tls-cert, --tls-key and --tls-ca go together, and --tokens needs them: \
                 `watchd certificate issue` makes all three"
            ),
        }
    }

    pub fn has_tls(&self) -> bool {
        self.tls_cert.is_some()
    }

    pub async fn listen(&self, address: &str) -> anyhow::Result<(TcpListener, Security)> {
        let security = self.security()?;
        // The usual soft limit is for programs that use select(2).
        let most = getrlimit(Resource::Nofile).maximum;
        _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let unusable = || format!("cannot listen on {address}: give --listen a free HOST:PORT");
        let listener = TcpListener::bind(address).await.with_context(unusable)?;
        let bound = listener.local_addr()?;
        if !bound.ip().to_canonical().is_loopback() && !security.authenticates() {
            ensure!(
                self.allow_unauthenticated,
                "anyone who can reach {bound} could read every row: give --tokens and a \
                 certificate (see `watchd token add` and `watchd certificate issue`), or --allow-unauthenticated"
            );
            tracing::warn!("{bound} is open to the network, with no authentication");
        }
        Ok((listener, security))
    }
}
