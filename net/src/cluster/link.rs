//! One process's connections to the cluster, and its copy of the topology.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Response, Status, Streaming};
use watchd_proto::pb::cluster_service_client::ClusterServiceClient;
use watchd_proto::pb::coordinator_service_client::CoordinatorServiceClient;
use watchd_proto::pb::data_service_client::DataServiceClient;
use watchd_proto::transport::{LEADER_HEADER, endpoint};
use watchd_proto::{Topology, TopologyReceiver, pb};

use super::local::LocalNode;
use crate::dial::{Channel, denial, is_untrusted};

/// For one call to one coordinator. A proposal is given up there a little sooner.
pub const CALL_TIMEOUT: Duration = Duration::from_millis(2500);
const ROUND_PAUSE: Duration = Duration::from_millis(100);
/// Beyond this, connections are forgotten and made again as needed.
const CHANNELS_MAX: usize = 4096;
/// A status has the whole topology and every report, in one message.
const STATUS_BYTES_MAX: usize = 256 << 20;

/// Makes the channel for an advertised address, unless it is unusable.
pub type Dial = Arc<dyn Fn(&str) -> Option<Channel> + Send + Sync>;

/// It does not repeat the text: a database URL that is given by mistake holds a password.
#[derive(Debug, thiserror::Error)]
#[error("an endpoint is HOST:PORT, such as localhost:7400, with no scheme or path")]
pub struct BadEndpoint;

/// Where a link gets the topology.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Upstream {
    /// For nodes, which pass it on and so must not learn it from one another.
    Coordinators,
    Anyone,
}

pub struct Link {
    shared: Arc<Shared>,
    channels: Arc<Channels>,
    _follower: Arc<AbortOnDropHandle<()>>,
}

struct Channels {
    dial: Dial,
    open: Mutex<HashMap<String, Channel>>,
}

struct Shared {
    seeds: Vec<String>,
    /// Coordinators from an earlier run, which stand in for those of the first topology.
    recalled: Mutex<Vec<String>>,
    upstream: Upstream,
    channels: Arc<Channels>,
    topology: watch::Sender<Arc<Topology>>,
    leader: Mutex<Option<String>>,
    /// Why the first seed gave no topology.
    problem: Mutex<Option<String>>,
    /// Why a seed and we do not accept one another, if the last round over them all showed that.
    refusal: Mutex<Option<String>>,
    /// Weak, since the node has this link.
    local: OnceLock<Weak<dyn LocalNode>>,
}

/// The message of a failed call, with the root cause of a transport error.
pub fn explain(status: &Status) -> String {
    let root = std::iter::successors(status.source(), |error| (*error).source()).last();
    // The TLS library's own words for this are a paragraph with a link.
    if root.is_some_and(|root| root.to_string().contains("close_notify")) {
        return "it closed the connection".into();
    }
    root.map_or_else(|| status.message().to_owned(), ToString::to_string)
}

/// Ends `call` with an error if it takes longer than `limit`.
pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let late = |_| Err(Status::unavailable(format!("no answer within {limit:?}")));
    tokio::time::timeout(limit, call).await.unwrap_or_else(late)
}

impl Link {
    /// Returns at once, and keeps trying `seeds` in the background.
    pub fn new(seeds: Vec<String>, upstream: Upstream, dial: Dial) -> Result<Self, BadEndpoint> {
        if seeds.is_empty() || seeds.iter().any(|seed| endpoint(seed).is_none()) {
            return Err(BadEndpoint);
        }
        let channels = Channels::new(dial);
        let shared = Arc::new(Shared {
            seeds,
            recalled: Mutex::default(),
            upstream,
            channels: channels.clone(),
            topology: watch::Sender::default(),
            leader: Mutex::default(),
            problem: Mutex::default(),
            refusal: Mutex::default(),
            local: OnceLock::new(),
        });
        let follower = tokio::spawn(shared.clone().follow_topology());
        Ok(Self { shared, channels, _follower: Arc::new(AbortOnDropHandle::new(follower)) })
    }

    /// The same topology, with other connections to the nodes: streams that stall on those fill
    /// no window of this link's.
    pub fn apart(&self, dial: Dial) -> Self {
        let channels = Channels::new(dial);
        Self { shared: self.shared.clone(), channels, _follower: self._follower.clone() }
    }

