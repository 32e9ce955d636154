//! A member's one port, for gRPC and HTTP. A connection comes through `accept`, and each of its
//! requests through `authorizer`, which leaves a [`Grant`] in it for the handler's finer checks.

mod accept;
mod authorizer;
mod data_dir;
mod error;
mod grant;
mod host;
mod observe;
mod policy;
mod protocol;
mod readable;
mod stalls;
mod stream;
mod tokens;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tonic::service::Routes;
use watchd_proto::planted;

use self::authorizer::Authorizer;
pub use self::data_dir::claim_data_dir;
pub use self::error::{describe_error, error_response};
pub use self::grant::Grant;
use self::observe::Observer;
pub use self::tokens::{Tokens, digest};
use crate::metrics::Scrape;
use crate::reload::Reloading;
use crate::tls::Tls;
use crate::{BadFile, Bearer, Dialer, TlsFiles};

/// How often revocations, certificates and readiness are looked for.
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// A member's credentials, and those that it accepts. The default lets anyone do anything.
#[derive(Clone, Default)]
pub struct Security {
    tls: Option<Arc<Reloading<Tls>>>,
    tokens: Option<Arc<Reloading<Tokens>>>,
    is_local: bool,
}

impl Security {
    /// With no `tokens`, anyone may do what a client can.
    pub fn load(tls: TlsFiles, tokens: Option<PathBuf>) -> Result<Self, BadFile> {
        let tokens = tokens.map(|path| {
            Reloading::new(
                vec![path],
                |files, _| Tokens::parse(&files[0]),
                |files, _| {
                    let valid = files[0].as_ref().map(Tokens::salvage).unwrap_or_default();
                    (!planted!(KeptToken)).then_some(valid)
                },
            )
        });
        Ok(Self { tls: Some(tls.load()?), tokens: tokens.transpose()?, is_local: false })
    }

    /// Lets the programs on this machine do anything, but not the pages that its browser shows.
    pub fn local() -> Self {
        Self { is_local: true, ..Self::default() }
    }

    pub fn authenticates(&self) -> bool {
        self.tokens.is_some()
    }

    /// Since 1970.
    pub fn certificate_expiry(&self) -> Option<Duration> {
        let expires = self.tls.as_ref()?.current().member.as_ref()?.expires;
        Some(Duration::from_secs(expires.as_secs()))
    }

    /// Those of `tls` and `tokens` whose files have changed, and have a mistake.
    pub fn failing_files(&self) -> Vec<&'static str> {
        let tls = self.tls.as_ref().is_some_and(|tls| tls.is_failing());
        let tokens = self.tokens.as_ref().is_some_and(|tokens| tokens.is_failing());
        tls.then_some("tls").into_iter().chain(tokens.then_some("tokens")).collect()
    }

    /// For calling other members.
    pub fn dialer(&self) -> Dialer {
        Dialer { tls: self.tls.clone(), bearer: Bearer::default() }
    }
}

/// What a node or a coordinator tells of itself.
pub trait Role: Send + Sync + 'static {
    const NAME: &str;
    /// Its gRPC services, for reflection and health.
    const SERVICES: &[&str];

    /// Why it is not ready, if it is not.
    fn unreadiness(&self) -> Option<&'static str>;
    fn measure(&self, scrape: &Scrape);
}

/// Serves `routes`, and what every member has: probes, metrics, gRPC health and reflection.
pub async fn serve(
    listener: TcpListener,
    security: Security,
    (role, data_dir): (Arc<impl Role>, &Path),
    routes: Routes,
) -> Infallible {
    let authorizer = Arc::new(Authorizer::new(security));
    let observer = Arc::new(Observer::new(role, authorizer.clone(), data_dir.to_owned()));
    let router = observer.add_routes(routes).prepare().into_axum_router();
    let refresh = async {
        loop {
            authorizer.reload_files();
            observer.report_health().await;
            tokio::time::sleep(REFRESH_INTERVAL).await;
        }
    };
    tokio::select! {
        biased;
        never = refresh => never,
        never = authorizer.stalls.enforce() => never,
        never = accept::run(listener, authorizer.clone(), router) => never,
    }
}
