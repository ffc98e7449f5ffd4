//! Whether an application will gain from protection: today, after a flush, and when a hot key expires.

use std::time::Duration;

use super::{
    replay::Effects,
    sample::{Sample, Shape},
};
use crate::protect::{
    coordinator::{Library, first_patience},
    rules::Rule,
};

/// A rule is worth having if it saves this share of today's queries.
const LEAST_SHARE_TODAY: f64 = 0.05;
/// A rule is also worth having if it saves this many queries when one key expires.
const LEAST_CROWD: f64 = 2.0;
/// A rule is also worth having if, after a flush, it saves both this many queries and the share below.
const LEAST_SAVED_AFTER_FLUSH: f64 = 5.0;
const LEAST_SHARE_AFTER_FLUSH: f64 = 0.25;

/// The gains are ordered from the least to the greatest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gain {
    #[default]
    None,
    OnBadDays,
    Today,
}

/// Today's figures come from a replay. The others are estimates: while a key is being filled, its readers go on
/// arriving at the rate at which they hit it in the sample, and on plain Redis each makes a query of its own.
#[derive(Clone, Copy, Default)]
pub struct Outlook<'a> {
    pub gain: Gain,
    pub today: Effects,
    /// The queries that refill the sampled keys after a flush, on plain Redis, and how many of them are saved.
    pub flush_queries: f64,
    pub flush_saved: f64,
    /// The shape whose hottest key draws the most queries beyond the first when it expires, and their number.
    pub hot_key: Option<(&'a Shape, f64)>,
}

impl<'a> Outlook<'a> {
    pub fn of(rule: &Rule, shapes: &[&'a Shape], sample: &Sample, today: Effects) -> Self {
        let mut outlook = Self { today, ..Self::default() };
        for &shape in shapes {
            let counts = &shape.counts;
            let Some(fill) = counts.fill_us.checked_div(counts.fills).map(Duration::from_micros) else {
                continue;
            };
            let during_a_fill = |hits: u64| sample.per_second(hits) * fill.as_secs_f64();
            let patience = first_patience(rule, Library::named(shape.library.as_bytes()));
            let is_protectable = counts.unprotected_misses <= shape.queries.len() as u64;
            let can_wait = fill < patience && (!shape.is_on_shared_connections() || fill < rule.max_stall);
            outlook = outlook.plus(Self {
                flush_queries: counts.keys as f64 + during_a_fill(counts.hits),
                flush_saved: if is_protectable && can_wait { during_a_fill(counts.hits) } else { 0.0 },
                // A key with a TTL is refreshed before it goes, so nobody has to wait for it.
                hot_key: (is_protectable && (can_wait || shape.ttl_ms.is_some()))
                    .then(|| (shape, during_a_fill(shape.hottest_key_hits))),
                ..Self::default()
            });
        }
        let least_after_flush = LEAST_SAVED_AFTER_FLUSH.max(outlook.flush_queries * LEAST_SHARE_AFTER_FLUSH);
        let gain = if today.saved > 0 && today.saved as f64 >= today.queries as f64 * LEAST_SHARE_TODAY {
            Gain::Today
        } else if outlook.flush_saved >= least_after_flush || outlook.crowd() >= LEAST_CROWD {
            Gain::OnBadDays
        } else {
            Gain::None
        };
        Self { gain, ..outlook }
    }

    pub fn plus(self, other: Self) -> Self {
        let (ours, theirs) = (self.today, other.today);
        Self {
            gain: self.gain.max(other.gain),
            today: Effects {
                queries: ours.queries + theirs.queries,
                saved: ours.saved + theirs.saved,
                delayed: ours.delayed + theirs.delayed,
                delay: ours.delay + theirs.delay,
                worst_delay: ours.worst_delay.max(theirs.worst_delay),
                obstacle: ours.obstacle.or(theirs.obstacle),
            },
            flush_queries: self.flush_queries + other.flush_queries,
            flush_saved: self.flush_saved + other.flush_saved,
            hot_key: if other.crowd() > self.crowd() {
                other.hot_key
            } else {
                self.hot_key.or(other.hot_key)
            },
        }
    }

    fn crowd(&self) -> f64 {
        self.hot_key.map_or(0.0, |(_, crowd)| crowd)
    }
}
