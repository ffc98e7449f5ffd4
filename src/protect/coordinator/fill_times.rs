//! How long fills have been taking.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::hold::GRACE;

/// A fill that takes this many times the usual is slow.
const SLOW: f64 = 3.0;
const KEPT: usize = 16;
const LATEST: usize = 5;
/// How long a change of pace takes to become the usual one.
const SETTLING: Duration = Duration::from_secs(120);
/// Quicker fills than this differ by noise alone.
const NOISE: Duration = Duration::from_millis(5);

/// The last few fills of a shape or a rule. No single one moves the figures far.
#[derive(Clone, Debug, Default)]
pub struct FillTimes {
    recent: VecDeque<Duration>,
    typical: Duration,
    slow: Duration,
    /// A mean of logarithms over minutes, and when it last moved.
    usual: Option<(f64, Instant)>,
    /// The fill that moved it then, and what it was before.
    last_usual: (Duration, Option<(f64, Instant)>),
}

impl FillTimes {
    pub(super) fn record(&mut self, took: Duration) {
        if self.recent.len() == KEPT {
            self.recent.pop_back();
        }
        self.recent.push_front(took);
        let (mut sorted, latest) = ([Duration::ZERO; LATEST], self.recent.len().min(LATEST));
        sorted.iter_mut().zip(&self.recent).for_each(|(place, took)| *place = *took);
        sorted[..latest].sort_unstable();
        self.typical = (sorted[(latest - 1) / 2] + sorted[latest / 2]) / 2;
        let (mut slowest, mut second) = (Duration::ZERO, Duration::ZERO);
        for &took in &self.recent {
            if took > second {
                (slowest, second) = (slowest.max(took), slowest.min(took));
            }
        }
        self.slow = (if latest == LATEST { second } else { slowest }).max(self.typical);
    }

    /// Takes out a fill that was timed wrongly, ahead of recording it again.
    pub(super) fn retract(&mut self, took: Duration) {
        if let Some(position) = self.recent.iter().position(|recorded| *recorded == took) {
            self.recent.remove(position);
            if self.last_usual.0 == took {
                self.usual = self.last_usual.1;
            }
        }
    }

    /// The median of the latest.
    pub fn typical(&self) -> Option<Duration> {
        self.recent.front().map(|_| self.typical)
    }

    /// The same, or the very last if that was slower.
    pub(super) fn current(&self) -> Option<Duration> {
        self.recent.front().map(|last| self.typical.max(*last))
    }

    /// About the ninetieth percentile.
    pub fn slow(&self) -> Option<Duration> {
        self.recent.front().map(|_| self.slow)
    }

    pub fn usual(&self) -> Option<Duration> {
        self.usual.map(|(mean, _)| Duration::from_secs_f64(mean.exp()))
    }

    /// How many times longer than usual a fill took.
    pub(super) fn slowdown(&self, took: Duration) -> Option<f64> {
        self.usual().map(|usual| took.max(NOISE).div_duration_f64(usual))
    }

    pub(super) fn is_slow(&self, took: Duration) -> bool {
        took > GRACE && self.slowdown(took).is_some_and(|slowdown| slowdown >= SLOW)
    }

    /// For a fill that no crowd has slowed.
    pub(super) fn record_usual(&mut self, took: Duration, now: Instant) {
        let sample = took.max(NOISE).as_secs_f64().ln();
        let (mean, since) = self.usual.unwrap_or((sample, now));
        let weight = match self.recent.len() {
            count @ ..KEPT => 1.0 / count.max(1) as f64,
            _ => (now - since).div_duration_f64(SETTLING).min(1.0 / KEPT as f64),
        };
        self.last_usual = (took, self.usual.replace((mean + (sample - mean) * weight, now)));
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

    pub(super) fn record(&mut self, took: Duration, now: Instant) {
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

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn one_slow_fill_among_quick_ones_moves_nothing_but_three_do() {
        let mut times = FillTimes::default();
        assert_eq!((times.typical(), times.slow()), (None, None));
        (0..500).for_each(|_| times.record(MS * 30));
        times.record(MS * 2000);
        assert_eq!((times.typical(), times.slow()), (Some(MS * 30), Some(MS * 30)));
        (0..2).for_each(|_| times.record(MS * 2000));
        assert_eq!((times.typical(), times.slow()), (Some(MS * 2000), Some(MS * 2000)));
    }

    #[test]
    fn a_fill_that_was_timed_wrongly_makes_no_later_one_seem_slow() {
        let (now, mut times) = (Instant::now(), FillTimes::default());
        times.record(MS * 2);
        times.record_usual(MS * 2, now);
        assert!(times.is_slow(MS * 100));
        times.retract(MS * 2);
        assert!(!times.is_slow(MS * 100));
    }

    #[test]
    fn slowness_needs_half_the_fills_and_lapses() {
        let (now, mut pace) = (Instant::now(), Pace::default());
        [1, 1, 3].into_iter().for_each(|millis| pace.record(MS * millis, now));
        assert!(!pace.is_slower_than(MS * 2, now));
        pace.record(MS * 3, now);
        assert!(pace.is_slower_than(MS * 2, now));
        assert!(!pace.is_slower_than(MS * 2, now + Pace::MEMORY));
    }
}
