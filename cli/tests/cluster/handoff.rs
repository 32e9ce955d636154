//! Exclusive, Fenced and Monotonic: caches that hand ranges to one another.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use watchd_jepsen::{Cluster, Proxy, eventually};
use watchd_sdk::{Answer, Client, Error, Fresh, Group, Options, Rows};

use crate::support::*;

#[derive(Deserialize)]
struct Text {
    v: String,
}

type Cache = Group<Rows<Text>>;

async fn join(client: &Client, name: &str) -> Cache {
    client.group("cache").table::<Text>("t").advertise(name).join().await.unwrap()
}

/// As the key's owner only.
async fn read(cache: &Cache, id: i32, fresh: Fresh) -> Result<Answer<String>, Error> {
    let answer = cache.read(id, fresh, |rows| rows.get(id).unwrap().unwrap().v.clone()).await?;
    answer.epoch.map(|_| answer).ok_or(Error::Unavailable("it was read through the nodes".into()))
}

/// A client whose every link goes through a proxy of its own.
struct Proxied {
    client: Client,
    to_nodes: Vec<Proxy>,
    to_coordinator: Proxy,
}

impl Proxied {
    async fn connect(cluster: &Cluster) -> Self {
        let to_coordinator = Proxy::to(&cluster.coordinators[0].address).await.unwrap();
        let mut routes = HashMap::from([(
            cluster.coordinators[0].address.clone(),
            to_coordinator.address.clone(),
        )]);
        let mut to_nodes = Vec::new();
        for node in &cluster.nodes {
            let proxy = Proxy::to(&node.address).await.unwrap();
            routes.insert(node.address.clone(), proxy.address.clone());
            to_nodes.push(proxy);
        }
        let options = Options::default().route(move |address| routes[address].clone());
        Self {
            client: options.connect(&cluster.endpoints()).await.unwrap(),
            to_nodes,
            to_coordinator,
        }
    }

    fn hold_invalidations(&self, holding: bool) {
        self.to_nodes.iter().for_each(|proxy| proxy.block(holding));
    }
}

