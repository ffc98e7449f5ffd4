//! How long fills have been taking.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

const PERIOD: Duration = Duration::from_secs(60);

/// The slowest fill of the last two periods that saw any. A key that is refilled
/// once an hour is still known by its last fills.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slowest {
    period_began: Option<Instant>,
    current: Duration,
    previous: Duration,
}

impl Slowest {
    pub fn record(&mut self, took: Duration, now: Instant) {
        if self.period_began.is_none_or(|began| now >= began + PERIOD) {
            *self = Self { period_began: Some(now), current: took, previous: self.current };
        }
        self.current = self.current.max(took);
    }

    pub fn get(&self) -> Option<Duration> {
        self.period_began.map(|_| self.current.max(self.previous))
    }
}

/// The last few fills of all rules, which tell whether the database is struggling.
#[derive(Default)]
pub struct Pace {
    fills: VecDeque<(Instant, Duration)>,
}

impl Pace {
    const SAMPLES: usize = 9;
    /// Degraded rules cause no fills, so the verdict has to lapse by itself.
    const MEMORY: Duration = Duration::from_secs(5);

    pub fn record(&mut self, took: Duration, now: Instant) {
        if self.fills.len() == Self::SAMPLES {
            self.fills.pop_front();
        }
        self.fills.push_back((now, took));
    }

    /// At least half of the recent fills were.
    pub fn is_slower_than(&self, limit: Duration, now: Instant) -> bool {
        let recent = self.fills.iter().filter(|(ended, _)| now < *ended + Self::MEMORY);
        let slow = recent.clone().filter(|(_, took)| *took > limit).count();
        slow > 0 && slow * 2 >= recent.count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_slow_fill_is_forgotten_after_two_periods_of_quick_ones() {
        let (now, mut slowest) = (Instant::now(), Slowest::default());
        assert_eq!(slowest.get(), None);
        slowest.record(SECOND * 9, now);
        slowest.record(SECOND, now + PERIOD);
        assert_eq!(slowest.get(), Some(SECOND * 9));
        slowest.record(SECOND, now + PERIOD * 2);
        assert_eq!(slowest.get(), Some(SECOND));
    }

    #[test]
    fn slowness_needs_half_the_fills_and_lapses() {
        let (now, mut pace) = (Instant::now(), Pace::default());
        [1, 1, 3].into_iter().for_each(|seconds| pace.record(SECOND * seconds, now));
        assert!(!pace.is_slower_than(SECOND * 2, now));
        pace.record(SECOND * 3, now);
        assert!(pace.is_slower_than(SECOND * 2, now));
        assert!(!pace.is_slower_than(SECOND * 2, now + Pace::MEMORY));
    }
}
