//! Decides everything about a miss: who is told nil, who waits, and for how long.
//!
//! It is told of each [`Event`] with the time, and answers with [`Action`]s. It holds ids, never values.
//! `lease` has a lease's states, `hold` the policy, `decide` a read's way and `follow` a flight's.

mod admission;
mod congestion;
mod decide;
mod event;
mod fill_times;
mod flight;
mod follow;
mod hold;
mod knowledge;
mod lease;
mod lessons;
mod library;
mod nils;
mod patience;
mod reads;
mod record;
mod shapes;
mod turn;

use std::time::{Duration, Instant};

pub use event::*;
pub use follow::FENCE_MEMORY;
pub use lessons::{Figures, Topic};
pub use library::Library;
pub use nils::Fence;
pub use patience::Patience;
pub use record::{Record, Seen, VOID};
pub use shapes::{Account, Policy, RuleId, RuleShapes, Shape, ShapeId};

use self::{
    admission::{Admission, Request},
    flight::Flights,
    knowledge::Knowledge,
    lease::State,
    reads::Reads,
    turn::Turn,
};
use super::{recent::KeyId, rules::Caps};

pub struct Coordinator {
    reads: Reads,
    flights: Flights,
    known: Knowledge,
    admission: Admission,
    last_token: u64,
    changed: Vec<KeyId>,
    is_capped: bool,
}

/// What an operator sees of a subject's flight.
#[derive(Clone, Copy, Debug)]
pub struct FlightView {
    pub is_leased: bool,
    pub held: usize,
}

impl Coordinator {
    /// Each sidecar needs another `seed`, for the tokens of its leases.
    pub fn new(seed: u64) -> Self {
        Self {
            reads: Reads::default(),
            flights: Flights::new(),
            known: Knowledge::new(),
            admission: Admission::default(),
            last_token: (seed >> 16) | (1 << 48),
            changed: Vec::new(),
            is_capped: false,
        }
    }

    /// The caps that all rules share. `is_automatic` is `max_fills = "auto"`.
    pub fn set_caps(&mut self, caps: Caps, is_automatic: bool) {
        self.admission.set_caps(caps, is_automatic);
    }

    /// A rule that keeps its name keeps what was learned about it.
    pub fn define(&mut self, name: &str, policy: Policy) -> RuleId {
        let rule = self.known.shapes.define(name, policy);
        self.admission.set_rule_caps(rule, policy.caps);
        rule
    }

    pub fn shape_of(&mut self, rule: RuleId, key: &[u8], now: Instant) -> ShapeId {
        self.known.shapes.of_key(rule, key, now)
    }

    /// Counts a miss that it had no say in.
    pub fn book_unprotected(&mut self, shape: ShapeId) {
        self.known.shapes.book_nil(shape, Some(Reason::UnprotectedRead), Duration::ZERO);
    }

    pub fn handle(&mut self, event: Event, now: Instant, out: &mut Vec<Action>) {
        let Self { reads, flights, known, admission, last_token, changed, .. } = self;
        let before = flights.len();
        let turn = &mut Turn {
            reads,
            flights,
            known,
            admission,
            last_token,
            changed,
            doubtful: Vec::new(),
            now,
            out,
        };
        take_in(turn, event);
        finish(turn);
        turn.flights.trim(turn.flights.len().saturating_sub(before) * 4, turn.out);
        let limit = self.admission.automatic_limit(now);
        if std::mem::replace(&mut self.is_capped, limit.is_some()) != limit.is_some() {
            out.push(Action::Report(Report::Capped { at: limit }));
        }
    }

    /// When it wants an [`Event::Timeout`].
    pub fn next_timeout(&self) -> Option<Instant> {
        let timeouts =
            [self.reads.next_deadline(), self.flights.next_timeout(), self.admission.next_timeout()];
        timeouts.into_iter().flatten().min()
    }

