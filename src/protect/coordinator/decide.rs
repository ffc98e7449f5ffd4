//! Takes each read from its miss to its answer.

use std::time::Duration;

use super::{
    account::Reason,
    context::{Context, Core, fill_of, waiter_of},
    event::{Action, Cancel, Ending, Miss, MissKind, Misses, Outcome, Report},
    flight::Role,
    ids::ReadId,
    lease::{LeaseTerms, State, UNCLAIMED, nils::Nil},
    permit,
    policy::{HoldEnd, Situation, Waiter},
    reads::{BatchGrant, PendingMiss, Read, Stage},
    verdict::{Verdict, judge},
};
use crate::protect::{
    recent::{KeyId, KeyMap},
    rules::Overflow,
};

/// A key that keeps coming and going must not keep a read busy for ever.
const MAX_ROUNDS: u8 = 8;

/// Takes in the misses of a read's first look at Redis, or of a later one. A key for which the read was
/// already to get nil keeps that nil.
pub fn missed(cx: &mut Context, id: ReadId, misses: &Misses) {
    let Some(read) = cx.core.reads.touch(id) else { return };
    (read.is_rereading, read.rounds) = (false, read.rounds + 1);
    if read.rounds >= MAX_ROUNDS {
        read.cancelled = read.cancelled.or(Some(Cancel::Overtaken));
    }
    if read.rounds == 1 {
        let (library, connection) = (read.reader.library, read.reader.origin.connection);
        let has_nil = |miss: &Miss| {
            cx.core.flights.get(miss.subject).is_some_and(|it| it.nils.on(connection).is_some())
        };
        cx.core.policy.note_miss(library, misses.iter().all(has_nil), cx.now);
    }
    let (earlier, waiter) = (read.take_misses(), waiter_of(read, Situation::Ordinary, true, 0));
    let mut unmatched: KeyMap<PendingMiss> =
        earlier.iter().map(|pending| (pending.miss.subject, *pending)).collect();
    for miss in misses {
        join(cx, id, *miss, unmatched.remove(&miss.subject));
    }
    for found in earlier.iter().filter(|pending| unmatched.contains_key(&pending.miss.subject)) {
        if found.stage == Stage::Decided(Outcome::Reload) {
            cx.core.reads.touch(id).map(|read| read.add(*found));
            continue;
        } else if found.held_since.is_some() {
            cx.core.shapes.book_saved(found.miss.shape);
            end_hold(
                cx,
                &Waiter { situation: found.situation, ..waiter },
                found.miss.subject,
                HoldEnd::Value,
            );
        }
        leave(cx, id, found, true, Some(Ending::Filled));
    }
    consider_all(cx, id);
}

/// Adds one miss to a read and to its subject's flight. `earlier` is the same miss in the last round.
fn join(cx: &mut Context, id: ReadId, miss: Miss, earlier: Option<PendingMiss>) {
    let (now, Some(read)) = (cx.now, cx.core.reads.touch(id)) else { return };
    let new = PendingMiss {
        miss,
        stage: Stage::Joined,
        held_since: None,
        situation: Situation::Ordinary,
        claims: 0,
    };
    let stage = earlier.map(|pending| pending.stage).filter(|stage| stage.is_nil()).unwrap_or(Stage::Joined);
    let index = read.add(PendingMiss { miss, stage, ..earlier.unwrap_or(new) });
    let flight = cx.core.flights.join(&miss, now);
    flight.readers += usize::from(earlier.is_none());
    flight.has_value = false;
    if flight.waiters.is_empty() {
        flight.lease.forget_if_unconfirmed(now);
    }
    if stage.is_open() {
        flight.waiters.insert(id, index);
        flight.poll_soon(now);
    }
    if miss.kind == MissKind::Stale {
        cx.core.unfilled.take(miss.subject, now);
    }
}

/// Takes a read out of a subject's flight. If its caller will run no query, `unused` says how to end a
/// lease that the read has won.
fn leave(cx: &mut Context, id: ReadId, pending: &PendingMiss, has_saved: bool, unused: Option<Ending>) {
    if let Some(since) = pending.held_since {
        cx.report(Report::HoldEnded { rule: pending.miss.shape.rule, after: cx.now - since, has_saved });
    }
    let Some(flight) = cx.core.flights.touch(pending.miss.subject) else { return };
    flight.readers -= 1;
    let is_its_own = flight.holder.is_some_and(|(holder, ..)| holder == id)
        && matches!(flight.lease.state(), State::Ours { record, .. } if record.nils == 1)
        && matches!(pending.stage, Stage::Decided(Outcome::Leased | Outcome::Reload));
    if let Some(ending) = unused.filter(|_| is_its_own) {
        flight.lease.end(ending, cx.now, cx.out);
        cx.core.changed.push(pending.miss.subject);
    }
}

