//! Which keys and shapes are read most, from a sample of the reads.

use std::{cell::Cell, cmp::Reverse, rc::Rc};

use super::Name;
use crate::protect::{
    recent::{KeyId, KeyMap},
    rules::Rule,
    ttl::Roll,
};

/// When there are this many entries, the half with the fewest reads is forgotten.
const MAX_ENTRIES: usize = 400;
const SAMPLES_A_SECOND: u64 = 512;
const GENERATION_SECONDS: u64 = 30;

/// Picks every read of a quiet sidecar, and some hundreds a second of a busy one.
#[derive(Default)]
pub struct Sampler {
    to_skip: Cell<u64>,
    skipped: Cell<u64>,
    this_second: Cell<u64>,
    last_second: Cell<u64>,
}

impl Sampler {
    /// Whether the current read is sampled. If it is, [`Self::take`] must be called.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.to_skip.replace(self.to_skip.get().wrapping_sub(1)) == 0
    }

    /// Returns how many reads this sample stands for, and picks the next one. The gaps are random, because an
    /// application that loops over its keys could otherwise keep one from ever being sampled.
    pub fn take(&self, roll: Roll) -> u64 {
        let weight = self.skipped.get() + 1;
        self.this_second.update(|reads| reads + weight);
        let mean_gap = self.this_second.get().max(self.last_second.get()) / SAMPLES_A_SECOND;
        self.skipped.set(((2 * mean_gap + 1) as f64 * roll.0) as u64);
        self.to_skip.set(self.skipped.get());
        weight
    }

    pub fn end_second(&self) {
        self.last_second.set(self.this_second.take());
        if self.last_second.get() == 0 {
            // A gap chosen in a rush would blind a sidecar that has since gone quiet.
            self.to_skip.set(0);
            self.skipped.set(0);
        }
    }
}

/// The key or shape that a figure is about.
#[derive(Clone)]
pub struct Subject {
    pub name: Name,
    pub db: u32,
    pub rule: Option<Rc<Rule>>,
}

pub struct Entry {
    pub subject: Subject,
    /// The reads in the current generation, and in the one before it.
    reads: [u64; 2],
    misses: [u64; 2],
}

impl Entry {
    pub fn reads(&self) -> u64 {
        self.reads.iter().sum()
    }

    pub fn hit_rate(&self) -> f64 {
        1.0 - self.misses.iter().sum::<u64>() as f64 / self.reads() as f64
    }
}

/// The most read keys or shapes of the last 30 to 60 seconds.
#[derive(Default)]
pub struct Popular {
    entries: KeyMap<Entry>,
    age_seconds: u64,
}

impl Popular {
    pub fn add(&mut self, id: KeyId, subject: Subject, reads: u64, is_miss: bool) {
        if self.entries.len() >= MAX_ENTRIES && !self.entries.contains_key(&id) {
            self.forget_half();
        }
        let new = || Entry { subject: subject.clone(), reads: [0; 2], misses: [0; 2] };
        let entry = self.entries.entry(id).or_insert_with(new);
        entry.subject.rule = subject.rule;
        entry.reads[0] += reads;
        entry.misses[0] += if is_miss { reads } else { 0 };
    }

    fn forget_half(&mut self) {
        let mut ranks = [(0, KeyId(0)); MAX_ENTRIES];
        ranks.iter_mut().zip(&self.entries).for_each(|(rank, (id, entry))| *rank = (entry.reads(), *id));
        let median = *ranks.select_nth_unstable(MAX_ENTRIES / 2).1;
        self.entries.retain(|id, entry| (entry.reads(), *id) >= median);
    }

    pub fn end_second(&mut self) {
        self.age_seconds += 1;
        if self.age_seconds.is_multiple_of(GENERATION_SECONDS) {
            self.entries.retain(|_, entry| {
                (entry.reads, entry.misses) = ([0, entry.reads[0]], [0, entry.misses[0]]);
                entry.reads() > 0
            });
        }
    }

    pub fn per_second(&self, entry: &Entry) -> f64 {
        let covered = self.age_seconds.min(GENERATION_SECONDS + self.age_seconds % GENERATION_SECONDS);
        entry.reads() as f64 / covered.max(1) as f64
    }

    /// Returns the entries with the most read first.
    pub fn ranked(&self) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.entries.values().collect();
        entries.sort_unstable_by_key(|entry| (Reverse(entry.reads()), entry.subject.name.as_bytes()));
        entries
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn read(popular: &mut Popular, key: u64, weight: u64) {
        let subject = Subject { name: Name::new(key.to_string().as_bytes()), db: 0, rule: None };
        popular.add(KeyId(key), subject, weight, false);
    }

    #[test]
    fn a_few_samples_find_a_hot_key_among_a_million_cold_ones() {
        let (sampler, mut popular, mut dice) =
            (Sampler::default(), Popular::default(), StdRng::seed_from_u64(1));
        let mut samples = 0;
        for number in 0..1_000_000 {
            if sampler.is_due() {
                samples += 1;
                read(
                    &mut popular,
                    if number % 16 == 7 { 0 } else { number },
                    sampler.take(Roll(dice.random())),
                );
            }
            if number % 100_000 == 99_999 {
                sampler.end_second();
            }
        }
        let hottest = popular.ranked()[0];
        assert_eq!(hottest.subject.name.as_bytes(), b"0");
        assert!((50_000..75_000).contains(&hottest.reads()), "{}", hottest.reads());
        assert!(samples < 10_000 && popular.entries.len() <= MAX_ENTRIES);
    }

    #[test]
    fn a_quiet_sidecar_counts_every_read_even_after_a_rush() {
        let sampler = Sampler::default();
        let sampled = |reads| (0..reads).filter(|_| sampler.is_due() && sampler.take(Roll(0.9)) > 0).count();
        assert!(sampled(100_000) < 5000);
        (0..2).for_each(|_| sampler.end_second());
        assert_eq!(sampled(500), 500);
    }

    #[test]
    fn a_key_that_is_no_longer_read_is_forgotten_within_a_minute() {
        let mut popular = Popular::default();
        read(&mut popular, 1, 590);
        (0..59).for_each(|_| popular.end_second());
        assert_eq!(popular.per_second(popular.ranked()[0]), 10.0);
        popular.end_second();
        assert!(popular.ranked().is_empty());
    }
}
