//! Every version that a watch vouches for is one that the source had, and no event goes missing unsaid.

use serde_json::Value;
use watchd_proto::Lsn;

use super::bench::{ALL, Bench, LISTED, Plan, run};
use super::case::PLAIN;
use super::partitions::{ATTACH, PARTITIONED};
use super::subject::Subject;
use crate::support::{Consumer, major};

/// Its steps are transactions, and each also writes another table, so that the stream has commits there.
struct Story {
    schema: &'static str,
    create: &'static str,
    steps: Vec<String>,
}

fn story(schema: &'static str, create: &'static str, steps: &[&str]) -> Story {
    Story { schema, create, steps: steps.iter().map(ToString::to_string).collect() }
}

async fn end_of_wal(subject: &Subject) -> Lsn {
    let query = "SELECT pg_current_wal_insert_lsn()::text";
    subject.sql.query_one(query, &[]).await.unwrap().get::<_, &str>(0).parse().unwrap()
}

async fn watch(bench: &Bench, tables: &[&str], after: Option<&str>) -> Vec<Value> {
    let mut command = [&["watch", "--text", "--until", "now"], tables].concat();
    command.extend(after.into_iter().flat_map(|cursor| ["--after", cursor]));
    bench.cluster.lines(&command).await.unwrap()
}

fn version_of(line: &Value) -> Lsn {
    line["version"].as_str().unwrap().parse::<watchd_sdk::Version>().unwrap().lsn
}

/// The first step makes the rows differ from what the stream shows, and the last makes them agree again.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn no_progress_falls_where_ddl_was_hidden_or_undone() {
    let mut stories = vec![
        story(
            "hidden",
            PLAIN,
            &[
                "ALTER TABLE t ALTER v TYPE text USING upper(v)",
                "UPDATE t SET v = 'x' WHERE id < 9",
                "UPDATE t SET v = 'y'",
            ],
        ),
        story(
            "renamed",
            PLAIN,
            &["ALTER TABLE t RENAME v TO w", "", "ALTER TABLE t RENAME w TO v"],
        ),
    ];
    let visit = [ATTACH, "UPDATE t SET v = 'x' WHERE id = 1", "DROP TABLE spare"];
    stories.extend((major() >= 15).then(|| story("visited", PARTITIONED, &visit)));
    let mut bench = Bench::start(&Plan::publishing(LISTED).on_three_nodes()).await;
    let mut begun = Vec::new();
    for Story { schema, create, .. } in &stories {
        let create = format!("{create}; ALTER PUBLICATION watchd ADD TABLE t");
        let subject = Subject::create(&bench, schema, &create).await;
        let lines = watch(&bench, &[&format!("{schema}.t"), "bystander"], None).await;
        begun.push((subject, lines.last().unwrap()["cursor"].as_str().unwrap().to_owned()));
    }

    bench.stop().await;
    let mut wrong = Vec::new();
    for (Story { steps, .. }, (subject, _)) in stories.iter().zip(&begun) {
        let mut ends = Vec::new();
        for step in steps {
            subject.run(&format!("{step}; INSERT INTO public.bystander DEFAULT VALUES")).await;
            ends.push(end_of_wal(subject).await);
            // Enough that the stream comes in many batches.
            subject.run("INSERT INTO public.bystander SELECT FROM generate_series(1, 20000)").await;
        }
        wrong.push(ends[0]..ends[ends.len() - 1]);
    }
    bench.resume();

    for ((Story { schema, .. }, (subject, cursor)), wrong) in
        stories.iter().zip(&mut begun).zip(wrong)
    {
        // The second time from the nodes' logs, under a reader that never saw the DDL.
        for restarts in [false, *schema == "hidden"] {
            if restarts {
                bench.stop().await;
                bench.resume();
            }
            let lines = watch(&bench, &[&format!("{schema}.t"), "bystander"], Some(cursor)).await;
            assert!(
                lines.iter().all(|line| line["type"] != "resync"),
                "{schema}: a needless resync"
            );
            let progress = lines.iter().filter(|line| line["type"] == "progress").map(version_of);
            let vouched = Vec::from_iter(progress.filter(|lsn| wrong.contains(lsn)));
            assert_eq!(vouched, [], "{schema}: the copy was wrong in {wrong:?}");
        }
        if *schema != "hidden" {
            subject.assert_no_resync(&bench).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn progress_never_passes_silent_ddl_beside_a_write() {
    let bench = Bench::start(&Plan::publishing(ALL)).await;
    let changes = [
        ("defaulted", PLAIN, "ALTER TABLE t ADD w int DEFAULT 1"),
        ("rewritten", PLAIN, "ALTER TABLE t ALTER v TYPE text USING upper(v)"),
        ("detached", PARTITIONED, "ALTER TABLE t DETACH PARTITION low"),
    ];
    for (schema, create, ddl) in changes {
        let subject = Subject::create(&bench, schema, create).await;
        let mut watch = bench.client.watch([format!("{schema}.t").as_str()]).unwrap();
        while !matches!(watch.next().await.unwrap(), watchd_sdk::Signal::Progress(_)) {}
        // So that the catalog has only just been read.
        bench.client.barrier().await.unwrap();
        subject.run(&format!("{ddl}; INSERT INTO public.bystander DEFAULT VALUES")).await;
        let committed = end_of_wal(&subject).await;
        loop {
            match watch.next().await.unwrap() {
                watchd_sdk::Signal::Progress(cursor) => {
                    assert!(cursor.version().lsn < committed, "{ddl}")
                }
                watchd_sdk::Signal::Resync(..) => break,
                _ => {}
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_is_out_once_its_concurrent_detach_has_begun() {
    let bench = Bench::start(&Plan::publishing(ALL)).await;
    let create = format!("{PARTITIONED}; DELETE FROM low");
    let mut subject = Subject::create(&bench, "s", &create).await;
    let reader = bench.session("s").await;
    run(&reader, "BEGIN; SELECT FROM t").await;
    subject.run("SET statement_timeout = '300ms'").await;
    let detach = subject.sql.batch_execute("ALTER TABLE t DETACH PARTITION low CONCURRENTLY").await;
    assert!(detach.is_err(), "it was to time out");
    run(&reader, "COMMIT").await;
    subject.run("RESET statement_timeout; INSERT INTO low VALUES (1, 'outside')").await;
    subject.assert_equal(&bench).await;
    let mut own = Consumer::default();
    own.catch_up(&bench.cluster, "s.low").await;
    assert_eq!(own.rows().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_insert_before_its_partition_moves_is_never_the_new_tables() {
    let mut bench = Bench::start(&Plan::publishing(if major() >= 15 { LISTED } else { ALL })).await;
    let publish = if major() >= 15 { "ALTER PUBLICATION watchd ADD TABLE t, u" } else { "" };
    let create = format!(
        "{PARTITIONED}; CREATE TABLE u (LIKE t INCLUDING ALL) PARTITION BY RANGE (id);
         CREATE TABLE moving PARTITION OF u DEFAULT; {publish}"
    );
    let mut subject = Subject::create(&bench, "s", &create).await;
    bench.stop().await;
    let mover = bench.session("s").await;
    run(&mover, "BEGIN; SELECT pg_current_xact_id()").await;
    subject.run("INSERT INTO u VALUES (200)").await;
    let moves = "ALTER TABLE u DETACH PARTITION moving;
                 ALTER TABLE t ATTACH PARTITION moving FOR VALUES FROM (200) TO (300); COMMIT";
    run(&mover, moves).await;
    bench.resume();
    subject.assert_resync(&bench, "schema_changed").await;
}