    /// No hit or write needs to be reported.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.flights.len() == 0 && !self.known.has_missing()
    }

    /// The same, for one subject.
    #[inline]
    pub fn ignores(&self, subject: KeyId, now: Instant) -> bool {
        self.flights.get(subject).is_none() && !self.known.is_missing(subject, now)
    }

    /// Gives back the memory of notes that have all lapsed.
    pub fn sweep(&mut self, now: Instant) {
        self.known.sweep(now);
        self.reads.sweep(now);
    }

    /// How many reads, flights and permits there are.
    pub fn load(&self) -> [usize; 3] {
        [self.reads.len(), self.flights.len(), self.admission.in_flight()]
    }

    pub fn flight(&self, subject: KeyId) -> Option<FlightView> {
        let flight = self.flights.get(subject)?;
        Some(FlightView { is_leased: !matches!(flight.lease.state(), State::Free(_)), held: flight.held })
    }

    /// Whether a write of the subject on this connection would answer a miss.
    #[inline]
    pub fn expects_fill(&self, subject: KeyId, connection: u64, now: Instant) -> bool {
        self.flights.get(subject).is_some_and(|flight| {
            let is_recent = |given| now < given + self.known.lease_length(flight, now);
            flight.lease.record().is_some()
                || flight.nils.newest().is_some_and(is_recent)
                || flight.nils.on(connection).is_some_and(|nil| !nil.is_void)
        })
    }

    /// How long the fill under way has taken so far.
    pub fn fill_age(&self, subject: KeyId, now: Instant) -> Option<Duration> {
        let flight = self.flights.get(subject).filter(|flight| flight.lease.record().is_some())?;
        Some(now.saturating_duration_since(flight.lease.started()))
    }

    /// The read on this connection that was told nil under the lease that is now being filled.
    pub fn nil_on(&self, subject: KeyId, connection: u64) -> Option<Origin> {
        let flight = self.flights.get(subject).filter(|flight| flight.lease.record().is_some())?;
        let nil = flight.nils.on(connection).filter(|nil| nil.at >= flight.lease.started())?;
        Some(nil.origin)
    }

    /// What `fence` does with a write of the subject, and whether it comes too late to be a fill for sure.
    pub fn fence(&self, subject: KeyId, connection: u64, now: Instant) -> (Fence, bool) {
        self.flights.get(subject).map_or((Fence::NotAFill, false), |flight| {
            if flight.nils.may_be_abandoned_one(connection) {
                return (Fence::Drop, true);
            }
            let is_late = |given| now >= given + self.known.longest_fill(flight, now);
            (flight.nils.fence(), flight.nils.newest().is_none_or(is_late))
        })
    }

    pub fn note_closed(&mut self, connection: u64) {
        self.known.fenced_connections.remove(&connection);
    }

    pub fn lessons(&self, rule: RuleId, now: Instant) -> impl Iterator<Item = (Topic, Figures)> {
        lessons::of_rule(&self.known, rule, now)
    }

    pub fn rule(&self, rule: RuleId) -> &RuleShapes {
        self.known.shapes.rule(rule)
    }

    pub fn shape(&self, shape: ShapeId) -> &Shape {
        self.known.shapes.get(shape)
    }

    pub fn patience(&self, library: Library) -> &Patience {
        self.known.patience(library)
    }

    /// What `max_fills = "auto"` allows now.
    pub fn automatic_cap(&self, now: Instant) -> Option<usize> {
        self.admission.automatic_limit(now)
    }

    /// Whether most recent fills of all rules were.
    pub fn are_fills_slower_than(&self, limit: Duration, now: Instant) -> bool {
        self.known.pace.is_slower_than(limit, now)
    }
}

