//! The `watchd` command: wiring and output only. As a library this crate is internal to watchd.

mod client;
mod config;
mod credentials;
mod doctor;
mod examples;
mod logging;
mod redact;
mod server;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::logging::LogFormat;
use crate::redact::redact;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keeps caches of database tables provably fresh.
///
/// Start with `watchd dev`. Most flags also have a WATCHD_* variable, and WATCHD_LOG filters the log.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// A TOML file of settings. Variables override it, and flags override those
    #[arg(long, global = true, env = "WATCHD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Run a whole cluster in one process, on your PostgreSQL or MySQL, or on a throwaway database
    Dev(server::dev::Dev),
    /// Check a PostgreSQL or MySQL database for watchd, and print the SQL that mends it. Changes nothing
    Doctor(doctor::Doctor),
    /// Run one coordinator, of a group of one, three or five
    Coordinator(server::Coordinator),
    /// Add, remove or replace a coordinator of a running cluster
    Membership(client::membership::Membership),
    /// Run one node
    Node(server::Node),
    /// Print a table's rows in key order, as of now
    Scan(client::read::Scan),
    /// Print one row, as of now. Prints nothing if there is none
    Get(client::read::Get),
    /// Print tables' rows, and then each change as it commits
    Watch(client::watch::Watch),
    /// Add, drop or list the nodes' indexes, by which a scan with --where finds its rows
    #[command(subcommand)]
    Index(client::index::Index),
    /// Keep tables equal in another PostgreSQL database, SQLite, Kafka or Redis
    Sync(client::sinks::sync::SyncTables),
    /// Publish the inserts into an outbox table to Kafka, NATS JetStream or a webhook, in commit order
    Relay(client::sinks::relay::Relay),
    /// Append every change of tables to an event log in PostgreSQL or SQLite
    Archive(client::sinks::archive::Archive),
    /// Append a Kafka topic or a JetStream stream to a table, as a lasting event log
    Ingest(client::sinks::ingest::Ingest),
    /// Act on what the cluster remembers of a sync, a relay, an archive or another sink
    #[command(subcommand)]
    Sink(client::sinks::forget::Sink),
    /// Print an archive's changes as `watch` does, or feed them to a sink. Needs no cluster
    Replay(client::sinks::replay::Replay),
    /// Say whether the cluster is healthy, and show its nodes, tables, cache groups and sinks
    Status(client::status::Status),
    /// Follow a key of a cache group from the source to its owner, and say what holds it back
    Explain(client::groups::explain::Explain),
    /// Evict a member of a cache group, or split or merge one of its ranges
    #[command(subcommand)]
    Group(client::groups::Group),
    /// Compare every replica of tables, or a sync's copy, with the source, at one version, while writes go on
    Verify(client::verify::Verify),
    /// Move every replica off a node, and give it no more
    Drain(client::operate::Drain),
    /// Split, merge or move a range
    #[command(subcommand)]
    Range(client::operate::Range),
    /// Act on the cluster's link to its source database
    #[command(subcommand)]
    Source(client::operate::Source),
    /// Make the certificates by which members know each other
    #[command(subcommand)]
    Certificate(credentials::Certificates),
    /// Make the tokens by which clients are known
    #[command(subcommand)]
    Token(credentials::Tokens),
    /// Make the Helm chart's Secrets, as its Job does
    #[command(hide = true)]
    ChartSecrets(credentials::chart::ChartSecrets),
    /// Print a script that completes these commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn log_format(&self) -> Option<LogFormat> {
        match self {
            Self::Dev(dev) => Some(dev.member.log_format),
            Self::Coordinator(coordinator) => Some(coordinator.member.log_format),
            Self::Node(node) => Some(node.member.log_format),
            _ => None,
        }
    }
}

/// Every command and flag.
pub fn command_line() -> clap::Command {
    examples::add_to_help(Cli::command())
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // By way of memory, since the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command_line(), "watchd", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

fn parse(arguments: &[OsString]) -> anyhow::Result<Command> {
    let mut flags = command_line();
    if let Some(path) = config::path(arguments) {
        flags = config::apply(flags, &path)?;
    }
    let matches = flags.try_get_matches_from(arguments).unwrap_or_else(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        eprint!("{}", redact(error.to_string(), arguments));
        std::process::exit(error.exit_code())
    });
    Ok(Cli::from_arg_matches(&matches)?.command)
}

fn run(command: Command) -> anyhow::Result<()> {
    logging::start(command.log_format());
    // Declared before the runtime, so that it is removed after the stores in it have closed.
    let mut scratch_dir = None;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Dev(dev) => dev.run(&mut scratch_dir).await,
            Command::Doctor(doctor) => doctor.run().await,
            Command::Coordinator(coordinator) => coordinator.run().await,
            Command::Membership(change) => change.run().await,
            Command::Node(node) => node.run().await,
            Command::Scan(scan) => scan.run().await,
            Command::Get(get) => get.run().await,
            Command::Watch(watch) => watch.run().await,
            Command::Index(index) => index.run().await,
            Command::Sync(sync) => sync.run().await,
            Command::Relay(relay) => relay.run().await,
            Command::Archive(archive) => archive.run().await,
            Command::Ingest(ingest) => ingest.run().await,
            Command::Sink(sink) => sink.run().await,
            Command::Replay(replay) => replay.run().await,
            Command::Status(status) => status.run().await,
            Command::Explain(explain) => explain.run().await,
            Command::Group(group) => group.run().await,
            Command::Verify(verify) => verify.run().await,
            Command::Drain(drain) => drain.run().await,
            Command::Range(range) => range.run().await,
            Command::Source(source) => source.run().await,
            Command::Certificate(credentials::Certificates::Issue(certificate)) => {
                certificate.run()
            }
            Command::Token(credentials::Tokens::Add(token)) => token.run(),
            Command::ChartSecrets(secrets) => secrets.run().await,
            Command::Completions { shell } => print_completions(shell),
        }
    });
    runtime.block_on(watchd_sinks::targets::await_cleanups());
    outcome
}

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os());
    let command = parse(&arguments);
    let format = command.as_ref().ok().and_then(Command::log_format);
    match command.and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if client::output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) if format == Some(LogFormat::Json) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("watchd: {}", redact(format!("{error:#}"), &arguments));
            ExitCode::FAILURE
        }
    }
}
