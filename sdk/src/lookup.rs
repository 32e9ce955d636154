//! Reading the rows with some keys, at one version.
//!
//! Where one node has them all, that takes one call, and no socket if the node is in this process.
//! Otherwise it is a snapshot with a span for each key.

use std::collections::BTreeMap;
use std::sync::Arc;

use tonic::Code;
use watchd_net::clock;
use watchd_net::cluster::{Retry, within};
use watchd_proto::{
    Batch, History, Key, KeyCodec, KeyRange, Lsn, Malformed, Row, Table, Topology, Version, pb,
};

use crate::error::AttemptError;
use crate::oldest::{oldest, read_fresh};
use crate::stream::lineage::Lineage;
use crate::stream::node_snapshot::{self, ANSWER_TIMEOUT};
use crate::stream::snapshot::{Snapshot, Wanted};
use crate::{Client, Error, Fresh, KeyValues, Selection};

const KEYS_MAX: usize = 1000;
/// One row may be larger.
const ROWS_BYTES_MAX: usize = 64 << 20;

/// What a get has found.
pub struct Lookup {
    /// Of every row.
    pub version: Version,
    /// The same.
    pub schema: Arc<pb::Schema>,
    /// As they were asked for.
    pub keys: Vec<Key>,
    /// For each key.
    pub rows: Vec<Option<Row>>,
}

/// One attempt's view of the cluster.
struct Attempt<'a> {
    client: &'a Client,
    topology: &'a Topology,
    table: &'a Table,
    filter: &'a pb::Filter,
    /// Rows with other keys are absent.
    selected: KeyRange,
    keys: Vec<Key>,
    at_least: Lsn,
    retry: &'a Retry,
    lineage: Lineage,
}

/// Rows that were found, in batches.
type Found = (Version, Arc<pb::Schema>, Vec<Batch>);

impl Lookup {
    /// [`Client::get_many`], with what a gateway needs to check the answer against a grant.
    pub async fn run(
        client: &Client,
        selection: &Selection,
        keys: &[KeyValues],
        fresh: Fresh,
    ) -> Result<Self, Error> {
        if !(1..=KEYS_MAX).contains(&keys.len()) {
            return Err(Error::Invalid(format!("name from 1 to {KEYS_MAX} keys")));
        }
        read_fresh(client, fresh, |fresh| Self::run_at(client, selection, keys, fresh)).await
    }

    async fn run_at(
        client: &Client,
        selection: &Selection,
        keys: &[KeyValues],
        fresh: Fresh,
    ) -> Result<(Self, u64), Error> {
        let name = &selection.name()?;
        let began = clock::now();
        let mut retry = client.retry();
        let mut is_first = true;
        loop {
            let attempt = async {
                let (topology, at_least) = oldest(client, name, (fresh, began)).await?;
                client.check_columns(&topology, &[selection]).await?;
                let table = &topology.tables[name];
                let codec = KeyCodec::new(&table.schema)?;
                let keys = keys.iter().map(|key| codec.whole(&key.0));
                let attempt = Attempt {
                    client,
                    topology: &topology,
                    table,
                    filter: &selection.filter,
                    selected: selection.keys(&codec)?,
                    keys: keys.collect::<Result<_, _>>().map_err(Error::from)?,
                    at_least,
                    retry: &retry,
                    lineage: Lineage::default(),
                };
                attempt.run(is_first).await
            };
            match attempt.await {
                Ok(found) => return Ok(found),
                Err(failure) => Box::pin(retry.pause_after(client.link(), failure)).await?,
            }
            is_first = false;
        }
    }
}

