//! What fills, and the want of them, have taught this sidecar about shapes, keys and clients.

use std::time::{Duration, Instant};

use super::{
    event::{Action, Reason, Report},
    fill_times::Pace,
    flight::{FirstFill, Flight},
    hold::GRACE,
    library::Library,
    patience::{DEFAULT, Patience},
    shapes::{ShapeId, Shapes},
};
use crate::protect::recent::{KeyId, Recent};

const MEMORY: Duration = Duration::from_secs(600);
const FIRST_LEASE: Duration = Duration::from_secs(5);
const SHORTEST_LEASE: Duration = Duration::from_secs(1);
pub const LONGEST_LEASE: Duration = Duration::from_secs(30);
/// How long overdue subjects are put down to a slow database, with no slow fill to show for it.
const LONGEST_SLOWDOWN: Duration = Duration::from_secs(3);
/// Fewer held reads than this fill no pool.
const SMALLEST_POOL: usize = 2;
pub const SMALLEST_RAISING_POOL: usize = 4;
/// If this many fill on one connection, and only one at a time was held, each waited for the one before.
const CALLERS_IN_A_LOOP: usize = 3;

/// How long a subject's fill should take.
#[derive(Clone, Copy, Debug)]
pub struct Outlook {
    pub typical: Duration,
    pub slow: Duration,
}

impl Outlook {
    pub fn expected(self) -> Duration {
        (self.slow * 21 / 20).min(self.typical * 5 / 4)
    }

    pub fn late(self) -> Duration {
        (self.slow * 3 / 2).max(GRACE)
    }

    /// Past this, the fill may never come.
    pub fn overdue(self) -> Duration {
        self.late().max(self.typical * 3)
    }
}

pub struct Knowledge {
    pub shapes: Shapes,
    pub pace: Pace,
    /// Those that have had a nil under a fence, and are still open.
    pub fenced_connections: foldhash::HashSet<u64>,
    libraries: Vec<Patience>,
    /// Subjects that nobody fills, each with until when a slow database may still explain that.
    missing: Recent<Instant>,
    /// Subjects whose last fill was far slower than their shape's.
    slow: Recent<Duration>,
    /// The subject that a read last waited for in vain, and until when.
    given_up: Option<(KeyId, Instant)>,
}

impl Knowledge {
    pub fn new() -> Self {
        Self {
            shapes: Shapes::default(),
            pace: Pace::default(),
            fenced_connections: Default::default(),
            libraries: Library::all().map(|_| Patience::default()).collect(),
            missing: Recent::new(MEMORY),
            slow: Recent::new(MEMORY),
            given_up: None,
        }
    }

    pub fn patience(&self, library: Library) -> &Patience {
        &self.libraries[library.index()]
    }

    pub fn patience_mut(&mut self, library: Library) -> &mut Patience {
        &mut self.libraries[library.index()]
    }

    /// `None` for a shape that has never been filled.
    pub fn outlook(&self, flight: &Flight, now: Instant) -> Option<Outlook> {
        let fills = &self.shapes.get(flight.shape).fills;
        let own = self.slow.get(flight.subject, now).unwrap_or_default();
        Some(Outlook { typical: fills.typical()?.max(own), slow: fills.slow()?.max(own) })
    }

    pub fn lease_length(&self, flight: &Flight, now: Instant) -> Duration {
        let learned = |outlook: Outlook| (outlook.slow * 3).clamp(SHORTEST_LEASE, LONGEST_LEASE);
        let chosen = self.shapes.policy(flight.shape).lease;
        chosen.or_else(|| self.outlook(flight, now).map(learned)).unwrap_or(FIRST_LEASE)
    }

    /// A write that comes later than this after a nil may be no fill at all.
    pub fn longest_fill(&self, flight: &Flight, now: Instant) -> Duration {
        self.lease_length(flight, now).max(SHORTEST_LEASE)
    }

