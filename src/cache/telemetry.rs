//! What the cache notes for operators as it works. No reply depends on it.

use std::{
    cell::RefCell,
    hash::BuildHasher,
    rc::Rc,
    time::{Duration, Instant},
};

use super::rules::ActiveRule;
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
    hasher: foldhash::quality::RandomState,
    scratch: RefCell<Vec<u8>>,
}

impl Telemetry {
    pub fn end_second(&self, now: Instant) {
        self.sampler.end_second();
        self.keys.borrow_mut().end_second();
        self.shapes.borrow_mut().end_second();
        self.slow_fills.borrow_mut().sweep(now);
    }

    /// Called for each key that a `GET` or `MGET` answers, protected or not.
    #[inline]
    pub(super) fn see_read(&self, db: u32, key: &[u8], rule: Option<&Rc<ActiveRule>>, is_miss: bool) {
        if self.sampler.is_due() {
            self.sample_read(db, key, rule, is_miss);
        }
    }

    #[cold]
    fn sample_read(&self, db: u32, key: &[u8], rule: Option<&Rc<ActiveRule>>, is_miss: bool) {
        let (reads, key_start) = (self.sampler.take(Roll(rand::random())), Name::new(key));
        // The name of a session's key is enough to take the session over.
        if rule.is_none() && !Words::found_in(key_start.as_bytes()).is_empty() {
            return;
        }
        let subject = |name| Subject { name, db, rule: rule.map(|rule| rule.rule.clone()) };
        self.keys.borrow_mut().add(
            KeyId(self.hasher.hash_one((db, key))),
            subject(key_start),
            reads,
            is_miss,
        );
        let shape = &mut *self.scratch.borrow_mut();
        shape_of(key, shape);
        let id = KeyId(self.hasher.hash_one((rule.map(|rule| &rule.name), &shape)));
        self.shapes.borrow_mut().add(id, subject(Name::new(shape)), reads, is_miss);
    }

    pub(super) fn see_fill(&self, db: u32, key: &[u8], rule: &ActiveRule, took: Duration, now: Instant) {
        let subject = || Subject { name: Name::new(key), db, rule: Some(rule.rule.clone()) };
        self.slow_fills.borrow_mut().offer(took, now, subject);
    }
}
