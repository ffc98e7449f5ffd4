//! Names what is happening under a rule, from its last few seconds.

use std::{collections::VecDeque, fmt, time::Duration};

use super::{Name, RedisEvent, RedisEvents, Tally, Trouble};
use crate::protect::rules::Rule;

const KEPT_SECONDS: usize = 20;
const RECENT_SECONDS: usize = 10;
/// A finding stands this long after it was last true, so that somebody can see it.
const LINGER_SECONDS: u32 = 15;
const BASELINE_SECONDS: f64 = 600.0;
const LEAST_BASELINE_SECONDS: f64 = 2.0;
const LEAST_READS: u64 = 100;
/// Telling 75% from 85% takes more reads than telling 10% from 90%.
const LEAST_READS_FOR_A_RATE: u64 = 200;
const LEAST_READS_AFTER_A_LOSS: u64 = 20;
/// Reads are being turned away if at least this many were lately, and one in this many.
const LEAST_TURNED_AWAY: u64 = 5;
const READS_PER_TURNED_AWAY: u64 = 100;
/// A new rule holds some reads in vain while it learns its keys and clients.
const LEAST_WASTED_SECONDS: f64 = 10.0;
const MANY_WAITERS: usize = 20;
const MANY_OVERWRITERS: usize = 10;
const LONGEST_GRACE: Duration = Duration::from_secs(5);

/// The largest number of callers that waited for one key, or overwrote it, at once, and that key.
#[derive(Clone, Copy, Debug, Default)]
struct Crowd(Option<(usize, Name)>);

impl Crowd {
    fn note(&mut self, callers: usize, key: &[u8]) {
        if self.0.is_none_or(|(most, _)| callers > most) {
            self.0 = Some((callers, Name::new(key)));
        }
    }
}

/// A diagnosis, with the evidence for it and the advice that goes with it.
#[derive(Clone, Debug)]
pub struct Finding {
    pub trouble: Trouble,
    /// The evidence may name a key, so it is shown only to those who may see keys.
    pub evidence: String,
    pub remedy: &'static str,
    pub is_logged: bool,
    /// A finding is new in its first second, when Redis may not have been asked for the cause yet.
    pub is_new: bool,
    seconds_left: u32,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.evidence, self.remedy)
    }
}

/// A rule's usual misses a second. This is the plain mean at first, and a moving average later.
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

/// One rule's recent history, from which its trouble is diagnosed each second.
#[derive(Default)]
pub struct Trend {
    pub baseline: Baseline,
    pub finding: Option<Finding>,
    total: Tally,
    /// What each of the last seconds added, with the newest first.
    seconds: VecDeque<Tally>,
    waiters: Crowd,
    overwriters: Crowd,
    /// The seconds that reads were held before a nil, and the seconds of queries that were spared. Both fade
    /// at the same pace as the baseline.
    wasted: f64,
    spared: f64,
    /// The moving average of fill times, which is taken for the time of each query that is spared.
    fill_time: Duration,
}

impl Trend {
    pub fn note_waiters(&mut self, waiters: usize, key: &[u8]) {
        if waiters >= MANY_WAITERS {
            self.waiters.note(waiters, key);
        }
    }

    pub fn note_overwriters(&mut self, writers: usize, key: &[u8]) {
        if writers >= MANY_OVERWRITERS {
            self.overwriters.note(writers, key);
        }
    }

    pub fn note_wasted(&mut self, hold: Duration) {
        self.wasted += hold.as_secs_f64();
    }

    pub fn note_fill(&mut self, took: Duration) {
        self.fill_time = if self.fill_time.is_zero() { took } else { (self.fill_time * 7 + took) / 8 };
    }

    /// Diagnoses the rule from `total`, its counts since the start, and returns what this second added.
    pub fn end_second(&mut self, total: Tally, rule: &Rule, redis_events: &RedisEvents) -> Tally {
        let second = total.since(std::mem::replace(&mut self.total, total));
        self.seconds.truncate(KEPT_SECONDS - 1);
        self.seconds.push_front(second);
        let spared = second.origin_calls_saved.saturating_sub(second.fallbacks_served) as f64;
        let kept = if rule.observe { 0.0 } else { 1.0 - 1.0 / BASELINE_SECONDS };
        self.wasted *= kept;
        self.spared = (self.spared + spared * self.fill_time.as_secs_f64()) * kept;
        let found = self.writes_refused(redis_events).or_else(|| self.turning_away());
        let found = found.or_else(|| self.emptied(redis_events)).or_else(|| self.avalanche());
        let found = found.or_else(|| self.penetration(rule.lease)).or_else(|| self.breakdown());
        let found = found
            .or_else(|| self.overwrites())
            .or_else(|| self.wasted_holds())
            .or_else(|| self.low_hit_rate());
        (self.waiters, self.overwriters) = Default::default();
        self.baseline.add(second.misses, 1.0);

        let standing = self.finding.take().filter(|finding| finding.seconds_left > 1);
        self.finding = match (found, standing) {
            (Some((trouble, evidence)), old) if old.as_ref().is_none_or(|old| old.trouble <= trouble) => {
                let same = old.filter(|old| old.trouble == trouble);
                Some(Finding {
                    trouble,
                    evidence,
                    remedy: trouble.remedy(rule, redis_events, self.recent().0),
                    is_new: same.is_none(),
                    is_logged: same.is_some_and(|old| old.is_logged),
                    seconds_left: LINGER_SECONDS,
                })
            }
            (_, old) => old.map(|old| Finding { seconds_left: old.seconds_left - 1, is_new: false, ..old }),
        };
        second
    }