/// Tells the policy how a wait has ended.
pub fn end_hold(cx: &mut Context, waiter: &Waiter, subject: KeyId, end: HoldEnd) {
    let (now, Core { flights, shapes, admission, policy, .. }) = (cx.now, &mut *cx.core);
    let Some(flight) = flights.get(subject) else { return };
    let shape = flight.shape;
    if let Some(until) = policy.note_hold(waiter, &fill_of(flight, shapes, admission, now), end, now) {
        let paused_until = &mut shapes.get_mut(shape).paused_until;
        *paused_until = (*paused_until).max(Some(until));
        let why = if waiter.situation == Situation::OwnConnection { Reason::OwnFill } else { Reason::NoFill };
        cx.report(Report::HoldsCut { shape, why });
    }
}

pub fn cancel(cx: &mut Context, id: ReadId, why: Cancel) {
    if let Some(read) = cx.core.reads.touch(id) {
        read.cancelled = Some(read.cancelled.map_or(why, |known| known.min(why)));
        consider_all(cx, id);
    }
}

pub fn consider_all(cx: &mut Context, id: ReadId) {
    for index in 0..cx.core.reads.touch(id).map_or(0, |read| read.misses().len()) {
        consider(cx, id, index);
    }
}

/// Judges one of a read's misses that is still open, and acts on the verdict.
pub fn consider(cx: &mut Context, id: ReadId, index: usize) {
    let (now, Some(read)) = (cx.now, cx.core.reads.get(id)) else { return };
    let pending = read.misses()[index];
    let Some(flight) = cx.core.flights.get(pending.miss.subject).filter(|_| pending.stage.is_open()) else {
        return;
    };
    if read.cancelled == Some(Cancel::HungUp) {
        return cx.set_stage(id, index, Stage::Changed);
    } else if flight.lease.claimant() == Some(id) {
        return;
    }
    match judge(cx.core, id, index, now) {
        None | Some(Verdict::Join) => cx.set_stage(id, index, Stage::Joined),
        Some(Verdict::Reread) => cx.set_stage(id, index, Stage::Changed),
        Some(Verdict::Stale) => cx.set_stage(id, index, Stage::Decided(Outcome::Stale)),
        Some(Verdict::NilWithoutPermit(why)) => cx.set_stage(id, index, Stage::Passed(why)),
        Some(Verdict::Hold(until, situation)) => {
            cx.core.reads.touch(id).into_iter().for_each(|read| read.set_situation(index, situation));
            cx.set_stage(id, index, Stage::Held);
            cx.core.reads.wait_until(id, until);
        }
        Some(Verdict::Query(role)) if permit::obtain(cx, id, index, Some(role)) => match role {
            Role::Leader | Role::Reloader => lead(cx, id, index, pending.miss),
            Role::Probe => probe(cx, id, index, pending.miss),
        },
        Some(Verdict::Nil(why)) if permit::obtain(cx, id, index, None) => {
            if matches!(why, Reason::ClientTimeout | Reason::SharedConnection | Reason::PoolFull) {
                cx.report(Report::HoldsCut { shape: pending.miss.shape, why });
            }
            if pending.held_since.is_some() && matches!(why, Reason::ClientTimeout | Reason::NoFill) {
                cx.report(Report::TimedOut { rule: pending.miss.shape.rule });
            }
            cx.set_stage(id, index, Stage::Decided(Outcome::Unmerged(why)));
        }
        Some(Verdict::Query(_) | Verdict::Nil(_)) => {}
    }
}

