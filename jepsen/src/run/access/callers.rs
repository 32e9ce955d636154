//! Requests and streams with a right to an answer, and without one. They go round the proxies.

use std::time::Duration;

use futures::future::join_all;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use watchd_sdk::Signal;

use super::credentials::{Credentials, METRICS, TokenOwner};
use crate::POLL;
use crate::history::Stopwatch;
use crate::history::access::{Request, Stream};
use crate::run::network::Party;
use crate::run::workload::TABLES;

/// What every request and stream asks a node for.
pub const TABLE: &str = TABLES[0];
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    name: &'a str,
    secret: Option<&'a str>,
    is_encrypted: bool,
}

/// A watch that is read until this is dropped.
pub struct OpenStream {
    via: String,
    /// Of its newest progress. Zero until it has had one.
    lsn: watch::Receiver<u64>,
    _reader: AbortOnDropHandle<anyhow::Result<()>>,
}

impl TokenOwner {
    pub fn caller(&self) -> Caller<'_> {
        Caller { name: &self.token.name, secret: Some(&self.secret), is_encrypted: true }
    }
}

impl OpenStream {
    fn new<F>(via: String, read: impl FnOnce(watch::Sender<u64>) -> F) -> Self
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let (newest, lsn) = watch::channel(0);
        Self { via, lsn, _reader: AbortOnDropHandle::new(tokio::spawn(read(newest))) }
    }

    pub fn check_flows(&self) -> anyhow::Result<()> {
        anyhow::ensure!(*self.lsn.borrow() > 0, "a new token's watch {} has no progress", self.via);
        Ok(())
    }

    pub fn leave(self, owner: &TokenOwner, now: Duration) -> Stream {
        let lsn = *self.lsn.borrow();
        Stream { caller: owner.token.name.clone(), via: self.via, lsn, left: now }
    }
}

impl Credentials {
    /// Nobody may serve any of them.
    pub(super) fn unauthorized_callers(&self) -> [Caller<'_>; 4] {
        [
            Caller { name: "a caller with no token", secret: None, is_encrypted: true },
            Caller { name: "a guesser", secret: Some("watchd_guess"), is_encrypted: true },
            self.neighbour.caller(),
            Caller { is_encrypted: false, ..self.consumer.caller() },
        ]
    }

    /// Asks each node for rows and each coordinator for metrics. Returns those that answered.
    pub(super) async fn ask_all(
        &self,
        members: &[(Party, String)],
        stopwatch: Stopwatch,
        caller: Caller<'_>,
    ) -> Vec<Request> {
        let ask = async |(member, address): &(Party, String)| {
            let (resource, path) = match member {
                Party::Node(_) => (TABLE, format!("v1/scan?table={TABLE}&to=10&fresh=any")),
                _ => (METRICS, METRICS.into()),
            };
            let scheme = if caller.is_encrypted { "https" } else { "http" };
            let mut request = self.http.get(format!("{scheme}://{address}/{path}"));
            if let Some(secret) = caller.secret {
                request = request.bearer_auth(secret);
            }
            let sent = stopwatch.now();
            let status = request.timeout(ANSWER_TIMEOUT).send().await.ok()?.status();
            (!status.is_server_error()).then(|| Request {
                caller: caller.name.into(),
                member: member.to_string(),
                resource: resource.into(),
                is_encrypted: caller.is_encrypted,
                sent,
                was_served: status.is_success(),
            })
        };
        join_all(members.iter().map(ask)).await.into_iter().flatten().collect()
    }

    /// One over HTTP on each node, and one of the SDK, which dials again when it is refused.
    pub(super) fn open_streams(
        &self,
        members: &[(Party, String)],
        endpoints: String,
        owner: &TokenOwner,
    ) -> Vec<OpenStream> {
        let nodes = members.iter().filter(|(member, _)| matches!(member, Party::Node(_)));
        let over_http = nodes.map(|(node, address)| {
            let request = self.http.get(format!("https://{address}/v1/watch?table={TABLE}&to=10"));
            let request = request.bearer_auth(&owner.secret);
            OpenStream::new(format!("over HTTP from {node}"), |newest| read_lines(request, newest))
        });
        let options = self.options_of(owner);
        let over_grpc = OpenStream::new("over gRPC".into(), async move |newest| {
            let mut watch = options.connect(&endpoints).await?.watch([TABLE])?;
            loop {
                match watch.next().await {
                    Ok(Signal::Progress(at)) => _ = newest.send_replace(at.version().lsn.0),
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(POLL).await,
                }
            }
        });
        over_http.chain([over_grpc]).collect()
    }
}

async fn read_lines(
    request: reqwest::RequestBuilder,
    newest: watch::Sender<u64>,
) -> anyhow::Result<()> {
    let mut response = request.send().await?;
    let mut unread = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        unread.extend(chunk);
        while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            let line: serde_json::Value = serde_json::from_slice(unread.drain(..=end).as_slice())?;
            if let Some(version) = line["version"].as_str().filter(|_| line["type"] == "progress") {
                newest.send_replace(version.parse::<watchd_sdk::Version>()?.lsn.0);
            }
        }
    }
    Ok(())
}
