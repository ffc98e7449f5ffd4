//! Whether a read waits for somebody else's fill, and what it means when that fill is late.

use std::time::{Duration, Instant};

use super::{
    event::{Cancel, ReadId, Reason},
    flight::{Flight, Release},
    knowledge::{Knowledge, Outlook},
    lease::State,
    patience::DEFAULT,
    reads::{Read, Stage, Want},
    shapes::ShapeId,
};

/// No fill is late sooner than this, and no waiter is alone sooner.
pub const GRACE: Duration = Duration::from_millis(50);
/// The winning connection may hold the filler itself, so its sidecar asks for the takeover first.
const HEAD_START: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Lead,
    /// Another read's claim is under way.
    Join,
    HoldUntil(Instant),
    Stale,
    /// Its caller has the nil already, and is only reading again.
    Repeat,
    Nil(Reason),
    /// The lease has had all the time that it gets.
    TimedOut,
}

pub struct Case<'a> {
    pub id: ReadId,
    pub read: &'a Read,
    pub want: Want,
    pub flight: &'a Flight,
    /// Its batch has won a lease, which it cannot fill until this read is answered.
    pub owes_a_fill: bool,
}

pub fn judge(case: &Case, known: &Knowledge, now: Instant) -> Verdict {
    let &Case { read, want, flight, .. } = case;
    let (policy, shape) = (known.shapes.policy(flight.shape), known.shapes.get(flight.shape));
    let is_in_doubt = policy.fence && flight.nils.doubted_since().is_some();
    match flight.lease.state() {
        State::Ours { .. } | State::Theirs(_)
            if is_own_reader(read, flight) && may_repeat(case, known, now) =>
        {
            Verdict::Repeat
        }
        State::Free(_) if !is_in_doubt => Verdict::Lead,
        _ if want.miss.has_stale => Verdict::Stale,
        State::Claiming { .. } => Verdict::Join,
        _ if read.cancelled == Some(Cancel::InTheWay) => Verdict::Nil(Reason::SharedConnection),
        _ if read.cancelled.is_some() || policy.wait == Some(Duration::ZERO) => Verdict::Nil(Reason::Other),
        _ if !shape.is_held() || known.is_missing(flight.subject, now) => Verdict::Nil(Reason::NoFill),
        _ if case.owes_a_fill && !is_won_by_its_batch(read, flight) => Verdict::Nil(Reason::OwnFill),
        _ if want.stage != Stage::Held && is_crowded(case, known, now) => Verdict::Nil(Reason::PoolFull),
        State::Free(_) => until_drained(case, known, now),
        State::Ours { .. } | State::Theirs(_) => within_deadlines(case, known, now),
    }
}

/// A fill that began now would be dropped with the ones in doubt.
fn until_drained(case: &Case, known: &Knowledge, now: Instant) -> Verdict {
    let (flight, patience_ends) = (case.flight, patience_ends(case, known, now));
    let typical = known.outlook(flight, now).map_or(Duration::ZERO, |outlook| outlook.typical);
    let expected = flight.nils.newest().unwrap_or(now) + flight.nils.took().unwrap_or(typical);
    let drained_by = drained_by(flight, known, now);
    if now >= drained_by || flight.undrained_until.is_some_and(|at| now < at) {
        Verdict::Nil(Reason::NoFill)
    } else if expected.max(now) >= patience_ends {
        Verdict::Nil(Reason::ClientTimeout)
    } else {
        Verdict::HoldUntil(drained_by.min(patience_ends))
    }
}

fn within_deadlines(case: &Case, known: &Knowledge, now: Instant) -> Verdict {
    let &Case { read, flight, .. } = case;
    let (policy, outlook) = (known.shapes.policy(flight.shape), known.outlook(flight, now));
    let longest = match (policy.wait, outlook) {
        (Some(wait), _) => wait,
        (None, None) => DEFAULT,
        (None, Some(outlook)) => policy.patience(read.reader.library).max(outlook.late()).max(DEFAULT),
    };
    let started = flight.lease.started();
    let (lease_ends, patience_ends) = (started + longest, patience_ends(case, known, now));
    let stall_ends = read.stalled_since.map(|since| since + policy.max_stall);
    let comes = outlook.map_or(now, |outlook| now.max(started + outlook.expected()));
    if now >= lease_ends {
        Verdict::TimedOut
    } else if stall_ends.is_some_and(|ends| comes >= ends || flight.attempt.has_outlasted_a_stall) {
        Verdict::Nil(Reason::SharedConnection)
    } else if comes >= patience_ends.min(lease_ends) {
        Verdict::Nil(Reason::ClientTimeout)
    } else {
        Verdict::HoldUntil(patience_ends.min(lease_ends))
    }
}

