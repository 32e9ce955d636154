//! Members in one process, on real sockets and disks.

use tokio::net::TcpSocket;
use tokio::task::JoinHandle;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use super::*;

pub const DEADLINE: Duration = Duration::from_secs(30);
pub const FOUND: Command = Command::Found { unix_micros: 7 };

pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let retry = async {
        loop {
            match attempt().await {
                Some(value) => return value,
                None => sleep(Duration::from_millis(10)).await,
            }
        }
    };
    timeout(DEADLINE, retry).await.expect("the condition never held")
}

/// Ports can be shared, so that a member's port stays reserved while it is down.
fn bind(address: &str) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address.parse().unwrap()).unwrap();
    socket
}

pub struct Member {
    pub address: String,
    pub directory: TempDir,
    running: Option<(Consensus, CancellationToken, JoinHandle<()>)>,
    _reserved: TcpSocket,
}

/// Five places in order of address, so the first is the founder. None is running at first.
pub struct Group(pub Vec<Member>);

impl Group {
    pub fn new() -> Self {
        let member = |_| {
            let _reserved = bind("127.0.0.1:0");
            let address = _reserved.local_addr().unwrap().to_string();
            Member { address, directory: TempDir::new().unwrap(), running: None, _reserved }
        };
        let mut members: Vec<_> = (0..5).map(member).collect();
        members.sort_by(|a, b| a.address.cmp(&b.address));
        Self(members)
    }

    /// Returns once every member has applied a first command.
    pub async fn founded() -> Self {
        let mut group = Self::new();
        for index in 0..3 {
            group.start(index).await;
        }
        group.commit(FOUND).await;
        for index in 0..3 {
            group.reaches(index, |state| state.topology.cluster != 0).await;
        }
        group
    }

    /// With the first three as its peers.
    pub async fn start(&mut self, index: usize) {
        let mut peers = self.addresses(&[0, 1, 2]);
        peers.rotate_left(index % 3);
        self.start_with(index, peers).await.unwrap();
    }

    pub fn addresses(&self, indices: &[usize]) -> Vec<String> {
        indices.iter().map(|index| self.0[*index].address.clone()).collect()
    }

    pub async fn wipe(&mut self, index: usize) {
        self.stop(index).await;
        self.0[index].directory = TempDir::new().unwrap();
    }

    pub async fn start_with(&mut self, index: usize, peers: Vec<String>) -> anyhow::Result<()> {
        let Member { address, directory, running, .. } = &mut self.0[index];
        let consensus =
            Consensus::start(directory.path(), address.clone(), peers, Dialer::default()).await?;
        let incoming = TcpIncoming::from(bind(address).listen(64)?).with_nodelay(Some(true));
        let stop = CancellationToken::new();
        let serve = Server::builder()
            .add_service(consensus.service())
            .serve_with_incoming_shutdown(incoming, stop.clone().cancelled_owned());
        *running = Some((consensus, stop, tokio::spawn(async { serve.await.unwrap() })));
        Ok(())
    }

    /// With no handover.
    pub async fn stop(&mut self, index: usize) {
        let (consensus, stop, server) = self.0[index].running.take().unwrap();
        consensus.stop().await;
        stop.cancel();
        server.await.unwrap();
    }

    pub fn member(&self, index: usize) -> &Consensus {
        &self.0[index].running.as_ref().unwrap().0
    }

    /// Its index and its term.
    pub async fn leader(&self) -> (usize, u64) {
        eventually(async || {
            for index in (0..5).filter(|index| self.0[*index].running.is_some()) {
                if let Ok(term) = self.member(index).confirm().await {
                    return Some((index, term));
                }
            }
            None
        })
        .await
    }

    pub async fn commit(&self, command: Command) -> Outcome {
        eventually(async || self.member(self.leader().await.0).propose(command.clone()).await.ok())
            .await
    }

    pub async fn reaches(&self, index: usize, condition: fn(&State) -> bool) {
        eventually(async || condition(&self.member(index).state().borrow()).then_some(())).await;
    }

    /// Waits until a member's log would say `words`.
    pub async fn says(&self, index: usize, words: &str) -> Notice {
        let Consensus { local, reconciler, .. } = self.member(index);
        eventually(async || {
            let notice = reconciler.step(&local.status().await.unwrap()).await.ok()??;
            let (Notice::Waiting(text) | Notice::NeedsOperator(text)) = &notice;
            text.contains(words).then_some(notice)
        })
        .await
    }

    /// Asks until a leader has logged the change or refused it.
    pub async fn change(&self, add: Option<usize>, remove: Option<usize>) -> Result<(), String> {
        let address = |index: usize| self.0[index].address.as_str();
        eventually(async || {
            let leader = self.member(self.leader().await.0);
            match leader.change(add.map(address), remove.map(address)).await {
                Ok(()) => Some(Ok(())),
                Err(ChangeError::Refused(why)) => Some(Err(why)),
                Err(ChangeError::Busy | ChangeError::NotLeader(_)) => None,
            }
        })
        .await
    }

    /// Waits until each of these has committed that they are the voters, under their present ids.
    pub async fn consists_of(&self, indices: &[usize]) {
        let ids: std::collections::BTreeSet<_> =
            indices.iter().map(|index| self.member(*index).local.id()).collect();
        for member in indices.iter().map(|index| self.member(*index)) {
            eventually(async || {
                let committed = member.local.status().await.unwrap().committed;
                let settled = *committed.get_joint_config() == [ids.clone()]
                    && committed.nodes().count() == ids.len()
                    && member.state().borrow().topology.coordinators == self.addresses(indices);
                (settled && member.is_member()).then_some(())
            })
            .await;
        }
    }

    pub fn topology(&self, index: usize) -> watchd_proto::Topology {
        self.member(index).state().borrow().topology.clone()
    }

    pub async fn is_empty(&self, index: usize) -> bool {
        !self.member(index).raft.is_initialized().await.unwrap()
    }
}
