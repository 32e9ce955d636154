//! `watchd-jepsen`: runs a cluster under faults, and checks its guarantees.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use clap::{Parser, ValueEnum};
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};
use watchd_jepsen::bench::{self, Benchmark, Rig};
use watchd_jepsen::ddl::Rounds;
use watchd_jepsen::history::History;
use watchd_jepsen::report::{Report, Verdict};
use watchd_jepsen::run::{Run, Scenario, act_as_child};
use watchd_jepsen::{Command, Plant, SourceKind, name_of, sim};

const ERROR: u8 = 3;
/// A soak runs past its time until a scenario that has not passed has had this many seeds.
const SOAK_TRIES: usize = 5;

fn main() -> ExitCode {
    let outcome = act_as_child().unwrap_or_else(|| match Command::try_parse() {
        Ok(command) => execute(command),
        // The parser's own exit code would read as inconclusive.
        Err(usage) => {
            usage.print()?;
            Ok(if usage.use_stderr() { ERROR.into() } else { ExitCode::SUCCESS })
        }
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("watchd-jepsen: {error:#}");
        ERROR.into()
    })
}

fn new_seed() -> u64 {
    rand::random::<u32>().into()
}

fn execute(command: Command) -> anyhow::Result<ExitCode> {
    let verdict = match command {
        Command::List => return Ok(list()),
        Command::Run { scenario, source, seconds, seed, plant, member, out } => {
            let seed = seed.unwrap_or_else(new_seed);
            let source = source.or(plant.and_then(Plant::source)).unwrap_or_default();
            let run = Run { scenario, source, seed, seconds, plant, programs: member };
            until_signal(async { perform(run, &directory(out)?).await })?
        }
        Command::Check { history, report } => {
            let history = History::load(&history)?;
            println!("{}", history.command);
            judge(&history, report.as_deref())?
        }
        Command::Soak { minutes } => until_signal(soak(Duration::from_secs(60) * minutes))?,
        Command::Ddl { source, seed, minutes, keep_going, watchd } => {
            let rounds = Rounds {
                watchd: watchd.unwrap_or(std::env::current_exe()?.with_file_name("watchd")),
                first_seed: seed.unwrap_or_else(new_seed),
                count: 1,
                duration: Duration::from_secs(60) * minutes,
                keeps_going: keep_going,
            };
            until_signal(rounds.run(source))?
        }
        Command::Bench { benchmarks, rounds, percent, out, watchd } => {
            let rig = Rig::new(watchd, rounds.into(), percent)?;
            let chosen =
                if benchmarks.is_empty() { Benchmark::value_variants() } else { &benchmarks };
            return Ok(ExitCode::from(u8::from(!until_signal(bench::run(&rig, chosen, &out))?)));
        }
        Command::Simulate { seed, seeds, plant, trace } => {
            sim::sweep(seed.unwrap_or_else(new_seed), seeds, plant, trace)?
        }
    };
    println!("{verdict}");
    Ok(ExitCode::from(match verdict {
        Verdict::Pass => 0,
        Verdict::Violated(_) => 1,
        Verdict::Inconclusive(_) => 2,
    }))
}

fn list() -> ExitCode {
    fn help(value: &impl ValueEnum) -> String {
        value
            .to_possible_value()
            .and_then(|value| Some(value.get_help()?.to_string()))
            .unwrap_or_default()
    }
    for scenario in Scenario::value_variants() {
        println!("{:<14}  {}", name_of(scenario), help(scenario));
    }
    println!("\nFor --plant, each with its scenario and the guarantee that it breaks:");
    for plant in Plant::value_variants() {
        println!(
            "  {:<14}  {:<8}  {:<13}  {}",
            name_of(plant),
            name_of(&plant.scenario()),
            plant.breaks(),
            help(plant)
        );
    }
    ExitCode::SUCCESS
}

/// A signal drops `work`, which ends every process that it started.
fn until_signal<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            biased;
            _ = interrupt.recv() => Err(anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow!("interrupted")),
            verdict = work => verdict,
        }
    })
}

fn directory(chosen: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    let Some(chosen) = chosen else { return Ok(TempDir::with_prefix("watchd-jepsen-")?.keep()) };
    let unusable = || format!("cannot use {} for --out", chosen.display());
    std::fs::create_dir_all(&chosen).with_context(unusable)?;
    ensure!(chosen.read_dir()?.next().is_none(), "{}: it must be new or empty", unusable());
    Ok(std::path::absolute(chosen)?)
}

struct RemovedIfEmpty<'a>(&'a Path);

impl Drop for RemovedIfEmpty<'_> {
    fn drop(&mut self) {
        _ = std::fs::remove_dir(self.0);
    }
}

async fn perform(run: Run, out: &Path) -> anyhow::Result<Verdict> {
    println!("{}", run.command());
    let _tidy = RemovedIfEmpty(out);
    // Removed after a pass, and after Ctrl-C.
    let members = TempDir::with_prefix_in("members-", out)?;
    let history = match run.record(members.path()).await {
        Ok(history) => history,
        Err(error) => {
            return Err(anyhow!("{error:#}\nthe logs are in {}", members.keep().display()));
        }
    };
    history.save(&out.join("history.json"))?;
    let verdict = judge(&history, Some(&out.join("report.html")))?;
    if verdict != Verdict::Pass {
        println!("logs: {}", members.keep().display());
    }
    Ok(verdict)
}

fn judge(history: &History, page: Option<&Path>) -> anyhow::Result<Verdict> {
    let report = Report::of(history);
    print!("\n{report}");
    if let Some(page) = page {
        std::fs::write(page, report.page())
            .with_context(|| format!("cannot write {}", page.display()))?;
        println!("report: {}", page.display());
    }
    Ok(report.verdict)
}

/// It passes once the time is up and every scenario has passed, and keeps only what did not.
async fn soak(duration: Duration) -> anyhow::Result<Verdict> {
    let began = Instant::now();
    let scenarios = Scenario::value_variants();
    let mut passes = vec![0; scenarios.len()];
    let mut inconclusive = 0;
    for (turn, (index, &scenario)) in scenarios.iter().enumerate().cycle().enumerate() {
        if began.elapsed() >= duration {
            if turn >= SOAK_TRIES * scenarios.len() {
                break;
            } else if passes[index] > 0 {
                continue;
            }
        }
        let out = directory(None)?;
        let run = Run {
            scenario,
            source: SourceKind::Postgres,
            seed: new_seed(),
            seconds: 25,
            plant: None,
            programs: Vec::new(),
        };
        let verdict = perform(run, &out).await?;
        match verdict {
            Verdict::Pass => std::fs::remove_dir_all(out).map(|()| passes[index] += 1)?,
            Verdict::Inconclusive(_) => inconclusive += 1,
            Verdict::Violated(_) => return Ok(verdict),
        }
        println!("{verdict}\n");
    }
    let passed = Vec::from_iter(
        scenarios
            .iter()
            .zip(&passes)
            .map(|(scenario, count)| format!("{} {count}", name_of(scenario))),
    );
    println!(
        "passes in {} minutes: {}; {inconclusive} inconclusive",
        began.elapsed().as_secs() / 60,
        passed.join(", ")
    );
    let unproved = passes.iter().position(|count| *count == 0);
    Ok(unproved.map_or(Verdict::Pass, |index| {
        Verdict::Inconclusive(format!("{} never passed", name_of(&scenarios[index])))
    }))
}