/// Takes the subject's lease for a read: in Redis if anybody may wait for it, and otherwise only here.
fn lead(cx: &mut Context, id: ReadId, index: usize, miss: Miss) {
    let now = cx.now;
    // If reads of a shape have only ever waited in vain, its keys are probably flags that nobody fills, so
    // leases for them would be wasted.
    let shape = cx.core.shapes.get(miss.shape);
    let has_waited = cx.core.reads.get(id).is_some_and(|read| read.misses()[index].held_since.is_some());
    let is_awaited = cx.core.shapes.settings(miss.shape).may_wait()
        && !cx.core.is_unfilled(miss.subject, now)
        && (has_waited || !shape.is_paused(now) || shape.fills.typical().is_some());
    let is_reload =
        cx.core.flights.get(miss.subject).and_then(|it| it.candidate) == Some((id, Role::Reloader));
    let subjects = cx.core.reads.get(id).map_or(0, |read| read.misses().len());
    let is_shared = miss.kind == MissKind::Stale
        || is_reload
        || is_awaited && cx.core.shapes.get_mut(miss.shape).may_record_lease(subjects, now);
    let Some(terms) = cx.terms(id, miss.subject) else { return };
    let terms = LeaseTerms { is_for_exists: miss.kind == MissKind::Exists, ..terms };
    cx.set_stage(id, index, Stage::Claiming);
    let Some(flight) = cx.core.flights.touch(miss.subject) else { return };
    cx.core.changed.push(miss.subject);
    if flight.lease.displace() {
        flight.nils = Default::default();
    }
    if is_shared {
        return flight.lease.claim(terms, now, cx.out);
    }
    // A lease that Redis does not have still merges this sidecar's callers, and tells a fill from other writes.
    flight.lease.assume(LeaseTerms { token: UNCLAIMED, ..terms }, false, now);
    if is_awaited {
        cx.report(Report::KeptLocal);
    }
    grant(cx, id, index);
}

/// Asks for one more nil under a lease whose fill is late.
fn probe(cx: &mut Context, id: ReadId, index: usize, miss: Miss) {
    let Some(terms) = cx.terms(id, miss.subject) else { return };
    cx.set_stage(id, index, Stage::Claiming);
    let Some(flight) = cx.core.flights.touch(miss.subject) else { return };
    if flight.lease.take_over(terms, cx.now, cx.out).granted.is_some() {
        grant(cx, id, index);
    }
}

/// The read has won the lease, or one more nil under it.
pub fn grant(cx: &mut Context, id: ReadId, index: usize) {
    let Some(read) = cx.core.reads.get(id) else { return };
    let (origin, PendingMiss { miss, held_since, .. }) = (read.reader.origin, read.misses()[index]);
    let Some(flight) = cx.core.flights.touch(miss.subject) else { return };
    flight.holder = Some((id, origin.connection, origin.batch));
    let is_reload = flight.has_value && held_since.is_some();
    if flight.lease.record().is_some_and(|record| record.nils > 1) {
        cx.report(Report::TakenOver { rule: miss.shape.rule });
        cx.core.shapes.book_nil(miss.shape, Some(Reason::NoFill), Duration::ZERO);
    } else {
        cx.report(Report::Granted { rule: miss.shape.rule });
    }
    cx.set_stage(id, index, Stage::Decided(if is_reload { Outcome::Reload } else { Outcome::Leased }));
    cx.core.changed.push(miss.subject);
    if !is_reload {
        cx.unjudged.extend(cx.core.reads.note_batch(origin, BatchGrant::Lease, cx.now));
    }
}

/// Takes the next read that has changed. If none of its misses is still open, it looks again or is answered.
/// Returns whether there was such a read.
pub fn settle_next(cx: &mut Context) -> bool {
    let Some((id, read)) = cx.core.reads.next_touched() else { return false };
    let counts = read.counts();
    if counts.needing_permit == 0 {
        cx.core.admission.hand_back(id, cx.now);
    }
    let may_reread = matches!(read.cancelled, None | Some(Cancel::InTheWay));
    if counts.open > 0 || read.is_rereading && may_reread {
        return true;
    } else if counts.changed > 0 && may_reread {
        read.is_rereading = true;
        cx.core.reads.stop_waiting(id);
        cx.out.push(Action::Reread { read: id });
    } else if let Some(read) = cx.core.reads.remove(id) {
        answer(cx, id, &read);
    }
    true
}

fn outcome_of(pending: &PendingMiss) -> Outcome {
    match pending.stage {
        Stage::Decided(outcome) => outcome,
        Stage::Passed(why) => Outcome::Unmerged(why),
        _ if pending.miss.kind == MissKind::Stale => Outcome::Stale,
        _ => Outcome::Unmerged(Reason::Other),
    }
}

