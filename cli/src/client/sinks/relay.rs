//! `watchd relay`.

use std::sync::Arc;

use anyhow::{Context, bail};
use clap::Args;
use watchd_sdk::Table;
use watchd_sinks::DatabaseUrl;
use watchd_sinks::relay::{Columns, DeadLetterTable, Destination, Origin, RelaySink, Settings};

use super::{Instance, OnGap, Prepared, SinkIdentity};

#[derive(Args)]
pub struct Relay {
    /// The outbox, spelled as in SQL
    table: String,
    /// kafka://HOST:PORT, nats://HOST:PORT, a webhook's http[s]:// URL, or file: and the path of one
    #[arg(long, env = "WATCHD_INTO", hide_env_values = true, value_name = "URL")]
    into: String,
    /// The database that keeps the cursor: postgres://... or sqlite:PATH. A webhook needs one, and Kafka takes none
    /// [default: the broker]
    #[arg(long, env = "WATCHD_CURSOR_STORE", hide_env_values = true, value_name = "URL")]
    cursor_store: Option<String>,
    #[command(flatten)]
    messages: Messages,
    #[command(flatten)]
    instance: Instance,
}

/// How rows become messages.
#[derive(Args)]
pub struct Messages {
    /// The column with each message's subject, which in Kafka is its topic [default: subject]
    #[arg(long, env = "WATCHD_SUBJECT_COLUMN", value_name = "COLUMN")]
    subject_column: Option<String>,
    /// The column with each message's key [default: key, if there is one]
    #[arg(long, env = "WATCHD_KEY_COLUMN", value_name = "COLUMN")]
    key_column: Option<String>,
    /// The column with each message's body [default: payload]
    #[arg(long, env = "WATCHD_PAYLOAD_COLUMN", value_name = "COLUMN")]
    payload_column: Option<String>,
    /// Make each message's id from this column. No value may be used twice [default: the insert's version and ordinal]
    #[arg(long, env = "WATCHD_ID_COLUMN", value_name = "COLUMN")]
    id_column: Option<String>,
    /// Sign webhooks with this key, or with the one in file:PATH. Other users can see a secret in a flag
    #[arg(long, env = "WATCHD_WEBHOOK_SECRET", hide_env_values = true, value_name = "SECRET")]
    webhook_secret: Option<String>,
    /// What to do when events have been lost. With `continue`, it sends the rows that are in its table
    #[arg(long, env = "WATCHD_ON_GAP", value_name = "WHAT", default_value = "stop")]
    on_gap: OnGap,
    /// Leave out the message with this id, as after it was rejected. May be repeated
    #[arg(long, env = "WATCHD_SKIP", value_name = "ID")]
    skip: Vec<String>,
    /// Keep rejected messages in this table, and go on. It is made if it is missing
    #[arg(long, env = "WATCHD_DEAD_LETTER_TABLE", value_name = "TABLE")]
    dead_letter_table: Option<String>,
    /// The database that has that table: postgres://... or sqlite:PATH [default: the cursor store]
    #[arg(
        long,
        env = "WATCHD_DEAD_LETTER_STORE",
        hide_env_values = true,
        value_name = "URL",
        requires = "dead_letter_table"
    )]
    dead_letter_store: Option<String>,
}

impl Messages {
    pub fn destination(&self, url: &str) -> anyhow::Result<Option<Destination>> {
        Ok(Destination::parse(url, self.webhook_secret.as_deref())?)
    }

    fn columns(&self) -> Columns {
        Columns {
            subject: self.subject_column.clone(),
            key: self.key_column.clone(),
            payload: self.payload_column.clone(),
            id: self.id_column.clone(),
        }
    }

    fn dead_letters(&self, origin: &Origin) -> anyhow::Result<Option<DeadLetterTable>> {
        let Some(table) = &self.dead_letter_table else { return Ok(None) };
        let store = match (&self.dead_letter_store, origin) {
            (Some(url), _) => DatabaseUrl::parse(url).context("--dead-letter-store")?,
            (None, Origin::Cluster { cursor: Some(url), .. }) => url.clone(),
            (None, _) => bail!(
                "--dead-letter-table needs a database: name one with --dead-letter-store, such as \
                 --dead-letter-store sqlite:rejected.db"
            ),
        };
        Ok(Some(DeadLetterTable::new(store, table)?))
    }

    pub fn settings(
        self,
        name: String,
        table: Table,
        origin: Origin,
        destination: Destination,
    ) -> anyhow::Result<Arc<Settings>> {
        let dead_letters = self.dead_letters(&origin)?;
        let columns = self.columns();
        let settings = Settings {
            name,
            table,
            origin,
            destination,
            columns,
            accepts_gaps: self.on_gap == OnGap::Continue,
            skipped: self.skip,
            dead_letters,
        };
        settings.check()?;
        Ok(Arc::new(settings))
    }
}

impl Relay {
    pub async fn run(self) -> anyhow::Result<()> {
        let destination = self.messages.destination(&self.into)?;
        let destination = destination.context(
            "--into must start with kafka://, kafkas://, nats://, tls://, http:// or https://",
        )?;
        let cursor = self
            .cursor_store
            .as_deref()
            .map(DatabaseUrl::parse)
            .transpose()
            .context("--cursor-store")?;
        let columns = self.messages.columns().id_suffix();
        let identity = SinkIdentity {
            command: "relay",
            variant: &columns,
            place: &destination.place,
            target: &format!("{} {}", destination.digest, destination.user),
            keeps_history: true,
        };
        let prepared = self.instance.prepare(identity, vec![self.table.into()]).await?;
        let Some(Prepared { client, name, mut tables, sink }) = prepared else { return Ok(()) };
        let is_named = self.instance.name.is_some();
        let origin = Origin::Cluster { client, record: sink.record(), cursor, is_named };
        let settings = self.messages.settings(name, tables.remove(0), origin, destination)?;
        Ok(sink.events_only().run(move || RelaySink::new(settings.clone())).await?)
    }
}
