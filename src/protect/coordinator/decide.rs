//! Takes each read from its miss to its answer.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{
    admission::Request,
    event::{Action, Cancel, Ending, Miss, Misses, Outcome, ReadId, Reason, Report},
    flight::Release,
    hold::{self, Case, Verdict},
    lease::{State, UNCLAIMED},
    nils::NilGrant,
    reads::{BatchHas, Read, Stage, Want},
    turn::Turn,
};
use crate::protect::{
    recent::KeyMap,
    rules::{Overflow, Priority},
};

/// A key that keeps coming and going must not keep a read busy for ever.
const MAX_ROUNDS: u8 = 8;

/// Begins a round of a read. Nils that earlier rounds decided on stand.
pub fn missed(turn: &mut Turn, id: ReadId, misses: &Misses) {
    let Some(read) = turn.reads.touch(id) else { return };
    (read.is_rereading, read.rounds) = (false, read.rounds + 1);
    if read.rounds >= MAX_ROUNDS {
        read.cancelled = read.cancelled.or(Some(Cancel::Overtaken));
    }
    let earlier = read.take_wants();
    let mut unmatched: KeyMap<Want> = earlier.iter().map(|want| (want.miss.subject, *want)).collect();
    for miss in misses {
        join(turn, id, *miss, unmatched.remove(&miss.subject));
    }
    for found in earlier.iter().filter(|want| unmatched.contains_key(&want.miss.subject)) {
        if found.held_since.is_some() {
            turn.known.shapes.book_saved(found.miss.shape);
        }
        leave(turn, id, found, true, Some(Ending::Filled));
    }
    consider_all(turn, id);
}

fn join(turn: &mut Turn, id: ReadId, miss: Miss, earlier: Option<Want>) {
    let (now, Some(read)) = (turn.now, turn.reads.touch(id)) else { return };
    let stage = earlier.map(|want| want.stage).filter(|stage| stage.is_nil()).unwrap_or(Stage::Joined);
    let index = read.add(Want { miss, stage, held_since: earlier.and_then(|want| want.held_since) });
    let flight = turn.flights.join(&miss, now);
    flight.readers += usize::from(earlier.is_none());
    flight.has_value = false;
    if flight.waiters.is_empty() {
        flight.lease.doubt(now);
    }
    if flight.nils.doubted_since().is_some()
        && turn.known.shapes.policy(miss.shape).fence
        && let Some(moment) = now.checked_sub(turn.known.longest_fill(flight, now))
    {
        flight.nils.abandon(moment, |connection| turn.known.fenced_connections.contains(&connection));
    }
    if stage.is_open() {
        flight.waiters.insert(id, index);
        flight.poll_soon(now);
    }
    if miss.has_stale {
        turn.known.note_written(miss.subject, now);
    } else {
        turn.known.reconsider_missing(flight, now);
    }
}

/// The read is done with this subject. With an `unused` ending, it gives up a lease that it has won.
fn leave(turn: &mut Turn, id: ReadId, want: &Want, has_saved: bool, unused: Option<Ending>) {
    if let Some(since) = want.held_since {
        turn.report(Report::HoldEnded { rule: want.miss.shape.rule, after: turn.now - since, has_saved });
    }
    let Some(flight) = turn.flights.touch(want.miss.subject) else { return };
    flight.readers -= 1;
    let is_its_own = flight.holder.is_some_and(|(holder, _)| holder == id)
        && matches!(flight.lease.state(), State::Ours { record, .. } if record.nils == 1);
    if let Some(ending) = unused.filter(|_| is_its_own && want.stage == Stage::Decided(Outcome::Leased)) {
        flight.lease.end(ending, turn.now, turn.out);
        turn.changed.push(want.miss.subject);
    }
}