/// When the read must be answered, whatever it waits for.
pub fn patience_ends(case: &Case, known: &Knowledge, now: Instant) -> Instant {
    let &Case { id, read, flight, .. } = case;
    let (policy, reader) = (known.shapes.policy(flight.shape), &read.reader);
    let allowed = policy.wait.unwrap_or_else(|| {
        let most = policy.patience(reader.library);
        let most = if known.outlook(flight, now).is_some() { most } else { most.min(DEFAULT) };
        known.patience(reader.library).allows(id, reader.arrived, most, now)
    });
    let stall_ends = read.stalled_since.map(|since| since + policy.max_stall);
    stall_ends.into_iter().fold(reader.arrived + allowed, Instant::min)
}

/// It came after a nil on its own connection: from the filler itself, or from a pool's next caller.
pub fn is_own_reader(read: &Read, flight: &Flight) -> bool {
    let origin = read.reader.origin;
    flight
        .nils
        .on(origin.connection)
        .is_some_and(|nil| !nil.is_void && nil.origin.batch != origin.batch && nil.at <= read.reader.arrived)
}

/// Until a shape is known to be read twice, only a lease that has been taken over allows it, and once.
fn may_repeat(case: &Case, known: &Knowledge, now: Instant) -> bool {
    let attempt = case.flight.attempt;
    let is_the_first_since =
        |release: Release| release.repeated.is_none() && release.at <= case.read.reader.arrived;
    known.shapes.get(case.flight.shape).may_repeat(attempt.repeats, now)
        || attempt.has_kept_own_reader && attempt.last_release.is_some_and(is_the_first_since)
}

fn is_won_by_its_batch(read: &Read, flight: &Flight) -> bool {
    let own = read.reader.origin;
    matches!(flight.lease.state(), State::Ours { .. })
        && flight.holder.is_some_and(|(_, it)| (it.connection, it.batch) == (own.connection, own.batch))
}

fn is_crowded(case: &Case, known: &Knowledge, now: Instant) -> bool {
    known.shapes.policy(case.flight.shape).max_held.is_some_and(|most| case.flight.held >= most)
        || would_fill_its_pool(case.read, case.flight.shape, known, now)
}

/// If it began to wait, for a fill or for a permit.
pub fn would_fill_its_pool(read: &Read, shape: ShapeId, known: &Knowledge, now: Instant) -> bool {
    let patience = known.patience(read.reader.library);
    !read.is_waiting
        && known.shapes.policy(shape).wait.is_none()
        && patience.max_waiting(now).is_some_and(|most| patience.waiting().len() >= most)
}

/// When every nil that is going to be answered should have been.
pub fn drained_by(flight: &Flight, known: &Knowledge, now: Instant) -> Instant {
    let late = known.outlook(flight, now).map_or(DEFAULT / 2, Outlook::late);
    flight.nils.newest().unwrap_or(now) + late.max(flight.nils.took().unwrap_or_default() * 3 / 2)
}

