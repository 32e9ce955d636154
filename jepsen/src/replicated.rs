//! A PostgreSQL primary and its standby, set up as the manual says, which can change places.

use std::borrow::Borrow;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tokio::process::Command;
use watchd_postgres::scratch::ScratchPostgres;

use crate::eventually;

/// watchd's default for the database `postgres`.
const SLOT: &str = "watchd_postgres";

pub struct Replicated {
    pub primary: ScratchPostgres,
    /// After a promotion, the old primary, until it has rejoined.
    pub standby: ScratchPostgres,
    pub major: u32,
}

impl Borrow<ScratchPostgres> for Replicated {
    fn borrow(&self) -> &ScratchPostgres {
        &self.primary
    }
}

/// Installs that version if it is missing.
async fn bin_dir(major: u32) -> anyhow::Result<PathBuf> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/postgres-bin");
    let output = Command::new(&script).arg(major.to_string()).output().await;
    let output =
        output.with_context(|| format!("cannot run {}, of watchd's source", script.display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

async fn run(server: &ScratchPostgres, statements: &str) -> anyhow::Result<()> {
    server.client().await?.batch_execute(statements).await.with_context(|| statements.to_owned())
}

async fn wait_until(server: &ScratchPostgres, condition: &str) -> anyhow::Result<()> {
    let query = format!("SELECT WHERE {condition}");
    eventually(condition, async || {
        server.client().await.ok()?.query_opt(&query, &[]).await.ok()?.map(drop)
    })
    .await
}

impl Replicated {
    /// `setup` is run before the standby is made.
    pub async fn start(major: u32, settings: &[(&str, &str)], setup: &str) -> anyhow::Result<Self> {
        let mut all = vec![("hot_standby_feedback", "on"), ("primary_slot_name", "standby")];
        all.extend((major >= 17).then_some(("sync_replication_slots", "on")));
        all.extend(settings);
        let primary = ScratchPostgres::start_with(bin_dir(major).await?, &all).await?;
        run(&primary, setup).await?;
        reserve_wal(&primary).await?;
        Ok(Self { standby: primary.standby().await?, primary, major })
    }

    /// With both hosts.
    pub fn url(&self) -> String {
        let [first, second] = [&self.primary, &self.standby].map(ScratchPostgres::port);
        format!("postgres://postgres@127.0.0.1:{first},127.0.0.1:{second}/postgres")
    }

    /// Waits until the standby has a copy of watchd's slot that a reader could go on from.
    pub async fn await_slot(&self) -> anyhow::Result<()> {
        let position = format!(
            "SELECT (confirmed_flush_lsn - '0/0')::int8 FROM pg_replication_slots
             WHERE slot_name = '{SLOT}' AND NOT temporary AND wal_status <> 'lost'"
        );
        let of_copy = format!("{position}{}", if self.major >= 17 { " AND synced" } else { "" });
        let primary = self.primary.client().await?;
        let standby = self.standby.client().await?;
        let is_copied = async || {
            // On an idle server, each of these would otherwise wait for a timer of up to 30 s.
            primary.batch_execute("SELECT pg_log_standby_snapshot()").await.ok()?;
            standby.batch_execute("SELECT pg_reload_conf()").await.ok()?;
            let copy: i64 = standby.query_one(&of_copy, &[]).await.ok()?.try_get(0).ok()?;
            (copy <= primary.query_one(&position, &[]).await.ok()?.get(0)).then_some(())
        };
        eventually("the standby has a copy of the slot", is_copied).await
    }

    /// The standby gets all that has been committed, and nothing from then on.
    pub async fn cut_off_standby(&self) -> anyhow::Result<()> {
        let end = self
            .primary
            .client()
            .await?
            .query_one("SELECT pg_current_wal_flush_lsn()::text", &[])
            .await?;
        wait_until(
            &self.standby,
            &format!("pg_last_wal_replay_lsn() >= '{}'", end.get::<_, &str>(0)),
        )
        .await?;
        self.standby.configure(&[("primary_conninfo", "")])?;
        run(&self.standby, "SELECT pg_reload_conf()").await?;
        wait_until(&self.standby, "NOT EXISTS (SELECT FROM pg_stat_wal_receiver)").await
    }

    /// The old primary is left as it is, even if it is running.
    pub async fn promote(&mut self) -> anyhow::Result<()> {
        // A query that waited would block the replay that it waits for.
        run(&self.standby, "SELECT pg_promote(wait => false)").await?;
        wait_until(&self.standby, "NOT pg_is_in_recovery()").await?;
        std::mem::swap(&mut self.primary, &mut self.standby);
        Ok(())
    }

    /// After a clean stop, the old primary can follow the new one as it is, with its old slots.
    pub async fn rejoin(&mut self) -> anyhow::Result<()> {
        reserve_wal(&self.primary).await?;
        self.standby.follow(&self.primary)?;
        self.standby.resume().await?;
        run(&self.standby, "SELECT pg_drop_replication_slot('standby')").await
    }

    /// Makes the old primary a standby again from a base backup, on its own port.
    pub async fn rebuild_standby(&mut self) -> anyhow::Result<()> {
        reserve_wal(&self.primary).await?;
        self.standby.rebuild_from(&self.primary).await
    }
}

async fn reserve_wal(primary: &ScratchPostgres) -> anyhow::Result<()> {
    run(primary, "SELECT pg_create_physical_replication_slot('standby', true)").await
}