pub fn cancel(turn: &mut Turn, id: ReadId, why: Cancel) {
    let Some(read) = turn.reads.touch(id) else { return };
    read.cancelled = Some(read.cancelled.map_or(why, |known| known.min(why)));
    let (library, arrived, now) = (read.reader.library, read.reader.arrived, turn.now);
    let is_automatic = |want: &&Want| turn.known.shapes.policy(want.miss.shape).wait.is_none();
    let shape = read.wants().iter().find(is_automatic).map(|want| want.miss.shape);
    let patience = turn.known.patience_mut(library);
    if let Some(shape) = shape.filter(|_| why == Cancel::HungUp && read.is_waiting) {
        patience.leave(id, arrived);
        if patience.note_hang_up(now - arrived, now) {
            turn.doubtful.extend(patience.waiting());
            turn.report(Report::HoldsCut { shape, why: Reason::ClientTimeout });
        }
    }
    consider_all(turn, id);
}

pub fn consider_all(turn: &mut Turn, id: ReadId) {
    for index in 0..turn.reads.touch(id).map_or(0, |read| read.wants().len()) {
        consider(turn, id, index);
    }
}

/// Judges one open want, and acts on the verdict.
pub fn consider(turn: &mut Turn, id: ReadId, index: usize) {
    let (now, Some(read)) = (turn.now, turn.reads.get(id)) else { return };
    let want = read.wants()[index];
    let Some(flight) = turn.flights.get(want.miss.subject).filter(|_| want.stage.is_open()) else { return };
    if matches!(read.cancelled, Some(Cancel::HungUp | Cancel::Failed)) {
        return turn.move_on(id, index, Stage::Changed);
    } else if flight.lease.claimant() == Some(id) {
        return;
    }
    let owes_a_fill = turn.reads.batch_has(read.reader.origin, now) == BatchHas::Lease;
    let case = Case { id, read, want, flight, owes_a_fill };
    let verdict = hold::judge(&case, turn.known, now);
    if matches!(verdict, Verdict::Stale | Verdict::HoldUntil(_)) && hold::is_own_reader(read, flight) {
        turn.note_attempt(want.miss.subject, |attempt| attempt.has_kept_own_reader = true);
    } else if matches!(verdict, Verdict::Nil(_) | Verdict::TimedOut) && flight.has_value {
        return turn.move_on(id, index, Stage::Changed);
    }
    match verdict {
        Verdict::Join => turn.move_on(id, index, Stage::Joined),
        Verdict::Stale => turn.move_on(id, index, Stage::Decided(Outcome::Stale)),
        Verdict::HoldUntil(deadline) => wait(turn, id, index, Stage::Held, deadline),
        Verdict::Repeat => {
            turn.note_attempt(want.miss.subject, |attempt| {
                attempt.repeats += 1;
                attempt
                    .last_release
                    .iter_mut()
                    .for_each(|release| release.repeated = release.repeated.or(Some(now)));
                attempt.has_held_its_filler |= want.held_since.is_some();
            });
            turn.move_on(id, index, Stage::Repeated);
        }
        _ if !get_permit(turn, id, index) => {}
        Verdict::Lead => lead(turn, id, index, want.miss),
        Verdict::Nil(why) => {
            if matches!(why, Reason::ClientTimeout | Reason::SharedConnection | Reason::PoolFull) {
                turn.report(Report::HoldsCut { shape: want.miss.shape, why });
            }
            release(turn, id, index, Outcome::Unmerged(why));
        }
        Verdict::TimedOut => {
            time_out(turn, want);
            release(turn, id, index, Outcome::Unmerged(Reason::NoFill));
        }
    }
}

fn wait(turn: &mut Turn, id: ReadId, index: usize, stage: Stage, deadline: Instant) {
    turn.move_on(id, index, stage);
    if turn.reads.wait_until(id, deadline)
        && let Some(read) = turn.reads.get(id)
    {
        turn.known.patience_mut(read.reader.library).enter(id, read.reader.arrived);
    }
}

