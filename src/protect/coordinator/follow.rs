//! Follows each flight through what Redis, writers and time do to its lease.

use std::time::{Duration, Instant};

use super::{
    decide,
    event::{Effect, Ending, Presence, Report},
    flight::Errand,
    ids::ReadId,
    lease::{News, State, nils::Nil},
    policy::{HoldEnd, Lateness},
    reads::{Read, Stage},
    record::Seen,
    turn::{Parts, Turn, fill_of},
    verdict::is_on_fillers_connection,
};
use crate::protect::recent::KeyId;

/// A filler that outlasts its lease by up to this still shows how long the next lease should be.
const LATEST_FILL: Duration = Duration::from_secs(30);

pub fn observed(turn: &mut Turn, subject: KeyId, version: u64, seen: Seen, value: Presence) {
    let (now, Some(flight)) = (turn.now, turn.parts.flights.touch(subject)) else { return };
    let asked = flight.polled.take().unwrap_or(now);
    if flight.lease.version() != version {
        return;
    }
    let awaited = flight.lease.record().filter(|record| !record.overwrites && flight.held > 0);
    if let Some(record) = awaited.filter(|_| value == Presence::Present) {
        let took = Some(now - flight.lease.started()).filter(|_| record.nils == 1 && flight.nils.is_empty());
        took.into_iter().for_each(|took| learn_fill_time(turn, subject, took));
        return filled_elsewhere(turn, subject, seen);
    }
    let news = flight.lease.observe(seen, value, asked, now, turn.out);
    let is_overwriting = value == Presence::Present && flight.lease.overwrites().is_some();
    flight.has_value |= is_overwriting && news.granted.is_some();
    apply(turn, subject, news);
    if value == Presence::Present && news.ended != Some(Ending::Filled) {
        appeared(turn, subject, news.granted.is_some());
    }
}

/// A poll has found the fill that reads here were waiting for.
fn filled_elsewhere(turn: &mut Turn, subject: KeyId, seen: Seen) {
    let now = turn.now;
    let is_being_reloaded = matches!(seen, Seen::Taken(record) if record.overwrites);
    if is_being_reloaded {
        turn.wake(subject, |_, _| true);
    }
    let Some(flight) = turn.parts.flights.touch(subject) else { return };
    let seen = if is_being_reloaded { Seen::Absent } else { seen };
    let news = match seen {
        Seen::Absent | Seen::Void if flight.lease.shared_record().is_some() => {
            flight.lease.observe(seen, Presence::Present, now, now, turn.out)
        }
        _ => flight.lease.end(Ending::Filled, now, turn.out),
    };
    apply(turn, subject, news);
}

/// The subject has a value. That ends its lease, unless the lease is there to overwrite it.
pub fn appeared(turn: &mut Turn, subject: KeyId, is_just_granted: bool) {
    let (now, Some(flight)) = (turn.now, turn.parts.flights.touch(subject)) else { return };
    let is_reloading = flight.candidate.is_some_and(|(_, errand)| errand == Errand::Reload);
    match (flight.lease.state(), flight.lease.overwrites()) {
        (State::Claiming { .. }, _) => {}
        (State::Free(_), _) if flight.waiters.is_empty() || is_reloading => {}
        (_, Some(valid_until)) => {
            if !std::mem::replace(&mut flight.has_value, true) || is_just_granted {
                turn.wake(subject, |_, arrived| valid_until.is_some_and(|until| arrived <= until));
            }
        }
        _ if is_just_granted => turn.wake(subject, |_, _| true),
        _ => end(turn, subject, Ending::Filled, now),
    }
}

pub fn end(turn: &mut Turn, subject: KeyId, ending: Ending, at: Instant) {
    if let Some(flight) = turn.parts.flights.touch(subject) {
        let news = flight.lease.end(ending, at, turn.out);
        apply(turn, subject, news);
    }
}

fn apply(turn: &mut Turn, subject: KeyId, news: News) {
    let (now, Some(flight)) = (turn.now, turn.parts.flights.touch(subject)) else { return };
    if news.has_changed {
        flight.candidate.take_if(|(_, errand)| *errand == Errand::Probe);
        turn.parts.changed.push(subject);
    }
    let rule = flight.shape.rule;
    let reloader = flight.reloader.take_if(|_| news.ended.is_some());
    flight.has_value &= news.ended.is_none();
    match news.ended {
        Some(Ending::Filled) => filled(turn, subject),
        Some(Ending::Deleted | Ending::Flushed) => flight.nils.outdate(now),
        Some(Ending::WrongType | Ending::WriteRefused) => turn.parts.unfilled.note(subject, (), now),
        Some(Ending::Lapsed) if flight.nils.oldest_valid().is_some() => {
            turn.report(Report::Unfilled { rule });
            reloader.iter().for_each(|waiter| decide::end_hold(turn, waiter, subject, HoldEnd::NeverFilled));
        }
        Some(Ending::Lapsed | Ending::Released) | None => {}
    }
    let Some((read, flight)) = news.granted.zip(turn.parts.flights.get(subject)) else { return };
    match flight.waiters.get(&read) {
        Some(&index) => decide::grant(turn, read, index),
        // The read has hung up meanwhile.
        None if flight.lease.record().is_some_and(|record| record.nils == 1) => {
            end(turn, subject, Ending::Released, now)
        }
        None => {}
    }
}

