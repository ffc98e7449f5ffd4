//! Decides when a hot key is due for an early refresh.
//!
//! A plain value does not say when it expires. So a key that is read often has its TTL looked up, and is
//! due during its last two fill times. One reader is then told that it is missing, and recomputes it.

use std::time::{Duration, Instant};

use super::recent::{KeyId, KeyMap};

/// A key is hot after this many reads with no write between them.
const HOT_READS: u32 = 4;
/// A key that nobody has read for this long is forgotten.
const IDLE: Duration = Duration::from_secs(1);
/// Somebody else may change a TTL, so it is looked up again after this many reads, but no sooner than [`IDLE`].
const READS_PER_RECHECK: u32 = 64;
/// Over time, lookups add at most one command to this many reads.
const READS_PER_LOOKUP: u32 = 32;
/// This many lookups may be saved up, so that all the keys of a large `MGET` get theirs together.
const SAVED_LOOKUPS: u32 = 1024;
const LONGEST_WINDOW: Duration = Duration::from_secs(5);
const MAX_KEYS: usize = 7000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fresh,
    /// The key is fresh as far as is known. The caller should look up its TTL for [`Deadlines::learn`].
    LookUp,
    Due,
}

/// Redis's answer about a key's TTL.
#[derive(Clone, Copy, Debug)]
pub struct TtlReading {
    pub asked: Instant,
    /// `None` if the key is absent or has no TTL.
    pub left: Option<Duration>,
}

/// The time during which a value is due.
#[derive(Clone, Copy)]
struct Window {
    opens: Instant,
    /// Redis has dropped the value by then.
    closes: Instant,
}

struct Tracked {
    /// The reads since the last write or lookup.
    reads: u32,
    /// Whether the key has been read since the last sweep.
    was_read: bool,
    has_been_looked_up: bool,
    /// When the key was last written or looked up. An answer that was asked for earlier is out of date.
    since: Instant,
    window: Option<Window>,
}

/// The deadlines of the keys that are being read most, in bounded memory.
#[derive(Default)]
pub struct Deadlines {
    keys: KeyMap<Tracked>,
    /// Each lookup adds [`READS_PER_LOOKUP`] to this, and each read takes one off.
    debt: u32,
    swept: Option<Instant>,
}

impl Tracked {
    fn new(now: Instant) -> Self {
        Self { reads: 0, was_read: true, has_been_looked_up: false, since: now, window: None }
    }
}

impl Deadlines {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Takes in a read that found a value. A read that was `sent` before the deadline may have found the old
    /// value, however late its reply is.
    #[inline]
    pub fn note_read(&mut self, key: KeyId, sent: Instant, now: Instant) -> Verdict {
        self.debt = self.debt.saturating_sub(1);
        let Some(tracked) = self.keys.get_mut(&key) else {
            if self.keys.len() < MAX_KEYS {
                self.keys.insert(key, Tracked { reads: 1, ..Tracked::new(now) });
            }
            return Verdict::Fresh;
        };
        match tracked.window {
            Some(window) if sent > window.closes => *tracked = Tracked::new(now),
            Some(window) if now >= window.opens => return Verdict::Due,
            _ => {}
        }
        (tracked.reads, tracked.was_read) = (tracked.reads.saturating_add(1), true);
        let is_time = match tracked.has_been_looked_up {
            true => tracked.reads >= READS_PER_RECHECK && now >= tracked.since + IDLE,
            false => tracked.reads >= HOT_READS,
        };
        if !is_time || self.debt >= SAVED_LOOKUPS * READS_PER_LOOKUP {
            return Verdict::Fresh;
        }
        self.debt += READS_PER_LOOKUP;
        (tracked.reads, tracked.has_been_looked_up, tracked.since) = (0, true, now);
        Verdict::LookUp
    }

    /// Takes in a key's TTL, with the time that such a key takes to fill.
    pub fn learn(&mut self, key: KeyId, reading: TtlReading, fill_time: Duration, now: Instant) {
        let Some(tracked) = self.keys.get_mut(&key).filter(|it| it.since <= reading.asked) else { return };
        tracked.window = reading.left.and_then(|left| {
            let deadline = now.checked_add(left)?;
            // The value's whole life is not known, but what is left of it is no longer than that.
            let opens = deadline - (fill_time * 2).min(LONGEST_WINDOW).min(left / 4);
            // Redis rounds to milliseconds, and keeps a value through the whole of its last one.
            let closes = deadline + Duration::from_millis(1);
            let is_same_value = |old: &Window| reading.asked + left <= old.closes + Duration::from_millis(1);
            Some(match tracked.window.filter(is_same_value) {
                Some(old) => Window { opens: opens.min(old.opens), closes: closes.min(old.closes) },
                None => Window { opens, closes },
            })
        });
    }

