//! Indexes in a view, and each kind of cache group when it shards by a column.

use std::collections::BTreeSet;

use serde::Deserialize;
use watchd_jepsen::eventually;
use watchd_sdk::{BoxError, Change, Derive, Error, Event, Fresh, Record, Rows, Selection};

use super::USERS;
use crate::support::*;

#[derive(Deserialize)]
struct User {
    id: i32,
}

fn ids<'a>(users: impl Iterator<Item = &'a User>) -> Vec<i32> {
    users.map(|user| user.id).collect()
}

/// It fails if an event does not follow from those before it.
#[derive(Clone, Default)]
struct Ids(BTreeSet<i32>);

impl Derive for Ids {
    fn row(&mut self, record: &Record) -> Result<(), BoxError> {
        self.0.insert(record.row.decode::<User>()?.id).then_some(()).ok_or("it came twice".into())
    }

    fn event(&mut self, event: &Event) -> Result<(), BoxError> {
        let was_held = match &event.change {
            Change::Insert(record) => return self.row(record),
            Change::Update(record) => self.0.contains(&record.row.decode::<User>()?.id),
            Change::Delete(record) => self.0.remove(&record.row.decode::<User>()?.id),
            Change::Truncate(_) => false,
        };
        was_held.then_some(()).ok_or("it was not held".into())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_move_between_tenants_and_swap_indexed_values() {
    let cluster = cluster_with(USERS).await;
    let client = cluster.client().await.unwrap();
    let sql = cluster.postgres.client().await.unwrap();
    let users = || Selection::table("users").columns(["id"]).index("email");
    let group = |name| client.group(name).shard_by("tenant_id").advertise("a");
    let (view, rows, derived, aside) = tokio::try_join!(
        client.view::<User>(users()),
        group("rows").table::<User>(users()).join(),
        group("derived").derived::<Ids>(["users"]).join(),
        group("aside").table("users").look_aside(|rows: &Rows<User>| ids(rows.iter())).join(),
    )
    .unwrap();
    tokio::try_join!(rows.ready(), derived.ready(), aside.ready()).unwrap();
    assert_eq!(rows.ranges().len(), 4, "it is cut at the tenants that there are");

    let source = async |condition: &str| {
        let query = format!("SELECT id FROM users WHERE {condition} ORDER BY id");
        Vec::from_iter(sql.query(&query, &[]).await.unwrap().iter().map(|row| row.get::<_, i32>(0)))
    };
    for step in [
        "SELECT",
        "UPDATE users SET email = 'u' || 3 - id WHERE id IN (1, 2)",
        // Tenants 3 and 4 are in one range, and the others each in their own.
        "UPDATE users SET tenant_id = tenant_id + 1, email = 'u1' WHERE id < 12",
        "UPDATE users SET tenant_id = NULL, email = NULL WHERE id = 1; DELETE FROM users WHERE id = 3",
        "ALTER TABLE users DROP big, ADD n int DEFAULT 1; UPDATE users SET tenant_id = 4 WHERE id IN (1, 15)",
        "ALTER TABLE users ALTER tenant_id TYPE bigint USING (tenant_id + 1) % 5, ALTER email TYPE text USING 'u' || id % 3",
        "ALTER TABLE users RENAME email TO was; ALTER TABLE users ADD email text DEFAULT 'u1'",
    ] {
        sql.batch_execute(step).await.unwrap();
        // A repair may outlast a read's timeout.
        let is_fresh = async || view.read(Fresh::Linearizable).await.ok();
        let all = eventually("the view is fresh", is_fresh).await.unwrap().value;
        for email in ["u1", "u2"] {
            let found = ids(all.find("email", email).unwrap());
            assert_eq!(found, source(&format!("email = '{email}'")).await, "{step}");
        }
        for tenant in 0..5 {
            let fresh = Fresh::Linearizable;
            let held = |rows: &Rows<User>| {
                let by_key = (1..=40).flat_map(|id| rows.get(id).unwrap());
                [ids(rows.iter()), ids(by_key), ids(rows.find("email", "u1").unwrap())]
            };
            let read = async || {
                let answers = tokio::try_join!(
                    rows.read(tenant, fresh, held),
                    rows.read_through(tenant, fresh, held),
                    derived.read(tenant, fresh, |ids| Vec::from_iter(ids.0.clone())),
                    aside.read(tenant, fresh, Vec::clone),
                );
                (!matches!(answers, Err(Error::Stale(_)))).then(|| answers.unwrap())
            };
            let answers = eventually("the groups are fresh", read).await.unwrap();
            let own = source(&format!("tenant_id = {tenant}")).await;
            let found = source(&format!("tenant_id = {tenant} AND email = 'u1'")).await;
            let expected = [own.clone(), own.clone(), found];
            assert_eq!([answers.0.value, answers.1.value], [expected.clone(), expected], "{step}");
            assert_eq!([answers.2.value, answers.3.value], [own.clone(), own], "{step}");
        }
    }

    let all = view.read(Fresh::Any).await.unwrap().value;
    let unknown = client.view::<User>(Selection::table("users").index("emial")).await.err();
    let misfit = group("x").tables::<(User, User)>(["users", "tenants"]).join().await.err();
    for (error, words) in [
        (all.find("id", 1).err(), "there is no index on"),
        (unknown, "\"emial\""),
        (misfit, "in public.tenants, there is no column \"tenant_id\""),
    ] {
        assert!(matches!(&error, Some(Error::Invalid(why)) if why.contains(words)), "{error:?}");
    }
}
