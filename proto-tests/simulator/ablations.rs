//! The policy with one of its rules taken out, and the simplest policy to compare them all with.

use std::time::{Duration, Instant};

use snowshed::protect::{
    coordinator::{
        Coordinator, FillTimes, Library, Reason, Settings, ShapeId, Tuning,
        policy::{Adaptive, Fill, HoldEnd, HoldPolicy, Lateness, Situation, Waiter},
    },
    recent::KeyId,
    rules::Caps,
};

use crate::setup::{SECOND, Setup};

/// A row of a table: its name, and what it changes.
pub type Variant<T> = (&'static str, fn(&mut T));

pub const ABLATIONS: &[Variant<Setup>] = &[
    // What loses here loses by chance, so no policy can be expected to do better than this row.
    ("plain Redis, 1% further away", |it| {
        (it.policy, it.network.delay) = (None, it.network.delay * 101 / 100)
    }),
    ("one timeout and a table of keys", |it| it.coordinator = |seed| with(seed, OneTimeout)),
    ("no holding", |it| it.policy.iter_mut().for_each(|it| it.wait = Some(Duration::ZERO))),
    ("no probes", |it| it.coordinator = |seed| without(seed, Rule::Probes)),
    ("no end to the probes", |it| it.coordinator = |seed| without(seed, Rule::GivingUp)),
    ("no nil for a second look", |it| it.coordinator = |seed| without(seed, Rule::FirstRepeat)),
    ("unlimited credit", |it| it.coordinator = |seed| without(seed, Rule::Budget)),
    ("one credit for all connections", |it| it.coordinator = |seed| without(seed, Rule::Situations)),
    ("no learning from hang-ups", |it| it.coordinator = |seed| without(seed, Rule::HangUps)),
    ("no limit for a full pool", |it| it.coordinator = |seed| without(seed, Rule::Pool)),
    ("no trial of a long wait", |it| it.coordinator = |seed| without(seed, Rule::Scout)),
    ("no forecast of the fill", |it| it.coordinator = |seed| without(seed, Rule::Forecast)),
    ("probes of a slow database", |it| it.coordinator = |seed| without(seed, Rule::SlowDatabase)),
    ("no reload", |it| it.policy.iter_mut().for_each(|it| it.reload = false)),
    ("no automatic cap", |it| it.coordinator = Coordinator::new),
    ("no jitter or early refresh", |it| it.spreads_expiry = false),
];

fn with(seed: u64, policy: impl HoldPolicy + 'static) -> Coordinator {
    let mut coordinator = Coordinator::with_policy(seed, Tuning::default(), Box::new(policy));
    coordinator.set_caps(Caps::default(), true);
    coordinator
}

fn without(seed: u64, rule: Rule) -> Coordinator {
    let unlimited = Tuning { first_credit: f64::MAX, most_credit: f64::MAX, ..Tuning::default() };
    let tuning = if rule == Rule::Budget { unlimited } else { Tuning::default() };
    with(seed, Without(rule, Adaptive::new(tuning)))
}

/// The idea of pingora's cache lock: every read waits up to one timeout, and a key that runs into it is
/// not waited for again.
struct OneTimeout;

impl HoldPolicy for OneTimeout {
    fn patience(&self, _: &Settings, _: Library, _: Instant) -> Option<Duration> {
        Some(SECOND)
    }

    fn note_miss(&mut self, _: Library, _: bool, _: Instant) {}

    fn judge_queued(&mut self, waiter: &Waiter, _: FillTimes, _: Instant) -> Option<Instant> {
        Some(waiter.arrived + SECOND)
    }

    fn judge(&mut self, waiter: &Waiter, _: &Fill, now: Instant) -> Result<Instant, Reason> {
        Some(waiter.arrived + SECOND).filter(|until| now < *until).ok_or(Reason::ClientTimeout)
    }

    fn late_after(&self, _: &Fill, _: Instant) -> Duration {
        SECOND
    }

    fn on_late(&mut self, _: &Fill, _: bool, _: Instant) -> Lateness {
        Lateness::GiveUp
    }

    fn note_hold(&mut self, _: &Waiter, _: &Fill, _: HoldEnd, _: Instant) -> Option<Instant> {
        None
    }

    fn reads_twice(&self, _: ShapeId) -> bool {
        false
    }

    fn note_fill(&mut self, _: &Fill, _: Duration, _: Instant) {}

    fn note_write(&mut self, _: &Fill, _: bool, _: Instant) {}
}

#[derive(Clone, Copy, PartialEq)]
enum Rule {
    Probes,
    GivingUp,
    FirstRepeat,
    Budget,
    Situations,
    HangUps,
    Scout,
    Pool,
    Forecast,
    SlowDatabase,
}

/// Takes a rule out of the real policy, by hiding what it goes by or by overruling it.
struct Without(Rule, Adaptive);

impl Without {
    fn waiter(&self, waiter: &Waiter) -> Waiter {
        Waiter {
            situation: match (self.0, waiter.situation) {
                (Rule::Situations, _) => Situation::Ordinary,
                (Rule::FirstRepeat, Situation::FirstRepeat) => Situation::OwnConnection,
                (_, situation) => situation,
            },
            ..*waiter
        }
    }

    /// Slowness is told by comparing subjects, so it is never found if there seems to be only one.
    fn fill<'a>(&self, fill: &Fill<'a>) -> Fill<'a> {
        Fill { subject: if self.0 == Rule::SlowDatabase { KeyId(u64::MAX) } else { fill.subject }, ..*fill }
    }
}

