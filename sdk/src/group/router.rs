//! A cached, watched copy of a group's map.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};
use watchd_net::cluster::CALL_TIMEOUT;
use watchd_proto::{GroupMap, Key, KeyCodec, pb};

use crate::{Client, Error, KeyValues};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// `None` while the group has no members.
type Map = Option<Arc<GroupMap>>;

/// Finds the member to ask about a key, from [`Client::router`]. Clones share one map.
///
/// The map is kept up in the background, and stays as it is while the coordinators are away. It is
/// only advice: a member checks for itself that it owns a key, and otherwise says who does.
///
/// ```no_run
/// # async fn example(watchd: watchd_sdk::Client) -> Result<(), watchd_sdk::Error> {
/// let authz = watchd.router("authz").await?;
/// let address = authz.owner(42)?.or_else(|| authz.members().pop());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Router {
    pub(crate) maps: watch::Receiver<Map>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl Router {
    pub(super) fn start(client: &Client, group: &str) -> Self {
        let (sender, maps) = watch::channel(None);
        let request = pb::WatchGroupRequest { group: group.to_owned() };
        Self {
            maps,
            _task: Arc::new(AbortOnDropHandle::new(tokio::spawn(follow(
                client.clone(),
                request,
                sender,
            )))),
        }
    }

    pub(crate) async fn open(client: &Client, group: &str) -> Result<Self, Error> {
        let mut router = Self::start(client, group);
        let limit = client.timeout();
        let request = &pb::WatchGroupRequest { group: group.to_owned() };
        if let Err(status) = watch_group(client, request).await
            && let Some(why) = watchd_net::denial(&status)
        {
            return Err(Error::Denied(why.to_owned()));
        }
        match tokio::time::timeout(limit, router.maps.changed()).await {
            Ok(_) => Ok(router),
            Err(_) => Err(Error::Unavailable(format!(
                "no coordinator has led for {limit:?}: a majority must be running"
            ))),
        }
    }

    /// The address of the member that serves `shard_key`, or is about to.
    /// With `None`, any member answers it by reading through the nodes.
    pub fn owner(&self, shard_key: impl Into<KeyValues>) -> Result<Option<String>, Error> {
        let Some(map) = self.maps.borrow().clone() else { return Ok(None) };
        Ok(self.owner_of(&KeyCodec::of_kinds(&map.shard_key).whole(&shard_key.into().0)?))
    }

    pub(super) fn owner_of(&self, key: &Key) -> Option<String> {
        let map = self.maps.borrow();
        map.as_ref().and_then(|map| map.address_of(map.server_of(&key.0))).map(str::to_owned)
    }

    /// The addresses of the members that are not leaving.
    pub fn members(&self) -> Vec<String> {
        let map = self.maps.borrow();
        let members = map.iter().flat_map(|map| map.members.values());
        members.filter(|member| !member.leaving).map(|member| member.address.clone()).collect()
    }
}

async fn watch_group(
    client: &Client,
    request: &pb::WatchGroupRequest,
) -> Result<Streaming<pb::WatchGroupResponse>, Status> {
    let call = client.link().call_leader(CALL_TIMEOUT, |mut leader| async move {
        leader.watch_group(request.clone()).await
    });
    call.await
}

/// Each stream begins with what a quorum has confirmed, so the maps never go back.
async fn follow(client: Client, request: pb::WatchGroupRequest, maps: watch::Sender<Map>) {
    let request = &request;
    loop {
        let stream = async {
            let mut updates = watch_group(&client, request).await?;
            while let Some(update) = updates.message().await? {
                maps.send_replace(update.group.map(GroupMap::try_from).transpose()?.map(Arc::new));
            }
            Ok::<(), Status>(())
        };
        if let Err(status) = stream.await {
            tracing::debug!(%status, "the group's map is not being followed");
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}
