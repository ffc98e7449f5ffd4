//! Takes each read from its miss to its answer.

use std::time::Duration;

use super::{
    account::Reason,
    event::{Action, Cancel, Ending, Miss, MissKind, Misses, Outcome, Report},
    flight::Errand,
    ids::ReadId,
    lease::{State, Terms, UNCLAIMED, nils::Nil},
    permit,
    policy::{HoldEnd, Situation, Waiter},
    reads::{BatchHas, Read, Stage, Want},
    turn::{Parts, Turn, fill_of, waiter_of},
    verdict::{Verdict, judge},
};
use crate::protect::{
    recent::{KeyId, KeyMap},
    rules::Overflow,
};

/// A key that keeps coming and going must not keep a read busy for ever.
const MAX_ROUNDS: u8 = 8;

/// Begins a round of a read. Nils that earlier rounds decided on stand.
pub fn missed(turn: &mut Turn, id: ReadId, misses: &Misses) {
    let Some(read) = turn.parts.reads.touch(id) else { return };
    (read.is_rereading, read.rounds) = (false, read.rounds + 1);
    if read.rounds >= MAX_ROUNDS {
        read.cancelled = read.cancelled.or(Some(Cancel::Overtaken));
    }
    if read.rounds == 1 {
        let (library, connection) = (read.reader.library, read.reader.origin.connection);
        let has_nil = |miss: &Miss| {
            turn.parts.flights.get(miss.subject).is_some_and(|it| it.nils.on(connection).is_some())
        };
        turn.parts.policy.note_miss(library, misses.iter().all(has_nil), turn.now);
    }
    let (earlier, waiter) = (read.take_wants(), waiter_of(read, Situation::Ordinary, true, 0));
    let mut unmatched: KeyMap<Want> = earlier.iter().map(|want| (want.miss.subject, *want)).collect();
    for miss in misses {
        join(turn, id, *miss, unmatched.remove(&miss.subject));
    }
    for found in earlier.iter().filter(|want| unmatched.contains_key(&want.miss.subject)) {
        if found.stage == Stage::Decided(Outcome::Reload) {
            turn.parts.reads.touch(id).map(|read| read.add(*found));
            continue;
        } else if found.held_since.is_some() {
            turn.parts.shapes.book_saved(found.miss.shape);
            end_hold(
                turn,
                &Waiter { situation: found.situation, ..waiter },
                found.miss.subject,
                HoldEnd::Value,
            );
        }
        leave(turn, id, found, true, Some(Ending::Filled));
    }
    consider_all(turn, id);
}

fn join(turn: &mut Turn, id: ReadId, miss: Miss, earlier: Option<Want>) {
    let (now, Some(read)) = (turn.now, turn.parts.reads.touch(id)) else { return };
    let new =
        Want { miss, stage: Stage::Joined, held_since: None, situation: Situation::Ordinary, claims: 0 };
    let stage = earlier.map(|want| want.stage).filter(|stage| stage.is_nil()).unwrap_or(Stage::Joined);
    let index = read.add(Want { miss, stage, ..earlier.unwrap_or(new) });
    let flight = turn.parts.flights.join(&miss, now);
    flight.readers += usize::from(earlier.is_none());
    flight.has_value = false;
    if flight.waiters.is_empty() {
        flight.lease.doubt(now);
    }
    if stage.is_open() {
        flight.waiters.insert(id, index);
        flight.poll_soon(now);
    }
    if miss.kind == MissKind::Stale {
        turn.parts.unfilled.take(miss.subject, now);
    }
}

/// The read is done with this subject. With an `unused` ending, it gives up a lease that it has won.
fn leave(turn: &mut Turn, id: ReadId, want: &Want, has_saved: bool, unused: Option<Ending>) {
    if let Some(since) = want.held_since {
        turn.report(Report::HoldEnded { rule: want.miss.shape.rule, after: turn.now - since, has_saved });
    }
    let Some(flight) = turn.parts.flights.touch(want.miss.subject) else { return };
    flight.readers -= 1;
    let is_its_own = flight.holder.is_some_and(|(holder, ..)| holder == id)
        && matches!(flight.lease.state(), State::Ours { record, .. } if record.nils == 1)
        && matches!(want.stage, Stage::Decided(Outcome::Leased | Outcome::Reload));
    if let Some(ending) = unused.filter(|_| is_its_own) {
        flight.lease.end(ending, turn.now, turn.out);
        turn.parts.changed.push(want.miss.subject);
    }
}

