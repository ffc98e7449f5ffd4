//! Decides everything about a miss: who is told nil, who waits, and for how long.
//!
//! The coordinator is told of each [`Event`] with the time, and answers with [`Action`]s. It holds ids,
//! never values. `lease` has a lease's states, `policy` says whether waiting pays, and `cap` rations nils.
//! `verdict`, `permit` and `decide` take a read to its answer, and `follow` takes a flight to its fill.

mod account;
mod cap;
mod decide;
mod event;
mod fill_times;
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
mod turn;
mod verdict;

use std::time::{Duration, Instant};

pub use account::{Account, Reason};
pub use cap::{BudgetCall, BudgetReply, BudgetSync, BudgetSynced, BudgetView, Scope, Wanted};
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
    flight::Flights,
    lease::State,
    policy::{Adaptive, HoldPolicy, patience_under},
    turn::{Parts, Turn},
};
use super::{
    recent::{KeyId, Recent},
    rules::{Caps, Rule},
};

pub struct Coordinator(Parts);

/// What an operator sees of a subject's flight.
#[derive(Clone, Copy, Debug)]
pub struct FlightView {
    pub is_leased: bool,
    pub held: usize,
}

impl Coordinator {
    /// Each sidecar needs another `seed`, for the tokens of its leases and permits.
    pub fn new(seed: u64) -> Self {
        Self::with_policy(seed, Tuning::default(), Box::new(Adaptive::new(Tuning::default())))
    }

