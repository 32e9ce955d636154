//! Reading rows once, through the nodes.

use watchd_net::clock;
use watchd_net::cluster::explain;
use watchd_proto::pb::Reason;
use watchd_proto::{Batch, Moment, Row, Version};

use crate::error::AttemptError;
use crate::stream::lineage::Lineage;
use crate::stream::signal::{Record, Table};
use crate::stream::snapshot::{Snapshot, Wanted};
use crate::{Client, Error, Fresh, Selection};

/// The rows of a selection at one version, in key order, from [`Client::scan`].
///
/// ```
/// # use serde_json::json;
/// # use watchd_sdk::testing::Source;
/// # use watchd_sdk::Error;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Error> {
/// # let source = Source::new();
/// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
/// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
/// # let watchd = source.connect().await;
/// let mut scan = watchd.scan("grants").await?;
/// println!("as of {}", scan.version());
/// while let Some(row) = scan.next().await? {
///     assert_eq!(row.text("resource"), Some("report"));
/// }
/// # Ok(()) }
/// ```
pub struct Scan {
    table: Table,
    /// An error stays, so that a scan that was cut short never seems to end.
    snapshot: Result<Snapshot, Error>,
    version: Version,
    rows: Batch,
}

/// The oldest version that a read may give. `None`: any.
async fn oldest(
    client: &Client,
    fresh: Fresh,
    began: Moment,
) -> Result<Option<Version>, AttemptError> {
    match (fresh, fresh.since(began)) {
        (Fresh::AtLeast(version), _) => Ok(Some(version)),
        (_, Some(since)) => Ok(Some(client.barrier_since(since).await?.version)),
        (_, None) => Ok(None),
    }
}

impl Scan {
    pub(crate) async fn open(
        client: &Client,
        selection: Selection,
        fresh: Fresh,
    ) -> Result<Scan, Error> {
        let name = selection.name()?;
        let began = clock::now();
        let mut retry = client.retry();
        loop {
            let attempt = async {
                let oldest = oldest(client, fresh, began).await?;
                let (topology, mut spans) = client.resolve(&[&selection]).await?;
                let oldest = oldest.map(|oldest| topology.carry(oldest));
                match oldest.filter(|oldest| oldest.history != topology.history()) {
                    Some(ended)
                        if fresh == Fresh::AtLeast(ended) && ended.history < topology.history() =>
                    {
                        let why = format!(
                            "version {ended} is from an earlier history: read with a new barrier"
                        );
                        return Err(Error::Stale(why).into());
                    }
                    Some(_) => {
                        return Err(AttemptError::Wait("the version is of another history".into()));
                    }
                    None => {}
                }
                let keys = spans.swap_remove(0).keys;
                let wanted = Wanted {
                    at_least: oldest.map(|oldest| oldest.lsn).unwrap_or_default(),
                    reason: Reason::Unspecified,
                    takes_frozen: true,
                };
                let lineage = &mut Lineage::default();
                let selected = (&topology.tables[&name], &keys);
                Ok((
                    Snapshot::open(client, &topology, selected, wanted, &retry, lineage).await?,
                    keys,
                ))
            };
            match attempt.await {
                Ok((snapshot, keys)) => {
                    let table = Table::new(name, 0, keys, snapshot.schema.clone());
                    let version = snapshot.version;
                    return Ok(Scan {
                        table,
                        version,
                        snapshot: Ok(snapshot),
                        rows: Batch::default(),
                    });
                }
                Err(failure) => retry.pause_after(client.link(), failure).await?,
            }
        }
    }

    #[doc(hidden)]
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// The version of every row.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The next row, or `None` after the last. If a node fails midway, start another scan.
    pub async fn next(&mut self) -> Result<Option<Row>, Error> {
        loop {
            let snapshot = self.snapshot.as_mut().map_err(|error| error.clone())?;
            let failure = match self.rows.pop_front().map(|frame| Record::new(&self.table, frame)) {
                Some(Ok(record)) => return Ok(Some(record.row)),
                Some(Err(malformed)) => malformed.into(),
                None => match snapshot.next().await {
                    Ok(None) => return Ok(None),
                    Ok(Some(rows)) => {
                        self.rows = rows;
                        continue;
                    }
                    Err(failure) => failure,
                },
            };
            let cut_short =
                |why| Error::Unavailable(format!("the scan is incomplete, so run it again: {why}"));
            self.snapshot = Err(match failure {
                AttemptError::Node { name, status } => {
                    cut_short(format!("node {name}: {}", explain(&status)))
                }
                AttemptError::Wait(why) => cut_short(why),
                AttemptError::Fatal(error) => error,
            });
        }
    }
}
