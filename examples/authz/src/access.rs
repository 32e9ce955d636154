//! Who may open what. Both tables are read at one version, so no mix of two states is ever seen.

use serde::Deserialize;
use watchd_sdk::{Answer, Client, Error, Fresh, Group, Rows, Selection};

pub const GROUP: &str = "authz";

#[derive(Deserialize)]
pub struct Membership {
    group_name: String,
}

#[derive(Deserialize)]
pub struct Permission {
    group_name: String,
}

pub type Access = Group<(Rows<Membership>, Rows<Permission>)>;

pub async fn join(watchd: &Client, address: &str) -> Result<Access, Error> {
    let tables = [
        Selection::table("memberships").index("user_name"),
        Selection::table("permissions").index("resource"),
    ];
    let group = watchd.group(GROUP).tables::<(Membership, Permission)>(tables);
    group.shard_by("tenant").advertise(address).join().await
}

pub async fn may_open(
    access: &Access,
    tenant: i64,
    user: &str,
    resource: &str,
    fresh: Fresh,
) -> Result<Answer<bool>, Error> {
    let check = access.read(tenant, fresh, |(memberships, permissions)| {
        for membership in memberships.find("user_name", user)? {
            if permissions
                .find("resource", resource)?
                .any(|it| it.group_name == membership.group_name)
            {
                return Ok(true);
            }
        }
        Ok(false)
    });
    check.await?.transpose()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;
    use watchd_sdk::testing::Source;

    use super::*;

    const REPLICAS: [&str; 3] = ["a", "b", "c"];

    /// Ada is in finance, and replica `a` owns her tenant.
    async fn service() -> (Source, Vec<Access>) {
        let source = Source::new();
        source.create_table(
            "memberships",
            &[("id", "bigint")],
            &[("tenant", "bigint"), ("user_name", "text"), ("group_name", "text")],
        );
        source.create_table(
            "permissions",
            &[("id", "bigint")],
            &[("tenant", "bigint"), ("group_name", "text"), ("resource", "text")],
        );
        source.commit(|rows| {
            rows.put(
                "memberships",
                json!({"id": 1, "tenant": 1, "user_name": "ada", "group_name": "finance"}),
            );
            rows.put(
                "permissions",
                json!({"id": 1, "tenant": 1, "group_name": "finance", "resource": "ledger"}),
            );
        });
        let mut replicas = Vec::new();
        for address in REPLICAS {
            let replica = join(&source.connect().await, address).await.unwrap();
            replica.ready().await.unwrap();
            replicas.push(replica);
        }
        (source, replicas)
    }

    #[tokio::test(start_paused = true)]
    async fn a_revocation_that_is_held_up_is_an_error_and_not_a_yes() {
        let (source, replicas) = service().await;
        let ask = |fresh| may_open(&replicas[0], 1, "ada", "ledger", fresh);
        let within = Fresh::Within(Duration::from_secs(1));
        assert!(ask(within).await.unwrap().value);
        source.stall();
        let revoked = source.commit(|rows| rows.delete("memberships", 1));
        source.advance(Duration::from_secs(2)).await;
        assert!(matches!(ask(within).await, Err(Error::Stale(_))));
        source.resume();
        assert!(!ask(Fresh::AtLeast(revoked)).await.unwrap().value);
    }

    /// The two commits are placed at every point of each kind of handoff, and every replica is
    /// asked at every point after them.
    #[tokio::test(start_paused = true)]
    async fn one_who_left_a_group_never_gets_what_it_gained_later() {
        for (handoff, turns) in
            (0..4).flat_map(|handoff| (0..60).step_by(3).map(move |turns| (handoff, turns)))
        {
            let (source, replicas) = service().await;
            let hand_off = async {
                match handoff {
                    0 => source.move_range(GROUP, 1, "b").await,
                    1 => source.split_range(GROUP, 1).await,
                    2 => replicas[0].leave().await.unwrap(),
                    _ => source.expire_lease(GROUP, "a").await,
                }
            };
            let write_and_ask = async {
                if handoff == 3 {
                    source.advance(Duration::from_millis(turns * 60)).await;
                }
                for turn in 0..100 {
                    if turn == turns {
                        source.commit(|rows| rows.delete("memberships", 1));
                    } else if turn == turns + 1 {
                        source.resync("memberships");
                        source.commit(|rows| {
                            rows.put(
                                "permissions",
                                json!({"id": 2, "tenant": 1, "group_name": "finance", "resource": "report"}),
                            )
                        });
                    }
                    for replica in &replicas {
                        let answer = may_open(replica, 1, "ada", "report", Fresh::Any).await;
                        assert!(
                            !answer.is_ok_and(|answer| answer.value),
                            "handoff {handoff}, turn {turn}"
                        );
                    }
                    tokio::task::yield_now().await;
                }
            };
            tokio::join!(hand_off, write_and_ask);

            let joined = source.commit(|rows| {
                rows.put(
                    "memberships",
                    json!({"id": 2, "tenant": 1, "user_name": "bob", "group_name": "finance"}),
                )
            });
            let owner = &replicas[usize::from(handoff != 1)];
            assert!(
                may_open(owner, 1, "bob", "report", Fresh::AtLeast(joined)).await.unwrap().value
            );
        }
    }
}
