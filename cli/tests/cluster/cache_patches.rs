//! A view and each kind of cache group, through alters, repairs and a table's absence.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde::Deserialize;
use tokio::sync::Barrier;
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_sdk::{
    BoxError, Change, Client, Derive, Error, Event, Fresh, Group, Loaded, Options, Record, Rows,
    View,
};

use crate::support::*;

/// Forty rows, and so four ranges.
const STOCK: &str = "
    CREATE TABLE stock (id int PRIMARY KEY, n int);
    INSERT INTO stock SELECT id, id FROM generate_series(1, 40) id;
    CREATE TABLE unrelated (id int);
    CREATE PUBLICATION watchd FOR TABLE stock";

#[derive(Deserialize)]
struct Item {
    id: i32,
    n: i64,
}

fn total(rows: &Rows<Item>) -> i64 {
    rows.iter().map(|item| item.n).sum()
}

/// It is wrong if a row comes twice, or an event does not follow from those before.
#[derive(Clone, Default)]
struct Total(i64);

impl Derive for Total {
    const OLD_ROWS: bool = true;

    fn row(&mut self, record: &Record) -> Result<(), BoxError> {
        self.0 += record.row.decode::<Item>()?.n;
        Ok(())
    }

    fn event(&mut self, event: &Event) -> Result<(), BoxError> {
        if let Some(old) = &event.old {
            self.0 -= old.decode::<Item>()?.n;
        }
        match &event.change {
            Change::Insert(record) | Change::Update(record) => self.row(record),
            _ => Ok(()),
        }
    }
}

struct Caches {
    /// Of the view and the group of rows, which take no snapshot while they can be patched.
    warm_client: Client,
    view: View<Rows<Item>>,
    rows: Group<Rows<Item>>,
    derived: Group<Total>,
    look_aside: Group<i64>,
    fills: Arc<AtomicUsize>,
}

impl Caches {
    async fn start(cluster: &Cluster) -> Self {
        let warm_client = cluster.client().await.unwrap();
        let client = cluster.client().await.unwrap();
        let fills = Arc::new(AtomicUsize::new(0));
        let counted = fills.clone();
        let loader = move |rows: &Rows<Item>| {
            counted.fetch_add(1, Ordering::Relaxed);
            total(rows)
        };
        let (view, rows, derived, look_aside) = tokio::try_join!(
            warm_client.view("stock"),
            warm_client.group("rows").table("stock").advertise("a").join(),
            client.group("derived").derived(["stock"]).advertise("a").join(),
            client.group("aside").table("stock").look_aside(loader).advertise("a").join(),
        )
        .unwrap();
        tokio::try_join!(rows.ready(), derived.ready(), look_aside.ready()).unwrap();
        Self { warm_client, view, rows, derived, look_aside, fills }
    }

    /// What the view and each group have under `id`.
    async fn read(&self, id: i32, fresh: Fresh) -> [Result<i64, Error>; 4] {
        let of_id = |rows: Rows<Item>| rows.iter().filter(|it| it.id == id).map(|it| it.n).sum();
        let (view, rows, derived, look_aside) = tokio::join!(
            self.view.read(fresh),
            self.rows.read(id, fresh, total),
            self.derived.read(id, fresh, |total| total.0),
            self.look_aside.read(id, fresh, |total| *total),
        );
        let [rows, derived, look_aside] = [rows, derived, look_aside].map(|it| Ok(it?.value));
        [view.map(|answer| of_id(answer.value)), rows, derived, look_aside]
    }

    /// Checks every key against the source, and returns how many the look-aside cache had to fill.
    /// Only a read that comes too early may fail.
    async fn check(&self, cluster: &Cluster, step: &str) -> usize {
        let sql = cluster.postgres.client().await.unwrap();
        let source = sql.query("SELECT id::int, n::bigint FROM stock", &[]).await.unwrap();
        let source: BTreeMap<i32, i64> =
            source.iter().map(|row| (row.get(0), row.get(1))).collect();
        let check = async |id: i32| {
            let answered = async || {
                let answers = self.read(id, Fresh::Linearizable).await;
                (!answers.iter().any(|it| matches!(it, Err(Error::Stale(_))))).then_some(answers)
            };
            let answers = eventually(step, answered).await.unwrap().map(|it| it.expect(step));
            assert_eq!(answers, [source.get(&id).copied().unwrap_or(0); 4], "{id} after {step}");
        };
        futures::future::join_all((1..=41).map(check)).await;
        self.fills.swap(0, Ordering::Relaxed)
    }

