//! Decides everything about a miss: who is told nil, who waits, and for how long.
//!
//! The coordinator is told of each [`Event`] with the time, and answers with [`Action`]s. It holds ids,
//! never values, and it has no socket or clock, so the simulator can run it unchanged.
//!
//! - `reads` keeps the reads that have missed, and `flight` the keys that they missed.
//! - `lease` has a lease's states, `policy` says whether waiting pays, and `cap` rations nils.
//! - `verdict` says what a read should do next, and `permit` and `decide` carry that out.
//! - `follow` takes in what Redis, writers and time do to a flight.

mod account;
mod cap;
mod context;
mod decide;
mod event;
mod fill_times;
mod flags;
mod flight;
mod follow;
mod ids;
mod lease;
mod permit;
pub mod policy;
mod reads;
mod record;
mod settings;
mod shapes;
mod tuning;
mod verdict;

use std::time::{Duration, Instant};

pub use account::{Account, Reason};
pub use cap::{BudgetCall, BudgetReply, BudgetSync, BudgetSynced, BudgetView, Scope, WantedPermit};
pub use event::*;
pub use fill_times::FillTimes;
pub use ids::{Origin, ReadId, RuleId, ShapeId};
pub use policy::Library;
pub use record::{Record, Seen, VOID};
pub use settings::Settings;
pub use shapes::{RuleShapes, Shape, SharedTimes};
pub use tuning::Tuning;

use self::{
    cap::{Admission, Request},
    context::{Context, Core},
    flight::Flights,
    lease::State,
    policy::{Adaptive, HoldPolicy, patience_under},
};
use super::{
    recent::{KeyId, Recent},
    rules::{Caps, Rule},
};

pub struct Coordinator(Core);

/// What an operator sees of a subject's flight.
#[derive(Clone, Copy, Debug)]
pub struct FlightView {
    pub is_leased: bool,
    pub held: usize,
}

/// How much the coordinator has under way. All of it is zero once the traffic has stopped.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub reads: usize,
    pub flights: usize,
    pub permits: usize,
}

impl Coordinator {
    /// Each sidecar needs its own `seed`, for the tokens of its leases and permits.
    pub fn new(seed: u64) -> Self {
        Self::with_policy(seed, Tuning::default(), Box::new(Adaptive::new(Tuning::default())))
    }

    pub fn with_policy(seed: u64, tuning: Tuning, policy: Box<dyn HoldPolicy>) -> Self {
        Self(Core {
            tuning,
            policy,
            reads: Default::default(),
            flights: Flights::new(),
            shapes: Default::default(),
            admission: Admission::new(seed, tuning),
            recent_fills: Default::default(),
            unfilled: Recent::new(tuning.memory),
            last_token: (seed >> 16) | (1 << 48),
            changed: Vec::new(),
        })
    }

    /// Sets the caps that all rules share. `is_automatic` is `max_fills = "auto"`.
    pub fn set_caps(&mut self, caps: Caps, is_automatic: bool) {
        self.0.admission.set_automatic(is_automatic);
        self.0.admission.set_caps(Scope::AllRules, caps);
    }

    /// A rule that keeps its name keeps what was learned about it.
    pub fn define(&mut self, name: &str, settings: Settings) -> RuleId {
        let rule = self.0.shapes.define(name, settings);
        self.0.admission.set_caps(Scope::Rule(rule), settings.caps);
        rule
    }

    pub fn shape_of(&mut self, rule: RuleId, key: &[u8], now: Instant) -> ShapeId {
        self.0.shapes.of_key(rule, key, now)
    }

    /// Counts a miss that the coordinator had no say in.
    pub fn book_unprotected(&mut self, shape: ShapeId) {
        self.0.shapes.book_nil(shape, Some(Reason::UnprotectedRead), Duration::ZERO);
    }

