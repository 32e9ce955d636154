//! Redis, as the target of `sync`: a key for each row.
//!
//! Beside the rows, a sync keeps the hash `watchd:NAME` with its fence and cursor, and for each table
//! a registry: a hash of the keys that it has written. The registry tells its keys from anybody
//! else's, and after a snapshot it names those that are left over.

mod audit;
mod output;
mod pending;
mod server;
mod state;
mod template;
mod verify;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use clap::Args;
use watchd_sdk::sink::SinkError;

use self::server::Server;
use self::template::{Layout, ValueFormat};
use self::writer::KeyWriter;
use super::{Options, Target};
use crate::keyed::verify::StoredCopy;
use crate::keyed::{NewWriter, Settings, Store};

pub const KIND: &str = "Redis";

#[derive(Args, Clone, Default)]
pub struct RedisOptions {
    /// Each row's key, such as user:email:{email}. With several tables, put TABLE= before it. May be
    /// repeated, for more keys a row [default: the table and its key, as in public.users:42]
    #[arg(long, env = "WATCHD_KEY_TEMPLATE", value_name = "[TABLE=]TEMPLATE")]
    key_template: Vec<String>,
    /// How a row is stored [default: json]
    #[arg(long, env = "WATCHD_VALUE", value_name = "FORMAT")]
    value: Option<ValueFormat>,
}

impl RedisOptions {
    pub fn given(&self) -> Option<&'static str> {
        self.key_template.first().map(|_| "--key-template").or(self.value.map(|_| "--value"))
    }
}

struct Keys {
    server: Arc<Server>,
    options: RedisOptions,
}

pub fn parse(url: &str, options: &Options) -> Result<Target, SinkError> {
    let server = Arc::new(Server::parse(url)?);
    Ok(Target {
        kind: KIND,
        shown: server.shown.clone(),
        user: String::new(),
        broker: None,
        store: Some(Arc::new(Keys { server, options: options.redis.clone() })),
        logs: None,
    })
}

#[async_trait]
impl Store for Keys {
    /// A change removes its old row's keys, which a repair does not name.
    fn takes_patches(&self) -> bool {
        false
    }

    fn prepare(&self, settings: Arc<Settings>) -> Result<NewWriter, SinkError> {
        let RedisOptions { key_template, value } = &self.options;
        let layouts = Layout::of_each(&settings.tables, key_template, value.unwrap_or_default())?;
        let server = self.server.clone();
        Ok(Box::new(move || {
            Box::new(KeyWriter::new(server.clone(), settings.clone(), layouts.clone()))
        }))
    }

    async fn copies(&self) -> Result<Vec<Box<dyn StoredCopy>>, SinkError> {
        verify::copies(&self.server).await
    }
}