/// When the lease gives its next nil, and how many that makes. The wait doubles each time.
pub fn next_takeover(flight: &Flight, known: &Knowledge, now: Instant) -> Option<(Instant, u32)> {
    let (record, policy) = (flight.lease.record()?, known.shapes.policy(flight.shape));
    let half = policy.wait.unwrap_or(DEFAULT) / 2;
    let first = known.outlook(flight, now).map_or(half, |outlook| half.max(outlook.late()));
    let age_for = |nils: u32| first.saturating_mul(1 << (nils.clamp(1, 16) - 1));
    if policy.wait.is_some_and(|wait| age_for(record.nils) >= wait) {
        return None;
    }
    let is_remote = matches!(flight.lease.state(), State::Theirs(_));
    let delay = if is_remote { HEAD_START.min(half / 4) } else { Duration::ZERO };
    let (started, fewest) = (flight.lease.started(), record.nils.saturating_add(1));
    let nils = (fewest..16).find(|nils| now + half / 2 < started + age_for(*nils)).unwrap_or(fewest.max(16));
    Some((started + age_for(record.nils) + delay, nils))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lateness {
    /// With when that may change by time alone.
    NotLate(Option<Instant>),
    /// The database is slow.
    HoldOn,
    /// It is too soon to say why, until then.
    Unexplained(Instant),
    /// Its one waiter has waited long enough, though nothing is known of the cause.
    Alone,
    /// Nobody seems to be filling it.
    Suspected,
    Missing,
}

pub fn lateness(flight: &Flight, known: &Knowledge, is_capped: bool, now: Instant) -> Lateness {
    let (rule, shape) = (known.shapes.rule(flight.shape.rule), known.shapes.get(flight.shape));
    let (outlook, started) = (known.outlook(flight, now), flight.lease.started());
    let of_rule = || Some(Outlook { typical: rule.fills.typical()?, slow: rule.fills.slow()? });
    let Some(usual) = outlook.or_else(of_rule) else { return Lateness::NotLate(None) };
    let overdue = started + usual.overdue();
    let alone = flight.attempt.alone_since.map(|since| overdue.max(since + GRACE.min(usual.typical * 2)));
    // A shape that has never been filled may be far slower than its rule's others.
    if outlook.is_none() || rule.policy.wait.is_some() {
        let is_given_up = alone.is_some_and(|at| now >= at);
        return if is_given_up { Lateness::Alone } else { Lateness::NotLate(alone) };
    }
    // In a large fleet every sidecar has one waiter, even when the database is collapsing.
    let alone = alone.filter(|_| matches!(flight.lease.state(), State::Ours { .. }));
    // Earlier leases of the subject may have lapsed.
    let wanted = flight.nils.oldest_valid().map_or(started, |given| given.min(started));
    let last_chance = overdue.max(started + DEFAULT);
    if now < overdue {
        Lateness::NotLate(Some(overdue))
    } else if !is_capped && shape.newest_filled.is_some_and(|given| given > wanted + usual.slow / 2) {
        Lateness::Missing
    } else if is_capped || known.seems_slow(flight, now) {
        Lateness::HoldOn
    } else if now >= last_chance {
        Lateness::Missing
    } else if alone.is_some_and(|at| now >= at) || shape.has_missing_rows(now) {
        Lateness::Suspected
    } else {
        Lateness::Unexplained(alone.map_or(last_chance, |at| at.min(last_chance)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protect::{
        coordinator::{event::Miss, flight::Flights, lease::Terms},
        envelope::UnixMillis,
        recent::KeyId,
        rules::Rule,
    };

    const MS: Duration = Duration::from_millis(1);

    /// A lease that begins now, of a shape whose one fill took this long.
    fn with_lease(fill: Duration, test: impl FnOnce(&mut Flight, &mut Knowledge, Instant)) {
        let (now, mut known, mut flights) = (Instant::now(), Knowledge::new(), Flights::new());
        let rule = known.shapes.define("all", (&Rule::with_defaults("*")).into());
        let shape = known.shapes.of_key(rule, b"post:1", now);
        known.shapes.get_mut(shape).fills.record(fill);
        let miss = Miss {
            subject: KeyId(1),
            db: 0,
            shape,
            has_stale: false,
            is_field: false,
            name_len: 6,
            time: UnixMillis(1),
        };
        let flight = flights.join(&miss, now);
        flight.lease.assume(
            Terms { by: ReadId(1), token: 2, length: MS * 5000, is_fenced: false },
            true,
            now,
        );
        test(flight, &mut known, now);
    }

    #[test]
    fn no_takeover_comes_before_400_ms_or_before_the_fill_should() {
        for (fill, first) in [(30, 400), (2000, 3000)] {
            with_lease(MS * fill, |flight, known, now| {
                assert_eq!(next_takeover(flight, known, now), Some((now + MS * first, 2)));
            });
        }
    }

    #[test]
    fn a_lease_is_given_up_after_three_fill_times_if_later_ones_are_filled() {
        with_lease(MS * 30, |flight, known, now| {
            known.record_fill(flight, MS * 30, now + MS * 60);
            let at = |age| lateness(flight, known, false, now + MS * age);
            assert_eq!([at(89), at(90)], [Lateness::NotLate(Some(now + MS * 90)), Lateness::Missing]);
        });
    }

    #[test]
    fn another_overdue_key_means_a_slow_database() {
        with_lease(MS * 30, |flight, known, now| {
            let later = now + MS * 100;
            assert_eq!(lateness(flight, known, false, later), Lateness::Unexplained(now + DEFAULT));
            known.shapes.rule_mut(flight.shape.rule).note_late(KeyId(2), later);
            assert_eq!(lateness(flight, known, false, later), Lateness::HoldOn);
        });
    }
}
