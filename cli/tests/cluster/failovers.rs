//! A standby is promoted: with nothing lost, with commits lost, and with no copy of the slot.

use std::path::Path;
use std::process::Stdio;

use serde_json::Value;
use watchd_jepsen::{Cluster, Layout, Nats, Replicated, eventually};
use watchd_sdk::{Client, Error, Fresh, Selection, Version};

use crate::patched::{Cost, Patched};
use crate::stale_columns::{next_written_row, present_cursor};
use crate::support::*;

const SETUP: &str = "
    CREATE TABLE t (id int PRIMARY KEY, v text, big text);
    ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
    INSERT INTO t SELECT id, 'v' || id, repeat('x', 3000 * (id = 2)::int) FROM generate_series(1, 40) id;
    CREATE TABLE outbox (id int PRIMARY KEY, subject text DEFAULT 'a.x', payload jsonb DEFAULT '0');
    CREATE PUBLICATION watchd FOR TABLE t, outbox";

struct Rig {
    cluster: Cluster<Replicated>,
    client: Client,
    nats: Nats,
}

impl Rig {
    async fn start(major: u32, settings: &[(&str, &str)]) -> Self {
        let source = Replicated::start(major, settings, SETUP).await.unwrap();
        let url = source.url();
        let layout = Layout { nodes: 2, ..Layout::default() };
        let cluster = Cluster::start_on(Path::new(WATCHD), source, &url, layout).unwrap();
        cluster.settled().await.unwrap();
        let nats = Nats::start().await.unwrap();
        nats.create_stream("a").await.unwrap();
        Self { client: cluster.client().await.unwrap(), cluster, nats }
    }

    async fn sql(&self, statements: &str) {
        self.cluster.sql(statements).await.unwrap();
    }

    /// Leaves no row, so that only the event can deliver it.
    async fn send(&self, id: u32) {
        self.sql(&format!("INSERT INTO outbox VALUES ({id}); DELETE FROM outbox")).await;
    }

    /// Whether it reached the present, and what it logged.
    async fn relay(&self) -> (bool, String) {
        let url = self.nats.url();
        let ran =
            self.cluster.run(&["relay", "outbox", "--into", &url, "--until", "now"]).await.unwrap();
        (ran.status.success(), String::from_utf8(ran.stderr).unwrap())
    }

    async fn rows(&self) -> Vec<Value> {
        sorted(
            select(&self.cluster.postgres.primary.client().await.unwrap(), "SELECT * FROM t").await,
        )
    }

    async fn check(&self, consumer: &mut Patched) -> Cost {
        let cost = consumer.catch_up(&self.client, "t").await;
        assert_eq!(consumer.rows(), self.rows().await);
        cost
    }

    async fn check_plain(&self, consumer: &mut Consumer) -> Vec<String> {
        consumer.catch_up(&self.cluster, "t").await;
        assert_eq!(consumer.rows(), self.rows().await);
        consumer.take_reasons()
    }

    async fn status_when(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, async || self.cluster.status().await.ok().filter(&holds)).await.unwrap()
    }

    async fn await_outlook(&self, outcome: &str) -> Value {
        let status =
            self.status_when(outcome, |it| it["source"]["failover"]["outcome"] == outcome).await;
        status["source"]["failover"].clone()
    }

    async fn doctor(&self, url: &str) -> String {
        String::from_utf8(self.cluster.succeed(&["doctor", "--postgres", url]).await.unwrap())
            .unwrap()
    }

    /// Until the reader has seen a promotion, it has no way to know that the old primary is one.
    async fn await_timeline(&self, timeline: u32) {
        let mut topologies = self.client.link().topologies();
        let logged = topologies.wait_for(|it| it.source_identity().unwrap().timeline == timeline);
        tokio::time::timeout(watchd_jepsen::DEADLINE, logged).await.unwrap().unwrap();
    }
}