impl HoldPolicy for Without {
    fn patience(&self, settings: &Settings, library: Library, now: Instant) -> Option<Duration> {
        self.1.patience(settings, library, now)
    }

    fn note_miss(&mut self, library: Library, is_repeat: bool, now: Instant) {
        self.1.note_miss(library, is_repeat, now);
    }

    fn judge_queued(&mut self, waiter: &Waiter, times: FillTimes, now: Instant) -> Option<Instant> {
        if self.0 == Rule::Pool { Some(now + SECOND * 60) } else { self.1.judge_queued(waiter, times, now) }
    }

    fn judge(&mut self, waiter: &Waiter, fill: &Fill, now: Instant) -> Result<Instant, Reason> {
        let patience = self.patience(fill.settings, waiter.library, now);
        let settings = Settings {
            wait: patience.filter(|_| self.0 == Rule::Scout && fill.times.typical().is_some()),
            ..*fill.settings
        };
        match self.1.judge(&self.waiter(waiter), &Fill { settings: &settings, ..*fill }, now) {
            Err(why @ (Reason::ClientTimeout | Reason::SharedConnection)) if self.0 == Rule::Forecast => {
                let until = waiter.arrived + patience.unwrap_or(Tuning::default().unknown_patience);
                Some(until).filter(|until| now < *until).ok_or(why)
            }
            Err(Reason::PoolFull) if self.0 == Rule::Pool => {
                self.1.judge(&Waiter { is_held: true, ..*waiter }, fill, now)
            }
            verdict => verdict,
        }
    }

    fn late_after(&self, fill: &Fill, now: Instant) -> Duration {
        self.1.late_after(fill, now)
    }

    fn on_late(&mut self, fill: &Fill, is_filler_waiting: bool, now: Instant) -> Lateness {
        match (self.0, self.1.on_late(&self.fill(fill), is_filler_waiting, now)) {
            (Rule::Probes, _) => Lateness::Wait,
            (Rule::GivingUp, Lateness::GiveUp) => Lateness::Probe,
            (_, lateness) => lateness,
        }
    }

    fn note_hold(&mut self, waiter: &Waiter, fill: &Fill, end: HoldEnd, now: Instant) -> Option<Instant> {
        let end = match end {
            HoldEnd::HungUp(wasted) if self.0 == Rule::HangUps => HoldEnd::Nil(wasted),
            end => end,
        };
        self.1.note_hold(&self.waiter(waiter), fill, end, now)
    }

    fn reads_twice(&self, shape: ShapeId) -> bool {
        self.0 != Rule::FirstRepeat && self.1.reads_twice(shape)
    }

    fn note_fill(&mut self, fill: &Fill, took: Duration, now: Instant) {
        let is_late = took > self.late_after(fill, now);
        self.1.note_fill(&if is_late { self.fill(fill) } else { *fill }, took, now);
    }

    fn note_write(&mut self, fill: &Fill, is_duplicate: bool, now: Instant) {
        self.1.note_write(fill, is_duplicate, now);
    }
}
