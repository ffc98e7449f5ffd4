//! What has just happened to keys, as far as it changes how the next command on them is planned.

use std::{
    cell::{Cell, RefCell},
    hash::BuildHasher,
    time::{Duration, Instant},
};

use super::stamp::Adopt;
use crate::{
    cache::context::Context,
    protect::{
        envelope::Lifetime,
        hits::Hits,
        recent::{KeyId, Recent},
        ttl::Roll,
    },
};

const LIFESPAN: Duration = Duration::from_secs(1);

/// A failed renewal is remembered for longer than most fills take. After a fill the old value is gone anyway.
const RENEWAL_LIFESPAN: Duration = Duration::from_secs(10);

/// A roll is remembered for longer than most fills take, so that every row of one query still finds it.
const ROLL_LIFESPAN: Duration = Duration::from_secs(30);

/// A hit in a read of many keys is remembered for one or two of these periods. One page reads most of its
/// cache, so such a hit says little about a later write.
const BULK_PERIOD: Duration = Duration::from_millis(200);

pub struct KeyHistory {
    hits: Hits,
    began: Instant,
    /// After this time, no hit of a read of many keys counts any more.
    bulk_until: Cell<Option<Instant>>,
    hasher: foldhash::quality::RandomState,
    /// The keys that were just written with no TTL. An `EXPIRE` may be the second half of such a write.
    written: RefCell<Recent<Adopt>>,
    reported_ttl_ms: RefCell<Recent<u64>>,
    /// Each pair of an expired value and a connection whose `GETEX` was told nil for it.
    failed_renewals: RefCell<Recent<()>>,
    /// The keys that one read missed together share a roll for their jitter.
    rolls: RefCell<Recent<Roll>>,
}

impl Default for KeyHistory {
    fn default() -> Self {
        Self {
            hits: Hits::default(),
            began: Instant::now(),
            bulk_until: Cell::new(None),
            hasher: Default::default(),
            written: Recent::new(LIFESPAN).into(),
            reported_ttl_ms: Recent::new(LIFESPAN).into(),
            failed_renewals: Recent::new(RENEWAL_LIFESPAN).into(),
            rolls: Recent::new(ROLL_LIFESPAN).into(),
        }
    }
}

impl KeyHistory {
    #[inline]
    pub fn id(&self, db: u32, key: &[u8]) -> KeyId {
        KeyId(self.hasher.hash_one((db, key)))
    }

    pub fn field_id(&self, db: u32, key: &[u8], field: &[u8]) -> KeyId {
        KeyId(self.hasher.hash_one((db, key, field)))
    }

    #[inline]
    pub fn note_hit(&self, id: KeyId, is_one_of_many: bool, context: &Context) {
        if is_one_of_many {
            self.bulk_until.set(Some(context.now + BULK_PERIOD * 2));
            self.hits.note(context.connection, self.in_period(id, 0, context.now));
        } else {
            self.hits.note(context.connection, id);
        }
    }

    /// Whether a write on this connection follows a hit of its key.
    #[inline]
    pub fn has_hit(&self, id: KeyId, context: &Context) -> bool {
        let in_bulk = |ago| self.hits.has(context.connection, self.in_period(id, ago, context.now));
        self.hits.has(context.connection, id)
            || self.bulk_until.get().is_some_and(|until| context.now < until) && (in_bulk(0) || in_bulk(1))
    }

    fn in_period(&self, id: KeyId, ago: u64, now: Instant) -> KeyId {
        let period = (now - self.began).as_millis() as u64 / BULK_PERIOD.as_millis() as u64;
        KeyId(self.hasher.hash_one((id, period.wrapping_sub(ago))))
    }

    pub fn note_written(&self, id: KeyId, what: Adopt, now: Instant) {
        self.written.borrow_mut().note(id, what, now);
    }

    #[inline]
    pub fn forget_written(&self, db: u32, key: &[u8], now: Instant) {
        if self.written.borrow().is_in_use() {
            self.written.borrow_mut().take(self.id(db, key), now);
        }
    }

    pub fn written(&self, id: KeyId, now: Instant) -> Option<Adopt> {
        self.written.borrow().get(id, now)
    }

    pub fn note_reported_ttl(&self, id: KeyId, ttl_ms: u64, now: Instant) {
        self.reported_ttl_ms.borrow_mut().note(id, ttl_ms, now);
    }

    #[inline]
    pub fn reported_ttl_ms(&self, id: KeyId, now: Instant) -> Option<u64> {
        self.reported_ttl_ms.borrow().get(id, now)
    }

    /// One query will load these keys. If they expired apart, each would need a query of its own next time.
    pub fn share_roll(&self, ids: impl Iterator<Item = KeyId>, now: Instant) {
        let (mut rolls, roll) = (self.rolls.borrow_mut(), Roll(rand::random()));
        ids.for_each(|id| rolls.note(id, roll, now));
    }

    #[inline]
    pub fn roll(&self, id: KeyId, now: Instant) -> Roll {
        self.rolls.borrow().get(id, now).unwrap_or_else(|| Roll(rand::random()))
    }

    /// A `GETEX` was told nil for this value. If it came back to that connection, it would seem to have the new TTL.
    pub fn note_failed_to_renew(&self, key: &[u8], value: Lifetime, context: &Context) {
        self.failed_renewals.borrow_mut().note(self.renewal_id(key, value, context), (), context.now);
    }

    pub fn has_failed_to_renew(&self, key: &[u8], value: Lifetime, context: &Context) -> bool {
        self.failed_renewals.borrow().get(self.renewal_id(key, value, context), context.now).is_some()
    }

    fn renewal_id(&self, key: &[u8], value: Lifetime, context: &Context) -> KeyId {
        KeyId(self.hasher.hash_one((context.db, key, value.written_at.0, context.connection)))
    }

    pub fn sweep(&self, now: Instant) {
        self.failed_renewals.borrow_mut().sweep(now);
        self.written.borrow_mut().sweep(now);
        self.rolls.borrow_mut().sweep(now);
        self.reported_ttl_ms.borrow_mut().sweep(now);
    }
}
