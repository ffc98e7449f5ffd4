//! Follows each flight through what Redis, writers and time do to its lease.

use std::time::{Duration, Instant};

use super::{
    decide,
    event::{Action, Effect, Ending, Presence, ReadId, Report},
    flight::{Attempt, FirstFill, Flight},
    hold::{self, GRACE, Lateness},
    knowledge::{LONGEST_LEASE, Outlook, SMALLEST_RAISING_POOL},
    lease::{News, State, Terms},
    nils::NilGrant,
    patience::DEFAULT,
    reads::Stage,
    record::Seen,
    turn::Turn,
};
use crate::protect::recent::KeyId;

/// How late a fill can be and still be fenced.
pub const FENCE_MEMORY: Duration = Duration::from_secs(300);
/// This many readers, arriving all through a fill, would have loaded the row again on plain Redis.
const STREAM: usize = 3;

pub fn observed(turn: &mut Turn, subject: KeyId, version: u64, seen: Seen, value: Presence) {
    let (now, Some(flight)) = (turn.now, turn.flights.touch(subject)) else { return };
    let asked = flight.polled.take().unwrap_or(now);
    if flight.lease.version() != version {
        return;
    }
    let is_polled = flight.lease.record().is_some_and(|record| !record.overwrites) && flight.held > 0;
    if value == Presence::Present && is_polled {
        return filled_elsewhere(turn, subject, seen);
    }
    let news = flight.lease.observe(seen, value, asked, now, turn.out);
    let is_granted = news.granted.is_some();
    apply(turn, subject, news);
    if value == Presence::Present && news.ended != Some(Ending::Filled) {
        appeared(turn, subject, is_granted);
    }
}

/// A poll has found the fill that reads here were waiting for.
fn filled_elsewhere(turn: &mut Turn, subject: KeyId, seen: Seen) {
    let (now, Some(flight)) = (turn.now, turn.flights.touch(subject)) else { return };
    let is_same = |record: &super::Record| flight.lease.record().is_some_and(|it| it.epoch == record.epoch);
    if flight.nils.oldest_valid().is_none() {
        turn.known.record_fill(flight, now - flight.lease.started(), now);
    }
    match seen {
        Seen::Taken(record) if is_same(&record) && renew(turn, subject, seen) => {}
        Seen::Absent if renew(turn, subject, seen) => {}
        _ => {
            let Some(flight) = turn.flights.touch(subject) else { return };
            // Whoever has the next lease is loading the row again, for the sake of later readers.
            let seen =
                if matches!(seen, Seen::Taken(record) if record.overwrites) { Seen::Void } else { seen };
            let news = match seen {
                Seen::Absent | Seen::Void if flight.lease.shared_record().is_some() => {
                    flight.lease.observe(seen, Presence::Present, now, now, turn.out)
                }
                _ => flight.lease.end(Ending::Filled, now, turn.out),
            };
            apply(turn, subject, news);
        }
    }
}

/// The subject has a value. That ends its lease, unless the lease is there to overwrite it.
pub fn appeared(turn: &mut Turn, subject: KeyId, is_just_granted: bool) {
    let (now, Some(flight)) = (turn.now, turn.flights.touch(subject)) else { return };
    match (flight.lease.state(), flight.lease.overwrites()) {
        (State::Claiming { .. }, _) => {}
        (State::Free(_), _) if flight.waiters.is_empty() => {}
        (_, Some(valid_until)) => {
            if !std::mem::replace(&mut flight.has_value, true) {
                turn.wake(subject, |arrived| valid_until.is_some_and(|until| arrived <= until));
            }
        }
        _ if is_just_granted => turn.wake(subject, |_| true),
        _ => end(turn, subject, Ending::Filled, now),
    }
}

pub fn end(turn: &mut Turn, subject: KeyId, ending: Ending, at: Instant) {
    if let Some(flight) = turn.flights.touch(subject) {
        let news = flight.lease.end(ending, at, turn.out);
        apply(turn, subject, news);
    }
}

