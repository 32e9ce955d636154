//! Waiting through start-up, failover and seeding, for as long as there is headway.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Code, Status};
use watchd_net::cluster::{Link, explain};
use watchd_proto::transport::HEADWAY_HEADER;
use watchd_proto::{Assignment, Malformed, Topology};

use crate::Error;

const PAUSE_MIN: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(250);
/// How often a long wait is logged.
const NOTICE_INTERVAL: Duration = Duration::from_secs(2);
/// How long a node that failed is tried last.
const SUSPICION: Duration = Duration::from_secs(10);
const NODES_NAMED_MAX: usize = 3;
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(1);

/// Why an attempt ended.
#[derive(Clone, Debug)]
pub enum Setback {
    /// Another replica may do better.
    Node { name: String, status: Box<Status> },
    /// Time may mend it.
    Wait(String),
    /// The caller must hear of it.
    Failed(Error),
}

impl Setback {
    pub fn node(name: &str, status: impl Into<Status>) -> Self {
        let status = status.into();
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => Self::leader(&status),
            Code::FailedPrecondition => Self::Failed(Error::Invalid(status.message().to_owned())),
            _ => Self::Node { name: name.to_owned(), status: Box::new(status) },
        }
    }

    /// For a call to the coordinators that has failed.
    pub fn leader(status: &Status) -> Self {
        match watchd_net::denial(status) {
            Some(why) => Self::Failed(Error::Denied(why.to_owned())),
            None => Self::Wait(status.message().to_owned()),
        }
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Malformed> for Setback {
    fn from(error: Malformed) -> Self {
        Self::Wait(format!("the cluster sent a {error}"))
    }
}

/// What an operation is waiting for, if anything. Others may look while it waits.
pub type Obstacle = Arc<Mutex<Option<String>>>;

pub struct Patience {
    timeout: Duration,
    headway_at: Instant,
    notice_at: Instant,
    pause: Duration,
    /// When and how each node last failed us.
    failures: BTreeMap<String, (Instant, String)>,
    loaded: HashMap<String, u64>,
    pub obstacle: Obstacle,
}

impl Patience {
    pub fn new(timeout: Duration) -> Self {
        let now = Instant::now();
        Self {
            timeout,
            headway_at: now,
            notice_at: now + NOTICE_INTERVAL,
            pause: PAUSE_MIN,
            failures: BTreeMap::new(),
            loaded: HashMap::new(),
            obstacle: Obstacle::default(),
        }
    }

    pub fn note_headway(&mut self) {
        self.headway_at = Instant::now();
        self.notice_at = self.headway_at + NOTICE_INTERVAL;
        self.pause = PAUSE_MIN;
        *self.obstacle.lock() = None;
    }

    /// The owner, unless it is known to be down or has failed us more recently than a standby.
    pub fn choose<'a>(&self, topology: &Topology, range: &'a Assignment) -> Option<&'a str> {
        let failed_at = |node: &str| {
            self.failures.get(node).map(|(at, _)| at).filter(|at| at.elapsed() < SUSPICION)
        };
        let rank = |node: &&String| (failed_at(node), !topology.is_live(node));
        range.replicas.iter().min_by_key(rank).map(String::as_str)
    }

    /// Pauses before the next attempt, or gives the error that the caller must see.
    /// It may be used again after an error.
    pub async fn endure(&mut self, link: &Link, setback: Setback) -> Result<(), Error> {
        let mut topologies = link.topologies();
        let problem = match setback {
            Setback::Failed(error) => {
                self.note_headway();
                *self.obstacle.lock() = Some(error.to_string());
                return Err(error);
            }
            Setback::Wait(problem) => problem,
            Setback::Node { name, status } => self.blame(name, &status),
        };
        let is_detached = !link.topology().is_attached();
        let problem = match is_detached && problem != Topology::DETACHED {
            true => format!("{} ({problem})", Topology::DETACHED),
            false => problem,
        };
        *self.obstacle.lock() = Some(problem.clone());
        if self.headway_at.elapsed() >= self.timeout {
            let source = diagnose(link)
                .await
                .filter(|_| !is_detached)
                .map(|problem| format!("; {problem}"))
                .unwrap_or_default();
            self.headway_at = Instant::now();
            return Err(Error::Unavailable(format!(
                "no headway for {:?}: {problem}{source}",
                self.timeout
            )));
        }
        if Instant::now() >= self.notice_at {
            self.notice_at = Instant::now() + NOTICE_INTERVAL;
            tracing::info!("waiting: {problem}");
        }
        _ = tokio::time::timeout(self.pause, topologies.changed()).await;
        self.pause = (self.pause * 2).min(PAUSE_MAX);
        Ok(())
    }

    fn blame(&mut self, node: String, status: &Status) -> String {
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
        // We ask the replicas in turn, and it may be another that knows why.
        let recent = self
            .failures
            .iter()
            .filter(|(_, (at, _))| at.elapsed() < NOTICE_INTERVAL)
            .take(NODES_NAMED_MAX);
        recent
            .map(|(node, (_, problem))| format!("node {node}: {problem}"))
            .collect::<Vec<_>>()
            .join("; ")
    }
}

/// What the reader says is wrong with the source: often the cause behind a node's silence.
async fn diagnose(link: &Link) -> Option<String> {
    let status = tokio::time::timeout(DIAGNOSIS_TIMEOUT, link.status()).await.ok()?.ok()?;
    let readers = status.reports.into_values().filter_map(|report| report.reader);
    readers.map(|reader| reader.problem).find(|problem| !problem.is_empty())
}
