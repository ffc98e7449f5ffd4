//! Drives the coordinator: its actions become commands, their replies events, and one timer its timeouts.

use std::{
    cell::{Cell, Ref, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, Semaphore},
    task::spawn_local,
    time::sleep_until,
};

use super::{
    budgets::Budgets,
    records::{Attempt, Observation, Records, may_run_scripts},
    reports::Reports,
    subject::{Subject, Target, field_name},
    waiters::{USUAL_CAPACITY, Waiters},
    write_queue::{Claim, Write, WriteQueue},
};
use crate::{
    cache::{expiry::refresh::EarlyRefresh, rules::ActiveRule, telemetry::Telemetry},
    protect::{
        coordinator::{
            Action, BudgetCall, Coordinator, Effect, Event, Presence, Record, Report, Scope, Seen, ShapeId,
        },
        recent::{KeyId, KeyMap},
        rules::{Caps, Priority},
    },
    upstream::{Identity, Upstream, slot_of},
};

/// A waiter's second look takes a few kilobytes, and one fill may wake any number of waiters.
const REREADS_AT_ONCE: usize = 256;
const SUBJECTS_IN_A_COMMAND: usize = 256;
/// Missing keys past these numbers get their nil without a lease, so that no `MGET` can exhaust memory.
const MAX_SUBJECTS_IN_A_READ: usize = 1000;
const MAX_SUBJECTS_CLAIMED: usize = 16_000;

pub struct MissDriver {
    pub refresh: Rc<EarlyRefresh>,
    pub waiters: Waiters,
    pub rereads: Semaphore,
    coordinator: RefCell<Coordinator>,
    upstream: Rc<Upstream>,
    records: Records,
    budgets: Budgets,
    reports: Reports,
    subjects: RefCell<KeyMap<Rc<Subject>>>,
    writes: RefCell<WriteQueue>,
    /// This buffer is used again for each event.
    actions: Cell<Vec<Action>>,
    has_work: Notify,
    has_held: Notify,
    timer: Cell<Option<Instant>>,
    slow_fill: Cell<Option<Duration>>,
}

impl MissDriver {
    pub fn start(upstream: Rc<Upstream>, telemetry: Rc<Telemetry>) -> Rc<Self> {
        let driver = Rc::new(Self {
            refresh: EarlyRefresh::new(upstream.clone()),
            waiters: Waiters::default(),
            rereads: Semaphore::new(REREADS_AT_ONCE),
            coordinator: Coordinator::new(rand::random()).into(),
            records: Records::new(upstream.clone()),
            budgets: Budgets::new(upstream.clone()),
            reports: Reports::new(upstream.counters.clone(), telemetry),
            upstream,
            subjects: RefCell::default(),
            writes: RefCell::default(),
            actions: Cell::default(),
            has_work: Notify::new(),
            has_held: Notify::new(),
            timer: Cell::new(None),
            slow_fill: Cell::new(None),
        });
        spawn_local(driver.clone().run());
        driver
    }

    pub fn set_limits(&self, caps: Caps, is_automatic: bool, slow_fill: Option<Duration>) {
        self.coordinator.borrow_mut().set_caps(caps, is_automatic);
        self.slow_fill.set(slow_fill);
    }

    pub fn define(&self, rule: &ActiveRule) {
        rule.state.id.set(self.coordinator.borrow_mut().define(&rule.name, (&*rule.rule).into()));
        self.reports.define(rule);
    }