    /// Also tries these coordinators, until a topology names the present ones.
    pub fn recall(&self, coordinators: Vec<String>) {
        *self.shared.recalled.lock() = coordinators;
    }

    /// Only the first call counts.
    pub fn set_local(&self, node: Weak<dyn LocalNode>) {
        _ = self.shared.local.set(node);
    }

    pub fn local(&self) -> Option<Arc<dyn LocalNode>> {
        self.shared.local.get()?.upgrade()
    }

    /// The newest topology heard of. Its revision is zero until one has been.
    pub fn topology(&self) -> Arc<Topology> {
        self.shared.topology.borrow().clone()
    }

    pub fn topologies(&self) -> watch::Receiver<Arc<Topology>> {
        self.shared.topology.subscribe()
    }

    /// Waits for a topology at or above `revision`.
    pub async fn topology_from(&self, revision: u64) -> Arc<Topology> {
        // The sender is ours, so the wait cannot fail.
        _ = self.topologies().wait_for(|topology| topology.revision >= revision).await;
        self.topology()
    }

    /// Why no topology has arrived.
    pub fn problem(&self) -> String {
        let problem = self.shared.problem.lock().clone();
        format!(
            "watchd does not answer at {} ({}): start it, or name another endpoint",
            self.shared.seeds.join(", "),
            problem.as_deref().unwrap_or("it has no topology yet"),
        )
    }

    pub fn refusal(&self) -> Option<String> {
        self.shared.refusal.lock().clone()
    }

    pub fn channel(&self, address: &str) -> Result<Channel, Status> {
        self.channels.to(address)
    }

    pub fn data(
        &self,
        topology: &Topology,
        node: &str,
    ) -> Result<DataServiceClient<Channel>, Status> {
        let address =
            topology.address_of(node).ok_or_else(|| Status::unavailable("it has left"))?;
        Ok(DataServiceClient::new(self.channel(address)?))
    }

    /// Tries `call` on each coordinator at most once, until the leader has answered it.
    pub async fn call_leader<T, F>(
        &self,
        limit: Duration,
        call: impl Fn(CoordinatorServiceClient<Channel>) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.call_leader_on(limit, |channel| call(CoordinatorServiceClient::new(channel))).await
    }

    /// The same, for any of the leader's services.
    pub async fn call_leader_on<T, F>(
        &self,
        limit: Duration,
        call: impl Fn(Channel) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.shared.call_leader(limit, call).await
    }

    pub async fn status(&self) -> Result<pb::StatusResponse, Status> {
        let call = |leader: CoordinatorServiceClient<_>| async move {
            leader.max_decoding_message_size(STATUS_BYTES_MAX).status(pb::StatusRequest {}).await
        };
        self.call_leader(CALL_TIMEOUT, call).await
    }
}

/// Whether the leader itself said no, so that asking another is pointless.
fn is_an_answer(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::NotFound | Code::FailedPrecondition | Code::InvalidArgument | Code::Aborted
    )
}

/// A member answers a service that it lacks with HTTP's 404, of which tonic keeps only the words.
fn is_unknown_call(status: &Status) -> bool {
    status.code() == Code::Internal && status.message().ends_with("404 Not Found")
}

fn leader_named_by(status: &Status) -> Option<String> {
    Some(status.metadata().get(LEADER_HEADER)?.to_str().ok()?.to_owned())
}

type Topologies = Streaming<pb::WatchTopologyResponse>;

async fn watch_topology(channel: Channel) -> Result<Response<Topologies>, Status> {
    ClusterServiceClient::new(channel)
        .watch_topology(pb::WatchTopologyRequest { takes_changes: true })
        .await
}

impl Channels {
    fn new(dial: Dial) -> Arc<Self> {
        Arc::new(Self { dial, open: Mutex::default() })
    }

    fn to(&self, address: &str) -> Result<Channel, Status> {
        let mut channels = self.open.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        let unusable =
            || Status::unavailable(format!("the advertised address {address:?} is not HOST:PORT"));
        let channel = (self.dial)(address).ok_or_else(unusable)?;
        if channels.len() >= CHANNELS_MAX {
            channels.clear();
        }
        channels.insert(address.to_owned(), channel.clone());
        Ok(channel)
    }
}

