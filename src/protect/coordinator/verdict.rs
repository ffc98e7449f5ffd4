//! What is to be done with a read that lacks a subject, given the state of that subject's lease.

use std::time::Instant;

use super::{
    account::Reason,
    context::{Core, fill_of, waiter_of},
    event::{Cancel, MissKind},
    flight::{Flight, Role},
    ids::ReadId,
    lease::State,
    policy::{Fill, Situation},
    reads::{BatchGrant, Read, Stage},
};

/// A lease that keeps slipping away must not keep a read, or Redis, busy.
const MAX_CLAIMS: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Get a permit, and then be told nil in this role, so that the caller runs the query.
    Query(Role),
    /// Wait for another read's claim.
    Join,
    /// Wait for the fill, at most until this time.
    Hold(Instant, Situation),
    /// Look at the subject again, since it may have a value.
    Reread,
    /// Take the old value.
    Stale,
    /// Get a permit, and then be told nil although somebody else may be filling.
    Nil(Reason),
    /// Be told nil with no permit, since the caller is not expected to run another query.
    NilWithoutPermit(Reason),
}

/// Says what to do about one of a read's misses. It is `None` if the read or its flight is gone.
pub fn judge(core: &mut Core, id: ReadId, index: usize, now: Instant) -> Option<Verdict> {
    let is_unfilled = core.is_unfilled(core.reads.get(id)?.misses()[index].miss.subject, now);
    let Core { reads, flights, shapes, admission, policy, .. } = core;
    let read = reads.get(id)?;
    let pending = read.misses()[index];
    let flight = flights.get(pending.miss.subject)?;
    let (fill, kind) = (fill_of(flight, shapes, admission, now), pending.miss.kind);
    let role = flight.candidate.filter(|(candidate, _)| *candidate == id).map(|(_, role)| role);
    // Under a fence, this is until when a caller that was told nil earlier may still write.
    let undrained_until = flight.nils.newest_listed().filter(|_| fill.settings.fence);
    let undrained_until =
        undrained_until.map(|nil| nil.at + policy.late_after(&fill, now)).filter(|at| now < *at);
    let is_second_look =
        kind == MissKind::Stale && flight.awaits_second_look(read.reader.origin.connection, &**policy);
    let may_wait = fill.settings.may_wait() && read.cancelled.is_none() && !is_unfilled;
    let mut hold = |fill: &Fill, situation| {
        let waiter = waiter_of(
            read,
            situation,
            pending.held_since.is_some(),
            reads.waiting_beside(read.reader.origin),
        );
        let stall_ends = read.stalled_since.map(|since| since + fill.settings.max_stall);
        let until = stall_ends.into_iter().fold(policy.judge(&waiter, fill, now)?, Instant::min);
        if now < until { Ok(until) } else { Err(Reason::SharedConnection) }
    };
    // An unleased key stays nil, so its caller runs a query however long it waits for the others.
    let owes_a_fill = read.reader.has_unleased
        || reads.batch_grant(read.reader.origin, now) == BatchGrant::Lease
            && !is_won_by_its_batch(read, flight);
    let verdict = match (flight.lease.state(), role) {
        _ if kind == MissKind::Exists && flight.has_told_a_read_nil => {
            return Some(Verdict::NilWithoutPermit(Reason::Other));
        }
        (State::Free(_), Some(Role::Reloader)) => Verdict::Query(Role::Reloader),
        (_, Some(Role::Reloader)) => Verdict::Reread,
        (State::Free(_), _) if pending.claims >= MAX_CLAIMS => Verdict::Nil(Reason::Other),
        // An `EXISTS` takes the lease only while others gain by waiting for such leases.
        (State::Free(_), _) if kind == MissKind::Exists => {
            match may_wait && hold(&Fill { started: now, ..fill }, Situation::AfterExists).is_ok() {
                true => Verdict::Query(Role::Leader),
                false => Verdict::Nil(Reason::Other),
            }
        }
        // Under a fence, a fill that began now could not be told from the outdated one that is under way.
        (State::Free(_), _) => match undrained_until.filter(|_| may_wait && !owes_a_fill) {
            Some(_) if kind == MissKind::Stale => Verdict::Stale,
            Some(drained) => hold(&fill, Situation::Ordinary).map_or(Verdict::Query(Role::Leader), |until| {
                Verdict::Hold(until.min(drained), Situation::Ordinary)
            }),
            None => Verdict::Query(Role::Leader),
        },
        // The caller of an `EXISTS` may only be asking, so a read takes its lease away.
        (State::Ours { record, .. } | State::Theirs(record), _)
            if record.is_won_by_exists() && kind != MissKind::Exists && pending.claims < MAX_CLAIMS =>
        {
            Verdict::Query(Role::Leader)
        }
        // If this caller found a value after its nil, it would not refresh the key, and nobody else would.
        _ if is_second_look => return Some(Verdict::NilWithoutPermit(Reason::OwnFill)),
        _ if kind == MissKind::Stale => Verdict::Stale,
        (State::Claiming { .. }, _) => Verdict::Join,
        (_, Some(Role::Probe)) => Verdict::Query(Role::Probe),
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
            } else if is_full && pending.stage != Stage::Held {
                Verdict::Nil(Reason::PoolFull)
            } else {
                match hold(&fill, situation) {
                    Ok(until) => Verdict::Hold(until, situation),
                    Err(Reason::OwnFill) => Verdict::NilWithoutPermit(Reason::OwnFill),
                    Err(why) => Verdict::Nil(why),
                }
            }
        }
    };
    Some(match verdict {
        Verdict::Nil(_) | Verdict::NilWithoutPermit(_) if flight.has_value => Verdict::Reread,
        Verdict::Nil(why) if kind == MissKind::Exists => Verdict::NilWithoutPermit(why),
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

/// Whether the lease went to an earlier read in the same pipeline.
fn is_won_by_its_batch(read: &Read, flight: &Flight) -> bool {
    let origin = read.reader.origin;
    matches!(flight.lease.state(), State::Ours { .. })
        && flight
            .holder
            .is_some_and(|(_, connection, batch)| (connection, batch) == (origin.connection, origin.batch))
}
