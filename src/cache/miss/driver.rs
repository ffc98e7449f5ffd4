//! Drives the coordinator: its actions become commands, their replies events, and one timer its timeouts.

use std::{
    cell::{Cell, Ref, RefCell},
    collections::VecDeque,
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    sync::{Notify, Semaphore},
    task::spawn_local,
    time::sleep_until,
};

use super::{
    budgets::Budgets,
    records::{Records, Subject, Target, field_name},
    reports::Reports,
};
use crate::{
    cache::{expiry::refresh::EarlyRefresh, rules::ActiveRule, telemetry::Telemetry},
    protect::{
        coordinator::{
            Action, BudgetCall, Coordinator, Effect, Event, Miss, MissKind, Outcomes, Presence, ReadId,
            Record, Report, Scope, Seen,
        },
        recent::{KeyId, KeyMap},
        rules::{Caps, Priority},
    },
    upstream::{Identity, Upstream},
};

/// A claim under way takes a few kilobytes, and an `MGET` may have any number of keys.
const CLAIMS_AT_ONCE: usize = 512;
/// So does a waiter's second look, and one fill may wake any number of waiters.
const REREADS_AT_ONCE: usize = 256;
const POLLS_IN_A_COMMAND: usize = 256;
/// Missing keys past these numbers get their nil without a lease, so that no `MGET` can exhaust memory.
const MAX_SUBJECTS_IN_A_READ: usize = 1000;
const MAX_SUBJECTS_CLAIMED: usize = 16_000;

/// A read that the coordinator has been told of. It is never called from within an event.
pub trait Waiter {
    fn reread(self: Rc<Self>);
    fn answer(self: Rc<Self>, outcomes: Outcomes);
}

enum Step {
    Write { version: u64, replacing: Seen, record: Record, may_be_absent: bool },
    Release(Record),
}

/// A subject's writes to its record, which must not overtake each other.
type Steps = Rc<RefCell<VecDeque<Step>>>;

/// With its outcomes, or with none if it is to read again.
type Ready = (Rc<dyn Waiter>, Option<Outcomes>);

pub struct Misses {
    coordinator: RefCell<Coordinator>,
    upstream: Rc<Upstream>,
    records: Records,
    budgets: Budgets,
    reports: Reports,
    pub refresh: Rc<EarlyRefresh>,
    subjects: RefCell<KeyMap<Rc<Subject>>>,
    steps: RefCell<KeyMap<Steps>>,
    claims: Semaphore,
    pub rereads: Semaphore,
    waiters: RefCell<foldhash::HashMap<ReadId, Rc<dyn Waiter>>>,
    last_read: Cell<u64>,
    ready: RefCell<VecDeque<Ready>>,
    actions: Cell<Vec<Action>>,
    has_work: Notify,
    has_held: Notify,
    timer: Cell<Option<Instant>>,
    slow_fill: Cell<Option<Duration>>,
}

impl Misses {
    pub fn start(upstream: Rc<Upstream>, telemetry: Rc<Telemetry>) -> Rc<Self> {
        let misses = Rc::new(Self {
            coordinator: Coordinator::new(rand::random()).into(),
            records: Records::new(upstream.clone()),
            budgets: Budgets::new(upstream.clone()),
            reports: Reports::new(upstream.counters.clone(), telemetry),
            refresh: EarlyRefresh::new(upstream.clone()),
            upstream,
            subjects: RefCell::default(),
            steps: RefCell::default(),
            claims: Semaphore::new(CLAIMS_AT_ONCE),
            rereads: Semaphore::new(REREADS_AT_ONCE),
            waiters: RefCell::default(),
            last_read: Cell::new(0),
            ready: RefCell::default(),
            actions: Cell::default(),
            has_work: Notify::new(),
            has_held: Notify::new(),
            timer: Cell::new(None),
            slow_fill: Cell::new(None),
        });
        spawn_local(misses.clone().run());
        misses
    }

