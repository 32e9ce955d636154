//! A generator of DDL. Random writes and DDL run on the source while watchd runs, lags and is
//! stopped, and at every progress a watch's copy must equal the source at that version,
//! whether it came by resyncs or by alters and repairs.
//!
//! A seed fixes a round's choices but not its timing, so a failure may take several runs to repeat.

mod catalog;
mod changes;
mod check;
mod dice;
mod episode;
mod link;
mod oracle;
mod round;
mod row;
mod schema;
mod sessions;
mod slot;
mod watches;
mod writes;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::ensure;
use tempfile::TempDir;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_proto::Lsn;

use self::check::{Counts, Violation};
use self::oracle::Commit;
use self::round::Round;
use self::sessions::Line;
use self::watches::WatchLog;
use crate::report::Verdict;

const DATABASE: &str = "round";

/// Rounds with successive seeds.
pub struct Rounds {
    pub watchd: PathBuf,
    pub first_seed: u64,
    /// It ends once it has run this many rounds, and for `duration`.
    pub count: u64,
    pub duration: Duration,
    /// Whether it goes on after a violation.
    pub keeps_going: bool,
}

impl Rounds {
    /// Prints a line for each round, and the evidence of each violation.
    pub async fn run(&self) -> anyhow::Result<Verdict> {
        let watchd = &self.watchd;
        ensure!(watchd.is_file(), "there is no {}: build it, or give --watchd", watchd.display());
        let began = Instant::now();
        let postgres = ScratchPostgres::start(&[("fsync", "off")]).await?;
        let mut counts = Counts::default();
        let mut violated = Vec::new();
        let mut played = 0;
        while (played < self.count || began.elapsed() < self.duration)
            && (violated.is_empty() || self.keeps_going)
        {
            let seed = self.first_seed.wrapping_add(played);
            postgres.client().await?.batch_execute(&format!("CREATE DATABASE {DATABASE}")).await?;
            if seed % 2 == 1 {
                postgres.client().await?.batch_execute(&stream_everything()).await?;
            }
            violated.extend(play(watchd, &postgres, seed, &mut counts).await?);
            round::drop_database(&postgres, DATABASE).await?;
            played += 1;
        }
        println!("{played} rounds, {} with a violation: {counts}", violated.len());
        Ok(match violated.first() {
            Some(guarantee) => Verdict::Violated(guarantee),
            None if !counts.is_enough() => {
                Verdict::Inconclusive("too little was checked: run more rounds".into())
            }
            None => Verdict::Pass,
        })
    }
}

/// From version 16 on, PostgreSQL can send every change as if its transaction were a large one.
fn stream_everything() -> String {
    format!(
        "DO $$ BEGIN IF current_setting('server_version_num')::int >= 160000 THEN
           ALTER DATABASE {DATABASE} SET debug_logical_replication_streaming = immediate;
         END IF; END $$"
    )
}

/// Gives the guarantee that the round violated, if any.
async fn play(
    watchd: &Path,
    postgres: &ScratchPostgres,
    seed: u64,
    counts: &mut Counts,
) -> anyhow::Result<Option<&'static str>> {
    let began = Instant::now();
    let earlier_log = postgres.log().len();
    let mut round = Round::start(watchd, postgres, DATABASE, seed).await?;
    let outcome = round.play().await;
    let logs = round.take_logs();
    let (lines, commits) = round.sessions.finish().await?;
    counts.commits += commits.len() - 1;
    counts.ddl_commits += commits.iter().filter(|commit| commit.effects.has_ddl).count();
    // A round that was cut short may have a commit that the oracle has not read.
    let outcome = outcome.map(|stall| {
        logs.iter().find_map(|log| check::check(log, &commits, round.scope, counts).err()).or(stall)
    });
    let finding = match &outcome {
        Ok(None) => {
            println!("seed {seed}: passed in {:.1?}", began.elapsed());
            return Ok(None);
        }
        Ok(Some(Violation { guarantee, evidence })) => format!("violated {guarantee}: {evidence}"),
        Err(error) => format!("could not go on: {error:#}"),
    };

    let kept = TempDir::with_prefix(format!("watchd-ddl-{seed}-"))?.keep();
    let report = format!(
        "{}seed {seed}: {finding}\nTo repeat it: watchd-jepsen ddl --seed {seed}\nlogs: {}\n",
        transcript(&lines, &commits),
        kept.display()
    );
    println!("{report}");
    fs::write(kept.join("report.txt"), report)?;
    fs::write(kept.join("watches.txt"), String::from_iter(logs.iter().map(signals)))?;
    fs::write(kept.join("postgres.log"), &postgres.log()[earlier_log..])?;
    for member in round.cluster.nodes.iter().chain(&round.cluster.coordinators) {
        fs::write(kept.join(&member.name).with_extension("log"), member.log())?;
    }
    Ok(outcome?.map(|violation| violation.guarantee))
}

/// Each statement with its time and session, and each commit with its end in the WAL.
fn transcript(lines: &[Line], commits: &[Commit]) -> String {
    let describe = |line: &Line| {
        let speaker = line.session.map_or("--".into(), |session| format!("s{session}"));
        let commit = commits.iter().find(|commit| Some(commit.effects.xid) == line.xid);
        let outcome = match (commit, &line.error) {
            (Some(commit), _) => format!(" -- {}, xid {}", Lsn(commit.lsn), commit.effects.xid),
            (None, Some(error)) => format!(" -- FAILED: {error}"),
            (None, None) => String::new(),
        };
        format!("{:7.3} {speaker} {}{outcome}\n", line.at.as_secs_f64(), line.text)
    };
    lines.iter().map(describe).collect()
}

fn signals(log: &WatchLog) -> String {
    let own = log.entries[log.inherited.saturating_sub(1)..].iter();
    let lines = String::from_iter(own.map(|entry| format!("  {}\n", log.describe(entry))));
    format!("{}\n{lines}", log.name())
}