fn apply(turn: &mut Turn, subject: KeyId, news: News) {
    let (now, Some(flight)) = (turn.now, turn.flights.touch(subject)) else { return };
    if news.has_changed {
        turn.changed.push(subject);
    }
    flight.has_value &= news.ended.is_none();
    match news.ended {
        Some(Ending::Filled) => note_filled(turn, subject),
        Some(Ending::Deleted | Ending::Flushed) => {
            flight.nils.outdate(now);
            (flight.attempt, flight.first_fill) = (Attempt::default(), None);
        }
        Some(Ending::WrongType | Ending::WriteRefused) => turn.known.note_missing(flight, true, now),
        Some(Ending::Lapsed) if flight.nils.oldest_valid().is_some() => note_unfilled(turn, subject),
        Some(Ending::Lapsed | Ending::Released) | None => {}
    }
    if let Some(read) = news.granted {
        hand_to(turn, subject, read);
    }
}

fn note_filled(turn: &mut Turn, subject: KeyId) {
    turn.known.note_written(subject, turn.now);
    turn.wake(subject, |_| true);
    if let Some(flight) = turn.flights.touch(subject) {
        turn.known.shapes.get_mut(flight.shape).note_lease_filled();
        flight.nils.outdate(turn.now);
        (flight.attempt, flight.undrained_until) = (Attempt::default(), None);
    }
}

fn note_unfilled(turn: &mut Turn, subject: KeyId) {
    let (now, Some(flight)) = (turn.now, turn.flights.touch(subject)) else { return };
    let is_slow = turn.known.seems_slow(flight, now);
    let shape = turn.known.shapes.get_mut(flight.shape);
    if flight.attempt.has_kept_own_reader && flight.attempt.peak.is_none() {
        // Its filler read again, was given the old value, and saw no need to fill.
        shape.allow_more_repeats(false, now);
    } else if !is_slow {
        shape.note_missing_row(now);
    }
    turn.out.push(Action::Report(Report::Unfilled { rule: flight.shape.rule }));
}

/// Gives the nil that Redis has granted to the read that asked for it, or to another if that one has left.
fn hand_to(turn: &mut Turn, subject: KeyId, asker: ReadId) {
    let Some(flight) = turn.flights.get(subject) else { return };
    let asked = flight.waiters.get_key_value(&asker).or(flight.waiters.last_key_value());
    let is_first_nil = flight.lease.record().is_some_and(|record| record.nils == 1);
    match asked.map(|(id, index)| (*id, *index)).filter(|(id, _)| decide::try_permit(turn, *id)) {
        Some((id, index)) => {
            if let Some(miss) = turn.reads.get(id).map(|read| read.wants()[index].miss) {
                decide::grant(turn, id, index, miss);
            }
        }
        None if is_first_nil => end(turn, subject, Ending::Released, turn.now),
        None => {}
    }
}

/// After an invalidation that names no key, only a later reader's fill replaces the old row. So if
/// readers kept coming all through this fill, the newest loads the row again. Says whether it will try to.
fn renew(turn: &mut Turn, subject: KeyId, in_redis: Seen) -> bool {
    let (now, Some(flight)) = (turn.now, turn.flights.get(subject)) else { return false };
    let arrival = |waiter: Option<(&ReadId, _)>| Some(turn.reads.get(*waiter?.0)?.reader.arrived);
    let (first, last) = (arrival(flight.waiters.first_key_value()), flight.waiters.last_key_value());
    let (Some(first), Some((last, (&id, &index)))) = (first, arrival(last).zip(last)) else { return false };
    let is_stream = flight.held >= STREAM
        && last >= first + GRACE
        && (now - last) * 4 <= now - flight.lease.started()
        && flight.lease.shared_record().is_some();
    let can_overwrite = !turn.known.shapes.get(flight.shape).only_adds
        && (flight.nils.is_empty() || !turn.known.shapes.policy(flight.shape).fence)
        && turn.reads.get(id).is_some_and(|read| read.wants().len() == 1 && read.stalled_since.is_none());
    if !is_stream || !can_overwrite || flight.lease.claimant().is_some() || !decide::try_permit(turn, id) {
        return false;
    }
    let Some((terms, flight)) = turn.terms(id, subject).zip(turn.flights.touch(subject)) else {
        return false;
    };
    flight.lease.renew(terms, in_redis, now, turn.out);
    turn.move_on(id, index, Stage::Claiming);
    note_filled(turn, subject);
    true
}

