//! One subject's lease as this sidecar knows it, and the nils that it has given for the subject.
//!
//! No other file changes a lease's state. docs/architecture.md has the diagram.

pub mod nils;

use std::time::{Duration, Instant};

use super::{
    event::{Action, Ending, Presence, Report},
    ids::ReadId,
    record::{Record, Seen, WON_BY_EXISTS},
};
use crate::protect::{envelope::UnixMillis, recent::KeyId};

const MAX_TRIES_OF_A_CLAIM: u8 = 3;
/// How long another sidecar's lease is believed to exist after Redis last showed it, if nobody polls it.
const TRUSTED: Duration = Duration::from_millis(20);
const LONGEST_FOLLOWED_MS: u64 = 3_600_000;
const CLOCK_SLACK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Nobody is known to be filling. This holds what Redis was last seen to have, which a claim replaces.
    Free(Seen),
    /// Redis has not yet said who won.
    Claiming { by: ReadId, record: Record, tries: u8 },
    /// A caller on this sidecar is filling. The lease is not `shared` if Redis has no record of it.
    Ours { record: Record, shared: bool },
    /// A caller on another sidecar is filling.
    Theirs(Record),
}

/// The holder, the token and the length of a new lease.
#[derive(Clone, Copy, Debug)]
pub struct LeaseTerms {
    pub by: ReadId,
    pub token: u64,
    pub length: Duration,
    pub is_for_exists: bool,
}

/// How a lease has changed, which its waiters have to be told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaseChange {
    pub ended: Option<Ending>,
    /// This read has won the lease, or taken it over.
    pub granted: Option<ReadId>,
    pub has_changed: bool,
}

pub struct Lease {
    subject: KeyId,
    state: State,
    /// Replies to what was asked in an earlier state are ignored.
    version: u64,
    takeover: Option<(ReadId, Record)>,
    /// One moment on both this sidecar's clock and Redis's, to convert between them.
    clock: (Instant, UnixMillis),
    started: Instant,
    /// When the lease gave its latest nil, or when this sidecar heard of that.
    last_nil: Instant,
    lapses: Instant,
    /// The latest moment at which the lease is known to have been valid.
    confirmed: Instant,
    /// The record of the lease before this one.
    last: Option<Record>,
    /// The epoch of the last void lease, and until when reads may have its fill.
    void: Option<(u64, Instant)>,
    /// Whether a record has already gone from Redis before its time, as under eviction.
    has_vanished: bool,
}

