//! The harness runs itself again as each server and each cache, and sends them orders.

use std::ffi::OsStr;
use std::process::{ExitCode, Stdio};

use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::handoff::cache;
use crate::Process;
use crate::injector::{Injector, Order, Setup, Skew};

/// Carries a child's [`ChildConfig`].
pub const CONFIG_VARIABLE: &str = "WATCHD_JEPSEN_PART";
/// Carries the [`Skew`] that it starts with, if there is one.
const CLOCKS_VARIABLE: &str = "WATCHD_JEPSEN_CLOCKS";
const DONE_MARKER: &str = "watchd-jepsen: obeyed";

#[derive(Default, Serialize, Deserialize)]
pub struct ChildConfig {
    pub setup: Setup,
    /// Without it, the process is `watchd`.
    pub cache: Option<cache::Config>,
}

/// If a harness started this process to be `watchd` or a cache, runs as that.
pub fn act_as_child() -> Option<anyhow::Result<ExitCode>> {
    let child_config = std::env::var(CONFIG_VARIABLE).ok()?;
    let run = || {
        // Even a harness that is killed outright leaves nothing running.
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        let ChildConfig { setup, cache } = serde_json::from_str(&child_config)?;
        let injector = Injector::install(setup);
        if let Ok(skew) = std::env::var(CLOCKS_VARIABLE) {
            injector.execute(Order::Clocks(serde_json::from_str(&skew)?));
        }
        std::thread::spawn(move || {
            for order in serde_json::Deserializer::from_reader(std::io::stdin())
                .into_iter()
                .map_while(Result::ok)
            {
                injector.execute(order);
                eprintln!("{DONE_MARKER} {order:?}");
            }
        });
        let Some(config) = cache else { return Ok(watchd::main()) };
        tracing_subscriber::fmt().with_ansi(false).init();
        tokio::runtime::Runtime::new()?.block_on(cache::run(config))?;
        Ok(ExitCode::SUCCESS)
    };
    Some(run())
}

/// A `watchd` command, with no bug planted.
pub fn watchd(arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments).env(CONFIG_VARIABLE, serde_json::to_string(&ChildConfig::default())?);
    command.stdin(Stdio::null()).kill_on_drop(true);
    Ok(command)
}

/// True once the child has carried out the order, and false if it has ended. Its clocks outlast a restart.
pub async fn command(child: &mut Process, order: Order) -> anyhow::Result<bool> {
    if let Order::Clocks(skew) = order {
        let lasting = Skew { leap: Skew::NONE.leap, ..skew };
        child.set_variable(CLOCKS_VARIABLE, &serde_json::to_string(&lasting)?);
    }
    let done_before = child.log().matches(DONE_MARKER).count();
    child.tell(&serde_json::to_string(&order)?);
    let answer = async || match child.log().matches(DONE_MARKER).count() > done_before {
        true => Some(true),
        false => child.has_ended().then_some(false),
    };
    crate::eventually("an order is obeyed", answer).await
}
