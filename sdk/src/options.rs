//! How a client connects.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use watchd_net::cluster::{Dial, Link, Retry, Upstream};
use watchd_net::{Dialer, TlsFiles};
use watchd_proto::transport::endpoint;

use crate::error::AttemptError;
use crate::{Client, Error};

type Route = Arc<dyn Fn(&str) -> String + Send + Sync>;

/// Connects with default [`Options`]. `endpoints` is any node's `HOST:PORT`, or several with commas.
///
/// ```no_run
/// # use watchd_sdk::Error;
/// # async fn example() -> Result<(), Error> {
/// let watchd = watchd_sdk::connect("node-1:7400,node-2:7400").await?;
/// # Ok(()) }
/// ```
pub async fn connect(endpoints: &str) -> Result<Client, Error> {
    Options::default().connect(endpoints).await
}

/// How a [`Client`] connects and waits.
///
/// ```no_run
/// # use std::time::Duration;
/// # async fn example() -> Result<(), watchd_sdk::Error> {
/// let watchd = watchd_sdk::Options::default()
///     .tls_ca("ca.crt")
///     .token("file:/run/secrets/watchd")
///     .timeout(Duration::from_secs(60))
///     .read_timeout(Duration::from_millis(500))
///     .connect("watchd.example.com:7400")
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Options {
    pub(crate) timeout: Duration,
    pub(crate) read_timeout: Duration,
    authority: Option<PathBuf>,
    member: Option<(PathBuf, PathBuf)>,
    token: Option<String>,
    route: Option<Route>,
}

impl Default for Options {
    fn default() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        Self {
            timeout: Duration::from_secs(30),
            read_timeout: Duration::from_secs(5),
            authority: variable("WATCHD_TLS_CA").map(PathBuf::from),
            member: None,
            token: variable("WATCHD_TOKEN"),
            route: None,
        }
    }
}

impl Options {
    /// How long to wait through start-up, failover and seeding with no headway. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a read of a view or a group may wait to be proved fresh. The default is 5 s.
    pub fn read_timeout(self, read_timeout: Duration) -> Self {
        Self { read_timeout, ..self }
    }

    /// Uses TLS, and trusts the authorities in this PEM file, which is read again as it changes.
    /// The default is `WATCHD_TLS_CA`, or else plain text.
    pub fn tls_ca(self, path: impl Into<PathBuf>) -> Self {
        Self { authority: Some(path.into()), ..self }
    }

    /// A token's secret, or `file:` and the path of one, which is read again as it changes.
    /// The default is `WATCHD_TOKEN`.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    #[doc(hidden)]
    pub fn as_member(self, certificate: PathBuf, key: PathBuf) -> Self {
        Self { member: Some((certificate, key)), ..self }
    }

    /// Maps each address of the cluster to the one to dial, as behind a tunnel or a proxy.
    /// Certificates are still checked against the first.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Error, Options};
    /// # async fn example() -> Result<(), Error> {
    /// let tunnelled = Options::default().route(|address| address.replace("db-host", "localhost"));
    /// let watchd = tunnelled.connect("db-host:7400").await?;
    /// # Ok(()) }
    /// ```
    pub fn route(self, route: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self { route: Some(Arc::new(route)), ..self }
    }

    /// Waits until one of `endpoints` has described the cluster.
    pub async fn connect(self, endpoints: &str) -> Result<Client, Error> {
        let member = self.member.clone();
        let route = self.route.clone();
        let tls = self.authority.clone().map(|authority| TlsFiles { authority, member });
        let dialer =
            Dialer::new(tls, self.token.as_deref()).map_err(|bad| Error::Invalid(bad.0))?;
        let dial = move |address: &str| {
            let via = route.as_ref().map_or_else(|| address.to_owned(), |route| route(address));
            Some(dialer.channel(address, endpoint(&via)?))
        };
        self.connect_by(Arc::new(dial), endpoints).await
    }

    pub(crate) async fn connect_by(self, dial: Dial, endpoints: &str) -> Result<Client, Error> {
        let seeds = endpoints.split(',').map(|seed| seed.trim().to_owned()).collect();
        let link = Arc::new(
            Link::new(seeds, Upstream::Anyone, dial)
                .map_err(|error| Error::Invalid(error.to_string()))?,
        );
        let mut retry = Retry::new(self.timeout);
        while link.topology().revision == 0 {
            let failure = match link.refusal() {
                Some(why) => Error::Denied(why).into(),
                None => AttemptError::Wait(link.problem()),
            };
            retry.pause_after(&link, failure).await?;
        }
        Ok(Client::new(link, self))
    }
}
