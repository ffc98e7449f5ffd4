//! Short-lived notes about keys, in bounded memory.

use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use quick_cache::{OptionsBuilder, UnitWeighter, unsync::Cache};

/// Stands for a database and a key. Two keys that collide share only hints, never a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KeyId(pub u64);

pub type KeyMap<V> = foldhash::HashMap<KeyId, V>;

const MAX_NOTES: usize = 20_000;

/// Forgets a note after `lifespan`, or earlier once [`MAX_NOTES`] newer ones have arrived.
pub struct Recent<V> {
    lifespan: Duration,
    notes: Cache<KeyId, (Instant, V), UnitWeighter, RandomState>,
    last_noted: Option<Instant>,
}

impl<V: Copy> Recent<V> {
    pub fn new(lifespan: Duration) -> Self {
        // With no room for hot entries the cache drops its oldest. By default it would keep the notes that
        // were read often, which have mostly lapsed, and drop new ones.
        let mut options = OptionsBuilder::new();
        options.shards(1).weight_capacity(MAX_NOTES as u64).hot_allocation(0.0).ghost_allocation(0.0);
        let options = options.build().expect("valid options");
        let notes = Cache::with_options(options, UnitWeighter, RandomState::default(), Default::default());
        Self { lifespan, notes, last_noted: None }
    }

    pub fn note(&mut self, key: KeyId, value: V, now: Instant) {
        // A note that was overwritten in place would keep the old one's turn to be dropped.
        self.notes.remove(&key);
        self.notes.insert(key, (now, value));
        self.last_noted = Some(now);
    }

    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.last_noted.is_some()
    }

    #[inline]
    pub fn get(&self, key: KeyId, now: Instant) -> Option<V> {
        self.last_noted?;
        let &(noted, value) = self.notes.peek(&key)?;
        (now < noted + self.lifespan).then_some(value)
    }

    #[inline]
    pub fn take(&mut self, key: KeyId, now: Instant) -> Option<V> {
        let value = self.get(key, now)?;
        self.notes.remove(&key);
        Some(value)
    }

    /// Gives the memory back once every note has lapsed.
    pub fn sweep(&mut self, now: Instant) {
        if self.last_noted.is_some_and(|noted| now >= noted + self.lifespan) {
            *self = Self::new(self.lifespan);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_lapses() {
        let (now, second) = (Instant::now(), Duration::from_secs(1));
        let mut recent = Recent::new(second);
        recent.note(KeyId(1), 'a', now);
        assert_eq!(
            [recent.get(KeyId(1), now + second / 2), recent.get(KeyId(1), now + second)],
            [Some('a'), None]
        );
    }

    #[test]
    fn a_flood_pushes_out_the_oldest_notes() {
        let (now, flood) = (Instant::now(), MAX_NOTES as u64 * 3);
        let mut recent = Recent::new(Duration::from_secs(1));
        (0..=flood).for_each(|key| recent.note(KeyId(key), (), now));
        assert_eq!([recent.get(KeyId(1), now), recent.get(KeyId(flood - 19_000), now)], [None, Some(())]);
        assert!(recent.notes.len() <= MAX_NOTES);
    }
}
