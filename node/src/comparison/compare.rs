//! The side that asks: it reads the source, and compares the replicas' sums with its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use watchd_net::cluster::{Link, explain, within};
use watchd_proto::pb::checksum_request::Step;
use watchd_proto::pb::checksum_response::Answer;
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{
    Batch, Key, KeyRange, RangeId, Span, SpanIndex, TableId, TableName, Topology, Version, pb,
};
use watchd_source::{Notice, Snapshot, Source, TableDescription};

use super::digest::{Sums, bucket_of, hash_row};
use crate::load::LoadStatus;

/// Tables that a node compares at once for the reader, and as many for operators.
pub const COMPARISONS_MAX: usize = 3;
const PIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A replica reads a whole range for each answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// Keys are named in this many differing buckets, and no more than this many keys.
const BUCKETS_LISTED_MAX: usize = 32;
const DIFFERENCES_MAX: usize = 100;

#[derive(Clone)]
pub struct Comparer {
    pub link: Arc<Link>,
    pub source: Arc<dyn Source>,
    pub loads: Arc<LoadStatus>,
}

/// One table, pinned on its nodes.
pub struct Comparison<'a> {
    comparer: &'a Comparer,
    topology: Arc<Topology>,
    name: TableName,
    table: TableId,
    /// With the nodes that should have each.
    ranges: Vec<(RangeId, KeyRange, Vec<String>)>,
    peers: Vec<Peer>,
}

/// A node that has pinned some of the ranges.
struct Peer {
    name: String,
    requests: mpsc::Sender<pb::ChecksumRequest>,
    answers: Streaming<pb::ChecksumResponse>,
    /// By index.
    pinned: BTreeSet<u32>,
}

pub struct Finding {
    pub verdict: pb::Verdict,
    /// The table as the source's snapshot showed it.
    pub description: Arc<dyn TableDescription>,
}

/// A bucket of a range in which a peer's sum differs.
struct Mismatch {
    peer: usize,
    range: u32,
    bucket: u32,
}

impl Peer {
    async fn open(
        link: &Link,
        topology: &Topology,
        name: &str,
        spans: Vec<pb::Span>,
    ) -> anyhow::Result<Self> {
        let (requests, outgoing) = mpsc::channel(1);
        let step = Some(Step::Pin(pb::PinSpans { history: topology.history().0, spans }));
        requests.send(pb::ChecksumRequest { step }).await?;
        let mut client =
            PeerServiceClient::new(link.channel(topology.address_of(name).unwrap_or_default())?);
        let answers = client.checksum(ReceiverStream::new(outgoing)).await?.into_inner();
        let mut peer = Self { name: name.to_owned(), requests, answers, pinned: BTreeSet::new() };
        let Answer::Pinned(pinned) = peer.answer().await? else { bail!("node {name} did not pin") };
        peer.pinned = pinned.spans.into_keys().collect();
        Ok(peer)
    }

    async fn ask(&self, step: Step) -> anyhow::Result<()> {
        self.requests
            .send(pb::ChecksumRequest { step: Some(step) })
            .await
            .with_context(|| format!("node {} has gone", self.name))
    }

    async fn answer(&mut self) -> anyhow::Result<Answer> {
        match within(ANSWER_TIMEOUT, self.answers.message()).await {
            Ok(message) => message
                .and_then(|message| message.answer)
                .with_context(|| format!("node {} did not answer", self.name)),
            Err(status) => bail!("node {}: {}", self.name, explain(&status)),
        }
    }
}

impl Comparer {
    /// Pins the table on every node that has some of it and answers.
    pub async fn pin(&self, table: TableId) -> anyhow::Result<Comparison<'_>> {
        let topology = self.link.topology();
        let (name, entry) =
            topology.table_by_id(table).context("the table has been seeded again, or has gone")?;
        let ranges =
            entry.ranges.iter().map(|(keys, range)| (range.id, keys, range.replicas.clone()));
        let ranges = Vec::from_iter(ranges);
        let spans: Vec<pb::Span> =
            ranges.iter().map(|(_, keys, _)| Span { table, keys: keys.clone() }.into()).collect();
        let mut opening = Vec::new();
        for node in BTreeSet::from_iter(ranges.iter().flat_map(|(_, _, nodes)| nodes)) {
            let open = Peer::open(&self.link, &topology, node, spans.clone());
            opening.push(tokio::time::timeout(PIN_TIMEOUT, open));
        }
        let peers =
            futures::future::join_all(opening).await.into_iter().flatten().flatten().collect();
        Ok(Comparison { comparer: self, name: name.clone(), topology, table, ranges, peers })
    }
}

