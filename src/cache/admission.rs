//! Rations nils across keys: each needs a permit, and reads queue for one in turn.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use smallvec::SmallVec;
use tokio::{
    sync::Notify,
    task::spawn_local,
    time::{sleep, timeout_at},
};

use super::{ActiveRule, Read, RuleState, read::Miss};
use crate::protect::{
    lease::{self, Phase},
    limiter::Limiter,
    recent::{KeyId, KeyMap},
    rules::{Caps, Priority},
};

/// How often the queue looks for room that a rate has freed.
const TICK: Duration = Duration::from_millis(2);
/// An `MGET`'s next fill is awaited for this many times the longest that one has taken.
const LEEWAY: u32 = 3;
const LEAST_LEEWAY: Duration = Duration::from_millis(50);

type Rules = SmallVec<[Rc<ActiveRule>; 1]>;

#[derive(Default)]
pub(super) struct Admission {
    all_rules: RefCell<Limiter>,
    /// One for each rule, so that a rule at its cap keeps no other waiting.
    queues: RefCell<foldhash::HashMap<*const RuleState, VecDeque<Weak<Applicant>>>>,
    next_ticket: Cell<u64>,
    is_ticking: Cell<bool>,
    awaiting_fills: RefCell<KeyMap<VecDeque<Rc<HeldPermit>>>>,
}

struct Applicant {
    read: Rc<Read>,
    rules: Rules,
    ticket: u64,
    permit: Cell<Option<Permit>>,
}

/// Leave for one read to go to the database.
pub(super) struct Permit {
    admission: Rc<Admission>,
    rules: Rules,
}

/// A permit whose nil has been given.
struct HeldPermit {
    permit: Cell<Option<Permit>>,
    keys: SmallVec<[KeyId; 1]>,
    unfilled: Cell<usize>,
    lease: Duration,
    last_fill: Cell<Instant>,
    slowest_fill: Cell<Duration>,
    ends: Cell<Instant>,
    has_changed: Notify,
}

fn priority(rules: &Rules) -> Priority {
    if rules.iter().all(|rule| rule.priority == Priority::Optional) {
        Priority::Optional
    } else {
        Priority::Normal
    }
}

fn distinct<'r>(rules: impl IntoIterator<Item = &'r Rc<ActiveRule>>) -> Rules {
    let mut distinct = Rules::new();
    for rule in rules {
        if !distinct.iter().any(|known| Rc::ptr_eq(known, rule)) {
            distinct.push(rule.clone());
        }
    }
    distinct
}

impl Admission {
    pub fn set_caps(&self, caps: Caps) {
        self.all_rules.borrow_mut().caps = caps;
    }

    pub fn limits(&self, rule: &ActiveRule) -> bool {
        !self.all_rules.borrow().is_unlimited() || !rule.state.limiter.borrow().is_unlimited()
    }