/// Tells the policy how a wait has ended.
pub fn end_hold(turn: &mut Turn, waiter: &Waiter, subject: KeyId, end: HoldEnd) {
    let (now, Parts { flights, shapes, admission, policy, .. }) = (turn.now, &mut *turn.parts);
    let Some(flight) = flights.get(subject) else { return };
    let shape = flight.shape;
    if let Some(until) = policy.note_hold(waiter, &fill_of(flight, shapes, admission, now), end, now) {
        let paused_until = &mut shapes.get_mut(shape).paused_until;
        *paused_until = (*paused_until).max(Some(until));
        let why = if waiter.situation == Situation::OwnConnection { Reason::OwnFill } else { Reason::NoFill };
        turn.report(Report::HoldsCut { shape, why });
    }
}

pub fn cancel(turn: &mut Turn, id: ReadId, why: Cancel) {
    if let Some(read) = turn.parts.reads.touch(id) {
        read.cancelled = Some(read.cancelled.map_or(why, |known| known.min(why)));
        consider_all(turn, id);
    }
}

pub fn consider_all(turn: &mut Turn, id: ReadId) {
    for index in 0..turn.parts.reads.touch(id).map_or(0, |read| read.wants().len()) {
        consider(turn, id, index);
    }
}

/// Judges one open want, and acts on the verdict.
pub fn consider(turn: &mut Turn, id: ReadId, index: usize) {
    let (now, Some(read)) = (turn.now, turn.parts.reads.get(id)) else { return };
    let want = read.wants()[index];
    let Some(flight) = turn.parts.flights.get(want.miss.subject).filter(|_| want.stage.is_open()) else {
        return;
    };
    if read.cancelled == Some(Cancel::HungUp) {
        return turn.move_on(id, index, Stage::Changed);
    } else if flight.lease.claimant() == Some(id) {
        return;
    }
    match judge(turn.parts, id, index, now) {
        None | Some(Verdict::Join) => turn.move_on(id, index, Stage::Joined),
        Some(Verdict::Reread) => turn.move_on(id, index, Stage::Changed),
        Some(Verdict::Stale) => turn.move_on(id, index, Stage::Decided(Outcome::Stale)),
        Some(Verdict::Pass(why)) => turn.move_on(id, index, Stage::Passed(why)),
        Some(Verdict::Hold(until, situation)) => {
            turn.parts.reads.touch(id).into_iter().for_each(|read| read.set_situation(index, situation));
            turn.move_on(id, index, Stage::Held);
            turn.parts.reads.wait_until(id, until);
        }
        Some(Verdict::Run(errand)) if permit::obtain(turn, id, index, Some(errand)) => match errand {
            Errand::Lead | Errand::Reload => lead(turn, id, index, want.miss),
            Errand::Probe => probe(turn, id, index, want.miss),
        },
        Some(Verdict::Nil(why)) if permit::obtain(turn, id, index, None) => {
            if matches!(why, Reason::ClientTimeout | Reason::SharedConnection | Reason::PoolFull) {
                turn.report(Report::HoldsCut { shape: want.miss.shape, why });
            }
            if want.held_since.is_some() && matches!(why, Reason::ClientTimeout | Reason::NoFill) {
                turn.report(Report::TimedOut { rule: want.miss.shape.rule });
            }
            turn.move_on(id, index, Stage::Decided(Outcome::Unmerged(why)));
        }
        Some(Verdict::Run(_) | Verdict::Nil(_)) => {}
    }
}

