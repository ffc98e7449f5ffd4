//! The promises that every run must keep under any policy, judged from outside the coordinator.
//!
//! Every check stays on for the whole run. An exception covers one lease or one key, for a bounded time.

use std::time::Duration;

use snowshed::protect::coordinator::{Action, Outcome, Record, Report, Seen};

use crate::keys::Key;

/// No policy may call a lease late more often than this.
const SHORTEST_PROBE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    AnsweredOnce,
    AnsweredInTime,
    /// A lease gives one nil, and then twice as many as before each time that it is late.
    LeasedNilsAreBounded,
    VoidLeaseNeverRevives,
    /// A read that begins after a delete was acknowledged gets no value that was stored before that delete.
    NoValueFromBeforeADelete,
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

#[derive(Default)]
pub struct Checks {
    pub breach: Option<Breach>,
    void_epochs: foldhash::HashSet<u64>,
    /// The nils that Redis has granted to each sidecar for each key, less those that the sidecar has given.
    granted: foldhash::HashMap<(usize, Key), u32>,
    /// When each sidecar's current lease of a key began, and how many nils it has given there.
    given: foldhash::HashMap<(usize, Key), (Duration, u32)>,
    /// When each sidecar was last told that Redis has a lease on a key.
    seen_taken: foldhash::HashMap<(usize, Key), Duration>,
    /// The leases that sidecars have taken without Redis. These go on whatever Redis has for the key.
    own_leases: foldhash::HashSet<(usize, Key)>,
}

/// The most nils that a lease of this age may have given: 1, then 1 + 2, then 1 + 2 + 4, and so on.
fn most_nils(age: Duration) -> u32 {
    (2 << (age.div_duration_f64(SHORTEST_PROBE) as u32).min(30)) - 1
}

impl Checks {
    pub fn require(&mut self, promise: Promise, is_kept: bool, detail: impl FnOnce() -> String) {
        if !is_kept && self.breach.is_none() {
            self.breach = Some(Breach { promise, detail: detail() });
        }
    }

    /// Takes in a coordinator's action. `observed` is the key whose record it was just told of, and `named`
    /// has the keys that it may name.
    pub fn note_action(
        &mut self,
        sidecar: usize,
        action: &Action,
        observed: Option<Key>,
        named: &foldhash::HashSet<Key>,
        now: Duration,
    ) {
        match action {
            Action::Claim { subject, record, .. }
            | Action::TakeOver { subject, record, .. }
            | Action::Release { subject, record } => {
                let key = Key::of(*subject);
                if !matches!(action, Action::Release { .. }) {
                    self.note_claim(sidecar, key, *record);
                }
                self.require(Promise::NothingIsLeft, named.contains(&key), || {
                    format!("{key:?} was forgotten")
                });
            }
            Action::Answer { outcomes, .. } => outcomes
                .iter()
                .filter(|(_, outcome)| matches!(outcome, Outcome::Leased | Outcome::Reload))
                .for_each(|(subject, _)| self.note_leased_nil(sidecar, Key::of(*subject), now)),
            Action::Report(Report::KeptLocal) => {
                observed.into_iter().for_each(|key| self.note_seen(sidecar, key, Seen::Unknown, now))
            }
            Action::Forget { subject } => self.note_lease_ended(sidecar, Key::of(*subject)),
            _ => {}
        }
    }

    pub fn note_void(&mut self, record: Record) {
        self.void_epochs.insert(record.epoch);
    }

    /// Redis has written the sidecar's `record` in place of `replaced`.
    pub fn note_lease(&mut self, sidecar: usize, key: Key, replaced: Seen, record: Record, now: Duration) {
        let is_void = self.void_epochs.contains(&record.epoch);
        self.require(Promise::VoidLeaseNeverRevives, !is_void, || format!("{key:?} has {record:?}"));
        let before = match replaced {
            Seen::Taken(replaced) if replaced.started == record.started => replaced.nils,
            _ => 0,
        };
        let age = now.saturating_sub(Duration::from_millis(record.started.0));
        let is_bounded = record.nils <= most_nils(age);
        self.require(Promise::LeasedNilsAreBounded, is_bounded, || {
            format!("{key:?} goes from {before} to {} nils after {age:?}", record.nils)
        });
        let more = record.nils.saturating_sub(before).clamp(1, before + 1);
        *self.granted.entry((sidecar, key)).or_default() += more;
    }

    /// A lease's age counts from its claim, however long Redis takes to answer that.
    fn note_claim(&mut self, sidecar: usize, key: Key, record: Record) {
        self.given.entry((sidecar, key)).or_insert((Duration::from_millis(record.started.0), 0));
        self.own_leases.remove(&(sidecar, key));
    }

    /// The sidecar has been told what Redis has for the key's lease, or has given up on Redis.
    pub fn note_seen(&mut self, sidecar: usize, key: Key, seen: Seen, now: Duration) {
        match seen {
            // Redis may keep a record for a moment after its lease has run out.
            Seen::Taken(record)
                if now < Duration::from_millis(record.started.0 + record.length_ms) - SHORTEST_PROBE =>
            {
                self.seen_taken.insert((sidecar, key), now);
            }
            _ => drop(self.seen_taken.remove(&(sidecar, key))),
        }
    }

    pub fn note_lease_ended(&mut self, sidecar: usize, key: Key) {
        self.given.remove(&(sidecar, key));
        self.seen_taken.remove(&(sidecar, key));
        self.own_leases.remove(&(sidecar, key));
    }

    /// The sidecar has given a nil with `Outcome::Leased`. If Redis did not grant it, the lease is the
    /// sidecar's own, which it must not take in reply to word of another, and which has the same bound.
    pub fn note_leased_nil(&mut self, sidecar: usize, key: Key, now: Duration) {
        let (began, nils) = self.given.entry((sidecar, key)).or_insert((now, 0));
        *nils += 1;
        let granted = self.granted.entry((sidecar, key)).or_default();
        if *granted == 0 && self.seen_taken.get(&(sidecar, key)) != Some(&now) {
            self.own_leases.insert((sidecar, key));
        }
        let is_own = self.own_leases.contains(&(sidecar, key));
        let is_bounded = *granted > 0 || is_own && *nils <= most_nils(now - *began);
        *granted = granted.saturating_sub(1);
        self.require(Promise::LeasedNilsAreBounded, is_bounded, || format!("{key:?} has a nil too many"));
    }
}
