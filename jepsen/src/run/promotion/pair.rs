//! A primary and its standby, each with an oracle of its own, and the application's way to them.

use crate::history::Commit;
use crate::history::sinks::OutboxInsert;
use crate::run::oracle::{self, Line};
use crate::{Proxy, Replicated};

pub struct Pair {
    pub servers: Replicated,
    /// The writers' address for the primary.
    pub writes: Proxy,
    /// The caches' address for it. They must not read a primary that watchd has left.
    pub reads: Proxy,
    /// What the primary had committed before its oracle's slot was made.
    pub earlier: Vec<Line>,
    standby_earlier: Vec<Line>,
}

impl Pair {
    pub async fn start(major: u32, settings: &[(&str, &str)]) -> anyhow::Result<Self> {
        let servers = Replicated::start(major, settings, "").await?;
        let primary = servers.primary.address();
        Ok(Self {
            servers,
            writes: Proxy::to(&primary).await?,
            reads: Proxy::to(&primary).await?,
            earlier: Vec::new(),
            standby_earlier: Vec::new(),
        })
    }

    /// Returns once both watchd and the oracle could go on from the standby.
    pub async fn prepare_standby(&mut self) -> anyhow::Result<()> {
        self.servers.await_slot().await?;
        let primary = self.servers.primary.client().await?;
        let standby = self.servers.standby.client().await?;
        let shared = oracle::begin_on_standby(&primary, &standby).await?;
        self.standby_earlier = [self.earlier.clone(), shared].concat();
        Ok(())
    }

    pub async fn promote(&mut self) -> anyhow::Result<()> {
        self.servers.promote().await?;
        std::mem::swap(&mut self.earlier, &mut self.standby_earlier);
        Ok(())
    }

    /// Ends the application's sessions, and leads its next ones to the primary.
    pub fn redirect_application(&self) {
        let primary = self.servers.primary.address();
        self.writes.redirect(Some(&primary));
        self.reads.redirect(Some(&primary));
    }

    /// Starts the old primary again, still as a primary, and reads all that it had committed.
    pub async fn read_old_primary(&mut self) -> anyhow::Result<(Vec<Commit>, Vec<OutboxInsert>)> {
        let old = &mut self.servers.standby;
        // If it has stayed up, this ends the last transactions of the writers.
        old.crash().await?;
        old.resume().await?;
        oracle::read(&old.client().await?, &self.standby_earlier).await
    }
}