    /// How long a nil that is not answered keeps its permit. A number that an operator chose is a promise.
    pub fn permit_length(&self, shape: ShapeId, has_fixed_cap: bool) -> Duration {
        let rule = self.shapes.rule(shape.rule);
        let fills = &self.shapes.get(shape).fills;
        if has_fixed_cap {
            let learned = fills.slow().map(|slow| (slow * 3).clamp(SHORTEST_LEASE, LONGEST_LEASE));
            return rule.policy.lease.or(learned).unwrap_or(FIRST_LEASE);
        }
        fills.current().or(rule.fills.slow()).map_or(DEFAULT, |fill| (fill * 2 + GRACE).min(LONGEST_LEASE))
    }

    #[inline]
    pub fn has_missing(&self) -> bool {
        self.missing.is_in_use()
    }

    #[inline]
    pub fn is_missing(&self, subject: KeyId, now: Instant) -> bool {
        self.missing.get(subject, now).is_some()
    }

    /// A suspicion is withdrawn if the database soon turns out to be slow.
    pub fn note_missing(&mut self, flight: &Flight, is_certain: bool, now: Instant) {
        self.missing.note(
            flight.subject,
            if is_certain { now } else { flight.lease.started() + DEFAULT },
            now,
        );
        if is_certain {
            self.shapes.get_mut(flight.shape).note_missing_row(now);
        }
    }

    pub fn note_written(&mut self, subject: KeyId, now: Instant) {
        self.missing.take(subject, now);
    }

    /// A subject that nobody fills has been missed again.
    pub fn reconsider_missing(&mut self, flight: &Flight, now: Instant) {
        let Some(until) = self.missing.get(flight.subject, now) else { return };
        if now < until && self.seems_slow(flight, now) {
            return self.note_written(flight.subject, now);
        } else if now < until {
            self.shapes.rule_mut(flight.shape.rule).note_late(flight.subject, now);
        }
        self.missing.note(flight.subject, until, now);
    }

    /// Since this lease began, a fill has come slowly, or another subject has been overdue too. But so are
    /// a few dead links, which no slow fill ever explains.
    pub fn seems_slow(&self, flight: &Flight, now: Instant) -> bool {
        let (rule, since) = (self.shapes.rule(flight.shape.rule), flight.lease.started());
        let may_come = flight.nils.oldest_valid().is_none_or(|given| now < given + LONGEST_SLOWDOWN);
        may_come && rule.has_other_late(flight.subject, since)
            || rule.slow_fill_at.is_some_and(|at| at >= since)
    }

    /// Says how many times longer than usual the fill took, if that is known.
    pub fn record_fill(&mut self, flight: &Flight, took: Duration, now: Instant) -> Option<f64> {
        let shape = self.shapes.get_mut(flight.shape);
        let slowdown = shape.fills.slowdown(took);
        if shape.fills.slow().is_some_and(|slow| took > (slow * 3).max(GRACE)) {
            self.slow.note(flight.subject, took, now);
        } else {
            self.slow.take(flight.subject, now);
        }
        shape.fills.record(took);
        let is_slow = shape.fills.is_slow(took);
        if !is_slow {
            shape.newest_filled = shape.newest_filled.max(now.checked_sub(took));
        }
        let rule = self.shapes.rule_mut(flight.shape.rule);
        rule.fills.record(took);
        if is_slow {
            rule.slow_fill_at = Some(now);
        }
        slowdown
    }

    pub fn note_given_up(&mut self, subject: KeyId, now: Instant) {
        self.given_up = Some((subject, now));
    }

    /// Another subject's waiters may have had the whole pool, until just now.
    pub fn may_have_awaited_a_connection(&self, subject: KeyId, began: Instant, now: Instant) -> bool {
        self.given_up.is_some_and(|(other, at)| other != subject && began < at && now < at + GRACE / 2)
    }