pub fn wrote(turn: &mut Turn, subject: KeyId, connection: u64, sent: Instant, effect: Effect) {
    let now = turn.now;
    if !matches!(effect, Effect::Refused | Effect::Fenced) {
        turn.known.note_written(subject, now);
    }
    if effect == Effect::Deleted {
        return void(turn, subject, Ending::Deleted, sent);
    }
    let Some(flight) = turn.flights.touch(subject) else { return };
    let outlook = turn.known.outlook(flight, now);
    let is_pooled = turn.known.shapes.get(flight.shape).is_pooled(now);
    let before = Nils {
        oldest: flight.nils.oldest_valid(),
        newest: flight.nils.newest(),
        sure: flight.nils.surely_answered(connection, is_pooled),
        count: flight.nils.len(),
        connection,
        is_on_own_connection: flight.nils.on(connection).is_some(),
    };
    let took_in_doubt = flight.nils.took();
    // Waiting is worth another try, now that it will be known for how long.
    flight.undrained_until.take_if(|_| took_in_doubt.is_none());
    let answered = flight.nils.answer(connection, outlook.map(|outlook| outlook.typical), now);
    if let Some(nil) = answered {
        turn.admission.note_write(nil.read, now);
    }
    if effect == Effect::Fenced {
        flight.nils.void_repeats();
        // Every nil has had its fill, so that time was a fill's. The next lease must not be given up sooner.
        if let Some(took) = took_in_doubt.filter(|_| flight.nils.is_empty()) {
            turn.known.record_fill(flight, took, now);
        }
    }
    let is_old_row = answered.is_some_and(|nil| nil.is_void) && flight.lease.overwrites().is_some();
    match effect {
        Effect::Refused => end(turn, subject, Ending::WriteRefused, now),
        // A lease of its own that is still there would be waited for in vain.
        Effect::Fenced if matches!(flight.lease.state(), State::Ours { .. }) && flight.nils.is_empty() => {
            end(turn, subject, Ending::Released, now)
        }
        Effect::Fenced | Effect::Deleted => turn.changed.push(subject),
        Effect::Stored | Effect::Added if is_old_row => appeared(turn, subject, false),
        Effect::Stored | Effect::Added => {
            let in_redis = flight.lease.shared_record().map_or(Seen::Absent, Seen::Taken);
            learn(turn, subject, before, answered, effect);
            if answered.is_none() || !renew(turn, subject, in_redis) {
                end(turn, subject, Ending::Filled, now);
            }
        }
    }
}

/// The unanswered nils, as a write found them.
#[derive(Clone, Copy)]
struct Nils {
    oldest: Option<Instant>,
    newest: Option<Instant>,
    sure: Option<Instant>,
    count: usize,
    /// The write's.
    connection: u64,
    is_on_own_connection: bool,
}

