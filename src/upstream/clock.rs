//! A server's clock, so that every sidecar agrees on when a value expires.

use std::{
    cell::Cell,
    time::{Duration, Instant, SystemTime},
};

use crate::{protect::envelope::UnixMillis, resp::reply};

pub struct Clock {
    /// A moment here, and the time since the Unix epoch that it was there.
    anchor: Cell<(Instant, Duration)>,
    /// A whole batch of commands asks about the same moment.
    last_read: Cell<Option<(Instant, UnixMillis)>>,
    has_heard_from_redis: Cell<bool>,
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn wall_time() -> UnixMillis {
    UnixMillis(since_epoch().as_millis() as u64)
}

impl Default for Clock {
    fn default() -> Self {
        Self {
            anchor: Cell::new((Instant::now(), since_epoch())),
            last_read: Cell::new(None),
            has_heard_from_redis: Cell::new(false),
        }
    }
}

impl Clock {
    #[inline(always)]
    pub fn read(&self, now: Instant) -> UnixMillis {
        match self.last_read.get() {
            Some((at, time)) if at == now => time,
            _ => self.read_anew(now),
        }
    }

    #[inline(never)]
    fn read_anew(&self, now: Instant) -> UnixMillis {
        let time = UnixMillis(self.precisely(now).as_millis() as u64);
        self.last_read.set(Some((now, time)));
        time
    }

    #[inline]
    fn precisely(&self, now: Instant) -> Duration {
        let (here, there) = self.anchor.get();
        there + now.saturating_duration_since(here)
    }

    /// Takes in the reply to a `TIME`. Without permission for that, this host's clock has to do.
    pub fn set(&self, time: &[u8], asked: Instant, now: Instant) {
        self.last_read.set(None);
        match parse(time) {
            // Redis read its clock during the round trip. Moving ours no further than
            // that proves keeps a slow reply from skewing it.
            Some(told) => {
                self.anchor.set((now, self.precisely(now).clamp(told, told + (now - asked))));
                self.has_heard_from_redis.set(true);
            }
            None if !self.has_heard_from_redis.get() => self.anchor.set((now, since_epoch())),
            None => {}
        }
    }
}

fn parse(time: &[u8]) -> Option<Duration> {
    let mut parts =
        reply::elements(time)?.map(|part| u64::try_from(crate::resp::integer(reply::bulk(part)?)?).ok());
    Some(Duration::from_secs(parts.next()??.min(1 << 38)) + Duration::from_micros(parts.next()??))
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT_1000_S: &[u8] = b"*2\r\n$4\r\n1000\r\n$1\r\n0\r\n";

    #[test]
    fn follows_redis_but_not_a_slow_reply() {
        let (clock, now, second) = (Clock::default(), Instant::now(), Duration::from_secs(1));
        clock.set(AT_1000_S, now, now);
        assert_eq!(clock.read(now + second), UnixMillis(1_001_000));
        clock.set(AT_1000_S, now, now + second * 3);
        clock.set(b"-NOPERM\r\n", now, now + second * 3);
        assert_eq!(clock.read(now + second * 3), UnixMillis(1_003_000));
    }
}
