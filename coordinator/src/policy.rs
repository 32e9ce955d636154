//! The leader's settings, and which of them fit together.

use std::time::Duration;

use anyhow::ensure;

const LEASE_MIN: Duration = Duration::from_secs(1);
const LEASE_MAX: Duration = Duration::from_secs(600);
const RENEWAL_MIN: Duration = Duration::from_millis(50);
/// Often enough that a lease outlasts an election that starts just before a renewal is due.
const RENEWALS_PER_LEASE: u32 = 6;
/// With fewer, one lost renewal would end a lease.
const RENEWALS_PER_LEASE_MIN: u32 = 3;
/// The silence after which the best placed follower stands for election.
const ELECTION: Duration = Duration::from_millis(750);

#[derive(Clone, Debug)]
pub struct Policy {
    pub lease: Duration,
    /// By default a sixth of the lease.
    pub renew_interval: Option<Duration>,
    /// A holder's clock may run slower than the leader's by this fraction.
    pub drift_margin: f64,
    /// An owner and its standbys.
    pub copies: usize,
    /// How long a node may be away before its replicas are made again elsewhere.
    pub replace_after: Duration,
    /// A range is split above this size, or above this many changes a second.
    pub range_bytes: u64,
    pub range_rate: u64,
    /// How long a range is left as it was made, or where an operator put it.
    pub range_rest: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(3),
            renew_interval: None,
            drift_margin: 0.05,
            copies: 2,
            replace_after: Duration::from_secs(60),
            range_bytes: 128 << 20,
            range_rate: 20_000,
            range_rest: Duration::from_secs(300),
        }
    }
}

impl Policy {
    pub fn renewal(&self) -> Duration {
        self.renew_interval.unwrap_or(self.lease / RENEWALS_PER_LEASE)
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let lease = self.lease;
        let renewal = self.renewal();
        ensure!(
            (LEASE_MIN..=LEASE_MAX).contains(&lease),
            "--lease must be between {LEASE_MIN:?} and {LEASE_MAX:?}"
        );
        ensure!(renewal >= RENEWAL_MIN, "--renew-interval must be at least {RENEWAL_MIN:?}");
        let renewal_max = (lease / RENEWALS_PER_LEASE_MIN).min(lease - ELECTION);
        ensure!(
            renewal <= renewal_max,
            "a --lease of {lease:?} that is renewed every {renewal:?} would not outlast a lost \
             renewal or an election: lengthen it, or make --renew-interval {}ms at most",
            renewal_max.as_millis()
        );
        ensure!(
            (0.001..=0.5).contains(&self.drift_margin),
            "--drift-margin must be from 0.1 to 50 percent: with none, a slightly slow clock \
             gives a key two owners"
        );
        ensure!(self.copies > 0, "--copies must be at least 1");
        ensure!(
            (1..=u32::MAX.into()).contains(&self.range_rate),
            "--range-rate must be from 1 to {}",
            u32::MAX
        );
        Ok(())
    }
}
