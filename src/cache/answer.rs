//! Writes a missed read's reply, and records who was told nil.

use std::time::Instant;

use super::{
    Context, Flight, Read, TxState,
    admission::Permit,
    lookup::{Found, Item},
    read::{Miss, Outcome},
};
use crate::{
    command::Class,
    protect::lease::{NilGrant, Phase},
    resp::encode,
};

impl Read {
    pub(super) fn answer(&self, items: &[Item], misses: &[Miss], permit: Option<Permit>) -> Vec<u8> {
        let (cache, context) = (&self.caller.cache, self.caller.context(TxState::Alone, Instant::now()));
        misses.iter().for_each(|miss| miss.note_hold_over(context.now));
        let error = misses.iter().find_map(|miss| match miss.outcome {
            Some(Outcome::Error(why)) => {
                Some(encode::error_reply(format_args!("ERR snowshed: rule {:?} {why}", miss.rule.name)))
            }
            _ => None,
        });
        if error.is_some() || self.caller.has_left.get() {
            misses.iter().for_each(|miss| self.give_up_lease(miss));
        }
        if let Some(error) = error {
            items.iter().for_each(|item| cache.telemetry.see_failed_read(context.db, item.key, item.rule));
            return error;
        }
        let (mut out, mut remaining) = (Vec::new(), misses.iter().peekable());
        if self.command.class == Class::MGet {
            encode::array(&mut out, items.len());
        }
        for (index, item) in items.iter().enumerate() {
            match remaining.next_if(|miss| miss.index == index) {
                Some(miss) if miss.outcome != Some(Outcome::Nil) => {
                    self.write_substitute(item, miss, &context, &mut out)
                }
                miss => {
                    miss.inspect(|miss| self.note_nil(miss, context.now));
                    cache.write_item(item, &context, &mut out);
                }
            }
        }
        if let Some(permit) = permit.filter(|_| !self.caller.has_left.get()) {
            permit.keep_until_filled(misses.iter().filter(|miss| miss.outcome == Some(Outcome::Nil)), self);
        }
        out
    }

    fn write_substitute(&self, item: &Item, miss: &Miss, context: &Context, out: &mut Vec<u8>) {
        self.give_up_lease(miss);
        self.caller.cache.telemetry.see_read(
            context.db,
            item.key,
            item.rule,
            miss.outcome == Some(Outcome::Fallback),
        );
        miss.rule.counters().origin_calls_saved.add_one();
        match (miss.outcome, item.found) {
            (Some(Outcome::Stale), Found::Stale(value, _)) => {
                miss.rule.counters().stale_served.add_one();
                encode::bulk(out, value);
            }
            (Some(Outcome::Absent), _) => {
                miss.rule.counters().refusals.add_one();
                encode::bulk(out, miss.rule.marker());
            }
            _ => {
                miss.rule.counters().fallbacks_served.add_one();
                encode::bulk(out, miss.rule.fallback.as_deref().unwrap_or_default());
            }
        }
    }

    fn note_nil(&self, miss: &Miss, now: Instant) {
        let (cache, Some(flight)) = (&self.caller.cache, &miss.flight) else { return };
        if self.caller.has_left.get() {
            return;
        }
        let has_won = self.holds_unused_lease(flight);
        flight.lease.borrow_mut().record_nil(NilGrant {
            read: self.origin,
            at: now,
            received: self.caller.received.get(),
        });
        cache.flights.keep(flight);
        miss.rule.counters().fills_awaited.add_one();
        if has_won {
            miss.rule.counters().leases_granted.add_one();
            // Their deadlines count from now.
            flight.wake_all();
        }
    }

    fn holds_unused_lease(&self, flight: &Flight) -> bool {
        flight.phase() == Phase::Won(self.origin) && flight.lease.borrow().awaits_its_nil()
    }

    /// No fill will come from this read, so another may have the lease.
    pub(super) fn give_up_lease(&self, miss: &Miss) {
        if let Some(flight) = miss.flight.as_ref().filter(|flight| self.holds_unused_lease(flight)) {
            self.caller.cache.end(flight);
        }
    }
}
