//! Refreshes hot keys before they expire, and keeps other replies in agreement with an early nil.
//!
//! [`Deadlines`] decides when a key is due. The coordinator then chooses the one reader who is told nil.

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use crate::{
    cache::rules::ActiveRule,
    protect::{
        recent::{KeyId, Recent},
        refresh::{Deadlines, TtlReading, Verdict},
    },
    resp::reply,
    upstream::{Batch, Identity, Lane, Upstream},
};

/// A caller whose `EXISTS` has found a key reads it within this time, perhaps on another connection.
const PROMISE_LIFESPAN: Duration = Duration::from_millis(100);
/// No key seems absent for longer than this after a nil, even if its lease lasts longer.
const LONGEST_WITHHELD: Duration = Duration::from_secs(5);
const EXACT_LIFESPAN: Duration = Duration::from_secs(24 * 3600);
/// Each refused `PTTL` lands in Redis's `ACL LOG`, so a rule's lookups rest this long after one.
const LOOKUP_PAUSE: Duration = Duration::from_secs(60);

/// What a write says about its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The value can be recomputed, and so may be refreshed early.
    Copy,
    /// The value is a lock, or is read and written back.
    State,
}

pub struct EarlyRefresh {
    upstream: Rc<Upstream>,
    deadlines: RefCell<Deadlines>,
    /// The keys that were last written as locks or state. Those must be there until their very deadline.
    exact: RefCell<Recent<()>>,
    /// The keys that `EXISTS` has just found.
    promised: RefCell<Recent<()>>,
    /// The keys whose value a reader was not given, each with that value's deadline if it is due.
    withheld: RefCell<Recent<Option<Instant>>>,
}

impl EarlyRefresh {
    pub fn new(upstream: Rc<Upstream>) -> Rc<Self> {
        Rc::new(Self {
            upstream,
            deadlines: RefCell::default(),
            exact: Recent::new(EXACT_LIFESPAN).into(),
            promised: Recent::new(PROMISE_LIFESPAN).into(),
            withheld: Recent::new(LONGEST_WITHHELD).into(),
        })
    }

    #[inline]
    pub fn note_read(&self, id: KeyId, sent: Instant, now: Instant) -> Verdict {
        self.deadlines.borrow_mut().note_read(id, sent, now)
    }

    pub fn is_due(&self, id: KeyId, now: Instant) -> bool {
        self.deadlines.borrow().due_until(id, now).is_some()
    }

    pub fn bring_forward(&self, id: KeyId, now: Instant) {
        self.deadlines.borrow_mut().bring_forward(id, now);
    }

    /// Whether a write may have anything to forget.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        !self.deadlines.borrow().is_empty() || self.withholds_any()
    }

    #[inline]
    pub fn note_write(&self, id: KeyId, now: Instant) {
        self.deadlines.borrow_mut().note_write(id, now);
        self.withheld.borrow_mut().take(id, now);
    }

    #[inline]
    pub fn note_kind(&self, id: KeyId, kind: Kind, now: Instant) {
        let mut exact = self.exact.borrow_mut();
        if kind == Kind::Copy {
            exact.take(id, now);
        } else {
            exact.note(id, (), now);
        }
    }

    /// The kind of the key's last write through this sidecar, as far as that is remembered.
    pub fn kind(&self, id: KeyId, now: Instant) -> Kind {
        self.exact.borrow().get(id, now).map_or(Kind::Copy, |()| Kind::State)
    }

    /// `EXISTS` has found the key, so the read that follows must not be the one that is told nil.
    pub fn promise(&self, id: KeyId, now: Instant) {
        if !self.deadlines.borrow().is_empty() {
            self.promised.borrow_mut().note(id, (), now);
        }
    }

    pub fn is_promised(&self, id: KeyId, now: Instant) -> bool {
        self.promised.borrow().get(id, now).is_some()
    }

    /// This sidecar has just told a reader nil for a key that has a value. Until the key is written or its
    /// lease ends, it is absent to `EXISTS`, `TTL`, `TYPE` and the like.
    pub fn withhold(&self, id: KeyId, now: Instant) {
        self.withheld.borrow_mut().note(id, self.deadlines.borrow().due_until(id, now), now);
    }

    #[inline]
    pub fn withholds_any(&self) -> bool {
        self.withheld.borrow().is_in_use()
    }

    /// Whether a command that was `sent` then may have found a withheld value. Its reply may come much later,
    /// but whatever a command finds that was sent after the old value's deadline is a new value.
    pub fn is_withheld(&self, id: KeyId, sent: Instant) -> bool {
        self.withheld.borrow().get(id, sent).is_some_and(|deadline| deadline.is_none_or(|it| sent <= it))
    }

    /// How long Redis will still keep a due value that was withheld.
    #[inline]
    pub fn withheld_for(&self, id: KeyId, now: Instant) -> Option<Duration> {
        self.withheld.borrow().get(id, now)??.checked_duration_since(now)
    }

    /// Asks Redis for the key's TTL, and takes in the answer.
    pub async fn look_up(
        &self,
        id: KeyId,
        key: &[u8],
        rule: &ActiveRule,
        by: &Identity,
        fill_time: Duration,
    ) {
        let (asked, question) = (Instant::now(), Batch::of(&[b"PTTL", key]));
        let answer = self.upstream.exchange(by, Lane::Reads, Some(key), &question).await.unwrap_or_default();
        if reply::has_code(&answer, "NOPERM") {
            rule.state.lookups_rest_until.set(Some(asked + LOOKUP_PAUSE));
        }
        let left = reply::integer(&answer).and_then(|ms| ms.try_into().ok()).map(Duration::from_millis);
        self.deadlines.borrow_mut().learn(id, TtlReading { asked, left }, fill_time, Instant::now());
    }

    pub fn sweep(&self, now: Instant) {
        self.deadlines.borrow_mut().sweep(now);
        self.exact.borrow_mut().sweep(now);
        self.promised.borrow_mut().sweep(now);
        self.withheld.borrow_mut().sweep(now);
    }
}
