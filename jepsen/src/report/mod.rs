//! The verdict on a history, for a terminal and as a page.

mod charts;
pub(crate) mod evidence;
mod figures;
mod page;

use std::fmt;

use self::evidence::Evidence;
use crate::check::{CheckResult, GUARANTEES};
use crate::history::{History, Operation};

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Pass,
    /// The guarantee's name.
    Violated(&'static str),
    Inconclusive(String),
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Verdict::Pass => write!(f, "passed"),
            Verdict::Violated(guarantee) => write!(f, "violated: {guarantee}"),
            Verdict::Inconclusive(why) => write!(f, "inconclusive: {why}"),
        }
    }
}

pub struct Report<'a> {
    history: &'a History,
    guarantees: [(&'static str, CheckResult); GUARANTEES.len()],
    evidence: Vec<Evidence>,
    pub verdict: Verdict,
}

impl<'a> Report<'a> {
    pub fn of(history: &'a History) -> Self {
        let guarantees = GUARANTEES.map(|(name, check)| (name, check(history)));
        let evidence = evidence::of(history);
        let violated = guarantees
            .iter()
            .find(|(_, judged)| judged.is_err())
            .map(|(name, _)| Verdict::Violated(name));
        let shortfall = || evidence::shortfall(history, &guarantees, &evidence);
        let verdict = violated.or_else(|| shortfall().map(Verdict::Inconclusive));
        Self { history, guarantees, evidence, verdict: verdict.unwrap_or(Verdict::Pass) }
    }
}

fn time_of(operation: &Operation) -> String {
    operation.at.map(|at| format!("{:.3}s", at.as_secs_f64())).unwrap_or_default()
}

/// All but the verdict itself.
impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let history = self.history;
        writeln!(f, "{} faults, {} commits", history.faults().count(), history.oracle.len())?;
        for (name, pause) in figures::pauses(history) {
            writeln!(f, "pause  {name:<13} {:>5} ms", pause.as_millis())?;
        }
        for figures::Staleness { cache, answers, stale, oldest } in figures::contrast(history) {
            write!(f, "{cache}: {stale} of {answers} answers were stale")?;
            oldest.map_or(Ok(()), |(age, _)| write!(f, ", the oldest by {age:.1?}"))?;
            writeln!(f)?;
        }
        for (name, judged) in &self.guarantees {
            let aim = if history.aims_at(name) { " (the scenario is for this)" } else { "" };
            match judged {
                Ok(0) => writeln!(f, "{name:<13}  not exercised{aim}")?,
                Ok(count) => writeln!(f, "{name:<13}  holds in {count} observations{aim}")?,
                Err(violation) => {
                    writeln!(f, "{name:<13}  FAILS: {}", violation.summary)?;
                    for operation in &violation.operations {
                        writeln!(
                            f,
                            "{:>13}  {} {}",
                            time_of(operation),
                            operation.who,
                            operation.what
                        )?;
                    }
                }
            }
        }
        Ok(())
    }
}
