//! What other processes have used, from Linux's /proc.

use std::fs;

use anyhow::Context;
use watchd_postgres::scratch::ScratchPostgres;

use crate::Process;

/// The unit of the times in `stat`, on every architecture that Linux runs on.
const TICKS_PER_SECOND: f64 = 100.0;

fn read(pid: u32, file: &str) -> anyhow::Result<String> {
    fs::read_to_string(format!("/proc/{pid}/{file}")).context("usage is read from Linux's /proc")
}

/// With those of the children that it has waited for.
fn seconds_of(pid: u32) -> anyhow::Result<f64> {
    let stat = read(pid, "stat")?;
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks: Result<f64, _> = after_name.skip(11).take(4).map(str::parse::<f64>).sum();
    Ok(ticks? / TICKS_PER_SECOND)
}

fn pid(process: &Process) -> anyhow::Result<u32> {
    process.pid().with_context(|| format!("{} has stopped", process.name))
}

pub fn cpu_seconds<'a>(processes: impl IntoIterator<Item = &'a Process>) -> anyhow::Result<f64> {
    processes.into_iter().map(|process| seconds_of(pid(process)?)).sum()
}

/// Of all of the server's processes, those that have ended included.
pub async fn postgres_cpu_seconds(postgres: &ScratchPostgres) -> anyhow::Result<f64> {
    let lock = fs::read_to_string(postgres.data_dir().join("postmaster.pid"))?;
    let postmaster = lock.lines().next().unwrap_or_default().parse()?;
    let sql = postgres.client().await?;
    let children = sql.query("SELECT pid FROM pg_stat_activity", &[]).await?;
    // One that has ended since is counted with the postmaster, which is read last.
    let live = children.iter().filter_map(|row| seconds_of(row.get::<_, i32>(0) as u32).ok());
    Ok(live.sum::<f64>() + seconds_of(postmaster)?)
}

fn kib(process: &Process, field: &str) -> anyhow::Result<f64> {
    let status = read(pid(process)?, "status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(value.with_context(|| format!("/proc has no {field}"))?.parse()?)
}

pub fn resident_kib(process: &Process) -> anyhow::Result<f64> {
    kib(process, "VmRSS:")
}

pub fn peak_mib(process: &Process) -> anyhow::Result<f64> {
    Ok(kib(process, "VmHWM:")? / 1024.0)
}
