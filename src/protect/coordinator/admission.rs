//! Rations nils across keys: a read needs a permit for them, and queues for one in turn.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{
    congestion::{Congestion, Load},
    event::ReadId,
    shapes::{RuleId, ShapeId},
};
use crate::protect::{
    limiter::Limiter,
    rules::{Caps, Priority},
};

/// How often the queue looks for room that time alone has freed.
const TICK: Duration = Duration::from_millis(5);
/// An `MGET`'s next fill is awaited for this many times the longest that one has taken.
const LEEWAY: u32 = 3;
/// More unanswered nils than this are a scan, and no database's queries.
const MAX_SPENT: usize = 16_000;
const LAPSES_KEPT: usize = 16;
const LEAST_LEEWAY: Duration = Duration::from_millis(50);

/// What a read asks for: one permit, counted under each of its rules.
#[derive(Clone, Debug)]
pub struct Request {
    pub rules: SmallVec<[RuleId; 1]>,
    pub priority: Priority,
    /// The automatic cap lets it pass: its row is missing, its pool has no connection to wait on, or its
    /// caller has a permit for another read of the same batch, and will make one query at a time.
    pub is_exempt: bool,
}

/// It has the id of the read that took it.
struct Permit {
    rules: SmallVec<[RuleId; 1]>,
    spent: Option<Spent>,
}

/// Its nils have been given.
struct Spent {
    shape: ShapeId,
    unfilled: usize,
    last_fill: Instant,
    slowest_fill: Duration,
    ends: Instant,
}

#[derive(Default)]
pub struct Admission {
    all_rules: Limiter,
    by_rule: BTreeMap<RuleId, Limiter>,
    congestion: Option<Congestion>,
    permits: foldhash::HashMap<ReadId, Permit>,
    expiries: BTreeSet<(Instant, ReadId)>,
    /// One for each rule, so that a rule at its cap keeps no other waiting.
    queues: BTreeMap<RuleId, BTreeMap<ReadId, Request>>,
    next_tick: Option<Instant>,
    /// When the last few permits ran out unanswered. Their queries may well be running still.
    lapses: VecDeque<Instant>,
}

impl Admission {
    pub fn set_caps(&mut self, caps: Caps, is_automatic: bool) {
        self.all_rules.caps = caps;
        self.congestion = is_automatic.then(|| self.congestion.take().unwrap_or_default());
    }

    pub fn set_rule_caps(&mut self, rule: RuleId, caps: Caps) {
        self.by_rule.entry(rule).or_default().caps = caps;
    }

    pub fn in_flight(&self) -> usize {
        self.permits.len()
    }

    pub fn automatic_limit(&self, now: Instant) -> Option<usize> {
        self.congestion.as_ref()?.limit(now)
    }

    pub fn is_at_automatic_limit(&self, now: Instant) -> bool {
        self.automatic_limit(now).is_some_and(|limit| self.in_flight() >= limit)
    }

    /// Whether the permits of several nils have run out since then.
    pub fn are_several_overdue(&self, since: Instant) -> bool {
        self.lapses.get(2).is_some_and(|at| *at >= since)
    }

    /// A number that an operator chose is a promise, so its permits are kept for a whole lease.
    pub fn has_fixed_cap(&self, rule: RuleId) -> bool {
        self.all_rules.caps.max_fills.is_some()
            || self.by_rule.get(&rule).is_some_and(|limiter| limiter.caps.max_fills.is_some())
    }

    pub fn holds(&self, read: ReadId) -> bool {
        self.permits.contains_key(&read)
    }

    fn fits(&self, request: &Request, now: Instant) -> bool {
        let has_room = |rule| self.by_rule.get(rule).is_none_or(|it| it.has_room(Priority::Normal, now));
        (request.is_exempt || !self.is_at_automatic_limit(now))
            && self.all_rules.has_room(request.priority, now)
            && request.rules.iter().all(has_room)
    }

    /// Says whether the read has a permit now. It never gets one ahead of a queued read that could use it.
    pub fn try_take(&mut self, read: ReadId, request: &Request, now: Instant) -> bool {
        if !self.holds(read) && self.fits(request, now) && self.next_in_line(now).is_none() {
            self.leave_queue(read, request);
            self.take(read, request, now);
        }
        self.holds(read)
    }

    fn take(&mut self, read: ReadId, request: &Request, now: Instant) {
        self.all_rules.take(now);
        request.rules.iter().for_each(|rule| self.by_rule.entry(*rule).or_default().take(now));
        self.permits.insert(read, Permit { rules: request.rules.clone(), spent: None });
    }

    pub fn queue(&mut self, read: ReadId, request: &Request) {
        if let Some(rule) = request.rules.first() {
            self.queues.entry(*rule).or_default().insert(read, request.clone());
        }
    }

    pub fn leave_queue(&mut self, read: ReadId, request: &Request) {
        let Some((rule, queue)) = request.rules.first().and_then(|it| Some((it, self.queues.get_mut(it)?)))
        else {
            return;
        };
        queue.remove(&read);
        if queue.is_empty() {
            self.queues.remove(rule);
        }
    }

