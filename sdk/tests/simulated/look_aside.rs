use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;
use tokio::sync::{mpsc, oneshot};
use watchd_sdk::{BoxError, Loaded};

use super::*;

async fn get(group: &Group<u32>, tenant: i32, fresh: Fresh) -> Result<Answer<u32>, Error> {
    group.read(tenant, fresh, |cents| *cents).await
}

async fn by_nodes(source: &Source, capacity: u64) -> (Group<u32>, impl Fn() -> usize + use<>) {
    let loads = Arc::new(AtomicUsize::new(0));
    let counted = loads.clone();
    let loader = move |rows: &Rows<Price>| {
        counted.fetch_add(1, Ordering::Relaxed);
        total(rows)
    };
    let group = ready(
        builder(source).await.table::<Price>("prices").look_aside(loader).capacity(capacity),
        "a",
    )
    .await;
    (group, move || loads.load(Ordering::Relaxed))
}

/// The test plays the database: it answers each query when it chooses.
struct Queries(mpsc::UnboundedReceiver<oneshot::Sender<Loaded<u32>>>);

impl Queries {
    /// Takes a snapshot now, and sends the result when the returned closure is called.
    async fn run(&mut self, source: &Source, value: u32) -> impl FnOnce() + use<> {
        let reply = self.0.recv().await.unwrap();
        let snapshot = source.sql_snapshot();
        move || _ = reply.send(Loaded { value, bytes: 4, snapshot })
    }
}

async fn by_sql(source: &Source, address: &str) -> (Group<u32>, Queries) {
    let (builder, queries) = sql_builder(source, &["prices"]).await;
    (ready(builder, address).await, queries)
}

async fn sql_builder(source: &Source, tables: &[&str]) -> (GroupBuilder<u32>, Queries) {
    let (sender, queries) = mpsc::unbounded_channel();
    let loader = move |_| {
        let (reply, result) = oneshot::channel();
        sender.send(reply).unwrap();
        async { Ok::<_, BoxError>(result.await?) }
    };
    (builder(source).await.look_aside_sql(tables.iter().copied(), loader), Queries(queries))
}

#[tokio::test(start_paused = true)]
async fn misses_share_one_fill_that_lasts_until_its_key_changes_or_a_resync() {
    let source = source();
    let (group, loads) = by_nodes(&source, 1 << 20).await;
    let answers = join_all((0..50).map(|_| get(&group, 1, Fresh::Any))).await;
    assert!(answers.iter().all(|answer| answer.as_ref().unwrap().value == 100));
    let elsewhere = set(&source, 9, 900);
    assert_eq!((get(&group, 1, Fresh::AtLeast(elsewhere)).await.unwrap().value, loads()), (100, 1));

    let written = set(&source, 1, 200);
    assert_eq!((get(&group, 1, Fresh::AtLeast(written)).await.unwrap().value, loads()), (200, 2));
    set(&source, 1, 300);
    source.resync("prices");
    assert_eq!((get(&group, 1, Fresh::Linearizable).await.unwrap().value, loads()), (300, 3));
}

#[tokio::test(start_paused = true)]
async fn it_keeps_no_more_than_its_capacity() {
    let source = source();
    let (group, loads) = by_nodes(&source, 1400).await;
    for tenant in (100..200).chain(100..200) {
        assert_eq!(get(&group, tenant, Fresh::Any).await.unwrap().value, 0);
    }
    assert!(loads() >= 190, "{}", loads());
}

#[tokio::test(start_paused = true)]
async fn a_fill_that_raced_a_commit_is_dated_before_it_and_is_not_kept() {
    let source = source();
    let (group, mut queries) = by_sql(&source, "a").await;
    let race = async {
        let stale = queries.run(&source, 100).await;
        let written = set(&source, 1, 200);
        source.advance(SECOND).await;
        // This read joins the fill, and must not take its result.
        let second = async {
            stale();
            (queries.run(&source, 200).await)();
        };
        (written, tokio::join!(get(&group, 1, Fresh::AtLeast(written)), second).0)
    };
    let (first, (written, second)) = tokio::join!(get(&group, 1, Fresh::Any), race);
    let first = first.unwrap();
    assert!(first.value == 100 && first.version < written);
    assert_eq!(second.unwrap().value, 200);
    assert_eq!(get(&group, 1, Fresh::Linearizable).await.unwrap().value, 200);
}

#[tokio::test(start_paused = true)]
async fn a_query_that_is_ahead_of_the_watch_is_not_served_until_the_watch_has_caught_up() {
    let source = source();
    let (group, mut queries) = by_sql(&source, "a").await;
    let ahead = async {
        let reply = queries.0.recv().await.unwrap();
        source.stall();
        let written = set(&source, 1, 200);
        _ = reply.send(Loaded { value: 200, bytes: 4, snapshot: source.sql_snapshot() });
        written
    };
    let (early, written) = tokio::join!(get(&group, 1, Fresh::Any), ahead);
    assert!(matches!(early, Err(Error::Stale(_))));
    source.resume();
    let answer = get(&group, 1, Fresh::Any).await.unwrap();
    assert!(answer.value == 200 && answer.version >= written);
}