    pub fn handle(&mut self, event: Event, now: Instant, out: &mut Vec<Action>) {
        let before = self.0.flights.len();
        let cx = &mut Context { core: &mut self.0, unjudged: Vec::new(), now, out };
        take_in(cx, event);
        finish(cx);
        self.0.flights.trim(self.0.flights.len().saturating_sub(before) * 4, out);
        self.0.admission.flush(now, |scope, call, is_engaged| {
            out.extend(call.map(|call| Action::Budget { scope, call }));
            if let (Scope::Rule(rule), Some(is_engaged)) = (scope, is_engaged) {
                out.push(Action::Report(Report::Capped { rule, is_engaged }));
            }
        });
    }

    /// Says when the coordinator next needs an [`Event::Timeout`].
    pub fn next_timeout(&self) -> Option<Instant> {
        let Core { reads, flights, admission, .. } = &self.0;
        [reads.next_deadline(), flights.next_timeout(), admission.next_timeout()].into_iter().flatten().min()
    }

    /// Whether there is no miss to keep track of, so that hits and writes need not be reported.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.flights.len() == 0 && !self.0.unfilled.is_in_use()
    }

    /// Whether this subject has no miss to keep track of, so that its hits and writes need not be reported.
    #[inline]
    pub fn ignores(&self, subject: KeyId, now: Instant) -> bool {
        self.0.flights.get(subject).is_none() && !self.0.is_unfilled(subject, now)
    }

    /// Gives back the memory of notes that have all lapsed.
    pub fn sweep(&mut self, now: Instant) {
        self.0.unfilled.sweep(now);
        self.0.reads.sweep(now);
    }

    pub fn backlog(&self) -> Backlog {
        let Core { reads, flights, admission, .. } = &self.0;
        Backlog { reads: reads.len(), flights: flights.len(), permits: admission.in_flight() }
    }

    pub fn flight(&self, subject: KeyId) -> Option<FlightView> {
        let flight = self.0.flights.get(subject)?;
        Some(FlightView { is_leased: !matches!(flight.lease.state(), State::Free(_)), held: flight.held })
    }

    /// Whether a write of the subject on this connection would answer a miss.
    #[inline]
    pub fn expects_fill(&self, subject: KeyId, connection: u64, now: Instant) -> bool {
        self.0.flights.get(subject).is_some_and(|flight| {
            let is_recent = |nil: &lease::nils::Nil| now < nil.at + self.0.lease_length(flight, now);
            flight.lease.record().is_some()
                || flight.nils.newest_listed().is_some_and(is_recent)
                || flight.nils.on(connection).is_some_and(|nil| !nil.is_void)
        })
    }

    /// Whether a read on this connection must be reported as stale even if it finds a value. Its caller has
    /// been told nil in place of that value, and looks once more before it loads the row.
    #[inline]
    pub fn expects_second_look(&self, subject: KeyId, connection: u64) -> bool {
        let Core { flights, policy, .. } = &self.0;
        flights.get(subject).is_some_and(|it| it.has_value && it.awaits_second_look(connection, &**policy))
    }

    /// The read on this connection that was told nil under the lease that is now being filled.
    pub fn nil_on(&self, subject: KeyId, connection: u64) -> Option<Origin> {
        let flight = self.0.flights.get(subject).filter(|flight| flight.lease.record().is_some())?;
        let nil = flight.nils.on(connection).filter(|nil| nil.at >= flight.lease.started())?;
        Some(nil.origin)
    }

    /// How long a lease of this shape lasts, which is the longest that a fill is expected to take.
    pub fn lease_length(&self, shape: ShapeId) -> Duration {
        let (tuning, fills) = (&self.0.tuning, self.0.shapes.get(shape).fills);
        let learned =
            fills.plus_deviations(tuning.deviations).map(|late| (late * 2).max(tuning.shortest_lease));
        self.0.shapes.settings(shape).lease.or(learned).unwrap_or(tuning.shortest_lease)
    }

    /// The fill times of the rule's shapes, for other sidecars.
    pub fn shared_times(&self, rule: RuleId) -> impl Iterator<Item = (&[u8], SharedTimes)> {
        let shapes = self.rule(rule).iter().filter(|shape| shape.fills.typical().is_some());
        shapes.map(|shape| (&shape.name[..], shape.shared_times()))
    }

    pub fn rule(&self, rule: RuleId) -> &RuleShapes {
        self.0.shapes.rule(rule)
    }

    pub fn shape(&self, shape: ShapeId) -> &Shape {
        self.0.shapes.get(shape)
    }

    /// Whether a read that has missed this many `subjects` may do without leases. Under a cap it needs them,
    /// because its permit must last until its last key is written.
    pub fn may_skip_leases(&self, shape: ShapeId, subjects: usize, now: Instant) -> bool {
        self.shape(shape).seems_walked(subjects, now) && !self.0.admission.is_capped(shape.rule, now)
    }

    /// How long a read of this library may be held under the rule, once the fill time is known.
    pub fn patience(&self, rule: RuleId, library: Library, now: Instant) -> Duration {
        self.0
            .policy
            .patience(&self.rule(rule).settings, library, now)
            .unwrap_or(self.0.tuning.unknown_patience)
    }

    pub fn budget(&self, scope: Scope, now: Instant) -> BudgetView {
        self.0.admission.view(scope, now)
    }

    /// What `max_fills = "auto"` allows the rule now, across the fleet.
    pub fn automatic_cap(&self, rule: RuleId, now: Instant) -> Option<usize> {
        self.0.admission.automatic_limit(rule, now)
    }

    /// Whether most recent fills of all rules took longer than the limit.
    pub fn are_fills_slower_than(&self, limit: Duration, now: Instant) -> bool {
        self.0.recent_fills.are_slower_than(limit, now)
    }
}

