use std::sync::{Arc, Mutex};

use watchd_sdk::sink::{self, Claim, Ledger, Sink, SinkError, Start};
use watchd_sdk::{Change, Cursor, Event, Signal};

use super::*;
use crate::sinks::{catch_up, database, refused};
use crate::support::assert_refused;

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_lost_or_mistaken_target_is_never_taken_for_a_new_one() {
    let cluster = small_cluster(1).await;
    let client = cluster.client().await.unwrap();
    let files = ["first.db", "second.db"].map(|file| into(&cluster, file));
    let shared = |(url, _)| format!("--into {url} --sharded");
    let databases = [
        shared(database(&cluster, "first", "").await),
        shared(database(&cluster, "second", "").await),
    ];
    tokio::join!(
        an_archive_stops_without_its_file(&cluster, &client),
        one_name_has_one_target(&cluster, &client, "plain", &files),
        one_name_has_one_target(&cluster, &client, "sharded", &databases),
    );
    a_sink_of_the_sdk_resumes_from_its_record(&cluster, &client).await;
}

async fn an_archive_stops_without_its_file(cluster: &Cluster, client: &Client) {
    let folder = cluster.root().join("archive");
    let line = format!("archive a {} --name log", into(cluster, "archive/log.db"));
    std::fs::create_dir(&folder).unwrap();
    catch_up(cluster, &line).await;

    let elsewhere = format!("archive a {} --name log", into(cluster, "elsewhere.db"));
    refused(cluster, &elsewhere, &["no cursor", "watchd sink forget log"]).await;
    std::fs::remove_dir_all(&folder).unwrap();
    std::fs::create_dir(&folder).unwrap();
    for _ in ["with no file", "with the empty one that this leaves"] {
        refused(cluster, &line, &["what it held is missing", "watchd sink forget log"]).await;
    }
    assert!(ended(client, "log", SinkState::Failed).await.error.contains("is missing"));

    cluster.succeed(&["sink", "forget", "log"]).await.unwrap();
    catch_up(cluster, &line).await;

    let run_in = async |folder: &Path| {
        let line = ["archive", "a", "--into", "sqlite:relative.db", "--until", "now"];
        cluster.command(&line).current_dir(folder).output().await.unwrap()
    };
    assert!(run_in(&folder).await.status.success());
    assert_refused(run_in(cluster.root()).await, &["is missing", "working directory"]);
    assert!(run_in(&folder).await.status.success());

    // The default name comes from the first table.
    let both = into(cluster, "both.db");
    catch_up(cluster, &format!("archive a b {both}")).await;
    refused(cluster, &format!("archive b a {both}"), &["--name archive-a"]).await;
    catch_up(cluster, &format!("archive b a {both} --name archive-a")).await;
}

async fn one_name_has_one_target(
    cluster: &Cluster,
    client: &Client,
    name: &str,
    [ours, theirs]: &[String; 2],
) {
    let line = |tables: &str, target: &str| format!("sync {tables} {target} --name {name}");
    let mut first = start(cluster, &format!("{name}-first"), &line("a", ours));
    caught_up(client, name).await;
    let mut peer = start(cluster, &format!("{name}-peer"), &line("a", ours));
    let other_tables = format!("{} --timeout 3s", line("a b", ours));
    refused(cluster, &other_tables, &["other tables (public.a)", "--name"]).await;
    refused(cluster, &line("a", theirs), &["another target", "--name"]).await;

    caught_up(client, name).await;
    assert!(!first.has_ended() && !peer.has_ended(), "{}{}", first.log(), peer.log());
}

/// Forwards inserts into `seen`. Its ledger is in memory, so each run has lost the last one's.
#[derive(Clone)]
struct Forwarder {
    record: sink::SinkRecord,
    ledger: Arc<Mutex<Ledger>>,
    seen: Arc<Mutex<Vec<String>>>,
    fails_at_start: bool,
}

impl Sink for Forwarder {
    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        Ok(self.ledger.lock().unwrap().clone())
    }

    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        let (word, cursor) = match self.record.start().await.unwrap() {
            Start::First(cursor) => ("first", cursor),
            Start::Begun(cursor) => ("begun", cursor),
            Start::Committed(cursor) => ("committed", cursor),
        };
        self.seen.lock().unwrap().push(word.into());
        if self.fails_at_start {
            return Err(SinkError::Stop("it fails at its start".into()));
        }
        self.commit(claim, &cursor).await?;
        self.ledger().await
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        let seen = signals.iter().filter_map(|signal| match signal {
            Signal::Event(Event { change: Change::Insert(new), .. }) => {
                Some(new.row.key().join(","))
            }
            Signal::Resync(..) => Some("resync".into()),
            _ => None,
        });
        self.seen.lock().unwrap().extend(seen);
        Ok(())
    }

    async fn commit(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        self.ledger.lock().unwrap().advance(claim, cursor)
    }
}

async fn a_sink_of_the_sdk_resumes_from_its_record(cluster: &Cluster, client: &Client) {
    let run = async |fails_at_start: bool| {
        let sink = client.sink("forwarder", ["b"]).keeps_history().until_now();
        let forwarder = Forwarder {
            record: sink.record(),
            ledger: Arc::default(),
            seen: Arc::default(),
            fails_at_start,
        };
        let seen = forwarder.seen.clone();
        assert_eq!(sink.run(move || forwarder.clone()).await.is_err(), fails_at_start);
        seen.lock().unwrap().clone()
    };
    let send = async |id: u32| {
        cluster.sql(&format!("INSERT INTO b VALUES ({id}); DELETE FROM b")).await.unwrap();
    };
    assert_eq!(run(true).await, ["first"]);
    send(1).await;
    assert_eq!(run(false).await, ["begun", "1"]);
    send(2).await;
    assert_eq!(run(false).await, ["committed", "2"]);

    // It has not asked for patches, so an alter is a resync.
    send(3).await;
    cluster.sql("ALTER TABLE b ADD n int DEFAULT 1").await.unwrap();
    assert_eq!(run(false).await, ["committed", "resync"]);
}
