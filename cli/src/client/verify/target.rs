//! `watchd verify --into`: its flags, and what it prints.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use watchd_sdk::{Client, TableName};
use watchd_sinks::sync::verify::{Difference, Report, Request, TableReport, verify};
use watchd_sinks::{DatabaseUrl, keyed, targets};

use crate::client::Filter;

#[derive(Args)]
pub struct Target {
    // Not WATCHD_INTO, so that a plain `verify` means the same in a sync's environment.
    /// Also compare the tables that `watchd sync` keeps here, given its --mapping, --where and --columns: postgres://..., sqlite:PATH, kafka://..., redis://..., or file: and the path of one
    #[arg(long, env = "WATCHD_VERIFY_INTO", hide_env_values = true, value_name = "URL")]
    into: Option<String>,
    /// Only the tables of the sync with this name
    #[arg(long, env = "WATCHD_SINK_NAME", value_name = "NAME")]
    name: Option<String>,
    /// The mapping that the sync runs with
    #[arg(long, env = "WATCHD_MAPPING", value_name = "FILE")]
    mapping: Option<PathBuf>,
    #[command(flatten)]
    filter: Filter,
}

impl Target {
    pub fn is_given(&self) -> bool {
        self.into.is_some()
    }

    /// Prints what it finds. With no `--into`, there is nothing.
    pub async fn verify(
        &self,
        client: &Client,
        tables: &[String],
        timeout: Duration,
    ) -> anyhow::Result<Vec<Report>> {
        let Some(into) = &self.into else { return Ok(Vec::new()) };
        let tables: Vec<TableName> =
            tables.iter().map(|name| name.parse()).collect::<Result<_, _>>()?;
        let request = Request {
            name: self.name.as_deref(),
            tables: &tables,
            mapping: self.mapping.as_deref(),
            select: &|tables| self.filter.scope().select(tables),
            timeout,
        };
        let reports = match targets::parse(into, &Default::default()).context("--into")? {
            Some(targets::Target { kind, shown, store, .. }) => {
                let store = store.with_context(|| format!("{kind} keeps no tables to verify"))?;
                keyed::verify::verify(client, &*store, &shown, &request).await?
            }
            None => verify(client, &DatabaseUrl::parse(into).context("--into")?, &request).await?,
        };
        for report in &reports {
            report.tables.iter().try_for_each(|table| print(report, table))?;
        }
        Ok(reports)
    }
}

fn print(report: &Report, table: &TableReport) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let TableReport { target, comparison, computed, .. } = table;
    let outcome = match comparison.differing {
        0 => "equal".to_owned(),
        count => format!("DIFFERENT in {count} rows"),
    };
    let versions = match report.versions {
        (lowest, highest) if lowest == highest => format!("version {lowest}"),
        (lowest, highest) => format!("each range's version, {lowest} to {highest}"),
    };
    writeln!(out, "{target} in the target: {outcome} at {versions} ({} rows)", comparison.rows)?;
    for (key, difference) in &comparison.differences {
        match difference {
            Difference::Missing => writeln!(out, "  key {key} is missing")?,
            Difference::Extra => writeln!(out, "  key {key} is not in the source")?,
            Difference::Values(columns) if columns.is_empty() => {
                writeln!(out, "  key {key} has another value")?
            }
            Difference::Values(columns) => {
                writeln!(out, "  key {key} has other values in {}", columns.join(", "))?
            }
        }
    }
    let unlisted = comparison.differing - comparison.differences.len() as u64;
    if unlisted > 0 {
        writeln!(out, "  and {unlisted} more")?;
    }
    for (column, (rows, what)) in &comparison.substitutes {
        writeln!(out, "  {column}: in {rows} rows the source has {what}")?;
    }
    if !computed.is_empty() {
        writeln!(out, "  not compared, being computed: {}", computed.join(", "))?;
    }
    Ok(())
}

/// Fails, with what to do, if a table differs.
pub fn check_equal(reports: &[Report]) -> anyhow::Result<()> {
    for Report { sink, is_behind, tables, .. } in reports {
        let differing = tables.iter().filter(|table| table.comparison.differing > 0);
        let names = Vec::from_iter(differing.map(|table| table.target.as_str())).join(", ");
        let advice = match is_behind {
            true => {
                format!("sync {sink} is behind and makes no headway. Start it, and verify again")
            }
            false => format!("run sync {sink} once with --rebuild"),
        };
        anyhow::ensure!(
            names.is_empty(),
            "the target differs from the source in {names}: {advice}"
        );
    }
    Ok(())
}
