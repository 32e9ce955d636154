use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};
use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::pgoutput::{self, Message, Tuple};
use watchd_postgres::wire::{PostgresError, Wal, WalReceiver, WalSender};
use watchd_proto::faults::wall_clock;
use watchd_proto::{Cell, Lsn, Op};

use crate::support::{TIMEOUT, assert_transient, config_for, execute};

const START: &str = "START_REPLICATION SLOT s LOGICAL 0/0 \
    (proto_version '1', publication_names 'p', messages 'true')";

async fn stream(server: &ScratchPostgres) -> (WalReceiver, WalSender) {
    execute(
        server,
        "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE PUBLICATION p FOR TABLE t",
    )
    .await;
    let mut session = config_for(server, "").replication().await.unwrap();
    session.query("CREATE_REPLICATION_SLOT s LOGICAL pgoutput NOEXPORT_SNAPSHOT").await.unwrap();
    session.start(START).await.unwrap()
}

pub async fn receive(receiver: &mut WalReceiver) -> Result<Wal, PostgresError> {
    loop {
        match receiver.next()? {
            Some(wal) => return Ok(wal),
            None => timeout(TIMEOUT, receiver.fill()).await.unwrap()?,
        };
    }
}

fn show(tuple: Tuple<'_>) -> String {
    let show = |cell| match cell {
        Cell::Null => "null".to_owned(),
        Cell::Unchanged => "unchanged".to_owned(),
        Cell::Text(text) if text.len() > 100 => format!("{} bytes", text.len()),
        Cell::Text(text) => String::from_utf8_lossy(text).into_owned(),
    };
    tuple.cells().map(show).collect::<Vec<_>>().join(",")
}

/// A line for each message of the next transaction, and where it ends.
async fn transaction(receiver: &mut WalReceiver) -> (Vec<String>, Lsn) {
    let mut lines = Vec::new();
    loop {
        let Wal::Data(data) = receive(receiver).await.unwrap() else { continue };
        lines.push(match pgoutput::parse(&data).unwrap() {
            Message::Begin { time_micros, .. } => {
                let now = wall_clock().duration_since(SystemTime::UNIX_EPOCH).unwrap();
                assert!(now.abs_diff(Duration::from_micros(time_micros as u64)) < TIMEOUT);
                "begin".to_owned()
            }
            Message::Commit { end_lsn } => return (lines, end_lsn),
            Message::Relation(relation) => {
                let columns = relation.columns.iter().map(|c| (&*c.name, c.type_oid, c.identity));
                assert!(columns.eq([("id", 23, true), ("v", 25, false)]));
                continue;
            }
            Message::Change(change) => match (change.op, change.old, change.new.map(show)) {
                (Op::Insert, None, Some(new)) => format!("insert {new}"),
                (Op::Update, None, Some(new)) => format!("update {new}"),
                (Op::Update, Some(old), Some(new)) => {
                    format!("update {} to {new}", show(old.tuple))
                }
                (Op::Delete, Some(old), None) => {
                    format!("delete {} full={}", show(old.tuple), old.full)
                }
                other => panic!("{other:?}"),
            },
            Message::Truncate { relations } => format!("truncate {} table", relations.len()),
            Message::Logical { transactional, prefix, content } => {
                format!("{} {} {transactional}", prefix.escape_ascii(), content.escape_ascii())
            }
            Message::Ignored => continue,
            other => panic!("{other:?} is of protocol 2"),
        });
    }
}

#[tokio::test]
async fn a_transaction_is_streamed_and_acknowledged() {
    let server = ScratchPostgres::start(&[]).await.unwrap();
    let (mut receiver, mut sender) = stream(&server).await;
    execute(
        &server,
        "INSERT INTO t VALUES (1, NULL), (2, repeat('x', 5000000));
         UPDATE t SET v = 'é' WHERE id = 1;
         UPDATE t SET id = 3 WHERE id = 2;
         DELETE FROM t WHERE id = 1;
         SELECT pg_logical_emit_message(true, 'barrier', 'nonce');
         TRUNCATE t",
    )
    .await;

    let (lines, end_lsn) = transaction(&mut receiver).await;
    let expected = [
        "begin",
        "insert 1,null",
        "insert 2,5000000 bytes",
        "update 1,é",
        "update 2,null to 3,unchanged",
        "delete 1,null full=false",
        "barrier nonce true",
        "truncate 1 table",
    ];
    assert_eq!(lines, expected);

    sender.status(Lsn(end_lsn.0 + 8), end_lsn, true).await.unwrap();
    while !matches!(receive(&mut receiver).await.unwrap(),
        Wal::Keepalive { wal_end, .. } if wal_end >= end_lsn)
    {}
    let client = server.client().await.unwrap();
    let query = format!("SELECT FROM pg_replication_slots WHERE confirmed_flush_lsn = '{end_lsn}'");
    let confirmed = async {
        while client.query(&query, &[]).await.unwrap().is_empty() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TIMEOUT, confirmed).await.unwrap();
}

/// Acknowledges everything, as a server that is shutting down waits for, until the stream fails.
async fn follow(mut receiver: WalReceiver, mut sender: WalSender) -> Result<(), PostgresError> {
    loop {
        if let Wal::Keepalive { wal_end, .. } = receive(&mut receiver).await? {
            let _ = sender.status(wal_end, wal_end, false).await;
        }
    }
}

#[tokio::test]
async fn every_end_of_a_stream_is_a_transient_error() {
    let mut server = ScratchPostgres::start(&[]).await.unwrap();
    let config = config_for(&server, "");
    let start = async || config.replication().await?.start(START).await;

    let (receiver, sender) = stream(&server).await;
    assert_eq!(assert_transient(start().await, &["is active"]).code(), Some("55006"));
    execute(&server, "SELECT pg_terminate_backend(active_pid, 60000) FROM pg_replication_slots")
        .await;
    assert_eq!(assert_transient(follow(receiver, sender).await, &[]).code(), Some("57P01"));

    let (receiver, sender) = start().await.unwrap();
    let (ended, stopped) = tokio::join!(follow(receiver, sender), server.stop());
    stopped.unwrap();
    assert_transient(ended, &[]);

    server.resume().await.unwrap();
    let (receiver, sender) = start().await.unwrap();
    server.crash().await.unwrap();
    assert_transient(follow(receiver, sender).await, &[]);
}
