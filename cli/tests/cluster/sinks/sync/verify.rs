//! `watchd verify --into`.

use std::sync::atomic::{AtomicBool, Ordering};

use watchd_jepsen::{Cluster, eventually};

use super::{Copy, FileCopy, catch_up, is_equal, refused, small_cluster, spawn};

const TABLES: &str = r"
    CREATE TABLE t (id int PRIMARY KEY, n numeric, v text);
    INSERT INTO t SELECT id, 1.50, 'v' || id FROM generate_series(1, 400) id;
    CREATE TABLE kinds (id int PRIMARY KEY, yes bool, b bytea, f float8, c char(3), at timestamptz);
    INSERT INTO kinds VALUES (1, true, '\x00ff', 1e300, 'x', now()), (2, false, '', 'NaN', NULL, NULL);
    CREATE PUBLICATION watchd FOR ALL TABLES";

/// Whether it passed, and all that it printed.
async fn verify(cluster: &Cluster, arguments: &str) -> (bool, String) {
    let line = format!("verify {arguments}");
    let output = cluster.run(&Vec::from_iter(line.split(' '))).await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_verdict((passed, printed): (bool, String), expected: bool, words: &[&str]) {
    assert_eq!(passed, expected, "{printed}");
    words.iter().for_each(|word| assert!(printed.contains(word), "{word:?} is not in: {printed}"));
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn it_finds_each_difference_and_no_other_while_writes_go_on() {
    let cluster = small_cluster(TABLES, 1).await;
    let copy = Copy::new(&cluster, "copy", "t kinds --sharded", "").await;
    let file = FileCopy::new(&cluster, "copy", "t kinds", "");
    let targets =
        [format!("--into {}", copy.url), format!("--into sqlite:{}", file.path.display())];
    refused(&cluster, &format!("verify {}", targets[1]), &["no `watchd sync` has written"]).await;
    let mut running = [spawn(&cluster, &copy.line), spawn(&cluster, &file.line)];
    for target in &targets {
        let passes = async || verify(&cluster, target).await.0.then_some(());
        eventually("the first copy is made", passes).await.unwrap();
    }

    let is_done = AtomicBool::new(false);
    let write = async {
        let source = cluster.postgres.client().await.unwrap();
        let churn = "UPDATE t SET n = n + 1 WHERE id % 40 = 0; DELETE FROM t WHERE id = (SELECT max(id) FROM t) - 1 AND id > 400;
            INSERT INTO t SELECT max(id) + 1 FROM t; SELECT pg_sleep(0.01)";
        while !is_done.load(Ordering::SeqCst) {
            source.batch_execute(churn).await.unwrap();
        }
    };
    let check = async {
        for target in &targets {
            let equal = [
                "public.t in the target: equal",
                "public.kinds in the target: equal",
                "public.t: equal",
            ];
            assert_verdict(verify(&cluster, target).await, true, &equal);
        }
        let damage = "UPDATE t SET v = 'other' WHERE id = 7; UPDATE t SET id = -8 WHERE id = 8";
        copy.run(damage).await;
        file.run(damage);
        for target in &targets {
            let found = [
                "DIFFERENT in 3 rows",
                r#"key ["7"] has other values in v"#,
                r#"key ["8"] is missing"#,
                r#"key ["-8"] is not in the source"#,
                "public.kinds in the target: equal",
                "--rebuild",
            ];
            assert_verdict(verify(&cluster, target).await, false, &found);
        }
        assert_verdict(
            verify(&cluster, &format!("kinds {}", targets[0])).await,
            true,
            &["(2 rows)"],
        );
        is_done.store(true, Ordering::SeqCst);
    };
    tokio::join!(write, check);

    // A sync that has stopped is right until the source changes.
    for instance in &mut running {
        instance.kill().await.unwrap();
    }
    let mapping = cluster.root().join("mapping.toml");
    std::fs::write(
        &mapping,
        "[tables.t]\ninto = 'u'\nrename = { v = 'w' }\ncompute = { luck = 'random()' }",
    )
    .unwrap();
    let mapped = format!("{} --mapping {}", targets[0], mapping.display());
    catch_up(&cluster, &format!("sync t kinds --rebuild {mapped}")).await;
    assert!(is_equal(&cluster, &copy.sql, "kinds").await);
    refused(&cluster, &format!("verify {}", targets[0]), &["another mapping", "--mapping"]).await;
    assert_verdict(
        verify(&cluster, &mapped).await,
        true,
        &["public.u in the target: equal", "computed: luck"],
    );
    cluster.sql("UPDATE t SET v = 'later' WHERE id = 1").await.unwrap();
    let behind = [r#"key ["1"] has other values in w"#, "is behind"];
    assert_verdict(verify(&cluster, &format!("{mapped} --timeout 3s")).await, false, &behind);
}