fn filled(turn: &mut Turn, subject: KeyId) {
    let (now, reloader) = (turn.now, choose_reloader(turn.parts, subject, turn.now));
    turn.parts.unfilled.take(subject, now);
    turn.wake(subject, |read, _| Some(read) != reloader);
    let Some(flight) = turn.parts.flights.touch(subject) else { return };
    turn.parts.shapes.get_mut(flight.shape).note_lease_filled();
    flight.awaits_own_write =
        flight.nils.oldest_valid().is_some() && !flight.nils.was_answered_since(flight.lease.started());
    flight.has_told_a_read_nil = false;
    flight.nils.outdate(now);
    if let Some(read) = reloader {
        flight.lease.distrust_fill(now);
        flight.candidate = Some((read, Errand::Reload));
    }
}

/// The row may have changed during the fill, when a purge by tag or pattern had nothing to delete. On plain
/// Redis a later reader's fill would then replace it. So if a reader came well after the last nil, the
/// newest such reader loads the row again, while the others get the value.
fn choose_reloader(parts: &Parts, subject: KeyId, now: Instant) -> Option<ReadId> {
    let flight = parts.flights.get(subject).filter(|flight| flight.held > 0)?;
    let is_crowded = parts.admission.automatic_limit(flight.shape.rule, now).is_some();
    let last_nil = flight.lease.last_nil().max(flight.nils.newest().unwrap_or(flight.lease.started()));
    let burst = (now - last_nil).mul_f64(parts.tuning.burst_share).max(parts.tuning.noise);
    let is_late = |(id, index): &(&ReadId, &usize)| {
        let is_late = |read: &Read| {
            read.wants()[**index].stage == Stage::Held && read.reader.arrived > last_nil + burst
        };
        parts.reads.get(**id).is_some_and(is_late)
    };
    let is_wanted = parts.shapes.settings(flight.shape).reload && !is_crowded;
    flight.waiters.iter().rev().filter(|_| is_wanted).find(is_late).map(|(id, _)| *id)
}

pub fn wrote(turn: &mut Turn, subject: KeyId, connection: u64, sent: Instant, effect: Effect) {
    let now = turn.now;
    if effect != Effect::Refused {
        turn.parts.unfilled.take(subject, now);
    }
    if effect == Effect::Deleted {
        return void(turn, subject, Ending::Deleted, sent);
    }
    let answered = answer_nil(turn, subject, connection, effect != Effect::Refused);
    let Some(flight) = turn.parts.flights.touch(subject) else { return };
    let is_ours = matches!(flight.lease.state(), State::Ours { .. });
    match effect {
        Effect::Refused => end(turn, subject, Ending::WriteRefused, now),
        Effect::Fenced if is_ours && flight.nils.oldest_valid().is_none() => {
            end(turn, subject, Ending::Released, now)
        }
        Effect::Fenced | Effect::Deleted => turn.parts.changed.push(subject),
        Effect::Stored if answered.is_some_and(|nil| nil.is_void) && flight.lease.overwrites().is_some() => {
            appeared(turn, subject, false)
        }
        Effect::Stored => end(turn, subject, Ending::Filled, now),
    }
}

/// Matches a write with the nil that it answers, frees that nil's permit, and learns what the write shows
/// about the fill time.
fn answer_nil(turn: &mut Turn, subject: KeyId, connection: u64, is_fill: bool) -> Option<Nil> {
    let (now, Parts { flights, shapes, admission, recent_fills, policy, tuning, .. }) =
        (turn.now, &mut *turn.parts);
    let flight = flights.touch(subject)?;
    let (shape, oldest, newest) = (flight.shape, flight.nils.oldest_valid(), flight.nils.newest()?);
    let answered = flight.nils.answer(connection, shapes.get(shape).fills.typical(), now);
    let took = now - answered.map_or(newest, |nil| nil.at);
    // After nils that were far apart, a write may answer any of them, or be somebody else's altogether.
    let since_oldest = oldest.map(|oldest| now - oldest);
    let is_clear = |time: &Duration| {
        time.saturating_sub(now - newest) <= time.mul_f64(tuning.burst_share).max(tuning.noise)
    };
    let sample = match since_oldest {
        Some(time) if is_clear(&time) => Some(time),
        Some(time) => flight.nils.unconfirmed.replace(time).and(None),
        None if answered.is_some_and(|nil| nil.is_sample) => Some(took),
        None => flight.nils.unconfirmed.take(),
    };
    if let Some(nil) = answered {
        let nil = flight.nils.pass_on_permit(nil, |read| admission.has_permit(read));
        admission.note_write(nil.read, shape, nil.at, nil.is_sample, shapes, now);
    }
    if !is_fill {
        return answered;
    }
    let is_first = std::mem::take(&mut flight.awaits_own_write) || oldest.is_some();
    policy.note_write(&fill_of(flight, shapes, admission, now), !is_first, now);
    if is_first {
        recent_fills.record(took, now);
        turn.report(Report::Filled { subject, rule: shape.rule, took });
    } else {
        turn.report(Report::FilledAgain { rule: shape.rule, took });
    }
    if answered.is_some_and(|nil| nil.is_error) {
        turn.report(Report::FilledAfterError { rule: shape.rule });
    }
    sample.into_iter().for_each(|took| learn_fill_time(turn, subject, took));
    answered
}

