//! A Redis server's URL, the connection to it, and what follows from its errors.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ErrorKind, FromRedisValue, InfoDict,
    IntoConnectionInfo, Pipeline, RedisError, TlsCertificates,
};
use reqwest::Url;
use watchd_sdk::sink::SinkError;

use crate::stop;
use crate::targets::tls_files::TlsFiles;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const SCAN_COUNT: usize = 1024;

pub struct Server {
    client: Client,
    /// The URL without credentials.
    pub shown: String,
}

/// It never connects again by itself, which would drop a `WATCH`.
pub struct Connection(MultiplexedConnection);

fn unusable() -> SinkError {
    stop(
        "a Redis URL is redis://[[USER]:PASSWORD@]HOST:PORT[/DATABASE], with one host, or rediss:// for \
         TLS, and may end in ?ca=FILE&cert=FILE&key=FILE. Percent-encode any / ? or # in the password",
    )
}

impl Server {
    pub fn parse(text: &str) -> Result<Self, SinkError> {
        let mut url = Url::parse(text).map_err(|_| unusable())?;
        let mut files = TlsFiles::default();
        for (name, path) in url.query_pairs() {
            files.take(&name, &path)?.then_some(()).ok_or_else(unusable)?;
        }
        // Part of a password would be taken for the host, and shown.
        if url.fragment().is_some() || url.password().is_none() && !url.username().is_empty() {
            return Err(unusable());
        }
        url.set_query(None);
        let info = url.as_str().into_connection_info().map_err(|_| unusable())?;
        let shown = format!("redis://{}/{}", info.addr(), info.redis_settings().db());
        watchd_net::tls::install_default_provider();
        let client = if url.scheme() == "rediss" {
            let client_tls = files.identity()?.map(|(cert, key)| ClientTlsConfig {
                client_cert: cert.into(),
                client_key: key.into(),
            });
            Client::build_with_tls(
                info,
                TlsCertificates { client_tls, root_cert: files.ca.map(Into::into) },
            )
        } else {
            files.refuse("rediss")?;
            Client::open(info)
        };
        Ok(Self { client: client.map_err(|error| stop(format!("{shown}: {error}")))?, shown })
    }

    /// Refuses a server that is not a single one.
    pub async fn connect(&self) -> Result<Connection, SinkError> {
        let shown = &self.shown;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(ANSWER_TIMEOUT));
        let connected = self.client.get_multiplexed_async_connection_with_config(&config).await;
        let mut connection = Connection(connected.map_err(|error| match failed(error) {
            SinkError::Retry(why) => SinkError::Retry(format!("cannot connect to {shown}: {why}")),
            other => stop(format!("cannot connect to {shown}: {other}")),
        })?);
        let info: InfoDict = connection.call(redis::cmd("INFO").arg("server")).await?;
        match info.get::<String>("redis_mode").or(info.get("server_mode")).as_deref() {
            Some("cluster") => Err(stop(format!(
                "{shown} is a Redis Cluster, which cannot change the rows and the cursor in one \
                 transaction, since their keys are in different slots. Use a server with cluster-enabled no"
            ))),
            Some("sentinel") => Err(stop(format!(
                "{shown} is a Sentinel: name an address that leads to the primary"
            ))),
            _ => Ok(connection),
        }
    }
}

fn failed(error: RedisError) -> SinkError {
    // Of a `MULTI`'s errors, the first is the cause of the others.
    let first = error.clone().into_server_errors().and_then(|all| Some(all.first()?.1.clone()));
    let why = match &first {
        Some(first) => format!("Redis: {} {}", first.code(), first.details().unwrap_or_default()),
        None => format!("Redis: {error}"),
    };
    match first.as_ref().map(|first| first.code()).or(error.code()) {
        Some("OOM") => SinkError::Retry(format!(
            "{why} Raise maxmemory, or copy less with --where or --columns"
        )),
        _ if error.kind() == ErrorKind::AuthenticationFailed => {
            stop(format!("{why}. Check the password in the URL"))
        }
        Some("NOAUTH" | "WRONGPASS") => {
            stop(format!("{why}. Put :PASSWORD@ or USER:PASSWORD@ in the URL"))
        }
        Some("NOPERM") => {
            stop(format!("{why}. Give this user the permissions that docs/redis.md lists"))
        }
        Some("ERR") if why.contains("max number of clients") => SinkError::Retry(why),
        Some("ERR" | "WRONGTYPE") => stop(why),
        _ if why.contains("certificate") => {
            stop(format!("{why}. Check ca=, cert= and key= in the URL"))
        }
        _ => SinkError::Retry(why),
    }
}

/// Keys of a registry with their marks, and where the scan goes on. That is 0 after the last.
pub type RegistryPage = (u64, Vec<(Vec<u8>, String)>);

impl Connection {
    pub async fn call<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T, SinkError> {
        command.query_async(&mut self.0).await.map_err(failed)
    }

    pub async fn run<T: FromRedisValue>(&mut self, commands: &Pipeline) -> Result<T, SinkError> {
        commands.query_async(&mut self.0).await.map_err(failed)
    }

    pub async fn scan_registry(
        &mut self,
        registry: &str,
        from: u64,
    ) -> Result<RegistryPage, SinkError> {
        self.call(redis::cmd("HSCAN").arg(registry).arg(from).arg("COUNT").arg(SCAN_COUNT)).await
    }

    /// The policy by which the server may evict a key that has no expiry, if it has one.
    pub async fn evicting_policy(&mut self) -> Result<Option<String>, SinkError> {
        let info: InfoDict = self.call(redis::cmd("INFO").arg("memory")).await?;
        Ok(info.get::<String>("maxmemory_policy").filter(|policy| policy.starts_with("allkeys")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_shows_its_database_and_never_its_password() {
        assert_eq!(Server::parse("redis://:secret@h/3").unwrap().shown, "redis://h:6379/3");
        for url in
            ["redis://u:1/secret@h", "redis://u:1#secret@h", "redis://secret@h", "redis://a:1,b:2"]
        {
            let error = Server::parse(url).err().unwrap().to_string();
            assert!(error.contains("a Redis URL is") && !error.contains("secret"), "{error}");
        }
    }
}
