//! The way from the nodes to PostgreSQL, on which the stream can be held apart from the queries.

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::Proxy;

/// It reads each connection's startup message, so it needs `sslmode=disable`.
pub struct Link {
    pub address: String,
    pub replication: Proxy,
    pub queries: Proxy,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    pub async fn to(postgres: &str) -> anyhow::Result<Self> {
        let replication = Proxy::to(postgres).await?;
        let queries = Proxy::to(postgres).await?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?.to_string();
        let targets = [replication.address.clone(), queries.address.clone()];
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(route(client, targets.clone()));
            }
        });
        Ok(Self { address, replication, queries, _task: AbortOnDropHandle::new(task) })
    }
}

async fn route(mut client: TcpStream, [replication, queries]: [String; 2]) -> std::io::Result<()> {
    let length = client.read_u32().await?;
    let mut startup = length.to_be_bytes().to_vec();
    (&mut client).take(u64::from(length).saturating_sub(4)).read_to_end(&mut startup).await?;
    let is_replication = startup.split(|byte| *byte == 0).any(|word| word == b"replication");
    let mut server = TcpStream::connect(if is_replication { replication } else { queries }).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    server.write_all(&startup).await?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}
