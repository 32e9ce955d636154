//! Apache Kafka, as the target of `relay` and `sync`, and as a log to `ingest`.

mod brokers;
mod debezium;
mod ingest;
mod reader;
mod relay;
mod session;
mod sync;
mod topics;

use std::sync::Arc;

use clap::Args;
use clap::builder::BoolishValueParser;
use watchd_sdk::sink::SinkError;

use self::brokers::Brokers;
use self::sync::{Layout, Topics};
use super::{Options, Target};

pub const KIND: &str = "Kafka";

#[derive(Args, Default)]
pub struct KafkaOptions {
    /// Each table's topic is PREFIX.schema.table [default: watchd]
    #[arg(long, env = "WATCHD_TOPIC_PREFIX", value_name = "PREFIX")]
    topic_prefix: Option<String>,
    /// Write keys and values without the wrapper that has their schema, as for schemas.enable=false
    #[arg(long, env = "WATCHD_NO_SCHEMA", value_parser = BoolishValueParser::new())]
    no_schema: bool,
}

impl KafkaOptions {
    pub fn given(&self) -> Option<&'static str> {
        let prefix = self.topic_prefix.as_ref().map(|_| "--topic-prefix");
        prefix.or(self.no_schema.then_some("--no-schema"))
    }
}

pub fn parse(url: &str, options: &Options) -> Result<Target, SinkError> {
    let brokers = Arc::new(Brokers::parse(url)?);
    let layout = Layout {
        prefix: options.kafka.topic_prefix.as_deref().unwrap_or("watchd").to_owned(),
        has_schema: !options.kafka.no_schema,
    };
    Ok(Target {
        kind: KIND,
        shown: brokers.to_string(),
        user: brokers.user.clone(),
        broker: Some(Arc::new(brokers.clone())),
        store: Some(Arc::new(Topics { brokers: brokers.clone(), layout })),
        logs: Some(brokers),
    })
}
