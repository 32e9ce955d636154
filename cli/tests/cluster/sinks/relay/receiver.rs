//! A webhook's server, which keeps what it is sent.

use std::sync::Arc;

use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpListener;

#[derive(Clone, Debug)]
pub struct Post {
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Post {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn payload(&self) -> u64 {
        self.body["payload"].as_u64().unwrap()
    }
}

type Answer = Box<dyn FnMut(&Post) -> Response + Send>;

pub struct Receiver {
    pub address: String,
    /// The posts that were answered with a success.
    accepted: Arc<Mutex<Vec<Post>>>,
    answer: Arc<Mutex<Answer>>,
}

impl Receiver {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let receiver = Self {
            address: listener.local_addr().unwrap().to_string(),
            accepted: Arc::default(),
            answer: Arc::new(Mutex::new(Box::new(|_: &Post| StatusCode::OK.into_response()))),
        };
        let accepted = receiver.accepted.clone();
        let answer = receiver.answer.clone();
        let receive = async move |method: Method, uri: Uri, headers: HeaderMap, body: String| {
            // As a login page would, to which a redirect may lead.
            if method != Method::POST {
                return StatusCode::OK.into_response();
            }
            let post = Post { uri, headers, body: serde_json::from_str(&body).unwrap() };
            let response = (*answer.lock())(&post);
            accepted.lock().extend(response.status().is_success().then_some(post));
            response
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());
        receiver
    }

    pub fn answer<R: IntoResponse>(&self, mut answer: impl FnMut(&Post) -> R + Send + 'static) {
        *self.answer.lock() = Box::new(move |post: &Post| answer(post).into_response());
    }

    /// Answers 400 to these payloads.
    pub fn reject(&self, payloads: &'static [u64]) {
        self.answer(move |post| match payloads.contains(&post.payload()) {
            true => StatusCode::BAD_REQUEST,
            false => StatusCode::OK,
        });
    }

    /// What it has accepted since the last call.
    pub fn take(&self) -> Vec<Post> {
        std::mem::take(&mut self.accepted.lock())
    }

    pub fn take_payloads(&self) -> Vec<u64> {
        self.take().iter().map(Post::payload).collect()
    }
}