/// How long a sidecar that has seen no hang-up would hold a read of this library under the rule.
pub fn first_patience(rule: &Rule, library: Library) -> Duration {
    let tuning = Tuning::default();
    patience_under(&rule.into(), library.timeout(), &tuning).unwrap_or(tuning.unknown_patience)
}

fn take_in(cx: &mut Context, event: Event) {
    let (now, core) = (cx.now, &mut *cx.core);
    match event {
        Event::Missed { read, reader, misses } => {
            core.reads.begin(read, reader);
            decide::missed(cx, read, &misses);
        }
        Event::Reread { read, misses } => {
            if core.reads.get(read).is_some_and(|read| read.is_rereading) {
                decide::missed(cx, read, &misses);
            }
        }
        Event::Cancelled { read, why } => decide::cancel(cx, read, why),
        Event::Stalled { read, since } => {
            if let Some(stalled) = core.reads.touch(read).filter(|read| read.stalled_since.is_none()) {
                stalled.stalled_since = Some(since);
                cx.unjudged.push(read);
            }
        }
        Event::Observed { subject, version, record, value } => {
            follow::observed(cx, subject, version, record, value)
        }
        Event::Hit { subject } => {
            core.unfilled.take(subject, now);
            follow::appeared(cx, subject, false);
        }
        Event::Wrote { subject, connection, sent, effect } => {
            follow::wrote(cx, subject, connection, sent, effect)
        }
        Event::Flushed { db, sent } => {
            let is_flushed =
                |it: &KeyId| core.flights.get(*it).is_some_and(|it| db.is_none_or(|db| db == it.db));
            let subjects: Vec<_> = core.flights.subjects().filter(is_flushed).collect();
            subjects.into_iter().for_each(|subject| follow::void(cx, subject, Ending::Flushed, sent));
        }
        Event::Learned { rule, shapes } => {
            shapes
                .iter()
                .for_each(|(name, times)| core.shapes.rule_mut(rule).adopt(name, *times, &core.tuning));
        }
        Event::Budget { scope, reply } => core.admission.take_reply(scope, reply, now),
        Event::LoadWanted { load, miss, length } => begin_load(cx, load, miss, length),
        Event::LoadEnded { load, subject, record, took } => {
            core.admission.hand_back(load, now);
            took.into_iter().for_each(|took| core.recent_fills.record(took, now));
            if core.flights.get(subject).is_some_and(|flight| flight.lease.record() == Some(record)) {
                follow::end(cx, subject, if took.is_some() { Ending::Filled } else { Ending::Released }, now);
            }
        }
        Event::Reconfigured => cx.unjudged = core.reads.ids(),
        Event::Timeout => {
            core.admission.expire(&mut core.shapes, now);
            while let Some(subject) = core.flights.pop_due(now) {
                core.flights.touch(subject);
            }
            cx.unjudged.extend(std::iter::from_fn(|| core.reads.pop_due(now)));
        }
    }
}

