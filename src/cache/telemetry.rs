//! What the cache notes for operators as it works. No reply depends on it.

use std::{
    cell::{Cell, RefCell},
    hash::BuildHasher,
    rc::Rc,
    time::{Duration, Instant},
};

use super::{context::Context, rules::ActiveRule};
use crate::{
    protect::{
        recent::{KeyId, Recent},
        shape::shape_of,
        ttl::Roll,
        words::Words,
    },
    stats::{Histogram, Name, Popular, RedisEvents, Sampler, SlowFills, Subject, Tally},
};

/// Queries that began together end within about this long of each other.
const OVERWRITE_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Telemetry {
    pub keys: RefCell<Popular>,
    pub shapes: RefCell<Popular>,
    pub slow_fills: RefCell<SlowFills>,
    /// The hits and misses of keys under no rule, from the sample, until they are taken.
    pub unprotected: Cell<Tally>,
    pub redis_events: RedisEvents,
    pub command_times: CommandTimes,
    overwriters: Overwriters,
    sampler: Sampler,
    hasher: foldhash::quality::RandomState,
    scratch: RefCell<Vec<u8>>,
}

/// How long a sample of commands took, from being read to their reply being written.
pub struct CommandTimes {
    pub histogram: Histogram,
    /// The count of commands at which the next is timed.
    next: Cell<u64>,
}

impl Default for CommandTimes {
    fn default() -> Self {
        Self { histogram: Histogram::of_commands(), next: Cell::new(0) }
    }
}

impl CommandTimes {
    /// Picks about one command in a hundred. The gaps are random, or a client's rhythm could hide a command.
    #[inline]
    pub fn is_due(&self, commands_so_far: u64) -> bool {
        let is_due = commands_so_far >= self.next.get();
        if is_due {
            self.next.set(commands_so_far + rand::random_range(1..200));
        }
        is_due
    }
}

/// For each key, how many callers in a row have overwritten a hit, and the connection of the last.
struct Overwriters(RefCell<Recent<(usize, u64)>>);

impl Default for Overwriters {
    fn default() -> Self {
        Self(Recent::new(OVERWRITE_GAP).into())
    }
}

impl Telemetry {
    pub fn end_second(&self, now: Instant) {
        self.sampler.end_second();
        self.keys.borrow_mut().end_second();
        self.shapes.borrow_mut().end_second();
        self.slow_fills.borrow_mut().sweep(now);
        self.overwriters.0.borrow_mut().sweep(now);
        self.redis_events.end_second();
    }

    /// Takes in one key of a read, whether or not it is protected.
    #[inline]
    pub(super) fn see_read(&self, db: u32, key: &[u8], rule: Option<&Rc<ActiveRule>>, is_miss: bool) {
        if self.sampler.is_due() {
            self.sample_read(db, key, rule, is_miss);
        }
    }

    pub(super) fn see_failed_read(&self, db: u32, key: &[u8], rule: Option<&Rc<ActiveRule>>) {
        if let Some(rule) = rule {
            rule.counters().reads_failed.add_one();
        }
        self.see_read(db, key, rule, true);
    }

    #[cold]
    fn sample_read(&self, db: u32, key: &[u8], rule: Option<&Rc<ActiveRule>>, is_miss: bool) {
        let (reads, key_start) = (self.sampler.take(Roll(rand::random())), Name::new(key));
        if rule.is_none() {
            let (hits, misses) = if is_miss { (0, reads) } else { (reads, 0) };
            self.unprotected.update(|tally| tally.plus(Tally { hits, misses, ..Tally::default() }));
        }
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

    /// A connection writes a key that was a hit for it. If many do, the value was outdated for them all.
    pub(super) fn see_overwrite(&self, rule: &ActiveRule, key: &[u8], context: &Context) {
        let (id, mut recent) =
            (KeyId(self.hasher.hash_one((context.db, key))), self.overwriters.0.borrow_mut());
        let writers = match recent.get(id, context.now) {
            Some((_, last)) if last == context.connection => return,
            Some((earlier, _)) => earlier + 1,
            None => 1,
        };
        recent.note(id, (writers, context.connection), context.now);
        if writers > 1 {
            rule.counters().hits_overwritten.add_one();
            rule.state.trend.borrow_mut().note_overwriters(writers, key);
        }
    }

    pub(super) fn see_fill(&self, db: u32, key: &[u8], rule: &ActiveRule, took: Duration, now: Instant) {
        let subject = || Subject { name: Name::new(key), db, rule: Some(rule.rule.clone()) };
        self.slow_fills.borrow_mut().offer(took, now, subject);
    }
}