impl Lease {
    pub fn new(subject: KeyId, version: u64, time: UnixMillis, now: Instant) -> Self {
        Self {
            subject,
            state: State::Free(Seen::Absent),
            version,
            takeover: None,
            clock: (now, time),
            started: now,
            last_nil: now,
            lapses: now,
            confirmed: now,
            last: None,
            void: None,
            has_vanished: false,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn last_nil(&self) -> Instant {
        self.last_nil
    }

    /// The lease's record, if somebody is filling.
    pub fn record(&self) -> Option<Record> {
        match self.state {
            State::Ours { record, .. } | State::Theirs(record) => Some(record),
            State::Free(_) | State::Claiming { .. } => None,
        }
    }

    /// The lease's record, if somebody is filling and Redis has that record.
    pub fn shared_record(&self) -> Option<Record> {
        self.record().filter(|_| !matches!(self.state, State::Ours { shared: false, .. }))
    }

    pub fn lapses(&self) -> Option<Instant> {
        self.record().map(|_| self.lapses)
    }

    /// The read whose claim or takeover Redis has yet to answer.
    pub fn claimant(&self) -> Option<ReadId> {
        match self.state {
            State::Claiming { by, .. } => Some(by),
            _ => self.takeover.map(|(by, _)| by),
        }
    }

    /// Is `Some` if a value that appears under this lease may be an old row. Reads that arrived up to the
    /// moment inside may still have that value, since they came before the change.
    pub fn overwrites(&self) -> Option<Option<Instant>> {
        self.record().filter(|record| record.overwrites).map(|_| self.void.map(|(_, until)| until))
    }

    pub fn set_time(&mut self, time: UnixMillis, now: Instant) {
        self.clock = (now, time);
    }

    fn time(&self, now: Instant) -> UnixMillis {
        UnixMillis(self.clock.1.0 + (now - self.clock.0).as_millis() as u64)
    }

    fn enter(&mut self, state: State) {
        self.last = self.record().or(self.last);
        (self.state, self.takeover) = (state, None);
        self.version += 1;
    }

    fn begin(&mut self, terms: LeaseTerms, replacing: Seen, now: Instant) -> Record {
        (self.started, self.last_nil, self.confirmed) = (now, now, now);
        self.lapses = now + terms.length;
        Record {
            started: self.time(now),
            length_ms: terms.length.as_millis().max(1) as u64,
            nils: 1,
            token: terms.token,
            epoch: terms.token | if terms.is_for_exists { WON_BY_EXISTS } else { 0 },
            overwrites: replacing == Seen::Void || self.void.is_some(),
        }
    }

    fn is_void(&self, record: &Record) -> bool {
        self.void.is_some_and(|(epoch, _)| epoch == record.epoch)
    }

    /// Treats the lease as free, so that a claim can replace its record. Says whether there was a lease.
    pub fn displace(&mut self) -> bool {
        let was_leased = self.record().is_some();
        if was_leased {
            self.enter(State::Free(self.shared_record().map_or(Seen::Absent, Seen::Taken)));
        }
        was_leased
    }

    /// Asks Redis for a lease that is free.
    pub fn claim(&mut self, terms: LeaseTerms, now: Instant, out: &mut Vec<Action>) {
        if let State::Free(seen) = self.state {
            let record = self.begin(terms, seen, now);
            self.ask(terms.by, seen, record, 1, out);
        }
    }

    fn ask(&mut self, by: ReadId, replacing: Seen, record: Record, tries: u8, out: &mut Vec<Action>) {
        self.enter(State::Claiming { by, record, tries });
        out.push(Action::Claim { subject: self.subject, version: self.version, replacing, record });
    }

    /// Takes a free lease with no claim, because no other sidecar would wait for it, or because the loader
    /// records it itself.
    pub fn assume(&mut self, terms: LeaseTerms, shared: bool, now: Instant) -> Record {
        let record = self.begin(terms, Seen::Absent, now);
        let record = Record { overwrites: record.overwrites && !shared, ..record };
        self.enter(State::Ours { record, shared });
        record
    }

    /// The fill that has just come may hold an old row, so the next lease is to overwrite it.
    pub fn distrust_fill(&mut self, now: Instant) {
        self.void = self.last.map(|filled| (filled.epoch, now));
        // Redis may not have been told to release the last record yet.
        self.state = State::Free(self.last.map_or(Seen::Absent, Seen::Taken));
    }

    /// Asks for one more nil. The lease then lasts at least `terms.length` from now.
    pub fn take_over(&mut self, terms: LeaseTerms, now: Instant, out: &mut Vec<Action>) -> LeaseChange {
        let Some(replacing) = self.record() else { return LeaseChange::default() };
        let length_ms = replacing.length_ms.max((now - self.started + terms.length).as_millis() as u64);
        let record =
            Record { nils: replacing.nils.saturating_add(1), length_ms, token: terms.token, ..replacing };
        if self.shared_record().is_none() {
            return self.win(terms.by, record, false, now);
        }
        self.enter(self.state);
        self.takeover = Some((terms.by, record));
        out.push(Action::TakeOver { subject: self.subject, version: self.version, replacing, record });
        LeaseChange::default()
    }

    fn win(&mut self, by: ReadId, record: Record, shared: bool, now: Instant) -> LeaseChange {
        self.lapses = self.started + Duration::from_millis(record.length_ms.min(LONGEST_FOLLOWED_MS));
        self.last_nil = now;
        self.enter(State::Ours { record, shared });
        LeaseChange { ended: None, granted: Some(by), has_changed: true }
    }

    /// Begins to wait for another sidecar's lease, unless that is void or past its time. Says whether it did.
    fn follow(&mut self, record: Record, now: Instant) -> bool {
        let age_ms = self.time(now).since(record.started);
        let left_ms = record.length_ms.saturating_sub(age_ms).min(LONGEST_FOLLOWED_MS);
        if left_ms == 0 || self.is_void(&record) {
            return false;
        }
        self.started = now.checked_sub(Duration::from_millis(age_ms)).unwrap_or(now);
        self.last_nil = if record.nils == 1 { self.started } else { now };
        (self.lapses, self.confirmed) = (now + Duration::from_millis(left_ms), now);
        self.enter(State::Theirs(record));
        true
    }

    /// Forgets another sidecar's lease that nobody has polled lately, since it may have ended unseen.
    pub fn forget_if_unconfirmed(&mut self, now: Instant) {
        if matches!(self.state, State::Theirs(_)) && now >= self.confirmed + TRUSTED {
            self.enter(State::Free(Seen::Absent));
        }
    }

    /// Takes in what Redis had at some time after `asked`. The caller ends a lease that is filled.
    pub fn observe(
        &mut self,
        seen: Seen,
        value: Presence,
        asked: Instant,
        now: Instant,
        out: &mut Vec<Action>,
    ) -> LeaseChange {
        let changed = LeaseChange { has_changed: true, ..LeaseChange::default() };
        match (self.state, seen) {
            _ if value == Presence::OtherType => self.end(Ending::WrongType, now, out),
            (State::Free(_), Seen::Taken(record)) if self.follow(record, now) => changed,
            (State::Free(_), Seen::Unknown) => LeaseChange::default(),
            (State::Free(_), _) => {
                self.state = State::Free(seen);
                LeaseChange::default()
            }
            (State::Claiming { record, .. }, _) if value == Presence::Present && !record.overwrites => {
                self.end(Ending::Filled, now, out)
            }
            (State::Claiming { by, record, .. }, _) if seen == Seen::Taken(record) => {
                self.win(by, record, true, now)
            }
            (State::Claiming { .. }, Seen::Taken(record)) if self.follow(record, now) => changed,
            (State::Claiming { .. }, _) if value == Presence::Present && seen != Seen::Unknown => {
                self.end(Ending::Filled, now, out)
            }
            (State::Claiming { by, record, tries }, _)
                if seen == Seen::Unknown || tries >= MAX_TRIES_OF_A_CLAIM =>
            {
                out.push(Action::Report(Report::KeptLocal));
                self.win(by, record, false, now)
            }
            (State::Claiming { by, record, tries }, _) => {
                let length = Duration::from_millis(record.length_ms);
                let terms =
                    LeaseTerms { by, token: record.token, length, is_for_exists: record.is_won_by_exists() };
                let record = self.begin(terms, seen, now);
                self.ask(by, seen, record, tries + 1, out);
                LeaseChange::default()
            }
            (State::Ours { shared: false, .. }, _) => LeaseChange::default(),
            (State::Ours { record, .. } | State::Theirs(record), _) => {
                self.compare(record, seen, value, asked, now, out)
            }
        }
    }

    /// Works out what has become of a lease that Redis had, from the record that it has now.
    fn compare(
        &mut self,
        known: Record,
        seen: Seen,
        value: Presence,
        asked: Instant,
        now: Instant,
        out: &mut Vec<Action>,
    ) -> LeaseChange {
        let takeover = self.takeover.take();
        let lost_takeover = LeaseChange { has_changed: takeover.is_some(), ..LeaseChange::default() };
        match (seen, takeover) {
            (Seen::Taken(record), Some((by, asked_for))) if record == asked_for => {
                self.win(by, record, true, now)
            }
            (Seen::Unknown, Some((by, asked_for))) => self.win(by, asked_for, false, now),
            (Seen::Unknown, None) => LeaseChange::default(),
            (Seen::Taken(record), _) if record == known => {
                self.confirmed = self.confirmed.max(asked);
                lost_takeover
            }
            (Seen::Taken(record), _) if record.epoch == known.epoch && self.follow(record, now) => {
                LeaseChange { has_changed: true, ..LeaseChange::default() }
            }
            (Seen::Absent | Seen::Void, _) if value == Presence::Present => {
                self.enter(State::Free(seen));
                self.ended(Ending::Filled)
            }
            (Seen::Absent, _) if now + CLOCK_SLACK >= self.lapses => self.end(Ending::Lapsed, now, out),
            // A Redis that evicts leases must not cost a query at every poll.
            (Seen::Absent, _) if std::mem::replace(&mut self.has_vanished, true) => {
                self.enter(State::Ours { record: known, shared: false });
                lost_takeover
            }
            (Seen::Absent, _) => self.end(Ending::Flushed, self.confirmed, out),
            (Seen::Void, _) => self.end(Ending::Deleted, self.confirmed, out),
            (Seen::Taken(record), _) => {
                let ending = if record.epoch == known.epoch { Ending::Lapsed } else { Ending::Deleted };
                let change = self.end(ending, self.confirmed, out);
                if !self.follow(record, now) {
                    self.state = State::Free(seen);
                }
                change
            }
        }
    }

    /// Ends the lease in whatever state it is. If a delete or a flush ends it, it was valid until `at`.
    pub fn end(&mut self, ending: Ending, at: Instant, out: &mut Vec<Action>) -> LeaseChange {
        let (subject, in_redis) = (self.subject, self.shared_record());
        let next = match ending {
            Ending::Deleted | Ending::Flushed => {
                self.void = self.record().map(|record| (record.epoch, at)).or(self.void);
                if ending == Ending::Deleted && in_redis.is_some() { Seen::Void } else { Seen::Absent }
            }
            Ending::Lapsed => Seen::Absent,
            Ending::Filled | Ending::Released | Ending::WrongType | Ending::WriteRefused => {
                // A claim that Redis was slow to answer may have been recorded all the same.
                let (current, asked_for) = match self.state {
                    State::Claiming { record, .. } => (None, Some(record)),
                    _ => (self.record(), self.takeover.map(|(_, record)| record)),
                };
                let records = current.filter(|record| record.token != UNCLAIMED).into_iter().chain(asked_for);
                out.extend(records.map(|record| Action::Release { subject, record }));
                Seen::Absent
            }
        };
        self.enter(State::Free(next));
        self.ended(ending)
    }

    fn ended(&mut self, ending: Ending) -> LeaseChange {
        if matches!(ending, Ending::Filled | Ending::Lapsed) {
            (self.void, self.has_vanished) = (None, false);
        }
        LeaseChange { ended: Some(ending), granted: None, has_changed: true }
    }
}

/// The token of a lease that Redis was never asked to record.
pub const UNCLAIMED: u64 = 1;

#[cfg(test)]
mod tests;
