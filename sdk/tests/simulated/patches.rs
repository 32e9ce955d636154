//! Typed rows through alters and repairs.

use std::cell::Cell;
use std::collections::BTreeMap;

use watchd_sdk::{Client, View};

use super::*;

fn snapshots(client: &Client) -> u32 {
    let metrics = client.metrics();
    let counts = metrics.lines().filter(|line| line.starts_with("watchd_sdk_resyncs_total"));
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum()
}

async fn now<T: serde::de::DeserializeOwned + Send + Sync + 'static>(
    view: &View<Rows<T>>,
) -> Result<Rows<T>, Error> {
    Ok(view.read(Fresh::Linearizable).await?.value)
}

#[tokio::test(start_paused = true)]
async fn a_view_follows_alters_and_repairs_with_no_snapshot() {
    let source = source();
    source.commit(|rows| {
        (10..1000).for_each(|tenant| {
            rows.put("prices", json!({"tenant": tenant, "item": "tea", "cents": 1}))
        })
    });
    let client = source.connect().await;
    let typed = client.view::<Price>("prices").await.unwrap();
    let maps = client.view::<BTreeMap<String, serde_json::Value>>("prices").await.unwrap();

    source.add_column("prices", ("net", "int"), 2);
    source.commit(|rows| {
        rows.put("prices", json!({"tenant": 1, "item": "tea", "cents": 5, "net": 4}))
    });
    source.rename_column("prices", "cents", "gross");
    assert!(matches!(now(&typed).await, Err(Error::Row(why)) if why.to_string().contains("cents")));
    source.rename_column("prices", "net", "cents");
    assert_eq!(total(&now(&typed).await.unwrap()), 4 + 991 * 2);

    source.drop_column("prices", "gross");
    source.repair(|rows| {
        rows.put("prices", json!({"tenant": 1, "item": "tea", "cents": -1}));
        rows.put("prices", json!({"tenant": 1, "item": "tea", "cents": 30}));
        rows.delete("prices", (9, "tea"));
    });
    assert_eq!(total(&now(&typed).await.unwrap()), 30 + 990 * 2);
    let last = now(&maps).await.unwrap().get((999, "tea")).unwrap().cloned();
    assert_eq!(json!(last), json!({"tenant": 999, "item": "tea", "cents": 2}));
    assert_eq!(snapshots(&client), 2);
}

#[tokio::test(start_paused = true)]
async fn an_alter_of_columns_that_the_type_does_not_read_touches_no_row() {
    thread_local!(static DECODED: Cell<u32> = const { Cell::new(0) });
    fn count<'de, D: serde::Deserializer<'de>>(cell: D) -> Result<u32, D::Error> {
        DECODED.set(DECODED.get() + 1);
        u32::deserialize(cell)
    }
    #[derive(Deserialize)]
    struct Counted {
        #[serde(alias = "price", deserialize_with = "count")]
        cents: u32,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    #[expect(dead_code)]
    struct Strict {
        tenant: i32,
        item: String,
        cents: u32,
    }
    let source = source();
    (10..100).for_each(|tenant| _ = set(&source, tenant, 100));
    let client = source.connect().await;
    let counted = client.view::<Counted>("prices").await.unwrap();
    let strict = client.view::<Strict>("prices").await.unwrap();

    DECODED.set(0);
    source.add_column("prices", ("net", "int"), 2);
    assert!(matches!(now(&strict).await, Err(Error::Row(_))));
    source.drop_column("prices", "net");
    assert!(now(&strict).await.is_ok() && now(&counted).await.is_ok());
    assert_eq!(DECODED.get(), 2, "only the first row is tried");

    source.drop_column("prices", "cents");
    source.add_column("prices", ("price", "int"), 7);
    assert!(now(&counted).await.unwrap().iter().map(|row| row.cents).eq([7; 92]));
}

#[tokio::test(start_paused = true)]
async fn long_values_that_were_not_kept_are_fetched_when_the_type_comes_to_read_them() {
    #[derive(Deserialize)]
    struct Page {
        body: Option<String>,
    }
    let source = Source::new();
    source.create_table("pages", &[("id", "int")], &[("draft", "text")]);
    let long = "x".repeat(1000);
    source.commit(|rows| rows.put("pages", json!({"id": 1, "draft": long})));
    let client = source.connect().await;
    let pages = client.view::<Page>("pages").await.unwrap();
    for (old, new, body, taken) in [("draft", "text", None, 1), ("text", "body", Some(&long), 2)] {
        source.rename_column("pages", old, new);
        assert_eq!(now(&pages).await.unwrap().get(1).unwrap().unwrap().body.as_ref(), body);
        assert_eq!(snapshots(&client), taken);
    }
}
