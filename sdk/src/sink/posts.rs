//! What a sink holds as a member: a post for each range, which works while the range is its own.
//!
//! It has nothing to load and no floor to reach, since the cursor is in the target. Nor does it
//! stop when its lease lapses: the target's fence decides, so it flows while the coordinators are away.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use watchd_net::clock;
use watchd_net::cluster::Session;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::{GroupMap, KeyRange, Lease, Ownership, RangeId, SessionId, pb};

use super::worker::{Ending, Job, Worker};
use super::{Claim, Sink};
use crate::group::membership::{Absence, Holder, report};
use crate::{Client, Epoch, Error};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Long enough for the group's map to show that a range has moved.
const DEPOSAL_NOTICE: Duration = Duration::from_secs(5);

type Report = Arc<Mutex<pb::CopyReport>>;

pub struct Office<S> {
    pub client: Client,
    pub job: Job,
    pub kind: pb::Kind,
    pub new_sink: Box<dyn Fn() -> S + Send + Sync>,
    /// The first ends the instance.
    pub failures: mpsc::Sender<Error>,
}

pub struct Posts<S> {
    pub office: Arc<Office<S>>,
    pub reports: Mutex<BTreeMap<RangeId, Report>>,
}

#[derive(Default)]
pub struct Held {
    posts: BTreeMap<RangeId, (watch::Sender<Ownership>, AbortOnDropHandle<()>)>,
    /// Whether it was, when that was last logged.
    standing_by: bool,
}

impl<S: Sink> Holder for Posts<S> {
    type Held = Held;
    const HANDS_OFF_WARM: bool = false;

    fn adopt(&self, session: &Session, map: &Arc<GroupMap>, held: &mut Held) -> Result<(), Error> {
        let me = Some(session.id);
        let ours = map.holdings().filter(|(_, range)| [range.owner, range.next].contains(&me));
        let (mut before, mut reports) = (std::mem::take(&mut held.posts), self.reports.lock());
        for (keys, range) in ours {
            let post = before.remove(&range.id).unwrap_or_else(|| {
                let (sender, ownership) = watch::channel(range.clone());
                let post = Post {
                    office: self.office.clone(),
                    me: session.id,
                    lease: session.lease.clone(),
                    keys,
                    report: reports.entry(range.id).or_default().clone(),
                };
                (sender, AbortOnDropHandle::new(tokio::spawn(post.run(ownership))))
            });
            post.0.send_if_modified(|known| std::mem::replace(known, range.clone()) != *range);
            held.posts.insert(range.id, post);
        }
        reports.retain(|id, _| held.posts.contains_key(id));
        let active = map.ranges.values().find_map(|range| map.address_of(range.owner));
        let active = active.filter(|_| held.posts.is_empty());
        if let Some(active) = active.filter(|_| !held.standing_by) {
            tracing::info!("standing by: {active} is active in group {}", map.name);
        }
        held.standing_by = active.is_some();
        Ok(())
    }

    /// A range that is not being served is offered to a standby, which may reach the target.
    fn report(&self) -> pb::MemberReport {
        let copy = |(id, report): (&RangeId, &Report)| {
            let report = report.lock().clone();
            (id.0, pb::CopyReport { serving: report.problem.is_empty(), ..report })
        };
        let copies = self.reports.lock().iter().map(copy).collect();
        pb::MemberReport { copies, sink: true, ..Default::default() }
    }

    fn note(&self, _: Absence) {
        self.reports.lock().clear();
    }
}

struct Post<S> {
    office: Arc<Office<S>>,
    me: SessionId,
    lease: Arc<Lease>,
    keys: KeyRange,
    report: Report,
}

impl<S: Sink> Post<S> {
    async fn run(self, mut ownership: watch::Receiver<Ownership>) {
        loop {
            let range = ownership.borrow_and_update().clone();
            let (id, epoch) = (range.id.0, range.epoch);
            let is_working = range.admits(self.me, epoch);
            let duty = async {
                let step = if is_working {
                    _ = self.office.failures.try_send(self.work(epoch).await);
                    None
                } else if range.owner == Some(self.me) {
                    Some(Step::Released(pb::Released { range: id, epoch: epoch.0, served: None }))
                } else {
                    (!range.prepared).then_some(Step::Prepared(id))
                };
                let Some(step) = step else { return std::future::pending().await };
                loop {
                    _ = report(&self.office.client, self.me, step).await;
                    sleep(RETRY_PAUSE).await;
                }
            };
            let is_news = |now: &Ownership| {
                if is_working { !now.admits(self.me, epoch) } else { *now != range }
            };
            tokio::select! {
                () = duty => {}
                news = ownership.wait_for(is_news) => if news.is_err() { return },
            }
        }
    }

    async fn work(&self, epoch: Epoch) -> Error {
        let Office { job, kind, new_sink, .. } = &*self.office;
        let claim = Claim { keys: self.keys.clone(), epoch, kind: *kind };
        tracing::debug!("active under epoch {epoch}");
        match (Worker { sink: &mut new_sink(), job, report: &self.report }).run(&claim).await {
            Ending::Failed(error) => return error,
            Ending::Drained => return Error::Unavailable("the watch has stopped".into()),
            Ending::Fenced => tracing::warn!("{}", super::SinkError::Fenced),
        }
        self.report.lock().problem = super::SinkError::Fenced.to_string();
        loop {
            let was_leased = self.lease.is_valid(clock::now());
            sleep(DEPOSAL_NOTICE).await;
            if was_leased && self.lease.is_valid(clock::now()) {
                return Error::Application(
                    "a sink of another group, or a replay, has taken over this one's cursor in the \
                     target: run all of its instances under one name"
                        .into(),
                );
            }
        }
    }
}