    fn next_in_line(&self, now: Instant) -> Option<(&ReadId, &Request)> {
        let heads = self.queues.values().filter_map(BTreeMap::first_key_value);
        let eligible = heads.filter(|(_, request)| self.fits(request, now));
        eligible.min_by_key(|(read, request)| (request.priority == Priority::Optional, **read))
    }

    /// Gives a permit to the read whose turn it is, if there is room for one.
    pub fn admit_next(&mut self, now: Instant) -> Option<ReadId> {
        self.next_tick = (!self.queues.is_empty()).then(|| now + TICK);
        let (read, request) = self.next_in_line(now).map(|(read, request)| (*read, request.clone()))?;
        self.leave_queue(read, &request);
        self.take(read, &request, now);
        Some(read)
    }

    /// For a permit that has led to no nil, and so costs the rate nothing.
    pub fn hand_back(&mut self, read: ReadId) {
        self.remove(read, Limiter::refund);
    }

    fn remove(&mut self, read: ReadId, settle: fn(&mut Limiter)) {
        let Some(permit) = self.permits.remove(&read) else { return };
        if let Some(spent) = permit.spent {
            self.expiries.remove(&(spent.ends, read));
        }
        settle(&mut self.all_rules);
        permit.rules.iter().for_each(|rule| settle(self.by_rule.entry(*rule).or_default()));
    }

    /// Keeps the permit until its `nils` are answered, or for `length`.
    pub fn spend(&mut self, read: ReadId, nils: usize, shape: ShapeId, length: Duration, now: Instant) {
        if length.is_zero() {
            self.remove(read, Limiter::end_fill);
        } else if let Some(permit) = self.permits.get_mut(&read) {
            let (slowest_fill, ends) = (Duration::ZERO, now + length);
            permit.spent = Some(Spent { shape, unfilled: nils, last_fill: now, slowest_fill, ends });
            self.expiries.insert((ends, read));
        }
        if self.expiries.len() > MAX_SPENT
            && let Some(&(_, oldest)) = self.expiries.first()
            && self
                .permits
                .get(&oldest)
                .is_some_and(|it| !it.rules.iter().any(|rule| self.has_fixed_cap(*rule)))
        {
            self.remove(oldest, Limiter::end_fill);
        }
    }

    /// Some callers query for an `MGET`'s keys one by one. Others find no row for some, and are done.
    pub fn note_write(&mut self, read: ReadId, now: Instant) {
        let Some(spent) = self.permits.get_mut(&read).and_then(|permit| permit.spent.as_mut()) else {
            return;
        };
        spent.unfilled -= 1;
        if spent.unfilled == 0 {
            return self.remove(read, Limiter::end_fill);
        }
        spent.slowest_fill = spent.slowest_fill.max(now - std::mem::replace(&mut spent.last_fill, now));
        self.expiries.remove(&(spent.ends, read));
        spent.ends = now + (spent.slowest_fill * LEEWAY).max(LEAST_LEEWAY);
        self.expiries.insert((spent.ends, read));
    }

    /// Says whether the fill was slowed by a crowd.
    pub fn note_fill(&mut self, slowdown: f64, began: Instant, now: Instant) -> bool {
        let overdue = self.lapses.iter().filter(|at| began < **at).count();
        let load = Load { in_flight: self.in_flight() + overdue + 1, is_queueing: !self.queues.is_empty() };
        self.congestion.as_mut().is_some_and(|congestion| {
            congestion.note_fill(slowdown, began, load, now);
            congestion.limit(now).is_some() || congestion.is_crowded(slowdown, load.in_flight)
        })
    }

    /// Frees the permits of nils that nobody has answered. Fills may have slowed since they were given.
    pub fn expire(&mut self, now: Instant, length: impl Fn(ShapeId) -> Duration) {
        while let Some(&(ends, read)) = self.expiries.first().filter(|(ends, _)| *ends <= now) {
            self.expiries.remove(&(ends, read));
            let Some(spent) = self.permits.get_mut(&read).and_then(|it| it.spent.as_mut()) else { continue };
            spent.ends = spent.last_fill + length(spent.shape);
            if spent.ends > now && spent.slowest_fill.is_zero() {
                self.expiries.insert((spent.ends, read));
            } else {
                self.lapses.push_front(now);
                self.lapses.truncate(LAPSES_KEPT);
                self.remove(read, Limiter::end_fill);
            }
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.expiries.first().map(|(ends, _)| *ends).into_iter().chain(self.next_tick).min()
    }
}

#[cfg(test)]
mod tests {
    use super::{super::shapes::Shapes, *};
    use crate::protect::rules::Rule;

    #[test]
    fn a_scan_keeps_a_bounded_number_of_permits() {
        let (now, mut shapes, mut admission) = (Instant::now(), Shapes::default(), Admission::default());
        let rule = shapes.define("all", (&Rule::with_defaults("*")).into());
        let shape = shapes.of_key(rule, b"post:1", now);
        let request = Request { rules: [rule].into(), priority: Priority::Normal, is_exempt: false };
        for read in (0..MAX_SPENT as u64 * 2).map(ReadId) {
            assert!(admission.try_take(read, &request, now));
            admission.spend(read, 1, shape, Duration::from_secs(1), now);
        }
        assert_eq!(admission.in_flight(), MAX_SPENT);
    }
}
