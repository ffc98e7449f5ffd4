//! A subject that has been missed: its lease, the reads that wait for it, and the nils it has cost.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{
    event::{Action, Miss},
    ids::{ReadId, ShapeId},
    lease::{
        Lease, State,
        nils::{Nil, Nils},
    },
    policy::{HoldPolicy, Waiter},
};
use crate::protect::recent::{KeyId, KeyMap};

/// Past this, the oldest flights that no read is part of are forgotten.
const MAX_FLIGHTS: usize = 16_384;
/// Long names take memory too, so each this many bytes of a name count as one more flight.
const NAME_BYTES_PER_FLIGHT: usize = 256;
/// How often Redis is asked whether an awaited fill has come. The pauses grow with the fill's age.
const POLL: Duration = Duration::from_millis(10);
/// How often to poll for a fill that should be over well within `POLL`.
const QUICK_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(40);
/// While its reads queue for a permit, nobody is known to be filling the subject.
const QUEUED_POLL: Duration = Duration::from_millis(150);
/// The longest pause grows by this for each flight that is polled, so that many cost Redis little.
const POLL_PER_FLIGHT: Duration = Duration::from_millis(1);

pub struct Flight {
    pub subject: KeyId,
    pub db: u32,
    pub shape: ShapeId,
    pub lease: Lease,
    pub nils: Nils,
    /// The reads that still need something of the subject, each with the index of its miss.
    pub waiters: BTreeMap<ReadId, usize>,
    /// How many of the waiters are held.
    pub held: usize,
    /// How many unanswered reads have missed the subject, whether or not they still wait for it.
    pub readers: usize,
    /// The read that won the lease here, and its connection and batch.
    pub holder: Option<(ReadId, u64, u64)>,
    /// The one waiter that is getting a permit on behalf of all, and the role that it is to have.
    pub candidate: Option<(ReadId, Role)>,
    /// Whether the subject has a value, which the lease's fill is to overwrite.
    pub has_value: bool,
    /// Whether a connection that got a nil under this lease has read again and been told nil, at once or after a hold.
    pub was_repeated: bool,
    /// Whether the fill has been seen in Redis ahead of the reply to its write, which is then no duplicate.
    pub awaits_own_write: bool,
    /// Whether a read has been told nil since the last fill. An `EXISTS` that follows must agree with that.
    pub has_told_a_read_nil: bool,
    /// The waiter that was told nil so that it would load the row again.
    pub reloader: Option<Waiter>,
    /// When a poll was sent that has not been answered.
    pub polled: Option<Instant>,
    next_poll: Option<Instant>,
    wakes: Option<Instant>,
    weight: usize,
    serial: u64,
    is_touched: bool,
}

/// Why one read is chosen to run the query for a flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It takes the lease.
    Leader,
    /// It is told nil under a lease that is late, in case nobody is filling.
    Probe,
    /// It loads the row again, after a fill that may have missed a change.
    Reloader,
}

impl Flight {
    /// A new waiter must soon learn of a delete that came before it.
    pub fn poll_soon(&mut self, now: Instant) {
        self.next_poll = self.next_poll.map(|at| at.min(now + POLL / 2));
    }

    /// Whether this connection has the lease's latest nil, and its caller is expected to read once more.
    pub fn awaits_second_look(&self, connection: u64, policy: &dyn HoldPolicy) -> bool {
        let is_its_own = |nil: &Nil| nil.origin.connection == connection && !nil.is_void;
        !self.was_repeated
            && matches!(self.lease.state(), State::Ours { .. })
            && self.nils.newest_listed().is_some_and(is_its_own)
            && policy.reads_twice(self.shape)
    }

    fn needs_polling(&self) -> bool {
        !self.waiters.is_empty() && self.lease.claimant().is_none()
    }
}

pub struct Flights {
    table: KeyMap<Box<Flight>>,
    by_age: BTreeMap<u64, KeyId>,
    timers: BTreeSet<(Instant, KeyId)>,
    touched: Vec<KeyId>,
    weight: usize,
    serial: u64,
    /// How many flights are being polled.
    watched: u32,
    /// Polls fall on a grid, so that they travel together.
    grid: Option<Instant>,
}

