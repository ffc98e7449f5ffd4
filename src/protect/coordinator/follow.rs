//! Follows each flight through what Redis, writers and time do to its lease.

use std::time::{Duration, Instant};

use super::{
    context::{Context, Core, fill_of},
    decide,
    event::{Effect, Ending, Presence, Report},
    flight::Role,
    ids::ReadId,
    lease::{LeaseChange, State, nils::Nil},
    policy::{HoldEnd, Lateness},
    reads::{Read, Stage},
    record::Seen,
    verdict::is_on_fillers_connection,
};
use crate::protect::recent::KeyId;

/// A filler that outlasts its lease by up to this still shows how long the next lease should be.
const LATEST_FILL: Duration = Duration::from_secs(30);

/// Takes in Redis's answer to a claim or a poll, unless the lease has changed since that was sent.
pub fn observed(cx: &mut Context, subject: KeyId, version: u64, seen: Seen, value: Presence) {
    let (now, Some(flight)) = (cx.now, cx.core.flights.touch(subject)) else { return };
    let asked = flight.polled.take().unwrap_or(now);
    if flight.lease.version() != version {
        return;
    }
    let awaited = flight.lease.record().filter(|record| !record.overwrites && flight.held > 0);
    if let Some(record) = awaited.filter(|_| value == Presence::Present) {
        let took = Some(now - flight.lease.started()).filter(|_| record.nils == 1 && flight.nils.is_empty());
        took.into_iter().for_each(|took| learn_fill_time(cx, subject, took));
        return filled_elsewhere(cx, subject, seen);
    }
    let change = flight.lease.observe(seen, value, asked, now, cx.out);
    let is_overwriting = value == Presence::Present && flight.lease.overwrites().is_some();
    flight.has_value |= is_overwriting && change.granted.is_some();
    apply(cx, subject, change);
    if value == Presence::Present && change.ended != Some(Ending::Filled) {
        appeared(cx, subject, change.granted.is_some());
    }
}

/// A poll has found the fill that reads here were waiting for.
fn filled_elsewhere(cx: &mut Context, subject: KeyId, seen: Seen) {
    let now = cx.now;
    let is_being_reloaded = matches!(seen, Seen::Taken(record) if record.overwrites);
    if is_being_reloaded {
        cx.wake(subject, |_, _| true);
    }
    let Some(flight) = cx.core.flights.touch(subject) else { return };
    let seen = if is_being_reloaded { Seen::Absent } else { seen };
    let change = match seen {
        Seen::Absent | Seen::Void if flight.lease.shared_record().is_some() => {
            flight.lease.observe(seen, Presence::Present, now, now, cx.out)
        }
        _ => flight.lease.end(Ending::Filled, now, cx.out),
    };
    apply(cx, subject, change);
}

/// The subject has a value. That ends its lease, unless the lease is there to overwrite it.
pub fn appeared(cx: &mut Context, subject: KeyId, is_just_granted: bool) {
    let (now, Some(flight)) = (cx.now, cx.core.flights.touch(subject)) else { return };
    let is_reloading = flight.candidate.is_some_and(|(_, role)| role == Role::Reloader);
    match (flight.lease.state(), flight.lease.overwrites()) {
        (State::Claiming { .. }, _) => {}
        (State::Free(_), _) if flight.waiters.is_empty() || is_reloading => {}
        (_, Some(valid_until)) => {
            if !std::mem::replace(&mut flight.has_value, true) || is_just_granted {
                cx.wake(subject, |_, arrived| valid_until.is_some_and(|until| arrived <= until));
            }
        }
        _ if is_just_granted => cx.wake(subject, |_, _| true),
        _ => end(cx, subject, Ending::Filled, now),
    }
}

pub fn end(cx: &mut Context, subject: KeyId, ending: Ending, at: Instant) {
    if let Some(flight) = cx.core.flights.touch(subject) {
        let change = flight.lease.end(ending, at, cx.out);
        apply(cx, subject, change);
    }
}

/// Passes a change of the lease on to the flight's waiters.
fn apply(cx: &mut Context, subject: KeyId, change: LeaseChange) {
    let (now, Some(flight)) = (cx.now, cx.core.flights.touch(subject)) else { return };
    if change.has_changed {
        flight.candidate.take_if(|(_, role)| *role == Role::Probe);
        cx.core.changed.push(subject);
    }
    let rule = flight.shape.rule;
    let reloader = flight.reloader.take_if(|_| change.ended.is_some());
    flight.has_value &= change.ended.is_none();
    match change.ended {
        Some(Ending::Filled) => filled(cx, subject),
        Some(Ending::Deleted | Ending::Flushed) => flight.nils.outdate(now),
        Some(Ending::WrongType | Ending::WriteRefused) => cx.core.unfilled.note(subject, (), now),
        Some(Ending::Lapsed) if flight.nils.oldest_valid().is_some() => {
            cx.report(Report::Unfilled { rule });
            reloader.iter().for_each(|waiter| decide::end_hold(cx, waiter, subject, HoldEnd::NeverFilled));
        }
        Some(Ending::Lapsed | Ending::Released) | None => {}
    }
    let Some((read, flight)) = change.granted.zip(cx.core.flights.get(subject)) else { return };
    match flight.waiters.get(&read) {
        Some(&index) => decide::grant(cx, read, index),
        // The read has hung up meanwhile.
        None if flight.lease.record().is_some_and(|record| record.nils == 1) => {
            end(cx, subject, Ending::Released, now)
        }
        None => {}
    }
}