    pub fn set_limits(&self, caps: Caps, is_automatic: bool, slow_fill: Option<Duration>) {
        self.coordinator.borrow_mut().set_caps(caps, is_automatic);
        self.slow_fill.set(slow_fill);
    }

    pub fn define(&self, rule: &ActiveRule) {
        rule.state.id.set(self.coordinator.borrow_mut().define(&rule.name, (&*rule.rule).into()));
        self.reports.define(rule);
    }

    /// Not to be kept across an event.
    #[inline]
    pub fn coordinator(&self) -> Ref<'_, Coordinator> {
        self.coordinator.borrow()
    }

    /// By an operator's order, or because the database is slow.
    pub fn is_degraded(&self, rule: &ActiveRule, now: Instant) -> bool {
        let is_slow = |limit| self.coordinator().are_fills_slower_than(limit, now);
        rule.state.is_degraded.get() && !rule.observe
            || rule.priority == Priority::Optional && self.slow_fill.get().is_some_and(is_slow)
    }

    /// How long keys of this shape have lately taken to fill; zero if that is not known.
    #[inline]
    pub fn fill_time(&self, rule: &ActiveRule, key: &[u8], now: Instant) -> Duration {
        let (mut coordinator, rule) = (self.coordinator.borrow_mut(), rule.state.id.get());
        if coordinator.rule(rule).fills.slow().is_none() {
            return Duration::ZERO;
        }
        let shape = coordinator.shape_of(rule, key, now);
        coordinator.shape(shape).fills.slow().unwrap_or_default()
    }

    /// The longest that a fill of this key is expected to take.
    pub fn lease_length(&self, rule: &ActiveRule, key: &[u8], now: Instant) -> Duration {
        let mut coordinator = self.coordinator.borrow_mut();
        let shape = coordinator.shape_of(rule.state.id.get(), key, now);
        coordinator.lease_length(shape)
    }

    pub fn note_unprotected(&self, rule: &ActiveRule, key: &[u8], now: Instant) {
        let mut coordinator = self.coordinator.borrow_mut();
        let shape = coordinator.shape_of(rule.state.id.get(), key, now);
        coordinator.book_unprotected(shape);
    }

    /// Waits until a read is held, when fill times are worth exchanging at once.
    pub async fn next_hold(&self) {
        self.has_held.notified().await;
    }

    /// How many of one read's missing keys may be given to the coordinator now.
    pub fn room_for_subjects(&self) -> usize {
        MAX_SUBJECTS_CLAIMED.saturating_sub(self.steps.borrow().len()).clamp(1, MAX_SUBJECTS_IN_A_READ)
    }

    pub fn next_read(&self) -> ReadId {
        ReadId(self.last_read.replace(self.last_read.get() + 1))
    }

    /// The waiter is kept until it is answered.
    pub fn enrol(&self, read: ReadId, waiter: Rc<dyn Waiter>) {
        self.waiters.borrow_mut().insert(read, waiter);
    }

    /// Says how to ask Redis about a subject that the next event names.
    pub fn name(
        &self,
        id: KeyId,
        key: &[u8],
        target: Target<&[u8]>,
        rule: &Rc<ActiveRule>,
        by: &Rc<Identity>,
    ) {
        let mut subjects = self.subjects.borrow_mut();
        let is_current = |known: &Rc<Subject>| {
            matches!(known.target, Target::String) == matches!(target, Target::String)
                && Rc::ptr_eq(&known.rule, rule)
                && Rc::ptr_eq(&known.identity, by)
                || self.coordinator().flight(id).is_some_and(|flight| flight.is_leased)
        };
        if !subjects.get(&id).is_some_and(is_current) {
            let target = match target {
                Target::String => Target::String,
                Target::Hash => Target::Hash,
                Target::Field(field) => Target::Field(field.into()),
            };
            subjects.insert(
                id,
                Rc::new(Subject { id, key: key.into(), target, rule: rule.clone(), identity: by.clone() }),
            );
        }
    }

    pub fn describe(
        &self,
        subject: KeyId,
        db: u32,
        key: &[u8],
        target: Target<&[u8]>,
        rule: &ActiveRule,
        now: Instant,
    ) -> Miss {
        let name = if let Target::Field(field) = target { &field_name(key, field) } else { key };
        let shape = self.coordinator.borrow_mut().shape_of(rule.state.id.get(), name, now);
        Miss {
            subject,
            db,
            shape,
            kind: MissKind::Absent,
            name_len: name.len(),
            time: self.upstream.time_at(key, now),
        }
    }

    /// Gives the record to load under, if the event was a wish for one that is granted.
    pub fn handle(self: &Rc<Self>, event: Event, now: Instant) -> Option<Record> {
        let (mut actions, mut polls, mut load) = (self.actions.take(), Vec::new(), None);
        self.coordinator.borrow_mut().handle(event, now, &mut actions);
        let named = |id| self.subjects.borrow().get(&id).cloned();
        for action in actions.drain(..) {
            match action {
                Action::Claim { subject, version, replacing, record } => {
                    self.step(named(subject), Step::Write { version, replacing, record, may_be_absent: true })
                }
                Action::TakeOver { subject, version, replacing, record } => {
                    let replacing = Seen::Taken(replacing);
                    self.step(
                        named(subject),
                        Step::Write { version, replacing, record, may_be_absent: false },
                    )
                }
                Action::Release { subject, record } => self.step(named(subject), Step::Release(record)),
                Action::Poll { subject, version } => polls.extend(named(subject).map(|it| (it, version))),
                Action::Budget { scope, call } => self.ask_for_budget(scope, call),
                Action::Load { record, .. } => load = Some(record),
                Action::Reread { read } => self.make_ready(self.waiters.borrow().get(&read).cloned(), None),
                Action::Answer { read, outcomes } => {
                    self.make_ready(self.waiters.borrow_mut().remove(&read), Some(outcomes))
                }
                Action::Forget { subject } => drop(self.subjects.borrow_mut().remove(&subject)),
                Action::Report(report) => {
                    if matches!(report, Report::Held { .. }) {
                        self.has_held.notify_one();
                    }
                    self.reports.note(report, &self.coordinator(), named, now);
                }
            }
        }
        actions.shrink_to(CLAIMS_AT_ONCE);
        self.actions.set(actions);
        self.poll(polls);
        let next = self.coordinator().next_timeout();
        if next.is_some_and(|next| self.timer.get().is_none_or(|set| next < set)) {
            self.timer.set(next);
            self.has_work.notify_one();
        }
        load
    }

    fn ask_for_budget(self: &Rc<Self>, scope: Scope, call: BudgetCall) {
        let misses = self.clone();
        let rule = if let Scope::Rule(rule) = scope {
            Some(self.coordinator().rule(rule).name.clone())
        } else {
            None
        };
        spawn_local(async move {
            let reply = misses.budgets.call(rule.as_deref(), call).await;
            misses.handle(Event::Budget { scope, reply }, Instant::now());
        });
    }

    fn make_ready(&self, waiter: Option<Rc<dyn Waiter>>, outcomes: Option<Outcomes>) {
        self.ready.borrow_mut().extend(waiter.map(|waiter| (waiter, outcomes)));
        self.has_work.notify_one();
    }

    async fn run(self: Rc<Self>) {
        let mut timer = Box::pin(sleep_until(Instant::now().into()));
        loop {
            while let Some((waiter, outcomes)) = { self.ready.borrow_mut().pop_front() } {
                match outcomes {
                    Some(outcomes) => waiter.answer(outcomes),
                    None => waiter.reread(),
                }
            }
            if let Some(due) = self.timer.get().map(Into::into).filter(|due| *due != timer.deadline()) {
                timer.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                () = &mut timer, if self.timer.get().is_some() => {
                    self.timer.set(None);
                    self.handle(Event::Timeout, Instant::now());
                }
                () = self.has_work.notified() => {}
            }
        }
    }

    fn step(self: &Rc<Self>, subject: Option<Rc<Subject>>, step: Step) {
        let (Some(subject), mut all) = (subject, self.steps.borrow_mut()) else { return };
        if let Some(steps) = all.get(&subject.id) {
            return steps.borrow_mut().push_back(step);
        } else if matches!(step, Step::Release(record) if self.records.try_release(&subject, record)) {
            return;
        }
        let steps = Steps::new(VecDeque::from([step]).into());
        all.insert(subject.id, steps.clone());
        let misses = self.clone();
        spawn_local(async move {
            let _turn = misses.claims.acquire().await;
            while let Some(step) = { steps.borrow_mut().pop_front() } {
                Box::pin(misses.take_step(&subject, step)).await;
            }
            misses.steps.borrow_mut().remove(&subject.id);
        });
    }

    async fn take_step(self: &Rc<Self>, subject: &Subject, step: Step) {
        match step {
            Step::Write { version, replacing, record, may_be_absent } => {
                let (record, value) = self.records.write(subject, replacing, record, may_be_absent).await;
                let value = self.unless_due(subject, value).await;
                self.handle(Event::Observed { subject: subject.id, version, record, value }, Instant::now());
            }
            Step::Release(record) if self.records.try_release(subject, record) => {}
            Step::Release(record) => self.records.release_in_steps(subject, record).await,
        }
    }

    fn poll(self: &Rc<Self>, mut polls: Vec<(Rc<Subject>, u64)>) {
        polls.sort_by_key(|(subject, _)| Rc::as_ptr(&subject.identity));
        let by_reader = polls.chunk_by(|a, b| Rc::ptr_eq(&a.0.identity, &b.0.identity));
        for polls in by_reader.flat_map(|polls| polls.chunks(POLLS_IN_A_COMMAND)) {
            let (misses, (subjects, versions)): (_, (Vec<_>, Vec<_>)) =
                (self.clone(), polls.iter().cloned().unzip());
            spawn_local(async move {
                let observations = match misses.records.look_together(&subjects).await {
                    Some(observations) => observations,
                    None => join_all(subjects.iter().map(|subject| misses.records.look(subject))).await,
                };
                for ((subject, version), (record, value)) in subjects.iter().zip(versions).zip(observations) {
                    let value = misses.unless_due(subject, value).await;
                    misses.handle(
                        Event::Observed { subject: subject.id, version, record, value },
                        Instant::now(),
                    );
                }
            });
        }
    }

    /// A value that is due counts as absent. Its TTL is looked up again, since it may be a new value by now.
    async fn unless_due(&self, subject: &Subject, value: Presence) -> Presence {
        let Subject { id, key, rule, identity, .. } = subject;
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

    /// A read has found a fresh value.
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

    /// Only Redis knows whether this write has left a value. If not, it had the effect `otherwise`.
    pub fn note_unknown_write(
        self: &Rc<Self>,
        id: KeyId,
        connection: u64,
        sent: Instant,
        otherwise: Option<Effect>,
    ) {
        let Some(subject) = self.subjects.borrow().get(&id).cloned() else { return };
        let misses = self.clone();
        spawn_local(async move {
            let is_present = misses.records.presence(&subject).await != Presence::Absent;
            if let Some(effect) = if is_present { Some(Effect::Stored) } else { otherwise } {
                misses.note_write(id, connection, sent, effect, Instant::now());
            }
        });
    }

    /// Gives back the memory that a storm has taken.
    pub fn sweep(&self, now: Instant) {
        self.coordinator.borrow_mut().sweep(now);
        self.refresh.sweep(now);
        if self.waiters.borrow().is_empty() {
            self.waiters.borrow_mut().shrink_to(CLAIMS_AT_ONCE);
            self.ready.borrow_mut().shrink_to(CLAIMS_AT_ONCE);
            self.steps.borrow_mut().shrink_to(CLAIMS_AT_ONCE);
        }
        if self.subjects.borrow().is_empty() {
            self.subjects.borrow_mut().shrink_to(CLAIMS_AT_ONCE);
        }
    }
}
