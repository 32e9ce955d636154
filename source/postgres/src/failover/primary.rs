//! Choosing among several hosts, of which more than one may say that it is the primary.

use std::cmp::Reverse;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};
use watchd_proto::{Lsn, pb};

use super::timeline::{Kinship, identify};
use crate::settings::PostgresSource;
use crate::wire::{ConnectionConfig, PostgresError, quote_literal};

/// How long other hosts are awaited once one will do. A newer primary that is slower is found later.
const GRACE: Duration = Duration::from_millis(200);

impl PostgresSource {
    /// The same source with only its newest primary's host, so that all sessions reach one server.
    pub(crate) async fn on_primary(
        &self,
        known: Option<&pb::SourceIdentity>,
        old_primaries: &[pb::SourceIdentity],
    ) -> Result<Self, PostgresError> {
        let hosts = self.connection.each_host()?;
        if hosts.len() == 1 {
            return Ok(self.clone());
        }
        let ask = async |(index, host): (usize, &ConnectionConfig)| (index, self.probe(host).await);
        let mut answers = FuturesUnordered::from_iter(hosts.iter().enumerate().map(ask));
        let mut primaries = Vec::new();
        let mut failures = Vec::new();
        let mut deadline = None;
        while let Some((index, answer)) = match deadline {
            Some(deadline) => timeout_at(deadline, answers.next()).await.unwrap_or_default(),
            None => answers.next().await,
        } {
            match answer {
                Ok((found, confirmed)) => {
                    let rank = match known.map(|known| Kinship::of(&found, known, old_primaries)) {
                        Some(Kinship::Successor(_)) => 0,
                        Some(Kinship::Same) | None => 1,
                        Some(Kinship::Sibling(_)) => 2,
                        Some(Kinship::OldPrimary) => 3,
                        Some(Kinship::Stranger) => 4,
                    };
                    deadline = deadline.or((rank <= 2).then(|| Instant::now() + GRACE));
                    // Two standbys that were promoted at one point differ only in whose slot has been read.
                    primaries.push((rank, Reverse((found.timeline, confirmed)), index));
                }
                Err(error) => failures.push((index, error)),
            }
        }
        failures.sort_by_key(|(index, _)| *index);
        let Some((.., index)) = primaries.into_iter().min() else {
            return Err(PostgresError::of_hosts(failures.into_iter().map(|(_, error)| error)));
        };
        Ok(Self { connection: hosts[index].clone(), ..self.clone() })
    }

    /// Also gives the position of its slot, if it has one.
    async fn probe(
        &self,
        host: &ConnectionConfig,
    ) -> Result<(pb::SourceIdentity, Option<Lsn>), PostgresError> {
        let mut session = host.replication().await?;
        let identity = identify(&mut session, &self.publication).await?;
        let slot = self.slot_name(&session.query_value("SELECT current_database()").await?)?;
        let query = format!(
            "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = {}",
            quote_literal(&slot)
        );
        let position = session.query(&query).await?.into_iter().flatten().flatten().next();
        Ok((identity, position.map(|text| text.parse()).transpose()?))
    }

    /// The hosts besides that of `primary`, which is from [`Self::on_primary`].
    pub(crate) fn hosts_besides(
        &self,
        primary: &Self,
    ) -> Result<Vec<ConnectionConfig>, PostgresError> {
        let mut hosts = self.connection.each_host()?;
        let is_alone = hosts.len() == 1;
        hosts.retain(|host| !is_alone && host.address() != primary.connection.address());
        Ok(hosts.into_iter().map(ConnectionConfig::or_standby).collect())
    }
}