#[tokio::test(start_paused = true)]
async fn a_fill_that_raced_a_handoff_is_dropped() {
    let source = source();
    let (a, mut queries) = by_sql(&source, "a").await;
    let _b = by_sql(&source, "b").await;
    let race = async {
        let stale = queries.run(&source, 100).await;
        source.move_range("g", 1, "b").await;
        set(&source, 1, 200);
        source.move_range("g", 1, "a").await;
        stale();
    };
    let (lost, ()) = tokio::join!(get(&a, 1, Fresh::Any), race);
    assert!(matches!(lost, Err(Error::NotOwner { .. })));
    let (regained, ()) =
        tokio::join!(get(&a, 1, Fresh::Any), async { (queries.run(&source, 200).await)() });
    assert_eq!(regained.unwrap().value, 200);
}

#[tokio::test(start_paused = true)]
async fn a_loaders_failure_is_the_reads_and_is_not_kept() {
    let source = source();
    let (group, mut queries) = by_sql(&source, "a").await;
    for (snapshot, cause) in
        [(None, "the loader failed"), (Some("0/16B3748"), "pg_current_snapshot")]
    {
        let fail = async {
            let reply = queries.0.recv().await.unwrap();
            snapshot.map(|text| {
                reply.send(Loaded { value: 0, bytes: 4, snapshot: text.into() }).is_ok()
            })
        };
        let (failed, _) = tokio::join!(get(&group, 1, Fresh::Any), fail);
        assert!(matches!(failed, Err(Error::Application(why)) if why.contains(cause)));
    }
    let (answer, ()) =
        tokio::join!(get(&group, 1, Fresh::Any), async { (queries.run(&source, 100).await)() });
    assert_eq!(answer.unwrap().value, 100);
}

#[tokio::test(start_paused = true)]
async fn a_fill_does_not_outlive_a_resync_a_repair_or_an_alter() {
    let changes: [fn(&Source); 3] = [
        |source| {
            set(source, 1, 200);
            source.resync("prices");
        },
        |source| _ = source.repair(|rows| rows.delete("prices", (1, "tea"))),
        |source| _ = source.add_column("prices", ("tax", "int"), 100),
    ];
    for change in changes {
        let source = source();
        let (group, mut queries) = by_sql(&source, "a").await;
        let race = async {
            let stale = queries.run(&source, 100).await;
            change(&source);
            let current = queries.run(&source, 200).await;
            stale();
            current();
        };
        let both = async { tokio::join!(get(&group, 1, Fresh::Any), race).0.unwrap().value };
        assert_eq!(tokio::time::timeout(60 * SECOND, both).await, Ok(200));
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_to_a_shared_table_drops_every_entry_and_still_lets_a_fill_answer() {
    let source = source();
    source.create_table("taxes", &[("id", "int")], &[]);
    let tax = |id: i32| source.commit(|rows| rows.put("taxes", json!({"id": id})));
    let (builder, mut queries) = sql_builder(&source, &["prices", "taxes"]).await;
    let group = ready(builder.shared_tables(["taxes"]), "a").await;
    for (value, raced) in [(1, true), (2, false), (3, false)] {
        let answer = async {
            let finish = queries.run(&source, value).await;
            raced.then(|| tax(0));
            finish();
        };
        assert_eq!(
            tokio::join!(get(&group, 1, Fresh::Linearizable), answer).0.unwrap().value,
            value
        );
        (!raced).then(|| tax(value as i32));
    }
}

#[tokio::test(start_paused = true)]
async fn a_shard_key_with_several_spellings_is_refused_for_sql() {
    let source = source();
    source.create_table("users", &[("name", "text")], &[]);
    source.create_table("logins", &[("name", "citext")], &[]);
    let refused = sql_builder(&source, &["users", "logins"]).await.0.advertise("a").join().await;
    assert!(matches!(refused, Err(Error::Invalid(why)) if why.contains("citext")));
}

#[tokio::test(start_paused = true)]
async fn a_repair_drops_the_keys_that_it_names_and_an_alter_drops_all() {
    let source = source();
    set(&source, 5, 100);
    let (group, loads) = by_nodes(&source, 1 << 20).await;
    let all = async || {
        let answers =
            join_all([1, 5, 9].map(|tenant| get(&group, tenant, Fresh::Linearizable))).await;
        (Vec::from_iter(answers.into_iter().map(|answer| answer.unwrap().value)), loads())
    };
    assert_eq!(all().await, (vec![100, 100, 100], 3));
    source.repair(|rows| {
        rows.put("prices", json!({"tenant": 1, "item": "tea", "cents": 200}));
        rows.delete("prices", (5, "tea"));
    });
    assert_eq!(all().await, (vec![200, 0, 100], 5));
    source.drop_column("prices", "cents");
    source.add_column("prices", ("cents", "int"), 7);
    assert_eq!(all().await, (vec![7, 0, 7], 8));
}
