//! Shows commands and their replies to the samples that are being taken.

use std::{
    cell::{Cell, RefCell},
    time::Instant,
};

use super::{Cache, Context};
use crate::{
    advice::{Exchange, RuleNote, Sample, Sampler},
    command::Command,
};

const MAX_CONCURRENT: usize = 4;

#[derive(Default)]
pub(super) struct Samplers {
    is_any_on: Cell<bool>,
    running: RefCell<[Option<Box<Sampler>>; MAX_CONCURRENT]>,
}

/// Sampling goes on until this is finished or dropped.
pub struct Sampling<'a> {
    cache: &'a Cache,
    index: usize,
}

impl Cache {
    /// `None` if too many samples are being taken already.
    pub fn start_sampling(&self, now: Instant) -> Option<Sampling<'_>> {
        let mut running = self.samplers.running.borrow_mut();
        let index = running.iter().position(Option::is_none)?;
        running[index] = Some(Sampler::new(now).into());
        self.samplers.is_any_on.set(true);
        Some(Sampling { cache: self, index })
    }

    /// `reply` is what the client gets.
    #[inline]
    pub fn sample<'a>(&self, command: &Command, reply: impl FnOnce() -> &'a [u8], context: &Context) {
        if self.samplers.is_any_on.get() {
            self.show_to_samplers(command, reply(), context);
        }
    }

    #[inline]
    pub fn is_sampling(&self) -> bool {
        self.samplers.is_any_on.get()
    }

    #[cold]
    fn show_to_samplers(&self, command: &Command, reply: &[u8], context: &Context) {
        let Context { db, connection, now, .. } = *context;
        let exchange = Exchange { command, reply, db, connection, now };
        for sampler in self.samplers.running.borrow_mut().iter_mut().flatten() {
            sampler.observe(&exchange, &self.rules().set, |key| self.key_id(db, key));
        }
    }
}

impl Sampling<'_> {
    pub fn finish(self, now: Instant) -> Sample {
        let sampler = self.cache.samplers.running.borrow_mut()[self.index].take();
        let rules = self.cache.rules();
        let notes = rules.iter().map(|rule| RuleNote {
            name: rule.name.clone(),
            slowest_fill_ms: rule.state.slowest_fill.get().get().map(|took| took.as_millis() as u64),
        });
        Sample { rules: notes.collect(), ..sampler.map(|sampler| sampler.finish(now)).unwrap_or_default() }
    }
}

impl Drop for Sampling<'_> {
    fn drop(&mut self) {
        let mut running = self.cache.samplers.running.borrow_mut();
        running[self.index] = None;
        self.cache.samplers.is_any_on.set(running.iter().any(Option::is_some));
    }
}
