//! Ordered and Honest: a cursor goes on exactly, or gets a resync that names the cause.

use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};
use watchd_jepsen::{Cluster, Layout, Proxy, eventually};
use watchd_postgres::wire::ConnectionConfig;

use crate::patched::{Cost, Patched};
use crate::support::*;

/// Forty events, in every range.
const WRITE: &str = "UPDATE t SET v = v || '.'";

async fn slot_position(sql: &tokio_postgres::Client) -> watchd_proto::Lsn {
    let query = "SELECT confirmed_flush_lsn::text FROM pg_replication_slots WHERE NOT temporary";
    sql.query_one(query, &[]).await.unwrap().get::<_, &str>(0).parse().unwrap()
}

async fn kill_and_free_the_slot(cluster: &mut Cluster) {
    cluster.kill_members();
    let sql = cluster.postgres.client().await.unwrap();
    let active = "SELECT FROM pg_replication_slots WHERE active";
    eventually("the slot is free", async || {
        sql.query(active, &[]).await.unwrap().is_empty().then_some(())
    })
    .await
    .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cursor_survives_kill_9_of_the_whole_cluster() {
    let mut cluster =
        settled(postgres_with(&[], TABLE_T).await, Layout { coordinators: 3, ..Layout::default() })
            .await;
    let mut consumer = Consumer::of_t(&cluster).await;
    for round in 1..=2 {
        cluster.sql(WRITE).await.unwrap();
        cluster.kill_members();
        cluster.sql(WRITE).await.unwrap();
        cluster.start_members().unwrap();
        assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
        assert_eq!(consumer.events, round * 80);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cursor_survives_a_restart_and_a_crash_of_postgresql() {
    let mut cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    for round in 1..=2 {
        cluster.sql(WRITE).await.unwrap();
        assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
        let seen =
            consumer.cursor.as_ref().unwrap().parse::<watchd_sdk::Cursor>().unwrap().version().lsn;
        if round == 1 { cluster.postgres.stop().await } else { cluster.postgres.crash().await }
            .unwrap();
        cluster.postgres.resume().await.unwrap();
        cluster.sql(WRITE).await.unwrap();
        assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
        assert_eq!(consumer.events, round * 80);
        let logs: String = cluster.nodes.iter().map(|node| node.log()).collect();
        let floors = logs.split("floor=").skip(1).map(|rest| {
            rest.split_whitespace().next().unwrap().parse::<watchd_proto::Lsn>().unwrap()
        });
        assert!(round == 1 || floors.max().unwrap() < seen, "the crash caused no replay");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_watch_survives_each_member_in_turn_and_the_loss_of_the_quorum() {
    let layout =
        Layout { coordinators: 3, coordinator_flags: &["--lease", "2s"], ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let mut watch =
        cluster.command(&["watch", "t", "--text"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut consumer = Consumer::default();
    let mut read_until = async |events: usize| {
        consumer.cursor = None;
        while consumer.cursor.is_none() || consumer.events < events {
            consumer.cursor = None;
            let line =
                tokio::time::timeout(watchd_jepsen::DEADLINE, lines.next_line()).await.unwrap();
            consumer.apply(serde_json::from_str(&line.unwrap().unwrap()).unwrap());
            assert!(consumer.resyncs.len() <= 1, "{:?}", consumer.resyncs);
        }
    };
    read_until(0).await;
    for member in 0..3 {
        cluster.nodes[member].kill();
        cluster.coordinators[member].kill();
        cluster.sql(WRITE).await.unwrap();
        read_until(40 * (member + 1)).await;
        if member == 1 {
            std::fs::remove_dir_all(&cluster.nodes[member].data_dir).unwrap();
            // Until then, its last report makes the cluster look settled with the replicas it lost.
            let expired = async || {
                cluster.status().await.ok().filter(|status| status["nodes"][1]["live"] == false)
            };
            eventually("its lease has expired", expired).await.unwrap();
        }
        cluster.start_members().unwrap();
        cluster.settled().await.unwrap();
    }
    cluster.sql(WRITE).await.unwrap();
    read_until(160).await;
    cluster.coordinators.iter_mut().for_each(|coordinator| coordinator.kill());
    cluster.sql(WRITE).await.unwrap();
    read_until(200).await;
    assert_eq!((consumer.take_reasons(), consumer.events), (vec!["initial".into()], 200));
    assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_slot_waits_for_a_node_that_has_not_stored_a_change() {
    let mut cluster = cluster_with(TABLE_T).await;
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let reader = cluster.status().await.unwrap()["source"]["reader"].clone();
    let paused = cluster.nodes.iter().position(|node| reader != node.name).unwrap();
    cluster.nodes[paused].signal(Signal::STOP).unwrap();
    cluster.sql(WRITE).await.unwrap();
    let unstored = client.barrier().await.unwrap().lsn;
    // The hold outlives the node's session.
    let expired = async || {
        cluster.status().await.ok().filter(|status| status["nodes"][paused]["live"] == false)
    };
    eventually("its lease has expired", expired).await.unwrap();
    assert!(slot_position(&sql).await < unstored);

    // Nor does the hold keep PostgreSQL from shutting down.
    cluster.postgres.stop().await.unwrap();
    cluster.postgres.resume().await.unwrap();
    cluster.nodes[paused].signal(Signal::CONT).unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    eventually("the slot follows", async || (slot_position(&sql).await >= unstored).then_some(()))
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_that_was_dropped_advanced_or_recreated_is_a_resync_or_a_repair_that_says_so() {
    const DROP: &str = "SELECT pg_drop_replication_slot('watchd_postgres')";
    let mut cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let client = cluster.client().await.unwrap();
    let mut patched = Patched::of(&client, "t").await;
    for (tampering, reason) in [
        (DROP.to_owned(), "slot_lost"),
        (
            "SELECT pg_replication_slot_advance('watchd_postgres', pg_current_wal_lsn())".into(),
            "slot_advanced",
        ),
        (
            format!(
                "{DROP}; SELECT pg_create_logical_replication_slot('watchd_postgres', 'pgoutput')"
            ),
            "slot_advanced",
        ),
    ] {
        cluster.settled().await.unwrap();
        kill_and_free_the_slot(&mut cluster).await;
        cluster.sql("UPDATE t SET v = v || '.' WHERE id % 10 = 0").await.unwrap();
        cluster.sql(&tampering).await.unwrap();
        cluster.start_members().unwrap();
        assert_eq!(consumer.check_t(&cluster).await, [reason], "{tampering}");
        let cost = patched.catch_up(&client, "t").await;
        assert_eq!(
            (cost.repairs, cost.resyncs, cost.rows),
            (vec![reason], vec![], 4),
            "{tampering}"
        );
        assert_eq!(patched.rows(), consumer.rows());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_that_is_past_the_base_of_a_repair_gets_a_resync() {
    let layout = Layout { nodes: 1, ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let client = cluster.client().await.unwrap();
    let mut at_base = Patched::of(&client, "t").await;
    let disk = cluster.nodes[0].data_dir.clone();
    let earlier = tempfile::tempdir().unwrap();
    cluster.nodes[0].kill();
    copy_directory(&disk, earlier.path());
    cluster.start_members().unwrap();
    cluster.sql("UPDATE t SET v = 'for a time' WHERE id = 1").await.unwrap();
    let mut past_base = at_base.clone();
    assert_eq!(past_base.catch_up(&client, "t").await, Cost::default());

    // The node loses that update and misses its undoing, so its repair has no word of the row.
    kill_and_free_the_slot(&mut cluster).await;
    copy_directory(earlier.path(), &disk);
    cluster.sql("UPDATE t SET v = 'v1' WHERE id IN (1, 2)").await.unwrap();
    let advance = "SELECT pg_replication_slot_advance('watchd_postgres', pg_current_wal_lsn())";
    cluster.sql(advance).await.unwrap();
    cluster.start_members().unwrap();

    let repair = Cost { repairs: vec!["slot_advanced"], rows: 1, ..Cost::default() };
    assert_eq!(at_base.catch_up(&client, "t").await, repair);
    let resync = Cost { resyncs: vec!["slot_advanced"], rows: 40, ..Cost::default() };
    assert_eq!(past_base.catch_up(&client, "t").await, resync);
    let source = Consumer::of_t(&cluster).await.rows();
    assert_eq!([at_base.rows(), past_base.rows()], [source.clone(), source]);
}

pub fn copy_directory(from: &Path, to: &Path) {
    _ = std::fs::remove_dir_all(to);
    assert!(Command::new("cp").arg("-Rp").args([from, to]).status().unwrap().success());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_source_restored_from_a_disk_copy_is_a_resync_that_says_so() {
    let mut cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let client = cluster.client().await.unwrap();
    let disk = cluster.postgres.data_dir().to_owned();
    let backups = tempfile::tempdir().unwrap();
    // First the restored source is behind the nodes. Then it has overtaken them with other commits.
    // Last, only the coordinator is left to tell.
    for (writes_after_restore, wipes_nodes) in [(0, false), (20, false), (20, true)] {
        cluster.postgres.stop().await.unwrap();
        copy_directory(&disk, &backups.path().join("copy"));
        cluster.postgres.resume().await.unwrap();
        cluster.sql("UPDATE t SET v = 'lost with the disk'").await.unwrap();
        assert_eq!(consumer.check_t(&cluster).await, NO_RESYNC);
        let mut patched = Patched::of(&client, "t").await;
        if wipes_nodes {
            let seen = consumer
                .cursor
                .as_ref()
                .unwrap()
                .parse::<watchd_sdk::Cursor>()
                .unwrap()
                .version()
                .lsn;
            let link = cluster.client().await.unwrap();
            let recorded = async || {
                link.link()
                    .status()
                    .await
                    .ok()?
                    .topology?
                    .source?
                    .checkpoint
                    .filter(|checkpoint| checkpoint.through >= seen.0)
            };
            eventually("a checkpoint is logged", recorded).await.unwrap();
        }

        cluster.kill_members();
        cluster
            .nodes
            .iter()
            .filter(|_| wipes_nodes)
            .for_each(|node| std::fs::remove_dir_all(&node.data_dir).unwrap());
        cluster.postgres.stop().await.unwrap();
        copy_directory(&backups.path().join("copy"), &disk);
        cluster.postgres.resume().await.unwrap();
        for _ in 0..writes_after_restore {
            cluster.sql("UPDATE t SET v = repeat(md5(v), 20) WHERE id > 20").await.unwrap();
        }
        cluster.start_members().unwrap();
        consumer.catch_up(&cluster, "t").await;
        let evidence = consumer.resyncs[0]["detail"].to_string();
        assert_eq!(evidence.contains("its log ends at"), writes_after_restore == 0, "{evidence}");
        assert_eq!(consumer.check_t(&cluster).await, ["history_forked"]);
        let cost = patched.catch_up(&client, "t").await;
        assert_eq!(if wipes_nodes { cost.resyncs } else { cost.repairs }, ["history_forked"]);
        assert_eq!(patched.rows(), consumer.rows());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rebuilt_coordinators_and_a_trimmed_log_are_resyncs_that_say_so() {
    let layout = Layout {
        node_flags: &["--retention-size", "1", "--retention-min-age", "1s", "--take-over-slot"],
        ..Layout::default()
    };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    cluster.sql(WRITE).await.unwrap();
    let resume = ["watch", "t", "--until", "now", "--after", &consumer.cursor.clone().unwrap()];
    let trimmed = async || {
        cluster.lines(&resume).await.unwrap().into_iter().find(|line| line["type"] == "resync")
    };
    eventually("the log is trimmed", trimmed).await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, ["behind_retention"]);

    let epoch =
        |status: serde_json::Value| status["tables"][0]["ranges"][0]["epoch"].as_u64().unwrap();
    let before = epoch(cluster.status().await.unwrap());
    cluster.coordinators[0].kill();
    std::fs::remove_dir_all(&cluster.coordinators[0].data_dir).unwrap();
    cluster.start_members().unwrap();
    assert!(epoch(cluster.settled().await.unwrap()) > before);
    assert_eq!(consumer.check_t(&cluster).await, ["other_cluster"]);
}

const END_WALSENDER: &str =
    "SELECT pg_terminate_backend(active_pid, 60000) FROM pg_replication_slots";

async fn until_the_problem_is(cluster: &Cluster, words: &str) {
    let named = async || {
        cluster.status().await.ok()?["source"]["problem"].as_str()?.contains(words).then_some(())
    };
    eventually(words, named).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn barriers_do_not_wait_for_a_live_node_that_never_joins_the_feed() {
    let layout = Layout { coordinator_flags: &["--lease", "2m"], ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let reader = cluster.client().await.unwrap().link().topology().reader.clone().unwrap().node;
    let absent = cluster.nodes.iter().position(|node| reader != node.name).unwrap();
    cluster.nodes[absent].kill();
    cluster.sql(END_WALSENDER).await.unwrap();
    cluster.sql(WRITE).await.unwrap();
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 40));
    assert_eq!(cluster.status().await.unwrap()["nodes"][absent]["live"], true);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_reader_that_cannot_stream_drops_its_slot_past_the_wal_budget() {
    let layout = Layout { nodes: 1, node_flags: &["--wal-budget", "1MiB"], ..Layout::default() };
    let role = "CREATE ROLE watcher LOGIN REPLICATION; GRANT SELECT ON t TO watcher";
    let postgres = postgres_with(&[], &format!("{TABLE_T}; {role}")).await;
    let url = format!("postgres://watcher@127.0.0.1:{}/postgres", postgres.port());
    let cluster = Cluster::start_on(Path::new(WATCHD), postgres, &url, layout).unwrap();
    let mut consumer = Consumer::of_t(&cluster).await;
    let sql = cluster.postgres.client().await.unwrap();
    cluster.sql("ALTER PUBLICATION watchd SET (publish = 'insert')").await.unwrap();
    cluster.sql(END_WALSENDER).await.unwrap();
    until_the_problem_is(&cluster, "leaves out some kinds of change").await;
    cluster.sql("CREATE TABLE filler AS SELECT generate_series(1, 50000)").await.unwrap();
    let gone = "SELECT FROM pg_replication_slots HAVING count(*) = 0";
    eventually("the slot is dropped", async || sql.query_opt(gone, &[]).await.unwrap())
        .await
        .unwrap();
    assert!(cluster.nodes[0].log().contains("the WAL budget is spent"));

    let mend = "ALTER PUBLICATION watchd SET (publish = 'insert, update, delete, truncate')";
    cluster.sql(&format!("{WRITE}; {mend}")).await.unwrap();
    assert_eq!(consumer.check_t(&cluster).await, ["slot_lost"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_cannot_spill_is_replaced() {
    let cluster = cluster_with(TABLE_T).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    let reader = cluster.status().await.unwrap()["source"]["reader"].clone();
    // Its open files still work, and no new one can be made.
    let dir = &cluster.nodes.iter().find(|node| reader == node.name).unwrap().data_dir;
    std::fs::rename(dir, dir.with_extension("moved")).unwrap();
    cluster.sql("UPDATE t SET v = repeat('x', 50000); UPDATE t SET v = 'short'").await.unwrap();
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 80));
    assert_ne!(cluster.status().await.unwrap()["source"]["reader"], reader);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_that_another_process_has_is_waited_for_and_named() {
    let layout = Layout { nodes: 1, ..Layout::default() };
    let mut cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    kill_and_free_the_slot(&mut cluster).await;
    let foreign =
        ConnectionConfig::parse(&cluster.postgres.url()).unwrap().replication().await.unwrap();
    let pid = foreign.backend_pid();
    let start = "START_REPLICATION SLOT watchd_postgres LOGICAL 0/0 \
                 (proto_version '1', publication_names 'watchd')";
    let stream = foreign.start(start).await.unwrap();
    cluster.sql(WRITE).await.unwrap();
    cluster.start_members().unwrap();
    until_the_problem_is(&cluster, &format!("in use by PostgreSQL pid {pid}")).await;
    let sql = cluster.postgres.client().await.unwrap();
    sql.query_one("SELECT FROM pg_replication_slots WHERE active_pid = $1", &[&pid]).await.unwrap();

    drop(stream);
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 40));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_cursor_survives_a_reader_that_is_blocked_past_the_wal_sender_timeout() {
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = settled(postgres_with(&[], TABLE_T).await, layout).await;
    let mut consumer = Consumer::of_t(&cluster).await;
    cluster.nodes[0].signal(Signal::STOP).unwrap();
    cluster.sql(WRITE).await.unwrap();
    let timed_out = async || cluster.postgres.log().contains("replication timeout").then_some(());
    eventually("PostgreSQL ends the stream", timed_out).await.unwrap();
    cluster.sql(WRITE).await.unwrap();
    cluster.nodes[0].signal(Signal::CONT).unwrap();
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 80));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn a_silent_source_is_given_up_and_a_cursor_survives_it() {
    let postgres = postgres_with(&[], TABLE_T).await;
    let link = Proxy::to(&format!("127.0.0.1:{}", postgres.port())).await.unwrap();
    let url = format!("postgres://postgres@{}/postgres", link.address);
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = Cluster::start_on(Path::new(WATCHD), postgres, &url, layout).unwrap();
    let mut consumer = Consumer::of_t(&cluster).await;
    link.block(true);
    cluster.sql(WRITE).await.unwrap();
    // The silence may also begin within a check of the catalog.
    let given_up = async || {
        let log = cluster.nodes[0].log();
        (log.contains("has been silent for 30s") || log.contains("took more than 30s"))
            .then_some(())
    };
    eventually("the reader gives up", given_up).await.unwrap();
    link.block(false);
    assert_eq!((consumer.check_t(&cluster).await, consumer.events), (vec![], 40));
}