    /// Looks for signs that the fill could come only once a held connection was freed. If it is so, the
    /// fill's time means nothing.
    pub fn was_fill_blocked(
        &mut self,
        flight: &Flight,
        fill: &mut FirstFill,
        now: Instant,
        out: &mut Vec<Action>,
    ) -> bool {
        let (attempt, typical) = (flight.attempt, self.outlook(flight, now).map(|outlook| outlook.typical));
        let is_automatic = self.shapes.policy(flight.shape).wait.is_none();
        let (Some(release), Some((peak, reached))) = (attempt.last_release, attempt.peak) else {
            return false;
        };
        let (since, started) = (now - release.at, flight.lease.started().min(reached));
        let had_stopped_growing = peak == 1 || (reached - started) * 4 <= (release.at - started) * 3;
        if !is_automatic || !attempt.has_kept_own_reader || !had_stopped_growing {
            return false;
        }
        fill.suspects_blocking = peak == 1;
        let is_prompt = since <= typical.map_or(GRACE, |typical| (typical / 2).clamp(GRACE / 5, GRACE * 2));
        let is_as_quick_as_any = typical.is_none_or(|typical| since <= typical * 3 / 2 + GRACE / 2);
        let shape = self.shapes.get_mut(flight.shape);
        // A pool's next caller would have read at once, and this one read just before it filled.
        let is_the_fillers = |at: Instant| at - release.at > (now - at).max(GRACE / 10);
        if peak >= SMALLEST_RAISING_POOL && fill.nils == 2 && release.repeated.is_some_and(is_the_fillers) {
            shape.allow_more_repeats(false, now);
            return true;
        } else if peak < SMALLEST_POOL && (is_prompt || is_as_quick_as_any && shape.is_pooled(now)) {
            shape.note_blocking(now);
        } else if peak >= SMALLEST_POOL && is_prompt || peak >= SMALLEST_RAISING_POOL && is_as_quick_as_any {
            // A pool that raises an error when it is full fails the fill, and a takeover replaces it. But if
            // one more nil was read again, or filled promptly, the filler may only have waited for itself.
            let is_acted_on = !is_prompt && release.repeated.is_none() || fill.nils > 2;
            fill.suspects_pool = Some((release, is_acted_on));
            if !is_acted_on {
                shape.allow_more_repeats(false, now);
                return true;
            }
            self.patience_mut(release.library).note_full_pool(release.waiting, now);
        } else {
            return false;
        }
        out.push(Action::Report(Report::HoldsCut { shape: flight.shape, why: Reason::PoolFull }));
        true
    }

    /// One more write has followed the flight's first fill.
    pub fn note_duplicate(&mut self, flight: &Flight, fill: &mut FirstFill, connection: u64, now: Instant) {
        fill.writes += 1;
        let shape = self.shapes.get_mut(flight.shape);
        fill.suspects_blocking &= connection == fill.connection;
        if fill.repeats > 0 && connection != fill.connection {
            shape.note_foreign_fill(now);
        } else if fill.suspects_blocking && fill.writes == CALLERS_IN_A_LOOP {
            shape.note_blocking(now);
            fill.recorded = None;
        }
        if fill.writes > fill.nils && fill.repeats > 0 {
            shape.note_pooled(fill.repeats.saturating_sub((fill.writes - fill.nils) as u32), now);
        }
        // The last caller's fill has waited for nobody, and no earlier one was quicker than this.
        let took = now - fill.newest_nil;
        let is_quick = took * 2 < fill.since_oldest_nil;
        if (fill.writes >= fill.nils || !is_quick)
            && let Some((release, is_acted_on)) = fill.suspects_pool.take()
        {
            match (is_quick, is_acted_on) {
                (true, false) => self.patience_mut(release.library).note_full_pool(release.waiting, now),
                (false, true) => self.patience_mut(release.library).retract_full_pool(),
                _ => {}
            }
            let is_last = fill.writes >= fill.nils;
            self.record_fill(
                flight,
                if is_last { took.min(fill.since_oldest_nil) } else { fill.since_oldest_nil },
                now,
            );
        }
        // Nils that were mostly answered came from callers who all took about that long.
        if fill.writes * 2 >= fill.nils
            && let Some(recorded) = fill.recorded.take().filter(|it| *it * 5 < fill.since_oldest_nil * 4)
        {
            self.shapes.get_mut(flight.shape).fills.retract(recorded);
            self.record_fill(flight, fill.since_oldest_nil, now);
        }
    }

    pub fn sweep(&mut self, now: Instant) {
        self.missing.sweep(now);
        self.slow.sweep(now);
    }
}