async fn a_switchover_and_a_failback_cost_nothing(mut rig: Rig) {
    let mut plain = Consumer::default();
    assert_eq!(rig.check_plain(&mut plain).await, ["initial"]);
    let mut away = Patched::of(&rig.client, "t").await;
    let view = rig.client.view::<Value>("t").await.unwrap();
    assert!(rig.relay().await.0);
    let url = rig.nats.url();
    let mut relay = rig
        .cluster
        .command(&["relay", "outbox", "--into", &url])
        .stdin(Stdio::null())
        .spawn()
        .unwrap();
    let history = rig.client.barrier().await.unwrap().history;

    for round in [1, 2] {
        rig.cluster.postgres.await_slot().await.unwrap();
        rig.await_outlook("keeps_history_if_caught_up").await;
        rig.sql(&format!("UPDATE t SET v = 'before' WHERE id = {round}")).await;
        rig.send(round).await;
        rig.cluster.postgres.primary.stop().await.unwrap();
        rig.cluster.postgres.promote().await.unwrap();
        rig.sql(&format!("DELETE FROM t WHERE id = 10 + {round}")).await;
        rig.send(10 + round).await;
        assert_eq!(rig.check_plain(&mut plain).await, NO_RESYNC);
        assert_eq!(std::mem::take(&mut plain.events), 2);
        let read = view.read(Fresh::Linearizable).await.unwrap();
        assert_eq!(
            (read.version.history, read.value.iter().count()),
            (history, 40 - round as usize)
        );
        rig.cluster.postgres.rejoin().await.unwrap();
    }
    assert_eq!(rig.check(&mut away).await, Cost::default());
    let has_all = async || (rig.nats.count("a").await.ok()? == 4).then_some(());
    eventually("the relay has sent every message", has_all).await.unwrap();
    assert_eq!(relay.try_wait().unwrap(), None);
    assert_eq!(resyncs(&rig.client), NO_RESYNC);

    // No copy of the slot is left to keep WAL.
    rig.cluster.postgres.await_slot().await.unwrap();
    rig.cluster.succeed(&["source", "detach"]).await.unwrap();
    let standby = rig.cluster.postgres.standby.client().await.unwrap();
    let is_gone = async || {
        standby.batch_execute("SELECT pg_reload_conf()").await.unwrap();
        select(&standby, "SELECT FROM pg_replication_slots").await.is_empty().then_some(())
    };
    eventually("the standby has no slot", is_gone).await.unwrap();
}

