//! Retrying through start-up, failover and seeding, for as long as there is headway.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Code, Status};
use watchd_proto::transport::HEADWAY_HEADER;
use watchd_proto::{Malformed, Topology, pb};

use super::link::{Link, explain};
use crate::{Backoff, denial};

const PAUSE_MIN: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(250);
/// How often a long wait is logged.
const LOG_INTERVAL: Duration = Duration::from_secs(2);
/// How long a node that failed is tried last.
const FAILED_NODE_PENALTY: Duration = Duration::from_secs(10);
const NODES_NAMED_MAX: usize = 3;
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

/// Why a caller should stop trying.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ClusterError {
    /// A member refused the caller's credentials.
    #[error("{0}")]
    Denied(String),
    /// A member refused the request as it stands.
    #[error("{0}")]
    Invalid(String),
    /// There was no headway within the timeout.
    #[error("{0}")]
    Unavailable(String),
}

/// Why one attempt failed. `E` is the caller's own error.
#[derive(Clone, Debug)]
pub enum AttemptError<E> {
    /// A node failed, and another replica may do better.
    Node { name: String, status: Box<Status> },
    /// The same attempt may succeed later.
    Wait(String),
    /// Trying again will not help.
    Fatal(E),
}

impl<E: From<ClusterError>> AttemptError<E> {
    /// For a failed call to a node.
    pub fn node(name: &str, status: impl Into<Status>) -> Self {
        let status = status.into();
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => Self::leader(&status),
            Code::FailedPrecondition => {
                Self::Fatal(ClusterError::Invalid(status.message().to_owned()).into())
            }
            _ => Self::Node { name: name.to_owned(), status: Box::new(status) },
        }
    }

    /// For a failed call to the coordinators.
    pub fn leader(status: &Status) -> Self {
        match denial(status) {
            Some(why) => Self::Fatal(ClusterError::Denied(why.to_owned()).into()),
            None => Self::Wait(status.message().to_owned()),
        }
    }
}

impl<E> From<Malformed> for AttemptError<E> {
    fn from(error: Malformed) -> Self {
        Self::Wait(format!("the cluster sent a {error}"))
    }
}

/// What an operation is waiting for, if anything. Other tasks may read it during the wait.
pub type WaitReason = Arc<Mutex<Option<String>>>;

/// The state of one operation between its attempts. It gives up after `timeout` with no headway.
pub struct Retry {
    timeout: Duration,
    headway_at: Instant,
    log_at: Instant,
    backoff: Backoff,
    /// When and how each node last failed us.
    failures: BTreeMap<String, (Instant, String)>,
    /// The last value of each node's [`HEADWAY_HEADER`].
    loaded: HashMap<String, u64>,
    pub wait_reason: WaitReason,
}

impl Retry {
    pub fn new(timeout: Duration) -> Self {
        let now = Instant::now();
        Self {
            timeout,
            headway_at: now,
            log_at: now + LOG_INTERVAL,
            backoff: Backoff::new(PAUSE_MIN, PAUSE_MAX),
            failures: BTreeMap::new(),
            loaded: HashMap::new(),
            wait_reason: WaitReason::default(),
        }
    }

    pub fn note_headway(&mut self) {
        self.headway_at = Instant::now();
        self.log_at = self.headway_at + LOG_INTERVAL;
        self.backoff.reset();
        *self.wait_reason.lock() = None;
    }

    /// The first, which is the owner, unless it is known to be down or has failed us more recently than a standby.
    pub fn choose_replica<'a>(
        &self,
        topology: &Topology,
        replicas: impl IntoIterator<Item = &'a String>,
    ) -> Option<&'a str> {
        let failed_at = |node: &str| {
            self.failures
                .get(node)
                .map(|(at, _)| at)
                .filter(|at| at.elapsed() < FAILED_NODE_PENALTY)
        };
        let rank = |node: &&String| (failed_at(node), !topology.is_live(node));
        replicas.into_iter().min_by_key(rank).map(String::as_str)
    }

    pub fn has_headway_within(&self, span: Duration) -> bool {
        self.headway_at.elapsed() < span
    }

    /// Pauses before the next attempt, or gives the error that the caller must see.
    /// The `Retry` may be used again after an error.
    pub async fn pause_after<E>(&mut self, link: &Link, failure: AttemptError<E>) -> Result<(), E>
    where
        E: From<ClusterError> + Display,
    {
        let mut topologies = link.topologies();
        let problem = match failure {
            AttemptError::Fatal(error) => {
                self.note_headway();
                *self.wait_reason.lock() = Some(error.to_string());
                return Err(error);
            }
            AttemptError::Wait(problem) => problem,
            AttemptError::Node { name, status } => self.record_failure(name, &status),
        };
        let is_detached = !link.topology().is_attached();
        let problem = match is_detached && problem != Topology::DETACHED {
            true => format!("{} ({problem})", Topology::DETACHED),
            false => problem,
        };
        *self.wait_reason.lock() = Some(problem.clone());
        if self.headway_at.elapsed() >= self.timeout {
            let source = source_problem(link)
                .await
                .filter(|_| !is_detached)
                .map(|problem| format!("; {problem}"))
                .unwrap_or_default();
            self.headway_at = Instant::now();
            let why = format!("no headway for {:?}: {problem}{source}", self.timeout);
            return Err(ClusterError::Unavailable(why).into());
        }
        if Instant::now() >= self.log_at {
            self.log_at = Instant::now() + LOG_INTERVAL;
            tracing::info!("waiting: {problem}");
        }
        _ = tokio::time::timeout(self.backoff.next_pause(), topologies.changed()).await;
        Ok(())
    }

    /// Asks for the cluster's status until a leader answers.
    pub async fn status(&mut self, link: &Link) -> Result<pb::StatusResponse, ClusterError> {
        loop {
            match link.status().await {
                Ok(status) => return Ok(status),
                Err(status) => {
                    self.pause_after::<ClusterError>(link, AttemptError::leader(&status)).await?
                }
            }
        }
    }

    /// Returns the recent failures of all nodes, as one message.
    fn record_failure(&mut self, node: String, status: &Status) -> String {
        let loaded = status
            .metadata()
            .get(HEADWAY_HEADER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        if let Some(loaded) = loaded
            && self.loaded.insert(node.clone(), loaded).is_some_and(|before| before != loaded)
        {
            self.headway_at = Instant::now();
        }
        self.failures.insert(node, (Instant::now(), explain(status)));
        // The replicas are asked in turn, and only one of them may know the cause.
        let recent = self
            .failures
            .iter()
            .filter(|(_, (at, _))| at.elapsed() < LOG_INTERVAL)
            .take(NODES_NAMED_MAX);
        recent
            .map(|(node, (_, problem))| format!("node {node}: {problem}"))
            .collect::<Vec<_>>()
            .join("; ")
    }
}

/// What the reader says is wrong with the source: often the cause behind a node's silence.
async fn source_problem(link: &Link) -> Option<String> {
    let status = tokio::time::timeout(STATUS_TIMEOUT, link.status()).await.ok()?.ok()?;
    let readers = status.reports.into_values().filter_map(|report| report.reader);
    readers.map(|reader| reader.problem).find(|problem| !problem.is_empty())
}
