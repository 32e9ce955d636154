//! The two kinds of session, and the settings that both pin.

use futures::future::BoxFuture;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::{Client, SimpleQueryMessage};

use super::binding::Negotiated;
use super::error::{POOLER_FIX, STANDBY};
use super::socket::{self, Channel, Traffic};
use super::{ConnectionConfig, PostgresError, Replication};

/// Sent at start-up, where they outrank the settings of the server, the database and the role.
const PINNED: &[(&str, &str)] = &[
    // How values are written.
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO,MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    // What our SQL means.
    ("search_path", "pg_catalog"),
    ("standard_conforming_strings", "on"),
    ("row_security", "off"),
    ("default_transaction_read_only", "off"),
    ("default_transaction_isolation", "read\\ committed"),
    // How long it may take.
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("jit", "off"),
];

/// Shows whether the pins arrived and whether this is a standby. Adds a pin that servers before 17
/// would refuse at start-up.
const FIRST_QUERY: &str = "SELECT pg_catalog.current_setting('search_path'), \
    pg_catalog.pg_is_in_recovery(), \
    (SELECT pg_catalog.set_config(name, '0', false) FROM pg_catalog.pg_settings \
     WHERE name = 'transaction_timeout')";

type Opening<T> = BoxFuture<'static, Result<T, PostgresError>>;

impl ConnectionConfig {
    /// Opens an ordinary session, which ends when the client is dropped.
    pub async fn sql(&self) -> Result<Client, PostgresError> {
        self.on_first_usable_host(Self::open_sql).await
    }

    /// Opens a session that takes replication commands as well as SQL.
    pub async fn replication(&self) -> Result<Replication, PostgresError> {
        self.on_first_usable_host(Self::open_replication).await
    }

    /// Tries the hosts in order, each with its own password.
    async fn on_first_usable_host<T>(
        &self,
        open: fn(Self) -> Opening<T>,
    ) -> Result<T, PostgresError> {
        let mut failures = Vec::new();
        for mut one in self.each_host()? {
            let note = one.fill_password();
            match open(one).await {
                Ok(session) => return Ok(session),
                Err(error) => failures.push(error.with_password_note(note)),
            }
        }
        Err(PostgresError::of_hosts(failures))
    }

    fn open_sql(self) -> Opening<Client> {
        Box::pin(async move {
            socket::connect(&self, Traffic::Sql, |channel| self.log_in_sql(channel)).await
        })
    }

    fn open_replication(self) -> Opening<Replication> {
        Box::pin(async move {
            socket::connect(&self, Traffic::Wal, |channel| self.log_in_replication(channel)).await
        })
    }

    async fn log_in_sql(&self, channel: Channel) -> Result<Client, PostgresError> {
        let mut login = tokio_postgres::Config::new();
        // The socket already has whatever TLS it is going to have. In this mode the library sends
        // nothing to negotiate it, and asks `Negotiated` for the channel binding.
        login.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
        login.channel_binding(self.channel_binding).user(&self.user).dbname(&self.dbname);
        login.options(self.pinned_options()).application_name(&self.application_name);
        if let Some(password) = &self.password {
            login.password(password);
        }
        let (client, connection) =
            login.connect_raw(channel.socket, Negotiated(channel.end_point)).await?;
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(error = %PostgresError::from(error), "SQL session ended");
            }
        });
        let replies = client.simple_query(FIRST_QUERY).await?;
        self.check_session(|column| {
            replies.iter().find_map(|reply| match reply {
                SimpleQueryMessage::Row(row) => row.try_get(column).ok()?,
                _ => None,
            })
        })?;
        Ok(client)
    }

    async fn log_in_replication(&self, channel: Channel) -> Result<Replication, PostgresError> {
        let mut session = Replication::log_in(channel, self).await?;
        let rows = session.query(FIRST_QUERY).await?;
        self.check_session(|column| rows.first()?.get(column)?.as_deref())?;
        Ok(session)
    }

    /// `answer` gives a column of the first query's row.
    fn check_session<'a>(
        &self,
        answer: impl Fn(usize) -> Option<&'a str>,
    ) -> Result<(), PostgresError> {
        check_pinned(answer(0))?;
        if self.primary_only && answer(1) == Some("t") {
            return Err(PostgresError::transient(format!("{STANDBY}, not at {}", self.address())));
        }
        Ok(())
    }

    /// The user's `options`, then ours: the last value of a setting wins.
    pub(super) fn pinned_options(&self) -> String {
        let pins = PINNED.iter().map(|(name, value)| format!(" -c {name}={value}"));
        std::iter::once(self.options.clone()).chain(pins).collect()
    }
}

fn check_pinned(search_path: Option<&str>) -> Result<(), PostgresError> {
    match search_path {
        Some("pg_catalog") => Ok(()),
        _ => Err(PostgresError::misconfigured(format!(
            "the server ignored watchd's session settings; {POOLER_FIX}"
        ))),
    }
}