    /// The coordinator, to be asked questions. The result must not be kept across an event.
    #[inline]
    pub fn coordinator(&self) -> Ref<'_, Coordinator> {
        self.coordinator.borrow()
    }

    /// The coordinator's cell, for the planner, which borrows it only when it has a question.
    #[inline]
    pub fn shared_coordinator(&self) -> &RefCell<Coordinator> {
        &self.coordinator
    }

    /// Whether the rule is degraded, by an operator's order or because the database is slow.
    pub fn is_degraded(&self, rule: &ActiveRule, now: Instant) -> bool {
        let is_slow = |limit| self.coordinator().are_fills_slower_than(limit, now);
        rule.state.is_degraded.get() && !rule.observe
            || rule.priority == Priority::Optional && self.slow_fill.get().is_some_and(is_slow)
    }

    /// How long keys of this shape have lately taken to fill, or zero if that is not known.
    pub fn fill_time(&self, rule: &ActiveRule, key: &[u8], now: Instant) -> Duration {
        // Asking for a shape makes a place for it, which hits alone must not use up.
        if self.coordinator().rule(rule.state.id.get()).fills.slow().is_none() {
            return Duration::ZERO;
        }
        let shape = self.shape_of(rule, key, Target::String, now);
        self.coordinator().shape(shape).fills.slow().unwrap_or_default()
    }

    /// The longest that a fill of this key is expected to take.
    pub fn lease_length(&self, rule: &ActiveRule, key: &[u8], now: Instant) -> Duration {
        let shape = self.shape_of(rule, key, Target::String, now);
        self.coordinator().lease_length(shape)
    }

    /// Counts a miss that could not be leased, such as a script's.
    pub fn note_unprotected(&self, rule: &ActiveRule, key: &[u8], now: Instant) {
        let shape = self.shape_of(rule, key, Target::String, now);
        self.coordinator.borrow_mut().book_unprotected(shape);
    }

    /// Waits until a read is held, when fill times are worth exchanging at once.
    pub async fn next_hold(&self) {
        self.has_held.notified().await;
    }

    /// How many of one read's missing keys may be given to the coordinator now.
    pub fn room_for_subjects(&self) -> usize {
        MAX_SUBJECTS_CLAIMED.saturating_sub(self.writes.borrow().backlog()).clamp(1, MAX_SUBJECTS_IN_A_READ)
    }

    /// Says how to ask Redis about a subject that the next event names.
    pub fn register_subject(
        &self,
        id: KeyId,
        key: &[u8],
        target: Target<&[u8]>,
        rule: &Rc<ActiveRule>,
        by: &Rc<Identity>,
    ) {
        let mut subjects = self.subjects.borrow_mut();
        let is_current = |known: &Rc<Subject>| {
            known.is_string() == matches!(target, Target::String)
                && Rc::ptr_eq(&known.rule, rule)
                && Rc::ptr_eq(&known.identity, by)
                || self.coordinator().flight(id).is_some_and(|flight| flight.is_leased)
        };
        if !subjects.get(&id).is_some_and(is_current) {
            let subject = Subject::new(id, key, target, rule.clone(), by.clone(), self.upstream.is_cluster());
            subjects.insert(id, subject.into());
        }
    }

    #[inline]
    pub fn shape_of(&self, rule: &ActiveRule, key: &[u8], target: Target<&[u8]>, now: Instant) -> ShapeId {
        let name = if let Target::Field(field) = target { &field_name(key, field) } else { key };
        self.coordinator.borrow_mut().shape_of(rule.state.id.get(), name, now)
    }

    /// Tells the coordinator of an event, and carries out its actions. If the event asks for a load and that
    /// is granted, the result is the record to load under.
    pub fn handle(self: &Rc<Self>, event: Event, now: Instant) -> Option<Record> {
        let (mut actions, mut polls, mut load) = (self.actions.take(), Vec::new(), None);
        self.coordinator.borrow_mut().handle(event, now, &mut actions);
        let named = |id| self.subjects.borrow().get(&id).cloned();
        let write = |id, record, claim| {
            named(id)
                .into_iter()
                .for_each(|subject| self.writes.borrow_mut().push(Write { subject, record, claim }))
        };
        for action in actions.drain(..) {
            match action {
                Action::Claim { subject, version, replacing, record } => {
                    write(subject, record, Some(Claim { version, replacing, may_be_absent: true }))
                }
                Action::TakeOver { subject, version, replacing, record } => {
                    let replacing = Seen::Taken(replacing);
                    write(subject, record, Some(Claim { version, replacing, may_be_absent: false }))
                }
                Action::Release { subject, record } => write(subject, record, None),
                Action::Poll { subject, version } => polls.extend(named(subject).map(|it| (it, version))),
                Action::Budget { scope, call } => self.ask_for_budget(scope, call),
                Action::Load { record } => load = Some(record),
                Action::Reread { read } => self.waiters.schedule_reread(read),
                Action::Answer { read, outcomes } => self.waiters.schedule_answer(read, outcomes),
                Action::Forget { subject } => drop(self.subjects.borrow_mut().remove(&subject)),
                Action::Report(report) => {
                    if matches!(report, Report::Held { .. }) {
                        self.has_held.notify_one();
                    }
                    self.reports.note(report, &self.coordinator(), named, now);
                }
            }
        }
        actions.shrink_to(USUAL_CAPACITY);
        self.actions.set(actions);
        if !polls.is_empty() {
            self.poll(polls);
        }
        let next = self.coordinator().next_timeout();
        let sooner = next.filter(|next| self.timer.get().is_none_or(|set| *next < set));
        self.timer.update(|set| sooner.or(set));
        if sooner.is_some() || self.waiters.has_scheduled() || self.writes.borrow().has_waiting() {
            self.has_work.notify_one();
        }
        load
    }

    fn ask_for_budget(self: &Rc<Self>, scope: Scope, call: BudgetCall) {
        let driver = self.clone();
        let rule = if let Scope::Rule(rule) = scope {
            Some(self.coordinator().rule(rule).name.clone())
        } else {
            None
        };
        spawn_local(async move {
            let reply = driver.budgets.call(rule.as_deref(), call).await;
            driver.handle(Event::Budget { scope, reply }, Instant::now());
        });
    }

    async fn run(self: Rc<Self>) {
        let mut timer = Box::pin(sleep_until(Instant::now().into()));
        loop {
            self.waiters.wake_scheduled();
            self.send_writes(Instant::now());
            let due = self.timer.get().into_iter().chain(self.writes.borrow().next_timeout()).min();
            if let Some(due) = due.map(Into::into).filter(|due| *due != timer.deadline()) {
                timer.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                () = &mut timer, if due.is_some() => {
                    if self.timer.get() == due {
                        self.timer.set(None);
                        self.handle(Event::Timeout, Instant::now());
                    }
                }
                () = self.has_work.notified() => {}
            }
        }
    }

    /// Sends the queued writes of records, together wherever one command can serve several.
    fn send_writes(self: &Rc<Self>, now: Instant) {
        let is_awaited = |it: &Write| it.claim.is_some() || !may_run_scripts(&it.subject.identity, now);
        let route = |subject: &Subject| {
            (Rc::as_ptr(&subject.identity), self.upstream.is_cluster().then(|| slot_of(subject.key())))
        };
        let (mut releases, mut new_claims) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        let writes = self.writes.borrow_mut().take(is_awaited, now);
        for write in writes {
            let groups = match write.claim.map(|claim| claim.replacing) {
                None if !is_awaited(&write) => &mut releases,
                Some(Seen::Absent | Seen::Unknown) => &mut new_claims,
                _ => {
                    spawn_local(self.clone().write_alone(write));
                    continue;
                }
            };
            groups.entry(route(&write.subject)).or_default().push(write);
        }
        // A record's release may be followed by its next claim, and these go out in that order.
        releases.into_values().for_each(|writes| self.records.release(writes, now));
        new_claims.into_values().for_each(|writes| drop(spawn_local(self.clone().claim_together(writes))));
    }

    async fn claim_together(self: Rc<Self>, writes: Vec<Write>) {
        let (attempts, now) = (self.records.claim_new(&writes).await, Instant::now());
        for (write, attempt) in writes.into_iter().zip(attempts) {
            match attempt {
                (Some(seen), Some(Presence::Absent)) => {
                    self.end_write(&write, Some((seen, Presence::Absent)), now)
                }
                // The other claims need not wait for this one's second look.
                _ => drop(spawn_local(self.clone().complete_claim(write, attempt))),
            }
        }
    }

    async fn write_alone(self: Rc<Self>, write: Write) {
        if let Some(claim) = write.claim {
            let attempt = self.records.replace(&write, claim).await;
            self.complete_claim(write, attempt).await;
        } else {
            self.records.release_in_steps(&write).await;
            self.end_write(&write, None, Instant::now());
        }
    }

    async fn complete_claim(self: Rc<Self>, write: Write, attempt: Attempt) {
        let (record, value) = self.records.complete(&write.subject, attempt).await;
        let value = self.unless_due(&write.subject, value).await;
        self.end_write(&write, Some((record, value)), Instant::now());
    }

    fn end_write(self: &Rc<Self>, write: &Write, observation: Option<Observation>, now: Instant) {
        let subject = write.subject.id;
        self.writes.borrow_mut().finish(subject);
        match write.claim.zip(observation) {
            Some((Claim { version, .. }, (record, value))) => {
                self.handle(Event::Observed { subject, version, record, value }, now);
            }
            None => self.has_work.notify_one(),
        }
    }

    fn poll(self: &Rc<Self>, mut polls: Vec<(Rc<Subject>, u64)>) {
        polls.sort_by_key(|(subject, _)| Rc::as_ptr(&subject.identity));
        let by_reader = polls.chunk_by(|a, b| Rc::ptr_eq(&a.0.identity, &b.0.identity));
        for polls in by_reader.flat_map(|polls| polls.chunks(SUBJECTS_IN_A_COMMAND)) {
            let (driver, (subjects, versions)): (_, (Vec<_>, Vec<_>)) =
                (self.clone(), polls.iter().cloned().unzip());
            spawn_local(async move {
                let observations = driver.records.poll(&subjects).await;
                for ((subject, version), (record, value)) in subjects.iter().zip(versions).zip(observations) {
                    let (subject, value) = (subject.id, driver.unless_due(subject, value).await);
                    driver.handle(Event::Observed { subject, version, record, value }, Instant::now());
                }
            });
        }
    }

    /// A value that is due counts as absent. Its TTL is looked up again, since it may be a new value by now.
    async fn unless_due(&self, subject: &Subject, value: Presence) -> Presence {
        let (Subject { id, rule, identity, .. }, key) = (subject, subject.key());
        if value != Presence::Present || !self.refresh.is_due(*id, Instant::now()) {
            return value;
        }
        self.refresh.look_up(*id, key, rule, identity, self.fill_time(rule, key, Instant::now())).await;
        if self.refresh.is_due(*id, Instant::now()) { Presence::Absent } else { value }
    }

    /// Whether a reader here was told nil in place of the key's value, and is still expected to fill it.
    pub fn is_withheld(&self, id: KeyId, sent: Instant) -> bool {
        self.refresh.is_withheld(id, sent) && self.coordinator().flight(id).is_some_and(|it| it.is_leased)
    }

    /// Whether this connection was told nil in place of the key's value, and its next read must agree.
    #[inline]
    pub fn expects_second_look(&self, id: KeyId, connection: u64) -> bool {
        self.refresh.withholds_any() && self.coordinator().expects_second_look(id, connection)
    }

    /// Takes in a read that has found a fresh value.
    #[inline]
    pub fn note_hit(self: &Rc<Self>, subject: impl FnOnce() -> KeyId, now: Instant) {
        if !self.coordinator().is_idle() {
            self.handle_if_known(subject(), |subject| Event::Hit { subject }, now);
        }
    }

    pub fn note_write(
        self: &Rc<Self>,
        id: KeyId,
        connection: u64,
        sent: Instant,
        effect: Effect,
        now: Instant,
    ) {
        self.handle_if_known(id, |subject| Event::Wrote { subject, connection, sent, effect }, now);
    }

    #[inline]
    fn handle_if_known(self: &Rc<Self>, subject: KeyId, event: impl FnOnce(KeyId) -> Event, now: Instant) {
        if !self.coordinator().ignores(subject, now) {
            self.handle(event(subject), now);
        }
    }

    /// Asks Redis whether a write has left a value. If it has not, it is reported with the effect `otherwise`.
    pub fn note_unknown_write(
        self: &Rc<Self>,
        id: KeyId,
        connection: u64,
        sent: Instant,
        otherwise: Option<Effect>,
    ) {
        let Some(subject) = self.subjects.borrow().get(&id).cloned() else { return };
        let driver = self.clone();
        spawn_local(async move {
            let is_present = driver.records.presence(&subject).await != Presence::Absent;
            if let Some(effect) = if is_present { Some(Effect::Stored) } else { otherwise } {
                driver.note_write(id, connection, sent, effect, Instant::now());
            }
        });
    }

    /// Gives back the memory that a storm has taken.
    pub fn sweep(&self, now: Instant) {
        self.coordinator.borrow_mut().sweep(now);
        self.refresh.sweep(now);
        self.waiters.sweep();
        self.writes.borrow_mut().sweep();
        if self.subjects.borrow().is_empty() {
            self.subjects.borrow_mut().shrink_to(USUAL_CAPACITY);
        }
    }
}