/// Says whether the read has a permit, without queueing for one.
pub fn try_permit(turn: &mut Turn, id: ReadId) -> bool {
    let (now, Some(origin)) = (turn.now, turn.reads.get(id).map(|read| read.reader.origin)) else {
        return false;
    };
    let has_company = turn.reads.batch_has(origin, now) != BatchHas::Nothing;
    let is_futile = |want: &Want| turn.known.is_missing(want.miss.subject, now);
    let is_futile = turn.reads.get(id).is_some_and(|read| matches!(read.wants(), [only] if is_futile(only)));
    let Some(read) = turn.reads.touch(id) else { return false };
    let cannot_queue = turn.admission.is_at_automatic_limit(now)
        && read.wants().iter().any(|want| hold::would_fill_its_pool(read, want.miss.shape, turn.known, now));
    if read.request.is_none() {
        let mut rules: SmallVec<[_; 1]> = read.wants().iter().map(|want| want.miss.shape.rule).collect();
        rules.sort_unstable();
        rules.dedup();
        let is_optional =
            rules.iter().all(|it| turn.known.shapes.rule(*it).policy.priority == Priority::Optional);
        let priority = if is_optional { Priority::Optional } else { Priority::Normal };
        read.request = Some((Request { rules, priority, is_exempt: false }, false));
    }
    let Some((request, is_queued)) = &mut read.request else { return false };
    request.is_exempt |= (has_company || is_futile || cannot_queue) && !turn.admission.holds(id);
    let has_permit = turn.admission.try_take(id, request, now);
    *is_queued &= !has_permit;
    let has_overflowed = read.has_overflowed;
    if has_permit {
        turn.doubtful.extend(turn.reads.note_batch(origin, BatchHas::Permit, now));
    }
    has_permit || has_overflowed
}

/// Says whether the read may be told nil. If not, the want is queued, or gets something else.
fn get_permit(turn: &mut Turn, id: ReadId, index: usize) -> bool {
    if try_permit(turn, id) {
        return true;
    }
    let (now, Some(read)) = (turn.now, turn.reads.get(id)) else { return false };
    let want = read.wants()[index];
    let Some(flight) = turn.flights.get(want.miss.subject) else { return false };
    let deadline = hold::patience_ends(&Case { id, read, want, flight, owes_a_fill: false }, turn.known, now);
    if want.miss.has_stale {
        turn.move_on(id, index, Stage::Decided(Outcome::Stale));
    } else if now < deadline && read.cancelled.is_none() {
        wait(turn, id, index, Stage::Queued, deadline);
    } else {
        turn.report(Report::Overflowed { rule: want.miss.shape.rule });
        if turn.known.shapes.policy(want.miss.shape).overflow == Overflow::Miss {
            return turn.reads.touch(id).map(|read| read.has_overflowed = true).is_some();
        }
        turn.move_on(id, index, Stage::Decided(Outcome::Overflow));
    }
    false
}

fn lead(turn: &mut Turn, id: ReadId, index: usize, miss: Miss) {
    let (now, policy) = (turn.now, *turn.known.shapes.policy(miss.shape));
    let is_missing = turn.known.is_missing(miss.subject, now);
    let shape = turn.known.shapes.get_mut(miss.shape);
    let is_held = shape.is_held() && !is_missing && policy.wait.is_none_or(|wait| !wait.is_zero());
    let is_shared = miss.has_stale || (is_held || policy.fence) && shape.may_record_lease(now);
    let Some(mut terms) = turn.terms(id, miss.subject) else { return };
    turn.move_on(id, index, Stage::Claiming);
    let Some(flight) = turn.flights.touch(miss.subject) else { return };
    if is_shared {
        flight.lease.claim(terms, now, turn.out);
        turn.changed.push(miss.subject);
        return;
    }
    // It still merges this sidecar's callers, and tells a fill from other writes.
    terms.token = UNCLAIMED;
    flight.lease.assume(terms, false, now);
    if is_held {
        turn.report(Report::KeptLocal);
    }
    grant(turn, id, index, miss);
}

