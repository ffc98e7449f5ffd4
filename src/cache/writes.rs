//! What a write means for the leases, slots and notes of its keys.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use super::{Cache, Context, Flight};
use crate::{
    command::{Class, Command, Set},
    protect::{
        lease::{Fill, Origin, Phase},
        recent::KeyId,
    },
    resp::reply,
    stats::Upset,
};

impl Cache {
    /// Takes in Redis's reply to a command that was sent at `sent`.
    #[inline]
    pub fn acknowledged(self: &Rc<Self>, command: &Command, reply: &[u8], context: &Context, sent: Instant) {
        if command.writes
            && let Some(local) = &*self.local()
        {
            local.evict(command, context.now);
        }
        if command.writes && (command.class == Class::Flush || self.awaits_writes()) {
            self.note_write(command, reply, context, sent);
        }
    }

    #[inline]
    fn awaits_writes(&self) -> bool {
        !self.flights.is_empty()
            || self.admission.awaits_fills()
            || self.history.borrow().has_any_for_writes()
    }

    fn note_write(self: &Rc<Self>, command: &Command, reply: &[u8], context: &Context, sent: Instant) {
        let ids = command.keys().map(|key| (key, self.key_id(context.db, key)));
        let is_overwrite = match command.class {
            Class::Set(form) => {
                Set::parse(form, &command.request).is_some_and(|set| set.is_plain_overwrite())
            }
            class => class == Class::MSet,
        };
        let has_stored = matches!(command.class, Class::Set(_) | Class::MSet | Class::MSetNx)
            && (is_overwrite || matches!(reply, b"+OK\r\n" | b":1\r\n"));
        match command.class {
            _ if reply::has_code(reply, "NOPERM") || reply::has_code(reply, "ERR") => {}
            _ if reply::is_error(reply) => {
                // A fill that Redis has no room for is not worth waiting for.
                for (_, id) in ids.filter(|_| is_overwrite) {
                    self.void(self.flights.get(id), sent);
                    self.admission.note_written(id);
                }
            }
            Class::Flush => self.note_flush(command, context.db, sent),
            _ if command.deletes() => {
                for (_, id) in ids {
                    self.history.borrow_mut().just_written.take(id, context.now);
                    self.void(self.flights.get(id), sent);
                }
            }
            _ if has_stored => ids.for_each(|(_, id)| self.note_stored(id, context)),
            _ => {
                // Only Redis knows whether that left a value.
                for (_, id) in ids {
                    self.admission.note_written(id);
                    if let Some(flight) = self.flights.get(id).filter(|flight| flight.is_live(context.now)) {
                        let cache = self.clone();
                        tokio::task::spawn_local(async move { cache.check(&flight).await });
                    }
                }
            }
        }
    }

    /// Only a nil given before the delete was sent can have led to the old row.
    fn void(&self, flight: Option<Rc<Flight>>, sent: Instant) {
        let is_affected = |flight: &Rc<Flight>| {
            matches!(flight.phase(), Phase::Won(_) | Phase::Elsewhere)
                && flight.lease.borrow().started <= sent
        };
        flight.filter(is_affected).inspect(|flight| flight.enter(Phase::Void));
    }

    fn note_flush(&self, command: &Command, db: u32, sent: Instant) {
        self.upstream.counters.flushes.add_one();
        self.telemetry.upsets.note(Upset::Flush);
        tracing::warn!(
            "a client ran {}; `SNOWSHED EXPIRE pattern OVER seconds` refreshes keys without emptying the cache",
            command.request.arg(0).to_ascii_uppercase().escape_ascii()
        );
        let flights = self.flights.all().into_iter();
        flights
            .filter(|flight| flight.identity.db == db || !command.is("flushdb"))
            .for_each(|flight| self.void(Some(flight), sent));
    }

    pub(super) fn note_stored(&self, id: KeyId, context: &Context) {
        self.admission.note_written(id);
        self.history.borrow_mut().unheld.take(id, context.now);
        let Some(flight) = self.flights.get(id) else { return };
        let (rule, now) = (&flight.rule, context.now);
        let fill = flight.lease.borrow_mut().record_fill(
            context.connection,
            rule,
            &mut flight.shape.borrow_mut(),
            now,
        );
        self.end(&flight);
        match fill {
            Fill::First(took) => self.note_fill(&flight, took, now),
            Fill::Late(took) => {
                self.note_fill(&flight, took, now);
                if rule.state.late_fill_warning.allows(now) {
                    let shape = flight.shape.borrow().name.escape_ascii().to_string();
                    tracing::warn!(
                        "rule {:?}: `wait` is too short for {shape}, which took {} ms to fill; its reads are not held for now",
                        rule.name,
                        took.as_millis()
                    );
                }
            }
            Fill::Duplicate => rule.counters().duplicate_fills.add_one(),
            Fill::Unasked => {}
        }
    }

    fn note_fill(&self, flight: &Flight, took: Duration, now: Instant) {
        flight.rule.counters().fills.add_one();
        flight.rule.state.fill_times.record(took);
        self.telemetry.see_fill(flight.identity.db, &flight.key, &flight.rule, took, now);
        self.pace.borrow_mut().record(took, now);
        record_for_rule(flight, took, now);
    }

    /// A read has found a value for the key.
    #[inline]
    pub(super) fn note_present(&self, id: KeyId, now: Instant) {
        if let Some(flight) =
            self.flights.get(id).filter(|flight| !matches!(flight.phase(), Phase::Ended | Phase::Claiming))
        {
            self.end_with_fill_elsewhere(&flight, now);
        }
    }

    pub(super) fn end_with_fill_elsewhere(&self, flight: &Rc<Flight>, now: Instant) {
        self.history.borrow_mut().unheld.take(flight.id, now);
        // The moment of the fill is known only if it was being watched for.
        if flight.waiters() > 0 {
            let took = now - flight.lease.borrow().started;
            flight.shape.borrow_mut().record_fill(took, now);
            record_for_rule(flight, took, now);
        }
        self.end(flight);
    }

    /// Whether this write, arriving behind reads of its key on the same connection, is the fill that they wait for.
    pub fn is_awaited_fill(&self, command: &Command, id: KeyId, origin: Origin, replies_sent: u64) -> bool {
        let Some(flight) = self.flights.get(id) else { return false };
        let is_fill = match command.class {
            Class::Set(form) => Set::parse(form, &command.request).is_some_and(|set| {
                set.is_plain_overwrite() || flight.rule.fill_nx && !set.depends_on_old_value()
            }),
            class => class == Class::MSet,
        };
        let told = flight.lease.borrow().told_during(origin.connection, Instant::now());
        is_fill && told.is_some_and(|told| told.read.seq < replies_sent && origin.offset >= told.received)
    }
}

fn record_for_rule(flight: &Flight, took: Duration, now: Instant) {
    flight.rule.state.slowest_fill.update(|mut slowest| {
        slowest.record(took, now);
        slowest
    });
}