impl Flights {
    pub fn new() -> Self {
        Self {
            table: KeyMap::default(),
            by_age: BTreeMap::new(),
            timers: BTreeSet::new(),
            touched: Vec::new(),
            weight: 0,
            serial: 0,
            watched: 0,
            grid: None,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    #[inline]
    pub fn get(&self, subject: KeyId) -> Option<&Flight> {
        self.table.get(&subject).map(Box::as_ref)
    }

    /// Lends a flight to be changed, and marks it to be rescheduled before the event is over.
    pub fn touch(&mut self, subject: KeyId) -> Option<&mut Flight> {
        let flight = self.table.get_mut(&subject)?;
        if !std::mem::replace(&mut flight.is_touched, true) {
            self.touched.push(subject);
        }
        Some(flight)
    }

    /// Lends a flight for a change that does not affect its timers.
    pub fn get_mut(&mut self, subject: KeyId) -> Option<&mut Flight> {
        self.table.get_mut(&subject).map(Box::as_mut)
    }

    pub fn next_touched(&mut self) -> Option<KeyId> {
        let subject = std::iter::from_fn(|| self.touched.pop()).find(|it| self.table.contains_key(it))?;
        self.table.get_mut(&subject)?.is_touched = false;
        Some(subject)
    }

    /// Lists the subjects, the oldest flight first.
    pub fn subjects(&self) -> impl Iterator<Item = KeyId> {
        self.by_age.values().copied()
    }

    pub fn join(&mut self, miss: &Miss, now: Instant) -> &mut Flight {
        let flight = self.table.entry(miss.subject).or_insert_with(|| {
            self.serial += 1;
            let weight = 1 + miss.name_len / NAME_BYTES_PER_FLIGHT;
            self.weight += weight;
            self.by_age.insert(self.serial, miss.subject);
            Box::new(Flight {
                subject: miss.subject,
                db: miss.db,
                shape: miss.shape,
                // No reply that was meant for an earlier flight of the subject may fit this one.
                lease: Lease::new(miss.subject, self.serial << 24, miss.time, now),
                nils: Nils::default(),
                waiters: BTreeMap::new(),
                held: 0,
                readers: 0,
                holder: None,
                has_value: false,
                candidate: None,
                was_repeated: false,
                awaits_own_write: false,
                has_told_a_read_nil: false,
                reloader: None,
                polled: None,
                next_poll: None,
                wakes: None,
                weight,
                serial: self.serial,
                is_touched: false,
            })
        });
        if !std::mem::replace(&mut flight.is_touched, true) {
            self.touched.push(miss.subject);
        }
        flight.shape = miss.shape;
        flight.lease.set_time(miss.time, now);
        flight
    }

    /// Polls if that is due, and wakes the flight for its next poll or at `wanted`, whichever is first.
    /// `fill_time` is its shape's.
    pub fn schedule(
        &mut self,
        subject: KeyId,
        wanted: Option<Instant>,
        fill_time: Option<Duration>,
        now: Instant,
        out: &mut Vec<Action>,
    ) {
        let Some(flight) = self.table.get_mut(&subject) else { return };
        let due = flight.next_poll.take();
        self.watched -= u32::from(due.is_some());
        if flight.needs_polling() {
            let grid = *self.grid.get_or_insert(now);
            let age = now - flight.lease.started();
            let is_quick = age < POLL * 2 && fill_time.is_some_and(|it| it < POLL * 2);
            let step = if is_quick { QUICK_POLL } else { POLL };
            let on_grid = |at: Instant| {
                grid + step * (at - grid).as_nanos().div_ceil(step.as_nanos()).min(u32::MAX.into()) as u32
            };
            let is_due = due.is_some_and(|due| on_grid(due) <= now);
            if is_due && flight.polled.is_none() {
                flight.polled = Some(now);
                out.push(Action::Poll { subject, version: flight.lease.version() });
            }
            let pause = match flight.lease.state() {
                State::Free(_) => QUEUED_POLL,
                _ => (step / 2 + age / 8).min(SLOWEST_POLL - POLL + POLL_PER_FLIGHT * self.watched),
            };
            let next = due.filter(|_| !is_due).unwrap_or(now + if is_due { pause } else { step / 2 });
            flight.next_poll = Some(on_grid(next));
            self.watched += 1;
        } else if self.watched == 0 {
            self.grid = None;
        }
        let wakes = wanted.into_iter().chain(flight.next_poll).min();
        let is_needed = flight.readers > 0 || !matches!(flight.lease.state(), State::Free(_));
        if wakes.is_none() && !is_needed && !flight.is_touched {
            return self.forget(subject, out);
        }
        if flight.wakes != wakes {
            if let Some(before) = std::mem::replace(&mut flight.wakes, wakes) {
                self.timers.remove(&(before, subject));
            }
            self.timers.extend(wakes.map(|at| (at, subject)));
        }
    }

    fn forget(&mut self, subject: KeyId, out: &mut Vec<Action>) {
        let Some(flight) = self.table.remove(&subject) else { return };
        if let Some(wakes) = flight.wakes {
            self.timers.remove(&(wakes, subject));
        }
        self.by_age.remove(&flight.serial);
        self.weight -= flight.weight;
        if self.table.is_empty() {
            self.table.shrink_to(64);
        }
        out.push(Action::Forget { subject });
    }

    /// Forgets idle flights while there are too many. It looks at no more than `budget` of them, so that a
    /// table full of busy flights is not searched again for each new one.
    pub fn trim(&mut self, mut budget: usize, out: &mut Vec<Action>) {
        while self.weight > MAX_FLIGHTS && budget > 0 {
            budget -= 1;
            let Some((_, subject)) = self.by_age.pop_first() else { return };
            match self.table.get_mut(&subject) {
                Some(flight) if flight.readers > 0 || flight.lease.claimant().is_some() => {
                    self.serial += 1;
                    flight.serial = self.serial;
                    self.by_age.insert(self.serial, subject);
                }
                _ => self.forget(subject, out),
            }
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<KeyId> {
        self.next_timeout().filter(|at| *at <= now)?;
        let (_, subject) = self.timers.pop_first()?;
        self.table.get_mut(&subject)?.wakes = None;
        Some(subject)
    }
}
