//! Compares a rule's figures while it was on with those while it only observed.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::Tally;
use crate::protect::rules::{Rule, Span};

/// Fills in flight are counted at moments this far apart.
const SLOT: Duration = Duration::from_millis(2);
/// A fill that ends now can raise the peak of at most this many earlier slots.
const KEPT_SLOTS: u64 = 15_000;
/// Two rates are not compared until each rests on this many reads.
const LEAST_READS: u64 = 100;

/// The figures for all the time that a rule has spent on, or for all the time that it has spent off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Period {
    pub seconds: u64,
    pub reads: u64,
    /// Nils that reached the application.
    pub misses: u64,
    /// Reads that got an error or a fallback.
    pub turned_away: u64,
    /// Reads that got a value or a marker where plain Redis would have given nil.
    pub spared: u64,
    pub fills: u64,
    pub duplicate_fills: u64,
    pub peak_fills: u64,
    /// Reads that missed and then came by a value, from their own query or from another caller's.
    pub resolved: u64,
    /// The time that reads spent waiting in the sidecar and in their own queries.
    pub wait_us: u64,
}

impl Period {
    /// Adds another sidecar's period. The two peaks need not have coincided, so their sum is an upper bound.
    pub fn plus(self, other: Self) -> Self {
        let add = |field: fn(&Self) -> u64| field(&self).saturating_add(field(&other));
        Self {
            seconds: self.seconds.max(other.seconds),
            reads: add(|it| it.reads),
            misses: add(|it| it.misses),
            turned_away: add(|it| it.turned_away),
            spared: add(|it| it.spared),
            fills: add(|it| it.fills),
            duplicate_fills: add(|it| it.duplicate_fills),
            peak_fills: add(|it| it.peak_fills),
            resolved: add(|it| it.resolved),
            wait_us: add(|it| it.wait_us),
        }
    }

    pub fn misses_per_1000_reads(&self) -> Option<f64> {
        (self.reads > 0).then(|| self.misses as f64 * 1000.0 / self.reads as f64)
    }

    /// The mean time from a miss to its value.
    pub fn miss_to_value(&self) -> Option<Duration> {
        self.wait_us.checked_div(self.resolved).map(Duration::from_micros)
    }