    pub fn has_room<'r>(
        self: &Rc<Self>,
        rules: impl IntoIterator<Item = &'r Rc<ActiveRule>>,
        now: Instant,
    ) -> bool {
        self.serve_queues(now);
        self.fits(&distinct(rules), now)
    }

    fn fits(&self, rules: &Rules, now: Instant) -> bool {
        self.all_rules.borrow().has_room(priority(rules), now)
            && rules.iter().all(|rule| rule.state.limiter.borrow().has_room(Priority::Normal, now))
    }

    pub fn try_take<'r>(
        self: &Rc<Self>,
        rules: impl Iterator<Item = &'r Rc<ActiveRule>> + Clone,
        now: Instant,
    ) -> Option<Permit> {
        self.has_room(rules.clone(), now).then(|| self.take(distinct(rules), now))
    }

    fn take(self: &Rc<Self>, rules: Rules, now: Instant) -> Permit {
        self.all_rules.borrow_mut().take(now);
        rules.iter().for_each(|rule| rule.state.limiter.borrow_mut().take(now));
        Permit { admission: self.clone(), rules }
    }

    /// Ends early, with no permit, if one of the keys is written or the read is settled.
    pub async fn queue(
        self: &Rc<Self>,
        read: &Rc<Read>,
        misses: Vec<&Miss>,
        deadline: Instant,
    ) -> Option<Permit> {
        let rules = distinct(misses.iter().map(|miss| &miss.rule));
        rules.iter().for_each(|rule| rule.counters().reads_queued.add_one());
        let line = Rc::as_ptr(&rules.first()?.state);
        let ticket = self.next_ticket.replace(self.next_ticket.get() + 1);
        let applicant = Rc::new(Applicant { read: read.clone(), rules, ticket, permit: Cell::new(None) });
        self.queues.borrow_mut().entry(line).or_default().push_back(Rc::downgrade(&applicant));
        self.keep_ticking();
        let flights: Vec<_> = misses
            .iter()
            .filter_map(|miss| miss.flight.as_ref())
            .filter(|flight| flight.phase() != Phase::Ended)
            .collect();
        flights.iter().for_each(|flight| flight.wake_when_over(read));
        loop {
            let has_timed_out = timeout_at(deadline.into(), read.nudge.notified()).await.is_err();
            let permit = applicant.permit.take();
            if permit.is_some()
                || has_timed_out
                || read.is_settled()
                || flights.iter().any(|flight| flight.phase() == Phase::Ended)
            {
                return permit;
            }
        }
    }

    fn keep_ticking(self: &Rc<Self>) {
        if !self.is_ticking.replace(true) {
            let admission = self.clone();
            spawn_local(async move {
                while !admission.queues.borrow().is_empty() {
                    sleep(TICK).await;
                    admission.serve_queues(Instant::now());
                }
                admission.is_ticking.set(false);
            });
        }
    }

    fn serve_queues(self: &Rc<Self>, now: Instant) {
        let mut queues = self.queues.borrow_mut();
        loop {
            queues.retain(|_, queue| {
                while queue.pop_front_if(|applicant| applicant.strong_count() == 0).is_some() {}
                !queue.is_empty()
            });
            let heads = queues.values_mut().filter_map(|queue| Some((queue.front()?.upgrade()?, queue)));
            let eligible = heads.filter(|(head, _)| self.fits(&head.rules, now));
            let Some((next, queue)) =
                eligible.min_by_key(|(head, _)| (priority(&head.rules) == Priority::Optional, head.ticket))
            else {
                return;
            };
            queue.pop_front();
            next.permit.set(Some(self.take(next.rules.clone(), now)));
            next.read.wake();
        }
    }

    #[inline]
    pub fn awaits_fills(&self) -> bool {
        !self.awaiting_fills.borrow().is_empty()
    }

    /// A write of the key ends one query.
    pub fn note_written(&self, id: KeyId) {
        let mut awaiting = self.awaiting_fills.borrow_mut();
        let Some(permits) = awaiting.get_mut(&id) else { return };
        let oldest = permits.pop_front();
        if permits.is_empty() {
            awaiting.remove(&id);
        }
        oldest.inspect(|permit| permit.note_fill(Instant::now()));
    }

    async fn evict_in_time(self: Rc<Self>, permit: Rc<HeldPermit>) {
        while permit.unfilled.get() > 0 && Instant::now() < permit.ends.get() {
            drop(timeout_at(permit.ends.get().into(), permit.has_changed.notified()).await);
        }
        for id in &permit.keys {
            let mut awaiting = self.awaiting_fills.borrow_mut();
            let Some(permits) = awaiting.get_mut(id) else { continue };
            permits.retain(|other| !Rc::ptr_eq(other, &permit));
            if permits.is_empty() {
                awaiting.remove(id);
            }
        }
        permit.permit.take();
    }
}

impl HeldPermit {
    /// Some callers query for an `MGET`'s keys one by one. Others find no row for some, and are done.
    fn note_fill(&self, now: Instant) {
        self.slowest_fill.update(|slowest| slowest.max(now - self.last_fill.replace(now)));
        self.ends.set(now + (self.slowest_fill.get() * LEEWAY).max(LEAST_LEEWAY).min(self.lease));
        self.unfilled.update(|count| count - 1);
        if self.unfilled.get() == 0 {
            self.permit.take();
        }
        self.has_changed.notify_one();
    }
}

impl Permit {
    /// Keeps the permit until the keys are written, or no more writes are to be expected.
    pub fn keep_until_filled<'m>(self, misses: impl Iterator<Item = &'m Miss> + Clone, read: &Read) {
        let (admission, now) = (self.admission.clone(), Instant::now());
        let counts_fills = admission.all_rules.borrow().caps.max_fills.is_some()
            || self.rules.iter().any(|rule| rule.caps.max_fills.is_some());
        let length =
            |miss: &Miss| lease::lease_length(&miss.rule, &miss.rule.shape(read.key(miss), now).borrow());
        let Some(lease) = misses.clone().filter(|_| counts_fills).map(length).max() else { return };
        let mut keys: SmallVec<[KeyId; 1]> = misses.map(|miss| miss.id).collect();
        keys.sort_unstable_by_key(|id| id.0);
        keys.dedup();
        let permit = Rc::new(HeldPermit {
            permit: Some(self).into(),
            unfilled: keys.len().into(),
            keys,
            lease,
            last_fill: now.into(),
            slowest_fill: Cell::default(),
            ends: (now + lease).into(),
            has_changed: Notify::new(),
        });
        for id in &permit.keys {
            admission.awaiting_fills.borrow_mut().entry(*id).or_default().push_back(permit.clone());
        }
        spawn_local(admission.evict_in_time(permit));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.admission.all_rules.borrow_mut().end_fill();
        self.rules.iter().for_each(|rule| rule.state.limiter.borrow_mut().end_fill());
        self.admission.serve_queues(Instant::now());
    }
}
