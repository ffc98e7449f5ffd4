//! Names what is happening under a rule, from its last few seconds.

use std::{collections::VecDeque, fmt, time::Duration};

use super::{Name, Tally};

const KEPT_SECONDS: usize = 20;
const RECENT_SECONDS: usize = 10;
/// A finding stands this long after it was last true, so that somebody can see it.
const LINGER_SECONDS: u32 = 15;
const BASELINE_SECONDS: f64 = 600.0;
const LEAST_BASELINE_SECONDS: f64 = 2.0;
const LEAST_READS: u64 = 100;
/// Telling 75% from 85% takes more reads than telling 10% from 90%.
const LEAST_READS_FOR_A_RATE: u64 = 200;
const MANY_WAITERS: usize = 20;
const LONGEST_GRACE: Duration = Duration::from_secs(5);

/// The mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    LowHitRate,
    Breakdown,
    Penetration,
    Avalanche,
}

impl Trouble {
    pub const ALL: [Self; 4] = [Self::LowHitRate, Self::Breakdown, Self::Penetration, Self::Avalanche];

    pub fn name(self) -> &'static str {
        match self {
            Self::LowHitRate => "low_hit_rate",
            Self::Breakdown => "breakdown",
            Self::Penetration => "penetration",
            Self::Avalanche => "avalanche",
        }
    }

    pub fn name_or_healthy(trouble: Option<Self>) -> &'static str {
        trouble.map_or("healthy", Self::name)
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::LowHitRate => "Longer TTLs, a `stale` window or more `maxmemory` would raise it.",
            Self::Breakdown => "Set `stale` or `loader`, so that readers get the old value at once.",
            Self::Penetration => "Cache \"not found\" and set `absent`, with `valid`, `range` or `bloom`.",
            Self::Avalanche => "Set `max_fills` to cap the queries, and more `jitter` to spread expiries.",
        }
    }
}

/// The most reads that were held on one key at once.
#[derive(Clone, Copy, Debug)]
pub struct Crowd {
    pub waiters: usize,
    pub key: Name,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub trouble: Trouble,
    /// It may name a key.
    pub evidence: String,
    pub is_logged: bool,
    seconds_left: u32,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.evidence, self.trouble.remedy())
    }
}

/// Misses a second: the plain mean at first, and later a moving one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Baseline {
    rate: f64,
    seconds: f64,
}

impl Baseline {
    pub fn add(&mut self, misses: u64, seconds: f64) {
        self.merge(Self { rate: misses as f64 / seconds, seconds });
    }

    pub fn merge(&mut self, other: Self) {
        self.seconds = (self.seconds + other.seconds).min(BASELINE_SECONDS);
        self.rate += (other.rate - self.rate) * (other.seconds / self.seconds).min(1.0);
    }

    pub fn get(&self) -> Option<f64> {
        (self.seconds >= LEAST_BASELINE_SECONDS).then_some(self.rate)
    }
}

#[derive(Default)]
pub struct Trend {
    pub baseline: Baseline,
    pub finding: Option<Finding>,
    total: Tally,
    /// The latest first.
    seconds: VecDeque<Tally>,
    crowd: Option<Crowd>,
}

impl Trend {
    pub fn note_waiters(&mut self, waiters: usize, key: &[u8]) {
        if waiters >= MANY_WAITERS && self.crowd.is_none_or(|crowd| waiters > crowd.waiters) {
            self.crowd = Some(Crowd { waiters, key: Name::new(key) });
        }
    }

    /// Takes the rule's counts since the start and its `lease`. Returns what the second added.
    pub fn end_second(&mut self, total: Tally, lease: Option<Duration>) -> Tally {
        let second = total.since(std::mem::replace(&mut self.total, total));
        self.seconds.truncate(KEPT_SECONDS - 1);
        self.seconds.push_front(second);
        let found = self.avalanche().or_else(|| self.penetration(lease));
        let found = found.or_else(|| self.breakdown()).or_else(|| self.low_hit_rate());
        self.crowd = None;
        self.baseline.add(second.misses, 1.0);

        let standing = self.finding.take().filter(|finding| finding.seconds_left > 1);
        self.finding = match (found, standing) {
            (Some((trouble, evidence)), old) if old.as_ref().is_none_or(|old| old.trouble <= trouble) => {
                let is_logged = old.is_some_and(|old| old.trouble == trouble && old.is_logged);
                Some(Finding { trouble, evidence, is_logged, seconds_left: LINGER_SECONDS })
            }
            (_, old) => old.map(|old| Finding { seconds_left: old.seconds_left - 1, ..old }),
        };
        second
    }

    pub fn trouble(&self) -> Option<Trouble> {
        self.finding.as_ref().map(|finding| finding.trouble)
    }

    /// The last ten seconds, or as many as there have been.
    pub fn recent(&self) -> (Tally, usize) {
        (self.last(RECENT_SECONDS), self.seconds.len().min(RECENT_SECONDS))
    }

    fn last(&self, seconds: usize) -> Tally {
        self.seconds.iter().take(seconds).copied().sum()
    }

    /// Judged on as few seconds as make a sample: the hits before it would hide its start.
    fn avalanche(&self) -> Option<(Trouble, String)> {
        let mut windows = (1..=RECENT_SECONDS).map(|seconds| (self.last(seconds), seconds));
        let (tally, seconds) = windows.find(|(tally, _)| tally.reads() >= LEAST_READS)?;
        let (hit_rate, usual) = (tally.hit_rate()?, self.baseline.get()?);
        let rate = tally.misses as f64 / seconds as f64;
        // A scanner makes as many misses, but nothing is written after them.
        let is_refilling = tally.answers() * 10 >= tally.fills_awaited;
        (hit_rate < 0.2 && rate >= 2.0 * usual && is_refilling).then(|| {
            let percent = percent(hit_rate);
            let evidence = format!(
                "the hit rate is {percent}%, with {rate:.0} misses a second against a usual {usual:.0}"
            );
            (Trouble::Avalanche, evidence)
        })
    }

    fn penetration(&self, lease: Option<Duration>) -> Option<(Trouble, String)> {
        let grace = lease.map_or(LONGEST_GRACE, |lease| lease.min(LONGEST_GRACE)).as_secs_f64().ceil();
        let all = self.last(KEPT_SECONDS);
        let due = all.since(self.last(grace as usize)).fills_awaited;
        let unfilled = due.saturating_sub(all.answers());
        (due >= LEAST_READS && unfilled * 2 > due)
            .then(|| (Trouble::Penetration, format!("{unfilled} of {due} recent misses were never filled")))
    }

    fn breakdown(&self) -> Option<(Trouble, String)> {
        let Crowd { waiters, key } = self.crowd?;
        Some((Trouble::Breakdown, format!("{waiters} reads waited at once for the key {key}")))
    }

    fn low_hit_rate(&self) -> Option<(Trouble, String)> {
        let tally = self.last(RECENT_SECONDS);
        let rate = tally.hit_rate().filter(|_| tally.misses * 5 > tally.reads())?;
        (tally.reads() >= LEAST_READS_FOR_A_RATE).then(|| {
            (Trouble::LowHitRate, format!("the hit rate is {}% over {} reads", percent(rate), tally.reads()))
        })
    }
}

/// Rounded down, so that a rate under a limit is never shown as the limit.
fn percent(share: f64) -> u64 {
    (share * 100.0 + 1e-9) as u64
}

#[cfg(test)]
mod tests;