/// The read has won the lease, or taken it over.
pub fn grant(turn: &mut Turn, id: ReadId, index: usize, miss: Miss) {
    let Some(origin) = turn.reads.get(id).map(|read| read.reader.origin) else { return };
    let Some(flight) = turn.flights.touch(miss.subject) else { return };
    flight.holder = Some((id, origin));
    if flight.lease.record().is_some_and(|record| record.nils > 1) {
        turn.report(Report::TakenOver { rule: miss.shape.rule });
        turn.known.shapes.book_nil(miss.shape, Some(Reason::NoFill), Duration::ZERO);
        release(turn, id, index, Outcome::Leased);
    } else {
        turn.report(Report::Granted { rule: miss.shape.rule });
        turn.move_on(id, index, Stage::Decided(Outcome::Leased));
    }
    turn.changed.push(miss.subject);
    turn.doubtful.extend(turn.reads.note_batch(origin, BatchHas::Lease, turn.now));
}

pub fn give_up(turn: &mut Turn, id: ReadId, index: usize) {
    if get_permit(turn, id, index) {
        release(turn, id, index, Outcome::Unmerged(Reason::NoFill));
    }
}

fn time_out(turn: &mut Turn, want: Want) {
    let Some(flight) = turn.flights.get(want.miss.subject) else { return };
    let (now, shape) = (turn.now, want.miss.shape);
    turn.known.note_missing(flight, true, now);
    turn.changed.push(want.miss.subject);
    if want.held_since.is_some() {
        turn.note_in_vain(shape, true);
    }
}

/// Decides on a nil. If the read was held for it, that hold has saved nothing, and teaches the next.
fn release(turn: &mut Turn, id: ReadId, index: usize, outcome: Outcome) {
    let (now, Some(read)) = (turn.now, turn.reads.get(id)) else { return };
    let (want, library) = (read.wants()[index], read.reader.library);
    let drained_by = turn.flights.get(want.miss.subject).map(|it| hold::drained_by(it, turn.known, now));
    let Some(flight) = turn.flights.touch(want.miss.subject) else { return };
    if let Some(since) = flight.nils.doubted_since().filter(|_| drained_by.is_some_and(|at| now >= at)) {
        flight.undrained_until = Some(now + (now - since));
    }
    if let Some(since) = want.held_since.filter(|_| read.cancelled.is_none()) {
        let waiting = turn.known.patience(library).waiting().len();
        let waiting = flight.attempt.last_release.map_or(waiting, |last| last.waiting.max(waiting));
        let is_stall = outcome == Outcome::Unmerged(Reason::SharedConnection);
        let has_waited = now - since >= hold::GRACE / 2;
        if !is_stall && outcome != Outcome::Unmerged(Reason::OwnFill) {
            flight.attempt.last_release = Some(Release { at: now, library, waiting, repeated: None });
        }
        flight.attempt.has_outlasted_a_stall |= is_stall && has_waited;
        let is_unfilled = matches!(outcome, Outcome::Leased | Outcome::Unmerged(Reason::NoFill));
        if is_unfilled && has_waited {
            turn.known.note_given_up(want.miss.subject, now);
        }
        let is_alone = flight.attempt.peak.is_some_and(|(peak, _)| peak == 1);
        if is_unfilled && (is_alone || outcome == Outcome::Leased) && hold::is_own_reader(read, flight) {
            turn.known.shapes.get_mut(want.miss.shape).allow_more_repeats(is_alone, now);
        }
        let is_new = (is_unfilled || is_stall && has_waited) && !flight.attempt.is_counted_in_vain;
        flight.attempt.is_counted_in_vain |= is_new;
        let has_timed_out = match outcome {
            Outcome::Unmerged(Reason::ClientTimeout) => has_waited,
            Outcome::Unmerged(Reason::NoFill) => !is_alone || now - since >= super::patience::DEFAULT / 2,
            _ => false,
        };
        if has_timed_out {
            turn.report(Report::TimedOut { rule: want.miss.shape.rule });
        }
        if is_new {
            // A key may be a missing row, but a field that nobody fills is most likely optional.
            turn.note_in_vain(want.miss.shape, want.miss.is_field);
        }
    }
    turn.move_on(id, index, Stage::Decided(outcome));
}

