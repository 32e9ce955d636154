//! State outside the process, which is committed together with its cursor.
//!
//! Implement [`Sink`] for your store, and run it with [`Client::sink`](crate::Client::sink). Its
//! instances form a cache group. Each raises the fence in the store's [`Ledger`] over the keys that
//! it is granted, and only then resumes from the cursor that it finds there. So whatever a deposed
//! instance commits is either before that cursor, or refused. All instances of one name
//! must have one store: an instance that does not find the others' fences in its own stops.
//!
//! ```no_run
//! use std::sync::{Arc, Mutex};
//!
//! use watchd_sdk::sink::{Claim, Ledger, Sink, SinkError};
//! use watchd_sdk::{Cursor, Signal};
//!
//! /// Counts changes, each once. The mutex stands for your store's transaction.
//! struct Counter {
//!     store: Arc<Mutex<(Ledger, usize)>>,
//!     uncommitted: usize,
//! }
//!
//! impl Sink for Counter {
//!     async fn ledger(&mut self) -> Result<Ledger, SinkError> {
//!         Ok(self.store.lock().unwrap().0.clone())
//!     }
//!
//!     async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
//!         self.uncommitted = 0;
//!         let (ledger, _) = &mut *self.store.lock().unwrap();
//!         ledger.claim(claim)?;
//!         Ok(ledger.clone())
//!     }
//!
//!     async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
//!         self.uncommitted += signals.iter().filter(|s| matches!(s, Signal::Event(_))).count();
//!         Ok(())
//!     }
//!
//!     async fn commit(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
//!         let (ledger, count) = &mut *self.store.lock().unwrap();
//!         ledger.advance(claim, cursor)?;
//!         *count += std::mem::take(&mut self.uncommitted);
//!         Ok(())
//!     }
//! }
//!
//! # async fn example(watchd: watchd_sdk::Client) -> Result<(), watchd_sdk::Error> {
//! let store = Arc::new(Mutex::default());
//! let counter = move || Counter { store: store.clone(), uncommitted: 0 };
//! watchd.sink("changes", ["orders"]).run(counter).await
//! # }
//! ```

mod batches;
mod builder;
mod goal;
mod instance;
mod ledger;
mod predecessor;
mod range_workers;
mod record;
mod replay;
mod shared_target;
mod table_wait;
mod task;
mod worker;

pub use self::builder::SinkBuilder;
pub use self::ledger::{Claim, Ledger, LedgerEntry};
pub use self::record::{SinkRecord, Start};
#[doc(hidden)]
pub use self::replay::replay;
#[doc(hidden)]
pub use self::task::{Step, Task};
use crate::{Cursor, Signal, Version};

/// One session with a target. Each range that an instance owns gets one of its own.
///
/// The calls are a `claim`, then transactions: any number of `write`s, and a `commit`. After an
/// error the next call is a `claim` again. Any call may be cancelled, and the value then dropped.
///
/// The [module](crate::sink) has an example.
pub trait Sink: Send + 'static {
    /// About how many signals to pass to one `write`. Fewer mean more commits.
    fn batch_size(&self) -> usize {
        8192
    }

    /// Reads the target's ledger, and changes nothing. A new target has the default one.
    fn ledger(&mut self) -> impl Future<Output = Result<Ledger, SinkError>> + Send;

    /// Discards what is uncommitted. Then, in one atomic step, applies [`Ledger::claim`] to the
    /// target's ledger, and returns the result.
    fn claim(&mut self, claim: &Claim) -> impl Future<Output = Result<Ledger, SinkError>> + Send;

    /// Adds to the open transaction. There is no progress among the signals.
    ///
    /// A resync or a truncate concerns only the claim's keys. One transaction holds whole source
    /// transactions and whole snapshots, so it can be larger than memory.
    fn write(&mut self, signals: &[Signal]) -> impl Future<Output = Result<(), SinkError>> + Send;

    /// Applies [`Ledger::advance`] to the target's ledger, and commits that with all that was
    /// written, or else neither. It is also called with nothing written, at most once a second.
    fn commit(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
    ) -> impl Future<Output = Result<(), SinkError>> + Send;

    /// Called about once a second between transactions while the source is quiet, and so brings no
    /// commit. A sink whose target can lose data looks for that here.
    fn check(&mut self) -> impl Future<Output = Result<(), SinkError>> + Send {
        async { Ok(()) }
    }
}

/// Why a sink's call failed, by what should follow.
///
/// ```
/// # use watchd_sdk::sink::SinkError;
/// use std::io::{self, ErrorKind};
///
/// fn classify(error: io::Error) -> SinkError {
///     match error.kind() {
///         ErrorKind::PermissionDenied => SinkError::Stop(format!("let it write to the index: {error}")),
///         _ => SinkError::Retry(error.to_string()),
///     }
/// }
/// assert!(matches!(classify(ErrorKind::TimedOut.into()), SinkError::Retry(_)));
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SinkError {
    /// It may pass. After a growing pause, the sink resumes from the target's cursor.
    #[error("{0}")]
    Retry(String),

    /// The target knows a newer epoch. The instance leaves these keys to their new owner.
    #[error("the target has fenced this instance off: it knows a newer epoch")]
    Fenced,

    /// The target refuses a change. What came before its transaction is committed, and the sink stops.
    #[error("{why}")]
    Rejected {
        /// The change's version.
        version: Version,
        /// Its key, and the reason.
        why: String,
    },

    /// Only an operator can fix it. The sink stops.
    #[error("{0}")]
    Stop(String),
}
