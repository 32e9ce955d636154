//! URLs, redirects, proxies and TLS, and the dead-letter table.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, mpsc};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use watchd_jepsen::Nats;

use super::receiver::Receiver;
use super::{OUTBOX, fill, insert, issue_certificate, logged, payloads};
use crate::sinks::{catch_up, database, refused, small_cluster, sqlite, words};
use crate::support::{assert_refused, select};

/// Serves HTTPS with the certificate in `dir`. Gives its address, and each request as text.
fn https_server(dir: &Path) -> (String, mpsc::Receiver<String>) {
    let certificate = CertificateDer::from_pem_file(dir.join("127.0.0.1.crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(dir.join("127.0.0.1.key")).unwrap();
    #[allow(deprecated, reason = "ring is the only provider")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![certificate], key).unwrap());
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            let session = rustls::ServerConnection::new(config.clone()).unwrap();
            let mut stream = rustls::StreamOwned::new(session, socket.unwrap());
            let mut request = Vec::new();
            let mut byte = [0];
            while !request.ends_with(b"}") && stream.read_exact(&mut byte).is_ok() {
                request.extend(byte);
            }
            if !request.is_empty() {
                sender.send(String::from_utf8(request).unwrap()).unwrap();
                stream.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").unwrap();
            }
        }
    });
    (address, requests)
}

