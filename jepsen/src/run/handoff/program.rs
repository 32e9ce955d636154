//! A member that is someone's own program, which is read over HTTP. docs/testing.md has the contract.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use rand::seq::IteratorRandom;
use reqwest::StatusCode;
use serde::Deserialize;
use watchd_sdk::Fresh;

use super::reader::{Member, Outcome, READ_TIMEOUT};
use crate::history::{Digest, Stopwatch};
use crate::run::rows::Hashed;
use crate::run::workload::{TABLES, hot_keys};

/// One for each program that a run may have.
pub const NAMES: [&str; 4] = ["member-1", "member-2", "member-3", "member-4"];

pub struct Program {
    /// From 1. It stands for the program's process in the history, across restarts.
    number: u32,
    url: String,
    http: reqwest::Client,
    stopwatch: Stopwatch,
    /// The keys that it last answered for as their owner.
    owned: Mutex<BTreeSet<i64>>,
    /// The others are asked for in turn, since a run waits until each key has been served.
    turn: AtomicUsize,
}

#[derive(Deserialize)]
struct Answer {
    version: String,
    epoch: Option<u64>,
    served: u64,
    rows: [Vec<Hashed>; TABLES.len()],
}

impl Program {
    pub fn new(
        number: u32,
        address: &str,
        group: &str,
        stopwatch: Stopwatch,
    ) -> anyhow::Result<Self> {
        watchd_net::tls::install_default_provider();
        Ok(Self {
            number,
            url: format!("http://{address}/read?group={group}"),
            http: reqwest::Client::builder().no_proxy().timeout(2 * READ_TIMEOUT).build()?,
            stopwatch,
            owned: Mutex::default(),
            turn: AtomicUsize::new(0),
        })
    }

    fn understand(&self, body: &[u8], began: Duration) -> anyhow::Result<Outcome> {
        let Answer { version, epoch, served, rows } = serde_json::from_slice(body)?;
        let served = self.stopwatch.at(Duration::from_nanos(served));
        ensure!(
            (began..=self.stopwatch.now()).contains(&served),
            "`served` is not within the request: read CLOCK_MONOTONIC for it, in nanoseconds"
        );
        let mut digest = Digest::default();
        for (table, rows) in rows.iter().enumerate() {
            rows.iter().for_each(|row| digest.add(table, row.key, row.value));
        }
        let version = version.parse::<watchd_sdk::Version>()?.into();
        Ok(Outcome::Answered {
            process: self.number,
            served,
            known_epoch: 0,
            epoch,
            version,
            digest,
        })
    }
}

impl Member for Program {
    fn pick_key(&self) -> i64 {
        let owned = self.owned.lock().iter().copied().choose(&mut rand::rng());
        let owned = owned.filter(|_| rand::random_bool(0.4));
        let next =
            || hot_keys().nth(self.turn.fetch_add(1, Ordering::Relaxed) % hot_keys().count());
        owned.or_else(next).unwrap_or_default()
    }

    async fn read(&self, key: i64, fresh: Fresh) -> anyhow::Result<Outcome> {
        let fresh = match fresh {
            Fresh::Any => "any".into(),
            Fresh::AtLeast(version) => version.to_string(),
            Fresh::Within(age) => format!("{}ms", age.as_millis()),
            _ => "linearizable".into(),
        };
        let url = format!("{}&key={key}&fresh={fresh}", self.url);
        let began = self.stopwatch.now();
        let exchange = async {
            let response = self.http.get(&url).send().await?;
            Ok::<_, reqwest::Error>((response.status(), response.bytes().await?))
        };
        // It may be down or paused.
        let Ok((status, body)) = exchange.await else { return Ok(Outcome::Refused) };
        let who = || format!("member-{}'s answer to {url}", self.number);
        let outcome = match status {
            StatusCode::OK => self.understand(&body, began).with_context(who)?,
            StatusCode::MISDIRECTED_REQUEST => Outcome::NotOwner,
            StatusCode::SERVICE_UNAVAILABLE => Outcome::Refused,
            _ => bail!("{} is {status}: {}", who(), String::from_utf8_lossy(&body)),
        };
        match outcome {
            Outcome::Answered { epoch: Some(_), .. } => _ = self.owned.lock().insert(key),
            Outcome::NotOwner => _ = self.owned.lock().remove(&key),
            _ => {}
        }
        Ok(outcome)
    }
}