    pub fn trouble(&self) -> Option<Trouble> {
        self.finding.as_ref().map(|finding| finding.trouble)
    }

    /// Returns the sum of the last ten seconds, or of as many as there have been, and their number.
    pub fn recent(&self) -> (Tally, usize) {
        (self.last(RECENT_SECONDS), self.seconds.len().min(RECENT_SECONDS))
    }

    fn last(&self, seconds: usize) -> Tally {
        self.seconds.iter().take(seconds).copied().sum()
    }

    /// Returns the fewest recent seconds that have this many reads. Earlier hits would hide a sudden change.
    fn shortest_window(&self, reads: u64) -> Option<(Tally, usize)> {
        let mut windows = (1..=RECENT_SECONDS).map(|seconds| (self.last(seconds), seconds));
        windows.find(|(tally, _)| tally.reads() >= reads)
    }

    fn writes_refused(&self, redis_events: &RedisEvents) -> Option<(Trouble, String)> {
        let (tally, _) = self.shortest_window(LEAST_READS).unwrap_or_else(|| self.recent());
        let causes = [
            (RedisEvent::Full, Trouble::RedisFull, "is full and "),
            (RedisEvent::Refusing, Trouble::WritesRefused, ""),
        ];
        let (_, trouble, why) = causes.into_iter().find(|(event, ..)| redis_events.has(*event))?;
        (tally.answers() * 2 < tally.misses)
            .then(|| (trouble, format!("Redis {why}refuses writes, so misses are not filled")))
    }

    fn turning_away(&self) -> Option<(Trouble, String)> {
        let (tally, _) = self.recent();
        let (turned_away, reads) = (tally.turned_away(), tally.reads());
        let why = match tally {
            Tally { overflows: 1.., .. } => "the cap on fills had no room for them",
            Tally { degraded_reads: 1.., .. } => "the rule is degraded",
            _ => "Redis did not serve them",
        };
        let is_many = turned_away >= LEAST_TURNED_AWAY.max(reads / READS_PER_TURNED_AWAY);
        (is_many || turned_away * 2 > reads).then(|| {
            let evidence =
                format!("{turned_away} of {reads} recent reads got an error or a fallback, as {why}");
            (Trouble::TurningAway, evidence)
        })
    }

    fn emptied(&self, redis_events: &RedisEvents) -> Option<(Trouble, String)> {
        let (trouble, _) = redis_events.latest_loss()?;
        let what = if trouble == Trouble::Flush { "was flushed" } else { "has restarted" };
        let (tally, _) = self.shortest_window(LEAST_READS_AFTER_A_LOSS).unwrap_or_else(|| self.recent());
        let rate = tally.hit_rate().filter(|_| tally.misses_often())?;
        Some((trouble, format!("Redis {what}, and the hit rate is {}%", percent(rate))))
    }

    fn wasted_holds(&self) -> Option<(Trouble, String)> {
        let Self { wasted, spared, .. } = *self;
        (wasted >= LEAST_WASTED_SECONDS && wasted > spared).then(|| {
            let evidence = format!(
                "reads were lately held {wasted:.0} s for nothing, and spared about {spared:.0} s of queries"
            );
            (Trouble::WastedHolds, evidence)
        })
    }

    fn avalanche(&self) -> Option<(Trouble, String)> {
        let (tally, seconds) = self.shortest_window(LEAST_READS)?;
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
        let (waiters, key) = self.waiters.0?;
        Some((Trouble::Breakdown, format!("{waiters} reads waited at once for the key {key}")))
    }

    fn overwrites(&self) -> Option<(Trouble, String)> {
        let (writers, key) = self.overwriters.0?;
        let evidence = format!(
            "many hits, then many overwrites: {writers} callers read the key {key} and wrote it again"
        );
        Some((Trouble::Overwrites, evidence))
    }

    fn low_hit_rate(&self) -> Option<(Trouble, String)> {
        let tally = self.last(RECENT_SECONDS);
        let rate = tally.hit_rate().filter(|_| tally.misses_often())?;
        (tally.reads() >= LEAST_READS_FOR_A_RATE).then(|| {
            (Trouble::LowHitRate, format!("the hit rate is {}% over {} reads", percent(rate), tally.reads()))
        })
    }
}

/// Rounds down, so that a rate under a limit is never shown as the limit.
fn percent(share: f64) -> u64 {
    (share * 100.0 + 1e-9) as u64
}

#[cfg(test)]
mod tests;
