//! Keeps a read waiting for other callers' fills, for as long as `protect::hold` says.

use std::{rc::Rc, time::Instant};

use super::{
    Flight, Read, Settled,
    flight::Seat,
    read::{Miss, Outcome},
};
use crate::protect::hold::{self, Release, Verdict, Waiter};

impl Miss {
    pub(super) fn note_hold_over(&self, now: Instant) {
        self.held_since.inspect(|since| self.rule.state.hold_times.record(now - *since));
    }

    fn note_held_in_vain(&self, flight: &Flight, now: Instant) {
        if self.held_since.is_some() {
            flight.shape.borrow_mut().doubt(flight.lease.borrow().started + self.rule.wait, now);
        }
    }
}

impl Read {
    /// Returns once each undecided key has been given nil, or its flight is over.
    pub(super) async fn hold(self: &Rc<Self>, misses: &mut [Miss]) {
        let mut waiting: Vec<(&mut Miss, Option<Seat>)> =
            misses.iter_mut().filter(|miss| miss.outcome.is_none()).map(|miss| (miss, None)).collect();
        while !waiting.is_empty() {
            let (mut still_waiting, mut wake_at) = (Vec::new(), None::<Instant>);
            for (miss, mut seat) in waiting {
                if let Some(until) = self.consider(miss, &mut seat).await {
                    wake_at = Some(wake_at.map_or(until, |earlier| earlier.min(until)));
                    still_waiting.push((miss, seat));
                }
            }
            waiting = still_waiting;
            if let Some(wake_at) = wake_at {
                drop(tokio::time::timeout_at(wake_at.into(), self.nudge.notified()).await);
            }
        }
    }

    /// Until when to wait for this key, if at all.
    async fn consider(self: &Rc<Self>, miss: &mut Miss, seat: &mut Option<Seat>) -> Option<Instant> {
        let (cache, flight, now) = (&self.caller.cache, miss.flight.clone()?, Instant::now());
        if self.settled.get() == Some(Settled::InTheWay) && seat.is_some() && flight.is_live(now) {
            self.caller.lose_patience_with(&flight.shape, now);
        }
        if self.is_settled() || seat.is_none() && flight.is_live(now) && !self.may_wait(miss, &flight, now) {
            miss.outcome = Some(Outcome::Nil);
            return None;
        }
        let place = seat.get_or_insert_with(|| flight.seat(self, now)).place;
        let waiter = Waiter {
            origin: self.origin,
            arrived: self.arrived,
            is_next: flight.is_first(place),
            alone_since: flight.alone_since.get(),
            owes_a_fill: self.pipeline_batch.owes_a_fill(),
        };
        let rule_fill = miss.rule.state.slowest_fill.get().get();
        let verdict =
            hold::judge(&flight.lease.borrow(), waiter, &miss.rule, &flight.shape.borrow(), rule_fill, now);
        match verdict {
            Verdict::HoldUntil(until) => {
                self.note_held(miss, &flight, now);
                return Some(until);
            }
            Verdict::Contend => return None,
            Verdict::TakeOver if Box::pin(cache.take_over(&flight)).await => {
                self.pipeline_batch.note_owed_fill();
                miss.note_held_in_vain(&flight, now);
            }
            Verdict::TakeOver => return Some(now),
            Verdict::Nil(Release::Deadline) if !flight.lease.borrow().awaits_its_nil() => {
                flight.lease.borrow_mut().timed_out |= miss.held_since.is_some();
                cache.history.borrow_mut().unheld.note(miss.id, (), now);
                if miss.held_since.is_some() {
                    miss.rule.counters().holds_timed_out.add_one();
                    flight.shape.borrow_mut().doubt(now, now);
                }
            }
            Verdict::Nil(Release::LoneWaiter) => miss.note_held_in_vain(&flight, now),
            Verdict::Nil(_) => {}
        }
        miss.outcome = Some(Outcome::Nil);
        None
    }

    fn may_wait(&self, miss: &Miss, flight: &Flight, now: Instant) -> bool {
        miss.rule.max_held.is_none_or(|most| flight.waiters() < most)
            && !self.caller.is_impatient_with(&flight.shape, now)
            && !self.caller.cache.is_unheld(miss.id, now)
    }

    fn note_held(&self, miss: &mut Miss, flight: &Rc<Flight>, now: Instant) {
        if miss.held_since.is_none() {
            miss.held_since = Some(now);
            miss.rule.counters().reads_held.add_one();
        }
        miss.rule.state.trend.borrow_mut().note_waiters(flight.waiters(), &flight.key);
        self.caller.cache.watch(flight);
    }
}
