//! From a time to a cursor.

use std::time::{Duration, SystemTime};

use futures::future::try_join_all;
use watchd_net::clock;
use watchd_net::cluster::{Retry, within};
use watchd_proto::{Cursor, Lsn, Span, TableName, micros_of, pb, time_of};

use super::{by_node, route};
use crate::error::AttemptError;
use crate::{Client, Error, Selection};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn seek(
    client: &Client,
    selections: &[Selection],
    time: SystemTime,
    retry: &Retry,
) -> Result<Cursor, AttemptError> {
    let now = client.barrier_since(clock::now()).await?.version;
    let (topology, spans) = client.resolve(&Vec::from_iter(selections)).await?;
    if now.history != topology.history() {
        return Err(AttemptError::Wait("a new history has begun".into()));
    }
    let names = selections.iter().map(Selection::name).collect::<Result<Vec<_>, _>>()?;
    let tables: Vec<(TableName, Span)> = names.into_iter().zip(spans).collect();
    let mut pieces = Vec::new();
    for (name, span) in &tables {
        for route in route(&topology, &topology.tables[name], &span.keys, retry)? {
            pieces.push((route.node.clone(), route.span(span.table)));
        }
    }
    let topology = &topology;
    let since_micros = micros_of(time);
    let answers = try_join_all(by_node(pieces).into_iter().map(|(node, spans)| async move {
        let request = pb::SeekRequest { spans, since_micros, at_least: Some(now.into()) };
        let call = async { client.link().data(topology, &node)?.seek(request).await };
        match within(ANSWER_TIMEOUT, call).await {
            Ok(answer) => Ok(answer.into_inner()),
            Err(status) => Err(AttemptError::node(&node, status)),
        }
    }))
    .await?;

    let horizons = || answers.iter().flat_map(|answer| &answer.horizons);
    for (name, span) in &tables {
        let latest = horizons().max_by_key(|(_, horizon)| horizon.time_micros);
        if let Some((_, horizon)) = latest
            .filter(|(id, horizon)| **id == span.table.0 && horizon.time_micros > since_micros)
        {
            let horizon = time_of(horizon.time_micros);
            return Err(Error::BeyondHorizon { table: name.clone(), horizon }.into());
        }
    }
    if horizons().any(|(_, horizon)| horizon.lsn > now.lsn.0) {
        return Err(AttemptError::Wait("a table has only just been seeded".into()));
    }
    let before = answers.iter().map(|answer| Lsn(answer.before_lsn)).min().unwrap_or(now.lsn);
    let digests = selections.iter().map(|selection| selection.filter.digest());
    let filters = tables.iter().map(|(name, _)| name).zip(digests).collect();
    Ok(Cursor::issued(topology, now, tables.into()).with_filters(filters).at(before))
}
