//! One event's access to the coordinator's parts, and the work that it has left to do.

use std::time::{Duration, Instant};

use super::{
    admission::Admission,
    event::{Action, ReadId, Reason, Report},
    flight::{Attempt, Flights},
    knowledge::Knowledge,
    lease::Terms,
    reads::{Reads, Stage},
    shapes::ShapeId,
};
use crate::protect::recent::KeyId;

pub struct Turn<'a> {
    pub reads: &'a mut Reads,
    pub flights: &'a mut Flights,
    pub known: &'a mut Knowledge,
    pub admission: &'a mut Admission,
    pub last_token: &'a mut u64,
    /// Subjects whose waiters must be judged again.
    pub changed: &'a mut Vec<KeyId>,
    /// Reads that must be.
    pub doubtful: Vec<ReadId>,
    pub now: Instant,
    pub out: &'a mut Vec<Action>,
}

impl Turn<'_> {
    pub fn report(&mut self, report: Report) {
        self.out.push(Action::Report(report));
    }

    /// Moves one of a read's wants to another stage, and keeps its flight's waiters in step.
    pub fn move_on(&mut self, id: ReadId, index: usize, stage: Stage) {
        let Some(before) = self.reads.touch(id).map(|read| read.move_on(index, stage, self.now)) else {
            return;
        };
        let Some(flight) = self.flights.touch(before.miss.subject) else { return };
        if !stage.is_open() {
            flight.waiters.remove(&id);
        }
        match (before.stage == Stage::Held, stage == Stage::Held) {
            (true, false) => flight.set_held(flight.held - 1, self.now),
            (false, true) => flight.set_held(flight.held + 1, self.now),
            _ => {}
        }
        if stage == Stage::Held && before.held_since.is_none() {
            let (subject, rule, waiters) = (flight.subject, flight.shape.rule, flight.held);
            self.report(Report::Held { subject, rule, waiters });
        }
    }

    /// Has the waiters read again, if they arrived at a time that `may_have_it`.
    pub fn wake(&mut self, subject: KeyId, may_have_it: impl Fn(Instant) -> bool) {
        let Some(flight) = self.flights.get(subject) else { return };
        let is_woken = |id: ReadId| {
            flight.lease.claimant() != Some(id)
                && self.reads.get(id).is_some_and(|read| may_have_it(read.reader.arrived))
        };
        let woken: Vec<_> =
            flight.waiters.iter().map(|(id, at)| (*id, *at)).filter(|it| is_woken(it.0)).collect();
        // Touched reads are settled last in, first out.
        woken.into_iter().rev().for_each(|(id, index)| self.move_on(id, index, Stage::Changed));
    }

    pub fn note_attempt(&mut self, subject: KeyId, note: impl FnOnce(&mut Attempt)) {
        if let Some(flight) = self.flights.touch(subject) {
            note(&mut flight.attempt);
        }
    }

    /// A lease of this shape has been waited for in vain, perhaps for all the time that it had.
    pub fn note_in_vain(&mut self, id: ShapeId, is_conclusive: bool) {
        let shape = self.known.shapes.get_mut(id);
        let was_held = shape.is_held();
        shape.note_in_vain(is_conclusive);
        if was_held && !shape.is_held() {
            self.report(Report::HoldsCut { shape: id, why: Reason::NoFill });
        }
    }

    pub fn terms(&mut self, by: ReadId, subject: KeyId) -> Option<Terms> {
        let flight = self.flights.get(subject)?;
        *self.last_token += 1;
        let (length, policy) =
            (self.known.lease_length(flight, self.now), self.known.shapes.policy(flight.shape));
        Some(Terms { by, token: *self.last_token, length, is_fenced: policy.fence })
    }

    /// A nil that nobody will answer says nothing of the database, so the automatic cap leaves it out.
    pub fn permit_length(&self, subject: KeyId, shape: ShapeId) -> Duration {
        let has_fixed_cap = self.admission.has_fixed_cap(shape.rule);
        if !has_fixed_cap && self.known.is_missing(subject, self.now) {
            return Duration::ZERO;
        }
        self.known.permit_length(shape, has_fixed_cap)
    }
}