#[tokio::test]
async fn on_16_the_history_outlasts_a_switchover() {
    a_switchover_and_a_failback_cost_nothing(Rig::start(16, &[]).await).await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn on_18_the_history_outlasts_a_switchover_with_the_last_releases_slot() {
    let mut rig = Rig::start(18, &[]).await;
    rig.cluster.kill_members();
    let replication = format!("{}?replication=database", rig.cluster.postgres.primary.url());
    let mut alter = rig.cluster.postgres.primary.command("psql");
    alter.args([&replication, "-c", "ALTER_REPLICATION_SLOT watchd_postgres (FAILOVER false)"]);
    assert!(alter.status().unwrap().success());
    rig.cluster.start_members().unwrap();
    rig.cluster.settled().await.unwrap();
    a_switchover_and_a_failback_cost_nothing(rig).await;
}

#[tokio::test]
async fn lost_commits_are_undone_exactly_while_the_old_primary_stays_up() {
    let mut rig = Rig::start(18, &[]).await;
    let mut behind = Patched::of(&rig.client, "t").await;
    let mut plain_behind = Consumer::default();
    rig.check_plain(&mut plain_behind).await;
    let view = rig.client.view::<Value>("t").await.unwrap();
    assert!(rig.relay().await.0);
    let file = format!("sqlite:{}", rig.cluster.root().join("archive.db").display());
    let archive = ["archive", "outbox", "--into", &file, "--until", "now"];
    rig.cluster.succeed(&archive).await.unwrap();
    rig.cluster.postgres.await_slot().await.unwrap();
    rig.sql("UPDATE t SET v = 'kept' WHERE id IN (1, 30)").await;
    rig.send(1).await;
    let kept = rig.client.barrier().await.unwrap();

    rig.cluster.postgres.cut_off_standby().await.unwrap();
    rig.sql("UPDATE t SET v = 'lost' WHERE id IN (1, 2); DELETE FROM t WHERE id = 25; INSERT INTO t VALUES (50)").await;
    let mut partly = behind.clone();
    rig.check(&mut partly).await;
    rig.sql(
        "UPDATE t SET v = 'lost again' WHERE id IN (2, 39); UPDATE t SET id = 60 WHERE id = 40",
    )
    .await;
    rig.send(2).await;
    let mut wholly = behind.clone();
    rig.check(&mut wholly).await;
    // The lost commits took row 1 out of it, and brought row 39 in.
    let some = Selection::table("t").where_in("v", ["kept", "lost again"]).columns(["v"]);
    let mut filtered = Patched::of(&rig.client, some.clone()).await;
    let mut plain_past = plain_behind.clone();
    rig.check_plain(&mut plain_past).await;
    assert!(rig.relay().await.0);
    rig.cluster.succeed(&archive).await.unwrap();
    rig.await_outlook("loses_history").await;
    let lost = view.read(Fresh::Linearizable).await.unwrap().version;

    // One node is away for this failover and the next, and has lost commits on its disk.
    rig.cluster.nodes[1].kill();
    rig.cluster.postgres.promote().await.unwrap();
    rig.await_timeline(2).await;
    rig.sql("UPDATE t SET v = 'new' WHERE id = 3").await;
    rig.send(3).await;
    let undone = |rows| Cost { repairs: vec!["history_forked"], rows, ..Cost::default() };
    assert_eq!(rig.check(&mut partly).await, undone(4));
    assert_eq!(filtered.catch_up(&rig.client, some).await, undone(3));
    assert_eq!(filtered.rows(), ["1", "30"].map(|id| serde_json::json!({"id": id, "v": "kept"})));
    assert_eq!(rig.check_plain(&mut plain_past).await, ["history_forked"]);
    let read = view.read(Fresh::Linearizable).await.unwrap();
    assert_eq!(read.value.get(2).unwrap().unwrap()["v"], "v2");
    assert!(view.read(Fresh::AtLeast(kept)).await.is_ok());
    assert!(matches!(view.read(Fresh::AtLeast(lost)).await, Err(Error::Stale(_))));
    let (has_caught_up, log) = rig.relay().await;
    assert!(
        has_caught_up && log.matches("was sent for a commit that no longer exists").count() == 1,
        "{log}"
    );
    assert!(log.contains(r#"insert of ["2"]"#), "{log}");
    assert_eq!(rig.nats.count("a").await.unwrap(), 3);
    rig.cluster.succeed(&archive).await.unwrap();
    let other = Nats::start().await.unwrap();
    other.create_stream("a").await.unwrap();
    rig.cluster.succeed(&["replay", "--archive", &file, "--into", &other.url()]).await.unwrap();
    assert_eq!(other.count("a").await.unwrap(), 2);

    // The old primary is all that answers, and is not taken for the source.
    rig.cluster.postgres.primary.stop().await.unwrap();
    let says_so = |it: &Value| {
        it["source"]["problem"].as_str().is_some_and(|it| it.contains("only an old primary"))
    };
    rig.status_when("the reader refuses the old primary", says_so).await;
    rig.cluster.postgres.primary.resume().await.unwrap();

    rig.cluster.postgres.rebuild_standby().await.unwrap();
    rig.cluster.nodes[1].start().unwrap();
    rig.cluster.postgres.await_slot().await.unwrap();
    rig.cluster.nodes[0].kill();
    rig.client.barrier().await.unwrap();
    rig.cluster.postgres.cut_off_standby().await.unwrap();
    rig.sql("DELETE FROM t WHERE id = 4").await;
    view.read(Fresh::Linearizable).await.unwrap();
    rig.cluster.postgres.primary.crash().await.unwrap();
    rig.cluster.postgres.promote().await.unwrap();
    rig.await_timeline(3).await;
    assert_eq!(view.read(Fresh::Linearizable).await.unwrap().value.iter().count(), 40);
    assert_eq!(rig.check(&mut behind).await, Cost::default());
    assert_eq!(rig.check(&mut wholly).await, undone(7));
    assert_eq!(rig.check_plain(&mut plain_behind).await, NO_RESYNC);
    assert_eq!(resyncs(&rig.client), NO_RESYNC);
    rig.cluster.nodes[0].start().unwrap();
    rig.cluster.settled().await.unwrap();
    rig.cluster.succeed(&["verify", "t"]).await.unwrap();
}

#[tokio::test]
async fn events_below_a_switch_point_keep_their_own_columns() {
    let mut rig = Rig::start(18, &[]).await;
    let events = Selection::table("t").events_only();
    let cursor = present_cursor(&rig.client, &events).await;
    rig.sql("INSERT INTO t VALUES (50, 'kept', '')").await;
    rig.sql("ALTER TABLE t RENAME v TO w").await;
    present_cursor(&rig.client, &events).await;
    rig.cluster.postgres.await_slot().await.unwrap();
    rig.cluster.postgres.cut_off_standby().await.unwrap();
    rig.sql("INSERT INTO t VALUES (51, 'lost', '')").await;
    present_cursor(&rig.client, &events).await;
    rig.cluster.postgres.promote().await.unwrap();
    rig.await_timeline(2).await;

    let mut watch = rig.client.resume([events], &cursor).unwrap();
    let kept = serde_json::json!({"id": "50", "v": "kept", "big": ""});
    assert_eq!(next_written_row(&mut watch).await, kept);
}

#[tokio::test]
async fn with_no_slot_copies_are_mended_by_difference_and_that_was_foretold() {
    let mut rig = Rig::start(18, &[("sync_replication_slots", "off")]).await;
    let outlook = rig.await_outlook("loses_history").await;
    assert!(outlook["run"].as_str().unwrap().contains("sync_replication_slots = on"), "{outlook}");
    let advice = rig.doctor(&rig.cluster.postgres.url()).await;
    assert!(advice.contains("warning: a failover would lose the history"), "{advice}");
    let advice = rig.doctor(&rig.cluster.postgres.primary.url()).await;
    assert!(advice.contains("List every standby's host in --postgres"), "{advice}");
    let mut behind = Patched::of(&rig.client, "t").await;
    assert!(rig.relay().await.0);

    let primary = rig.cluster.postgres.primary.client().await.unwrap();
    for slots in ["misspelt", ""] {
        primary
            .batch_execute(&format!("ALTER SYSTEM SET synchronized_standby_slots = '{slots}'"))
            .await
            .unwrap();
        primary.batch_execute("SELECT pg_reload_conf()").await.unwrap();
        let is_named = |it: &Value| it["problems"].to_string().contains("wait for slot misspelt");
        rig.status_when("a stall is named while it lasts", |it| is_named(it) != slots.is_empty())
            .await;
        let advice = rig.doctor(&rig.cluster.postgres.url()).await;
        assert_eq!(advice.contains("wait for slot misspelt"), !slots.is_empty(), "{advice}");
    }

    rig.send(1).await;
    rig.cluster.postgres.cut_off_standby().await.unwrap();
    rig.sql("UPDATE t SET v = 'lost' WHERE id IN (1, 39)").await;
    rig.send(2).await;
    let mut past = behind.clone();
    rig.check(&mut past).await;
    assert!(rig.relay().await.0);
    rig.cluster.postgres.primary.crash().await.unwrap();
    rig.cluster.nodes.iter_mut().for_each(|node| node.kill());
    rig.cluster.postgres.promote().await.unwrap();
    rig.sql("UPDATE t SET v = 'never streamed' WHERE id = 20").await;
    rig.cluster.start_members().unwrap();

    let mended = |rows| Cost { repairs: vec!["history_forked"], rows, ..Cost::default() };
    assert_eq!(rig.check(&mut behind).await, mended(1));
    assert_eq!(rig.check(&mut past).await, mended(3));
    let (has_caught_up, log) = rig.relay().await;
    assert!(!has_caught_up && log.contains(r#"insert of ["2"]"#), "{log}");
    assert!(log.contains("after version") && log.contains("at most, are missing"), "{log}");
}

#[tokio::test]
async fn a_reader_with_no_lease_proves_nothing_by_a_primary_that_may_be_an_old_one() {
    let mut rig = Rig::start(16, &[]).await;
    rig.cluster.postgres.await_slot().await.unwrap();
    rig.cluster.coordinators[0].kill();
    rig.cluster.postgres.standby.stop().await.unwrap();
    let get =
        async |rig: &Rig| rig.cluster.run(&["get", "t", "1", "--timeout", "2s"]).await.unwrap();
    let is_refused = async || Some(get(&rig).await).filter(|it| !it.status.success());
    let refusal = eventually("the lease has lapsed", is_refused).await.unwrap();
    assert_refused(refusal, &["cannot rule out a failover"]);
    rig.cluster.postgres.standby.resume().await.unwrap();
    eventually("reads work again", async || get(&rig).await.status.success().then_some(()))
        .await
        .unwrap();

    rig.cluster.postgres.promote().await.unwrap();
    rig.sql("UPDATE t SET v = 'new' WHERE id = 1").await;
    assert_refused(get(&rig).await, &[]);
    rig.cluster.coordinators[0].start().unwrap();
    rig.await_timeline(2).await;
    assert_eq!(rig.cluster.lines(&["get", "t", "1"]).await.unwrap()[0]["v"], "new");
}

#[tokio::test]
async fn a_lost_truncate_is_mended_by_difference_and_a_relay_names_the_versions() {
    let mut rig = Rig::start(16, &[]).await;
    let mut consumer = Patched::of(&rig.client, "t").await;
    assert!(rig.relay().await.0);
    rig.cluster.postgres.await_slot().await.unwrap();
    rig.cluster.postgres.cut_off_standby().await.unwrap();
    rig.sql("TRUNCATE t").await;
    rig.send(1).await;
    rig.check(&mut consumer).await;
    assert!(rig.relay().await.0);
    rig.cluster.postgres.primary.crash().await.unwrap();
    rig.cluster.postgres.promote().await.unwrap();

    assert_eq!(
        rig.check(&mut consumer).await,
        Cost { repairs: vec!["history_forked"], rows: 40, ..Cost::default() }
    );
    let kept = rig.client.link().topology().source.clone().unwrap().cause.unwrap().lost_after;
    let kept = Version::from(kept.unwrap());
    let (has_caught_up, log) = rig.relay().await;
    assert!(
        !has_caught_up
            && log.contains(&format!("sent for public.outbox after version {kept}, through")),
        "{log}"
    );
    assert!(
        log.contains(&format!("inserts into public.outbox after version {kept}, up to")),
        "{log}"
    );
}

#[tokio::test]
async fn one_name_is_followed_when_it_moves_though_no_standby_was_seen_to_leave() {
    let source = Replicated::start(16, &[], SETUP).await.unwrap();
    source.cut_off_standby().await.unwrap();
    source
        .primary
        .client()
        .await
        .unwrap()
        .batch_execute("SELECT pg_drop_replication_slot('standby')")
        .await
        .unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, source.primary.url()).unwrap();
    let name = format!("file:{}", file.path().display());
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = Cluster::start_on(Path::new(WATCHD), &source.primary, &name, layout).unwrap();
    cluster.settled().await.unwrap();

    let promoted = source.standby.client().await.unwrap();
    promoted.batch_execute("SELECT pg_promote()").await.unwrap();
    promoted.batch_execute("UPDATE t SET v = 'new' WHERE id = 1").await.unwrap();
    std::fs::write(&file, source.standby.url()).unwrap();
    let is_new = async || {
        cluster.lines(&["get", "t", "1"]).await.ok()?.pop().filter(|row| row["v"] == "new")
    };
    eventually("the new primary is read", is_new).await.unwrap();
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn a_halted_reader_keeps_a_standbys_copy_of_a_lost_slot_to_the_budget() {
    let source = Replicated::start(16, &[], SETUP).await.unwrap();
    let url = source.url();
    let node_flags = &["--on-history-loss", "halt", "--wal-budget", "64MiB"];
    let layout = Layout { nodes: 1, node_flags, ..Layout::default() };
    let mut cluster = Cluster::start_on(Path::new(WATCHD), source, &url, layout).unwrap();
    cluster.settled().await.unwrap();
    cluster.postgres.await_slot().await.unwrap();
    cluster.nodes[0].kill();
    let drop_slot =
        async || cluster.sql("SELECT pg_drop_replication_slot('watchd_postgres')").await.ok();
    eventually("the slot is dropped", drop_slot).await.unwrap();
    for _ in 0..6 {
        cluster.sql("UPDATE t SET v = v WHERE id = 1; SELECT pg_switch_wal()").await.unwrap();
    }
    cluster.nodes[0].start().unwrap();
    let standby = cluster.postgres.standby.client().await.unwrap();
    let is_gone = async || {
        select(&standby, "SELECT FROM pg_replication_slots").await.is_empty().then_some(())
    };
    eventually("the copy is dropped", is_gone).await.unwrap();
}
