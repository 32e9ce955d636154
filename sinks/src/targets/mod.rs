//! The brokers and stores that sinks write to and read from, each in a folder and behind a feature.
//!
//! A target implements any of [`Broker`] for `relay`, [`Store`] for `sync` and [`Logs`] for `ingest`,
//! and is listed here.

#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "kafka", feature = "redis"))]
mod tls_files;

use std::sync::{Arc, LazyLock};

use clap::Args;
use tokio_util::task::TaskTracker;
use watchd_sdk::sink::SinkError;

use crate::ingest::Logs;
use crate::keyed::Store;
use crate::relay::Broker;
use crate::{inline_or_file, stop};

type Parse = fn(&str, &Options) -> Result<Target, SinkError>;

/// By the schemes of their URLs.
const TARGETS: &[(&[&str], Parse)] = &[
    #[cfg(feature = "kafka")]
    (&["kafka", "kafkas"], kafka::parse),
    #[cfg(feature = "nats")]
    (&["nats", "tls"], nats::parse),
    #[cfg(feature = "redis")]
    (&["redis", "rediss"], redis::parse),
];

/// What targets still do for sinks that have been dropped. Each task has a time limit.
static CLEANUPS: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// To be called before the process exits.
pub async fn await_cleanups() {
    CLEANUPS.close();
    CLEANUPS.wait().await;
}

/// The flags of `sync` that only one target knows.
#[derive(Args, Default)]
pub struct Options {
    #[cfg(feature = "kafka")]
    #[command(flatten, next_help_heading = "Into Kafka")]
    kafka: kafka::KafkaOptions,
    #[cfg(feature = "redis")]
    #[command(flatten, next_help_heading = "Into Redis")]
    redis: redis::RedisOptions,
}

impl Options {
    /// Fails if a flag is given that a target of this kind does not know.
    pub fn check(&self, kind: &str) -> Result<(), SinkError> {
        let given: &[(&str, Option<&str>)] = &[
            #[cfg(feature = "kafka")]
            (kafka::KIND, self.kafka.given()),
            #[cfg(feature = "redis")]
            (redis::KIND, self.redis.given()),
        ];
        for (owner, flag) in given {
            if let Some(flag) = flag.filter(|_| *owner != kind) {
                return Err(stop(format!("{flag} is for a sync into {owner}: leave it out")));
            }
        }
        Ok(())
    }
}

pub struct Target {
    /// The product's name.
    pub kind: &'static str,
    /// The URL without credentials.
    pub shown: String,
    pub user: String,
    pub(crate) broker: Option<Arc<dyn Broker>>,
    pub store: Option<Arc<dyn Store>>,
    pub logs: Option<Arc<dyn Logs>>,
}

/// `None` if no target has the URL's scheme.
pub fn parse(url: &str, options: &Options) -> Result<Option<Target>, SinkError> {
    let url = inline_or_file(url)?;
    let Some((scheme, rest)) = url.trim().split_once("://") else { return Ok(None) };
    let scheme = scheme.to_ascii_lowercase();
    let found = TARGETS.iter().find(|(schemes, _)| schemes.contains(&&*scheme));
    found.map(|(_, parse)| parse(&format!("{scheme}://{rest}"), options)).transpose()
}
