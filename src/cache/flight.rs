//! The keys that are being refilled, and the reads that wait for each.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::{Rc, Weak},
    time::Instant,
};

use tokio::sync::Notify;

use super::{ActiveRule, Read};
use crate::{
    protect::{
        lease::{self, Lease, Phase},
        recent::{KeyId, KeyMap},
        shape::SharedShape,
    },
    upstream::Identity,
};

/// A flight that nobody waits for may be forgotten once this many have begun after it.
const GENERATION: u64 = 8192;
/// A key counts as one more flight for each time it is this long.
const KEY_BYTES_PER_FLIGHT: usize = 256;

/// Readers on the winning connection come first, then the others as they arrived.
pub(super) type Place = (bool, u64);

pub struct Flight {
    pub id: KeyId,
    pub key: Box<[u8]>,
    pub rule: Rc<ActiveRule>,
    pub shape: SharedShape,
    /// The first reader's. Only the lease and the key's presence are read with it.
    pub identity: Rc<Identity>,
    pub lease: RefCell<Lease>,
    pub(super) claimed: Notify,
    /// Redis may hold a lease key that has to be removed.
    pub(super) has_lease_key: Cell<bool>,
    /// Redis has shown the lease key, which should be there until then.
    pub(super) recorded_until: Cell<Option<Instant>>,
    pub(super) last_checked: Cell<Instant>,
    pub(super) is_watched: Cell<bool>,
    pub(super) alone_since: Cell<Option<Instant>>,
    waiters: RefCell<BTreeMap<Place, Rc<Read>>>,
    /// Reads that queue for a permit, which a write of the key would spare them.
    queued: RefCell<Vec<Weak<Read>>>,
    next_ticket: Cell<u64>,
    serial: u64,
}

impl Flight {
    pub fn phase(&self) -> Phase {
        self.lease.borrow().phase
    }

    pub fn is_live(&self, now: Instant) -> bool {
        self.lease.borrow().is_live(now)
    }

    pub fn waiters(&self) -> usize {
        self.waiters.borrow().len()
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.lease.borrow_mut().phase = phase;
        self.wake_all();
        if phase == Phase::Ended {
            self.queued.take().iter().filter_map(Weak::upgrade).for_each(|read| read.wake());
        }
    }

    pub(super) fn wake_when_over(&self, read: &Rc<Read>) {
        self.queued.borrow_mut().push(Rc::downgrade(read));
    }

    pub(super) fn wake_all(&self) {
        self.claimed.notify_waiters();
        self.waiters.borrow().values().for_each(|read| read.wake());
    }

    pub(super) fn is_first(&self, place: Place) -> bool {
        self.waiters.borrow().first_key_value().is_some_and(|(first, _)| *first == place)
    }

    pub(super) fn seat(self: &Rc<Self>, read: &Rc<Read>, now: Instant) -> Seat {
        let is_on_winner =
            matches!(self.phase(), Phase::Won(winner) if winner.connection == read.origin.connection);
        let place = (!is_on_winner, self.next_ticket.replace(self.next_ticket.get() + 1));
        self.waiters.borrow_mut().insert(place, read.clone());
        self.alone_since.set((self.waiters() == 1).then_some(now));
        Seat { flight: self.clone(), place }
    }
}

pub(super) struct Seat {
    pub flight: Rc<Flight>,
    pub place: Place,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut waiters = self.flight.waiters.borrow_mut();
        waiters.remove(&self.place);
        self.flight.alone_since.set((waiters.len() == 1).then(Instant::now));
        // It may now be alone, or next in line.
        waiters.first_key_value().inspect(|(_, first)| first.wake());
    }
}

#[derive(Default)]
pub(super) struct Flights {
    table: RefCell<KeyMap<Rc<Flight>>>,
    serial: Cell<u64>,
    last_trim: Cell<u64>,
}

impl Flights {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.table.borrow().is_empty()
    }

    #[inline]
    pub fn get(&self, id: KeyId) -> Option<Rc<Flight>> {
        self.table.borrow().get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Rc<Flight>> {
        self.table.borrow().values().cloned().collect()
    }

    /// Whether a write of the key on this connection would answer a miss.
    #[inline]
    pub fn expect_fill(&self, id: KeyId, connection: u64, now: Instant) -> bool {
        self.table.borrow().get(&id).is_some_and(|flight| flight.lease.borrow().expects_fill(connection, now))
    }

    /// Replaces the key's last flight with one that is still to be claimed.
    pub fn begin(
        &self,
        id: KeyId,
        key: &[u8],
        rule: &Rc<ActiveRule>,
        identity: Rc<Identity>,
        now: Instant,
    ) -> Rc<Flight> {
        let before = self.get(id);
        before.as_ref().inspect(|before| note_if_unanswered(before, now));
        let shape = rule.shape(key, now);
        let mut lease = Lease::new(lease::lease_length(rule, &shape.borrow()), now);
        before.inspect(|before| lease.inherit(&before.lease.borrow()));
        let flight = Rc::new(Flight {
            id,
            key: key.into(),
            rule: rule.clone(),
            shape,
            identity,
            lease: lease.into(),
            claimed: Notify::new(),
            has_lease_key: Cell::new(false),
            recorded_until: Cell::new(None),
            last_checked: Cell::new(now),
            is_watched: Cell::new(false),
            alone_since: Cell::new(None),
            waiters: RefCell::default(),
            queued: RefCell::default(),
            next_ticket: Cell::new(0),
            serial: self.serial.replace(self.serial.get() + weight(key)),
        });
        self.make_room(now);
        self.table.borrow_mut().insert(id, flight.clone());
        flight
    }

    /// A flight that has been told a nil must be found by its fill, however long it queued.
    pub fn keep(&self, flight: &Rc<Flight>) {
        self.table.borrow_mut().entry(flight.id).or_insert_with(|| flight.clone());
    }

    /// Keeps it only while another write might still answer it.
    pub fn forget_if_settled(&self, flight: &Rc<Flight>) {
        let mut table = self.table.borrow_mut();
        if !flight.lease.borrow().is_owed()
            && table.get(&flight.id).is_some_and(|known| Rc::ptr_eq(known, flight))
        {
            table.remove(&flight.id);
        }
    }

    fn make_room(&self, now: Instant) {
        let (mut table, serial) = (self.table.borrow_mut(), self.serial.get());
        if serial < self.last_trim.get() + GENERATION {
            return;
        }
        self.last_trim.set(serial);
        if table.values().map(|flight| weight(&flight.key)).sum::<u64>() > GENERATION {
            table.retain(|_, flight| {
                note_if_unanswered(flight, now);
                flight.serial + GENERATION >= serial || flight.waiters() > 0
            });
        }
    }

    pub fn sweep(&self, now: Instant) {
        let mut table = self.table.borrow_mut();
        table.retain(|_, flight| {
            note_if_unanswered(flight, now);
            let lease = flight.lease.borrow();
            // A filler that outlasts its lease still shows how long the next one should be.
            now < lease.lapses || lease.is_unfilled() && now < lease.lapses + lease::LONGEST
        });
        if table.is_empty() {
            table.shrink_to(64);
        }
    }
}

fn weight(key: &[u8]) -> u64 {
    1 + (key.len() / KEY_BYTES_PER_FLIGHT) as u64
}

fn note_if_unanswered(flight: &Flight, now: Instant) {
    let mut lease = flight.lease.borrow_mut();
    if now >= lease.lapses && lease.is_unanswered() {
        lease.phase = Phase::Ended;
        flight.rule.counters().leases_unfilled.add_one();
        flight.shape.borrow_mut().double_checks = true;
    }
}