impl Shared {
    /// The coordinators to try, and those to fall back on if none of them is running.
    fn coordinators(&self) -> (Vec<String>, Vec<String>) {
        let seeds = self.seeds.iter().filter(|_| self.upstream == Upstream::Coordinators).cloned();
        match self.topology.borrow().coordinators.as_slice() {
            [] => (seeds.chain(self.recalled.lock().clone()).collect(), Vec::new()),
            // Seeds that have been replaced may each take a timeout, which a lease cannot spare.
            members => (members.to_vec(), seeds.collect()),
        }
    }

    async fn call_leader<T, F>(
        &self,
        limit: Duration,
        call: impl Fn(Channel) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (members, mut fallback) = self.coordinators();
        let mut candidates: Vec<String> = self.leader.lock().iter().cloned().collect();
        candidates.extend(members);
        let mut tried = Vec::new();
        let mut denied = None;
        let mut outdated = None;
        let mut failure = Status::unavailable("no coordinator is known yet");
        while let Some(address) =
            candidates.iter().chain(&fallback).find(|address| !tried.contains(*address)).cloned()
        {
            tried.push(address.clone());
            let attempt = async {
                let answer = call(self.channels.to(&address)?).await;
                // An error with no source is the coordinator's own word, so that one is running.
                let declines = |s: &Status| s.code() == Code::Unavailable && s.source().is_none();
                if answer.as_ref().is_err_and(declines) {
                    fallback.clear();
                }
                answer
            };
            match within(limit, attempt).await {
                Err(status) if !is_an_answer(&status) => {
                    self.leader.lock().take_if(|leader| *leader == address);
                    candidates.splice(..0, leader_named_by(&status));
                    failure =
                        Status::unavailable(format!("coordinator {address}: {}", explain(&status)));
                    if is_unknown_call(&status) {
                        let advice =
                            format!("coordinator {address} runs an older release: upgrade it");
                        outdated = Some(Status::unavailable(advice));
                    }
                    // Another may have newer tokens.
                    denied = denied.or(denial(&status).is_some().then_some(status));
                }
                answer => {
                    *self.leader.lock() = Some(address);
                    return answer.map(Response::into_inner);
                }
            }
        }
        Err(denied.or(outdated).unwrap_or(failure))
    }

    async fn follow_topology(self: Arc<Self>) {
        loop {
            let mut sources = Vec::new();
            if self.upstream == Upstream::Anyone {
                sources.extend(self.seeds.iter().cloned());
                // Live ones first, since each dead one may take a timeout.
                let mut nodes = Vec::from_iter(self.topology.borrow().nodes.values().cloned());
                nodes.sort_by_key(|node| node.session == 0);
                sources.extend(nodes.into_iter().map(|node| node.address));
            }
            let mut refusal = None;
            for address in sources {
                let Err(status) = self.follow_from(&address).await else { continue };
                if denial(&status).is_some() || is_untrusted(&status) {
                    refusal.get_or_insert(format!("{address}: {}", explain(&status)));
                }
                if let Some(leader) = leader_named_by(&status) {
                    self.leader.lock().get_or_insert(leader);
                }
                if address == self.seeds[0] {
                    *self.problem.lock() = Some(explain(&status));
                }
            }
            *self.refusal.lock() = refusal;
            match self.call_leader(CALL_TIMEOUT, watch_topology).await {
                // However it ends, the next round looks for another source.
                Ok(updates) => _ = self.follow(updates).await,
                Err(status) if self.upstream == Upstream::Coordinators => {
                    *self.problem.lock() = Some(status.message().to_owned());
                }
                Err(_) => {}
            }
            tokio::time::sleep(ROUND_PAUSE).await;
        }
    }

    async fn follow_from(&self, address: &str) -> Result<(), Status> {
        let opened = within(CALL_TIMEOUT, watch_topology(self.channels.to(address)?)).await?;
        self.follow(opened.into_inner()).await
    }

    async fn follow(&self, mut updates: Topologies) -> Result<(), Status> {
        let mut receiver = TopologyReceiver::default();
        while let Some(update) = updates.message().await? {
            let Some(newer) = receiver.push(update)? else { continue };
            self.topology.send_if_modified(|known| {
                let is_regranted = (newer.partial || known.partial) && newer != *known;
                let is_newer = newer.revision > known.revision
                    || (newer.revision == known.revision && is_regranted);
                if is_newer {
                    *known = newer;
                }
                is_newer
            });
        }
        Ok(())
    }
}
