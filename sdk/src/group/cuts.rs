//! Where to cut a new group, so that its first ranges hold about as many rows each.

use std::time::Duration;

use watchd_net::cluster::{Retry, within};
use watchd_net::filtered;
use watchd_proto::{Key, KeyCodec, KeyRange, Table, Topology, pb};

use crate::Client;
use crate::error::AttemptError;
use crate::stream::route;

/// The ranges into which a new group is cut, if the table has that many shard keys.
const RANGES: u64 = 16;
/// A node reads a whole range to sample it.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(30);

/// With no column, the shard key is the leading columns of the key.
pub async fn sample(
    client: &Client,
    (topology, table): (&Topology, &Table),
    (shard_key, column): (&KeyCodec, Option<&str>),
    retry: &Retry,
) -> Result<Vec<Key>, AttemptError> {
    let mut samples = Vec::new();
    for route in route(topology, table, &KeyRange::default(), retry)? {
        let span = Some(route.span(table.id));
        let request = pb::SampleRequest { span, column: column.unwrap_or_default().to_owned() };
        let request = filtered(column.is_some(), request);
        let node = route.node;
        let call = async { client.link().data(topology, &node)?.sample(request).await };
        let sample = within(SAMPLE_TIMEOUT, call)
            .await
            .map_err(|status| AttemptError::node(&node, status))?
            .into_inner();
        for key in sample.keys {
            samples.push((shard_key.truncate(&key, shard_key.columns().len())?, sample.stride));
        }
    }
    samples.sort();
    Ok(quantiles(samples))
}

/// Cuts that share the rows about evenly, given sorted keys and how many rows each stands for.
fn quantiles(samples: Vec<(Key, u64)>) -> Vec<Key> {
    let total: u64 = samples.iter().map(|(_, rows)| rows).sum();
    let mut cuts = Vec::new();
    let mut before = 0;
    let mut last_share = 0;
    for rows_of_key in samples.chunk_by(|left, right| left.0 == right.0) {
        let share = before * RANGES / total.max(1);
        if share > last_share {
            cuts.push(rows_of_key[0].0.clone());
            last_share = share;
        }
        before += rows_of_key.iter().map(|(_, rows)| rows).sum::<u64>();
    }
    cuts
}