    pub fn with_policy(seed: u64, tuning: Tuning, policy: Box<dyn HoldPolicy>) -> Self {
        Self(Parts {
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
        let turn = &mut Turn { parts: &mut self.0, unjudged: Vec::new(), now, out };
        take_in(turn, event);
        finish(turn);
        self.0.flights.trim(self.0.flights.len().saturating_sub(before) * 4, out);
        self.0.admission.flush(now, |scope, call, is_engaged| {
            out.extend(call.map(|call| Action::Budget { scope, call }));
            if let (Scope::Rule(rule), Some(is_engaged)) = (scope, is_engaged) {
                out.push(Action::Report(Report::Capped { rule, is_engaged }));
            }
        });
    }

    /// When the coordinator wants an [`Event::Timeout`].
    pub fn next_timeout(&self) -> Option<Instant> {
        let Parts { reads, flights, admission, .. } = &self.0;
        [reads.next_deadline(), flights.next_timeout(), admission.next_timeout()].into_iter().flatten().min()
    }

    /// Whether no hit or write needs to be reported.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.flights.len() == 0 && !self.0.unfilled.is_in_use()
    }

    /// Whether no hit or write of this subject needs to be reported.
    #[inline]
    pub fn ignores(&self, subject: KeyId, now: Instant) -> bool {
        self.0.flights.get(subject).is_none() && !self.0.is_unfilled(subject, now)
    }

    /// Gives back the memory of notes that have all lapsed.
    pub fn sweep(&mut self, now: Instant) {
        self.0.unfilled.sweep(now);
        self.0.reads.sweep(now);
    }

    /// How many reads, flights and permits there are.
    pub fn load(&self) -> [usize; 3] {
        [self.0.reads.len(), self.0.flights.len(), self.0.admission.in_flight()]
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

fn take_in(turn: &mut Turn, event: Event) {
    let (now, parts) = (turn.now, &mut *turn.parts);
    match event {
        Event::Missed { read, reader, misses } => {
            parts.reads.begin(read, reader);
            decide::missed(turn, read, &misses);
        }
        Event::Reread { read, misses } => {
            if parts.reads.get(read).is_some_and(|read| read.is_rereading) {
                decide::missed(turn, read, &misses);
            }
        }
        Event::Cancelled { read, why } => decide::cancel(turn, read, why),
        Event::Stalled { read, since } => {
            if let Some(stalled) = parts.reads.touch(read).filter(|read| read.stalled_since.is_none()) {
                stalled.stalled_since = Some(since);
                turn.unjudged.push(read);
            }
        }
        Event::Observed { subject, version, record, value } => {
            follow::observed(turn, subject, version, record, value)
        }
        Event::Hit { subject } => {
            parts.unfilled.take(subject, now);
            follow::appeared(turn, subject, false);
        }
        Event::Wrote { subject, connection, sent, effect } => {
            follow::wrote(turn, subject, connection, sent, effect)
        }
        Event::Flushed { db, sent } => {
            let is_flushed =
                |it: &KeyId| parts.flights.get(*it).is_some_and(|it| db.is_none_or(|db| db == it.db));
            let subjects: Vec<_> = parts.flights.subjects().filter(is_flushed).collect();
            subjects.into_iter().for_each(|subject| follow::void(turn, subject, Ending::Flushed, sent));
        }
        Event::Learned { rule, shapes } => {
            shapes
                .iter()
                .for_each(|(name, times)| parts.shapes.rule_mut(rule).adopt(name, *times, &parts.tuning));
        }
        Event::Budget { scope, reply } => parts.admission.take_reply(scope, reply, now),
        Event::LoadWanted { load, miss, length } => begin_load(turn, load, miss, length),
        Event::LoadEnded { load, subject, record, took } => {
            parts.admission.hand_back(load, now);
            took.into_iter().for_each(|took| parts.recent_fills.record(took, now));
            if parts.flights.get(subject).is_some_and(|flight| flight.lease.record() == Some(record)) {
                follow::end(
                    turn,
                    subject,
                    if took.is_some() { Ending::Filled } else { Ending::Released },
                    now,
                );
            }
        }
        Event::Reconfigured => turn.unjudged = parts.reads.ids(),
        Event::Timeout => {
            parts.admission.expire(&mut parts.shapes, now);
            while let Some(subject) = parts.flights.pop_due(now) {
                parts.flights.touch(subject);
            }
            turn.unjudged.extend(std::iter::from_fn(|| parts.reads.pop_due(now)));
        }
    }
}

/// A load is a query like any fill, and needs a permit and a lease like one. It does not queue, because
/// the loader tries again by itself.
fn begin_load(turn: &mut Turn, load: ReadId, miss: Miss, length: Duration) {
    let (now, rule) = (turn.now, miss.shape.rule);
    let is_free = matches!(turn.parts.flights.join(&miss, now).lease.state(), State::Free(_));
    let priority = turn.parts.shapes.rule(rule).settings.priority;
    let request =
        Request { rules: [rule].into(), priority, arrived: now, time: miss.time, length, is_exempt: false };
    if is_free
        && turn.parts.admission.take_now(load, request, now)
        && let Some((terms, flight)) =
            turn.terms(load, miss.subject).zip(turn.parts.flights.touch(miss.subject))
    {
        let record = flight.lease.assume(lease::Terms { length, ..terms }, true, now);
        flight.holder = None;
        turn.parts.changed.push(miss.subject);
        turn.out.push(Action::Load { load, subject: miss.subject, record });
    } else {
        turn.parts.admission.hand_back(load, now);
    }
}

/// Works until nothing follows from the event any more.
fn finish(turn: &mut Turn) {
    let (now, most_steps) = (turn.now, 1000 * (10 + turn.parts.reads.len() + turn.parts.flights.len()));
    for step in 0.. {
        debug_assert!(step < most_steps, "the coordinator is going round in circles");
        if let Some(subject) = turn.parts.changed.pop() {
            while turn.parts.changed.pop_if(|other| *other == subject).is_some() {}
            reconsider_waiters(turn, subject);
        } else if !turn.unjudged.is_empty() {
            std::mem::take(&mut turn.unjudged).into_iter().for_each(|read| decide::consider_all(turn, read));
        } else if decide::settle_next(turn) {
        } else if let Some(read) = turn.parts.admission.next_admitted(now) {
            decide::consider_all(turn, read);
        } else if let Some(subject) = turn.parts.flights.next_touched() {
            let wanted = follow::review(turn, subject);
            let Parts { flights, shapes, .. } = &mut *turn.parts;
            let fill_time = flights.get(subject).and_then(|flight| shapes.get(flight.shape).fills.typical());
            flights.schedule(subject, wanted, fill_time, now, turn.out);
        } else {
            return;
        }
    }
}

/// A free lease goes to the waiter that has lost the least time. If it has to queue, though, the oldest
/// waiter's place in the queue serves them all best.
fn reconsider_waiters(turn: &mut Turn, subject: KeyId) {
    let Some(waiters) = turn.parts.flights.touch(subject).map(|flight| flight.waiters.clone()) else {
        return;
    };
    let parts = &*turn.parts;
    let is_open = |it: &&flight::Flight| {
        matches!(it.lease.state(), State::Free(_))
            && parts.admission.view(Scope::Rule(it.shape.rule), turn.now).queued == 0
    };
    let first =
        parts.flights.get(subject).filter(is_open).and_then(|it| parts.newest_waiter(it, |_, _| true));
    first.into_iter().chain(waiters).for_each(|(read, index)| decide::consider(turn, read, index));
}
