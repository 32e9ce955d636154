use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::{ConnectionConfig, PostgresError};

use crate::support::{
    assert_both_refused, assert_misconfigured, assert_transient, config, config_for, execute,
    set_hba,
};

const CREATE_SLOT: &str = "CREATE_REPLICATION_SLOT s TEMPORARY LOGICAL pgoutput";

#[tokio::test]
async fn a_refused_login_names_its_fix() {
    let mut server = ScratchPostgres::start(&[]).await.unwrap();
    execute(&server, "CREATE ROLE plain LOGIN").await;
    set_hba(&mut server, &["host all postgres,plain,absent all trust"]).await;

    for (overrides, words) in [
        ("user=stranger", ["stranger", "allow this host"]),
        ("user=absent", ["absent", "check the user"]),
        ("dbname=absent", ["absent", "CREATE DATABASE"]),
        ("sslmode=require", ["does not offer TLS", "ssl = on"]),
    ] {
        assert_both_refused(&config_for(&server, overrides), &words).await;
    }
    let plain = config_for(&server, "user=plain");
    assert_misconfigured(plain.replication().await, &["ALTER ROLE", "REPLICATION"]);

    server.stop().await.unwrap();
    let address = format!("cannot reach PostgreSQL at 127.0.0.1:{}", server.port());
    assert_transient(plain.sql().await, &[&address]);
    assert_transient(plain.replication().await, &[&address]);
}

#[tokio::test]
async fn a_low_wal_level_names_its_fix() {
    let server = ScratchPostgres::start(&[("wal_level", "replica")]).await.unwrap();
    let mut session = config_for(&server, "").replication().await.unwrap();
    assert_misconfigured(session.query(CREATE_SLOT).await, &["SET wal_level = logical"]);

    let minimal = [("wal_level", "minimal"), ("max_wal_senders", "0")];
    let server = ScratchPostgres::start(&minimal).await.unwrap();
    assert_misconfigured(config_for(&server, "").replication().await, &["raise max_wal_senders"]);
}

#[tokio::test]
async fn running_out_of_slots_or_senders_names_the_limit() {
    let limits = [("max_replication_slots", "1"), ("max_wal_senders", "1")];
    let server = ScratchPostgres::start(&limits).await.unwrap();
    execute(&server, "SELECT pg_create_physical_replication_slot('taken')").await;
    let config = config_for(&server, "");
    let mut session = config.replication().await.unwrap();
    assert_misconfigured(session.query(CREATE_SLOT).await, &["raise max_replication_slots"]);
    assert_transient(config.replication().await, &["raise max_wal_senders"]);
}

/// A server that sends `reply` to whoever speaks first, then waits for them to hang up.
async fn fake_server(reply: Vec<u8>, parameters: &str) -> ConnectionConfig {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            socket.read_u8().await.unwrap();
            socket.write_all(&reply).await.unwrap();
            let _ = socket.read_to_end(&mut Vec::new()).await;
        }
    });
    config(&format!("host=127.0.0.1 port={port} user=u {parameters}"))
}

fn frame(tag: u8, body: &[u8]) -> Vec<u8> {
    let mut frame = vec![tag];
    frame.put_u32(body.len() as u32 + 4);
    frame.put_slice(body);
    frame
}

fn fatal(code: &str, message: &str) -> Vec<u8> {
    frame(b'E', format!("SFATAL\0C{code}\0M{message}\0\0").as_bytes())
}

#[tokio::test]
async fn a_server_that_will_never_do_is_named() {
    const GSSAPI: u32 = 7;
    for (reply, named) in [
        (fatal("08P01", "unsupported startup parameter: options"), "pooler"),
        (fatal("42704", "unrecognized configuration parameter \"idle_session_timeout\""), "14"),
        (frame(b'R', &GSSAPI.to_be_bytes()), "scram-sha-256"),
    ] {
        assert_both_refused(&fake_server(reply, "sslmode=disable").await, &[named]).await;
    }
    let web_server = fake_server(b"HTTP/1.1 400 Bad Request\r\n".to_vec(), "").await;
    assert_both_refused(&web_server, &["not PostgreSQL"]).await;
}

#[tokio::test]
async fn an_outage_is_transient() {
    for (reply, parameters, named) in [
        (fatal("57P03", "the database system is starting up"), "sslmode=disable", "starting up"),
        (Vec::new(), "connect_timeout=1", "no answer in 1s"),
    ] {
        let config = fake_server(reply, parameters).await;
        // Spawned, which also shows that the futures are `Send`.
        let both = tokio::spawn(async move { tokio::join!(config.sql(), config.replication()) });
        let (sql, replication) = both.await.unwrap();
        assert_transient(sql, &[named]);
        assert_transient(replication, &[named]);
    }
}

#[tokio::test]
async fn a_replication_command_in_an_sql_session_points_at_a_pooler() {
    let server = ScratchPostgres::start(&[]).await.unwrap();
    let outcome = server.client().await.unwrap().batch_execute("IDENTIFY_SYSTEM").await;
    assert_misconfigured(outcome.map_err(PostgresError::from), &["pooler"]);
}
