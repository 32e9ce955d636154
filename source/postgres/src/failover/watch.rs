//! Watches the other hosts while the reader streams, and ends the stream when one is promoted.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use watchd_proto::pb;
use watchd_source::{Claim, SourceError};

use super::outlook::assess;
use super::slot_copy::SlotKeeper;
use super::standby::{PrimaryState, StandbyState, is_in_recovery};
use super::timeline::{Kinship, identify};
use crate::settings::PostgresSource;
use crate::slot;
use crate::wire::{ConnectionConfig, PostgresError};

/// How soon a promotion is noticed.
const PROMOTION_POLL: Duration = Duration::from_millis(200);
const NAME_POLL: Duration = Duration::from_secs(5);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

pub struct StandbyWatch {
    /// With only the primary's host.
    source: PostgresSource,
    identity: pb::SourceIdentity,
    run: u64,
    claim: Claim,
    others: Vec<Host>,
    primary: Mutex<Option<Arc<PrimaryState>>>,
    /// The most standbys that the primary has had at once, or has slots for.
    standbys_expected: Mutex<usize>,
    /// When the last look began that found the primary's own name to lead to no newer one.
    name_confirmed: watch::Sender<Option<Instant>>,
}

struct Host {
    connection: ConnectionConfig,
    /// `None` if it is the primary under another name.
    state: Mutex<Option<Result<StandbyState, String>>>,
    /// When the last look began that found it not promoted.
    confirmed: watch::Sender<Option<Instant>>,
}

impl StandbyWatch {
    pub fn new(
        source: PostgresSource,
        (identity, run): (pb::SourceIdentity, u64),
        claim: Claim,
        others: Vec<ConnectionConfig>,
    ) -> Self {
        let host = |connection| Host {
            connection,
            state: Mutex::new(Some(Err("watchd is connecting to it".into()))),
            confirmed: watch::Sender::default(),
        };
        Self {
            source,
            identity,
            run,
            claim,
            others: others.into_iter().map(host).collect(),
            primary: Mutex::default(),
            standbys_expected: Mutex::default(),
            name_confirmed: watch::Sender::default(),
        }
    }

    pub fn note_primary(&self, primary: PrimaryState) -> Option<pb::FailoverOutlook> {
        let states = Vec::from_iter(self.others.iter().map(|host| host.state.lock()));
        let standbys = self.others.iter().zip(&states).filter_map(|(host, state)| {
            Some((host.connection.address(), state.as_ref()?.as_ref().map_err(String::clone)))
        });
        let outlook = assess(&primary, &Vec::from_iter(standbys));
        let expected = &mut *self.standbys_expected.lock();
        *expected = (primary.standbys_connected + primary.idle_physical_slots).max(*expected);
        *self.primary.lock() = Some(Arc::new(primary));
        outlook
    }

    pub async fn confirm_primary(&self) {
        let asked = Some(Instant::now());
        let by_name = (self.others.is_empty() && *self.standbys_expected.lock() > 0)
            .then_some(&self.name_confirmed);
        for confirmed in self.others.iter().map(|host| &host.confirmed).chain(by_name) {
            _ = confirmed.subscribe().wait_for(|at| *at >= asked).await;
        }
    }

    /// Returns once a standby has been promoted.
    pub async fn run(&self) -> SourceError {
        let hosts = self.others.iter().map(|host| self.watch_host(host).boxed());
        let (address, ..) = select_all(hosts.chain([self.watch_name().boxed()])).await;
        SourceError::Superseded(format!("the standby at {address} has been promoted"))
    }

    async fn kinship(&self, host: &ConnectionConfig) -> Result<Kinship, PostgresError> {
        let found = identify(&mut host.replication().await?, &self.source.publication).await?;
        Ok(Kinship::of(&found, &self.identity, &self.claim.old_primaries))
    }

    /// A name can be moved to the new primary while our connections to the old one last. Finding out takes
    /// a new connection, so it is done often only once a standby has left, or if the cluster could not tell us.
    async fn watch_name(&self) -> String {
        if !self.others.is_empty() {
            return std::future::pending().await;
        }
        let mut began = Instant::now();
        loop {
            sleep(PROMOTION_POLL).await;
            let connected = self.primary.lock().as_ref().map_or(0, |it| it.standbys_connected);
            let expected = *self.standbys_expected.lock();
            let is_due = expected > 0 && !self.claim.reader.has_lease()
                || began.elapsed()
                    >= if connected < expected { RECONNECT_PAUSE } else { NAME_POLL };
            if !is_due {
                continue;
            }
            began = Instant::now();
            match self.kinship(&self.source.connection).await {
                Ok(Kinship::Successor(_) | Kinship::Sibling(_)) => {
                    return self.source.connection.address();
                }
                Ok(_) => _ = self.name_confirmed.send_replace(Some(began)),
                Err(_) => {}
            }
        }
    }

    async fn watch_host(&self, host: &Host) -> String {
        loop {
            match self.attend(host).await {
                Ok(()) => return host.connection.address(),
                Err(error) => *host.state.lock() = Some(Err(error.to_string())),
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    /// Returns once the host has been promoted.
    async fn attend(&self, host: &Host) -> Result<(), PostgresError> {
        let sql = host.connection.sql().await?;
        let began = Instant::now();
        let is_standby = is_in_recovery(&sql).await?;
        if !is_standby {
            *host.state.lock() = match self.kinship(&host.connection).await? {
                Kinship::Successor(_) => return Ok(()),
                Kinship::Same if slot::run(&sql).await? == self.run => None,
                _ => Some(Err("it is a primary, and not the one that watchd reads. Stop it, or make it a standby".into())),
            };
        }
        host.confirmed.send_replace(Some(began));
        let until_promoted = async {
            loop {
                sleep(PROMOTION_POLL).await;
                let began = Instant::now();
                if is_in_recovery(&sql).await? != is_standby
                    && let Kinship::Successor(_) = self.kinship(&host.connection).await?
                {
                    return Ok(());
                }
                host.confirmed.send_replace(Some(began));
            }
        };
        tokio::select! {
            promoted = until_promoted => promoted,
            never = self.keep_slot(host), if is_standby => match never {},
        }
    }

    async fn keep_slot(&self, host: &Host) -> Infallible {
        let keeper =
            SlotKeeper { primary: &self.source, identity: &self.identity, claim: &self.claim };
        loop {
            let report = |state| *host.state.lock() = Some(Ok(state));
            let Err(error) =
                keeper.run(&host.connection, || self.primary.lock().clone(), report).await;
            *host.state.lock() = Some(Err(error.to_string()));
            sleep(RECONNECT_PAUSE).await;
        }
    }
}
