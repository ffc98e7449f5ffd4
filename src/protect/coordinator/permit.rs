//! Gets a read the permit that its nils need, or queues it for one.

use std::time::Instant;

use smallvec::SmallVec;

use super::{
    cap::{GateStatus, Request},
    context::{Context, Core, waiter_of},
    event::{MissKind, Outcome, Report},
    flight::Role,
    ids::ReadId,
    policy::Library,
    reads::{BatchGrant, PendingMiss, Stage},
};
use crate::protect::rules::{Overflow, Priority};

/// Says whether the read may be told nil now. If not, it has been queued, or has been given an old value or
/// a fallback.
pub fn obtain(cx: &mut Context, id: ReadId, index: usize, role: Option<Role>) -> bool {
    let (now, Some(read)) = (cx.now, cx.core.reads.get(id)) else { return false };
    let (pending, origin) = (read.misses()[index], read.reader.origin);
    let settings = *cx.core.shapes.settings(pending.miss.shape);
    // Neither an error nor an `EXISTS` need lead to a query.
    if matches!(pending.miss.kind, MissKind::Refused | MissKind::Exists) || !settings.can_be_capped() {
        return true;
    } else if read.has_overflowed {
        return overflow(cx, id, index, settings.overflow);
    }
    let status = cx.core.admission.status(id);
    // One permit serves a flight, so the other waiters need no place in the queue.
    let has_candidate = |cx: &Context| cx.core.flights.get(pending.miss.subject).and_then(|it| it.candidate);
    let is_behind = role.is_some() && has_candidate(cx).is_some_and(|(other, _)| other != id);
    if is_behind && status != Some(GateStatus::Granted) {
        if pending.miss.kind == MissKind::Stale {
            cx.set_stage(id, index, Stage::Decided(Outcome::Stale));
            return false;
        } else if let Some(deadline) = queue_deadline(cx.core, id, &pending, now) {
            cx.set_stage(id, index, Stage::Joined);
            cx.core.reads.wait_until(id, deadline);
            return false;
        }
    }
    let status = status.unwrap_or_else(|| {
        let request = request_of(cx.core, id, now);
        request.map_or(GateStatus::Queued, |request| cx.core.admission.ask(id, request, now))
    });
    let deadline = queue_deadline(cx.core, id, &pending, now);
    match (status, deadline) {
        (GateStatus::Granted, _) => {
            cx.unjudged.extend(cx.core.reads.note_batch(origin, BatchGrant::Permit, now));
            return true;
        }
        (GateStatus::Queued, _) if role == Some(Role::Reloader) => cx.set_stage(id, index, Stage::Changed),
        (GateStatus::Queued, _) if pending.miss.kind == MissKind::Stale => {
            cx.set_stage(id, index, Stage::Decided(Outcome::Stale))
        }
        (GateStatus::Queued, None) => {
            cx.report(Report::Overflowed { rule: pending.miss.shape.rule });
            cx.core.reads.touch(id).into_iter().for_each(|read| read.has_overflowed = true);
            match settings.overflow {
                Overflow::Miss => cx.core.admission.overflow(id, now),
                Overflow::Error | Overflow::Fallback => cx.core.admission.hand_back(id, now),
            }
            return overflow(cx, id, index, settings.overflow);
        }
        (GateStatus::Asking | GateStatus::Queued, _) => {
            cx.set_stage(id, index, Stage::Queued);
            if let Some(flight) = cx.core.flights.touch(pending.miss.subject) {
                flight.candidate = flight.candidate.or(role.map(|role| (id, role)));
            }
            if let Some((deadline, read)) =
                deadline.filter(|_| status == GateStatus::Queued).zip(cx.core.reads.touch(id))
            {
                if !std::mem::replace(&mut read.has_queued, true) {
                    cx.report(Report::Queued { rule: pending.miss.shape.rule });
                }
                cx.core.reads.wait_until(id, deadline);
            }
        }
    }
    false
}

/// Applies the rule's `overflow`, and says whether to go on as for a nil. That is so for an error, whose
/// caller may fill the key, and not for a fallback, which leads to no fill.
fn overflow(cx: &mut Context, id: ReadId, index: usize, overflow: Overflow) -> bool {
    if overflow == Overflow::Fallback {
        cx.set_stage(id, index, Stage::Decided(Outcome::Overflow));
    }
    overflow != Overflow::Fallback
}

/// Says until when the read may queue, or `None` if it may not queue any longer.
fn queue_deadline(core: &mut Core, id: ReadId, pending: &PendingMiss, now: Instant) -> Option<Instant> {
    let Core { reads, shapes, admission, policy, tuning, .. } = core;
    let (read, rule, settings) =
        (reads.get(id)?, pending.miss.shape.rule, shapes.settings(pending.miss.shape));
    let is_chosen = settings.wait.is_some();
    let patience = match policy.patience(settings, read.reader.library, now) {
        // Timing out here is no worse than timing out at the database, and it lets the others finish.
        _ if !is_chosen && admission.are_fills_dying(rule, now) => tuning.longest_wait,
        Some(known) => known,
        None if admission.is_confirmed(rule, now) => Library::USUAL_TIMEOUT.mul_f64(tuning.timeout_share),
        None => tuning.unknown_patience,
    };
    let mut deadline = read.reader.arrived + patience;
    // A fixed cap is a promise, which a guess about the client's pool must not break.
    if !is_chosen && admission.status(id) == Some(GateStatus::Queued) && !admission.has_fixed_cap(id) {
        let waiter = waiter_of(read, pending.situation, false, reads.waiting_beside(read.reader.origin));
        deadline = deadline.min(policy.judge_queued(&waiter, shapes.get(pending.miss.shape).fills, now)?);
    }
    let stall_ends = read.stalled_since.map(|since| since + settings.max_stall);
    Some(stall_ends.into_iter().fold(deadline, Instant::min))
        .filter(|at| now < *at && read.cancelled.is_none())
}

fn request_of(core: &Core, id: ReadId, now: Instant) -> Option<Request> {
    let read = core.reads.get(id)?;
    let capped =
        read.misses().iter().filter(|pending| core.shapes.settings(pending.miss.shape).can_be_capped());
    let mut rules: SmallVec<[_; 1]> = capped.map(|pending| pending.miss.shape.rule).collect();
    rules.sort_unstable();
    rules.dedup();
    let is_optional =
        rules.iter().all(|rule| core.shapes.rule(*rule).settings.priority == Priority::Optional);
    let first = read.misses().first()?.miss;
    // A pipeline's caller acts on none of its replies until it has them all, so they share one permit.
    let has_company = core.reads.batch_grant(read.reader.origin, now) != BatchGrant::Nothing;
    let expects_no_query = |PendingMiss { miss, .. }: &PendingMiss| {
        core.is_unfilled(miss.subject, now) || core.shapes.get(miss.shape).flags.has_room(now, &core.tuning)
    };
    Some(Request {
        rules,
        priority: if is_optional { Priority::Optional } else { Priority::Normal },
        arrived: read.reader.arrived,
        time: first.time,
        length: core.lease_length(core.flights.get(first.subject)?, now),
        is_exempt: has_company || read.misses().iter().all(expects_no_query),
    })
}