fn learn(turn: &mut Turn, subject: KeyId, nils: Nils, answered: Option<NilGrant>, effect: Effect) {
    let (now, Some(flight)) = (turn.now, turn.flights.touch(subject)) else { return };
    let rule = flight.shape.rule;
    if let Some(mut fill) = flight.first_fill.filter(|_| nils.oldest.is_none()) {
        if answered.is_some() || fill.repeats > 0 {
            turn.known.note_duplicate(flight, &mut fill, nils.connection, now);
            flight.first_fill = Some(fill);
            turn.report(Report::FilledAgain { rule });
        }
        return;
    }
    let is_awaited = matches!(flight.lease.state(), State::Theirs(_));
    let began = nils.sure.or(answered.map(|nil| nil.at)).or(is_awaited.then(|| flight.lease.started()));
    let Some(began) = began else { return };
    let (took, since_oldest_nil) = (now - began, now - nils.oldest.unwrap_or(began));
    let (repeats, nil_count) = (flight.attempt.repeats, nils.count);
    let mut fill = FirstFill {
        at: now,
        connection: nils.connection,
        recorded: None,
        since_oldest_nil,
        newest_nil: nils.newest.unwrap_or(began),
        nils: nil_count,
        writes: 1,
        repeats,
        suspects_pool: None,
        suspects_blocking: false,
    };
    let shape = turn.known.shapes.get_mut(flight.shape);
    shape.only_adds = effect == Effect::Added;
    if answered.is_some() && !nils.is_on_own_connection && repeats > 0 {
        shape.note_foreign_fill(now);
    }
    let was_blocked = turn.known.was_fill_blocked(flight, &mut fill, now, turn.out)
        || flight.attempt.has_held_its_filler
        || turn.known.may_have_awaited_a_connection(subject, began, now);
    if !was_blocked && nils.sure.is_none() && nils.oldest.is_some() {
        fill.recorded = Some(Duration::ZERO);
    } else if !was_blocked {
        fill.recorded = Some(took);
        let slowdown = turn.known.record_fill(flight, took, now);
        turn.known.pace.record(took, now);
        // The fills of one caller's many keys come one after another, however quick the database is.
        let is_evidence = answered.is_some_and(|nil| nil.is_alone);
        let is_crowded = slowdown.is_some_and(|by| is_evidence && turn.admission.note_fill(by, began, now));
        if !is_crowded {
            turn.known.shapes.get_mut(flight.shape).fills.record_usual(took, now);
        }
    }
    flight.first_fill = Some(fill);
    turn.report(Report::Filled { subject, rule, took });
}

/// Only a nil that was given before the delete was sent can lead to the old row.
pub fn void(turn: &mut Turn, subject: KeyId, ending: Ending, sent: Instant) {
    let Some(flight) = turn.flights.touch(subject) else { return };
    if flight.lease.record().is_some() && flight.lease.started() <= sent {
        end(turn, subject, ending, sent);
    } else {
        flight.nils.outdate(sent);
    }
}

/// Does what is due for a flight, and says when to look at it again.
pub fn review(turn: &mut Turn, subject: KeyId) -> Option<Instant> {
    let (now, flight) = (turn.now, turn.flights.get(subject)?);
    let lapses = flight.lease.lapses();
    if lapses.is_some_and(|at| now >= at) {
        end(turn, subject, Ending::Lapsed, now);
        return None;
    }
    let is_awaited = lapses.is_some() && flight.held > 0 && flight.lease.claimant().is_none();
    let late = if is_awaited { review_lateness(turn, subject) } else { None };
    let forgets = forget_nils(turn, subject);
    [lapses, late, forgets].into_iter().flatten().min()
}

