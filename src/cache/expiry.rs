//! Decides which writes get jitter and an envelope, and which stay exact.

use std::time::Duration;

use super::{
    context::Context,
    history::KeyHistory,
    misses::Misses,
    rules::ActiveRule,
    stamp::{Adopt, Stamp},
    telemetry::Telemetry,
};
use crate::{
    command::{Class, Command},
    protect::{
        recent::KeyId,
        rules::Stale,
        ttl::{self, Roll, Timing},
    },
};

/// One caller's view of what its writes are.
#[derive(Clone, Copy)]
pub struct ExpiryPolicy<'a> {
    pub history: &'a KeyHistory,
    pub misses: &'a Misses,
    pub telemetry: &'a Telemetry,
    pub context: &'a Context,
}

impl ExpiryPolicy<'_> {
    #[inline]
    pub fn id(&self, key: &[u8]) -> KeyId {
        self.history.id(self.context.db, key)
    }

    /// Whether the caller is expected to fill this key.
    #[inline]
    pub fn is_fill(&self, id: KeyId) -> bool {
        self.misses.coordinator().expects_fill(id, self.context.connection, self.context.now)
    }

    /// What is read, changed and written back must not be forgotten early.
    #[inline]
    fn is_state(&self, id: KeyId, rule: &ActiveRule) -> bool {
        rule.jitter.early && self.history.has_hit(id, self.context) && !self.is_fill(id)
    }

    #[inline]
    fn is_written_back(&self, id: KeyId, asked_ms: u64) -> bool {
        let reported = self.history.reported_ttl_ms(id, self.context.now);
        reported.is_some_and(|reported| ttl::is_written_back(asked_ms, reported)) && !self.is_fill(id)
    }

    /// Whether a value that is written with this TTL is a cached copy.
    #[inline]
    pub fn protects(&self, rule: &ActiveRule, key: &[u8], value: &[u8], asked_ms: u64) -> bool {
        let id = self.id(key);
        self.is_copy(rule, id, key, value) && !self.is_written_back(id, asked_ms)
    }

    #[inline(always)]
    fn is_copy(&self, rule: &ActiveRule, id: KeyId, key: &[u8], value: &[u8]) -> bool {
        if ttl::is_counter(value) || rule.is_marker(value) {
            return false;
        }
        let is_state = self.is_state(id, rule);
        if is_state {
            self.telemetry.see_overwrite(rule, key, self.context);
        }
        !is_state && !rule.observe
    }

    #[inline]
    pub fn timing(&self, rule: &ActiveRule, key: &[u8], asked_ms: u64, wraps: bool, roll: Roll) -> Timing {
        // With no envelope there is no early refresh to make time for.
        let fill_time = if wraps { self.fill_time(rule, key) } else { Duration::ZERO };
        let timing = Timing::new(rule, asked_ms, fill_time, roll);
        if wraps { timing } else { Timing { stale_ms: 0, ..timing } }
    }

    /// A shape's first fill is not on record until it has been stored, so it goes by its own time.
    #[inline]
    fn fill_time(&self, rule: &ActiveRule, key: &[u8]) -> Duration {
        let (known, now) = (self.misses.fill_time(rule, key, self.context.now), self.context.now);
        if !known.is_zero() || self.misses.coordinator().is_idle() {
            return known;
        }
        self.misses.coordinator().fill_age(self.id(key), now).unwrap_or_default()
    }

    /// For a string that is written with no TTL.
    pub fn note_string(&self, rule: Option<&ActiveRule>, key: &[u8], value: &[u8]) {
        let (id, Context { db, now, .. }) = (self.id(key), *self.context);
        if rule.is_some_and(|rule| self.is_copy(rule, id, key, value)) {
            self.history.note_written(id, Adopt::String, now);
        } else {
            self.history.forget_written(db, key, now);
        }
    }

    /// A hash that answers a miss is a cached copy, and no index of other keys.
    pub fn note_hash(&self, rule: Option<&ActiveRule>, key: &[u8]) {
        if self.is_fill(self.id(key)) {
            self.history.note_written(self.id(key), Adopt::Hash, self.context.now);
        } else if let Some(rule) = rule.filter(|rule| self.is_state(self.id(key), rule)) {
            self.telemetry.see_overwrite(rule, key, self.context);
        }
    }

    /// For an `EXPIRE` or a `GETEX`, which is a read and then an `EXPIRE`.
    pub fn stamp(&self, rule: &ActiveRule, command: &Command, asked_ms: u64) -> Stamp {
        let (key, is_read) = (command.key(), command.class == Class::GetEx);
        let id = self.id(key);
        let adopts = self.history.written(id, self.context.now).filter(|_| !is_read);
        let is_state = if is_read { rule.jitter.early } else { adopts.is_none() && self.is_state(id, rule) };
        if is_state || rule.observe || self.is_written_back(id, asked_ms) {
            return Stamp::exact(asked_ms);
        }
        let wraps = rule.stale != Stale::Off;
        let timing =
            |roll| self.timing(rule, key, asked_ms, wraps && adopts != Some(Adopt::Hash), Roll(roll));
        let ends_at_ttl = rule.stale == Stale::Auto && rule.jitter.early;
        Stamp {
            timing: timing(rand::random()),
            adopts,
            wraps,
            earliest_ms: ends_at_ttl.then(|| timing(1.0).fresh_ms),
        }
    }
}
