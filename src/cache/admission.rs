//! Rations nils across keys: each needs a slot, and reads queue for one in turn.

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
    allowance::Allowance,
    lease::{self, Phase},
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
    all_rules: RefCell<Allowance>,
    /// One for each rule, so that a rule at its cap keeps no other waiting.
    queues: RefCell<foldhash::HashMap<*const RuleState, VecDeque<Weak<Applicant>>>>,
    next_ticket: Cell<u64>,
    is_ticking: Cell<bool>,
    awaiting_fills: RefCell<KeyMap<VecDeque<Rc<Tenancy>>>>,
}

struct Applicant {
    read: Rc<Read>,
    rules: Rules,
    ticket: u64,
    slot: Cell<Option<Slot>>,
}

/// Leave for one read to go to the database.
pub(super) struct Slot {
    admission: Rc<Admission>,
    rules: Rules,
}

/// A slot whose nil has been given.
struct Tenancy {
    slot: Cell<Option<Slot>>,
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
        !self.all_rules.borrow().is_unlimited() || !rule.state.allowance.borrow().is_unlimited()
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
            && rules.iter().all(|rule| rule.state.allowance.borrow().has_room(Priority::Normal, now))
    }

    pub fn try_take<'r>(
        self: &Rc<Self>,
        rules: impl Iterator<Item = &'r Rc<ActiveRule>> + Clone,
        now: Instant,
    ) -> Option<Slot> {
        self.has_room(rules.clone(), now).then(|| self.take(distinct(rules), now))
    }

    fn take(self: &Rc<Self>, rules: Rules, now: Instant) -> Slot {
        self.all_rules.borrow_mut().take(now);
        rules.iter().for_each(|rule| rule.state.allowance.borrow_mut().take(now));
        Slot { admission: self.clone(), rules }
    }

    /// Ends early, with no slot, if one of the keys is written or the read is settled.
    pub async fn queue(
        self: &Rc<Self>,
        read: &Rc<Read>,
        misses: Vec<&Miss>,
        deadline: Instant,
    ) -> Option<Slot> {
        let rules = distinct(misses.iter().map(|miss| &miss.rule));
        rules.iter().for_each(|rule| rule.counters().reads_queued.add_one());
        let line = Rc::as_ptr(&rules.first()?.state);
        let ticket = self.next_ticket.replace(self.next_ticket.get() + 1);
        let applicant = Rc::new(Applicant { read: read.clone(), rules, ticket, slot: Cell::new(None) });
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
            let slot = applicant.slot.take();
            if slot.is_some()
                || has_timed_out
                || read.is_settled()
                || flights.iter().any(|flight| flight.phase() == Phase::Ended)
            {
                return slot;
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
            next.slot.set(Some(self.take(next.rules.clone(), now)));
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
        let Some(tenancies) = awaiting.get_mut(&id) else { return };
        let oldest = tenancies.pop_front();
        if tenancies.is_empty() {
            awaiting.remove(&id);
        }
        oldest.inspect(|tenancy| tenancy.note_fill(Instant::now()));
    }

    async fn evict_in_time(self: Rc<Self>, tenancy: Rc<Tenancy>) {
        while tenancy.unfilled.get() > 0 && Instant::now() < tenancy.ends.get() {
            drop(timeout_at(tenancy.ends.get().into(), tenancy.has_changed.notified()).await);
        }
        for id in &tenancy.keys {
            let mut awaiting = self.awaiting_fills.borrow_mut();
            let Some(tenancies) = awaiting.get_mut(id) else { continue };
            tenancies.retain(|other| !Rc::ptr_eq(other, &tenancy));
            if tenancies.is_empty() {
                awaiting.remove(id);
            }
        }
        tenancy.slot.take();
    }
}

impl Tenancy {
    /// Some callers query for an `MGET`'s keys one by one. Others find no row for some, and are done.
    fn note_fill(&self, now: Instant) {
        self.slowest_fill.update(|slowest| slowest.max(now - self.last_fill.replace(now)));
        self.ends.set(now + (self.slowest_fill.get() * LEEWAY).max(LEAST_LEEWAY).min(self.lease));
        self.unfilled.update(|count| count - 1);
        if self.unfilled.get() == 0 {
            self.slot.take();
        }
        self.has_changed.notify_one();
    }
}

impl Slot {
    /// Keeps the slot until the keys are written, or no more writes are to be expected.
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
        let tenancy = Rc::new(Tenancy {
            slot: Some(self).into(),
            unfilled: keys.len().into(),
            keys,
            lease,
            last_fill: now.into(),
            slowest_fill: Cell::default(),
            ends: (now + lease).into(),
            has_changed: Notify::new(),
        });
        for id in &tenancy.keys {
            admission.awaiting_fills.borrow_mut().entry(*id).or_default().push_back(tenancy.clone());
        }
        spawn_local(admission.evict_in_time(tenancy));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.admission.all_rules.borrow_mut().end_fill();
        self.rules.iter().for_each(|rule| rule.state.allowance.borrow_mut().end_fill());
        self.admission.serve_queues(Instant::now());
    }
}
