//! The misses of a look-aside cache, passed to the host's loader.

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use watchd_sdk::{BoxError, Loaded};

use crate::handle::Parent;
use crate::{Stream, Value};

/// As many as a member may have fills.
const QUEUE_MAX: usize = 1024;

type Outcome = Result<Loaded<Bytes>, BoxError>;

/// One miss. The value is cached as the host serialized it, so its size is known and no reader can change it.
pub struct Load {
    pub key: Vec<String>,
    reply: Mutex<Option<oneshot::Sender<Outcome>>>,
}

impl Load {
    pub fn resolve(&self, value: &[u8], snapshot: String) {
        self.send(Ok(Loaded {
            value: Bytes::copy_from_slice(value),
            bytes: value.len(),
            snapshot,
        }));
    }

    pub fn reject(&self, message: String) {
        self.send(Err(message.into()));
    }

    fn send(&self, outcome: Outcome) {
        if let Some(reply) = self.reply.lock().take() {
            _ = reply.send(outcome);
        }
    }
}

/// A loader for the SDK, and its loads. They end when the loader is dropped.
pub fn channel(
    parent: &Parent,
) -> (impl Fn(Vec<String>) -> BoxFuture<'static, Outcome> + Send + Sync + use<>, Stream) {
    let (sender, receiver) = mpsc::channel(QUEUE_MAX);
    let loader = move |key| {
        let sender = sender.clone();
        let load = async move {
            let (reply, outcome) = oneshot::channel();
            sender.send((key, reply)).await.map_err(|_| "it has stopped")?;
            outcome.await.map_err(|_| "it has stopped")?
        };
        load.boxed()
    };
    let loads = futures::stream::unfold(receiver, async |mut receiver| {
        loop {
            let (key, reply): (_, oneshot::Sender<Outcome>) = receiver.recv().await?;
            if !reply.is_closed() {
                let load = Load { key, reply: Mutex::new(Some(reply)) };
                return Some((Ok(Value::Load(load)), receiver));
            }
        }
    });
    (loader, Stream::new(parent, loads))
}