/// Carries one CONNECT to `server`, and gives the head of that request.
async fn tunnel(listener: TcpListener, server: String) -> String {
    let mut client = BufReader::new(listener.accept().await.unwrap().0);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert!(client.read_line(&mut head).await.unwrap() > 0, "{head}");
    }
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    let mut server = TcpStream::connect(server).await.unwrap();
    _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    head
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_webhook_is_reached_as_curl_would_reach_it() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let receiver = Receiver::start().await;
    let elsewhere = Receiver::start().await;
    let address = &receiver.address;
    let store = format!("--cursor-store sqlite:{}", cluster.root().join("relay.db").display());
    let run = async |flags: String, variables: &[(&str, &str)]| {
        let line = format!("relay outbox --name hook {store} --until now {flags}");
        let mut command = cluster.command(&words(&line));
        command.env("NO_PROXY", "").env("no_proxy", "").envs(variables.iter().copied());
        command.output().await.unwrap()
    };
    let mut last = 1;
    let mut send = async |flags: String, variables: &[(&str, &str)]| {
        let output = run(flags, variables).await;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        last += 1;
        cluster.sql(&fill("'a.b'", last, last)).await.unwrap();
    };

    let no_authorities = [("SSL_CERT_FILE", "/dev/null"), ("SSL_CERT_DIR", "")];
    send(
        format!("--into HTTP://ann:p%2Fw@d@{address}?to=a#b --id-column subject"),
        &no_authorities,
    )
    .await;
    let [post] = &receiver.take()[..] else { panic!("one post") };
    assert_eq!(post.header("authorization"), "Basic YW5uOnAvd0Bk");
    assert_eq!(post.uri, "/?to=a");
    assert_eq!(post.body["id"], "a.old");
    assert!(post.header("webhook-id").starts_with("a%2Eold-"), "{post:?}");

    // A 302 would lose the body, and any other page may be a login.
    let other = format!("http://{}", elsewhere.address);
    receiver.answer(move |post| match post.uri.path() {
        "/near" => Redirect::permanent("/near/").into_response(),
        "/guarded" => Redirect::temporary("/new").into_response(),
        "/login" => (StatusCode::FOUND, [("location", "/new")]).into_response(),
        "/far" => Redirect::temporary(&other).into_response(),
        "/loop" => Redirect::temporary("/loop").into_response(),
        _ => StatusCode::OK.into_response(),
    });
    for path in ["login", "guarded", "far", "loop"] {
        let flags = format!("--into http://{address}/{path} --dead-letter-table rejected");
        assert_refused(run(flags, &[]).await, &["answers 30", "redirects"]);
    }
    send(format!("--into http://ann:secret@{address}/near"), &[]).await;
    let [post] = &receiver.take()[..] else { panic!("one post") };
    assert_eq!((post.uri.path(), post.payload()), ("/near/", 2));
    assert!(post.header("authorization").starts_with("Basic"));
    assert!(elsewhere.take().is_empty());

    let proxy = format!("http://ann:p@{}", elsewhere.address);
    send(format!("--into http://{address}/in"), &[("http_proxy", &proxy)]).await;
    let [post] = &elsewhere.take()[..] else { panic!("one post") };
    assert_eq!(post.uri.to_string(), format!("http://{address}/in"));
    assert_eq!(post.header("proxy-authorization"), "Basic YW5uOnA=");
    let bypass = [("http_proxy", &*proxy), ("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1")];
    send(format!("--into http://{address}/in"), &bypass).await;
    assert_eq!(receiver.take_payloads(), [4]);

    let authority = issue_certificate(&cluster).await;
    let (secure, requests) = https_server(cluster.root());
    let into = format!("--into https://ann:hush@{secure}/hush?hush");
    let complaint =
        assert_refused(run(format!("{into} --timeout 5s"), &[]).await, &["certificate"]);
    assert!(!complaint.contains("hush") && requests.try_recv().is_err(), "{complaint}");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    let tunnel = tokio::spawn(tunnel(listener, secure.clone()));
    send(into, &[("SSL_CERT_FILE", &authority), ("HTTPS_PROXY", &proxy)]).await;
    assert!(requests.try_recv().unwrap().ends_with(r#""payload":5}"#));
    assert!(tunnel.await.unwrap().starts_with(&format!("CONNECT {secure} ")));
}

#[tokio::test]
async fn a_rejected_message_is_kept_before_the_cursor_passes_it() {
    let cluster = small_cluster(OUTBOX, 1).await;
    let receiver = Receiver::start().await;
    let (url, store) = database(&cluster, "store", "").await;
    let into = |password: &str| format!("--into http://ann:{password}@{}", receiver.address);
    let line = format!("relay outbox {} --cursor-store {url}", into("old"));
    catch_up(&cluster, &line).await;

    // A new password does not make it another relay.
    let line = format!("relay outbox {} --cursor-store {url}", into("new"));
    let odd = r"INSERT INTO outbox VALUES (3, E'it''s \\', NULL, '3');";
    cluster.sql(&[insert(2, "x"), odd.into(), insert(4, "x")].concat()).await.unwrap();
    receiver.reject(&[3]);
    refused(&cluster, &line, &["400", "--dead-letter-table"]).await;
    let unfit = format!("{line} --dead-letter-table watchd_cursors");
    refused(&cluster, &unfit, &["cannot keep dead letters", "outbox_row"]).await;

    // Nothing passes while the table takes no row.
    let full = r#"CREATE SCHEMA ops; CREATE TABLE ops."Dead;Letters" (relay text, id text, subject text,
        key text, payload text, outbox_row jsonb, reason text, rejected_at timestamptz,
        PRIMARY KEY (relay, id), CONSTRAINT closed CHECK (false))"#;
    store.batch_execute(full).await.unwrap();
    let line = format!(r#"{line} --dead-letter-table ops."Dead;Letters""#);
    refused(&cluster, &line, &["cannot keep dead letters", "closed"]).await;
    assert!(!receiver.take_payloads().contains(&4));
    store.batch_execute(r#"ALTER TABLE ops."Dead;Letters" DROP CONSTRAINT closed"#).await.unwrap();
    assert!(logged(&cluster, &line).await.contains("It is kept in"));
    assert_eq!(receiver.take_payloads(), [2, 4]);
    let kept = r#"SELECT relay, subject, key, payload, outbox_row ->> 'id' AS row, reason ~ '400' AS why
        FROM ops."Dead;Letters""#;
    assert_eq!(
        select(&store, kept).await,
        [
            json!({ "relay": "relay-outbox", "subject": r"it's \", "key": null, "payload": "3", "row": "3", "why": "t" })
        ]
    );

    // From NATS: a subject that is none, one that no stream takes, and a message that is too large.
    let nats = Nats::start().await.unwrap();
    let config = json!({ "name": "a", "subjects": ["a.>", "x"], "max_msg_size": 500 });
    nats.call("STREAM.CREATE.a", config).await.unwrap();
    let line = format!("relay outbox --into {} --dead-letter-table rejected", nats.url());
    refused(&cluster, &line, &["--dead-letter-store"]).await;
    let file = cluster.root().join("rejected.db");
    let line = format!("{line} --dead-letter-store sqlite:{}", file.display());
    catch_up(&cluster, &line).await;
    let large = "INSERT INTO outbox VALUES (6, 'a.large', NULL, to_jsonb(repeat('x', 600)));";
    cluster.sql(&[insert(5, "b.x"), large.into(), insert(7, "a.x")].concat()).await.unwrap();
    catch_up(&cluster, &line).await;
    assert_eq!(payloads(&nats, "a").await, [1, 2, 4, 7]);
    let kept = sqlite(&file, "SELECT subject FROM rejected ORDER BY rejected_at");
    assert_eq!(kept, [r"it's \", "b.x", "a.large"]);
}
