//! The gate for `max_fills` and `max_miss_rate`, which limit one sidecar.

use std::time::{Duration, Instant};

use super::queue::{GateStatus, Queue, Ticket};
use crate::protect::{
    coordinator::ids::ReadId,
    rules::{Caps, Priority},
};

/// How often the queue looks for room that time alone has freed.
const TICK: Duration = Duration::from_millis(5);

#[derive(Debug, Default)]
pub struct Limiter {
    pub caps: Caps,
    fills: usize,
    /// The level of the leaky bucket for `max_miss_rate`. Each nil adds one, and time drains it.
    debt: f64,
    /// When `debt` was last brought up to date.
    settled: Option<Instant>,
    queue: Queue,
    next_tick: Option<Instant>,
}

impl Limiter {
    pub fn enter(&mut self, ticket: Ticket, now: Instant) -> GateStatus {
        let is_first = self.queue.first_key_value().is_none_or(|(first, _)| ticket.place() < *first);
        if is_first && self.has_room(ticket.priority, now) {
            self.take(now);
            return GateStatus::Granted;
        }
        self.queue.insert(ticket.place(), ticket);
        GateStatus::Queued
    }

    /// A permit that has led to no nil costs the rate nothing.
    pub fn leave(&mut self, ticket: &Ticket, was_used: bool) {
        if self.queue.remove(&ticket.place()).is_none() {
            self.fills -= 1;
            self.debt = (self.debt - f64::from(u8::from(!was_used))).max(0.0);
        }
    }

    /// Lets the first read in the queue pass, if there is room for it.
    pub fn admit_next(&mut self, now: Instant) -> Option<ReadId> {
        let first = self.queue.values().next().copied();
        self.next_tick = first.and(self.caps.max_miss_rate).map(|_| now + TICK);
        let ticket = first.filter(|ticket| self.has_room(ticket.priority, now))?;
        self.queue.pop_first();
        self.take(now);
        Some(ticket.read)
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.next_tick
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Optional reads leave a quarter of each cap to the others.
    fn has_room(&self, priority: Priority, now: Instant) -> bool {
        let share = |cap: f64| if priority == Priority::Optional { cap - (cap / 4.0).floor() } else { cap };
        self.caps.max_fills.is_none_or(|most| (self.fills as f64) < share(most as f64))
            && self.caps.max_miss_rate.is_none_or(|rate| self.debt(now) + 1.0 <= share(rate.max(1.0)))
    }

    fn take(&mut self, now: Instant) {
        self.fills += 1;
        (self.debt, self.settled) = (self.debt(now) + 1.0, Some(now));
    }

    fn debt(&self, now: Instant) -> f64 {
        let repaid = |(rate, settled): (f64, Instant)| self.debt - rate * (now - settled).as_secs_f64();
        self.caps.max_miss_rate.zip(self.settled).map_or(0.0, repaid).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn take_all(limiter: &mut Limiter, priority: Priority, now: Instant) -> usize {
        (0..1000).take_while(|_| limiter.has_room(priority, now).then(|| limiter.take(now)).is_some()).count()
    }

    #[test]
    fn optional_reads_leave_room_for_the_rest() {
        let now = Instant::now();
        let mut limiter =
            Limiter { caps: Caps { max_fills: Some(20), ..Caps::default() }, ..Limiter::default() };
        assert_eq!(take_all(&mut limiter, Priority::Optional, now), 15);
        assert_eq!(take_all(&mut limiter, Priority::Normal, now), 5);
        limiter.fills -= 1;
        assert_eq!(take_all(&mut limiter, Priority::Normal, now), 1);
    }

    proptest! {
        #[test]
        fn a_rate_allows_one_seconds_burst_and_no_more(rate in 1..200_u32, pauses in vec(0..1500_u64, 0..20)) {
            let start = Instant::now();
            let mut limiter = Limiter { caps: Caps { max_miss_rate: Some(rate.into()), ..Caps::default() }, ..Limiter::default() };
            let (mut now, mut given) = (start, take_all(&mut limiter, Priority::Normal, start));
            prop_assert_eq!(given, rate as usize);
            for pause in pauses {
                now += Duration::from_millis(pause);
                let burst = take_all(&mut limiter, Priority::Normal, now);
                given += burst;
                prop_assert!(burst <= rate as usize && (pause <= 1000 || burst == rate as usize));
                prop_assert!(given as f64 <= f64::from(rate) * ((now - start).as_secs_f64() + 1.001));
            }
        }
    }
}