fn review_lateness(turn: &mut Turn, subject: KeyId) -> Option<Instant> {
    let (now, flight) = (turn.now, turn.flights.get(subject)?);
    if flight.has_value {
        let chosen = turn.known.shapes.policy(flight.shape).wait.map(|wait| wait / 2);
        let learned = turn.known.outlook(flight, now).map(Outlook::late);
        let late = flight.lease.started() + chosen.or(learned).unwrap_or(DEFAULT / 2);
        if now >= late {
            turn.wake(subject, |_| true);
        }
        return Some(late).filter(|late| now < *late);
    }
    let has_missing_rows = turn.known.shapes.get(flight.shape).has_missing_rows(now);
    if !has_missing_rows && turn.admission.are_several_overdue(flight.lease.started()) {
        turn.known.shapes.rule_mut(flight.shape.rule).several_late_at = Some(now);
    }
    let lateness = hold::lateness(flight, turn.known, turn.admission.is_at_automatic_limit(now), now);
    if !matches!(lateness, Lateness::NotLate(_) | Lateness::Missing) {
        turn.known.shapes.rule_mut(flight.shape.rule).note_late(subject, now);
    }
    let next = match lateness {
        Lateness::NotLate(until) => until,
        Lateness::Unexplained(until) => Some(until),
        Lateness::HoldOn => None,
        Lateness::Alone => {
            let is_held = |(id, index): &(&ReadId, &usize)| {
                turn.reads.get(**id).is_some_and(|read| read.wants()[**index].stage == Stage::Held)
            };
            let (&id, &index) = flight.waiters.iter().find(is_held)?;
            decide::give_up(turn, id, index);
            return None;
        }
        Lateness::Suspected | Lateness::Missing => {
            turn.known.note_missing(flight, lateness == Lateness::Missing, now);
            turn.changed.push(subject);
            return None;
        }
    };
    match hold::next_takeover(flight, turn.known, now) {
        Some((at, nils)) if now >= at => {
            take_over(turn, subject, nils);
            next
        }
        takeover => takeover.map(|(at, _)| at).into_iter().chain(next).min(),
    }
}

/// The newest waiter has lost the least. But one on the filler's own connection may be the filler, or in
/// a crowd a pool's next caller. Then another waiter shows which, by reading again or not.
fn take_over(turn: &mut Turn, subject: KeyId, nils: u32) {
    let (now, Some(flight)) = (turn.now, turn.flights.get(subject)) else { return };
    let is_own =
        |(id, _): &(&ReadId, &usize)| turn.reads.get(**id).is_some_and(|it| hold::is_own_reader(it, flight));
    let may_be_own = flight.attempt.has_kept_own_reader
        && flight.attempt.last_release.is_none()
        && !turn.known.shapes.get(flight.shape).is_pooled(now);
    let wants_own = flight.held < SMALLEST_RAISING_POOL;
    let chosen = may_be_own.then(|| flight.waiters.iter().rfind(|it| is_own(it) == wants_own)).flatten();
    let Some((&id, &index)) = chosen.or(flight.waiters.last_key_value()) else { return };
    let lasts =
        turn.known.shapes.policy(flight.shape).lease.unwrap_or((now - flight.lease.started()) * 5 / 2);
    let Some(terms) = turn.terms(id, subject).filter(|_| decide::try_permit(turn, id)) else { return };
    turn.move_on(id, index, Stage::Claiming);
    if let Some(flight) = turn.flights.touch(subject) {
        let news = flight.lease.take_over(Terms { length: lasts, ..terms }, nils, turn.out);
        apply(turn, subject, news);
    }
}

/// Drops the nils that no write will answer, and says when the flight's last trace may go.
fn forget_nils(turn: &mut Turn, subject: KeyId) -> Option<Instant> {
    let (now, flight) = (turn.now, turn.flights.get(subject)?);
    let (valid, void) = nil_lifespans(turn, flight);
    let repeats_end = flight.first_fill.filter(|fill| fill.repeats > 0).map(|fill| fill.at + void);
    let flight = turn.flights.get_mut(subject)?;
    let was_in_doubt = flight.nils.doubted_since().is_some();
    let next = flight.nils.forget(valid, void, now);
    if was_in_doubt && flight.nils.doubted_since().is_none() && !flight.waiters.is_empty() {
        turn.changed.push(subject);
    }
    next.or(repeats_end.filter(|at| now < *at))
}

fn nil_lifespans(turn: &Turn, flight: &Flight) -> (Duration, Duration) {
    if turn.known.shapes.policy(flight.shape).fence {
        return (FENCE_MEMORY, FENCE_MEMORY);
    }
    // A filler that outlasts its lease still shows how long the next one should be.
    let length = turn.known.lease_length(flight, turn.now);
    (length + LONGEST_LEASE, flight.first_fill.map_or(length, |fill| length.max(fill.since_oldest_nil * 2)))
}