    fn assert_warm(&self) {
        assert_eq!(resyncs(&self.warm_client), NO_RESYNC);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn they_stay_warm_through_alters_repairs_and_a_new_history() {
    let mut cluster = cluster_with(STOCK).await;
    let caches = Caches::start(&cluster).await;
    assert_eq!(caches.check(&cluster, "the start").await, 41);
    for (step, fills) in [
        ("UPDATE stock SET n = 0 WHERE id = 1; DELETE FROM stock WHERE id = 2", 2),
        ("ALTER TABLE stock ADD spare int NOT NULL DEFAULT 7", 41),
        ("UPDATE stock SET spare = 9 WHERE id = 3", 1),
        ("ALTER TABLE stock DROP n; ALTER TABLE stock RENAME spare TO n", 41),
        ("ALTER TABLE stock ALTER n TYPE int USING n + (id > 35)::int", 5),
        ("ALTER TABLE stock ALTER id TYPE bigint, ALTER n TYPE bigint", 0),
    ] {
        cluster.sql(step).await.unwrap();
        assert_eq!(caches.check(&cluster, step).await, fills, "{step}");
        caches.assert_warm();
    }

    let before = caches.view.read(Fresh::Any).await.unwrap().version;
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    let sql = cluster.postgres.client().await.unwrap();
    let drop_slot = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots";
    eventually("the slot is dropped", async || sql.batch_execute(drop_slot).await.ok())
        .await
        .unwrap();
    let unseen = "UPDATE stock SET n = 50 WHERE id = 5; DELETE FROM stock WHERE id = 25;
        INSERT INTO stock VALUES (41, 1)";
    cluster.sql(unseen).await.unwrap();
    cluster.start_members().unwrap();
    let fills = caches.check(&cluster, "the slot's loss").await;
    assert!((3..10).contains(&fills), "{fills}");
    caches.assert_warm();
    let crossed = caches.view.changed(before).await.unwrap().version;
    assert_eq!(crossed.partial_cmp(&before), None);
    let kept = caches.look_aside.read(1, Fresh::Any, |_| ()).await.unwrap().version;
    assert!(kept.partial_cmp(&crossed).is_some(), "an entry that was kept is of the new history");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn they_answer_while_a_repair_waits_and_outlive_their_table() {
    let cluster = cluster_with(STOCK).await;
    let caches = Caches::start(&cluster).await;
    let options = Options::default().read_timeout(Duration::from_secs(1));
    let impatient = options.connect(&cluster.endpoints()).await.unwrap();
    let early = impatient.view::<Item>("stock").await.unwrap();

    let open = cluster.postgres.client().await.unwrap();
    open.batch_execute("BEGIN; INSERT INTO unrelated VALUES (1)").await.unwrap();
    let pid = &select(&open, "SELECT pg_backend_pid() AS pid").await[0]["pid"];
    let wait = format!("pid {}", pid.as_str().unwrap());
    cluster.sql("ALTER TABLE stock ALTER n TYPE bigint USING n * 2").await.unwrap();
    let names_the_wait = async |view: &View<Rows<Item>>| {
        let error = view.read(Fresh::Linearizable).await.err().expect("the repair must wait");
        assert!(matches!(error, Error::Stale(_)), "{error}");
        error.to_string().contains(&wait).then_some(())
    };
    eventually("a fresh read names the wait", async || names_the_wait(&early).await).await.unwrap();
    assert_eq!(caches.read(7, Fresh::Any).await.map(Result::unwrap), [7; 4]);
    let late = impatient.view::<Item>("stock").await.unwrap();
    assert_eq!(total(&late.read(Fresh::Any).await.unwrap().value), 820);
    eventually("so does one of a new view", async || names_the_wait(&late).await).await.unwrap();
    open.batch_execute("COMMIT").await.unwrap();
    caches.check(&cluster, "the repair").await;
    caches.assert_warm();

    cluster.sql("ALTER PUBLICATION watchd DROP TABLE stock").await.unwrap();
    let is_missed = async || {
        let answers = caches.read(7, Fresh::Linearizable).await;
        answers.iter().all(|it| matches!(it, Err(Error::Table { .. }))).then_some(())
    };
    eventually("the table is missed", is_missed).await.unwrap();
    assert_eq!(caches.read(7, Fresh::Any).await.map(Result::unwrap), [14; 4]);
    for step in [
        "UPDATE stock SET n = -n; ALTER PUBLICATION watchd ADD TABLE stock",
        "CREATE TABLE copy (LIKE stock INCLUDING ALL); INSERT INTO copy SELECT id + 1, n FROM stock;
         ALTER PUBLICATION watchd ADD TABLE copy;
         ALTER TABLE stock RENAME TO retired; ALTER TABLE copy RENAME TO stock",
        "UPDATE stock SET n = n + 1",
    ] {
        cluster.sql(step).await.unwrap();
        caches.check(&cluster, step).await;
    }
}

/// The update leaves the repair nothing to mend, so the cache is told of no rewrite.
#[tokio::test(flavor = "multi_thread")]
async fn a_fill_from_before_a_rewrite_never_answers_for_a_version_after_it() {
    let layout = Layout { nodes: 1, ..Layout::default() };
    let cluster = settled(postgres_with(&[], STOCK).await, layout).await;
    let sql = Arc::new(cluster.postgres.client().await.unwrap());
    let gate = Arc::new(Barrier::new(2));
    let loaders_gate = gate.clone();
    let loader = move |_: Vec<String>| {
        let sql = sql.clone();
        let gate = loaders_gate.clone();
        async move {
            let query = "SELECT n, pg_current_snapshot()::text FROM stock WHERE id = 1";
            let row = sql.query_one(query, &[]).await?;
            let n: i32 = row.get(0);
            if n == 1 {
                gate.wait().await;
                gate.wait().await;
            }
            Ok::<_, BoxError>(Loaded { value: n, bytes: 4, snapshot: row.get(1) })
        }
    };
    let options = Options::default().read_timeout(watchd_jepsen::DEADLINE);
    let client = options.connect(&cluster.endpoints()).await.unwrap();
    let group = client.group("aside").look_aside_sql(["stock"], loader);
    let group = group.advertise("a").join().await.unwrap();
    group.ready().await.unwrap();

    let migrate = async {
        gate.wait().await;
        cluster.nodes[0].signal(Signal::STOP).unwrap();
        cluster.sql("ALTER TABLE stock ALTER n TYPE int USING n + 100").await.unwrap();
        cluster.sql("UPDATE stock SET n = 7").await.unwrap();
        cluster.nodes[0].signal(Signal::CONT).unwrap();
        gate.wait().await;
    };
    let (answer, ()) = tokio::join!(group.read(1, Fresh::Any, |n| *n), migrate);
    assert_eq!(answer.unwrap().value, 7);
    let quiet = async || cluster.nodes[0].log().contains("differences=0").then_some(());
    eventually("a repair with no differences", quiet).await.unwrap();
}
