//! The hosts that `scripts/with-hosts` makes. Without it, everything runs on loopback.
//!
//! Each host is a network namespace that is named by its address. It reaches only the hub, where the
//! harness runs with its proxies and databases.

use std::path::Path;
use std::process::Command;

use anyhow::Context;

use crate::free_address;

const PORT: u16 = 7400;

fn all() -> Vec<String> {
    let hosts = std::env::var("WATCHD_HOSTS").unwrap_or_default();
    hosts.split_whitespace().map(str::to_owned).collect()
}

pub fn are_used() -> bool {
    !all().is_empty()
}

/// An IP address of the harness that every process can reach.
pub fn hub() -> String {
    std::env::var("WATCHD_HUB").unwrap_or("127.0.0.1".into())
}

/// Runs `program` on the host that has `address`, if one has. It keeps its process id.
pub fn command(program: &Path, address: &str) -> Command {
    let Some(host) = all().into_iter().find(|host| address == format!("{host}:{PORT}")) else {
        return Command::new(program);
    };
    let mut command = Command::new("ip");
    command.args(["netns", "exec", &host]).arg(program);
    command
}

/// Hands out addresses for one run, each on a host of its own.
#[derive(Default)]
pub struct Addresses {
    taken: usize,
}

impl Addresses {
    pub fn take(&mut self) -> anyhow::Result<String> {
        if !are_used() {
            return Ok(free_address());
        }
        let host = all().into_iter().nth(self.taken).context("the run needs more hosts")?;
        self.taken += 1;
        Ok(format!("{host}:{PORT}"))
    }
}
