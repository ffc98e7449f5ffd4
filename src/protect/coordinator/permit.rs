//! Gets a read the permit that its nils need, or queues it for one.

use std::time::Instant;

use smallvec::SmallVec;

use super::{
    cap::{Entry, Request},
    event::{MissKind, Outcome, Report},
    flight::Errand,
    ids::ReadId,
    reads::{BatchHas, Stage, Want},
    turn::{Parts, Turn, waiter_of},
};
use crate::protect::rules::{Overflow, Priority};

/// Says whether the read may be told nil now. If not, its want has been queued or given something else.
pub fn obtain(turn: &mut Turn, id: ReadId, index: usize, errand: Option<Errand>) -> bool {
    let (now, Some(read)) = (turn.now, turn.parts.reads.get(id)) else { return false };
    let (want, origin) = (read.wants()[index], read.reader.origin);
    let settings = *turn.parts.shapes.settings(want.miss.shape);
    // Neither an error nor an `EXISTS` need lead to a query.
    if matches!(want.miss.kind, MissKind::Refused | MissKind::Exists) || !settings.can_be_capped() {
        return true;
    } else if read.has_overflowed {
        return overflow(turn, id, index, settings.overflow);
    }
    let entry = turn.parts.admission.entry(id);
    // One permit serves a flight, so the other waiters need no place in the queue.
    let has_candidate = |turn: &Turn| turn.parts.flights.get(want.miss.subject).and_then(|it| it.candidate);
    let is_behind = errand.is_some() && has_candidate(turn).is_some_and(|(other, _)| other != id);
    if is_behind && entry != Some(Entry::Granted) {
        if want.miss.kind == MissKind::Stale {
            turn.move_on(id, index, Stage::Decided(Outcome::Stale));
            return false;
        } else if let Some(deadline) = queue_deadline(turn.parts, id, &want, now) {
            turn.move_on(id, index, Stage::Joined);
            turn.parts.reads.wait_until(id, deadline);
            return false;
        }
    }
    let entry = entry.unwrap_or_else(|| {
        let request = request_of(turn.parts, id, now);
        request.map_or(Entry::Queued, |request| turn.parts.admission.ask(id, request, now))
    });
    let deadline = queue_deadline(turn.parts, id, &want, now);
    match (entry, deadline) {
        (Entry::Granted, _) => {
            turn.unjudged.extend(turn.parts.reads.note_batch(origin, BatchHas::Permit, now));
            return true;
        }
        (Entry::Queued, _) if errand == Some(Errand::Reload) => turn.move_on(id, index, Stage::Changed),
        (Entry::Queued, _) if want.miss.kind == MissKind::Stale => {
            turn.move_on(id, index, Stage::Decided(Outcome::Stale))
        }
        (Entry::Queued, None) => {
            turn.report(Report::Overflowed { rule: want.miss.shape.rule });
            turn.parts.reads.touch(id).into_iter().for_each(|read| read.has_overflowed = true);
            match settings.overflow {
                Overflow::Miss => turn.parts.admission.overflow(id, now),
                Overflow::Error | Overflow::Fallback => turn.parts.admission.hand_back(id, now),
            }
            return overflow(turn, id, index, settings.overflow);
        }
        (Entry::Asking | Entry::Queued, _) => {
            turn.move_on(id, index, Stage::Queued);
            if let Some(flight) = turn.parts.flights.touch(want.miss.subject) {
                flight.candidate = flight.candidate.or(errand.map(|errand| (id, errand)));
            }
            if let Some((deadline, read)) =
                deadline.filter(|_| entry == Entry::Queued).zip(turn.parts.reads.touch(id))
            {
                if !std::mem::replace(&mut read.has_queued, true) {
                    turn.report(Report::Queued { rule: want.miss.shape.rule });
                }
                turn.parts.reads.wait_until(id, deadline);
            }
        }
    }
    false
}

/// An error takes the same way as a nil, since its caller may fill the key. A fallback leads to no fill.
fn overflow(turn: &mut Turn, id: ReadId, index: usize, overflow: Overflow) -> bool {
    if overflow == Overflow::Fallback {
        turn.move_on(id, index, Stage::Decided(Outcome::Overflow));
    }
    overflow != Overflow::Fallback
}

/// Until when the read may queue.
fn queue_deadline(parts: &mut Parts, id: ReadId, want: &Want, now: Instant) -> Option<Instant> {
    let Parts { reads, shapes, admission, policy, tuning, .. } = parts;
    let (read, rule, settings) = (reads.get(id)?, want.miss.shape.rule, shapes.settings(want.miss.shape));
    let is_chosen = settings.wait.is_some();
    let patience = match policy.patience(settings, read.reader.library, now) {
        // Timing out here is no worse than timing out at the database, and it lets the others finish.
        _ if !is_chosen && admission.are_fills_dying(rule, now) => tuning.longest_wait,
        Some(known) => known,
        None if admission.automatic_limit(rule, now).is_some() => tuning.longest_wait,
        None => tuning.unknown_patience,
    };
    let mut deadline = read.reader.arrived + patience;
    // A fixed cap is a promise, which a guess about the client's pool must not break.
    if !is_chosen && admission.entry(id) == Some(Entry::Queued) && !admission.has_fixed_cap(id) {
        let waiter = waiter_of(read, want.situation, false, reads.waiting_beside(read.reader.origin));
        deadline = deadline.min(policy.judge_queued(&waiter, shapes.get(want.miss.shape).fills, now)?);
    }
    let stall_ends = read.stalled_since.map(|since| since + settings.max_stall);
    Some(stall_ends.into_iter().fold(deadline, Instant::min))
        .filter(|at| now < *at && read.cancelled.is_none())
}

fn request_of(parts: &Parts, id: ReadId, now: Instant) -> Option<Request> {
    let read = parts.reads.get(id)?;
    let capped = read.wants().iter().filter(|want| parts.shapes.settings(want.miss.shape).can_be_capped());
    let mut rules: SmallVec<[_; 1]> = capped.map(|want| want.miss.shape.rule).collect();
    rules.sort_unstable();
    rules.dedup();
    let is_optional =
        rules.iter().all(|rule| parts.shapes.rule(*rule).settings.priority == Priority::Optional);
    let first = read.wants().first()?.miss;
    // A pipeline's caller acts on none of its replies until it has them all, so they share one permit.
    let has_company = parts.reads.batch_has(read.reader.origin, now) != BatchHas::Nothing;
    Some(Request {
        rules,
        priority: if is_optional { Priority::Optional } else { Priority::Normal },
        arrived: read.reader.arrived,
        time: first.time,
        length: parts.lease_length(parts.flights.get(first.subject)?, now),
        is_exempt: has_company || read.wants().iter().all(|want| parts.is_unfilled(want.miss.subject, now)),
    })
}