    /// The share of reads that the cache did not answer. A read that is turned away is no saving.
    fn unserved_share(&self) -> Option<f64> {
        let unserved = self.misses.saturating_add(self.turned_away);
        (self.reads >= LEAST_READS).then(|| unserved as f64 / self.reads as f64)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Periods {
    pub on: Period,
    pub off: Period,
}

impl Periods {
    pub fn plus(self, other: Self) -> Self {
        Self { on: self.on.plus(other.on), off: self.off.plus(other.off) }
    }

    /// Estimates the queries that the rule saved while it was on, assuming that its traffic was the same as
    /// while it was off. Early refreshes count as misses, so their cost is already subtracted.
    pub fn estimated_saved(&self) -> Option<i64> {
        let Self { on, off } = self;
        let fall = (off.unserved_share()? - on.unserved_share()?) * on.reads as f64;
        // Misses also fall because a cache has warmed up, so no more is claimed than protection can explain.
        let duplicates = off.duplicate_fills as f64 / off.reads as f64 * on.reads as f64;
        Some(fall.min(duplicates.max(on.spared as f64)).round() as i64)
    }

    /// Estimates the queries that the rule would have saved while it was off. These are the duplicate fills,
    /// less the refreshes that its jitter would add if every key were read again as soon as it expired.
    pub fn estimated_avoidable(&self, rule: &Rule) -> Option<i64> {
        let mean_cut = match rule.jitter.span {
            Span::Share(share) if rule.jitter.early => share / 2.0,
            _ => 0.0,
        };
        let extra = self.off.fills as f64 * mean_cut / (1.0 - mean_cut);
        (self.off.reads > 0).then(|| (self.off.duplicate_fills as f64 - extra).round() as i64)
    }
}

/// Keeps one rule's [`Periods`] up to date as the rule is switched on and off.
#[derive(Default)]
pub struct Comparison {
    /// The counts reach only to the start of the current stretch. The waits and the peak include that
    /// stretch.
    periods: Periods,
    stretch: Option<Stretch>,
}

/// The time since the rule was last switched.
struct Stretch {
    is_on: bool,
    began: Instant,
    counted_before: Tally,
    /// By how much the number of fills in flight changed in each slot. A fill is entered only once it
    /// has ended, because a nil that nobody answers may never have been a query.
    changes: BTreeMap<u64, i64>,
    has_new_fills: bool,
}

impl Comparison {
    /// Starts a new stretch if the rule's state has changed. `total` is what the rule has counted so far.
    pub fn switch(&mut self, is_on: bool, total: Tally, now: Instant) {
        if self.stretch.as_ref().is_none_or(|stretch| stretch.is_on != is_on) {
            self.periods = self.periods(total, now);
            let changes = BTreeMap::new();
            self.stretch =
                Some(Stretch { is_on, began: now, counted_before: total, changes, has_new_fills: false });
        }
    }

    pub fn periods(&mut self, total: Tally, now: Instant) -> Periods {
        self.find_peak();
        let mut periods = self.periods;
        if let Some(Stretch { is_on, began, counted_before, .. }) = self.stretch {
            let (period, added) =
                (if is_on { &mut periods.on } else { &mut periods.off }, total.since(counted_before));
            period.seconds += (now - began).as_secs();
            period.reads += added.reads();
            period.misses += added.misses;
            period.turned_away += added.turned_away();
            period.spared += added.origin_calls_saved.saturating_sub(added.fallbacks_served);
            period.fills += added.fills;
            period.duplicate_fills += added.duplicate_fills;
        }
        periods
    }

    /// Notes how long a read waited in the sidecar before it was answered.
    pub fn note_wait(&mut self, wait: Duration) {
        self.update(|period| period.wait_us += wait.as_micros() as u64);
    }

    /// Notes that a read got its value from another caller's fill.
    pub fn note_merged(&mut self) {
        self.update(|period| period.resolved += 1);
    }

    pub fn note_fill(&mut self, took: Duration, now: Instant) {
        self.note_wait(took);
        self.update(|period| {
            (period.resolved, period.peak_fills) = (period.resolved + 1, period.peak_fills.max(1))
        });
        let Some(Stretch { began, changes, has_new_fills, .. }) = &mut self.stretch else { return };
        let slot = |age: Duration| (age.as_micros() / SLOT.as_micros()) as u64;
        let (age, oldest) = (now - *began, slot(now - *began).saturating_sub(KEPT_SLOTS));
        *changes.entry(slot(age.saturating_sub(took)).max(oldest)).or_default() += 1;
        *changes.entry(slot(age)).or_default() -= 1;
        *has_new_fills = true;
    }

    /// Updates the peak of fills in flight, and drops old slots. Calling this each second bounds their
    /// memory.
    pub fn find_peak(&mut self) {
        let Some(Stretch { changes, has_new_fills: is_due @ true, .. }) = &mut self.stretch else { return };
        *is_due = false;
        let levels = changes.values().scan(0, |level, change| {
            *level += change;
            Some(*level)
        });
        let peak = levels.max().unwrap_or(0) as u64;
        let oldest = changes.last_key_value().map_or(0, |(latest, _)| latest.saturating_sub(KEPT_SLOTS));
        let recent = changes.split_off(&oldest);
        let carried: i64 = std::mem::replace(changes, recent).into_values().sum();
        *changes.entry(oldest).or_default() += carried;
        self.update(|period| period.peak_fills = period.peak_fills.max(peak));
    }

    fn update(&mut self, change: impl FnOnce(&mut Period)) {
        let is_on = self.stretch.as_ref().is_none_or(|stretch| stretch.is_on);
        change(if is_on { &mut self.periods.on } else { &mut self.periods.off });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_is_the_most_fills_that_overlapped_in_each_state() {
        let (mut comparison, start, none) = (Comparison::default(), Instant::now(), Tally::default());
        let at = |ms| start + Duration::from_millis(ms);
        comparison.switch(false, none, start);
        // The slow fill spans the three others, of which two overlap.
        for (began, ended) in [(100, 200), (150, 250), (300, 400), (50, 20_000), (90_000, 90_100)] {
            comparison.note_fill(at(ended) - at(began), at(ended));
            comparison.find_peak();
        }
        comparison.switch(true, none, at(100_000));
        comparison.note_fill(Duration::ZERO, at(100_500));
        let Periods { on, off } = comparison.periods(none, at(130_000));
        assert_eq!([off.peak_fills, off.seconds, on.peak_fills, on.seconds], [3, 100, 1, 30]);
        assert_eq!(off.miss_to_value(), Some(Duration::from_millis(4070)));
    }

    #[test]
    fn a_cache_that_has_warmed_up_is_no_saving() {
        let off = Period { reads: 9000, misses: 864, duplicate_fills: 6, ..Period::default() };
        let on = Period { reads: 18_000, misses: 1100, spared: 40, ..Period::default() };
        assert_eq!(Periods { on, off }.estimated_saved(), Some(40));
    }

    #[test]
    fn an_estimate_can_be_negative_and_never_counts_reads_that_were_turned_away() {
        let period = |reads, misses, turned_away| Period { reads, misses, turned_away, ..Period::default() };
        let saved =
            |on| Periods { on, off: Period { duplicate_fills: 40, ..period(1000, 50, 0) } }.estimated_saved();
        let ons = [period(2000, 20, 0), period(2000, 109, 0), period(2000, 20, 80), period(99, 0, 0)];
        assert_eq!(ons.map(saved), [Some(80), Some(-9), Some(0), None]);

        let off = Period { fills: 100, duplicate_fills: 3, ..period(1000, 103, 0) };
        assert_eq!(
            Periods { off, ..Periods::default() }.estimated_avoidable(&Rule::with_defaults("*")),
            Some(-5)
        );
    }
}
