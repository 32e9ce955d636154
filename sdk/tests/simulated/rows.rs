use watchd_sdk::Degraded;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_shared_table_is_seen_whole_at_the_same_version() {
    #[derive(Deserialize)]
    struct Tax {
        percent: u32,
    }
    let source = source();
    source.create_table("taxes", &[("country", "text")], &[("percent", "int")]);
    let join = async || builder(&source).await.tables::<(Tax, Price)>(["taxes", "prices"]);
    let group = ready(join().await.shared_tables(["taxes"]), "a").await;
    source.split_range("g", 5).await;
    let written = source.commit(|rows| {
        rows.put("taxes", json!({"country": "nl", "percent": 21}));
        rows.put("prices", json!({"tenant": 9, "item": "tea", "cents": 7}));
    });
    let both = |(taxes, prices): &(Rows<Tax>, Rows<Price>)| {
        (taxes.get("nl").unwrap().unwrap().percent, total(prices))
    };
    assert_eq!(group.read(9, Fresh::AtLeast(written), both).await.unwrap().value, (21, 7));
    assert_eq!(group.read(1, Fresh::AtLeast(written), both).await.unwrap().value, (21, 100));

    for (shared, problem) in [
        (&["plans"][..], "must also be named"),
        (&["taxes", "prices"], "not shared"),
        (&[], "shard key"),
    ] {
        let refused =
            join().await.shared_tables(shared.iter().copied()).advertise("b").join().await;
        assert!(matches!(refused, Err(Error::Invalid(why)) if why.contains(problem)), "{problem}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_that_does_not_fit_fails_its_tenant_alone_until_it_is_mended() {
    let source = source();
    let a = member(&source, "a").await;
    set(&source, 1, -5);
    let error = read(&a, 1, Fresh::Linearizable).await.unwrap_err().to_string();
    assert!(error.contains("(1, tea)") && error.contains("\"cents\""), "{error}");
    assert!(matches!(a.read_degraded(1, Fresh::Any, total).await, Err(Error::Row(_))));
    assert_eq!(read(&a, 9, Fresh::Any).await.unwrap().value, 100);
    set(&source, 1, 5);
    assert_eq!(read(&a, 1, Fresh::Linearizable).await.unwrap().value, 5);
}

#[tokio::test(start_paused = true)]
async fn members_with_different_tables_share_a_group() {
    let source = source();
    source.create_table("extras", &[("tenant", "bigint")], &[("cents", "int")]);
    let old = member(&source, "old").await;
    let new =
        ready(builder(&source).await.tables::<(Price, Price)>(["prices", "extras"]), "new").await;
    old.leave().await.unwrap();
    assert_eq!(new.read(1, Fresh::Any, |(prices, _)| total(prices)).await.unwrap().value, 100);
    let other_key = builder(&source)
        .await
        .table::<Price>("prices")
        .shard_columns(2)
        .advertise("x")
        .join()
        .await;
    assert!(matches!(other_key, Err(Error::Invalid(why)) if why.contains("sharded by")));
}

#[tokio::test(start_paused = true)]
async fn staleness_is_counted_on_the_clock_and_a_degraded_read_gives_its_age() {
    let source = source();
    let view = source.connect().await.view::<Price>("prices").await.unwrap();
    let within = Fresh::Within(10 * SECOND);
    assert!(matches!(view.read_degraded(within).await, Ok(Degraded::Proved(_))));
    source.stall();
    set(&source, 1, 200);
    source.advance(9 * SECOND).await;
    assert_eq!(total(&view.read(within).await.unwrap().value), 200);
    source.advance(2 * SECOND).await;
    let Ok(Degraded::Unproved { last, age, why: Error::Stale(_), .. }) =
        view.read_degraded(within).await
    else {
        panic!("it cannot be proved");
    };
    // The read timeout has passed too.
    assert_eq!((total(&last.value), age.unwrap().as_secs()), (200, 16));
}
