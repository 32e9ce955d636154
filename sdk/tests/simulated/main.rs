//! The SDK's caches against the in-memory source, where each race can be staged exactly.
#![allow(clippy::unwrap_used)]

mod derived;
mod forwarding;
mod handoff;
mod look_aside;
mod patches;
mod rows;

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use watchd_sdk::testing::Source;
use watchd_sdk::{Answer, Error, Fresh, Group, GroupBuilder, Rows, Version};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Price {
    cents: u32,
}

type Prices = Group<Rows<Price>>;

/// Tenants 1 and 9 have one price each, of 100.
fn source() -> Source {
    let source = Source::new();
    source.create_table("prices", &[("tenant", "int"), ("item", "text")], &[("cents", "int")]);
    set(&source, 1, 100);
    set(&source, 9, 100);
    source
}

fn set(source: &Source, tenant: i32, cents: i32) -> Version {
    source
        .commit(|rows| rows.put("prices", json!({"tenant": tenant, "item": "tea", "cents": cents})))
}

async fn builder(source: &Source) -> GroupBuilder {
    source.connect().await.group("g")
}

async fn ready<V: Send + Sync + 'static>(builder: GroupBuilder<V>, address: &str) -> Group<V> {
    let group = builder.advertise(address).join().await.unwrap();
    group.ready().await.unwrap();
    group
}

async fn member(source: &Source, address: &str) -> Prices {
    ready(builder(source).await.table::<Price>("prices"), address).await
}

fn total(rows: &Rows<Price>) -> u32 {
    rows.iter().map(|price| price.cents).sum()
}

async fn read(member: &Prices, tenant: i32, fresh: Fresh) -> Result<Answer<u32>, Error> {
    member.read(tenant, fresh, total).await
}
