//! The keys that are read often enough for a loader to refresh them unasked. Only names are kept.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use super::{
    envelope::{Lifetime, UnixMillis},
    recent::{KeyId, KeyMap},
};

/// A key is hot once it has had this many reads within [`WINDOW`].
const READS: u32 = 5;
const WINDOW: Duration = Duration::from_secs(10);
/// A hot key is remembered for this long, so that it can be loaded again after an outage with no hits.
const REMEMBERED: Duration = Duration::from_secs(600);
const MAX_KEYS: usize = 10_000;
const LONGEST_KEY: usize = 1024;

#[derive(Clone)]
pub struct HotKey {
    pub id: KeyId,
    pub db: u32,
    pub key: Rc<[u8]>,
    /// The lifetime of the value that was read last.
    pub lifetime: Lifetime,
}

struct Entry {
    key: HotKey,
    /// When the current window began, and how many reads it has had.
    window: (Instant, u32),
    last_hot: Option<Instant>,
    /// Whether a refresh of the current value has been started.
    is_refreshed: bool,
}

impl Entry {
    fn was_hot_within(&self, span: Duration, now: Instant) -> bool {
        self.last_hot.is_some_and(|at| now < at + span)
    }
}

#[derive(Default)]
pub struct HotKeys(KeyMap<Entry>);

impl HotKeys {
    pub fn note_read(&mut self, id: KeyId, db: u32, key: &[u8], lifetime: Lifetime, now: Instant) {
        if key.len() > LONGEST_KEY || self.0.len() >= MAX_KEYS && !self.0.contains_key(&id) {
            return;
        }
        let entry = self.0.entry(id).or_insert_with(|| Entry {
            key: HotKey { id, db, key: key.into(), lifetime },
            window: (now, 0),
            last_hot: None,
            is_refreshed: false,
        });
        if entry.key.lifetime != lifetime {
            (entry.key.lifetime, entry.is_refreshed) = (lifetime, false);
        }
        let (began, reads) = entry.window;
        entry.window = if now < began + WINDOW { (began, reads.saturating_add(1)) } else { (now, 1) };
        if entry.window.1 >= READS {
            entry.last_hot = Some(now);
        }
    }

    /// Offers each hot key that is about to expire, until `refresh` says that it has taken it on.
    pub fn offer_due(
        &mut self,
        now: Instant,
        time_at: impl Fn(&[u8]) -> UnixMillis,
        mut refresh: impl FnMut(&HotKey) -> bool,
    ) {
        for entry in self.0.values_mut().filter(|it| !it.is_refreshed && it.was_hot_within(WINDOW, now)) {
            entry.is_refreshed = is_due(entry.key.lifetime, time_at(&entry.key.key)) && refresh(&entry.key);
        }
    }

    /// Every key that has been hot lately, the most read first.
    pub fn remembered(&self) -> Vec<HotKey> {
        let mut hot: Vec<_> = self.0.values().filter(|entry| entry.last_hot.is_some()).collect();
        hot.sort_by_key(|entry| std::cmp::Reverse(entry.window.1));
        hot.iter().map(|entry| entry.key.clone()).collect()
    }

    pub fn sweep(&mut self, now: Instant) {
        // When the table is full, keys that have cooled must make room for those that are being read now.
        let is_full = self.0.len() >= MAX_KEYS;
        let is_still_read = is_full && self.0.values().any(|entry| now < entry.window.0 + WINDOW / 10);
        let memory = if is_still_read { WINDOW } else { REMEMBERED };
        self.0.retain(|_, entry| now < entry.window.0 + WINDOW || entry.was_hot_within(memory, now));
    }
}

/// A value is due in the last tenth of its TTL, which counts as 0.7 to 5 s, but never in the first half.
fn is_due(lifetime: Lifetime, time: UnixMillis) -> bool {
    let lead_ms = (lifetime.ttl_ms / 10).clamp(700, 5000).min(lifetime.ttl_ms / 2);
    time.plus(lead_ms) >= lifetime.expire_at
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Lifetime =
        Lifetime { expire_at: UnixMillis(20_000), written_at: UnixMillis(0), ttl_ms: 20_000, stale_ms: 0 };

    fn read(keys: &mut HotKeys, id: u64, times: u32, now: Instant) {
        (0..times).for_each(|_| keys.note_read(KeyId(id), 0, b"k", LIFETIME, now));
    }

    fn due(keys: &mut HotKeys, now: Instant, time: u64) -> Vec<u64> {
        let mut offered = Vec::new();
        keys.offer_due(now, |_| UnixMillis(time), |key| (offered.push(key.id.0), true).1);
        offered
    }

    #[test]
    fn only_a_hot_key_is_refreshed_and_only_once_near_its_end() {
        let (mut keys, now) = (HotKeys::default(), Instant::now());
        read(&mut keys, 1, READS, now);
        read(&mut keys, 2, READS - 1, now);
        assert_eq!([17_999, 18_000, 18_001].map(|time| due(&mut keys, now, time)), [vec![], vec![1], vec![]]);
    }

    #[test]
    fn a_key_that_has_cooled_is_left_to_expire_but_remembered_for_a_while() {
        let (mut keys, now) = (HotKeys::default(), Instant::now());
        read(&mut keys, 1, READS, now);
        assert!(due(&mut keys, now + WINDOW, 19_000).is_empty());
        let remembered_after = |span| {
            keys.sweep(now + span);
            keys.remembered().len()
        };
        assert_eq!([WINDOW, REMEMBERED].map(remembered_after), [1, 0]);
    }

    #[test]
    fn a_crawl_is_bounded_and_soon_forgotten() {
        let (mut keys, now) = (HotKeys::default(), Instant::now());
        (0..MAX_KEYS as u64 * 2).for_each(|id| read(&mut keys, id, 1, now));
        assert_eq!(keys.0.len(), MAX_KEYS);
        keys.sweep(now + WINDOW);
        assert!(keys.0.is_empty());
    }
}
