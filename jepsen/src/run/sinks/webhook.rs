//! A webhook that takes every message, repeats too, and keeps them in order.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::post;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::history::sinks::Message;

/// It stops listening when it is dropped.
pub struct Webhook {
    pub address: String,
    messages: Arc<Mutex<Vec<Message>>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Webhook {
    pub async fn start() -> anyhow::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?.to_string();
        let messages = Arc::<Mutex<Vec<Message>>>::default();
        let taken = messages.clone();
        let take = async move |body: String| match serde_json::from_str(&body) {
            Ok(message) => {
                taken.lock().push(message);
                StatusCode::NO_CONTENT
            }
            Err(_) => StatusCode::BAD_REQUEST,
        };
        let server = axum::serve(listener, axum::Router::new().route("/", post(take)));
        let server = AbortOnDropHandle::new(tokio::spawn(server.into_future()));
        Ok(Self { address, messages, _server: server })
    }

    pub fn messages(&self) -> Vec<Message> {
        self.messages.lock().clone()
    }
}
