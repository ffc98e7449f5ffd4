//! How long one library's clients can be held, and how many of them at once.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::event::ReadId;

/// Within the timeout of almost any client.
pub const DEFAULT: Duration = Duration::from_millis(800);
const LONGEST: Duration = Duration::from_secs(10);
/// Time enough to hear of one waiter's hang-up before the next is as old.
const LEAD: Duration = Duration::from_millis(10);
/// A client that hangs up sooner has not timed out.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(90);
const MEMORY: Duration = Duration::from_secs(600);
const FIRST_CUT: Duration = Duration::from_secs(600);
const LONGEST_CUT: Duration = Duration::from_secs(24 * 3600);

/// What a timeout leaves for a hold.
pub fn within(timeout: Duration) -> Duration {
    (timeout / 5 * 4).min(LONGEST)
}

/// A lowered limit. It recovers, and lasts longer each time that it is needed again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut<T> {
    to: T,
    until: Instant,
    length: Duration,
}

impl<T: Copy> Cut<T> {
    pub fn after(last: Option<Self>, to: T, now: Instant) -> Self {
        let length = match last {
            Some(last) if now < last.until => last.length,
            Some(last) if now < last.until + LONGEST_CUT => (last.length * 4).min(LONGEST_CUT),
            _ => FIRST_CUT,
        };
        Self { to, until: now + length, length }
    }

    pub fn in_force(cut: Option<Self>, now: Instant) -> Option<T> {
        cut.filter(|cut| now < cut.until).map(|cut| cut.to)
    }
}

#[derive(Default)]
pub struct Patience {
    waiting: BTreeSet<(Instant, ReadId)>,
    /// The longest hold that has ended in an answer lately, and when.
    survived: Option<(Duration, Instant)>,
    timeout: Option<Cut<Duration>>,
    pool: Option<Cut<usize>>,
    /// What `pool` was before a guess that may yet be taken back.
    pool_before: Option<Cut<usize>>,
}

impl Patience {
    pub(super) fn waiting(&self) -> impl ExactSizeIterator<Item = ReadId> {
        self.waiting.iter().map(|(_, read)| *read)
    }

    pub(super) fn enter(&mut self, read: ReadId, arrived: Instant) {
        self.waiting.insert((arrived, read));
    }

    pub(super) fn leave(&mut self, read: ReadId, arrived: Instant) {
        self.waiting.remove(&(arrived, read));
    }

    /// The longest hold that hang-ups have left, if there have been any.
    pub fn limit(&self, now: Instant) -> Option<Duration> {
        Cut::in_force(self.timeout, now)
    }

    /// The most reads that may wait at once, if a pool has been found full.
    pub fn max_waiting(&self, now: Instant) -> Option<usize> {
        Cut::in_force(self.pool, now)
    }

    /// The same, once it is too late for later fills to take the guess back.
    pub(super) fn settled_max_waiting(&self, now: Instant) -> Option<usize> {
        Cut::in_force(self.pool.filter(|cut| now + cut.length >= cut.until + LONGEST), now)
    }

    pub fn survived(&self, now: Instant) -> Duration {
        self.survived.filter(|(_, at)| now < *at + MEMORY).map_or(Duration::ZERO, |(length, _)| length)
    }

    /// How long any number of reads may be held together.
    pub(super) fn proven(&self, now: Instant) -> Duration {
        let untried = self.timeout.map_or(DEFAULT, |cut| cut.to.min(DEFAULT));
        // Fills vary, and a hold that ends just short of one is the worst kind.
        untried.max(self.survived(now) * 5 / 4)
    }

    /// How long this read may be held. Past what is proven, one waiter stays ahead of all the others.
    pub(super) fn allows(&self, read: ReadId, arrived: Instant, most: Duration, now: Instant) -> Duration {
        let most = self.limit(now).map_or(most, |limit| limit.min(most));
        let is_abreast = |&(first, other): &(Instant, ReadId)| other != read && arrived < first + LEAD;
        if self.waiting.first().is_some_and(is_abreast) { most.min(self.proven(now)) } else { most }
    }

    pub(super) fn note_survived(&mut self, held: Duration, now: Instant) {
        if held >= self.survived(now) {
            self.survived = Some((held, now));
        }
    }

    /// Says whether this is news. A cancelled request hangs up too, at an age that others survive.
    pub(super) fn note_hang_up(&mut self, held: Duration, now: Instant) -> bool {
        let oldest = self.waiting.first().map_or(Duration::ZERO, |(arrived, _)| now - *arrived);
        let is_timeout = held >= SHORTEST_TIMEOUT
            && held > self.survived(now)
            && oldest < held + SHORTEST_TIMEOUT
            && self.limit(now).is_none_or(|limit| held < limit);
        if is_timeout {
            self.limit_to(within(held), now);
        }
        is_timeout
    }

    pub(super) fn limit_to(&mut self, limit: Duration, now: Instant) {
        self.timeout = Some(Cut::after(self.timeout, limit, now));
    }

    /// Nothing tells one process's connections from another's, so if half is too many, any is.
    pub(super) fn note_full_pool(&mut self, waiting: usize, now: Instant) {
        self.cap_waiting(if self.max_waiting(now).is_some() { 0 } else { waiting / 2 }, now);
    }

    pub(super) fn cap_waiting(&mut self, most: usize, now: Instant) {
        self.pool_before = self.pool.replace(Cut::after(self.pool, most, now));
    }

    pub(super) fn retract_full_pool(&mut self) {
        self.pool = self.pool_before.take();
    }
}
