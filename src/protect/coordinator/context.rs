//! The coordinator's lasting state, and the context in which one event is handled.

use std::time::{Duration, Instant};

use super::{
    cap::Admission,
    event::{Action, Report},
    fill_times::RecentFills,
    flight::{Flight, Flights},
    ids::ReadId,
    lease::LeaseTerms,
    policy::{Fill, HoldPolicy, Situation, Waiter},
    reads::{Read, Reads, Stage},
    shapes::Shapes,
    tuning::Tuning,
};
use crate::protect::recent::{KeyId, Recent};

/// The state that the coordinator keeps from one event to the next.
pub struct Core {
    pub tuning: Tuning,
    pub policy: Box<dyn HoldPolicy>,
    pub reads: Reads,
    pub flights: Flights,
    pub shapes: Shapes,
    pub admission: Admission,
    pub recent_fills: RecentFills,
    /// The subjects that nobody fills. They are not waited for until they are written.
    pub unfilled: Recent<()>,
    pub last_token: u64,
    /// The subjects whose waiters must be judged again.
    pub changed: Vec<KeyId>,
}

/// Gathers the facts about a flight's fill that the holding policy goes by.
pub fn fill_of<'a>(flight: &Flight, shapes: &'a Shapes, admission: &Admission, now: Instant) -> Fill<'a> {
    Fill {
        subject: flight.subject,
        shape: flight.shape,
        settings: shapes.settings(flight.shape),
        times: shapes.get(flight.shape).fills,
        started: flight.lease.started(),
        nils: flight.lease.record().map_or(1, |record| record.nils),
        is_own: matches!(flight.lease.state(), super::lease::State::Ours { .. }),
        was_repeated: flight.was_repeated,
        crowded_time: admission.crowded_time(flight.shape, shapes, now),
    }
}

pub fn waiter_of(read: &Read, situation: Situation, is_held: bool, waiting: usize) -> Waiter {
    let (arrived, library) = (read.reader.arrived, read.reader.library);
    Waiter { arrived, library, situation, is_held, waiting, stalled_since: read.stalled_since }
}

impl Core {
    pub fn late_after(&self, flight: &Flight, now: Instant) -> Duration {
        self.policy.late_after(&fill_of(flight, &self.shapes, &self.admission, now), now)
    }

    pub fn lease_length(&self, flight: &Flight, now: Instant) -> Duration {
        let learned = |_| (self.late_after(flight, now) * 2).max(self.tuning.shortest_lease);
        let learned = self.shapes.get(flight.shape).fills.typical().map(learned);
        self.shapes.settings(flight.shape).lease.or(learned).unwrap_or(self.tuning.first_lease)
    }

    pub fn is_unfilled(&self, subject: KeyId, now: Instant) -> bool {
        self.unfilled.get(subject, now).is_some()
    }

    /// Finds the eligible waiter that has waited least. A reply cannot overtake another on its connection,
    /// so if that waiter's connection has an earlier one, the earlier one is chosen.
    pub fn newest_waiter(
        &self,
        flight: &Flight,
        is_eligible: impl Fn(&Read, usize) -> bool,
    ) -> Option<(ReadId, usize)> {
        let eligible = flight.waiters.iter().filter_map(|(&id, &index)| {
            let read = self.reads.get(id).filter(|read| is_eligible(read, index))?;
            Some((id, index, read.reader.origin.connection))
        });
        let (.., connection) = eligible.clone().next_back()?;
        eligible.into_iter().find(|it| it.2 == connection).map(|(id, index, _)| (id, index))
    }
}

/// One event's view of the coordinator: its state, the time, and the actions that have resulted so far.
pub struct Context<'a> {
    pub core: &'a mut Core,
    /// The reads whose verdicts must be worked out again.
    pub unjudged: Vec<ReadId>,
    pub now: Instant,
    pub out: &'a mut Vec<Action>,
}

impl Context<'_> {
    pub fn report(&mut self, report: Report) {
        self.out.push(Action::Report(report));
    }

    /// Moves one of a read's misses to another stage, and keeps its flight's waiters in step.
    pub fn set_stage(&mut self, id: ReadId, index: usize, stage: Stage) {
        let Core { reads, flights, changed, .. } = self.core;
        let Some(before) = reads.touch(id).map(|read| read.set_stage(index, stage, self.now)) else { return };
        let Some(flight) = flights.touch(before.miss.subject) else { return };
        if !stage.is_open() {
            flight.waiters.remove(&id);
        }
        if flight.candidate.take_if(|(read, _)| *read == id && stage != Stage::Queued).is_some() {
            changed.push(flight.subject);
        }
        flight.held =
            flight.held + usize::from(stage == Stage::Held) - usize::from(before.stage == Stage::Held);
        if stage == Stage::Held && before.held_since.is_none() {
            let (subject, rule, waiters) = (flight.subject, flight.shape.rule, flight.held);
            self.report(Report::Held { subject, rule, waiters });
        }
    }

    /// Makes waiters read the subject again. `is_chosen` picks them by their id and time of arrival.
    pub fn wake(&mut self, subject: KeyId, is_chosen: impl Fn(ReadId, Instant) -> bool) {
        let Some(flight) = self.core.flights.get(subject) else { return };
        let is_woken = |id: ReadId| {
            flight.lease.claimant() != Some(id)
                && self.core.reads.get(id).is_some_and(|read| is_chosen(id, read.reader.arrived))
        };
        let woken: Vec<_> =
            flight.waiters.iter().map(|(id, at)| (*id, *at)).filter(|it| is_woken(it.0)).collect();
        // Touched reads are settled last in, first out, so reversing keeps them in order of arrival.
        woken.into_iter().rev().for_each(|(id, index)| self.set_stage(id, index, Stage::Changed));
    }

    /// Draws up a new lease of the subject for a read, with a token that no other lease has.
    pub fn terms(&mut self, by: ReadId, subject: KeyId) -> Option<LeaseTerms> {
        let length = self.core.lease_length(self.core.flights.get(subject)?, self.now);
        self.core.last_token += 1;
        Some(LeaseTerms { by, token: self.core.last_token, length, is_for_exists: false })
    }
}
