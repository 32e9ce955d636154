use watchd_sdk::{Degraded, RangeChange};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_member_is_told_of_each_range_and_one_regained_is_a_new_ownership() {
    let source = source();
    let a = member(&source, "a").await;
    let _b = member(&source, "b").await;
    let mut changes = a.changes();
    let mut next = async || match changes.next().await? {
        RangeChange::Gained(range) => Some(("gained", range.start.concat(), range.epoch)),
        RangeChange::Lost(range) => Some(("lost", range.start.concat(), range.epoch)),
        other => panic!("{other:?}"),
    };
    let (what, _, first) = next().await.unwrap();
    assert_eq!((what, Some(first)), ("gained", read(&a, 1, Fresh::Any).await.unwrap().epoch));

    source.move_range("g", 1, "b").await;
    source.move_range("g", 1, "a").await;
    assert_eq!(next().await, Some(("lost", String::new(), first)));
    let (what, _, regained) = next().await.unwrap();
    assert!(what == "gained" && regained > first);

    source.split_range("g", 5).await;
    assert_eq!(next().await, Some(("lost", String::new(), regained)));
    let mut halves = [next().await.unwrap(), next().await.unwrap()];
    halves.sort();
    assert!(
        halves.iter().all(|half| half.0 == "gained" && half.2 > regained) && halves[1].1 == "5"
    );

    assert!(a.is_ready());
    a.leave().await.unwrap();
    assert_eq!([next().await.unwrap().0, next().await.unwrap().0], ["lost"; 2]);
    assert!(next().await.is_none() && !a.is_ready());
    assert!(
        matches!(read(&a, 1, Fresh::Any).await, Err(Error::NotOwner { owner: Some(b), .. }) if b == "b")
    );
}

#[tokio::test(start_paused = true)]
async fn a_lapsed_lease_is_told_and_refuses_reads_before_anyone_else_has_the_range() {
    let source = source();
    let a = member(&source, "a").await;
    let b = member(&source, "b").await;
    let before = read(&a, 1, Fresh::Linearizable).await.unwrap();
    let mut changes = a.changes();
    changes.next().await.unwrap();
    let lapse = async {
        assert!(matches!(changes.next().await, Some(RangeChange::Lost(_))));
        assert!(matches!(read(&a, 1, Fresh::Any).await, Err(Error::LeaseLapsed)));
        assert!(matches!(read(&b, 1, Fresh::Any).await, Err(Error::NotOwner { .. })));
        let Ok(Degraded::Unproved { last, age: Some(age), why: Error::LeaseLapsed, .. }) =
            a.read_degraded(1, Fresh::Any, total).await
        else {
            panic!("it has a last answer");
        };
        assert!(last.value == 100 && last.epoch.is_none() && age > 2 * SECOND);
        assert_eq!(a.read_through(1, Fresh::Linearizable, total).await.unwrap().value, 100);
    };
    tokio::join!(source.expire_lease("g", "a"), lapse);
    source.advance(SECOND).await;
    assert!(read(&b, 1, Fresh::Any).await.unwrap().epoch > before.epoch);
    assert!(a.is_ready());
}

#[tokio::test(start_paused = true)]
async fn after_an_expiry_the_heir_serves_nothing_until_it_has_reached_a_barrier() {
    let source = source();
    let _a = member(&source, "a").await;
    let b = member(&source, "b").await;
    source.stall();
    set(&source, 1, 200);
    source.expire_lease("g", "a").await;
    source.advance(SECOND).await;
    assert!(
        matches!(read(&b, 1, Fresh::Any).await, Err(Error::Stale(why)) if why.contains("handed"))
    );
    source.resume();
    assert_eq!(read(&b, 1, Fresh::Any).await.unwrap().value, 200);
}

#[tokio::test(start_paused = true)]
async fn no_read_fails_or_goes_back_through_a_split() {
    let source = source();
    let a = member(&source, "a").await;
    let first = read(&a, 9, Fresh::Any).await.unwrap();
    let reads = async {
        let mut last = first.clone();
        while last.epoch == first.epoch {
            set(&source, 9, last.value as i32 + 1);
            let now = read(&a, 9, Fresh::Any).await.unwrap();
            assert!(now.version >= last.version && now.value >= last.value && now.epoch.is_some());
            last = now;
            tokio::task::yield_now().await;
        }
    };
    tokio::join!(source.split_range("g", 5), reads);
    assert_eq!(a.ranges().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_router_follows_the_owners_and_a_non_owner_reads_through() {
    let source = source();
    let router = source.connect().await.router("g").await.unwrap();
    assert_eq!(router.owner(1).unwrap(), None);
    let a = member(&source, "a").await;
    let _b = member(&source, "b").await;
    source.split_range("g", 5).await;
    source.move_range("g", 9, "b").await;
    source.advance(SECOND).await;
    assert_eq!([1, 9].map(|tenant| router.owner(tenant).unwrap().unwrap()), ["a", "b"]);
    assert!(matches!(router.owner("nine"), Err(Error::Invalid(_))));

    let written = set(&source, 9, 300);
    let through = a.read_through(9, Fresh::AtLeast(written), total).await.unwrap();
    assert_eq!((through.value, through.epoch), (300, None));
}

#[tokio::test(start_paused = true)]
async fn a_range_too_large_for_its_heir_is_not_loaded_and_is_read_through() {
    let source = source();
    let small = builder(&source)
        .await
        .table::<Price>("prices")
        .capacity(200)
        .advertise("a")
        .join()
        .await
        .unwrap();
    source.advance(SECOND).await;
    let written = set(&source, 1, 200);
    let answer = read(&small, 1, Fresh::Any).await.unwrap();
    assert!(answer.value == 200 && answer.epoch.is_none() && answer.version >= written);
    assert!(
        matches!(small.ready().await, Err(Error::Unavailable(why)) if why.contains("capacity"))
    );
}
