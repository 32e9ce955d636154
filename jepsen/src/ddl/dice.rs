//! The random choices of a round.

use std::ops::RangeInclusive;

use rand::rngs::StdRng;
use rand::seq::{IteratorRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

const SERIALS_PER_EPISODE: u32 = 1000;

pub struct Dice {
    rng: StdRng,
    serial: u32,
}

impl Dice {
    /// Each episode has its own, so that a statement that times out cannot shift later ones' choices.
    pub fn new(seed: u64, episode: u32) -> Self {
        let rng = StdRng::seed_from_u64(seed.rotate_left(16) ^ u64::from(episode));
        Self { rng, serial: episode * SERIALS_PER_EPISODE }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    pub fn number(&mut self, range: RangeInclusive<u32>) -> u32 {
        self.rng.random_range(range)
    }

    pub fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        items.into_iter().choose(&mut self.rng)
    }

    pub fn one_of<T: Clone, const N: usize>(&mut self, items: [T; N]) -> T {
        items[self.rng.random_range(0..N)].clone()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        items.shuffle(&mut self.rng);
    }

    /// A number that the round has not had before.
    pub fn serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub fn name(&mut self, prefix: &str) -> String {
        format!("{prefix}{}", self.serial())
    }
}
