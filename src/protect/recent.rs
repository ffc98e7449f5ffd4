//! Short-lived notes about keys, in bounded memory.

use std::time::{Duration, Instant};

/// Stands for a database and a key. Two keys that collide share only hints, never a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KeyId(pub u64);

pub type KeyMap<V> = foldhash::HashMap<KeyId, V>;

const GENERATION: usize = 14_000;

/// Forgets a note after `lifespan`, or early when too many newer ones arrive.
pub struct Recent<V> {
    lifespan: Duration,
    newer: KeyMap<(Instant, V)>,
    older: KeyMap<(Instant, V)>,
    last_noted: Option<Instant>,
}

impl<V: Copy> Recent<V> {
    pub fn new(lifespan: Duration) -> Self {
        Self { lifespan, newer: KeyMap::default(), older: KeyMap::default(), last_noted: None }
    }

    pub fn note(&mut self, key: KeyId, value: V, now: Instant) {
        if self.newer.len() >= GENERATION {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(key, (now, value));
        self.last_noted = Some(now);
    }

    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.last_noted.is_some()
    }

    #[inline]
    pub fn get(&self, key: KeyId, now: Instant) -> Option<V> {
        self.last_noted?;
        let &(noted, value) = self.newer.get(&key).or_else(|| self.older.get(&key))?;
        (now < noted + self.lifespan).then_some(value)
    }

    #[inline]
    pub fn take(&mut self, key: KeyId, now: Instant) -> Option<V> {
        let value = self.get(key, now)?;
        self.newer.remove(&key);
        self.older.remove(&key);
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
        let (now, flood) = (Instant::now(), GENERATION as u64 * 3);
        let mut recent = Recent::new(Duration::from_secs(1));
        (0..=flood).for_each(|key| recent.note(KeyId(key), (), now));
        assert_eq!([recent.get(KeyId(0), now), recent.get(KeyId(flood - 1000), now)], [None, Some(())]);
        assert!(recent.newer.len() + recent.older.len() <= 2 * GENERATION);
    }
}
