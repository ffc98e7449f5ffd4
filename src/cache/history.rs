//! What has just happened to keys, as far as it changes how the next command on them is planned.

use std::{
    cell::RefCell,
    hash::BuildHasher,
    time::{Duration, Instant},
};

use super::stamp::Adopt;
use crate::protect::{
    hits::Hits,
    recent::{KeyId, Recent},
};

const LIFESPAN: Duration = Duration::from_secs(1);

pub struct KeyHistory {
    pub hits: Hits,
    hasher: foldhash::quality::RandomState,
    /// Written with no TTL. An `EXPIRE` may be the second half of that.
    written: RefCell<Recent<Adopt>>,
    reported_ttl_ms: RefCell<Recent<u64>>,
}

impl Default for KeyHistory {
    fn default() -> Self {
        Self {
            hits: Hits::default(),
            hasher: Default::default(),
            written: Recent::new(LIFESPAN).into(),
            reported_ttl_ms: Recent::new(LIFESPAN).into(),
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

    pub fn sweep(&self, now: Instant) {
        self.written.borrow_mut().sweep(now);
        self.reported_ttl_ms.borrow_mut().sweep(now);
    }
}
