//! Lets lookups of flags pass the automatic cap.
//!
//! A flag, such as an entry in a blocklist, is nearly always absent, and its nil leads to no query. But a missing
//! row looks just the same, and shares its shape with real ones. So a shape's misses pass only at about the rate at
//! which they have lately gone unanswered while the database was quick, which a flush far exceeds.

use std::time::{Duration, Instant};

use super::tuning::Tuning;

/// A count that fades, so that it is in proportion to a recent rate.
#[derive(Clone, Copy, Debug, Default)]
struct FadingCount(Option<(f64, Instant)>);

impl FadingCount {
    fn get(self, period: Duration, now: Instant) -> f64 {
        self.0.map_or(0.0, |(count, at)| count * (-(now - at).div_duration_f64(period)).exp())
    }

    fn add(&mut self, amount: f64, period: Duration, now: Instant) {
        self.0 = Some(((self.get(period, now) + amount).max(0.0), now));
    }
}

/// How many of one shape's misses on this sidecar may be taken for lookups of flags.
#[derive(Clone, Copy, Debug, Default)]
pub struct FlagAllowance {
    unanswered: FadingCount,
    passed: FadingCount,
}

impl FlagAllowance {
    pub fn exists(&self, now: Instant, tuning: &Tuning) -> bool {
        self.unanswered.get(tuning.first_lease, now) > 1.0
    }

    pub fn has_room(&self, now: Instant, tuning: &Tuning) -> bool {
        let rate = |count: FadingCount, period: Duration| count.get(period, now) / period.as_secs_f64();
        self.exists(now, tuning)
            && rate(self.passed, burst(tuning))
                < rate(self.unanswered, tuning.first_lease) * tuning.growth as f64
    }

    pub fn note_passed(&mut self, now: Instant, tuning: &Tuning) {
        self.passed.add(1.0, burst(tuning), now);
    }

    /// Counts `nils` that have gone unanswered.
    pub fn note_unanswered(&mut self, nils: u32, now: Instant, tuning: &Tuning) {
        self.unanswered.add(nils.into(), tuning.first_lease, now);
    }

    /// Flags are set now and then, but a shape that is filled more often than that soon has no allowance.
    pub fn note_fill(&mut self, now: Instant, tuning: &Tuning) {
        self.unanswered.add(-f64::from(tuning.samples * 2), tuning.first_lease, now);
    }
}

/// The rate of passing is taken over a short time, so that the start of a flood gains little.
fn burst(tuning: &Tuning) -> Duration {
    tuning.first_lease / tuning.samples.pow(2) * 2
}
