//! `watchd sync` into compacted topics, each of which folds to its table at every commit.
//!
//! Debezium's format has no resync, no alter and, in a compacted topic, no truncate. For those the
//! topic is read back, and the records that make it fold to the table again are written.

mod comparison;
mod output;
mod state;
mod verify;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use watchd_sdk::sink::SinkError;

pub use self::state::Layout;
use self::writer::TopicWriter;
use super::brokers::Brokers;
use super::topics::check_name;
use crate::keyed::verify::StoredCopy;
use crate::keyed::{NewWriter, Settings, Store};
use crate::stop;

pub struct Topics {
    pub brokers: Arc<Brokers>,
    pub layout: Layout,
}

#[async_trait]
impl Store for Topics {
    fn takes_patches(&self) -> bool {
        true
    }

    fn prepare(&self, settings: Arc<Settings>) -> Result<NewWriter, SinkError> {
        check_name(&self.layout.prefix).map_err(|why| stop(format!("--topic-prefix: {why}")))?;
        let mut tables = BTreeMap::new();
        for table in settings.names() {
            let topic = self.layout.topic(&table);
            check_name(&topic).map_err(stop)?;
            // Kafka takes a dot and an underscore for the same.
            if let Some(other) = tables.insert(topic.replace('.', "_"), table.clone()) {
                return Err(stop(format!(
                    "{other} and {table} would both fill topic {topic}: sync one of them with another \
                     --topic-prefix"
                )));
            }
        }
        let brokers = self.brokers.clone();
        let layout = self.layout.clone();
        Ok(Box::new(move || {
            Box::new(TopicWriter::new(brokers.clone(), layout.clone(), settings.clone()))
        }))
    }

    async fn copies(&self) -> Result<Vec<Box<dyn StoredCopy>>, SinkError> {
        verify::copies(&self.brokers).await
    }
}