/// Wakes the readers of a subject that has been filled, except one that is to reload it.
fn filled(cx: &mut Context, subject: KeyId) {
    let (now, reloader) = (cx.now, choose_reloader(cx.core, subject, cx.now));
    cx.core.unfilled.take(subject, now);
    cx.wake(subject, |read, _| Some(read) != reloader);
    let Some(flight) = cx.core.flights.touch(subject) else { return };
    cx.core.shapes.get_mut(flight.shape).note_lease_filled();
    flight.awaits_own_write =
        flight.nils.oldest_valid().is_some() && !flight.nils.was_answered_since(flight.lease.started());
    flight.has_told_a_read_nil = false;
    flight.nils.outdate(now);
    if let Some(read) = reloader {
        flight.lease.distrust_fill(now);
        flight.candidate = Some((read, Role::Reloader));
    }
}

/// The row may have changed during the fill, when a purge by tag or pattern had nothing to delete. On plain
/// Redis a later reader's fill would then replace it. So if a reader came well after the last nil, the
/// newest such reader loads the row again, while the others get the value.
fn choose_reloader(core: &Core, subject: KeyId, now: Instant) -> Option<ReadId> {
    let flight = core.flights.get(subject).filter(|flight| flight.held > 0)?;
    let is_crowded = core.admission.automatic_limit(flight.shape.rule, now).is_some();
    let last_nil = flight.lease.last_nil().max(flight.nils.newest().unwrap_or(flight.lease.started()));
    let burst = (now - last_nil).mul_f64(core.tuning.burst_share).max(core.tuning.noise);
    let is_late = |(id, index): &(&ReadId, &usize)| {
        let is_late = |read: &Read| {
            read.misses()[**index].stage == Stage::Held && read.reader.arrived > last_nil + burst
        };
        core.reads.get(**id).is_some_and(is_late)
    };
    let is_wanted = core.shapes.settings(flight.shape).reload && !is_crowded;
    flight.waiters.iter().rev().filter(|_| is_wanted).find(is_late).map(|(id, _)| *id)
}

/// Takes in a write or a delete of the subject through this sidecar.
pub fn wrote(cx: &mut Context, subject: KeyId, connection: u64, sent: Instant, effect: Effect) {
    let now = cx.now;
    if effect != Effect::Refused {
        cx.core.unfilled.take(subject, now);
    }
    if effect == Effect::Deleted {
        return void(cx, subject, Ending::Deleted, sent);
    }
    let answered = answer_nil(cx, subject, connection, effect != Effect::Refused);
    let Some(flight) = cx.core.flights.touch(subject) else { return };
    let is_ours = matches!(flight.lease.state(), State::Ours { .. });
    match effect {
        Effect::Refused => end(cx, subject, Ending::WriteRefused, now),
        Effect::Fenced if is_ours && flight.nils.oldest_valid().is_none() => {
            end(cx, subject, Ending::Released, now)
        }
        Effect::Fenced | Effect::Deleted => cx.core.changed.push(subject),
        Effect::Stored if answered.is_some_and(|nil| nil.is_void) && flight.lease.overwrites().is_some() => {
            appeared(cx, subject, false)
        }
        Effect::Stored => end(cx, subject, Ending::Filled, now),
    }
}

/// Matches a write with the nil that it answers, frees that nil's permit, and learns what the write shows
/// about the fill time.
fn answer_nil(cx: &mut Context, subject: KeyId, connection: u64, is_fill: bool) -> Option<Nil> {
    let (now, Core { flights, shapes, admission, recent_fills, policy, tuning, .. }) =
        (cx.now, &mut *cx.core);
    let flight = flights.touch(subject)?;
    let (shape, oldest, newest) = (flight.shape, flight.nils.oldest_valid(), flight.nils.newest()?);
    let answered = flight.nils.answer(connection, shapes.get(shape).fills.typical(), now);
    let took = now - answered.map_or(newest, |nil| nil.at);
    // A straggler from before the last fill or delete says nothing about the nils that were given since.
    let is_straggler = answered.is_some_and(|nil| nil.is_void);
    let since_oldest = oldest.filter(|_| !is_straggler).map(|oldest| now - oldest);
    // After nils that were far apart, a write may answer any of them, or be somebody else's altogether.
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
        // The write may be that of a later nil, whose wait must not count as the earlier one's query.
        let is_sample = nil.is_sample && flight.nils.newest_listed().is_none();
        admission.note_write(nil.read, shape, nil.at, is_sample, shapes, now);
    }
    if !is_fill {
        return answered;
    }
    let is_first = std::mem::take(&mut flight.awaits_own_write) || oldest.is_some();
    policy.note_write(&fill_of(flight, shapes, admission, now), !is_first, now);
    if is_first {
        recent_fills.record(took, now);
        cx.report(Report::Filled { subject, rule: shape.rule, took });
    } else {
        cx.report(Report::FilledAgain { rule: shape.rule, took });
    }
    if answered.is_some_and(|nil| nil.is_error) {
        cx.report(Report::FilledAfterError { rule: shape.rule });
    }
    sample.into_iter().for_each(|took| learn_fill_time(cx, subject, took));
    answered
}

