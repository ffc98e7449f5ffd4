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
/// So many hang-ups in a row at one age are no cancelled requests.
const HANG_UPS_ALIKE: u32 = 3;
const MEMORY: Duration = Duration::from_secs(600);
/// One hang-up may be a cancelled request's.
const TRIAL_CUT: Duration = Duration::from_secs(120);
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

    /// Another sidecar's, which has `left` to run. It gains no time by being passed on.
    fn adopted(last: Option<Self>, to: T, left: Duration, now: Instant) -> Self {
        Self { to, until: now + left.min(FIRST_CUT), length: last.map_or(FIRST_CUT, |last| last.length) }
    }

    fn left(cut: Option<Self>, now: Instant) -> Option<(T, Duration)> {
        cut.filter(|cut| now < cut.until).map(|cut| (cut.to, cut.until - now))
    }

    pub fn in_force(cut: Option<Self>, now: Instant) -> Option<T> {
        Self::left(cut, now).map(|(to, _)| to)
    }
}

/// The latest hang-ups, all at one age, which no hold has outlived since.
#[derive(Clone, Copy)]
struct HangUps {
    age: Duration,
    since: Instant,
    count: u32,
}

#[derive(Default)]
pub struct Patience {
    waiting: BTreeSet<(Instant, ReadId)>,
    /// The longest hold that has ended in an answer lately, and when.
    survived: Option<(Duration, Instant)>,
    hang_ups: Option<HangUps>,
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

    /// The limit, and how long it has left.
    pub(super) fn limit_to_share(&self, now: Instant) -> Option<(Duration, Duration)> {
        Cut::left(self.timeout, now)
    }

    /// The same for a pool, once it is too late for later fills to take the guess back.
    pub(super) fn max_waiting_to_share(&self, now: Instant) -> Option<(usize, Duration)> {
        Cut::left(self.pool.filter(|cut| now + cut.length >= cut.until + LONGEST), now)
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
        self.hang_ups.take_if(|hang_ups| held > hang_ups.age);
        let held = self.limit(now).map_or(held, |limit| held.min(limit));
        if held >= self.survived(now) {
            self.survived = Some((held, now));
        }
    }

    /// Says whether this is news. A cancelled request hangs up too, at an age that others survive.
    /// So does a timeout that has been shortened since, but that strikes at the same age every time.
    pub(super) fn note_hang_up(&mut self, held: Duration, now: Instant) -> bool {
        let oldest = self.waiting.first().map_or(Duration::ZERO, |(arrived, _)| now - *arrived);
        let is_oldest_yet = held > self.survived(now) && oldest < held + SHORTEST_TIMEOUT;
        let is_timeout = held >= SHORTEST_TIMEOUT
            && (self.note_age_of_hang_up(held, now) || is_oldest_yet)
            && self.limit(now).is_none_or(|limit| held < limit);
        if is_timeout {
            let limit = within(held);
            let same_again = self.timeout.filter(|last| last.to.abs_diff(limit) <= limit / 4);
            let trial = Cut { to: limit, until: now + TRIAL_CUT, length: TRIAL_CUT };
            self.lower(if same_again.is_some() { Cut::after(same_again, limit, now) } else { trial });
        }
        is_timeout
    }

    /// Says whether clients keep hanging up at this age. Those of a process that dies go all at once.
    fn note_age_of_hang_up(&mut self, age: Duration, now: Instant) -> bool {
        let leeway = LEAD + age / 50;
        self.hang_ups.take_if(|earlier| earlier.age.abs_diff(age) > leeway);
        let alike = self.hang_ups.get_or_insert(HangUps { age, since: now, count: 0 });
        alike.count = alike.count.saturating_add(1);
        alike.count >= HANG_UPS_ALIKE && now > alike.since + leeway
    }

    fn lower(&mut self, cut: Cut<Duration>) {
        self.timeout = Some(cut);
        self.survived = self.survived.map(|(length, at)| (length.min(cut.to), at));
    }

    /// From another sidecar. No hang-up can have set a limit below the shortest timeout's.
    pub(super) fn adopt_limit(&mut self, limit: Duration, left: Duration, now: Instant) {
        if limit >= within(SHORTEST_TIMEOUT) && self.limit(now).is_none_or(|own| limit < own) {
            self.lower(Cut::adopted(self.timeout, limit, left, now));
        }
    }

    /// Nothing tells one process's connections from another's, so if half is too many, any is.
    pub(super) fn note_full_pool(&mut self, waiting: usize, now: Instant) {
        let most = if self.max_waiting(now).is_some() { 0 } else { waiting / 2 };
        self.pool_before = self.pool.replace(Cut::after(self.pool, most, now));
    }

    pub(super) fn adopt_max_waiting(&mut self, most: usize, left: Duration, now: Instant) {
        if self.max_waiting(now).is_none_or(|own| most < own) {
            self.pool_before = self.pool.replace(Cut::adopted(self.pool, most, left, now));
        }
    }

    pub(super) fn retract_full_pool(&mut self) {
        self.pool = self.pool_before.take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// The limit after these hang-ups, each a moment and an age, if a hold of 2 s has been survived.
    fn limit_after(hang_ups: [(u32, u32); 3]) -> Option<Duration> {
        let (now, mut patience) = (Instant::now(), Patience::default());
        patience.note_survived(MS * 2000, now);
        for (at, age) in hang_ups {
            patience.note_hang_up(MS * age, now + MS * at);
        }
        patience.limit(now + MS * 1000)
    }

    #[test]
    fn only_a_timeout_strikes_at_one_age_again_and_again() {
        assert_eq!(limit_after([(0, 503), (40, 498), (80, 500)]), Some(MS * 400));
        assert_eq!(limit_after([(0, 300), (40, 900), (80, 500)]), None, "cancelled requests");
        assert_eq!(limit_after([(0, 503), (0, 498), (1, 500)]), None, "a process that dies");
    }

    #[test]
    fn a_limit_lasts_longer_only_if_the_same_timeout_is_met_again() {
        let (mut now, mut patience) = (Instant::now(), Patience::default());
        let minutes = [500, 2000, 150, 150].map(|age| {
            assert!(patience.note_hang_up(MS * age, now));
            let (_, left) = patience.limit_to_share(now).unwrap();
            now += left;
            left.as_secs() / 60
        });
        assert_eq!(minutes, [2, 2, 2, 8]);
    }
}
