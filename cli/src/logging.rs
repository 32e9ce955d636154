//! The log, on standard error.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

/// A command that is no member has no format, and only says what it waits for.
pub fn start(format: Option<LogFormat>) {
    // openraft warns of every missed heartbeat, and we say what matters of that ourselves.
    let default = if format.is_some() {
        "info,openraft=off"
    } else {
        "watchd_net::cluster=info,watchd_sdk=info,watchd_sinks=info"
    };
    let filter = EnvFilter::try_from_env("WATCHD_LOG").unwrap_or_else(|_| default.into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    let log = log
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    match format {
        Some(LogFormat::Json) => log.json().flatten_event(true).with_span_list(false).init(),
        Some(LogFormat::Text) => log.init(),
        None => log.without_time().with_level(false).init(),
    }
}