/// Gives a read its outcomes, and tells the policy and the operator's accounts how its waits have ended.
fn answer(cx: &mut Context, id: ReadId, read: &Read) {
    let (now, is_seen) = (cx.now, read.cancelled != Some(Cancel::HungUp));
    let has_overflowed = |pending: &PendingMiss, core: &Core| {
        read.has_overflowed
            && core.shapes.settings(pending.miss.shape).overflow != Overflow::Miss
            && pending.stage.is_nil()
    };
    let is_error =
        read.misses().iter().any(|it| it.miss.kind == MissKind::Refused || has_overflowed(it, cx.core));
    if is_seen {
        note_nils(cx, id, read, is_error);
    } else {
        cx.core.admission.hand_back(id, now);
    }
    let (waiter, mut outcomes) = (
        waiter_of(read, Situation::Ordinary, true, cx.core.reads.waiting_connections() + 1),
        super::event::Outcomes::new(),
    );
    let patience = |cx: &Context, pending: &PendingMiss| {
        cx.core.policy.patience(cx.core.shapes.settings(pending.miss.shape), waiter.library, now)
    };
    for pending in read.misses() {
        let outcome = if has_overflowed(pending, cx.core) { Outcome::Overflow } else { outcome_of(pending) };
        let (waiter, held) =
            (Waiter { situation: pending.situation, ..waiter }, pending.held_since.map(|since| now - since));
        if let Some(flight) =
            cx.core.flights.get_mut(pending.miss.subject).filter(|_| outcome == Outcome::Reload)
        {
            flight.reloader = Some(waiter);
        } else if held.is_some() || read.has_queued {
            // A wait that is cut short before the fill is late says nothing about the next.
            let late_after = cx.core.flights.get(pending.miss.subject).map(|it| cx.core.late_after(it, now));
            let is_cut_short = held < late_after
                && matches!(outcome, Outcome::Unmerged(Reason::SharedConnection | Reason::Other));
            let (before, wasted) =
                (patience(cx, pending), held.filter(|_| !is_cut_short || !is_seen).unwrap_or_default());
            end_hold(
                cx,
                &waiter,
                pending.miss.subject,
                if is_seen { HoldEnd::Nil(wasted) } else { HoldEnd::HungUp(wasted) },
            );
            if patience(cx, pending) != before {
                // The client's timeout is shorter than was thought, so the other waiters must not reach it.
                cx.unjudged.extend(cx.core.reads.ids());
                cx.report(Report::HoldsCut { shape: pending.miss.shape, why: Reason::ClientTimeout });
            }
        }
        let (shapes, held) = (&mut cx.core.shapes, held.unwrap_or_default());
        match outcome {
            Outcome::Stale => shapes.book_saved(pending.miss.shape),
            Outcome::Unmerged(why) if is_seen && pending.miss.kind != MissKind::Exists => {
                shapes.book_nil(pending.miss.shape, Some(why), held)
            }
            _ => shapes.book_nil(pending.miss.shape, None, held),
        }
        leave(cx, id, pending, false, (!is_seen).then_some(Ending::Released));
        outcomes.push((pending.miss.subject, outcome));
    }
    cx.out.push(Action::Answer { read: id, outcomes });
}

/// Remembers the read's nils, so that the writes which answer them can free its permit and be timed.
fn note_nils(cx: &mut Context, id: ReadId, read: &Read, is_error: bool) {
    let (now, Core { flights, shapes, admission, .. }) = (cx.now, &mut *cx.core);
    let is_query =
        |pending: &&PendingMiss| outcome_of(pending).is_nil() && !matches!(pending.stage, Stage::Passed(_));
    let (count, mut is_sample) = (read.misses().iter().filter(is_query).count(), !is_error);
    for pending in read.misses() {
        let Some(flight) = flights.touch(pending.miss.subject) else { continue };
        flight.has_told_a_read_nil |= pending.miss.kind != MissKind::Exists && outcome_of(pending).is_nil();
        if is_query(&pending) {
            // A second look that was held by mistake still counts. A reloader saw the fill come, so it is
            // not the filler.
            flight.was_repeated |=
                pending.situation == Situation::FirstRepeat && outcome_of(pending) != Outcome::Reload;
            flight.was_repeated &= pending.held_since.is_some() && pending.situation != Situation::Ordinary;
            // However many callers get nil for one late row, that is no sign that fills in general are slow.
            let is_for_late_row = pending.stage == Stage::Decided(Outcome::Unmerged(Reason::NoFill));
            is_sample &= flight.lease.record().is_none_or(|record| record.nils == 1 && !is_for_late_row);
            // While any earlier nil is open, its write could be taken for a quick answer to this one.
            is_sample &= flight.nils.is_empty();
            // A cancelled read cannot look again, so it may be told nil although the key has been filled.
            let (origin, is_void) = (read.reader.origin, pending.stage == Stage::Changed);
            flight.nils.add(Nil {
                origin,
                at: now,
                read: id,
                is_void,
                is_error,
                is_sample: is_sample && count == 1,
            });
        } else if pending.stage == Stage::Passed(Reason::OwnFill) {
            flight.nils.add_unlisted(now);
            flight.was_repeated = true;
        }
    }
    match read.misses().iter().find(is_query) {
        Some(first) => admission.await_fill(id, count, first.miss.shape, is_sample, shapes, now),
        None => admission.hand_back(id, now),
    }
}
