//! Shows commands and their replies to the samples that are being taken.

use std::{
    cell::{Cell, RefCell},
    hash::BuildHasher,
    time::Instant,
};

use super::{
    context::{Context, TxState},
    rules::ActiveRules,
};
use crate::{
    advice::{Exchange, RuleNote, Sample, Sampler},
    command::Command,
    protect::{
        coordinator::{Coordinator, Library, Reason},
        recent::KeyId,
    },
    stats::Tally,
};

const MAX_CONCURRENT: usize = 4;

#[derive(Default)]
pub struct Samplers {
    hasher: foldhash::quality::RandomState,
    is_any_on: Cell<bool>,
    running: RefCell<[Option<Box<Sampler>>; MAX_CONCURRENT]>,
}

/// Sampling goes on until this is finished or dropped.
pub struct Sampling<'a> {
    all: &'a Samplers,
    index: usize,
}

impl Samplers {
    /// Begins a sample, unless too many are being taken already.
    pub fn start(&self, now: Instant) -> Option<Sampling<'_>> {
        let mut running = self.running.borrow_mut();
        let index = running.iter().position(Option::is_none)?;
        running[index] = Some(Sampler::new(now).into());
        self.is_any_on.set(true);
        Some(Sampling { all: self, index })
    }

    #[inline]
    pub fn is_any_on(&self) -> bool {
        self.is_any_on.get()
    }

    /// Shows every running sample the command, with the reply that its client gets.
    #[cold]
    pub fn observe(
        &self,
        rules: &ActiveRules,
        command: &Command,
        reply: &[u8],
        context: &Context,
        library: Library,
    ) {
        let Context { db, connection, tx_state, is_repeatable, now, .. } = *context;
        let exchange = Exchange {
            command,
            reply,
            db,
            connection,
            library,
            may_be_held: tx_state == TxState::Alone || is_repeatable,
            now,
        };
        for sampler in self.running.borrow_mut().iter_mut().flatten() {
            sampler.observe(&exchange, &rules.set, |key| KeyId(self.hasher.hash_one((db, key))));
        }
    }
}

impl Sampling<'_> {
    pub fn finish(self, rules: &ActiveRules, coordinator: &Coordinator, now: Instant) -> Sample {
        let sampler = self.all.running.borrow_mut()[self.index].take();
        let notes = rules.iter().map(|rule| {
            let (known, tally) = (coordinator.rule(rule.state.id.get()), Tally::of(rule.counters()));
            let unmerged = Reason::ALL.map(|why| (why.name().into(), known.account.unmerged(why)));
            RuleNote {
                name: rule.name.clone(),
                slowest_fill_ms: known.fills.slow().map(|took| took.as_millis() as u64),
                patience_ms: (rule.patience(coordinator, now).iter())
                    .map(|(library, most)| (library.name().into(), most.as_millis() as u64))
                    .collect(),
                reads: tally.reads(),
                trouble: rule.state.trend.borrow().finding.as_ref().map(ToString::to_string),
                protection: rule.protection().into(),
                periods: rule.periods(Instant::now()),
                saved: tally.origin_calls_saved,
                misses: tally.misses,
                held_in_vain_ms: known.account.held_in_vain.as_millis() as u64,
                unmerged: unmerged.into_iter().filter(|(_, count)| *count > 0).collect(),
            }
        });
        Sample { rules: notes.collect(), ..sampler.map(|sampler| sampler.finish(now)).unwrap_or_default() }
    }
}

impl Drop for Sampling<'_> {
    fn drop(&mut self) {
        let mut running = self.all.running.borrow_mut();
        running[self.index] = None;
        self.all.is_any_on.set(running.iter().any(Option::is_some));
    }
}
