//! The keys that this sidecar has been asked to change, and whose old value a replica may still have.

use std::{
    cell::{Cell, RefCell},
    hash::BuildHasher,
    time::{Duration, Instant},
};

/// A replica that counts as in sync has every write that is this much older than the outage.
const REPLICATED_AFTER: Duration = Duration::from_secs(3);
/// Once more keys than this have been changed, every key counts as changed.
const MAX_KEYS: usize = 100_000;

#[derive(Default)]
pub struct Changes {
    /// When each key was changed, by a hash of its database and its name. A collision costs only a miss.
    keys: RefCell<foldhash::HashMap<u64, Instant>>,
    everything: Cell<Option<Instant>>,
    hasher: foldhash::quality::RandomState,
}

impl Changes {
    pub fn note(&self, db: u32, key: &[u8], now: Instant) {
        if self.keys.borrow().len() >= MAX_KEYS {
            self.note_all(now);
        }
        self.keys.borrow_mut().insert(self.hasher.hash_one((db, key)), now);
    }

    pub fn note_all(&self, now: Instant) {
        self.everything.set(Some(now));
        self.keys.take();
    }

    pub fn contains(&self, db: u32, key: &[u8]) -> bool {
        self.everything.get().is_some() || self.keys.borrow().contains_key(&self.hasher.hash_one((db, key)))
    }

    /// Forgets the changes that the replicas surely have. Call this only while no server is known to be down.
    /// One may have been down for as long as `unnoticed`.
    pub fn forget_replicated(&self, unnoticed: Duration, now: Instant) {
        let is_recent = |at: &Instant| now < *at + REPLICATED_AFTER + unnoticed;
        self.everything.update(|at| at.filter(is_recent));
        self.keys.borrow_mut().retain(|_, at| is_recent(at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_never_dropped_for_lack_of_room_and_is_forgotten_once_replicated() {
        let (changes, now) = (Changes::default(), Instant::now());
        changes.note(0, b"first", now);
        assert!(!changes.contains(1, b"first"));
        (0..MAX_KEYS).for_each(|n| changes.note(0, &n.to_be_bytes(), now));
        changes.forget_replicated(Duration::from_secs(1), now + REPLICATED_AFTER);
        assert!(changes.contains(0, b"first"));
        changes.forget_replicated(Duration::ZERO, now + REPLICATED_AFTER);
        assert!(!changes.contains(0, b"first"));
    }
}
