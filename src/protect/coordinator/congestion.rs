//! `max_fills = "auto"`: finds the number of fills in flight that keeps them quick, much as TCP does.

use std::time::{Duration, Instant};

/// Fewer fills than this crowd no database.
const MANY: usize = 6;
const SURGE: f64 = 3.0;
/// Slowdowns: above the first the cap engages or shrinks, and below the second it grows.
const SLOW: f64 = 2.0;
const QUICK: f64 = 1.5;
const LOWEST: usize = 2;
const LONGEST_ROUND: usize = 8;
/// With no read queueing, or no fill to go by, the cap lifts after this long.
const UNNEEDED: Duration = Duration::from_secs(3);

pub struct Congestion {
    cap: Option<Cap>,
    /// The slowdown that fewer fills did not cure.
    tolerated: f64,
    usual_in_flight: f64,
    /// The last fill was. Any one may be somewhat slow by chance.
    was_crowded: bool,
}

struct Cap {
    limit: usize,
    phase: Phase,
    /// Only fills that began since then say anything about `limit`.
    changed: Instant,
    /// The worst slowdown under a higher limit.
    worst: f64,
    /// The sum of this round's logarithms, and their number.
    round: (f64, usize),
    lifts: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Are far fewer fills any quicker?
    Probing,
    Opening,
    Steady,
}

impl Default for Congestion {
    fn default() -> Self {
        Self { cap: None, tolerated: 1.0, usual_in_flight: 0.0, was_crowded: false }
    }
}

impl Congestion {
    pub fn limit(&self, now: Instant) -> Option<usize> {
        self.cap.as_ref().filter(|cap| now < cap.lifts).map(|cap| cap.limit)
    }

    /// This fill says nothing of the database's usual pace.
    pub fn is_crowded(&self, slowdown: f64, in_flight: usize) -> bool {
        in_flight >= MANY && slowdown >= SLOW * self.tolerated
    }

    /// A fill that began at `began` has come, `slowdown` times later than is usual for its shape.
    pub fn note_fill(&mut self, slowdown: f64, began: Instant, load: Load, now: Instant) {
        self.cap.take_if(|cap| now >= cap.lifts);
        let lifts = now + UNNEEDED.max((now - began) * 3);
        let is_crowded = self.is_crowded(slowdown, load.in_flight);
        let is_beyond_chance = is_crowded && (self.was_crowded || slowdown >= SLOW * SLOW);
        self.was_crowded = is_crowded;
        let Some(cap) = &mut self.cap else {
            if is_beyond_chance && load.in_flight as f64 >= SURGE * self.usual_in_flight {
                let (limit, phase) = ((load.in_flight / 4).max(LOWEST), Phase::Probing);
                self.cap = Some(Cap { limit, phase, changed: now, worst: slowdown, round: (0.0, 0), lifts });
            } else if !is_crowded {
                self.usual_in_flight += (load.in_flight as f64 - self.usual_in_flight) / 32.0;
            }
            self.tolerated = self.tolerated.min(slowdown.max(self.tolerated * 0.8)).max(1.0);
            return;
        };
        if load.is_queueing {
            cap.lifts = lifts;
        }
        if began < cap.changed {
            cap.worst = cap.worst.max(slowdown);
            return;
        }
        cap.round = (cap.round.0 + slowdown.ln(), cap.round.1 + 1);
        if cap.round.1 >= cap.limit.min(LONGEST_ROUND) {
            let mean = (cap.round.0 / cap.round.1 as f64).exp();
            self.tolerated = cap.end_round(mean, self.tolerated.min(mean).max(1.0), load, now);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Load {
    pub in_flight: usize,
    pub is_queueing: bool,
}

impl Cap {
    /// Returns the slowdown that is tolerated from now on.
    fn end_round(&mut self, mean: f64, mut tolerated: f64, load: Load, now: Instant) -> f64 {
        let is_at_its_lowest = self.phase == Phase::Probing || self.limit == LOWEST;
        if is_at_its_lowest && mean >= SLOW * tolerated && mean >= self.worst * 0.75 {
            // The origin is slow, not crowded. Opening by steps is safe even if that is wrong.
            (tolerated, self.phase) = (mean, Phase::Opening);
        }
        let (limit, phase) = match self.phase {
            _ if mean >= SLOW * tolerated => {
                ((self.limit.min(load.in_flight) / 2).max(LOWEST), Phase::Steady)
            }
            _ if mean >= QUICK * tolerated || !load.is_queueing => (self.limit, self.phase),
            Phase::Probing | Phase::Opening => (self.limit * 3, Phase::Opening),
            Phase::Steady => (self.limit + self.limit.div_ceil(4), Phase::Steady),
        };
        if limit != self.limit {
            self.changed = now;
        }
        (self.limit, self.phase, self.worst, self.round) = (limit, phase, self.worst.max(mean), (0.0, 0));
        tolerated
    }
}
