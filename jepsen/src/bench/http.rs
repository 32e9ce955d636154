//! One connection of HTTP/1.1. With no pool around it, it leaves the most time to the server.

use anyhow::ensure;
use axum::body::{Body, Bytes};
use axum::http::Request;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

pub struct Connection(SendRequest<Body>);

impl Connection {
    pub async fn open(address: &str) -> anyhow::Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn stream(&mut self, path: &str) -> anyhow::Result<Body> {
        let request = Request::get(path).header("host", "localhost").body(Body::empty())?;
        self.0.ready().await?;
        let response = self.0.send_request(request).await?;
        ensure!(response.status().is_success(), "{path} was answered {}", response.status());
        Ok(Body::new(response.into_body()))
    }

    pub async fn get(&mut self, path: &str) -> anyhow::Result<Bytes> {
        Ok(axum::body::to_bytes(self.stream(path).await?, usize::MAX).await?)
    }
}
