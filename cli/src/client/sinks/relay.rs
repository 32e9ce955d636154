//! `watchd relay`.

use std::sync::Arc;

use anyhow::Context;
use clap::{Args, ValueEnum};
use watchd_sdk::Table;
use watchd_sinks::DatabaseUrl;
use watchd_sinks::relay::{Columns, Destination, Origin, RelaySink, Settings};

use super::Instance;

#[derive(Args)]
pub struct Relay {
    /// The outbox, spelled as in SQL
    table: String,
    /// nats://HOST:PORT, a webhook's http[s]:// URL, or file: and the path of either
    #[arg(long, env = "WATCHD_INTO", hide_env_values = true, value_name = "URL")]
    into: String,
    /// The database that keeps the cursor: postgres://... or sqlite:PATH. A webhook needs one
    /// [default: the NATS bucket watchd_cursors]
    #[arg(long, env = "WATCHD_CURSOR_STORE", hide_env_values = true, value_name = "URL")]
    cursor_store: Option<String>,
    #[command(flatten)]
    messages: Messages,
    #[command(flatten)]
    instance: Instance,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnGap {
    /// Name what is missing, and exit
    Stop,
    /// Send the rows that are in the table, and go on
    Continue,
}

/// How rows become messages.
#[derive(Args)]
pub struct Messages {
    /// The column with each message's subject [default: subject]
    #[arg(long, env = "WATCHD_SUBJECT_COLUMN", value_name = "COLUMN")]
    subject_column: Option<String>,
    /// The column with each message's key [default: key, if there is one]
    #[arg(long, env = "WATCHD_KEY_COLUMN", value_name = "COLUMN")]
    key_column: Option<String>,
    /// The column with each message's body [default: payload]
    #[arg(long, env = "WATCHD_PAYLOAD_COLUMN", value_name = "COLUMN")]
    payload_column: Option<String>,
    /// Take each message's id from here. No value may be used twice [default: the insert's version and ordinal]
    #[arg(long, env = "WATCHD_ID_COLUMN", value_name = "COLUMN")]
    id_column: Option<String>,
    /// Sign webhooks with this key, or with the one in file:PATH. Other users can see a secret in a flag
    #[arg(long, env = "WATCHD_WEBHOOK_SECRET", hide_env_values = true, value_name = "SECRET")]
    webhook_secret: Option<String>,
    /// What to do when events have been lost
    #[arg(long, env = "WATCHD_ON_GAP", value_name = "WHAT", default_value = "stop")]
    on_gap: OnGap,
    /// Leave out the message with this id, as after it was rejected. May be repeated
    #[arg(long, env = "WATCHD_SKIP", value_name = "ID")]
    skip: Vec<String>,
}

impl Messages {
    pub fn destination(&self, url: &str) -> anyhow::Result<Option<Destination>> {
        Ok(Destination::parse(url, self.webhook_secret.as_deref())?)
    }

    pub fn settings(
        self,
        name: String,
        table: Table,
        origin: Origin,
        destination: Destination,
    ) -> anyhow::Result<Arc<Settings>> {
        let columns = Columns {
            subject: self.subject_column,
            key: self.key_column,
            payload: self.payload_column,
            id: self.id_column,
        };
        let (accepts_gaps, skipped) = (self.on_gap == OnGap::Continue, self.skip);
        let settings =
            Settings { name, table, origin, destination, columns, accepts_gaps, skipped };
        settings.check()?;
        Ok(Arc::new(settings))
    }
}

impl Relay {
    pub async fn run(self) -> anyhow::Result<()> {
        let destination = self.messages.destination(&self.into)?;
        let destination =
            destination.context("--into must start with nats://, tls://, http:// or https://")?;
        let cursor = self
            .cursor_store
            .as_deref()
            .map(DatabaseUrl::parse)
            .transpose()
            .context("--cursor-store")?;
        let (client, mut tables) = self.instance.connect(&[self.table]).await?;
        let name = self.instance.name("relay", &tables);
        let sink = self.instance.sink(&client, &name, &destination.digest, &tables)?;
        let origin = Origin::Cluster { client, cursor, is_named: self.instance.name.is_some() };
        let settings = self.messages.settings(name, tables.remove(0), origin, destination)?;
        Ok(sink.run(move || RelaySink::new(settings.clone())).await?)
    }
}
