//! The slowest fills of the last few minutes, by key.

use std::time::{Duration, Instant};

use super::Subject;

const KEPT: usize = 10;
const MEMORY: Duration = Duration::from_secs(600);

pub struct SlowFill {
    pub subject: Subject,
    pub took: Duration,
    pub ended: Instant,
}

/// The fills are sorted with the slowest first, and each key appears only once.
#[derive(Default)]
pub struct SlowFills(Vec<SlowFill>);

impl SlowFills {
    pub fn offer(&mut self, took: Duration, now: Instant, subject: impl FnOnce() -> Subject) {
        let place = self.0.partition_point(|fill| fill.took >= took);
        if place == KEPT {
            return;
        }
        let subject = subject();
        match self
            .0
            .iter()
            .position(|fill| (fill.subject.db, fill.subject.name) == (subject.db, subject.name))
        {
            Some(known) if known < place => return,
            Some(known) => drop(self.0.remove(known)),
            None => self.0.truncate(KEPT - 1),
        }
        self.0.insert(place, SlowFill { subject, took, ended: now });
    }

    pub fn sweep(&mut self, now: Instant) {
        self.0.retain(|fill| now < fill.ended + MEMORY);
    }

    pub fn iter(&self) -> std::slice::Iter<'_, SlowFill> {
        self.0.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Name, *};

    #[test]
    fn each_key_is_listed_once_until_it_is_forgotten() {
        let (now, mut fills) = (Instant::now(), SlowFills::default());
        for (key, ms) in (1..=20).map(|key| (key, key)).chain([(20, 15), (12, 50)]) {
            let subject = || Subject { name: Name::new(&[key]), db: 0, rule: None };
            fills.offer(Duration::from_millis(ms.into()), now, subject);
        }
        let keys: Vec<_> = fills.iter().map(|fill| fill.subject.name.as_bytes()[0]).collect();
        assert_eq!(keys, [12, 20, 19, 18, 17, 16, 15, 14, 13, 11]);
        fills.sweep(now + MEMORY);
        assert_eq!(fills.iter().count(), 0);
    }
}
