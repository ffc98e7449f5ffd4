//! Durations, counted in fixed buckets.

use std::{cell::Cell, time::Duration};

use super::Counter;

/// 800 ms is the default `wait`, so the share of fills that outlast it can be read off.
const QUERY_BOUNDS_MS: [u64; BOUNDS] = [1, 5, 10, 25, 50, 100, 250, 500, 800, 1500, 3000, 10_000, 30_000];
const COMMAND_BOUNDS_US: [u64; BOUNDS] =
    [50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 100_000, 250_000, 1_000_000, 5_000_000];
const BOUNDS: usize = 13;

#[derive(Debug)]
pub struct Histogram {
    bounds: [Duration; BOUNDS],
    counts: [Counter; BOUNDS + 1],
    sum: Cell<Duration>,
}

impl Default for Histogram {
    /// The default buckets suit fills and holds, which take as long as a query.
    fn default() -> Self {
        Self {
            bounds: QUERY_BOUNDS_MS.map(Duration::from_millis),
            counts: Default::default(),
            sum: Cell::default(),
        }
    }
}

impl Histogram {
    pub fn of_commands() -> Self {
        Self { bounds: COMMAND_BOUNDS_US.map(Duration::from_micros), ..Self::default() }
    }

    pub fn record(&self, took: Duration) {
        self.counts[self.bounds.partition_point(|bound| *bound < took)].add_one();
        self.sum.update(|sum| sum.saturating_add(took));
    }

    /// Returns each bucket's upper bound in seconds, with its own count, which is not cumulative.
    pub fn buckets(&self) -> Vec<(f64, u64)> {
        let bounds = self.bounds.iter().map(Duration::as_secs_f64).chain([f64::INFINITY]);
        bounds.zip(self.counts.iter().map(Counter::get)).collect()
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().map(Counter::get).sum()
    }

    pub fn sum(&self) -> Duration {
        self.sum.get()
    }

    pub fn mean(&self) -> Option<Duration> {
        (self.count() > 0).then(|| self.sum().div_f64(self.count() as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound() {
        let histogram = Histogram::default();
        [0, 1000, 1001, 60_000_000].into_iter().for_each(|us| histogram.record(Duration::from_micros(us)));
        let used: Vec<_> = histogram.buckets().into_iter().filter(|(_, count)| *count > 0).collect();
        assert_eq!(used, [(0.001, 2), (0.005, 1), (f64::INFINITY, 1)]);
        assert_eq!((histogram.count(), histogram.sum().as_micros()), (4, 60_002_001));
    }
}