/// A load is a query like any fill, and needs a permit and a lease like one. It does not queue, because
/// the loader tries again by itself.
fn begin_load(cx: &mut Context, load: ReadId, miss: Miss, length: Duration) {
    let (now, rule) = (cx.now, miss.shape.rule);
    let is_free = matches!(cx.core.flights.join(&miss, now).lease.state(), State::Free(_));
    let priority = cx.core.shapes.rule(rule).settings.priority;
    let request =
        Request { rules: [rule].into(), priority, arrived: now, time: miss.time, length, is_exempt: false };
    if is_free
        && cx.core.admission.take_now(load, request, now)
        && let Some((terms, flight)) = cx.terms(load, miss.subject).zip(cx.core.flights.touch(miss.subject))
    {
        let record = flight.lease.assume(lease::LeaseTerms { length, ..terms }, true, now);
        flight.holder = None;
        cx.core.changed.push(miss.subject);
        cx.out.push(Action::Load { record });
    } else {
        cx.core.admission.hand_back(load, now);
    }
}

/// Works through the consequences of an event. Each one can mark further reads and flights for another
/// look, so this goes on until none is marked.
fn finish(cx: &mut Context) {
    let (now, most_steps) = (cx.now, 1000 * (10 + cx.core.reads.len() + cx.core.flights.len()));
    for step in 0.. {
        debug_assert!(step < most_steps, "the coordinator is going round in circles");
        if let Some(subject) = cx.core.changed.pop() {
            while cx.core.changed.pop_if(|other| *other == subject).is_some() {}
            reconsider_waiters(cx, subject);
        } else if !cx.unjudged.is_empty() {
            std::mem::take(&mut cx.unjudged).into_iter().for_each(|read| decide::consider_all(cx, read));
        } else if decide::settle_next(cx) {
        } else if let Some(read) = cx.core.admission.next_admitted(now) {
            decide::consider_all(cx, read);
        } else if let Some(subject) = cx.core.flights.next_touched() {
            let wanted = follow::review(cx, subject);
            let Core { flights, shapes, .. } = &mut *cx.core;
            let fill_time = flights.get(subject).and_then(|flight| shapes.get(flight.shape).fills.typical());
            flights.schedule(subject, wanted, fill_time, now, cx.out);
        } else {
            return;
        }
    }
}

/// A free lease goes to the waiter that has lost the least time. If it has to queue, though, the oldest
/// waiter's place in the queue serves them all best.
fn reconsider_waiters(cx: &mut Context, subject: KeyId) {
    let Some(waiters) = cx.core.flights.touch(subject).map(|flight| flight.waiters.clone()) else {
        return;
    };
    let core = &*cx.core;
    let is_open = |it: &&flight::Flight| {
        matches!(it.lease.state(), State::Free(_))
            && core.admission.view(Scope::Rule(it.shape.rule), cx.now).queued == 0
    };
    let first = core.flights.get(subject).filter(is_open).and_then(|it| core.newest_waiter(it, |_, _| true));
    first.into_iter().chain(waiters).for_each(|(read, index)| decide::consider(cx, read, index));
}
