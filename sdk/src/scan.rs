//! Reading rows once, through the nodes.

use watchd_net::clock;
use watchd_net::cluster::explain;
use watchd_proto::pb::Reason;
use watchd_proto::{Batch, KeyCodec, KeyRange, Row, Version, pb};

use crate::error::AttemptError;
use crate::oldest::{oldest, read_fresh};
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
    missing_index: Option<String>,
}

impl Scan {
    pub(crate) async fn open(
        client: &Client,
        selection: Selection,
        fresh: Fresh,
    ) -> Result<Scan, Error> {
        read_fresh(client, fresh, |fresh| Self::open_at(client, &selection, fresh)).await
    }

    async fn open_at(
        client: &Client,
        selection: &Selection,
        fresh: Fresh,
    ) -> Result<(Scan, u64), Error> {
        let name = selection.name()?;
        let began = clock::now();
        let mut retry = client.retry();
        loop {
            let attempt = async {
                let (topology, at_least) = oldest(client, &name, (fresh, began)).await?;
                client.check_columns(&topology, &[selection]).await?;
                let table = &topology.tables[&name];
                let codec = KeyCodec::new(&table.schema)?;
                let keys = selection.keys(&codec)?;
                let filter = &selection.filter;
                let is_by_key = filter.listed_columns().any(|it| it == codec.columns()[0].name);
                let is_lookup =
                    !is_by_key && filter.listed_columns().any(|it| topology.has_index(&name, it));
                let reads_all = !is_lookup && !is_by_key && keys == KeyRange::default();
                let reason = Reason::Unspecified;
                let wanted = Wanted { at_least, reason, takes_frozen: true, filter, is_lookup };
                let lineage = &mut Lineage::default();
                let selected = (table, std::slice::from_ref(&keys));
                let snapshot =
                    Snapshot::open(client, &topology, selected, wanted, &retry, lineage).await?;
                let scan = Scan {
                    table: Table::new(name.clone(), 0, keys, snapshot.schema.clone()),
                    version: snapshot.version,
                    snapshot: Ok(snapshot),
                    rows: Batch::default(),
                    missing_index: reads_all.then(|| best_index(filter, &table.schema)).flatten(),
                };
                Ok((scan, lineage.run()))
            };
            match attempt.await {
                Ok(opened) => return Ok(opened),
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

    /// If the nodes are reading the whole table for it: a column whose index would spare them that.
    /// `watchd index add` adds one.
    pub fn missing_index(&self) -> Option<&str> {
        self.missing_index.as_deref()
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

/// Few rows are likely to share a value, unless that is NULL or a boolean.
fn best_index(filter: &pb::Filter, schema: &pb::Schema) -> Option<String> {
    let is_bool =
        |name: &str| schema.find(name).is_ok_and(|it| schema.columns[it].kind() == pb::Kind::Bool);
    let rank = |it: &&pb::Condition| (it.null || is_bool(&it.column), it.values.len());
    Some(filter.conditions.iter().min_by_key(rank)?.column.clone())
}
