//! Reading rows once, through the nodes.

use watchd_proto::pb::Reason;
use watchd_proto::{Batch, KeyRange, Row, Version};

use crate::cluster::clock::Moment;
use crate::cluster::link::explain;
use crate::cluster::patience::Setback;
use crate::stream::signal::{Record, Table};
use crate::stream::snapshot::Snapshot;
use crate::{Client, Error, Selection};

/// The rows of a selection at one version, in key order, from [`Client::scan`].
pub struct Scan {
    table: Table,
    /// An error stays, so that a scan that was cut short never seems to end.
    snapshot: Result<Snapshot, Error>,
    version: Version,
    rows: Batch,
}

impl Scan {
    pub(crate) async fn start(client: &Client, selection: Selection) -> Result<Self, Error> {
        let (name, began, mut patience) = (selection.name()?, Moment::now(), client.patience());
        loop {
            let attempt = async {
                let barrier = client.barrier_since(began).await?.version;
                let (topology, spans) = client.resolve(&[&selection]).await?;
                if barrier.history != topology.history() {
                    return Err(Setback::Wait("a new history has begun".into()));
                }
                let selected = (&topology.tables[&name], &spans[0].keys);
                let wanted = (barrier.lsn, Reason::Unspecified);
                Snapshot::open(client.link(), &topology, selected, wanted, &patience).await
            };
            match attempt.await {
                Ok(snapshot) => {
                    let table = Table::new(name, 0, KeyRange::default(), snapshot.schema.clone());
                    return Ok(Self {
                        table,
                        version: snapshot.version,
                        snapshot: Ok(snapshot),
                        rows: Batch::default(),
                    });
                }
                Err(setback) => patience.endure(client.link(), setback).await?,
            }
        }
    }

    /// The version of every row.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The next row, or `None` after the last. If a node fails midway, start another scan.
    pub async fn next(&mut self) -> Result<Option<Row>, Error> {
        loop {
            let snapshot = self.snapshot.as_mut().map_err(|error| error.clone())?;
            let setback = match self.rows.pop_front().map(|frame| Record::new(&self.table, frame)) {
                Some(Ok(record)) => return Ok(Some(record.row)),
                Some(Err(malformed)) => malformed.into(),
                None => match snapshot.next().await {
                    Ok(None) => return Ok(None),
                    Ok(Some(rows)) => {
                        self.rows = rows;
                        continue;
                    }
                    Err(setback) => setback,
                },
            };
            let cut_short =
                |why| Error::Unavailable(format!("the scan is incomplete, so run it again: {why}"));
            self.snapshot = Err(match setback {
                Setback::Node { name, status } => {
                    cut_short(format!("node {name}: {}", explain(&status)))
                }
                Setback::Wait(why) => cut_short(why),
                Setback::Failed(error) => error,
            });
        }
    }
}
