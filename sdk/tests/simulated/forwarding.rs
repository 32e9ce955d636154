//! On the real clock, since requests cross real sockets.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::http::request::Parts;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tower::ServiceExt;
use watchd_sdk::ForwardLayer;

use super::*;

async fn server(source: &Source) -> (Prices, axum::Router) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let group = member(source, &listener.local_addr().unwrap().to_string()).await;
    let reader = group.clone();
    let echo = async move |body: String| {
        read(&reader, 1, Fresh::Any).await.map(|_| format!("{} {body}", reader.address()))
    };
    let layer = group.forward_layer(|request: &Parts| request.uri.query().map(str::to_owned));
    let app = axum::Router::new().route("/", post(echo)).layer(layer.body_limit(8).timeout(SECOND));
    tokio::spawn(axum::serve(listener, app.clone()).into_future());
    (group, app)
}

async fn send(app: &axum::Router, uri: &str, body: &'static str) -> (StatusCode, String) {
    let response =
        app.clone().oneshot(Request::post(uri).body(Body::from(body)).unwrap()).await.unwrap();
    (
        response.status(),
        String::from_utf8(to_bytes(response.into_body(), 999).await.unwrap().into()).unwrap(),
    )
}

#[tokio::test]
async fn a_request_reaches_the_owner_with_its_body_wherever_it_arrives_and_while_the_key_moves() {
    let source = source();
    let (a, to_a) = server(&source).await;
    let (b, to_b) = server(&source).await;
    assert_eq!(
        send(&to_b, "/?1", "hello").await,
        (StatusCode::OK, format!("{} hello", a.address()))
    );
    assert_eq!(send(&to_b, "/?1", "more than eight").await.0, StatusCode::PAYLOAD_TOO_LARGE);
    assert_eq!(send(&to_b, "/", "").await.0, StatusCode::MISDIRECTED_REQUEST);

    let requests = async |app| loop {
        let (status, text) = send(app, "/?1", "").await;
        assert_eq!(status, StatusCode::OK, "{text}");
        if text.trim() == b.address() {
            break;
        }
        tokio::task::yield_now().await;
    };
    tokio::join!(a.leave(), requests(&to_a), requests(&to_b)).0.unwrap();

    let _silent = member(&source, "127.0.0.1:0").await;
    source.move_range("g", 1, "127.0.0.1:0").await;
    assert_eq!(send(&to_b, "/?1", "").await.0, StatusCode::SERVICE_UNAVAILABLE);
}

/// A member that answers 200, and the layer of another that forwards everything to it.
async fn owner_at(source: &Source, address: &str) -> (impl Sized, ForwardLayer) {
    let owner = member(source, address).await;
    let other = member(source, "127.0.0.1:0").await;
    source.move_range("g", 1, address).await;
    let layer = other.forward_layer(|_: &Parts| Some("1".to_owned()));
    ((owner, other), layer)
}

fn answering() -> axum::Router {
    axum::Router::new().fallback(async || "the owner")
}

async fn status_through(layer: &ForwardLayer, uri: &str, header: &str) -> StatusCode {
    let not_here = async || StatusCode::MISDIRECTED_REQUEST;
    let app = axum::Router::new().fallback(not_here).layer(layer.clone());
    let request = Request::get(uri).header(header, "hunter2").body(Body::empty()).unwrap();
    app.oneshot(request).await.unwrap().status()
}

/// It reaches the listener, which is on loopback, and yet the layer must take it for another host.
fn as_remote(listener: &TcpListener) -> String {
    format!("0.0.0.0:{}", listener.local_addr().unwrap().port())
}

#[tokio::test]
async fn credentials_go_in_the_clear_only_over_loopback_or_when_allowed() {
    for is_remote in [true, false] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let local = listener.local_addr().unwrap().to_string();
        let address = if is_remote { as_remote(&listener) } else { local };
        tokio::spawn(axum::serve(listener, answering()).into_future());
        let source = source();
        let (_members, layer) = owner_at(&source, &address).await;
        let allowing = layer.clone().allow_cleartext_credentials();

        assert_eq!(status_through(&layer, "/?author=ada", "idempotency-key").await, 200);
        assert_eq!(status_through(&layer, "/", "kubectl-session").await, 200);
        for (uri, header) in [
            ("/", "authorization"),
            ("/", "proxy-authorization"),
            ("/", "cookie"),
            ("/", "x-api-key"),
            ("/?page=2&access_token=hunter2", "accept"),
        ] {
            let expected = if is_remote { 502 } else { 200 };
            assert_eq!(status_through(&layer, uri, header).await, expected, "{uri} {header}");
            assert_eq!(status_through(&allowing, uri, header).await, 200);
        }
    }
}

struct TlsListener(TcpListener, TlsAcceptor);

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = ();

    async fn accept(&mut self) -> (Self::Io, ()) {
        loop {
            if let Ok(stream) = self.1.accept(self.0.accept().await.unwrap().0).await {
                return (stream, ());
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn over_tls_credentials_reach_only_an_owner_with_the_right_certificate() {
    let dir = tempfile::tempdir().unwrap();
    let [ours, theirs] = ["ours", "theirs"].map(|name| {
        let made = rcgen::generate_simple_self_signed(["prices.test".to_owned()]).unwrap();
        std::fs::write(dir.path().join(name), made.cert.pem()).unwrap();
        (dir.path().join(name), made)
    });
    let key = ours.1.signing_key.serialize_der().try_into().unwrap();
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    let mut config = config.with_single_cert(vec![ours.1.cert.der().clone()], key).unwrap();
    config.alpn_protocols = vec![b"http/1.1".into()];
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = as_remote(&listener);
    let listener = TlsListener(listener, Arc::new(config).into());
    tokio::spawn(axum::serve(listener, answering()).into_future());
    let source = source();
    let (_members, layer) = owner_at(&source, &address).await;

    for (ca, name, expected) in [
        (&ours.0, "prices.test", 200),
        (&ours.0, "other.test", 503),
        (&theirs.0, "prices.test", 503),
    ] {
        let layer = layer.clone().tls(ca, name).unwrap();
        let layer = if expected == 200 { layer } else { layer.timeout(SECOND) };
        assert_eq!(status_through(&layer, "/", "authorization").await, expected, "{name}");
    }
    assert!(matches!(layer.tls(dir.path().join("none"), "prices.test"), Err(Error::Invalid(_))));
}
