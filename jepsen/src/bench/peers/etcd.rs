//! One etcd member, and the few fields of its gRPC API that the benchmarks need.

use std::path::Path;

use anyhow::{Context, ensure};
use futures::{StreamExt, stream};
use prost::Message;
use prost::bytes::Bytes;
use tempfile::TempDir;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

use crate::{Process, eventually, free_address};

/// A put's key and value, or the start and end of the keys to watch.
#[derive(Clone, PartialEq, Message)]
struct Pair {
    #[prost(string, tag = "1")]
    first: String,
    #[prost(string, tag = "2")]
    second: String,
}

#[derive(Clone, PartialEq, Message)]
struct Operation {
    #[prost(message, required, tag = "2")]
    put: Pair,
}

#[derive(Clone, PartialEq, Message)]
struct Transaction {
    #[prost(message, repeated, tag = "2")]
    operations: Vec<Operation>,
}

#[derive(Clone, PartialEq, Message)]
struct WatchRequest {
    #[prost(message, required, tag = "1")]
    create: Pair,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchResponse {
    #[prost(bool, tag = "3")]
    created: bool,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<Event>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Event {
    #[prost(message, required, tag = "2")]
    pub entry: Entry,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    pub value: Bytes,
}

pub struct Etcd {
    pub process: Process,
    _root: TempDir,
}

#[derive(Clone)]
pub struct Connection(Grpc<Channel>);

impl Etcd {
    pub async fn start() -> anyhow::Result<Self> {
        let root = TempDir::with_prefix("watchd-etcd-")?;
        let address = free_address();
        let clients = format!("http://{address}");
        let peers = format!("http://{}", free_address());
        let arguments = vec![
            format!("--data-dir={}", root.path().join("data").display()),
            format!("--listen-client-urls={clients}"),
            format!("--advertise-client-urls={clients}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=default={peers}"),
        ];
        let mut process =
            Process::new(Path::new("etcd"), root.path(), "etcd", address, arguments).plain();
        process.start().context("install etcd")?;
        let etcd = Self { process, _root: root };
        let write = async || etcd.connect().await?.put([("ready".into(), String::new())]).await;
        eventually("etcd is up", async || write().await.ok()).await?;
        Ok(etcd)
    }

    pub async fn connect(&self) -> anyhow::Result<Connection> {
        let endpoint = watchd_proto::transport::endpoint(&self.process.address);
        Ok(Connection(Grpc::new(endpoint.context("it has an address")?.connect().await?)))
    }
}

impl Connection {
    /// In one transaction.
    pub async fn put(
        &mut self,
        entries: impl IntoIterator<Item = (String, String)>,
    ) -> anyhow::Result<()> {
        let put = |(first, second)| Operation { put: Pair { first, second } };
        let request =
            Request::new(Transaction { operations: entries.into_iter().map(put).collect() });
        self.0.ready().await?;
        let path = "/etcdserverpb.KV/Txn".parse()?;
        self.0.unary(request, path, ProstCodec::<_, ()>::default()).await?;
        Ok(())
    }

    /// On a stream of its own.
    pub async fn watch(
        &mut self,
        start: &str,
        end: &str,
    ) -> anyhow::Result<Streaming<WatchResponse>> {
        let create = WatchRequest { create: Pair { first: start.into(), second: end.into() } };
        let requests = Request::new(stream::iter([create]).chain(stream::pending()));
        self.0.ready().await?;
        let path = "/etcdserverpb.Watch/Watch".parse()?;
        let mut responses: Streaming<WatchResponse> =
            self.0.streaming(requests, path, ProstCodec::default()).await?.into_inner();
        ensure!(
            responses.message().await?.is_some_and(|first| first.created),
            "etcd refused a watch"
        );
        Ok(responses)
    }
}