fn take_in(turn: &mut Turn, event: Event) {
    let now = turn.now;
    match event {
        Event::Missed { read, reader, misses } => {
            turn.reads.begin(read, reader);
            decide::missed(turn, read, &misses);
        }
        Event::Reread { read, misses } => {
            if turn.reads.get(read).is_some_and(|read| read.is_rereading) {
                decide::missed(turn, read, &misses);
            }
        }
        Event::Cancelled { read, why } => decide::cancel(turn, read, why),
        Event::Stalled { read, since } => {
            if let Some(stalled) = turn.reads.touch(read).filter(|read| read.stalled_since.is_none()) {
                stalled.stalled_since = Some(since);
                turn.doubtful.push(read);
            }
        }
        Event::Observed { subject, version, record, value } => {
            follow::observed(turn, subject, version, record, value)
        }
        Event::Hit { subject } => {
            turn.known.note_written(subject, now);
            follow::appeared(turn, subject, false);
        }
        Event::Wrote { subject, connection, sent, effect } => {
            follow::wrote(turn, subject, connection, sent, effect)
        }
        Event::Flushed { db, sent } => {
            let is_flushed =
                |it: &KeyId| turn.flights.get(*it).is_some_and(|it| db.is_none_or(|db| db == it.db));
            let subjects: Vec<_> = turn.flights.subjects().filter(is_flushed).collect();
            subjects.into_iter().for_each(|subject| follow::void(turn, subject, Ending::Flushed, sent));
        }
        Event::Learned { rule, lessons } => {
            lessons
                .iter()
                .for_each(|(topic, figures)| lessons::learn(turn.known, rule, topic, *figures, now));
            turn.doubtful.extend(Library::all().flat_map(|library| turn.known.patience(library).waiting()));
        }
        Event::LoadWanted { load, miss, length } => begin_load(turn, load, miss, length),
        Event::LoadEnded { load, subject, record, took } => {
            turn.admission.note_write(load, now);
            took.into_iter().for_each(|took| turn.known.pace.record(took, now));
            if turn.flights.get(subject).is_some_and(|flight| flight.lease.record() == Some(record)) {
                follow::end(
                    turn,
                    subject,
                    if took.is_some() { Ending::Filled } else { Ending::Released },
                    now,
                );
            }
        }
        Event::Timeout => {
            turn.admission.expire(now, |shape| turn.known.permit_length(shape, false));
            while let Some(subject) = turn.flights.pop_due(now) {
                turn.flights.touch(subject);
            }
            turn.doubtful.extend(std::iter::from_fn(|| turn.reads.pop_due(now)));
        }
    }
}

/// A load is a query like any fill, and needs a permit and a lease like one.
fn begin_load(turn: &mut Turn, load: ReadId, miss: Miss, length: Duration) {
    let (now, rule) = (turn.now, miss.shape.rule);
    let is_free = matches!(turn.flights.join(&miss, now).lease.state(), State::Free(_));
    let priority = turn.known.shapes.rule(rule).policy.priority;
    if is_free
        && turn.admission.try_take(load, &Request { rules: [rule].into(), priority, is_exempt: false }, now)
        && let Some((terms, flight)) = turn.terms(load, miss.subject).zip(turn.flights.touch(miss.subject))
    {
        turn.admission.spend(load, 1, miss.shape, length, now);
        let record = flight.lease.assume(lease::Terms { length, ..terms }, true, now);
        flight.holder = None;
        turn.changed.push(miss.subject);
        turn.out.push(Action::Load { load, subject: miss.subject, record });
    }
}

/// Works until nothing follows from the event any more.
fn finish(turn: &mut Turn) {
    let most_steps = 1000 * (10 + turn.reads.len() + turn.flights.len());
    for step in 0.. {
        debug_assert!(step < most_steps, "the coordinator is going round in circles");
        if let Some(subject) = turn.changed.pop() {
            while turn.changed.pop_if(|other| *other == subject).is_some() {}
            let waiters =
                turn.flights.touch(subject).map(|flight| flight.waiters.clone()).unwrap_or_default();
            waiters.into_iter().for_each(|(read, index)| decide::consider(turn, read, index));
        } else if !turn.doubtful.is_empty() {
            std::mem::take(&mut turn.doubtful).into_iter().for_each(|read| decide::consider_all(turn, read));
        } else if decide::settle_next(turn) {
        } else if let Some(read) = turn.admission.admit_next(turn.now) {
            decide::consider_all(turn, read);
        } else if let Some(subject) = turn.flights.next_touched() {
            let wanted = follow::review(turn, subject);
            let fill_time =
                turn.flights.get(subject).and_then(|it| turn.known.shapes.get(it.shape).fills.typical());
            turn.flights.schedule(subject, wanted, fill_time, turn.now, turn.out);
        } else {
            return;
        }
    }
}
