//! What the cache notes for operators as it works. No reply depends on it.

use std::{
    cell::RefCell,
    hash::BuildHasher,
    time::{Duration, Instant},
};

use super::{
    Cache, Flight,
    lookup::{Found, Item},
};
use crate::{
    protect::{recent::KeyId, shape::shape_of, ttl::Roll, words::Words},
    stats::{Name, Popular, Sampler, SlowFills, Subject},
};

#[derive(Default)]
pub struct Telemetry {
    pub keys: RefCell<Popular>,
    pub shapes: RefCell<Popular>,
    pub slow_fills: RefCell<SlowFills>,
    sampler: Sampler,
    scratch: RefCell<Vec<u8>>,
}

impl Telemetry {
    pub fn end_second(&self, now: Instant) {
        self.sampler.end_second();
        self.keys.borrow_mut().end_second();
        self.shapes.borrow_mut().end_second();
        self.slow_fills.borrow_mut().sweep(now);
    }
}

impl Cache {
    /// Called for each key that a `GET` or `MGET` answers, protected or not.
    #[inline]
    pub(super) fn see_read(&self, item: &Item, db: u32) {
        if self.telemetry.sampler.is_due() {
            self.sample_read(item, db);
        }
    }

    #[cold]
    fn sample_read(&self, item: &Item, db: u32) {
        let (telemetry, key) = (&self.telemetry, item.key);
        let reads = telemetry.sampler.take(Roll(rand::random()));
        let key_start = Name::new(key);
        // The name of a session's key is enough to take the session over.
        if item.rule.is_none() && !Words::found_in(key_start.as_bytes()).is_empty() {
            return;
        }
        let subject = |name| Subject { name, db, rule: item.rule.map(|rule| rule.rule.clone()) };
        let is_miss = matches!(item.found, Found::Nothing);
        telemetry.keys.borrow_mut().add(self.key_id(db, key), subject(key_start), reads, is_miss);
        let shape = &mut *telemetry.scratch.borrow_mut();
        shape_of(key, shape);
        let id = KeyId(self.hasher.hash_one((item.rule.map(|rule| &rule.name), &shape)));
        telemetry.shapes.borrow_mut().add(id, subject(Name::new(shape)), reads, is_miss);
    }

    pub(super) fn see_fill(&self, flight: &Flight, took: Duration, now: Instant) {
        flight.rule.state.fill_times.record(took);
        self.telemetry.slow_fills.borrow_mut().offer(took, now, || Subject {
            name: Name::new(&flight.key),
            db: flight.identity.db,
            rule: Some(flight.rule.rule.clone()),
        });
    }
}