fn lead(turn: &mut Turn, id: ReadId, index: usize, miss: Miss) {
    let now = turn.now;
    // A shape that has only ever been waited for in vain is most likely flags, whose leases would be wasted.
    let shape = turn.parts.shapes.get(miss.shape);
    let has_waited = turn.parts.reads.get(id).is_some_and(|read| read.wants()[index].held_since.is_some());
    let is_awaited = turn.parts.shapes.settings(miss.shape).may_wait()
        && !turn.parts.is_unfilled(miss.subject, now)
        && (has_waited || !shape.is_paused(now) || shape.fills.typical().is_some());
    let is_reload =
        turn.parts.flights.get(miss.subject).and_then(|it| it.candidate) == Some((id, Errand::Reload));
    let is_shared = miss.kind == MissKind::Stale
        || is_reload
        || is_awaited && turn.parts.shapes.get_mut(miss.shape).may_record_lease(now);
    let Some(terms) = turn.terms(id, miss.subject) else { return };
    let terms = Terms { is_for_exists: miss.kind == MissKind::Exists, ..terms };
    turn.move_on(id, index, Stage::Claiming);
    let Some(flight) = turn.parts.flights.touch(miss.subject) else { return };
    turn.parts.changed.push(miss.subject);
    if flight.lease.displace() {
        flight.nils = Default::default();
    }
    if is_shared {
        return flight.lease.claim(terms, now, turn.out);
    }
    // A lease that Redis does not have still merges this sidecar's callers, and tells a fill from other writes.
    flight.lease.assume(Terms { token: UNCLAIMED, ..terms }, false, now);
    if is_awaited {
        turn.report(Report::KeptLocal);
    }
    grant(turn, id, index);
}

fn probe(turn: &mut Turn, id: ReadId, index: usize, miss: Miss) {
    let Some(terms) = turn.terms(id, miss.subject) else { return };
    turn.move_on(id, index, Stage::Claiming);
    let Some(flight) = turn.parts.flights.touch(miss.subject) else { return };
    if flight.lease.take_over(terms, turn.now, turn.out).granted.is_some() {
        grant(turn, id, index);
    }
}

/// The read has won the lease, or one more nil under it.
pub fn grant(turn: &mut Turn, id: ReadId, index: usize) {
    let Some(read) = turn.parts.reads.get(id) else { return };
    let (origin, Want { miss, held_since, .. }) = (read.reader.origin, read.wants()[index]);
    let Some(flight) = turn.parts.flights.touch(miss.subject) else { return };
    flight.holder = Some((id, origin.connection, origin.batch));
    let is_reload = flight.has_value && held_since.is_some();
    if flight.lease.record().is_some_and(|record| record.nils > 1) {
        turn.report(Report::TakenOver { rule: miss.shape.rule });
        turn.parts.shapes.book_nil(miss.shape, Some(Reason::NoFill), Duration::ZERO);
    } else {
        turn.report(Report::Granted { rule: miss.shape.rule });
    }
    turn.move_on(id, index, Stage::Decided(if is_reload { Outcome::Reload } else { Outcome::Leased }));
    turn.parts.changed.push(miss.subject);
    if !is_reload {
        turn.unjudged.extend(turn.parts.reads.note_batch(origin, BatchHas::Lease, turn.now));
    }
}

/// Does what follows for the next read whose wants have moved on. Says whether there was one.
pub fn settle_next(turn: &mut Turn) -> bool {
    let Some((id, read)) = turn.parts.reads.next_touched() else { return false };
    let counts = read.counts();
    if counts.needing_permit == 0 {
        turn.parts.admission.hand_back(id, turn.now);
    }
    let may_reread = matches!(read.cancelled, None | Some(Cancel::InTheWay));
    if counts.open > 0 || read.is_rereading && may_reread {
        return true;
    } else if counts.changed > 0 && may_reread {
        read.is_rereading = true;
        turn.parts.reads.stop_waiting(id);
        turn.out.push(Action::Reread { read: id });
    } else if let Some(read) = turn.parts.reads.remove(id) {
        answer(turn, id, &read);
    }
    true
}

fn outcome_of(want: &Want) -> Outcome {
    match want.stage {
        Stage::Decided(outcome) => outcome,
        Stage::Passed(why) => Outcome::Unmerged(why),
        _ if want.miss.kind == MissKind::Stale => Outcome::Stale,
        _ => Outcome::Unmerged(Reason::Other),
    }
}

