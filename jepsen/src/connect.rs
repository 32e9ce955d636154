//! Debezium's PostgreSQL connector in a standalone Kafka Connect, with their default settings.

use anyhow::ensure;
use tempfile::TempDir;
use watchd_postgres::scratch::ScratchPostgres;

use crate::kafka::script;
use crate::{Kafka, Process, free_address};

/// It is killed, and its files removed, when it is dropped.
pub struct Connect {
    _process: Process,
    _root: TempDir,
}

impl Connect {
    /// It is also the prefix of its topics.
    pub const SLOT: &str = "debezium";

    /// Returns once it has taken its snapshot of the publication `watchd`, and streams.
    pub async fn start(source: &ScratchPostgres, kafka: &Kafka) -> anyhow::Result<Self> {
        let root = TempDir::with_prefix("watchd-connect-")?;
        let folder = root.path().display();
        let slot = Self::SLOT;
        let worker = format!(
            "bootstrap.servers={}\nlisteners=http://{}\noffset.storage.file.filename={folder}/offsets\n\
             key.converter=org.apache.kafka.connect.json.JsonConverter\n\
             value.converter=org.apache.kafka.connect.json.JsonConverter\nplugin.discovery=service_load\n",
            kafka.process.address,
            free_address()
        );
        let connector = format!(
            "name={slot}\ntopic.prefix={slot}\nslot.name={slot}\nplugin.name=pgoutput\npublication.name=watchd\n\
             connector.class=io.debezium.connector.postgresql.PostgresConnector\n\
             database.hostname=127.0.0.1\ndatabase.port={}\ndatabase.user=postgres\ndatabase.dbname=postgres\n",
            source.port()
        );
        let mut arguments =
            Vec::from(["java", "org.apache.kafka.connect.cli.ConnectStandalone"].map(String::from));
        for (name, text) in [("worker", worker), ("connector", connector)] {
            let file = format!("{folder}/{name}.properties");
            std::fs::write(&file, text)?;
            arguments.push(file);
        }
        let program = script("with-debezium");
        let mut process =
            Process::new(&program, root.path(), "connect", String::new(), arguments).plain();
        // It may have to download, which no deadline allows for.
        ensure!(
            tokio::process::Command::new(&program).status().await?.success(),
            "cannot get Debezium"
        );
        process.start()?;
        let sql = source.client().await?;
        let streams = format!(
            "SELECT FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid \
             WHERE slot_name = '{slot}' AND state = 'streaming'"
        );
        let streaming = crate::eventually("Debezium streams", async || {
            sql.query_opt(&streams, &[]).await.ok()?
        })
        .await;
        ensure!(streaming.is_ok(), "Debezium does not stream: {}", process.log());
        Ok(Self { _process: process, _root: root })
    }
}
