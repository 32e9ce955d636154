//! A gRPC stream that a task fills, as fast as its client takes the messages.

use futures::stream::{BoxStream, StreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

pub type Stream<T> = BoxStream<'static, Result<T, Status>>;

pub struct Outbox<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Outbox<T> {
    pub async fn has_room(&self) -> Result<(), Status> {
        self.0.reserve().await.map(drop).map_err(|_| Status::cancelled("the client has gone"))
    }

    pub async fn send(&self, message: T) -> Result<(), Status> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the client has gone"))
    }
}

/// Runs `produce` until it ends or the client goes.
pub fn stream_from<T, F>(produce: impl FnOnce(Outbox<T>) -> F) -> Stream<T>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let producing = produce(Outbox(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            ended = producing => if let Err(status) = ended { _ = sender.send(Err(status)).await },
            () = sender.closed() => {}
        }
    });
    ReceiverStream::new(receiver).boxed()
}
