//! Comparing a table's replicas with the source at one exact version, while writes go on.
//!
//! The replicas pin their rows first, and the source's snapshot is taken after that, so its version
//! is at or above every pin. Each replica then takes its pinned rows there through its log. Only
//! checksums travel, until some differ.

pub mod answer;
mod digest;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use watchd_net::cluster::{explain, within};
use watchd_proto::pb::checksum_request::Step;
use watchd_proto::pb::checksum_response::Answer;
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{
    Key, KeyRange, Lsn, RangeId, Span, SpanIndex, TableId, TableName, Topology, Version, pb,
};

use self::digest::{Sums, bucket_of, hash_row};
use crate::node::Node;
use crate::source::catalog::Fingerprint;
use crate::source::seed::Frozen;

const PIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A replica reads a whole range for each answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// Keys are named in this many differing buckets, and no more than this many keys.
const BUCKETS_LISTED_MAX: usize = 32;
const DIFFERENCES_MAX: usize = 100;

pub struct Audit<'a> {
    node: &'a Node,
    topology: &'a Topology,
    name: &'a TableName,
    table: TableId,
    ranges: Vec<(RangeId, KeyRange, &'a [String])>,
    peers: Vec<Peer>,
}

/// A node that has pinned some of the ranges.
struct Peer {
    name: String,
    requests: mpsc::Sender<pb::ChecksumRequest>,
    answers: Streaming<pb::ChecksumResponse>,
    /// By index of range: an LSN by which its rows had been seeded.
    pinned: BTreeMap<u32, u64>,
}

pub struct Finding {
    pub verdict: pb::Verdict,
    /// The table as the source's snapshot showed it.
    pub fingerprint: Arc<Fingerprint>,
}

/// A bucket of a range in which a peer's sum differs.
struct Mismatch {
    peer: usize,
    range: u32,
    bucket: u32,
}

