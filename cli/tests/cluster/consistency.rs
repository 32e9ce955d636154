//! Consistent, Complete and Fresh, across nodes and under load.

use std::collections::{BTreeSet, HashMap};
use std::process::Stdio;

use serde::Deserialize;
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_sdk::{Change, Error, Fresh, Selection, Signal};

use crate::support::*;

#[derive(Deserialize)]
struct Account {
    aid: i32,
    abalance: i64,
}

#[derive(Deserialize)]
struct Teller {
    tid: i32,
    tbalance: i64,
}

#[derive(Deserialize)]
struct Branch {
    bid: i32,
    bbalance: i64,
}

const BANK: [&str; 3] = ["pgbench_accounts", "pgbench_tellers", "pgbench_branches"];

/// Folds the raw stream, so that no progress is passed over. Returns how many had a new total.
async fn check_totals_at_every_progress(cluster: &Cluster, wanted: usize) -> usize {
    let mut watch = cluster.client().await.unwrap().watch(BANK).unwrap();
    let mut balances = HashMap::new();
    let mut totals = [0i64; 3];
    let mut seen = BTreeSet::new();
    while seen.len() < wanted {
        let record = match watch.next().await.unwrap() {
            Signal::Row(record) => record,
            Signal::Event(event) => match event.change {
                Change::Update(record) => record,
                other => panic!("{other:?}"),
            },
            Signal::Progress(cursor) => {
                assert_eq!(totals, [totals[0]; 3], "at {}", cursor.version());
                seen.insert(totals[0]);
                continue;
            }
            Signal::Resync(_, cause) => {
                assert_eq!(cause.reason, "initial");
                continue;
            }
            _ => continue,
        };
        let table = record.table.index();
        let balance: i64 =
            record.row.text(["abalance", "tbalance", "bbalance"][table]).unwrap().parse().unwrap();
        totals[table] +=
            balance - balances.insert((table, record.encoded_key().to_vec()), balance).unwrap_or(0);
    }
    balances.len()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn under_pgbench_three_tables_on_three_nodes_always_have_one_total() {
    let postgres = postgres_with(&[], "").await;
    let pgbench = |arguments: &[&str]| {
        let mut command = tokio::process::Command::from(postgres.command("pgbench"));
        command.args(arguments).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        command
    };
    assert!(pgbench(&["--initialize"]).status().await.unwrap().success());
    let sql = postgres.client().await.unwrap();
    sql.batch_execute(&format!("CREATE PUBLICATION watchd FOR TABLE {}", BANK.join(", ")))
        .await
        .unwrap();
    // Started first, so that the seeds are taken in mid-run too.
    let mut load =
        pgbench(&["--no-vacuum", "--client=4", "--rate=200", "--time=300"]).spawn().unwrap();
    let cluster = settled(postgres, Layout { coordinators: 3, ..Layout::default() }).await;
    let status = cluster.status().await.unwrap();
    let ranges = status["tables"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|table| table["ranges"].as_array().unwrap());
    assert_eq!(
        ranges.map(|range| range["owner"].as_str().unwrap()).collect::<BTreeSet<_>>().len(),
        3
    );

    let client = cluster.client().await.unwrap();
    let view = client.view_of::<(Account, Teller, Branch)>(BANK).await.unwrap();
    let check_view = async {
        let mut bank = view.read(Fresh::Any).await.unwrap();
        let mut seen = BTreeSet::new();
        while seen.len() < 30 {
            let (accounts, tellers, branches) = &bank.value;
            let total: i64 = accounts.iter().map(|account| account.abalance).sum();
            assert_eq!(total, tellers.iter().map(|teller| teller.tbalance).sum::<i64>());
            assert_eq!(total, branches.iter().map(|branch| branch.bbalance).sum::<i64>());
            seen.insert(total);
            let next = view.changed(bank.version).await.unwrap();
            assert!(next.version > bank.version);
            bank = next;
        }
    };
    let ((), rows) = tokio::join!(check_view, check_totals_at_every_progress(&cluster, 500));
    assert_eq!(rows, 100_011);

    load.kill().await.unwrap();
    let writers = "SELECT FROM pg_stat_activity WHERE application_name = 'pgbench'";
    eventually("pgbench has gone", async || {
        sql.query(writers, &[]).await.unwrap().is_empty().then_some(())
    })
    .await
    .unwrap();
    let (accounts, tellers, branches) = view.read(Fresh::Linearizable).await.unwrap().value;
    let held: [Vec<(i32, i64)>; 3] = [
        accounts.iter().map(|row| (row.aid, row.abalance)).collect(),
        tellers.iter().map(|row| (row.tid, row.tbalance)).collect(),
        branches.iter().map(|row| (row.bid, row.bbalance)).collect(),
    ];
    for ((held, table), initial) in held.iter().zip(BANK).zip(['a', 't', 'b']) {
        let query = format!("SELECT {initial}id, {initial}balance::int8 FROM {table} ORDER BY 1");
        let source: Vec<(i32, i64)> = sql
            .query(&query, &[])
            .await
            .unwrap()
            .iter()
            .map(|row| (row.get(0), row.get(1)))
            .collect();
        assert!(*held == source, "{table} differs from the source");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_across_nodes_is_of_one_version() {
    let cluster = cluster_with(&format!("{TABLE_T}; UPDATE t SET v = '0'")).await;
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    sql.batch_execute("SET synchronous_commit = off").await.unwrap();
    // A bounded burst for each scan, so that a busy machine never lets the writer outrun the nodes.
    let write = async || {
        for _ in 0..25 {
            sql.batch_execute("UPDATE t SET v = (v::int + 1)::text").await.unwrap();
        }
    };
    let scan = async || {
        let mut scan = client.scan("t").await.unwrap();
        let mut values = Vec::new();
        while let Some(row) = scan.next().await.unwrap() {
            values.push(row.text("v").unwrap().to_owned());
        }
        values
    };
    let mut seen = BTreeSet::new();
    while seen.len() < 40 {
        let ((), values) = tokio::join!(write(), scan());
        assert_eq!(values, vec![values[0].clone(); 40]);
        seen.extend(values);
    }
}

#[derive(Debug, Deserialize)]
struct Text {
    v: String,
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_after_a_barrier_sees_a_commit_that_is_not_flushed_yet() {
    let settings = [("synchronous_commit", "off"), ("wal_writer_delay", "10s")];
    let cluster = settled(postgres_with(&settings, TABLE_T).await, Layout::default()).await;
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let view = client.view::<Text>("t").await.unwrap();
    for round in 0..12 {
        let value = format!("round {round}");
        sql.execute("UPDATE t SET v = $1 WHERE id = 7", &[&value]).await.unwrap();
        let fresh =
            [Fresh::Linearizable, Fresh::Within(std::time::Duration::ZERO)].get(round % 3).copied();
        let fresh = if let Some(fresh) = fresh {
            fresh
        } else {
            Fresh::AtLeast(client.barrier().await.unwrap())
        };
        assert_eq!(view.read(fresh).await.unwrap().value.get(7).unwrap().unwrap().v, value);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_refuses_what_it_cannot_prove_or_does_not_hold() {
    let mut cluster = cluster_with(TABLE_T).await;
    let options = watchd_sdk::Options::default().read_timeout(std::time::Duration::from_secs(2));
    let client = options.connect(&cluster.endpoints()).await.unwrap();
    let view = client.view::<Text>(Selection::table("t").end(10)).await.unwrap();
    assert!(matches!(view.read(Fresh::Any).await.unwrap().value.get(20), Err(Error::Invalid(_))));

    cluster.sql("UPDATE t SET v = NULL WHERE id = 3").await.unwrap();
    let Err(Error::Row(unfit)) = view.read(Fresh::Linearizable).await else {
        panic!("the row was skipped")
    };
    assert!(unfit.to_string().contains('3') && unfit.to_string().contains("\"v\""), "{unfit}");
    cluster.sql("DELETE FROM t WHERE id = 3").await.unwrap();
    assert_eq!(view.read(Fresh::Linearizable).await.unwrap().value.iter().count(), 8);

    cluster.postgres.stop().await.unwrap();
    let Err(Error::Stale(why)) = view.read(Fresh::Linearizable).await else {
        panic!("an unproved read was served")
    };
    assert!(why.contains("public.t"), "{why}");
    assert_eq!(view.read(Fresh::Any).await.unwrap().value.iter().count(), 8);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_range_advances_and_the_slot_follows_it() {
    let cluster = cluster_with(&format!("{TABLE_T}; CREATE TABLE unpublished (n int)")).await;
    let sql = cluster.postgres.client().await.unwrap();
    let mut watch = cluster.client().await.unwrap().watch([Selection::table("t").end(3)]).unwrap();
    for write in [
        "INSERT INTO unpublished SELECT generate_series(1, 1000)",
        "CREATE DATABASE other",
        "UPDATE t SET v = 'x' WHERE id > 5",
    ] {
        sql.batch_execute(write).await.unwrap();
        let written: String =
            sql.query_one("SELECT pg_current_wal_flush_lsn()::text", &[]).await.unwrap().get(0);
        let progress = async {
            loop {
                match watch.next().await.unwrap() {
                    Signal::Progress(cursor)
                        if cursor.version().lsn >= written.parse().unwrap() =>
                    {
                        break;
                    }
                    Signal::Event(event) => panic!("{event:?}"),
                    _ => {}
                }
            }
        };
        tokio::time::timeout(watchd_jepsen::DEADLINE, progress).await.unwrap();
        let followed = format!(
            "SELECT FROM pg_replication_slots WHERE confirmed_flush_lsn >= '{written}' AND NOT temporary"
        );
        eventually("the slot follows", async || sql.query_opt(&followed, &[]).await.unwrap())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_barrier_meets_silent_ddl_however_quiet_the_source_has_been() {
    let setup = "CREATE TYPE mood AS ENUM ('m0'); CREATE TABLE t (id int PRIMARY KEY, v mood);
                 INSERT INTO t VALUES (1, 'm0'); CREATE PUBLICATION watchd FOR TABLE t";
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = settled(postgres_with(&[], setup).await, layout).await;
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    // The second begins before the barriers, and so has a lower transaction id than theirs.
    for (round, early, late) in
        [(1, "", "RENAME"), (2, "BEGIN; SELECT txid_current()", "RENAME; COMMIT")]
    {
        sql.batch_execute(early).await.unwrap();
        for _ in 0..5 {
            client.barrier().await.unwrap();
        }
        let rename = format!("ALTER TYPE mood RENAME VALUE 'm{}' TO 'm{round}'", round - 1);
        sql.batch_execute(&late.replace("RENAME", &rename)).await.unwrap();
        let row = client.get("t", 1).await.unwrap().value.unwrap();
        assert_eq!(row.text("v"), Some(&*format!("m{round}")));
    }
}
