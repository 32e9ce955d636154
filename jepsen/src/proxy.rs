//! A TCP proxy that can hold or delay what passes through it, in either direction.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

const BUFFER_BYTES: usize = 64 << 10;
/// Reads in flight, so that a delay adds latency and does not only cut throughput.
const CHUNKS_MAX: usize = 32;

/// Its connections end when it is dropped.
pub struct Proxy {
    pub address: String,
    flow_states: Arc<[FlowState; 2]>,
    target: watch::Sender<Option<String>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Copy)]
pub enum Flow {
    ToTarget,
    FromTarget,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Impairment {
    #[default]
    None,
    /// Nothing passes, not even a close. As with TCP, it all arrives once the link is back.
    Block,
    Delay(Duration),
}

#[derive(Default)]
struct FlowState {
    impairment: watch::Sender<Impairment>,
    blocked_bytes: AtomicUsize,
    hindered_bytes: AtomicUsize,
}

impl Proxy {
    pub async fn to(target: &str) -> anyhow::Result<Self> {
        let listener = TcpListener::bind((crate::hosts::hub(), 0)).await?;
        let address = listener.local_addr()?.to_string();
        let flow_states = Arc::<[FlowState; 2]>::default();
        let (target, targets) = watch::channel(Some(target.to_owned()));
        let task = tokio::spawn(accept(listener, targets, flow_states.clone()));
        Ok(Self { address, flow_states, target, _task: AbortOnDropHandle::new(task) })
    }

    /// Ends its connections. Later ones go to `target`, or with none are closed at once.
    pub fn redirect(&self, target: Option<&str>) {
        self.target.send_replace(target.map(str::to_owned));
    }

    /// Whether what the target sends is kept back. Nothing is lost, and the other direction flows.
    pub fn block(&self, is_blocked: bool) {
        self.impair(
            Flow::FromTarget,
            if is_blocked { Impairment::Block } else { Impairment::None },
        );
    }

    /// What has come from the target and waits here.
    pub fn blocked_bytes(&self) -> usize {
        self.flow_states[Flow::FromTarget as usize].blocked_bytes.load(Ordering::SeqCst)
    }

    pub fn impair(&self, flow: Flow, impairment: Impairment) {
        self.flow_states[flow as usize].impairment.send_replace(impairment);
    }

    /// How many bytes have ever been held or delayed.
    pub fn hindered_bytes(&self, flow: Flow) -> usize {
        self.flow_states[flow as usize].hindered_bytes.load(Ordering::SeqCst)
    }
}

async fn accept(
    listener: TcpListener,
    mut targets: watch::Receiver<Option<String>>,
    flow_states: Arc<[FlowState; 2]>,
) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            Ok(()) = targets.changed() => {
                connections.abort_all();
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        let Ok((client, _)) = accepted else { return };
        while connections.try_join_next().is_some() {}
        let Some(target) = targets.borrow().clone() else { continue };
        let flow_states = flow_states.clone();
        connections.spawn(async move {
            let server = TcpStream::connect(target).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            let (from_client, to_client) = client.into_split();
            let (from_server, to_server) = server.into_split();
            tokio::try_join!(
                pass(from_client, to_server, &flow_states[Flow::ToTarget as usize]),
                pass(from_server, to_client, &flow_states[Flow::FromTarget as usize])
            )
        });
    }
}

async fn pass(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    flow_state: &FlowState,
) -> std::io::Result<()> {
    let (sender, mut chunks) = mpsc::channel(CHUNKS_MAX);
    let read = async move {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            // A reset goes on as a close, which waits its turn like any bytes.
            let read = from.read(&mut buffer).await.unwrap_or(0);
            if sender.send((Instant::now(), buffer[..read].to_vec())).await.is_err() || read == 0 {
                return Ok(());
            }
        }
    };
    let write = async {
        while let Some((read_at, chunk)) = chunks.recv().await {
            flow_state.admit(read_at, chunk.len()).await;
            to.write_all(&chunk).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}

impl FlowState {
    async fn admit(&self, read_at: Instant, bytes: usize) {
        let impairment = *self.impairment.borrow();
        if impairment != Impairment::None {
            self.hindered_bytes.fetch_add(bytes, Ordering::SeqCst);
        }
        match impairment {
            Impairment::None => {}
            Impairment::Delay(delay) => tokio::time::sleep_until(read_at + delay).await,
            Impairment::Block => {
                self.blocked_bytes.fetch_add(bytes, Ordering::SeqCst);
                let mut changes = self.impairment.subscribe();
                _ = changes.wait_for(|now| *now != Impairment::Block).await.map(drop);
                self.blocked_bytes.fetch_sub(bytes, Ordering::SeqCst);
            }
        }
    }
}
