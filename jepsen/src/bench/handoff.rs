//! For how long a range of a cache group has no owner, under writes, with three coordinators.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use tokio::time::{sleep, timeout};
use watchd_coordinator::Policy;
use watchd_net::cluster::CALL_TIMEOUT;
use watchd_proto::pb;
use watchd_sdk::{Client, Epoch, Fresh, Group, RangeChange, Rows};

use super::figure::{Aim, Figure, millis, quantile};
use super::items::{self, Item};
use super::reads::Writer;
use super::rig::{self, Rig, TIME_MAX, Watchd};

const ROWS: u64 = 10_000;
const HANDOFFS: u64 = 20;
const COMMITS_PER_SECOND: u32 = 100;
const RAFT_COMMITS: usize = 200;
/// Each is of another group, at another point between two renewals.
const CRASHES: u32 = 8;

type Cache = Group<Rows<Item>>;
/// When each range was gained or lost, by its start, and its epoch.
type Moments = BTreeMap<Vec<String>, (Instant, Epoch)>;

async fn join(cluster: &Watchd<'_>, group: &str, name: &str) -> anyhow::Result<Cache> {
    Ok(cluster.client().await?.group(group).table::<Item>("t").advertise(name).join().await?)
}

/// Notes what `owner` loses and `successor` gains, until the successor has `count` ranges.
fn note(
    owner: &Cache,
    successor: &Cache,
    count: usize,
) -> impl Future<Output = anyhow::Result<[Moments; 2]>> + use<> {
    let mut of_owner = owner.changes();
    let mut of_successor = successor.changes();
    let noting = tokio::spawn(async move {
        let [mut losses, mut gains] = [Moments::new(), Moments::new()];
        while gains.len() < count {
            tokio::select! {
                // Losses first, so that none is noted after the gain that it came before.
                biased;
                Some(change) = of_owner.next() => if let RangeChange::Lost(range) = change {
                    losses.insert(range.start, (Instant::now(), range.epoch));
                },
                change = of_successor.next() => if let RangeChange::Gained(range) = change.context("the successor has gone")? {
                    gains.insert(range.start, (Instant::now(), range.epoch));
                },
            }
        }
        Ok([losses, gains])
    });
    async { timeout(TIME_MAX, noting).await?? }
}

/// The row that the writer keeps raising.
async fn counter(cache: &Cache) -> anyhow::Result<u64> {
    let answer = cache.read(1, Fresh::Within(Duration::from_secs(1)), |rows| {
        rows.iter().map(|item| item.n).sum()
    });
    Ok(answer.await?.value)
}

/// One member after another joins, and its predecessor leaves it every range at once.
async fn planned(
    cluster: &Watchd<'_>,
    group: &str,
    handoffs: u64,
) -> anyhow::Result<(Vec<f64>, Cache)> {
    let mut owner = join(cluster, group, "first").await?;
    let mut gaps = Vec::new();
    owner.ready().await?;
    for handoff in 0..handoffs {
        let ranges = owner.ranges().len();
        let before = counter(&owner).await?;
        let successor = join(cluster, group, &format!("successor-{handoff}")).await?;
        let noted = note(&owner, &successor, ranges);
        owner.leave().await?;
        let [losses, mut gains] = noted.await?;
        ensure!(losses.len() == ranges, "a range was gained before it was lost");
        for (start, (lost, old)) in losses {
            let (gained, new) = gains.remove(&start).context("a range was not gained")?;
            ensure!(new > old, "an epoch did not rise");
            ensure!(gained >= lost, "a range was gained before it was lost");
            gaps.push(millis(gained - lost));
        }
        ensure!(
            counter(&successor).await? >= before,
            "the successor's answer is older than its predecessor's"
        );
        owner = successor;
    }
    Ok((gaps, owner))
}

/// The median time of a call that the leader logs, and that changes nothing.
async fn raft_commit(client: &Client) -> anyhow::Result<f64> {
    let groups = client.link().status().await?.groups;
    let member =
        groups.iter().flat_map(|status| &status.group).flat_map(|group| &group.members).next();
    let request = pb::HandoffRequest {
        session: member.context("no member is left")?.session,
        step: Some(pb::handoff_request::Step::Prepared(0)),
    };
    let mut times = Vec::new();
    for _ in 0..RAFT_COMMITS {
        let began = Instant::now();
        let call = |mut leader: pb::coordinator_service_client::CoordinatorServiceClient<_>| async move {
            leader.handoff(request).await
        };
        client.link().call_leader(CALL_TIMEOUT, call).await?;
        times.push(millis(began.elapsed()));
    }
    Ok(quantile(&times, 0.5))
}

/// One of two members stops with no word. Gives the time until the other serves each of its ranges.
async fn crashed(cluster: &Watchd<'_>, group: &str, wait: Duration) -> anyhow::Result<Vec<f64>> {
    let (victim, successor) =
        tokio::try_join!(join(cluster, group, "victim"), join(cluster, group, "successor"))?;
    tokio::try_join!(victim.ready(), successor.ready())?;
    let noted = note(&victim, &successor, successor.ranges().len());
    sleep(wait).await;
    let crashed_at = Instant::now();
    drop(victim);
    let [_, gains] = noted.await?;
    let gaps = gains.into_values().filter_map(|(at, _)| at.checked_duration_since(crashed_at));
    let gaps: Vec<f64> = gaps.map(millis).collect();
    successor.leave().await?;
    Ok(gaps)
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let (postgres, sql) = rig::postgres(&items::published(ROWS)).await?;
    let cluster = rig.cluster(&postgres, (3, 1)).await?;
    let writer = Writer::start(sql, COMMITS_PER_SECOND);
    let mut planned_gap = Figure::new("No owner in a planned handoff, p99", "ms")
        .against("one Raft commit", Aim::at_most(4.0).goal(3.0));
    let mut crash_gap = Figure::new("No owner after a crash, p99", "ms")
        .against("the lease", Aim::at_most(1.5).goal(1.2));
    let policy = Policy::default();
    for round in 0..rig.rounds {
        let (gaps, last) =
            planned(&cluster, &format!("planned-{round}"), rig.scaled(HANDOFFS)).await?;
        planned_gap.add_pair(quantile(&gaps, 0.99), raft_commit(&cluster.client().await?).await?);
        last.leave().await?;

        let crash = async |index: u32| {
            let wait = Duration::from_secs(1) + policy.renewal() * index / CRASHES;
            crashed(&cluster, &format!("crashed-{round}-{index}"), wait).await
        };
        let gaps = try_join_all((0..CRASHES).map(crash)).await?.concat();
        crash_gap.add_pair(quantile(&gaps, 0.99), millis(policy.lease));
    }
    writer.stop().await?;
    Ok(vec![planned_gap, crash_gap])
}
