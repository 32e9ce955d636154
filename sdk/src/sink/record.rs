//! What the cluster remembers of a sink.

use std::sync::Arc;

use tokio::sync::OnceCell;
use tonic::{Response, Status};
use watchd_net::Channel;
use watchd_net::cluster::CALL_TIMEOUT;
use watchd_proto::pb::sink_service_client::SinkServiceClient;
use watchd_proto::{TableName, pb, time_of};

use crate::error::AttemptError;
use crate::{Client, Cursor, Error, Selection, Version};

/// The cluster's record of a sink, from [`SinkBuilder::record`](super::SinkBuilder::record).
///
/// A sink that forwards changes cannot make up for a lost cursor with a snapshot. When its
/// [`claim`](super::Sink::claim) finds no cursor, it asks here where to start.
///
/// ```no_run
/// # use watchd_sdk::sink::{Claim, Ledger, SinkError, SinkRecord, Start};
/// // In `Sink::claim`, after `Ledger::claim`. Store the ledger, and return it.
/// async fn restore(ledger: &mut Ledger, claim: &Claim, record: &SinkRecord) -> Result<(), SinkError> {
///     if ledger.entries_of(claim).all(|entry| entry.cursor.is_some()) {
///         return Ok(());
///     }
///     let start = record.start().await.map_err(|error| SinkError::Retry(error.to_string()))?;
///     let (Start::First(cursor) | Start::Begun(cursor) | Start::Committed(cursor)) = start;
///     ledger.advance(claim, &cursor)
/// }
/// ```
#[derive(Clone)]
pub struct SinkRecord {
    pub(super) client: Client,
    pub(super) name: String,
    pub(super) tables: Vec<Selection>,
    /// Where the source was before this instance first turned to its target.
    pub(super) launched: Arc<OnceCell<Version>>,
}

/// Where a sink that has no cursor starts. [`SinkRecord`] has an example.
///
/// If the nodes' logs no longer reach back to the cursor, the sink gets a resync.
#[derive(Clone, Debug)]
pub enum Start {
    /// It has never run, and starts from when it was launched. The cluster has stored this position.
    First(Cursor),
    /// An earlier run started here, and the cluster has heard of no commit since.
    Begun(Cursor),
    /// An earlier run committed this. It may have got some seconds further, and those changes come again.
    Committed(Cursor),
}

impl SinkRecord {
    /// Where to start with no cursor. Call it only from [`Sink::claim`](super::Sink::claim).
    pub async fn start(&self) -> Result<Start, Error> {
        let launched = self.launched().await?;
        let now = self.client.cursor_at(self.tables.clone(), time_of(i64::MAX)).await?;
        let origin = Some(launched.into());
        let request = &pb::BeginSinkRequest { name: self.name.clone(), origin };
        let begin = |mut leader: SinkServiceClient<_>| async move {
            leader.begin_sink(request.clone()).await
        };
        let record = self.call(begin).await?.record.unwrap_or_default();
        match (record.version, record.origin) {
            (Some(version), _) => Ok(Start::Committed(self.cursor_at(version.into(), &now)?)),
            (None, begun) if begun == origin => Ok(Start::First(self.cursor_at(launched, &now)?)),
            (None, Some(begun)) => Ok(Start::Begun(self.cursor_at(begun.into(), &now)?)),
            (None, None) => Err(Error::Unavailable("the sink's record was dropped".into())),
        }
    }

    /// The first call fixes it, so that a target which is away at a first start costs no changes.
    pub(super) async fn launched(&self) -> Result<Version, Error> {
        let now = async || {
            Ok(self.client.cursor_at(self.tables.clone(), time_of(i64::MAX)).await?.version())
        };
        self.launched.get_or_try_init(now).await.copied()
    }

    /// The tables may have been seeded again since `version`. Their logs then start after it, so a
    /// node answers this cursor with a resync, as it would the one that was lost.
    fn cursor_at(&self, version: Version, now: &Cursor) -> Result<Cursor, Error> {
        let names = self.table_names()?;
        let spans =
            names.iter().filter_map(|name| Some((name.clone(), now.span_of(name)?.clone())));
        let cursor = Cursor::issued(&self.client.link().topology(), version, spans.collect());
        Ok(cursor.with_filters(names.iter().map(|name| (name, now.filter_of(name))).collect()))
    }

    pub(super) fn table_names(&self) -> Result<Vec<TableName>, Error> {
        self.tables.iter().map(Selection::name).collect()
    }

    pub(super) async fn recall(&self) -> Result<pb::RecallSinkResponse, Error> {
        let request = &pb::RecallSinkRequest { name: self.name.clone() };
        self.call(|mut leader| async move { leader.recall_sink(request.clone()).await }).await
    }

    pub(super) async fn has_position(&self) -> Result<bool, Error> {
        let record = self.recall().await?.record.unwrap_or_default();
        Ok(record.version.or(record.origin).is_some())
    }

    /// If the coordinators do not hear of it, they take the instance for killed.
    pub(super) async fn end(&self, request: &pb::EndSinkRequest) {
        let end = |mut leader: SinkServiceClient<_>| async move {
            match leader.end_sink(request.clone()).await {
                // It never joined, so there is nothing to remember.
                Err(status) if status.code() == tonic::Code::NotFound => {
                    Ok(Response::new(pb::EndSinkResponse {}))
                }
                answer => answer,
            }
        };
        // Long enough for an election, and short enough for a process that must exit.
        _ = tokio::time::timeout(CALL_TIMEOUT * 2, self.call(end)).await;
    }

    async fn call<T, F>(&self, call: impl Fn(SinkServiceClient<Channel>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let link = self.client.link();
        let mut retry = self.client.retry();
        loop {
            let on_channel = |channel| call(SinkServiceClient::new(channel));
            let status = match link.call_leader_on(CALL_TIMEOUT, on_channel).await {
                Ok(answer) => return Ok(answer),
                Err(status) => status,
            };
            retry.pause_after(link, AttemptError::leader(&status)).await?;
        }
    }
}