/// Does what follows for the next read whose wants have moved on. Says whether there was one.
pub fn settle_next(turn: &mut Turn) -> bool {
    let Some((id, read)) = turn.reads.next_touched() else { return false };
    let counts = read.counts();
    if let Some((request, is_queued)) = &mut read.request {
        match (std::mem::replace(is_queued, counts.queued > 0), counts.queued > 0) {
            (false, true) => {
                turn.admission.queue(id, request);
                turn.out.extend(request.rules.iter().map(|&rule| Action::Report(Report::Queued { rule })));
            }
            (true, false) => turn.admission.leave_queue(id, request),
            _ => {}
        }
    }
    if counts.using_permit == 0 {
        turn.admission.hand_back(id);
    }
    let may_reread = matches!(read.cancelled, None | Some(Cancel::InTheWay));
    if counts.open > 0 || read.is_rereading && may_reread {
        return true;
    }
    if read.is_waiting {
        turn.known.patience_mut(read.reader.library).leave(id, read.reader.arrived);
    }
    if counts.changed > 0 && may_reread {
        read.is_rereading = true;
        turn.reads.stop_waiting(id);
        turn.out.push(Action::Reread { read: id });
    } else if let Some(read) = turn.reads.remove(id) {
        answer(turn, id, &read);
    }
    true
}

fn answer(turn: &mut Turn, id: ReadId, read: &Read) {
    let (now, wants) = (turn.now, read.wants());
    let is_an_error = |want: &Want| {
        want.stage == Stage::Decided(Outcome::Overflow)
            && turn.known.shapes.policy(want.miss.shape).overflow == Overflow::Error
    };
    let is_seen =
        !matches!(read.cancelled, Some(Cancel::HungUp | Cancel::Failed)) && !wants.iter().any(is_an_error);
    let outcome = |want: &Want| match want.stage {
        Stage::Decided(outcome) => outcome,
        Stage::Repeated => Outcome::Unmerged(Reason::OwnFill),
        _ if want.miss.has_stale => Outcome::Stale,
        _ => Outcome::Unmerged(Reason::Other),
    };
    let nils = wants.iter().filter(|want| is_seen && want.stage != Stage::Repeated && outcome(want).is_nil());
    let (count, is_exempt) = (nils.clone().count(), read.request.as_ref().is_some_and(|it| it.0.is_exempt));
    let length = |want: &&Want| turn.permit_length(want.miss.subject, want.miss.shape);
    match nils.clone().max_by_key(length) {
        Some(slowest) => turn.admission.spend(id, count, slowest.miss.shape, length(&slowest), now),
        None => turn.admission.hand_back(id),
    }
    let is_alone = count == 1 && !is_exempt && !turn.reads.is_behind_another(read.reader.origin);
    for want in nils {
        if let Some(flight) = turn.flights.touch(want.miss.subject) {
            let (origin, epoch) = (read.reader.origin, flight.lease.shared_record().map(|it| it.epoch));
            // A read that may not look again is told a nil that the key has already outgrown.
            let is_void = want.stage == Stage::Changed;
            flight.nils.add(NilGrant { origin, at: now, read: id, epoch, is_void, is_alone });
            if turn.known.shapes.policy(want.miss.shape).fence {
                turn.known.fenced_connections.insert(origin.connection);
            }
        }
    }
    for want in wants {
        if want.stage == Stage::Repeated
            && turn.known.shapes.policy(want.miss.shape).fence
            && let Some(flight) = turn.flights.touch(want.miss.subject)
        {
            flight.nils.add_repeat(now);
        }
        let held = want.held_since.map(|since| now - since).unwrap_or_default();
        match outcome(want) {
            Outcome::Stale | Outcome::Overflow => turn.known.shapes.book_saved(want.miss.shape),
            Outcome::Leased => turn.known.shapes.book_nil(want.miss.shape, None, held),
            Outcome::Unmerged(why) => {
                turn.known.shapes.book_nil(want.miss.shape, is_seen.then_some(why), held)
            }
        }
        leave(turn, id, want, false, (!is_seen).then_some(Ending::Released));
    }
    if is_seen && read.has_waited {
        turn.known.patience_mut(read.reader.library).note_survived(now - read.reader.arrived, now);
    }
    let outcomes = wants.iter().map(|want| (want.miss.subject, outcome(want))).collect();
    turn.out.push(Action::Answer { read: id, outcomes });
}
