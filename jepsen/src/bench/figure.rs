//! One measurement over several rounds, and how it stands against its aim.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const HEADING: &str = "| Work | watchd | Peer | Ratio | Aim |\n|---|---|---|---|---|";

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub work: String,
    unit: String,
    samples: Vec<f64>,
    pub peer: String,
    /// One for each of `samples`, from the same round.
    peer_samples: Vec<f64>,
    pub aim: Option<Aim>,
}

/// Bounds on watchd's figure divided by the peer's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Aim {
    more_is_better: bool,
    pub floor: f64,
    pub goal: Option<f64>,
}

impl Aim {
    pub fn at_least(floor: f64) -> Self {
        Self { more_is_better: true, floor, goal: None }
    }

    pub fn at_most(floor: f64) -> Self {
        Self { more_is_better: false, floor, goal: None }
    }

    pub fn goal(self, goal: f64) -> Self {
        Self { goal: Some(goal), ..self }
    }

    /// How many times better than the floor `ratio` is.
    pub fn margin(self, ratio: f64) -> f64 {
        if self.more_is_better { ratio / self.floor } else { self.floor / ratio }
    }
}

impl Figure {
    pub fn new(work: impl Into<String>, unit: &str) -> Self {
        Self {
            work: work.into(),
            unit: unit.into(),
            samples: Vec::new(),
            peer: Default::default(),
            peer_samples: Vec::new(),
            aim: None,
        }
    }

    pub fn against(self, peer: &str, aim: impl Into<Option<Aim>>) -> Self {
        Self { peer: peer.into(), aim: aim.into(), ..self }
    }

    pub fn add(&mut self, sample: f64) {
        self.samples.push(sample);
    }

    pub fn add_pair(&mut self, sample: f64, peer_sample: f64) {
        self.samples.push(sample);
        self.peer_samples.push(peer_sample);
    }

    fn ratios(&self) -> Vec<f64> {
        self.samples.iter().zip(&self.peer_samples).map(|(ours, theirs)| ours / theirs).collect()
    }

    /// The median of the rounds' ratios.
    pub fn ratio(&self) -> f64 {
        quantile(&self.ratios(), 0.5)
    }

    /// A ratio that is no number misses it too.
    pub fn misses_floor(&self) -> bool {
        self.aim.is_some_and(|aim| !(1.0..).contains(&aim.margin(self.ratio())))
    }
}

/// The lowest sample with at least `share` of them at or below it. NaN if there are none.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// Three significant digits.
pub fn rounded(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        1e6.. => format!("{}M", rounded(value / 1e6)),
        1e3.. => format!("{}k", rounded(value / 1e3)),
        size => format!("{value:.*}", (2.0 - size.log10().floor()).clamp(0.0, 6.0) as usize),
    }
}

/// The median, with the least and the most if they differ.
fn spread(samples: &[f64]) -> String {
    let [least, median, most] = [0.0, 0.5, 1.0].map(|share| rounded(quantile(samples, share)));
    if least == most { median } else { format!("{median} ({least}–{most})") }
}

/// A row under [`HEADING`].
impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| {}, {} | {} |", self.work, self.unit, spread(&self.samples))?;
        if self.peer_samples.is_empty() {
            return write!(f, " | | |");
        }
        write!(f, " {}: {} | {} |", self.peer, spread(&self.peer_samples), spread(&self.ratios()))?;
        let Some(aim) = self.aim else { return write!(f, " |") };
        let sign = if aim.more_is_better { '≥' } else { '≤' };
        let floor = aim.floor;
        let verdict = if self.misses_floor() { "**missed**" } else { "met" };
        write!(f, " {sign} {floor} {verdict}")?;
        if let Some(goal) = aim.goal {
            let is_met = aim.margin(self.ratio()) >= aim.margin(goal);
            write!(f, "; goal {goal} {}", if is_met { "met" } else { "missed" })?;
        }
        write!(f, " |")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figure(aim: Aim, rounds: &[(f64, f64)]) -> Figure {
        let mut figure = Figure::new("Work", "ms").against("peer", aim);
        rounds.iter().for_each(|(ours, theirs)| figure.add_pair(*ours, *theirs));
        figure
    }

    #[test]
    fn the_median_round_is_held_against_the_floor_in_its_own_direction() {
        let rounds = [(3000.0, 1000.0), (15.0, 10.0), (1.0, 2.0)];
        assert_eq!(
            figure(Aim::at_most(2.0).goal(1.2), &rounds).to_string(),
            "| Work, ms | 15.0 (1.00–3.00k) | peer: 10.0 (2.00–1.00k) | 1.50 (0.500–3.00) | ≤ 2 met; goal 1.2 missed |"
        );
        assert!(figure(Aim::at_least(2.0), &rounds).misses_floor());
        assert!(!figure(Aim::at_least(1.5), &rounds).misses_floor());
        assert!(figure(Aim::at_most(2.0), &[]).misses_floor());
    }
}