impl Attempt<'_> {
    async fn run(mut self, prefers_local: bool) -> Result<(Lookup, u64), AttemptError> {
        let mut answer = if prefers_local { self.ask_local().await } else { None };
        if answer.is_none() && !self.table.hides_keys {
            answer = Box::pin(self.ask_one_node()).await?;
        }
        let found = match answer {
            Some((response, schema)) => self.admit(response, schema).await?,
            None => None,
        };
        let (version, schema, batches) = match found {
            Some(found) => found,
            None => Box::pin(self.take_snapshot()).await?,
        };
        let mut by_key = BTreeMap::new();
        for batch in &batches {
            for frame in batch.frames().filter(|it| self.selected.contains(it.key())) {
                let cells = batch.bytes().slice_ref(frame.cells());
                by_key.insert(frame.key(), Row::new(schema.clone(), cells)?);
            }
        }
        let rows = Vec::from_iter(self.keys.iter().map(|key| by_key.get(&*key.0).cloned()));
        // A key may be named twice.
        check_size(rows.iter().flatten().map(|row| row.cells().len()).sum(), rows.len())?;
        Ok((Lookup { version, schema, keys: self.keys, rows }, self.lineage.run()))
    }

    fn request(&self) -> pb::GetRequest {
        let repaired = |key: &Key| self.table.ranges.get(&key.0).last_repair;
        pb::GetRequest {
            table: self.table.id.0,
            keys: self.keys.iter().map(|key| key.0.clone()).collect(),
            at_least: Some(Version { history: self.topology.history(), lsn: self.at_least }.into()),
            revision: self.keys.iter().map(repaired).max().unwrap_or(0),
            filter: self.filter.or_none().cloned(),
            spans: Vec::new(),
        }
    }

    fn has_every_key(&self, node: &str) -> bool {
        let has = |key: &Key| self.table.ranges.get(&key.0).replicas.iter().any(|it| it == node);
        self.keys.iter().all(has)
    }

    /// If it fails, as while it loads the range, the owner is asked at once.
    async fn ask_local(&self) -> Option<(pb::GetResponse, Arc<pb::Schema>)> {
        let local = self.client.link().local()?;
        let is_usable = self.has_every_key(local.name()) && local.is_fed(self.topology);
        is_usable.then(|| local.get(self.request()))?.await.ok()
    }

    /// `None` if that takes a snapshot.
    async fn ask_one_node(
        &self,
    ) -> Result<Option<(pb::GetResponse, Arc<pb::Schema>)>, AttemptError> {
        let choose = |key: &Key| {
            self.retry.choose_replica(self.topology, &self.table.ranges.get(&key.0).replicas)
        };
        let Some(node) = choose(&self.keys[0]) else { return Ok(None) };
        if self.keys.iter().any(|key| choose(key) != Some(node)) {
            return Ok(None);
        }
        let call = node_snapshot::get((self.client.link(), self.topology, node), self.request());
        match within(ANSWER_TIMEOUT, call).await {
            Ok(answer) => Ok(Some(answer)),
            Err(status) if status.code() == Code::Unavailable => {
                Err(AttemptError::node(node, status))
            }
            // The rows are large, or the node lacks this call. Any other refusal comes again there.
            Err(_) => Ok(None),
        }
    }

    /// `None` if the rows are of a version that was not observed, from which only a snapshot can go on.
    async fn admit(
        &mut self,
        response: pb::GetResponse,
        schema: Arc<pb::Schema>,
    ) -> Result<Option<Found>, AttemptError> {
        let start = response.start.ok_or(Malformed("get"))?;
        if start.observed_lsn > start.lsn {
            return Ok(None);
        }
        let present = self.topology.history();
        let history =
            if start.frozen_history == 0 { present } else { History(start.frozen_history) };
        if history == present {
            self.lineage.admit(self.client, present, start.sighting).await?;
        }
        let version = Version { history, lsn: Lsn(start.lsn) };
        Ok(Some((version, schema, vec![Batch::parse(response.rows)?])))
    }

    async fn take_snapshot(&mut self) -> Result<Found, AttemptError> {
        let mut keys = self.keys.clone();
        keys.sort();
        keys.dedup();
        let spans = Vec::from_iter(keys.into_iter().map(KeyRange::prefixed));
        let wanted = Wanted {
            at_least: self.at_least,
            reason: pb::Reason::Unspecified,
            takes_frozen: true,
            filter: self.filter,
            is_lookup: false,
        };
        let Self { client, topology, table, retry, lineage, .. } = self;
        let mut snapshot =
            Snapshot::open(client, topology, (table, &spans), wanted, retry, lineage).await?;
        let mut batches = Vec::new();
        let mut bytes = 0;
        while let Some(rows) = snapshot.next().await? {
            bytes += rows.frames().map(|row| row.cells().len()).sum::<usize>();
            check_size(bytes, spans.len())?;
            batches.push(rows);
        }
        Ok((snapshot.version, snapshot.schema, batches))
    }
}

fn check_size(bytes: usize, keys: usize) -> Result<(), Error> {
    let mib = ROWS_BYTES_MAX >> 20;
    let advice = || Error::Invalid(format!("the rows take more than {mib} MiB: name fewer keys"));
    (bytes <= ROWS_BYTES_MAX || keys == 1).then_some(()).ok_or_else(advice)
}
