//! Seeded random numbers, in the distributions that sites are drawn from.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

pub struct Dice(Xoshiro256PlusPlus);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.0.random::<f64>()
    }

    /// Each order of magnitude is as likely as the next.
    pub fn magnitude(&mut self, low: f64, high: f64) -> f64 {
        self.between(low.ln(), high.ln()).exp()
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.random_range(0..count)
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.between(0.0, 1.0) < share
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.between(0.0, 1.0))
    }

    /// With a median of one.
    pub fn log_normal(&mut self, sigma: f64) -> f64 {
        let radius = (-2.0 * self.between(1.0, 0.0).ln()).sqrt();
        (sigma * radius * self.between(0.0, std::f64::consts::TAU).cos()).exp()
    }
}

/// Zipf's law.
pub struct Popularity(Vec<f64>);

impl Popularity {
    pub fn new(keys: u32, skew: f64) -> Self {
        let sums = (1..=keys).scan(0.0, |sum, rank| {
            *sum += f64::from(rank).powf(-skew);
            Some(*sum)
        });
        Self(sums.collect())
    }

    pub fn draw(&self, dice: &mut Dice) -> u32 {
        let point = dice.between(0.0, self.0[self.0.len() - 1]);
        self.0.partition_point(|sum| *sum < point) as u32
    }
}
