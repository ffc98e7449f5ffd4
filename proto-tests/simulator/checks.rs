//! The promises that every run must keep, and what it takes to judge them from outside the coordinator.

use std::time::Duration;

use snowshed::protect::coordinator::{Outcome, Reason, Record};

use crate::env::{Key, MS};

/// No fill is late before 50 ms, but a sidecar's word of it may be a slow round trip old.
const PROMPT: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    AnsweredOnce,
    AnsweredInTime,
    OneNilForALease,
    VoidLeaseNeverRevives,
    NobodyWaitsForAVoidLease,
    NoOldRowUnderAFence,
    PermitsBalance,
    TimerMovesOn,
    NothingIsLeft,
    NoPanic,
}

#[derive(Clone)]
pub struct Breach {
    pub promise: Promise,
    pub detail: String,
}

impl std::fmt::Debug for Breach {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "a breach of {:?}: {}", self.promise, self.detail)
    }
}

/// What the driver knows of a read that could excuse a nil without a lease.
#[derive(Clone, Copy, Debug)]
pub struct Excuses {
    pub was_cancelled: bool,
    pub has_stalled_others: bool,
    /// Its connection has been told nil before.
    pub follows_a_nil: bool,
}

#[derive(Default)]
pub struct Checks {
    pub breach: Option<Breach>,
    /// The soonest that a lease may give a second nil.
    pub first_takeover: Duration,
    /// Some lease was not recorded, so each sidecar was on its own.
    pub has_local_leases: bool,
    /// Some nil was taken for a caller's second. If it was another caller's first, no fence knows of it.
    pub has_repeated_nils: bool,
    void_epochs: foldhash::HashSet<u64>,
    /// The records that Redis has written for each key, less the nils that were given with a lease.
    unused_leases: foldhash::HashMap<Key, u32>,
    /// Those that no write has answered, oldest first, each with its sidecar.
    open_nils: Vec<(usize, Key, Duration)>,
    has_been_late: bool,
    /// The lease that each sidecar last saw, and whether a delete through it has voided that since.
    followed: foldhash::HashMap<(usize, Key), (Record, bool)>,
}

impl Checks {
    pub fn require(&mut self, promise: Promise, is_kept: bool, detail: impl FnOnce() -> String) {
        if !is_kept && self.breach.is_none() {
            self.breach = Some(Breach { promise, detail: detail() });
        }
    }

    pub fn note_void(&mut self, record: Record) {
        self.void_epochs.insert(record.epoch);
    }

    pub fn note_lease(&mut self, key: Key, record: Record, now: Duration) {
        let is_void = self.void_epochs.contains(&record.epoch);
        self.require(Promise::VoidLeaseNeverRevives, !is_void, || format!("{key:?} has {record:?}"));
        let age = now.saturating_sub(Duration::from_millis(record.started.0));
        let is_due = record.nils == 1 || age + MS * 2 >= self.first_takeover;
        self.require(Promise::OneNilForALease, is_due, || format!("{key:?} is taken over after {age:?}"));
        *self.unused_leases.entry(key).or_default() += 1;
    }

    /// The sidecar has been told of this lease.
    pub fn note_followed(&mut self, sidecar: usize, key: Key, record: Record) {
        let followed = self.followed.entry((sidecar, key)).or_insert((record, false));
        if followed.0.epoch != record.epoch {
            *followed = (record, false);
        }
    }

    pub fn note_delete(&mut self, sidecar: usize, key: Key, sent: Duration) {
        if let Some((record, is_void)) = self.followed.get_mut(&(sidecar, key)) {
            let is_older = Duration::from_millis(record.started.0 + 2) < sent;
            *is_void |= is_older && self.void_epochs.contains(&record.epoch);
        }
    }

    /// Under a fence, or once leases are no longer all in Redis, a read may wait for something else.
    pub fn note_held(&mut self, sidecar: usize, key: Key, is_fenced: bool) {
        let is_void = self.followed.get(&(sidecar, key)).is_some_and(|(_, is_void)| *is_void);
        let is_kept = !is_void || is_fenced || self.has_been_late || self.has_local_leases;
        self.require(Promise::NobodyWaitsForAVoidLease, is_kept, || format!("{key:?} is held"));
    }

    pub fn note_write(&mut self, sidecar: usize, key: Key, now: Duration) {
        if let Some(index) = self.open_nils.iter().position(|nil| (nil.0, nil.1) == (sidecar, key)) {
            let (.., given) = self.open_nils.remove(index);
            self.note_wait(now - given);
        }
    }

    /// The age of a hold, a lease or an unanswered nil.
    pub fn note_wait(&mut self, age: Duration) {
        self.has_been_late |= age >= PROMPT;
    }

    /// Until some fill has been late, nothing has been learned that would excuse a second nil.
    pub fn note_nil(&mut self, sidecar: usize, key: Key, outcome: Outcome, excuses: Excuses, now: Duration) {
        self.note_wait(self.open_nils.first().map_or(Duration::ZERO, |(.., given)| now - *given));
        if !self.has_been_late {
            self.open_nils.push((sidecar, key, now));
        }
        let unused = self.unused_leases.entry(key).or_default();
        let is_allowed = match outcome {
            Outcome::Leased if *unused > 0 => {
                *unused -= 1;
                true
            }
            Outcome::Leased => self.has_been_late || self.has_local_leases,
            Outcome::Unmerged(Reason::Other) => excuses.was_cancelled,
            Outcome::Unmerged(Reason::SharedConnection) => excuses.has_stalled_others,
            // Callers that have each won a key of the other's must not wait for each other.
            Outcome::Unmerged(Reason::OwnFill) => {
                self.has_repeated_nils |= excuses.follows_a_nil;
                true
            }
            _ => self.has_been_late,
        };
        self.require(Promise::OneNilForALease, is_allowed, || format!("{key:?} gives {outcome:?}"));
    }
}
