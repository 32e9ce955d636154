//! The sessions that read from one snapshot. Each table has a transaction of its own, so that its
//! locks go when it is done, and the sessions are kept for the next tables.

use std::convert::Infallible;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::Client;

use super::export::import;
use crate::catalog::CatalogReader;
use crate::settings::PostgresSource;
use crate::wire::PostgresError;

/// A table that stays locked is tried again later, so that it does not keep others from their turn.
const LOCK_TIMEOUT: &str = "2s";
/// How long a read may keep another session waiting.
const BLOCKING_MAX: Duration = Duration::from_millis(250);

const BLOCKED: &str =
    "SELECT pid FROM pg_locks WHERE NOT granted AND $1 = ANY (pg_blocking_pids(pid)) LIMIT 1";
/// Dropping the client would not do: its connection reads a COPY to the end first.
const TERMINATE: &str = "SELECT pg_terminate_backend($1)";

pub struct Sessions {
    pub source: PostgresSource,
    idle: Mutex<Vec<Session>>,
    present: OnceCell<Client>,
}

pub struct Session {
    pub sql: Client,
    pub catalog: CatalogReader,
    pid: i32,
    pub is_copying: bool,
}

/// A session in the snapshot. It is ended as soon as another waits for its locks, since every query
/// on the table would queue behind that one.
pub struct Transaction {
    session: Option<Session>,
    pub sessions: Arc<Sessions>,
    giving_way: JoinSet<Result<Infallible, PostgresError>>,
}

impl Sessions {
    pub fn new(source: PostgresSource) -> Arc<Self> {
        Arc::new(Self { source, idle: Mutex::default(), present: OnceCell::new() })
    }

    /// A session outside the snapshot.
    pub async fn present(&self) -> Result<&Client, PostgresError> {
        self.present.get_or_try_init(|| self.source.connection.sql()).await
    }

    pub async fn begin(self: &Arc<Self>, snapshot: &str) -> Result<Transaction, PostgresError> {
        let idle = self.idle.lock().pop().filter(|session| !session.sql.is_closed());
        let session = match idle {
            Some(session) => session,
            None => self.connect().await?,
        };
        session.sql.batch_execute(&import(snapshot)).await?;
        let mut giving_way = JoinSet::new();
        giving_way.spawn(self.clone().end_when_blocking(session.pid));
        Ok(Transaction { session: Some(session), sessions: self.clone(), giving_way })
    }

    async fn connect(&self) -> Result<Session, PostgresError> {
        let sql = self.source.connection.sql().await?;
        sql.batch_execute(&format!("SET lock_timeout = '{LOCK_TIMEOUT}'")).await?;
        let pid = sql.query_one("SELECT pg_backend_pid()", &[]).await?.get(0);
        let catalog = CatalogReader::prepare_for_one(&sql, &self.source).await?;
        Ok(Session { sql, catalog, pid, is_copying: false })
    }

    async fn end_when_blocking(self: Arc<Self>, pid: i32) -> Result<Infallible, PostgresError> {
        loop {
            tokio::time::sleep(BLOCKING_MAX).await;
            let present = self.present().await?;
            if let Some(blocked) = present.query_opt(BLOCKED, &[&pid]).await? {
                present.execute(TERMINATE, &[&pid]).await?;
                let blocked: i32 = blocked.get(0);
                return Err(PostgresError::transient(format!(
                    "it gave way to PostgreSQL pid {blocked}, which needs a lock on the table"
                )));
            }
        }
    }
}

impl Transaction {
    /// The better cause for a statement's failure, if the session has given way.
    pub async fn explain(&mut self, error: PostgresError) -> PostgresError {
        // That task returns just after it has ended the session.
        match timeout(BLOCKING_MAX / 2, self.giving_way.join_next()).await {
            Ok(Some(Ok(Err(why)))) => why,
            _ => error,
        }
    }
}

impl Deref for Transaction {
    type Target = Session;

    fn deref(&self) -> &Session {
        self.session.as_ref().expect("only its drop takes it")
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Session {
        self.session.as_mut().expect("only its drop takes it")
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let Some(session) = self.session.take() else { return };
        let sessions = self.sessions.clone();
        if !session.is_copying {
            // One poll sends it, ahead of whatever the next user sends.
            _ = session.sql.batch_execute("ROLLBACK").now_or_never();
            sessions.idle.lock().push(session);
        } else if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                let Ok(present) = sessions.present().await else { return };
                if !session.sql.is_closed() {
                    _ = present.execute(TERMINATE, &[&session.pid]).await;
                }
            });
        }
    }
}
