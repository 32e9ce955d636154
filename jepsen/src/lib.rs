//! Drives a watchd cluster from outside: real processes, and faults between them.
//! As a library this crate is internal to watchd.

pub mod bench;
pub mod check;
mod cluster;
mod command;
mod connect;
pub mod ddl;
pub mod history;
mod hosts;
mod injector;
mod kafka;
pub mod mysql;
mod nats;
mod plant;
mod process;
mod proxy;
mod redis;
mod replicated;
pub mod report;
pub mod run;
pub mod sim;

use std::time::Duration;

pub use cluster::{Cluster, Database, Layout};
pub use command::Command;
pub use connect::Connect;
pub use kafka::{Kafka, KafkaSetup};
pub use nats::Nats;
pub use plant::Plant;
pub use process::{Process, free_address};
pub use proxy::{Flow, Impairment, Proxy};
pub use replicated::Replicated;

pub use self::redis::Redis;

/// Generous, since it only ever ends a run that has failed.
pub const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(25);

/// The database that a cluster under test reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum SourceKind {
    #[default]
    Postgres,
    Mysql,
}

/// As it is spelled on the command line.
pub fn name_of(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Asks `probe` until it has a value. `what` is what the error says that we waited for.
pub async fn eventually<T>(
    what: &str,
    mut probe: impl AsyncFnMut() -> Option<T>,
) -> anyhow::Result<T> {
    let wait = async {
        loop {
            if let Some(value) = probe().await {
                return value;
            }
            tokio::time::sleep(POLL).await;
        }
    };
    tokio::time::timeout(DEADLINE, wait)
        .await
        .map_err(|_| anyhow::anyhow!("waited {DEADLINE:?} in vain until {what}"))
}
