//! A server's clock, so that every sidecar agrees on when a value expires. This host's is never used.

use std::{
    cell::Cell,
    rc::Rc,
    time::{Duration, Instant},
};

use crate::{
    protect::envelope::UnixMillis,
    resp::{self, reply},
};

/// A moment here, and the time since the Unix epoch that it was there.
#[derive(Clone, Copy)]
struct Anchor(Instant, Duration);

impl Anchor {
    #[inline]
    fn at(self, now: Instant) -> Duration {
        self.1 + now.saturating_duration_since(self.0)
    }
}

#[derive(Default)]
pub struct Clock {
    own: Cell<Option<Anchor>>,
    /// The time from whichever server told it last, which stands in for a server that has not been reached
    /// yet.
    latest: Rc<Cell<Option<Anchor>>>,
    /// The last answer is kept, because a whole batch of commands asks about the same moment.
    last_read: Cell<Option<(Instant, UnixMillis)>>,
}

impl Clock {
    /// The clock of another server of the same deployment.
    pub fn sibling(&self) -> Self {
        Self { latest: self.latest.clone(), ..Self::default() }
    }

    pub fn is_set(&self) -> bool {
        self.own.get().is_some()
    }

    /// `None` until some server has told the time.
    #[inline(always)]
    pub fn read(&self, now: Instant) -> Option<UnixMillis> {
        match self.last_read.get() {
            Some((at, time)) if at == now => Some(time),
            _ => self.read_anew(now),
        }
    }

    #[inline(never)]
    fn read_anew(&self, now: Instant) -> Option<UnixMillis> {
        let time = UnixMillis(self.own.get().or(self.latest.get())?.at(now).as_millis() as u64);
        self.last_read.set(Some((now, time)));
        Some(time)
    }

    pub fn set(&self, told: Duration, asked: Instant, now: Instant) {
        // Redis read its clock during the round trip. Moving ours no further than
        // that proves keeps a slow reply from skewing it.
        let time = self.own.get().map_or(told, |own| own.at(now).clamp(told, told + (now - asked)));
        self.own.set(Some(Anchor(now, time)));
        self.latest.set(self.own.get());
        self.last_read.set(None);
    }
}

/// Reads the time from the reply to `TIME`.
pub fn told_by_time(frame: &[u8]) -> Option<Duration> {
    let mut parts =
        reply::elements(frame)?.map(|part| u64::try_from(resp::integer(reply::bulk(part)?)?).ok());
    Some(Duration::from_secs(parts.next()??.min(1 << 38)) + Duration::from_micros(parts.next()??))
}

/// Works out the time from the replies to `PEXPIRETIME`, `PTTL` and `PEXPIRETIME` again, provided that the
/// key kept one TTL throughout.
pub fn told_by_expiry(frames: &[u8]) -> Option<Duration> {
    let mut figures = reply::Frames(frames).map(|frame| u64::try_from(reply::integer(frame)?).ok());
    let (deadline, left) = (figures.next()??, figures.next()??);
    (figures.next()?? == deadline).then_some(Duration::from_millis(deadline.checked_sub(left)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn follows_redis_but_not_a_slow_reply() {
        let (clock, now) = (Clock::default(), Instant::now());
        assert_eq!(clock.read(now), None);
        clock.set(SECOND * 1000, now, now);
        assert_eq!(clock.read(now + SECOND), Some(UnixMillis(1_001_000)));
        clock.set(SECOND * 1000, now, now + SECOND * 3);
        assert_eq!(clock.read(now + SECOND * 3), Some(UnixMillis(1_003_000)));
    }

    #[test]
    fn a_server_goes_by_another_until_it_has_answered() {
        let (first, now) = (Clock::default(), Instant::now());
        let second = first.sibling();
        first.set(SECOND * 5, now, now);
        assert_eq!(second.read(now), Some(UnixMillis(5000)));
        second.set(SECOND * 9, now, now);
        assert_eq!([first.read(now), second.read(now)], [5000, 9000].map(|ms| Some(UnixMillis(ms))));
    }

    #[test]
    fn a_key_tells_the_time_only_if_its_ttl_stood_still() {
        let replies: [&[u8]; 3] =
            [b":9000\r\n:4000\r\n:9000\r\n", b":9000\r\n:4000\r\n:9500\r\n", b":-1\r\n:-1\r\n:-1\r\n"];
        assert_eq!(replies.map(told_by_expiry), [Some(SECOND * 5), None, None]);
    }
}
