use std::collections::BTreeMap;

use watchd_sdk::{BoxError, Change, Derive, Event, Record};

use super::*;

#[derive(Clone, Default)]
struct Dearest {
    cents: BTreeMap<Vec<u8>, u32>,
    dearest: Option<u32>,
}

impl Derive for Dearest {
    fn row(&mut self, record: &Record) -> Result<(), BoxError> {
        let Price { cents } = record.row.decode()?;
        assert_ne!(cents, 13, "unlucky");
        self.cents.insert(record.encoded_key().into(), cents);
        Ok(())
    }

    fn event(&mut self, event: &Event) -> Result<(), BoxError> {
        match &event.change {
            Change::Insert(record) | Change::Update(record) => self.row(record)?,
            Change::Delete(record) => _ = self.cents.remove(record.encoded_key()),
            Change::Truncate(_) => unreachable!(),
        }
        Ok(())
    }

    fn progress(&mut self, _: Version) -> Result<(), BoxError> {
        self.dearest = self.cents.values().copied().max();
        Ok(())
    }
}

async fn dearest(group: &Group<Dearest>, tenant: i32) -> Result<Option<u32>, Error> {
    Ok(group.read(tenant, Fresh::Linearizable, |state| state.dearest).await?.value)
}

#[tokio::test(start_paused = true)]
async fn it_follows_events_and_starts_over_after_a_resync_and_on_a_new_owner() {
    let source = source();
    let a = ready(builder(&source).await.derived::<Dearest>(["prices"]), "a").await;
    source.commit(|rows| rows.put("prices", json!({"tenant": 1, "item": "cake", "cents": 450})));
    assert_eq!([dearest(&a, 1).await.unwrap(), dearest(&a, 2).await.unwrap()], [Some(450), None]);

    // The delete is never sent as an event.
    source.commit(|rows| rows.delete("prices", (1, "cake")));
    source.resync("prices");
    assert_eq!(dearest(&a, 1).await.unwrap(), Some(100));

    let b = ready(builder(&source).await.derived::<Dearest>(["prices"]), "b").await;
    a.leave().await.unwrap();
    source.commit(|rows| rows.delete("prices", (1, "tea")));
    assert_eq!([dearest(&b, 1).await.unwrap(), dearest(&b, 9).await.unwrap()], [None, Some(100)]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_fails_or_panics_fails_one_key_until_its_rows_change() {
    for (cents, cause) in [(-1, "\"cents\""), (13, "panicked")] {
        let source = source();
        let a = ready(builder(&source).await.derived::<Dearest>(["prices"]), "a").await;
        set(&source, 1, cents);
        assert!(
            matches!(dearest(&a, 1).await, Err(Error::Application(why)) if why.contains("(1)") && why.contains(cause))
        );
        assert_eq!(dearest(&a, 9).await.unwrap(), Some(100));
        set(&source, 1, 7);
        source.advance(6 * SECOND).await;
        assert_eq!(dearest(&a, 1).await.unwrap(), Some(7));
    }
}

/// It would count a row twice if it were handed a repair's, and keeps no row to subtract.
#[derive(Clone, Default)]
struct Sum {
    cents: u32,
    /// Since it was last built.
    events: u32,
}

impl Derive for Sum {
    const OLD_ROWS: bool = true;

    fn row(&mut self, record: &Record) -> Result<(), BoxError> {
        self.cents += record.row.decode::<Price>()?.cents;
        Ok(())
    }

    fn event(&mut self, event: &Event) -> Result<(), BoxError> {
        self.events += 1;
        if let Some(old) = &event.old {
            self.cents -= old.decode::<Price>()?.cents;
        }
        match &event.change {
            Change::Insert(record) | Change::Update(record) => self.row(record),
            _ => Ok(()),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn it_gets_old_rows_and_is_built_again_only_where_a_patch_changes_its_rows() {
    let source = source();
    let a = ready(builder(&source).await.derived::<Sum>(["prices"]), "a").await;
    source.split_range("g", 5).await;
    let sum = async |tenant: i32| {
        a.read(tenant, Fresh::Linearizable, |sum| (sum.cents, sum.events)).await.unwrap().value
    };
    set(&source, 1, 10);
    set(&source, 9, 90);
    source.add_column("prices", ("note", "text"), json!(null));
    assert_eq!([sum(1).await, sum(9).await], [(10, 1), (90, 1)]);

    source.repair(|rows| rows.put("prices", json!({"tenant": 1, "item": "tea", "cents": 11})));
    assert_eq!([sum(1).await, sum(9).await], [(11, 0), (90, 1)]);
    set(&source, 9, 91);
    assert_eq!(sum(9).await, (91, 2));

    source.drop_column("prices", "cents");
    source.add_column("prices", ("cents", "int"), 3);
    assert_eq!([sum(1).await, sum(9).await], [(3, 0), (3, 0)]);
}
