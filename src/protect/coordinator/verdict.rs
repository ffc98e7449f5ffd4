//! What is to be done with a read that lacks a subject, given the state of that subject's lease.

use std::time::Instant;

use super::{
    account::Reason,
    event::{Cancel, MissKind},
    flight::{Errand, Flight},
    ids::ReadId,
    lease::State,
    policy::{Fill, Situation},
    reads::{BatchHas, Read, Stage},
    turn::{Parts, fill_of, waiter_of},
};

/// A lease that keeps slipping away must not keep a read, or Redis, busy.
const MAX_CLAIMS: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Get a permit, and then run this errand for the flight.
    Run(Errand),
    /// Wait for another read's claim.
    Join,
    Hold(Instant, Situation),
    Reread,
    Stale,
    Nil(Reason),
    /// A nil that should lead to no query, and so needs no permit.
    Pass(Reason),
}

pub fn judge(parts: &mut Parts, id: ReadId, index: usize, now: Instant) -> Option<Verdict> {
    let is_unfilled = parts.is_unfilled(parts.reads.get(id)?.wants()[index].miss.subject, now);
    let Parts { reads, flights, shapes, admission, policy, .. } = parts;
    let read = reads.get(id)?;
    let want = read.wants()[index];
    let flight = flights.get(want.miss.subject)?;
    let (fill, kind) = (fill_of(flight, shapes, admission, now), want.miss.kind);
    let errand = flight.candidate.filter(|(candidate, _)| *candidate == id).map(|(_, errand)| errand);
    let undrained_until = flight.nils.newest_listed().filter(|_| fill.settings.fence);
    let undrained_until =
        undrained_until.map(|nil| nil.at + policy.late_after(&fill, now)).filter(|at| now < *at);
    let may_wait = fill.settings.may_wait() && read.cancelled.is_none() && !is_unfilled;
    let mut hold = |fill: &Fill, situation| {
        let waiter =
            waiter_of(read, situation, want.held_since.is_some(), reads.waiting_beside(read.reader.origin));
        let stall_ends = read.stalled_since.map(|since| since + fill.settings.max_stall);
        let until = stall_ends.into_iter().fold(policy.judge(&waiter, fill, now)?, Instant::min);
        if now < until { Ok(until) } else { Err(Reason::SharedConnection) }
    };
    let owes_a_fill =
        reads.batch_has(read.reader.origin, now) == BatchHas::Lease && !is_won_by_its_batch(read, flight);
    let verdict = match (flight.lease.state(), errand) {
        _ if kind == MissKind::Exists && flight.has_told_a_read_nil => {
            return Some(Verdict::Pass(Reason::Other));
        }
        (State::Free(_), Some(Errand::Reload)) => Verdict::Run(Errand::Reload),
        (_, Some(Errand::Reload)) => Verdict::Reread,
        (State::Free(_), _) if want.claims >= MAX_CLAIMS => Verdict::Nil(Reason::Other),
        // An `EXISTS` takes the lease only while others gain by waiting for such leases.
        (State::Free(_), _) if kind == MissKind::Exists => {
            match may_wait && hold(&Fill { started: now, ..fill }, Situation::AfterExists).is_ok() {
                true => Verdict::Run(Errand::Lead),
                false => Verdict::Nil(Reason::Other),
            }
        }
        // Under a fence, a fill that began now could not be told from the outdated one that is under way.
        (State::Free(_), _) => match undrained_until.filter(|_| may_wait && !owes_a_fill) {
            Some(_) if kind == MissKind::Stale => Verdict::Stale,
            Some(drained) => hold(&fill, Situation::Ordinary).map_or(Verdict::Run(Errand::Lead), |until| {
                Verdict::Hold(until.min(drained), Situation::Ordinary)
            }),
            None => Verdict::Run(Errand::Lead),
        },
        // The caller of an `EXISTS` may only be asking, so a read takes its lease away.
        (State::Ours { record, .. } | State::Theirs(record), _)
            if record.is_won_by_exists() && kind != MissKind::Exists && want.claims < MAX_CLAIMS =>
        {
            Verdict::Run(Errand::Lead)
        }
        _ if kind == MissKind::Stale => Verdict::Stale,
        (State::Claiming { .. }, _) => Verdict::Join,
        (_, Some(Errand::Probe)) => Verdict::Run(Errand::Probe),
        _ if read.cancelled == Some(Cancel::InTheWay) => Verdict::Nil(Reason::SharedConnection),
        _ if is_unfilled => Verdict::Nil(Reason::NoFill),
        _ if !may_wait => Verdict::Nil(Reason::Other),
        (State::Ours { record, .. } | State::Theirs(record), _) => {
            let is_full = fill.settings.max_held.is_some_and(|most| flight.held >= most);
            let situation = situation_of(read, kind, flight, record.is_won_by_exists());
            if kind == MissKind::Exists && !record.is_won_by_exists() {
                Verdict::Nil(Reason::Other)
            } else if owes_a_fill {
                // Two callers that each hold a lease must not wait for each other.
                Verdict::Nil(Reason::OwnFill)
            } else if is_full && want.stage != Stage::Held {
                Verdict::Nil(Reason::PoolFull)
            } else {
                match hold(&fill, situation) {
                    Ok(until) => Verdict::Hold(until, situation),
                    Err(Reason::OwnFill) => Verdict::Pass(Reason::OwnFill),
                    Err(why) => Verdict::Nil(why),
                }
            }
        }
    };
    Some(match verdict {
        Verdict::Nil(_) | Verdict::Pass(_) if flight.has_value => Verdict::Reread,
        Verdict::Nil(why) if kind == MissKind::Exists => Verdict::Pass(why),
        verdict => verdict,
    })
}

fn situation_of(read: &Read, kind: MissKind, flight: &Flight, is_won_by_exists: bool) -> Situation {
    let is_own = is_on_fillers_connection(read, flight);
    if is_own && !flight.was_repeated && !is_won_by_its_batch(read, flight) {
        Situation::FirstRepeat
    } else if is_own {
        Situation::OwnConnection
    } else if kind == MissKind::Refused || flight.nils.newest_listed().is_some_and(|nil| nil.is_error) {
        Situation::AfterError
    } else if is_won_by_exists {
        Situation::AfterExists
    } else {
        Situation::Ordinary
    }
}

/// Whether the read's connection has been given a nil for the subject that it has yet to answer.
pub fn is_on_fillers_connection(read: &Read, flight: &Flight) -> bool {
    flight.nils.on(read.reader.origin.connection).is_some_and(|nil| !nil.is_void)
        || is_won_by_its_batch(read, flight)
}

fn is_won_by_its_batch(read: &Read, flight: &Flight) -> bool {
    let origin = read.reader.origin;
    matches!(flight.lease.state(), State::Ours { .. })
        && flight
            .holder
            .is_some_and(|(_, connection, batch)| (connection, batch) == (origin.connection, origin.batch))
}
