//! `watchd doctor`, and the same advice when a cluster starts.

use std::io::{self, Write};

use clap::Args;
use watchd_postgres::PostgresSource;
use watchd_postgres::doctor::{Diagnosis, Finding, Occasion, Severity};

use crate::server::SourceSettings;

#[derive(Args)]
pub struct Doctor {
    /// The source: a URL, key=value pairs, or file:PATH. PG* variables fill in what it leaves out
    #[arg(long, env = "WATCHD_POSTGRES", hide_env_values = true, value_name = "URL")]
    postgres: String,
    #[command(flatten)]
    settings: SourceSettings,
}

impl Doctor {
    pub async fn run(self) -> anyhow::Result<()> {
        let source = self.settings.source(&self.postgres)?;
        let diagnosis = source.diagnose(Occasion::Checkup).await;
        let printed = report(&mut io::stdout().lock(), &source, &diagnosis);
        // Before any failure to print, since a closed pipe counts as success.
        match diagnosis
            .findings
            .iter()
            .filter(|finding| finding.severity < Severity::Warning)
            .count()
        {
            0 => Ok(printed?),
            errors => anyhow::bail!("{} must be mended", counted(errors, "error")),
        }
    }
}

fn report(out: &mut impl Write, source: &PostgresSource, diagnosis: &Diagnosis) -> io::Result<()> {
    let Diagnosis { server_version, tables_ready, findings } = diagnosis;
    match server_version {
        Some(version) => writeln!(out, "{} is PostgreSQL {version}\n", source.connection)?,
        None => writeln!(out, "{}\n", source.connection)?,
    }
    findings.iter().try_for_each(|finding| print(out, finding))?;
    if findings.iter().all(|finding| finding.severity != Severity::Blocks) {
        writeln!(out, "{} can be watched.", counted(*tables_ready, "table"))?;
    }
    Ok(())
}

fn print(out: &mut impl Write, finding: &Finding) -> io::Result<()> {
    let label = match finding.severity {
        Severity::Blocks | Severity::RefusesTable => "error",
        Severity::Warning => "warning",
        Severity::Hint => "hint",
    };
    writeln!(out, "{label}: {}", finding.text)?;
    finding.sql.iter().try_for_each(|statement| writeln!(out, "    {statement};"))?;
    finding.then.iter().try_for_each(|step| writeln!(out, "  then {step}"))?;
    writeln!(out)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Prints the findings that a cluster can run with, and fails with those that it cannot.
pub async fn advise(source: &PostgresSource) -> anyhow::Result<()> {
    let mut blocking = Vec::new();
    for finding in source.diagnose(Occasion::Start).await.findings {
        match finding.severity {
            Severity::Blocks => blocking.push(finding.to_string()),
            _ => _ = print(&mut io::stderr().lock(), &finding),
        }
    }
    anyhow::ensure!(blocking.is_empty(), "{}", blocking.join("\nwatchd: "));
    Ok(())
}