    /// Takes in a write that may have changed the key's value or its TTL.
    #[inline]
    pub fn note_write(&mut self, key: KeyId, now: Instant) {
        if let Some(tracked) = self.keys.get_mut(&key) {
            *tracked = Tracked::new(now);
        }
    }

    /// The key's deadline, if the key is due.
    pub fn due_until(&self, key: KeyId, now: Instant) -> Option<Instant> {
        let window = self.keys.get(&key)?.window?;
        (window.opens..=window.closes).contains(&now).then_some(window.closes)
    }

    /// Makes the key due if it nearly is. Keys that one query loaded are then refreshed by one query too.
    pub fn bring_forward(&mut self, key: KeyId, now: Instant) {
        if let Some(window) = self.keys.get_mut(&key).and_then(|tracked| tracked.window.as_mut())
            && now + (window.closes - window.opens) / 2 >= window.opens
        {
            window.opens = window.opens.min(now);
        }
    }

    /// Forgets the keys that have cooled down.
    pub fn sweep(&mut self, now: Instant) {
        if self.swept.is_some_and(|swept| now < swept + IDLE) {
            return;
        }
        self.swept = Some(now);
        let is_due = |window: Window| (window.opens..=window.closes).contains(&now);
        self.keys.retain(|_, it| std::mem::take(&mut it.was_read) || it.window.is_some_and(is_due));
        if self.keys.is_empty() {
            self.keys.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: KeyId = KeyId(1);

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// A hot key whose TTL has just been looked up.
    fn hot(left_ms: u64, fill_ms: u64) -> (Deadlines, Instant) {
        let (mut deadlines, now) = (Deadlines::default(), Instant::now());
        let verdicts: Vec<_> = (0..5).map(|_| deadlines.note_read(KEY, now, now)).collect();
        assert_eq!(verdicts[2..], [Verdict::Fresh, Verdict::LookUp, Verdict::Fresh]);
        deadlines.learn(KEY, TtlReading { asked: now, left: Some(ms(left_ms)) }, ms(fill_ms), now);
        (deadlines, now)
    }

    #[test]
    fn the_window_is_two_fills_but_at_most_five_seconds_and_a_quarter_of_the_life() {
        for (left, fill, opens) in [(10_000, 100, 9800), (60_000, 9000, 55_000), (1000, 400, 750)] {
            let (mut deadlines, now) = hot(left, fill);
            let times = [opens - 1, opens, left + 1, left + 2].map(|at| now + ms(at));
            let due = times.map(|at| deadlines.note_read(KEY, at, at));
            assert_eq!(due, [Verdict::Fresh, Verdict::Due, Verdict::Due, Verdict::Fresh]);
        }
    }

    #[test]
    fn a_read_from_before_the_deadline_is_due_however_late_its_reply() {
        let (mut deadlines, now) = hot(1000, 100);
        assert_eq!(deadlines.note_read(KEY, now + ms(999), now + ms(1050)), Verdict::Due);
    }

    #[test]
    fn a_second_look_tells_the_same_value_from_a_new_one() {
        for (left, is_due) in [(Some(ms(100)), true), (Some(ms(10_000)), false), (None, false)] {
            let (mut deadlines, start) = hot(10_000, 100);
            let now = start + ms(9900);
            deadlines.learn(KEY, TtlReading { asked: now, left }, ms(100), now);
            assert_eq!(deadlines.due_until(KEY, now).is_some(), is_due);
        }
    }

    #[test]
    fn a_write_outdates_the_deadline_and_any_lookup_under_way() {
        let (mut deadlines, start) = hot(10_000, 100);
        deadlines.note_write(KEY, start + ms(2));
        deadlines.learn(
            KEY,
            TtlReading { asked: start + ms(1), left: Some(ms(9999)) },
            ms(100),
            start + ms(3),
        );
        assert_eq!(deadlines.due_until(KEY, start + ms(9900)), None);
    }
}