/// The only member of a group, which has not been told that every value is now `new`.
async fn owner_with_invalidations_in_flight(cluster: &Cluster) -> (Proxied, Cache) {
    let link = Proxied::connect(cluster).await;
    let old = join(&link.client, "old").await;
    old.ready().await.unwrap();
    link.hold_invalidations(true);
    cluster.sql("UPDATE t SET v = 'new'").await.unwrap();
    cluster.lines(&["scan", "t"]).await.unwrap();
    assert!(link.to_nodes.iter().any(|proxy| proxy.blocked_bytes() > 0));
    assert_eq!(read(&old, 1, Fresh::Any).await.unwrap().value, "v1");
    (link, old)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_range_moves_while_its_invalidation_is_held_on_the_way_to_the_old_owner() {
    let cluster = cluster_with(TABLE_T).await;
    let (link, old) = owner_with_invalidations_in_flight(&cluster).await;
    let mut before = Vec::new();
    for id in 1..=40 {
        before.push(read(&old, id, Fresh::Any).await.unwrap());
    }

    let new = join(&cluster.client().await.unwrap(), "new").await;
    new.ready().await.unwrap();
    let mut moved = Vec::new();
    for (id, before) in (1..).zip(before) {
        let Ok(after) = read(&new, id, Fresh::Any).await else { continue };
        assert_eq!(after.value, "new");
        assert!(after.epoch > before.epoch && after.version > before.version);
        moved.push(id);
    }
    assert!((10..=30).contains(&moved.len()), "{moved:?}");

    for holding in [true, false] {
        link.hold_invalidations(holding);
        if !holding {
            let kept = (1..=40).find(|id| !moved.contains(id)).unwrap();
            let arrived = async || {
                read(&old, kept, Fresh::Any).await.ok().filter(|answer| answer.value == "new")
            };
            eventually("the held invalidations arrive", arrived).await.unwrap();
        }
        for id in &moved {
            let refusal = read(&old, *id, Fresh::Any).await;
            assert!(
                matches!(&refusal, Err(Error::NotOwner { owner: Some(owner), .. }) if owner == "new"),
                "{refusal:?}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_that_is_cut_off_refuses_before_its_range_is_given_away_and_later_rejoins() {
    let cluster = cluster_with(TABLE_T).await;
    let (link, old) = owner_with_invalidations_in_flight(&cluster).await;
    let before = read(&old, 1, Fresh::Any).await.unwrap();
    link.to_coordinator.block(true);

    let new = join(&cluster.client().await.unwrap(), "new").await;
    let after = eventually("the range has moved", async || read(&new, 1, Fresh::Any).await.ok())
        .await
        .unwrap();
    assert!(after.value == "new" && after.epoch > before.epoch);
    assert!(matches!(read(&old, 1, Fresh::Any).await, Err(Error::LeaseLapsed)));

    link.to_coordinator.block(false);
    link.hold_invalidations(false);
    let regained = async || old.ranges().into_iter().find(|range| range.version.is_some());
    assert!(
        eventually("it has ranges again", regained).await.unwrap().epoch > after.epoch.unwrap()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_owner_that_lags_does_not_serve_below_what_the_old_one_served() {
    let cluster = cluster_with(TABLE_T).await;
    let old_link = Proxied::connect(&cluster).await;
    let old = join(&old_link.client, "old").await;
    old.ready().await.unwrap();

    // The old owner does not hear that it must release, so the new one stays prepared and waits.
    let new_link = Proxied::connect(&cluster).await;
    old_link.to_coordinator.block(true);
    let new = join(&new_link.client, "new").await;
    let prepared = async || {
        // Until it has a map, all of its reads wait.
        new.ranges().first()?;
        for id in 1..=40 {
            if tokio::time::timeout(std::time::Duration::ZERO, read(&new, id, Fresh::Any))
                .await
                .is_err()
            {
                return Some(id);
            }
        }
        None
    };
    let id = eventually("a range is on its way", prepared).await.unwrap();
    new_link.hold_invalidations(true);
    cluster.sql("UPDATE t SET v = 'new'").await.unwrap();
    // A slow machine may have let its lease lapse, in which case the floor is a barrier instead.
    let served = read(&old, id, Fresh::Linearizable).await.ok();
    old_link.to_coordinator.block(false);

    let too_early = read(&new, id, Fresh::Any).await;
    assert!(matches!(too_early, Err(Error::Stale(_))), "{too_early:?}");
    new_link.hold_invalidations(false);
    let after = eventually("it has caught up", async || read(&new, id, Fresh::Any).await.ok())
        .await
        .unwrap();
    assert!(after.value == "new" && served.is_none_or(|served| after.version >= served.version));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_that_outlasts_its_ownership_is_dropped_and_leaving_hands_everything_over() {
    let cluster = cluster_with(TABLE_T).await;
    let client = cluster.client().await.unwrap();
    let first = join(&client, "first").await;
    let second = join(&client, "second").await;
    tokio::try_join!(first.ready(), second.ready()).unwrap();
    let mut id = 1;
    while read(&first, id, Fresh::Any).await.is_err() {
        id += 1;
    }

    let reader = first.clone();
    let gate = Arc::new(std::sync::Barrier::new(2));
    let inside = gate.clone();
    let runtime = tokio::runtime::Handle::current();
    let slow_read = std::thread::spawn(move || {
        runtime.block_on(reader.read(id, Fresh::Any, |_| [inside.wait(), inside.wait()].len()))
    });
    gate.wait();
    first.leave().await.unwrap();
    for id in 1..=40 {
        let answer =
            eventually("the other has it", async || read(&second, id, Fresh::Any).await.ok())
                .await
                .unwrap();
        assert_eq!(answer.value, format!("v{id}"));
    }
    gate.wait();
    assert!(matches!(slow_read.join().unwrap(), Err(Error::NotOwner { .. })));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_group_gives_a_tenants_rows_from_several_tables_and_no_others() {
    #[derive(Deserialize)]
    struct Named {
        name: String,
    }
    let cluster = cluster_with(
        "CREATE TABLE users (tenant int, name text, PRIMARY KEY (tenant, name));
         CREATE TABLE files (tenant bigint, id int, name text, PRIMARY KEY (tenant, id));
         CREATE TABLE tags (name text PRIMARY KEY);
         INSERT INTO users SELECT t, 'user' || u FROM generate_series(1, 9) t, generate_series(1, 2) u;
         INSERT INTO files VALUES (1, 1, 'one'), (2, 1, 'two'), (3, 1, NULL);
         CREATE PUBLICATION watchd FOR ALL TABLES",
    )
    .await;
    let client = cluster.client().await.unwrap();
    let join = |tables: [&str; 2]| {
        client.group("g").tables::<(Named, Named)>(tables.map(String::from)).advertise("a").join()
    };
    let group = join(["users", "files"]).await.unwrap();
    group.ready().await.unwrap();
    let names = |(users, files): &(Rows<Named>, Rows<Named>)| {
        assert!(files.get((1, 1)).is_err());
        users.iter().chain(files.iter()).map(|row| row.name.clone()).collect::<Vec<_>>()
    };
    assert_eq!(
        group.read(2, Fresh::Linearizable, names).await.unwrap().value,
        ["user1", "user2", "two"]
    );
    assert!(matches!(group.read(3, Fresh::Any, names).await, Err(Error::Row(_))));
    assert!(
        matches!(join(["users", "tags"]).await, Err(Error::Invalid(why)) if why.contains("shard key"))
    );
}