fn answer(turn: &mut Turn, id: ReadId, read: &Read) {
    let (now, is_seen) = (turn.now, read.cancelled != Some(Cancel::HungUp));
    let has_overflowed = |want: &Want, parts: &Parts| {
        read.has_overflowed
            && parts.shapes.settings(want.miss.shape).overflow != Overflow::Miss
            && want.stage.is_nil()
    };
    let is_error =
        read.wants().iter().any(|it| it.miss.kind == MissKind::Refused || has_overflowed(it, turn.parts));
    if is_seen {
        note_nils(turn, id, read, is_error);
    } else {
        turn.parts.admission.hand_back(id, now);
    }
    let (waiter, mut outcomes) = (
        waiter_of(read, Situation::Ordinary, true, turn.parts.reads.waiting_connections() + 1),
        super::event::Outcomes::new(),
    );
    let patience = |turn: &Turn, want: &Want| {
        turn.parts.policy.patience(turn.parts.shapes.settings(want.miss.shape), waiter.library, now)
    };
    for want in read.wants() {
        let outcome = if has_overflowed(want, turn.parts) { Outcome::Overflow } else { outcome_of(want) };
        let (waiter, held) =
            (Waiter { situation: want.situation, ..waiter }, want.held_since.map(|since| now - since));
        if let Some(flight) =
            turn.parts.flights.get_mut(want.miss.subject).filter(|_| outcome == Outcome::Reload)
        {
            flight.reloader = Some(waiter);
        } else if held.is_some() || read.has_queued {
            // A wait that is cut short before the fill is late says nothing about the next.
            let late_after =
                turn.parts.flights.get(want.miss.subject).map(|it| turn.parts.late_after(it, now));
            let is_cut_short = held < late_after
                && matches!(outcome, Outcome::Unmerged(Reason::SharedConnection | Reason::Other));
            let (before, wasted) =
                (patience(turn, want), held.filter(|_| !is_cut_short || !is_seen).unwrap_or_default());
            end_hold(
                turn,
                &waiter,
                want.miss.subject,
                if is_seen { HoldEnd::Nil(wasted) } else { HoldEnd::HungUp(wasted) },
            );
            if patience(turn, want) != before {
                // The client's timeout is shorter than was thought, so the other waiters must not reach it.
                turn.unjudged.extend(turn.parts.reads.ids());
                turn.report(Report::HoldsCut { shape: want.miss.shape, why: Reason::ClientTimeout });
            }
        }
        let (shapes, held) = (&mut turn.parts.shapes, held.unwrap_or_default());
        match outcome {
            Outcome::Stale => shapes.book_saved(want.miss.shape),
            Outcome::Unmerged(why) if is_seen && want.miss.kind != MissKind::Exists => {
                shapes.book_nil(want.miss.shape, Some(why), held)
            }
            _ => shapes.book_nil(want.miss.shape, None, held),
        }
        leave(turn, id, want, false, (!is_seen).then_some(Ending::Released));
        outcomes.push((want.miss.subject, outcome));
    }
    turn.out.push(Action::Answer { read: id, outcomes });
}

/// Remembers the read's nils, so that the writes which answer them can free its permit and be timed.
fn note_nils(turn: &mut Turn, id: ReadId, read: &Read, is_error: bool) {
    let (now, Parts { flights, shapes, admission, .. }) = (turn.now, &mut *turn.parts);
    let is_query = |want: &&Want| outcome_of(want).is_nil() && !matches!(want.stage, Stage::Passed(_));
    let (count, mut is_sample) = (read.wants().iter().filter(is_query).count(), !is_error);
    for want in read.wants() {
        let Some(flight) = flights.touch(want.miss.subject) else { continue };
        flight.has_told_a_read_nil |= want.miss.kind != MissKind::Exists && outcome_of(want).is_nil();
        if is_query(&want) {
            flight.was_repeated &= want.held_since.is_some() && want.situation != Situation::Ordinary;
            is_sample &= flight.nils.oldest_valid().is_none();
            // A read that may not look again is told a nil that the key has already outgrown.
            let (origin, is_void) = (read.reader.origin, want.stage == Stage::Changed);
            flight.nils.add(Nil {
                origin,
                at: now,
                read: id,
                is_void,
                is_error,
                is_sample: is_sample && count == 1,
            });
        } else if want.stage == Stage::Passed(Reason::OwnFill) {
            flight.nils.add_unlisted(now);
            flight.was_repeated = true;
        }
    }
    match read.wants().iter().find(is_query) {
        Some(first) => admission.spend(id, count, first.miss.shape, is_sample, shapes, now),
        None => admission.hand_back(id, now),
    }
}