fn learn_fill_time(cx: &mut Context, subject: KeyId, took: Duration) {
    let (now, Some(flight)) = (cx.now, cx.core.flights.get(subject)) else { return };
    // A row that is created long after a miss must not make its shape seem slow.
    let is_first = cx.core.shapes.get(flight.shape).fills.typical().is_none();
    let bounded = if is_first { took } else { took.min(cx.core.late_after(flight, now) * 2) };
    let Core { flights, shapes, admission, policy, tuning, .. } = &mut *cx.core;
    let Some(flight) = flights.get(subject) else { return };
    policy.note_fill(&fill_of(flight, shapes, admission, now), took, now);
    shapes.get_mut(flight.shape).fills.record(bounded, tuning);
    shapes.rule_mut(flight.shape.rule).fills.record(bounded, tuning);
}

/// Takes in a delete or a flush. Only a nil that was given before it was sent can lead to the old row.
pub fn void(cx: &mut Context, subject: KeyId, ending: Ending, sent: Instant) {
    let Some(flight) = cx.core.flights.touch(subject) else { return };
    if flight.lease.record().is_some() && flight.lease.started() <= sent {
        end(cx, subject, ending, sent);
    } else {
        flight.nils.outdate(sent);
    }
}

/// Does what is due for a flight, and says when to look at it again.
pub fn review(cx: &mut Context, subject: KeyId) -> Option<Instant> {
    let (now, flight) = (cx.now, cx.core.flights.get(subject)?);
    let lapses = flight.lease.lapses();
    if lapses.is_some_and(|at| now >= at) {
        end(cx, subject, Ending::Lapsed, now);
        return None;
    }
    let length = (!flight.nils.is_empty()).then(|| cx.core.lease_length(flight, now));
    let is_awaited = flight.held > 0 && flight.lease.claimant().is_none() && flight.candidate.is_none();
    let late = if lapses.is_some() && is_awaited { review_lateness(cx, subject) } else { None };
    let nils = &mut cx.core.flights.get_mut(subject)?.nils;
    // The duplicates of a fill that was slow come as late as that fill did.
    let forgets = length.and_then(|it| nils.forget(it + LATEST_FILL, it + nils.slowest, now));
    [lapses, late, forgets].into_iter().flatten().min()
}

/// Runs the probe timer. Each round of probes doubles the lease's nils, and then has a fill time to succeed.
fn review_lateness(cx: &mut Context, subject: KeyId) -> Option<Instant> {
    let (now, flight) = (cx.now, cx.core.flights.get(subject)?);
    // The filler's own sidecar goes first, since its waiter may be the filler itself.
    let head_start =
        if matches!(flight.lease.state(), State::Theirs(_)) { cx.core.tuning.noise } else { Duration::ZERO };
    let extended = flight.lease.lapses()?.checked_sub(cx.core.lease_length(flight, now));
    let last_nil = extended.map_or(now, |at| at.max(flight.lease.started())).min(flight.lease.last_nil());
    let due = last_nil + cx.core.late_after(flight, now) + head_start;
    if now < due && flight.lease.record()?.nils.is_power_of_two() {
        return Some(due);
    } else if flight.has_value {
        cx.wake(subject, |_, _| true);
        return None;
    }
    let is_held = |read: &Read, index: usize| read.misses()[index].stage == Stage::Held;
    let own =
        cx.core.newest_waiter(flight, |read, at| is_held(read, at) && is_on_fillers_connection(read, flight));
    let (id, index) = own.or_else(|| cx.core.newest_waiter(flight, is_held))?;
    // A waiter on the filler's connection may be the filler. Among many waiters it is more likely a pool's
    // next caller, so it is then taken for the filler only in the first round.
    let is_filler_waiting = own.is_some() && (flight.held == 1 || flight.lease.record()?.nils == 1);
    let Core { flights, shapes, admission, policy, unfilled, changed, .. } = &mut *cx.core;
    let flight = flights.get_mut(subject)?;
    match policy.on_late(&fill_of(flight, shapes, admission, now), is_filler_waiting, now) {
        // The flight is looked at again with its next poll.
        Lateness::Wait => {}
        Lateness::Probe => {
            flight.candidate = Some((id, Role::Probe));
            decide::consider(cx, id, index);
        }
        Lateness::GiveUp => {
            unfilled.note(subject, (), now);
            changed.push(subject);
        }
    }
    None
}