impl Peer {
    async fn open(
        node: &Node,
        topology: &Topology,
        name: &str,
        spans: Vec<pb::Span>,
    ) -> anyhow::Result<Self> {
        let (requests, outgoing) = mpsc::channel(1);
        let step = Some(Step::Pin(pb::PinSpans { history: topology.history().0, spans }));
        requests.send(pb::ChecksumRequest { step }).await?;
        let mut client = PeerServiceClient::new(
            node.link.channel(topology.address_of(name).unwrap_or_default())?,
        );
        let answers = client.checksum(ReceiverStream::new(outgoing)).await?.into_inner();
        let mut peer = Self { name: name.to_owned(), requests, answers, pinned: BTreeMap::new() };
        let Answer::Pinned(pinned) = peer.answer().await? else { bail!("node {name} did not pin") };
        peer.pinned = pinned.spans;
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

impl<'a> Audit<'a> {
    /// Pins the table on every node that has some of it and answers.
    pub async fn pin(
        node: &'a Node,
        topology: &'a Topology,
        table: TableId,
    ) -> anyhow::Result<Self> {
        let (name, entry) =
            topology.table_by_id(table).context("the table has been seeded again, or has gone")?;
        let ranges: Vec<_> = entry
            .ranges
            .iter()
            .map(|(keys, range)| (range.id, keys, &range.replicas[..]))
            .collect();
        let spans: Vec<pb::Span> =
            ranges.iter().map(|(_, keys, _)| Span { table, keys: keys.clone() }.into()).collect();
        let holders: BTreeSet<&String> =
            ranges.iter().flat_map(|(_, _, holders)| *holders).collect();
        let open = |name: &'a String| {
            tokio::time::timeout(PIN_TIMEOUT, Peer::open(node, topology, name, spans.clone()))
        };
        let peers = futures::future::join_all(holders.into_iter().map(open))
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect();
        Ok(Self { node, topology, name, table, ranges, peers })
    }

    /// The holders of a range that have not pinned it.
    fn absent(&self, range: u32) -> impl Iterator<Item = &String> {
        let pinned = move |holder: &String| {
            self.peers.iter().any(|peer| peer.name == *holder && peer.pinned.contains_key(&range))
        };
        self.ranges[range as usize].2.iter().filter(move |holder| !pinned(holder))
    }

    /// Whether each range is pinned by all of its holders, or by one that had its rows at `lsn`
    /// already. That one speaks for the absent: whatever has happened since, happened to it too.
    pub fn speaks_for_all_since(&self, lsn: Lsn) -> bool {
        (0..self.ranges.len() as u32).all(|range| {
            let mut seeded =
                self.peers.iter().filter_map(|peer| peer.pinned.get(&range)).peekable();
            seeded.peek().is_some()
                && (self.absent(range).next().is_none() || seeded.any(|seeded| *seeded <= lsn.0))
        })
    }

    /// With `name_keys`, the source is read a second time if anything differs.
    pub async fn compare(
        mut self,
        known: &Fingerprint,
        name_keys: bool,
        activity: impl Fn(String),
    ) -> anyhow::Result<Finding> {
        let identity = self
            .topology
            .source
            .as_ref()
            .and_then(|source| source.identity.as_ref())
            .context("there is no source")?;
        let frozen = Frozen::open(&self.node.source, identity, &activity).await?;
        for peer in &self.peers {
            peer.ask(Step::At(frozen.lsn.0)).await?;
        }
        let (mut source, mut rows) = (vec![Sums::default(); self.ranges.len()], 0u64);
        let fingerprint = self
            .read_source(&frozen, known, |range, key, hash| {
                source[range as usize].add(key, hash);
                rows += 1;
                if rows.is_multiple_of(50_000) {
                    activity(format!("read {rows} rows of the source"));
                }
            })
            .await?;

        let (mut mismatches, mut differing, mut replicas_compared) =
            (Vec::new(), BTreeSet::new(), 0);
        for (index, peer) in self.peers.iter_mut().enumerate() {
            for range in peer.pinned.keys().copied().collect::<Vec<_>>() {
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
            self.name_keys(&frozen, known, &mismatches).await?
        } else {
            Vec::new()
        };
        let verdict = pb::Verdict {
            version: Some(Version { history: self.topology.history(), lsn: frozen.lsn }.into()),
            rows,
            replicas_compared,
            unchecked: unchecked.into_iter().collect(),
            ranges: differing.into_iter().collect(),
            differences,
        };
        Ok(Finding { verdict, fingerprint })
    }

    /// Visits the range, key and hash of each of the source's rows.
    async fn read_source(
        &self,
        frozen: &Frozen,
        known: &Fingerprint,
        mut visit: impl FnMut(u32, &[u8], u64),
    ) -> anyhow::Result<Arc<Fingerprint>> {
        let index: SpanIndex<u32> = (self.ranges.iter().zip(0..))
            .map(|((_, keys, _), index)| (Span { table: self.table, keys: keys.clone() }, index))
            .collect();
        let read = async {
            let mut copy = frozen.copy(self.name, known, &[KeyRange::default()]).await?;
            while let Some(rows) = copy.next().await? {
                self.node.loads.headway.fetch_add(1, Ordering::Relaxed);
                for row in rows.frames() {
                    index.holding(self.table, row.key()).iter().for_each(|(_, range)| {
                        visit(*range, row.key(), hash_row(row.key(), row.cells()))
                    });
                }
            }
            Ok(copy.fingerprint)
        };
        Ok(frozen.giving_way(read).await?)
    }

    async fn name_keys(
        &mut self,
        frozen: &Frozen,
        known: &Fingerprint,
        mismatches: &[Mismatch],
    ) -> anyhow::Result<Vec<pb::Difference>> {
        let mut source: BTreeMap<(u32, u32), BTreeMap<Key, u64>> =
            mismatches.iter().map(|at| ((at.range, at.bucket), BTreeMap::new())).collect();
        let keep = |range, key: &[u8], hash| {
            _ = source
                .get_mut(&(range, bucket_of(key)))
                .map(|rows| rows.insert(key.to_vec().into(), hash))
        };
        self.read_source(frozen, known, keep).await?;

        let mut differences = Vec::new();
        for of_replica in
            mismatches.chunk_by(|left, right| (left.peer, left.range) == (right.peer, right.range))
        {
            let (peer, span) = (&mut self.peers[of_replica[0].peer], of_replica[0].range);
            peer.ask(Step::List(pb::ListBuckets {
                span,
                buckets: of_replica.iter().map(|at| at.bucket).collect(),
            }))
            .await?;
            let Answer::Rows(listed) = peer.answer().await? else {
                bail!("node {} listed no rows", peer.name)
            };
            let held: BTreeMap<Key, u64> =
                listed.keys.into_iter().map(Key).zip(listed.hashes).collect();
            let expected: BTreeMap<&Key, &u64> =
                of_replica.iter().flat_map(|at| &source[&(span, at.bucket)]).collect();
            // From a list that was cut short, a key's absence says nothing.
            let keys: BTreeSet<&Key> =
                held.keys().chain(expected.keys().copied().filter(|_| !listed.is_cut)).collect();
            for key in keys.into_iter().filter(|key| held.get(*key) != expected.get(key).copied()) {
                let (in_source, in_replica) = (expected.contains_key(key), held.contains_key(key));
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
