//! `watchd ingest`.

use std::sync::Arc;

use anyhow::{Context, bail};
use clap::Args;
use watchd_gateway::arguments::Until;
use watchd_sdk::Selection;
use watchd_sinks::ingest::{self, EventTable, Settings};
use watchd_sinks::{DatabaseUrl, targets};

use super::{Instance, OnGap, told_to_stop};

#[derive(Args)]
#[command(mut_arg("until", |until| until.value_name("now").help("Exit once the table has every event that the broker has now")))]
pub struct Ingest {
    /// A Kafka topic, or a JetStream stream
    topic: String,
    /// kafka://HOST:PORT, nats://HOST:PORT, or file: and the path of either
    #[arg(long, env = "WATCHD_INGEST_FROM", hide_env_values = true, value_name = "URL")]
    from: String,
    /// postgres://..., sqlite:PATH, or file: and the path of either
    #[arg(long, env = "WATCHD_INTO", hide_env_values = true, value_name = "URL")]
    into: String,
    /// The table, spelled as in SQL. It is made if it is missing [default: the topic, as in shop_clicks for shop.clicks]
    #[arg(long, env = "WATCHD_INGEST_TABLE", value_name = "TABLE")]
    table: Option<String>,
    /// What to do when the broker has trimmed events that the table lacks
    #[arg(long, env = "WATCHD_ON_GAP", value_name = "WHAT", default_value = "stop")]
    on_gap: OnGap,
    #[command(flatten)]
    instance: Instance,
}

impl Ingest {
    pub async fn run(self) -> anyhow::Result<()> {
        let target = targets::parse(&self.from, &Default::default()).context("--from")?;
        let logs = target.and_then(|target| target.logs);
        let logs = logs.context("--from must start with kafka://, kafkas://, nats:// or tls://")?;
        let url = DatabaseUrl::parse(&self.into).context("--into")?;
        let table = EventTable::new(self.table.as_deref(), &self.topic)?;
        let place = url.to_string();
        let default_name = format!("ingest-{}", table.name.replace('"', ""));
        let (name, group) = self.instance.names(default_name, &place);
        let sink = (self.instance.connection.connect().await?)
            .sink(&group, Vec::<Selection>::new())
            .labelled(&format!("ingest {} {}", self.topic, table.name), &place)
            .shutdown(told_to_stop()?);
        let sink = match self.instance.until {
            Some(Until::Now) => sink.until_now(),
            Some(Until::Version(_)) => bail!("a broker's events have no version: pass --until now"),
            None => sink,
        };
        let accepts_gaps = self.on_gap == OnGap::Continue;
        let settings = Arc::new(Settings { name, logs, log: self.topic, url, table, accepts_gaps });
        Ok(sink.run_task(move || ingest::Ingest::new(settings.clone())).await?)
    }
}