fn learn_fill_time(turn: &mut Turn, subject: KeyId, took: Duration) {
    let (now, Some(flight)) = (turn.now, turn.parts.flights.get(subject)) else { return };
    // A row that is created long after a miss must not make its shape seem slow.
    let is_first = turn.parts.shapes.get(flight.shape).fills.typical().is_none();
    let bounded = if is_first { took } else { took.min(turn.parts.late_after(flight, now) * 2) };
    let Parts { flights, shapes, admission, policy, tuning, .. } = &mut *turn.parts;
    let Some(flight) = flights.get(subject) else { return };
    policy.note_fill(&fill_of(flight, shapes, admission, now), took, now);
    shapes.get_mut(flight.shape).fills.record(bounded, tuning);
    shapes.rule_mut(flight.shape.rule).fills.record(bounded, tuning);
}

/// Only a nil that was given before the delete was sent can lead to the old row.
pub fn void(turn: &mut Turn, subject: KeyId, ending: Ending, sent: Instant) {
    let Some(flight) = turn.parts.flights.touch(subject) else { return };
    if flight.lease.record().is_some() && flight.lease.started() <= sent {
        end(turn, subject, ending, sent);
    } else {
        flight.nils.outdate(sent);
    }
}

/// Does what is due for a flight, and says when to look at it again.
pub fn review(turn: &mut Turn, subject: KeyId) -> Option<Instant> {
    let (now, flight) = (turn.now, turn.parts.flights.get(subject)?);
    let lapses = flight.lease.lapses();
    if lapses.is_some_and(|at| now >= at) {
        end(turn, subject, Ending::Lapsed, now);
        return None;
    }
    let length = (!flight.nils.is_empty()).then(|| turn.parts.lease_length(flight, now));
    let is_awaited = flight.held > 0 && flight.lease.claimant().is_none() && flight.candidate.is_none();
    let late = if lapses.is_some() && is_awaited { review_lateness(turn, subject) } else { None };
    let nils = &mut turn.parts.flights.get_mut(subject)?.nils;
    // The duplicates of a fill that was slow come as late as that fill did.
    let forgets = length.and_then(|it| nils.forget(it + LATEST_FILL, it + nils.slowest, now));
    [lapses, late, forgets].into_iter().flatten().min()
}

/// Runs the probe timer. Each round of probes doubles the lease's nils, and then has a fill time to succeed.
fn review_lateness(turn: &mut Turn, subject: KeyId) -> Option<Instant> {
    let (now, flight) = (turn.now, turn.parts.flights.get(subject)?);
    // The filler's own sidecar goes first, since its waiter may be the filler itself.
    let head_start = if matches!(flight.lease.state(), State::Theirs(_)) {
        turn.parts.tuning.noise
    } else {
        Duration::ZERO
    };
    let extended = flight.lease.lapses()?.checked_sub(turn.parts.lease_length(flight, now));
    let last_nil = extended.map_or(now, |at| at.max(flight.lease.started())).min(flight.lease.last_nil());
    let due = last_nil + turn.parts.late_after(flight, now) + head_start;
    if now < due && flight.lease.record()?.nils.is_power_of_two() {
        return Some(due);
    } else if flight.has_value {
        turn.wake(subject, |_, _| true);
        return None;
    }
    let is_held = |read: &Read, index: usize| read.wants()[index].stage == Stage::Held;
    let own = turn
        .parts
        .newest_waiter(flight, |read, at| is_held(read, at) && is_on_fillers_connection(read, flight));
    let (id, index) = own.or_else(|| turn.parts.newest_waiter(flight, is_held))?;
    // In a crowd, a pool has lent the filler's connection to another caller, so that is believed only once.
    let is_filler_waiting = own.is_some() && (flight.held == 1 || flight.lease.record()?.nils == 1);
    let Parts { flights, shapes, admission, policy, unfilled, changed, .. } = &mut *turn.parts;
    let flight = flights.get_mut(subject)?;
    match policy.on_late(&fill_of(flight, shapes, admission, now), is_filler_waiting, now) {
        // The flight is looked at again with its next poll.
        Lateness::Wait => {}
        Lateness::Probe => {
            flight.candidate = Some((id, Errand::Probe));
            decide::consider(turn, id, index);
        }
        Lateness::GiveUp => {
            unfilled.note(subject, (), now);
            changed.push(subject);
        }
    }
    None
}