impl Comparison<'_> {
    /// The table as the coordinators describe it.
    pub fn registered(&self) -> anyhow::Result<Arc<dyn TableDescription>> {
        let decode = self.comparer.source.fingerprint_decoder();
        Ok(decode(&self.topology.tables[&self.name].fingerprint)?)
    }

    pub fn has_every_replica(&self) -> bool {
        (0..self.ranges.len() as u32).all(|range| self.absent(range).next().is_none())
    }

    pub fn has_every_range(&self) -> bool {
        (0..self.ranges.len() as u32)
            .all(|range| self.peers.iter().any(|peer| peer.pinned.contains(&range)))
    }

    /// The nodes of a range that have not pinned it.
    fn absent(&self, range: u32) -> impl Iterator<Item = &String> {
        let pinned = move |node: &String| {
            self.peers.iter().any(|peer| peer.name == *node && peer.pinned.contains(&range))
        };
        self.ranges[range as usize].2.iter().filter(move |node| !pinned(node))
    }

    /// With `name_keys`, the source is read a second time if anything differs.
    pub async fn compare(
        mut self,
        known: &dyn TableDescription,
        name_keys: bool,
        activity: Notice<'_>,
    ) -> anyhow::Result<Finding> {
        let identity = self.topology.source_identity().context("there is no source")?;
        let snapshot = &*self.comparer.source.snapshot(identity, activity).await?;
        for peer in &self.peers {
            peer.ask(Step::At(snapshot.position().0)).await?;
        }
        let mut source = vec![Sums::default(); self.ranges.len()];
        let mut rows = 0u64;
        let description = self
            .read_source(snapshot, known, |range, key, hash| {
                source[range as usize].add(key, hash);
                rows += 1;
                if rows.is_multiple_of(50_000) {
                    activity(format!("read {rows} rows of the source"));
                }
            })
            .await?;

        let mut mismatches = Vec::new();
        let mut differing = BTreeSet::new();
        let mut replicas_compared = 0;
        for (index, peer) in self.peers.iter_mut().enumerate() {
            for range in peer.pinned.clone() {
                let Answer::Sums(sums) = peer.answer().await? else {
                    bail!("node {} sent no sums", peer.name)
                };
                let expected =
                    &source.get(range as usize).context("a node answered for an unknown range")?.0;
                for (bucket, _) in (0..)
                    .zip(expected)
                    .filter(|(bucket, sum)| sums.buckets.get(*bucket as usize) != Some(sum))
                {
                    differing.insert(self.ranges[range as usize].0.0);
                    if mismatches.len() < BUCKETS_LISTED_MAX {
                        mismatches.push(Mismatch { peer: index, range, bucket });
                    }
                }
                replicas_compared += 1;
            }
        }
        let unchecked: BTreeSet<String> =
            (0..self.ranges.len() as u32).flat_map(|range| self.absent(range)).cloned().collect();
        let differences = if name_keys && !mismatches.is_empty() {
            self.name_keys(snapshot, known, &mismatches).await?
        } else {
            Vec::new()
        };
        let verdict = pb::Verdict {
            version: Some(
                Version { history: self.topology.history(), lsn: snapshot.position() }.into(),
            ),
            rows,
            replicas_compared,
            unchecked: unchecked.into_iter().collect(),
            ranges: differing.into_iter().collect(),
            differences,
        };
        Ok(Finding { verdict, description })
    }

    /// Visits the range, key and hash of each of the source's rows.
    async fn read_source(
        &self,
        snapshot: &dyn Snapshot,
        known: &dyn TableDescription,
        mut visit: impl FnMut(u32, &[u8], u64) + Send,
    ) -> anyhow::Result<Arc<dyn TableDescription>> {
        let index: SpanIndex<u32> = (self.ranges.iter().zip(0..))
            .map(|((_, keys, _), index)| (Span { table: self.table, keys: keys.clone() }, index))
            .collect();
        let mut visit_batch = |rows: Batch| {
            self.comparer.loads.note_headway();
            for row in rows.frames() {
                for (_, range) in index.containing(self.table, row.key()) {
                    visit(*range, row.key(), hash_row(row.key(), row.cells()));
                }
            }
        };
        Ok(snapshot.scan(&self.name, known, &mut visit_batch).await?)
    }

    async fn name_keys(
        &mut self,
        snapshot: &dyn Snapshot,
        known: &dyn TableDescription,
        mismatches: &[Mismatch],
    ) -> anyhow::Result<Vec<pb::Difference>> {
        let mut source: BTreeMap<(u32, u32), BTreeMap<Key, u64>> =
            mismatches.iter().map(|at| ((at.range, at.bucket), BTreeMap::new())).collect();
        let keep = |range, key: &[u8], hash| {
            _ = source
                .get_mut(&(range, bucket_of(key)))
                .map(|rows| rows.insert(key.to_vec().into(), hash))
        };
        self.read_source(snapshot, known, keep).await?;

        let mut differences = Vec::new();
        for of_replica in
            mismatches.chunk_by(|left, right| (left.peer, left.range) == (right.peer, right.range))
        {
            let peer = &mut self.peers[of_replica[0].peer];
            let span = of_replica[0].range;
            peer.ask(Step::List(pb::ListBuckets {
                span,
                buckets: of_replica.iter().map(|at| at.bucket).collect(),
            }))
            .await?;
            let Answer::Rows(listed) = peer.answer().await? else {
                bail!("node {} listed no rows", peer.name)
            };
            let stored: BTreeMap<Key, u64> =
                listed.keys.into_iter().map(Key).zip(listed.hashes).collect();
            let expected: BTreeMap<&Key, &u64> =
                of_replica.iter().flat_map(|at| &source[&(span, at.bucket)]).collect();
            // From a list that was cut short, a key's absence says nothing.
            let keys: BTreeSet<&Key> =
                stored.keys().chain(expected.keys().copied().filter(|_| !listed.is_cut)).collect();
            for key in keys.into_iter().filter(|key| stored.get(*key) != expected.get(key).copied())
            {
                let in_source = expected.contains_key(key);
                let in_replica = stored.contains_key(key);
                differences.push(pb::Difference {
                    node: peer.name.clone(),
                    key: key.0.clone(),
                    in_source,
                    in_replica,
                });
            }
        }
        differences.truncate(DIFFERENCES_MAX);
        Ok(differences)
    }
}
