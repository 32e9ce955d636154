//! `watchd status`.

use std::io::{self, Write};

use clap::Args;
use watchd_gateway::report::{Detail, Report, fetch};

use super::Connection;

#[derive(Args)]
#[command(mut_arg("timeout", |flag| flag.default_value("3s").help("How long to wait for a leader")))]
pub struct Status {
    /// Print one JSON object
    #[arg(long, env = "WATCHD_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
    /// List every table, range and member too
    #[arg(long, env = "WATCHD_VERBOSE", value_parser = clap::builder::BoolishValueParser::new())]
    verbose: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Status {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.connection.connect().await?;
        let report = Report::new(fetch(&client, self.connection.timeout).await?)?;
        let mut out = io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&report)?)?
        } else {
            report.print(&mut out, if self.verbose { Detail::Verbose } else { Detail::Summary })?
        }
        Ok(())
    }
}
