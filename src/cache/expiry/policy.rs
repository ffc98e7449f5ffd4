//! Decides which writes get jitter and an envelope, and which stay exact.

use std::cell::RefCell;

use super::{
    history::KeyHistory,
    refresh::{EarlyRefresh, Kind},
    stamp::{Adopt, Stamp},
};
use crate::{
    cache::{context::Context, rules::ActiveRule, telemetry::Telemetry},
    command::{Class, Command},
    protect::{
        coordinator::Coordinator,
        recent::KeyId,
        ttl::{self, Timing},
    },
};

/// One caller's view of what its writes are.
#[derive(Clone, Copy)]
pub struct ExpiryPolicy<'a> {
    pub history: &'a KeyHistory,
    pub refresh: &'a EarlyRefresh,
    pub coordinator: &'a RefCell<Coordinator>,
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
        self.coordinator.borrow().expects_fill(id, self.context.connection, self.context.now)
    }

    /// Whether the key was read, changed and written back. Such a value must not be forgotten early.
    #[inline]
    fn is_state(&self, id: KeyId, rule: &ActiveRule) -> bool {
        rule.jitter.early && !self.is_fill(id) && self.history.has_hit(id, self.context)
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
        let is_copy = self.is_copy(rule, id, key, value) && !self.is_written_back(id, asked_ms);
        self.note_value(id, is_copy, value);
        is_copy
    }

    #[inline]
    fn note_value(&self, id: KeyId, is_copy: bool, value: &[u8]) {
        // A counter needs no note, since it is known by its value whenever it is read.
        let kind = if is_copy || ttl::is_counter(value) { Kind::Copy } else { Kind::State };
        self.refresh.note_kind(id, kind, self.context.now);
    }

    pub fn note_kind(&self, key: &[u8], kind: Kind) {
        self.refresh.note_kind(self.id(key), kind, self.context.now);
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
    pub fn timing(&self, rule: &ActiveRule, key: &[u8], asked_ms: u64, wraps: bool) -> Timing {
        let timing = Timing::new(rule, asked_ms, self.history.roll(self.id(key), self.context.now));
        if wraps { timing } else { Timing { stale_ms: 0, ..timing } }
    }

    /// Takes note of a string that is written with no TTL.
    pub fn note_string(&self, rule: Option<&ActiveRule>, key: &[u8], value: &[u8]) {
        let (id, Context { db, now, .. }) = (self.id(key), *self.context);
        let is_copy = rule.is_some_and(|rule| self.is_copy(rule, id, key, value));
        self.note_value(id, is_copy, value);
        if is_copy {
            self.history.note_written(id, Adopt::String, now);
        } else {
            self.history.forget_written(db, key, now);
        }
    }

    /// Takes note of a write to a hash. One that answers a miss is a cached copy, and no index of other keys.
    pub fn note_hash(&self, rule: Option<&ActiveRule>, key: &[u8]) {
        let (id, now) = (self.id(key), self.context.now);
        if self.is_fill(id) {
            self.history.note_written(id, Adopt::Hash, now);
            self.note_kind(key, Kind::Copy);
        } else if self.history.written(id, now).is_none() {
            self.note_kind(key, Kind::State);
            if let Some(rule) = rule.filter(|rule| self.is_state(id, rule)) {
                self.telemetry.see_overwrite(rule, key, self.context);
            }
        }
    }

    /// The number to send in place of the one that an `EXPIRE` or `PEXPIRE` has, if that completes a fill.
    pub fn jittered(&self, rule: &ActiveRule, command: &Command) -> Option<u64> {
        let (Class::Expire(unit), id) = (command.class, self.id(command.key())) else { return None };
        self.history.written(id, self.context.now)?;
        let asked_ms = command.sliding_ttl_ms().filter(|ms| !self.is_written_back(id, *ms))?;
        let number = self.timing(rule, command.key(), asked_ms, false).real_ms().div_ceil(unit.into());
        (number * u64::from(unit) != asked_ms).then_some(number)
    }

    /// Chooses the TTL and the header for an `EXPIRE` or a `GETEX` on a key that may be in an envelope.
    pub fn stamp(&self, rule: &ActiveRule, command: &Command, asked_ms: u64) -> Stamp {
        let (key, is_read) = (command.key(), command.class == Class::GetEx);
        let id = self.id(key);
        let adopts = self.history.written(id, self.context.now).filter(|_| !is_read);
        let is_state = if is_read { rule.jitter.early } else { adopts.is_none() && self.is_state(id, rule) };
        if is_state || rule.observe || self.is_written_back(id, asked_ms) {
            return Stamp::exact(asked_ms);
        }
        let wraps = rule.wraps();
        Stamp {
            timing: self.timing(rule, key, asked_ms, wraps && adopts != Some(Adopt::Hash)),
            adopts,
            wraps,
        }
    }
}
